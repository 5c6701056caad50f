"""The prediction from the neighbours: stacked means over two hops, and diffusion beyond them."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyg_fair_impute.core import Problem
from pyg_fair_impute.core.state import FittedState, StateKey
from pyg_fair_impute.core.tolerance import compute_regression_error
from pyg_fair_impute.linalg import (
    Adjacency,
    Segments,
    SolverOptions,
    allocate_tensor,
    iter_column_blocks,
    reduce_segments,
)
from pyg_fair_impute.methods.diffusion.averaging import Diffusion
from pyg_fair_impute.methods.diffusion.fixed_point import FixedPoint
from pyg_fair_impute.methods.regression.neighborhood import (
    Neighborhood,
    NeighborhoodSums,
    compute_neighbor_predictors,
)
from pyg_fair_impute.methods.regression.stacking import (
    combine_predictors,
    compute_gram_matrices,
    fit_stacking_weights,
)

# The rate at which the prior weight of the neighbour mean decays from 1. It takes a few known
# entries with known neighbours to learn that weight.
_NEIGHBOR_PRIOR_DECAY = 1 / 3
# The neighbourhood sums are needed twice. Beyond this many entries, they are recomputed.
_MAX_CACHED_ENTRIES = 2**22

NEIGHBOR_WEIGHTS = StateKey[Tensor]("weights of the neighbourhood means")


def predict_from_neighbors(
    state: FittedState,
    pool_columns: bool,
    z: Tensor,
    known_mask: Tensor,
    neighborhood: Neighborhood,
    graphs: Segments,
) -> tuple[Tensor, Tensor]:
    """Return the stacked neighbour predictors, and whether a known entry is within two hops."""
    blocks = list(iter_column_blocks(len(z), z.size(1), z.device))
    cached_sums: dict[int, NeighborhoodSums] = {}

    def fit_weights() -> Tensor:
        compute_grams = partial(compute_gram_matrices, compute_neighbor_predictors)
        grams = []
        for block in blocks:
            block_z = z[:, block]
            block_mask = known_mask[:, block]
            sums = neighborhood.compute_sums(block_z, block_mask)
            grams.append(reduce_segments(graphs, compute_grams, block_z, block_mask, *sums))
            if len(z) * block.stop <= _MAX_CACHED_ENTRIES:
                cached_sums[block.start] = sums
        return fit_stacking_weights(
            torch.cat(grams, 1), graphs.sum(known_mask), pool_columns, _NEIGHBOR_PRIOR_DECAY
        )

    weights = state.learn_value(NEIGHBOR_WEIGHTS, fit_weights).to(z.dtype)
    prediction = allocate_tensor(z.shape, z.dtype, z.device)
    is_within_two_hops = allocate_tensor(z.shape, torch.bool, z.device)
    for block in blocks:
        sums = cached_sums.pop(block.start, None)
        if sums is None:
            sums = neighborhood.compute_sums(z[:, block], known_mask[:, block])
        node_weights = [graphs.spread(weight) for weight in weights[:, block].unbind(2)]
        prediction[:, block] = combine_predictors(compute_neighbor_predictors, node_weights, *sums)
        is_within_two_hops[:, block] = sums.is_within_two_hops
    return prediction, is_within_two_hops


def diffuse_prediction(
    prediction: Tensor,
    is_distant: Tensor,
    adjacency: Adjacency,
    problem: Problem,
    options: SolverOptions,
) -> Tensor:
    """Fill the ``is_distant`` entries of ``prediction`` by diffusion from its other entries.

    Diffusing predictions, and not known values, makes uninformative edges spread only the mean.
    """
    boundary = problem.graphs.summarize(prediction, skip=is_distant)
    zeros = torch.zeros_like(boundary.size)
    # The distant entries start at zero, so a constant nonzero boundary still needs a solve.
    boundary = boundary._replace(low=boundary.low.clamp(max=0), high=boundary.high.clamp(min=0))
    distant_problem = replace(problem, x=prediction, missing=is_distant, known=boundary, mean=zeros)
    allowed_error = zeros + compute_regression_error(options.tol)
    return FixedPoint(distant_problem, Diffusion(adjacency), options).solve(allowed_error)
