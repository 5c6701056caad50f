from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise
from typing import Any

import pandas as pd
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import BaseTransform

from pyg_fair_impute.data import checks, get_node_sets, read_features
from pyg_fair_impute.data.categorical_spans import write_categorical_spans
from pyg_fair_impute.data.nodes import check_attr, format_list


@dataclass(eq=False)
class MarkCategorical(BaseTransform):
    """Transform that marks columns of ``x`` as categorical, so that they are never averaged.

    Every imputer then fills such a column with one of its categories, and ε bounds the gap in each
    category's relative frequency. The marks are added to any earlier ones in ``data.categorical``.

    - Without ε a node gets its most likely category, and a tie goes to the more frequent one. A
      block gets exactly one 1. A row of a block that has only some entries missing keeps its known
      zeros. An all-zero row raises, since it could be a missing value or a dropped category.
    - ε is a fraction of a group, whatever ``epsilon_unit`` is, and a block takes the smallest ε of
      its columns. Every ``projection`` treats categories alike, ``bounds`` and ``max_shift`` do not
      apply, and a marked column has no gradient.
    - The marks are preserved by ``subgraph``, ``Batch``, loaders, saving and appending columns. If
      you remove or reorder columns, delete the marks and set them again.
    - A column may have 20,000 categories. A node keeps its 16 highest scores, so only the time
      grows with nodes × categories.
    - Masks, similarity, the metrics and the audit count a block as one column. Matching also keeps
      an unmarked block valid, if it sums to 1 in every known row and is only ever missing entirely.

    Args:
        columns: Each entry is a column of codes, by index or name, or else a range or list of
            adjacent columns that form one one-hot block.
        node_type: The node type to mark, if several in a ``HeteroData`` have ``x``.
        attr: The node attribute to process instead of ``x``.

    Example:
        >>> from pyg_fair_impute import GlobalMean
        >>> nan = float("nan")
        >>> x = torch.tensor([[101, 1, 0], [340, 0, 1], [340, 0, 1], [nan, nan, nan]])
        >>> GlobalMean()(MarkCategorical([0, range(1, 3)])(Data(x=x))).x[-1]
        tensor([340.,   0.,   1.])
    """

    columns: Sequence[Any]
    _: KW_ONLY
    node_type: str | None = None
    attr: str = "x"

    def __post_init__(self) -> None:
        check_attr(self.attr)
        self.columns = [
            _to_list(entry) if pd.api.types.is_list_like(entry) else entry
            for entry in _to_list(self.columns)
        ]

    @torch.compiler.disable
    def forward[Graph: (Data, HeteroData)](self, data: Graph) -> Graph:
        node_sets = get_node_sets(data, self.attr)
        matching_sets = [nodes for nodes in node_sets if self.node_type in (None, nodes.node_type)]
        if len(matching_sets) != 1:
            node_types = [nodes.node_type for nodes in node_sets]
            raise ValueError(
                f"Pass one node type that has {self.attr} in node_type= (got {self.node_type!r}, "
                f"and {format_list('type', node_types)})"
            )
        (nodes,) = matching_sets
        features = read_features(nodes)
        new_spans = {_resolve_span(entry, features.column_names) for entry in self.columns}
        existing_spans = {(span.start, span.stop) for span in features.categorical_spans}
        # from_frames marks each column of a boolean block separately, and a block replaces those.
        replaced_spans = {(index, index + 1) for span in new_spans for index in range(*span)}
        spans = [slice(*span) for span in sorted(new_spans | (existing_spans - replaced_spans))]
        for first, second in pairwise(spans):
            if second.start < first.stop:
                raise ValueError(
                    "A column can belong to one mark only: correct columns=, or delete the earlier "
                    f"marks in data.categorical (got {features.format_span(first)}, and "
                    f"{features.format_span(second)})"
                )
        write_categorical_spans(nodes, spans, features.num_columns)
        return data


def _to_list(value: Any) -> list[Any]:
    """Convert ``value`` to a list of builtin values. A scalar becomes a list of one."""
    value = checks.to_builtin(value)
    return list(map(checks.to_builtin, value)) if pd.api.types.is_list_like(value) else [value]


def _resolve_span(entry: Any, column_names: list[Any]) -> tuple[int, int]:
    """Return the (start, stop) indices of one entry of ``columns``."""
    indices = sorted(_resolve_column_index(column, column_names) for column in _to_list(entry))
    if not indices or indices != list(range(indices[0], indices[0] + len(indices))):
        raise ValueError(
            "The columns of a one-hot block must be adjacent: reorder x, or list columns of codes "
            f"separately (got {format_list('column', indices)})"
        )
    return indices[0], indices[-1] + 1


def _resolve_column_index(column: Any, column_names: list[Any]) -> int:
    """Return the non-negative index of ``column``, which is an index or a name."""
    num_columns = len(column_names)
    if type(column) is int and -num_columns <= column < num_columns:
        return column % num_columns
    if isinstance(column, bool) or column not in column_names:
        raise ValueError(
            f"x has no column {column!r}: pass a name in data.feature_names, or an index below "
            f"{num_columns} (got {format_list('column', column_names)})"
        )
    return column_names.index(column)
