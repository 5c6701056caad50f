"""Sorting each row, and assigning its known values by rank, in torch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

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
from pyg_fair_impute.linalg.backends.torch.segments import MAX_SEGMENTS_WITHOUT_ATOMICS
from pyg_fair_impute.linalg.sorting import to_ordinal, to_sortable_bits
from pyg_fair_impute.linalg.tensors import cache_on_owner, sum_intervals


def argsort_estimates(x: Tensor, salt: Tensor) -> Tensor:
    positions = torch.arange(x.size(1), device=x.device)
    keys = pack_sort_key(to_ordinal(to_sortable_bits(x).long()), positions, salt[:, None])
    if not keys.is_cpu:
        return keys.argsort()
    keys.numpy().sort()
    return unpack_sort_key(keys, salt[:, None])


def bin_known_values(rows: Rows, order: Tensor, cell_count: int, bin_count: int) -> BinnedValues:
    x = rows.known_values
    nodes, is_valid = compact_nodes(order, rows.tags, KNOWN_FLAG)
    values, tags = x.gather(1, nodes), rows.tags.gather(1, nodes).long()
    size, rank = is_valid.sum(1, keepdim=True), torch.arange(nodes.size(1), device=x.device)
    starts_run = pad(values[:, 1:] != values[:, :-1], (1, 0), value=True) | ~is_valid
    run_start = (rank * starts_run).cummax(1).values
    run_stop = torch.where(starts_run.roll(-1, 1), rank + 1, size).flip(1).cummin(1).values.flip(1)
    rank_bin = (warp_rank((run_start + run_stop) / (2.0 * size.double())) * bin_count).long()
    bin_index = pad((rank_bin[:, 1:] != rank_bin[:, :-1]) & is_valid[:, 1:], (1, 0)).cumsum(1)
    used_count = int(bin_index[:, -1].max()) + 1 if x.is_cpu else bin_count
    cell, is_fixed = tags // CELL_STRIDE, is_valid & (tags & FREE_FLAG == 0)
    fixed_counts = count_by_bin(bin_index, cell, is_fixed, used_count, cell_count)
    fixed_totals = sum_by_cell(values, cell, is_fixed, cell_count)
    values = values.clamp_(rows.low[:, None], rows.high[:, None])
    bin_sizes = size.new_zeros(len(x), used_count).scatter_add_(1, bin_index, is_valid.long())
    edges = pad(bin_sizes.cumsum(1), (1, 0))
    totals = sum_intervals(values.double(), edges)
    counts, cell_totals = (pad(table[..., None], (0, 1)) for table in (fixed_counts, fixed_totals))
    return BinnedValues(values, edges, totals, counts, cell_totals)


def count_by_bin(
    bin_index: Tensor, cell: Tensor, mask: Tensor, bin_count: int, cell_count: int
) -> Tensor:
    """Return the counts [R, bins, cells] of the entries in ``mask``."""
    counts = cell.new_zeros(len(cell), bin_count * cell_count)
    counts.scatter_add_(1, bin_index * cell_count + cell, mask.long())
    return counts.view(len(cell), bin_count, cell_count)


def sum_by_cell(values: Tensor, cell: Tensor, mask: Tensor, cell_count: int) -> Tensor:
    """Return the float64 sums [R, cells] of the ``values`` in ``mask``."""
    # These sums decide ε, and differences of a cumulative sum are too coarse for a small group.
    values = values.where(mask, 0)
    if cell_count > MAX_SEGMENTS_WITHOUT_ATOMICS:
        totals = values.new_zeros(len(values), cell_count, dtype=torch.float64)
        return totals.scatter_add_(1, cell, values.double())
    is_in_cell = cell[:, None] == torch.arange(cell_count, device=cell.device)[:, None]
    return (values[:, None] * is_in_cell).sum(2, dtype=torch.float64)


def sample_quantiles(
    bins: BinnedValues, cdf: Tensor, cell_starts: Tensor, rank_offset: Tensor
) -> tuple[Tensor, Tensor]:
    _, cell_count, bin_count = cdf.shape
    cell, start, size, is_valid = _expand_cells(cell_starts)
    position = torch.arange(cell.size(1), device=cell.device)
    probability = ((position - start + rank_offset.gather(1, cell)) / size.clamp(min=1)) * is_valid
    # With each cell's index added, one search serves all cells.
    cell_index = torch.arange(cell_count, device=cell.device)[:, None]
    index = torch.searchsorted((cdf + cell_index).flatten(1), probability + cell, right=True)
    index.clamp_(max=cell_count * bin_count - 1)
    previous_cdf = pad(cdf[:, :, :-1], (1, 0))
    bin_sizes = bins.edges.diff()[:, None]
    density = (bin_sizes / (cdf - previous_cdf).clamp(min=1e-300)).flatten(1).gather(1, index)
    bin_index = (index - cell * bin_count).clamp_(0, bin_count - 1)
    offset = ((probability - previous_cdf.flatten(1).gather(1, index)) * density).clamp_(min=0)
    bin_start, bin_stop = bins.edges.gather(1, bin_index), bins.edges.gather(1, bin_index + 1)
    rank = torch.minimum(bin_start + offset.long(), bin_stop - 1)
    quantiles = bins.values.gather(1, rank.clamp_(min=0))
    return quantiles, sum_by_cell(quantiles, cell, is_valid, cell_count)


def assign_quantiles(
    quantiles: Tensor,
    cell_starts: Tensor,
    sum_deficit: Tensor,
    box: Limits,
    tags: Tensor,
    order: Tensor,
    out: Tensor,
) -> None:
    if not quantiles.size(1):
        return
    cell, _, _, is_valid = _expand_cells(cell_starts)
    shifted = _shift_ranks(quantiles, cell_starts, sum_deficit, box)
    is_free = (tags & FREE_FLAG).bool()
    node_cell = torch.where(is_free, tags // CELL_STRIDE, sum_deficit.size(1))
    order_by_cell = node_cell.gather(1, order).argsort(stable=True)
    nodes = order.gather(1, order_by_cell[:, : cell.size(1)])
    out.scatter_(1, nodes, shifted.where(is_valid, out.gather(1, nodes)))


def _shift_ranks(
    quantiles: Tensor, cell_starts: Tensor, sum_deficit: Tensor, box: Limits
) -> Tensor:
    """Return ``quantiles`` with each cell shifted so that its sum gains ``sum_deficit``."""
    cell, start, size, is_valid = _expand_cells(cell_starts)
    low, high = (limit[:, None] for limit in box)

    def gather_values(index: Tensor, start: Tensor, stop: Tensor) -> Tensor:
        inside = quantiles.gather(1, index.clamp(0, quantiles.size(1) - 1))
        return torch.where(index < start, low, torch.where(index >= stop, high, inside))

    # A shift up replaces the lowest values by ``high``, and a shift down the highest by ``low``.
    is_up, starts, stops = sum_deficit >= 0, cell_starts[:, :-1], cell_starts[:, 1:]
    gains = (torch.where(is_up.gather(1, cell), high, low) - quantiles.double()) * is_valid
    cumulative = pad(gains.cumsum(1), (1, 0))
    target = torch.where(
        is_up, cumulative.gather(1, starts) + sum_deficit, cumulative.gather(1, stops) - sum_deficit
    )
    reached = torch.where(is_up.gather(1, cell), cumulative[:, 1:], cumulative[:, :-1])
    dropped_count = sum_intervals(reached <= target.gather(1, cell), cell_starts)
    remainder = torch.where(
        is_up,
        target - cumulative.gather(1, starts + dropped_count),
        cumulative.gather(1, stops - dropped_count) - target,
    )
    shift = torch.where(is_up, dropped_count, -dropped_count - 1)
    boundary = gather_values(torch.where(is_up, starts, stops) + shift, starts, stops)
    interpolated = (boundary + remainder).to(quantiles.dtype)
    index = torch.arange(cell.size(1), device=cell.device) + shift.gather(1, cell)
    neighbors = (gather_values(index + step, start, start + size) for step in (0, 1))
    return interpolated.gather(1, cell).clamp(*neighbors)


def compact_nodes(order: Tensor, tags: Tensor, flag: int) -> tuple[Tensor, Tensor]:
    """Return each row's nodes that have ``flag``, in ``order``, and which are not padding."""
    has_flag = (tags.gather(1, order) & flag).bool()
    position = has_flag.cumsum(1)
    max_count = max(1, int(position[:, -1].max()))
    is_valid = torch.arange(max_count, device=order.device) < position[:, -1:]
    nodes = order.new_zeros(len(order), max_count + 1).scatter_(1, position * has_flag, order)
    return nodes[:, 1:], is_valid


@cache_on_owner
def _expand_cells(cell_starts: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each position's cell, that cell's start and size, and whether it is not padding."""
    max_count = int(cell_starts[:, -1].max())
    boundaries = cell_starts[:, 1:-1]
    increments = cell_starts.new_zeros(len(cell_starts), max_count + 1)
    cell = increments.scatter_add_(1, boundaries, torch.ones_like(boundaries))[:, :-1].cumsum(1)
    is_valid = torch.arange(max_count, device=cell_starts.device) < cell_starts[:, -1:]
    return cell, cell_starts.gather(1, cell), cell_starts.diff().gather(1, cell), is_valid
