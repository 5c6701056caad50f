"""The exception for a linear solve that does not converge."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pyg_fair_impute.errors import ConvergenceError
from pyg_fair_impute.linalg.blocks import ColumnIndex
from pyg_fair_impute.linalg.solve.system import SolverOptions


class NotConvergedError(ConvergenceError):
    """A failed solve. ``columns`` is the mask of the columns that missed the tolerance."""

    def __init__(self, columns: Tensor, options: SolverOptions) -> None:
        super().__init__("A solve did not converge: raise tol or max_iter")
        self.columns = columns
        self.options = options


@contextmanager
def remap_failed_columns(columns: ColumnIndex, column_count: int) -> Iterator[None]:
    """Re-raise a ``NotConvergedError`` on ``columns`` with a mask over all ``column_count``."""
    try:
        yield
    except NotConvergedError as error:
        failed = error.columns.new_zeros(column_count)
        # A column may be listed several times, once for each of its right-hand sides.
        column_index = torch.arange(column_count, device=failed.device)[columns]
        failed[column_index.masked_select(error.columns)] = True
        raise NotConvergedError(failed, error.options) from None
