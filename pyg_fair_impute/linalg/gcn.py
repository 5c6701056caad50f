"""Propagation with the normalization of ``GCNConv``."""

from collections.abc import Callable

import torch
from torch import Tensor

from pyg_fair_impute.linalg.row_chunks import map_rows


def propagate_gcn(
    multiply: Callable[[Tensor], Tensor], degree: Tensor, loop_weight: Tensor, x: Tensor
) -> Tensor:
    """Return ``D^-½ A D^-½ x``, after adding self-loops of ``loop_weight`` [N, 1] to ``A``.

    ``multiply`` and ``degree`` are the product with ``A`` and its row sums, without those loops.
    """
    degree = degree + loop_weight
    scale = (degree.where(degree > 0, 1).rsqrt() * (degree > 0)).to(x.dtype)
    x = map_rows(torch.mul, x, scale)
    total = multiply(x)
    total = total.clone() if total.requires_grad else total
    return total.addcmul_(loop_weight.to(x.dtype), x).mul_(scale)
