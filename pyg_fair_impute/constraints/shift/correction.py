"""Subtracting one amount from each group's free entries, and clipping them to the bounds."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_fair_impute.constraints.base import Correction, FittedCorrection
from pyg_fair_impute.constraints.box import Box
from pyg_fair_impute.constraints.shift.kernels import KERNELS
from pyg_fair_impute.constraints.tie_breaking import TieBreaker
from pyg_fair_impute.core import Estimate, Groups
from pyg_fair_impute.linalg import allocate_tensor, tracks_grad


@dataclass(frozen=True, eq=False)
class FittedShift(FittedCorrection):
    """A shift for new nodes. ``amount`` is [groups + 1, F], with a last row for "no group"."""

    amount: Tensor

    def apply(
        self, estimate: Estimate, groups: Groups, box: Box | None, tie_breaker: TieBreaker
    ) -> Tensor:
        x = estimate.x
        x = torch.where(estimate.free, (x - self.amount[groups.index]).to(x.dtype), x)
        return x if box is None else box.clip_entries(x, estimate.free, estimate.problem.graphs)


@dataclass(frozen=True, eq=False)
class ShiftCorrection(Correction):
    """A shift by ``amount`` [graphs, groups, F], times each entry's weight if there are weights.

    Attributes:
        epsilon: The width of the band, for the gradient.
        level_limits: The lowest and highest level that every group can reach, for the gradient.
    """

    amount: Tensor
    box: Box | None
    epsilon: Tensor
    level_limits: tuple[Tensor, Tensor]
    weights: Tensor | None

    def apply(self, estimate: Estimate, groups: Groups) -> Tensor:
        x, amount = estimate.x.detach(), groups.reshape_by_cell(self.amount)
        if self.weights is not None:
            shift = groups.cells.spread(amount) * self.weights.detach()
            result = torch.where(estimate.free, (x - shift).to(x.dtype), x)
        else:
            in_place = estimate.owned and x.is_contiguous() and not estimate.x.requires_grad
            result = x if in_place else allocate_tensor(x.shape, x.dtype, x.device)
            box = None if self.box is None else _repeat_by_cell(self.box, groups)
            kernels = KERNELS.select_by_size(x.numel(), x)
            kernels.shift_entries(x, estimate.free, groups.cell, amount, box, result)
        if not tracks_grad(estimate.x, self.weights, *self.box or ()):
            return result
        linearized = self._linearize_result(estimate, groups)
        return result - (linearized.detach() - linearized).to(x.dtype)

    def freeze(
        self, estimate: Estimate, groups: Groups, result: Tensor, epsilon: Tensor
    ) -> FittedShift:
        return FittedShift(groups.reshape_by_cell(self.amount))

    def _linearize_result(self, estimate: Estimate, groups: Groups) -> Tensor:
        """Recompute the result under autograd, in the closed form that the active set gives."""
        x, is_moving = estimate.x, estimate.free

        def spread_to_nodes(per_group: Tensor) -> Tensor:
            return groups.cells.spread(groups.reshape_by_cell(per_group))

        if self.box is not None:
            low, high = (groups.graphs.spread(bound) for bound in self.box)
            unclipped = x.detach() - spread_to_nodes(self.amount)
            is_below, is_above = is_moving & (unclipped < low), is_moving & (unclipped > high)
            x = torch.where(is_below, low, torch.where(is_above, high, x))
            is_moving = is_moving & ~(is_below | is_above)
        weights = is_moving.double() if self.weights is None else self.weights
        sizes = groups.sizes[:, :, None]
        moving_weight = groups.reshape_by_group(groups.cells.sum(weights))
        is_active = (self.amount != 0) & (moving_weight > 0)
        shift_per_mean = is_active * sizes / moving_weight.where(is_active, 1)
        # The level of the band at which each group would need no shift.
        group_level = groups.compute_means(x) - (self.amount > 0) * self.epsilon[:, None]
        total = (sizes * shift_per_mean).sum(1)
        level = (sizes * shift_per_mean * group_level).sum(1) / total.where(total > 0, 1)
        level = level.maximum(self.level_limits[0]).minimum(self.level_limits[1])
        level = level.where(total > 0, 0)
        return x - weights * spread_to_nodes(shift_per_mean * (group_level - level[:, None]))


def sum_shifted_groups(
    estimate: Estimate, groups: Groups, box: Box, amount: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each group's sum after the shift, and its count of unclipped free entries."""
    x = estimate.x
    total, count = KERNELS.select_by_size(x.numel(), x).sum_shifted_entries(
        x, estimate.free, groups.cell, groups.reshape_by_cell(amount), _repeat_by_cell(box, groups)
    )
    return groups.reshape_by_group(total), groups.reshape_by_group(count)


def _repeat_by_cell(box: Box, groups: Groups) -> Box:
    return Box(*(bound.detach().double().repeat_interleave(groups.count + 1, 0) for bound in box))
