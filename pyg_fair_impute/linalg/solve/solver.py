"""The solver's entry points: differentiable solves with a proven error bound."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyg_fair_impute.linalg.row_chunks import map_rows
from pyg_fair_impute.linalg.segments import Segments
from pyg_fair_impute.linalg.select import select_entries
from pyg_fair_impute.linalg.solve.attempts import solve_system
from pyg_fair_impute.linalg.solve.operator import Operator
from pyg_fair_impute.linalg.solve.result import SolveResult
from pyg_fair_impute.linalg.solve.system import (
    AffineScaling,
    ErrorNorm,
    LinearSystem,
    SolverOptions,
)
from pyg_fair_impute.linalg.tensors import allocate_tensor, tracks_grad


@dataclass(frozen=True, eq=False)
class Solver:
    """A solver for the linear systems of one operator.

    Attributes:
        parts: Sets of nodes with no edge between them, whose scales may differ.
        options: ``options.tol`` is the relative tolerance of the gradients.
    """

    operator: Operator
    parts: Segments
    options: SolverOptions
    error_norm: ErrorNorm = ErrorNorm.WEIGHTED_L2

    def solve(
        self,
        x: Tensor,
        rhs: Tensor | None,
        magnitude: Tensor | float,
        scaling: AffineScaling | None = None,
        tol: float | None = None,
    ) -> SolveResult:
        """Overwrite the free entries of ``x``, with an error of at most 1 in ``scaling``'s units.

        Args:
            rhs: The right-hand side in the units of ``scaling``, or None for zero.
            magnitude: [C], an estimate of each column's largest absolute value, divided by the
                absolute tolerance.
            tol: A tolerance relative to the solution's norm, which replaces the absolute one.

        Raises:
            NotConvergedError: If no method proves that the error is within the tolerance.
        """
        operator = self.operator
        if not tracks_grad(x, rhs, operator.adjacency.weight):
            system = LinearSystem(operator, rhs, x, self.options, scaling, self.error_norm)
            with torch.no_grad():
                return solve_system(system, magnitude, tol, x.dtype)

        # Implicit differentiation: solve without autograd, then record one Newton step.
        initial = x.clone() if scaling is None else scaling.normalize_values(x.clone())
        with torch.no_grad():
            solution = initial.detach().clone()
            system = LinearSystem(operator, rhs, solution, self.options, None, self.error_norm)
            result = solve_system(system, magnitude, tol, x.dtype)
        y = torch.where(operator.free, solution, initial)
        y = y + _NewtonStep.apply(operator.compute_residual(y, rhs), self)
        values = y if scaling is None else scaling.denormalize_values(y)
        select_entries(operator.free, values.to(x.dtype), x, out=x)
        return result

    def apply_inverse(self, vectors: Tensor, tol: float) -> tuple[Tensor, Tensor]:
        """Return ``H⁻¹ vectors`` to the relative tolerance ``tol``, and error bounds [parts, C]."""
        operator = self.operator
        if not operator.adjacency.fits_float32:
            vectors = vectors.double()
        rhs = select_entries(
            operator.free,
            map_rows(torch.div, vectors, operator.compute_diagonal(vectors.dtype)),
            vectors.new_zeros(1, vectors.size(1)),
        )
        scale = self.parts.summarize(rhs.detach()).magnitude
        unit = self.parts.spread(scale.where(scale > 0, 1).to(vectors.dtype))
        y = allocate_tensor(rhs.shape, rhs.dtype, rhs.device).zero_()
        self.solve(y, map_rows(torch.div, rhs, unit), 1 / tol, tol=tol)
        return map_rows(torch.mul, y, unit), tol * operator.compute_norm(y.detach()) * scale


class _NewtonStep(torch.autograd.Function):
    """The step ``H⁻¹ h · residual``: zero at the solution, but with the solution's derivative."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, solver: Solver) -> Tensor:
        ctx.solver = solver
        return torch.zeros_like(residual)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        solver: Solver = ctx.solver
        # Loss scalers pass infinite gradients on purpose, and expect them to propagate.
        if not grad.isfinite().all():
            return grad * grad.sum(0), None
        adjoint, _ = solver.apply_inverse(grad, solver.options.tol)
        return (adjoint * solver.operator.compute_diagonal(torch.float64)).to(grad.dtype), None
