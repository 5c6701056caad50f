"""Evaluating a ``QuantileMap`` in torch."""

import torch
from torch import Tensor

from pyg_fair_impute.constraints.quantile.quantile_map import (
    KNOT_COUNT,
    QuantileMap,
    compute_keys,
    round_to_support,
)
from pyg_fair_impute.linalg import iter_column_blocks


def apply_quantile_map(
    quantile_map: QuantileMap,
    x: Tensor,
    is_mapped: Tensor,
    inexact: Tensor,
    row_hashes: Tensor,
    group_index: Tensor,
    out: Tensor,
) -> None:
    column_count = len(quantile_map.columns)
    first_key = torch.arange(0, column_count * KNOT_COUNT, KNOT_COUNT, device=x.device)
    for block in iter_column_blocks(len(x), column_count, x.device):
        columns = block if column_count == x.size(1) else quantile_map.columns[block]
        keys = compute_keys(quantile_map, block, x[:, columns], inexact[:, columns], row_hashes)
        keys += torch.add(first_key[block], group_index[:, None], alpha=column_count * KNOT_COUNT)
        thresholds = quantile_map.thresholds
        point = torch.searchsorted(thresholds, keys, right=True) - 1
        values = quantile_map.values.take(point)
        if (support := quantile_map.support) is not None:
            next_point = (point + 1).clamp_(max=len(thresholds) - 1)
            start = thresholds.take(point)
            fraction = ((keys - start) / (thresholds.take(next_point) - start)).nan_to_num_(0)
            values = (values + fraction * (quantile_map.values.take(next_point) - values)).T
            values = round_to_support(support[block], values).T
        out[:, columns] = values.to(out.dtype).where(is_mapped[:, columns], out[:, columns])


def compute_sample_keys(
    quantile_map: QuantileMap,
    block: slice,
    x: Tensor,
    is_sampled: Tensor,
    inexact: Tensor,
    row_hashes: Tensor,
) -> Tensor:
    keys = compute_keys(quantile_map, block, x.T, inexact.T, row_hashes).T
    return keys.to(torch.float32, memory_format=torch.contiguous_format).masked_fill_(
        ~is_sampled, torch.inf
    )
