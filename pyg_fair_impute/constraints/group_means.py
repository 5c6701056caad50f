"""The group means of an estimate, and the range that each can be moved in."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from pyg_fair_impute.constraints.box import Box
from pyg_fair_impute.core import Estimate, Groups
from pyg_fair_impute.linalg import Summary
from pyg_fair_impute.linalg.segments import MIN_ROUNDING_ERROR

# Values far from zero round coarsely, but a gap of this fraction of their range is never rounding.
_MAX_SLACK_FRACTION = 1 / 32


@dataclass(frozen=True, eq=False)
class GroupMeans:
    """Lazy statistics in float64: [graphs, groups, F] by group, and [graphs, F] by graph."""

    estimate: Estimate
    groups: Groups
    box: Box | None

    @cached_property
    def x(self) -> Tensor:
        """The estimate, clipped to the bounds."""
        x, free = self.estimate.x, self.estimate.free
        return x if self.box is None else self.box.clip_entries(x, free, self.groups.graphs)

    @cached_property
    def sizes(self) -> Tensor:
        """The group sizes [graphs, groups, 1], with 1 for a group that a graph lacks."""
        return self.groups.sizes[:, :, None].clamp(min=1).double()

    @cached_property
    def values(self) -> Tensor:
        return self.groups.reshape_by_group(self.cell_summary.total) / self.sizes

    @cached_property
    def gap(self) -> Tensor:
        return self.groups.compute_gap(self.values.detach())

    @cached_property
    def cell_summary(self) -> Summary:
        """A summary [graphs · (groups + 1), F], with a row for each graph's nodes in no group."""
        return self.groups.cells.summarize(self.x)

    @cached_property
    def fixed_summary(self) -> Summary:
        """Like ``cell_summary``, over the entries that may not move."""
        return self.groups.cells.summarize(self.estimate.x, skip=self.estimate.free)

    @cached_property
    def graph_summary(self) -> Summary:
        """A summary of each column of each graph, nodes in no group included."""
        size, total, low, high = (
            table.detach().unflatten(0, (self.groups.graphs.count, -1))
            for table in self.cell_summary
        )
        return Summary(size.sum(1), total.sum(1), low.amin(1), high.amax(1))

    @cached_property
    def slack(self) -> Tensor:
        """How far a gap may exceed ε through rounding, and still count as met."""
        summary = self.graph_summary
        slack = self.rounding_error.minimum(_MAX_SLACK_FRACTION * summary.range)
        # A constant column has no gap, however the rounding of its long sums accumulates.
        sum_error = (summary.range == 0) * summary.size * torch.finfo(torch.float64).eps
        return slack.maximum(sum_error.clamp(min=MIN_ROUNDING_ERROR) * summary.magnitude)

    @cached_property
    def rounding_error(self) -> Tensor:
        """The most that rounding a result to its dtype can add to a gap."""
        summary = self.graph_summary
        return self.estimate.problem.rounding * summary.magnitude * (summary.range > 0)

    @cached_property
    def free_count(self) -> Tensor:
        fixed_count = self.groups.reshape_by_group(self.fixed_summary.size)
        return self.sizes * ~self.groups.absent - fixed_count

    @property
    def fixed_total(self) -> Tensor:
        return self.groups.reshape_by_group(self.fixed_summary.total)

    @cached_property
    def mean_limits(self) -> tuple[Tensor, Tensor]:
        """The highest of the groups' minimum means, and the lowest of their maximum means."""
        is_movable = self.free_count > 0
        limits = []
        for side, infinity in enumerate((-torch.inf, torch.inf)):
            limit = self.values.masked_fill(is_movable | self.groups.absent, infinity)
            if self.box is not None:
                bound = self.box[side].double()[:, None]
                total = self.fixed_total + self.free_count * bound.nan_to_num(0, 0, 0)
                limit = torch.where(is_movable & bound.isfinite(), total / self.sizes, limit)
            limits.append(limit)
        return limits[0].amax(1), limits[1].amin(1)

    @property
    def min_gap(self) -> Tensor:
        """The smallest gap that any correction can reach."""
        floor, ceiling = self.mean_limits
        return (floor - ceiling).clamp(min=0)

    def exceeds_epsilon(self, epsilon: Tensor) -> Tensor:
        return self.gap > epsilon + self.slack

    def compute_max_shift(self, corrected: Tensor) -> Tensor:
        """Return the largest distance between an entry of ``corrected`` and that of ``x``."""
        return self.groups.graphs.summarize((corrected - self.x).detach()).magnitude
