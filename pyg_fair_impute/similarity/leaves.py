"""The leaves of a k-d tree, laid out for vector instructions."""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from pyg_fair_impute.similarity.coordinates import Points

LEAF_SIZE = 64
# The kernel processes this many columns in each pass over a leaf.
COLUMN_UNROLL = 4
# Added to a squared distance, so that the tie factor also breaks a tie at zero.
DISTANCE_OFFSET = 1e-300


class Leaves(NamedTuple):
    """Groups of nearby points. Every leaf but the last is full.

    A point's slot is its leaf times ``LEAF_SIZE`` plus its index in the leaf.

    Attributes:
        rows: The row of the input in each slot.
        points, penalty: [leaves, columns, LEAF_SIZE], as in ``Points``.
        tie_factor, duplicate_id: [leaves, LEAF_SIZE], as in ``Points``. Unused slots hold inf.
        low, high: [leaves, columns], the corners of the bounding box of each leaf's known values.
        has_missing: [leaves, columns].
        min_tie_factor: [leaves].
        common_duplicate_id: [leaves], the ``duplicate_id`` if a whole leaf shares one, or NaN.
    """

    rows: np.ndarray
    points: np.ndarray
    penalty: np.ndarray
    tie_factor: np.ndarray
    duplicate_id: np.ndarray
    low: np.ndarray
    high: np.ndarray
    has_missing: np.ndarray
    min_tie_factor: np.ndarray
    common_duplicate_id: np.ndarray

    @classmethod
    def from_points(cls, points: Points) -> Self:
        """Partition the points of one table into leaves."""
        num_rows, num_columns = points.x.shape
        padding = COLUMN_UNROLL * max(1, -(-num_columns // COLUMN_UNROLL)) - num_columns
        x = np.pad(points.x, [(0, 0), (0, padding)])
        penalty = np.pad(points.penalty, [(0, 0), (0, padding)])
        # For the splits only, a column's missing entries get one value above the known ones.
        split_keys = np.where(np.isnan(x), np.nanmax(x, 0) + np.nanstd(x, 0), x)
        rows = np.concatenate(list(_split_rows(split_keys, np.arange(num_rows, dtype=np.int32))))
        x = x[rows]

        starts = np.arange(0, num_rows, LEAF_SIZE)
        low, high = np.fmin.reduceat(x, starts), np.fmax.reduceat(x, starts)
        all_missing = np.isnan(low)
        tie_factor = _group_by_leaf(points.tie_factor[rows])
        duplicate_id = _group_by_leaf(points.duplicate_id[rows])
        all_duplicates = (duplicate_id == duplicate_id[:, :1]).all(1)
        return cls(
            rows=rows,
            points=np.ascontiguousarray(_group_by_leaf(x).swapaxes(1, 2)),
            penalty=np.ascontiguousarray(_group_by_leaf(penalty[rows]).swapaxes(1, 2)),
            tie_factor=tie_factor,
            duplicate_id=duplicate_id,
            low=np.where(all_missing, np.inf, low),
            high=np.where(all_missing, -np.inf, high),
            has_missing=np.logical_or.reduceat(np.isnan(x), starts),
            min_tie_factor=tie_factor.min(1),
            common_duplicate_id=np.where(all_duplicates, duplicate_id[:, 0], np.nan),
        )

    def sort_by_distance(self, leaf: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the leaves sorted by a lower bound on their squared distance from ``leaf``.

        The second result is the sorted bounds.
        """
        gaps = np.maximum(self.low - self.high[leaf], self.low[leaf] - self.high).clip(min=0)
        squares = np.square(gaps, out=gaps)
        np.minimum(squares, self.penalty[leaf].min(1), out=squares, where=self.has_missing)
        squares[:, self.has_missing[leaf]] = 0
        lower_bounds = (squares.sum(1) + DISTANCE_OFFSET) * self.min_tie_factor
        # The leaf itself comes first, since its points shrink the search radius the most.
        lower_bounds[leaf] = -1
        order = lower_bounds.argsort()
        return order, lower_bounds[order]


def _group_by_leaf(values: np.ndarray) -> np.ndarray:
    """Reshape [rows, ...] to [leaves, LEAF_SIZE, ...], padding the last leaf with inf."""
    padding = [(0, -len(values) % LEAF_SIZE), *[(0, 0)] * (values.ndim - 1)]
    padded = np.pad(values, padding, constant_values=np.inf)
    return padded.reshape(-1, LEAF_SIZE, *values.shape[1:])


def _split_rows(x: np.ndarray, rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows of each leaf, by recursively halving on the column of largest variance."""
    if len(rows) <= LEAF_SIZE:
        yield rows
        return
    subset = x[rows]
    middle = LEAF_SIZE * (-(-len(rows) // LEAF_SIZE) // 2)
    rows = rows[subset[:, subset.var(0).argmax()].argpartition(middle)]
    yield from _split_rows(x, rows[:middle])
    yield from _split_rows(x, rows[middle:])
