from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.methods.neighbor_mean import estimate_neighbor_mean
from pyg_fair_impute.transforms.imputer import Imputer


class NeighborMean(Imputer):
    """Fills a missing entry with the weighted mean of its known neighbours.

    With no known neighbour, it takes the mean of its column's known values.

    Example:
        >>> path = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 4]])
        >>> nan = float("nan")
        >>> data = Data(x=torch.tensor([0, nan, nan, nan, 8]), edge_index=path)
        >>> NeighborMean()(data).x
        tensor([0., 0., 4., 8., 8.])
    """

    mixes_columns = False

    def solve(self, problem: Problem) -> Estimate:
        return estimate_neighbor_mean(problem)
