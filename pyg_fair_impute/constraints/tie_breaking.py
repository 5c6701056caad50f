"""The hashes that break ties reproducibly.

A node's hash depends on its known values and its id, and not on its position. Nodes that are equal
in both are told apart by their order among themselves. Stored fits depend on
``TieBreaker.row_hashes`` and ``hash_entry``, so those must not change.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.core.categories import CategoricalFeature
from pyg_fair_impute.linalg import Adjacency, HeteroAdjacency, Segments, map_rows
from pyg_fair_impute.linalg.sorting import argsort_rows, sort_rows
from pyg_fair_impute.linalg.tensors import cache_on_owner, mix64_

# The number of values that ``hash_entry`` can return.
HASH_RANGE = 2**52

_UINT32_MASK = 2**32 - 1
# 2⁶⁴ over the golden ratio, as an int64.
_GOLDEN_INCREMENT = -0x61C8864680B583EB
# The multipliers of the public-domain hash lowbias32, and their inverses.
_MULTIPLIER_1, _MULTIPLIER_2 = 0x7FEB352D, 0x846CA68B
_INVERSE_1, _INVERSE_2 = pow(_MULTIPLIER_1, -1, 2**32), pow(_MULTIPLIER_2, -1, 2**32)


def get_column_seed[Column: (int, Tensor)](column: Column, seed: int) -> Column:
    """Combine ``seed`` with the index of a column in the whole matrix."""
    return column + 1 + (seed % 2**31 << 32)


def compute_sort_salts(columns: Tensor, seed: int) -> Tensor:
    """Return each column's ``salt`` for ``pack_sort_key``."""
    return mix64_(get_column_seed(columns, seed)) & _UINT32_MASK


def pack_sort_key(ordinal: Any, position: Any, salt: Any) -> Any:
    """Return an int64 with ``ordinal`` above a bijective hash of ``position``.

    Sorting the keys alone therefore gives the order, with ties shuffled. This function and its
    inverse run on tensors, and compiled on scalars.
    """
    hashed = ((position ^ salt) * _MULTIPLIER_1) & _UINT32_MASK
    hashed = ((hashed ^ (hashed >> 16)) * _MULTIPLIER_2) & _UINT32_MASK
    return (ordinal << 32) | hashed


def unpack_sort_key(key: Any, salt: Any) -> Any:
    """Return the position that ``pack_sort_key`` was given."""
    hashed = (key * _INVERSE_2) & _UINT32_MASK
    return (((hashed ^ (hashed >> 16)) * _INVERSE_1) & _UINT32_MASK) ^ salt


def draw_by_position(positions: np.ndarray, column_seed: int) -> np.ndarray:
    """Return a fixed uniform draw in [0, 1) for each of the int64 ``positions``."""
    hashed = mix64_(torch.from_numpy(positions) + mix64_(torch.tensor(column_seed)))
    return (hashed.numpy() & (HASH_RANGE - 1)) / HASH_RANGE


def hash_entry(row_hash: Any, column: Any) -> Any:
    """Return an integer below ``HASH_RANGE``. It runs on int64 tensors, and compiled on scalars."""
    mixed = (row_hash + column) * -0x40A7B892E31B1A47
    return (((mixed ^ (mixed >> 32)) * -0x6B2FB644ECCEEE15) >> 12) & (HASH_RANGE - 1)


def draw_by_row_hash(row_hashes: Tensor, columns: Tensor) -> Tensor:
    """Return fixed uniform draws [N, C] in [0, 1), for ``row_hashes`` [N]."""
    return hash_entry(row_hashes[:, None], columns).double().div_(HASH_RANGE)


