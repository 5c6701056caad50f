"""Export of the report as pandas tables and as CSV."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pyg_fair_impute.report.findings import Findings
from pyg_fair_impute.report.formatting import format_name

_FORMULA_PREFIXES = ("=", "+", "-", "@")


def build_column_frame(
    findings: Findings, column_names: Sequence[Any], group_labels: Sequence[Any]
) -> pd.DataFrame:
    """Build the table with one row for each column of ``x``."""
    means = findings.cell_stats["mean_without_epsilon"]
    groups = _build_index(group_labels).to_numpy()
    extremes = {"lowest_group": groups[means.argmin(1)], "highest_group": groups[means.argmax(1)]}
    index = _build_index(column_names).rename("column")
    return pd.DataFrame(findings.column_stats | extremes, index=index)


def build_group_frame(
    findings: Findings, column_names: Sequence[Any], group_labels: Sequence[Any]
) -> pd.DataFrame:
    """Build the table with one row for each column of ``x`` and each group."""
    levels = [_build_index(column_names), _build_index(group_labels)]
    index = pd.MultiIndex.from_product(levels, names=["column", "group"])
    group_sizes = np.tile(findings.group_sizes, len(column_names))
    stats = {name: values.flatten() for name, values in findings.cell_stats.items()}
    return pd.DataFrame({"nodes": group_sizes, **stats}, index=index)


def escape_formula(name: Any) -> str:
    """Format ``name`` so that a spreadsheet does not evaluate it as a formula."""
    text = format_name(name)
    is_formula = text.lstrip().startswith(_FORMULA_PREFIXES) and not isinstance(name, Real)
    return f"'{text}" if is_formula else text


def _build_index(names: Sequence[Any]) -> pd.Index:
    """Build a flat index, even if the names are tuples."""
    return pd.Index(names, tupleize_cols=False)
