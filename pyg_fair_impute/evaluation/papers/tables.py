"""Markdown tables of our metrics, with the published values in brackets."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from pyg_fair_impute.evaluation.papers import published
from pyg_fair_impute.evaluation.summary import summarize

METRIC_LABELS = {
    "accuracy": "Accuracy",
    "auc": "AUC",
    "f1": "F1",
    "positive_rate": "Positive rate",
    "statistical_parity": "Parity gap",
    "equal_opportunity": "Opportunity gap",
    "counterfactual_unfairness": "Unfairness",
    "instability": "Instability",
}
CUT_TITLES = {
    "argmax": "Predicting the most probable class, as published:",
    "base_rate": "With the scores thresholded at the base rate:",
}
LEGEND = "Each cell is the mean ± the standard deviation over seeds, then [the published mean]."

_MODEL_METRICS = ("accuracy", "auc", "positive_rate", "statistical_parity", "equal_opportunity")


def format_markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cells) + " |" for cells in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def format_cell(row: Any, metric: str, published_mean: float | None = None) -> str:
    """Return ``mean ± std [published]`` for ``metric``, or "failed" or "n/a" if it is NaN."""
    mean = row.get(metric)
    std = row.get(f"{metric}_std")
    if pd.isna(mean):
        return "failed" if row["failed"] else "n/a"
    text = f"{mean:.3f}" if pd.isna(std) else f"{mean:.3f} ± {std:.3f}"
    return text if published_mean is None else f"{text} [{published_mean:.3f}]"


def format_synthetic_table(rows: pd.DataFrame, table: str) -> str:
    """Format Table 3 or 4: the error, the risk and each model's accuracy on the groups."""
    summary = summarize(rows, ["imputer", "epsilon", "model"])
    lines = []
    for _, imputer_summary in summary.groupby(["imputer", "epsilon"], dropna=False, sort=False):
        model_rows = imputer_summary.to_dict("records")
        cell_specs = [
            (model_rows[0], "missing_error", None),
            (model_rows[0], "discrimination_risk", None),
        ]
        cell_specs += [(row, "group_accuracy", row["model"]) for row in model_rows]
        cells = [
            format_cell(row, name, _get_published_value(table, row, name, model))
            for row, name, model in cell_specs
        ]
        lines.append([*format_method_cells(model_rows[0]), *cells])
    return format_markdown(
        ["Imputer", "ε", "RE", "DR", *(f"MI {model}" for model in rows.model.unique())], lines
    )


def format_real_table(rows: pd.DataFrame, table: str, cut: str, by: str = "model") -> str:
    """Format the models' metrics at ``cut``, with the published values of ``table`` if any."""
    summary = summarize(rows[rows.cut == cut], [by, "imputer", "epsilon"])
    table = table if cut == "argmax" else ""
    lines = [
        [_escape_markdown(row[by]), *format_method_cells(row)]
        + [
            format_cell(row, name, _get_published_value(table, row, name, row[by]))
            for name in _MODEL_METRICS
        ]
        for value in rows[by].unique()
        for row in summary[summary[by] == value].to_dict("records")
    ]
    return format_markdown(
        [by.title(), "Imputer", "ε", *(METRIC_LABELS[name] for name in _MODEL_METRICS)], lines
    )


def format_encoder_table(
    rows: pd.DataFrame, graph: str, cut: str, first_heading: str = "Model"
) -> str:
    """Format each model's metrics at ``cut``, with NIFTY's published values for German."""
    published_means = published.NIFTY_RESULTS if (graph, cut) == ("german", "argmax") else {}
    metric_names = [name for name in METRIC_LABELS if name != "accuracy"]
    lines = [
        [
            row["model"],
            *(
                format_cell(row, name, published_means.get(row["model"], {}).get(name))
                for name in metric_names
            ),
        ]
        for row in summarize(rows[rows.cut == cut], ["model"]).to_dict("records")
    ]
    return format_markdown([first_heading, *(METRIC_LABELS[name] for name in metric_names)], lines)


def describe_sweep(rows: pd.DataFrame) -> str:
    """Return a sentence with the numbers of settings, seeds, rows and failed rows."""
    setting_count = len(rows[["dataset", "rate"]].drop_duplicates())
    text = f"Settings: {setting_count}. Seeds: {rows.seed.nunique()}. Rows: {len(rows):,}."
    failure_count = rows.error.notna().sum()
    if failure_count:
        text += f" Failed: {failure_count}; the sweep's file has the errors."
    return text


def format_method_cells(row: Any) -> list[str]:
    """Return the imputer's and ε's cells for ``row``."""
    return [
        _escape_markdown(row["imputer"]),
        "none" if pd.isna(row["epsilon"]) else f"{row['epsilon']:g}",
    ]


def _escape_markdown(name: str) -> str:
    """Escape a user-supplied ``name``, so that it is not interpreted as Markdown."""
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", name)


def _get_published_value(table: str, row: Any, metric: str, model: str | None) -> float | None:
    epsilon = None if pd.isna(row["epsilon"]) else row["epsilon"]
    return published.get_appendix_value(table, row["imputer"], epsilon, metric, model)
