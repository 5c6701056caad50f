"""The number of each group's free nodes that get each category.

A group starts from its known frequencies, scaled so that all filled nodes together have the
imputer's expected frequencies. The counts of the best-scoring categories replace these as far as
sampling error could explain the difference. So a weak imputer does not give everyone the most
frequent category, and a strong one is not overruled. Each category's frequencies are then clipped
to a band of width ε.

Tables are [graphs, cells, K], where the last cell holds the nodes in no group.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from pyg_fair_impute.constraints.band import clip_to_band, compute_band_level
from pyg_fair_impute.constraints.roots import bisect_predicate

_BISECTION_COUNT = 52
_SLACK = 1e-12
_SCALING_ITERATIONS = 8
# The best categories' counts are kept while within two standard errors of a random draw.
_MAX_VARIANCE_RATIO = 4


def estimate_unconstrained_counts(
    known_counts: np.ndarray,
    best_counts: np.ndarray,
    expected_counts: np.ndarray,
    pooled_frequencies: np.ndarray,
) -> np.ndarray:
    """Return the counts that the free nodes would get without ε.

    Args:
        best_counts: The counts of the free nodes' best-scoring categories.
        expected_counts: [graphs, K], the sums of the scores, which show who is missing.
        pooled_frequencies: [graphs, K], over all known nodes. It is a prior of weight one.
    """
    free_sizes = best_counts.sum(2, keepdims=True)
    frequencies = known_counts + pooled_frequencies[:, None]
    for _ in range(_SCALING_ITERATIONS):
        totals = (free_sizes * _normalize_rows(frequencies)).sum(1, keepdims=True)
        frequencies *= _divide_or_zero(expected_counts[:, None], totals) + _SLACK
        frequencies = _normalize_rows(frequencies)
    sample_sizes = known_counts.sum(2, keepdims=True) + 1
    impurity = 1 - np.square(frequencies).sum(2, keepdims=True)
    variance = free_sizes * impurity * (1 + free_sizes / sample_sizes)
    deviation = best_counts - free_sizes * frequencies
    squared_deviation = np.square(deviation).sum(2, keepdims=True)
    weight = _divide_or_zero(_MAX_VARIANCE_RATIO * variance, squared_deviation).clip(max=1)
    return free_sizes * frequencies + weight * deviation


class FrequencyConstraint:
    """The ε constraint on one column's frequencies. ``free_sizes`` is [graphs, cells, 1]."""

    def __init__(self, fixed_counts: np.ndarray, free_sizes: np.ndarray) -> None:
        self._fixed_counts, self._free_sizes = fixed_counts, free_sizes
        self._sizes = (fixed_counts.sum(2, keepdims=True) + free_sizes)[:, :-1]
        self._fixed_frequencies = _divide_or_zero(fixed_counts[:, :-1], self._sizes)
        self._is_present = self._sizes > 0

    @cached_property
    def complete_gap(self) -> np.ndarray:
        """The gap [graphs] among the groups with no free node."""
        low, high = self._get_extremes(self._fixed_frequencies, self._free_sizes[:, :-1] == 0)
        return (high - low).max((1, 2))

    def find_min_epsilon(self, epsilon: np.ndarray) -> np.ndarray:
        """Return the least [graphs, 1] that ``epsilon`` [graphs, K] must be raised to, or 0."""
        _, max_fixed = self._get_extremes(self._fixed_frequencies)

        def is_feasible(min_epsilon: np.ndarray) -> np.ndarray:
            return self._is_reachable(max_fixed - np.maximum(epsilon[:, None], min_epsilon))

        return _find_first_true(is_feasible, np.zeros((len(max_fixed), 1, 1)))[:, 0]

    def subtract_rounding_margin(self, epsilon: np.ndarray) -> np.ndarray:
        """Reduce ``epsilon`` by what rounding to integer counts may add, if that is small."""
        margin = np.sort(_divide_or_zero(1, self._sizes), 1)[:, -2:].sum(1)
        # Where every node is free, a column that already meets ε must stay unchanged.
        has_fixed = self._fixed_frequencies.sum(2).max(1, keepdims=True) > 0
        reduced = epsilon - margin * (4 * margin <= epsilon) * has_fixed
        return np.maximum(reduced, self.find_min_epsilon(reduced))

    def compute_target_counts(
        self, counts: np.ndarray, epsilon: np.ndarray, pooled_frequencies: np.ndarray
    ) -> np.ndarray:
        """Return integers near ``counts``, within one node of frequencies that meet ``epsilon``."""
        width, sizes = epsilon[:, None].clip(max=1), self._sizes
        frequencies = self._fixed_frequencies + _divide_or_zero(counts[:, :-1], sizes)
        level = self._find_level(frequencies, width)
        # Every known category has at least one node, so an offset in [−1, 1] is enough.
        step = pooled_frequencies[:, None] / pooled_frequencies.min(
            where=pooled_frequencies > 0, initial=1
        )

        def compute_frequencies(offset: np.ndarray) -> np.ndarray:
            in_band = clip_to_band(frequencies + offset * step, level, width)
            return in_band.clip(self._fixed_frequencies)

        def is_normalized(offset: np.ndarray) -> np.ndarray:
            return compute_frequencies(offset).sum(2, keepdims=True) >= 1 - _SLACK

        offset = _find_first_true(is_normalized, np.full(sizes.shape, -1.0))
        targets = (compute_frequencies(offset) * sizes - self._fixed_counts[:, :-1]).clip(0)
        return _round_to_total(np.concatenate([targets, counts[:, -1:]], 1), self._free_sizes)

    def is_satisfied(self, counts: np.ndarray, epsilon: np.ndarray) -> np.ndarray:
        """Return whether each graph's free ``counts`` meet ε, up to one node in each group."""
        frequencies = self._fixed_frequencies + _divide_or_zero(counts[:, :-1], self._sizes)
        one_node = _divide_or_zero(1, self._sizes)
        _, high = self._get_extremes(frequencies - one_node)
        low, _ = self._get_extremes(frequencies + one_node)
        return ((high - low)[:, 0] <= epsilon + _SLACK).all(1)

    def _find_level(self, frequencies: np.ndarray, width: np.ndarray) -> np.ndarray:
        """Return the level of each category's band, lowered until every group can reach all."""
        low, high = self._get_extremes(frequencies)
        min_level = self._get_extremes(self._fixed_frequencies)[1] - width
        totals = (frequencies * self._sizes).sum(1, keepdims=True)
        center = _divide_or_zero(totals, self._sizes.sum(1, keepdims=True))
        binding_level = compute_band_level(center, low, high, width)
        level = np.where(high - low > width, binding_level, (low + high - width) / 2).clip(
            min_level
        )

        def lower_level(fraction: np.ndarray) -> np.ndarray:
            return level + fraction * (min_level - level)

        start = np.zeros((len(frequencies), 1, 1))
        return lower_level(_find_first_true(lambda f: self._is_reachable(lower_level(f)), start))

    def _is_reachable(self, level: np.ndarray) -> np.ndarray:
        """Return whether every group has enough free nodes to raise each frequency to ``level``."""
        required = np.maximum(level, self._fixed_frequencies).sum(2, keepdims=True)
        return ((required <= 1 + _SLACK) | ~self._is_present).all(1, keepdims=True)

    def _get_extremes(
        self, frequencies: np.ndarray, group_mask: np.ndarray | bool = True
    ) -> tuple[np.ndarray, np.ndarray]:
        where = self._is_present & group_mask
        return (
            frequencies.min(1, keepdims=True, where=where, initial=1),
            frequencies.max(1, keepdims=True, where=where, initial=0),
        )


def _find_first_true(
    predicate: Callable[[np.ndarray], np.ndarray], start: np.ndarray
) -> np.ndarray:
    """Return the first point between ``start`` and 1 at which a monotone ``predicate`` holds."""
    is_satisfied = predicate(start)
    if is_satisfied.all():
        return start
    return bisect_predicate(predicate, start, np.where(is_satisfied, start, 1), _BISECTION_COUNT)


def _round_to_total(counts: np.ndarray, total: np.ndarray) -> np.ndarray:
    """Scale ``counts`` to ``total``, and round them by the largest-remainder method."""
    counts = total * _normalize_rows(counts)
    floor = np.floor(counts)
    remainder_rank = (floor - counts).argsort(2, kind="stable").argsort(2)
    return (floor + (remainder_rank < total - floor.sum(2, keepdims=True))).astype(np.int64)


def _normalize_rows(table: np.ndarray) -> np.ndarray:
    return _divide_or_zero(table, table.sum(2, keepdims=True))


def _divide_or_zero(numerator: np.ndarray | float, denominator: np.ndarray) -> np.ndarray:
    return numerator / np.where(denominator > 0, denominator, np.inf)
