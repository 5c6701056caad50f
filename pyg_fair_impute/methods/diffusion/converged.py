"""A diffusion run to convergence.

The error is at most ``tol`` times the smaller of a column's percentile range and the range of its
exact result.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from pyg_fair_impute.core import Estimate, Hessian, Problem
from pyg_fair_impute.core.tolerance import (
    compute_diffusion_tol,
    split_allowed_error,
    tighten_allowed_error,
)
from pyg_fair_impute.linalg import NotConvergedError, Segments, SolverOptions
from pyg_fair_impute.methods.diffusion.averaging import Diffusion
from pyg_fair_impute.methods.diffusion.fixed_point import FixedPoint

_MAX_ATTEMPTS = 8


def solve_diffusion(
    problem: Problem, diffusion: Diffusion, options: SolverOptions, has_energy_projection: bool
) -> Estimate:
    """Return the fixed point of ``diffusion``.

    The range of the result is not known yet. It is assumed here, and ``refine_for_range`` checks
    the assumption against the corrected result.

    Args:
        has_energy_projection: Whether a projection in the objective's energy norm will follow.
    """
    fixed_point = FixedPoint(problem, diffusion, options, has_energy_projection)
    tol = compute_diffusion_tol(options.tol, problem)
    assumed_range = _estimate_result_range(problem, diffusion)
    error = tol * assumed_range.minimum(problem.percentile_range.get_width(assumed_range))
    x = fixed_point.solve(split_allowed_error(error, has_energy_projection))
    free = diffusion.get_free_mask(problem.missing)
    return _ConvergedEstimate(
        problem,
        x,
        free,
        owned=True,
        leave_one_out=partial(diffusion.estimate_known_entries, problem, x),
        fixed_point=fixed_point,
        tol=tol,
        error=error,
    )


def _estimate_result_range(problem: Problem, diffusion: Diffusion) -> Tensor:
    """Return a heuristic estimate [graphs, F] of the range of the exact result."""
    result_range = problem.known.range.detach()
    if diffusion.symmetric:
        result_range = result_range.maximum(problem.known.magnitude.detach() / 10)
    if diffusion.beta:
        result_range = result_range * (1 - diffusion.beta) / 2
    return result_range


@dataclass(frozen=True, eq=False, kw_only=True)
class _ConvergedEstimate(Estimate):
    """A fixed point that can be solved again with a smaller error.

    Attributes:
        error: [graphs, F], the bound on the root-mean-square error of the corrected result.
        attempt_count: The number of solves so far.
    """

    fixed_point: FixedPoint
    tol: float
    error: Tensor
    attempt_count: int = 1

    def get_dynamics(self) -> Hessian:
        allowed_error = split_allowed_error(self.error, has_energy_projection=True)
        return _DiffusionHessian(self.fixed_point, allowed_error)

    def refine_for_range(self, result: Tensor) -> Estimate | None:
        fixed_point = self.fixed_point
        if not (fixed_point.diffusion.beta or fixed_point.diffusion.symmetric):
            return None
        required_error = self._compute_required_error(result)
        is_inaccurate = self.error > required_error
        if not is_inaccurate.any():
            return None
        if self.attempt_count == _MAX_ATTEMPTS:
            raise NotConvergedError(is_inaccurate.any(0), fixed_point.options)
        tightened_error = tighten_allowed_error(self.error, required_error)
        error = torch.where(is_inaccurate, tightened_error, self.error)
        x = fixed_point.solve(split_allowed_error(error, fixed_point.has_energy_projection))
        return replace(self, x=x, error=error, attempt_count=self.attempt_count + 1)

    def _compute_required_error(self, result: Tensor) -> Tensor:
        """Return the error [graphs, F] that ``tol`` permits, by lower bounds on the exact range."""
        known = self.problem.known
        # Without ``beta`` the known entries are fixed, so the exact range is at least theirs.
        required_error = self.tol * known.range * (not self.fixed_point.diffusion.beta)
        required_error = (required_error + self.problem.rounding * known.magnitude).detach()
        for compute_min_range in _compute_min_range_from_extremes, _compute_min_range_from_std:
            if (self.error > required_error).any():
                min_range = compute_min_range(self.problem.graphs, result.detach(), self.error)
                required_error = required_error.maximum(self.tol * min_range)
        return required_error


def _compute_min_range_from_extremes(graphs: Segments, x: Tensor, error: Tensor) -> Tensor:
    """Return a lower bound on the exact range: at worst, all ``error`` is in the two extremes."""
    summary = graphs.summarize(x)
    return summary.range - (2 * summary.size).sqrt() * error


def _compute_min_range_from_std(graphs: Segments, x: Tensor, error: Tensor) -> Tensor:
    """Return a lower bound on the exact range, which is at least twice the standard deviation."""
    summary = graphs.summarize(x)
    variance = graphs.sum((x - graphs.spread(summary.mean)).square()) / summary.size.clamp(min=1)
    return 2 * (variance.sqrt() - error)


class _DiffusionHessian(Hessian):
    def __init__(self, fixed_point: FixedPoint, allowed_error: Tensor) -> None:
        self._fixed_point = fixed_point
        self.is_shared = fixed_point.has_shared_mask
        self.allowed_error = allowed_error

    def apply_inverse(self, rhs: Tensor, columns: Tensor, tol: float) -> tuple[Tensor, Tensor]:
        # The loop has one item. It opens the progress bar that counts the solver's iterations.
        for _ in self._fixed_point.options.progress.track_items(range(1)):
            solution, error = self._fixed_point.apply_inverse(rhs, columns, tol)
        return solution, error
