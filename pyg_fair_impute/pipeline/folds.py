"""Leave-one-out estimates for an imputer that gives none, by hiding folds of the known entries."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.core.state import STATELESS

_MIN_FOLD_COUNT = 5
_MAX_SOLVE_COUNT = 10


def iter_fold_masks(node_ranks: Tensor, width: int, mixes_columns: bool) -> Iterator[Tensor]:
    """Yield the disjoint masks [N, width] of the folds to hide.

    If ``mixes_columns``, a fold has at most one entry of each row. Hiding more would remove the
    predictors too, and overstate the error.
    """
    fold_count = max(_MIN_FOLD_COUNT, width) if mixes_columns else _MIN_FOLD_COUNT
    column_offsets = torch.arange(width, device=node_ranks.device) * mixes_columns
    for fold in range(min(fold_count, _MAX_SOLVE_COUNT)):
        yield node_ranks[:, None] % fold_count == (fold - column_offsets) % fold_count


def estimate_by_folds(
    problem: Problem, solve: Callable[[Problem], Estimate], node_ranks: Tensor, mixes_columns: bool
) -> Tensor:
    """Return each known entry's estimate while its fold is hidden, or NaN if it never is."""
    x, width = problem.x.detach(), problem.x.size(1)
    estimates = torch.full_like(x, torch.nan)
    is_numeric = torch.ones(width, dtype=torch.bool, device=x.device)
    for feature in problem.categories:
        is_numeric[feature.columns] = False
    for is_hidden in iter_fold_masks(node_ranks, width, mixes_columns):
        is_hidden &= ~problem.missing & is_numeric
        # A column keeps at least one known value.
        is_hidden &= problem.graphs.spread(problem.graphs.sum(is_hidden) < problem.known.size)
        missing = problem.missing | is_hidden
        known = problem.graphs.summarize(x, skip=missing)
        mean = known.mean.clamp(known.low, known.high).where(known.size > 0, problem.mean)
        fold_problem = replace(
            problem, x=x, missing=missing, known=known, mean=mean, memory=STATELESS
        )
        estimates = solve(fold_problem).x.to(x.dtype).where(is_hidden, estimates)
    return estimates
