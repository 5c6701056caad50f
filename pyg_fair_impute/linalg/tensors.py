"""Tensor utilities that every backend shares."""

from collections.abc import Callable
from functools import wraps
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

_CACHE_LINE_BYTES = 64
_MIN_HUGE_PAGE_BYTES = 2**22


@torch.compiler.disable
def allocate_tensor(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str = "cpu"
) -> Tensor:
    """Allocate like ``torch.empty``, but with NumPy's huge pages, which avoid most page faults."""
    byte_count = prod(shape) * dtype.itemsize
    if byte_count < _MIN_HUGE_PAGE_BYTES or torch.device(device).type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    buffer = np.empty(byte_count + _CACHE_LINE_BYTES, np.uint8)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return torch.from_numpy(buffer[start : start + byte_count]).view(dtype).view(shape)


def tracks_grad(*tensors: Tensor | None) -> bool:
    """Return whether autograd would record an operation on any of ``tensors``."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def reduce_column_max(x: Tensor) -> Tensor:
    """Return the maximum of each column."""
    # Torch vectorizes ``amax`` only over 64 columns or more, and ``max`` has a higher fixed cost.
    return x.amax(0) if x.size(1) >= 64 or x.numel() < 2000 else x.max(0).values


def sum_intervals(values: Tensor, boundaries: Tensor) -> Tensor:
    """Sum each row of ``values`` between its consecutive ``boundaries``, without atomics."""
    return torch.nn.functional.pad(values.cumsum(1), (1, 0)).gather(1, boundaries).diff()


def mix64_(z: Tensor) -> Tensor:
    """Hash int64 values in place, with the constants of the public-domain SplitMix64."""
    z *= -0x40A7B892E31B1A47
    z ^= z >> 30
    z *= -0x6B2FB644ECCEEE15
    z ^= z >> 27
    z *= -0x40A7B892E31B1A47
    z ^= z >> 31
    return z


def cache_on_owner[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache the results of ``function`` on its first argument, so that they share its lifetime.

    The cache key is the function's name and the other arguments.
    """

    @wraps(function)
    def get_cached(owner: Any, *args: Any) -> Result:
        cache = vars(owner).setdefault("_memo", {})
        key = (function.__name__, *args)
        if key not in cache:
            cache[key] = function(owner, *args)
        return cache[key]

    return get_cached
