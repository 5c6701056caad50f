from pyg_fair_impute.data import checks
from pyg_fair_impute.transforms.options import bind_check, declare_option
from pyg_fair_impute.transforms.propagation import Propagation


class GraphRegularization(Propagation):
    """Propagates features and also smooths the known entries, for when they are noisy.

    At the fixed point a missing entry is its neighbours' mean ``P x``, and a known entry ``X``
    becomes ``beta · P x + (1 − beta) · X``. A known node with no edge keeps its value.

    Under ``projection="match"`` its known entries are assigned by rank too, except in a complete
    column that already meets an ε above 0. Known categories never change.

    Example:
        >>> path = torch.tensor([[0, 1, 2, 3], [1, 2, 3, 4]])
        >>> nan = float("nan")
        >>> data = Data(x=torch.tensor([0, nan, nan, nan, 8]), edge_index=path)
        >>> GraphRegularization(beta=0.25)(data).x.round(decimals=2)
        tensor([0.5700, 2.2900, 4.0000, 5.7100, 7.4300])
    """

    beta: float = declare_option(
        0.25,
        "The neighbours' weight in a known entry, between 0 and 1.",
        bind_check(
            checks.check_number,
            lambda beta: 0 < beta < 1,
            "between 0 and 1; for 0, use FeaturePropagation",
        ),
    )

    @property
    def smoothing(self) -> float:
        return self.beta
