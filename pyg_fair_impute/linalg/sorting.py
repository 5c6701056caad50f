"""Sorting along rows, and integer keys that sort in the same order as floating-point values."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def argsort_rows(x: Tensor) -> Tensor:
    """Argsort along the last dimension. On a CPU, NumPy is many times faster than torch."""
    return torch.from_numpy(x.numpy().argsort()) if x.is_cpu else x.argsort()


def sort_rows(x: Tensor) -> Tensor:
    """Sort along the last dimension, with NumPy on a CPU."""
    x = x.contiguous()
    return torch.from_numpy(np.sort(x.numpy())) if x.is_cpu else x.sort().values


def to_sortable_bits(x: Tensor) -> Tensor:
    """Return int32 values that, read as sign and magnitude, are ordered as each row of ``x`` is."""
    if x.dtype == torch.float32:
        return x.view(torch.int32)
    order = argsort_rows(x)
    sorted_values = x.gather(1, order)
    ranks = (sorted_values != sorted_values.roll(1, 1)).cumsum(1, dtype=torch.int32)
    return torch.empty_like(ranks).scatter_(1, order, ranks)


def to_ordinal(bits: Any) -> Any:
    """Convert sign-magnitude ``bits``, sign-extended to int64, to a two's complement integer.

    It runs on tensors, and on scalars when Numba compiles it.
    """
    sign = bits >> 63
    return ((bits & 0x7FFFFFFF) ^ sign) - sign


def find_neighbors(
    sorted_rows: Tensor, size: Tensor | int, values: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the indices of the entries around ``values``, among each row's first ``size``.

    Both are the same beyond the first entry, and the last two beyond the last.
    """
    above = torch.searchsorted(sorted_rows, values.contiguous()).clamp_(max=size - 1).clamp_(min=0)
    return (above - 1).clamp_(min=0), above


def find_nearest(sorted_rows: Tensor, size: Tensor | int, values: Tensor) -> Tensor:
    """Return the index of the entry nearest to ``values``, among each row's first ``size``."""
    below, above = find_neighbors(sorted_rows, size, values)
    is_below = values - sorted_rows.gather(1, below) < sorted_rows.gather(1, above) - values
    return below.where(is_below, above)
