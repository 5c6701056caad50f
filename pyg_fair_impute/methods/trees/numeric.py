"""Filling a numeric column: the trees predict the regression's residuals."""

from functools import partial
from typing import Any

import numpy as np

from pyg_fair_impute.core.state import StateKey
from pyg_fair_impute.methods.trees.boosting import (
    MIN_TRAINING_ROWS,
    fit_boosted_trees,
    iter_validation_masks,
    sample_training_rows,
)
from pyg_fair_impute.methods.trees.predictors import TreeInputs

# Indexed by a column of ``TreeInputs.z``. Each fold's model, and the weight that they all have.
RESIDUAL_TREES = StateKey[tuple[list[Any], float]]("trees of a numeric column")


def predict_residuals(inputs: TreeInputs, z_column: int, seed: int) -> np.ndarray:
    """Return what to add to ``inputs.linear_estimate[:, z_column]``.

    A known entry gets the prediction of the model that did not train on it, or NaN if all did. The
    columns that tend to be missing with it are hidden from that prediction.
    """
    residuals = (
        inputs.hidden_estimate[:, z_column].astype(float) - inputs.linear_estimate[:, z_column]
    )
    missing_rows = np.flatnonzero(inputs.missing[:, z_column])
    if not len(missing_rows) and not inputs.problem.must_learn_every_column:
        return residuals
    fit_models = partial(_fit_residual_models, inputs, z_column, seed, residuals)
    models, weight = inputs.state.learn_value(RESIDUAL_TREES.with_index(z_column), fit_models)
    residuals[missing_rows] = 0
    if inputs.weight is not None:
        missing_rows = missing_rows[inputs.weight[missing_rows, z_column] > 0]
    if len(missing_rows) and weight:
        predictors, _ = inputs.build_predictors(inputs.x_columns[z_column], missing_rows)
        residuals[missing_rows] = weight * sum(model.predict(predictors) for model in models)
    return residuals


def _fit_residual_models(
    inputs: TreeInputs, z_column: int, seed: int, out_of_fold: np.ndarray
) -> tuple[list[Any], float]:
    """Return one model for each fold, and the weight of each. Add to ``out_of_fold`` in place."""
    rows = sample_training_rows(~inputs.missing[:, z_column], seed)
    if len(rows) < MIN_TRAINING_ROWS or not inputs.z[:, z_column].any():
        return [], 0.0
    x_column = inputs.x_columns[z_column]
    predictors, is_categorical = inputs.build_predictors(x_column, rows, seed)
    residuals = inputs.z[rows, z_column] - inputs.linear_estimate[rows, z_column]

    models = []
    fold_predictions = []
    fold_targets = []
    corrections = np.full(len(out_of_fold), np.nan)
    for validation_mask in iter_validation_masks(len(rows)):
        model = fit_boosted_trees(
            predictors, is_categorical, residuals, validation_mask, seed, inputs.is_fallback
        )
        models.append(model)
        fold_predictions.append(model.predict(predictors[validation_mask]))
        fold_targets.append(residuals[validation_mask])
        validation_rows = rows[validation_mask]
        if inputs.has_co_missing_columns(z_column):
            hidden, _ = inputs.build_predictors(
                x_column, validation_rows, seed, hide_co_missing=True
            )
            corrections[validation_rows] = model.predict(hidden)
        else:
            corrections[validation_rows] = fold_predictions[-1]

    # Shrink the predictions by their least-squares coefficient on the validation rows.
    predictions = np.concatenate(fold_predictions)
    targets = np.concatenate(fold_targets)
    shrinkage = np.clip(predictions @ targets / max(predictions @ predictions, 1e-30), 0, 1)
    out_of_fold += shrinkage * corrections
    return models, float(shrinkage) / len(models)
