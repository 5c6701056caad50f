"""A batched Lanczos iteration for the largest eigenvalue of non-negative symmetric matrices.

SciPy's ``eigsh`` takes one matrix at a time, which is typically twice as slow on the benchmark
graphs, and it can fail to converge when edge weights span six or more orders of magnitude.
"""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

_ACCURACY = 1e-7
# A Lanczos vector with a smaller norm is rounding error: the Krylov space is invariant.
_BREAKDOWN_NORM = 1e-13


def compute_largest_eigenvalues(matvec: Callable[[Tensor], Tensor], support: Tensor) -> Tensor:
    """Return the largest eigenvalue of each column's matrix, within 1e-7, in O(N · C) memory.

    Args:
        matvec: Multiplies each column of a float64 [N, C] tensor by that column's matrix,
            whose norm is at most 1.
        support: Boolean [N, C]. It covers the non-zero rows of each column's matrix.
    """
    # The dominant eigenvector is non-negative, so its cosine with a constant start vector is at
    # least 1/√N. The largest Ritz value is then within √N residual norms of the largest
    # eigenvalue, and not just of some eigenvalue.
    tolerance = _ACCURACY / math.sqrt(max(1, len(support)))
    vector, beta = _normalize_columns_(support.double())
    previous_vector = torch.zeros_like(vector)
    # The diagonal and the off-diagonal of each column's tridiagonal matrix.
    alphas: list[Tensor] = []
    betas: list[Tensor] = []
    eigenvalues = np.full(support.size(1), np.nan)
    next_check = 8
    max_iterations = 1000 + 20 * len(support)
    for iteration in range(1, max_iterations):
        residual = matvec(vector).addcmul_(previous_vector, beta, value=-1)
        alpha = (residual * vector).sum(0)
        previous_vector = vector
        vector, beta = _normalize_columns_(residual.addcmul_(vector, alpha, value=-1))
        alphas.append(alpha)
        betas.append(beta)
        if iteration == next_check:
            next_check += max(4, iteration // 4)
            _record_converged(eigenvalues, torch.stack(alphas), torch.stack(betas), tolerance)
            if not np.isnan(eigenvalues).any():
                return torch.from_numpy(eigenvalues).to(support.device)
    raise RuntimeError(
        f"The largest eigenvalue did not converge in {max_iterations} Lanczos iterations"
    )


def _normalize_columns_(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Normalize the columns in place, and return them and their norms, or zeros on breakdown."""
    norm = vectors.square().sum(0).sqrt()
    is_nonzero = norm > _BREAKDOWN_NORM
    return vectors.mul_(norm.reciprocal().where(is_nonzero, 0)), norm * is_nonzero


def _record_converged(
    eigenvalues: np.ndarray, alphas: Tensor, betas: Tensor, tolerance: float
) -> None:
    """Replace each NaN of ``eigenvalues`` by its largest Ritz value, if that has converged."""
    from scipy.linalg import eigh_tridiagonal  # Slow to import, and needed only here.

    diagonal = alphas.T.cpu().numpy()
    off_diagonal = betas.T.cpu().numpy()
    last = len(alphas) - 1
    for column in np.flatnonzero(np.isnan(eigenvalues)):
        ritz_value, eigenvector = eigh_tridiagonal(
            diagonal[column], off_diagonal[column, :-1], select="i", select_range=(last, last)
        )
        residual_norm = off_diagonal[column, -1] * abs(eigenvector[-1, 0])
        if residual_norm <= tolerance:
            eigenvalues[column] = ritz_value[0]
