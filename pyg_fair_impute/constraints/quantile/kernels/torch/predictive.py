"""The pooled predictive distribution of each row's free entries, in torch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_fair_impute.constraints.quantile.kernels.protocol import (
    CELL_STRIDE,
    DRAW_BUDGET,
    FREE_FLAG,
    GOLDEN_FRACTION,
    MIN_DONOR_COUNT,
    PREDICTED_FLAG,
    BinnedValues,
    Donors,
    Rows,
)
from pyg_fair_impute.constraints.quantile.kernels.torch.matching import (
    compact_nodes,
    count_by_bin,
    sum_by_cell,
)
from pyg_fair_impute.linalg import iter_column_blocks
from pyg_fair_impute.linalg.sorting import find_nearest, find_neighbors, sort_rows


def assign_predictive_quantiles(
    rows: Rows, order: Tensor, bins: BinnedValues, donors: Donors | None
) -> BinnedValues:
    nodes, is_valid = compact_nodes(order, rows.tags, FREE_FLAG)
    estimates, tags = rows.x.gather(1, nodes), rows.tags.gather(1, nodes).long()
    known_count, free_count = bins.edges[:, -1:], is_valid.sum(1, keepdim=True)
    position = torch.arange(bins.values.size(1), device=nodes.device)
    known = bins.values.where(position < known_count, torch.inf)

    max_draws = min(MIN_DONOR_COUNT * nodes.size(1), max(DRAW_BUDGET, nodes.size(1)))
    quantiles = torch.empty_like(estimates)
    # A short row has several times as many draws as entries, which its block did not allow for.
    for block in iter_column_blocks(max_draws, len(nodes), nodes.device):
        tables = known[block], known_count[block], estimates[block], tags[block], free_count[block]
        block_donors = None if donors is None else Donors(*(table[block] for table in donors))
        quantiles[block] = _compute_pooled_quantiles(*tables, block_donors, max_draws)
    index = find_nearest(known, known_count, quantiles)
    values = known.gather(1, index)
    # Padding writes to an extra column.
    width = rows.x.size(1)
    rows.x.copy_(pad(rows.x, (0, 1)).scatter_(1, nodes.where(is_valid, width), values)[:, :width])

    _, bin_count, cell_count, _ = bins.counts.shape
    bin_index = torch.searchsorted(bins.edges, index, right=True).sub_(1).clamp_(max=bin_count - 1)
    cell = tags // CELL_STRIDE
    bins.counts[..., 1] = count_by_bin(bin_index, cell, is_valid, bin_count, cell_count)
    bins.cell_totals[..., 1] = sum_by_cell(values, cell, is_valid, cell_count)
    return bins


def _compute_pooled_quantiles(
    known: Tensor,
    known_count: Tensor,
    estimates: Tensor,
    tags: Tensor,
    free_count: Tensor,
    donors: Donors | None,
    max_draws: int,
) -> Tensor:
    """Return one quantile of each row's pooled draws for each of its sorted ``estimates``."""
    draws_per_entry = (DRAW_BUDGET // free_count.clamp(min=1)).clamp(1, MIN_DONOR_COUNT)
    draw_index = torch.arange(max_draws, device=estimates.device)
    entry = (draw_index // draws_per_entry).clamp_(max=estimates.size(1) - 1)
    phase = ((entry + 1).double() * GOLDEN_FRACTION).frac_()
    level = (draw_index % draws_per_entry + phase) / draws_per_entry
    draws = _round_randomly(known, known_count, estimates, entry, level)
    if donors is not None:
        is_predicted = (tags & PREDICTED_FLAG).bool() & (donors.size[:, None] > 0)
        predictions = _add_residuals(donors, estimates, entry, level)
        draws = predictions.where(is_predicted.gather(1, entry), draws)
    draws = sort_rows(draws.masked_fill_(draw_index >= free_count * draws_per_entry, torch.inf))

    rank = (
        torch.arange(estimates.size(1), device=estimates.device) * draws_per_entry
        + draws_per_entry // 2
    )
    return draws.gather(1, rank.clamp_(max=max_draws - 1))


def _round_randomly(
    known: Tensor, known_count: Tensor, estimates: Tensor, entry: Tensor, level: Tensor
) -> Tensor:
    """Return the known value below or above each draw's estimate, by its ``level`` in [0, 1)."""
    low, high = (known.gather(1, index) for index in find_neighbors(known, known_count, estimates))
    fraction = (estimates.double() - low) / (high.double() - low)
    return torch.where(
        level < fraction.gather(1, entry), high.gather(1, entry), low.gather(1, entry)
    )


def _add_residuals(donors: Donors, estimates: Tensor, entry: Tensor, level: Tensor) -> Tensor:
    """Return each draw's estimate plus the residual of the donor at ``level`` in its window."""
    keys, centers = donors.estimates.double(), estimates.double()
    size, radius = donors.size[:, None], donors.radius[:, None]
    start = torch.searchsorted(keys, centers - radius)
    width = torch.searchsorted(keys, centers + radius, right=True).minimum(size) - start
    min_width = size.clamp(max=MIN_DONOR_COUNT)
    nearest_start = (start + (width - min_width) // 2).minimum(size - min_width).clamp_(min=0)
    start = start.where(width >= min_width, nearest_start)
    donor = start.gather(1, entry) + (level * width.maximum(min_width).gather(1, entry)).long()
    return estimates.gather(1, entry) + donors.residuals.gather(
        1, donor.clamp_(max=keys.size(1) - 1)
    )
