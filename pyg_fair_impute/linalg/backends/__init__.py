"""The sparse and segmented primitives, implemented in torch, Numba and Triton."""

from pyg_fair_impute.linalg.backends.dispatch import KernelDispatcher
from pyg_fair_impute.linalg.backends.protocol import Backend

BACKENDS = KernelDispatcher[Backend](__name__)

select_backend = BACKENDS.select_by_size
# Compiled kernels save most of a solve's iterations or launches, so they serve any size.
select_solver_backend = BACKENDS.select_by_device
