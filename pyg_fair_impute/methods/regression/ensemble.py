"""The regression's models of standardized columns, and each node's weights for them.

A call has one model. A fit on a graph adds one without edges, for nodes with few neighbours.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.core.state import FittedState, Mode, StateKey
from pyg_fair_impute.linalg import (
    Segments,
    SolverOptions,
    map_rows,
    map_segments,
    reduce_segments,
    remap_failed_columns,
)
from pyg_fair_impute.methods.indicators import IndicatorProblem
from pyg_fair_impute.methods.regression.co_missing import assign_strata, count_hiding_strata
from pyg_fair_impute.methods.regression.neighbor_prediction import (
    diffuse_prediction,
    predict_from_neighbors,
)
from pyg_fair_impute.methods.regression.neighborhood import Neighborhood
from pyg_fair_impute.methods.regression.refinement import (
    refine_prediction,
    refine_with_hidden_columns,
)
from pyg_fair_impute.methods.regression.trust import (
    TrustSample,
    compute_degree_bins,
    find_trusted_bin,
    fit_trust_table,
    iter_sparse_subgraphs,
)
from pyg_fair_impute.methods.standardization import StandardizedColumns

# False in a record of version 1, whose single model has weight 1 on every node.
HAS_NODE_WEIGHTS = StateKey[bool]("flag for weighting the models by node")
EDGELESS_SCOPE = StateKey[None]("model without edges")
TRUST_TABLE = StateKey[Tensor]("weights of the graph model by degree")


class Member(NamedTuple):
    """One model of the ensemble. Where the weights sum to less than 1, the mean has the rest.

    Attributes:
        state: The scope of its statistics.
        from_neighbors: [N, C], the first stage of ``prediction``, or None if it uses no edges.
        prediction: [N, C], of every entry of ``z``. A known entry's own value is left out. When
            serving, it is valid only where ``weight`` is positive.
        weight: [N, C], or None for 1 everywhere.
    """

    state: FittedState
    from_neighbors: Tensor | None
    prediction: Tensor
    weight: Tensor | None = None


def predict_standardized(standardized: StandardizedColumns, options: SolverOptions) -> Tensor:
    """Return a prediction [N, C] of every entry of ``z``. A known entry's own value is left out."""
    members = predict_members(standardized, options)
    return combine_members(members, [member.prediction for member in members])


def combine_members(members: Sequence[Member], predictions: Sequence[Tensor]) -> Tensor:
    """Return the sum of ``predictions``, each times its member's weight."""
    terms = (
        prediction if member.weight is None else prediction * member.weight
        for member, prediction in zip(members, predictions, strict=True)
    )
    return sum(terms, start=next(terms))


def predict_known_entries(
    standardized: StandardizedColumns, members: Sequence[Member]
) -> list[Tensor]:
    """Return each member's leave-one-out predictions, made with co-missing columns hidden."""
    graphs, z, missing = standardized.problem.graphs, standardized.z, standardized.missing
    known_mask = _build_known_mask(standardized)

    def flag_co_missing(known_mask: Tensor, missing: Tensor) -> Tensor:
        is_found = count_hiding_strata(known_mask, missing) is not None
        return missing.new_full((len(missing),), is_found)

    if not reduce_segments(graphs, flag_co_missing, known_mask, missing).any():
        return [member.prediction for member in members]
    refine = partial(refine_with_hidden_columns, _must_pool_columns(standardized))
    matrices = z, known_mask, missing, assign_strata(standardized)
    return [
        map_segments(graphs, refine, *matrices, torch.zeros_like(z) if first is None else first)
        for first in (member.from_neighbors for member in members)
    ]


