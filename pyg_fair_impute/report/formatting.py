"""Formatting of names, numbers and counts, for the report and the command."""

from typing import Any

import numpy as np


def format_name(name: Any, max_width: int | None = None) -> str:
    """Format a column name or a group label on one line, of at most ``max_width`` characters."""
    text = " & ".join(map(str, name)) if isinstance(name, tuple) else str(name)
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    if max_width is None or len(text) <= max_width:
        return text
    # Names with a long common prefix, as one-hot columns have, differ in the suffix.
    suffix_width = (max_width - 3) // 2
    return f"{text[: max_width - 3 - suffix_width]}...{text[-suffix_width:]}"


def format_number(value: float) -> str:
    """Format ``value`` with three significant digits, or in full between 999 and 1e7."""
    if np.isnan(value):
        return "-"
    return f"{value:,.0f}" if 999 < abs(value) < 1e7 else f"{value:.3g}"


def format_percent(fraction: float) -> str:
    """Format ``fraction`` as a percentage, which is 0% or 100% only if that is exact."""
    if 0 < fraction < 0.01:
        return "<1%"
    return ">99%" if 0.99 < fraction < 1 else f"{fraction:.0%}"


def format_percent_range(minimum: float, maximum: float) -> str:
    low, high = format_percent(minimum), format_percent(maximum)
    return low if low == high else f"{low.rstrip('%')}-{high}"


def format_movement(moved_fraction: float, movement: float, deviation_count: float) -> str:
    """Format a column's movement in residual deviations, or else in the best unit that it has."""
    if not moved_fraction:
        return "-"
    if np.isnan(movement):
        return f"{format_percent(moved_fraction)} of fills"
    if np.isfinite(deviation_count):
        return f"{format_number(float(f'{deviation_count:.2g}'))} dev."
    return f"{format_number(movement)} units"


def format_count(num_items: int, noun: str) -> str:
    """Format a count as in "1 node" or "1,200 nodes"."""
    return f"{num_items:,} {noun}{'' if num_items == 1 else 's'}"


def format_subset_count(num_shown: int, total: int, noun: str) -> str:
    """Format a count as in "20 of 50 columns", or "50 columns" if all are shown."""
    return (
        format_count(total, noun)
        if num_shown >= total
        else f"{num_shown:,} of {format_count(total, noun)}"
    )
