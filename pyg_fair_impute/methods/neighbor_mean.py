"""Imputation by the mean of the known neighbours."""

from functools import partial

import torch
from torch import Tensor

from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.linalg import Adjacency, iter_column_blocks, select_entries
from pyg_fair_impute.methods.diffusion.averaging import compute_known_neighbor_mean


def estimate_neighbor_mean(problem: Problem) -> Estimate:
    """Fill each entry with its known neighbours' mean, or with the column mean if it has none."""
    x = problem.filled()
    for columns in iter_column_blocks(len(x), x.size(1), x.device):
        block = x[:, columns]
        missing = problem.missing[:, columns]
        select_entries(
            missing,
            compute_known_neighbor_mean(problem.adjacency, block, missing, fallback=block),
            block,
            out=block,
        )
    # A node of another type would pass a known value back to its own node, so folds are used there.
    is_direct = isinstance(problem.edges, Adjacency)
    leave_one_out = partial(_estimate_known_entries, problem) if is_direct else None
    return Estimate(problem, x, problem.missing, owned=True, leave_one_out=leave_one_out)


def _estimate_known_entries(problem: Problem) -> Tensor:
    adjacency, x = problem.adjacency.remove_self_loops(), problem.x
    mean = problem.graphs.spread(problem.mean.to(x.dtype))
    estimates = torch.empty_like(x)
    for columns in iter_column_blocks(len(x), x.size(1), x.device):
        estimates[:, columns] = compute_known_neighbor_mean(
            adjacency, x[:, columns], problem.missing[:, columns], mean[:, columns]
        )
    return estimates
