from dataclasses import dataclass
from math import inf

import torch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_fair_impute.data import checks, get_node_sets, read_graph


@dataclass(eq=False)
class CapDegree(BaseTransform):
    """Transform that scales down ``edge_weight`` until each weighted degree is at most ``limit``.

    A GCN layer weights a node's own features by 1. If its neighbors' total weight is no more than
    that, group information that was removed from ``x`` cannot be fully reintroduced through the
    edges. This costs accuracy wherever the edges are more informative than the features.

    Each weight is multiplied by ``min(1, limit / d)``, where d is the larger weighted degree of
    its two endpoints. Self-loops do not count, and do not change; nor does ``x``, so ε still holds.
    The model must be passed ``edge_weight``, and must not normalize it away, as a mean does.

    Args:
        limit: The maximum weighted degree.

    Example:
        >>> star = torch.tensor([[0, 0, 1, 2], [1, 2, 0, 0]])
        >>> CapDegree(0.5)(Data(x=torch.zeros(3, 1), edge_index=star)).edge_weight
        tensor([0.2500, 0.2500, 0.2500, 0.2500])
    """

    limit: float = 1.0

    def __post_init__(self) -> None:
        self.limit = checks.check_number(
            "limit", self.limit, lambda limit: 0 < limit < inf, "a finite number above 0"
        )

    @torch.compiler.disable
    def forward(self, data: Data) -> Data:
        if not isinstance(data, Data) or data.edge_index is None:
            raise ValueError(
                "CapDegree needs a Data with an edge_index: apply it before ToSparseTensor, and "
                f"to one node type at a time (got a {type(data).__name__} without one)"
            )
        (nodes,) = get_node_sets(data)
        edge_index = torch.as_tensor(data.edge_index, device=nodes.device)
        if data.edge_weight is None:
            # A layer sends a message over each copy of a duplicate edge, so each must count.
            unit_weight = torch.ones(edge_index.numel() // 2, device=nodes.device)
            nodes.set_node_attribute("edge_weight", unit_weight, split_like="edge_index")
        degree = read_graph(nodes).degree[:, 0]
        weight = torch.as_tensor(data.edge_weight, device=nodes.device)
        row, col = edge_index.reshape(2, -1).long()
        loop_mask = row == col
        loop_weight = weight.reshape(-1)[loop_mask].double()
        degree = degree.index_add(0, row[loop_mask], loop_weight, alpha=-1)
        scale = self.limit / torch.maximum(degree[row], degree[col]).clamp(min=self.limit)
        scale = scale.masked_fill(loop_mask, 1).view_as(weight)
        dtype = weight.dtype if weight.is_floating_point() else torch.get_default_dtype()
        data.edge_weight = (weight * scale).to(dtype).to(nodes.input_device)
        return data
