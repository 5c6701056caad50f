"""Categories for new nodes: a weight for each group and category replaces its target count.

A node's hash draws a category, with odds of the weight times a steep exponential of its score. So
it takes its best category unless two are nearly tied. Sinkhorn scaling finds the weights, which
are exponentiated dual variables, at which the fit's nodes would have drawn their target counts.
Stored fits depend on ``_INVERSE_TEMPERATURE``, so it must not change.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from pyg_fair_impute.constraints.categorical.one_hot import score_block
from pyg_fair_impute.constraints.sample_size import has_sufficient_sample
from pyg_fair_impute.constraints.tie_breaking import TieBreaker, draw_by_row_hash
from pyg_fair_impute.core import Estimate, Groups, Problem
from pyg_fair_impute.core.categories import CategoryTable
from pyg_fair_impute.core.category_scores import CategoryScores, write_categories
from pyg_fair_impute.linalg import to_numpy

# Scores approximate probabilities. One that is higher by 0.02 has e times the odds.
_INVERSE_TEMPERATURE = 50.0
_ANNEALING_STAGES = 5
_MAX_SINKHORN_ITERATIONS = 200
# Sinkhorn stops once every count is within this fraction of its standard error.
_SINKHORN_TOL = 0.1
_MAX_CALIBRATION_ITERATIONS = 16
# The deviations of a smaller target count are sampling noise.
_MIN_CALIBRATED_COUNT = 32
# Scores this close to the categories' frequencies say nothing about their node.
_PRIOR_TOL = 1e-6


class OneHotBlock(NamedTuple):
    columns: slice
    table: CategoryTable


@dataclass(frozen=True, eq=False)
class FittedCategoricalCorrection:
    """The correction of new nodes' categorical columns.

    Attributes:
        weights: [groups + 1, K] for each feature with a finite ε, by its first column.
        detected_blocks: The unmarked one-hot blocks of the fit, or None if it searched for none.
        uninformed_weights: Like ``weights``, for the rows that the imputer knows nothing about.
            They are the probabilities of the categories.
    """

    weights: dict[int, np.ndarray] = field(default_factory=dict)
    detected_blocks: list[OneHotBlock] | None = None
    uninformed_weights: dict[int, np.ndarray] = field(default_factory=dict)

    def apply(
        self, x: Tensor, estimate: Estimate, groups: Groups | None, tie_breaker: TieBreaker
    ) -> Tensor:
        """Write the categories into ``x``, the result of the numeric correction."""
        block_scores = [score_block(estimate, *block) for block in self.detected_blocks or ()]
        assignments = []
        for scores in *estimate.scores, *block_scores:
            codes = scores.find_best_codes(tie_breaker.tol)
            column = scores.feature.columns.start
            if groups is not None and column in self.weights and len(codes):
                sampler = _Sampler.from_scores(scores, groups, tie_breaker)
                codes = sampler.draw_codes(self.weights[column], codes)
                if column in self.uninformed_weights:
                    sampler = sampler._replace(excess_odds=np.zeros_like(sampler.excess_odds))
                    drawn = sampler.draw_codes(self.uninformed_weights[column], codes)
                    codes = np.where(find_uninformed_rows(scores, estimate.problem), drawn, codes)
            assignments.append((scores, codes))
        return write_categories(x, assignments)


def find_uninformed_rows(scores: CategoryScores, problem: Problem) -> np.ndarray:
    """Return the rows whose scores are the frequencies, or that have no edge or known value."""
    is_prior = abs(scores.values - scores.feature.frequencies[0, scores.codes]) <= _PRIOR_TOL
    return is_prior.all(1) | to_numpy(problem.find_isolated_empty_nodes())[scores.rows]


def fit_category_weights(
    scores: CategoryScores, codes: np.ndarray, groups: Groups, tie_breaker: TieBreaker
) -> np.ndarray:
    """Return the weights [groups + 1, K] that reproduce the counts of the assigned ``codes``.

    A group with too small a sample gets zeros, and its nodes take their best categories.
    """
    feature, cell = scores.feature, to_numpy(groups.index)[scores.rows]
    shape = groups.count + 1, feature.count
    counts = np.bincount(cell * feature.count + codes, minlength=np.prod(shape)).reshape(shape)
    free_sizes = counts.sum(1, keepdims=True)
    # A prior of one node with the pooled frequencies keeps every category possible.
    targets = counts + feature.frequencies
    rowptr = np.arange(len(cell) + 1) * scores.codes.shape[1]
    bins = (cell[:, None] * feature.count + scores.codes).ravel()
    weights = prior = targets / (free_sizes + 1)
    # Without annealing it takes thousands of iterations. Halving the temperature squares a weight.
    for inverse_temperature in _INVERSE_TEMPERATURE / 2.0 ** np.arange(_ANNEALING_STAGES)[::-1]:
        odds = _compute_excess_odds(scores, inverse_temperature).ravel()
        excess_odds = csr_array((odds, bins, rowptr), (len(cell), targets.size))
        weights = _run_sinkhorn(weights**2 / prior, excess_odds, cell, targets)
    sampler = _Sampler.from_scores(scores, groups, tie_breaker)
    weights = _calibrate_weights(weights, sampler, targets, codes)
    group_sizes = groups.cells.sizes.cpu()[:, None]
    return weights * has_sufficient_sample(torch.from_numpy(free_sizes), group_sizes).numpy()


class _Sampler(NamedTuple):
    """For each row of ``scores``: its cell, two uniform draws, and its sorted codes and odds."""

    scores: CategoryScores
    cell: np.ndarray
    draws: np.ndarray
    codes: np.ndarray
    excess_odds: np.ndarray

    @classmethod
    def from_scores(
        cls, scores: CategoryScores, groups: Groups, tie_breaker: TieBreaker
    ) -> "_Sampler":
        column, order = scores.feature.columns.start, scores.codes.argsort(1)
        draws = draw_by_row_hash(tie_breaker.row_hashes, groups.index.new_tensor([column, ~column]))
        return cls(
            scores,
            to_numpy(groups.index)[scores.rows],
            to_numpy(draws)[scores.rows],
            np.take_along_axis(scores.codes, order, 1),
            np.take_along_axis(_compute_excess_odds(scores, _INVERSE_TEMPERATURE), order, 1),
        )

    def draw_codes(self, weights: np.ndarray, fallback_codes: np.ndarray) -> np.ndarray:
        """Draw each row's code, or fall back if its weights are zero or the code is excluded."""
        scores, cell, draws, codes, excess_odds = self
        # Every category has odds of at least its weight. One extra outcome draws among those.
        cumulative = weights.cumsum(1)
        base_odds = cumulative[cell, -1]
        stacked_cdfs = (cumulative + 2 * np.arange(len(weights))[:, None]).ravel()
        base_codes = (
            stacked_cdfs.searchsorted(2 * cell + draws[:, 1] * base_odds) % weights.shape[1]
        )
        cdf = np.column_stack([excess_odds * weights[cell[:, None], codes], base_odds]).cumsum(1)
        outcome = (cdf[:, :-1] <= draws[:, :1] * cdf[:, -1:]).sum(1)
        drawn = np.column_stack([codes, base_codes])[np.arange(len(cell)), outcome]
        is_permitted = scores.feature.is_permitted(scores.rows, drawn[:, None])[:, 0]
        return np.where((base_odds > 0) & is_permitted, drawn, fallback_codes)


