"""The interface of a backend: a module with these functions. All backends give the same results."""

from typing import Protocol

import torch
from torch import Tensor

from pyg_fair_impute.linalg.solve.operator import CsrMatrix
from pyg_fair_impute.linalg.solve.pcg import PCGState
from pyg_fair_impute.linalg.solve.system import LinearSystem

# ``rowptr``, ``col`` and ``weight``, then each entry's row index if the backend has computed it.
CsrArrays = tuple[Tensor, Tensor, Tensor | None, Tensor | None]


class Backend(Protocol):
    """The sparse and segmented primitives.

    ``index`` holds each row's segment, below ``count``, or is None if there is only one segment.
    """

    def coo_to_csr(
        self, row: Tensor, col: Tensor, weight: Tensor | None, num_nodes: int
    ) -> CsrArrays | None:
        """Return the symmetric matrix of an edge list, or None if an index or weight is invalid."""

    def expand_rows(self, rowptr: Tensor, num_entries: int) -> Tensor:
        """Return the row index of each entry, in the dtype of ``rowptr``."""

    def multiply_sparse(self, matrix: CsrMatrix, x: Tensor) -> Tensor:
        """Return ``matrix @ x`` for a dense ``x`` of shape [N, C]."""

    def label_components(self, matrix: CsrMatrix) -> Tensor:
        """Return the smallest node index in each node's connected component."""

    def create_pcg_state(self, system: LinearSystem, dtype: torch.dtype) -> PCGState:
        """Return a solve's initial state, with the preconditioner and bound for this device."""

    def sum_segments(self, x: Tensor, index: Tensor | None, count: int) -> Tensor:
        """Return each segment's sum, in float64."""

    def summarize_segments(
        self, x: Tensor, skip: Tensor | None, index: Tensor | None, count: int
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return each segment's count, sum, minimum and maximum in float64, omitting ``skip``."""

    def reduce_all_segments(self, flags: Tensor, index: Tensor, count: int) -> Tensor:
        """Return whether all ``flags`` are true, for each segment and column."""

    def select_entries(self, mask: Tensor, if_true: Tensor, if_false: Tensor, out: Tensor) -> None:
        """Write ``torch.where(mask, if_true, if_false)`` to ``out``."""
