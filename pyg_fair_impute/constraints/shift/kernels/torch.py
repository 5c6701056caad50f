"""The shift kernels in torch."""

import torch
from torch import Tensor

from pyg_fair_impute.constraints.shift.kernels import Limits
from pyg_fair_impute.linalg.backends.torch.segments import sum_segments

__all__ = ["shift_entries", "sum_shifted_entries"]


def shift_entries(
    x: Tensor, free: Tensor, index: Tensor, shift: Tensor, box: Limits | None, out: Tensor
) -> None:
    shifted = x - shift.index_select(0, index)
    if box is not None:
        shifted.clamp_(*(bound.index_select(0, index) for bound in box))
    torch.where(free, shifted.to(x.dtype), x, out=out)


def sum_shifted_entries(
    x: Tensor, free: Tensor, index: Tensor, shift: Tensor, box: Limits
) -> tuple[Tensor, Tensor]:
    shifted = x - shift.index_select(0, index)
    clamped = shifted.clamp(*(bound.index_select(0, index) for bound in box))
    result = torch.where(free, clamped, x)
    is_unclamped = free & (clamped == shifted)
    return sum_segments(result, index, len(shift)), sum_segments(is_unclamped, index, len(shift))