def _calibrate_weights(
    weights: np.ndarray, sampler: _Sampler, targets: np.ndarray, fallback_codes: np.ndarray
) -> np.ndarray:
    """Adjust the weights to the actual draws, which equal rows share and so do not average out."""
    best_weights, best_loss = weights, np.full((len(weights), 1), np.inf)
    for iteration in range(_MAX_CALIBRATION_ITERATIONS):
        bins = sampler.cell * targets.shape[1] + sampler.draw_codes(weights, fallback_codes)
        counts = np.bincount(bins, minlength=targets.size).reshape(targets.shape)
        chi_square = (
            np.square(counts - targets) / (targets + 1) * (targets >= _MIN_CALIBRATED_COUNT)
        )
        loss = chi_square.sum(1, keepdims=True)
        best_weights = np.where(loss < best_loss, weights, best_weights)
        best_loss = np.minimum(loss, best_loss)
        if chi_square.max() <= 1:
            break
        factor = ((targets + 1) / (counts + 1)) ** (3 / (3 + iteration))
        weights = weights * np.where(chi_square > 1, factor, 1)
        weights = weights / weights.sum(1, keepdims=True)
    return best_weights


def _run_sinkhorn(
    weights: np.ndarray, excess_odds: csr_array, cell: np.ndarray, targets: np.ndarray
) -> np.ndarray:
    """Scale ``weights`` until the expected counts equal ``targets``."""
    for _ in range(_MAX_SINKHORN_ITERATIONS):
        weights = weights / weights.sum(1, keepdims=True)
        row_scale = 1 / (excess_odds @ weights.ravel() + 1)
        base_sums = np.bincount(cell, row_scale, len(weights)) + 1
        column_sums = (excess_odds.T @ row_scale).reshape(targets.shape) + base_sums[:, None]
        if (abs(weights * column_sums - targets) <= _SINKHORN_TOL * np.sqrt(targets + 1)).all():
            break
        weights = targets / column_sums
    return weights / weights.sum(1, keepdims=True)


def _compute_excess_odds(scores: CategoryScores, inverse_temperature: float) -> np.ndarray:
    """Return each score's odds minus those of a score of zero."""
    return np.expm1(inverse_temperature * scores.values.clip(0, 1).astype(np.float64))
