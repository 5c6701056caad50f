"""The node order for an elimination from the last node to the first.

It is an approximate maximum adjacency search: the next node has about the largest attachment, which
is the weight of its edges to the nodes already numbered. So every node but a component's first has
an earlier neighbor to be eliminated into, and a cluster is finished before the search leaves it.
The order keeps neighbors near each other in memory, and the search also labels the components.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.linalg.backends.numba.product import UNROLL_FACTOR, get_csr_arrays
from pyg_fair_impute.linalg.numba_runtime.launch import (
    ParallelKernel,
    compile_inline,
    compile_serial,
    split_csr_rows,
)
from pyg_fair_impute.linalg.numba_runtime.parallel import parallel_range
from pyg_fair_impute.linalg.solve.operator import CsrMatrix
from pyg_fair_impute.linalg.tensors import allocate_tensor, cache_on_owner

# The priority queue has a bucket for each exponent of a float64.
_BUCKET_COUNT = 2048
_MANTISSA_BITS = 52
_NEXT, _PREVIOUS = range(2)


class TriangularSplit(NamedTuple):
    """The strict lower and upper triangles of a reordered matrix, without zero weights.

    Attributes:
        order: Node ``i`` here is row ``order[i]`` of the input.
        csr: ``rowptr``, ``col`` and ``weight``. Row ``i`` has a node's edges to lower indices, and
            row ``N + i`` those to higher. Each is padded to a multiple of ``UNROLL_FACTOR`` with
            edges to a node N, so that the branch predictor predicts the end of most rows.
        degrees: [2, N] in float64: the row sums of the lower triangle, and of both triangles.
    """

    order: np.ndarray
    csr: tuple[Any, Any, Any]
    degrees: np.ndarray


class _Ordering(NamedTuple):
    """The result of the search.

    Attributes:
        order: The nodes, in the order that they were numbered.
        position: The inverse permutation of ``order``.
        root: The first node of each node's component, which is also its smallest.
        split_rowptr: The ``rowptr`` of the ``TriangularSplit``.
    """

    order: np.ndarray
    position: np.ndarray
    root: np.ndarray
    split_rowptr: np.ndarray


def label_components(matrix: CsrMatrix) -> Tensor:
    """Return the smallest node in each node's connected component."""
    return torch.from_numpy(_compute_ordering(matrix).root.view(np.int32))


@cache_on_owner
def split_triangles(matrix: CsrMatrix) -> TriangularSplit:
    """Reorder ``matrix``, and split it into its triangles. The result is cached on ``matrix``."""
    order, position, _, rowptr = _compute_ordering(matrix)
    num_nodes = len(order)
    shape = (int(rowptr[-1]),)
    weight = None if matrix.weight is None else allocate_tensor(shape, matrix.weight.dtype).numpy()
    col = allocate_tensor(shape, torch.int32).numpy().view(np.uint32)
    degrees = np.empty((2, num_nodes))
    combined_rowptr = rowptr[: num_nodes + 1] + rowptr[num_nodes:] - rowptr[num_nodes]
    bounds = split_csr_rows(combined_rowptr, row_cost=8)
    _fill_triangles(bounds, *get_csr_arrays(matrix), order, position, rowptr, col, weight, degrees)
    return TriangularSplit(order, (rowptr, col, weight), degrees)


@cache_on_owner
def _compute_ordering(matrix: CsrMatrix) -> _Ordering:
    num_nodes = len(matrix.degree)
    order, position, root = np.empty((3, num_nodes), np.uint32)
    row_lengths = np.zeros(2 * num_nodes + 1, np.int64)
    links = np.arange(num_nodes + _BUCKET_COUNT, dtype=np.uint32).repeat(2).reshape(-1, 2)
    attachment = np.zeros(num_nodes)
    _order_nodes(*get_csr_arrays(matrix), attachment, links, order, position, root, row_lengths)
    return _Ordering(order, position, root, row_lengths.cumsum(out=row_lengths))


@compile_inline
def _get_bucket(attachment: float) -> int:
    """Return the biased exponent of ``attachment``, rounded up, so only zero is in bucket 0."""
    return (np.float64(attachment).view(np.int64) + (2**_MANTISSA_BITS - 1)) >> _MANTISSA_BITS


