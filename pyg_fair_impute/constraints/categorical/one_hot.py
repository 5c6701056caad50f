"""Detecting unmarked one-hot blocks, so that matching keeps them valid."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.constraints.box import Box
from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.core.categories import CategoricalFeature, CategoryTable
from pyg_fair_impute.core.category_scores import CategoryScores
from pyg_fair_impute.linalg import to_numpy


def detect_one_hot_blocks(
    estimate: Estimate, epsilon: Tensor, box: Box | None
) -> list[CategoryScores]:
    """Score the runs of 0/1 columns that sum to 1, are missing together, and have a finite ε."""
    blocks, previous_stop = [], 0
    for columns in _iter_candidates(estimate.problem, box):
        is_marked = any(_has_overlap(columns, scores.feature.columns) for scores in estimate.scores)
        if is_marked or columns.start < previous_stop or not epsilon[:, columns].isfinite().any():
            continue
        if _classify_rows(estimate.problem, columns).any(0).all():
            blocks.append(score_block(estimate, columns))
            previous_stop = columns.stop
    return blocks


def score_block(
    estimate: Estimate, columns: slice, fitted_table: CategoryTable | None = None
) -> CategoryScores:
    """Score a block's rows, except a new node's that is neither one-hot nor wholly missing."""
    problem = estimate.problem
    is_one_hot, is_missing = to_numpy(_classify_rows(problem, columns))
    labels = np.where(is_one_hot, to_numpy(problem.x[:, columns].argmax(1)), np.nan)
    feature = CategoricalFeature.from_labels(
        problem.x, columns, labels, problem.graphs, fitted_table
    )
    free = to_numpy(estimate.free[:, columns.start]) & (is_one_hot | is_missing)
    return CategoryScores.from_filled(feature, estimate.x[:, columns], free)


def _classify_rows(problem: Problem, columns: slice) -> Tensor:
    """Return masks [2, N] of the rows that are known and one-hot, and of those wholly missing."""
    x, missing = problem.x.detach()[:, columns], problem.missing[:, columns]
    is_one_hot = ((x == 0) | (x == 1)).all(1) & (x.sum(1) == 1) & ~missing.any(1)
    return torch.stack([is_one_hot, missing.all(1)])


def _has_overlap(first: slice, second: slice) -> bool:
    return first.start < second.stop and second.start < first.stop


def _iter_candidates(problem: Problem, box: Box | None) -> Iterator[slice]:
    """Yield the runs whose known values sum to the count of known rows, from the summary alone."""
    known = problem.known
    may_be_binary = (known.low >= 0) & (known.high <= 1) & (known.total.frac() == 0)
    may_be_binary &= known.size > 0
    may_be_binary |= (problem.graphs.sizes == 0)[:, None]
    if box is not None:
        may_be_binary &= (box.low <= 0) & (box.high >= 1)
    size, total = to_numpy(
        torch.stack([known.size.sum(0) * may_be_binary.all(0), known.total.sum(0)])
    )
    one_count = np.where(size > 0, total, 0)
    cumulative = np.pad(one_count.cumsum(), (1, 0))
    equal_size_run = (np.diff(size, prepend=0) != 0).cumsum()
    starts = np.flatnonzero((one_count > 0) & (one_count < size))
    stops = cumulative.searchsorted(cumulative[starts] + size[starts]).clip(max=len(size))
    is_candidate = cumulative[stops] - cumulative[starts] == size[starts]
    is_candidate &= equal_size_run[starts] == equal_size_run[stops - 1]
    yield from map(slice, starts[is_candidate].tolist(), stops[is_candidate].tolist())
