"""Quantile matching of whole matrices, block by block. A call and a fit both use it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pyg_fair_impute.constraints.box import Box
from pyg_fair_impute.constraints.quantile.donors import MAX_DONOR_CANDIDATES, sort_donors
from pyg_fair_impute.constraints.quantile.kernels import KERNELS
from pyg_fair_impute.constraints.quantile.kernels.protocol import (
    CELL_STRIDE,
    KNOWN_FLAG,
    PREDICTED_FLAG,
    Rows,
)
from pyg_fair_impute.constraints.quantile.matching import (
    BIN_COUNT,
    Binding,
    Ordering,
    match_quantiles,
)
from pyg_fair_impute.constraints.quantile.row_blocks import RowBlock, iter_row_blocks
from pyg_fair_impute.constraints.tie_breaking import TieBreaker, compute_sort_salts
from pyg_fair_impute.core import Estimate, Groups
from pyg_fair_impute.linalg import map_rows, select_entries

_MAX_TABLE_ENTRIES = 2**22


@dataclass(frozen=True, eq=False)
class Entries:
    """The entries to match, as matrices [N, F]. One that is neither free nor known is ignored.

    Attributes:
        x: The estimate of a free entry, and the value of any other.
        known_values: The value of a known entry. It is ``x`` unless some are free and estimated.
        leave_one_out: The estimates of the known entries, NaN where there is none.
        free, known: Whether an entry is assigned a value, and whether it supplies one.
        predicted: Whether a free entry's error is like that of ``leave_one_out``. If not, or
            without ``leave_one_out``, its estimate is taken as exact.
        prefilled: The result of ``find_prefilled``.
    """

    x: Tensor
    known_values: Tensor
    leave_one_out: Tensor | None
    free: Tensor
    known: Tensor
    predicted: Tensor
    prefilled: Tensor | None = None

    @classmethod
    def from_estimate(cls, estimate: Estimate) -> "Entries":
        problem, x, free = estimate.problem, estimate.x.detach(), estimate.free
        known, predicted = ~problem.missing, problem.missing
        if (is_empty := problem.known.size == 0).any():
            # A column with no known value uses its estimates as known values.
            is_substitute = problem.graphs.spread(is_empty) & free
            known, predicted = known | is_substitute, predicted & ~is_substitute
        has_known_values = free is problem.missing or estimate.x is problem.x
        known_values = x if has_known_values else problem.filled(x).detach()
        leave_one_out, prefilled = estimate.get_leave_one_out(), find_prefilled(estimate)
        return cls(x, known_values, leave_one_out, free, known, predicted, prefilled)

    def fix_entries(self, mask: Tensor, values: Tensor) -> "Entries":
        """Return a copy in which the entries of ``mask`` are known ``values``, and no donors."""
        leave_one_out = self.leave_one_out
        return replace(
            self,
            x=select_entries(mask, values, self.x),
            known_values=select_entries(mask, values, self.known_values),
            leave_one_out=None
            if leave_one_out is None
            else leave_one_out.masked_fill(mask, torch.nan),
            free=self.free & ~mask,
            known=self.known | mask,
        )

    def hide_entries(self, mask: Tensor) -> "Entries":
        """Return a copy in which the known entries of ``mask`` are filled as if they were missing.

        They still supply their values. Those that lack a leave-one-out estimate are ignored.
        """
        mask = mask & self.known
        if self.leave_one_out is None:
            return replace(self, free=self.free | mask)
        is_ignored = mask & self.leave_one_out.isnan()
        is_hidden = mask & ~is_ignored
        return replace(
            self,
            x=select_entries(is_hidden, self.leave_one_out, self.x),
            free=(self.free | is_hidden) & ~is_ignored,
            known=self.known & ~is_ignored,
            predicted=self.predicted | is_hidden,
        )


@dataclass(frozen=True, eq=False)
class Matcher:
    """The parameters of matching. ``epsilon`` and ``known_range`` are [graphs, F].

    Attributes:
        known_range: The range of the values that may be assigned.
        first_column: The index of the first column in the whole matrix.
    """

    groups: Groups
    epsilon: Tensor
    known_range: Box
    tie_breaker: TieBreaker
    first_column: int

    @torch.no_grad()
    def match_entries(self, entries: Entries, is_active: Tensor, out: Tensor) -> Binding:
        """Write the active columns to ``out``, and return where ε binds. Both are [graphs, F].

        ``out`` may be ``entries.x``.
        """
        graphs, x = self.groups.graphs, entries.x
        binding = Binding(torch.zeros_like(is_active), torch.zeros_like(self.epsilon))
        if not len(columns := is_active.any(0).nonzero()[:, 0]):
            return binding
        ordering = (
            Ordering.NOISY_ESTIMATES if self.tie_breaker.mixes_columns else Ordering.ESTIMATES
        )
        if entries.prefilled is not None:
            ordering = Ordering.ROUNDED_ESTIMATES
        flags = map_rows(_pack_flags, entries.free, entries.known, entries.predicted)
        max_rows = max(1, _MAX_TABLE_ENTRIES // ((self.groups.count + 1) * BIN_COUNT))
        kernels = KERNELS.select_by_size(x.numel(), x)
        node_order = self.tie_breaker.get_node_order(graphs)
        for block in iter_row_blocks(graphs, node_order, columns, max_rows):
            rows = self._gather_rows(block, entries, flags)
            donors = None
            if entries.leave_one_out is not None:
                estimates = block.gather_rows(entries.leave_one_out, MAX_DONOR_CANDIDATES)
                donors = sort_donors(kernels, rows, estimates)
            block_binding = match_quantiles(kernels, rows, donors, self.groups.count + 1, ordering)
            matched = rows.x
            if not (active_rows := block.gather_table(is_active)).all():
                matched = matched.where(active_rows[:, None], block.gather_rows(out))
            block.scatter_rows(out, matched)
            for table, values in zip(binding, block_binding, strict=True):
                block.scatter_table(table, values * active_rows)
        return binding

    def _gather_rows(self, block: RowBlock, entries: Entries, flags: Tensor) -> Rows:
        cell = (self.groups.index[block.nodes] * CELL_STRIDE).short()
        tags = block.gather_rows(flags).short().unflatten(0, (len(cell), -1))
        tags = tags.add_(cell[:, None]).flatten(0, 1)
        x = block.gather_rows(entries.x)
        known_values = (
            x if entries.known_values is entries.x else block.gather_rows(entries.known_values)
        )
        graph_count, width = self.epsilon.shape
        columns = torch.arange(self.first_column, self.first_column + width, device=x.device)
        salts = compute_sort_salts(columns, self.tie_breaker.seed).expand(graph_count, -1)
        tables = map(block.gather_table, (*self.known_range, self.epsilon, salts))
        return Rows(x, known_values, tags, *tables)


def find_prefilled(estimate: Estimate) -> Tensor | None:
    """Return the entries that an earlier imputer filled, if they are matched beside known ones."""
    problem = estimate.problem
    if estimate.x is not problem.x or estimate.free is problem.missing:
        return None
    is_prefilled = estimate.free & problem.missing
    return is_prefilled if is_prefilled.any() else None


def _pack_flags(free: Tensor, known: Tensor, predicted: Tensor) -> Tensor:
    flags = torch.add(free.view(torch.uint8), known.view(torch.uint8), alpha=KNOWN_FLAG)
    return flags.add_(predicted.view(torch.uint8), alpha=PREDICTED_FLAG)
