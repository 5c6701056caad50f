import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components as scipy_components
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from pyg_fair_impute.linalg.adjacency import (
    InvalidEdgesError,
    build_undirected_adjacency,
    find_connected_components,
)
from tests.support.oracles import to_dense_adjacency


def assert_matches_dense_adjacency(edge_index, weight, num_nodes, device):
    expected = to_dense_adjacency(
        Data(edge_index=edge_index, edge_weight=weight, num_nodes=num_nodes)
    )
    adjacency = build_undirected_adjacency(
        *edge_index.to(device), weight if weight is None else weight.to(device), num_nodes
    )
    product = adjacency @ torch.eye(num_nodes, device=device)
    np.testing.assert_allclose(product.cpu(), expected, rtol=1e-6)
    np.testing.assert_allclose(adjacency.degree.cpu()[:, 0], expected.sum(1), rtol=1e-6)
    components = find_connected_components(adjacency)
    count, labels = scipy_components(expected > 0)
    assert components.count == count
    assert count == 1 or components.index.tolist() == labels.tolist()


@given(
    edges=st.lists(
        st.tuples(st.integers(0, 11), st.integers(0, 11), st.sampled_from([0, 0.5, 1, 3]))
    ),
    weighted=st.booleans(),
    coalesced=st.booleans(),
)
def test_any_edge_list_matches_the_dense_adjacency(edges, weighted, coalesced, backend):
    table = torch.tensor(edges, dtype=torch.float32).reshape(-1, 3)
    edge_index = table[:, :2].t().long()
    weight = table[:, 2]
    if coalesced:
        edge_index, weight = to_undirected(edge_index, weight, 12)
    assert_matches_dense_adjacency(edge_index, weight if weighted else None, 12, backend)


@pytest.mark.parametrize("change", ["none", "flip", "drop", "repeat", "weight", "swap"])
@pytest.mark.parametrize("position", [0, 2047, 2048, -1])
def test_one_change_to_a_coalesced_symmetric_list_is_detected(change, position, backend):
    generator = torch.Generator().manual_seed(0)
    pairs = torch.randint(900, (2, 4000), generator=generator)
    edge_index, weight = to_undirected(pairs, torch.rand(4000, generator=generator), 1000)
    order = list(range(len(weight)))
    if change == "drop":
        del order[position]
    elif change == "repeat":
        order.insert(position, order[position])
    elif change == "swap":
        order[position], order[500] = order[500], order[position]
    elif change == "weight":
        weight[position] += 1
    edge_index = edge_index.flip(0) if change == "flip" else edge_index
    assert_matches_dense_adjacency(edge_index[:, order], weight[order], 1000, backend)


def test_components_of_a_shuffled_path(backend):
    order = torch.randperm(700, generator=torch.Generator().manual_seed(0))
    edge_index = torch.stack([order[:-1], order[1:]])
    assert_matches_dense_adjacency(edge_index[:, torch.arange(699) % 200 > 0], None, 700, backend)


@pytest.mark.parametrize(
    ("node", "weight"), [(-1, 1), (3, 1), (2**32, 1), (0, -1), (0, torch.nan), (0, torch.inf)]
)
def test_invalid_edges_raise(node, weight, backend):
    row, col = torch.tensor([[0, 1, node], [1, 2, 2]], device=backend)
    with pytest.raises(InvalidEdgesError):
        build_undirected_adjacency(row, col, torch.tensor([1.0, 1.0, weight], device=backend), 3)
