"""The correction of all categorical columns of one estimate."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.constraints.categorical.assignment import TieDraws, assign_categories
from pyg_fair_impute.constraints.categorical.fitted import (
    FittedCategoricalCorrection,
    OneHotBlock,
    find_uninformed_rows,
)
from pyg_fair_impute.constraints.categorical.fitting import AssignedSample, WeightFitter
from pyg_fair_impute.constraints.feasibility import Feasibility
from pyg_fair_impute.constraints.tie_breaking import TieBreaker, get_column_seed
from pyg_fair_impute.core import Estimate, Groups
from pyg_fair_impute.core.categories import CategoricalFeature
from pyg_fair_impute.core.category_scores import CategoryScores, write_categories
from pyg_fair_impute.linalg import to_numpy


class Assignment(NamedTuple):
    """The codes of one column, and the ``fitter`` of its weights if its ε is finite."""

    sample: AssignedSample
    fitter: WeightFitter | None = None


@dataclass(frozen=True, eq=False)
class CategoricalCorrection:
    """An assignment for each categorical column.

    Attributes:
        detected_blocks: The unmarked one-hot blocks among them, or None if none were searched for.
    """

    assignments: list[Assignment]
    detected_blocks: list[CategoryScores] | None

    def apply(self, x: Tensor) -> Tensor:
        """Write the categories into ``x``, the result of the numeric correction."""
        return write_categories(
            x, [(sample.scores, sample.codes) for sample, _ in self.assignments]
        )

    def freeze(
        self,
        estimate: Estimate,
        score_known_rows: Callable[[list[CategoricalFeature]], list[CategoryScores]],
    ) -> FittedCategoricalCorrection:
        """Return the correction for new nodes. ``score_known_rows`` is called at most once."""
        constrained = [
            (sample, fitter) for sample, fitter in self.assignments if fitter is not None
        ]
        score_all = cache(partial(score_known_rows, [s.scores.feature for s, _ in constrained]))

        def get_known_scores(index: int) -> CategoryScores:
            return score_all()[index]

        weights, uninformed_weights = {}, {}
        for index, (sample, fitter) in enumerate(constrained):
            column, is_uninformed = sample.scores.feature.columns.start, None
            if estimate.leave_one_out is not None:
                is_uninformed = find_uninformed_rows(sample.scores, estimate.problem)
            weights[column], uninformed = fitter.fit_weights(
                sample, is_uninformed, partial(get_known_scores, index)
            )
            if uninformed is not None:
                uninformed_weights[column] = uninformed
        if self.detected_blocks is None:
            return FittedCategoricalCorrection(weights, None, uninformed_weights)
        features = [scores.feature for scores in self.detected_blocks]
        blocks = [OneHotBlock(feature.columns, feature.table) for feature in features]
        return FittedCategoricalCorrection(weights, blocks, uninformed_weights)


def compute_categorical_correction(
    estimate: Estimate,
    detected_blocks: list[CategoryScores] | None,
    groups: Groups,
    epsilon: Tensor,
    tie_breaker: TieBreaker,
    numeric_feasibility: Feasibility,
) -> tuple[CategoricalCorrection, Feasibility]:
    """Return the correction for ``epsilon`` [graphs, F], and the feasibility of all columns."""
    all_scores = [*estimate.scores, *(detected_blocks or ())]
    if not all_scores:
        return CategoricalCorrection([], detected_blocks), numeric_feasibility
    achieved, cause = numeric_feasibility.epsilon.clone(), numeric_feasibility.cause.clone()
    assignments = []
    for scores in all_scores:
        feature, columns = scores.feature, scores.feature.columns
        achieved[:, columns] = requested = epsilon[:, columns]
        if not requested.isfinite().any():
            assignments.append(Assignment(AssignedSample(scores, scores.best_codes)))
            continue
        # Each category of a block has the ε of its own column.
        column_index = (feature.labels * feature.is_block).astype(int)
        category_epsilon = np.take_along_axis(to_numpy(requested), column_index, 1)
        column_seed = get_column_seed(
            estimate.problem.first_column + columns.start, tie_breaker.seed
        )
        ties = TieDraws(to_numpy(tie_breaker.get_node_ranks(groups.graphs)), column_seed)
        solution, is_binding = assign_categories(scores, groups, category_epsilon, ties)
        sample = AssignedSample(scores, solution.codes, bool(is_binding.any()))
        fitter = WeightFitter(groups, category_epsilon, ties, tie_breaker)
        assignments.append(Assignment(sample, fitter))
        min_epsilon = torch.from_numpy(solution.min_epsilon).to(epsilon.device)
        achieved[:, columns] = requested.maximum(min_epsilon)
        is_infeasible = min_epsilon > requested
        cause[:, columns] = torch.from_numpy(solution.cause).to(epsilon.device) * is_infeasible
    return CategoricalCorrection(assignments, detected_blocks), Feasibility(achieved, cause)
