"""The report's plot: gaps by column, missing rates by group, and the error curve."""

import textwrap
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from pyg_fair_impute.report.error_curve import ErrorCurve
from pyg_fair_impute.report.findings import Findings
from pyg_fair_impute.report.formatting import format_name, format_percent, format_subset_count
from pyg_fair_impute.report.summary import Leakage, describe_leakage

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_UNCORRECTED_COLOR = "#E69F00"
_CORRECTED_COLOR = "#0072B2"
_UNMET_COLOR = "#D55E00"
_KNOWN_COLOR = "#8C8C8C"
# A name such as $a$ must not be typeset as mathematics.
_PLAIN_TEXT_STYLE: dict[str, Any] = {"parse_math": False, "usetex": False, "fontsize": 9}
# With more groups, the missing rates get a row of the figure to themselves.
_MAX_GROUPS_IN_ONE_ROW = 6
_MAX_NAME_WIDTH = 40


def plot_report(
    findings: Findings,
    curve: ErrorCurve | str,
    leakage: Leakage,
    uses_holdout: bool,
    max_rows: int,
) -> Figure:
    """Plot the report. ``curve`` and ``leakage`` are messages if they are not available."""
    num_rows = min(max_rows, len(findings.column_names))
    num_groups = len(findings.group_labels)
    height = max(3.8, 2.0 + 0.22 * num_rows)
    if num_groups <= _MAX_GROUPS_IN_ONE_ROW:
        figure = plt.figure(figsize=(13, height), layout="constrained")
        widths = [5, 1.2 + 0.45 * num_groups, 4]
        gap_axes, rate_axes, error_axes = figure.subplots(1, 3, width_ratios=widths)
        _plot_missing_rates(rate_axes, findings, num_rows)
        rate_axes.tick_params(labelleft=False)
    else:
        figure = plt.figure(figsize=(13, 2 * height + 0.5), layout="constrained")
        panels = figure.subplot_mosaic("ge;rr")
        gap_axes, error_axes = panels["g"], panels["e"]
        _plot_missing_rates(panels["r"], findings, num_rows)
    _plot_gaps(gap_axes, findings, num_rows)
    _plot_error_curve(error_axes, findings, curve, uses_holdout)
    title = "\n".join(describe_leakage(findings, leakage))
    figure.suptitle(title, x=0.99, ha="right", fontsize=10)
    return figure


def _label_rows(axes: Axes, findings: Findings, num_rows: int) -> None:
    names = [format_name(name, _MAX_NAME_WIDTH) for name in findings.column_names[:num_rows]]
    axes.set_yticks(range(num_rows), names, **_PLAIN_TEXT_STYLE)
    axes.set_ylim(num_rows - 0.5, -0.5)


def _choose_x_scale(axes: Axes, median: float, maximum: float) -> None:
    """Switch to a symlog x-axis if a linear one would show most values at zero."""
    if 0 < 30 * median < maximum:
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(median)))


def _plot_gaps(axes: Axes, findings: Findings, num_rows: int) -> None:
    stats = {name: values[:num_rows] for name, values in findings.column_stats.items()}
    known = stats["known_gap"]
    before = stats["gap_without_epsilon"]
    after = stats["gap_with_epsilon"]
    y = np.arange(num_rows)

    def plot_markers(x: np.ndarray, mask: np.ndarray, label: str, shape: str, **style: Any) -> None:
        if mask.any():
            axes.plot(x[mask], y[mask], shape, label=label, clip_on=False, **style)

    plot_markers(
        known, np.isfinite(known), "known values", "D", color=_KNOWN_COLOR, mfc="none", ms=7
    )
    plot_markers(before, np.isfinite(before), "filled, no ε", "o", color=_UNCORRECTED_COLOR)
    if findings.has_epsilon:
        axes.hlines(y, after, before, color="0.8", zorder=1)
        epsilon = stats["epsilon"]
        is_met = stats["met"]
        has_limit = np.isfinite(epsilon)
        rows = y[has_limit]
        axes.vlines(epsilon[has_limit], rows - 0.5, rows + 0.5, "k", lw=1, label="ε")
        plot_markers(after, is_met & has_limit, "with ε", "o", color=_CORRECTED_COLOR, ms=4.5)
        plot_markers(after, ~is_met, "ε not met", "X", color=_UNMET_COLOR, ms=8)

    gaps = np.fmax(before, after)
    _choose_x_scale(axes, np.median(gaps), gaps.max())
    axes.set_xlim(left=0)
    _label_rows(axes, findings, num_rows)
    column_count = format_subset_count(num_rows, len(findings.column_names), "column")
    axes.set_title(f"Gap between group means: {column_count}")
    axes.set_xlabel("largest mean less smallest, in the column's units")
    axes.grid(axis="x", color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper left", ncols=5, frameon=False
    )


def _plot_missing_rates(axes: Axes, findings: Findings, num_rows: int) -> None:
    rates = findings.cell_stats["missing_rate"][:num_rows]
    image = axes.imshow(rates, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    labels = [format_name(label, _MAX_NAME_WIDTH) for label in findings.group_labels]
    is_narrow = len(labels) <= _MAX_GROUPS_IN_ONE_ROW
    labels_overlap = max(map(len, labels)) * len(labels) > (18 if is_narrow else 90)
    rotation = 90 if labels_overlap else 0
    axes.set_xticks(range(len(labels)), labels, rotation=rotation, **_PLAIN_TEXT_STYLE)
    _label_rows(axes, findings, num_rows)
    axes.set_title("Missing, by group")
    if not is_narrow:
        axes.figure.colorbar(image, ax=axes, format=PercentFormatter(1), fraction=0.02, pad=0.01)
        return
    for (row, group), rate in np.ndenumerate(rates):
        color = "white" if rate > 0.6 else "black"
        text = format_percent(rate)
        axes.text(group, row, text, ha="center", va="center", color=color, fontsize=8)


def _plot_error_curve(
    axes: Axes, findings: Findings, curve: ErrorCurve | str, uses_holdout: bool
) -> None:
    axes.set_title(f"Error on {'held-out known' if uses_holdout else 'the missing'} entries")
    if isinstance(curve, str):
        axes.text(0.5, 0.5, textwrap.fill(curve, 45), ha="center", va="center", **_PLAIN_TEXT_STYLE)
        axes.set_axis_off()
        return
    epsilon, error, standard_error, num_unmet = map(np.array, curve)
    axes.plot(epsilon, error, "o-", color=_CORRECTED_COLOR, ms=4.5)
    lower, upper = error - 2 * standard_error, error + 2 * standard_error
    if standard_error.any():
        label = "two standard errors"
        axes.fill_between(
            epsilon, lower, upper, color=_CORRECTED_COLOR, alpha=0.15, lw=0, label=label
        )
    is_unmet = num_unmet > 0
    if is_unmet.any():
        label = "ε not met in some column"
        axes.plot(epsilon[is_unmet], error[is_unmet], "X", color=_UNMET_COLOR, ms=8, label=label)
    requested = np.unique(findings.requested_epsilon[np.isfinite(findings.requested_epsilon)])
    if len(requested) == 1:
        axes.axvline(requested[0], color="k", lw=1, label="the imputer's ε")
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False)
    _choose_x_scale(axes, np.median(findings.normalized_gaps), epsilon.max())
    # Start at zero, so that a negligible increase in error is not magnified.
    axes.set_ylim(0, 1.35 * upper.max() or 1)
    axes.set_xlabel("ε" if (findings.epsilon_unit == 1).all() else "ε, in standard deviations")
    axes.set_ylabel("root mean square, in standard deviations")
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
