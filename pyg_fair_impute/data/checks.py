"""Option validators. Each returns builtin types, which pickle and print without truncation."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from pyg_fair_impute.data.nodes import format_list

PerColumn = float | str | Sequence[float | str] | Mapping[Any, float | str] | Tensor


def to_builtin(value: Any) -> Any:
    """Convert tensors and arrays to Python numbers or lists, and ``pd.NA`` to NaN."""
    if value is pd.NA:
        return float("nan")
    return value.tolist() if hasattr(value, "tolist") else value


def check_choice(name: str, value: Any, *choices: str) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))} (got {value!r})")
    return value


def check_number(
    name: str, value: Any, predicate: Callable[[float], bool], requirement: str
) -> float:
    """Check that ``value`` is a number that satisfies ``predicate``.

    ``requirement`` describes the predicate, and completes the message "``name`` must be ...".
    """
    value = to_builtin(value)
    if isinstance(value, bool) or not isinstance(value, Real) or not predicate(float(value)):
        raise ValueError(f"{name} must be {requirement} (got {value!r})")
    return float(value)


def check_integer(name: str, value: Any, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer, at least {minimum} (got {value!r})")
    return int(value)


def check_per_column(
    name: str,
    value: Any,
    predicate: Callable[[float], bool],
    requirement: str,
    keyword: str | None = None,
) -> PerColumn:
    """Check one number, a sequence of them, or a dict or Series of them by column name.

    The string ``keyword``, such as "observed", is accepted instead of any number.
    """

    def check_item(item: Any) -> Any:
        if isinstance(item, str) and item == keyword:
            return item
        return check_number(name, item, predicate, f"{requirement}, or one for each column")

    if isinstance(value, Mapping | pd.Series):
        return {to_builtin(key): check_item(item) for key, item in value.items()}
    value = to_builtin(value)
    return tuple(map(check_item, value)) if isinstance(value, list | tuple) else check_item(value)


def to_column_vector(name: str, value: Any, column_names: Sequence[Any], device: Any) -> Tensor:
    """Convert a per-column option to a float64 tensor of shape [F]. A keyword becomes NaN."""
    if isinstance(value, Mapping):
        value = _order_by_column(name, value, column_names)
    if isinstance(value, list | tuple):
        value = [torch.nan if isinstance(item, str) else item for item in value]
    value = torch.nan if isinstance(value, str) else value
    vector = torch.as_tensor(value, dtype=torch.float64, device=device)
    if vector.dim() and len(vector) != len(column_names):
        raise ValueError(
            f"{name} must be one number, or one for each of the {len(column_names)} columns of x "
            f"(got {len(vector)})"
        )
    return vector.expand(len(column_names))


def _order_by_column(
    name: str, mapping: Mapping[Any, float], column_names: Sequence[Any]
) -> list[float]:
    """Return the values of ``mapping``, keyed by column name or index, in column order.

    An omitted column raises unless ``mapping`` has the key ``...``: an implicit default could
    silently exempt it from ε.
    """
    for keys in column_names, range(len(column_names)):
        if all(key in mapping for key in keys):
            return [mapping[key] for key in keys]
        if ... in mapping and mapping.keys() <= {..., *keys}:
            return [mapping.get(key, mapping[...]) for key in keys]
    if ... in mapping:
        unknown_keys = [key for key in mapping if key is not ... and key not in column_names]
        raise ValueError(
            f"{name} names {format_list('column', unknown_keys)}, which x does not have: use only "
            "names in data.feature_names, or only indices "
            f"(got {format_list('column', column_names)} in x)"
        )
    omitted_columns = [column for column in column_names if column not in mapping]
    raise ValueError(
        f"{name} has no entry for {format_list('column', omitted_columns)}: pass one for every "
        "column of x, by its name in data.feature_names or by its index, or set a default under "
        f"the key ... (got {format_list('key', list(mapping))})"
    )
