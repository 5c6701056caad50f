"""A replacement for ``torch.where``, which is not vectorized, on large matrices."""

import torch
from torch import Tensor

from pyg_fair_impute.linalg.backends import select_backend
from pyg_fair_impute.linalg.tensors import allocate_tensor, tracks_grad


def select_entries(
    mask: Tensor, if_true: Tensor, if_false: Tensor, out: Tensor | None = None
) -> Tensor:
    """Return ``torch.where(mask, if_true, if_false)`` for matrices.

    ``if_true`` and ``if_false`` may have a single row. ``out`` may be either of them, and may be a
    view of some columns of a wider matrix.
    """
    if tracks_grad(if_true, if_false):
        result = torch.where(mask, if_true, if_false)
        return result if out is None else out.copy_(result)
    if out is None:
        out = allocate_tensor(mask.shape, if_false.dtype, if_false.device)
    select_backend(mask.numel(), mask).select_entries(mask, if_true, if_false, out)
    return out
