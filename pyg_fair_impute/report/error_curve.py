"""The imputation error as a function of ε, against the true values or on held-out entries."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.data.categories import decode_labels
from pyg_fair_impute.report.subject import AuditSubject
from pyg_fair_impute.transforms.fair_projection import FairProjection

# Relative to the missing entries. A larger fraction would understate the correction per entry.
_HOLDOUT_FRACTION = 0.1
_TARGET_HOLDOUT_ENTRIES = 50_000
_MAX_HOLDOUT_SAMPLES = 5


class NoCurveError(ValueError):
    """The error curve is undefined, for example because no entry has a true value."""


class ErrorCurve(NamedTuple):
    """The columns of ``AuditReport.error_curve``, with one item for each ε."""

    epsilon: list[float]
    error: list[float]
    standard_error: list[float]
    unmet_columns: list[int]


@torch.no_grad()
def compute_error_curve(
    subject: AuditSubject, epsilons: Sequence[float], truth: Tensor | None, seed: int
) -> ErrorCurve:
    """Compute the root-mean-square error on the missing entries, in column standard deviations.

    If ``truth`` is None, the error is estimated on known entries that are held out.
    """
    features = subject.features
    cells = subject.groups.cells
    if subject.shared_estimate.is_fitted:
        raise NoCurveError(
            "A fitted imputer has one ε, so it has no curve: audit the imputer itself on the "
            "training graph (got a Fitted)"
        )
    if truth is None and isinstance(subject.imputer, FairProjection):
        raise NoCurveError(
            "FairProjection cannot fill entries that are held out: pass x_true= to audit, or "
            "audit an imputer (got no x_true)"
        )
    uses_holdout = truth is None
    if truth is None:
        truth = features.x
        scored_masks = list(_sample_holdout_masks(subject, seed))
    else:
        scored_masks = [features.missing & truth.isfinite()]
    no_entries = features.std.new_zeros(())
    num_scored = sum((cells.sum(mask) for mask in scored_masks), no_entries)
    weight = _compute_cell_weights(subject, num_scored)

    requested = subject.epsilon.requested
    exempt = requested.isinf() & ~requested.isinf().all()
    limits = [torch.full_like(requested, e).masked_fill(exempt, torch.inf) for e in epsilons]
    sum_squares, sum_fourth_powers = weight.new_zeros(2, len(limits), *weight.shape)
    for mask in scored_masks:
        estimate = subject.solve_with_holdout(mask) if uses_holdout else subject.shared_estimate
        for index, limit in enumerate(limits):
            x = estimate.apply_epsilon(limit)[0]
            errors = _compute_errors(x, truth, features.categorical_spans)
            squared_errors = errors.where(mask, 0).double().square_()
            sum_squares[index] += cells.sum(squared_errors)
            sum_fourth_powers[index] += cells.sum(squared_errors.square_())
    rmse = (weight * sum_squares).sum((1, 2)).sqrt()
    cell_variance = sum_fourth_powers - sum_squares**2 / num_scored.clamp(min=1)
    mse_variance = (weight**2 * cell_variance).sum((1, 2)).clamp(min=0)
    # The delta method: a square root halves a relative error.
    standard_error = (mse_variance.sqrt() / (2 * rmse)).where((rmse > 0) & uses_holdout, 0)
    num_unmet = [_count_unmet_columns(subject, limit) for limit in limits]
    return ErrorCurve(list(epsilons), rmse.tolist(), standard_error.tolist(), num_unmet)


def _compute_cell_weights(subject: AuditSubject, num_scored: Tensor) -> Tensor:
    """Compute the weight of one squared error in each group and column, as [groups + 1, F].

    The ``num_scored`` entries of a group and column represent all of its missing entries.
    """
    features = subject.features
    variance = features.std.square()
    for feature in subject.shared_estimate.estimate.problem.categories:
        # A wrong category has the squared error of its one-hot row, which is 2.
        variance[:, feature.columns] = 0
        variance[:, feature.columns.start] = (1 - np.square(feature.frequencies).sum()) / 2
    weight = subject.groups.cells.sum(features.missing) * ((num_scored > 0) & (variance > 0))
    if not weight.any():
        raise NoCurveError(
            "The error is measured in columns that have both missing entries and varied known "
            "values: mask some entries with MaskFeatures, or pass x_true= to audit (got none to "
            "measure)"
        )
    return (weight / weight.sum() / num_scored / variance).where(weight > 0, 0)


def _count_unmet_columns(subject: AuditSubject, epsilon: Tensor) -> int:
    """Count the columns that cannot meet ``epsilon``. A one-hot block counts once."""
    _, result = subject.shared_estimate.apply_epsilon(epsilon)
    return int(result.unmet[:, subject.features.block_start_columns.unique()].sum())


def _compute_errors(x: Tensor, truth: Tensor, categorical_spans: list[slice]) -> Tensor:
    """Return ``x - truth``, with 1 for a wrong category and 0 for a correct one."""
    errors = x - truth
    for span in categorical_spans:
        errors[:, span] = (decode_labels(x[:, span]) != decode_labels(truth[:, span]))[:, None]
    return errors


def _sample_holdout_masks(subject: AuditSubject, seed: int) -> Iterator[Tensor]:
    """Yield masks of known entries, in proportion to the missing ones of each group and column.

    A complete group stays complete, so the correction moves the same groups as it does in ``x``.
    """
    missing = subject.features.missing
    cells = subject.groups.cells
    num_missing = cells.sum(missing)
    num_known = (cells.sizes[:, None] - num_missing).clamp(min=1)
    probability = cells.spread(_HOLDOUT_FRACTION * (num_missing / num_known).clamp(max=1).float())
    # Where entire rows are missing, hold out entire rows, or the other columns would leak values.
    is_missing_by_row = bool((missing == missing[:, :1]).all())
    shape = (len(missing), 1) if is_missing_by_row else missing.shape
    generator = torch.Generator().manual_seed(seed)
    block_starts = subject.features.block_start_columns
    num_sampled = 0
    for _ in range(_MAX_HOLDOUT_SAMPLES):
        uniform = torch.rand(shape, generator=generator).to(missing.device)
        holdout = (uniform < probability) & ~missing
        holdout = holdout[:, block_starts] & ~missing
        holdout &= ~(holdout | missing).all(0)  # Each column keeps a known value.
        if holdout.any():
            yield holdout
        num_sampled += int(holdout.count_nonzero())
        if num_sampled >= _TARGET_HOLDOUT_ENTRIES:
            return
