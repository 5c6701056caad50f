"""A fit that is applied to its own graph reproduces the call."""

import pytest
import torch
from scipy.stats import ks_2samp
from torch_geometric.data import Data

from pyg_fair_impute import (
    FairProjection,
    FeaturePropagation,
    GlobalMean,
    NeighborMean,
    RegressionPropagation,
)
from tests.support.modes import call_transform, fit_and_apply
from tests.support.population import sample_population

NODE_COUNT = 4000


@pytest.mark.parametrize(
    "make", [GlobalMean, NeighborMean, FeaturePropagation, RegressionPropagation]
)
@pytest.mark.parametrize("epsilon", [0, 0.05, "observed", 100])
@pytest.mark.parametrize("groups", [2, 3])
def test_a_fit_gives_its_own_graph_the_distributions_and_gaps_of_a_call(make, epsilon, groups):
    data = sample_population(NODE_COUNT, groups=groups)
    imputer = make(epsilon=epsilon)
    called, served = imputer(data).x, imputer.fit(data)(data).x
    for column in range(data.x.size(1)):
        missing = data.x[:, column].isnan()
        assert torch.isin(served[:, column], data.x[:, column]).all()
        for group in range(groups):
            rows = missing & (data.sens == group)
            expected, actual = called[rows, column], served[rows, column]
            # The null hypothesis is two independent samples, which is what tied estimates give.
            assert ks_2samp(expected, actual, method="asymp").pvalue > 1e-4
            standard_error = (2 * expected.var() / len(expected)).sqrt()
            assert (actual.mean() - expected.mean()).abs() <= 4 * standard_error


@pytest.mark.parametrize("epsilon", [0, 0.05, 100])
def test_distinct_estimates_get_nearly_the_values_of_the_call(epsilon, backend):
    data = sample_population(NODE_COUNT)
    data = Data(x=data.truth[:, :2], sens=data.sens, missing_mask=data.x[:, :2].isnan())
    project = FairProjection(epsilon)
    called, served = (run(project, data.to(backend)).x for run in (call_transform, fit_and_apply))
    assert ((served - called).abs().mean(0) <= 0.01 * called.std(0)).all()
