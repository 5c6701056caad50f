"""Box constraints on the free entries."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.core import Estimate
from pyg_fair_impute.linalg import Segments


class Box(NamedTuple):
    """The range [graphs, F] that free entries must stay in, in the dtype of ``x``."""

    low: Tensor
    high: Tensor

    def clip_entries(self, x: Tensor, free: Tensor, graphs: Segments) -> Tensor:
        low, high = graphs.spread(self.low), graphs.spread(self.high)
        return torch.where(free, x.clamp(low, high), x)


def clip_estimate(estimate: Estimate, box: Box | None) -> Tensor:
    """Return ``estimate.x`` within ``box``, as a tensor that the caller may write into."""
    if box is not None:
        return box.clip_entries(estimate.x, estimate.free, estimate.problem.graphs)
    return estimate.x if estimate.owned else estimate.x.clone()
