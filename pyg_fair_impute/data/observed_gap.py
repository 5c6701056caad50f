"""``epsilon="observed"``: the gap among the known values, plus what sampling error may add.

A group's complete mean differs from its known mean by chance, with the variance σ² u / (n k) for u
missing and k known entries among n. The limit is the largest of all pairs' gaps plus two standard
errors. With more pairs or categories the factor rises, so that chance exceeds it as rarely.
"""

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.core import Groups
from pyg_fair_impute.core.categories import CategoricalFeature
from pyg_fair_impute.data.features import Features
from pyg_fair_impute.linalg import Segments, iter_column_blocks, map_rows

_STANDARD_ERRORS = 2.0


def compute_observed_gap(features: Features, groups: Groups) -> Tensor:
    """Return the limit [graphs, F] of each column. A group with no known value is left out."""
    x, missing = features.x.detach(), features.missing
    is_occupied = groups.cells.sizes > 0
    cell_index = is_occupied.nonzero()[:, 0]
    cells = Segments.from_index((is_occupied.cumsum(0) - 1)[groups.cell], len(cell_index))
    known = cells.summarize(x, missing)
    # Dividing by the range first keeps the squares from overflowing.
    scale, squares = known.range.where(known.range > 0, 1), torch.empty_like(known.total)
    for block in iter_column_blocks(len(x), x.size(1), x.device):
        tables = cells.spread(known.mean[:, block]), cells.spread(scale[:, block])
        deviations = map_rows(
            lambda x, mean, scale: ((x - mean) / scale).square(), x[:, block], *tables
        )
        squares[:, block] = cells.summarize(deviations, missing[:, block]).total
    std = scale * (squares / known.size.clamp(min=1)).sqrt()
    return _compute_limits(groups, cell_index, known.mean, std, known.size, 1)


def compute_observed_category_gap(feature: CategoricalFeature, groups: Groups) -> Tensor:
    """Return the limit [graphs, 1] for the frequencies of all categories."""
    cell_index = (groups.cells.sizes > 0).nonzero()[:, 0]
    counts = feature.count_by_cell(groups, feature.codes).reshape(-1, feature.count)
    counts_by_cell = torch.from_numpy(counts).to(cell_index.device)[cell_index].double()
    known_count = counts_by_cell.sum(1, keepdim=True)
    frequencies = counts_by_cell / known_count.clamp(min=1)
    std = (frequencies * (1 - frequencies)).sqrt()
    # Two categories have the same gap, so they are one comparison.
    category_count = (feature.frequencies > 0).sum(1, keepdims=True)
    test_count = torch.from_numpy(np.where(category_count > 2, category_count, 1)).to(std.device)
    limits = _compute_limits(groups, cell_index, frequencies, std, known_count, test_count)
    return limits.amax(1, keepdim=True)


def _compute_limits(
    groups: Groups,
    cell_index: Tensor,
    mean: Tensor,
    std: Tensor,
    known_count: Tensor,
    test_count: Tensor | int,
) -> Tensor:
    """Return the limits [graphs, C], from tables with a row for each cell in ``cell_index``."""
    size = groups.cells.sizes[cell_index, None]
    error = std * ((size - known_count) / (size * known_count.clamp(min=1))).sqrt()
    is_compared = (known_count > 0) & (cell_index % (groups.count + 1) < groups.count)[:, None]
    graph_index = cell_index // (groups.count + 1)
    graphs = Segments.from_index(graph_index, groups.graphs.count)
    group_count = graphs.sum(is_compared.expand_as(mean))
    comparison_count = (group_count * (group_count - 1) / 2).clamp(min=1) * test_count
    tail = torch.special.ndtr(mean.new_tensor(-_STANDARD_ERRORS))
    factor = graphs.spread(-torch.special.ndtri(tail / comparison_count))
    limits = torch.zeros_like(mean)
    # The cells of a graph are adjacent, so each offset pairs every cell with a later one.
    for offset in range(1, min(groups.count, len(mean))):
        first, second = slice(None, -offset), slice(offset, None)
        is_pair = (graph_index[first] == graph_index[second])[:, None]
        is_pair = is_pair & is_compared[first] & is_compared[second]
        limit = (mean[first] - mean[second]).abs() + factor[first] * error[first].hypot(
            error[second]
        )
        limits[first] = limits[first].maximum(limit.where(is_pair, 0))
    return graphs.summarize(limits).high.clamp(min=0)
