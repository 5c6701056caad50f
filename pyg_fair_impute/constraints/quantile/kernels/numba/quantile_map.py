"""Evaluating a ``QuantileMap`` in Numba, which skips the entries that are not mapped."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.constraints.quantile.quantile_map import (
    KNOT_COUNT,
    MIN_TIE_RADIUS,
    ROUNDING_EPSILONS,
    QuantileMap,
)
from pyg_fair_impute.constraints.tie_breaking import HASH_RANGE, hash_entry
from pyg_fair_impute.linalg.numba_runtime.launch import compile_inline, compile_serial

_hash_entry = compile_inline(hash_entry)


def apply_quantile_map(
    quantile_map: QuantileMap,
    x: Tensor,
    is_mapped: Tensor,
    inexact: Tensor,
    row_hashes: Tensor,
    group_index: Tensor,
    out: Tensor,
) -> None:
    rounding = ROUNDING_EPSILONS * torch.finfo(x.dtype).eps
    _map_entries(*quantile_map, x, is_mapped, inexact, row_hashes, group_index, rounding, out)


def compute_sample_keys(
    quantile_map: QuantileMap,
    block: slice,
    x: Tensor,
    is_sampled: Tensor,
    inexact: Tensor,
    row_hashes: Tensor,
) -> Tensor:
    rounding, keys = (
        ROUNDING_EPSILONS * torch.finfo(x.dtype).eps,
        torch.empty_like(x, dtype=torch.float32),
    )
    assert quantile_map.noise_weight is not None
    tables = (
        quantile_map.columns,
        quantile_map.tie_radius,
        quantile_map.knots,
        quantile_map.noise_weight,
    )
    _compute_keys(
        *(table[block] for table in tables), x, is_sampled, inexact, row_hashes, rounding, keys
    )
    return keys


@compile_inline
def _interpolate_key(knots: Any, map_column: int, value: float) -> float:
    index, step = 0, KNOT_COUNT // 2
    while step:
        index += step * (knots[map_column, index + step] < value)
        step //= 2
    index = min(index, KNOT_COUNT - 2)
    low, high = knots[map_column, index], knots[map_column, index + 1]
    return index + (0.0 if value <= low else 1.0 if value >= high else (value - low) / (high - low))


@compile_inline
def _draw_key(
    knots: Any,
    map_column: int,
    value: float,
    radius: float,
    noise_weight: float,
    row_hash: int,
    column: int,
) -> float:
    radius = max(radius, MIN_TIE_RADIUS)
    min_key = _interpolate_key(knots, map_column, value - radius)
    max_key = _interpolate_key(knots, map_column, value + radius)
    key = min_key + (max_key - min_key) * (_hash_entry(row_hash, column) / HASH_RANGE)
    noise = _hash_entry(row_hash, ~column) / HASH_RANGE * (KNOT_COUNT - 1)
    return key + noise_weight * (noise - key)


@compile_serial
def _compute_keys(
    columns: Any, tie_radius: Any, knots: Any, noise_weight: Any, x: Any, is_sampled: Any,
    inexact: Any, row_hashes: Any, rounding: float, keys: Any,
) -> None:  # fmt: skip
    for row in range(len(x)):
        weight, column = noise_weight[row], columns[row]
        for i in range(x.shape[1]):
            keys[row, i] = np.inf
            if is_sampled[row, i]:
                value = x[row, i]
                radius = tie_radius[row] * inexact[row, i] + rounding * abs(value)
                keys[row, i] = _draw_key(knots, row, value, radius, weight, row_hashes[i], column)


@compile_inline
def _round_to_support(support: Any, map_column: int, value: float) -> float:
    below, step = 0, support.shape[1] // 2
    while step:
        below += step * (support[map_column, below + step] < value)
        step //= 2
    low, high = (
        support[map_column, below],
        support[map_column, min(below + 1, support.shape[1] - 1)],
    )
    return low if value - low < high - value else high


@compile_serial
def _map_entries(
    columns: Any, tie_radius: Any, knots: Any, thresholds: Any, values: Any, point_count: int,
    support: Any, noise_weight: Any, x: Any, is_mapped: Any, inexact: Any, row_hashes: Any,
    group_index: Any, rounding: float, out: Any,
) -> None:  # fmt: skip
    for i in range(len(x)):
        for map_column in range(len(columns)):
            j = columns[map_column]
            if not is_mapped[i, j]:
                continue
            radius = tie_radius[map_column] * inexact[i, j] + rounding * abs(x[i, j])
            weight = 0.0 if noise_weight is None else noise_weight[map_column]
            key = _draw_key(knots, map_column, x[i, j], radius, weight, row_hashes[i], j)
            function = group_index[i] * len(columns) + map_column
            key += function * KNOT_COUNT
            point, step = function * point_count, point_count // 2
            while step:
                point += step * (thresholds[point + step] <= key)
                step //= 2
            value = values[point]
            if support is not None:
                if key > thresholds[point]:
                    fraction = (key - thresholds[point]) / (
                        thresholds[point + 1] - thresholds[point]
                    )
                    value += fraction * (values[point + 1] - value)
                value = _round_to_support(support, map_column, value)
            out[i, j] = value
