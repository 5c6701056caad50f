"""How far ε moved each column from the values that it gets without the groups."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.core import Estimate
from pyg_fair_impute.data.categories import decode_labels
from pyg_fair_impute.linalg import iter_column_blocks, to_numpy
from pyg_fair_impute.report.subject import AuditSubject


class Movement(NamedTuple):
    """Arrays [F], named as in ``AuditReport.to_frame``.

    They cover the entries that a correction may change, on the nodes that are in a group. The last
    three are NaN for a categorical column, and the last two without leave-one-out estimates.
    """

    moved_fraction: np.ndarray
    movement: np.ndarray
    residual_deviation: np.ndarray
    movement_in_deviations: np.ndarray


@torch.no_grad()
def compute_movement(subject: AuditSubject, corrected: Tensor) -> Movement:
    """Compare ``corrected``, the result with the imputer's ε, to the result without the groups."""
    shared_estimate, groups = subject.shared_estimate, subject.groups
    estimate, epsilon = shared_estimate.estimate, subject.epsilon.requested
    if epsilon.isinf().all():
        return Movement(*np.full((4, len(epsilon)), [[0], [0], [np.nan], [0]]))
    result, reference = shared_estimate.pair_with_reference(epsilon, corrected)
    is_grouped = groups.index < groups.count
    is_compared = estimate.free & is_grouped[:, None]
    moved_count = ((result != reference) & is_compared).sum(0)
    moved_fraction = to_numpy(moved_count.double() / is_compared.sum(0).clamp(min=1))
    movement = _compute_rms_difference(result, reference, is_compared).nan_to_num(0)
    # A fitted imputer may have been trained on the nodes that the audit's mask excludes.
    residual_rows = is_grouped | (not shared_estimate.is_fitted)
    deviation = _compute_residual_deviation(estimate, residual_rows)
    deviation_count = (movement / deviation).where(movement > 0, 0)
    numeric_stats = to_numpy(torch.stack([movement, deviation, deviation_count]))
    for scores in estimate.scores:
        columns = scores.feature.columns
        is_moved = decode_labels(result[:, columns]) != decode_labels(reference[:, columns])
        rows = scores.rows[to_numpy(is_grouped)[scores.rows]]
        moved_fraction[columns] = to_numpy(is_moved)[rows].sum() / max(1, len(rows))
        numeric_stats[:, columns] = np.nan
    return Movement(moved_fraction, *numeric_stats)


def _compute_residual_deviation(estimate: Estimate, row_mask: Tensor) -> Tensor:
    """Return the root mean square [F] of the known values minus their leave-one-out estimates."""
    problem, leave_one_out = estimate.problem, estimate.get_leave_one_out()
    if leave_one_out is None:
        return torch.full_like(problem.known.total[0], torch.nan)
    has_residual = ~problem.missing & ~leave_one_out.isnan() & row_mask[:, None]
    return _compute_rms_difference(problem.x, leave_one_out, has_residual)


def _compute_rms_difference(first: Tensor, second: Tensor, mask: Tensor) -> Tensor:
    """Return the root mean square [F] of ``first - second`` in ``mask``; NaN where it is empty."""
    norms = []
    for block in iter_column_blocks(len(mask), mask.size(1), mask.device):
        difference = (first[:, block].double() - second[:, block]).where(mask[:, block], 0)
        # Scaling first keeps the squares from overflowing.
        scale = difference.abs().amax(0)
        norms.append(scale * (difference / scale.where(scale > 0, 1)).norm(dim=0))
    return torch.cat(norms) / mask.sum(0).double().sqrt()
