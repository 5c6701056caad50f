"""The stages after the neighbours: a ridge regression on the other columns, and a calibration."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from pyg_fair_impute.core.state import FittedState, Mode, StateKey
from pyg_fair_impute.linalg import map_rows, sum_rows
from pyg_fair_impute.methods.regression.co_missing import count_hiding_strata, sum_hidden_terms
from pyg_fair_impute.methods.regression.ridge import RESIDUAL_OPERATOR, predict_loo_ridge
from pyg_fair_impute.methods.regression.stacking import stack_predictors

_ScaleAndRange = tuple[Tensor, Tensor, Tensor]

RESIDUAL_SCALE_AND_RANGE = StateKey[_ScaleAndRange]("residual scale and range")
STACKING_WEIGHTS = StateKey[Tensor]("weights of the neighbours and the other columns")
CALIBRATION_WEIGHTS = StateKey[Tensor]("weights of the calibration curve")


def refine_prediction(
    state: FittedState,
    pool_columns: bool,
    z: Tensor,
    known_mask: Tensor,
    missing: Tensor,
    prediction: Tensor | None = None,
) -> Tensor:
    """Add the residual that the node's other columns predict, and then calibrate the result.

    The tensors are stacks [graphs, nodes, C]. ``prediction`` is that from the neighbours, if any.
    """
    covariates = z[..., :0] if prediction is None else prediction
    if prediction is None:
        prediction = torch.zeros_like(z)
    statistics = state.learn_value(
        RESIDUAL_SCALE_AND_RANGE, lambda: _compute_scale_and_range(z, known_mask, prediction)
    )
    residuals = _compute_scaled_residuals(statistics, z, known_mask, prediction)
    predicted = predict_loo_ridge(state, residuals, covariates, missing)
    del residuals
    return _stack_and_calibrate(
        state, pool_columns, statistics, z, known_mask, prediction, predicted
    )


def refine_with_hidden_columns(
    pool_columns: bool,
    z: Tensor,
    known_mask: Tensor,
    missing: Tensor,
    strata: Tensor,
    prediction: Tensor,
) -> Tensor:
    """Return the result of ``refine_prediction``, with co-missing columns hidden by ``strata``.

    The weights are still those that were fitted with nothing hidden.
    """
    state = FittedState(Mode.FIT)
    statistics = _compute_scale_and_range(z, known_mask, prediction)
    residuals = _compute_scaled_residuals(statistics, z, known_mask, prediction)
    predicted = predict_loo_ridge(state, residuals, prediction, missing)
    arguments = pool_columns, statistics, z, known_mask, prediction
    refined = _stack_and_calibrate(state, *arguments, predicted)
    if (hiding_counts := count_hiding_strata(known_mask, missing)) is None:
        return refined
    # Off its diagonal, the operator holds the negated coefficients.
    coefficients = -state.get_value(RESIDUAL_OPERATOR)[:, : z.size(2)].to(z.dtype)
    predicted -= sum_hidden_terms(residuals, coefficients, hiding_counts, strata)
    return _stack_and_calibrate(replace(state, mode=Mode.SERVE), *arguments, predicted)


def _compute_scaled_residuals(
    statistics: _ScaleAndRange, z: Tensor, known_mask: Tensor, prediction: Tensor
) -> Tensor:
    residual_scale = statistics[0].to(z.dtype)
    return map_rows(
        lambda z, prediction, mask: (z - prediction) * mask / residual_scale,
        z,
        prediction,
        known_mask,
    )


def _stack_and_calibrate(
    state: FittedState,
    pool_columns: bool,
    statistics: _ScaleAndRange,
    z: Tensor,
    known_mask: Tensor,
    prediction: Tensor,
    predicted_residuals: Tensor,
) -> Tensor:
    residual_scale, low, high = (table.to(z.dtype) for table in statistics)
    prediction = stack_predictors(
        state,
        STACKING_WEIGHTS,
        lambda prediction, residuals: (prediction, residuals * residual_scale),
        pool_columns,
        z,
        known_mask,
        prediction,
        predicted_residuals,
    )
    compute_basis = partial(_compute_cubic_basis, low, high)
    prediction = stack_predictors(
        state, CALIBRATION_WEIGHTS, compute_basis, pool_columns, z, known_mask, prediction
    )
    return map_rows(lambda rows: rows.clamp(low, high), prediction)


def _compute_cubic_basis(low: Tensor, high: Tensor, prediction: Tensor) -> tuple[Tensor, ...]:
    """Return the linear, quadratic and cubic terms of the calibration curve.

    The last two are zero at ``low`` and ``high``. They fit a skewed column, and sharpen a 0/1 one.
    """
    prediction = prediction.clamp(low, high)
    position = (prediction - low) / (high - low).clamp(min=1)
    quadratic = position * (high - prediction)
    return prediction, quadratic, quadratic * (4 * position - 2)


def _compute_scale_and_range(z: Tensor, known_mask: Tensor, prediction: Tensor) -> _ScaleAndRange:
    """Return the root-mean-square residual of ``prediction``, and the extremes of ``z``."""
    squares = sum_rows(
        lambda z, prediction, mask: ((z - prediction).square() * mask).sum(1, keepdim=True),
        z,
        prediction,
        known_mask,
    )
    known_count = sum_rows(lambda mask: mask.sum(1, keepdim=True), known_mask).clamp(min=1)
    return (squares / known_count + 1e-6).sqrt(), z.amin(1, keepdim=True), z.amax(1, keepdim=True)
