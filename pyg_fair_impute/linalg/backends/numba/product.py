"""The product of a CSR matrix and a dense matrix."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.linalg.blocks import SIMD_WIDTH
from pyg_fair_impute.linalg.numba_runtime.launch import (
    ParallelKernel,
    compile_inline,
    split_csr_rows,
    to_array,
)
from pyg_fair_impute.linalg.numba_runtime.parallel import parallel_range
from pyg_fair_impute.linalg.numba_runtime.simd import (
    apply_weight,
    cast_like,
    load_vector,
    prefetch_vector,
    store_partial,
)
from pyg_fair_impute.linalg.solve.operator import CsrMatrix
from pyg_fair_impute.linalg.tensors import allocate_tensor

# The number of edges in one iteration of the loop in ``sum_neighbors``.
UNROLL_FACTOR = 4
_CACHE_BYTES = 2**22
_PREFETCH_EDGES = 32

# ``rowptr``, ``col``, ``weight`` and the prefetch distance.
KernelCsr = tuple[Any, Any, Any, int]


def multiply_sparse(matrix: CsrMatrix, x: Tensor) -> Tensor:
    """Return ``matrix @ x``."""
    out = allocate_tensor(x.shape, x.dtype)
    x = _pad_columns(x.detach())
    csr = *get_csr_arrays(matrix), get_prefetch_distance(x.nbytes)
    _multiply_rows(split_csr_rows(matrix.rowptr, row_cost=4), csr, x, out)
    return out


def get_csr_arrays(matrix: CsrMatrix) -> tuple[Any, Any, Any]:
    """Return ``rowptr``, ``col`` and ``weight`` as arrays.

    The indices are unsigned, so that Numba omits its check for negative indices.
    """
    rowptr = matrix.rowptr.numpy().view(np.uint32)
    col = matrix.col.numpy().view(np.uint32)
    return rowptr, col, to_array(matrix.weight)


def _pad_columns(x: Tensor) -> Tensor:
    """Pad ``x`` with zero columns to a multiple of ``SIMD_WIDTH``, so rows fill cache lines."""
    padding = -x.size(1) % SIMD_WIDTH
    return torch.nn.functional.pad(x, (0, padding)) if padding else x


def get_prefetch_distance(x_bytes: int) -> int:
    """Return how many edges ahead to prefetch a neighbor's row, or 0 if ``x`` fits the cache."""
    return _PREFETCH_EDGES if x_bytes > _CACHE_BYTES else 0


@compile_inline
def sum_neighbors(
    zero: Any, csr: KernelCsr, i: int, x: Any, step: int, stride: int, column: int
) -> Any:
    """Return one vector of row ``i`` of ``csr @ x``, in the precision of ``zero``.

    Only full groups of ``UNROLL_FACTOR`` edges are summed.

    Args:
        step: 1 or −1, the direction in which the caller visits the rows. The edges are read in the
            same direction, since the hardware prefetcher follows only a monotonic stream.
        stride, column: The vector of node ``j`` is at the offset ``j * stride + column`` in ``x``.
    """
    rowptr, col, weight, prefetch_distance = csr
    start, stop = np.intp(rowptr[np.uintp(i)]), np.intp(rowptr[np.uintp(i + 1)])
    total = zero
    # Adding a signed literal would make an unsigned index signed.
    one, two, three = np.uintp(1), np.uintp(2), np.uintp(3)
    edge = np.uintp(start if step > 0 else stop - UNROLL_FACTOR)
    remaining = stop - start
    while remaining >= UNROLL_FACTOR:
        if prefetch_distance:
            unclamped_edge: Any = np.intp(edge) + step * prefetch_distance
            prefetch_edge = np.uintp(max(0, min(unclamped_edge, len(col) - UNROLL_FACTOR)))
            prefetch_vector(x, col[prefetch_edge] * stride + column)
            prefetch_vector(x, col[prefetch_edge + one] * stride + column)
            prefetch_vector(x, col[prefetch_edge + two] * stride + column)
            prefetch_vector(x, col[prefetch_edge + three] * stride + column)
        neighbor = load_vector(x, col[edge] * stride + column)
        even_sum = apply_weight(zero, neighbor, weight, edge)
        neighbor = load_vector(x, col[edge + one] * stride + column)
        odd_sum = apply_weight(zero, neighbor, weight, edge + one)
        neighbor = load_vector(x, col[edge + two] * stride + column)
        even_sum += apply_weight(zero, neighbor, weight, edge + two)
        neighbor = load_vector(x, col[edge + three] * stride + column)
        odd_sum += apply_weight(zero, neighbor, weight, edge + three)
        total += even_sum + odd_sum
        edge = edge + np.uintp(step * UNROLL_FACTOR)
        remaining -= UNROLL_FACTOR
    return total


@ParallelKernel
def _multiply_rows(dispatcher: int, bounds: Any, csr: KernelCsr, x: Any, out: Any) -> None:
    rowptr, col, weight, _ = csr
    zero = cast_like(x, 0.0)
    width = out.shape[1]
    stride = x.shape[1]
    for chunk in parallel_range(dispatcher, len(bounds) - 1):
        for i in range(bounds[chunk], bounds[chunk + 1]):
            start, stop = np.intp(rowptr[i]), np.intp(rowptr[i + 1])
            for column in range(0, width, SIMD_WIDTH):
                total = sum_neighbors(zero, csr, i, x, 1, stride, column)
                for edge in range(stop - (stop - start) % UNROLL_FACTOR, stop):
                    neighbor = load_vector(x, col[np.uintp(edge)] * stride + column)
                    total += apply_weight(zero, neighbor, weight, edge)
                store_partial(out, i * width + column, total, width - column)
