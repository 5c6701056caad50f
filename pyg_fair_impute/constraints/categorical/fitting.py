"""Fitting the weights for new nodes, by assigning categories to samples of the training nodes.

It follows ``quantile.fitting``. The weights reproduce what a call gave the free rows. Where a call
has too few of them, the known rows are assigned as if they were missing. A row that the imputer
knows nothing about has weights of its own, since its best category is always the most frequent.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from pyg_fair_impute.constraints.categorical.assignment import TieDraws, assign_categories
from pyg_fair_impute.constraints.categorical.fitted import fit_category_weights
from pyg_fair_impute.constraints.sample_size import has_sufficient_pool, has_sufficient_sample
from pyg_fair_impute.constraints.tie_breaking import TieBreaker
from pyg_fair_impute.core import Groups
from pyg_fair_impute.core.categories import UNKNOWN, CategoricalFeature
from pyg_fair_impute.core.category_scores import CategoryScores
from pyg_fair_impute.linalg import to_numpy


class AssignedSample(NamedTuple):
    """The ``codes`` that the rows of ``scores`` got, and whether ε was binding."""

    scores: CategoryScores
    codes: np.ndarray
    is_binding: bool = False


@dataclass(frozen=True, eq=False)
class WeightFitter:
    """Fits the weights of one feature, for its ``epsilon`` [1, K]."""

    groups: Groups
    epsilon: np.ndarray
    ties: TieDraws
    tie_breaker: TieBreaker

    def fit_weights(
        self,
        sample: AssignedSample,
        is_uninformed: np.ndarray | None,
        score_known_rows: Callable[[], CategoryScores],
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the weights [groups + 1, K] of the informed rows, and of the uninformed ones.

        Args:
            is_uninformed: For each row of ``sample``, or None if the scores are taken as exact.
            score_known_rows: Returns the scores that known rows get while they are hidden.
        """
        if is_uninformed is None:
            return self._fit_table(self._extend_sample(sample, score_known_rows)), None
        feature, rows = sample.scores.feature, sample.scores.rows
        prior = self._assign_rows(self._draw_prior_scores(feature, rows))
        prior = self._extend_sample(
            prior, lambda: self._draw_prior_scores(feature, np.flatnonzero(~feature.missing))
        )
        if is_uninformed.any():
            # The other rows must meet ε beside the codes that these will be served.
            prior_codes = prior.scores.complete_codes(prior.codes)[rows]
            sample = self._assign_others(sample.scores, is_uninformed, prior_codes)
        scores, codes, is_binding = self._extend_sample(sample, score_known_rows)
        is_informed = ~np.isin(scores.rows, rows[is_uninformed])
        sample = AssignedSample(scores.select_rows(is_informed), codes[is_informed], is_binding)
        zero_scores = prior.scores._replace(values=np.zeros_like(prior.scores.values))
        return self._fit_table(sample), self._fit_table(prior._replace(scores=zero_scores))

    def _find_insufficient_cells(self, sample: AssignedSample) -> np.ndarray:
        """Return the mask [groups + 1] of the cells that have too few rows in ``sample``."""
        sizes = self.groups.cells.sizes.cpu()
        counts = torch.bincount(self.groups.index.cpu()[sample.scores.rows], minlength=len(sizes))
        if sample.is_binding:
            return to_numpy(~has_sufficient_sample(counts, sizes) & (sizes > 0))
        return to_numpy(~has_sufficient_pool(counts.sum(), len(self.groups.index)) & (sizes > 0))

    def _assign_rows(self, scores: CategoryScores) -> AssignedSample:
        solution, is_binding = assign_categories(scores, self.groups, self.epsilon, self.ties)
        return AssignedSample(scores, solution.codes, bool(is_binding.any()))

    def _assign_others(
        self, scores: CategoryScores, is_fixed: np.ndarray, codes: np.ndarray
    ) -> AssignedSample:
        """Keep the ``codes`` of the rows in ``is_fixed``, and assign the other rows."""
        node_codes = scores.feature.codes.copy()
        node_codes[scores.rows[is_fixed]] = codes[is_fixed]
        feature = replace(scores.feature, codes=node_codes)
        others = self._assign_rows(scores.select_rows(~is_fixed)._replace(feature=feature))
        node_codes[others.scores.rows] = others.codes
        return AssignedSample(scores, node_codes[scores.rows], others.is_binding)

    def _extend_sample(
        self, sample: AssignedSample, score_known_rows: Callable[[], CategoryScores]
    ) -> AssignedSample:
        """Add the known rows of the cells that have too few. Those with no scores are ignored."""
        is_hidden = self._find_insufficient_cells(sample)[to_numpy(self.groups.index)]
        if not is_hidden.any():
            return sample
        known = score_known_rows()
        is_added = is_hidden[known.rows] & ~np.isin(known.rows, sample.scores.rows)
        if not is_added.any():
            return sample
        scores = CategoryScores.concatenate([sample.scores, known.select_rows(is_added)])
        is_ignored = is_hidden.copy()
        is_ignored[scores.rows] = False
        feature = replace(scores.feature, codes=np.where(is_ignored, UNKNOWN, scores.feature.codes))
        codes = np.pad(sample.codes, (0, is_added.sum()))
        extended = self._assign_others(
            scores._replace(feature=feature), ~is_hidden[scores.rows], codes
        )
        return AssignedSample(scores, extended.codes, extended.is_binding or sample.is_binding)

    def _draw_prior_scores(self, feature: CategoricalFeature, rows: np.ndarray) -> CategoryScores:
        """Give each of ``rows`` one certain category at random, in the known proportions."""
        ranks = self.ties.node_ranks[rows].argsort().argsort()
        cdf = feature.frequencies[0, :-1].cumsum()
        codes = cdf.searchsorted((ranks + 0.5) / max(1, len(rows))).astype(np.int32)[:, None]
        unrestricted = replace(feature, missing_entries=None)
        return CategoryScores(unrestricted, rows, codes, np.ones(codes.shape, np.float32))

    def _fit_table(self, sample: AssignedSample) -> np.ndarray:
        """Return the weights of ``sample``. Where ε does not bind, all groups get the same."""
        scores, codes, is_binding = sample
        if is_binding:
            return fit_category_weights(scores, codes, self.groups, self.tie_breaker)
        pooled = fit_category_weights(scores, codes, self.groups.merge_groups(), self.tie_breaker)
        return pooled[:1].repeat(self.groups.count + 1, 0)
