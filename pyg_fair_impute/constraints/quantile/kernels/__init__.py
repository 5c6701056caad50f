"""The kernels of quantile matching, implemented in torch and Numba."""

from pyg_fair_impute.constraints.quantile.kernels.protocol import QuantileKernels
from pyg_fair_impute.linalg.backends.dispatch import KernelDispatcher

KERNELS = KernelDispatcher[QuantileKernels](__name__)
