"""Categorical columns. Their tables are small, and stay on the host."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.core.groups import Groups
from pyg_fair_impute.linalg import Segments, to_numpy

UNKNOWN = -1
# scikit-learn's trees distinguish this many categories, so the rarer ones are merged.
MAX_TREE_CODES = 250


def get_graph_index(graphs: Segments) -> np.ndarray:
    return np.zeros(graphs.num_rows, np.int64) if graphs.index is None else to_numpy(graphs.index)


class CategoryTable(NamedTuple):
    """The ``labels`` and ``frequencies`` of a ``CategoricalFeature``, which a fit stores."""

    labels: np.ndarray
    frequencies: np.ndarray


@dataclass(frozen=True, eq=False)
class CategoricalFeature:
    """One column of codes, or one one-hot block. Each graph numbers its own categories.

    Attributes:
        columns: Its columns in the feature matrix.
        x: The input's values in those columns.
        graph_index: [N], each node's graph.
        codes: [N], from 0 for a graph's most frequent category, or ``UNKNOWN``.
        labels: [graphs, K], what a code stands for: a value, or a column of the block.
        frequencies: [graphs, K], among the known nodes. Zero for a code that a graph does not use.
        missing_entries: The missing mask of a block in which some rows are partly known.
        unseen_labels: [N], the label of a new node whose category the fit never saw, or else NaN.
            Its code is ``UNKNOWN``, and its label is written back unchanged.
    """

    columns: slice
    x: Tensor
    graph_index: np.ndarray
    codes: np.ndarray
    labels: np.ndarray
    frequencies: np.ndarray
    missing_entries: np.ndarray | None = None
    unseen_labels: np.ndarray | None = None

    @classmethod
    def from_labels(
        cls,
        x: Tensor,
        columns: slice,
        node_labels: np.ndarray,
        graphs: Segments,
        fitted_table: CategoryTable | None = None,
    ) -> "CategoricalFeature":
        """Encode ``node_labels`` [N], which are NaN where unknown, by ``fitted_table`` if given."""
        graph_index = get_graph_index(graphs)
        if fitted_table is None:
            codes, table = _encode_by_frequency(node_labels, graph_index, graphs.count)
            return cls(columns, x[:, columns], graph_index, codes, *table)
        codes = _encode_by_table(node_labels, fitted_table.labels[0])
        unseen_labels = np.where(codes == UNKNOWN, node_labels, np.nan)
        return cls(columns, x[:, columns], graph_index, codes, *fitted_table, None, unseen_labels)

    @property
    def table(self) -> CategoryTable:
        return CategoryTable(self.labels, self.frequencies)

    @property
    def count(self) -> int:
        return self.labels.shape[1]

    @property
    def is_block(self) -> bool:
        return self.x.size(1) > 1

    @cached_property
    def missing(self) -> np.ndarray:
        return self.codes == UNKNOWN

    def select_graphs(self, graph_mask: Tensor, node_mask: Tensor) -> "CategoricalFeature":
        """Return the feature for some graphs of a batch, whose nodes are in ``node_mask``."""
        graphs, rows = to_numpy(graph_mask), to_numpy(node_mask)
        return replace(
            self,
            x=self.x[node_mask],
            graph_index=(graphs.cumsum() - 1)[self.graph_index[rows]],
            codes=self.codes[rows],
            labels=self.labels[graphs],
            frequencies=self.frequencies[graphs],
            missing_entries=None if self.missing_entries is None else self.missing_entries[rows],
        )

    def select_rows(self, rows: np.ndarray, graph_index: np.ndarray) -> "CategoricalFeature":
        """Return the feature for ``rows``, where −1 adds a node of which nothing is known."""
        is_added = rows < 0
        missing_entries, unseen_labels = self.missing_entries, self.unseen_labels
        if missing_entries is not None:
            missing_entries = missing_entries[rows] | is_added[:, None]
        if unseen_labels is not None:
            unseen_labels = np.where(is_added, np.nan, unseen_labels[rows])
        return replace(
            self,
            x=self.x[torch.from_numpy(rows).to(self.x.device)],
            graph_index=graph_index,
            codes=np.where(is_added, UNKNOWN, self.codes[rows]),
            missing_entries=missing_entries,
            unseen_labels=unseen_labels,
        )

    def is_permitted(self, rows: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return whether each of the ``rows`` may take each of its ``codes`` [len(rows), k]."""
        index = self.graph_index[rows, None], codes
        exists = self.frequencies[index] > 0
        if self.missing_entries is None:
            return exists
        entry_is_missing = self.missing_entries[rows[:, None], self.labels[index].astype(int)]
        return exists & (entry_is_missing | ~self.missing[rows, None])

    def build_indicators(self, codes: slice, like: Tensor) -> Tensor:
        """Return [N, len(codes)], with 1 where a node is known to have that category."""
        node_codes = torch.from_numpy(self.codes).to(like.device)[:, None]
        column_codes = torch.arange(*codes.indices(self.count), device=like.device)
        return (node_codes == column_codes).to(like.dtype)

    def count_by_cell(self, groups: Groups, codes: np.ndarray) -> np.ndarray:
        """Return the counts [graphs, groups + 1, K] of the nodes' ``codes``."""
        bin_index = (to_numpy(groups.cell) * self.count + codes)[codes != UNKNOWN]
        counts = np.bincount(bin_index, minlength=groups.cells.count * self.count)
        return counts.reshape(groups.graphs.count, -1, self.count)

    def compute_gaps(self, groups: Groups, codes: np.ndarray | None = None) -> np.ndarray:
        """Return the gap [graphs, K] in each category's frequency, by default among the known."""
        counts = self.count_by_cell(groups, self.codes if codes is None else codes)[:, :-1]
        sizes = counts.sum(2, keepdims=True)
        frequencies = counts / sizes.clip(min=1)
        highest = frequencies.max(1, where=sizes > 0, initial=0)
        return (highest - frequencies.min(1, where=sizes > 0, initial=1)).clip(0)

    def write_codes(self, x: Tensor, codes: np.ndarray) -> None:
        """Write the labels of ``codes`` into ``x``, skipping unknown ones and autograd."""
        node_labels = np.where(codes == UNKNOWN, np.nan, self.labels[self.graph_index, codes])
        if self.unseen_labels is not None:
            node_labels = np.where(np.isnan(self.unseen_labels), node_labels, self.unseen_labels)
        labeled_rows = np.flatnonzero(~np.isnan(node_labels))
        rows = torch.from_numpy(labeled_rows).to(x.device)
        labels = torch.from_numpy(node_labels[labeled_rows]).to(x.device)
        out = x.detach()[:, self.columns]
        if self.is_block:
            out.index_fill_(0, rows, 0)[rows, labels.long()] = 1
        else:
            out[rows, 0] = labels.to(x.dtype)


