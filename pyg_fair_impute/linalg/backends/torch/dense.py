"""Dense matrices and direct solves, for very small graphs."""

import torch
from torch import Tensor

from pyg_fair_impute.linalg.solve.operator import CsrMatrix
from pyg_fair_impute.linalg.solve.system import LinearSystem
from pyg_fair_impute.linalg.tensors import cache_on_owner

# Up to this many entries in total, one dense matrix per column is the fastest method.
MAX_DENSE_ENTRIES = 40_000


def fits_dense_solve(x: Tensor) -> bool:
    """Return whether an [N, N] matrix for each column of ``x`` is within ``MAX_DENSE_ENTRIES``."""
    return len(x) * x.numel() <= MAX_DENSE_ENTRIES


def solve_dense(system: LinearSystem, roundoff: Tensor | float, tol: float | None) -> Tensor | None:
    """Solve ``system`` by LU factorization, and return each column's error bound.

    The bound is the one derived in ``jacobi``, in a form that holds for every ``ErrorNorm``. If it
    exceeds the tolerance in any column, nothing is written to ``system.x`` and None is returned.

    Args:
        roundoff: The part of a residual that rounding may hide.
        tol: The tolerance relative to the solution's norm, or None for an absolute tolerance of 1.
    """
    operator = system.operator
    adjacency = operator.adjacency
    free = operator.free
    coefficient = (operator.damping * adjacency.inverse_degree).t()[:, :, None]
    identity = torch.eye(len(free), dtype=torch.float64, device=free.device)
    matrices = torch.addcmul(identity, coefficient, build_dense_matrix(adjacency), value=-1)
    # Two right-hand sides per column: one for the solution, and one for the hitting times.
    rhs = torch.stack([system.build_initial_guess().double(), free], 2).transpose(0, 1)
    # A numerically singular matrix is detected by its residuals.
    solutions = torch.linalg.solve_ex(matrices, rhs)[0]
    residuals = torch.baddbmm(rhs, matrices, solutions, alpha=-1)
    max_residual, hitting_time_residual = residuals.abs_().amax(1).unbind(1)
    y, hitting_times = solutions.permute(2, 1, 0)

    diagonal = operator.compute_diagonal(torch.float64)
    norm_factor = ((operator.norm_weight / diagonal).amax(0) * diagonal.sum(0)).sqrt_()
    # Divided by a positive ``margin``, the computed hitting times bound the exact ones.
    margin = 1 - hitting_time_residual
    scaled_bound = norm_factor * hitting_times.amax(0) * (max_residual + roundoff)
    scaled_tol = margin if tol is None else margin * tol * operator.compute_norm(y)
    if not ((scaled_bound <= scaled_tol).all() and hitting_time_residual.max() < 1):
        return None
    system.write_solution(y)
    return scaled_bound.div_(margin)


@cache_on_owner
def build_dense_matrix(matrix: CsrMatrix) -> Tensor:
    """Return ``matrix`` as a dense float64 tensor, detached from autograd."""
    num_nodes = len(matrix.rowptr) - 1
    flat_matrix = matrix.col.new_zeros(num_nodes * num_nodes, dtype=torch.float64)
    flat_index = torch.add(matrix.col, matrix.row, alpha=num_nodes).long()
    values = 1 if matrix.weight is None else matrix.weight.detach().double()
    return flat_matrix.scatter_(0, flat_index, values).view(num_nodes, num_nodes)
