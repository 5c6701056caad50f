"""The statistics of an audit."""

import reprlib
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.constraints.feasibility import InfeasibilityCause
from pyg_fair_impute.core import Groups
from pyg_fair_impute.data import Features
from pyg_fair_impute.data.epsilon import to_epsilon_option
from pyg_fair_impute.linalg import HeteroAdjacency, Summary, iter_column_blocks
from pyg_fair_impute.metrics.aggregators import MeanAggregator, read_averaging
from pyg_fair_impute.metrics.contraction import compute_signed_contraction
from pyg_fair_impute.report.categories import IndicatorEncoding
from pyg_fair_impute.report.drift import check_drift, compute_mean_degrees
from pyg_fair_impute.report.movement import compute_movement
from pyg_fair_impute.report.subject import AuditSubject

# The solver's default tolerance, as a fraction of the range. A value within it counts as in range.
_RANGE_TOLERANCE = 1e-3
# In standard deviations: how far ε must shift a group's filled mean to count as a reversal.
_MIN_REVERSAL_SHIFT = 0.25

# The values of the "cause" column.
CAUSE_LABELS = {
    InfeasibilityCause.NONE: "",
    InfeasibilityCause.NOTHING_MISSING: "nothing missing",
    InfeasibilityCause.COMPLETE_GROUPS: "complete groups",
    InfeasibilityCause.BOUNDS: "bounds or max_shift",
    InfeasibilityCause.MAX_SHIFT: "max_shift",
    InfeasibilityCause.KNOWN_RANGE: "known range",
    InfeasibilityCause.ROUNDING: "rounding",
}


@dataclass(frozen=True, eq=False)
class Findings:
    """The statistics of an audit, with the columns in the order of the report: worst first.

    Attributes:
        column_order: Each column's index in ``x``.
        column_stats: Arrays of shape [F], keyed by their names in ``AuditReport.to_frame``.
        cell_stats: Arrays of shape [F, groups], likewise.
        requested_epsilon: ε as it was passed to the imputer, of shape [F].
        epsilon_unit: The unit of ``requested_epsilon``, of shape [F].
        feasible_epsilon: In the column order of ``x``.
        mean_degrees: With a fitted imputer, the mean degree of the audited nodes and of the fit's.
    """

    imputer_description: str
    num_nodes: int
    column_order: np.ndarray
    column_names: list[Any]
    group_labels: list[Any]
    group_sizes: np.ndarray
    column_stats: dict[str, np.ndarray]
    cell_stats: dict[str, np.ndarray]
    requested_epsilon: np.ndarray
    epsilon_unit: np.ndarray
    feasible_epsilon: list[float | str]
    max_shift: float
    mean_degrees: tuple[float, float] | None

    @property
    def is_fitted(self) -> bool:
        return "standard_error" in self.column_stats

    @property
    def has_epsilon(self) -> bool:
        return bool(np.isfinite(self.column_stats["epsilon"]).any())

    @property
    def normalized_gaps(self) -> np.ndarray:
        """The gaps without ε, in multiples of ``epsilon_unit``."""
        unit = np.where(self.epsilon_unit > 0, self.epsilon_unit, np.inf)
        return self.column_stats["gap_without_epsilon"] / unit

    @property
    def num_unmet(self) -> int:
        return int((~self.column_stats["met"]).sum())


