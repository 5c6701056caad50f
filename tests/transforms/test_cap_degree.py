import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Batch, Data, HeteroData

from pyg_fair_impute import CapDegree, FairQuantiles
from pyg_fair_impute.datasets import two_group_sbm
from pyg_fair_impute.nn import PreparedGraph
from tests.support.graphs import make_random_graph
from tests.support.oracles import compute_risk, to_dense_adjacency


@pytest.mark.parametrize("limit", [0.25, 4])
@pytest.mark.parametrize("directed", [False, True])
def test_weights_match_dense_reference(limit, directed, device):
    data = make_random_graph(weighted=True)
    if directed:
        data = data.edge_subgraph(data.edge_index[0] < data.edge_index[1])
    data.edge_index = torch.cat([data.edge_index, torch.arange(9).expand(2, -1)], 1)
    data.edge_weight = torch.cat([data.edge_weight, torch.full((9,), 7.0)])
    loops = np.diag(to_dense_adjacency(data).diagonal())
    edges = to_dense_adjacency(data) - loops
    degree = np.maximum(edges.sum(1), limit)
    actual = to_dense_adjacency(CapDegree(limit)(data.to(device))) - loops
    np.testing.assert_allclose(actual, edges * limit / np.maximum.outer(degree, degree), rtol=1e-6)
    assert actual.sum(1).max() == pytest.approx(limit)
    np.testing.assert_array_equal(to_dense_adjacency(data), edges + loops)


def test_duplicate_edges_count_toward_degree():
    data = Data(x=torch.zeros(2, 1), edge_index=torch.tensor([[0, 0, 1, 1], [1, 1, 0, 0]]))
    assert CapDegree()(data).edge_weight.tolist() == [0.5] * 4
    assert data.edge_weight is None


def test_batch_matches_individual_graphs():
    graphs = [make_random_graph(degree=degree) for degree in (2, 0, 9)]
    expected = torch.cat([CapDegree()(graph).edge_weight for graph in graphs])
    assert torch.equal(CapDegree()(Batch.from_data_list(graphs)).edge_weight, expected)


def test_gradients_pass_gradcheck():
    data = make_random_graph(12, weighted=True, dtype=torch.float64)
    data = data.edge_subgraph(data.edge_index[0] < data.edge_index[1])

    def compute_capped_weights(weight):
        data.edge_weight = weight
        return CapDegree()(data).edge_weight

    assert torch.autograd.gradcheck(compute_capped_weights, data.edge_weight.requires_grad_())


def test_capping_reduces_risk_after_gcn_aggregation():
    """One group has a much higher degree, so a GCN layer scales up its features."""
    data = two_group_sbm(600, group_fraction=0.1, intra=0.05, inter=0.01)
    data.x = data.x + 5
    data = FairQuantiles()(data)
    uncapped_risk, capped_risk = (
        compute_risk(PreparedGraph(graph).aggregate(graph.x, "gcn"), data.sens).max()
        for graph in (data, CapDegree(0.25)(data))
    )
    assert capped_risk < uncapped_risk / 3


@pytest.mark.parametrize("data", [T.ToSparseTensor()(make_random_graph()), HeteroData()])
def test_missing_edge_index_raises(data):
    with pytest.raises(ValueError, match="needs a Data with an edge_index"):
        CapDegree()(data)


@pytest.mark.parametrize("limit", [0, torch.inf, "1"])
def test_invalid_limit_raises(limit):
    with pytest.raises(ValueError, match="limit must be"):
        CapDegree(limit)


def test_unweighted_batch_gets_per_graph_weight_slices():
    graphs = [make_random_graph(20 + seed, seed=seed) for seed in range(3)]
    capped = CapDegree()(Batch.from_data_list(graphs))
    torch.testing.assert_close(capped[2].edge_weight, CapDegree()(graphs[2]).edge_weight)
