"""Categorical features in an audit, each encoded as the indicator of its most unequal category."""

import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.data import Features
from pyg_fair_impute.data.categories import decode_categories, decode_labels
from pyg_fair_impute.data.column_types import read_column_types
from pyg_fair_impute.report.subject import AuditSubject

_GAP_NAMES = "known_gap", "gap_without_epsilon", "gap_with_epsilon"


class CategoryGaps(NamedTuple):
    """A feature's most unequal category, and for each of ``_GAP_NAMES`` its maximum over all."""

    category: Any
    max_gaps: list[float]


@dataclass(frozen=True, eq=False)
class IndicatorEncoding:
    """The input and the results without and with ε, with categorical features as 0/1 indicators.

    Attributes:
        corrected: The same object as ``uncorrected`` if the imputer has no ε.
        category_gaps: Keyed by the first column of each categorical feature.
    """

    features: Features
    uncorrected: Tensor
    corrected: Tensor
    column_names: list[Any]
    category_gaps: dict[int, CategoryGaps]

    @classmethod
    def from_results(
        cls, subject: AuditSubject, uncorrected: Tensor, corrected: Tensor
    ) -> "IndicatorEncoding":
        """Encode copies of the matrices. Nothing is copied if no feature is categorical."""
        features = subject.features
        names = features.column_names
        if not features.categorical_spans:
            return cls(features, uncorrected, corrected, names, {})
        column_types = read_column_types(features.nodes, features.num_columns)
        category_gaps = {}
        encoded_input = features.x.clone()
        encoded_uncorrected = uncorrected.clone()
        encoded_corrected = corrected.clone()
        missing = features.missing.clone()
        for known, before, after in zip(
            subject.shared_estimate.estimate.problem.categories,
            decode_categories(features, uncorrected),
            decode_categories(features, corrected),
            strict=True,
        ):
            span = known.columns
            gaps = [stage.compute_gaps(subject.groups)[0] for stage in (known, before, after)]
            label = before.labels[0, gaps[1].argmax()]
            if subject.shared_estimate.is_fitted:
                label = after.labels[0, gaps[2].argmax()]
            missing[:, span] = torch.from_numpy(known.missing).to(missing.device)[:, None]
            # Some entries of a one-hot row may be enough to determine its category.
            known.write_codes(encoded_input, known.codes)
            for matrix in encoded_input, encoded_uncorrected, encoded_corrected:
                matrix[:, span] = (decode_labels(matrix[:, span].double()) == label)[:, None]
            if known.is_block:
                category = names[span][int(label)]
                names[span.start] = _derive_block_name(names[span])
            else:
                category = dict(enumerate(column_types[span.start].labels)).get(label, float(label))
            category_gaps[span.start] = CategoryGaps(category, [float(gap.max()) for gap in gaps])
        if corrected is uncorrected:
            encoded_corrected = encoded_uncorrected
        features = replace(features, x=encoded_input, missing=missing)
        return cls(features, encoded_uncorrected, encoded_corrected, names, category_gaps)

    def update_table(self, table: dict[str, np.ndarray]) -> None:
        """Add ``category`` to ``table``, and replace each indicator's gaps with ``max_gaps``."""
        if self.category_gaps:
            table["category"] = np.full(len(self.column_names), None)
        for column, (category, max_gaps) in self.category_gaps.items():
            table["category"][column] = category
            table["alpha"][column] = np.nan
            for name, gap in zip(_GAP_NAMES, max_gaps, strict=True):
                table[name][column] += gap - table[name][column]  # An undefined gap stays NaN.


def _derive_block_name(names: list[Any]) -> str:
    """Return the common prefix of names such as ``job=cook``, or else the first and last name."""
    prefixes = {re.split("[=_]", str(name))[0] for name in names}
    return prefixes.pop() if len(prefixes) == 1 else f"{names[0]} to {names[-1]}"
