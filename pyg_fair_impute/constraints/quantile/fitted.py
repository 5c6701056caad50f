"""Quantile matching for new nodes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pyg_fair_impute.constraints.base import FittedCorrection
from pyg_fair_impute.constraints.box import Box, clip_estimate
from pyg_fair_impute.constraints.quantile.kernels import KERNELS
from pyg_fair_impute.constraints.quantile.matcher import find_prefilled
from pyg_fair_impute.constraints.quantile.quantile_map import QuantileMap, round_to_support
from pyg_fair_impute.constraints.tie_breaking import TieBreaker
from pyg_fair_impute.core import Estimate, Groups, Problem
from pyg_fair_impute.linalg import tracks_grad


@dataclass(frozen=True, eq=False)
class FittedQuantileMap(FittedCorrection):
    """Matching for new nodes.

    Attributes:
        maps_known: [F], where free entries that are known are mapped too.
        uninformed_map: For the entries that the imputer knows nothing about, if it differs.
    """

    quantile_map: QuantileMap
    maps_known: Tensor
    uninformed_map: QuantileMap | None = None

    def apply(
        self, estimate: Estimate, groups: Groups, box: Box | None, tie_breaker: TieBreaker
    ) -> Tensor:
        problem, x = estimate.problem, estimate.x.detach()
        is_mapped = estimate.free
        if is_mapped is not problem.missing:
            is_mapped = is_mapped & (self.maps_known | tie_breaker.missing)
        columns, support = self.quantile_map.columns, self.quantile_map.support
        inputs = x
        if support is not None and (is_prefilled := find_prefilled(estimate)) is not None:
            rounded = x.index_copy(1, columns, round_to_support(support, x[:, columns].T).T)
            inputs = rounded.where(is_prefilled, x)
        maps = [(self.quantile_map, inputs, is_mapped)]
        if self.uninformed_map is not None and (is_uninformed := find_uninformed(estimate)).any():
            maps.append((self.uninformed_map, expand_mean(problem), is_uninformed))
        clipped = clip_estimate(estimate, box)
        is_tracked = tracks_grad(clipped, estimate.x)
        out = clipped.detach().clone() if is_tracked else clipped.contiguous()
        nodes = tie_breaker.inexact, tie_breaker.row_hashes, groups.index
        for quantile_map, inputs, mask in maps:
            KERNELS.select_by_device(x).apply_quantile_map(quantile_map, inputs, mask, *nodes, out)
        if not is_tracked:
            return out
        has_map = torch.zeros_like(self.maps_known).index_fill_(0, columns, True)
        # A straight-through gradient.
        return torch.where(is_mapped & has_map, out - (x - estimate.x), clipped)


def expand_mean(problem: Problem) -> Tensor:
    """Return the estimate [N, F] of an imputer that knows nothing: each column's mean."""
    return problem.mean.detach().to(problem.x.dtype).expand_as(problem.x)


def find_uninformed(estimate: Estimate) -> Tensor:
    """Return the missing entries that got the mean, or whose node has no edge or known value."""
    problem = estimate.problem
    is_unknown = problem.find_isolated_empty_nodes()[:, None]
    return problem.missing & ((estimate.x == expand_mean(problem)) | is_unknown)