@compile_serial
def _order_nodes(
    rowptr: Any,
    col: Any,
    weight: Any,
    attachment: Any,
    links: Any,
    order: Any,
    position: Any,
    root: Any,
    row_lengths: Any,
) -> None:
    """Run the search, and fill ``order``, ``position``, ``root`` and the padded ``row_lengths``.

    A node changes its bucket only when its attachment passes a power of two. Each bucket is a
    circular doubly linked list in ``links``, whose head has the index ``N + bucket``.
    """
    num_nodes = len(order)
    seed = 0
    max_bucket, min_bucket = 0, _BUCKET_COUNT
    # The attachment of a numbered node. Adding its edges cannot change its bucket, although an
    # unweighted self-loop does change the value, which is how it is detected.
    numbered = -1.5 * 2**40 if weight is None else -np.inf
    for k in range(num_nodes):
        while (
            max_bucket >= min_bucket
            and links[num_nodes + max_bucket, _NEXT] == num_nodes + max_bucket
        ):
            max_bucket -= 1
        if max_bucket >= min_bucket:
            # Pop the first node of the highest bucket.
            i: Any = np.intp(links[num_nodes + max_bucket, _NEXT])
            links[num_nodes + max_bucket, _NEXT] = links[i, _NEXT]
            links[links[i, _NEXT], _PREVIOUS] = num_nodes + max_bucket
        else:
            # Start the next component.
            while attachment[seed] < 0:
                seed += 1
            i = seed
            max_bucket, min_bucket = 0, _BUCKET_COUNT
        lower_count = np.intp(attachment[i]) if weight is None else 0
        upper_count = 0
        order[k] = i
        position[i] = k
        root[i] = seed
        attachment[i] = numbered
        for edge in range(np.uintp(rowptr[i]), np.uintp(rowptr[i + 1])):
            j = col[edge]
            edge_weight = 1.0
            if weight is not None:
                edge_weight = np.float64(weight[edge])
            old_attachment = attachment[j]
            attachment[j] = old_attachment + edge_weight
            if weight is not None:
                lower_count += (edge_weight > 0) & (old_attachment < 0) & (j != i)
                upper_count += (edge_weight > 0) & (old_attachment >= 0)
            bucket = _get_bucket(old_attachment + edge_weight)
            if bucket != _get_bucket(old_attachment):
                # Unlink j, and append it to its new bucket.
                successor, predecessor = links[j, _NEXT], links[j, _PREVIOUS]
                head = np.uintp(num_nodes + bucket)
                links[predecessor, _NEXT], links[successor, _PREVIOUS] = successor, predecessor
                links[j, _NEXT], links[j, _PREVIOUS] = head, links[head, _PREVIOUS]
                links[links[head, _PREVIOUS], _NEXT] = j
                links[head, _PREVIOUS] = j
                max_bucket, min_bucket = max(max_bucket, bucket), min(min_bucket, bucket)
        if weight is None:
            has_self_loop = attachment[i] != numbered
            upper_count = np.intp(rowptr[i + 1]) - rowptr[i] - lower_count - has_self_loop
        lower_groups = max(1, (lower_count + UNROLL_FACTOR - 1) // UNROLL_FACTOR)
        upper_groups = max(1, (upper_count + UNROLL_FACTOR - 1) // UNROLL_FACTOR)
        row_lengths[1 + k] = lower_groups * UNROLL_FACTOR
        row_lengths[1 + num_nodes + k] = upper_groups * UNROLL_FACTOR


@ParallelKernel
def _fill_triangles(
    dispatcher: int,
    bounds: Any,
    rowptr: Any,
    col: Any,
    weight: Any,
    order: Any,
    position: Any,
    out_rowptr: Any,
    out_col: Any,
    out_weight: Any,
    degrees: Any,
) -> None:
    """Fill the ``col``, ``weight`` and ``degrees`` of a ``TriangularSplit``."""
    num_nodes = len(order)
    for chunk in parallel_range(dispatcher, len(bounds) - 1):
        for k in range(bounds[chunk], bounds[chunk + 1]):
            # Fill the last group of both rows with padding, which the edges then overwrite.
            for row in k, num_nodes + k:
                for offset in range(UNROLL_FACTOR):
                    index = np.uintp(out_rowptr[row + 1] - UNROLL_FACTOR + offset)
                    out_col[index] = num_nodes
                    if out_weight is not None:
                        out_weight[index] = 0
            lower_cursor, upper_cursor = out_rowptr[k], out_rowptr[num_nodes + k]
            lower_sum = total_sum = 0.0
            for edge in range(np.uintp(rowptr[order[k]]), np.uintp(rowptr[order[k] + 1])):
                j: Any = np.intp(position[col[edge]])
                if weight is not None:
                    j = j if weight[edge] > 0 else k
                if j == k:
                    continue
                # −1 for a lower edge, else 0. A branch here could not be predicted.
                lower_mask = (j - k) >> 63
                index = np.uintp(upper_cursor + ((lower_cursor - upper_cursor) & lower_mask))
                out_col[index] = j
                lower_cursor = lower_cursor - lower_mask
                upper_cursor = upper_cursor + 1 + lower_mask
                if weight is not None:
                    out_weight[index] = weight[edge]
                    lower_sum -= weight[edge] * lower_mask
                    total_sum += weight[edge]
            if weight is None:
                lower_sum = float(lower_cursor - out_rowptr[k])
                total_sum = lower_sum + (upper_cursor - out_rowptr[num_nodes + k])
            degrees[0, k] = lower_sum
            degrees[1, k] = total_sum
