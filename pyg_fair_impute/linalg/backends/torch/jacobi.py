"""Conjugate gradients with the Jacobi preconditioner, which runs on any number of threads.

Residuals ``s`` are stored divided by ``h``, so preconditioning costs nothing. A small residual does
not imply a small error, though. With ``u`` such that ``H u ≥ h``, the error ``e`` satisfies both

    |e| ≤ u · max|s|, entry by entry, because H⁻¹ has no negative entry; and
    Σ (h / u) e² ≤ eᵀHe ≤ max(u) · Σ h s², because H − diag(h / u) is positive semidefinite.

A column has converged when either bound is within the tolerance. ``u`` is the hitting time: the
expected number of steps in which a random walk reaches a fixed entry. A coarse solve finds it.
"""

from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from pyg_fair_impute.linalg.backends.torch.sparse import build_sparse_tensor
from pyg_fair_impute.linalg.solve.operator import Operator
from pyg_fair_impute.linalg.solve.pcg import PCGState, run_pcg
from pyg_fair_impute.linalg.solve.system import ErrorNorm, LinearSystem, SolverOptions
from pyg_fair_impute.linalg.tensors import cache_on_owner, reduce_column_max

# The largest residual that the solve for the hitting times accepts.
_HITTING_TIME_TOL = 0.75
_GPU_CHECK_INTERVAL = 4


class JacobiPCGState(PCGState):
    """The state of Jacobi-preconditioned conjugate gradients, in torch.

    The error is at most ``max_factor · max|s|``, and at most ``energy_factor · sqrt(Σ h s²)``.

    Attributes:
        y: The current solution.
    """

    def __init__(
        self,
        system: LinearSystem,
        dtype: torch.dtype,
        max_factor: Tensor,
        energy_factor: Tensor | None = None,
    ) -> None:
        self.y = system.build_initial_guess().to(dtype)
        self._max_factor = max_factor
        self._energy_factor = energy_factor
        self._system = system
        self._operator = system.operator
        self._diagonal = system.operator.compute_diagonal(dtype)

    @classmethod
    def from_system(cls, system: LinearSystem, dtype: torch.dtype) -> Self:
        """Create the state, with the factors that bound the error in ``system.error_norm``."""
        energy_factor, l2_factor, entry_factor = _compute_bound_factors(
            system.operator, system.options, cls
        )
        max_factor = entry_factor if system.error_norm is ErrorNorm.MAX else l2_factor
        return cls(system, dtype, max_factor, energy_factor)

    @property
    def method(self) -> str:
        return "jacobi"

    def get_check_interval(self, iteration_count: int) -> int:
        return 1 if self.y.is_cpu else _GPU_CHECK_INTERVAL

    def estimate_roundoff(self, magnitude: Tensor | float) -> Tensor:
        return magnitude * self._max_factor.clamp(min=1)

    def recompute_residual(self) -> tuple[Tensor, Tensor]:
        self._s = self._operator.compute_residual(self.y.double(), self._system.rhs, self.y.dtype)
        return self._compute_rho_and_bound()

    def compute_solution_norm(self) -> Tensor:
        return self._operator.compute_norm(self.y)

    def update_direction(self, beta: Tensor | None, active: Tensor) -> Tensor:
        if beta is None:
            # Built here, since a state that never iterates in torch needs neither matrix.
            adjacency = self._operator.adjacency
            dtype = self.y.dtype
            self._p = self._s.clone()
            self._matrix = build_sparse_tensor(adjacency, dtype)
            damping = self._operator.damping.to(dtype)
            self._coefficient = damping * adjacency.inverse_degree.to(dtype)
        else:
            torch.addcmul(self._s, self._p, beta.where(active, 0), out=self._p)
        # q = H p / h
        self._q = torch.addcmul(self._p, self._coefficient, self._matrix @ self._p, value=-1)
        return self._sum_weighted_(self._p * self._q)

    def update_solution(self, alpha: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        alpha = alpha.where(active, 0)
        self.y.addcmul_(self._p, alpha)
        self._s.addcmul_(self._q, alpha, value=-1)
        return self._compute_rho_and_bound()

    def write_solution(self) -> None:
        self._system.write_solution(self.y)

    def _compute_rho_and_bound(self) -> tuple[Tensor, Tensor]:
        abs_residual = self._s.abs()
        max_bound = reduce_column_max(abs_residual) * self._max_factor
        rho = self._sum_weighted_(abs_residual.mul_(abs_residual))
        if self._energy_factor is None:
            return rho, max_bound
        energy_bound = rho.sqrt() * self._energy_factor
        if self._system.error_norm is ErrorNorm.ENERGY:
            return rho, energy_bound
        return rho, max_bound.minimum(energy_bound)

    def _sum_weighted_(self, values: Tensor) -> Tensor:
        """Return ``Σ h · values`` for each column. It overwrites ``values``."""
        # Not a matrix product, which a global setting may run in reduced precision.
        return values.mul_(self._diagonal).sum(0)


@cache_on_owner
def _compute_bound_factors(
    operator: Operator, options: SolverOptions, state_class: type[JacobiPCGState]
) -> Tensor:
    """Compute the factors [3, C] that turn a residual into an error bound.

    The rows bound the error's norm per unit of ``sqrt(Σ h s²)``, its norm per unit of ``max|s|``,
    and its largest entry per unit of ``max|s|``.
    """
    hitting_times, max_residual = _estimate_hitting_times(operator, options, state_class)
    norm_factor = reduce_column_max(
        operator.norm_weight / operator.compute_diagonal(torch.float64)
    ).sqrt()
    max_time = reduce_column_max(hitting_times)
    rows = norm_factor * max_time, operator.compute_norm(hitting_times), max_time
    factors = torch.stack(torch.broadcast_tensors(*rows))
    return (factors / (1 - max_residual).clamp(min=0)).expand(-1, operator.damping.size(1))


def _estimate_hitting_times(
    operator: Operator, options: SolverOptions, state_class: type[JacobiPCGState]
) -> tuple[Tensor, Tensor]:
    """Return an approximate ``u`` and its largest residual, which is infinite on failure.

    If all columns have the same matrix, it solves for one column only.
    """
    first_column = operator.damping[:, :1]
    if (operator.damping == first_column).all():
        operator = replace(operator, damping=first_column)
    ones = operator.free.view(torch.uint8).float()
    system = LinearSystem(operator, ones, ones, options)
    for dtype in operator.list_working_dtypes(torch.float32):
        # With a factor of 1, the error bound is the largest residual.
        state = state_class(system, dtype, ones.new_ones(1))
        result = run_pcg(state, _HITTING_TIME_TOL, options.max_iter, options.progress)
        if result.converged:
            break
    return state.y, result.error_bound
