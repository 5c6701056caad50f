from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.transforms.imputer import Imputer


class GlobalMean(Imputer):
    """Fills a missing entry with the mean of its column's known values. It needs no edges.

    Example:
        >>> data = Data(x=torch.tensor([0.0, float("nan"), 8.0]))
        >>> GlobalMean()(data).x
        tensor([0., 4., 8.])
    """

    uses_graph = False
    mixes_columns = False

    def solve(self, problem: Problem) -> Estimate:
        return Estimate.filling(problem, leave_one_out=problem.graphs.spread(problem.mean))
