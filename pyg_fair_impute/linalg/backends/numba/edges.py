"""Validation of an edge list and its conversion to CSR, without a comparison sort."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.linalg.backends.protocol import CsrArrays
from pyg_fair_impute.linalg.numba_runtime.launch import (
    ParallelKernel,
    compile_inline,
    compile_serial,
    get_thread_count,
    split_csr_rows,
    split_evenly,
    to_array,
)
from pyg_fair_impute.linalg.numba_runtime.parallel import parallel_range
from pyg_fair_impute.linalg.tensors import allocate_tensor, mix64_

_SCAN_BLOCK_SIZE = 2048
# Each thread of the counting sort keeps tables with an entry per node.
_MAX_SORT_THREADS = 8
# The columns of the status that ``_scan_edges`` reports for each chunk.
_INVALID, _UNSORTED, _ASYMMETRY = range(3)


def coo_to_csr(row: Tensor, col: Tensor, weight: Tensor | None, num_nodes: int) -> CsrArrays | None:
    """Return the symmetric CSR matrix of an edge list, or None if an index or weight is invalid."""
    if _is_sample_sorted(col) and not _is_sample_sorted(row):
        row, col = col, row
    row, col = row.contiguous(), col.contiguous()
    weight = None if weight is None else weight.detach().contiguous()
    weight_bits = None if weight is None else weight.numpy().view(f"u{weight.element_size()}")
    bounds = split_evenly(len(row))
    rowptr = torch.zeros(num_nodes + 1, dtype=torch.int32, device="cpu")
    col_int32 = allocate_tensor(col.shape, torch.int32)
    status = np.zeros((len(bounds) - 1, 3), np.uint64)
    _scan_edges(bounds, row, col, weight, weight_bits, num_nodes, rowptr, col_int32, status)
    invalid, unsorted, asymmetry = status.sum(0)
    if invalid:
        return None
    if unsorted or asymmetry:
        return _coalesce_edges(row, col_int32, weight, num_nodes, add_reverse=bool(asymmetry))
    # The scan sets no end for an empty row.
    np.maximum.accumulate(rowptr.numpy(), out=rowptr.numpy())
    return rowptr, col_int32, weight, None


def expand_rows(rowptr: Tensor, num_entries: int) -> Tensor:
    """Return the row index of each entry, in the dtype of ``rowptr``."""
    row = allocate_tensor((num_entries,), rowptr.dtype)
    _fill_row_indices(split_csr_rows(rowptr, row_cost=4), rowptr, row)
    return row


def _is_sample_sorted(indices: Tensor) -> bool:
    """Return whether a sample of ``indices`` is sorted. It only selects the endpoint to sort by."""
    sample = indices.numpy()[:: 1 + len(indices) // 256]
    return bool((sample[1:] >= sample[:-1]).all())


def _coalesce_edges(
    row: Tensor, col: Tensor, weight: Tensor | None, num_nodes: int, add_reverse: bool
) -> CsrArrays:
    """Sort the edges by row, with their reverses if ``add_reverse``, and merge the duplicates."""
    chunk_count = min(get_thread_count(), _MAX_SORT_THREADS)
    shape = chunk_count, num_nodes
    rowptr, col, weight = _sort_by_row(row, col, weight, np.zeros(shape, np.int32), add_reverse)

    bounds = split_csr_rows(rowptr, row_cost=4, chunk_count=chunk_count)
    positions = np.full(shape, -1, np.int32)
    reverse_weight = None if weight is None else np.zeros(shape, to_array(weight).dtype)
    row_lengths = torch.zeros(num_nodes + 1, dtype=torch.int32, device="cpu")
    unsorted = np.zeros(chunk_count, bool)
    _merge_duplicates(bounds, rowptr, col, weight, positions, reverse_weight, row_lengths, unsorted)
    merged_rowptr = row_lengths.cumsum(0, dtype=torch.int32)

    if int(merged_rowptr[-1]) < len(col):
        # Each thread has compacted its rows to the start of its own chunk.
        starts = rowptr[bounds[:-1]].tolist()
        lengths = merged_rowptr[bounds].diff().tolist()
        col = _concatenate_chunks(col, starts, lengths)
        weight = None if weight is None else _concatenate_chunks(weight, starts, lengths)
    if unsorted.any():
        # The transpose is the same matrix with sorted rows, so the result is bitwise independent of
        # the order of the input.
        positions.fill(0)
        row = expand_rows(merged_rowptr, len(col))
        return *_sort_by_row(col, row, weight, positions, add_reverse=False), None
    return merged_rowptr, col, weight, None


def _concatenate_chunks(values: Tensor, starts: list[int], lengths: list[int]) -> Tensor:
    chunks = zip(starts, lengths, strict=True)
    return torch.cat([values[start : start + length] for start, length in chunks])


def _sort_by_row(
    row: Tensor, col: Tensor, weight: Tensor | None, cursors: np.ndarray, add_reverse: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return ``rowptr``, ``col`` and ``weight`` after a stable counting sort by ``row``.

    ``cursors`` is a zeroed workspace of shape [chunks, N].
    """
    bounds = split_evenly(len(row), len(cursors))
    _count_row_entries(bounds, row, col, add_reverse, cursors)
    rowptr = torch.zeros(cursors.shape[1] + 1, dtype=torch.int32, device="cpu")
    _compute_offsets(cursors, rowptr)
    shape = (int(rowptr[-1]),)
    out_col = allocate_tensor(shape, torch.int32)
    out_weight = None if weight is None else allocate_tensor(shape, weight.dtype)
    _scatter_edges(bounds, row, col, weight, add_reverse, cursors, out_col, out_weight)
    return rowptr, out_col, out_weight


