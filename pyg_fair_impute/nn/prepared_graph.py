"""A graph converted to CSR once, so that each layer's aggregation is one sparse product."""

from copy import copy
from functools import cached_property
from math import log1p
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch_geometric.data import Data
from torch_geometric.nn import GATConv, GCNConv, GINConv, MessagePassing, SAGEConv

from pyg_fair_impute.data import get_node_sets, read_graph
from pyg_fair_impute.data.graph import DEFAULT_WEIGHT
from pyg_fair_impute.linalg import Adjacency
from pyg_fair_impute.linalg.gcn import propagate_gcn
from pyg_fair_impute.nn.attention import SparseAttention

Aggregation = Literal["sum", "mean", "gcn"]

# Aggregating before the linear map saves a backward product, which is faster up to this width.
_MAX_CHANNELS_TO_AGGREGATE_FIRST = 32


class PreparedGraph:
    """A replacement for ``edge_index`` in this package's models, which makes them much faster.

    The edges are read as the imputers read them: as undirected. Weights are used in every
    layer but GAT's, including GIN's sum and GraphSAGE's mean, and get no gradient.

    Args:
        data: A graph with ``x``, and ``edge_index`` or ``adj_t``, on the device to train on.
        edge_weight: The edge attribute that holds the weights. None ignores them.

    Example:
        >>> from pyg_fair_impute.datasets import two_group_sbm
        >>> from pyg_fair_impute.nn import GCN
        >>> data, model = two_group_sbm(100), GCN(10, 2).eval()
        >>> fast, plain = model(data.x, PreparedGraph(data)), model(data.x, data.edge_index)
        >>> torch.allclose(fast, plain, atol=1e-5)
        True
    """

    def __init__(self, data: Data, edge_weight: str | None = DEFAULT_WEIGHT) -> None:
        with torch.no_grad():
            graph = read_graph(get_node_sets(data)[0], edge_weight)
        weight = None if graph.weight is None else graph.weight.detach()
        self._adjacency = Adjacency(graph.rowptr, graph.col, weight)
        self._degree = self._adjacency.degree
        self._added_self_loops = self._adjacency.missing_self_loops
        # The row, column and weight of each dropped entry, which products subtract.
        self._dropped_edges: tuple[Tensor, Tensor, Tensor] | None = None
        self._cached_input: Tensor | None = None
        self._cached_aggregates: dict[Aggregation, Tensor] = {}

    def remembering(self, x: Tensor) -> "PreparedGraph":
        """Return a graph that caches the aggregates of the tensor ``x``, which must not change."""
        graph = copy(self)
        graph._cached_input = None if x.requires_grad else x
        graph._cached_aggregates = {}
        return graph

    def drop_edges(self, probability: float) -> "PreparedGraph":
        """Return the original graph with each edge dropped with ``probability``.

        The two directions of an edge are sampled independently, and self-loops are never dropped.
        The time is proportional to the number of dropped edges, not to the graph's size.
        """
        adjacency = self._adjacency
        num_entries = adjacency.num_entries
        # A Poisson number of draws with replacement selects each entry independently.
        num_draws = int(torch.poisson(torch.tensor(-log1p(-probability) * num_entries)))
        draws = torch.randint(max(1, num_entries), (num_draws,), device=adjacency.col.device)
        dropped = draws.unique()
        dropped = dropped[adjacency.row[dropped] != adjacency.col[dropped]]
        row = adjacency.row[dropped].long()
        col = adjacency.col[dropped].long()
        weight = torch.ones_like(dropped) if adjacency.weight is None else adjacency.weight[dropped]
        weight = weight.double()[:, None]
        degree = adjacency.degree.index_add(0, row, weight, alpha=-1)

        graph = copy(self)
        graph._dropped_edges = row, col, weight
        # The remaining degree of a node that lost every edge is rounding error.
        graph._degree = degree.where(degree > 1e-12 * adjacency.degree, 0)
        graph._cached_input = None
        graph._cached_aggregates = {}
        return graph

    def aggregate(self, x: Tensor, how: Aggregation) -> Tensor:
        """Return the neighbors' ``"sum"`` or ``"mean"``, or the ``"gcn"`` normalized sum."""
        if x is not self._cached_input:
            return self._compute_aggregate(x, how)
        if how not in self._cached_aggregates:
            self._cached_aggregates[how] = self._compute_aggregate(x, how)
        return self._cached_aggregates[how]

    @torch.compiler.disable
    def _compute_aggregate(self, x: Tensor, how: Aggregation) -> Tensor:
        """Aggregate in float32 or wider, even under autocast: the product has no half precision."""
        device = self._degree.device
        with torch.autocast(device.type, enabled=False):
            min_dtype = torch.float32 if self._adjacency.fits_float32 else torch.float64
            promoted_x = x.to(device).to(torch.promote_types(x.dtype, min_dtype))
            return self._normalize_sum(promoted_x, how).to(x.dtype).to(x.device)

    def _normalize_sum(self, x: Tensor, how: Aggregation) -> Tensor:
        """Return the sum of ``x`` over neighbors, with the degree normalization of ``how``."""
        if how == "sum":
            return self._sum_neighbors(x)
        if how == "mean":
            return self._sum_neighbors(x) * self._degree.reciprocal().nan_to_num(posinf=0).to(
                x.dtype
            )
        return propagate_gcn(self._sum_neighbors, self._degree, self._added_self_loops, x)

    def _sum_neighbors(self, x: Tensor) -> Tensor:
        total = self._adjacency @ x.contiguous()
        if self._dropped_edges is None:
            return total
        row, col, weight = self._dropped_edges
        return total.index_add(0, row, x[col] * -weight.to(x.dtype))

    @cached_property
    def _attention(self) -> SparseAttention:
        return SparseAttention(self._adjacency)

    def _should_aggregate_first(self, x: Tensor) -> bool:
        """Return whether to aggregate ``x`` before the layer's linear map. The two commute."""
        return x is self._cached_input or (
            not x.requires_grad and x.size(1) <= _MAX_CHANNELS_TO_AGGREGATE_FIRST
        )


Edges = Tensor | PreparedGraph


def apply_layer(
    layer: MessagePassing, x: Tensor, edges: Edges, edge_weight: Tensor | None = None
) -> Tensor:
    """Apply a ``GCNConv``, ``GINConv``, ``SAGEConv`` or ``GATConv`` that has PyG's defaults."""
    if not isinstance(edges, PreparedGraph):
        return layer(x, edges, edge_weight) if isinstance(layer, GCNConv) else layer(x, edges)
    if isinstance(layer, GINConv):
        return layer.nn(edges.aggregate(x, "sum") + x)
    if isinstance(layer, GATConv):
        return edges._attention.apply_layer(layer, x)
    if isinstance(layer, SAGEConv) and edges._should_aggregate_first(x):
        return layer.lin_l(edges.aggregate(x, "mean")) + layer.lin_r(x)
    if isinstance(layer, SAGEConv):
        neighbor_mean = edges.aggregate(linear(x, layer.lin_l.weight), "mean")
        return neighbor_mean + layer.lin_l.bias + layer.lin_r(x)
    if edges._should_aggregate_first(x):
        return linear(edges.aggregate(x, "gcn"), layer.lin.weight, layer.bias)
    return edges.aggregate(layer.lin(x), "gcn") + layer.bias
