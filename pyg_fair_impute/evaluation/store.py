"""A sweep's file: JSON Lines, with the settings on the first line and one row per later line."""

import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
from filelock import FileLock, Timeout

from pyg_fair_impute.data.epsilon import OBSERVED

FORMAT = "pyg-fair-impute-sweep"
VERSION = 1

Row = dict[str, Any]

KEY_COLUMNS = ("dataset", "rate", "imputer", "epsilon", "model", "cut", "seed")
_TEXT_COLUMNS = ("dataset", "rate", "imputer", "model", "cut", "error")


def read_sweep(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Return the rows of a sweep's file, even while the sweep runs or after it was killed.

    The sweep's settings are in the frame's ``attrs["settings"]``.

    Raises:
        ValueError: If the file is not a sweep's, is corrupt, or is from a later release.

    Example:
        >>> import tempfile
        >>> from pyg_fair_impute import GlobalMean
        >>> from pyg_fair_impute.evaluation import Synthetic, sweep
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = Path(directory, "rows.jsonl")
        ...     graphs = {"sbm": Synthetic(100)}
        ...     _ = sweep(path, graphs, {"mean": GlobalMean()}, models=[], progress=False)
        ...     read_sweep(path).seed.tolist()
        [0, 1, 2, 3, 4]
    """
    settings, rows = _parse_file(Path(path), Path(path).read_bytes())
    return build_frame(rows, settings)


def build_frame(rows: list[Row], settings: Row) -> pd.DataFrame:
    """Return ``rows`` as a frame with float metric columns and ``settings`` in its ``attrs``."""
    frame = pd.DataFrame(rows) if rows else pd.DataFrame(columns=[*KEY_COLUMNS, "error"])
    non_float_columns = [*_TEXT_COLUMNS, "seed"]
    if OBSERVED in settings.get("epsilons", []):
        non_float_columns.append("epsilon")
    # A column of nulls would otherwise have the object dtype.
    frame = frame.astype({name: float for name in frame if name not in non_float_columns})
    frame.attrs["settings"] = settings
    return frame


def get_row_key(row: Row) -> tuple[Any, ...]:
    return tuple(row[name] for name in KEY_COLUMNS)


class Store:
    """An open sweep file, with its rows indexed by key."""

    def __init__(self, file: BinaryIO, rows: list[Row]) -> None:
        self._file = file
        self.rows = {get_row_key(row): row for row in rows}

    def append_row(self, row: Row) -> None:
        _append_and_sync(self._file, _encode_record(row))
        self.rows[get_row_key(row)] = row


@contextmanager
def open_store(path: Path, settings: Row) -> Iterator[Store]:
    """Create or resume the file at ``path``. If validation raises, the file is unchanged."""
    header = _encode_record({"format": FORMAT, "version": VERSION, "settings": settings})
    path.parent.mkdir(parents=True, exist_ok=True)
    with _lock_file(path), path.open("a+b") as file:
        file.seek(0)
        content = file.read()
        rows: list[Row] = []
        if header.startswith(content):  # A new file, or one with no rows yet.
            _append_and_sync(file, header[len(content) :])
        else:
            stored, rows = _parse_file(path, content)
            _check_same_settings(path, stored, json.loads(header)["settings"])
            file.truncate(content.rfind(b"\n") + 1)
        yield Store(file, rows)


def _encode_record(record: Row) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"


def _append_and_sync(file: BinaryIO, line: bytes) -> None:
    file.write(line)
    file.flush()
    os.fsync(file.fileno())


def _lock_file(path: Path) -> AbstractContextManager[Any]:
    """Lock ``path``. The OS releases the lock when the process exits, even after a kill."""
    try:
        return FileLock(f"{path.resolve()}.lock").acquire(blocking=False)
    except Timeout:
        raise ValueError(
            f"Another sweep is writing this file: wait, or choose another path (got '{path}')"
        ) from None


def _parse_file(path: Path, content: bytes) -> tuple[Row, list[Row]]:
    """Validate the file's ``content``, and return its settings and rows."""
    # Bytes after the last newline are a partial write from a killed process.
    records = [_decode_record(line) for line in content.split(b"\n")[:-1]]
    header = records[0] if records else {}
    if header.get("format") != FORMAT or not isinstance(header.get("settings"), dict):
        raise ValueError(f"This is not a sweep's file: choose another path (got '{path}')")
    if header.get("version") != VERSION:
        raise ValueError(
            f"This release reads sweep files of version {VERSION}: upgrade pyg-fair-impute (got "
            f"version {header.get('version')!r} in '{path}')"
        )
    seen_keys = set()
    for line_number, row in enumerate(records[1:], 2):
        has_key_columns = row.keys() >= set(KEY_COLUMNS)
        if not has_key_columns or repr(get_row_key(row)) in seen_keys:
            raise ValueError(
                f"A row is {'doubled' if has_key_columns else 'damaged'}: delete its line, and run "
                f"the sweep again (got line {line_number} of '{path}')"
            )
        seen_keys.add(repr(get_row_key(row)))
    return header["settings"], records[1:]


def _decode_record(line: bytes) -> Row:
    """Return the JSON object on ``line``, or an empty dict if the line does not hold one."""
    try:
        record = json.loads(line)
    except ValueError:
        return {}
    return record if isinstance(record, dict) else {}


def _check_same_settings(path: Path, stored: Row, requested: Row) -> None:
    """Raise ``ValueError`` if the ``requested`` settings differ from the ``stored`` ones."""
    for name in {**requested, **stored}:
        old, new = stored.get(name), requested.get(name)
        if old == new:
            continue
        if isinstance(old, dict) and isinstance(new, dict):
            differing_keys = [key for key in {**new, **old} if old.get(key) != new.get(key)]
            old = {key: old[key] for key in differing_keys if key in old}
            new = {key: new[key] for key in differing_keys if key in new}
        predates_matching = "'match'" in str(new) and "'match'" not in str(old)
        remedy = ""
        if predates_matching:
            remedy = "pass projection='once', which they were made with, or "
        raise ValueError(
            f"'{path}' holds results for other {name}: {remedy}choose another path, or delete the "
            f"file to start again (got {new}, and the file has {old})"
        )