_mix64 = compile_inline(mix64_)


@compile_inline
def _pack_edge(i: Any, j: Any) -> Any:
    return (np.int64(i) << 32) | np.int64(j)


@compile_inline
def _scan_block(
    start: Any,
    stop: Any,
    row: Any,
    col: Any,
    weight: Any,
    weight_bits: Any,
    num_nodes: int,
    col_int32: Any,
) -> Any:
    """Copy a block of ``col`` to ``col_int32``. Return an invalid-edge flag and a checksum.

    An edge and its reverse add opposite hashes, so a symmetric list has a checksum of zero.
    """
    invalid = asymmetry = np.uint64(0)
    for edge in range(np.uintp(start), np.uintp(stop)):
        i, j = np.int64(row[edge]), np.int64(col[edge])
        col_int32[edge] = j
        invalid |= np.uint64((min(i, j) < 0) | (max(i, j) >= num_nodes))
        edge_hash = np.uint64(_mix64(_pack_edge(min(i, j), max(i, j))))
        if weight is not None:
            invalid |= np.uint64(not ((weight[edge] >= 0) & (weight[edge] < np.inf)))
            edge_hash = np.uint64(_mix64(np.int64(edge_hash) ^ np.int64(weight_bits[edge])))
        asymmetry += (edge_hash if i < j else np.uint64(0)) - (edge_hash if i > j else np.uint64(0))
    return invalid, asymmetry


@compile_inline
def _mark_row_ends(start: Any, stop: Any, row: Any, col: Any, rowptr: Any) -> Any:
    """Write the ends of a block's rows to ``rowptr``, if its edges are strictly increasing.

    Return True if they are not.
    """
    one = np.uintp(1)
    if stop == len(row):
        stop -= 1
        rowptr[row[stop] + 1] = stop + 1
    unsorted = False
    for edge in range(np.uintp(start), np.uintp(stop)):
        unsorted |= _pack_edge(row[edge], col[edge]) >= _pack_edge(row[edge + one], col[edge + one])
    if not unsorted:
        for edge in range(np.uintp(start), np.uintp(stop)):
            if row[edge] != row[edge + one]:
                rowptr[row[edge] + 1] = edge + one
    return unsorted


@ParallelKernel
def _scan_edges(
    dispatcher: int,
    bounds: Any,
    row: Any,
    col: Any,
    weight: Any,
    weight_bits: Any,
    num_nodes: int,
    rowptr: Any,
    col_int32: Any,
    status: Any,
) -> None:
    """Check validity, order and symmetry in one pass, and fill ``rowptr`` if the order holds."""
    for chunk in parallel_range(dispatcher, len(bounds) - 1):
        for start in range(bounds[chunk], bounds[chunk + 1], _SCAN_BLOCK_SIZE):
            stop = min(start + _SCAN_BLOCK_SIZE, bounds[chunk + 1])
            invalid, asymmetry = _scan_block(
                start, stop, row, col, weight, weight_bits, num_nodes, col_int32
            )
            status[chunk, _INVALID] |= invalid
            status[chunk, _ASYMMETRY] += asymmetry
            if not (status[chunk, _INVALID] or status[chunk, _UNSORTED]):
                status[chunk, _UNSORTED] = _mark_row_ends(start, stop, row, col, rowptr)


@ParallelKernel
def _fill_row_indices(dispatcher: int, bounds: Any, rowptr: Any, row: Any) -> None:
    for chunk in parallel_range(dispatcher, len(bounds) - 1):
        for i in range(bounds[chunk], bounds[chunk + 1]):
            for edge in range(np.uintp(rowptr[i]), np.uintp(min(rowptr[i + 1], len(row)))):
                row[edge] = i


