"""Conversion of incomplete rows to points between which a distance is defined.

Missing entries are not imputed: a row set to its expected value would find only neighbors that have
that value. The distance from a query row to a candidate row is summed over the query's known
columns. Where the candidate lacks one of those, a penalty from ``penalties`` is added.
"""

from typing import NamedTuple

import numpy as np

from pyg_fair_impute.core.categories import CategoricalFeature
from pyg_fair_impute.similarity.penalties import compute_penalties

# The most frequent categories each get an axis. The others get random unit vectors in that space.
_MAX_CATEGORY_AXES = 16


class Points(NamedTuple):
    """The rows of a table, or of a stack of tables with an additional first axis.

    Attributes:
        x: [rows, columns], with NaN where an entry is missing.
        penalty: [rows, columns], what a query adds where a candidate's entry is missing.
        tie_factor: [rows], factors just over 1 on the squared distance to each row, to break ties.
        duplicate_id: [rows], shared by equal incomplete rows, which never select each other.
    """

    x: np.ndarray
    penalty: np.ndarray
    tie_factor: np.ndarray
    duplicate_id: np.ndarray


def build_points(
    x: np.ndarray,
    source_column: np.ndarray,
    tie_breakers: np.ndarray,
    standardize: bool,
    donor_count: int,
) -> Points:
    """Return the points of ``x``, a stack [tables, rows, columns].

    A constant column is dropped, or set to zero if it varies in another table of the stack.

    Args:
        source_column: [columns]. Columns with the same value are standardized together.
        tie_breakers: [2, tables, rows], the ``tie_factor`` and the ``duplicate_id``.
        donor_count: The number of neighbors that an incomplete row selects.
    """
    tie_factor, duplicate_id = tie_breakers
    varies = np.fmax.reduce(x, 1, initial=-np.inf) > np.fmin.reduce(x, 1, initial=np.inf)
    column_mask = varies.any(0)
    x = np.where(varies[:, None], x, 0)[:, :, column_mask]
    if not x.size:
        return Points(x, x, tie_factor, duplicate_id)
    variance = np.nanvar(x, 1, keepdims=True)
    if standardize:
        _, starts, feature_index = np.unique(
            source_column[column_mask], return_index=True, return_inverse=True
        )
        feature_variance = np.add.reduceat(variance, starts, 2)[:, :, feature_index]
        feature_variance[feature_variance == 0] = 1
        x = (x - np.nanmean(x, 1, keepdims=True)) / np.sqrt(feature_variance)
        variance = variance / feature_variance
    penalty = compute_penalties(x, variance, tie_factor, donor_count)
    return Points(x, penalty, tie_factor, duplicate_id)


def embed_categories(
    x: np.ndarray, categories: list[CategoricalFeature]
) -> tuple[np.ndarray, np.ndarray]:
    """Replace each categorical feature of ``x`` with columns in which categories are 1 apart.

    Return the new matrix, and for each of its columns the first column of its feature in ``x``.
    """
    if not categories:
        return x, np.arange(x.shape[1])
    is_numeric = np.ones(x.shape[1], bool)
    blocks, source_columns = [], []
    for feature in categories:
        is_numeric[feature.columns] = False
        rare_count = max(0, feature.count - _MAX_CATEGORY_AXES)
        rare_vectors = np.random.default_rng(0).normal(size=(rare_count, _MAX_CATEGORY_AXES))
        rare_vectors /= np.linalg.norm(rare_vectors, axis=1, keepdims=True)
        vectors = np.vstack([np.eye(_MAX_CATEGORY_AXES), rare_vectors])
        embedding = vectors[:, : feature.count][feature.codes] / np.sqrt(2)
        blocks.append(np.where(feature.missing[:, None], np.nan, embedding))
        source_columns.append(np.full(embedding.shape[1], feature.columns.start))
    embedded = np.hstack([x[:, is_numeric], *blocks])
    return embedded, np.hstack([np.flatnonzero(is_numeric), *source_columns])
