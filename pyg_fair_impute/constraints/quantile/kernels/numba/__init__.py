"""The quantile kernels in numba."""

from pyg_fair_impute.constraints.quantile.kernels.numba.matching import deal, place, pool, rank
from pyg_fair_impute.constraints.quantile.kernels.numba.quantile_map import climb

__all__ = ["climb", "deal", "place", "pool", "rank"]
