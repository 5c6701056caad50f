"""The theorems of Subramonian, Chang and Sun (NeurIPS 2022), corrected, as functions of a graph.

Each column is an independent problem, with known values X. The two groups are Q and R, and the gap
g is the mean over Q minus that over R. The paper's four imputers all take the step
z = B T x + (I − B) X, where the rows of T sum to 1, and the diagonal B is 1 on missing entries and
β on known ones. Only ``GraphRegularization`` has β > 0. No function builds an N×N matrix.
"""

from pyg_fair_impute.theory.convergence import convergence_rate
from pyg_fair_impute.theory.risk_steps import RiskBounds, risk_bounds
from pyg_fair_impute.theory.total_variation import TotalVariationBounds, total_variation_bounds

__all__ = [
    "RiskBounds",
    "TotalVariationBounds",
    "convergence_rate",
    "risk_bounds",
    "total_variation_bounds",
]
