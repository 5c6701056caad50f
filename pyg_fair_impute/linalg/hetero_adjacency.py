"""A graph in which nodes of other types only pass values between the target nodes."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyg_fair_impute.linalg.adjacency import Adjacency
from pyg_fair_impute.linalg.segments import Segments


@dataclass(frozen=True, eq=False)
class HeteroAdjacency:
    """An implicit ``Adjacency`` among the target nodes. An explicit one may have far more edges.

    Attributes:
        full_adjacency: The graph over the target nodes and the pass-through nodes.
        target_rows: The indices of the target nodes in ``full_adjacency``, ascending.
        graphs: The graph of each node of ``full_adjacency``.
    """

    full_adjacency: Adjacency
    target_rows: Tensor
    graphs: Segments

    @property
    def degree(self) -> Tensor:
        return self.full_adjacency.degree[self.target_rows]

    @property
    def num_edges(self) -> Tensor:
        return self.full_adjacency.num_edges[self.target_rows]

    @property
    def missing_self_loops(self) -> Tensor:
        return self.full_adjacency.missing_self_loops[self.target_rows]

    @property
    def fits_float32(self) -> bool:
        return self.full_adjacency.fits_float32

    def pad_rows(self, x: Tensor, value: float = 0) -> Tensor:
        """Return ``x`` with a row of ``value`` inserted for each pass-through node."""
        padded = x.new_full((self.full_adjacency.num_nodes, *x.shape[1:]), value)
        return padded.index_copy_(0, self.target_rows, x)

    def __matmul__(self, x: Tensor) -> Tensor:
        """Sum over neighbors, where a pass-through node holds the mean of its target neighbors."""
        adjacency = self.full_adjacency
        target_degree = adjacency @ self.pad_rows(torch.ones_like(self.degree))
        divisor = target_degree.where(target_degree > 0, 1).to(x.dtype)
        means = (adjacency @ self.pad_rows(x)) / divisor
        return (adjacency @ means.index_copy(0, self.target_rows, x))[self.target_rows]

    def rescale_weights(self, _: Segments) -> "HeteroAdjacency":
        """Rescale ``full_adjacency`` by ``self.graphs``, which covers the pass-through nodes."""
        return replace(self, full_adjacency=self.full_adjacency.rescale_weights(self.graphs))