def _encode_by_frequency(
    node_labels: np.ndarray, graph_index: np.ndarray, graph_count: int
) -> tuple[np.ndarray, CategoryTable]:
    """Number each graph's labels from the most frequent to the least."""
    is_known = ~np.isnan(node_labels)
    distinct, label_index = np.unique(node_labels[is_known], return_inverse=True)
    width = max(1, len(distinct))
    pairs, pair_index, counts = np.unique(
        graph_index[is_known] * width + label_index, return_inverse=True, return_counts=True
    )
    pair_graph = pairs // width
    pair_code = np.empty_like(pairs)
    rank_in_graph = np.arange(len(pairs)) - pair_graph.searchsorted(pair_graph)
    pair_code[np.lexsort((-counts, pair_graph))] = rank_in_graph

    labels, frequencies = np.zeros((2, graph_count, pair_code.max(initial=0) + 1))
    labels[pair_graph, pair_code] = distinct[pairs % width]
    frequencies[pair_graph, pair_code] = counts
    frequencies /= frequencies.sum(1, keepdims=True).clip(min=1)
    codes = np.full(len(node_labels), UNKNOWN)
    codes[is_known] = pair_code[pair_index]
    return codes, CategoryTable(labels, frequencies)


def _encode_by_table(node_labels: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return each node's index in ``labels``, or ``UNKNOWN``."""
    order = labels.argsort()
    codes = order[labels.searchsorted(node_labels, sorter=order).clip(max=len(order) - 1)]
    return np.where(labels[codes] == node_labels, codes, UNKNOWN)
