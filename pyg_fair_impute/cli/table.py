"""Conversion of the input CSV file and the options to a graph."""

from argparse import Namespace
from dataclasses import dataclass

import numpy as np
import pandas as pd
from torch_geometric.data import Data

from pyg_fair_impute.cli.columns import (
    AmbiguousColumnError,
    ColumnParser,
    ParsedColumn,
    SkippedColumnError,
)
from pyg_fair_impute.cli.csv_file import CsvFile
from pyg_fair_impute.cli.edges import read_edges
from pyg_fair_impute.data.frames import from_frames
from pyg_fair_impute.data.sens import MAX_GROUPS
from pyg_fair_impute.linalg import Progress
from pyg_fair_impute.names import FeatureNames

NO_GROUP = ""


@dataclass(frozen=True, eq=False)
class Table:
    """The parsed input file. Both dicts are keyed by the column's index in the file.

    Attributes:
        columns: The columns of ``x``, in order.
        skipped_columns: For each other column, the reason and its number of missing cells.
        groups: Each row's group label, or None without ``--sens``.
    """

    file: CsvFile
    columns: dict[int, ParsedColumn]
    skipped_columns: dict[int, tuple[str, int]]
    groups: pd.Series | None

    @classmethod
    def from_arguments(cls, args: Namespace) -> "Table":
        """Read the file ``args.table``, validate its layout and parse its columns."""
        file = CsvFile.from_path(args.table, args.encoding, args.sep)
        _check_header(file)
        sens_indices = [file.find_column(name, "--sens") for name in args.sens]
        keep_indices = [file.find_column(name, "--keep") for name in args.keep]
        categorical_indices = [file.find_column(name, "--categorical") for name in args.categorical]
        id_indices = [file.find_column(args.id, "--id")] if args.id else []
        skip_reasons = dict.fromkeys(keep_indices + id_indices, "it is named in --keep or --id")
        skip_reasons |= dict.fromkeys(sens_indices, "it holds the groups")

        column_indices = Progress("Columns").track_items(range(len(file.names)))
        parsers = [ColumnParser(file, index, args) for index in column_indices]
        _check_no_units_row(
            file, [parser for index, parser in enumerate(parsers) if index not in skip_reasons]
        )
        decimal_mark = _infer_decimal_mark(parsers)
        columns = {}
        skipped_columns = {}
        for index, parser in enumerate(parsers):
            try:
                if index in skip_reasons:
                    raise SkippedColumnError(skip_reasons[index])
                columns[index] = parser.parse_values(decimal_mark, index in categorical_indices)
            except SkippedColumnError as reason:
                if isinstance(reason, AmbiguousColumnError) and parser.missing_mask.any():
                    raise ValueError(f"In the column {parser.name!r}, {reason}") from None
                if parser.name or not parser.missing_mask.all():
                    skipped_columns[index] = str(reason), int(parser.missing_mask.sum())
        if not columns:
            reasons = "; ".join(
                f"{file.names[index]!r}: {reason}" for index, (reason, _) in skipped_columns.items()
            )
            raise ValueError(f"{file.path} has no column that can be filled: see --sep ({reasons})")
        _check_no_totals_row(file, columns)
        groups = _parse_groups([parsers[index] for index in sens_indices]) if sens_indices else None
        return cls(file, columns, skipped_columns, groups)

    def build_graph(self, args: Namespace) -> Data:
        """Return a graph with one node for each row, and the edges in ``args.edges``, if any."""
        frame = pd.DataFrame({index: column.values for index, column in self.columns.items()})
        edges = read_edges(self.file, list(self.skipped_columns), args) if args.edges else None
        if self.groups is not None:
            frame["group"] = self.groups
        data = from_frames(
            frame,
            edges,
            sens=None if self.groups is None else "group",
            weight="weight" if edges is not None and "weight" in edges else None,
        )
        data.feature_names = FeatureNames(self.file.names[index] for index in self.columns)
        return data


def _infer_decimal_mark(parsers: list[ColumnParser]) -> str | None:
    """Return the decimal mark that the unambiguous numeric columns agree on, or None."""
    marks = {
        parser.decimal_marks[0]
        for parser in parsers
        if parser.is_numeric and len(parser.decimal_marks) == 1
    }
    return marks.pop() if len(marks) == 1 else None


def _parse_groups(parsers: list[ColumnParser]) -> pd.Series:
    """Return each row's group label, or ``NO_GROUP`` if any of its group columns is missing."""
    first, *others = (parser.parse_labels().astype(object) for parser in parsers)
    groups = (first.str.cat(others, sep=" & ") if others else first).fillna(NO_GROUP)
    group_count = groups[groups != NO_GROUP].nunique()
    if not 2 <= group_count <= MAX_GROUPS:
        raise ValueError(
            f"--sens must define from 2 to {MAX_GROUPS} groups: pass another column, or bin its "
            f"values (got {group_count:,})"
        )
    return groups


def _check_header(file: CsvFile) -> None:
    """Raise if the header looks like a data row. Integers, such as years, are valid names."""
    for index, name in enumerate(file.names):
        is_fractional = pd.to_numeric(name, errors="coerce") % 1 > 0
        is_frequent_value = name and (file.cells[:1000, index] == name).mean() > 0.2
        if is_fractional or (is_frequent_value and not name.isdigit()):
            raise ValueError(
                f"Line {file.header_line} of {file.path} holds values, not column names: add a "
                f"header above it (got {name!r})"
            )


def _check_no_units_row(file: CsvFile, parsers: list[ColumnParser]) -> None:
    if sum(parser.has_text_above_numbers for parser in parsers) > 1:
        raise ValueError(
            f"Line {file.get_line_number(0)} of {file.path} has text above numeric columns: if it "
            "holds units or a second header, delete the line"
        )


def _check_no_totals_row(file: CsvFile, columns: dict[int, ParsedColumn]) -> None:
    """Raise if the last row holds the sums of the numeric columns."""
    values = pd.DataFrame(
        {index: column.values for index, column in columns.items() if column.kind == "numbers"}
    )
    if values.empty:
        return
    last_row = values.iloc[-1].dropna()
    other_rows = values.iloc[:-1][last_row.index]
    is_sum = np.isclose(last_row, other_rows.sum())
    has_total_label = any(cell.casefold() in ("total", "totals", "sum") for cell in file.cells[-1])
    if is_sum.all() and (last_row > other_rows.max()).sum() + has_total_label > 1:
        raise ValueError(
            f"Line {file.get_line_number(-1)} of {file.path} holds the totals: delete it"
        )
