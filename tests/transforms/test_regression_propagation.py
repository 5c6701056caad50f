"""``RegressionPropagation`` learns real dependencies, and does not overfit to noise."""

import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.utils import grid

from pyg_fair_impute import (
    ConvergenceError,
    GlobalMean,
    MaskFeatures,
    NeighborMean,
    RegressionPropagation,
    audit,
)
from pyg_fair_impute.datasets import GermanCredit
from tests.support.graphs import make_random_graph, make_slowly_converging_grid
from tests.support.mixing_oracles import impute_by_regression
from tests.support.oracles import assert_within_tol


def sample_normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def compute_column_errors(imputer, data, rate=0.5):
    """Return each column's RMS error on the missing entries, in standard deviations."""
    result = imputer(MaskFeatures(rate, seed=0)(data))
    mean_squared_error = (result.x - data.x).square().sum(0) / result.missing_mask.sum(0)
    return mean_squared_error.sqrt() / data.x.std(0)


@pytest.mark.parametrize("rate", [0.3, 0.9])
@pytest.mark.parametrize("degree", [2, 30])
@pytest.mark.parametrize("self_loops", [False, True])
def test_uninformative_edges_are_as_accurate_as_the_mean(rate, degree, self_loops):
    """An entry that predicts itself, through a self-loop or two hops, would be target leakage."""
    data = Data(
        x=sample_normal(3000, 6), edge_index=make_random_graph(3000, degree=degree).edge_index
    )
    if self_loops:
        data.edge_index = torch.cat([data.edge_index, torch.arange(3000).expand(2, -1)], 1)
    mean_imputer_error = compute_column_errors(GlobalMean(), data, rate).mean()
    assert (
        compute_column_errors(RegressionPropagation(), data, rate).mean()
        < 1.003 * mean_imputer_error
    )


def test_each_column_uses_its_best_predictor():
    edge_index, position = grid(50, 50)
    smooth = (position[:, 0] / 8).sin()
    factor, noise = sample_normal(2, 2500)
    data = Data(x=torch.stack([smooth, factor, -3 * factor, noise], 1), edge_index=edge_index)
    errors = compute_column_errors(RegressionPropagation(), data, rate=0.2)
    assert errors[0] < 0.05

    def impute_from_correlated_column(masked):
        x = masked.x.clone()
        x[:, 1] = x[:, 1].where(~x[:, 1].isnan(), x[:, 2].nan_to_num(0) / -3)
        return Data(x=x, missing_mask=masked.missing_mask)

    assert (
        errors[1] < 1.02 * compute_column_errors(impute_from_correlated_column, data, rate=0.2)[1]
    )
    assert errors[3] < 1.002 * compute_column_errors(GlobalMean(), data, rate=0.2)[3]


def test_negatively_correlated_neighbors_are_predicted():
    pairs = torch.arange(2000).view(-1, 2).t()
    data = Data(x=(sample_normal(1000, 1) * torch.tensor([1, -1])).view(-1, 1), edge_index=pairs)
    assert compute_column_errors(RegressionPropagation(), data, rate=0.1) < 0.45


def test_estimates_reach_beyond_two_hops():
    edge_index, position = grid(60, 60)
    data = Data(x=(position / 12).sin(), edge_index=edge_index)
    assert compute_column_errors(RegressionPropagation(), data, rate=0.98).max() < 0.45


def test_result_is_independent_of_labels_and_groups():
    data = make_random_graph(200)
    data.y = data.sens
    unlabeled = Data(x=data.x, edge_index=data.edge_index)
    assert torch.equal(RegressionPropagation()(data).x, RegressionPropagation()(unlabeled).x)


def test_result_is_within_the_known_range():
    data = Data(
        x=sample_normal(500, 1) * torch.tensor([1, 0.3]) + 0.1, edge_index=torch.empty(2, 0)
    )
    data.missing_mask = torch.stack([torch.zeros(500).bool(), data.x[:, 0] > 1], 1)
    x = RegressionPropagation()(data).x[:, 1]
    assert x.max() == x[~data.missing_mask[:, 1]].max()
    assert x[data.missing_mask[:, 1]].min() > 0.2


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_result_is_invariant_to_scaling_the_weights(scale):
    data = make_random_graph(200, weighted=True)
    exact = impute_by_regression(data)
    data.edge_weight = data.edge_weight * scale
    assert_within_tol(RegressionPropagation()(data).x, exact)


def test_batch_with_more_columns_than_nodes_matches_the_oracle():
    """The columns share a factor, so that the regression on the others is not shrunk away."""
    graphs = [
        make_random_graph(num_nodes, 30, rate=0.2, seed=num_nodes) for num_nodes in (33, 45, 150)
    ]
    for graph in graphs:
        graph.x = graph.x + 3 * sample_normal(graph.num_nodes, 1)
    graphs[1].x[:, 3] = graphs[1].x[:, 3] * 0 + 5
    result = RegressionPropagation()(Batch.from_data_list(graphs))
    for actual, graph in zip(result.to_data_list(), graphs, strict=True):
        assert_within_tol(actual.x, impute_by_regression(graph))


def test_gradcheck_through_the_learned_coefficients():
    data = make_random_graph(120, 3, degree=2, weighted=True, dtype=torch.float64)
    data.missing_mask = data.x.isnan()

    def impute_features(x, weight):
        data.x, data.edge_weight = x, weight
        return RegressionPropagation(tol=1e-11)(data).x

    x = data.x.nan_to_num(0) + 5 * sample_normal(120, 1)
    inputs = x.requires_grad_(), data.edge_weight.requires_grad_()
    assert torch.autograd.gradcheck(impute_features, inputs, fast_mode=True)


def test_convergence_error_names_the_column():
    data = make_slowly_converging_grid()
    with pytest.raises(ConvergenceError, match="in column 1, with max_iter=3"):
        RegressionPropagation(max_iter=3)(data)


def test_audit_reports_a_gap_equal_to_epsilon():
    frame = audit(
        make_random_graph(), RegressionPropagation(epsilon=0.01, projection="once")
    ).to_frame()
    assert frame["gap_with_epsilon"].tolist() == pytest.approx([0.01] * 4, abs=1e-6)


def test_error_is_below_neighbor_mean_on_german_credit(data_root):
    data = GermanCredit(data_root)[0]
    regression_error = compute_column_errors(RegressionPropagation(), data).nanmean()
    assert regression_error < 0.9 * compute_column_errors(NeighborMean(), data).nanmean()