@ParallelKernel
def _count_row_entries(
    dispatcher: int, bounds: Any, row: Any, col: Any, add_reverse: bool, counts: Any
) -> None:
    for chunk in parallel_range(dispatcher, len(bounds) - 1):
        for edge in range(np.uintp(bounds[chunk]), np.uintp(bounds[chunk + 1])):
            counts[chunk, np.uintp(row[edge])] += 1
            if add_reverse:
                counts[chunk, np.uintp(col[edge])] += 1


@compile_serial
def _compute_offsets(cursors: Any, rowptr: Any) -> None:
    """Replace each chunk's count for a row with its first write position, and fill ``rowptr``."""
    position = 0
    for i in range(cursors.shape[1]):
        for chunk in range(cursors.shape[0]):
            count = cursors[chunk, i]
            cursors[chunk, i] = position
            position += count
        rowptr[i + 1] = position


@compile_inline
def _append_entry(
    cursor: Any, i: Any, j: Any, edge: Any, weight: Any, out_col: Any, out_weight: Any
) -> None:
    """Append column ``j``, with the weight of ``edge``, to row ``i``."""
    position = np.uintp(cursor[np.uintp(i)])
    cursor[np.uintp(i)] += 1
    out_col[position] = j
    if weight is not None:
        out_weight[position] = weight[edge]


@ParallelKernel
def _scatter_edges(
    dispatcher: int,
    bounds: Any,
    row: Any,
    col: Any,
    weight: Any,
    add_reverse: bool,
    cursors: Any,
    out_col: Any,
    out_weight: Any,
) -> None:
    """Append each edge to its row. An added reverse edge is tagged by storing ``~j`` for ``j``."""
    for chunk in parallel_range(dispatcher, len(bounds) - 1):
        cursor = cursors[chunk]
        for edge in range(np.uintp(bounds[chunk]), np.uintp(bounds[chunk + 1])):
            _append_entry(cursor, row[edge], col[edge], edge, weight, out_col, out_weight)
            if add_reverse:
                _append_entry(cursor, col[edge], ~row[edge], edge, weight, out_col, out_weight)


@compile_inline
def _merge_row(
    start: int,
    stop: int,
    out_start: int,
    col: Any,
    weight: Any,
    positions: Any,
    reverse_weight: Any,
    chunk: Any,
) -> int:
    """Rewrite a row from ``out_start``, with each neighbor once, and return its new end.

    Duplicates are summed in each direction, and the larger of the two sums is the weight.
    ``positions[chunk, j]`` is where this chunk last wrote the neighbor ``j``.
    """
    out_stop = out_start
    for edge in range(np.uintp(start), np.uintp(stop)):
        tagged_col = col[edge]
        j = np.uintp(max(tagged_col, ~tagged_col))
        if weight is not None:
            edge_weight = weight[edge]
        if positions[chunk, j] < out_start:
            positions[chunk, j] = out_stop
            col[np.uintp(out_stop)] = j
            if weight is not None:
                weight[np.uintp(out_stop)] = reverse_weight[chunk, j] = 0
            out_stop += 1
        if weight is not None:
            forward_weight = edge_weight * (tagged_col >= 0)
            weight[np.uintp(positions[chunk, j])] += forward_weight
            reverse_weight[chunk, j] += edge_weight - forward_weight
    if weight is not None:
        for edge in range(np.uintp(out_start), np.uintp(out_stop)):
            weight[edge] = max(weight[edge], reverse_weight[chunk, np.uintp(col[edge])])
    return out_stop


@ParallelKernel
def _merge_duplicates(
    dispatcher: int,
    bounds: Any,
    rowptr: Any,
    col: Any,
    weight: Any,
    positions: Any,
    reverse_weight: Any,
    row_lengths: Any,
    unsorted: Any,
) -> None:
    """Merge each row's duplicates in place, and flag the chunks that have an unsorted row."""
    for chunk in parallel_range(dispatcher, len(bounds) - 1):
        out_start = np.intp(rowptr[bounds[chunk]])
        has_inversion = False
        for i in range(bounds[chunk], bounds[chunk + 1]):
            out_stop = _merge_row(
                rowptr[i], rowptr[i + 1], out_start, col, weight, positions, reverse_weight, chunk
            )
            row_lengths[i + 1] = out_stop - out_start
            for edge in range(np.uintp(out_start + 1), np.uintp(out_stop)):
                has_inversion |= col[edge] < col[edge - np.uintp(1)]
            out_start = out_stop
        unsorted[chunk] = has_inversion
