"""Downloads that are checked against a pinned SHA-256."""

import hashlib
import logging
from pathlib import Path

_TIMEOUT_SECONDS = 30


def download_file(url: str, path: Path, sha256: str) -> None:
    """Download `url` to `path`. On failure, raise `ValueError` and leave no file."""
    import pooch  # Not needed when the raw file already exists.

    # With stream=True, the connection stays open after an HTTP error.
    downloader = pooch.HTTPDownloader(stream=False, timeout=_TIMEOUT_SECONDS)
    logger = pooch.get_logger()
    previous_level = logger.level
    logger.setLevel(logging.WARNING)  # pooch logs every download at INFO.
    try:
        pooch.retrieve(
            url, f"sha256:{sha256}", fname=path.name, path=path.parent, downloader=downloader
        )
    except (OSError, ValueError) as error:
        raise ValueError(
            f"Could not download {path.name}. Fetch it from {url} manually, and save it as "
            f"{path.resolve()} (got {type(error).__name__}: {error})"
        ) from error
    finally:
        logger.setLevel(previous_level)


def hash_file(path: str | Path) -> str:
    """Return the hexadecimal SHA-256 of the file at `path`."""
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def verify_checksum(url: str, path: Path, sha256: str) -> None:
    """Raise `ValueError` unless `path` has the hash `sha256`. PyG only checks that it exists."""
    actual_sha256 = hash_file(path)
    if actual_sha256 != sha256:
        raise ValueError(
            f"{path.resolve()} is not the published file, whose SHA-256 is {sha256}. Delete it to "
            f"download it again, or replace it with an unedited copy of {url} "
            f"(got {actual_sha256})"
        )
