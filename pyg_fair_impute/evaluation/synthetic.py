"""A synthetic graph that a sweep resamples for each seed."""

from dataclasses import asdict, dataclass

from torch_geometric.data import Data

from pyg_fair_impute.datasets import two_group_sbm


@dataclass(frozen=True)
class Synthetic:
    """A synthetic dataset: the arguments of ``datasets.two_group_sbm``, except the seed.

    Example:
        >>> Synthetic(200, group_fraction=0.3)(seed=1).num_nodes
        200
    """

    num_nodes: int = 1000
    group_fraction: float = 0.5
    intra: float | None = None
    inter: float | None = None
    num_features: int = 10

    def __call__(self, seed: int) -> Data:
        return two_group_sbm(**asdict(self), seed=seed)
