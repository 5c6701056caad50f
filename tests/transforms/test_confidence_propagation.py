"""``ConfidencePropagation``, beyond the contract in ``test_common.py``."""

import pytest
import torch
from torch_geometric.data import Batch

from pyg_fair_impute import ConfidencePropagation, ConvergenceError, audit
from tests.support.graphs import (
    make_long_path,
    make_path_edges,
    make_random_graph,
    make_slowly_converging_grid,
    make_small_graph,
    nan,
)
from tests.support.mixing_oracles import impute_by_confidence
from tests.support.oracles import assert_within_tol


def test_path_matches_the_analytic_solution():
    """Node 1 weighs node 0 by 1 and node 2 by ¼; node 2 lies halfway."""
    data = make_small_graph(make_path_edges(5), [0, nan, nan, nan, 8])
    x = ConfidencePropagation(alpha=0.5, tol=1e-6)(data).x
    torch.testing.assert_close(x[:, 0], torch.tensor([0, 0.8, 4, 7.2, 8]))


@pytest.mark.parametrize(("alpha", "beta"), [(1e-4, 1), (0.1, 0), (0.5, 30), (0.999, 0.1)])
def test_alpha_and_beta_match_the_oracle(alpha, beta, backend):
    data = make_random_graph(80, degree=2, rate=0.95, weighted=True)
    x = ConfidencePropagation(alpha=alpha, beta=beta)(data.to(backend)).x
    assert_within_tol(x, impute_by_confidence(data, alpha, beta))


def test_path_is_filled_where_the_confidence_underflows():
    """A path with no known value takes that of the node it is attached to, at any length."""
    data = make_small_graph(make_path_edges(400), [0, 1, *[nan] * 398])
    assert_within_tol(ConfidencePropagation(alpha=0.1)(data).x, data.x.nan_to_num(1).double())


def test_columns_with_different_hop_depths_match_the_oracle():
    data = make_long_path(300)
    data.x = data.x.repeat(1, 3)
    data.x[::7, 1] = torch.linspace(0, 6, 43).sin()
    data.x[100, 2] = -5
    x = ConfidencePropagation(alpha=0.7)(data).x
    assert_within_tol(x, impute_by_confidence(data, alpha=0.7))


def test_gradcheck_across_hop_distance_bands():
    data = make_small_graph(make_path_edges(16), [0.0] * 16, dtype=torch.float64)
    data.missing_mask = ~torch.isin(torch.arange(16), torch.tensor([0, 1, 15]))
    x = torch.linspace(1, 9, 32).double().sin().view(16, 2)
    weight = torch.linspace(1, 2, 15).double()

    def impute_features(x, weight):
        data.x, data.edge_weight = x, weight
        return ConfidencePropagation(alpha=0.05, tol=1e-8)(data).x

    inputs = x.requires_grad_(), weight.requires_grad_()
    assert torch.autograd.gradcheck(impute_features, inputs, eps=1e-4, fast_mode=True)


def test_batch_with_more_columns_than_nodes_matches_the_oracle():
    graphs = [make_random_graph(num_nodes, 40, seed=num_nodes) for num_nodes in (9, 14, 50)]
    graphs[1].x[:, 3] = graphs[1].x[:, 3] * 0 + 5
    result = ConfidencePropagation()(Batch.from_data_list(graphs))
    for actual, graph in zip(result.to_data_list(), graphs, strict=True):
        assert_within_tol(actual.x, impute_by_confidence(graph))


@pytest.mark.parametrize("beta", [0, 1])
def test_mixes_columns_reflects_the_dependence_on_other_columns(beta):
    data = make_random_graph()
    imputer = ConfidencePropagation(beta=beta)
    with_other_columns = imputer(data).x[:, :1]
    data.x = data.x[:, :1]
    assert torch.allclose(imputer(data).x, with_other_columns, atol=0.02) != imputer.mixes_columns


def test_convergence_error_names_the_column():
    data = make_slowly_converging_grid()
    with pytest.raises(ConvergenceError, match=r"in column 1, with max_iter=3.*alpha"):
        ConfidencePropagation(max_iter=3)(data)


@pytest.mark.parametrize(
    ("option", "value"), [("alpha", 0), ("alpha", 1), ("beta", -1), ("beta", torch.inf), ("tol", 0)]
)
def test_option_out_of_range_raises(option, value):
    with pytest.raises(ValueError, match=f"{option} must be"):
        ConfidencePropagation(**{option: value})


def test_audit_reports_a_gap_equal_to_epsilon():
    frame = audit(
        make_random_graph(), ConfidencePropagation(epsilon=0.01, projection="once")
    ).to_frame()
    assert frame["gap_with_epsilon"].tolist() == pytest.approx([0.01] * 4, abs=1e-6)
