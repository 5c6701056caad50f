"""Step 2: calling the transform's ``solve``, which sees neither ε nor the groups."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.core.category_scores import CategoryScores
from pyg_fair_impute.data.features import find_non_finite_columns
from pyg_fair_impute.linalg import ColumnIndex, HeteroAdjacency, remap_failed_columns
from pyg_fair_impute.methods.indicators import estimate_with_indicators
from pyg_fair_impute.methods.pass_through import solve_with_pass_through_nodes
from pyg_fair_impute.pipeline.folds import estimate_by_folds
from pyg_fair_impute.pipeline.inputs import Inputs, guard_numerics


def compute_estimate(inputs: Inputs) -> Estimate:
    """Return the checked estimate, with scores for the categorical columns."""
    problem, tags = inputs.problem, inputs.tags
    if not problem.x.numel() or (tags.uses_graph and problem.edges is None):
        scores = tuple(CategoryScores.create_empty(f, f.missing) for f in problem.categories)
        return Estimate(problem, problem.x, problem.missing, scores=scores)
    if tags.requires_filled_input:
        estimate = inputs.solve(problem)  # It is the input, which is already checked.
        return estimate if inputs.free is None else replace(estimate, free=inputs.free)
    with guard_numerics(inputs):
        estimate = solve_problem(inputs, problem)
    if inputs.groups is None or isinstance(estimate.leave_one_out, Tensor):
        return estimate

    def solve_folds() -> Tensor:
        node_ranks = inputs.constraint.tie_breaker.get_node_ranks(problem.graphs)
        solve = partial(solve_problem, inputs)
        return estimate_by_folds(problem, solve, node_ranks, tags.mixes_columns)

    return replace(estimate, leave_one_out=cache(estimate.leave_one_out or solve_folds))


def solve_problem(inputs: Inputs, problem: Problem) -> Estimate:
    """Return the checked estimate of ``problem``, which may hide entries of ``inputs.problem``."""
    tags, solve = inputs.tags, inputs.solve
    if tags.fills_pass_through_nodes and isinstance(problem.edges, HeteroAdjacency):
        solve = partial(solve_with_pass_through_nodes, solve)

    def solve_checked(sub_problem: Problem, source_columns: ColumnIndex) -> Estimate:
        with remap_failed_columns(source_columns, problem.x.size(1)):
            return _check_estimate(solve(sub_problem), sub_problem, source_columns, inputs)

    if problem.categories and not tags.scores_categories:
        return estimate_with_indicators(problem, solve_checked, tags.mixes_columns)
    return solve_checked(problem, slice(None))


def _check_estimate(
    estimate: Any, problem: Problem, source_columns: ColumnIndex, inputs: Inputs
) -> Estimate:
    """Check shape and finiteness. ``source_columns`` maps the problem's columns to the input's."""
    features, name = inputs.features, inputs.tags.name
    if not isinstance(estimate, Estimate) or estimate.x.shape != problem.x.shape:
        raise ValueError(
            f"{name}.solve must return an Estimate in the shape of x: end it with "
            f"Estimate.filling(problem, values) (got a {type(estimate).__name__})"
        )
    if (is_non_finite := find_non_finite_columns(estimate.x)) is not None:
        columns = torch.arange(features.num_columns, device=is_non_finite.device)
        column_mask = torch.isin(columns, columns[source_columns][is_non_finite])
        raise ValueError(
            f"{name} gave values that are not finite in {features.format_columns(column_mask)}"
            f"{features.nodes.format_location()}: rescale x, or give it a wider dtype. An imputer "
            "of your own can use problem.mean where it has no estimate"
        )
    return estimate
