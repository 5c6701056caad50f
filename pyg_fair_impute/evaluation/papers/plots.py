"""The papers' figures. They are drawn without pyplot, so no display is needed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from pyg_fair_impute.evaluation.papers.tables import METRIC_LABELS
from pyg_fair_impute.evaluation.summary import summarize

# Okabe and Ito's colors, each with a distinct marker.
_STYLES: list[dict[str, Any]] = [
    {"color": "#0072B2", "marker": "o"},
    {"color": "#E69F00", "marker": "s", "linestyle": "--"},
    {"color": "#009E73", "marker": "^", "linestyle": ":"},
    {"color": "#CC79A7", "marker": "D", "linestyle": "-."},
]
_QUANTITY_LABELS = {"discrimination_risk": "discrimination risk", "alpha": "largest α"}
_X_AXES = {
    "sizes": ("group_fraction", "fraction of the nodes in group Q"),
    "links": ("ratio", "inter-link rate / intra-link rate"),
}


def plot_heatmaps(rows: pd.DataFrame, title: str) -> Figure:
    """Plot each imputer's risk, and then α, for each pair of missing rates."""
    summary = summarize(rows, ["imputer", "rate_1", "rate_0"])
    imputer_names = list(rows.imputer.unique())
    panels = [
        (name, "discrimination_risk", f"discrimination risk: {name}") for name in imputer_names
    ]
    if "alpha" in summary:  # It does not depend on the procedure.
        panels.append((imputer_names[0], "alpha", _QUANTITY_LABELS["alpha"]))
    figure = _create_figure(title, 4 * len(panels), 4)
    for axes, (name, quantity, label) in zip(
        _add_axes_row(figure, len(panels)), panels, strict=True
    ):
        imputer_summary = summary[summary.imputer == name]
        grid = imputer_summary.pivot(index="rate_1", columns="rate_0", values=quantity)
        max_value = 1 if quantity == "alpha" else summary[quantity].max()
        colormap = "cividis" if quantity == "alpha" else "viridis"
        axes.imshow(grid, origin="lower", cmap=colormap, vmin=0, vmax=max_value)
        for (y, x), value in np.ndenumerate(grid.to_numpy()):
            text_color = "white" if value < 0.6 * max_value else "black"
            axes.text(x, y, f"{value:.2f}", ha="center", va="center", color=text_color, fontsize=9)
        axes.set_xticks(range(grid.shape[1]), [f"{rate:.0%}" for rate in grid.columns])
        axes.set_yticks(range(grid.shape[0]), [f"{rate:.0%}" for rate in grid.index])
        axes.set(xlabel="missing in group R", ylabel="missing in group Q")
        axes.set_title(label, fontsize=10, parse_math=False)
    return figure


def plot_curves(rows: pd.DataFrame, variable: str, title: str) -> Figure:
    """Plot each imputer's risk and α against ``variable``, which is ``"sizes"`` or ``"links"``."""
    column, label = _X_AXES[variable]
    summary = summarize(rows, ["imputer", column]).sort_values(column)
    quantities = [name for name in _QUANTITY_LABELS if name in summary]
    figure = _create_figure(title, 9, 3.4)
    for axes, quantity in zip(_add_axes_row(figure, len(quantities)), quantities, strict=True):
        for name, style in zip(rows.imputer.unique(), _STYLES, strict=False):
            _plot_error_bars(axes, summary[summary.imputer == name], column, quantity, name, style)
        axes.set(xlabel=label, ylabel=_QUANTITY_LABELS[quantity])
        # The axis starts at zero, so that small variations are not exaggerated.
        axes.set_ylim(0, 1 if quantity == "alpha" else 1.2 * summary[quantity].max())
        if variable == "links":
            axes.set_xscale("log")
            axes.set_xticks([1 / 9, 1 / 3, 1, 3, 9], ["1/9", "1/3", "1", "3", "9"])
            axes.minorticks_off()
        for text in axes.legend(frameon=False).get_texts():
            text.set_parse_math(False)
    return figure


def plot_lambda_sweep(rows_by_graph: Mapping[str, pd.DataFrame]) -> Figure:
    """Plot NIFTY-GIN's accuracy, fairness and stability against λ, in one column per graph."""
    figure = _create_figure(
        "NIFTY-GIN against λ: mean and standard deviation over seeds", 4 * len(rows_by_graph), 6.5
    )
    panels = figure.subplots(2, len(rows_by_graph), sharex=True, squeeze=False)
    metric_names = [name for name in METRIC_LABELS if name != "accuracy"]
    for (title, rows), column in zip(rows_by_graph.items(), panels.T, strict=True):
        summary = summarize(rows[rows.cut == "argmax"], ["similarity_weight"])
        for axes, panel_metrics in zip(column, (metric_names[:3], metric_names[3:]), strict=True):
            for name, style in zip(panel_metrics, _STYLES, strict=False):
                if name in summary:
                    _plot_error_bars(
                        axes, summary, "similarity_weight", name, METRIC_LABELS[name], style
                    )
        seed_count = rows.seed.nunique()
        column[0].set(title=f"{title}, {seed_count} seed{'s' * (seed_count > 1)}", ylim=(0, 1.05))
        column[1].set(xlabel="λ", ylim=(0, None))
    for axes, label in zip(
        panels[:, 0], ("test score", "test gap or fraction changed"), strict=True
    ):
        axes.set_ylabel(label)
        axes.legend(frameon=False)
    return figure


def _create_figure(title: str, width: float, height: float) -> Figure:
    figure = Figure(figsize=(width, height), dpi=80, layout="constrained")
    figure.suptitle(title, parse_math=False)
    return figure


def _add_axes_row(figure: Figure, count: int) -> Any:
    return figure.subplots(1, count, squeeze=False)[0]


def _plot_error_bars(
    axes: Axes, summary: pd.DataFrame, x: str, y: str, label: str, style: dict[str, Any]
) -> None:
    std = summary[f"{y}_std"].fillna(0)
    axes.errorbar(summary[x], summary[y], std, label=label, capsize=2, markersize=4, **style)
    axes.grid(color="0.92")
    axes.spines[["top", "right"]].set_visible(False)
