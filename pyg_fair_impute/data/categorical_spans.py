"""Reading and writing ``data.categorical``, which lists the categorical columns of ``x``."""

from collections.abc import Iterable

import torch
from torch_geometric.data import Batch

from pyg_fair_impute.data.batches import get_slices, set_slices
from pyg_fair_impute.data.nodes import NodeSet
from pyg_fair_impute.names import CategoricalColumns


def read_categorical_spans(nodes: NodeSet, num_columns: int) -> list[slice]:
    """Return the categorical column ranges in ascending order. A column of codes has length 1."""
    categorical = nodes.get_graph_attribute("categorical", CategoricalColumns)
    if categorical is None:
        return []
    # A wider x is valid: PyG's transforms append columns, which does not move the spans.
    if num_columns < categorical.num_columns:
        raise ValueError(
            f"{nodes.description} has lost columns since its categories were marked: delete "
            f"data.{nodes.get_key('categorical')}, and mark them again with MarkCategorical (got "
            f"{num_columns} columns of {categorical.num_columns})"
        )
    return [slice(*span) for span in categorical.spans]


def write_categorical_spans(nodes: NodeSet, spans: Iterable[slice], num_columns: int) -> None:
    ranges = sorted((span.start, span.stop) for span in spans)
    set_graph_attribute(nodes, "categorical", CategoricalColumns(ranges, num_columns))


def set_graph_attribute(nodes: NodeSet, key: str, value: object) -> None:
    """Set a graph-level attribute. In a ``Batch``, set it on every graph."""
    key = nodes.get_key(key)
    if not isinstance(nodes.data, Batch):
        nodes.store[key] = value
        return
    nodes.store[key] = [value] * nodes.data.num_graphs
    if get_slices(nodes.data, nodes.node_type):
        set_slices(nodes.data, nodes.node_type, key, torch.arange(nodes.data.num_graphs + 1))
