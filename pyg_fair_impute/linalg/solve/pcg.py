"""Preconditioned conjugate gradients (PCG) on many columns at once, each with an error bound."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.linalg.progress import Progress

_MAX_RESTARTS = 3

# One scalar per column: a tensor, or a NumPy array, whose operators have less overhead.
ColumnScalars = Any


class PCGState(ABC):
    """The state of a solve: the solution, residual ``r``, direction ``p`` and preconditioner ``M``.

    ``rho`` is ``rᵀM⁻¹r``, and ``error_bound`` is the bound on the error's norm that ``r`` proves.
    ``active`` is the mask of the columns that are still iterating.
    """

    @property
    @abstractmethod
    def method(self) -> str:
        """The name of this preconditioner and implementation, for ``SolveResult.method``."""

    @abstractmethod
    def estimate_roundoff(self, magnitude: Tensor | float) -> Tensor:
        """Estimate the attainable error bound for a solution of up to ``magnitude``.

        The result is in units of the dtype's machine epsilon. It is not finite in a column for
        which this state cannot prove any bound.
        """

    @abstractmethod
    def recompute_residual(self) -> tuple[ColumnScalars, ColumnScalars]:
        """Recompute ``r`` with float64 sums, and return ``rho`` and ``error_bound``."""

    def compute_initial_residual(self) -> tuple[ColumnScalars, ColumnScalars]:
        """Compute the first ``r``, and return ``rho`` and ``error_bound``.

        The bound has to be rigorous only if ``get_check_interval(0)`` is 1.
        """
        return self.recompute_residual()

    @abstractmethod
    def compute_solution_norm(self) -> ColumnScalars:
        """Compute the norm of the current solution."""

    @abstractmethod
    def update_direction(self, beta: ColumnScalars | None, active: ColumnScalars) -> ColumnScalars:
        """Set ``p = M⁻¹r + beta · p`` in the active columns, and return ``pᵀHp``. None means 0."""

    @abstractmethod
    def update_solution(
        self, alpha: ColumnScalars, active: ColumnScalars
    ) -> tuple[ColumnScalars, ColumnScalars]:
        """Add ``alpha · p`` to the active columns, and update ``r``.

        Returns ``rho`` and ``error_bound``.
        """

    @abstractmethod
    def write_solution(self) -> None:
        """Write the solution to the system's ``x``."""

    def get_check_interval(self, iteration_count: int) -> int:
        """Return the number of iterations from ``iteration_count`` to the next convergence check.

        Each check synchronizes the host with the device.
        """
        return 1

    def reset_direction(self, rho: ColumnScalars, active: ColumnScalars) -> None:
        """Restart the recurrence, so that the next direction is ``M⁻¹r``."""
        self._rho = rho
        self._active = active
        self._beta: ColumnScalars | None = None

    def run_iteration(self, threshold: ColumnScalars) -> ColumnScalars:
        """Run one iteration, and return the mask of columns whose bound exceeds ``threshold``."""
        alpha = self._rho / self.update_direction(self._beta, self._active)
        rho, error_bound = self.update_solution(alpha, self._active)
        # If alpha is not positive, the matrix is numerically singular in this dtype.
        self._active = self._active & (error_bound > threshold) & (alpha > 0.0)
        self._beta = rho / self._rho
        self._rho = rho
        return self._active


class PCGResult(NamedTuple):
    """The outcome of ``run_pcg``.

    Attributes:
        converged: Whether every column met the tolerance.
        iteration_count: The number of iterations, over all restarts.
        error_bound: [C], the bound on each column's error, or infinity if it missed the tolerance.
    """

    converged: bool
    iteration_count: int
    error_bound: Tensor


@np.errstate(all="ignore")
def run_pcg(
    state: PCGState, tol: float, max_iter: int, progress: Progress, relative: bool = False
) -> PCGResult:
    """Iterate until each column's error bound is at most ``tol``, or for ``max_iter`` iterations.

    A column that has converged is no longer updated.

    Args:
        relative: Whether ``tol`` is a fraction of the solution's norm.
    """
    iteration_count = 0
    restart_count = 0
    while True:
        # The updated residual drifts from the true one, so only a recomputed one is accepted.
        if restart_count:
            rho, error_bound = state.recompute_residual()
        else:
            rho, error_bound = state.compute_initial_residual()
        threshold = tol * state.compute_solution_norm() if relative else tol
        active = error_bound > threshold
        if restart_count or state.get_check_interval(0) == 1:
            converged = error_bound <= threshold
            if converged.all():
                return PCGResult(True, iteration_count, _to_tensor(error_bound))
            if restart_count == _MAX_RESTARTS or iteration_count == max_iter or not active.any():
                error_bound = _to_tensor(error_bound).where(_to_tensor(converged), torch.inf)
                return PCGResult(False, iteration_count, error_bound)
        state.reset_direction(rho, active)
        restart_count += 1
        next_check = iteration_count + state.get_check_interval(0)
        while iteration_count < max_iter:
            active = state.run_iteration(threshold)
            iteration_count += 1
            progress.count_iteration()
            # A relative threshold grows slowly with the solution: update it at powers of two.
            if relative and iteration_count.bit_count() == 1:
                threshold = tol * state.compute_solution_norm()
            if iteration_count == next_check:
                if not active.any():
                    break
                next_check += state.get_check_interval(iteration_count)


def _to_tensor(scalars: ColumnScalars) -> Tensor:
    return scalars if isinstance(scalars, Tensor) else torch.from_numpy(scalars)
