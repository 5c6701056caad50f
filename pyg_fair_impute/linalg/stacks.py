"""Batched computation over segments, which are padded and stacked into [segments, rows, C]."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pyg_fair_impute.linalg.segments import Segments


def iter_padded_stacks(segments: Segments) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield buckets of segments of similar size, so that padding at most doubles the rows.

    Each bucket is its segments' indices, their row indices [segments, max size], and the mask of
    the row indices that are not padding.
    """
    assert segments.index is not None
    sizes = segments.sizes
    order = segments.index.argsort(stable=True)
    starts = sizes.cumsum(0) - sizes
    bucket = sizes.double().log2().ceil()
    for in_bucket in bucket[sizes > 0].unique()[:, None] == bucket:
        position = torch.arange(int(sizes[in_bucket].max()), device=sizes.device)
        is_valid = position < sizes[in_bucket, None]
        row_index = order[(starts[in_bucket, None] + position) * is_valid]
        yield in_bucket.nonzero()[:, 0], row_index, is_valid


def map_segments(segments: Segments, function: Callable[..., Tensor], *matrices: Tensor) -> Tensor:
    """Apply ``function`` to each segment's rows of ``matrices``, and restore the order of the rows.

    ``function`` receives stacks [segments, rows, columns], and must not be affected by the rows of
    zeros that pad them.
    """
    if segments.index is None:
        return function(*(matrix[None] for matrix in matrices))[0]
    rows = []
    results = []
    for _, row_index, is_valid in iter_padded_stacks(segments):
        rows.append(row_index[is_valid])
        results.append(function(*_gather_stacks(matrices, row_index, is_valid))[is_valid])
    return torch.cat(results)[torch.cat(rows).argsort()]


def reduce_segments(
    segments: Segments, function: Callable[..., Tensor], *matrices: Tensor
) -> Tensor:
    """Apply a ``function`` that returns one result per segment. An empty segment's result is 0.

    ``function`` receives the same stacks as in ``map_segments``.
    """
    if segments.index is None:
        return function(*(matrix[None] for matrix in matrices))
    segment_indices = []
    results = []
    for segment_index, row_index, is_valid in iter_padded_stacks(segments):
        segment_indices.append(segment_index)
        results.append(function(*_gather_stacks(matrices, row_index, is_valid)))
    table = results[0].new_zeros(segments.count, *results[0].shape[1:])
    return table.index_copy(0, torch.cat(segment_indices), torch.cat(results))


def _gather_stacks(
    matrices: tuple[Tensor, ...], row_index: Tensor, is_valid: Tensor
) -> list[Tensor]:
    return [matrix[row_index].masked_fill_(~is_valid[:, :, None], 0) for matrix in matrices]
