"""Sorting each row, and assigning its known values by rank. Each thread takes whole rows."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.constraints.quantile.kernels.protocol import (
    CELL_STRIDE,
    FREE_FLAG,
    KNOWN_FLAG,
    BinnedValues,
    Limits,
    Rows,
    warp_rank,
)
from pyg_fair_impute.constraints.tie_breaking import pack_sort_key, unpack_sort_key
from pyg_fair_impute.linalg import allocate_tensor
from pyg_fair_impute.linalg.numba_runtime.launch import (
    ParallelKernel,
    compile_inline,
    get_thread_count,
)
from pyg_fair_impute.linalg.numba_runtime.parallel import parallel_range
from pyg_fair_impute.linalg.sorting import to_ordinal, to_sortable_bits

# Fewer keys take less time to sort than a thread takes to start.
_MIN_KEYS_PER_THREAD = 2**17

_warp_rank = compile_inline(warp_rank)
_to_ordinal = compile_inline(to_ordinal)
_pack_sort_key = compile_inline(pack_sort_key)
_unpack_sort_key = compile_inline(unpack_sort_key)


def argsort_estimates(x: Tensor, salt: Tensor) -> Tensor:
    keys, order = allocate_tensor(x.shape, torch.int64), allocate_tensor(x.shape, torch.int32)
    _pack_keys(to_sortable_bits(x), salt, keys)
    sort_rows_in_place(keys)
    _unpack_keys(keys, salt, order)
    return order


def sort_rows_in_place(rows: Tensor) -> None:
    """Sort with NumPy, which is vectorized, on several threads."""
    thread_count = min(get_thread_count(), 1 + rows.numel() // _MIN_KEYS_PER_THREAD)
    first_chunk, *other_chunks = np.array_split(rows.numpy(), thread_count)
    with ThreadPoolExecutor(max(1, len(other_chunks))) as executor:
        futures = [executor.submit(chunk.sort) for chunk in other_chunks]
        first_chunk.sort()
    for future in futures:
        future.result()


def bin_known_values(rows: Rows, order: Tensor, cell_count: int, bin_count: int) -> BinnedValues:
    x, tags, row_count = rows.known_values, rows.tags, len(order)
    values, sorted_tags = allocate_tensor(x.shape, x.dtype), allocate_tensor(x.shape, tags.dtype)
    edges = np.empty((row_count, bin_count + 1), np.int64)
    totals = np.zeros((row_count, bin_count))
    counts = np.zeros((row_count, bin_count, cell_count, 2), np.int32)
    cell_totals = np.zeros((row_count, cell_count, 2))
    used_counts = np.empty(row_count, np.int64)
    tables = edges, totals, counts, cell_totals
    _bin_rows(x, tags, order, rows.low, rows.high, values, sorted_tags, *tables, used_counts)
    used_count = max(1, int(used_counts.max()))
    tables = edges[:, : used_count + 1], totals[:, :used_count], counts[:, :used_count], cell_totals
    return BinnedValues(values, *(torch.from_numpy(table).contiguous() for table in tables))


def sample_quantiles(
    bins: BinnedValues, cdf: Tensor, cell_starts: Tensor, rank_offset: Tensor
) -> tuple[Tensor, Tensor]:
    quantiles = allocate_tensor(bins.values.shape, bins.values.dtype)
    sums = torch.empty_like(rank_offset).contiguous()
    _sample_rows(bins.values, bins.edges, cdf, cell_starts, rank_offset, quantiles, sums)
    return quantiles, sums


def assign_quantiles(
    quantiles: Tensor,
    cell_starts: Tensor,
    sum_deficit: Tensor,
    box: Limits,
    tags: Tensor,
    order: Tensor,
    out: Tensor,
) -> None:
    _assign_rows(quantiles, cell_starts, sum_deficit, *box, tags, order, cell_starts.clone(), out)


@ParallelKernel
def _pack_keys(dispatcher: int, bits: Any, salt: Any, keys: Any) -> None:
    for row in parallel_range(dispatcher, len(keys)):
        row_salt = salt[row]
        for i in range(keys.shape[1]):
            keys[row, i] = _pack_sort_key(_to_ordinal(np.int64(bits[row, i])), i, row_salt)


@ParallelKernel
def _unpack_keys(dispatcher: int, keys: Any, salt: Any, order: Any) -> None:
    for row in parallel_range(dispatcher, len(keys)):
        row_salt = salt[row]
        for i in range(keys.shape[1]):
            order[row, i] = _unpack_sort_key(keys[row, i], row_salt)


@compile_inline
def _gather_known(x: Any, tags: Any, order: Any, values: Any, sorted_tags: Any) -> Any:
    """Copy the known entries in ``order``, and return their count."""
    size = np.uintp(0)
    for node in order:
        tag = tags[np.uintp(node)]
        # Writing unconditionally avoids an unpredictable branch.
        values[size], sorted_tags[size] = x[np.uintp(node)], tag
        size += np.uintp((tag & KNOWN_FLAG) != 0)
    return np.intp(size)


@compile_inline
def _find_bin_edges(values: Any, size: int, edges: Any) -> int:
    """Write ``edges``, and return the count of bins that are not empty."""
    bin_count, used_count = len(edges) - 1, 0
    run_start, next_bin = 0, 0
    for run_stop in range(1, size + 1):
        if run_stop == size or values[np.uintp(run_stop)] != values[np.uintp(run_start)]:
            run_bin = int(_warp_rank((run_start + run_stop) / (2 * size)) * bin_count)
            if run_bin >= next_bin:
                next_bin = run_bin + 1
                edges[used_count] = run_start
                used_count += 1
            run_start = run_stop
    for bin_index in range(used_count, bin_count + 1):
        edges[bin_index] = size
    return used_count


@ParallelKernel
def _bin_rows(
    dispatcher: int,
    x: Any,
    tags: Any,
    order: Any,
    low: Any,
    high: Any,
    values: Any,
    sorted_tags: Any,
    edges: Any,
    totals: Any,
    counts: Any,
    cell_totals: Any,
    used_counts: Any,
) -> None:
    for row in parallel_range(dispatcher, len(x)):
        size = _gather_known(x[row], tags[row], order[row], values[row], sorted_tags[row])
        used_counts[row] = _find_bin_edges(values[row], size, edges[row])
        for bin_index in range(used_counts[row]):
            total = 0.0
            for i in range(np.uintp(edges[row, bin_index]), np.uintp(edges[row, bin_index + 1])):
                tag = np.uintp(sorted_tags[row, i])
                if not tag & np.uintp(FREE_FLAG):
                    counts[row, bin_index, tag // np.uintp(CELL_STRIDE), 0] += 1
                    cell_totals[row, tag // np.uintp(CELL_STRIDE), 0] += values[row, i]
                values[row, i] = min(max(values[row, i], low[row]), high[row])
                total += values[row, i]
            totals[row, bin_index] = total


@compile_inline
def _sample_cell(
    values: Any, edges: Any, cdf: Any, start: int, stop: int, rank_offset: float, quantiles: Any
) -> float:
    size, rank = stop - start, 0
    previous_cdf, total = 0.0, 0.0
    for bin_index in range(len(cdf)):
        first, last = edges[bin_index], edges[bin_index + 1] - 1
        density = (last + 1 - first) / max(cdf[bin_index] - previous_cdf, 1e-300)
        while rank < size:
            probability = (rank + rank_offset) / size
            if probability >= cdf[bin_index]:
                break
            index = min(first + np.intp((probability - previous_cdf) * density), last)
            value = values[np.uintp(index)]
            quantiles[np.uintp(start + rank)] = value
            total += value
            rank += 1
        previous_cdf = cdf[bin_index]
    return total


@ParallelKernel
def _sample_rows(
    dispatcher: int,
    values: Any,
    edges: Any,
    cdf: Any,
    cell_starts: Any,
    rank_offset: Any,
    quantiles: Any,
    sums: Any,
) -> None:
    for row in parallel_range(dispatcher, len(values)):
        for cell in range(cdf.shape[1]):
            start, stop = cell_starts[row, cell], cell_starts[row, cell + 1]
            cell_cdf, offset = cdf[row, cell], rank_offset[row, cell]
            sums[row, cell] = _sample_cell(
                values[row], edges[row], cell_cdf, start, stop, offset, quantiles[row]
            )


@compile_inline
def _shift_ranks(
    quantiles: Any, start: int, stop: int, step: int, deficit: float, limit: float
) -> None:
    """Shift in place, from ``start`` towards ``limit``. Each value is read before it is written."""
    source = start
    while source != stop and (deficit - (limit - quantiles[source])) * step >= 0:
        deficit -= limit - quantiles[source]
        source += step
    interpolated = limit if source == stop else quantiles[source] + deficit
    for target in range(start, stop, step):
        current = quantiles[source] if (stop - source) * step > 0 else limit
        source += step
        following = quantiles[source] if (stop - source) * step > 0 else limit
        quantiles[target] = min(max(interpolated, min(current, following)), max(current, following))


@compile_inline
def _scatter_quantiles(quantiles: Any, cursor: Any, tags: Any, order: Any, out: Any) -> None:
    size = np.uintp(0)
    for node in order:
        order[size] = node
        size += np.uintp(tags[np.uintp(node)] & FREE_FLAG)
    for i in range(size):
        node = np.uintp(order[i])
        cell = np.uintp(tags[node]) // np.uintp(CELL_STRIDE)
        out[node] = quantiles[np.uintp(cursor[cell])]
        cursor[cell] += 1


@ParallelKernel
def _assign_rows(
    dispatcher: int,
    quantiles: Any,
    cell_starts: Any,
    sum_deficit: Any,
    low: Any,
    high: Any,
    tags: Any,
    order: Any,
    cursor: Any,
    out: Any,
) -> None:
    for row in parallel_range(dispatcher, len(quantiles)):
        for cell in range(sum_deficit.shape[1]):
            start, stop = cell_starts[row, cell], cell_starts[row, cell + 1]
            deficit = sum_deficit[row, cell]
            if deficit > 0:
                _shift_ranks(quantiles[row], start, stop, 1, deficit, np.float64(high[row]))
            elif deficit < 0:
                _shift_ranks(quantiles[row], stop - 1, start - 1, -1, deficit, np.float64(low[row]))
        _scatter_quantiles(quantiles[row], cursor[row], tags[row], order[row], out[row])
