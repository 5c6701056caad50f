"""An imputer that was fitted on a dense graph serves nodes with few neighbours, or none."""

from functools import cache

import pytest
import torch
from torch_geometric.data import Data

from pyg_fair_impute import Fitted, MarkCategorical, RegressionPropagation, TreePropagation
from pyg_fair_impute.datasets import GermanCredit
from tests.support.cliques import CLIQUE_SIZE, mask_graph, sample_cliques

EDGE_FRACTIONS = (1, 0.3, 0.1, 0.03, 0.01, 0)

both_imputers = pytest.mark.parametrize(
    "make", [RegressionPropagation, pytest.param(TreePropagation, marks=pytest.mark.slow)]
)


def compute_error(x, complete, masked):
    """Return the RMS error on the missing entries, in standard deviations."""
    errors = (x - complete.x) / complete.x.std(0).clamp(min=1e-9)
    return float(errors[masked.x.isnan()].square().mean().sqrt())


@cache
def fit_cliques(make, whole_rows=False, edge_fraction=1):
    return make().fit(mask_graph(sample_cliques(0), 0, whole_rows, edge_fraction))


def assert_no_worse_than_baselines(fitted, edgeless, complete, masked):
    error = compute_error(fitted(masked).x, complete, masked)
    assert error < 1.02 * compute_error(masked.x.nanmean(0), complete, masked)
    assert error < 1.02 * compute_error(edgeless(masked).x, complete, masked)


@both_imputers
@pytest.mark.parametrize("fit_whole_rows", [False, True])
@pytest.mark.parametrize("whole_rows", [False, True])
def test_error_is_within_that_of_the_mean_and_of_an_edgeless_fit(make, fit_whole_rows, whole_rows):
    fitted, edgeless = (fit_cliques(make, fit_whole_rows, fraction) for fraction in (1, 0))
    complete = sample_cliques(1)
    for edge_fraction in EDGE_FRACTIONS:
        masked = mask_graph(complete, 1, whole_rows, edge_fraction)
        assert_no_worse_than_baselines(fitted, edgeless, complete, masked)


@pytest.mark.parametrize("whole_rows", [False, True])
def test_german_credit_is_served_at_every_density(data_root, whole_rows):
    complete = GermanCredit(data_root)[0]
    fitted, edgeless = (
        RegressionPropagation().fit(mask_graph(complete, 0, whole_rows, fraction))
        for fraction in (1, 0)
    )
    for edge_fraction in EDGE_FRACTIONS:
        masked = mask_graph(complete, 0, whole_rows, edge_fraction)
        assert_no_worse_than_baselines(fitted, edgeless, complete, masked)


@both_imputers
def test_dense_graph_is_served_as_accurately_as_by_a_call(make):
    complete = sample_cliques(1)
    masked = mask_graph(complete, 1)
    error = compute_error(fit_cliques(make)(masked).x, complete, masked)
    assert error < 1.02 * compute_error(make()(masked).x, complete, masked)


@both_imputers
def test_a_few_neighbors_still_reduce_the_error(make):
    complete = sample_cliques(1)
    masked = mask_graph(complete, 1, whole_rows=True, edge_fraction=0.3)
    error = compute_error(fit_cliques(make, True)(masked).x, complete, masked)
    assert error < 0.96 * compute_error(masked.x.nanmean(0), complete, masked)


@both_imputers
@pytest.mark.parametrize("edge_fraction", [1, 0])
def test_nodes_that_reach_no_known_value_get_the_training_mean(make, edge_fraction, device):
    """Two of the nodes are adjacent, and the third is isolated."""
    request = Data(x=torch.full((3, 4), torch.nan), edge_index=torch.tensor([[0], [1]]))
    x = fit_cliques(make, False, edge_fraction)(request.to(device)).x.cpu()
    expected = mask_graph(sample_cliques(0), 0).x.nanmean(0)
    torch.testing.assert_close(x, expected.expand_as(x))


@both_imputers
def test_isolated_nodes_get_their_category_from_the_other_columns(make):
    """In the fit, the neighbours determine the category, and the other column is redundant."""
    complete = sample_cliques(0, 1500)
    codes = torch.arange(1500) // CLIQUE_SIZE % 2
    complete.x = torch.stack([codes, codes + 0.2 * complete.x[:, 3]], 1)
    fitted = make().fit(MarkCategorical([0])(mask_graph(complete, 0)))
    request = Data(x=complete.x.index_fill(1, torch.tensor(0), torch.nan))
    assert (fitted(request).x[:, 0] == codes).float().mean() > 0.9


@pytest.mark.parametrize("removed_key", ["node weights", "trust", "edgeless/rest"])
def test_record_without_an_entry_of_the_ensemble_raises(removed_key):
    fitted = fit_cliques(RegressionPropagation)
    record = dict(fitted.__getstate__()["records"][None])
    del record[removed_key]
    with pytest.raises(ValueError, match="fit again"):
        Fitted(fitted.transform, {None: record})(Data(x=torch.full((1, 4), torch.nan)))
