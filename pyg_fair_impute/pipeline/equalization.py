"""Step 1 for ``FairQuantiles`` and ``FairHops``: matching at ε = 0, with every entry free."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from pyg_fair_impute.constraints.constraint import Constraint
from pyg_fair_impute.constraints.quantile.projection import QuantileProjection
from pyg_fair_impute.constraints.tie_breaking import TieBreaker
from pyg_fair_impute.core import Estimate, Groups, Problem
from pyg_fair_impute.core.categories import CategoricalFeature
from pyg_fair_impute.core.category_scores import CategoryScores
from pyg_fair_impute.core.state import STATELESS, FittedState, StateKey
from pyg_fair_impute.data import Features
from pyg_fair_impute.data.epsilon import Epsilon
from pyg_fair_impute.pipeline.config import Tags
from pyg_fair_impute.pipeline.inputs import Inputs

# Indexed by the number of the hop, from 1.
HOP_SCOPE = StateKey[None]("hop")


def build_equalization_inputs(
    features: Features,
    x: Tensor,
    groups: Groups,
    state: FittedState,
    *,
    tags: Tags,
    tie_breaker: TieBreaker,
    estimated: Tensor | None = None,
    columns: Sequence[int] | None = None,
    categories: Sequence[CategoricalFeature] = (),
    owned: bool = False,
) -> Inputs:
    """Return the inputs that give ``x`` one distribution in every group.

    Nodes in no group keep their values.

    Args:
        estimated: The entries that an imputer has filled. They first become known values, or the
            common distribution would move one group's repeated values to the other's estimates.
        columns: The columns to match, or None for all. One column selects its whole one-hot block.
        owned: Whether the result may reuse the memory of ``x``.
    """
    has_work = groups.count > 1 and x.numel() > 0
    # A node in no group is neither known nor free.
    free = (groups.index < groups.count)[:, None].expand_as(x).contiguous()
    missing = ~free if estimated is None else ~free | estimated
    known = groups.graphs.summarize(x, skip=missing)
    problem = Problem(
        x=x,
        missing=missing,
        graphs=groups.graphs,
        known=known,
        mean=known.mean,
        rounding=features.rounding,
        edges=None,
        categories=tuple(categories),
        memory=state if has_work else STATELESS,
    )
    requested = torch.full((x.size(1),), torch.inf, dtype=torch.float64, device=x.device)
    requested[slice(None) if columns is None else columns] = 0
    spans = [f.columns for f in categories if has_work and (requested[f.columns] == 0).any()]
    for span in spans:
        requested[span] = 0
    has_one_group = (groups.sizes > 0).sum(1, keepdim=True) < 2
    return Inputs(
        features=features,
        problem=problem,
        solve=partial(_estimate_input, categorical_spans=spans, owned=owned),
        tags=tags,
        groups=groups if has_work else None,
        epsilon=Epsilon(requested, 1.0, torch.where(has_one_group, torch.inf, requested)),
        constraint=Constraint(QuantileProjection, tie_breaker, is_always_feasible=True),
        infeasible="closest",
        free=free,
    )


def _estimate_input(problem: Problem, categorical_spans: list[slice], owned: bool) -> Estimate:
    """Return ``problem.x`` itself, with scores for the categorical columns to match."""
    scores = tuple(
        CategoryScores.from_filled(feature, feature.x, ~feature.missing)
        for feature in problem.categories
        if feature.columns in categorical_spans
    )
    return Estimate(problem, problem.x, ~problem.missing, owned, scores)
