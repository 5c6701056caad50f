"""The sparse-dense matrix product."""

import warnings

import torch
from torch import Tensor

from pyg_fair_impute.linalg.backends.torch.dense import build_dense_matrix, fits_dense_solve
from pyg_fair_impute.linalg.solve.operator import CsrMatrix
from pyg_fair_impute.linalg.tensors import cache_on_owner


def multiply_sparse(matrix: CsrMatrix, x: Tensor) -> Tensor:
    if x.dtype == torch.float64 and fits_dense_solve(x):
        return build_dense_matrix(matrix) @ x
    return build_sparse_tensor(matrix, x.dtype) @ x


@cache_on_owner
def build_sparse_tensor(matrix: CsrMatrix, dtype: torch.dtype) -> Tensor:
    """Return ``matrix`` as a torch CSR tensor of ``dtype``, detached from autograd."""
    if matrix.weight is None:
        values = torch.ones_like(matrix.col, dtype=dtype)
    else:
        values = matrix.weight.detach().to(dtype)
    num_nodes = len(matrix.rowptr) - 1
    shape = num_nodes, num_nodes
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        return torch.sparse_csr_tensor(
            matrix.rowptr, matrix.col, values, shape, device=values.device, check_invariants=False
        )
