from dataclasses import replace
from math import inf

from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.data import checks
from pyg_fair_impute.methods.confidence import propagate_with_confidence
from pyg_fair_impute.pipeline import Tags
from pyg_fair_impute.transforms.options import bind_check, declare_option
from pyg_fair_impute.transforms.solving import SolvingImputer


class ConfidencePropagation(SolvingImputer):
    """Propagates with the most weight on the neighbours nearest to a known value (PCFI).

    From Um and others, "Confidence-Based Feature Imputation for Graphs with Partially Known
    Features". An entry that is S hops from its column's nearest known one has the confidence
    ``ξ = alpha ** S``, or 0 if it reaches none. First, each missing entry becomes the mean of its
    neighbours, weighted by their ξ. Then ``beta · (1 − ξ) ⊙ [(ξ ⊙ Z) R]`` is added, where Z holds
    the standardised columns and R their correlations, with zeros on its diagonal.

    It is meant for a GNN's input when nearly everything is missing. The second stage does not
    estimate the true values, and can leave their range: ``bounds=`` limits that.

    Unlike the paper's, it is solved to ``tol`` however far an entry lies from a known one, and its
    second stage works on standardised columns, with outliers clipped. That stage's time grows with
    the square of the columns.

    Example:
        >>> path = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 4]])
        >>> nan = float("nan")
        >>> data = Data(x=torch.tensor([0, nan, nan, nan, 8]), edge_index=path)
        >>> ConfidencePropagation(alpha=0.5)(data).x.round(decimals=2)
        tensor([0.0000, 0.8000, 4.0000, 7.2000, 8.0000])
    """

    alpha: float = declare_option(
        0.9,
        "The fraction of the confidence that remains after each hop, between 0 and 1.",
        bind_check(
            checks.check_number,
            lambda alpha: 0 < alpha < 1,
            "between 0 and 1; for 1, use FeaturePropagation",
        ),
    )
    beta: float = declare_option(
        1.0,
        "The strength of the second stage. With 0, each column is filled by itself.",
        bind_check(
            checks.check_number, lambda beta: 0 <= beta < inf, "a finite number, at least 0"
        ),
    )

    @property
    def mixes_columns(self) -> bool:
        return self.beta > 0

    def get_tags(self) -> Tags:
        return replace(super().get_tags(), convergence_remedy="bring alpha nearer to 1")

    def solve(self, problem: Problem) -> Estimate:
        options = self._build_solver_options(problem)
        return propagate_with_confidence(problem, self.alpha, self.beta, options)
