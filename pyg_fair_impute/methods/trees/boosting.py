"""Fitting scikit-learn's boosted trees, with early stopping on cross-validation folds."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch

# A column with fewer known values gets no trees, and keeps the regression's estimate.
MIN_TRAINING_ROWS = 50
# More rows would add little accuracy, so a larger column is subsampled at random.
_MAX_TRAINING_ROWS = 50_000
_ROWS_PER_THREAD = 10_000
_FOLD_COUNT = 5
# Cross-validation stops after the fold that brings the validated rows to this many.
_TARGET_VALIDATION_ROWS = 800

_COMMON_OPTIONS = {
    "max_iter": 200,
    "min_samples_leaf": 4,
    "max_features": 0.3,
    "l2_regularization": 3.0,
}
_REGRESSOR_OPTIONS = {
    "learning_rate": 0.15,
    "max_leaf_nodes": 16,
    "n_iter_no_change": 6,
    "tol": 1e-4,
}
# A classifier grows one tree per class in each iteration, so it gets fewer and smaller ones.
_CLASSIFIER_OPTIONS = {
    "learning_rate": 0.25,
    "max_leaf_nodes": 8,
    "n_iter_no_change": 4,
    "tol": 1e-3,
}
# A fit's second set of trees, for nodes with few neighbours, trades a little accuracy for time.
_FALLBACK_OPTIONS = {"learning_rate": 0.4, "max_iter": 20, "n_iter_no_change": 2}


def limit_threads(row_count: int, is_serving: bool) -> AbstractContextManager[Any]:
    """Return a context that limits scikit-learn's OpenMP threads in proportion to ``row_count``.

    The limit never exceeds torch's thread count, which is 1 in a data loader's worker.
    """
    if row_count < MIN_TRAINING_ROWS and not is_serving:
        return nullcontext()  # No trees will run, so scikit-learn need not be imported.
    thread_count = min(torch.get_num_threads(), 1 + row_count // _ROWS_PER_THREAD)
    return _get_threadpool_controller().limit(limits=thread_count, user_api="openmp")


@cache
def _get_threadpool_controller() -> Any:
    import sklearn.ensemble  # noqa: F401  (loads the OpenMP runtime that the controller must find)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


def sample_training_rows(known_mask: np.ndarray, seed: int) -> np.ndarray:
    """Return the indices of at most ``_MAX_TRAINING_ROWS`` known rows, in random order."""
    return np.random.default_rng(seed).permutation(np.flatnonzero(known_mask))[:_MAX_TRAINING_ROWS]


def iter_validation_masks(row_count: int) -> Iterator[np.ndarray]:
    """Yield the mask of each fold's validation rows.

    A large table gets one fold. A small one gets several, whose models are averaged, so that every
    row is used for training.
    """
    required_folds = -(-_TARGET_VALIDATION_ROWS * _FOLD_COUNT // row_count)
    for fold in range(min(_FOLD_COUNT, required_folds)):
        yield np.arange(row_count) % _FOLD_COUNT == fold


def fit_boosted_trees(
    predictors: np.ndarray,
    is_categorical: np.ndarray,
    target: np.ndarray,
    validation_mask: np.ndarray,
    seed: int,
    is_fallback: bool,
) -> Any:
    """Return a fitted classifier if ``target`` has an integer dtype, or else a regressor.

    Args:
        predictors: [rows, P], with NaN where a value is missing.
        is_categorical: [P], whether each predictor holds category codes.
        validation_mask: The rows that decide early stopping, and are not used for training.
        is_fallback: Whether to take fewer and larger steps.
    """
    # These are slow to import.
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

    if target.dtype.kind == "i":
        model_class = HistGradientBoostingClassifier
        options = _COMMON_OPTIONS | _CLASSIFIER_OPTIONS
    else:
        model_class = HistGradientBoostingRegressor
        options = _COMMON_OPTIONS | _REGRESSOR_OPTIONS
    if is_fallback:
        options |= _FALLBACK_OPTIONS
    model = model_class(
        categorical_features=is_categorical, early_stopping=True, random_state=seed, **options
    )
    training_predictors = predictors[~validation_mask]
    # scikit-learn cannot bin a column that is all NaN.
    training_predictors[:, np.isnan(training_predictors).all(0)] = 0
    return model.fit(
        training_predictors,
        target[~validation_mask],
        X_val=predictors[validation_mask],
        y_val=target[validation_mask],
    )
