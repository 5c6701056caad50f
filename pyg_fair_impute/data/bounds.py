"""Validating the ``bounds`` option, and converting it to limits for each column."""

from math import inf
from typing import Any, Literal

import torch
from torch import Tensor

from pyg_fair_impute.constraints.box import Box
from pyg_fair_impute.core.state import StateKey
from pyg_fair_impute.data.checks import PerColumn, check_per_column, to_builtin
from pyg_fair_impute.data.features import Features
from pyg_fair_impute.linalg import Summary

Bounds = Literal["observed"] | tuple[PerColumn, PerColumn]

KNOWN_SUMMARY = StateKey[Summary]("summary of the known values")


def check_bounds(bounds: Any) -> Bounds:
    """Validate ``bounds``, and return it in built-in types."""
    bounds = to_builtin(bounds)
    if bounds == "observed":
        return bounds
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(f"bounds must be 'observed' or a pair (low, high) (got {bounds!r})")
    low = check_per_column(
        "The lower limit in bounds", bounds[0], lambda limit: limit < inf, "a number or -inf"
    )
    high = check_per_column(
        "The upper limit in bounds", bounds[1], lambda limit: limit > -inf, "a number or inf"
    )
    if isinstance(low, float) and isinstance(high, float) and low > high:
        raise ValueError(f"bounds must be (low, high), in that order (got {bounds!r})")
    return low, high


def read_bounds(features: Features, bounds: Bounds) -> Box:
    """Return the limits [graphs, F]. Explicit ones are rounded inward to the result's dtype."""
    known = features.known
    compute_dtype = features.x.dtype
    if isinstance(bounds, str):
        count, _, low, high = features.nodes.state.learn_value(KNOWN_SUMMARY, lambda: known)
        low = low.masked_fill(count == 0, -inf)
        high = high.masked_fill(count == 0, inf)
        return Box(low.to(compute_dtype), high.to(compute_dtype))

    low, high = (features.to_column_vector("bounds", limit) for limit in bounds)
    if (low > high).any():
        raise ValueError(
            "bounds must be (low, high), in that order (got a low above the high in "
            f"{features.format_columns(low > high)})"
        )
    inner_low = _round_up(low, features.dtype)
    inner_high = -_round_up(-high, features.dtype)
    # If the dtype has no value in the interval, use the one nearest to low.
    is_empty = inner_low > inner_high
    nearest = low.to(features.dtype)
    low = torch.where(is_empty, nearest, inner_low).to(compute_dtype)
    high = torch.where(is_empty, nearest, inner_high).to(compute_dtype)
    return Box(low.expand_as(known.low), high.expand_as(known.low))


def _round_up(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert ``values`` to ``dtype``, rounding toward +inf."""
    rounded = values.to(dtype)
    return torch.where(rounded < values, rounded.nextafter(rounded.new_tensor(inf)), rounded)
