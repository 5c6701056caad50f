"""The scores that a fit's known categories would get as new nodes, by hiding folds of them."""

from dataclasses import replace

import numpy as np
import torch

from pyg_fair_impute.core import Problem
from pyg_fair_impute.core.categories import UNKNOWN, CategoricalFeature
from pyg_fair_impute.core.category_scores import CategoryScores
from pyg_fair_impute.core.state import Mode
from pyg_fair_impute.linalg import to_numpy
from pyg_fair_impute.pipeline.estimate import solve_problem
from pyg_fair_impute.pipeline.folds import iter_fold_masks
from pyg_fair_impute.pipeline.inputs import Inputs

# No further fold is solved once every group has this many scored rows.
_SUFFICIENT_ROW_COUNT = 2**13


@torch.no_grad()
def score_known_rows(inputs: Inputs, features: list[CategoricalFeature]) -> list[CategoryScores]:
    """Return scores for known rows of each of ``features``, from the models that were fitted."""
    problem, tags, groups = inputs.problem, inputs.tags, inputs.groups
    assert groups is not None
    if tags.requires_filled_input:
        # A code is its own score. A block's filled rows may be fractional, unlike its known rows.
        return [
            CategoryScores.from_filled(
                feature, feature.x, ~feature.missing & (not feature.is_block)
            )
            for feature in features
        ]
    node_ranks = inputs.constraint.tie_breaker.get_node_ranks(problem.graphs)
    problem = replace(problem, memory=replace(problem.memory, mode=Mode.SERVE))
    folds, row_counts = [], torch.zeros_like(groups.sizes[0])
    for fold_mask in iter_fold_masks(node_ranks, len(features), tags.mixes_columns):
        masks = [mask & ~f.missing for f, mask in zip(features, to_numpy(fold_mask).T, strict=True)]
        folds.append(_score_fold(inputs, problem, list(zip(features, masks, strict=True))))
        row_counts += groups.cells.sum(fold_mask[:, :1])[:-1, 0].to(row_counts.dtype)
        if (row_counts >= _SUFFICIENT_ROW_COUNT).all():
            break
    return [CategoryScores.concatenate(parts) for parts in zip(*folds, strict=True)]


def _score_fold(
    inputs: Inputs, problem: Problem, fold: list[tuple[CategoricalFeature, np.ndarray]]
) -> list[CategoryScores]:
    """Solve with each feature's masked rows hidden, and return the scores of those rows."""
    marked = {feature.columns.start: feature for feature in problem.categories}
    missing = problem.missing.clone()
    for feature, row_mask in fold:
        if feature.columns.start in marked:
            marked[feature.columns.start] = _hide_rows(feature, row_mask)
        else:  # An unmarked block is numeric columns to the imputer.
            missing[torch.from_numpy(row_mask).to(missing.device), feature.columns] = True
    summary = problem.graphs.summarize(problem.x, skip=missing)
    known = problem.known._replace(size=summary.size, total=summary.total)
    estimate = solve_problem(
        inputs, replace(problem, missing=missing, known=known, categories=tuple(marked.values()))
    )
    solved = {scores.feature.columns.start: scores for scores in estimate.scores}
    return [
        scores.select_rows(row_mask[scores.rows])._replace(feature=feature)
        if (scores := solved.get(feature.columns.start))
        else CategoryScores.from_filled(feature, estimate.x[:, feature.columns], row_mask)
        for feature, row_mask in fold
    ]


def _hide_rows(feature: CategoricalFeature, row_mask: np.ndarray) -> CategoricalFeature:
    entries = feature.missing_entries
    return replace(
        feature,
        codes=np.where(row_mask, UNKNOWN, feature.codes),
        missing_entries=None if entries is None else entries | row_mask[:, None],
    )
