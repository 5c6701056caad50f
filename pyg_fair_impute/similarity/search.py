"""The search that links each point to those nearly as similar as its nearest neighbor."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import isqrt
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from pyg_fair_impute.similarity.coordinates import Points
from pyg_fair_impute.similarity.leaves import DISTANCE_OFFSET, LEAF_SIZE, Leaves
from pyg_fair_impute.similarity.ties import mark_partial_duplicate_links

_DEFAULT_DONOR_COUNT = 20


class TooManyEdgesError(Exception):
    """The graph would have more than ``max_edges`` edges."""


def find_edges(
    points: Points, threshold: float, max_neighbors: int | None, max_edges: int, thread_count: int
) -> np.ndarray:
    """Return the [2, E] edges among the rows of one table: sorted, symmetric, without self-loops.

    Raises:
        TooManyEdgesError: If E would exceed ``max_edges``.
    """
    num_rows = len(points.x)
    could_exceed = max_neighbors is None and num_rows**2 > max_edges
    if could_exceed and _compute_min_edge_count(points.x, threshold) > max_edges:
        raise TooManyEdgesError
    leaves = Leaves.from_points(points)
    thresholds, max_links = _get_row_limits(points, threshold, max_neighbors)
    search_leaf = partial(_find_leaf_links, leaves, thresholds[leaves.rows], max_links[leaves.rows])
    # The smallest boxes have the most links, so a graph that is too dense is detected early.
    leaf_order = (leaves.high - leaves.low).clip(0).sum(1).argsort()
    links_by_leaf = []
    link_count = 0
    pool = ThreadPoolExecutor(thread_count)
    # Starting a thread takes longer than searching a few leaves.
    map_leaves: Any = pool.map if num_rows > 4 * LEAF_SIZE else map
    try:
        for leaf_links in map_leaves(search_leaf, leaf_order):
            links_by_leaf.append(leaf_links)
            link_count += leaf_links.shape[1]
            if link_count > max_edges:
                raise TooManyEdgesError
    finally:
        pool.shutdown(cancel_futures=True)

    links = np.hstack(links_by_leaf)
    del links_by_leaf
    if np.isnan(points.x).any():
        links = links[:, ~mark_partial_duplicate_links(points, *links)]
    adjacency = csr_array((np.ones(links.shape[1], bool), tuple(links)), (num_rows, num_rows))
    del links
    adjacency = adjacency + adjacency.T
    if adjacency.nnz > max_edges:
        raise TooManyEdgesError
    adjacency.sort_indices()
    return np.stack(adjacency.nonzero())


def find_edges_dense(points: Points, threshold: float, max_neighbors: int | None) -> np.ndarray:
    """Return the edges of ``find_edges`` for a stack of small tables, from all their distances.

    The result is [3, E]: each edge's table, source row and target row.
    """
    num_tables, num_rows, num_columns = points.x.shape
    squared_distance = np.zeros((num_tables, num_rows, num_rows))
    # Sum the columns in the kernel's order, since rounding decides the pairs on the threshold.
    for column in range(num_columns):
        values = points.x[:, :, column]
        squares = np.square(values[:, :, None] - values[:, None])
        squared_distance += np.where(np.isnan(squares), points.penalty[:, :, column, None], squares)
    squared_distance[points.duplicate_id[:, :, None] == points.duplicate_id[:, None]] = np.inf

    nearest = squared_distance.min(2, keepdims=True, initial=np.inf)
    thresholds, max_links = _get_row_limits(points, threshold, max_neighbors)
    thresholds, max_links = thresholds[:, :, None], max_links[:, :, None]
    linked = _compute_similarity(squared_distance) > thresholds * _compute_similarity(nearest)
    if max_links.any():
        keys = (squared_distance + DISTANCE_OFFSET) * points.tie_factor[:, None]
        rank = keys.argsort(kind="stable").argsort()
        linked &= (rank < max_links) | (max_links == 0)
    if np.isnan(points.x).any():
        table, query, candidate = linked.nonzero()
        offset = table * num_rows
        is_partial = mark_partial_duplicate_links(points, offset + query, offset + candidate)
        linked[table, query, candidate] = ~is_partial
    return np.stack((linked | linked.swapaxes(1, 2)).nonzero())


def get_donor_count(num_rows: int, max_neighbors: int | None) -> int:
    """Return the number of neighbors that an incomplete row selects."""
    return min(max_neighbors or _DEFAULT_DONOR_COUNT, isqrt(num_rows))


def _get_row_limits(
    points: Points, threshold: float, max_neighbors: int | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's threshold, and its maximum number of links, or 0 for no maximum.

    An incomplete row gets a fixed number of links instead of the threshold. The threshold may admit
    one neighbor, which is too few to fill it from, or a large fraction of the table if the row has
    few known columns.
    """
    is_incomplete = np.isnan(points.x).any(-1)
    num_rows = points.x.shape[-2]
    donor_count = get_donor_count(num_rows, max_neighbors)
    max_links = np.where(is_incomplete, donor_count, min(max_neighbors or 0, num_rows))
    return np.where(is_incomplete, 0, threshold), max_links


def _find_leaf_links(
    leaves: Leaves, thresholds: np.ndarray, max_links: np.ndarray, leaf: int
) -> np.ndarray:
    """Return the [2, E] directed links that the points of ``leaf`` select.

    ``thresholds`` and ``max_links`` are indexed by slot.
    """
    from pyg_fair_impute.similarity.kernels import find_candidates  # Numba is slow to import.

    leaf_slots = slice(leaf * LEAF_SIZE, (leaf + 1) * LEAF_SIZE)
    thresholds, max_links = thresholds[leaf_slots], max_links[leaf_slots]
    query, slot, squared_distance, nearest = find_candidates(
        leaves, leaf, *leaves.sort_by_distance(leaf), thresholds, max_links
    )
    min_similarity = thresholds * _compute_similarity(nearest)
    linked = _compute_similarity(squared_distance) > min_similarity[query]
    if max_links.any():
        keys = (squared_distance + DISTANCE_OFFSET) * leaves.tie_factor.ravel()[slot]
        order = np.lexsort((keys, query))
        sorted_query = query[order]
        rank = np.arange(len(order)) - np.searchsorted(sorted_query, sorted_query)
        linked[order] &= rank < np.where(max_links, max_links, len(order))[sorted_query]
    return np.stack([leaves.rows[leaf_slots][query[linked]], leaves.rows[slot[linked]]])


def _compute_similarity(squared_distance: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.sqrt(squared_distance))


def _compute_min_edge_count(x: np.ndarray, threshold: float) -> int:
    """Return a cheap lower bound on the number of edges.

    Complete rows less than 1 / threshold − 1 apart are always linked, so this counts the pairs
    within the cells of a grid with a smaller diagonal.
    """
    cell_size = 0.99 * (1 / threshold - 1) / np.sqrt(max(1, x.shape[1]))
    complete_rows = x[~np.isnan(x).any(1)]
    _, cell_counts = np.unique(np.floor(complete_rows / cell_size), axis=0, return_counts=True)
    return int(cell_counts @ (cell_counts - 1))
