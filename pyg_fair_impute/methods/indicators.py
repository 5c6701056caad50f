"""Categorical columns for a numeric imputer, which fills their 0/1 indicator columns in blocks.

The filled value of an indicator is the score of its category.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.core.categories import CategoricalFeature
from pyg_fair_impute.core.category_scores import CategoryScores
from pyg_fair_impute.core.problem import COLUMN_MEAN
from pyg_fair_impute.core.state import StateKey
from pyg_fair_impute.linalg import ColumnIndex, Summary, to_numpy
from pyg_fair_impute.linalg.percentiles import PercentileRange

# This many of a feature's most frequent categories are filled jointly with the other columns.
MAX_JOINT_CATEGORIES = 32
# The target size of a block of indicators: on a large graph, a block has fewer columns.
_BLOCK_ENTRIES = 2**22
# A fit reuses its block width on new graphs of any size, so the width is bounded.
_MAX_BLOCK_WIDTH = 4 * MAX_JOINT_CATEGORIES

# The second argument gives, for each column of the problem, its source column in ``x``.
SolveFunction = Callable[[Problem, ColumnIndex], Estimate]

CODES_PER_BLOCK = StateKey[int]("number of categories in a block")
# Indexed by a feature's first column, and the block's first code or None.
INDICATOR_SCOPE = StateKey[None]("block of indicators")
JOINT_SCOPE = StateKey[None]("numeric columns with indicators")


class IndicatorProblem(Problem):
    """A problem whose columns are all indicators of one categorical feature."""

    @cached_property
    def percentile_range(self) -> PercentileRange:
        """A range of two standard deviations, since a rare category's scores are small."""
        width = 2 * (self.mean * (1 - self.mean)).sqrt()
        return PercentileRange(torch.zeros_like(width), width, self.known.size)

    @cached_property
    def outlier_fences(self) -> None:
        return None


def estimate_with_indicators(
    problem: Problem, solve: SolveFunction, mixes_columns: bool
) -> Estimate:
    """Return the estimate of the numeric columns, with the scores of every categorical feature.

    If ``mixes_columns``, the most frequent categories are solved jointly with the numeric columns.
    All other categories are solved in separate blocks.
    """
    scores = [
        CategoryScores.create_empty(feature, feature.missing) for feature in problem.categories
    ]
    if mixes_columns:
        estimate, joint_indicators = _solve_jointly(problem, solve)
        scores = [
            _merge_indicators(feature_scores, 0, filled)
            for feature_scores, filled in zip(scores, joint_indicators, strict=True)
        ]
        first_code = MAX_JOINT_CATEGORIES
    else:
        estimate = solve(problem, slice(None))
        first_code = 0
    for index, feature in enumerate(problem.categories):
        if not (feature.missing.any() or problem.must_learn_every_column):
            continue
        for codes in iter_code_blocks(problem, feature, first_code):
            block_problem = build_indicator_problem(problem, feature, codes)
            source_columns = torch.full(
                (block_problem.x.size(1),), feature.columns.start, device=problem.x.device
            )
            scores[index] = _merge_indicators(
                scores[index], codes.start, solve(block_problem, source_columns).x
            )
    return replace(estimate, scores=tuple(scores))


def iter_code_blocks(
    problem: Problem, feature: CategoricalFeature, first_code: int = 0
) -> Iterator[slice]:
    """Return an iterator over the blocks of the codes of ``feature``, from ``first_code`` on."""
    width = problem.memory.learn_shared_value(
        CODES_PER_BLOCK, lambda: _choose_block_width(len(feature.codes))
    )
    starts = range(first_code, feature.count, width)
    return (slice(start, min(start + width, feature.count)) for start in starts)


def build_indicator_problem(problem: Problem, feature: CategoricalFeature, codes: slice) -> Problem:
    """Return the problem of filling the indicators of ``codes``, in a separate state scope."""
    x = feature.build_indicators(codes, problem.x)
    missing = torch.from_numpy(feature.missing).to(x.device)[:, None].expand_as(x).contiguous()
    if problem.must_learn_every_column and len(x) > 1 and not feature.missing.any():
        # New nodes miss all of a feature's indicators at once. One such row makes the regression
        # group them, where it would otherwise predict each from the others.
        missing[feature.columns.start % len(x)] = True
    known = problem.graphs.summarize(x, skip=missing)
    scope = INDICATOR_SCOPE.with_index(feature.columns.start, codes.start)
    state = problem.memory.enter_scope(scope)
    mean = state.learn_value(COLUMN_MEAN, lambda: known.mean)
    indicator_problem = IndicatorProblem(
        x, missing, problem.graphs, known, mean, rounding=0.0, edges=problem.edges, memory=state
    )
    return indicator_problem.extend_to_fitted_range()


def append_frequent_indicators(problem: Problem) -> tuple[Problem, Tensor]:
    """Append the indicators of each feature's most frequent categories to ``problem``.

    Returns the joint problem and, for each of its columns, the source column in ``problem.x``.
    """
    parts = [problem]
    source_columns = list(range(problem.x.size(1)))
    for feature in problem.categories:
        indicator_problem = build_indicator_problem(problem, feature, slice(MAX_JOINT_CATEGORIES))
        parts.append(indicator_problem)
        source_columns += [feature.columns.start] * indicator_problem.x.size(1)
    summary_fields = zip(*(part.known for part in parts), strict=True)
    joint_problem = replace(
        problem,
        x=torch.cat([part.x for part in parts], 1),
        missing=torch.cat([part.missing for part in parts], 1),
        mean=torch.cat([part.mean for part in parts], 1),
        known=Summary(*(torch.cat(tables, 1) for tables in summary_fields)),
        categories=(),
        memory=problem.memory.enter_scope(JOINT_SCOPE),
    ).extend_to_fitted_range()
    return joint_problem, torch.tensor(source_columns, device=problem.x.device)


def _solve_jointly(problem: Problem, solve: SolveFunction) -> tuple[Estimate, Sequence[Tensor]]:
    """Return the numeric columns' estimate, and each feature's filled frequent indicators."""
    column_count = problem.x.size(1)
    joint_estimate = solve(*append_frequent_indicators(problem))
    x = joint_estimate.x[:, :column_count].contiguous()
    free = joint_estimate.free[:, :column_count].contiguous()
    widths = [min(MAX_JOINT_CATEGORIES, feature.count) for feature in problem.categories]
    indicators = joint_estimate.x[:, column_count:].split(widths, 1)
    leave_one_out = joint_estimate.select_leave_one_out((slice(None), slice(column_count)))
    return Estimate(problem, x, free, joint_estimate.owned, leave_one_out=leave_one_out), indicators


def _choose_block_width(row_count: int) -> int:
    """Return the number of indicators in a block, a multiple of ``MAX_JOINT_CATEGORIES``."""
    width = _BLOCK_ENTRIES // row_count // MAX_JOINT_CATEGORIES * MAX_JOINT_CATEGORIES
    return min(max(MAX_JOINT_CATEGORIES, width), _MAX_BLOCK_WIDTH)


def _merge_indicators(scores: CategoryScores, first_code: int, filled: Tensor) -> CategoryScores:
    """Merge into ``scores`` the ``filled`` indicators [N, C], which start at ``first_code``."""
    values = to_numpy(filled[torch.from_numpy(scores.rows).to(filled.device)])
    return scores.merge_scores(first_code + np.arange(filled.size(1)), values)
