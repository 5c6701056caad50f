"""Non-decreasing functions from estimate to value, one for each group and column.

Stored fits depend on the constants here, so they must not change.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.constraints.tie_breaking import draw_by_row_hash
from pyg_fair_impute.linalg.sorting import find_nearest

KNOT_COUNT = 256
# Exact inputs are tied within this many epsilons of their dtype.
ROUNDING_EPSILONS = 2
MIN_TIE_RADIUS = torch.finfo(torch.float32).tiny


class QuantileMap(NamedTuple):
    """An input's key is its fractional index among the ``knots``, and the key gives its value.

    An input spans the keys within its tie radius, and its hash draws one of them.

    Attributes:
        columns: [C], their indices in the matrix.
        tie_radius: [C], the error that an inexact input may have.
        knots: [C, KNOT_COUNT], ascending.
        thresholds, values: [groups · C · point_count], the points of each function. A threshold is
            a key plus ``KNOT_COUNT`` times its function's index, so one search serves them all.
        support: [C, M], sorted known values. A value is interpolated between two points, and
            rounded to the nearest of these. If None, each point's value holds until the next.
        noise_weight: [C], the weight of a second, uniform draw in the key.
    """

    columns: Tensor
    tie_radius: Tensor
    knots: Tensor
    thresholds: Tensor
    values: Tensor
    point_count: int = KNOT_COUNT
    support: Tensor | None = None
    noise_weight: Tensor | None = None


def compute_keys(
    quantile_map: QuantileMap, block: slice, x: Tensor, inexact: Tensor, row_hashes: Tensor
) -> Tensor:
    """Return keys in [0, KNOT_COUNT − 1] for ``x``, which is a ``block`` of the map's columns."""
    knots = quantile_map.knots[block]
    rounding = ROUNDING_EPSILONS * torch.finfo(x.dtype).eps
    radius = torch.add(quantile_map.tie_radius[block] * inexact, x.abs(), alpha=rounding)
    radius.clamp_(min=MIN_TIE_RADIUS)
    endpoints = torch.cat([x - radius, x + radius]).T.contiguous()
    index = torch.searchsorted(knots, endpoints).sub_(1).clamp_(0, KNOT_COUNT - 2)
    low, high = knots.gather(1, index), knots[:, 1:].gather(1, index)
    keys = endpoints.sub_(low).div_(high.sub_(low)).nan_to_num_(0).clamp_(0, 1).add_(index)
    min_key, max_key = keys.T.chunk(2)
    draws = draw_by_row_hash(row_hashes, quantile_map.columns[block])
    keys = torch.lerp(min_key, max_key, draws).contiguous()
    if quantile_map.noise_weight is not None and (weight := quantile_map.noise_weight[block]).any():
        noise = draw_by_row_hash(row_hashes, ~quantile_map.columns[block]) * (KNOT_COUNT - 1)
        keys += weight * (noise - keys)
    return keys


def round_to_support(support: Tensor, rows: Tensor) -> Tensor:
    """Return the nearest value in each row of ``support``, in the dtype of ``rows``."""
    nearest = find_nearest(support, support.size(1), rows.to(support.dtype))
    return support.gather(1, nearest).to(rows.dtype)
