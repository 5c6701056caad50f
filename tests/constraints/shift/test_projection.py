"""The mean-shift projections, bounds, and the errors for an infeasible ε."""

import pickle
import re

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Data

from pyg_fair_impute import FairProjection, FeaturePropagation, GlobalMean, InfeasibleError
from tests.support import oracles
from tests.support.graphs import make_random_graph, nan
from tests.support.imputers import changes_known_entries, every_imputer
from tests.support.oracles import compute_risk


def make_filled_graph(num_nodes=120, groups=5, seed=0):
    data = make_random_graph(num_nodes, groups=groups, seed=seed, dtype=torch.float64)
    data.missing_mask = data.x.isnan()
    noise = torch.randn(data.x.shape, generator=torch.Generator().manual_seed(seed))
    data.x = torch.where(data.missing_mask, 1.5 * noise, data.x)
    return data


def project_with_qp_solver(data, epsilon, bounds=None):
    averages = oracles.build_averaging_matrix(data.sens.cpu())
    free = data.missing_mask.cpu().numpy()
    columns = [
        oracles.solve_projection_qp(column, free[:, i], averages, float(epsilon[i]), bounds=bounds)
        for i, column in enumerate(oracles.to_column_array(data))
    ]
    return torch.from_numpy(np.stack(columns, 1))


@pytest.mark.parametrize("bounds", [None, (-2, 2), (-1.5, np.inf), (-np.inf, 1.5)])
@pytest.mark.parametrize(("num_nodes", "groups"), [(60, 2), (120, 5), (900, 64)])
def test_projection_matches_a_qp_solver(num_nodes, groups, bounds, backend):
    data = make_filled_graph(num_nodes, groups)
    epsilon = (0.0, 0.1, 1.0, 100.0) if groups < 64 or bounds is None else (2.5, 3.0, 3.5, 100.0)
    project = FairProjection(epsilon, bounds=bounds, max_shift=np.inf, projection="once")
    x = project(data.to(backend)).x
    torch.testing.assert_close(
        x.cpu(), project_with_qp_solver(data, epsilon, bounds), rtol=0, atol=1e-5
    )


@pytest.mark.parametrize("projection", ["once", "each_step"])
def test_complete_groups_fix_the_epsilon_interval(projection, backend):
    data = make_random_graph(80, columns=3, groups=5)
    for group, value in (0, 0.5), (1, 0.8):
        data.x[data.sens == group] = value
    x = FeaturePropagation(epsilon=0.4, projection=projection)(data.to(backend)).x
    oracles.assert_within_tol(x, oracles.solve_fair_fixed_point(data, 0.4, projection=projection))


def test_each_step_with_64_groups_matches_a_qp_solver():
    data = make_random_graph(400, columns=2, groups=64, rate=0.7)
    x = FeaturePropagation(epsilon=0.5, projection="each_step")(data).x
    oracles.assert_within_tol(x, oracles.solve_fair_fixed_point(data, 0.5, projection="each_step"))


def test_entries_all_shifts_every_entry_of_a_group():
    data = make_filled_graph()
    x = FairProjection(0.1, entries="all", projection="once")(data).x
    data.missing_mask = torch.ones_like(data.missing_mask)
    torch.testing.assert_close(x, project_with_qp_solver(data, [0.1] * 4), rtol=0, atol=1e-5)


def test_projection_composes_with_pyg_feature_propagation():
    data = make_random_graph()
    data.missing_mask = data.x.isnan()
    result = T.Compose([T.FeaturePropagation(data.missing_mask), FairProjection(0.01)])(data)
    assert compute_risk(result.x, data.sens).max() <= 0.01 + 1e-6
    assert torch.equal(result.x[~data.missing_mask], data.x[~data.missing_mask])


def test_projection_without_missing_mask_raises():
    with pytest.raises(InfeasibleError, match=r"mark what it filled in data\.missing_mask"):
        FairProjection(0)(Data(x=torch.arange(4.0), sens=[0, 0, 1, 1]))


def test_projection_of_nan_entries_raises():
    with pytest.raises(ValueError, match=r"NaN in columns.*run an imputer first"):
        FairProjection(0.1)(make_random_graph())


def test_bounds_hold_in_float16_without_epsilon():
    data = make_random_graph(dtype=torch.float16)
    imputed = FeaturePropagation(bounds=(-0.1, [0.1, 0.2, 0.3, 0.7]))(data).x.double()
    imputed = imputed.masked_fill(~data.x.isnan(), 0)
    assert imputed.min() >= -0.1
    assert (imputed.amax(0) <= torch.tensor([0.1, 0.2, 0.3, 0.7], dtype=torch.float64)).all()


def test_observed_bounds_match_a_qp_solver(backend):
    data = make_filled_graph(groups=2)
    x = FairProjection(0, bounds="observed", projection="once")(data.to(backend)).x.cpu()
    data = data.cpu()
    for column, known in enumerate(~data.missing_mask.t()):
        bounds = data.x[known, column].min().item(), data.x[known, column].max().item()
        column_data = Data(
            x=data.x[:, [column]], missing_mask=data.missing_mask[:, [column]], sens=data.sens
        )
        torch.testing.assert_close(
            x[:, [column]], project_with_qp_solver(column_data, [0], bounds), rtol=0, atol=1e-5
        )


def test_intersectional_groups_meet_epsilon_and_exclude_the_unknown_group():
    data = make_random_graph(120, groups=2)
    data.race = ["a", "b", "c", "?", "a"] * 24
    x = GlobalMean(epsilon=0.1, sens=("sens", "race"), unknown_group="?", projection="once")(data).x
    race = torch.tensor([0, 1, 2, -1, 0] * 24)
    grouped = race >= 0
    gaps = compute_risk(x[grouped], (2 * race + data.sens)[grouped])
    assert gaps.tolist() == pytest.approx([0.1] * 4, 1e-4)
    assert torch.equal(x[~grouped], GlobalMean()(data).x[~grouped])


