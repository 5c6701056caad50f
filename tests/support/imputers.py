"""Factories of every imputer, their oracles, and the marks that parametrize a test by them."""

from functools import partial

import pytest

from pyg_fair_impute import (
    ConfidencePropagation,
    FeaturePropagation,
    GlobalMean,
    GraphRegularization,
    NeighborMean,
    RegressionPropagation,
    TreePropagation,
)
from tests.support import mixing_oracles, oracles

IMPUTERS_WITH_ORACLES = {
    "global": (GlobalMean, oracles.impute_global_mean),
    "neighbor": (NeighborMean, oracles.impute_neighbor_mean),
    "propagation": (FeaturePropagation, oracles.solve_fixed_point),
    "propagation-sym": (
        partial(FeaturePropagation, normalization="sym"),
        partial(oracles.solve_fixed_point, normalization="sym"),
    ),
    "regularization": (GraphRegularization, partial(oracles.solve_fixed_point, beta=0.25)),
    "regularization-sym": (
        partial(GraphRegularization, normalization="sym", beta=0.6),
        partial(oracles.solve_fixed_point, normalization="sym", beta=0.6),
    ),
    "confidence": (ConfidencePropagation, mixing_oracles.impute_by_confidence),
    "regression": (RegressionPropagation, mixing_oracles.impute_by_regression),
}
DEFAULT_IMPUTERS = {name: make for name, (make, _) in IMPUTERS_WITH_ORACLES.items()}
EACH_STEP_IMPUTERS = {
    "each-step": partial(FeaturePropagation, projection="each_step"),
    "regularization-each-step": partial(GraphRegularization, projection="each_step"),
    "paper": partial(
        FeaturePropagation, normalization="sym", projection="each_step", num_iterations=5
    ),
}
ALL_IMPUTERS = (
    DEFAULT_IMPUTERS | EACH_STEP_IMPUTERS | {"once": partial(FeaturePropagation, projection="once")}
)
ALL_IMPUTERS["trees"] = TreePropagation
# Their results are continuous in the estimates, and meet an active ε constraint with equality.
LINEAR_IMPUTERS = {
    name: partial(make, projection="once") for name, make in DEFAULT_IMPUTERS.items()
} | EACH_STEP_IMPUTERS

every_linear_imputer = pytest.mark.parametrize(
    "make", LINEAR_IMPUTERS.values(), ids=LINEAR_IMPUTERS
)
every_imputer = pytest.mark.parametrize("make", ALL_IMPUTERS.values(), ids=ALL_IMPUTERS)
every_imputer_with_oracle = pytest.mark.parametrize(
    ("make", "exact"), IMPUTERS_WITH_ORACLES.values(), ids=IMPUTERS_WITH_ORACLES
)


def changes_known_entries(imputer):
    """Return whether ``imputer`` may change known entries."""
    return isinstance(imputer, GraphRegularization)


def uses_graph(imputer):
    return not isinstance(imputer, GlobalMean)