def compute_findings(subject: AuditSubject) -> Findings:
    """Apply the imputer without and with its ε, and compute the statistics of both results."""
    imputer = subject.imputer
    epsilon = subject.epsilon
    is_fitted = subject.shared_estimate.is_fitted
    dtype = subject.features.x.dtype
    corrected, result = subject.shared_estimate.apply_epsilon(imputer.epsilon)
    movement = compute_movement(subject, corrected)
    corrected = corrected.to(dtype)
    uncorrected = corrected
    if imputer.epsilon is not None:
        uncorrected = subject.shared_estimate.apply_epsilon(None)[0].to(dtype)
    encoding = IndicatorEncoding.from_results(subject, uncorrected, corrected)
    # Release the matrices that the encoding has copied.
    del uncorrected, corrected

    column_stats, cell_stats = _compute_statistics(subject, encoding, ~result.unmet[0])
    if is_fitted:
        standard_error, is_met = check_drift(subject, encoding.corrected)
        column_stats |= {"standard_error": standard_error, "met": is_met}
    table = {name: values.cpu().numpy() for name, values in column_stats.items()}
    table |= movement._asdict()
    encoding.update_table(table)
    if is_fitted:
        table["cause"] = np.where(table["met"], "", "drift")
    else:
        table["cause"] = np.array([*CAUSE_LABELS.values()])[result.cause[0].cpu().numpy()]

    order = _sort_columns(table, encoding.features)
    return Findings(
        imputer_description=("a fitted " if is_fitted else "") + _describe_imputer(imputer),
        num_nodes=len(encoding.uncorrected),
        column_order=order,
        column_names=[encoding.column_names[column] for column in order.tolist()],
        group_labels=subject.groups.labels,
        group_sizes=subject.groups.sizes[0].cpu().numpy(),
        column_stats={name: values[order] for name, values in table.items()},
        # The last row is that of the nodes in no group.
        cell_stats={name: rows[:-1].T.cpu().numpy()[order] for name, rows in cell_stats.items()},
        requested_epsilon=epsilon.requested.cpu().numpy()[order],
        epsilon_unit=(torch.ones_like(epsilon.limits) * epsilon.unit)[0].cpu().numpy()[order],
        feasible_epsilon=to_epsilon_option(
            epsilon.compute_feasible_epsilon(result.epsilon, result.unmet)
        ),
        max_shift=imputer.max_shift,
        mean_degrees=compute_mean_degrees(subject) if is_fitted else None,
    )


