"""Fitting the maps for new nodes, by matching samples of the training nodes.

A map reproduces what a call gave the free entries. Where a call has too few of them, the known
entries are matched as if they were missing, by their leave-one-out estimates. An entry that the
imputer knows nothing about has a map of its own: the call's map would give it a median, and would
meet ε only as long as such entries were as frequent as in the fit.
"""

from dataclasses import replace

import torch
from torch import Tensor

from pyg_fair_impute.constraints.quantile.fitted import (
    FittedQuantileMap,
    expand_mean,
    find_uninformed,
)
from pyg_fair_impute.constraints.quantile.interpolation import (
    MatchedSample,
    fit_quantile_map,
    select_support,
)
from pyg_fair_impute.constraints.quantile.matcher import Entries, Matcher
from pyg_fair_impute.constraints.quantile.matching import Binding
from pyg_fair_impute.constraints.quantile.quantile_map import QuantileMap
from pyg_fair_impute.constraints.sample_size import has_sufficient_pool, has_sufficient_sample
from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.linalg import select_entries


def fit_matching(
    matcher: Matcher, estimate: Estimate, result: Tensor, is_active: Tensor, binding: Binding
) -> FittedQuantileMap:
    """Fit the columns with a finite ε, given the call's ``result`` and its masks [1, F]."""
    problem, entries = estimate.problem, Entries.from_estimate(estimate)
    sample = MatchedSample(entries, result, binding)
    # Later samples treat filled values as known, and one in each group is interpolated.
    support = select_support(entries, matcher)
    uninformed_map = None
    if entries.leave_one_out is not None and not _is_constant(entries, problem):
        uninformed = _match_sample(matcher, _replace_by_mean(entries, problem), is_active)
        uninformed_map = _fit_map(matcher, uninformed, problem, is_active, support)
        is_uninformed = find_uninformed(estimate)
        if (has_uninformed := is_uninformed.any(0, keepdim=True) & is_active).any():
            # The other entries must meet ε beside the values that these will be served.
            entries = entries.fix_entries(is_uninformed, uninformed.values)
            sample = _match_sample(matcher, entries, has_uninformed, sample)
    quantile_map = _fit_map(matcher, sample, problem, is_active, support)
    return FittedQuantileMap(quantile_map, is_active[0], uninformed_map)


def _is_constant(entries: Entries, problem: Problem) -> bool:
    """Return whether every estimate is the column's mean, so that one map serves all entries."""
    assert entries.leave_one_out is not None
    estimates = select_entries(entries.free, entries.x, entries.leave_one_out)
    return torch.equal(estimates, expand_mean(problem))


def _replace_by_mean(entries: Entries, problem: Problem) -> Entries:
    """Return the entries as an imputer that knows nothing would leave them."""
    mean = expand_mean(problem)
    x = select_entries(entries.predicted, mean, entries.known_values)
    return replace(entries, x=x, known_values=x, leave_one_out=mean, free=entries.predicted)


def _match_sample(
    matcher: Matcher, entries: Entries, is_active: Tensor, previous: MatchedSample | None = None
) -> MatchedSample:
    """Match the active columns, and keep the others from ``previous``."""
    values = (entries.x if previous is None else previous.values).clone()
    binding = matcher.match_entries(entries, is_active, values)
    if previous is not None:
        binding = binding.select_where(is_active, previous.binding)
    return MatchedSample(entries, values, binding)


def _fit_map(
    matcher: Matcher, sample: MatchedSample, problem: Problem, is_active: Tensor, support: Tensor
) -> QuantileMap:
    """Fit the map of ``sample``, after adding known entries to the cells that have too few."""
    cells, entries = matcher.groups.cells, sample.entries
    is_constrained = matcher.epsilon.isfinite()
    free_counts = cells.sum(entries.free) * is_active
    is_sufficient = torch.where(
        sample.binding.mask,
        has_sufficient_sample(free_counts, cells.sizes[:, None]),
        has_sufficient_pool(free_counts.sum(0, keepdim=True), cells.num_rows),
    )
    needs_entries = ~is_sufficient & is_constrained & (cells.sizes[:, None] > 0)
    if needs_entries.any():
        is_hidden, is_extended = cells.spread(needs_entries), needs_entries.any(0, keepdim=True)
        is_settled = entries.free & is_extended & ~is_hidden
        extended = entries.fix_entries(is_settled, sample.values).hide_entries(is_hidden)
        matched = _match_sample(matcher, extended, is_extended, sample)
        x = select_entries(is_settled, entries.x, extended.x)
        entries = replace(extended, x=x, free=extended.free | is_settled)
        binding = matched.binding.select_where(matched.binding.mask, sample.binding)
        sample = MatchedSample(entries, matched.values, binding)
    return fit_quantile_map(sample, matcher, problem, support)
