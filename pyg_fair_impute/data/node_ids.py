"""Reading the nodes' ids, which break ties between equal rows."""

from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from pyg_fair_impute.data.nodes import NodeSet


def read_id_hashes(nodes: NodeSet) -> Tensor | None:
    """Return an int64 for each node's ``node_ids`` or else ``n_id``, or None if it has neither."""
    for name in "node_ids", "n_id":
        ids = nodes.get_node_attribute(name)
        if not isinstance(ids, Tensor | np.ndarray | list | tuple):
            continue
        if not isinstance(ids, Tensor) or ids.is_floating_point():
            ids = hash_ids(nodes.to_node_list(ids))
        if ids.shape == (nodes.num_nodes,):
            return ids.to(nodes.device, torch.long)
    return None


def hash_ids(ids: Any) -> Tensor:
    """Return integer ids unchanged, and a hash of any others that is equal in every process."""
    index = ids if isinstance(ids, pd.Index) else pd.Index(ids, tupleize_cols=False)
    if index.dtype.kind in "iu":
        return torch.from_numpy(index.to_numpy(np.int64).copy())
    texts = np.array([str(value) for value in index], dtype=object)
    return torch.from_numpy(pd.util.hash_array(texts, categorize=False).view(np.int64))
