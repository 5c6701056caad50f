"""The quantile kernels in torch."""

from pyg_fair_impute.constraints.quantile.kernels.torch.matching import (
    argsort_estimates,
    assign_quantiles,
    bin_known_values,
    sample_quantiles,
)
from pyg_fair_impute.constraints.quantile.kernels.torch.predictive import (
    assign_predictive_quantiles,
)
from pyg_fair_impute.constraints.quantile.kernels.torch.quantile_map import (
    apply_quantile_map,
    compute_sample_keys,
)

__all__ = [
    "apply_quantile_map",
    "argsort_estimates",
    "assign_predictive_quantiles",
    "assign_quantiles",
    "bin_known_values",
    "compute_sample_keys",
    "sample_quantiles",
]
