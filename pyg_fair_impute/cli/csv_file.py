"""Reading a CSV file's cells, and reproducing its text with some cells replaced."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from pyg_fair_impute.data.nodes import format_list
from pyg_fair_impute.linalg import Progress

_SEPARATORS = ",;\t"
_SAMPLE_ROW_COUNT = 200
_CHUNK_ROW_COUNT = 50_000
_BYTE_ORDER_MARK = "\ufeff"
# The csv module's default limit would reject a cell with a long text.
_MAX_CELL_LENGTH = 2**30

# A record's range of line indices, as (start, stop), and its cells.
Record = tuple[tuple[int, int], list[str]]


@dataclass(frozen=True, eq=False)
class CsvFile:
    """A CSV file's original lines and its parsed data rows.

    Titles, footnotes, empty rows and repeated headers are not data rows, and are copied unchanged.

    Attributes:
        header_line: The one-based line number of the header.
        names: The column names.
        cells: [rows, columns], without surrounding whitespace.
        line_ranges: [rows, 2], the start and the exclusive stop of each row in ``lines``.
    """

    path: Path
    lines: list[str]
    separator: str
    header_line: int
    names: list[str]
    cells: np.ndarray
    line_ranges: np.ndarray

    @classmethod
    def from_path(cls, path: Path, encoding: str, separator: str | None = None) -> "CsvFile":
        """Read and parse the file. If ``separator`` is None, it is detected."""
        csv.field_size_limit(_MAX_CELL_LENGTH)
        lines = _read_lines(path, encoding)
        separator = separator or _detect_separator(path, lines)
        records = _iter_records(path, lines, separator)
        header_line, names = _find_header(path, _sample_rows(lines, separator), records)
        data_records = _iter_data_records(path, records, len(names))
        cell_chunks = [np.empty((0, len(names)), object)]
        range_chunks = [np.empty((0, 2), np.int64)]
        for _ in Progress("Reading").track_items(range(0, len(lines), _CHUNK_ROW_COUNT)):
            if chunk := list(islice(data_records, _CHUNK_ROW_COUNT)):
                range_chunks.append(np.array([line_range for line_range, _ in chunk]))
                # Equal cells share one string object, which saves most of the memory.
                codes, distinct = pd.factorize(np.array([row for _, row in chunk], object).ravel())
                stripped = np.array([cell.strip() for cell in distinct], object)
                cell_chunks.append(stripped[codes].reshape(len(chunk), -1))
        cells = np.concatenate(cell_chunks)
        data_row_mask = ~(cells == np.array(names, object)).all(1)
        if not data_row_mask.any():
            raise ValueError(f"{path} has no rows: check that it is not truncated (got a header)")
        line_ranges = np.concatenate(range_chunks)[data_row_mask]
        return cls(path, lines, separator, header_line, names, cells[data_row_mask], line_ranges)

    def find_column(self, name: str, flag: str) -> int:
        """Return the index of column ``name``, which was passed to the option ``flag``.

        An exact match takes precedence over a case-insensitive one.
        """
        key = name.strip()
        matches = [index for index, header in enumerate(self.names) if header == key]
        if not matches:
            key = key.casefold()
            matches = [index for index, header in enumerate(self.names) if header.casefold() == key]
        if len(matches) != 1:
            raise ValueError(
                f"{self.path} has {'more than one' if matches else 'no'} column {name!r} in line "
                f"{self.header_line}: correct {flag}, or the file "
                f"(got {format_list('column', self.names)})"
            )
        return matches[0]

    def get_line_number(self, row: int) -> int:
        """Return the one-based number of the first line of data row ``row``."""
        return int(self.line_ranges[row, 0]) + 1

    def iter_output_text(self, replacements: np.ndarray) -> Iterator[str]:
        """Yield the file's text in fragments, with ``replacements`` substituted.

        ``replacements`` has the shape of ``cells``, and None for each unchanged cell.
        """
        changed_rows = pd.notna(replacements).any(1).nonzero()[0]
        chunk_starts = range(_CHUNK_ROW_COUNT, len(changed_rows), _CHUNK_ROW_COUNT)
        next_line = 0
        for rows in Progress("Writing").track_items(np.split(changed_rows, chunk_starts)):
            for (start, stop), row_replacements in zip(
                self.line_ranges[rows].tolist(), replacements[rows].tolist(), strict=True
            ):
                yield from self.lines[next_line:start]
                yield self._replace_cells(self.lines[start:stop], row_replacements)
                next_line = stop
        yield from self.lines[next_line:]

    def _replace_cells(self, lines: list[str], replacements: Sequence[str | None]) -> str:
        """Return the text of the record in ``lines``, with ``replacements`` quoted as needed."""
        separator = self.separator
        text = "".join(lines)
        body = text.rstrip("\r\n")
        raw_cells = body.split(separator)
        if '"' in body:  # Rejoin the quoted cells that were split at a separator inside them.
            fragments = iter(raw_cells)
            cells = next(_create_reader(lines, separator))
            raw_cells = [
                separator.join(islice(fragments, 1 + cell.count(separator))) for cell in cells
            ]
        for index, replacement in enumerate(replacements):
            if replacement is not None:
                if separator in replacement or '"' in replacement or not replacement.isprintable():
                    replacement = '"' + replacement.replace('"', '""') + '"'
                indent = len(raw_cells[index]) - len(raw_cells[index].lstrip(" "))
                raw_cells[index] = " " * indent + replacement
        return separator.join(raw_cells) + text[len(body) :]


def _read_lines(path: Path, encoding: str) -> list[str]:
    """Return the lines with their original line endings. Raise if the file is empty."""
    try:
        with path.open(encoding=encoding, newline="") as file:
            lines = file.readlines()
    except UnicodeError as error:
        raise ValueError(
            f"{path} is not {encoding} text: save it as a CSV file in UTF-8, or pass "
            f"--encoding, such as cp1252 or utf-16 ({error})"
        ) from None
    if not any(line.strip(_BYTE_ORDER_MARK + " \r\n") for line in lines):
        raise ValueError(f"{path} is empty: check that it is not truncated")
    return lines


def _create_reader(lines: list[str], separator: str, strict: bool = True) -> Iterator[list[str]]:
    lines = [line.removeprefix(_BYTE_ORDER_MARK) for line in lines[:1]] + lines[1:]
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _iter_records(path: Path, lines: list[str], separator: str) -> Iterator[Record]:
    """Yield the records that have a non-empty cell."""
    reader = _create_reader(lines, separator)
    start = 0
    try:
        for cells in reader:
            stop = reader.line_num  # type: ignore[attr-defined]
            if "".join(cells).strip():
                yield (start, stop), cells
            start = stop
    except csv.Error as error:
        raise ValueError(
            f"{path} has an unexpected or unclosed quote from line {start + 1} on: correct it "
            f"({error})"
        ) from None


def _sample_rows(lines: list[str], separator: str) -> list[list[str]]:
    """Return the first ``_SAMPLE_ROW_COUNT`` non-empty rows, ignoring quoting errors."""
    rows = (row for row in _create_reader(lines, separator, strict=False) if "".join(row).strip())
    return list(islice(rows, _SAMPLE_ROW_COUNT))


def _find_modal_width(rows: list[list[str]]) -> tuple[int, int]:
    """Return ``(row_count, width)`` for the most frequent number of cells in a row."""
    row_counts = Counter(map(len, rows))
    return max(((row_count, width) for width, row_count in row_counts.items()), default=(0, 0))


def _detect_separator(path: Path, lines: list[str]) -> str:
    """Return the separator that gives the most rows the same number of cells."""
    row_counts = {}
    for separator in _SEPARATORS:
        row_count, width = _find_modal_width(_sample_rows(lines, separator))
        if width > 1:
            row_counts[separator] = row_count
    max_count = max(row_counts.values(), default=0)
    candidates = [separator for separator, count in row_counts.items() if count == max_count]
    if len(candidates) > 1:
        raise ValueError(
            f"The separator of {path} could be {' or '.join(map(repr, candidates))}: pass --sep"
        )
    return candidates[0] if candidates else _SEPARATORS[0]


def _find_header(
    path: Path, sample: list[list[str]], records: Iterator[Record]
) -> tuple[int, list[str]]:
    """Consume ``records`` through the header, and return its line number and column names.

    The header is the first record with text in most of the used columns, which excludes a title.
    """
    _, width = _find_modal_width(sample)
    full_rows = [row for row in sample if len(row) == width]
    used_columns = {index for row in full_rows for index, cell in enumerate(row) if cell.strip()}
    for (start, _), cells in records:
        names = [cell.strip() for cell in cells]
        named_columns = {index for index, name in enumerate(names) if name}
        has_unnamed_index = not names[0]  # pandas writes its index without a name.
        has_majority = 2 * len(named_columns & used_columns) + has_unnamed_index > len(used_columns)
        if has_majority and len(names) > max(used_columns):
            return start + 1, names[: max(named_columns | used_columns) + 1]
    raise ValueError(
        f"{path} has no header with a name for each of its {len(used_columns)} columns: add one "
        "as the first line"
    )


def _iter_data_records(path: Path, records: Iterator[Record], width: int) -> Iterator[Record]:
    """Yield the records with ``width`` cells, skipping footnotes. Raise for any other width."""
    footnote = None
    for line_range, cells in records:
        if len(cells) == 1 < width:  # A single cell is a footnote, unless a data row follows.
            footnote = footnote or (line_range, cells)
            continue
        if footnote or len(cells) < width or "".join(cells[width:]).strip():
            line_range, cells = footnote or (line_range, cells)
            raise ValueError(
                f"Line {line_range[0] + 1} of {path} does not have the {width} cells of its "
                f"header: correct or delete it, or pass --sep (got {len(cells)})"
            )
        yield line_range, cells[:width]
