"""The kernels that shift each segment's free entries, implemented in torch and Numba."""

from typing import Protocol

from torch import Tensor

from pyg_fair_impute.linalg.backends.dispatch import KernelDispatcher

# The lower and the upper bound, each [segments, F].
Limits = tuple[Tensor, Tensor]


class ShiftKernels(Protocol):
    """The functions of each implementation. ``index`` gives each row's segment."""

    def shift_entries(
        self, x: Tensor, free: Tensor, index: Tensor, shift: Tensor, box: Limits | None, out: Tensor
    ) -> None:
        """Write ``clamp(x − shift, *box)`` of the free entries, rounded once, possibly in place."""

    def sum_shifted_entries(
        self, x: Tensor, free: Tensor, index: Tensor, shift: Tensor, box: Limits
    ) -> tuple[Tensor, Tensor]:
        """Return each segment's sum after the shift, and its count of unclamped free entries."""


KERNELS = KernelDispatcher[ShiftKernels](__name__)
