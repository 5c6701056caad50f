"""Quantile matching of a block that has one column of one graph in each row.

1. Without the groups, the free entries take the quantiles of their pooled predictive distribution,
   in the order of their estimates. If every gap is now within ε, this is the result.
2. Otherwise ``compute_target_cdf`` moves each group's distribution towards a common one.
3. Each group's free entries take the quantiles of that, in an ``Ordering``.
4. A final shift of their ranks meets ε exactly.
"""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_fair_impute.constraints.quantile.kernels.protocol import (
    CELL_STRIDE,
    FREE_FLAG,
    BinnedValues,
    Donors,
    QuantileKernels,
    Rows,
)
from pyg_fair_impute.constraints.quantile.noise import add_noise, compute_noise_weight
from pyg_fair_impute.constraints.quantile.target import CellTotals, compute_target_cdf
from pyg_fair_impute.linalg import choose_table_device, transfer_tensors

# Where ε binds, groups are compared on this many bins. A bin keeps all of its known values.
BIN_COUNT = 256
# Just above the start of a rank's interval, so that rounding cannot reach the previous one.
_MIN_RANK_OFFSET = 1e-6


class Ordering(Enum):
    """The order in which a group's free entries take their values, where ε binds."""

    ESTIMATES = auto()
    NOISY_ESTIMATES = auto()
    # The values of step 1, so that earlier estimates tie with the known values around them.
    ROUNDED_ESTIMATES = auto()


class Binding(NamedTuple):
    """Where ε binds, and the weight of the noise in the order there."""

    mask: Tensor
    noise_weight: Tensor

    def select_where(self, condition: Tensor, other: "Binding") -> "Binding":
        return Binding(*(a.where(condition, b) for a, b in zip(self, other, strict=True)))


def match_quantiles(
    kernels: QuantileKernels, rows: Rows, donors: Donors | None, cell_count: int, ordering: Ordering
) -> Binding:
    """Overwrite the free entries of ``rows.x``."""
    order = kernels.argsort_estimates(rows.x, rows.salt)
    known_order = order
    if rows.known_values is not rows.x:
        known_order = kernels.argsort_estimates(rows.known_values, rows.salt)
    bins = kernels.bin_known_values(rows, known_order, cell_count, BIN_COUNT)
    bins = kernels.assign_predictive_quantiles(rows, order, bins, donors)

    sizes = bins.counts.sum((1, 3))[:, :-1]
    means = bins.cell_totals.sum(2)[:, :-1] / sizes
    gap = means.where(sizes > 0, -torch.inf).amax(1) - means.where(sizes > 0, torch.inf).amin(1)
    # At ε = 0, groups with equal means still get one distribution.
    is_binding = ((gap > rows.epsilon) | (rows.epsilon == 0)) & ((sizes > 0).sum(1) > 1)
    noise_weight = torch.zeros_like(gap)
    if ordering is Ordering.NOISY_ESTIMATES and donors is not None and is_binding.any():
        free_fraction = bins.counts[:, :, :-1, 1].sum((1, 2)) / sizes.sum(1)
        shift = (gap - rows.epsilon) / free_fraction
        noise_weight = compute_noise_weight(donors, shift).where(is_binding, 0)

    def match_groups(rows: Rows, order: Tensor, bins: BinnedValues, weight: Tensor) -> None:
        if ordering is Ordering.ROUNDED_ESTIMATES:
            order = kernels.argsort_estimates(rows.x, rows.salt)
        elif ordering is Ordering.NOISY_ESTIMATES:
            order = add_noise(kernels, rows, order, weight)
        _match_groups(kernels, rows, order, bins)

    binding_rows = is_binding.nonzero()[:, 0]
    if len(binding_rows) == len(is_binding):
        match_groups(rows, order, bins, noise_weight)
    elif len(binding_rows):
        selected = Rows(*(tensor[binding_rows] for tensor in rows))
        selected_bins = BinnedValues(*(tensor[binding_rows] for tensor in bins))
        match_groups(selected, order[binding_rows], selected_bins, noise_weight[binding_rows])
        rows.x[binding_rows] = selected.x
    return Binding(is_binding, noise_weight)


def _match_groups(kernels: QuantileKernels, rows: Rows, order: Tensor, bins: BinnedValues) -> None:
    """Apply steps 2 to 4 to the nodes that are in a group."""
    x, tags, cell_count = rows.x, rows.tags, bins.counts.size(2)
    device = choose_table_device(bins.counts.numel() // 2, x.device)
    edges, bin_totals, counts, cell_totals, low, high, epsilon = transfer_tensors(
        device, *bins[1:], rows.low, rows.high, rows.epsilon
    )
    if counts[:, :, -1, 1].any():
        tags = tags.where(tags < (cell_count - 1) * CELL_STRIDE, tags & ~FREE_FLAG)
    counts = counts[:, :, :-1].double().permute(3, 0, 2, 1)
    fixed_count, free_count = counts.sum(3)
    origin = low.double()[:, None]
    span = high.double()[:, None] - origin
    span = span.where(span > 0, 1)

    def normalize_sum(total: Tensor, count: Tensor) -> Tensor:
        """Express a sum in fractions of the range, so that no scale or offset costs precision."""
        return (total - count * origin) / span

    cells = CellTotals(fixed_count, free_count, normalize_sum(cell_totals[:, :-1, 0], fixed_count))
    epsilon = (epsilon[:, None] / span).maximum(cells.min_gap)
    means = cells.compute_means(normalize_sum(cell_totals[:, :-1, 1], free_count))
    cdf = compute_target_cdf(cells, counts, edges, means, epsilon)
    bin_means = normalize_sum(bin_totals, edges.diff()) / edges.diff().clamp(min=1)
    probabilities = cdf.diff(prepend=torch.zeros_like(cdf[:, :, :1]))
    expected_sums = free_count * (probabilities * bin_means[:, None]).sum(2)

    # At ε = 0 every group's ranks shift. From the start of a rank's interval, they stay within it.
    rank_offset = torch.full_like(free_count, 0.5).masked_fill_(epsilon == 0, _MIN_RANK_OFFSET)
    cell_starts = pad(free_count.long().cumsum(1), (1, 0))
    cdf, cell_starts, rank_offset = transfer_tensors(x.device, cdf, cell_starts, rank_offset)
    quantiles, sums = kernels.sample_quantiles(bins, cdf, cell_starts, rank_offset)
    sums = normalize_sum(sums.to(device), free_count)
    sum_deficit = (cells.compute_sum_deficit(sums, expected_sums, epsilon) * span).to(x.device)
    box = rows.low, rows.high
    kernels.assign_quantiles(quantiles, cell_starts, sum_deficit, box, tags, order, x)
