"""The leave-one-out estimates that folds give an imputer which has none of its own."""

import pytest
import torch
from torch_geometric.data import Batch, Data

from pyg_fair_impute import Estimate, Imputer, MarkCategorical
from tests.support.graphs import make_random_graph, nan
from tests.support.modes import every_mode
from tests.support.pipeline import compute_leave_one_out


class RowMean(Imputer):
    """Fills an entry with the mean of its row's known entries."""

    uses_graph = False

    def solve(self, problem):
        means = problem.filled(nan).nanmean(1, keepdim=True)
        return Estimate.filling(problem, problem.filled().where(means.isnan(), means))


class NearestKnownRow(Imputer):
    """Fills an entry from the nearest known row of its column, which for a known one is itself."""

    uses_graph = False
    mixes_columns = False

    def solve(self, problem):
        index = torch.arange(len(problem.x), device=problem.x.device)
        distance = (index[:, None] - index).abs()[:, :, None] + len(index) * problem.missing
        return Estimate.filling(problem, problem.x.gather(0, distance.argmin(1)))


class ColumnMaximum(Imputer):
    uses_graph = False
    mixes_columns = False

    def solve(self, problem):
        return Estimate.filling(problem, problem.graphs.spread(problem.known.high))


def make_correlated_table(width, node_count=600, rate=0.1):
    """Return a graph whose columns are one variable plus noise of 0.05, and its complete ``x``."""
    generator = torch.Generator().manual_seed(0)
    truth = torch.randn(node_count, 1, generator=generator)
    truth = truth + 0.05 * torch.randn(node_count, width, generator=generator)
    missing = torch.rand(truth.shape, generator=generator) < rate
    return Data(x=truth.masked_fill(missing, nan), sens=torch.arange(node_count) % 2), truth


@pytest.mark.parametrize(("width", "coverage"), [(2, 1), (7, 1), (10, 1), (40, 0.25)])
def test_folds_of_an_imputer_that_mixes_columns_hide_one_entry_of_a_row(width, coverage, device):
    data, _ = make_correlated_table(width)
    known, x = ~data.x.isnan(), data.x.clone()
    expected = (x.nansum(1, keepdim=True) - x) / (known.sum(1, keepdim=True) - 1)
    estimates = compute_leave_one_out(RowMean(), data.to(device))
    has_estimate = ~estimates.isnan()
    fractions = (has_estimate & known).sum(0) / known.sum(0)
    assert fractions.tolist() == pytest.approx([coverage] * width, abs=0.03)
    is_compared = has_estimate & expected.isfinite()
    torch.testing.assert_close(estimates[is_compared], expected[is_compared])


def test_an_entry_never_contributes_to_its_own_estimate(device):
    x = torch.arange(300.0)[:, None].repeat(1, 3)
    x[torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) < 0.2] = nan
    data = Data(x=x, sens=torch.arange(300) % 2)
    distances = (compute_leave_one_out(NearestKnownRow(), data.to(device)) - x)[~x.isnan()].abs()
    assert distances.min() == 1
    # A neighbour is known with probability 0.8 · 0.8. Leaving out one entry would give 1.04.
    assert distances.mean() == pytest.approx(1 / (1 - 0.36**2), abs=0.06)


def test_column_statistics_exclude_the_hidden_entries_in_each_graph():
    graphs = [make_random_graph(40, seed=seed) for seed in range(2)]
    graphs[1].x += 100
    estimates = compute_leave_one_out(ColumnMaximum(), Batch.from_data_list(graphs))
    for graph, graph_estimates in zip(graphs, estimates.split(40), strict=True):
        for values, column_estimates in zip(graph.x.T, graph_estimates.T, strict=True):
            known = ~values.isnan()
            values, column_estimates = values[known], column_estimates[known]
            assert torch.isin(column_estimates, values).all()
            assert column_estimates[values.argmax()] < values.max()


def test_the_only_known_entry_of_a_column_is_never_hidden():
    data = make_random_graph()
    data.x[:, 0] = nan
    data.x[5, 0] = 3
    assert compute_leave_one_out(ColumnMaximum(), data)[5, 0].isnan()
    assert (ColumnMaximum(epsilon=0)(data).x[:, 0] == 3).all()


@every_mode
@pytest.mark.parametrize("has_categories", [False, True])
def test_matching_keeps_an_accurate_custom_imputer_accurate(run, has_categories):
    class SwappedColumns(Imputer):
        uses_graph = False

        def solve(self, problem):
            filled = problem.filled()
            return Estimate.filling(problem, torch.cat([filled[:, :2].flip(1), filled[:, 2:]], 1))

    data, truth = make_correlated_table(2, 2000, rate=0)
    data.x[:300, 0] = data.x[300:600, 1] = nan
    if has_categories:
        data.x = torch.column_stack([data.x, torch.arange(2000) % 3])
        data = MarkCategorical([2])(data)
    estimate_error, matched_error = (
        (run(SwappedColumns(epsilon=epsilon), data).x[:, :2] - truth).norm()
        for epsilon in (None, 100)
    )
    assert matched_error <= 1.5 * estimate_error


@pytest.mark.parametrize(
    ("options", "has_own_estimates", "expected_count"),
    [({}, False, 1), ({"epsilon": 0, "projection": "once"}, False, 1), ({"epsilon": 0}, True, 1),
     ({"epsilon": 0}, False, 6)],
)  # fmt: skip
@pytest.mark.parametrize("method", ["__call__", "fit"])
def test_folds_are_solved_once_and_only_if_needed(
    options, has_own_estimates, expected_count, method
):
    problems = []

    class RecordingImputer(ColumnMaximum):
        def solve(self, problem):
            problems.append(problem)
            mean = problem.learn("mean", lambda: problem.mean)
            return Estimate.filling(problem, mean, mean if has_own_estimates else None)

    data = make_random_graph()
    result = getattr(RecordingImputer(**options), method)(data)
    assert len(problems) == expected_count
    if method == "fit":
        result(data)
        assert len(problems) == expected_count + 1
