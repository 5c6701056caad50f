"""The reader of published edge lists."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch_geometric.utils import remove_self_loops, to_undirected


def read_edge_list(path: Path, num_nodes: int) -> Tensor:
    """Return the sorted, symmetric `edge_index`, without self-loops, of a file of id pairs."""
    message = (
        f"edges must be a text file with two row indices from 0 to {num_nodes - 1} on each "
        f"line. Check that {path} is this dataset's edge list"
    )
    try:
        pairs = np.loadtxt(path, ndmin=2)
    except ValueError as error:
        raise ValueError(f"{message} (got: {error})") from error
    if pairs.shape[1] != 2:
        raise ValueError(f"{message} (got a table of shape {list(pairs.shape)})")
    is_valid = (pairs >= 0) & (pairs < num_nodes) & (pairs == pairs.round())
    if not is_valid.all():
        raise ValueError(f"{message} (got the id {pairs[~is_valid][0]:g})")
    edge_index, _ = remove_self_loops(torch.from_numpy(pairs.T).long())
    return to_undirected(edge_index, num_nodes=num_nodes)
