"""Selecting the edge types that a node type propagates over, and building their adjacency."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyg_fair_impute.core.state import Mode, StateKey
from pyg_fair_impute.data.graph import (
    Edges,
    get_edge_stores,
    get_same_type_edge_stores,
    merge_edge_lists,
    read_edges,
    read_graph,
    require_weights,
)
from pyg_fair_impute.data.nodes import NodeSet, format_list, require_batch_vector
from pyg_fair_impute.linalg import Adjacency, HeteroAdjacency, Segments

Relations = Sequence[str | tuple[str, str, str]]

# The indices of the node types in an edge type, which is (source, name, target).
_SOURCE = 0
_TARGET = 2

# None if the fit used only relations within the node type.
PASS_THROUGH_RELATIONS = StateKey[Relations | None]("relations through other node types")


def check_relations(value: Any) -> Relations | None:
    """Validate the ``relations`` option, and return it as a list. It may be a single relation."""
    if value is None:
        return None
    is_sequence = isinstance(value, list) or (isinstance(value, tuple) and not _is_edge_type(value))
    items = value if is_sequence else [value]
    if not items or not all(isinstance(item, str) or _is_edge_type(item) for item in items):
        raise ValueError(
            "relations must list edge types or their names: pass, for example, "
            f"[('user', 'rates', 'item')] or ['rates'] (got {value!r})"
        )
    return [item if isinstance(item, str) else tuple(item) for item in items]


def read_relations(
    nodes: NodeSet, edge_weight: str | None, relations: Relations | None, required: bool = True
) -> Adjacency | HeteroAdjacency:
    """Return the adjacency that ``nodes`` propagate over.

    Args:
        relations: By default, those within the node type or, if there is none, all incident to it.
        required: Whether a graph with no edges raises. It never does when serving.
    """
    # New nodes may lack any relation, and pass through other node types only if the fit did.
    is_serving = nodes.state.mode is Mode.SERVE
    selected_relations = nodes.state.recall_value(PASS_THROUGH_RELATIONS) or relations
    if selected_relations:
        stores = _select_named_stores(nodes, selected_relations, allow_absent=is_serving)
    else:
        stores = get_same_type_edge_stores(nodes) if is_serving else _select_default_stores(nodes)

    if not stores and (is_serving or not required):
        return Adjacency.create_empty(torch.empty(nodes.num_nodes, 0, device=nodes.device))
    if not stores and nodes.node_type is not None:
        remedy = "add one" if relations is None else "name one in relations="
        raise ValueError(
            f"No relation leads to the node type {nodes.node_type!r}: {remedy}, build edges with "
            "SimilarityGraph, or use GlobalMean"
        )
    if nodes.node_type is None or _get_node_types(stores) == {nodes.node_type}:
        return read_graph(nodes, edge_weight, stores)
    nodes.state.record_value(PASS_THROUGH_RELATIONS, lambda: [store._key for store in stores])
    return _build_hetero_adjacency(nodes, stores, edge_weight)


def _is_edge_type(value: Any) -> bool:
    return isinstance(value, tuple | list) and [type(item) for item in value] == [str, str, str]


def _get_node_types(stores: list[Any]) -> set[str]:
    """Return the source and target node types of the edge ``stores``."""
    return {node_type for store in stores for node_type in store._key[::2]}


def _select_default_stores(nodes: NodeSet) -> list[Any]:
    """Return the edge stores within the node type or, if there is none, all incident to it."""
    if same_type_stores := get_same_type_edge_stores(nodes):
        return same_type_stores
    return [
        store for store in get_edge_stores(nodes) if nodes.node_type in _get_node_types([store])
    ]


def _select_named_stores(nodes: NodeSet, relations: Relations, allow_absent: bool) -> list[Any]:
    """Return the edge stores in ``relations`` that a path of them connects to the node type."""
    if nodes.node_type is None:
        raise ValueError(
            f"relations is for a HeteroData: omit it for a Data (got {list(relations)})"
        )
    stores = get_edge_stores(nodes)
    available = {name for store in stores for name in (store._key, store._key[1])}
    absent = [relation for relation in relations if relation not in available]
    if absent and not allow_absent:
        raise ValueError(
            f"The graph has no {format_list('relation', absent)}: choose among its "
            f"{format_list('edge type', [store._key for store in stores])}"
        )
    named = [store for store in stores if store._key in relations or store._key[1] in relations]
    # Each pass extends the paths by one relation.
    reachable: list[Any] = []
    for _ in named:
        reachable_types = {nodes.node_type, *_get_node_types(reachable)}
        reachable = [store for store in named if reachable_types & _get_node_types([store])]
    return reachable


def _build_hetero_adjacency(
    nodes: NodeSet, stores: list[Any], edge_weight: str | None
) -> HeteroAdjacency:
    """Merge ``stores`` into one graph, in which the nodes of other types are pass-through nodes."""
    other_types = sorted(_get_node_types(stores) - {nodes.node_type})
    node_counts = {node_type: _get_declared_count(nodes, node_type) for node_type in other_types}
    node_counts[str(nodes.node_type)] = nodes.num_nodes
    require_weights(nodes, stores, edge_weight)

    # The node ids at one side of each relation, by (edge type, _SOURCE or _TARGET).
    endpoints: dict[tuple[tuple[str, str, str], int], Tensor] = {}
    weights = {}
    for store in stores:
        edge_type = store._key
        counts = node_counts[edge_type[_SOURCE]], node_counts[edge_type[_TARGET]]
        edges = read_edges(nodes, store, edge_weight, counts)
        weights[edge_type] = edges.weight
        for side, ids, count in zip((_SOURCE, _TARGET), edges[:2], counts, strict=True):
            endpoints[edge_type, side] = _check_node_ids(ids, edge_type, edge_type[side], count)

    # Pass-through nodes are numbered after ``nodes``. Isolated ones have no effect, and get no row.
    row_count = nodes.num_nodes
    graph_indices = [] if nodes.graphs.index is None else [nodes.graphs.index]
    for node_type in other_types:
        keys = [(edge_type, side) for edge_type, side in endpoints if edge_type[side] == node_type]
        id_lists = [endpoints[key] for key in keys]
        connected_ids, compact_ids = torch.cat(id_lists).unique(return_inverse=True)
        row_lists = (compact_ids + row_count).split([len(ids) for ids in id_lists])
        endpoints.update(zip(keys, row_lists, strict=True))
        row_count += len(connected_ids)
        if graph_indices:
            graph_indices.append(_get_graph_index(nodes, node_type, connected_ids))

    if graph_indices:  # In a batch, each graph's rows must be contiguous.
        graph_index, order = torch.cat(graph_indices).sort(stable=True)
        sorted_row = order.argsort()
    else:
        graph_index = None
        sorted_row = torch.arange(row_count, device=nodes.device)
    graphs = Segments(graph_index, nodes.graphs.count, row_count, nodes.device)
    edge_lists = [
        Edges(sorted_row[endpoints[key, _SOURCE]], sorted_row[endpoints[key, _TARGET]], weight)
        for key, weight in weights.items()
    ]
    adjacency = merge_edge_lists(replace(nodes, graphs=graphs), edge_lists)
    return HeteroAdjacency(adjacency, sorted_row[: nodes.num_nodes], graphs)


def _get_declared_count(nodes: NodeSet, node_type: str) -> int | None:
    """Return the node count of ``node_type``, or None if PyG would guess it and warn."""
    if node_type not in nodes.data.node_types or not nodes.data[node_type].can_infer_num_nodes:
        return None
    return nodes.data[node_type].num_nodes


def _check_node_ids(
    ids: Tensor, edge_type: tuple[str, str, str], node_type: str, node_count: int | None
) -> Tensor:
    """Return ``ids`` as int64. Raise if one is negative, or not below a known ``node_count``."""
    out_of_range = ids < 0 if node_count is None else (ids < 0) | (ids >= node_count)
    if out_of_range.any():
        upper_limit = "" if node_count is None else f" and below {node_count}"
        raise ValueError(
            f"In the relation {edge_type}, ids of {node_type!r} must be at least 0{upper_limit}: "
            f"renumber the nodes, or swap the rows of edge_index (got {int(ids[out_of_range][0])})"
        )
    return ids.long()


def _get_graph_index(nodes: NodeSet, node_type: str, ids: Tensor) -> Tensor:
    """Return the index in the batch of the graph of each node in ``ids``, of ``node_type``."""
    store = nodes.data[node_type]
    require_batch_vector(replace(nodes, store=store, node_type=node_type))
    # The last graphs may have no node in ``nodes``, and then ``nodes.graphs`` does not count them.
    return store.batch.to(nodes.device)[ids].long().clamp(max=nodes.graphs.count - 1)
