"""The ``Imputer`` base class: custom subclasses, options, and reuse of one estimate."""

import pickle
import pydoc
from dataclasses import fields

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch

from pyg_fair_impute import (
    Estimate,
    FairProjection,
    FeaturePropagation,
    GlobalMean,
    Imputer,
    InfeasibleError,
    MaskFeatures,
    audit,
    metrics,
)
from pyg_fair_impute.datasets import two_group_sbm
from pyg_fair_impute.distributed import stream
from pyg_fair_impute.evaluation import sweep
from tests.support.graphs import make_random_graph
from tests.support.imputers import every_imputer
from tests.support.oracles import compute_risk


class Midrange(Imputer):
    weight: float = 0.5
    uses_graph = False

    def solve(self, problem):
        known = problem.known
        return Estimate.filling(
            problem, problem.graphs.spread(known.low.lerp(known.high, self.weight))
        )


class ColumnwiseMidrange(Midrange):
    mixes_columns = False


def test_subclass_that_defines_solve_meets_the_imputer_contract():
    data = make_random_graph(groups=3)
    known = ~data.x.isnan()
    column_max = data.x.nan_to_num(-torch.inf).amax(0)
    assert torch.equal(Midrange(weight=1)(data).x, data.x.where(known, column_max))
    imputer = pickle.loads(pickle.dumps(Midrange(weight=1, epsilon=0.01)))
    assert compute_risk(data.x.where(known, column_max), data.sens).min() > 0.01
    assert compute_risk(imputer(data).x, data.sens).max() <= 0.01 + 1e-6
    assert torch.equal(imputer(data).x[known], data.x[known])
    assert "weight=1" in repr(imputer)
    batch = imputer(Batch.from_data_list([make_random_graph(seed=1), data]))
    assert compute_risk(batch[1].x, data.sens).max() <= 0.01 + 1e-6
    assert audit(data, imputer).infeasible_columns == []
    data.x[:, 0] = data.sens
    with pytest.raises(InfeasibleError):
        imputer(data)


def test_stream_requires_mixes_columns_to_be_false():
    data = make_random_graph()
    with pytest.raises(ValueError, match="mixes_columns = False"):
        stream(data, Midrange())
    imputer = ColumnwiseMidrange(epsilon=0.1)
    torch.testing.assert_close(stream(data, imputer, block_columns=1).x, imputer(data).x)


@pytest.mark.parametrize(
    ("solve", "message"),
    [
        (lambda self, problem: problem.x, "must return an Estimate"),
        (lambda self, problem: Estimate.filling(problem, torch.nan), "not finite in columns"),
        (lambda self, problem: problem.adjacency, "set uses_graph"),
    ],
)
def test_invalid_solve_raises_with_the_cause(solve, message):
    with pytest.raises(ValueError, match=message):
        type("Faulty", (Midrange,), {"solve": solve})(epsilon=0.1)(make_random_graph())


def test_with_options_validates_and_returns_a_copy():
    imputer = GlobalMean(epsilon=0.1)
    assert (imputer.with_options(epsilon=torch.ones(2)).epsilon, imputer.epsilon) == ((1, 1), 0.1)
    with pytest.raises(ValueError, match="at least 0"):
        imputer.with_options(epsilon=-1)
    with pytest.raises(ValueError, match="no such option"):
        imputer.with_options(tol=0.1)


@pytest.mark.parametrize("imputer", [GlobalMean(), FairProjection(9.0), FairProjection(None)])
def test_result_does_not_alias_a_large_input(imputer):
    data = GlobalMean()(make_random_graph(40_000, 6))
    original = data.x.clone()
    imputer(data).x.zero_()
    assert torch.equal(data.x, original)


@every_imputer
def test_help_lists_every_option(make):
    text = pydoc.render_doc(type(make()), renderer=pydoc.plaintext)
    assert all(f"{field.name}: {field.metadata['text'][:12]}" in text for field in fields(make()))


@pytest.mark.parametrize("projection", ["match", "once", "each_step"])
def test_error_curve_matches_separate_calls(projection):
    """The audit reuses one estimate for every ε, so no ε may affect the next."""
    truth = two_group_sbm(200)
    data = MaskFeatures(0.5, seed=0)(truth)
    imputer = FeaturePropagation(epsilon=0.1, projection=projection)
    std = np.nanstd(data.x.numpy(), axis=0)
    curve = audit(data, imputer, x_true=truth.x).error_curve()
    assert len(curve) == 8
    for row in curve.itertuples():
        x = imputer.with_options(epsilon=row.epsilon)(data).x
        errors = ((x - truth.x).numpy() / std)[data.missing_mask]
        assert row.error == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-5)


@pytest.mark.parametrize("projection", ["match", "once", "each_step"])
def test_sweep_rows_match_separate_calls(projection, tmp_path):
    """The sweep reuses one estimate for every ε, so no ε may affect the next."""
    truth = two_group_sbm(200)
    imputer = FeaturePropagation(projection=projection)
    epsilons = [0.0, None, 0.1]
    options = {"epsilons": epsilons, "models": [], "seeds": [0], "progress": False}
    rows = sweep(tmp_path / "rows", {"sbm": truth}, {"propagation": imputer}, **options)
    assert rows.discrimination_risk[0] < 1e-6
    # Matching takes known values, which may end just inside ε.
    min_risk = 0.099 if projection == "match" else 0.1 - 1e-6
    assert min_risk < rows.discrimination_risk[2] < 0.1 + 1e-6

    data = MaskFeatures(0.5, seed=0)(truth)
    for row, epsilon in zip(rows.itertuples(), epsilons, strict=True):
        result = imputer.with_options(epsilon=epsilon)(data)
        expected = (
            metrics.discrimination_risk(result),
            metrics.reconstruction_error(result, truth.x),
        )
        actual = row.discrimination_risk, row.reconstruction_error
        assert actual == pytest.approx(expected, abs=1e-6)
