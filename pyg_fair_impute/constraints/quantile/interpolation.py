"""Compressing a matched sample into a ``QuantileMap`` of a fixed size."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pyg_fair_impute.constraints.quantile.kernels import KERNELS
from pyg_fair_impute.constraints.quantile.matcher import Entries, Matcher
from pyg_fair_impute.constraints.quantile.matching import Binding
from pyg_fair_impute.constraints.quantile.quantile_map import (
    KNOT_COUNT,
    ROUNDING_EPSILONS,
    QuantileMap,
    round_to_support,
)
from pyg_fair_impute.constraints.quantile.row_blocks import RowBlock
from pyg_fair_impute.core import Problem
from pyg_fair_impute.linalg import iter_column_blocks, select_entries, to_slice
from pyg_fair_impute.linalg.sorting import find_nearest, find_neighbors, sort_rows

# Each function has this many points from the sample, and one more at each knot.
_SAMPLE_POINT_COUNT = 256
# A map keeps this many known values of each column. Like the point count, it is a power of two.
_SUPPORT_SIZE = 1024
_MIN_TIE_TOL = 1e-6


class MatchedSample(NamedTuple):
    """Entries, the ``values`` [N, F] that the free ones got, and where ε was binding [1, F]."""

    entries: Entries
    values: Tensor
    binding: Binding


def select_support(entries: Entries, matcher: Matcher) -> Tensor:
    """Return the known values that a map may assign, for each column with a finite ε."""
    columns = _find_fitted_columns(matcher)
    support = columns.new_empty(len(columns), _SUPPORT_SIZE, dtype=torch.float64)
    for block in iter_column_blocks(len(entries.x), len(columns), columns.device):
        values, known = entries.known_values[:, columns[block]], entries.known[:, columns[block]]
        low, high = (bound[0, columns[block], None] for bound in matcher.known_range)
        support[block] = _select_quantiles(values.T, known.T, _SUPPORT_SIZE).clamp(low, high)
    return support


def _find_fitted_columns(matcher: Matcher) -> Tensor:
    return matcher.epsilon[0].isfinite().nonzero()[:, 0]


def fit_quantile_map(
    sample: MatchedSample, matcher: Matcher, problem: Problem, support: Tensor
) -> QuantileMap:
    """Fit the columns with a finite ε. Where it does not bind, all groups get the same function."""
    entries, groups, tie_breaker = sample.entries, matcher.groups, matcher.tie_breaker
    columns = _find_fitted_columns(matcher)
    width = problem.percentile_range.get_width(problem.known.range)
    # New nodes may come in a more precise dtype, and must still find the ties of this one.
    rounding = ROUNDING_EPSILONS * torch.finfo(entries.x.dtype).eps * problem.mean.abs()
    tie_radius = (max(tie_breaker.tol, _MIN_TIE_TOL) * width + rounding)[0, columns]
    point_count = _SAMPLE_POINT_COUNT + KNOT_COUNT
    knots = tie_radius.new_empty(len(columns), KNOT_COUNT)
    points = tie_radius.new_empty(2, groups.count + 1, len(columns), point_count)
    noise_weight = sample.binding.noise_weight[0, columns]
    thresholds, point_values = points.flatten(1)
    quantile_map = QuantileMap(
        columns, tie_radius, knots, thresholds, point_values, point_count, support, noise_weight
    )
    nodes, group_sizes = groups.index.argsort(stable=True), groups.cells.sizes.tolist()
    row_hashes = tie_breaker.row_hashes[nodes]
    kernels = KERNELS.select_by_device(entries.x)
    for block in iter_column_blocks(len(nodes), len(columns), columns.device):
        block_columns = columns[block]
        gather = RowBlock(to_slice(block_columns), columns.new_zeros(1), nodes[None]).gather_rows
        x, free, known = gather(entries.x), gather(entries.free), gather(entries.known)
        if entries.prefilled is not None:
            x = round_to_support(support[block], x).where(gather(entries.prefilled), x)
        # The knots also span the known entries' estimates, since new nodes may miss any entry.
        estimates = x
        if entries.leave_one_out is not None:
            estimates = select_entries(free, x, gather(entries.leave_one_out))
        knots[block] = _select_quantiles(estimates, free | known & ~estimates.isnan(), KNOT_COUNT)

        inexact = gather(entries.predicted | tie_breaker.inexact)
        keys = kernels.compute_sample_keys(quantile_map, block, x, free, inexact, row_hashes)
        values = _mask_rows(gather(sample.values), free)
        axis = _EstimateAxis(knots[block], tie_radius[block, None])
        points[:, :, block] = _fit_points(keys, values, free, axis)[:, None]
        is_binding = sample.binding.mask[0, block_columns, None]
        group_samples = zip(
            *(rows.split(group_sizes, 1) for rows in (keys, values, free)), strict=True
        )
        for group, (group_keys, group_values, group_free) in enumerate(group_samples):
            if (has_sample := is_binding & group_free.any(1, keepdim=True)).any():
                group_points = _fit_points(group_keys, group_values, group_free, axis)
                points[:, group, block] = group_points.where(has_sample, points[:, group, block])
    function = torch.arange(len(quantile_map.thresholds), device=columns.device) // point_count
    quantile_map.thresholds.add_(function * KNOT_COUNT)
    return quantile_map


class _EstimateAxis(NamedTuple):
    """Converts keys back to estimates, with a tie spread over its radius so that they increase."""

    knots: Tensor
    tie_radius: Tensor

    def convert_keys(self, keys: Tensor) -> Tensor:
        index = keys.long().clamp(0, KNOT_COUNT - 2)
        offsets = self.knots - self.knots[:, :1]
        estimates = offsets.gather(1, index).lerp(offsets.gather(1, index + 1), keys - index)
        return estimates + self.tie_radius * keys / KNOT_COUNT


def _mask_rows(rows: Tensor, mask: Tensor) -> Tensor:
    """Return ``rows`` with infinity outside ``mask``, which sorts last."""
    return select_entries(mask, rows, rows.new_tensor(torch.inf).expand_as(rows))


def _select_quantiles(values: Tensor, mask: Tensor, count: int) -> Tensor:
    """Return ``count`` of each row's ``values`` in ``mask``, sorted, and denser in the tails."""
    angles = torch.linspace(0, torch.pi, count, dtype=torch.float64, device=values.device)
    ranks = (1 - angles.cos()) / 2 * (mask.sum(1, keepdim=True) - 1).clamp(min=0)
    return sort_rows(_mask_rows(values, mask)).gather(1, ranks.round().long())


