"""An estimate of a categorical column."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pyg_fair_impute.core.categories import CategoricalFeature
from pyg_fair_impute.linalg import to_numpy

# A node keeps this many scores, so that memory does not grow with nodes × categories.
MAX_SCORES_PER_NODE = 16
_CODES_PER_BLOCK = 64
_NEGLIGIBLE_SCORE = 1e-6


class CategoryScores(NamedTuple):
    """The highest-scoring categories for each of the ``rows`` that a correction may change.

    Attributes:
        codes, values: [len(rows), k]. A value approximates a probability, or is -inf if the
            category is not permitted.
    """

    feature: CategoricalFeature
    rows: np.ndarray
    codes: np.ndarray
    values: np.ndarray

    @classmethod
    def create_empty(cls, feature: CategoricalFeature, free: np.ndarray) -> "CategoryScores":
        """Return scores with k = 0 for the rows of the mask ``free``."""
        rows = np.flatnonzero(free)
        values = np.empty((len(rows), 0), np.float32)
        return cls(feature, rows, values.astype(np.int32), values)

    @classmethod
    def from_filled(
        cls, feature: CategoricalFeature, x: Tensor, free: np.ndarray
    ) -> "CategoryScores":
        """Score the feature's filled columns ``x``. A fractional code gets the nearest category."""
        scores = cls.create_empty(feature, free)
        filled = to_numpy(x)[scores.rows]
        block_count = -(-feature.count // _CODES_PER_BLOCK)
        for codes in np.array_split(np.arange(feature.count), block_count):
            labels = feature.labels[:, codes][feature.graph_index[scores.rows]]
            if feature.is_block:
                values = np.take_along_axis(filled, labels.astype(int), 1)
            else:
                distance = abs(filled - labels)
                values = np.where(distance == 0, 1, _NEGLIGIBLE_SCORE / (1 + distance))
            scores = scores.merge_scores(codes, values)
        return scores

    @classmethod
    def concatenate(cls, parts: Sequence["CategoryScores"]) -> "CategoryScores":
        """Join the scores of disjoint rows, with the feature of the first part."""
        nonempty = [part for part in parts if len(part.rows)] or parts[:1]
        arrays = zip(*(part[1:] for part in nonempty), strict=True)
        return cls(parts[0].feature, *map(np.concatenate, arrays))

    def select_rows(self, row_mask: np.ndarray) -> "CategoryScores":
        """Return the scores of those ``rows`` that are in ``row_mask`` [len(rows)]."""
        return CategoryScores(self.feature, *(array[row_mask] for array in self[1:]))

    def merge_scores(self, codes: np.ndarray, values: np.ndarray) -> "CategoryScores":
        """Add the ``values`` of more ``codes``, which broadcast to them, and keep the highest."""
        feature = self.feature
        codes = np.broadcast_to(codes, values.shape)
        # Among scores of zero, the more frequent category ranks higher.
        frequencies = feature.frequencies[feature.graph_index[self.rows, None], codes]
        values = values + _NEGLIGIBLE_SCORE**5 * frequencies
        values = np.where(feature.is_permitted(self.rows, codes), values, -np.inf)
        codes, values = np.hstack([self.codes, codes]), np.hstack([self.values, values])
        if codes.shape[1] > MAX_SCORES_PER_NODE:
            top = (-values).argpartition(MAX_SCORES_PER_NODE)[:, :MAX_SCORES_PER_NODE]
            codes, values = np.take_along_axis(codes, top, 1), np.take_along_axis(values, top, 1)
        return CategoryScores(feature, self.rows, codes.astype(np.int32), values.astype(np.float32))

    @property
    def best_codes(self) -> np.ndarray:
        """Each row's highest-scoring code. A tie goes to the more frequent category."""
        return self.find_best_codes(0)

    def find_best_codes(self, tol: float) -> np.ndarray:
        """Return each row's most frequent category among those within ``tol`` of its best score."""
        is_best = self.values >= self.values.max(1, keepdims=True, initial=-np.inf) - tol
        return self.codes.min(1, where=is_best, initial=self.feature.count)

    def complete_codes(self, row_codes: np.ndarray) -> np.ndarray:
        """Return every node's code, given those of ``rows``."""
        codes = self.feature.codes.copy()
        codes[self.rows] = row_codes
        return codes

    def fix_rows(self, row_mask: np.ndarray) -> "CategoryScores":
        """Return the other rows' scores, with the best codes in ``row_mask`` treated as known."""
        codes = self.feature.codes.copy()
        codes[self.rows[row_mask]] = self.best_codes[row_mask]
        feature = replace(self.feature, codes=codes, missing_entries=None)
        return self.select_rows(~row_mask)._replace(feature=feature)


def write_categories(x: Tensor, assignments: Sequence[tuple[CategoryScores, np.ndarray]]) -> Tensor:
    """Write each column's known categories, and the given codes of its scored rows, into ``x``.

    It writes in place, unless autograd may have saved ``x``.
    """
    if assignments and x.requires_grad:
        x = x.clone()
    for scores, codes in assignments:
        scores.feature.write_codes(x, scores.complete_codes(codes))
    return x
