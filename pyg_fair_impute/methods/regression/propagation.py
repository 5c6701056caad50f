"""Propagation with learned weights for the neighbours and for a node's other columns.

Each column is predicted from its neighbourhood first. A ridge regression on the node's other
columns then predicts the residual, and a cubic curve calibrates the sum.
"""

from dataclasses import replace

from torch import Tensor

from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.core.state import StateKey
from pyg_fair_impute.linalg import SolverOptions, select_entries
from pyg_fair_impute.methods.regression.ensemble import (
    combine_members,
    predict_known_entries,
    predict_members,
)
from pyg_fair_impute.methods.standardization import StandardizedColumns, find_varying_columns

WINSORIZED_SCOPE = StateKey[None]("winsorized problem")
WINSORIZED_MEAN = StateKey[Tensor]("winsorized mean")


def propagate_with_regression(problem: Problem, options: SolverOptions) -> Estimate:
    """Return the regression's estimate, within the range of each column's known values."""
    winsorized = winsorize_problem(problem)
    columns = find_varying_columns(winsorized)
    if not len(columns):
        return Estimate.filling(problem, leave_one_out=problem.graphs.spread(problem.mean))
    standardized = StandardizedColumns.from_problem(winsorized, columns, problem.x.dtype)
    members = predict_members(standardized, options)
    predictions = combine_members(members, [member.prediction for member in members])
    estimate = standardized.build_estimate(predictions)
    clip_to_known_range(estimate)
    if winsorized is not problem:
        estimate = Estimate.filling(problem, estimate.x)

    def compute_leave_one_out() -> Tensor:
        member_predictions = predict_known_entries(standardized, members)
        return standardized.build_matrix(combine_members(members, member_predictions))

    return replace(estimate, leave_one_out=compute_leave_one_out)


def winsorize_problem(problem: Problem) -> Problem:
    """Return ``problem`` clipped to its outlier fences: an outlier would dominate least squares."""
    if problem.outlier_fences is None:
        return problem
    graphs = problem.graphs
    low, high = (graphs.spread(fence.to(problem.x.dtype)) for fence in problem.outlier_fences)
    x = problem.x.clamp(low, high)
    known = graphs.summarize(x, skip=problem.missing)
    is_clipped = (known.low > problem.known.low) | (known.high < problem.known.high)
    mean = problem.memory.learn_value(
        WINSORIZED_MEAN, lambda: known.mean.where(is_clipped, problem.mean)
    )
    state = problem.memory.enter_scope(WINSORIZED_SCOPE)
    return replace(problem, x=x, known=known, mean=mean, memory=state).extend_to_fitted_range()


def clip_to_known_range(estimate: Estimate) -> None:
    """Clip the filled values in place: undoing the standardization can round them out of range."""
    problem = estimate.problem
    x = estimate.x.detach()
    low, high = (problem.graphs.spread(bound.detach().to(x.dtype)) for bound in problem.value_range)
    # A new node's known value may lie outside the range of the fit.
    select_entries(problem.missing, x.clamp(low, high), x, out=x)
