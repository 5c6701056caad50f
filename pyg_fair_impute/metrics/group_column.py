"""Detection and flipping of the columns of ``x`` that encode a node's group."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from pyg_fair_impute.data import Features, Sens, has_groups, read_groups

Column = int | str | Sequence[int | str]

# With fewer known entries than this, a partly imputed column can match the groups by chance.
_MIN_KNOWN_ENTRIES = 30
# A column encodes the group if the two means differ by this times the sum of the groups' stds.
_MIN_SEPARATION = 3


def find_group_columns(features: Features, sens: Sens, unknown_group: Any) -> list[int]:
    """Return the columns whose known entries are constant within each of exactly two groups.

    ``GraphRegularization`` smooths known entries, so nearly constant ones are the fallback.
    """
    groups = read_groups(features.nodes, sens, unknown_group)
    if groups.count != 2:
        return []
    x = features.x.detach()
    known = ~features.missing
    known_by_group = [known & (groups.index == group)[:, None] for group in (0, 1)]
    low, high = _compute_masked_range(x, known_by_group[0])
    other_low, other_high = _compute_masked_range(x, known_by_group[1])
    is_group_column = (low == high) & (other_low == other_high) & (low != other_low)
    is_group_column &= known.sum(0) >= min(_MIN_KNOWN_ENTRIES, len(x))
    if not is_group_column.any():
        is_group_column = _detect_separated_columns(x, known_by_group)
    return is_group_column.nonzero()[:, 0].tolist()


def _detect_separated_columns(x: Tensor, known_by_group: list[Tensor]) -> Tensor:
    """Return a mask of the columns with more than two values that separate the two groups."""
    values = torch.stack([x.double().where(known, torch.nan) for known in known_by_group])
    means = values.nanmean(1, keepdim=True)
    stds = (values - means).square().nanmean(1).sqrt()
    is_separated = (means[0, 0] - means[1, 0]).abs() > _MIN_SEPARATION * stds.sum(0)
    min_known = torch.minimum(known_by_group[0].sum(0), known_by_group[1].sum(0))
    low, high = _compute_masked_range(x, known_by_group[0] | known_by_group[1])
    has_interior_value = ((values > low) & (values < high)).flatten(0, 1).any(0)
    return is_separated & (2 * min_known >= _MIN_KNOWN_ENTRIES) & has_interior_value


def resolve_group_columns(
    features: Features, sens_column: Column, sens: Sens, unknown_group: Any
) -> list[int]:
    """Return the indices of ``sens_column``. Each must have two values, or encode the group."""
    num_columns = features.num_columns
    names = features.nodes.get_column_names(num_columns)
    is_sequence = isinstance(sens_column, list | tuple) and len(sens_column) > 0
    keys: Any = sens_column if is_sequence else [sens_column]
    columns = []
    for key in keys:
        if isinstance(key, Integral) and -num_columns <= int(key) < num_columns:
            column = int(key) % num_columns
        elif isinstance(key, str) and key in names:
            column = names.index(key)
        else:
            raise ValueError(
                f"sens_column must be one of the {num_columns} columns of x: give its index, or "
                f"its name in data.feature_names (got {key!r})"
            )
        num_values = len(features.x[~features.missing[:, column], column].unique())
        if num_values != 2 and not (
            has_groups(features.nodes, sens)
            and column in find_group_columns(features, sens, unknown_group)
        ):
            raise ValueError(
                f"Only a column with two values can be flipped: name the one that holds the "
                f"group (got {num_values} in column {names[column]!r})"
            )
        columns.append(column)
    return columns


def flip_columns(x: Tensor, columns: Sequence[int], missing: Tensor | None = None) -> Tensor:
    """Return a copy of ``x`` with the two values of each of ``columns`` swapped.

    Imputed entries are reflected about the midpoint of the two known values.
    """
    index = list(columns)
    values = x[:, index]
    known = torch.ones_like(values, dtype=torch.bool) if missing is None else ~missing[:, index]
    low, high = _compute_masked_range(values, known)
    flipped = x.clone()
    flipped[:, index] = torch.where(values == high, low, high - (values - low))
    return flipped


def _compute_masked_range(x: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Compute each column's minimum and maximum over the entries of ``mask``."""
    return x.where(mask, torch.inf).amin(0), x.where(mask, -torch.inf).amax(0)
