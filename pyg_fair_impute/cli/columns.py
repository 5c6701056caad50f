"""Type inference for a CSV column: numbers, dates, categories, or a column to skip."""

import re
import unicodedata
import warnings
from argparse import Namespace
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from pyg_fair_impute.cli.csv_file import CsvFile
from pyg_fair_impute.cli.numbers import NumberFormat, find_non_numeric, parse_numbers
from pyg_fair_impute.data.categories import MAX_CATEGORIES
from pyg_fair_impute.data.column_types import looks_like_corrupt_numbers, looks_like_ids

_MISSING_MARKERS = {"", "?", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null"}
# Markers in numeric columns only: in a text column they may be real values.
_NUMERIC_MISSING_MARKERS = {"-", "--", "–", "—", ".", "..", "n.a.", "none", "missing", "unknown"}
_FLOAT64_EXACT_DIGITS = 15
_ID_NAME_PATTERN = re.compile(r"(^|[\W_])[iI][dD]$|[a-z]I[dD]$")


class SkippedColumnError(Exception):
    """A column cannot be imputed, and is copied unchanged. The message is the reason."""


class AmbiguousColumnError(SkippedColumnError):
    """A column can be parsed in two ways. This is fatal if the column has missing cells."""


@dataclass(frozen=True, eq=False)
class ParsedColumn:
    """The typed values of one column.

    Attributes:
        values: One for each row, with a null for each missing cell.
        kind: "numbers", "dates" or "categories".
        output_format: A ``NumberFormat`` for numbers, or a ``strftime`` format for dates.
    """

    values: pd.Series
    kind: str
    output_format: NumberFormat | str | None = None


class ColumnParser:
    """Parser for one column. It works on the distinct cells, without the missing-value markers.

    Attributes:
        decimal_marks: The candidate decimal marks under which the most cells are numeric.
        is_numeric: Whether every known cell is a number.
    """

    def __init__(self, file: CsvFile, column_index: int, args: Namespace) -> None:
        self.name = file.names[column_index]
        self._file = file
        self._column_index = column_index
        self._args = args
        self._codes, self._raw_cells = pd.factorize(file.cells[:, column_index])
        self._distinct_cells = np.array(
            [unicodedata.normalize("NFKC", cell) for cell in self._raw_cells], object
        )

        extra_markers = self._get_markers(args.missing, "--missing")
        excluded_markers = self._get_markers(args.not_missing, "--not-missing")
        markers = (_MISSING_MARKERS - excluded_markers) | extra_markers
        casefolded = pd.Series([cell.casefold() for cell in self._distinct_cells], dtype=object)
        self._known_mask = ~casefolded.isin(markers).to_numpy()
        numeric_marker_mask = casefolded.isin(
            _NUMERIC_MISSING_MARKERS - excluded_markers
        ).to_numpy()
        value_cells = self._distinct_cells[self._known_mask & ~numeric_marker_mask]

        self._non_numeric_by_mark = {
            mark: find_non_numeric(value_cells, mark) for mark in args.decimal or ".,"
        }
        min_non_numeric_count = min(map(len, self._non_numeric_by_mark.values()))
        self.decimal_marks = [
            mark
            for mark, non_numeric in self._non_numeric_by_mark.items()
            if len(non_numeric) == min_non_numeric_count
        ]
        self.is_numeric = (
            len(value_cells) > 0
            and min_non_numeric_count == 0
            and not any("\n" in cell for cell in value_cells)
        )
        if self.is_numeric:
            self._known_mask &= ~numeric_marker_mask
            # Numeric markers are compared by value, so that the marker 0 also matches 0.0.
            sentinels = [
                marker for marker in extra_markers if marker and not find_non_numeric([marker], ".")
            ]
            if sentinels:
                values = parse_numbers(value_cells, self.decimal_marks[0])
                self._known_mask[self._known_mask] = ~np.isin(values, parse_numbers(sentinels, "."))

    @cached_property
    def missing_mask(self) -> np.ndarray:
        """Boolean mask of the rows whose cell is missing."""
        return ~self._known_mask[self._codes]

    @cached_property
    def _known_cells(self) -> np.ndarray:
        return self._distinct_cells[self._known_mask]

    @property
    def _non_numeric_cells(self) -> list[str]:
        return self._non_numeric_by_mark[self.decimal_marks[0]]

    @property
    def has_text_above_numbers(self) -> bool:
        """Whether the first row has the only non-numeric value, as a row of units does."""
        return self._non_numeric_cells == [self._distinct_cells[0]] and len(self._known_cells) > 2

    def parse_values(self, file_decimal_mark: str | None, force_categorical: bool) -> ParsedColumn:
        """Infer the column's type and parse its cells, or raise ``SkippedColumnError``.

        ``file_decimal_mark`` is the mark that the file's unambiguous columns agree on, if any.
        """
        if not self.name:
            raise SkippedColumnError("it has no name")
        if not len(self._known_cells):
            raise SkippedColumnError("it has no known value")
        is_zero_padded = self.is_numeric and any(
            re.match(r"0\d", cell) for cell in self._known_cells[:1000]
        )
        if self.is_numeric and not force_categorical and not is_zero_padded:
            return self._parse_numbers(file_decimal_mark)
        if not force_categorical and not self.is_numeric:
            if dates := self._parse_dates():
                return dates
            self._check_not_corrupt_numbers()
        labels = self.parse_labels()
        category_count = len(labels.cat.categories)
        is_id = not force_categorical and looks_like_ids(category_count, labels.count())
        if category_count > MAX_CATEGORIES or is_id:
            raise SkippedColumnError(
                f"it looks like an id or free text, with {category_count:,} distinct values"
            )
        return ParsedColumn(labels, "categories")

    def parse_labels(self) -> pd.Series:
        """Return the cells as categories, one for each row.

        Spellings that differ only in case, whitespace or a trailing dot are merged into the most
        frequent one.
        """
        cells = self._known_cells
        keys: list[object] = [" ".join(cell.casefold().rstrip(".").split()) for cell in cells]
        if self.is_numeric and max(map(len, cells), default=0) <= _FLOAT64_EXACT_DIGITS:
            keys = list(parse_numbers(cells, self.decimal_marks[0]))
        counts = np.bincount(self._codes)[self._known_mask]
        raw_cells = self._raw_cells[self._known_mask]
        # The most frequent spelling comes last, and overwrites the others.
        ascending_order = (-counts).argsort(kind="stable")[::-1]
        spelling_by_key = {keys[index]: raw_cells[index] for index in ascending_order}
        labels = pd.Series([spelling_by_key[key] for key in keys], dtype="category")
        return self._expand_to_rows(labels)

    def _check_not_corrupt_numbers(self) -> None:
        non_numeric = self._non_numeric_cells
        if looks_like_corrupt_numbers(len(self._known_cells) - len(non_numeric), len(non_numeric)):
            row = (self._distinct_cells[self._codes] == non_numeric[0]).argmax()
            raise SkippedColumnError(
                f"it has the non-numeric value {non_numeric[0]!r} in line "
                f"{self._file.get_line_number(row)}: correct it, or pass it to --missing"
            )

    def _parse_numbers(self, file_decimal_mark: str | None) -> ParsedColumn:
        decimal_mark = self._choose_decimal_mark(file_decimal_mark)
        distinct_values = parse_numbers(self._known_cells, decimal_mark)
        values = self._expand_to_rows(pd.Series(distinct_values))
        distinct_count = len(distinct_values)
        if distinct_count == values.count() and (distinct_values % 1 == 0).all():
            is_long_enough = looks_like_ids(distinct_count, distinct_count)
            is_consecutive = is_long_enough and np.ptp(distinct_values) < len(values)
            has_id_name = _ID_NAME_PATTERN.search(self.name)
            if is_consecutive or has_id_name or abs(distinct_values).max() > 2**53:
                raise SkippedColumnError("it looks like an id")
        number_format = NumberFormat(self._known_cells, values.dropna().to_numpy(), decimal_mark)
        return ParsedColumn(values, "numbers", number_format)

    def _choose_decimal_mark(self, file_decimal_mark: str | None) -> str:
        """Return the column's mark if it is unambiguous, else the file's, else "." or raise."""
        if len(self.decimal_marks) == 1:
            return self.decimal_marks[0]
        if file_decimal_mark is not None:
            return file_decimal_mark
        example = next((cell for cell in self._known_cells if "." in cell or "," in cell), None)
        separator = self._file.separator
        if example and (separator == ";" or ("," in example and separator != ",")):
            raise AmbiguousColumnError(
                f"{example} could have a decimal mark or a thousands separator: pass --decimal"
            )
        return "."

    def _parse_dates(self) -> ParsedColumn | None:
        """Parse the cells in the date format of the first one. Return None if it is not a date."""
        first_cell = self._known_cells[0]
        if re.match(r"\d{4}", first_cell):
            dayfirst_options = [False]
        elif self._args.date_order:
            dayfirst_options = [self._args.date_order == "dmy"]
        else:
            dayfirst_options = [False, True]
        # pandas warns about a dayfirst that contradicts the cell, and both values are tried.
        with warnings.catch_warnings(action="ignore"):
            guesses = {guess_datetime_format(first_cell, dayfirst) for dayfirst in dayfirst_options}
        date_formats = sorted(
            guess for guess in guesses if guess and "%Y" in guess and re.search("%[mbB]", guess)
        )
        candidates = []
        for date_format in date_formats:
            dates = pd.to_datetime(
                pd.Series(self._known_cells),
                errors="coerce",
                format=date_format,
                utc="%z" in date_format,
            )
            if not dates.hasnans:
                candidates.append(ParsedColumn(self._expand_to_rows(dates), "dates", date_format))
        if len(candidates) > 1:
            raise AmbiguousColumnError(
                f"{first_cell} could begin with the day or the month: pass --date-order"
            )
        if guesses != {None} and not candidates and re.match(r"\d+([-/.])\d+\1\d+", first_cell):
            raise SkippedColumnError(f"not all of its dates have the format of {first_cell}")
        return candidates[0] if candidates else None

    def _expand_to_rows(self, values: pd.Series) -> pd.Series:
        """Expand ``values``, one for each known distinct cell, to one for each row."""
        indices = np.where(self._known_mask, self._known_mask.cumsum() - 1, -1)[self._codes]
        return pd.Series(values.array.take(indices, allow_fill=True))

    def _get_markers(self, entries: list[str], flag: str) -> set[str]:
        """Return the markers among the ``[column=]marker`` entries that apply to this column."""
        markers = set()
        for entry in entries:
            name, _, marker = entry.rpartition("=")
            if not name or self._file.find_column(name, flag) == self._column_index:
                markers.add(marker.strip().casefold())
        return markers
