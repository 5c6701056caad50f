"""Fairness and error metrics of a graph. An undefined metric raises instead of returning 0."""

from pyg_fair_impute.metrics.contraction import contraction_coefficient
from pyg_fair_impute.metrics.leakage import group_leakage
from pyg_fair_impute.metrics.parity import equal_opportunity, equalized_odds, statistical_parity
from pyg_fair_impute.metrics.reconstruction import reconstruction_error
from pyg_fair_impute.metrics.risk import discrimination_risk
from pyg_fair_impute.metrics.robustness import counterfactual_unfairness, instability

__all__ = [
    "contraction_coefficient",
    "counterfactual_unfairness",
    "discrimination_risk",
    "equal_opportunity",
    "equalized_odds",
    "group_leakage",
    "instability",
    "reconstruction_error",
    "statistical_parity",
]
