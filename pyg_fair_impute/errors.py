"""The package's public exception types."""

from collections.abc import Sequence


class ConvergenceError(RuntimeError):
    """Raised when the solver cannot prove that its error is within the tolerance."""


class InfeasibleError(ValueError):
    """Raised when no allowed correction brings some columns within ε.

    Attributes:
        columns: The indices of those columns.
        min_epsilon: For each of them, the smallest ε that it can meet, in ``epsilon_unit``.
        feasible_epsilon: One ε for every column of ``x``: the requested value, or the smallest
            feasible one. A call with it as ``epsilon=`` succeeds.
    """

    def __init__(
        self,
        message: str,
        columns: Sequence[int] = (),
        min_epsilon: Sequence[float] = (),
        feasible_epsilon: Sequence[float | str] = (),
    ) -> None:
        super().__init__(message)
        self.columns = list(columns)
        self.min_epsilon = list(min_epsilon)
        self.feasible_epsilon = list(feasible_epsilon)
