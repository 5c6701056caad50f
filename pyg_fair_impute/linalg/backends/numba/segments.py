"""Single-pass reductions over segments of rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.linalg.blocks import SIMD_WIDTH
from pyg_fair_impute.linalg.numba_runtime.launch import (
    ParallelKernel,
    compile_inline,
    compile_serial,
    get_thread_count,
    split_evenly,
)
from pyg_fair_impute.linalg.numba_runtime.parallel import parallel_range
from pyg_fair_impute.linalg.numba_runtime.simd import (
    cast_like,
    load_partial,
    load_vector,
    maximum,
    minimum,
    store_vector,
    where,
)


def split_segment_rows(num_rows: int, segment_count: int) -> np.ndarray:
    """Return the row boundaries of the chunks of a segmented reduction.

    Each chunk has its own accumulators, so there are few enough to stay smaller than the input.
    """
    chunk_count = max(1, min(get_thread_count(), num_rows // (8 * segment_count)))
    return split_evenly(num_rows, chunk_count)


def summarize_segments(
    x: Tensor, skip: Tensor | None, index: Tensor | None, count: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each segment's count, sum, minimum and maximum in float64, except where ``skip``."""
    bounds = split_segment_rows(len(x), count)
    width = x.size(1)
    # Padding to full vectors prevents false sharing between threads.
    shape = (len(bounds) - 1, count, width + -width % SIMD_WIDTH)
    counts, sums = torch.zeros(2, *shape, dtype=torch.float64, device="cpu")
    minima = torch.full(shape, torch.inf, dtype=x.dtype, device="cpu")
    maxima = -minima
    _summarize_chunks(bounds, x, skip, index, counts, sums, minima, maxima)
    return (
        counts.sum(0)[:, :width],
        sums.sum(0)[:, :width],
        minima.amin(0).double()[:, :width],
        maxima.amax(0).double()[:, :width],
    )


def sum_segments(x: Tensor, index: Tensor | None, count: int) -> Tensor:
    """Return each segment's sum, in float64."""
    return summarize_segments(x, None, index, count)[1]


def reduce_all_segments(flags: Tensor, index: Tensor, count: int) -> Tensor:
    """Return the logical AND of ``flags`` over the rows of each segment."""
    out = np.ones((count, flags.size(1)), np.bool_)
    _reduce_all_rows(flags, index, out)
    return torch.from_numpy(out)


@compile_inline
def _get_segment(index: Any, i: int) -> int:
    if index is None:
        return 0
    return index[i]


@compile_inline
def accumulate_vector(array: Any, offset: int, value: Any) -> None:
    """Add ``value`` to the vector at ``offset``, in the precision of ``array``."""
    store_vector(array, offset, load_vector(array, offset) + value)


@compile_inline
def _load_mask(mask: Any, x: Any, offset: int, count: int) -> Any:
    """Load ``count`` lanes of ``mask`` in the vector type of ``x``. None loads as zeros."""
    if mask is None:
        return cast_like(x, 0.0)
    return cast_like(x, load_partial(mask, offset, count))


@ParallelKernel
def _summarize_chunks(
    dispatcher: int,
    bounds: Any,
    x: Any,
    skip: Any,
    index: Any,
    counts: Any,
    sums: Any,
    minima: Any,
    maxima: Any,
) -> None:
    width = x.shape[1]
    _, segment_count, stride = counts.shape
    for chunk in parallel_range(dispatcher, len(bounds) - 1):
        for i in range(bounds[chunk], bounds[chunk + 1]):
            row_offset = (np.intp(chunk) * segment_count + _get_segment(index, i)) * stride
            for column in range(0, width, SIMD_WIDTH):
                value = load_partial(x, i * width + column, width - column)
                skipped = _load_mask(skip, x, i * width + column, width - column)
                offset = row_offset + column
                accumulate_vector(counts, offset, cast_like(x, 1.0) - skipped)
                accumulate_vector(sums, offset, where(skipped, 0.0, value))
                value = where(skipped, np.nan, value)
                store_vector(minima, offset, minimum(load_vector(minima, offset), value))
                store_vector(maxima, offset, maximum(load_vector(maxima, offset), value))


@compile_serial
def _reduce_all_rows(flags: Any, index: Any, out: Any) -> None:
    for i in range(len(flags)):
        segment = np.uintp(index[i])
        for column in range(np.uintp(flags.shape[1])):
            out[segment, column] &= flags[i, column]
