"""Elementwise root finding for monotone functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.errors import ConvergenceError

# Enough to bisect any interval down to rounding, with as many Newton steps in between.
_MAX_ITERATIONS = 200


def find_root(
    function: Callable[[Tensor], tuple[Tensor, Tensor]],
    start: Tensor,
    low: Tensor,
    high: Tensor,
    tolerance: Tensor,
) -> Tensor:
    """Return the root of a decreasing function in [low, high], or else the nearest endpoint.

    This is Newton's method, with bisection wherever a step would leave the bracket. The last call
    of ``function`` is at the returned point.

    Args:
        function: Returns its value and its negated derivative.
    """
    point = start.clamp(low, high)
    bracket_low = torch.full_like(point, -torch.inf)
    bracket_high = torch.full_like(point, torch.inf)
    for _ in range(_MAX_ITERATIONS):
        value, negated_slope = function(point)
        newton = (point + (value / negated_slope).nan_to_num(0)).clamp(low, high)
        converged = ((newton - point).abs() <= tolerance) | (
            bracket_high - bracket_low <= tolerance
        )
        if converged.all():
            return point
        bracket_low = torch.where(value > 0, point, bracket_low)
        bracket_high = torch.where(value < 0, point, bracket_high)
        midpoint = (bracket_low.clamp(min=low) + bracket_high.clamp(max=high)) / 2
        next_point = torch.where((newton > bracket_low) & (newton < bracket_high), newton, midpoint)
        point = torch.where(converged, point, next_point)
    raise ConvergenceError("The fairness correction did not converge: rescale the columns of x")


def bisect_predicate[Array: (Tensor, np.ndarray)](
    predicate: Callable[[Array], Array], low: Array, high: Array, iteration_count: int
) -> Array:
    """Return a point just above the one where a monotone ``predicate`` becomes true.

    Unlike the result of ``find_root``, which may lie on either side, it satisfies the predicate if
    ``high`` does.
    """
    where: Any = torch.where if isinstance(low, Tensor) else np.where
    for _ in range(iteration_count):
        midpoint = (low + high) / 2
        is_satisfied = predicate(midpoint)
        low, high = where(is_satisfied, low, midpoint), where(is_satisfied, midpoint, high)
    return high
