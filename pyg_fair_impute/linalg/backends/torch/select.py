"""Elementwise selection by a mask."""

import torch
from torch import Tensor


def select_entries(mask: Tensor, if_true: Tensor, if_false: Tensor, out: Tensor) -> None:
    torch.where(mask, if_true, if_false, out=out)
