"""Fork detection, and preservation of multiprocessing's start method."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# Linux's flag for a process that was forked and has not called exec since.
_PF_FORKNOEXEC = 0x40


def _read_fork_flag() -> bool:
    """Read the kernel's flag, since a child may first import this module after the fork."""
    try:
        stat = Path("/proc/self/stat").read_bytes()
    except OSError:
        return False
    fields_after_name = stat.rpartition(b")")[2].split()
    return bool(int(fields_after_name[6]) & _PF_FORKNOEXEC)


_forked = _read_fork_flag()


def _record_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_record_fork)


def is_forked() -> bool:
    """Return whether this process is a forked child."""
    return _forked


@contextmanager
def preserve_start_method() -> Iterator[None]:
    """Leave multiprocessing's start method unset on exit, if it was unset on entry.

    Numba and tqdm each create a lock, which sets it.
    """
    start_method = multiprocessing.get_start_method(allow_none=True)
    try:
        yield
    finally:
        if start_method is None:
            multiprocessing.set_start_method(None, force=True)
