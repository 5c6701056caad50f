"""Hop distances by breadth-first search."""

import torch
from torch import Tensor

from pyg_fair_impute.linalg.adjacency import Adjacency

# Each check of the frontier synchronizes with a GPU, and an extra level changes nothing.
_GPU_CHECK_INTERVAL = 4


@torch.no_grad()
def compute_hop_distances(adjacency: Adjacency, sources: Tensor) -> Tensor:
    """Compute each node's distance to the nearest of ``sources`` [N, C], or −1 if unreachable.

    One matrix product advances every column by one hop. Edges of weight zero are ignored.
    """
    dtype = torch.float32 if adjacency.weight is None else adjacency.weight.dtype
    visited = frontier = sources.to(dtype)
    level_count = 0
    levels_visited = torch.zeros_like(visited)
    while (level_count % _GPU_CHECK_INTERVAL and not sources.is_cpu) or frontier.amax() > 0:
        level_count += 1
        levels_visited += visited
        frontier = (adjacency @ frontier).sign_().sub_(visited).relu_()
        visited += frontier
    return (level_count - levels_visited).int().masked_fill_(visited == 0, -1)
