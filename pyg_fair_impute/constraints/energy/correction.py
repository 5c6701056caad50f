"""Corrections that follow the graph, and so apply only to the estimate they were computed for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import NoReturn

import torch
from torch import Tensor

from pyg_fair_impute.constraints.base import Correction
from pyg_fair_impute.constraints.group_means import GroupMeans
from pyg_fair_impute.constraints.shift.projection import compute_nearest_shift
from pyg_fair_impute.core import Estimate, Groups
from pyg_fair_impute.linalg import (
    ColumnIndex,
    iter_column_blocks,
    map_rows,
    put_columns,
    select_entries,
    take_columns,
    to_slice,
    tracks_grad,
)


@dataclass(frozen=True, eq=False)
class _GraphCorrection(Correction):
    epsilon: Tensor

    def freeze(
        self, estimate: Estimate, groups: Groups, result: Tensor, epsilon: Tensor
    ) -> NoReturn:
        raise TypeError("A correction in the energy norm has no form for new nodes")

    def _remove_rounding_gap(self, x: Tensor, estimate: Estimate, groups: Groups) -> Tensor:
        """Shift the columns in which rounding has left a gap above ε. Usually there is none."""
        corrected = replace(estimate, x=x.detach(), owned=not x.requires_grad)
        means = GroupMeans(corrected, groups, None)
        if not means.exceeds_epsilon(self.epsilon).any():
            return x
        shifted = compute_nearest_shift(means, self.epsilon.detach()).apply(corrected, groups)
        return shifted - (x.detach() - x) if tracks_grad(x) else shifted


@dataclass(frozen=True, eq=False)
class PrecomputedCorrection(_GraphCorrection):
    """A correction whose result ``x`` is already computed."""

    x: Tensor

    def apply(self, estimate: Estimate, groups: Groups) -> Tensor:
        return self._remove_rounding_gap(self.x, estimate, groups)


@dataclass(frozen=True, eq=False)
class DirectionalCorrection(_GraphCorrection):
    """A correction that subtracts a linear combination of directions from some ``columns``.

    Attributes:
        directions: Each is [N, columns] or, if ``is_shared``, [N, 1].
        coefficients: [directions, graphs, columns].
    """

    directions: tuple[Tensor, ...]
    coefficients: Tensor
    columns: Tensor
    is_shared: bool

    def apply(self, estimate: Estimate, groups: Groups) -> Tensor:
        in_place = estimate.owned and not tracks_grad(estimate.x, self.coefficients)
        x = estimate.x if in_place else estimate.x.clone()
        for columns, shift in self.iter_shifts(groups):
            values = take_columns(estimate.x, columns)
            free = take_columns(estimate.free, columns)
            put_columns(
                x, columns, select_entries(free, map_rows(torch.sub, values, shift), values)
            )
        return self._remove_rounding_gap(x, estimate, groups)

    def iter_shifts(self, groups: Groups) -> Iterator[tuple[ColumnIndex, Tensor]]:
        """Yield blocks of columns, each with the matrix to subtract from it."""
        graphs, count, dtype = groups.graphs, len(self.directions), self.directions[0].dtype

        def sum_products(*terms: Tensor) -> Tensor:
            return reduce(torch.add, map(torch.mul, terms[:count], terms[count:]))

        for block in iter_column_blocks(graphs.num_rows, len(self.columns), self.columns.device):
            directions = (d if self.is_shared else d[:, block] for d in self.directions)
            coefficients = (graphs.spread(c[:, block].to(dtype)) for c in self.coefficients)
            yield to_slice(self.columns[block]), map_rows(sum_products, *directions, *coefficients)
