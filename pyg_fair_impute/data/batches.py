"""Access to a ``Batch``'s slice and increment tables, which ``batch[i]`` uses to split attributes.

``store_key`` is a node type or an edge type, or None in a homogeneous graph.
"""

from collections.abc import Collection
from typing import Any

from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData


def get_slices(data: Data | HeteroData, store_key: Any) -> dict[str, Tensor]:
    """Return each attribute's start offsets by graph, or an empty dict unless it is a ``Batch``."""
    table = getattr(data, "_slice_dict", {}) if isinstance(data, Batch) else {}
    return _get_store_entries(table, store_key)


def set_slices(
    data: Batch,
    store_key: Any,
    key: str,
    slices: Tensor,
    increments: Tensor | None = None,
    removed_keys: Collection[str] = (),
) -> None:
    """Record the ``slices`` of attribute ``key``, and drop the entries of ``removed_keys``.

    ``increments`` holds the offset that batching added to each graph's values.
    """
    for table_name, new_entry in ("_slice_dict", slices), ("_inc_dict", increments):
        table = getattr(data, table_name)
        entries: dict[str, Tensor | None] = {
            name: entry
            for name, entry in _get_store_entries(table, store_key).items()
            if name not in removed_keys
        }
        entries[key] = new_entry
        # A shallow copy of a batch shares these tables with the input: replace, never update.
        setattr(data, table_name, entries if store_key is None else {**table, store_key: entries})


def _get_store_entries(table: dict[Any, Any], store_key: Any) -> dict[str, Any]:
    return table if store_key is None else table.get(store_key, {})
