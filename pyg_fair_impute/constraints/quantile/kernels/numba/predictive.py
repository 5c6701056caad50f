"""The pooled predictive distribution of each row's free entries, in Numba.

The estimates, the donors and the draws are all sorted, so each search continues from the last.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.constraints.quantile.kernels.numba.matching import sort_rows_in_place
from pyg_fair_impute.constraints.quantile.kernels.protocol import (
    CELL_STRIDE,
    DRAW_BUDGET,
    FREE_FLAG,
    GOLDEN_FRACTION,
    MIN_DONOR_COUNT,
    PREDICTED_FLAG,
    BinnedValues,
    Donors,
    Rows,
)
from pyg_fair_impute.linalg import allocate_tensor
from pyg_fair_impute.linalg.numba_runtime.launch import ParallelKernel, compile_inline
from pyg_fair_impute.linalg.numba_runtime.parallel import parallel_range


def assign_predictive_quantiles(
    rows: Rows, order: Tensor, bins: BinnedValues, donors: Donors | None
) -> BinnedValues:
    x, tags = rows.x, rows.tags
    nodes, free_counts = allocate_tensor(order.shape, order.dtype), torch.empty_like(rows.salt)
    _compact_free_nodes(order, tags, nodes, free_counts)
    max_count = int(free_counts.max())
    max_draws = min(MIN_DONOR_COUNT * max_count, max(DRAW_BUDGET, max_count))
    draws = allocate_tensor((len(x), max_draws), x.dtype)
    if donors is None:
        donors = Donors(x[:, :0], x[:, :0], torch.zeros_like(free_counts), rows.epsilon)
    _draw_values(x, tags, nodes, free_counts, bins.values, bins.edges, *donors, draws)
    sort_rows_in_place(draws)
    tables = bins.values, bins.edges, bins.counts, bins.cell_totals
    _assign_nearest(draws, tags, nodes, free_counts, *tables, x)
    return bins


@compile_inline
def _get_draws_per_entry(free_count: int) -> int:
    return min(max(DRAW_BUDGET // max(free_count, 1), 1), MIN_DONOR_COUNT)


@ParallelKernel
def _compact_free_nodes(dispatcher: int, order: Any, tags: Any, nodes: Any, counts: Any) -> None:
    for row in parallel_range(dispatcher, len(order)):
        count = np.uintp(0)
        for node in order[row]:
            # Writing unconditionally avoids an unpredictable branch.
            nodes[row, count] = node
            count += np.uintp(tags[row, np.uintp(node)] & FREE_FLAG)
        counts[row] = count


@compile_inline
def _advance_to(values: Any, index: int, stop: int, target: float) -> int:
    """Return the first index from ``index`` on whose value is at least ``target``, or ``stop``."""
    while index < stop and values[np.uintp(index)] < target:
        index += 1
    return index


@ParallelKernel
def _draw_values(
    dispatcher: int,
    x: Any,
    tags: Any,
    nodes: Any,
    free_counts: Any,
    known: Any,
    edges: Any,
    donor_estimates: Any,
    donor_residuals: Any,
    donor_counts: Any,
    radii: Any,
    draws: Any,
) -> None:
    for row in parallel_range(dispatcher, len(x)):
        free_count, donor_count, keys = free_counts[row], donor_counts[row], donor_estimates[row]
        draws_per_entry = _get_draws_per_entry(free_count)
        min_width = min(donor_count, MIN_DONOR_COUNT)
        start = stop = above = 0
        for entry in range(free_count):
            node = np.uintp(nodes[row, np.uintp(entry)])
            estimate = x[row, node]
            phase = (entry + 1) * GOLDEN_FRACTION
            phase -= np.floor(phase)
            first_draw = entry * draws_per_entry
            if donor_count and tags[row, node] & PREDICTED_FLAG:
                start = _advance_to(keys, start, donor_count, estimate - radii[row])
                while stop < donor_count and keys[np.uintp(stop)] <= estimate + radii[row]:
                    stop += 1
                first, width = start, stop - start
                if width < min_width:
                    first = max(min(start + (width - min_width) // 2, donor_count - min_width), 0)
                    width = min_width
                for slot in range(draws_per_entry):
                    donor = first + np.intp((slot + phase) / draws_per_entry * width)
                    residual = donor_residuals[row, np.uintp(donor)]
                    draws[row, np.uintp(first_draw + slot)] = estimate + residual
            else:
                above = _advance_to(known[row], above, edges[row, -1] - 1, estimate)
                low, high = known[row, np.uintp(max(above - 1, 0))], known[row, np.uintp(above)]
                fraction = (np.float64(estimate) - low) / (np.float64(high) - low)
                for slot in range(draws_per_entry):
                    is_high = (slot + phase) / draws_per_entry < fraction
                    draws[row, np.uintp(first_draw + slot)] = high if is_high else low
        for index in range(free_count * draws_per_entry, draws.shape[1]):
            draws[row, np.uintp(index)] = np.inf


@ParallelKernel
def _assign_nearest(
    dispatcher: int,
    draws: Any,
    tags: Any,
    nodes: Any,
    free_counts: Any,
    known: Any,
    edges: Any,
    counts: Any,
    cell_totals: Any,
    x: Any,
) -> None:
    for row in parallel_range(dispatcher, len(x)):
        draws_per_entry = _get_draws_per_entry(free_counts[row])
        above = bin_index = 0
        for entry in range(free_counts[row]):
            draw = draws[row, np.uintp(entry * draws_per_entry + draws_per_entry // 2)]
            above = _advance_to(known[row], above, edges[row, -1] - 1, draw)
            below = max(above - 1, 0)
            is_below = draw - known[row, np.uintp(below)] < known[row, np.uintp(above)] - draw
            index = below if is_below else above
            while edges[row, np.uintp(bin_index + 1)] <= index:
                bin_index += 1
            node = np.uintp(nodes[row, np.uintp(entry)])
            cell = np.uintp(tags[row, node]) // np.uintp(CELL_STRIDE)
            x[row, node] = known[row, np.uintp(index)]
            counts[row, np.uintp(bin_index), cell, 1] += 1
            cell_totals[row, cell, 1] += x[row, node]
