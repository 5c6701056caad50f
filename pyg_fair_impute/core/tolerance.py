"""The division of ``tol`` among the sources of error. No other module scales it.

``tol`` bounds a column's root-mean-square error, as a fraction of its percentile range.
``compute_problem_tol`` first adapts it to the problem. The other functions then divide that among
the solves of one method.
"""

import torch
from torch import Tensor

from pyg_fair_impute.core.problem import Problem

# ``tol`` bounds a mean over nodes, but a batch-invariant result must hold for each node.
_BATCH_INVARIANT_FRACTION = 0.1
# The regressions that follow a solve can amplify its error.
_REGRESSION_FRACTION = 0.1
# Beside an extreme outlier, float64 limits the error to a fraction of the range. Tried in turn.
_FLOAT64_FLOORS = 1e-13, 1e-11, 1e-9
# One refinement reduces the allowed error by at most this factor.
_MIN_REFINEMENT_FACTOR = 1e-3
# In standard deviations, the narrowest percentile range that float64 resolves in every band.
_MIN_STANDARDIZED_WIDTH = 1e-6
_MAX_DIRECTION_TOL = 0.1


def compute_problem_tol(tol: float, problem: Problem) -> float:
    """Return the tolerance for ``problem``, whose rows may include nodes of other types."""
    if problem.must_be_batch_invariant:
        tol *= _BATCH_INVARIANT_FRACTION
    return tol * problem.own_share**0.5


def compute_diffusion_tol(tol: float, problem: Problem) -> float:
    """Raise ``tol`` to the rounding error of the result, which the error promise allows for."""
    return max(tol, min(problem.rounding, torch.finfo(torch.float32).eps) / 2)


def split_allowed_error(error: Tensor, has_energy_projection: bool) -> Tensor:
    """Return the part of ``error`` that the solve, and equally an energy projection, may use.

    Any other projection is non-expansive and needs no solve, so it adds no error.
    """
    return error / 2 if has_energy_projection else error


def tighten_allowed_error(error: Tensor, required_error: Tensor) -> Tensor:
    """Return the error to solve for next, after ``error`` has exceeded ``required_error``."""
    return required_error.maximum(error * _MIN_REFINEMENT_FACTOR) / 2


def get_error_floors(tol: float) -> list[float]:
    """Return the increasing fractions of a column's full range below which no error is required."""
    return [min(floor, tol / 4) for floor in _FLOAT64_FLOORS]


def compute_direction_tol(relative_error: float, direction_count: int) -> float:
    """Return the tolerance of each direction of an energy projection, with a margin of two."""
    return min(_MAX_DIRECTION_TOL, relative_error / (2 * direction_count))


def tighten_direction_tol(tol: float, excess_factor: float) -> float:
    """Return the next tolerance, after the error was ``excess_factor`` times the allowed one."""
    return tol / (2 * excess_factor)


def compute_regression_error(tol: float) -> float:
    """Return the error, in standard deviations, allowed in the solve that precedes regressions."""
    return tol * _REGRESSION_FRACTION


def compute_confidence_error(
    tol: float, problem: Problem, columns: slice | Tensor, std: Tensor, beta: float
) -> Tensor:
    """Return the error [graphs, C], in units of ``std``, allowed in an entry after PCFI's stage 1.

    If each column has an error of δ times its standard deviation σ, each other column adds less
    than 4 β δ σ to its error in stage 2. σ is at most half the range, and the known entries alone
    make it at least the square root of their fraction.
    """
    known = problem.known
    width = problem.percentile_range.get_width(known.range.detach())[:, columns] / std.detach()
    error = tol * width.where(width > 0, 2).clamp(_MIN_STANDARDIZED_WIDTH, 2)
    if not beta:
        return error
    other_column_count = ((known.range > 0).sum(1, keepdim=True) - 1).clamp(min=0)
    node_count = problem.graphs.sizes[:, None].clamp(min=1)
    known_fraction = known.size[:, columns].clamp(min=1) / node_count
    return error * known_fraction.sqrt() / (1 + 4 * beta * other_column_count)


def compute_band_error(error: Tensor, min_confidence: float, band_count: int) -> Tensor:
    """Return the error allowed in ``ξ y`` in one of PCFI's bands of hops.

    A band passes on no more error than its worst entry has, so the bands divide ``error``.
    """
    return error * min_confidence / band_count


def compute_band_gradient_tol(tol: float, min_confidence: float, node_count: int) -> float:
    """Return the tolerance of a band's gradients, which is relative to a norm of all ``ξ y``."""
    return tol * min_confidence / node_count**0.5
