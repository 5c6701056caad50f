"""Imputation on a heterogeneous graph, whose nodes of other types pass values through.

The full problem has one more row, with every entry missing, for each pass-through node. The target
rows are those of the node type that is being filled.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.core import Estimate, FixedIteration, Hessian, Problem
from pyg_fair_impute.core.categories import get_graph_index
from pyg_fair_impute.core.category_scores import CategoryScores
from pyg_fair_impute.linalg import HeteroAdjacency, to_numpy


def solve_with_pass_through_nodes(
    solve: Callable[[Problem], Estimate], problem: Problem
) -> Estimate:
    """Apply ``solve`` to the full problem, and return the estimate of the target rows.

    No correction or fit ever receives the row of a pass-through node.
    """
    edges = problem.edges
    assert isinstance(edges, HeteroAdjacency)
    target_rows = edges.target_rows
    # For each row of the full problem, its index in ``problem``, or -1 for a pass-through node.
    target_index = to_numpy(
        edges.pad_rows(torch.arange(len(target_rows), device=target_rows.device), -1)
    )
    full_problem = _build_full_problem(problem, edges, target_index)
    full_estimate = solve(full_problem)
    scores = tuple(
        _select_target_scores(full_scores._replace(feature=feature), target_index)
        for feature, full_scores in zip(problem.categories, full_estimate.scores, strict=False)
    )
    x = full_estimate.x[target_rows]
    if full_estimate.free is full_problem.missing:
        free = problem.missing
    else:
        free = full_estimate.free[target_rows]
    return _TargetEstimate(
        problem,
        x,
        free,
        owned=True,
        scores=scores,
        leave_one_out=full_estimate.select_leave_one_out(target_rows),
        full_estimate=full_estimate,
        edges=edges,
    )


def _build_full_problem(
    problem: Problem, edges: HeteroAdjacency, target_index: np.ndarray
) -> Problem:
    target_counts = problem.graphs.sizes
    return replace(
        problem,
        x=edges.pad_rows(problem.x),
        missing=edges.pad_rows(problem.missing, True),
        graphs=edges.graphs,
        edges=edges.full_adjacency,
        categories=tuple(
            feature.select_rows(target_index, get_graph_index(edges.graphs))
            for feature in problem.categories
        ),
        own_share=float((target_counts / edges.graphs.sizes).where(target_counts > 0, 1).min()),
    )


def _select_target_scores(scores: CategoryScores, target_index: np.ndarray) -> CategoryScores:
    """Drop the scores of pass-through nodes, and renumber the remaining rows."""
    is_target = target_index[scores.rows] >= 0
    rows = target_index[scores.rows[is_target]]
    return CategoryScores(scores.feature, rows, scores.codes[is_target], scores.values[is_target])


@dataclass(frozen=True, eq=False, kw_only=True)
class _TargetEstimate(Estimate):
    """``full_estimate``, restricted to the target rows."""

    full_estimate: Estimate
    edges: HeteroAdjacency

    def refine_for_range(self, result: Tensor) -> Estimate | None:
        target_rows = self.edges.target_rows
        full_result = self.full_estimate.x.index_copy(0, target_rows, result)
        refined = self.full_estimate.refine_for_range(full_result)
        if refined is None:
            return None
        return replace(self, x=refined.x[target_rows], full_estimate=refined)

    def get_dynamics(self) -> FixedIteration | Hessian | None:
        dynamics = self.full_estimate.get_dynamics()
        if dynamics is None:
            return None
        if isinstance(dynamics, FixedIteration):
            return _TargetIteration(dynamics, self.edges.target_rows)
        return _TargetHessian(dynamics, self.edges)


class _TargetHessian(Hessian):
    """The Hessian whose inverse is that of ``full_hessian``, restricted to the target rows."""

    def __init__(self, full_hessian: Hessian, edges: HeteroAdjacency) -> None:
        self._full_hessian = full_hessian
        self._edges = edges
        self.is_shared = full_hessian.is_shared
        self.allowed_error = full_hessian.allowed_error

    def apply_inverse(self, rhs: Tensor, columns: Tensor, tol: float) -> tuple[Tensor, Tensor]:
        solution, error = self._full_hessian.apply_inverse(self._edges.pad_rows(rhs), columns, tol)
        return solution[self._edges.target_rows], error


class _TargetIteration(FixedIteration):
    """An iteration on the target rows, which keeps the other rows' values between steps."""

    def __init__(self, full_iteration: FixedIteration, target_rows: Tensor) -> None:
        self._full_iteration = full_iteration
        self._target_rows = target_rows
        self._full_x = full_iteration.start
        self.start = full_iteration.start[target_rows]

    def iter_steps(self) -> Iterator[int]:
        self._full_x = self._full_iteration.start
        return self._full_iteration.iter_steps()

    def apply_step(self, x: Tensor) -> Tensor:
        self._full_x = self._full_iteration.apply_step(self._expand_rows(x))
        return self._full_x[self._target_rows]

    def finalize_result(self, x: Tensor) -> Tensor:
        return self._full_iteration.finalize_result(self._expand_rows(x))[self._target_rows]

    def compute_weights(self) -> Tensor:
        return self._full_iteration.compute_weights()[self._target_rows]

    def _expand_rows(self, x: Tensor) -> Tensor:
        """Return the last full iterate, with ``x`` in its target rows."""
        return self._full_x.index_copy(0, self._target_rows, x)
