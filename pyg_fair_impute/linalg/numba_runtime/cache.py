"""Compilation with an optional disk cache that is invalidated when inlined code changes."""

import hashlib
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba


def compile_cached(function: Any, jit: Any = numba.njit, **options: Any) -> Any:
    """Return ``jit(**options)(function)``, cached on disk if a cache directory is writable.

    Numba keys its cache on a function's name and source file, and misses changes to what it inlines
    from other files. So the name gets a hash of ``linalg`` and of the subpackage that defines
    ``function``.
    """
    subpackage = function.__module__.split(".")[1]
    renamed = FunctionType(function.__code__, function.__globals__)
    renamed.__qualname__ = f"{function.__qualname__}_{_hash_sources(subpackage)}"
    try:
        return jit(cache=True, **options)(renamed)
    except RuntimeError:  # No cache directory is writable.
        return jit(**options)(renamed)


@cache
def _hash_sources(subpackage: str) -> str:
    root = Path(__file__).parents[2]
    paths = {path for name in ("linalg", subpackage) for path in (root / name).rglob("*.py")}
    content = b"".join(path.read_bytes() for path in sorted(paths))
    return hashlib.sha256(content).hexdigest()[:12]
