"""The result of a linear solve."""

from typing import NamedTuple

import torch
from torch import Tensor


class SolveResult(NamedTuple):
    """How a linear system was solved, and how accurately. The solution itself is written in place.

    Attributes:
        method: ``"dense"`` for an LU factorization, or the preconditioner of conjugate gradients:
            ``"incomplete_cholesky"``, ``"jacobi"`` or ``"jacobi_triton"``.
        dtype: The working precision, which may be higher than that of the solution.
        iteration_count: The iterations of the attempt that succeeded, and 0 for ``"dense"``. It
            excludes failed attempts and Jacobi's auxiliary solve for the hitting times. On a GPU it
            is rounded up to the next convergence check.
        error_bound: [C], a proven bound on each column's error in the system's ``ErrorNorm``,
            before the solution is rounded to its own dtype. It is absolute, in the units of ``y``:
            those of ``x``, or multiples of ``AffineScaling.unit`` if the system has a scaling.
    """

    method: str
    dtype: torch.dtype
    iteration_count: int
    error_bound: Tensor
