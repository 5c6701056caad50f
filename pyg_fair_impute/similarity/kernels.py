"""The neighbor search for all points of one leaf.

Beyond about eight columns a k-d tree prunes little, and distances dominate the time. Computing them
a leaf at a time, in vector registers, makes 300,000 rows practical. There is no ``fastmath``:
integer tables put many pairs exactly on the threshold, so rounding decides edges.
"""

from functools import partial

import numpy as np
from numba import njit

from pyg_fair_impute.linalg.numba_runtime.cache import compile_cached
from pyg_fair_impute.similarity.leaves import COLUMN_UNROLL, DISTANCE_OFFSET, LEAF_SIZE, Leaves

_compile_inline = njit(inline="always")


@_compile_inline
def _compute_square(difference: float, default: float) -> float:
    """Return the square of ``difference``, or ``default`` if it is NaN."""
    square = difference * difference
    return square if square == square else default


@_compile_inline
def _compute_box_distances(leaves: Leaves, leaf: int, other_leaf: int, out: np.ndarray) -> None:
    """Write the squared distances from the points of ``leaf`` to the box of ``other_leaf``."""
    points, penalty = leaves.points, leaves.penalty
    for i in range(LEAF_SIZE):
        out[i] = 0
    for column in range(points.shape[1]):
        low, high = leaves.low[other_leaf, column], leaves.high[other_leaf, column]
        # The penalty applies only if the other leaf has a missing entry in this column.
        penalty_offset = 0.0 if leaves.has_missing[other_leaf, column] else np.inf
        for i in range(LEAF_SIZE):
            value = points[leaf, column, i]
            out[i] += min(
                _compute_square(value - min(max(value, low), high), 0.0),
                penalty[leaf, column, i] + penalty_offset,
            )


@_compile_inline
def _compute_point_distances(
    leaves: Leaves, leaf: int, i: int, other_leaf: int, limit: float, out: np.ndarray
) -> bool:
    """Write the squared distances from point ``i`` of ``leaf`` to the points of ``other_leaf``.

    Return whether any is below ``limit`` after tie-breaking.
    """
    points, penalty, tie_factor = leaves.points, leaves.penalty, leaves.tie_factor
    for j in range(LEAF_SIZE):
        out[j] = 0
    for group in range(points.shape[1] // COLUMN_UNROLL):
        column = group * COLUMN_UNROLL
        query0, query1 = points[leaf, column, i], points[leaf, column + 1, i]
        query2, query3 = points[leaf, column + 2, i], points[leaf, column + 3, i]
        penalty0, penalty1 = penalty[leaf, column, i], penalty[leaf, column + 1, i]
        penalty2, penalty3 = penalty[leaf, column + 2, i], penalty[leaf, column + 3, i]
        for j in range(LEAF_SIZE):
            difference0 = points[other_leaf, column, j] - query0
            difference1 = points[other_leaf, column + 1, j] - query1
            difference2 = points[other_leaf, column + 2, j] - query2
            difference3 = points[other_leaf, column + 3, j] - query3
            out[j] = (
                out[j]
                + _compute_square(difference0, penalty0)
                + _compute_square(difference1, penalty1)
                + _compute_square(difference2, penalty2)
                + _compute_square(difference3, penalty3)
            )
    hit_count = 0
    for j in range(LEAF_SIZE):
        hit_count += (out[j] + DISTANCE_OFFSET) * tie_factor[other_leaf, j] < limit
    return hit_count > 0


@_compile_inline
def _insert_sorted(best_keys: np.ndarray, i: int, k: int, key: float) -> None:
    """Insert ``key`` into the sorted row ``i`` of ``best_keys``, dropping its entry ``k``."""
    while k and best_keys[i, k - 1] > key:
        best_keys[i, k] = best_keys[i, k - 1]
        k -= 1
    best_keys[i, k] = key


@partial(compile_cached, nogil=True, error_model="numpy")
def find_candidates(
    leaves: Leaves,
    leaf: int,
    leaf_order: np.ndarray,
    lower_bounds: np.ndarray,
    thresholds: np.ndarray,
    max_links: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return a superset of the links that the points of ``leaf`` select.

    A point's search radius follows from its nearest neighbor, and shrinks as nearer ones are found,
    so one pass is enough. Unless its ``max_links`` is 0, the radius covers only that many points.

    Args:
        leaf_order, lower_bounds: The result of ``leaves.sort_by_distance(leaf)``.
        thresholds, max_links: One value for each point of ``leaf``.

    Returns:
        For each pair, the query's index in ``leaf``, the candidate's slot and their squared
        distance. Then, for each point, the squared distance to its nearest neighbor.
    """
    point_count = min(LEAF_SIZE, len(leaves.rows) - leaf * LEAF_SIZE)
    # A key is a squared distance after tie-breaking, and a limit is the key to stay below.
    best_keys = np.full((point_count, max(max_links.max(), 1)), np.inf)
    limits = np.full(point_count, np.inf)
    max_limit = np.inf
    nearest = limits.copy()
    box_distances, point_distances = np.empty(LEAF_SIZE), np.empty(LEAF_SIZE)
    queries, slots, distances = [], [], []
    for step, other_leaf in enumerate(leaf_order):
        if lower_bounds[step] >= max_limit:
            break
        _compute_box_distances(leaves, leaf, other_leaf, box_distances)
        max_limit = 0.0
        for i in range(point_count):
            limit = limits[i]
            duplicate_id = leaves.duplicate_id[leaf, i]
            last = max(max_links[i], 1) - 1
            is_near = (box_distances[i] + DISTANCE_OFFSET) * leaves.min_tie_factor[
                other_leaf
            ] < limit
            is_near &= leaves.common_duplicate_id[other_leaf] != duplicate_id
            if is_near and _compute_point_distances(
                leaves, leaf, i, other_leaf, limit, point_distances
            ):
                for j in range(LEAF_SIZE):
                    key = (point_distances[j] + DISTANCE_OFFSET) * leaves.tie_factor[other_leaf, j]
                    if key >= limit or leaves.duplicate_id[other_leaf, j] == duplicate_id:
                        continue
                    queries.append(np.uint8(i))
                    slots.append(np.int32(other_leaf * LEAF_SIZE + j))
                    distances.append(point_distances[j])
                    nearest[i] = min(nearest[i], point_distances[j])
                    if key < best_keys[i, last]:
                        _insert_sorted(best_keys, i, last, key)
                        # Slightly too large, so that the caller's test on the similarity decides.
                        radius = (1 + np.sqrt(best_keys[i, 0])) / thresholds[i] * (1 + 1e-8) - 1
                        limit = min(radius**2, best_keys[i, last] if max_links[i] else np.inf)
                limits[i] = limit
            max_limit = max(max_limit, limit)
    return np.array(queries, np.uint8), np.array(slots, np.int32), np.array(distances), nearest
