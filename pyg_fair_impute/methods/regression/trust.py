"""The weight that a fitted regression gives its graph model, as a function of a node's degree.

The graph model's coefficients hold for the degrees of the training graph. With fewer neighbours its
predictors are noisier, and its error can exceed that of the column's mean. So a fit also learns a
model without edges, and interpolates between the two. The weight of each degree bin is the
least-squares one on the training graph and on random induced subgraphs, which are sparser.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.linalg import Adjacency
from pyg_fair_impute.linalg.adjacency import build_undirected_adjacency
from pyg_fair_impute.linalg.tensors import mix64_
from pyg_fair_impute.methods.regression.neighborhood import Neighborhood

# Each subgraph's mean degree is lower than the previous one's by this factor.
_THINNING_FACTOR = 4
_MIN_SUBGRAPH_NODES = 1024
# The strength of a weight's prior, as a sum of squared differences between the two models.
_PENALTY = 10.0
# Most new nodes resemble the training graph's, so those count this many times a subgraph's.
_TRAINING_GRAPH_WEIGHT = 4


class TrustSample(NamedTuple):
    """Both models' predictions [n, C] of ``z``, and the nodes' ``degree_bins`` [n]."""

    degree_bins: Tensor
    z: Tensor
    known_mask: Tensor
    graph_prediction: Tensor
    edgeless_prediction: Tensor


def compute_degree_bins(neighborhood: Neighborhood, neighbor_prediction: Tensor) -> Tensor:
    """Return each node's bin [N]: 1 plus the rounded base-2 logarithm of its number of neighbours.

    The number is the effective one, if the edges have weights. The bin is 0 where
    ``neighbor_prediction`` is zero in every column, as on a node that reaches no known entry.
    """
    neighbor_count = (neighborhood.adjacency.degree / neighborhood.edge_scale).detach()[:, 0]
    bins = neighbor_count.clamp(min=1).log2().round().long() + 1
    return bins * ((neighbor_count > 0) & neighbor_prediction.detach().any(1))


def find_trusted_bin(degree_bins: Tensor, known_mask: Tensor) -> int:
    """Return the lowest bin with weight 1: the lower quartile of the training nodes' bins."""
    training_bins = degree_bins[(degree_bins > 0) & known_mask.any(1)]
    return int(training_bins.kthvalue(len(training_bins) // 4 + 1)[0]) if len(training_bins) else 1


def iter_sparse_subgraphs(
    adjacency: Adjacency, trusted_bin: int
) -> Iterator[tuple[Tensor, Adjacency]]:
    """Yield the node indices and edges of ever sparser subgraphs, until most degrees are 2 or less.

    The nodes are hashed into k parts, and only the edges within a part are kept, which divides the
    degrees by k. A subgraph has as many parts as it takes to reach ``_MIN_SUBGRAPH_NODES``.
    """
    node_count = adjacency.num_nodes
    hashes = mix64_(torch.arange(1, node_count + 1, device=adjacency.col.device))
    row, col, weight = adjacency.row, adjacency.col, adjacency.weight
    part_count = 1
    while 2 * part_count < 2 ** (trusted_bin - 1):
        part_count *= _THINNING_FACTOR
        part_index = (hashes % part_count).int()
        # Each partition refines the previous one, so an edge that was dropped stays dropped.
        edge_index = (part_index[row] == part_index[col]).nonzero()[:, 0]
        row, col = row[edge_index], col[edge_index]
        weight = None if weight is None else weight[edge_index]
        node_mask = part_index < _MIN_SUBGRAPH_NODES * part_count / node_count
        if node_mask.any():
            subgraph = build_undirected_adjacency(row.long(), col.long(), weight, node_count)
            yield node_mask.nonzero()[:, 0], subgraph.select_nodes(node_mask)


def fit_trust_table(samples: Iterable[TrustSample], trusted_bin: int, pool_columns: bool) -> Tensor:
    """Return the graph model's weights [trusted_bin + 1, C], which are 0 in the first bin.

    They are 1 in the last, which also stands for all higher degrees. In between, a column's weight
    is shrunk towards the pooled weight of all columns, and that towards 1. The first of
    ``samples`` is the training graph's.
    """
    sums = (_sum_by_bin(sample, trusted_bin) for sample in samples)
    products, squares = sum(sums, start=_TRAINING_GRAPH_WEIGHT * next(sums))
    pooled = (products.sum(1, keepdim=True) + _PENALTY) / (squares.sum(1, keepdim=True) + _PENALTY)
    weights = pooled if pool_columns else (products + _PENALTY * pooled) / (squares + _PENALTY)
    weights = weights.expand_as(products).clamp(0, 1)
    return torch.cat([torch.zeros_like(weights[:1]), weights[1:-1], torch.ones_like(weights[:1])])


def _sum_by_bin(sample: TrustSample, trusted_bin: int) -> Tensor:
    """Return the numerators and denominators [2, bins, C] of the least-squares weights."""
    rows = ((sample.degree_bins > 0) & (sample.degree_bins < trusted_bin)).nonzero()[:, 0]
    degree_bins, z, known_mask, graph_prediction, edgeless_prediction = (
        field[rows] for field in sample
    )
    difference = (graph_prediction - edgeless_prediction) * known_mask
    # A matrix product, since a scatter on a GPU would sum in a different order each time.
    one_hot = (torch.arange(trusted_bin + 1, device=z.device)[:, None] == degree_bins).to(z.dtype)
    sums = one_hot @ (difference * (z - edgeless_prediction)), one_hot @ difference.square()
    return torch.stack(sums).double()
