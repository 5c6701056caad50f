"""Selection of the torch, Numba or Triton implementation of a set of kernels."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

from torch import Tensor, compiler

from pyg_fair_impute.linalg.tensors import tracks_grad

# Below this many entries torch is as fast as Numba, and needs no compilation.
MIN_KERNEL_ENTRIES = 20_000


class KernelDispatcher[Kernels]:
    """Selects among the submodules ``torch``, ``numba`` and ``triton`` of a package.

    ``torch`` defines every function of the protocol ``Kernels``. The others are imported on first
    use, and may be absent or define only some of the functions.
    """

    def __init__(self, package: str) -> None:
        self._package = package

    def select_by_size(self, entry_count: int, *tensors: Tensor | None) -> Kernels:
        """Return Numba's kernels for a large CPU input that needs no gradient, or else torch's."""
        if entry_count < MIN_KERNEL_ENTRIES or tracks_grad(*tensors):
            return self.load_kernels("torch")
        on_cpu = all(tensor is None or tensor.is_cpu for tensor in tensors)
        return self.load_kernels("numba" if on_cpu and is_numba_enabled() else "torch")

    def select_by_device(self, x: Tensor) -> Kernels:
        """Return the compiled kernels for the device of ``x``, whatever its size."""
        if x.is_cpu and is_numba_enabled():
            return self.load_kernels("numba")
        return self.load_kernels("triton" if x.is_cuda and is_triton_available() else "torch")

    def load_kernels(self, backend_name: str) -> Kernels:
        """Return one backend's kernels, with torch's in place of those that it lacks."""
        return _load_kernels(self._package, backend_name)


@cache
def is_numba_enabled() -> bool:
    import numba  # Slow to import.

    return not numba.config.DISABLE_JIT


@cache
def is_triton_available() -> bool:
    try:
        import triton.language  # noqa: F401
    except ImportError:
        return False
    return True


@cache
def _load_kernels(package: str, backend_name: str) -> Any:
    fallback = import_module(f"{package}.torch")
    if backend_name == "torch" or find_spec(f"{package}.{backend_name}") is None:
        return fallback
    functions = vars(fallback) | vars(import_module(f"{package}.{backend_name}"))
    # torch.compile must not trace into compiled kernels.
    return SimpleNamespace(**{name: compiler.disable(functions[name]) for name in fallback.__all__})
