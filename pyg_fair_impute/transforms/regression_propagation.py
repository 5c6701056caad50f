from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.methods.regression.propagation import propagate_with_regression
from pyg_fair_impute.transforms.solving import SolvingImputer


class RegressionPropagation(SolvingImputer):
    """Learns the weights of the neighbours and of the node's other columns, with nothing to tune.

    Every known entry is estimated as if it were missing, and ridge regressions learn from the
    errors, column by column: first a combination of means over one and two hops, which is
    propagated to the entries further out; then a correction from the node's other columns; then a
    curve, which sharpens 0/1 columns. What predicts no better than chance gets no weight, so
    useless edges give about the column's mean. With no edges, it learns from the other columns.

    Labels and groups play no part in the prediction. Without ``epsilon``, the filled values stay
    within the range of the known ones.

    A column with few known values borrows the weights that fit all columns together. Columns that
    always go missing together are not used for each other. Values that lie beyond the 5th or
    95th percentile by more than ten times their distance are clipped before it learns. It assumes
    that missing entries resemble known ones, and its time grows with the square of the columns.

    A fit on a graph also learns the regressions without edges. A new node gets a weighted mean of
    both predictions, by its number of neighbours: the weights are learned on sparser subgraphs. A
    node that reaches no known value, its own included, gets the column's mean.

    Example:
        The edges say nothing here, but the second column follows the first.

        >>> first = torch.randn(500, generator=torch.Generator().manual_seed(0))
        >>> x = torch.stack([first, 2 * first], 1)
        >>> x[:50, 1] = float("nan")
        >>> ring = torch.stack([torch.arange(500), torch.arange(500).roll(1)])
        >>> filled = RegressionPropagation()(Data(x=x, edge_index=ring)).x
        >>> bool((filled[:50, 1] - 2 * first[:50]).abs().mean() < 0.1)
        True
    """

    needs_graph = False

    def solve(self, problem: Problem) -> Estimate:
        return propagate_with_regression(problem, self._build_solver_options(problem))
