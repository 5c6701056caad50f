"""Kernel decorators, which compile on first use, and the partitioning of work among threads."""

import threading
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.linalg.numba_runtime.cache import compile_cached
from pyg_fair_impute.linalg.numba_runtime.parallel import SERIAL, compile_parallel_loop
from pyg_fair_impute.linalg.processes import is_forked

# Without reference counts, passing an array to a helper is free. Kernels never allocate.
_JIT_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_cfunc_wrapper": True,
}

# The decorator for a helper that is inlined into kernels. Python code cannot call such a helper.
compile_inline: Callable[[Any], Any] = numba.njit(
    forceinline=True, no_cpython_wrapper=True, **_JIT_OPTIONS
)

# Numba's fallback thread pool aborts if two threads enter it at once.
_pool_lock = threading.Lock()


def get_thread_count() -> int:
    """Return torch's thread count, at most Numba's, or 1 after a fork, which breaks OpenMP."""
    return 1 if is_forked() else min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


class ParallelKernel:
    """A decorator for a kernel that loops over ``parallel_range(dispatcher, count)``.

    ``dispatcher`` is the function's first parameter, and callers omit it. The other arguments may
    be tensors, arrays and scalars.
    """

    def __init__(self, function: Any) -> None:
        self._compiled = compile_serial(function)

    def __call__(self, *args: Any) -> None:
        thread_count = get_thread_count()
        if thread_count == 1:
            return self._compiled(SERIAL, *args)
        with _pool_lock:
            torch_thread_count = torch.get_num_threads()
            dispatcher = compile_parallel_loop().address
            numba_thread_count = numba.get_num_threads()
            try:
                if numba_thread_count != thread_count:
                    numba.set_num_threads(thread_count)
                return self._compiled(dispatcher, *args)
            finally:
                if numba_thread_count != thread_count:
                    numba.set_num_threads(numba_thread_count)
                # Starting Numba's pool resets the thread count of the OpenMP runtime torch uses.
                if torch.get_num_threads() != torch_thread_count:
                    torch.set_num_threads(torch_thread_count)


def compile_serial(function: Any) -> Callable[..., Any]:
    """Return ``function`` as a single-threaded kernel that accepts tensors for its arrays."""
    compiled = compile_cached(function, **_JIT_OPTIONS)
    return lambda *args: compiled(*map(to_array, args))


def to_array(value: Any) -> Any:
    """Convert a tensor to a contiguous array, and return any other value unchanged.

    A non-contiguous tensor is copied, so a kernel's outputs must be contiguous.
    """
    return value.detach().contiguous().numpy() if isinstance(value, Tensor) else value


def flatten_matrix(matrix: Tensor) -> tuple[Tensor, int]:
    """Return a 1-D view from the first entry of ``matrix`` to its last, and its row stride.

    ``matrix`` is copied first unless its column stride is 1.
    """
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    length = (len(matrix) - 1) * matrix.stride(0) + matrix.size(1)
    return matrix.as_strided((length,), (1,)), matrix.stride(0)


def split_evenly(length: int, chunk_count: int | None = None) -> np.ndarray:
    """Return the boundaries of equal chunks of ``range(length)``, by default one per thread."""
    chunk_count = chunk_count or get_thread_count()
    return np.arange(chunk_count + 1, dtype=np.int64) * int(length) // chunk_count


def split_csr_rows(
    rowptr: Tensor | np.ndarray, row_cost: int, chunk_count: int | None = None
) -> np.ndarray:
    """Return the row boundaries of chunks of equal cost, by default one per thread.

    An edge costs 1, and a row costs ``row_cost`` in addition to its edges.
    """
    cumulative_cost = to_array(rowptr) + row_cost * np.arange(len(rowptr), dtype=np.int64)
    return np.searchsorted(cumulative_cost, split_evenly(cumulative_cost[-1], chunk_count))
