"""Forcing a backend, so that small inputs reach every implementation of a kernel."""

from contextlib import contextmanager

import pytest

from pyg_fair_impute.linalg.backends import dispatch
from pyg_fair_impute.linalg.backends.torch import dense

# Read at import, so that a nested ``force_backend`` can undo the enclosing one.
_is_numba_enabled = dispatch.is_numba_enabled


@contextmanager
def force_backend(name):
    """Run CPU tensors of any size through the kernels of ``name``, "torch" or "numba".

    The dense solver for tiny graphs is disabled too. CUDA tensors still use their device's kernels,
    and kernels that autograd must trace still use torch's. The innermost context applies.
    """
    is_numba_enabled = {"torch": lambda: False, "numba": _is_numba_enabled}[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dense, "MAX_DENSE_ENTRIES", 0)
        patch.setattr(dispatch, "MIN_KERNEL_ENTRIES", 1)
        patch.setattr(dispatch, "is_numba_enabled", is_numba_enabled)
        yield
