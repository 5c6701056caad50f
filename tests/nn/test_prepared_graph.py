import pytest
import torch
from torch.testing import assert_close
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GCNConv, SAGEConv
from torch_geometric.utils import to_dense_adj, to_undirected

from pyg_fair_impute import GlobalMean
from pyg_fair_impute.nn import ENCODERS, GCN, Encoder, PreparedGraph
from pyg_fair_impute.nn.two_layer import TwoLayers
from tests.support.graphs import make_random_graph

LAYERS = {layer.__name__: layer for layer in (GCNConv, SAGEConv, GATConv)}


def build_graph(num_columns=5, weighted=False):
    """Return a graph with some self-loops and some isolated nodes."""
    torch.manual_seed(0)
    pairs = torch.cat([torch.randint(36, (2, 150)), torch.arange(4).expand(2, 4)], 1)
    edge_index, weight = to_undirected(pairs, torch.rand(154, dtype=torch.float64) + 0.1)
    x = torch.randn(40, num_columns, dtype=torch.float64)
    return Data(x=x, edge_index=edge_index, edge_weight=weight if weighted else None)


@pytest.mark.parametrize("num_columns", [5, 40])
@pytest.mark.parametrize(
    ("kind", "weighted"),
    [(kind, False) for kind in (*LAYERS, *ENCODERS)] + [("GCNConv", True), ("GATConv", True)],
)
def test_outputs_and_gradients_match_pyg_layers(kind, weighted, num_columns, backend):
    data = build_graph(num_columns, weighted).to(backend)
    model = (
        TwoLayers(LAYERS[kind], num_columns, 3) if kind in LAYERS else Encoder(kind, num_columns)
    )
    model = model.to(backend, torch.float64).eval()
    for name, parameter in model.named_parameters():
        if "bias" in name:
            parameter.data.normal_()

    def compute_output_and_gradients(*edges):
        out = model(data.x, *edges)
        return out, torch.autograd.grad(
            out.square().sum(), list(model.parameters()), materialize_grads=True
        )

    expected = compute_output_and_gradients(data.edge_index, data.edge_weight)
    prepared = PreparedGraph(data)
    caching = prepared.remembering(data.x)
    for edges in (prepared, caching, caching):  # The last pass reads the cache.
        assert_close(compute_output_and_gradients(edges), expected)


def test_remembering_caches_only_its_argument():
    data = build_graph()
    prepared = PreparedGraph(data).remembering(data.x)
    first = prepared.aggregate(data.x, "sum")
    assert prepared.aggregate(data.x, "sum") is first
    assert_close(prepared.aggregate(2 * data.x, "sum"), 2 * first)
    assert not torch.allclose(prepared.drop_edges(0.5).aggregate(data.x, "sum"), first)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("probability", [0.0, 0.3, 0.9])
def test_drop_edges_matches_a_graph_without_those_edges(probability, weighted, device):
    data = build_graph(weighted=weighted).to(device)
    original = to_dense_adj(data.edge_index, edge_attr=data.edge_weight, max_num_nodes=40)[
        0
    ].double()
    dropped = PreparedGraph(data).drop_edges(probability)
    identity = torch.eye(40).to(data.x)
    remaining = dropped.aggregate(identity, "sum")
    edge_mask = remaining > 1e-9
    assert_close(remaining, original * edge_mask)
    assert_close(remaining.diagonal(), original.diagonal())
    off_diagonal_edges = (original > 0) & (identity == 0)
    assert 1 - edge_mask[off_diagonal_edges].double().mean().item() == pytest.approx(
        probability, abs=0.08
    )

    assert_close(
        dropped.aggregate(identity, "mean"),
        (remaining / remaining.sum(1, keepdim=True)).where(edge_mask, 0),
    )
    layer = GCNConv(40, 40, bias=False).to(data.x)
    layer.lin.weight.data = identity
    expected = layer(identity, edge_mask.nonzero().t().flip(0), remaining[edge_mask])
    assert_close(dropped.aggregate(identity, "gcn"), expected)


@pytest.mark.parametrize("num_nodes", [60, 20_000])
def test_autocast_output_is_close_to_float32(num_nodes):
    data = GlobalMean()(make_random_graph(num_nodes, 40))
    model = GCN(40, 2).eval()
    graph = PreparedGraph(data)
    with torch.autocast("cpu"):
        actual = model(data.x, graph)
    actual.sum().backward()
    torch.testing.assert_close(actual.float(), model(data.x, graph), atol=0.05, rtol=0.05)


def test_mean_aggregation_is_unchanged_by_subnormal_weights():
    data = GlobalMean()(make_random_graph())
    expected = PreparedGraph(data).aggregate(data.x, "mean")
    data.edge_weight = torch.full((data.num_edges,), 1e-41)
    torch.testing.assert_close(PreparedGraph(data).aggregate(data.x, "mean"), expected)
