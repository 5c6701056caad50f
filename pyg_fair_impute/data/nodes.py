"""Access to the nodes of one type, and formatting of nodes and graphs in messages."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, count, takewhile
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Batch, Data, HeteroData

from pyg_fair_impute.core.state import STATELESS, FittedState
from pyg_fair_impute.data.batches import get_slices, set_slices
from pyg_fair_impute.linalg import Segments
from pyg_fair_impute.names import Labels

_MAX_LISTED_ITEMS = 8


@dataclass(frozen=True, eq=False)
class NodeSet:
    """All nodes of a ``Data``, or those of one type in a ``HeteroData``.

    Attributes:
        store: The PyG storage that holds these nodes' attributes.
        graphs: The partition of the nodes into the graphs of a ``Batch``. With a fitted state, all
            graphs are pooled into one.
        input_device: The device of the graph's tensors. ``device`` is the compute device.
        attr: The name of the attribute to process.
        batch_graphs: With a fitted state, ``graphs`` as it was before pooling. Otherwise None.
    """

    data: Data | HeteroData
    store: Any
    node_type: str | None
    graphs: Segments
    input_device: torch.device
    attr: str = "x"
    state: FittedState = STATELESS
    batch_graphs: Segments | None = None

    def with_state(self, memory: FittedState) -> "NodeSet":
        whole = Segments(None, 1, self.num_nodes, self.device)
        return replace(self, graphs=whole, state=memory, batch_graphs=self.graphs)

    @property
    def num_nodes(self) -> int:
        return self.graphs.num_rows

    @property
    def device(self) -> torch.device:
        return self.graphs.device

    def get_key(self, name: str) -> str:
        """Return the key of the metadata ``name``, such as "missing_mask", for ``attr``."""
        return get_attribute_key(self.attr, name)

    @property
    def description(self) -> str:
        """The attribute and node type for messages, such as "x in node type 'user'"."""
        return self.attr + self.format_location()

    def get_column_names(self, num_columns: int) -> list[Any]:
        """Return ``feature_names`` if it has ``num_columns`` entries, else the column indices."""
        names = self.store.get(self.get_key("feature_names"))
        names = list(names) if isinstance(names, Iterable) else []
        if names and isinstance(self.data, Batch) and _is_collection(names[0]):
            names = list(names[0])
        return names if len(names) == num_columns else list(range(num_columns))

    def get_graph_attribute[T](self, name: str, expected_type: type[T]) -> T | None:
        """Return the graph-level attribute ``name``, or None unless it has ``expected_type``.

        Raises:
            ValueError: If the graphs of a ``Batch`` have different values.
        """
        key = self.get_key(name)
        value = self.store.get(key)
        first, *others = value if isinstance(value, list) and value else [value]
        if not isinstance(first, expected_type):
            return None
        if any(other is not first and other != first for other in others):
            raise ValueError(
                f"The graphs of a batch must have the same {key!r}{self.format_location()}: batch "
                "subgraphs of one graph, or transform the graphs separately"
            )
        return first

    def get_node_attribute(self, name: str) -> Any:
        """Return the node attribute ``name`` or None, with any codes decoded to their labels."""
        values = self.store.get(name)
        label_tables = self.store.get(f"{name}_labels")
        label_tables = label_tables if isinstance(label_tables, list) else [label_tables]
        graphs = self.batch_graphs or self.graphs
        is_encoded = (
            isinstance(values, Tensor)
            and values.dtype == torch.long
            and values.shape == (self.num_nodes,)
            and len(label_tables) >= graphs.count
            and all(isinstance(table, Labels) for table in label_tables)
        )
        if not is_encoded:
            return values
        # Subgraphs of one graph share a label table, which is concatenated only once.
        distinct_tables = {id(table): table for table in label_tables}
        offsets = accumulate(map(len, distinct_tables.values()), initial=0)
        offset_by_id = dict(zip(distinct_tables, offsets, strict=False))
        table_spans = torch.tensor(
            [(offset_by_id[id(table)], len(table)) for table in label_tables], device=self.device
        )
        offset, label_count = graphs.spread(table_spans).unbind(1)
        codes = values.to(self.device)
        if ((codes < 0) | (codes >= label_count)).any():  # The labels are stale.
            return values
        labels = np.fromiter(chain(*distinct_tables.values()), object)
        return labels[(offset + codes).cpu().numpy()]

    def format_nodes(self, node_mask: Tensor) -> str:
        """Format the nodes in ``node_mask``, by ``node_ids`` if the graph has them."""
        ids = self.get_node_attribute("node_ids")
        ids = [] if ids is None else self.to_node_list(ids)
        indices = node_mask.nonzero()[:, 0].tolist()
        has_ids = len(ids) == len(node_mask)
        return format_list("node", [ids[index] for index in indices] if has_ids else indices)

    def format_location(self, graph_mask: Tensor | None = None) -> str:
        """Return a suffix such as " in graph 3 of node type 'user'", or "" for a plain ``Data``."""
        parts = []
        if graph_mask is not None and isinstance(self.data, Batch) and self.batch_graphs is None:
            parts.append(format_list("graph", graph_mask.nonzero()[:, 0].tolist()))
        if self.node_type is not None:
            parts.append(f"node type {self.node_type!r}")
        return " in " + " of ".join(parts) if parts else ""

    def locate_nodes(self, node_mask: Tensor) -> str:
        """Format the nodes in ``node_mask``, and the graphs that contain them."""
        return self.format_nodes(node_mask) + self.format_location(self.graphs.sum(node_mask) > 0)

    def to_node_list(self, values: Any) -> list[Any]:
        """Convert a node attribute to a flat list. A ``Batch`` nests lists and arrays by graph."""
        if isinstance(values, np.ndarray | Tensor):
            return values.tolist()
        values = list(values)
        if isinstance(self.data, Batch) and values and _is_collection(values[0]):
            return [value for graph_values in values for value in graph_values]
        return values

    def set_node_attribute(self, key: str, value: Tensor, split_like: str) -> None:
        """Set the attribute ``key``, which ``batch[i]`` then slices as it does ``split_like``."""
        self.store[key] = value.to(self.input_device)
        slices = get_slices(self.data, self.node_type).get(split_like)
        if slices is not None:
            set_slices(self.data, self.node_type, key, slices)


def get_attribute_key(attr: str, name: str) -> str:
    """Return the key of the metadata ``name``, such as "missing_mask", for attribute ``attr``."""
    return name if attr == "x" else f"{attr}_{name}"


def get_hop_names(data: Data) -> list[str]:
    """Return the consecutive attribute names ``x1``, ``x2``, ... that ``data`` has."""
    return list(takewhile(data.__contains__, (f"x{hop}" for hop in count(1))))


def check_attr(attr: Any) -> str:
    if not isinstance(attr, str) or not attr:
        raise ValueError(
            "attr must be the name of a node attribute: store the values on the graph, as in "
            f"data.score = values, and pass attr='score' (got {attr!r:.60})"
        )
    return attr


def get_node_sets(
    data: Data | HeteroData, attr: str = "x", required_attr: str = ""
) -> list[NodeSet]:
    """Return the node sets that have ``required_attr``, or else ``attr``. Raise if none."""
    required_attr = required_attr or check_attr(attr)
    if not isinstance(data, Data | HeteroData):
        raise ValueError(
            f"Expected a graph: put the tensors in a Data or HeteroData (got {type(data).__name__})"
        )
    stores = [store for store in data.node_stores if store.get(required_attr) is not None]
    if not stores:
        raise ValueError(
            f"The graph has no {required_attr!r}: set data.{required_attr}, with one row per node "
            f"(got the attributes {sorted(data.keys())})"
        )
    return [_create_node_set(data, store, attr, required_attr) for store in stores]


def require_batch_vector(nodes: NodeSet) -> None:
    """Raise for a ``Batch`` with no batch vector: pooling could cancel gaps of opposite sign."""
    if isinstance(nodes.data, Batch) and nodes.store.get("batch") is None:
        raise ValueError(
            f"The Batch does not record the graph of each node{nodes.format_location()}: set "
            "num_nodes on the graphs before batching them (got no batch vector)"
        )


def get_compute_device(device: torch.device) -> torch.device:
    """Return ``device``, or the CPU for MPS, which lacks the float64 for sums and error bounds."""
    return torch.device("cpu") if device.type == "mps" else device


def format_list(noun: str, items: Sequence[Any]) -> str:
    """Format ``items`` for a message, such as "columns 0, 'age' and 12 more"."""
    listed_items = ", ".join(map(repr, items[:_MAX_LISTED_ITEMS]))
    omitted_count = len(items) - _MAX_LISTED_ITEMS
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return f"{noun}{'' if len(items) == 1 else 's'} {listed_items}{suffix}"


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _create_node_set(data: Data | HeteroData, store: Any, attr: str, required_attr: str) -> NodeSet:
    values = store[attr] if isinstance(store.get(attr), Tensor) else store[required_attr]
    input_device = values.device if isinstance(values, Tensor) else torch.device("cpu")
    device = get_compute_device(input_device)
    batch = store.get("batch") if isinstance(data, Batch) else None
    if batch is not None and len(batch):
        graphs = Segments.from_index(batch.to(device).long(), int(batch.max()) + 1)
    else:
        has_rows = values.dim() > 0 if isinstance(values, Tensor) else hasattr(values, "__len__")
        graphs = Segments(None, 1, len(values) if has_rows else 0, device)
    return NodeSet(data, store, store._key, graphs, input_device, attr)
