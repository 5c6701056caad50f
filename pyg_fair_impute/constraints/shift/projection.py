"""The nearest matrix that meets ε, with or without bounds.

Each group's free entries decrease by one shift, and are then clipped. The group means end in a
band ``[level, level + ε]``, at the level where the shifts, times the groups' sizes, sum to zero.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.constraints.band import clip_to_band
from pyg_fair_impute.constraints.base import Projection
from pyg_fair_impute.constraints.box import Box
from pyg_fair_impute.constraints.group_means import GroupMeans
from pyg_fair_impute.constraints.roots import find_root
from pyg_fair_impute.constraints.shift.correction import ShiftCorrection, sum_shifted_groups
from pyg_fair_impute.linalg import choose_table_device, transfer_tensors

# Roots are found to this fraction of the slack.
_ROOT_TOL = 1 / 16

# Maps target group means to the shifts that give them, and the weight of the entries that move.
_ShiftSolver = Callable[[Tensor], tuple[Tensor, Tensor]]


class ShiftProjection(Projection):
    description = "shifts each group to the nearest fair point, which marks it in the values."

    def compute_correction(self, epsilon: Tensor) -> tuple[ShiftCorrection, Tensor]:
        means = self.means
        correction = compute_nearest_shift(means, epsilon)
        if means.box is None:
            return correction, correction.amount.abs().amax(1)
        with torch.no_grad():
            corrected = correction.apply(replace(means.estimate, owned=False), means.groups)
        return correction, means.compute_max_shift(corrected)


def compute_nearest_shift(
    means: GroupMeans, epsilon: Tensor, weights: Tensor | None = None
) -> ShiftCorrection:
    """Minimise ``Σ (x − estimate)² / weights``, with each gap at most ``epsilon`` [graphs, F]."""
    groups = means.groups
    is_violated = means.exceeds_epsilon(epsilon)
    if weights is None:
        free_weight = means.free_count
    else:
        free_weight = groups.reshape_by_group(groups.cells.sum(weights))
    epsilon = epsilon.where(is_violated, 0)
    floor, ceiling = means.mean_limits
    level_limits = floor - epsilon, ceiling
    with torch.no_grad():
        search = _LevelSearch.from_means(means, epsilon, level_limits, is_violated)
        if means.box is None:
            device = choose_table_device(free_weight.numel(), free_weight.device)
            free_weight, *tables = transfer_tensors(device, free_weight, *search)
            search = _LevelSearch(*tables)
            solver = _create_linear_solver(search, free_weight)
            amount = search.find_shifts(solver).to(epsilon.device)
        else:
            amount = search.find_shifts(_create_clipped_solver(means, means.box))
    return ShiftCorrection(amount, means.box, epsilon, level_limits, weights)


class _LevelSearch(NamedTuple):
    """The search for the band's level in [low, high]. The first three tables are by group."""

    means: Tensor
    sizes: Tensor
    is_movable: Tensor
    epsilon: Tensor
    low: Tensor
    high: Tensor
    slack: Tensor

    @classmethod
    def from_means(
        cls,
        means: GroupMeans,
        epsilon: Tensor,
        level_limits: tuple[Tensor, Tensor],
        is_violated: Tensor,
    ) -> "_LevelSearch":
        lowest = means.values.masked_fill(means.groups.absent, torch.inf).amin(1)
        low = torch.maximum(lowest, level_limits[0]).where(is_violated, 0)
        high = torch.minimum(lowest + means.gap - epsilon, level_limits[1]).where(is_violated, 0)
        is_movable = is_violated[:, None] & (means.free_count > 0)
        return cls(means.values, means.sizes, is_movable, epsilon, low, high, means.slack)

    def find_shifts(self, solve_shifts: _ShiftSolver) -> Tensor:
        """Return each group's shift at the level where the size-weighted shifts sum to zero."""
        means, sizes, is_movable, epsilon, low, high, slack = self
        shift, band_width = torch.zeros_like(means), epsilon[:, None]

        def compute_imbalance(level: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal shift
            target = clip_to_band(means, level[:, None], band_width).where(is_movable, means)
            shift, moving_weight = solve_shifts(target)
            negated_slope = torch.where(target != means, sizes.square() / moving_weight, 0)
            return (sizes * shift).sum(1), negated_slope.sum(1)

        find_root(compute_imbalance, (low + high) / 2, low, high, _ROOT_TOL * slack)
        return shift


def _create_linear_solver(search: _LevelSearch, free_weight: Tensor) -> _ShiftSolver:
    shift_per_mean = search.sizes / free_weight.where(free_weight > 0, 1)
    return lambda target: ((search.means - target) * shift_per_mean, free_weight)


def _create_clipped_solver(means: GroupMeans, box: Box) -> _ShiftSolver:
    """Return a solver that finds each shift as a root, starting from its previous result."""
    estimate, groups = means.estimate, means.groups
    free_summary = groups.cells.summarize(estimate.x, skip=~estimate.free)
    min_free = groups.reshape_by_group(free_summary.low)
    max_free = groups.reshape_by_group(free_summary.high)
    tolerance = _ROOT_TOL * means.slack[:, None]
    shift = torch.zeros_like(means.values)
    shifted_means, unclipped_count = means.values, means.free_count

    def solve_shifts(target: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal shift

        def compute_residual(shift: Tensor) -> tuple[Tensor, Tensor]:
            nonlocal shifted_means, unclipped_count
            total, unclipped_count = sum_shifted_groups(estimate, groups, box, shift)
            shifted_means = total / means.sizes
            residual = shifted_means - target
            # With every entry on a bound, a residual of rounding size must end the search.
            is_met = (unclipped_count == 0) & (residual.abs() <= tolerance)
            return residual.masked_fill(is_met, 0), unclipped_count / means.sizes

        # A shift that takes every free entry past their target mean is too large.
        target_free_mean = (target * means.sizes - means.fixed_total) / means.free_count
        low = torch.where(target > means.values, min_free - target_free_mean, 0)
        high = torch.where(target < means.values, max_free - target_free_mean, 0)
        start = shift + (shifted_means - target) * means.sizes / unclipped_count.clamp(min=1)
        shift = find_root(compute_residual, start, low, high, tolerance)
        return shift, unclipped_count.clamp(min=1)

    return solve_shifts
