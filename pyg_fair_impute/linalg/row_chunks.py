"""Evaluation of functions on large matrices, in chunks of rows.

The temporaries then stay in a CPU's cache. At full size each would be a new allocation, which costs
more than the arithmetic. Rows are dimension -2, and a matrix with one row broadcasts.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pyg_fair_impute.linalg.tensors import allocate_tensor, tracks_grad

_CHUNK_ENTRIES = 2**17
# With fewer rows, a matrix product would spend its time reading the other operand.
_MIN_CHUNK_ROWS = 256


def map_rows(function: Callable[..., Tensor], *matrices: Tensor) -> Tensor:
    """Return ``function(*matrices)``, where each output row depends only on that input row."""
    chunks = list(_split_rows(matrices))
    if len(chunks) == 1:
        return function(*matrices)
    first_output = function(*chunks[0])
    if tracks_grad(first_output):
        return torch.cat([first_output, *(function(*chunk) for chunk in chunks[1:])], -2)
    row_count = max(matrix.size(-2) for matrix in matrices)
    *batch_shape, chunk_rows, column_count = first_output.shape
    result = allocate_tensor((*batch_shape, row_count, column_count), first_output.dtype)
    for chunk_index, output in enumerate(result.split(chunk_rows, -2)):
        output.copy_(function(*chunks[chunk_index]) if chunk_index else first_output)
    return result


def sum_rows(function: Callable[..., Tensor], *matrices: Tensor) -> Tensor:
    """Return ``function(*matrices)`` in float64, for a ``function`` that sums over the rows."""
    partial_sums = (function(*chunk).double() for chunk in _split_rows(matrices))
    return sum(partial_sums, start=next(partial_sums))


def _split_rows(matrices: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, ...]]:
    """Return the arguments for each chunk. There is only one chunk on a GPU."""
    largest = max(matrices, key=lambda matrix: (matrix.size(-2), matrix.numel()))
    row_count = largest.size(-2)
    chunk_rows = max(_MIN_CHUNK_ROWS, _CHUNK_ENTRIES * row_count // max(1, largest.numel()))
    if chunk_rows >= row_count or not largest.is_cpu:
        return iter([matrices])
    chunk_count = -(-row_count // chunk_rows)
    chunks_per_matrix = [
        matrix.split(chunk_rows, -2) if matrix.size(-2) == row_count else [matrix] * chunk_count
        for matrix in matrices
    ]
    return zip(*chunks_per_matrix, strict=True)
