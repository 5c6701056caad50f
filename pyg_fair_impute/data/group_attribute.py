"""Validating one node attribute of group labels, and encoding it as integers."""

from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyg_fair_impute.data.checks import to_builtin
from pyg_fair_impute.data.nodes import NodeSet


def read_group_attribute(nodes: NodeSet, name: str, unknown_group: Any) -> tuple[Tensor, list[Any]]:
    """Return each node's index [N] into the sorted labels of the attribute ``name``, and those.

    A node whose value is ``unknown_group`` has the index ``len(labels)``.
    """
    attribute = nodes.get_node_attribute(name)
    if attribute is None:
        raise ValueError(
            f"The graph has no groups{nodes.format_location()}: set data.{name} to one group per "
            "node, or name their attribute with sens= "
            f"(got the attributes {sorted(nodes.store.keys())})"
        )
    codes, values = _factorize_values(_to_node_vector(nodes, name, attribute))
    codes = codes.to(nodes.device)

    def reject_values(is_invalid: list[bool], cause: str, remedy: str) -> None:
        if any(is_invalid):
            location = nodes.locate_nodes(torch.tensor(is_invalid, device=nodes.device)[codes])
            raise ValueError(f"{name!r} has {cause} at {location}: {remedy}")

    nan_is_unknown = _is_nan(unknown_group)
    is_unknown = [value == unknown_group or (nan_is_unknown and _is_nan(value)) for value in values]
    # Only floats can be invalid. Other values are replaced by one that passes both checks.
    float_values = [
        value if isinstance(value, float) and not is_unknown[code] else 0.0
        for code, value in enumerate(values)
    ]
    reject_values(
        [_is_nan(value) for value in float_values],
        "NaN",
        "give those nodes a group, or pass unknown_group=float('nan') to leave them out",
    )
    reject_values(
        [not value.is_integer() for value in float_values],
        "fractional values",
        "bin a continuous attribute into groups first, with torch.bucketize for example",
    )

    group_codes = [code for code in range(len(values)) if not is_unknown[code]]
    group_codes.sort(key=lambda code: _get_sort_key(values[code]))
    if group_codes != list(range(len(values))):
        rank = torch.full((len(values),), len(group_codes), device=nodes.device)
        rank[group_codes] = torch.arange(len(group_codes), device=nodes.device)
        codes = rank[codes]
    labels = [values[code] for code in group_codes]
    return codes, [int(label) if isinstance(label, float) else label for label in labels]


def _to_node_vector(nodes: NodeSet, name: str, attribute: Any) -> Tensor | np.ndarray:
    """Convert ``attribute`` to a vector [N]. Raise unless it has one value for each node."""
    values: Tensor | np.ndarray
    if isinstance(attribute, Tensor):
        values = attribute.detach().to(nodes.device)
    elif isinstance(attribute, np.ndarray) and attribute.dtype == object:
        values = attribute
    elif isinstance(attribute, str | Real):
        values = np.array(attribute)
    else:
        values = np.array(nodes.to_node_list(attribute), dtype=object)
    if tuple(values.shape) not in ((nodes.num_nodes,), (nodes.num_nodes, 1)):
        raise ValueError(
            f"{name!r}{nodes.format_location()} must hold one group for each of the "
            f"{nodes.num_nodes} nodes: take the argmax of a one-hot encoding, or pass several "
            f"attributes as a tuple in sens= (got the shape {list(values.shape)})"
        )
    return values.reshape(-1)


def _factorize_values(values: Tensor | np.ndarray) -> tuple[Tensor, list[Any]]:
    """Return each element's index into the distinct values, and those. All nulls become one NaN."""
    if isinstance(values, np.ndarray):
        array_codes, uniques = pd.factorize(values, use_na_sentinel=False)
        distinct = [float("nan") if pd.isna(value) else to_builtin(value) for value in uniques]
        return torch.from_numpy(array_codes), distinct
    if values.is_floating_point() and (is_nan := values.isnan()).any():
        valid_codes, distinct = _factorize_values(values[~is_nan])
        codes = valid_codes.new_full(values.shape, len(distinct))
        return codes.masked_scatter_(~is_nan, valid_codes), [*distinct, float("nan")]
    uniques, codes = values.unique(return_inverse=True)
    return codes, uniques.tolist()


def _is_nan(value: Any) -> bool:
    """Return whether ``value``, of any type, is NaN."""
    return value != value


def _get_sort_key(label: Any) -> tuple[bool, Any]:
    """Return a key that sorts numbers first, and other labels by their text."""
    return (False, label) if isinstance(label, Real) else (True, str(label))
