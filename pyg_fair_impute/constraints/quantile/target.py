"""The distribution of each group's free entries over the bins of the known values, where ε binds.

Each row is one column of one graph. Distributions are [rows, groups, bins], and values are
fractions of the row's range.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyg_fair_impute.constraints.band import clip_to_band, compute_band_level


@dataclass(frozen=True, eq=False)
class CellTotals:
    """The counts of fixed and of free entries, and the sum of the fixed, each [rows, groups]."""

    fixed_count: Tensor
    free_count: Tensor
    fixed_total: Tensor

    @cached_property
    def sizes(self) -> Tensor:
        return self.fixed_count + self.free_count

    @cached_property
    def mean_limits(self) -> tuple[Tensor, Tensor]:
        """The highest of the groups' minimum means, and the lowest of their maximum means."""
        _, floor = self.get_extremes(self.compute_means(0))
        ceiling, _ = self.get_extremes(self.compute_means(self.free_count))
        return floor, ceiling

    @property
    def min_gap(self) -> Tensor:
        floor, ceiling = self.mean_limits
        return (floor - ceiling).clamp(min=0)

    def compute_means(self, free_total: Tensor | int) -> Tensor:
        """Return the group means, given the sums of the free entries."""
        return (self.fixed_total + free_total) / self.sizes.clamp(min=1)

    def get_extremes(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the minimum and maximum over the present groups, keeping that dimension."""
        is_absent = (self.sizes == 0).view(*values.shape[:2], *[1] * (values.dim() - 2))
        low = values.masked_fill(is_absent, torch.inf).amin(1, keepdim=True)
        return low, values.masked_fill(is_absent, -torch.inf).amax(1, keepdim=True)

    def compute_sum_deficit(
        self, sampled_sums: Tensor, expected_sums: Tensor, epsilon: Tensor
    ) -> Tensor:
        """Return what each group's sum must gain for the means to lie in a band of width ε.

        Args:
            sampled_sums: The sums of the sampled quantiles.
            expected_sums: Their expectation under the target distribution.
        """
        means, sizes = self.compute_means(sampled_sums), self.sizes
        low, high = self.get_extremes(means)
        sums = sampled_sums.where(epsilon > 0, expected_sums)
        reference_means = self.compute_means(sums)
        free_means = sums / self.free_count.clamp(min=1)
        # A group's weight is the number of ranks that it must shift to move its mean by one unit.
        is_above = reference_means * sizes.sum(1, True) > (sizes * reference_means).sum(1, True)
        weight = sizes / torch.where(is_above, free_means, 1 - free_means).clamp(min=1e-30)
        center = (weight * reference_means).sum(1, True) / weight.sum(1, True)
        level = compute_band_level(center, low, high, epsilon).where(epsilon > 0, center)
        floor, ceiling = self.mean_limits
        level = level.clamp(floor - epsilon, ceiling)
        is_binding = (high - low > epsilon) | (epsilon == 0)
        return (clip_to_band(means, level, epsilon).where(is_binding, means) - means) * sizes


def compute_target_cdf(
    cells: CellTotals, counts: Tensor, edges: Tensor, means: Tensor, epsilon: Tensor
) -> Tensor:
    """Return the CDF of each group's free entries, moved towards a common one as ε requires.

    Args:
        counts: [2, rows, groups, bins], of the fixed entries, and of the free ones so far.
        edges: As in ``BinnedValues``.
        means: [rows, groups], so far.
        epsilon: [rows, 1].
    """
    fixed, free = counts.cumsum(3)
    size, free_count = cells.sizes[:, :, None], cells.free_count[:, :, None]
    current = fixed + free
    common = current.sum(1, True) / size.sum(1, True)
    # Every group can reach a CDF between these two, unless they cross.
    _, min_cdf = cells.get_extremes(fixed / size)
    max_cdf, _ = cells.get_extremes((fixed + free_count) / size)
    common = torch.where(min_cdf > max_cdf, (min_cdf + max_cdf) / 2, common.clamp(min_cdf, max_cdf))

    low, high = cells.get_extremes(means)
    fraction = (1 - epsilon / (high - low)).nan_to_num(1).clamp(0, 1)
    free_cdf = (current.lerp(common * size, fraction[:, :, None]) - fixed) / free_count.clamp(min=1)
    monotone = (free_cdf.cummax(2).values + free_cdf.flip(2).cummin(2).values.flip(2)) / 2
    return monotone.clamp_(0, 1).masked_fill_(edges[:, None, 1:] == edges[:, None, -1:], 1)