def predict_members(standardized: StandardizedColumns, options: SolverOptions) -> list[Member]:
    """Return the main model and, if a fit or a node needs it, the model without edges."""
    problem, z, missing = standardized.problem, standardized.z, standardized.missing
    state = problem.memory
    known_mask = _build_known_mask(standardized)
    pool_columns = _must_pool_columns(standardized)
    if problem.has_edges:
        neighborhood = Neighborhood.from_adjacency(problem.adjacency, z.dtype)
        from_neighbors, is_within_two_hops = predict_from_neighbors(
            state, pool_columns, z, known_mask, neighborhood, problem.graphs
        )
        is_distant = missing & ~is_within_two_hops
        if problem.adjacency.num_entries and is_distant.any():
            with remap_failed_columns(standardized.columns, problem.x.size(1)):
                from_neighbors = diffuse_prediction(
                    from_neighbors, is_distant, neighborhood.adjacency, problem, options
                )
    else:
        from_neighbors = torch.zeros_like(z)
    refine = partial(refine_prediction, state, pool_columns)
    prediction = map_segments(problem.graphs, refine, z, known_mask, missing, from_neighbors)
    main = Member(state, from_neighbors if problem.has_edges else None, prediction)
    if not state.learn_value(HAS_NODE_WEIGHTS, lambda: state.mode is Mode.FIT):
        return [main]

    # The calibration curve need not pass through the mean, which a row without a value must get.
    has_known = known_mask.amax(1, keepdim=True)
    if not problem.has_edges:
        return [main._replace(weight=has_known.expand_as(z))]
    degree_bins = compute_degree_bins(neighborhood, from_neighbors)
    edgeless_state = state.enter_scope(EDGELESS_SCOPE)
    predict_edgeless = partial(_refine_rows, edgeless_state, pool_columns)
    if (table := state.recall_value(TRUST_TABLE)) is None:
        edgeless = predict_edgeless(z, known_mask)
        sample = TrustSample(degree_bins, z, known_mask, prediction, edgeless)
        table = state.learn_value(
            TRUST_TABLE, lambda: _fit_trust(state, pool_columns, neighborhood, sample)
        )
    else:
        rows = (degree_bins < len(table) - 1).nonzero()[:, 0]
        if not len(rows):
            return [main]
        edgeless = torch.zeros_like(z).index_copy_(
            0, rows, predict_edgeless(z[rows], known_mask[rows])
        )
    trust = table.to(z.dtype).index_select(0, degree_bins.clamp(max=len(table) - 1))
    return [
        main._replace(weight=trust),
        Member(edgeless_state, None, edgeless, (1 - trust).mul_(has_known)),
    ]


def _build_known_mask(standardized: StandardizedColumns) -> Tensor:
    return map_rows(lambda missing: (~missing).to(standardized.z.dtype), standardized.missing)


def _must_pool_columns(standardized: StandardizedColumns) -> bool:
    """Rare categories have too few members for separate weights, and must stay comparable."""
    return isinstance(standardized.problem, IndicatorProblem)


def _refine_rows(
    state: FittedState, pool_columns: bool, z: Tensor, known_mask: Tensor, *prediction: Tensor
) -> Tensor:
    """Apply ``refine_prediction`` to the matrices [n, C] of one graph."""
    matrices = z, known_mask, known_mask == 0, *prediction
    return refine_prediction(state, pool_columns, *(matrix[None] for matrix in matrices))[0]


@torch.no_grad()
def _fit_trust(
    state: FittedState, pool_columns: bool, neighborhood: Neighborhood, sample: TrustSample
) -> Tensor:
    """Return the trust table, from the training graph's ``sample`` and from sparser subgraphs."""
    trusted_bin = find_trusted_bin(sample.degree_bins, sample.known_mask)
    served = replace(state, mode=Mode.SERVE)

    def iter_samples() -> Iterator[TrustSample]:
        yield sample
        for rows, adjacency in iter_sparse_subgraphs(neighborhood.adjacency, trusted_bin):
            z, known_mask = sample.z[rows], sample.known_mask[rows]
            sparse_neighborhood = Neighborhood.from_adjacency(adjacency, z.dtype)
            graphs = Segments(None, 1, len(rows), z.device)
            from_neighbors, _ = predict_from_neighbors(
                served, pool_columns, z, known_mask, sparse_neighborhood, graphs
            )
            # Both models were fitted on these rows, so neither is favoured.
            yield TrustSample(
                compute_degree_bins(sparse_neighborhood, from_neighbors),
                z,
                known_mask,
                _refine_rows(served, pool_columns, z, known_mask, from_neighbors),
                _refine_rows(served.enter_scope(EDGELESS_SCOPE), pool_columns, z, known_mask),
            )

    return fit_trust_table(iter_samples(), trusted_bin, pool_columns)
