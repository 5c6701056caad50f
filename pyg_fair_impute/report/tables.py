"""The report's formatted tables, shared by its text and its HTML."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from pyg_fair_impute.report.findings import Findings
from pyg_fair_impute.report.formatting import (
    format_movement,
    format_name,
    format_number,
    format_percent,
    format_percent_range,
    format_subset_count,
)


class FormattedTable(NamedTuple):
    """A table of strings, whose first column holds the row names.

    Attributes:
        frame: A header may contain one line break.
        num_highlighted: The number of leading rows to highlight.
    """

    title: str
    frame: pd.DataFrame
    num_highlighted: int = 0


def build_tables(findings: Findings, max_rows: int | None) -> list[FormattedTable]:
    return [_build_column_table(findings, max_rows), _build_group_table(findings, max_rows)]


def _build_column_table(findings: Findings, max_rows: int | None) -> FormattedTable:
    stats = {name: values[:max_rows] for name, values in findings.column_stats.items()}
    rates = findings.cell_stats["missing_rate"][:max_rows]
    names = zip(findings.column_names[:max_rows], stats["met"], strict=True)
    table = {
        "column": [format_name(name) + ("" if is_met else " *") for name, is_met in names],
        "missing\nby group": [format_percent_range(row.min(), row.max()) for row in rates],
    }

    def add_column(header: str, stat_name: str) -> None:
        table[header] = [format_number(value) for value in stats[stat_name]]

    add_column("gap in\nknown", "known_gap")
    if findings.has_epsilon:
        add_column("gap, no\nepsilon", "gap_without_epsilon")
        add_column("gap with\nepsilon", "gap_with_epsilon")
    else:
        add_column("gap\nfilled", "gap_without_epsilon")
    if findings.is_fitted:
        add_column("standard\nerror", "standard_error")
    if findings.has_epsilon:
        if len(set(findings.column_stats["epsilon"])) > 1:
            add_column("epsilon", "epsilon")
        movements = stats["moved_fraction"], stats["movement"], stats["movement_in_deviations"]
        table["moved\nby"] = list(map(format_movement, *movements))
    table["out of\nrange"] = [f"{value:,}" for value in stats["out_of_range"]]
    if not np.isnan(stats["alpha"]).all():
        table["alpha"] = [f"{value:.3f}" for value in stats["alpha"]]
    title = f"{format_subset_count(len(rates), len(findings.column_names), 'column')}, worst first"
    return FormattedTable(title, pd.DataFrame(table), findings.num_unmet)


def _build_group_table(findings: Findings, max_rows: int | None) -> FormattedTable:
    stats = findings.cell_stats
    rates = stats["missing_rate"].mean(0)
    order = np.argsort(-rates, kind="stable")[:max_rows]
    table = {
        "group": [format_name(findings.group_labels[group]) for group in order],
        "nodes": [f"{size:,}" for size in findings.group_sizes[order]],
        "missing": [format_percent(rate) for rate in rates[order]],
    }
    if findings.has_epsilon:
        max_corrections = stats["largest_correction"].max(0)[order]
        table["largest\ncorrection"] = [format_number(value) for value in max_corrections]
    table["out of\nrange"] = [f"{value:,}" for value in stats["out_of_range"].sum(0)[order]]
    title = f"{format_subset_count(len(order), len(rates), 'group')}, most missing first"
    return FormattedTable(title, pd.DataFrame(table))
