"""Tie-breaking among equidistant rows that does not depend on their order in the table."""

import numpy as np
import torch

from pyg_fair_impute.linalg.tensors import mix64_
from pyg_fair_impute.similarity.coordinates import Points

# Squared distances with a smaller relative difference are ties.
_TIE_TOLERANCE = 1e-9


def compute_tie_breakers(x: np.ndarray, graph_index: np.ndarray) -> np.ndarray:
    """Return [2, rows]: the ``tie_factor`` and the ``duplicate_id`` of ``Points``.

    Both come from a hash of the row's values. Only equal rows are distinguished by their order.
    """
    row_hash = torch.zeros(len(x), dtype=torch.long)
    for column in x.T:
        # Adding 0.0 turns −0.0 into 0.0.
        bits = np.where(np.isnan(column), np.inf, column + 0.0).view(np.int64)
        row_hash = mix64_(row_hash + torch.from_numpy(bits) + 1)

    order = np.lexsort((row_hash.numpy(), graph_index))
    positions = np.arange(len(x))
    hash_change = np.diff(row_hash.numpy()[order], prepend=0)
    graph_change = np.diff(graph_index[order], prepend=0)
    is_run_start = (hash_change | graph_change) != 0
    run_start = np.empty_like(positions)
    run_start[order] = np.maximum.accumulate(positions * is_run_start)

    row_hash[order] += torch.from_numpy(positions - run_start[order])
    tie_factor = 1 + _TIE_TOLERANCE * (mix64_(row_hash).numpy() & (2**32 - 1)) / 2**32
    duplicate_id = np.where(np.isnan(x).any(1), run_start, -1 - positions)
    return np.stack([tie_factor, duplicate_id])


def mark_partial_duplicate_links(
    points: Points, query: np.ndarray, candidate: np.ndarray
) -> np.ndarray:
    """Return a mask of the links from a query to only some rows of a set of duplicates.

    Such links would make equal rows be filled differently. A link is not marked if the candidate
    knows a column that the query lacks.
    """
    _, set_index, set_sizes = np.unique(
        points.duplicate_id.ravel(), return_inverse=True, return_counts=True
    )
    missing = np.packbits(np.isnan(points.x), -1).reshape(len(set_index), -1)
    mask = np.zeros(len(query), bool)
    to_duplicates = np.flatnonzero(set_sizes[set_index[candidate]] > 1)
    query = query[to_duplicates].astype(np.int64)
    candidate = candidate[to_duplicates]
    pair_keys = query * len(set_sizes) + set_index[candidate]
    _, pair_index, link_counts = np.unique(pair_keys, return_inverse=True, return_counts=True)
    is_partial = link_counts[pair_index] < set_sizes[set_index[candidate]]
    is_informative = (missing[query] & ~missing[candidate]).any(1)
    mask[to_duplicates] = is_partial & ~is_informative
    return mask
