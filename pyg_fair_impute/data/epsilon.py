"""Converting the ``epsilon`` option to each column's units, and back."""

from collections.abc import Sequence
from functools import partial
from math import isnan
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.core import Groups
from pyg_fair_impute.core.categories import CategoricalFeature
from pyg_fair_impute.core.state import StateKey
from pyg_fair_impute.data.checks import PerColumn, check_per_column
from pyg_fair_impute.data.features import Features
from pyg_fair_impute.data.observed_gap import compute_observed_category_gap, compute_observed_gap

OBSERVED = "observed"


def check_epsilon(name: str, value: PerColumn) -> PerColumn:
    """Validate the option ``name``: a non-negative number or "observed", or one for each column."""
    return check_per_column(
        name, value, lambda number: number >= 0, "'observed' or a number, at least 0", OBSERVED
    )


def to_epsilon_option(requested: Tensor) -> list[float | str]:
    """Convert ``requested`` [F] to a value of the ``epsilon`` option: NaN becomes "observed"."""
    return [OBSERVED if isnan(value) else value for value in requested.tolist()]


class Epsilon(NamedTuple):
    """The largest permitted gap between group means, for each column.

    Attributes:
        requested: [F], the option's value, with NaN for ``"observed"``.
        unit: [graphs, F] or 1.0, the size of one unit of ``requested`` in the column's units.
        limits: [graphs or 1, F], the gap in the column's units.
    """

    requested: Tensor
    unit: Tensor | float
    limits: Tensor

    def compute_feasible_epsilon(self, min_limits: Tensor, unmet: Tensor) -> Tensor:
        """Return ``requested`` [F], increased where necessary to an ε that every graph can meet.

        Args:
            min_limits: [graphs, F], the smallest feasible gap, in the column's units.
            unmet: [graphs, F], whether ``limits`` is infeasible.
        """
        min_epsilon = (min_limits / self.unit).nan_to_num(0, torch.inf).amax(0)
        return min_epsilon.where(unmet.any(0), self.requested)


EPSILON = StateKey[Epsilon]("ε of each column")


def read_epsilon(
    features: Features,
    groups: Groups | None,
    value: PerColumn | None,
    unit: str,
    categories: Sequence[CategoricalFeature],
) -> Epsilon:
    """Convert the option ``value``, in ``unit``, to limits. When serving, return the fit's."""
    compute = partial(_compute_epsilon, features, groups, value, unit, categories)
    return features.nodes.state.learn_value(EPSILON, compute)


def _compute_epsilon(
    features: Features,
    groups: Groups | None,
    value: PerColumn | None,
    unit: str,
    categories: Sequence[CategoricalFeature],
) -> Epsilon:
    requested = features.to_column_vector("epsilon", torch.inf if value is None else value)
    if groups is None:
        return Epsilon(requested, 1.0, requested[None])

    scale = features.std if unit == "std" else 1.0
    if categories and isinstance(scale, Tensor):
        # A categorical feature's gap is a difference of frequencies, whatever the unit.
        scale = scale.clone()
        for feature in categories:
            scale[:, feature.columns] = 1
    limits = (requested[None] * scale).where(requested.isfinite(), requested)

    is_observed = requested.isnan()
    if is_observed.any():
        # A group with no known value is constrained to the range of the other groups' means.
        limits = compute_observed_gap(features, groups).where(is_observed, limits)
    for feature in categories:
        span = feature.columns
        span_limits = limits[:, span]
        if is_observed[span].any():
            span_limits = compute_observed_category_gap(feature, groups).where(
                is_observed[span], span_limits
            )
        # All columns of a one-hot block take its smallest limit.
        limits[:, span] = span_limits.amin(1, keepdim=True)
    return Epsilon(requested, scale, limits)
