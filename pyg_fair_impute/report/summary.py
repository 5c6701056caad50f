"""The sentences above the report's tables, shared by its text and its HTML."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pyg_fair_impute.constraints.feasibility import InfeasibilityCause
from pyg_fair_impute.pipeline.messages import explain_cause
from pyg_fair_impute.report.drift import Z_THRESHOLD
from pyg_fair_impute.report.findings import CAUSE_LABELS, Findings
from pyg_fair_impute.report.formatting import (
    format_count,
    format_movement,
    format_name,
    format_number,
    format_percent,
)
from pyg_fair_impute.report.movement import Movement

_MAX_LISTED_COLUMNS = 3
_MAX_NAME_WIDTH = 40
# The mean degrees of the audited nodes and of the fit's are reported above this ratio.
_DEGREE_RATIO_THRESHOLD = 1.1
# A rise in the leak is reported above both of these. The second is divided by the square root of
# the smallest group's size, which gives about two standard errors of the difference.
_MIN_LEAKAGE_RISE = 0.02
_LEAKAGE_NOISE = 0.8

# The AUC without and with ε, or the reason that it was not computed.
Leakage = tuple[float, float] | str


def summarize_findings(findings: Findings, leakage: Leakage) -> list[str]:
    """Return the lines of the summary."""
    stats = findings.column_stats
    lines = [_describe_input(findings)]
    if not findings.has_epsilon:
        risk = format_number(stats["gap_without_epsilon"].max())
        lines.append(f"Discrimination risk: {risk}. No epsilon is set.")
        return lines + describe_leakage(findings, leakage)

    has_limit = np.isfinite(stats["epsilon"])
    num_exempt = int((~has_limit).sum())
    risk_before = format_number(stats["gap_without_epsilon"][has_limit].max())
    risk_after = format_number(stats["gap_with_epsilon"][has_limit].max())
    scope = " in the columns that are not exempt" if num_exempt else ""
    lines.append(
        f"Discrimination risk{scope}: {risk_before} without epsilon, {risk_after} with it."
    )
    if not findings.num_unmet:
        exemption = f" but {num_exempt:,} exempt" if num_exempt else ""
        qualifier = ", within its sampling error" if findings.is_fitted else ""
        lines.append(f"Every column{exemption} meets epsilon{qualifier}.")
    elif findings.is_fitted:
        lines += _describe_drift(findings)
    else:
        lines += _describe_unmet_columns(findings)
    movement = Movement(*(stats[name] for name in Movement._fields))
    lines += describe_movement(movement, findings.column_names)
    if stats["against_known"].any():
        lines += _describe_reversed_columns(findings)
    if num_out_of_range := int(stats["out_of_range"].sum()):
        lines.append(
            f"Outside the known range: {format_count(num_out_of_range, 'value')} "
            f"({stats['out_of_range_without_epsilon'].sum():,} without epsilon). "
            'See bounds="observed".'
        )
    return lines + describe_leakage(findings, leakage)


def describe_movement(movement: Movement, column_names: Sequence[Any]) -> list[str]:
    """Name the columns that ε moved, farthest first, and explain the units."""
    moved_fraction, distance, _, deviation_count = movement
    rows = np.flatnonzero(moved_fraction)
    if not len(rows):
        return ["Epsilon moved no column: the groups changed no value."]
    rows = rows[np.lexsort((-moved_fraction[rows], -deviation_count[rows]))]
    items = ", ".join(
        f"{format_name(column_names[row], _MAX_NAME_WIDTH)} "
        f"({format_movement(moved_fraction[row], distance[row], deviation_count[row])})"
        for row in rows[:_MAX_LISTED_COLUMNS]
    )
    if num_unlisted := len(rows[_MAX_LISTED_COLUMNS:]):
        items += f" and {num_unlisted:,} more"
    columns = format_count(len(rows), "column")
    lines = [f"Epsilon moved {columns}, where values depend on the group: {items}."]
    if np.isfinite(deviation_count[rows]).any():
        lines.append("One dev. is a residual deviation: the imputer's RMS error on known values.")
    return lines


def describe_leakage(findings: Findings, leakage: Leakage) -> list[str]:
    """Give the leak, and a warning if ε raises it by more than its sampling error."""
    if isinstance(leakage, str):
        return [leakage]
    auc_before, auc_after = leakage
    suffix = f" without epsilon, {auc_after:.2f} with it" if findings.has_epsilon else ""
    lines = [f"Trees recover the group with an AUC of {auc_before:.2f}{suffix}."]
    margin = max(_MIN_LEAKAGE_RISE, _LEAKAGE_NOISE / np.sqrt(findings.group_sizes.min()))
    if auc_after - auc_before > margin:
        lines.append("THE CORRECTION RAISES THE LEAK: it makes the groups easier to tell apart.")
    return lines


def _describe_input(findings: Findings) -> str:
    nodes = format_count(findings.num_nodes, "node")
    groups = format_count(len(findings.group_labels), "group")
    if num_ungrouped := findings.num_nodes - int(findings.group_sizes.sum()):
        groups += f" ({format_count(num_ungrouped, 'node')} in none)"
    columns = format_count(len(findings.column_names), "column")
    missing_rate = format_percent(findings.column_stats["missing_rate"].mean())
    return f"{nodes}, {groups}, {columns}; {missing_rate} of the entries are missing."


def _describe_reversed_columns(findings: Findings) -> list[str]:
    """Describe the columns marked ``against_known``, largest relative distance first."""
    known_mean = findings.cell_stats["known_mean"]
    filled_mean = findings.cell_stats["filled_mean"]
    distance = np.where(findings.cell_stats["against_known"], abs(filled_mean - known_mean), 0)
    rows = np.flatnonzero(findings.column_stats["against_known"])
    relative_distance = distance[rows].max(1) / findings.column_stats["known_range"][rows]
    rows = rows[np.argsort(-relative_distance, kind="stable")]
    lines = [
        f"EPSILON SETS THE FILLED VALUES AGAINST THE KNOWN ONES in "
        f"{format_count(len(rows), 'column')}, "
        'so they are not likely values. epsilon="observed" asks for less.'
    ]
    for row in rows[:_MAX_LISTED_COLUMNS]:
        group = distance[row].argmax()
        name = format_name(findings.column_names[row], _MAX_NAME_WIDTH)
        label = format_name(findings.group_labels[group], _MAX_NAME_WIDTH)
        lines.append(
            f"! {name}, group {label}: the known mean is "
            f"{format_number(known_mean[row, group])}, and the "
            f"filled mean {format_number(filled_mean[row, group])}."
        )
    return lines


def _describe_drift(findings: Findings) -> list[str]:
    lines = [
        f"EPSILON NO LONGER HOLDS in "
        f"{format_count(findings.num_unmet, 'column')}, marked *: the gap is "
        f"over it by more than {Z_THRESHOLD} standard errors. These nodes are unlike those of "
        "the fit, so fit again on some like them."
    ]
    degrees = findings.mean_degrees
    if degrees and max(degrees) > _DEGREE_RATIO_THRESHOLD * min(degrees):
        audited, fitted = map(format_number, degrees)
        lines.append(
            f"They have {audited} neighbours on average, and those of the fit had {fitted}."
        )
    return lines


def _describe_unmet_columns(findings: Findings) -> list[str]:
    """List the infeasible columns by cause, followed by the remedies that apply."""
    causes = findings.column_stats["cause"]
    lines = [
        f"EPSILON IS NOT MET in {format_count(findings.num_unmet, 'column')}, marked *. "
        "The gap with epsilon is the least that each can reach."
    ]
    for cause, label in CAUSE_LABELS.items():
        rows = np.flatnonzero(causes == label).tolist()
        if cause == InfeasibilityCause.NONE or not rows:
            continue
        listed_rows = rows[:_MAX_LISTED_COLUMNS]
        names = ", ".join(
            format_name(findings.column_names[row], _MAX_NAME_WIDTH) for row in listed_rows
        )
        if num_unlisted := len(rows) - len(listed_rows):
            names += f" and {num_unlisted:,} more"
        lines.append(f"* {names}: {explain_cause(cause, findings.max_shift)}.")

    remedies = []
    # NaN stands for epsilon="observed".
    if not np.isnan(findings.requested_epsilon[: findings.num_unmet]).all():
        remedies.append('keep the gaps that the known values have, with epsilon="observed"')
    remedies.append(
        'accept those gaps, with epsilon=report.feasible_epsilon or infeasible="closest"'
    )
    too_few_missing = InfeasibilityCause.NOTHING_MISSING, InfeasibilityCause.COMPLETE_GROUPS
    if np.isin(causes, [CAUSE_LABELS[cause] for cause in too_few_missing]).any():
        remedies.append('let known values move, with FairProjection(entries="all")')
    return [*lines, f"To go on, {'; or '.join(remedies)}."]
