"""Baseline implementations.

Each ``prepare_*`` function does the untimed setup, such as passing the mask, and returns the call
to time.
"""

import numpy as np
import torch
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import splu
from torch_geometric.transforms import FeaturePropagation
from torch_geometric.utils import to_scipy_sparse_matrix


def prepare_pyg(data, num_iterations=40):
    transform = FeaturePropagation(data.missing_mask, num_iterations)
    return lambda: transform(data).x


def prepare_csr_loop(data, num_iterations=40):
    """Return an optimized form of PyG's loop: int32 CSR, a fused reset, and no input checks."""

    def run_iterations():
        row, col = data.edge_index
        degree = torch.bincount(row, minlength=data.num_nodes)
        rowptr = torch.nn.functional.pad(degree.cumsum(0), (1, 0)).int()
        scale = degree.float().rsqrt()
        matrix = torch.sparse_csr_tensor(
            rowptr, col.int(), scale[row] * scale[col], (data.num_nodes,) * 2
        )
        x = known = data.x.masked_fill(data.missing_mask, 0)
        missing = data.missing_mask.float()
        for _ in range(num_iterations):
            x = torch.addcmul(known, missing, matrix @ x)
        return x

    return run_iterations


def prepare_direct_solve(data):
    """Return a call that solves a connected graph's Laplacian system with SuperLU.

    If all columns have the same mask, they share one factorization.
    """

    def solve_columns():
        adjacency = to_scipy_sparse_matrix(data.edge_index, num_nodes=data.num_nodes)
        matrix = laplacian(adjacency.astype(np.float64)).tocsr()
        x = data.x.double().numpy()
        mask = data.missing_mask.numpy()
        if (mask == mask[:, :1]).all():
            column_sets = [list(range(x.shape[1]))]
        else:
            column_sets = [[column] for column in range(x.shape[1])]
        for columns in column_sets:
            free = mask[:, columns[0]]
            rows = matrix[free]
            factors = splu(
                rows[:, free].tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True}
            )
            x[np.ix_(free, columns)] = factors.solve(-rows[:, ~free] @ x[np.ix_(~free, columns)])
        return torch.from_numpy(x)

    return solve_columns
