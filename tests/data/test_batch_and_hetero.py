"""Batches and heterogeneous graphs."""

import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Batch, HeteroData

from pyg_fair_impute import (
    FairProjection,
    FairQuantiles,
    FeaturePropagation,
    GlobalMean,
    InfeasibleError,
    MaskFeatures,
    NeighborMean,
)
from tests.support.graphs import make_random_graph, nan
from tests.support.imputers import every_imputer, every_linear_imputer, uses_graph
from tests.support.oracles import assert_within_tol, compute_risk


def make_dissimilar_graphs():
    """Return graphs that differ in size, scale, groups and missing rate."""
    shapes = [(30, 2, 1e-3, 0.5), (50, 4, 1e3, 0.8), (12, 1, 1, 0.3), (40, 3, 1, 0.6)]
    graphs = []
    for seed, (num_nodes, groups, scale, rate) in enumerate(shapes):
        graph = make_random_graph(num_nodes, 3, groups, rate, degree=2, weighted=True, seed=seed)
        graph.x, graph.sens = (graph.x + seed) * scale, graph.sens + seed
        graphs.append(graph)
    return graphs


def assert_batch_matches_single_graphs(transform, graphs, device="cpu"):
    batch = Batch.from_data_list(graphs).to(device)
    results = transform(batch).to_data_list()
    assert "missing_mask" not in batch[0] or "missing_mask" in graphs[0]
    for actual, graph in zip(results, graphs, strict=True):
        expected = transform(graph.cpu())
        assert_within_tol(actual.x, expected.x.double(), tol=2e-3)
        assert torch.equal(actual.missing_mask.cpu(), expected.missing_mask)
    return results


@every_linear_imputer
def test_batch_matches_single_graphs(make, backend):
    for graph in assert_batch_matches_single_graphs(
        make(epsilon=0), make_dissimilar_graphs(), backend
    ):
        assert (compute_risk(graph.x, graph.sens) <= 1e-6 * graph.x.abs().amax(0).cpu()).all()


def test_observed_bounds_are_computed_per_graph(backend):
    imputer = FeaturePropagation(
        epsilon=0, bounds="observed", infeasible="closest", projection="once"
    )
    assert_batch_matches_single_graphs(imputer, make_dissimilar_graphs(), backend)


def test_projection_of_a_batch_matches_single_graphs():
    assert_batch_matches_single_graphs(
        FairProjection(0), [GlobalMean()(graph) for graph in make_dissimilar_graphs()]
    )


def test_batch_may_have_string_labels_and_more_than_64_groups_in_total():
    graphs = [make_random_graph(20, groups=3, seed=seed) for seed in range(30)]
    for i, graph in enumerate(graphs):
        graph.sens = [f"{i}-{group}" for group in graph.sens.tolist()]
    assert_batch_matches_single_graphs(GlobalMean(epsilon=0, projection="once"), graphs)


def test_batch_may_contain_an_empty_graph():
    graphs = make_dissimilar_graphs()
    graphs.insert(1, graphs[0].subgraph(torch.zeros(30, dtype=torch.bool)))
    result = FeaturePropagation(epsilon=0, projection="once")(Batch.from_data_list(graphs))
    assert result[1].x.shape == (0, 3)
    assert_within_tol(
        result[2].x, FeaturePropagation(epsilon=0, projection="once")(graphs[2]).x.double(), 2e-3
    )


def test_batch_with_sparse_adjacency_matches_edge_index():
    graphs = [
        T.ToSparseTensor(layout=torch.sparse_csr)(graph) for graph in make_dissimilar_graphs()
    ]
    expected = NeighborMean()(Batch.from_data_list(make_dissimilar_graphs())).x
    torch.testing.assert_close(NeighborMean()(Batch.from_data_list(graphs)).x, expected)


@pytest.mark.parametrize("kind", ["uniform", "structural"])
def test_seeded_mask_is_the_same_in_a_batch(kind):
    mask = MaskFeatures(0.4, kind=kind, seed=3)
    graphs = make_dissimilar_graphs()
    for actual, graph in zip(
        mask(Batch.from_data_list(graphs)).to_data_list(), graphs, strict=True
    ):
        assert torch.equal(actual.missing_mask, mask(graph).missing_mask)


def test_errors_name_the_graph():
    graphs = make_dissimilar_graphs()
    graphs[3].x[:, 1] = graphs[3].sens.float()
    with pytest.raises(InfeasibleError, match="column 1 in graph 3"):
        GlobalMean(epsilon=0)(Batch.from_data_list(graphs))
    graphs[2].edge_weight[0] = -1
    with pytest.raises(ValueError, match="weights in graph 2"):
        NeighborMean()(Batch.from_data_list(graphs))
    graphs[1].x[:, 2] = nan
    with pytest.raises(ValueError, match="no known value in column 2 in graph 1"):
        GlobalMean()(Batch.from_data_list(graphs))


