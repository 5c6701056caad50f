"""Conversion of pandas tables to a graph."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_fair_impute.data import get_node_sets
from pyg_fair_impute.data.categorical_spans import write_categorical_spans
from pyg_fair_impute.data.column_types import ColumnType, to_numbers, write_column_types
from pyg_fair_impute.data.nodes import format_list
from pyg_fair_impute.names import FeatureNames, Labels, to_builtin_label

# Attribute names that have a special meaning in PyG or in this package.
_RESERVED_ATTRIBUTES = {
    "categorical",
    "column_types",
    "group_columns",
    "feature_names",
    "id_column",
    "missing_mask",
    "node_ids",
    "adj",
    "adj_t",
    "ptr",
}


def from_frames(
    nodes: pd.DataFrame,
    edges: pd.DataFrame | None = None,
    *,
    node_id: Hashable | None = None,
    features: Sequence[Hashable] | None = None,
    sens: Hashable | Sequence[str] | None = None,
    label: Hashable | None = None,
    source: Hashable = "source",
    target: Hashable = "target",
    weight: Hashable | None = None,
    dtype: torch.dtype = torch.float64,
) -> Data:
    """Build a graph from a table of nodes and, optionally, a table of edges.

    NaN, ``None`` and ``pd.NA`` become NaN in ``x``, which the imputers treat as missing. The graph
    stores the ids as ``node_ids``, the column names as ``feature_names``, and the groups, so that
    errors and the audit use them. Ids and groups that are text become codes, with their labels in
    ``node_ids_labels`` or ``sens_labels``.

    A feature that is text, ``Categorical`` or boolean becomes one column of codes, and is marked
    as by :class:`MarkCategorical`. Dates and durations become days.

    Text that looks like an id raises ``ValueError``: that is, 20 values or more, of which 90% are
    distinct. So does text that is numeric except for a few values such as ``?``. Make either a
    ``pd.Categorical`` if it does hold categories. A duplicate id and an edge to an unknown id raise
    too.

    Codes follow the order of the labels as text. Options such as ``unknown_group`` take the labels.
    If you replace ``data.sens`` with other codes, delete ``data.sens_labels``. The names are
    preserved by ``subgraph``, by ``Batch``, and by saving ``data.to_dict()`` for
    ``torch.load(weights_only=True)`` once this package is imported.

    Args:
        nodes: One row for each node.
        edges: One row for each edge; its direction is preserved. Without it the graph has no
            ``edge_index``, and :class:`SimilarityGraph` can build one.
        node_id: The column with the ids. By default they are the index.
        features: The columns of ``x``. By default, all but ``node_id``, ``sens`` and ``label``.
        sens: The column with the groups, stored as ``data.sens``. Several columns are stored under
            their own names, for an imputer's ``sens=("sex", "region")``.
        label: A column of numbers, stored as ``data.y``.
        source: The column of ``edges`` with the id of the source node.
        target: The column of ``edges`` with the id of the target node.
        weight: The column of ``edges`` to store as ``edge_weight``.
        dtype: The dtype of ``x`` and the weights. The default preserves a table's values; most
            models expect ``torch.float32``.

    Example:
        >>> nodes = pd.DataFrame({"age": [20, None, 40]}, index=["ann", "bo", "cy"])
        >>> edges = pd.DataFrame({"source": ["ann", "bo"], "target": ["bo", "cy"]})
        >>> from_frames(nodes, edges).edge_index.tolist()
        [[0, 1], [1, 2]]
    """
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise ValueError(f"dtype must be a floating torch dtype, to hold NaN (got {dtype!r})")
    nodes = index_by_node_id(nodes, node_id)
    group_columns = _map_group_columns(sens)
    if features is None:
        excluded_columns = (node_id, label, *group_columns.values())
        features = [name for name in nodes if name not in excluded_columns]
    features = _to_list(features)
    if not features:
        raise ValueError(
            "The node table has no feature column: add one, or pass it in features= "
            f"(got {format_list('column', list(nodes))})"
        )
    data = _encode_features([_get_column(nodes, name, "features") for name in features], dtype)
    data.update(_encode_node_attribute("node_ids", nodes.index))
    if node_id is not None:
        data.id_column = to_builtin_label(node_id)
    for key, name in group_columns.items():
        data.update(_encode_node_attribute(key, _get_column(nodes, name, "sens")))
    if len(group_columns) > 1:
        data.group_columns = FeatureNames(group_columns)
    if label is not None:
        data.y = _encode_labels(_get_column(nodes, label, "label"), dtype)
    if edges is not None:
        _check_table(edges, "edges")
        endpoints = _get_column(edges, source, "source"), _get_column(edges, target, "target")
        node_indices = [_find_node_indices(column, nodes.index) for column in endpoints]
        data.edge_index = torch.from_numpy(np.stack(node_indices))
        if weight is not None:
            weight_column = _get_column(edges, weight, "weight")
            weights = to_numbers(weight_column, "correct it, or omit weight=")
            data.edge_weight = torch.from_numpy(weights).to(dtype)
    return data


def _encode_features(columns: list[pd.Series], dtype: torch.dtype) -> Data:
    """Return a ``Data`` with ``x``, and the names, types and categorical spans of its columns."""
    column_types = [ColumnType.from_series(column) for column in columns]
    x = torch.empty(len(columns[0]), len(columns), dtype=dtype)
    categorical_spans = []
    for index, (column, column_type) in enumerate(zip(columns, column_types, strict=True)):
        if len(column_type.labels) > 2 / torch.finfo(dtype).eps:
            raise ValueError(
                f"The column {column.name!r} has too many categories for {dtype} to represent "
                f"their codes: pass a wider dtype= (got {len(column_type.labels):,})"
            )
        x[:, index] = torch.from_numpy(column_type.encode_column(column))
        if column_type.kind == "category":
            categorical_spans.append(slice(index, index + 1))
    names = FeatureNames(to_builtin_label(column.name) for column in columns)
    data = Data(x=x, feature_names=names)
    (nodes,) = get_node_sets(data)
    write_column_types(nodes, column_types)
    if categorical_spans:
        write_categorical_spans(nodes, categorical_spans, len(columns))
    return data


def _check_table(table: Any, parameter_name: str) -> None:
    if not isinstance(table, pd.DataFrame):
        raise ValueError(
            f"{parameter_name} must be a pandas DataFrame: wrap or convert it "
            f"(got {type(table).__name__})"
        )
    if not table.columns.is_unique:
        duplicates = table.columns[table.columns.duplicated()].unique().tolist()
        raise ValueError(
            f"The column names of {parameter_name} must be unique: rename or drop the duplicates "
            f"(got {format_list('name', duplicates)} more than once)"
        )


def _get_column(table: pd.DataFrame, name: Hashable, parameter_name: str) -> pd.Series:
    if not isinstance(name, Hashable) or name not in table.columns:
        raise ValueError(
            f"The table has no column {name!r}: pass an existing column in {parameter_name}= "
            f"(got {format_list('column', list(table))})"
        )
    return table[name]


def index_by_node_id(nodes: pd.DataFrame, node_id: Hashable | None) -> pd.DataFrame:
    """Return ``nodes`` indexed by its ids. Raise if an id is missing or duplicated."""
    _check_table(nodes, "nodes")
    ids = nodes.index if node_id is None else pd.Index(_get_column(nodes, node_id, "node_id"))
    ids = ids.to_flat_index()
    location = "the index" if node_id is None else f"the column {node_id!r}"
    if ids.hasnans:
        rows = np.flatnonzero(ids.isna()).tolist()
        raise ValueError(
            f"Every node needs an id in {location}: add them or drop those rows "
            f"(got none in {format_list('row', rows)}, counting from 0)"
        )
    if not ids.is_unique:
        duplicates = ids[ids.duplicated()].unique().tolist()
        raise ValueError(
            f"Every node needs a unique id in {location}: drop or merge the duplicate rows, or "
            f"pass another column in node_id= (got {format_list('id', duplicates)} more than once)"
        )
    return nodes.set_axis(ids)


def _find_node_indices(endpoints: pd.Series, ids: pd.Index) -> np.ndarray:
    """Return the index in ``ids`` of each of the ``endpoints``. Raise for an unknown id."""
    indices = ids.get_indexer(endpoints).astype(np.int64)
    if (indices < 0).any():
        unknown_ids = endpoints[indices < 0].drop_duplicates().tolist()
        raise ValueError(
            f"The edge column {endpoints.name!r} has {format_list('id', unknown_ids)}, which the "
            "node table lacks: add those nodes, drop those edges, or pass the node id column in "
            f"node_id= (got node {format_list('id', ids.tolist())})"
        )
    return indices


def _encode_labels(column: pd.Series, dtype: torch.dtype) -> Tensor:
    """Return ``data.y``: int64 for integer or boolean classes, and otherwise ``dtype``."""
    labels = torch.from_numpy(to_numbers(column, "encode its classes, such as with pd.factorize"))
    is_class = pd.api.types.infer_dtype(column.tolist(), skipna=False) in ("integer", "boolean")
    return labels.long() if is_class else labels.to(dtype)


def _map_group_columns(sens: Any) -> dict[str, Hashable]:
    """Return the group columns in ``sens``, keyed by the attribute that stores each."""
    names: list[Any] = [] if sens is None else _to_list(sens)
    if len(names) == 1:
        return {"sens": names[0]}
    for name in names:
        if (
            not isinstance(name, str)
            or name in _RESERVED_ATTRIBUTES
            or name.startswith("_")
            or hasattr(Data, name)
        ):
            raise ValueError(
                "Several group columns are stored under their column names, which must be unused "
                f"attribute names of a Data: rename the column (got {name!r})"
            )
    return {name: name for name in names}


def _encode_node_attribute(key: str, values: pd.Series | pd.Index) -> dict[str, Any]:
    """Return the attributes that store ``values`` in a tensor, which PyG's loaders can index.

    Numbers keep their values. Anything else becomes codes, with their labels in ``<key>_labels``.
    """
    if values.dtype == np.int64:
        return {key: torch.tensor(values.to_numpy())}
    builtin_values = [to_builtin_label(value) for value in values.tolist()]
    value_types = set(map(type, builtin_values))
    if value_types <= {int} and all(abs(value) < 2**63 for value in builtin_values):
        return {key: torch.tensor(builtin_values, dtype=torch.long)}
    if value_types in ({bool}, {float}):
        return {key: torch.from_numpy(np.array(builtin_values))}
    codes, labels = pd.factorize(to_object_index(builtin_values), use_na_sentinel=False)
    # Sorting the labels makes a group's code independent of the row order.
    sort_keys = [(pd.isna(label), str(label)) for label in labels]
    order = sorted(range(len(labels)), key=sort_keys.__getitem__)
    sorted_labels = Labels(labels[order].tolist())
    return {key: torch.from_numpy(np.argsort(order)[codes]), f"{key}_labels": sorted_labels}


def _to_list(names: Any) -> list[Hashable]:
    return list(names) if pd.api.types.is_list_like(names) else [names]


def to_object_index(values: Iterable[Any]) -> pd.Index:
    """Return ``values`` as an object ``Index``, without converting tuples to a ``MultiIndex``."""
    return pd.Index(list(values), dtype=object, tupleize_cols=False)
