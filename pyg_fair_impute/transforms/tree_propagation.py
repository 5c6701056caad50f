"""Pickles refer to ``TreePropagation`` by this module's path."""

from dataclasses import replace

from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.methods.trees import propagate_with_trees
from pyg_fair_impute.pipeline import Tags
from pyg_fair_impute.transforms.options import declare_seed
from pyg_fair_impute.transforms.solving import SolvingImputer


class TreePropagation(SolvingImputer):
    """Learns each column with boosted trees, from the other columns and any neighbours.

    It is the most accurate imputer here, and the one for a table. The trees start from the estimate
    of :class:`RegressionPropagation`, and count as far as they improve on it for rows held out.
    They are scikit-learn's, run on the CPU, and pass no gradient to the filled values.

    Labels and groups play no part in the prediction. Without ``epsilon``, the filled values stay
    within the range of the known ones.

    A column's trees read up to 32 other columns, the most correlated, and any means over the
    neighbours. They learn from up to 50,000 known rows; with fewer than 50, the regression stands.
    They tell up to 32 common categories apart, and the rarer ones go by the regression and by
    counts beside another column's values.

    A fit on a graph also grows a smaller set of trees without edges, for new nodes with few
    neighbours, and weights the two sets as :class:`RegressionPropagation` does.

    Example:
        A regression cannot follow this bend.

        >>> from pyg_fair_impute import RegressionPropagation
        >>> first = torch.linspace(-1, 1, 1000)
        >>> x = torch.stack([first, first.abs()], 1)
        >>> x[::10, 1] = float("nan")
        >>> def error(imputer):
        ...     return (imputer(Data(x=x)).x[:, 1] - first.abs()).abs().mean()
        >>> bool(error(TreePropagation()) < error(RegressionPropagation()) / 5)
        True
    """

    seed: int = declare_seed("Chooses the rows held out, and the columns that each split may use.")

    needs_graph = False

    def get_tags(self) -> Tags:
        return replace(
            super().get_tags(), scores_categories=True, pickle_only_state="trees of scikit-learn"
        )

    def solve(self, problem: Problem) -> Estimate:
        return propagate_with_trees(problem, self._build_solver_options(problem), self.seed % 2**32)
