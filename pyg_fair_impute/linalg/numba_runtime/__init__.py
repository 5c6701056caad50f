"""Runtime support for Numba kernels: SIMD vectors, a shared parallel loop and a disk cache."""
