from dataclasses import dataclass

import numpy as np
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import BaseTransform

from pyg_fair_impute.data import Features, get_node_sets, read_features
from pyg_fair_impute.data.categorical_spans import set_graph_attribute, write_categorical_spans
from pyg_fair_impute.data.column_types import ColumnType, read_column_types, write_column_types
from pyg_fair_impute.data.nodes import check_attr
from pyg_fair_impute.names import FeatureNames


@dataclass(kw_only=True, eq=False)
class OneHot(BaseTransform):
    """Transform that expands each marked column of codes to a one-hot block, as a model requires.

    A column from :func:`from_frames` gets one column for each category of its table, so every
    subgraph gets the same ones. Any other gets one for each value in ``x``. A column of only 0 and
    1 is unchanged. ``feature_names``, ``categorical`` and ``missing_mask`` are updated to match.

    Apply it before you split a graph, so that the subgraphs get the same columns.

    Args:
        attr: The node attribute to process instead of ``x``.

    Example:
        >>> import pandas as pd
        >>> from pyg_fair_impute import from_frames
        >>> data = OneHot()(from_frames(pd.DataFrame({"job": ["cook", "vet", "clerk"]})))
        >>> list(data.feature_names), data.x[0].tolist()
        (['job=clerk', 'job=cook', 'job=vet'], [0.0, 1.0, 0.0])
    """

    attr: str = "x"

    def __post_init__(self) -> None:
        check_attr(self.attr)

    @torch.compiler.disable
    def forward[Graph: (Data, HeteroData)](self, data: Graph) -> Graph:
        all_features = [read_features(nodes) for nodes in get_node_sets(data, self.attr)]
        for features in all_features:
            if labels_by_column := find_code_columns(features):
                _expand_columns(features, labels_by_column)
        return data


def find_code_columns(features: Features) -> dict[int, dict[float, object]]:
    """Return ``{column index: {code: label}}`` for the columns that ``OneHot`` expands."""
    column_types = read_column_types(features.nodes, features.num_columns)
    labels_by_column = {}
    for span in features.categorical_spans:
        index = span.start
        if span.stop != index + 1:  # It is one-hot already.
            continue
        known_codes = features.x.detach()[~features.missing[:, index], index].unique().tolist()
        labels: dict[float, object] = dict(enumerate(column_types[index].labels))
        labels |= {code: f"{code:.15g}" for code in known_codes if code not in labels}
        if len(labels) > 1 and labels.keys() != {0, 1}:
            labels_by_column[index] = labels
    return labels_by_column


def _expand_columns(features: Features, labels_by_column: dict[int, dict[float, object]]) -> None:
    """Replace the columns in ``labels_by_column`` with one-hot blocks, and update the metadata."""
    nodes = features.nodes
    num_columns = features.num_columns
    block_widths = [
        len(labels_by_column[index]) if index in labels_by_column else 1
        for index in range(num_columns)
    ]
    offsets = np.cumsum([0, *block_widths]).tolist()
    source_columns = np.arange(num_columns).repeat(block_widths).tolist()
    x = features.x[:, source_columns]
    input_types = read_column_types(nodes, num_columns)
    input_names = features.column_names
    names = [input_names[index] for index in source_columns]
    for index, labels in labels_by_column.items():
        block = slice(offsets[index], offsets[index + 1])
        codes = features.x.detach()[:, index, None]
        # Adding 0 * codes propagates a NaN code to its entire row of the block.
        x[:, block] = (codes == codes.new_tensor([*labels])).to(x.dtype) + 0 * codes
        names[block] = [f"{input_names[index]}={label}" for label in labels.values()]
    spans = [slice(offsets[span.start], offsets[span.stop]) for span in features.categorical_spans]
    write_categorical_spans(nodes, spans, len(source_columns))
    set_graph_attribute(nodes, "feature_names", FeatureNames(names))
    if nodes.get_key("column_types") in nodes.store:
        column_types = [
            ColumnType() if index in labels_by_column else input_types[index]
            for index in source_columns
        ]
        write_column_types(nodes, column_types)
    nodes.store[nodes.attr] = x.to(nodes.input_device, features.dtype)
    if features.has_mask:
        missing = features.missing[:, source_columns]
        nodes.set_node_attribute(nodes.get_key("missing_mask"), missing, split_like=nodes.attr)
