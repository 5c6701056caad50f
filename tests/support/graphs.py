"""Graphs for the tests. NaN marks a missing entry."""

import torch
from torch_geometric.data import Data
from torch_geometric.utils import grid, remove_self_loops, to_undirected

nan = float("nan")


def make_small_graph(edges, x, sens=None, dtype=torch.float32):
    """Return a graph with one feature column, from lists of edges, values and groups."""
    edge_index = torch.tensor(edges, dtype=torch.long).reshape(-1, 2).t()
    data = Data(x=torch.tensor(x, dtype=dtype)[:, None], edge_index=edge_index)
    if sens is not None:
        data.sens = torch.tensor(sens)
    return data


def make_path_edges(num_nodes):
    return [(i, i + 1) for i in range(num_nodes - 1)]


def make_random_graph(
    num_nodes=60, columns=4, groups=2, rate=0.5, degree=4, weighted=False, seed=0, dtype=None
):
    """Return a graph with sorted, symmetric edges and a fraction ``rate`` of ``x`` missing.

    The groups differ in their means, and each has a missing entry in every column.
    """
    generator = torch.Generator().manual_seed(seed)
    pairs = torch.randint(num_nodes, (2, num_nodes * degree // 2), generator=generator)
    pairs = remove_self_loops(pairs)[0]
    weight = (0.2 + torch.rand(pairs.size(1), generator=generator)).to(dtype)
    edge_index, weight = to_undirected(pairs, weight, num_nodes)
    sens = torch.arange(num_nodes) % groups
    x = torch.randn(num_nodes, columns, generator=generator)
    x = (x + torch.randn(groups, columns, generator=generator)[sens]).to(dtype)
    missing = torch.rand(x.shape, generator=generator) < rate
    missing[:groups] = True
    missing[groups : groups + 2] = False
    data = Data(x=x.masked_fill(missing, nan), edge_index=edge_index, sens=sens)
    if weighted:
        data.edge_weight = weight
    return data


def make_long_path(num_nodes=1500):
    """Return a path of which only the two end nodes are known."""
    return make_small_graph(make_path_edges(num_nodes), [0.0, *[nan] * (num_nodes - 2), 1.0])


def make_sparse_grid(side=50, known=5):
    """Return a square grid with ``known`` known entries in each of two columns."""
    generator = torch.Generator().manual_seed(0)
    x = torch.full((side * side, 2), nan)
    for column in x.t():
        known_rows = torch.randperm(len(x), generator=generator)[:known]
        column[known_rows] = torch.randn(known, generator=generator)
    return Data(x=x, edge_index=remove_self_loops(grid(side, side)[0])[0])


def make_slowly_converging_grid(side=30):
    """Return a grid with a constant column, and one that needs many iterations to converge."""
    data = make_sparse_grid(side, known=2)
    data.x[:, 0] = 1
    return data


def make_bridged_cliques(size=60, bridge=1e-3):
    """Return two cliques joined by one edge of weight ``bridge``.

    The second clique has no known value, and the edge leads to a node far from the mean.
    """
    generator = torch.Generator().manual_seed(0)
    clique = torch.combinations(torch.arange(size)).t()
    edge_index = torch.cat([clique, clique + size, torch.tensor([[0], [size]])], 1)
    weight = 0.1 + torch.rand(edge_index.size(1), generator=generator)
    weight[-1] = bridge
    x = torch.full((2 * size, 1), nan)
    x[: size // 2] = torch.rand(size // 2, 1, generator=generator)
    x[0] = 3
    return Data(x=x, edge_index=edge_index, edge_weight=weight)


def make_disconnected_graph():
    """Return a graph with many connected components that have no known value."""
    return make_random_graph(200, degree=1, rate=0.8, weighted=True)


def make_edgeless_graph():
    return make_random_graph(20, degree=0)


# Ill-conditioned and degenerate graphs.
ILL_CONDITIONED_GRAPHS = {
    "long_path": make_long_path,
    "grid": make_sparse_grid,
    "weak_bridge": make_bridged_cliques,
    "unreachable": make_disconnected_graph,
    "edgeless": make_edgeless_graph,
}
