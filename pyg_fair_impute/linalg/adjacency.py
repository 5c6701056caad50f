"""A symmetric adjacency matrix with non-negative weights, in compressed sparse row (CSR) format."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyg_fair_impute.linalg.backends import select_backend, select_solver_backend
from pyg_fair_impute.linalg.backends.torch.dense import fits_dense_solve
from pyg_fair_impute.linalg.segments import Segments
from pyg_fair_impute.linalg.tensors import tracks_grad

# With both directions of every edge, the number of entries still fits int32.
MAX_EDGES = 2**30 - 1

_MAX_GATHERED_ENTRIES = 2**22
# For degrees within this factor of 1, the products and squares in a solve fit float32.
_MAX_FLOAT32_DEGREE = 2.0**40


class InvalidEdgesError(ValueError):
    """A node index is out of range, or a weight is negative or not finite."""


class Adjacency:
    """A CSR matrix. Row ``i`` has the sorted, unique neighbors ``col[rowptr[i]:rowptr[i + 1]]``.

    Attributes:
        rowptr, col: int32.
        weight: None when every weight is 1.
        degree: The row sums, as a float64 column [N, 1].
        positive_degree: ``degree``, with 1 in place of 0.
        inverse_degree: The reciprocal of ``positive_degree``.
        fits_float32: Whether the degrees are close enough to 1 to compute in float32.
    """

    def __init__(self, rowptr: Tensor, col: Tensor, weight: Tensor | None) -> None:
        self.rowptr = rowptr
        self.col = col
        self.weight = weight
        # Computed eagerly, since the first use may come while autograd is disabled.
        if weight is None:
            self.degree = rowptr.diff().double()[:, None]
        else:
            self.degree = self @ weight.new_ones(self.num_nodes, 1, dtype=torch.float64)
        self.positive_degree = self.degree.where(self.degree.bool(), 1)
        self.inverse_degree = self.positive_degree.reciprocal()
        self.fits_float32 = True
        if weight is not None:
            in_range = self.positive_degree < _MAX_FLOAT32_DEGREE
            in_range &= self.inverse_degree < _MAX_FLOAT32_DEGREE
            self.fits_float32 = bool(in_range.all())

    @classmethod
    def create_empty(cls, x: Tensor) -> "Adjacency":
        """Return a graph with one node per row of ``x``, and no edges."""
        rowptr = torch.zeros(len(x) + 1, dtype=torch.int32, device=x.device)
        return cls(rowptr, rowptr[:0], None)

    @property
    def num_nodes(self) -> int:
        return len(self.rowptr) - 1

    @property
    def num_entries(self) -> int:
        return len(self.col)

    @property
    def num_edges(self) -> Tensor:
        """The number of edges of each node, [N]."""
        return self.rowptr.diff()

    @property
    def missing_self_loops(self) -> Tensor:
        """An indicator [N, 1] that is 1 on the nodes without a self-loop."""
        looped_nodes = self.col[self.row == self.col].long()
        return torch.ones_like(self.degree).index_fill_(0, looped_nodes, 0)

    @cached_property
    def row(self) -> Tensor:
        """The row index of each entry."""
        return expand_rows(self.rowptr, self.num_entries)

    def __matmul__(self, x: Tensor) -> Tensor:
        """Multiply by a dense ``x`` [N, C]. It is differentiable in ``x`` and in the weights."""
        if tracks_grad(x, self.weight):
            return _SparseMatmul.apply(self, self.weight, x)
        return select_backend(self.num_entries + x.numel(), x).multiply_sparse(self, x)

    def rescale_weights(self, graphs: Segments) -> "Adjacency":
        """Scale each graph's weights toward 1 by a power of two, unless they fit float32.

        The scaling is exact.
        """
        if self.fits_float32 or self.weight is None:
            return self
        weight = self.weight.double()
        graph_index = None if graphs.index is None else graphs.index[self.row]
        edges = Segments(graph_index, graphs.count, len(weight), weight.device)
        exponent = weight.detach().log2()[:, None]
        summary = edges.summarize(exponent, skip=exponent.isinf())
        # Applied as two square roots, since the factor itself may overflow float64.
        half_exponent = ((summary.low + summary.high) / 4).nan_to_num(0).round()
        sqrt_factor = edges.spread(torch.exp2(-half_exponent))[:, 0]
        return Adjacency(self.rowptr, self.col, weight * sqrt_factor * sqrt_factor)

    def remove_self_loops(self) -> "Adjacency":
        """Return the graph without its self-loops, which is this object if it has none."""
        is_off_diagonal = self.row != self.col
        if is_off_diagonal.view(torch.uint8).all():
            return self
        offsets = torch.nn.functional.pad(is_off_diagonal.cumsum(0, dtype=torch.int32), (1, 0))
        weight = None if self.weight is None else self.weight[is_off_diagonal]
        return Adjacency(offsets[self.rowptr], self.col[is_off_diagonal], weight)

    def select_nodes(self, node_mask: Tensor) -> "Adjacency":
        """Return the subgraph on ``node_mask``. No edge may join it to the other nodes."""
        edge_mask = node_mask[self.row]
        new_index = node_mask.cumsum(0, dtype=torch.int32) - 1
        row_ends = self.rowptr.diff()[node_mask].cumsum(0, dtype=torch.int32)
        rowptr = torch.nn.functional.pad(row_ends, (1, 0))
        weight = None if self.weight is None else self.weight[edge_mask]
        return Adjacency(rowptr, new_index[self.col[edge_mask]], weight)

    def compute_edge_products(self, left: Tensor, right: Tensor) -> Tensor:
        """Compute ``left[i] · right[j]`` for each entry (i, j), without an [E, C] temporary."""
        chunk_size = max(1, _MAX_GATHERED_ENTRIES // max(1, left.size(1)))
        chunks = zip(self.row.split(chunk_size), self.col.split(chunk_size), strict=True)
        return torch.cat([(left[row] * right[col]).sum(1) for row, col in chunks])


def build_undirected_adjacency(
    row: Tensor, col: Tensor, weight: Tensor | None, num_nodes: int
) -> Adjacency:
    """Build the symmetric matrix of an edge list.

    The weights of duplicate edges are summed, and then the larger of the two directions is used.

    Raises:
        InvalidEdgesError: If an index is out of range, or a weight is negative or not finite.
    """
    arrays = select_backend(len(row), row, weight).coo_to_csr(row, col, weight, num_nodes)
    if arrays is None:
        raise InvalidEdgesError
    rowptr, csr_col, csr_weight, csr_row = arrays
    if weight is not None and csr_weight is not None:
        # The sum of duplicate edges may overflow float32.
        if csr_weight.dtype == torch.float32 and csr_weight.sum().isinf():
            return build_undirected_adjacency(row, col, weight.double(), num_nodes)
        # An unweighted adj_t still stores ones, which every product would have to read.
        if _is_constant_one(csr_weight):
            csr_weight = None
    adjacency = Adjacency(rowptr, csr_col, csr_weight)
    if csr_row is not None:
        adjacency.row = csr_row
    return adjacency


def _is_constant_one(weight: Tensor) -> bool:
    """Return whether ``weight`` is non-empty, needs no gradient, and holds only ones."""
    if not len(weight) or tracks_grad(weight):
        return False
    low, high = weight.aminmax()
    return bool(low == 1 and high == 1)


def expand_rows(rowptr: Tensor, num_entries: int) -> Tensor:
    """Return the row index of each entry of a CSR matrix, in the dtype of ``rowptr``."""
    return select_backend(num_entries, rowptr).expand_rows(rowptr, num_entries)


def find_connected_components(adjacency: Adjacency, x: Tensor | None = None) -> Segments:
    """Return the connected components, ignoring edges of weight zero.

    Args:
        x: The matrix of a solve that follows. That solve's backend is used, and reuses the work.
    """
    if x is None or fits_dense_solve(x):
        backend = select_backend(adjacency.num_entries, adjacency.col)
    else:
        backend = select_solver_backend(x)
    root = backend.label_components(adjacency)
    if not root.any():
        return Segments(None, 1, len(root), root.device)
    root_counts = (root == torch.arange(len(root), device=root.device)).cumsum(0)
    return Segments.from_index(root_counts.index_select(0, root) - 1, int(root_counts[-1]))


class _SparseMatmul(torch.autograd.Function):
    """The product ``adjacency @ x``, with gradients for ``weight`` and ``x``."""

    @staticmethod
    def forward(ctx: Any, adjacency: Adjacency, weight: Tensor | None, x: Tensor) -> Tensor:
        ctx.adjacency = adjacency
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None)
        return adjacency @ x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        adjacency: Adjacency = ctx.adjacency
        (x,) = ctx.saved_tensors
        grad_weight = None if x is None else adjacency.compute_edge_products(grad, x)
        grad_x = adjacency @ grad if ctx.needs_input_grad[2] else None
        return None, grad_weight, grad_x
