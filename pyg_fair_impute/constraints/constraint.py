"""Meeting ε with any projection, or finding the cause and the smallest ε that can be met."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.constraints.base import Correction, IdentityCorrection, Projection
from pyg_fair_impute.constraints.box import Box
from pyg_fair_impute.constraints.categorical.correction import (
    CategoricalCorrection,
    compute_categorical_correction,
)
from pyg_fair_impute.constraints.categorical.one_hot import detect_one_hot_blocks
from pyg_fair_impute.constraints.feasibility import Feasibility, InfeasibilityCause
from pyg_fair_impute.constraints.group_means import GroupMeans
from pyg_fair_impute.constraints.roots import bisect_predicate
from pyg_fair_impute.constraints.tie_breaking import TieBreaker
from pyg_fair_impute.core import Estimate, Groups

_BISECTION_COUNT = 24
# An ε found by bisection stays this fraction below max_shift, so that it succeeds when passed back.
_MAX_SHIFT_MARGIN = 1e-3


class Corrections(NamedTuple):
    numeric: Correction
    categorical: CategoricalCorrection
    feasibility: Feasibility


@dataclass(frozen=True, eq=False)
class Constraint:
    """How to bring each gap within ε, and the limits on the correction.

    Attributes:
        is_always_feasible: Whether to skip the checks of feasibility and of ``max_shift``, which
            cannot fail in matching with no fixed entry and no bounds.
    """

    projection: type[Projection]
    tie_breaker: TieBreaker
    box: Box | None = None
    max_shift: float = torch.inf
    is_always_feasible: bool = False

    def compute_corrections(
        self, estimate: Estimate, groups: Groups, epsilon: Tensor
    ) -> Corrections:
        """Return the corrections for ``epsilon`` [graphs or 1, F], or the smallest feasible ε."""
        epsilon = epsilon.expand(estimate.problem.graphs.count, -1)
        blocks = None
        if self.projection.preserves_one_hot:
            blocks = detect_one_hot_blocks(estimate, epsilon, self.box)
        all_scores = [*estimate.scores, *(blocks or ())]
        numeric_epsilon = epsilon.clone() if all_scores else epsilon
        for scores in all_scores:
            numeric_epsilon[:, scores.feature.columns] = torch.inf
        numeric, feasibility = self._compute_numeric_correction(estimate, groups, numeric_epsilon)
        categorical, feasibility = compute_categorical_correction(
            estimate, blocks, groups, epsilon, self.tie_breaker, feasibility
        )
        return Corrections(numeric, categorical, feasibility)

    def _compute_numeric_correction(
        self, estimate: Estimate, groups: Groups, requested: Tensor
    ) -> tuple[Correction, Feasibility]:
        projection = self.projection.from_means(
            GroupMeans(estimate, groups, self.box), self.tie_breaker
        )
        feasible = Feasibility.create_feasible(requested)
        if self.is_always_feasible:
            return projection.compute_correction(requested)[0], feasible

        means, cause = projection.means, feasible.cause
        margin = _compute_rounding_margin(projection, requested)
        if projection.is_identity(requested - margin):
            return IdentityCorrection(self.box), feasible
        epsilon = torch.maximum(requested - margin, means.min_gap)
        if (is_infeasible := epsilon + margin > requested + means.slack).any():
            is_beyond_rounding = epsilon > requested + means.slack
            cause = _find_cause(projection).where(is_beyond_rounding, InfeasibilityCause.ROUNDING)
            cause = cause * is_infeasible

        correction, shift = projection.compute_correction(epsilon)
        limit = (self.max_shift * means.graph_summary.range).nan_to_num(torch.inf, torch.inf)
        if (exceeds_limit := shift > limit + means.slack).any():
            limit = limit * (1 - _MAX_SHIFT_MARGIN)
            relaxed = _find_epsilon_within_shift(projection, epsilon.detach(), exceeds_limit, limit)
            epsilon = torch.where(exceeds_limit, relaxed, epsilon)
            cause = cause.masked_fill(exceeds_limit, InfeasibilityCause.MAX_SHIFT)
            correction, _ = projection.compute_correction(epsilon)
        achieved = (epsilon.detach() + margin).where(cause.bool(), requested)
        return correction, Feasibility(achieved, cause)


def _compute_rounding_margin(projection: Projection, epsilon: Tensor) -> Tensor:
    """Return how far inside ε to aim: what a coarse dtype may add to a gap beyond the slack."""
    means = projection.means
    if not (means.rounding_error > means.slack).any():
        return torch.zeros_like(epsilon)
    is_movable = (means.free_count > 0).any(1)
    return (projection.get_rounding_error(epsilon) - means.slack).clamp(min=0) * is_movable


def _find_cause(projection: Projection) -> Tensor:
    """Return the ``InfeasibilityCause`` that determines each column's smallest gap."""
    means = projection.means
    is_complete = means.free_count == 0
    complete_gap = means.groups.compute_gap(means.values.detach(), is_complete)
    cause_if_complete = torch.where(
        is_complete.all(1), InfeasibilityCause.NOTHING_MISSING, InfeasibilityCause.COMPLETE_GROUPS
    )
    is_due_to_complete = complete_gap >= means.min_gap - means.slack
    is_due_to_bounds = ~is_due_to_complete & projection.is_user_bounded
    other_cause = torch.where(
        is_due_to_bounds, InfeasibilityCause.BOUNDS, InfeasibilityCause.KNOWN_RANGE
    )
    return cause_if_complete.where(is_due_to_complete, other_cause)


@torch.no_grad()
def _find_epsilon_within_shift(
    projection: Projection, low: Tensor, column_mask: Tensor, limit: Tensor
) -> Tensor:
    """Return the smallest ε above ``low`` whose correction moves no entry more than ``limit``."""

    def is_within_limit(epsilon: Tensor) -> Tensor:
        _, shift = projection.compute_correction(epsilon.where(column_mask, torch.inf))
        return ~(column_mask & (shift > limit))

    # A correction at every step can still move entries when ε is the final gap.
    high = torch.maximum(projection.means.gap, low)
    while not (is_within := is_within_limit(high)).all():
        high = torch.where(is_within, high, 2 * high + limit + torch.finfo(high.dtype).eps)
    return bisect_predicate(is_within_limit, low, high, _BISECTION_COUNT)
