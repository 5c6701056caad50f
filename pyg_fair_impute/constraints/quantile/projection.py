"""Quantile matching: each free entry gets a known value of its column, by the rank of its estimate.

A shift marks each filled value with its group, and estimates are smoother than real values, which
marks the group that misses more. So only the order of the estimates is kept, and the values come
from their predictive distribution. ``matching`` has the steps.
"""

import torch
from torch import Tensor

from pyg_fair_impute.constraints.base import Projection
from pyg_fair_impute.constraints.box import Box
from pyg_fair_impute.constraints.group_means import GroupMeans
from pyg_fair_impute.constraints.quantile.correction import QuantileCorrection
from pyg_fair_impute.constraints.quantile.matcher import Matcher
from pyg_fair_impute.constraints.tie_breaking import TieBreaker
from pyg_fair_impute.core import Estimate


class _UnclippedMeans(GroupMeans):
    """Means of the estimate itself. Clipping would add ties, and matching respects the box."""

    @property
    def x(self) -> Tensor:
        return self.estimate.x.detach()


class QuantileProjection(Projection):
    description = (
        "assigns known values of the column, in the order of the estimates, and as widely spread "
        "as the imputer's errors on the known entries."
    )
    preserves_one_hot = True

    def __init__(self, means: GroupMeans, tie_breaker: TieBreaker) -> None:
        known_range, is_user_bounded = _compute_known_range(means.estimate, means.box)
        super().__init__(_UnclippedMeans(means.estimate, means.groups, known_range), tie_breaker)
        self.is_user_bounded = is_user_bounded
        self._known_range, self._bounds = known_range, means.box

    def is_identity(self, epsilon: Tensor) -> bool:
        return bool(epsilon.isinf().all())

    def get_rounding_error(self, epsilon: Tensor) -> Tensor:
        # Known values are exact in their dtype, and only one entry in each group is interpolated.
        sizes = self.means.groups.sizes
        min_size = sizes.where(sizes > 0, sizes.max()).amin(1, keepdim=True)
        return self.means.rounding_error / min_size.clamp(min=1)

    def compute_correction(self, epsilon: Tensor) -> tuple[QuantileCorrection, Tensor]:
        means, epsilon = self.means, epsilon.detach()
        problem = means.estimate.problem
        is_constrained = epsilon.isfinite()
        is_active = is_constrained & (problem.known.size < problem.graphs.sizes[:, None])
        if means.estimate.free is not problem.missing:
            # In a complete column, known entries that are free move only if ε requires it.
            is_active |= epsilon == 0
            if (is_constrained & ~is_active).any():
                is_active |= means.exceeds_epsilon(epsilon)
        matcher = Matcher(
            means.groups, epsilon, self._known_range, self.tie_breaker, problem.first_column
        )
        correction = QuantileCorrection(matcher, is_constrained, is_active, self._bounds)
        # No value leaves the known range, so max_shift does not apply.
        return correction, torch.zeros_like(epsilon)


def _compute_known_range(estimate: Estimate, bounds: Box | None) -> tuple[Box, Tensor | bool]:
    """Return the range of the known values within ``bounds``, and where those exclude some."""
    problem, graphs = estimate.problem, estimate.problem.graphs
    low, high = problem.known.low.detach(), problem.known.high.detach()
    if (is_empty := problem.known.size == 0).any():
        filled = graphs.summarize(estimate.x.detach())
        low, high = filled.low.where(is_empty, low), filled.high.where(is_empty, high)
    low, high = low.to(estimate.x.dtype), high.to(estimate.x.dtype)
    if bounds is None:
        return Box(low, high), False
    lower_bound, upper_bound = bounds.low.detach(), bounds.high.detach()
    is_user_bounded = (lower_bound > low) | (upper_bound < high)
    low, high = low.clamp(lower_bound, upper_bound), high.clamp(lower_bound, upper_bound)
    if is_user_bounded.any():
        x = problem.x.detach()
        is_outside = (x < graphs.spread(lower_bound)) | (x > graphs.spread(upper_bound))
        inside = graphs.summarize(x, problem.missing | is_outside)
        low = inside.low.to(x.dtype).where(inside.size > 0, low)
        high = inside.high.to(x.dtype).where(inside.size > 0, high)
    return Box(low, high), is_user_bounded
