import math

import numpy as np
import pytest
import torch
from torch_geometric.data import Batch, Data
from torch_geometric.utils import to_dense_adj

from pyg_fair_impute import FeaturePropagation, GlobalMean, GraphRegularization
from pyg_fair_impute.datasets import two_group_sbm
from pyg_fair_impute.theory import convergence_rate


def build_path_graph(num_nodes, spacings):
    """Return a path on which each column is known at both ends and at multiples of its spacing."""
    node = torch.arange(num_nodes)
    known = (node[:, None] % torch.tensor(spacings) == 0) | (node[:, None] == num_nodes - 1)
    return Data(x=torch.where(known, 1.0, torch.nan), edge_index=torch.stack([node[1:], node[:-1]]))


@pytest.mark.parametrize(
    ("num_nodes", "spacings"), [(1500, [1499, 2, 30]), (100, [7, 7]), (100_000, [3, 10])]
)
def test_longest_missing_run_determines_the_rate_of_a_path(num_nodes, spacings, device):
    rates = convergence_rate(
        build_path_graph(num_nodes, spacings).to(device), FeaturePropagation(), True
    )
    assert rates.device.type == device.type
    assert rates.tolist() == pytest.approx([math.cos(math.pi / s) for s in spacings], abs=1e-7)


def test_small_weakly_connected_subgraph_determines_the_rate():
    data = build_path_graph(5001, [2])
    data.x = torch.cat([data.x, torch.full((2, 1), torch.nan)])
    data.edge_index = torch.cat([data.edge_index, torch.tensor([[0, 5001], [5001, 5002]])], dim=1)
    data.edge_weight = torch.cat([torch.ones(5000), torch.tensor([1e-12, 1e-9])])
    assert convergence_rate(data, FeaturePropagation()) == pytest.approx(1.001**-0.5, abs=1e-7)


@pytest.mark.parametrize(
    ("imputer", "beta"), [(FeaturePropagation(), 0.0), (GraphRegularization(beta=0.3), 0.3)]
)
def test_per_feature_rates_match_dense_norms(imputer, beta):
    data = two_group_sbm(200, intra=0.1, inter=0.01, num_features=4)
    missing = np.random.default_rng(0).random((200, 4)) < [0, 0.05, 0.5, 0.95]
    data.x[torch.from_numpy(missing)] = torch.nan
    adjacency = to_dense_adj(data.edge_index)[0].double().numpy()
    scales = np.sqrt(np.where(missing.T, 1, beta) / adjacency.sum(1))
    expected = [np.linalg.norm(scale[:, None] * adjacency * scale, 2) for scale in scales]
    rates = convergence_rate(data, imputer, per_feature=True)
    assert rates.tolist() == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("seed", [0, 1])
def test_rate_is_accurate_when_weights_span_many_orders_of_magnitude(seed):
    """Such weights cluster the largest eigenvalues, on which SciPy's ``eigsh`` fails."""
    rng = np.random.default_rng(seed)
    has_edge = rng.random((400, 400)) < 0.005
    adjacency = np.triu(has_edge * 10 ** rng.uniform(-14, 0, has_edge.shape))
    adjacency = np.maximum(adjacency, adjacency.T)
    degree = adjacency.sum(1)
    missing = (rng.random(400) < 0.9) & (degree > 0)
    data = Data(
        x=torch.tensor(np.where(missing, np.nan, 1.0)),
        edge_index=torch.tensor(np.stack(adjacency.nonzero())),
        edge_weight=torch.tensor(adjacency[adjacency > 0]),
    )
    scale = np.sqrt(missing / np.where(degree > 0, degree, 1))
    expected = np.linalg.norm(scale[:, None] * adjacency * scale, 2)
    assert convergence_rate(data, FeaturePropagation()) == pytest.approx(expected, abs=1e-7)


def test_batch_and_non_iterative_imputer_raise():
    with pytest.raises(ValueError, match=r"pass batch\[i\]"):
        convergence_rate(Batch.from_data_list([build_path_graph(4, [3])] * 2), FeaturePropagation())
    with pytest.raises(ValueError, match="Only an imputer that iterates"):
        convergence_rate(build_path_graph(4, [3]), GlobalMean())
