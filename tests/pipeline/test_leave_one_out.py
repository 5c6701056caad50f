"""The built-in imputers' leave-one-out estimates, against hiding each entry and solving again."""

from functools import partial

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import add_self_loops

from pyg_fair_impute import FeaturePropagation, NeighborMean
from tests.support.graphs import make_random_graph, nan
from tests.support.imputers import ALL_IMPUTERS, DEFAULT_IMPUTERS
from tests.support.pipeline import compute_leave_one_out

GRAPH_IMPUTERS = {
    name: ALL_IMPUTERS[name] for name in (*DEFAULT_IMPUTERS, "paper", "trees") if name != "global"
}
SAMPLE_SIZE = 20


def make_community_graph(node_count=300, community_size=15):
    """Return a graph with two columns that depend on the community, and 30% missing."""
    generator = torch.Generator().manual_seed(0)
    community = torch.arange(node_count) // community_size
    means, noise = torch.randn(2, node_count, 2, generator=generator)
    x = means[community] + 0.5 * noise
    x[torch.rand(x.shape, generator=generator) < 0.3] = nan
    is_edge = (community[:, None] == community) & (
        torch.rand(node_count, node_count, generator=generator) < 0.5
    )
    return Data(x=x, edge_index=is_edge.triu(1).nonzero().T, sens=torch.arange(node_count) % 2)


def estimate_by_hiding(imputer, data, rows):
    """Return the estimate of column 0 in each of ``rows``, while that entry alone is hidden."""
    estimates = []
    for row in rows:
        hidden = data.clone()
        hidden.x[row, 0] = nan
        estimates.append(imputer(hidden).x[row, 0])
    return torch.stack(estimates)


@pytest.mark.parametrize("make", GRAPH_IMPUTERS.values(), ids=GRAPH_IMPUTERS)
@pytest.mark.slow
def test_leave_one_out_estimates_are_near_those_of_hiding_each_entry(make):
    data = make_community_graph()
    data.edge_index, _ = add_self_loops(data.edge_index)
    rows = (~data.x[:, 0].isnan()).nonzero()[::7, 0][:SAMPLE_SIZE]
    expected = estimate_by_hiding(make(), data, rows)
    actual = compute_leave_one_out(make(), data)[rows, 0]
    # A known value still reaches its own estimate through its missing neighbours.
    assert (actual - expected).norm() <= 0.15 * (data.x[rows, 0] - expected).norm()


@pytest.mark.parametrize(
    ("make", "rate"),
    [(NeighborMean, 0.5), (partial(FeaturePropagation, tol=1e-6), 0)],
    ids=["neighbor", "propagation"],
)
def test_estimates_from_known_neighbors_are_exact_with_weights_and_self_loops(make, rate, backend):
    data = make_random_graph(30, columns=1, rate=rate, degree=12, weighted=True)
    if not rate:
        data.x = data.x.nan_to_num(0)
    data.edge_index, data.edge_weight = add_self_loops(data.edge_index, data.edge_weight, 2.0)
    rows = (~data.x[:, 0].isnan()).nonzero()[:, 0]
    expected = estimate_by_hiding(make(), data, rows)
    actual = compute_leave_one_out(make(), data.to(backend))[rows, 0]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", [name for name in DEFAULT_IMPUTERS if name != "regression"])
def test_a_node_with_no_neighbor_is_estimated_by_the_mean(name):
    data = make_random_graph(degree=0)
    data.edge_index = torch.tensor([[0, 2], [1, 2]])
    estimates, known = compute_leave_one_out(DEFAULT_IMPUTERS[name](), data), ~data.x.isnan()
    known[:2] = False
    torch.testing.assert_close(estimates[known], data.x.nanmean(0).expand_as(data.x)[known])