def _fit_points(keys: Tensor, values: Tensor, mask: Tensor, axis: _EstimateAxis) -> Tensor:
    """Return the keys and values [2, rows, points] of the monotone function through a sample.

    ``keys`` and ``values`` are infinite outside ``mask``.
    """
    size = mask.sum(1, keepdim=True)
    max_size = max(1, int(size.max()))
    keys, values = (sort_rows(rows)[:, :max_size] for rows in (keys, values))
    ranks = _select_ranks(values, size)
    keys, values = keys.gather(1, ranks).double(), values.gather(1, ranks).double()

    # Between and beyond the sample's points, the value is linear in the estimate.
    knot_keys = torch.arange(KNOT_COUNT, dtype=keys.dtype, device=keys.device).expand(len(keys), -1)
    estimates, knot_estimates = axis.convert_keys(keys), axis.convert_keys(knot_keys)
    inside = knot_estimates.clamp(estimates[:, :1], estimates[:, -1:])
    below, above = find_neighbors(estimates, estimates.size(1), inside)
    start = estimates.gather(1, below)
    fraction = ((inside - start) / (estimates.gather(1, above) - start)).nan_to_num_(1)
    knot_values = values.gather(1, below).lerp(values.gather(1, above), fraction)
    knot_values += knot_estimates - inside
    return torch.stack(
        [sort_rows(torch.cat([keys, knot_keys], 1)), sort_rows(torch.cat([values, knot_values], 1))]
    )


def _select_ranks(sorted_values: Tensor, size: Tensor) -> Tensor:
    """Return ranks at equal steps along each row's quantile function, whose jumps count as length.

    So a discrete column gets the ranks on both sides of each jump, and a long tail gets many.
    """
    last = (size - 1).clamp(min=0)
    rank = torch.arange(sorted_values.size(1), device=size.device)
    values = sorted_values.minimum(sorted_values.gather(1, last)).double()
    distinct_rank = pad((values.diff() > 0).cumsum(1), (1, 0))
    length = 2 * _normalize_rows(rank.minimum(last).double())
    length += _normalize_rows(values - values[:, :1]) + _normalize_rows(distinct_rank.double())
    fractions = torch.linspace(0, 1, _SAMPLE_POINT_COUNT, dtype=length.dtype, device=size.device)
    return find_nearest(length, size, fractions * length[:, -1:])


def _normalize_rows(increasing: Tensor) -> Tensor:
    return (increasing / increasing[:, -1:]).nan_to_num_(0)
