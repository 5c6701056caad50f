"""Conversion of a graph's features back to a pandas table."""

from decimal import Decimal

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data

from pyg_fair_impute.data import NodeSet, get_node_sets, read_features
from pyg_fair_impute.data.column_types import ColumnType, read_column_types
from pyg_fair_impute.data.frames import index_by_node_id, to_object_index
from pyg_fair_impute.data.nodes import format_list
from pyg_fair_impute.names import to_builtin_label


def to_frame(data: Data, nodes: pd.DataFrame | None = None) -> pd.DataFrame:
    """Return the node features as a table. This is the inverse of :func:`from_frames`.

    Each column is returned in its original dtype. One whose known values are all integers gets
    integers, and dates get the resolution of the known ones, such as days or seconds. They are
    rounded so that each group's sum is preserved, to within half a step.

    Rounding each to the nearest would turn a 0/1 column with estimates of 0.3 into zeros. So those
    with the largest remainders are rounded up, and a gap can exceed ε by half a step over the size
    of each of its two groups. The unrounded values in ``data.x`` have the lower error. Call it
    before you scale ``x``.

    Args:
        data: A graph, usually an imputer's result.
        nodes: The table that the graph was built from. The result is then a copy of it with the
            missing cells filled: its rows (those still in the graph), index and other columns, in
            order. Known values come from the table, so they are exact whatever the dtype of ``x``,
            unless a transform has changed them. Without ``nodes``, the result is ``x`` with the
            graph's ids and column names.

    Example:
        >>> from pyg_fair_impute import GlobalMean, from_frames
        >>> nodes = pd.DataFrame({"job": ["cook", None, "cook"], "age": [20, None, 40]})
        >>> to_frame(GlobalMean()(from_frames(nodes)), nodes)
            job   age
        0  cook  20.0
        1  cook  30.0
        2  cook  40.0
    """
    if not isinstance(data, Data):
        raise ValueError(
            "to_frame takes a Data: for a HeteroData, pass Data(**data[node_type]) "
            f"(got {type(data).__name__})"
        )
    if isinstance(data, Batch):
        return pd.concat([to_frame(graph, nodes) for graph in data.to_data_list()])
    (node_set,) = get_node_sets(data)
    features = read_features(node_set)
    x = features.x.detach().cpu()
    group_index = _compute_group_index(node_set)
    names = features.column_names
    column_types = read_column_types(node_set, features.num_columns)
    ids = node_set.to_node_list(
        node_set.get_node_attribute("node_ids") if "node_ids" in data else range(len(x))
    )
    id_column = getattr(data, "id_column", None)
    if nodes is None:
        index = pd.Index(ids, name=id_column, tupleize_cols=False)
        if "column_types" not in data:
            return pd.DataFrame(x.numpy(), index, names, copy=True)
        columns = [
            _decode_column(name, column_type, values, group_index)
            for name, column_type, values in zip(names, column_types, x.T, strict=True)
        ]
        return pd.concat(columns, axis=1).set_axis(index).set_axis(names, axis=1)

    table_ids = to_object_index(map(to_builtin_label, index_by_node_id(nodes, id_column).index))
    row_indices = table_ids.get_indexer(to_object_index(ids))
    table_keys = {to_builtin_label(key): key for key in nodes}
    absent_columns = [name for name in names if name not in table_keys]
    if absent_columns or (row_indices < 0).any():
        absent = (
            format_list("column", absent_columns)
            if absent_columns
            else node_set.format_nodes(torch.tensor(row_indices < 0))
        )
        raise ValueError(
            f"The table lacks the graph's {absent}: pass the table that was passed to from_frames"
        )
    order = row_indices.argsort()
    filled = nodes.iloc[row_indices[order]].copy()
    for name, column_type, values in zip(names, column_types, x[order].T, strict=True):
        key = table_keys[name]
        column = filled[key]
        original = torch.from_numpy(column_type.encode_column(column)).to(features.dtype)
        changed_mask = ((values != original) & ~(values.isnan() & original.isnan())).numpy()
        if changed_mask.any():
            new_values = _decode_column(
                name, column_type, values[changed_mask], group_index[order][changed_mask]
            )
            filled[key] = insert_filled_values(
                column, changed_mask, new_values, column_type, nodes[key]
            )
    return filled


def _compute_group_index(nodes: NodeSet) -> np.ndarray:
    """Return each node's group index. Unlike ``read_groups``, this accepts any values as groups."""
    keys = [key for key in nodes.store.get("group_columns", ["sens"]) if key in nodes.store]
    group_index = np.zeros(nodes.num_nodes, np.int64)
    if "column_types" not in nodes.store:  # No column is rounded.
        return group_index
    for key in keys:
        codes = pd.factorize(to_object_index(map(str, nodes.to_node_list(nodes.store[key]))))[0]
        group_index = pd.factorize(group_index * len(group_index) + codes)[0]
    return group_index


def _decode_column(
    name: object, column_type: ColumnType, values: Tensor, group_index: np.ndarray
) -> pd.Series:
    """Decode ``values``, and add the column's ``name`` to any error."""
    try:
        return column_type.decode_values(values.double().numpy(), group_index)
    except ValueError as error:
        raise ValueError(f"The column {name!r} of x {error}") from None


def insert_filled_values(
    column: pd.Series,
    changed_mask: np.ndarray,
    new_values: pd.Series,
    column_type: ColumnType,
    source_column: pd.Series,
) -> pd.Series:
    """Return ``column`` with ``new_values`` at ``changed_mask``, in its dtype if that holds them.

    ``source_column`` is the column before any row selection. It supplies the original objects for
    category labels that ``to_builtin_label`` converted.
    """
    is_numeric = column_type.kind in ("number", "whole")
    if changed_mask.all() and column.dtype.kind == "f" and not is_numeric:
        return new_values.set_axis(column.index)  # pandas gives an all-null column a float dtype.
    if column_type.kind == "category":
        is_categorical = isinstance(source_column.dtype, pd.CategoricalDtype)
        originals = (
            source_column.cat.categories if is_categorical else source_column.dropna().unique()
        )
        original_by_label = {to_builtin_label(original): original for original in originals}
        codes, labels = pd.factorize(new_values)
        if is_categorical:  # A fitted imputer may return categories that this table lacks.
            new_labels = [label for label in labels if label not in original_by_label]
            column = column.cat.add_categories(new_labels)
        objects = [original_by_label.get(label, label) for label in labels]
        new_values = pd.Series([*objects, None], dtype=object).iloc[codes]  # A null has code -1.
        needs_object_dtype = column.dtype == bool and new_values.hasnans
        new_values = new_values.astype(object if needs_object_dtype else column.dtype)
    elif pd.api.types.infer_dtype(column) == "decimal":
        new_values = new_values.map(lambda value: Decimal(f"{value:.15g}"))
    elif column.dtype.kind == "f":
        new_values = new_values.astype(column.dtype)
    unchanged_values = column[~changed_mask]
    combined = pd.concat([unchanged_values, new_values]) if len(unchanged_values) else new_values
    row_indices = np.concatenate([np.flatnonzero(~changed_mask), np.flatnonzero(changed_mask)])
    return combined.iloc[row_indices.argsort()].set_axis(column.index)