@dataclass(frozen=True, eq=False)
class TieBreaker:
    """What a correction needs to split tied estimates. All hashes are computed on first use.

    Attributes:
        x, missing: The input, with its categorical columns.
        tol: Estimates within this fraction of their column's percentile range are tied.
        smooths_known_entries: Whether known entries are estimates too.
        mixes_columns: Whether an estimate is a function of its row's other values.
        seed: Shuffles the ties of a call.
        read_ids: Returns an int64 for each node's id, or None if the graph has no ids.
        extra_features: Another attribute of the same nodes, to include in their hashes.
        value_hashes: Replaces the hashes of ``x``, which may be only some columns or rows.
        uses_identity: False for a stored fit that hashed neither ids nor the order of equal rows.
    """

    x: Tensor
    missing: Tensor
    edges: Adjacency | HeteroAdjacency | None
    tol: float
    smooths_known_entries: bool = False
    mixes_columns: bool = False
    seed: int = 0
    read_ids: Callable[[], Tensor | None] = lambda: None
    extra_features: Tensor | None = None
    value_hashes: Tensor | None = None
    uses_identity: bool = True

    def select_nodes(self, node_mask: Tensor) -> "TieBreaker":
        """Return the tie-breaker for whole graphs of a batch, in a call."""
        x, missing, hashes = self.x[node_mask], self.missing[node_mask], self._hashes[node_mask]
        options = self.tol, self.smooths_known_entries, self.mixes_columns, self.seed
        return TieBreaker(x, missing, None, *options, value_hashes=hashes)

    def mask_unseen_labels(self, categories: Sequence[CategoricalFeature]) -> "TieBreaker":
        """Treat categories that the fit never saw as missing: their codes depend on the batch."""
        missing = self.missing
        for feature in categories:
            if feature.unseen_labels is None:
                continue
            if (is_unseen := np.isfinite(feature.unseen_labels)).any():
                missing = missing.clone()
                missing[torch.from_numpy(is_unseen).to(missing.device), feature.columns] = True
        return self if missing is self.missing else replace(self, missing=missing)

    @property
    def inexact(self) -> Tensor:
        """The entries [N, F] that have an error of up to ``tol``."""
        return torch.ones_like(self.missing) if self.smooths_known_entries else self.missing

    @cache_on_owner
    def get_node_order(self, graphs: Segments) -> Tensor:
        """Return the nodes by graph, and within it in the random order of their hashes."""
        order = argsort_rows(_split_equal_hashes(self._hashes, graphs.index))
        return order if graphs.index is None else order[graphs.index[order].argsort(stable=True)]

    def get_node_ranks(self, graphs: Segments) -> Tensor:
        """Return each node's position within its graph in ``get_node_order``."""
        order = self.get_node_order(graphs)
        return torch.empty_like(order).scatter_(0, order, graphs.positions)

    @cached_property
    def row_hashes(self) -> Tensor:
        """The hashes [N] for a fitted correction.

        A node with no known value adds its neighbours' hashes, since it often comes with no id.
        """
        hashes, edges = self._hashes, self.edges
        if isinstance(edges, Adjacency) and (is_empty := self.missing.all(1)).any():
            with_neighbors = hashes.index_add(0, edges.row, hashes.index_select(0, edges.col))
            hashes = with_neighbors.where(is_empty, hashes)
        return _split_equal_hashes(hashes, None) if self.uses_identity else hashes

    @cached_property
    def _hashes(self) -> Tensor:
        hashes = self.value_hashes
        if hashes is None:
            hashes = hash_known_values(self.x, self.missing)
        if self.extra_features is not None:
            extra = self.extra_features.detach().to(self.x.device).to_dense()
            extra = extra.reshape(len(extra), extra.shape[1:].numel())
            hashes = hashes + hash_known_values(extra, extra.isnan())
        if self.uses_identity and (ids := self.read_ids()) is not None:
            hashes = hashes + mix64_(ids + _GOLDEN_INCREMENT)
        return hashes


def hash_known_values(x: Tensor, missing: Tensor, first_column: int = 0) -> Tensor:
    """Hash each row, alike in float32 and float64. The hashes of column blocks add up to it."""
    multipliers = _get_column_multipliers(first_column + x.size(1), x.device)[first_column:]

    def hash_rows(x: Tensor, missing: Tensor) -> Tensor:
        # Adding zero turns −0 into 0.
        bits = (x.float() + 0.0).view(torch.int32).masked_fill_(missing, -1)
        return (bits * multipliers).sum(1, keepdim=True)

    return map_rows(hash_rows, x.detach(), missing)[:, 0]


def _split_equal_hashes(hashes: Tensor, graph_index: Tensor | None) -> Tensor:
    """Mix each hash with the number of earlier nodes of its graph that have the same one."""
    keys = hashes if graph_index is None else hashes + mix64_(graph_index + 1)
    if sort_rows(keys).diff().all():
        return mix64_(hashes.clone())
    sorted_keys, order = keys.sort(stable=True)
    position = torch.arange(len(keys), device=keys.device)
    run_start = (position * (sorted_keys != sorted_keys.roll(1))).cummax(0).values
    occurrence = torch.empty_like(order).scatter_(0, order, position - run_start)
    return mix64_(torch.add(hashes, occurrence, alpha=_GOLDEN_INCREMENT))


@lru_cache(maxsize=16)
def _get_column_multipliers(column_count: int, device: torch.device) -> Tensor:
    return mix64_(torch.arange(1, column_count + 1, device=device)) | 1
