"""Reductions over segments of rows."""

from math import inf, prod

import torch
from torch import Tensor

from pyg_fair_impute.linalg.blocks import iter_column_blocks

# A GPU's atomics would contend for so few addresses, so each segment gets a plain reduction.
MAX_SEGMENTS_WITHOUT_ATOMICS = 9
_IDENTITY_ELEMENTS = {"sum": 0, "amin": inf, "amax": -inf}


def sum_segments(x: Tensor, index: Tensor | None, count: int) -> Tensor:
    if x.dim() == 2:
        return _reduce_segments("sum", x, None, index, count)
    matrix = x.reshape(len(x), prod(x.shape[1:]))
    return _reduce_segments("sum", matrix, None, index, count).view(count, *x.shape[1:])


def summarize_segments(
    x: Tensor, skip: Tensor | None, index: Tensor | None, count: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    total = _reduce_segments("sum", x, skip, index, count)
    low = _reduce_segments("amin", x, skip, index, count)
    high = _reduce_segments("amax", x, skip, index, count)
    size = sum_segments(x.new_ones(len(x), 1) if skip is None else ~skip, index, count)
    return size.expand_as(low), total, low, high


def reduce_all_segments(flags: Tensor, index: Tensor, count: int) -> Tensor:
    """Scatter False, which needs no atomics. The true ``flags`` scatter to an extra row."""
    rows = index[:, None].masked_fill(flags, count)
    return flags.new_ones(count + 1, flags.size(1)).scatter_(0, rows, False)[:count]


def _reduce_segments(
    reduce: str, x: Tensor, skip: Tensor | None, index: Tensor | None, count: int
) -> Tensor:
    """Return [segments, C] in float64. A GPU works in blocks, so that the temporaries fit."""
    blocks = [] if x.is_cpu else list(iter_column_blocks(len(x), x.size(1), x.device))
    if len(blocks) < 2:
        return _reduce_block(reduce, x, skip, index, count)
    tables = []
    for block in blocks:
        block_skip = None if skip is None else skip.expand_as(x)[:, block]
        tables.append(_reduce_block(reduce, x[:, block], block_skip, index, count))
    return torch.cat(tables, 1)


def _reduce_block(
    reduce: str, x: Tensor, skip: Tensor | None, index: Tensor | None, count: int
) -> Tensor:
    identity = _IDENTITY_ELEMENTS[reduce]
    x = x if skip is None else x.masked_fill(skip, identity)
    if index is None and len(x):
        return _reduce_rows(reduce, x, keepdim=True)
    if index is not None and len(x) and count <= MAX_SEGMENTS_WITHOUT_ATOMICS and not x.is_cpu:
        segment = torch.arange(count, device=x.device)[:, None, None]
        masked = x.masked_fill(index[:, None] != segment, identity)
        return _reduce_rows(reduce, masked, keepdim=False)
    x = x.double() if reduce == "sum" else x
    table = x.new_full((count, x.size(1)), identity)
    if index is None:
        return table.double()
    if reduce == "sum":
        return table.index_add_(0, index, x)
    return table.scatter_reduce(0, index[:, None].expand_as(x), x, reduce).double()


def _reduce_rows(reduce: str, x: Tensor, keepdim: bool) -> Tensor:
    if reduce == "sum":
        return x.sum(-2, keepdim, dtype=torch.float64)
    return getattr(x, reduce)(-2, keepdim).double()