def test_edge_between_two_graphs_raises():
    batch = Batch.from_data_list(make_dissimilar_graphs())
    batch.edge_index[:, 0] = torch.tensor([0, 35])
    with pytest.raises(ValueError, match=r"no edge may join.*\(0, 35\)"):
        FeaturePropagation()(batch)


def make_user_item_graph(seed=0):
    """Return a graph with two user-user relations and no item-item one, and its user subgraph."""
    users = make_random_graph(seed=seed)
    data = HeteroData()
    data["user"].update({"x": users.x, "sens": users.sens})
    is_knows_edge = users.edge_index.sum(0) % 2 == 0
    data["user", "knows", "user"].edge_index = users.edge_index[:, is_knows_edge]
    data["user", "follows", "user"].edge_index = users.edge_index[:, ~is_knows_edge]
    data["item"].x = torch.arange(10.0).view(5, 2)
    data["shelf"].height = torch.ones(2)
    data["shelf"].num_nodes = 2
    data["user", "buys", "item"].edge_index = torch.stack([torch.arange(60), torch.arange(60) % 5])
    return data, users


@every_imputer
def test_each_node_type_is_imputed_over_its_same_type_relations(make, device):
    data, users = make_user_item_graph()
    result = make(epsilon=0.1)(data.to(device))
    torch.testing.assert_close(result["user"].x, make(epsilon=0.1)(users.to(device)).x)
    assert torch.equal(result["item"].x, data["item"].x)
    assert not result["item"].missing_mask.any()
    assert data["user"].x.isnan().any()


def test_weighted_and_unweighted_relations_are_summed():
    data, users = make_user_item_graph()
    knows = data["user", "knows", "user"]
    knows.edge_weight = torch.full((knows.num_edges,), 3.0)
    users.edge_weight = 1 + 2.0 * (users.edge_index.sum(0) % 2 == 0)
    torch.testing.assert_close(NeighborMean()(data)["user"].x, NeighborMean()(users).x)


@every_imputer
def test_node_type_without_relations_raises_if_the_imputer_needs_edges(make):
    data, _ = make_user_item_graph()
    data["item"].x[0, 0] = nan
    del data["user", "buys", "item"]
    if uses_graph(make()) and make().needs_graph:
        with pytest.raises(ValueError, match=r"No relation leads to the node type 'item'"):
            make()(data)
    else:
        assert make()(data)["item"].x.isfinite().all()


def test_epsilon_raises_if_no_node_type_has_groups():
    data, _ = make_user_item_graph()
    del data["user"].sens
    with pytest.raises(ValueError, match="no groups in node type 'user'"):
        GlobalMean(epsilon=0)(data)


def test_heterogeneous_batch_matches_single_graphs():
    graphs = [make_user_item_graph(seed)[0] for seed in range(3)]
    pipeline = T.Compose([MaskFeatures({0: 0.1, 1: 0.3}, seed=0), GlobalMean(epsilon=0)])
    batch = Batch.from_data_list(graphs)
    actual, expected = pipeline(batch)[1]["user"], pipeline(graphs[1])["user"]
    torch.testing.assert_close(actual.x, expected.x)
    assert torch.equal(actual.missing_mask, expected.missing_mask)
    assert "missing_mask" not in batch[1]["user"]


def make_graphs_with_uneven_group_counts():
    graphs = [make_random_graph(20, seed=seed, weighted=True) for seed in range(6)]
    graphs.insert(2, make_random_graph(400, groups=40, rate=0.7, weighted=True))
    return graphs


@every_linear_imputer
def test_batch_with_uneven_group_counts_matches_single_graphs(make):
    imputer = make(epsilon={0: "observed", ...: 0.3}, infeasible="closest")
    assert_batch_matches_single_graphs(imputer, make_graphs_with_uneven_group_counts())


def test_matching_with_uneven_group_counts_is_per_graph_and_errors_name_the_graph():
    graphs = [GlobalMean()(graph) for graph in make_graphs_with_uneven_group_counts()]
    assert_batch_matches_single_graphs(
        FairProjection(0.3, bounds=(-2, 2), infeasible="closest"), graphs
    )
    assert_batch_matches_single_graphs(FairQuantiles(), graphs)
    graphs[4].missing_mask[:, 1] = False
    graphs[4].x[:, 1] = 50 * graphs[4].sens
    with pytest.raises(InfeasibleError, match="column 1 in graph 4") as exc_info:
        FairProjection(9)(Batch.from_data_list(graphs))
    assert exc_info.value.feasible_epsilon == [9, 50, 9, 9]
