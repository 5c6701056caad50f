"""The output of an imputer's ``solve``."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from pyg_fair_impute.core.category_scores import CategoryScores
from pyg_fair_impute.core.problem import Problem

LeaveOneOut = Tensor | Callable[[], Tensor] | None


@dataclass(frozen=True, eq=False)
class Estimate:
    """A filled matrix before any correction: the result of :meth:`Imputer.solve`.

    Attributes:
        problem: What was solved.
        x: [N, F], in the dtype of ``problem.x``.
        free: [N, F], the entries that a correction may move.
        owned: Whether nothing else references the memory of ``x``, so that the result may reuse it.
        scores: For each categorical column, the likeliest categories. The pipeline adds them.
        leave_one_out: For each known entry, the estimate that it would get if it alone were
            missing, or NaN. It broadcasts to [N, F], and may be a function that returns it when
            needed. Matching learns from it how far off an estimate may be. Without it,
            ``Imputer`` hides folds of the known entries and solves five to ten more times.
    """

    problem: Problem
    x: Tensor
    free: Tensor
    owned: bool = False
    scores: tuple[CategoryScores, ...] = ()
    leave_one_out: LeaveOneOut = None

    @classmethod
    def filling(
        cls,
        problem: Problem,
        values: Tensor | float | None = None,
        leave_one_out: LeaveOneOut = None,
    ) -> "Estimate":
        """Return the estimate with the known entries unchanged, and ``values`` in the rest.

        Args:
            problem: What was solved.
            values: Anything that broadcasts to [N, F]. By default, each column's mean.
            leave_one_out: The attribute of that name.
        """
        return cls(
            problem,
            problem.filled(values),
            problem.missing,
            owned=True,
            leave_one_out=leave_one_out,
        )

    def get_leave_one_out(self) -> Tensor | None:
        """Return ``leave_one_out`` as a matrix like ``x``, with no gradient.

        :meta private:
        """
        values = self.leave_one_out
        if values is None:
            return None
        with torch.no_grad():
            values = values if isinstance(values, Tensor) else values()
        return values.detach().to(self.x.dtype).expand_as(self.x)

    def select_leave_one_out(self, index: Any) -> LeaveOneOut:
        """Return ``leave_one_out[index]``, still computed only when needed.

        :meta private:
        """
        if self.leave_one_out is None:
            return None
        return lambda: cast(Tensor, self.get_leave_one_out())[index]

    def refine_for_range(self, result: Tensor) -> "Estimate | None":
        """Return a more accurate estimate if the range of the corrected ``result`` requires one.

        :meta private:
        """
        return None

    def get_dynamics(self) -> "FixedIteration | Hessian | None":
        """Return how the estimate responds to a perturbation, which ``"each_step"`` needs.

        :meta private:
        """
        return None


class FixedIteration(ABC):
    """A fixed number of steps that produced an estimate, and can be repeated from ``start``."""

    start: Tensor

    @abstractmethod
    def iter_steps(self) -> Iterator[int]:
        """Begin a new run, and yield the index of each step."""

    @abstractmethod
    def apply_step(self, x: Tensor) -> Tensor: ...

    @abstractmethod
    def finalize_result(self, x: Tensor) -> Tensor:
        """Convert the last iterate to an estimate's ``x``."""

    @abstractmethod
    def compute_weights(self) -> Tensor:
        """Return the weight [N, F] of each entry in a projection in the step's own metric."""


class Hessian(ABC):
    """The Hessian of the objective that an estimate minimises, for each column.

    Attributes:
        is_shared: Whether all columns have the same Hessian.
        allowed_error: [graphs, F], the root-mean-square error that a correction may add.
    """

    is_shared: bool
    allowed_error: Tensor

    @abstractmethod
    def apply_inverse(self, rhs: Tensor, columns: Tensor, tol: float) -> tuple[Tensor, Tensor]:
        """Apply each column's inverse Hessian to its column of ``rhs`` [N, len(columns)].

        Returns the solution, to a relative error of ``tol``, and a bound [graphs, C] on its error.
        """
