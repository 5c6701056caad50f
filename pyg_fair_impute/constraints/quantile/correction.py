"""The correction that applies quantile matching to an estimate."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pyg_fair_impute.constraints.base import Correction, FittedCorrection, FittedIdentity
from pyg_fair_impute.constraints.box import Box, clip_estimate
from pyg_fair_impute.constraints.quantile.fitting import fit_matching
from pyg_fair_impute.constraints.quantile.matcher import Entries, Matcher
from pyg_fair_impute.constraints.quantile.matching import Binding
from pyg_fair_impute.core import Estimate, Groups
from pyg_fair_impute.linalg import tracks_grad


@dataclass(eq=False)
class QuantileCorrection(Correction):
    """Matching of the active columns. All tables are [graphs, F].

    Attributes:
        is_constrained: Where the requested ε is finite, even with no free entry or only one group.
        is_active: Where entries are matched. Other columns are only clipped to ``bounds``.
        binding: Where the groups changed the result of ``apply``.
    """

    matcher: Matcher
    is_constrained: Tensor
    is_active: Tensor
    bounds: Box | None
    binding: Binding = field(init=False)

    def apply(self, estimate: Estimate, groups: Groups) -> Tensor:
        entries, clipped = Entries.from_estimate(estimate), clip_estimate(estimate, self.bounds)
        if not tracks_grad(estimate.x, *self.bounds or ()):
            self.binding = self.matcher.match_entries(entries, self.is_active, clipped)
            return clipped
        matched = entries.x.clone()
        self.binding = self.matcher.match_entries(entries, self.is_active, matched)
        # A straight-through gradient.
        matched = matched - (entries.x - estimate.x)
        return torch.where(groups.graphs.spread(self.is_active), matched, clipped)

    def freeze(
        self, estimate: Estimate, groups: Groups, result: Tensor, epsilon: Tensor
    ) -> FittedCorrection:
        if not self.is_constrained.any():
            return FittedIdentity()
        matcher = replace(self.matcher, epsilon=epsilon.where(self.is_constrained, torch.inf))
        return fit_matching(matcher, estimate, result, self.is_active, self.binding)
