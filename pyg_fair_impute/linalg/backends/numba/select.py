"""Elementwise selection between two matrices, which may be column blocks of wider ones."""

from typing import Any

from torch import Tensor

from pyg_fair_impute.linalg.blocks import SIMD_WIDTH
from pyg_fair_impute.linalg.numba_runtime.launch import ParallelKernel, flatten_matrix, split_evenly
from pyg_fair_impute.linalg.numba_runtime.parallel import parallel_range
from pyg_fair_impute.linalg.numba_runtime.simd import load_partial, store_partial, where


def select_entries(mask: Tensor, if_true: Tensor, if_false: Tensor, out: Tensor) -> None:
    """Write ``torch.where(mask, if_true, if_false)`` to ``out``."""
    operands = mask, if_true.expand_as(mask), if_false.expand_as(mask), out
    matrices, strides = zip(*map(flatten_matrix, operands), strict=True)
    _select_rows(split_evenly(len(out)), out.size(1), strides, *matrices)


@ParallelKernel
def _select_rows(
    dispatcher: int,
    bounds: Any,
    width: int,
    strides: Any,
    mask: Any,
    if_true: Any,
    if_false: Any,
    out: Any,
) -> None:
    for chunk in parallel_range(dispatcher, len(bounds) - 1):
        for i in range(bounds[chunk], bounds[chunk + 1]):
            for column in range(0, width, SIMD_WIDTH):
                count = width - column
                value = where(
                    load_partial(mask, i * strides[0] + column, count),
                    load_partial(if_true, i * strides[1] + column, count),
                    load_partial(if_false, i * strides[2] + column, count),
                )
                store_partial(out, i * strides[3] + column, value, count)
