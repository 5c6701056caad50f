"""Atomic file writes."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from shutil import copymode


@contextmanager
def write_atomically(path: Path, content: Iterable[bytes]) -> Iterator[None]:
    """Write ``content`` to a temporary file, and rename it to ``path`` if the block succeeds."""
    path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".unfinished-", dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        with temporary_path.open("wb") as file:
            file.writelines(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            copymode(path, temporary_path)
        yield
        temporary_path.replace(path)
