"""The inputs of one linear solve."""

from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.linalg.progress import Progress
from pyg_fair_impute.linalg.solve.operator import Operator


class SolverOptions(NamedTuple):
    """The relative tolerance, the iteration limit of one attempt, and the progress bar."""

    tol: float
    max_iter: int
    progress: Progress


class AffineScaling(NamedTuple):
    """The change of variables of a solve: ``x = scale · clamp(center + unit · y, *value_range)``.

    Attributes:
        graph_index: Each node's row in the tables, or None if they have only one row.
        center, unit, value_range: Tables [graphs, C] in float64.
        scale: [N, 1] in float64, or None for ones.
    """

    graph_index: Tensor | None
    center: Tensor
    unit: Tensor
    value_range: tuple[Tensor, Tensor] | None = None
    scale: Tensor | None = None

    def normalize_values(self, x: Tensor) -> Tensor:
        """Return the ``y`` of ``x``, in float64."""
        x = x if self.scale is None else x / self.scale
        return (x - self._gather_rows(self.center)).div_(self._gather_rows(self.unit))

    def denormalize_values(self, y: Tensor) -> Tensor:
        """Return the ``x`` of ``y``, in float64.

        The gradient ignores the clamp, which only removes solver error.
        """
        x = torch.addcmul(self._gather_rows(self.center), self._gather_rows(self.unit), y)
        if self.value_range is not None:
            low, high = self.value_range
            x.detach().clamp_(self._gather_rows(low), self._gather_rows(high))
        return x if self.scale is None else x * self.scale

    def _gather_rows(self, table: Tensor) -> Tensor:
        return table if self.graph_index is None else table.index_select(0, self.graph_index)


class ErrorNorm(Enum):
    """The norm of the error ``e`` that the error bound covers."""

    # The operator's norm, ``sqrt(Σ norm_weight · e²)``.
    WEIGHTED_L2 = auto()
    # The operator's norm of every vector whose energy is at most ``eᵀHe``, such as the error after
    # a projection in the energy norm.
    ENERGY = auto()
    # Only the largest absolute entry. It requires a ``norm_weight`` of 1.
    MAX = auto()


class LinearSystem(NamedTuple):
    """The system ``operator(y) = rhs`` on the free entries. An ``rhs`` of None means zero.

    Attributes:
        x: The values of the fixed entries, and the output buffer for the free ones. It may be a
            view of some columns of a wider matrix.
        scaling: The map between ``x`` and ``y``, or None if they are equal.
    """

    operator: Operator
    rhs: Tensor | None
    x: Tensor
    options: SolverOptions
    scaling: AffineScaling | None = None
    error_norm: ErrorNorm = ErrorNorm.WEIGHTED_L2

    def build_initial_guess(self) -> Tensor:
        """Return a ``y`` with its fixed values, and with ``rhs`` in the free entries."""
        fixed = self.x if self.scaling is None else self.scaling.normalize_values(self.x)
        return torch.where(self.operator.free, 0 if self.rhs is None else self.rhs, fixed)

    def write_solution(self, y: Tensor) -> None:
        """Write the free entries of the solution ``y`` to ``x``."""
        values = y if self.scaling is None else self.scaling.denormalize_values(y)
        torch.where(self.operator.free, values.to(self.x.dtype), self.x, out=self.x)