def make_graph_with_complete_column():
    data = make_random_graph(groups=3)
    data.x[:, 1] = data.sens.float()
    data.feature_names = ["a", "age", "c", "d"]
    return data


def make_graph_with_one_missing_entry():
    data = make_random_graph(200)
    data.x[:, 1] = data.sens.float()
    data.x[5, 1] = nan
    return data


@every_imputer
def test_infeasible_complete_column_error_lists_the_remedies(make):
    if changes_known_entries(make()):
        assert (
            compute_risk(
                make(epsilon=0.1)(make_graph_with_complete_column()).x,
                make_graph_with_complete_column().sens,
            ).max()
            < 0.10001
        )
        return
    with pytest.raises(InfeasibleError) as exc_info:
        make(epsilon=0.1)(make_graph_with_complete_column())
    error = pickle.loads(pickle.dumps(exc_info.value))
    assert (error.columns, error.min_epsilon) == ([1], [2])
    assert error.feasible_epsilon == [0.1, 2, 0.1, 0.1]
    assert "Pass epsilon='observed'" in str(error)
    for phrase in "column 'age'", "nothing is missing", "with inf ", "'closest'", "entries='all'":
        assert phrase in str(error)


@pytest.mark.parametrize(
    ("make_graph", "options", "cause"),
    [
        (make_graph_with_complete_column, {}, "nothing is missing"),
        (make_graph_with_complete_column, {"projection": "each_step"}, "nothing is missing"),
        (make_random_graph, {"bounds": (0, 0.05)}, "bounds stop"),
        (make_graph_with_complete_column, {"projection": "match"}, "nothing is missing"),
        (make_graph_with_one_missing_entry, {"projection": "match"}, "values in the known range"),
        (make_random_graph, {"projection": "match", "bounds": (0, 0.05)}, "bounds stop"),
        (make_graph_with_one_missing_entry, {}, "max_shift=10"),
        (make_graph_with_one_missing_entry, {"projection": "each_step"}, "max_shift=10"),
        (
            make_graph_with_one_missing_entry,
            {"projection": "each_step", "num_iterations": 3},
            "max_shift=10",
        ),
        (make_graph_with_one_missing_entry, {"bounds": (-50, 50)}, "max_shift=10"),
        (make_random_graph, {"max_shift": 0.01}, "max_shift=0.01"),
    ],
)
def test_feasible_epsilon_succeeds_and_is_minimal(make_graph, options, cause, backend):
    data = make_graph().to(backend)
    options = {"projection": "once"} | options
    with pytest.raises(InfeasibleError, match=cause) as exc_info:
        FeaturePropagation(epsilon=0, **options)(data)
    error = exc_info.value
    epsilon = torch.tensor(error.feasible_epsilon, dtype=torch.float64)
    assert epsilon[error.columns].tolist() == error.min_epsilon
    x = FeaturePropagation(epsilon=epsilon, **options)(data).x
    torch.testing.assert_close(compute_risk(x, data.sens), epsilon, rtol=0, atol=1e-5)
    closest = FeaturePropagation(epsilon=0, infeasible="closest", **options)(data).x
    torch.testing.assert_close(closest, x, rtol=0, atol=0.02)
    printed_epsilons = re.search(r"can be met: (.*)\.\n", str(error))[1].split(", ")
    FeaturePropagation(epsilon=max(map(float, printed_epsilons)), **options)(data)
    with pytest.raises(InfeasibleError) as retry_exc_info:
        FeaturePropagation(epsilon=epsilon * 0.99, **options)(data)
    assert retry_exc_info.value.columns == error.columns


def test_closest_within_bounds_matches_a_qp_solver(backend):
    data = make_filled_graph()
    bounds = (-0.1, 0.1)
    project = FairProjection(0, bounds=bounds, infeasible="closest", projection="once")
    x = project(data.to(backend)).x
    min_epsilon = compute_risk(x, data.sens)
    torch.testing.assert_close(
        x.cpu(), project_with_qp_solver(data, min_epsilon + 1e-8, bounds), rtol=0, atol=1e-4
    )
    column = oracles.to_column_array(data)[0]
    free = data.missing_mask[:, 0].cpu().numpy()
    averages = oracles.build_averaging_matrix(data.sens.cpu())
    assert (
        oracles.solve_projection_qp(
            column, free, averages, min_epsilon[0].item() - 1e-4, None, bounds
        )
        is None
    )


def test_infinite_max_shift_allows_any_shift():
    data = make_graph_with_one_missing_entry()
    x = GlobalMean(epsilon=0, max_shift=np.inf, projection="once")(data).x
    assert x[5, 1].item() == pytest.approx(-99)


def test_result_too_large_for_its_dtype_raises():
    data = make_graph_with_one_missing_entry()
    data.x = (data.x * 1000).half()
    with pytest.raises(ValueError, match="column 1 is too large for its dtype"):
        GlobalMean(epsilon=0, max_shift=np.inf, projection="once")(data)


def test_gap_within_rounding_error_meets_epsilon():
    x = torch.tensor([0.1, 0.2, 0.3, 0.0])
    assert compute_risk(x[:, None], torch.tensor([0, 0, 1, 1])) > 0
    assert torch.equal(GlobalMean(epsilon=0)(Data(x=x, sens=[0, 0, 1, 1])).x, x)
