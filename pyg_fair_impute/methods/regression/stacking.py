"""Stacking: a linear combination of k predictors, fitted by ridge regression for each column.

Matrices are stacks [graphs, nodes, C], in which rows of zeros have no effect. Columns are
standardized, so the penalty is in units of observations.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from pyg_fair_impute.core.state import FittedState, StateKey
from pyg_fair_impute.linalg import map_rows, sum_rows
from pyg_fair_impute.methods.regression.ridge import invert_penalized_gram

_PENALTY = 10.0
# A departure from the prior must explain this many times the sum of squares that noise would.
_MIN_EXPLAINED_RATIO = 4.0

# Computes the k predictors from rows of the input matrices.
PredictorFunction = Callable[..., Sequence[Tensor]]


def stack_predictors(
    state: FittedState,
    key: StateKey[Tensor],
    compute_predictors: PredictorFunction,
    pool_columns: bool,
    target: Tensor,
    known_mask: Tensor,
    *inputs: Tensor,
) -> Tensor:
    """Return the combination of ``compute_predictors(*inputs)`` that best predicts ``target``.

    Its weights are learned under ``key``.
    """

    def fit_weights() -> Tensor:
        known_count = sum_rows(lambda mask: mask.sum(1), known_mask)
        gram = compute_gram_matrices(compute_predictors, target, known_mask, *inputs)
        return fit_stacking_weights(gram, known_count, pool_columns)

    weights = state.learn_value(key, fit_weights).to(target.dtype)
    return combine_predictors(compute_predictors, weights[:, None].unbind(3), *inputs)


def compute_gram_matrices(
    compute_predictors: PredictorFunction, target: Tensor, known_mask: Tensor, *inputs: Tensor
) -> Tensor:
    """Return the Gram matrices [graphs, C, k + 1, k + 1] of the k predictors and then ``target``.

    Args:
        known_mask: 1 on the entries to learn from, and 0 elsewhere.
    """

    def compute_chunk_gram(target: Tensor, mask: Tensor, *inputs: Tensor) -> Tensor:
        rows = (torch.stack([*compute_predictors(*inputs), target], 1) * mask[:, None]).flatten(
            1, 2
        )
        rows = rows.mT.contiguous().unflatten(2, (-1, target.size(1)))
        return rows @ rows.mT

    return sum_rows(compute_chunk_gram, target, known_mask, *inputs)


def fit_stacking_weights(
    gram: Tensor, known_count: Tensor, pool_columns: bool, prior_decay: float = 0
) -> Tensor:
    """Return the weights [graphs, C, k] of the predictors that best predict each column's target.

    A column's weights are shrunk towards the pooled weights, which are fitted to all columns
    together. These are shrunk towards a prior that uses the first predictor alone.

    Args:
        gram: From ``compute_gram_matrices``.
        known_count: [graphs, C], the number of known entries.
        pool_columns: Whether every column gets the pooled weights.
        prior_decay: How fast the prior weight of the first predictor falls from 1 to 0 as that
            predictor's sum of squares grows.
    """
    # A constant column carries no information about the noise of the others.
    informative_count = known_count * (gram[..., -1, -1] > 0)
    pooled_gram = gram.sum(1, keepdim=True)
    pooled_count = informative_count.sum(1, keepdim=True)
    first_only = torch.eye(gram.size(-1) - 1, dtype=torch.float64, device=gram.device)[0]
    prior = first_only / (1 + prior_decay * pooled_gram[..., 0, :1])
    pooled_weights = _fit_shrunk_weights(pooled_gram, pooled_count, prior)
    if pool_columns:
        return pooled_weights.expand(*known_count.shape, -1)
    return _fit_shrunk_weights(gram, known_count, pooled_weights)


def combine_predictors(
    compute_predictors: PredictorFunction, weights: Sequence[Tensor], *inputs: Tensor
) -> Tensor:
    """Return the weighted sum of ``compute_predictors(*inputs)``. The ``weights`` broadcast."""
    input_count = len(inputs)

    def combine_chunk(*chunks: Tensor) -> Tensor:
        predictors = compute_predictors(*chunks[:input_count])
        chunk_weights = chunks[input_count:]
        total = predictors[0] * chunk_weights[0]
        for predictor, weight in zip(predictors[1:], chunk_weights[1:], strict=True):
            total.addcmul_(predictor, weight)
        return total

    return map_rows(combine_chunk, *inputs, *(weight.contiguous() for weight in weights))


def _fit_shrunk_weights(gram: Tensor, known_count: Tensor, prior: Tensor) -> Tensor:
    """Return the ridge solution centred on ``prior``, shrunk further by a James–Stein factor.

    The factor is zero for a fit to noise.
    """
    predictor_gram = gram[..., :-1, :-1]
    target_products = gram[..., :-1, -1]
    inverse = invert_penalized_gram(predictor_gram, _PENALTY)
    residual_products = target_products - (predictor_gram * prior[..., None, :]).sum(-1)
    update = (inverse * residual_products[..., None, :]).sum(-1)
    explained_squares = (update * residual_products).sum(-1)
    prior_squares = gram[..., -1, -1] - (prior * (target_products + residual_products)).sum(-1)
    residual_squares = prior_squares - explained_squares
    model_dof = (inverse * predictor_gram).sum((-2, -1))
    noise_squares = (
        model_dof * residual_squares.clamp(min=0) / (known_count - model_dof).clamp(min=1)
    )
    shrinkage = 1 - _MIN_EXPLAINED_RATIO * noise_squares / explained_squares.clamp(min=1e-12)
    return prior + update * shrinkage.clamp(min=0)[..., None]
