"""The shift kernels in Numba."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.constraints.shift.kernels import Limits
from pyg_fair_impute.linalg.backends.numba.segments import accumulate_vector, split_segment_rows
from pyg_fair_impute.linalg.blocks import SIMD_WIDTH
from pyg_fair_impute.linalg.numba_runtime.launch import ParallelKernel, compile_inline, split_evenly
from pyg_fair_impute.linalg.numba_runtime.parallel import parallel_range
from pyg_fair_impute.linalg.numba_runtime.simd import (
    cast_like,
    load_partial,
    maximum,
    minimum,
    store_partial,
    where,
)


def shift_entries(
    x: Tensor, free: Tensor, index: Tensor, shift: Tensor, box: Limits | None, out: Tensor
) -> None:
    _shift_entries(split_evenly(len(x)), x, free, index, _stack_tables(shift, box), out)


def sum_shifted_entries(
    x: Tensor, free: Tensor, index: Tensor, shift: Tensor, box: Limits
) -> tuple[Tensor, Tensor]:
    segment_count, width = shift.shape
    offsets = split_segment_rows(len(x), segment_count)
    padded_width = width + -width % SIMD_WIDTH
    totals, counts = shift.new_zeros(2, len(offsets) - 1, segment_count, padded_width)
    _sum_shifted_entries(offsets, x, free, index, _stack_tables(shift, box), totals, counts)
    return totals.sum(0)[:, :width], counts.sum(0)[:, :width]


def _stack_tables(shift: Tensor, box: Limits | None) -> Tensor:
    tables = shift.new_empty(3, *shift.shape)
    tables[0] = shift
    tables[1], tables[2] = box or (-torch.inf, torch.inf)
    return tables


@compile_inline
def _shift_vector(x: Any, free: Any, index: Any, tables: Any, row: int, column: int) -> Any:
    """Return the float64 results from ``column`` on, and ones where a free one is unclamped."""
    _, segment_count, width = tables.shape
    remaining = width - column
    table_offset = index[row] * width + column
    value = cast_like(tables, load_partial(x, row * width + column, remaining))
    is_free = load_partial(free, row * width + column, remaining)
    shifted = value - load_partial(tables, table_offset, remaining)
    low = load_partial(tables, table_offset + segment_count * width, remaining)
    high = load_partial(tables, table_offset + 2 * segment_count * width, remaining)
    clamped = minimum(maximum(shifted, low), high)
    return where(is_free, clamped, value), where(clamped - shifted, 0.0, is_free)


@ParallelKernel
def _shift_entries(
    dispatcher: int, offsets: Any, x: Any, free: Any, index: Any, tables: Any, out: Any
) -> None:
    width = x.shape[1]
    for chunk in parallel_range(dispatcher, len(offsets) - 1):
        for row in range(offsets[chunk], offsets[chunk + 1]):
            for column in range(0, width, SIMD_WIDTH):
                value, _ = _shift_vector(x, free, index, tables, row, column)
                store_partial(out, row * width + column, value, width - column)


@ParallelKernel
def _sum_shifted_entries(
    dispatcher: int,
    offsets: Any,
    x: Any,
    free: Any,
    index: Any,
    tables: Any,
    totals: Any,
    counts: Any,
) -> None:
    _, segment_count, stride = totals.shape
    for chunk in parallel_range(dispatcher, len(offsets) - 1):
        for row in range(offsets[chunk], offsets[chunk + 1]):
            start = (np.intp(chunk) * segment_count + index[row]) * stride
            for column in range(0, x.shape[1], SIMD_WIDTH):
                value, is_unclamped = _shift_vector(x, free, index, tables, row, column)
                accumulate_vector(totals, start + column, value)
                accumulate_vector(counts, start + column, is_unclamped)
