"""Assigning the categories of one column, so that each group meets its target counts."""

from typing import NamedTuple

import numpy as np

from pyg_fair_impute.constraints.categorical.target_counts import (
    FrequencyConstraint,
    estimate_unconstrained_counts,
)
from pyg_fair_impute.constraints.categorical.transport import repair_assignment, solve_transport
from pyg_fair_impute.constraints.feasibility import InfeasibilityCause
from pyg_fair_impute.constraints.tie_breaking import draw_by_position
from pyg_fair_impute.core import Groups
from pyg_fair_impute.core.categories import UNKNOWN
from pyg_fair_impute.core.category_scores import CategoryScores
from pyg_fair_impute.linalg import to_numpy

# Well below the resolution of a float32 score. Tie-break draws are added at this scale.
_NEGLIGIBLE = 1e-9


class AssignmentSolution(NamedTuple):
    """The scored rows' codes, with each graph's smallest feasible ε and its cause [graphs, 1]."""

    codes: np.ndarray
    min_epsilon: np.ndarray
    cause: np.ndarray


class TieDraws(NamedTuple):
    """Each node's rank in a random order, and the seed of the column."""

    node_ranks: np.ndarray
    column_seed: int


def assign_categories(
    scores: CategoryScores, groups: Groups, epsilon: np.ndarray, ties: TieDraws
) -> tuple[AssignmentSolution, np.ndarray]:
    """Assign codes that meet ``epsilon`` [graphs, K], and return the graphs in which it binds.

    The groups play no part in the other graphs.
    """
    feature, pool = scores.feature, groups.merge_groups()
    best_counts = _count_rows(scores, pool, scores.best_codes)
    counts = estimate_unconstrained_counts(
        feature.count_by_cell(pool, feature.codes),
        best_counts,
        _compute_expected_counts(scores),
        feature.frequencies,
    )
    pooled = _assign_to_counts(scores, pool, counts, np.ones_like(epsilon), ties)
    is_binding = (feature.compute_gaps(groups, scores.complete_codes(pooled.codes)) > epsilon).any(
        1
    )
    if not is_binding.any():
        return pooled._replace(min_epsilon=np.zeros_like(pooled.min_epsilon)), is_binding
    counts = _count_rows(scores, groups, pooled.codes)
    solution = _assign_to_counts(scores, groups, counts, epsilon, ties)
    codes = np.where(is_binding[feature.graph_index[scores.rows]], solution.codes, pooled.codes)
    return solution._replace(codes=codes), is_binding


def _count_rows(scores: CategoryScores, groups: Groups, codes: np.ndarray) -> np.ndarray:
    """Return the counts [graphs, cells, K] of the scored rows' ``codes``."""
    node_codes = np.full(len(scores.feature.codes), UNKNOWN)
    node_codes[scores.rows] = codes
    return scores.feature.count_by_cell(groups, node_codes)


def _assign_to_counts(
    scores: CategoryScores, groups: Groups, counts: np.ndarray, epsilon: np.ndarray, ties: TieDraws
) -> AssignmentSolution:
    """Assign codes with nearly the highest total score, whose ``counts`` are moved to meet ε."""
    feature, rows, best_codes = scores.feature, scores.rows, scores.best_codes
    fixed_counts = feature.count_by_cell(groups, scores.complete_codes(np.full(len(rows), UNKNOWN)))
    best_counts = _count_rows(scores, groups, best_codes)
    free_sizes = best_counts.sum(2, keepdims=True)
    constraint = FrequencyConstraint(fixed_counts, free_sizes)
    min_epsilon = constraint.find_min_epsilon(epsilon)
    cause = np.select(
        [~free_sizes[:, :-1].any(1), constraint.complete_gap[:, None] >= min_epsilon - _NEGLIGIBLE],
        [InfeasibilityCause.NOTHING_MISSING, InfeasibilityCause.COMPLETE_GROUPS],
        InfeasibilityCause.KNOWN_RANGE,
    )
    if not len(rows):
        return AssignmentSolution(best_codes, min_epsilon, cause)

    feasible_epsilon = np.maximum(epsilon, min_epsilon)
    target_counts = constraint.compute_target_counts(
        counts, constraint.subtract_rounding_margin(feasible_epsilon), feature.frequencies
    )
    if (target_counts == best_counts).all():
        return AssignmentSolution(best_codes, min_epsilon, cause)

    cell, positions = to_numpy(groups.cell)[rows], ties.node_ranks[rows]
    noise = draw_by_position(positions[:, None] * 2**24 + scores.codes, ties.column_seed)
    codes = solve_transport(
        cell,
        scores.codes,
        scores.values.clip(max=1) + _NEGLIGIBLE * noise,
        target_counts.reshape(-1, feature.count),
        draw_by_position(positions, ties.column_seed),
    )
    if feature.missing_entries is None or feature.is_permitted(rows, codes[:, None]).all():
        return AssignmentSolution(codes, min_epsilon, cause)

    # A partly known row of a block excludes some categories, which can block the target counts.
    is_permitted = feature.is_permitted(rows, np.arange(feature.count)[None])
    codes = repair_assignment(cell, codes, is_permitted)
    codes = np.where(is_permitted[np.arange(len(rows)), codes], codes, best_codes)
    has_failed = ~constraint.is_satisfied(_count_rows(scores, groups, codes), feasible_epsilon)[
        :, None
    ]
    if not has_failed.any():
        return AssignmentSolution(codes, min_epsilon, cause)

    # Give the partly known rows their best codes, and meet ε as far as the other rows can.
    graph_index = feature.graph_index[rows]
    is_restricted = (is_permitted != (feature.frequencies > 0)[graph_index]).any(1)
    unrestricted = scores.fix_rows(is_restricted)
    counts = _count_rows(unrestricted, groups, codes[~is_restricted])
    fallback = _assign_to_counts(unrestricted, groups, counts, epsilon, ties)
    best_codes[~is_restricted] = fallback.codes
    return AssignmentSolution(
        np.where(has_failed[graph_index, 0], best_codes, codes),
        np.where(has_failed, fallback.min_epsilon, min_epsilon),
        np.where(has_failed, InfeasibilityCause.KNOWN_RANGE, cause),
    )


def _compute_expected_counts(scores: CategoryScores) -> np.ndarray:
    """Sum the scores [graphs, K]. A row's remaining mass goes to its unscored categories."""
    frequencies, graph_index = scores.feature.frequencies, scores.feature.graph_index[scores.rows]
    prior = frequencies[graph_index[:, None], scores.codes]
    values = scores.values.clip(0) + 1e-30
    scored_mass = values.sum(1, keepdims=True, dtype=float)
    unscored_prior = 1 - prior.sum(1, keepdims=True)
    has_unscored = unscored_prior > _NEGLIGIBLE
    prior_weight = (1 - scored_mass).clip(0) / np.where(has_unscored, unscored_prior, np.inf)
    values = (
        values / np.where(has_unscored, scored_mass.clip(1), scored_mass) - prior_weight * prior
    )
    bin_index = graph_index[:, None] * scores.feature.count + scores.codes
    totals = np.bincount(bin_index.ravel(), values.ravel(), frequencies.size)
    prior_totals = np.bincount(graph_index, prior_weight[:, 0], len(frequencies))
    return (totals.reshape(frequencies.shape) + prior_totals[:, None] * frequencies).clip(0)