def _compute_statistics(
    subject: AuditSubject, encoding: IndicatorEncoding, is_met: Tensor
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Compute the statistics of each column, as [F], and of each cell, as [groups + 1, F]."""
    groups = subject.groups
    features = encoding.features
    uncorrected, corrected = encoding.uncorrected, encoding.corrected
    known = groups.cells.summarize(features.x, skip=features.missing)
    known_mean = known.total / known.size
    num_missing = groups.cells.sizes[:, None] - known.size

    before = groups.cells.summarize(uncorrected)
    out_of_range_before = _count_out_of_range(subject, uncorrected, before, known)
    filled_mean_before = _compute_filled_mean(groups, features, uncorrected)
    if corrected is uncorrected:
        after = before
        out_of_range = out_of_range_before
        filled_mean = filled_mean_before
        max_correction = torch.zeros_like(before.total)
        is_reversed = torch.zeros_like(filled_mean, dtype=torch.bool)
    else:
        after = groups.cells.summarize(corrected)
        out_of_range = _count_out_of_range(subject, corrected, after, known)
        filled_mean = _compute_filled_mean(groups, features, corrected)
        # abs() turns -0 into 0.
        max_correction = groups.cells.summarize(corrected - uncorrected).magnitude.abs()
        known_sign = (known_mean - features.known.mean).sign()
        shift = known_sign * (filled_mean_before - filled_mean)
        has_opposite_sign = known_sign * (filled_mean - features.known.mean) < 0
        is_reversed = (shift > _MIN_REVERSAL_SHIFT * features.std) & has_opposite_sign

    column_stats = {
        "missing_rate": num_missing.sum(0) / len(uncorrected),
        "known_gap": _compute_gap(groups, known),
        "gap_without_epsilon": _compute_gap(groups, before),
        "gap_with_epsilon": _compute_gap(groups, after),
        "epsilon": subject.epsilon.limits[0],
        "met": is_met,
        "against_known": is_reversed[:-1].any(0),
        "alpha": _compute_alpha(subject),
        "largest_correction": max_correction.amax(0),
        "known_range": _compute_known_range(known).where(known.size.any(0), torch.nan),
        "out_of_range_without_epsilon": out_of_range_before.sum(0),
        "out_of_range": out_of_range.sum(0),
    }
    cell_stats = {
        "missing_rate": num_missing / groups.cells.sizes[:, None],
        "known_mean": known_mean,
        "mean_without_epsilon": before.mean,
        "mean_with_epsilon": after.mean,
        "filled_mean": filled_mean,
        "against_known": is_reversed,
        "largest_correction": max_correction,
        "out_of_range": out_of_range,
    }
    return column_stats, cell_stats


def _sort_columns(table: dict[str, np.ndarray], features: Features) -> np.ndarray:
    """Return the column indices: unmet columns first, then by descending gap.

    Only the first column of a one-hot block is included.
    """
    gap = np.where(table["met"], table["gap_without_epsilon"], table["gap_with_epsilon"])
    order = np.lexsort((-gap, table["met"]))
    return order[features.block_start_columns.cpu().numpy()[order] == order]


def _describe_imputer(imputer: Any) -> str:
    """Return the imputer's ``repr`` without default options, and with long values truncated."""
    options = []
    for field in fields(imputer):
        if field.repr and (value := getattr(imputer, field.name)) != field.default:
            options.append(f"{field.name}={reprlib.repr(value)}")
    return f"{type(imputer).__name__}({', '.join(options)})"


def _compute_gap(groups: Groups, summary: Summary) -> Tensor:
    """Compute the gap among the groups that have an entry, as [F]; NaN with fewer than two."""
    has_entries = groups.reshape_by_group(summary.size > 0)
    gap = groups.compute_gap(groups.reshape_by_group(summary.mean), has_entries)
    return gap.where(has_entries.sum(1) > 1, torch.nan)[0]


def _compute_filled_mean(groups: Groups, features: Features, x: Tensor) -> Tensor:
    """Compute the mean of the filled entries, as [groups + 1, F]; NaN where none was missing."""
    filled = groups.cells.summarize(x, skip=~features.missing)
    return filled.total / filled.size


def _compute_known_range(known: Summary) -> Tensor:
    return (known.high.amax(0) - known.low.amin(0)).clamp(min=0)


def _count_out_of_range(
    subject: AuditSubject, x: Tensor, summary: Summary, known: Summary
) -> Tensor:
    """Count the values outside the range of their column's known values, as [groups + 1, F].

    ``summary`` is that of ``x``. It identifies the columns that need to be scanned.
    """
    rounding_error = subject.features.rounding * known.magnitude.amax(0)
    tolerance = _RANGE_TOLERANCE * _compute_known_range(known) + rounding_error
    # A column with no known value has no range, and comparisons with NaN are false.
    tolerance = tolerance.where(known.size.any(0), torch.nan)
    low = known.low.amin(0) - tolerance
    high = known.high.amax(0) + tolerance
    exceeds_range = ((summary.low < low) | (summary.high > high)).any(0).cpu()
    counts = torch.zeros_like(summary.size, dtype=torch.long)
    for block in iter_column_blocks(len(x), x.size(1), x.device):
        if exceeds_range[block].any():
            values = x[:, block]
            is_outside = (values < low[block].to(x.dtype)) | (values > high[block].to(x.dtype))
            counts[:, block] = subject.groups.cells.summarize(is_outside.float()).total
    return counts


def _compute_alpha(subject: AuditSubject) -> Tensor:
    """Compute each column's contraction coefficient; NaN where the theorems do not apply."""
    is_aggregator = (
        isinstance(subject.imputer, MeanAggregator) and not subject.shared_estimate.is_fitted
    )
    edges = subject.shared_estimate.estimate.problem.edges
    if subject.groups.count != 2 or not is_aggregator or isinstance(edges, HeteroAdjacency):
        return torch.full_like(subject.epsilon.requested, torch.nan)
    averaging = read_averaging(subject.features, subject.imputer, edges)
    return compute_signed_contraction(averaging, subject.groups, subject.features.missing)[0].abs()
