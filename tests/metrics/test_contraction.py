"""Tests of α's input formats. Its value is checked against dense matrices in properties/."""

import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Batch, Data, HeteroData

from pyg_fair_impute import (
    FairProjection,
    FeaturePropagation,
    GlobalMean,
    GraphRegularization,
    NeighborMean,
)
from pyg_fair_impute.metrics import contraction_coefficient
from tests.properties.theorem_cases import Case

every_imputer = pytest.mark.parametrize(
    "imputer",
    [GlobalMean(), NeighborMean(), FeaturePropagation(), GraphRegularization()],
    ids=lambda imputer: type(imputer).__name__,
)


def make_graph(seed=0, num_nodes=12, num_columns=3):
    generator = torch.Generator().manual_seed(seed)
    x = torch.rand(num_nodes, num_columns, generator=generator)
    x[1:][x[1:] < 0.5] = torch.nan
    edge_index = torch.randint(num_nodes, (2, 2 * num_nodes), generator=generator).unique(dim=1)
    return Data(x=x, edge_index=edge_index, sens=torch.arange(num_nodes) % 3 % 2)


def compute_dense_alpha(data, imputer, columns=range(3)):
    weights = torch.zeros(data.num_nodes, data.num_nodes, dtype=torch.float64)
    weights[*data.edge_index] = weights[*data.edge_index.flip(0)] = 1
    known = ~data.x.isnan().numpy()
    sens = data.sens.numpy()
    return [
        abs(Case(weights.numpy(), None, known[:, c], sens).compute_factor(imputer)) for c in columns
    ]


@every_imputer
def test_is_the_same_before_and_after_imputing(imputer, device):
    expected = compute_dense_alpha(make_graph(), imputer)
    data = make_graph().to(device)
    for variant in (data, imputer(data), T.ToSparseTensor(layout=torch.sparse_csr)(data)):
        alpha = contraction_coefficient(variant, imputer, per_feature=True)
        assert alpha.device.type == device.type
        assert alpha.tolist() == pytest.approx(expected)
        assert contraction_coefficient(variant, imputer) == pytest.approx(max(expected))


@every_imputer
def test_matches_the_dense_alpha_across_column_blocks(imputer):
    data = make_graph(num_nodes=500, num_columns=1100)
    columns = [0, 1039, 1040, 1099]
    alpha = contraction_coefficient(data, imputer, per_feature=True)
    assert alpha[columns].tolist() == pytest.approx(compute_dense_alpha(data, imputer, columns))


@every_imputer
def test_batch_alpha_is_the_maximum_over_graphs_with_any_two_groups(imputer, device):
    graphs = [make_graph(seed, 8 + seed) for seed in range(4)]
    expected = (
        torch.tensor([compute_dense_alpha(graph, imputer) for graph in graphs]).amax(0).tolist()
    )
    graphs[1].sens += 1
    batch = Batch.from_data_list(graphs).to(device)
    assert contraction_coefficient(batch, imputer, True).tolist() == pytest.approx(expected)


def test_group_options_default_to_the_imputers():
    data = make_graph()
    data.sens[:2] = 2
    expected = pytest.approx(max(compute_dense_alpha(data, NeighborMean())))
    data.sex, data.sens = data.sens, None
    assert contraction_coefficient(data, NeighborMean(sens="sex", unknown_group=2)) == expected
    assert contraction_coefficient(data, NeighborMean(), sens="sex", unknown_group=2) == expected
    assert contraction_coefficient(data, NeighborMean(sens="sex"), mask=data.sex < 2) == expected


def test_returns_the_maximum_over_node_types():
    data = HeteroData()
    imputer = FeaturePropagation()
    alphas = {}
    for seed, name in enumerate(["user", "shop"]):
        graph = make_graph(seed)
        data[name].x, data[name].sens = graph.x, graph.sens
        data[name, "to", name].edge_index = graph.edge_index
        alphas[name] = max(compute_dense_alpha(graph, imputer))
        assert contraction_coefficient(data, imputer, node_type=name) == pytest.approx(alphas[name])
    assert contraction_coefficient(data, imputer) == pytest.approx(max(alphas.values()))


def test_alpha_is_zero_for_a_column_filled_with_a_constant():
    data = make_graph()
    data.x[:, 1] = torch.nan
    alpha = contraction_coefficient(data, GlobalMean(fill_value=1.0), per_feature=True)
    assert alpha[1].item() == pytest.approx(0)
    with pytest.raises(ValueError, match=r"column 1: .*fill_value"):
        contraction_coefficient(data, GlobalMean())


def test_unsupported_imputer_or_group_count_raises():
    with pytest.raises(ValueError, match="mean aggregation only"):
        contraction_coefficient(make_graph(), FairProjection(0.1))
    graphs = [make_graph(), make_graph()]
    graphs[1].sens[0] = 2
    with pytest.raises(ValueError, match="exactly two groups in graph 1:"):
        contraction_coefficient(Batch.from_data_list(graphs), GlobalMean())
    with pytest.raises(ValueError, match="fewer than two"):
        contraction_coefficient(make_graph(), GlobalMean(unknown_group=0))
