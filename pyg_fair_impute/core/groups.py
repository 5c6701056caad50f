"""The groups of nodes that are compared."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from pyg_fair_impute.linalg import Segments


@dataclass(frozen=True, eq=False)
class Groups:
    """Each node's group, numbered from 0. The number ``count`` means "in no group".

    Attributes:
        labels: The user's value for each group, in sorted order; tuples for intersections.
            Where a batch has more than 64 between its graphs, each graph numbers its own
            groups, and these are the numbers.
    """

    index: Tensor
    labels: list[Any]
    graphs: Segments

    @property
    def count(self) -> int:
        return len(self.labels)

    @cached_property
    def cell(self) -> Tensor:
        """Each node's cell in the table of graphs × groups, whose last column is "no group"."""
        graph = self.graphs.index
        return self.index if graph is None else self.index + (self.count + 1) * graph

    @cached_property
    def cells(self) -> Segments:
        return Segments.from_index(self.cell, (self.count + 1) * self.graphs.count)

    @cached_property
    def sizes(self) -> Tensor:
        """The node counts [graphs, groups]. A graph of a batch need not have every group."""
        return self.reshape_by_group(self.cells.sizes)

    @cached_property
    def absent(self) -> Tensor:
        """Whether a graph lacks a group, as [graphs, groups, 1]."""
        return self.sizes[:, :, None] == 0

    def merge_groups(self) -> "Groups":
        """Return one group that holds every node."""
        return Groups(torch.zeros_like(self.index), [None], self.graphs)

    def reshape_by_group(self, per_cell: Tensor) -> Tensor:
        """Reshape [cells, ...] to [graphs, groups, ...], dropping "no group"."""
        return per_cell.unflatten(0, (self.graphs.count, self.count + 1))[:, :-1]

    def reshape_by_cell(self, per_group: Tensor) -> Tensor:
        """Reshape [graphs, groups, columns] to [cells, columns], with zero for "no group"."""
        return torch.nn.functional.pad(per_group, (0, 0, 0, 1)).flatten(0, 1)

    def compute_means(self, x: Tensor) -> Tensor:
        """Return the float64 means [graphs, groups, columns], with zero for an absent group."""
        return self.reshape_by_group(self.cells.sum(x)) / self.sizes[:, :, None].clamp(min=1)

    def compute_gap(self, means: Tensor, group_mask: Tensor | None = None) -> Tensor:
        """Return the range [graphs, columns] of ``means`` over ``group_mask``, or all groups."""
        if not self.count:
            return means.sum(1)
        is_excluded = self.absent if group_mask is None else self.absent | ~group_mask
        highest = means.masked_fill(is_excluded, -torch.inf).amax(1)
        return (highest - means.masked_fill(is_excluded, torch.inf).amin(1)).clamp(min=0)
