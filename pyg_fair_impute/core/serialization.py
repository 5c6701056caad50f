"""The container of a fitted file: plain values and tensors, with a version and a checksum."""

import hashlib
import pickle
from collections.abc import Iterator
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

FORMAT = "pyg_fair_impute.Fitted"
VERSION = 2

# A serialized ``FittedState``.
Record = dict[str, Any]
# One for each node type. A ``Data`` has the type None.
Records = dict[str | None, Record]

_SCALAR_TYPES = (str, bool, int, float, type(None))
# Replaces the key ``...`` of a per-column option, which ``weights_only=True`` rejects.
_STORED_ELLIPSIS = ()


class FileContent(NamedTuple):
    class_name: str
    options: dict[str, Any]
    records: Records


def serialize_file(content: FileContent) -> bytes:
    """Return the bytes of a file. Raise if ``torch.load(weights_only=True)`` would reject them."""
    options = _replace_key(content.options, ..., _STORED_ELLIPSIS)
    stored = content.class_name, options, content.records
    for leaf in _iter_leaves(stored):
        if type(leaf) not in (Tensor, *_SCALAR_TYPES):
            raise ValueError(
                "A saved file holds only tensors, numbers and text: store this transform with "
                f"pickle (got a {type(leaf).__name__} among its options or what it has learned)"
            )
    header = {"format": FORMAT, "version": VERSION, "checksum": compute_digest(stored)}
    buffer = BytesIO()
    torch.save(header | {"content": stored}, buffer)
    return buffer.getvalue()


def read_file(path: str | PathLike[str]) -> FileContent:
    """Read a file, and check its format, version and checksum."""
    damaged = ValueError(
        f"{path} is cut off, damaged, or not a file that Fitted.save wrote: copy it again, or "
        "fit and save again"
    )
    buffer = BytesIO(Path(path).read_bytes())
    try:
        stored = torch.load(buffer, "cpu", weights_only=True)
    except Exception as error:  # The exception's type depends on where the file is damaged.
        raise damaged from error
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise damaged
    check_version(stored.get("version"), str(path))
    if stored.get("checksum") != compute_digest(stored.get("content")):
        raise damaged
    class_name, options, records = stored["content"]
    return FileContent(class_name, _replace_key(options, _STORED_ELLIPSIS, ...), records)


def check_version(version: Any, source: str) -> None:
    if version not in range(1, VERSION + 1):
        raise ValueError(
            f"{source} comes from a newer release: upgrade pyg-fair-impute (got the format's "
            f"version {version!r}, and this release reads up to {VERSION})"
        )


def get_class_name(cls: type) -> str:
    """Return a class's stored name. It has no module, as a user's class may move between them."""
    package = __name__.partition(".")[0]
    return f"{package}.{cls.__name__}" if cls.__module__.startswith(package) else cls.__name__


def find_subclass(base: type, class_name: str, source: str) -> Any:
    """Return the subclass of ``base`` that has this stored name, the last defined if several do."""
    classes = [base]
    for cls in classes:
        classes += cls.__subclasses__()
    by_name = {get_class_name(cls): cls for cls in classes}
    if class_name not in by_name:
        raise ValueError(
            f"{source} holds a fitted {class_name}: define or import that class, then load it"
        )
    return by_name[class_name]


def copy_to_device(value: Any, device: torch.device) -> Any:
    """Copy nested containers and their tensors, so that none is a view of a user's graph.

    Named tuples become plain tuples.
    """
    if isinstance(value, Tensor):
        return value.detach().to(device, copy=True, memory_format=torch.contiguous_format)
    if isinstance(value, dict):
        return {key: copy_to_device(item, device) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [copy_to_device(item, device) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def compute_digest(value: Any) -> str:
    """Hash nested containers. Files store this as their checksum, so it must not change."""
    digest = hashlib.sha256()
    for leaf in _iter_leaves(value):
        if isinstance(leaf, Tensor):
            digest.update(f"{leaf.dtype}{list(leaf.shape)}".encode())
            digest.update(leaf.flatten().view(torch.uint8).numpy().data)
        elif type(leaf) in _SCALAR_TYPES:
            digest.update(ascii(leaf).encode())
        else:
            digest.update(pickle.dumps(leaf))
    return digest.hexdigest()[:16]


def _iter_leaves(value: Any) -> Iterator[Any]:
    """Yield each container's length, followed by its items."""
    if isinstance(value, dict | list | tuple):
        yield len(value)
        for item in value.items() if isinstance(value, dict) else value:
            yield from _iter_leaves(item)
    else:
        yield value


def _replace_key(value: Any, old_key: Any, new_key: Any) -> Any:
    if isinstance(value, dict):
        return {
            new_key if key == old_key else key: _replace_key(item, old_key, new_key)
            for key, item in value.items()
        }
    if isinstance(value, tuple):
        return tuple(_replace_key(item, old_key, new_key) for item in value)
    return value
