"""Recording the columns of a fit, and validating and converting those of new nodes."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pyg_fair_impute.core.state import StateKey
from pyg_fair_impute.data.categorical_spans import read_categorical_spans, write_categorical_spans
from pyg_fair_impute.data.column_types import ColumnType, read_column_types, write_column_types
from pyg_fair_impute.data.nodes import NodeSet, format_list
from pyg_fair_impute.names import ColumnTypes, to_builtin_label


class ColumnSchema(NamedTuple):
    """The columns of a fit. ``column_types`` has the fields of each ``ColumnType``, if any."""

    names: list[Any]
    categorical_spans: list[slice]
    column_types: list[dict[str, Any]] | None


COLUMN_SCHEMA = StateKey[ColumnSchema]("schema of the columns")


def record_column_schema(nodes: NodeSet) -> None:
    """Store the names, categorical spans and types of the columns in the state of a fit."""
    column_count = _count_columns(nodes)
    if column_count is None:
        return
    type_fields = None
    if nodes.get_graph_attribute("column_types", ColumnTypes):
        column_types = read_column_types(nodes, column_count)
        type_fields = [dict(vars(column_type)) for column_type in column_types]
    names = [to_builtin_label(name) for name in nodes.get_column_names(column_count)]
    schema = ColumnSchema(names, read_categorical_spans(nodes, column_count), type_fields)
    nodes.state.record_value(COLUMN_SCHEMA, lambda: schema)


def conform_columns(nodes: NodeSet) -> None:
    """Give ``nodes`` the fit's categorical spans and category codes. Raise for other columns."""
    schema = nodes.state.get_value(COLUMN_SCHEMA)
    column_count = _count_columns(nodes)
    if column_count is None:
        return
    names = nodes.get_column_names(column_count)
    if not _matches_names(names, schema.names):
        raise ValueError(
            f"{nodes.description} must have the {len(schema.names)} columns of the fit, in their "
            f"order: select the {format_list('column', schema.names)} "
            f"(got {column_count}: {format_list('column', names)})"
        )

    spans = read_categorical_spans(nodes, column_count)
    mismatched_names = [names[span.start] for span in spans if span not in schema.categorical_spans]
    if mismatched_names:
        raise ValueError(
            f"The fit did not read the {format_list('column', mismatched_names)}"
            f"{nodes.format_location()} as categories in this way: convert it to numbers, or mark "
            "it in the same way and fit again"
        )
    if spans != schema.categorical_spans:
        write_categorical_spans(nodes, schema.categorical_spans, column_count)

    column_types = nodes.get_graph_attribute("column_types", ColumnTypes)
    if column_types and schema.column_types and column_types.columns != schema.column_types:
        fitted_types = [ColumnType(**fields) for fields in schema.column_types]
        _convert_to_fitted_types(nodes, fitted_types, names)


def add_labels(column_type: ColumnType, labels: list[Any]) -> ColumnType:
    """Return ``column_type`` with the ``labels`` that it lacks appended to its own."""
    return replace(column_type, labels=tuple(dict.fromkeys([*column_type.labels, *labels])))


def _count_columns(nodes: NodeSet) -> int | None:
    """Return the number of columns, or None if ``x`` is not a tensor of 1 or 2 dimensions."""
    x = nodes.store[nodes.attr]
    if not isinstance(x, Tensor) or x.dim() not in (1, 2):
        return None
    return x.shape[1:].numel()


def _matches_names(names: list[Any], fitted_names: list[Any]) -> bool:
    """Return whether the columns are the fit's. If either side is unnamed, compare only counts."""
    if len(names) != len(fitted_names):
        return False
    indices = list(range(len(names)))
    if names == indices or fitted_names == indices:
        return True
    return names == fitted_names or [to_builtin_label(name) for name in names] == fitted_names


def _convert_to_fitted_types(
    nodes: NodeSet, fitted_types: list[ColumnType], names: list[Any]
) -> None:
    """Re-encode ``x`` and its ``column_types`` to agree with ``fitted_types``.

    They can differ because ``from_frames`` assigns codes only to the categories in its input, and
    infers a numeric type for an empty column.
    """
    input_x = nodes.store[nodes.attr]
    x = input_x.clone().view(len(input_x), len(fitted_types))
    column_types = read_column_types(nodes, len(fitted_types))
    for column, (input_type, fitted_type) in enumerate(
        zip(column_types, fitted_types, strict=True)
    ):
        known = ~x[:, column].isnan()
        is_temporal = input_type.step or fitted_type.step
        if known.any() and input_type.kind != fitted_type.kind and is_temporal:
            raise ValueError(
                f"The column {names[column]!r} must have the type that it had in the fit: convert "
                "it, for example with pd.to_datetime "
                f"(got the dtype {input_type.dtype}, not {fitted_type.dtype})"
            )
        if fitted_type.kind == "category" and input_type != fitted_type:
            values, value_index = x[known, column].unique(return_inverse=True)
            labels = values.tolist()
            if input_type.labels:
                labels = [input_type.labels[int(code)] for code in labels]
            column_types[column] = add_labels(fitted_type, labels)
            code_by_label = {label: code for code, label in enumerate(column_types[column].labels)}
            x[known, column] = x.new_tensor([code_by_label[label] for label in labels])[value_index]
        elif (
            not known.any()
            or fitted_type.kind == "number"
            or _has_finer_step(fitted_type, input_type)
        ):
            column_types[column] = fitted_type
    nodes.store[nodes.attr] = x.view_as(input_x)
    write_column_types(nodes, column_types)


def _has_finer_step(first: ColumnType, second: ColumnType) -> bool:
    """Return whether ``first`` is a date or duration with a smaller time unit than ``second``."""
    if not first.step:
        return False
    return np.timedelta64(1, first.step) < np.timedelta64(1, second.step)  # type: ignore[call-overload]
