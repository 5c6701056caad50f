"""Reading ``edge_index`` or ``adj_t``, and the edge weights."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.typing import SparseTensor

from pyg_fair_impute.data.nodes import NodeSet, format_list, get_compute_device
from pyg_fair_impute.linalg.adjacency import (
    MAX_EDGES,
    Adjacency,
    InvalidEdgesError,
    build_undirected_adjacency,
    expand_rows,
)

DEFAULT_WEIGHT = "edge_weight"

# The numbers of source nodes and of target nodes, each None if unknown.
NodeCounts = tuple[int | None, int | None]


class Edges(NamedTuple):
    """An edge list in COO format. ``weight`` is None if the edges are unweighted."""

    row: Tensor
    col: Tensor
    weight: Tensor | None


def check_weight_name(name: Any) -> str | None:
    if not isinstance(name, str | None):
        raise ValueError(
            "edge_weight must be the name of an edge attribute: store the weights on the graph, as "
            f"in data.edge_weight = weights (got {type(name).__name__})"
        )
    return name


def has_graph(nodes: NodeSet) -> bool:
    """Return whether there is a relation from the type of ``nodes`` to itself."""
    return bool(get_same_type_edge_stores(nodes))


def get_edge_stores(nodes: NodeSet) -> list[Any]:
    """Return all of the graph's edge stores that have an ``edge_index`` or an ``adj_t``."""
    return [
        store
        for store in nodes.data.edge_stores
        if store.get("edge_index") is not None or store.get("adj_t") is not None
    ]


def get_same_type_edge_stores(nodes: NodeSet) -> list[Any]:
    """Return the edge stores whose source and target both have the type of ``nodes``."""
    node_type = nodes.node_type
    return [
        store
        for store in get_edge_stores(nodes)
        if node_type is None or store._key[0] == store._key[2] == node_type
    ]


def read_graph(
    nodes: NodeSet, edge_weight: str | None = DEFAULT_WEIGHT, stores: list[Any] | None = None
) -> Adjacency:
    """Return the symmetric weighted adjacency of ``nodes`` over the edge ``stores``.

    By default these are all the relations from the type of ``nodes`` to itself.
    """
    stores = get_same_type_edge_stores(nodes) if stores is None else stores
    if not stores:
        raise ValueError(
            f"The graph has neither edge_index nor adj_t{nodes.format_location()}: set one, build "
            "edges from x with SimilarityGraph, or use GlobalMean"
        )
    node_counts = nodes.num_nodes, nodes.num_nodes
    edge_lists = [read_edges(nodes, store, edge_weight, node_counts) for store in stores]
    require_weights(nodes, stores, edge_weight)
    return merge_edge_lists(nodes, edge_lists)


def require_weights(nodes: NodeSet, stores: list[Any], edge_weight: str | None) -> None:
    """Raise if ``edge_weight`` names a non-default attribute that none of the ``stores`` has."""
    if edge_weight in (None, DEFAULT_WEIGHT) or any(edge_weight in store for store in stores):
        return
    raise ValueError(
        f"The graph has no edge attribute {edge_weight!r}{nodes.format_location()}: pass an "
        "existing one, or omit edge_weight= to use data.edge_weight or the values of adj_t"
    )


def merge_edge_lists(nodes: NodeSet, edge_lists: list[Edges]) -> Adjacency:
    """Concatenate ``edge_lists``, and return their validated undirected adjacency."""
    if len(edge_lists) == 1:
        return _build_adjacency(nodes, edge_lists[0])
    if all(edges.weight is None for edges in edge_lists):
        edge_indices = [torch.stack([edges.row, edges.col]).long() for edges in edge_lists]
        row, col = torch.cat(edge_indices, 1)
        return _build_adjacency(nodes, Edges(row, col, None))
    weighted_lists = [_ensure_weights(nodes, edges) for edges in edge_lists]
    row, col, weight = map(torch.cat, zip(*weighted_lists, strict=True))
    return _build_adjacency(nodes, Edges(row, col, weight))


def read_edges(
    nodes: NodeSet, store: Any, edge_weight: str | None, node_counts: NodeCounts
) -> Edges:
    """Return the edges of ``store``, with the sources in ``row`` and the targets in ``col``.

    Within one node type, the two may be swapped.
    """
    if store.get("edge_index") is not None:
        row, col, weight = _read_edge_index(nodes, store.edge_index)
    else:
        col, row, weight = _read_adj_t(nodes, store.adj_t, node_counts)
        is_csc = getattr(store.adj_t, "layout", None) == torch.sparse_csc
        if not is_csc and (store._key is None or store._key[0] == store._key[2]):
            row, col = col, row  # Edges that are sorted by row are the fastest to process.
    if get_compute_device(row.device) != nodes.device:
        raise ValueError(
            f"The edges and x must be on one device: call data.to(device) (got {row.device} and "
            f"{nodes.input_device})"
        )
    row, col = row.to(nodes.device), col.to(nodes.device)
    if edge_weight is None:
        return Edges(row, col, None)
    if store.get(edge_weight) is not None:
        weight = store[edge_weight]
    if weight is None:
        return Edges(row, col, None)
    weight = torch.as_tensor(weight, device=nodes.device)
    if weight.shape not in (row.shape, (len(row), 1)) or weight.is_complex():
        raise ValueError(
            f"The edge weights{nodes.format_location()} must be one real number for each of the "
            f"{len(row)} edges: reduce them to one, pass another attribute in edge_weight=, or "
            f"pass edge_weight=None to ignore them (got {weight.dtype} of shape "
            f"{list(weight.shape)})"
        )
    return Edges(row, col, weight.reshape(-1).to(torch.promote_types(weight.dtype, torch.float32)))


def _read_edge_index(nodes: NodeSet, edge_index: Any) -> Edges:
    if isinstance(edge_index, EdgeIndex):
        edge_index = edge_index.as_tensor()
    if not isinstance(edge_index, Tensor):
        edge_index = torch.as_tensor(edge_index, device=nodes.device)
    if not edge_index.numel():
        edge_index = edge_index.reshape(2, 0).long()
    is_integer = not (edge_index.is_floating_point() or edge_index.dtype == torch.bool)
    if edge_index.dim() != 2 or len(edge_index) != 2 or not is_integer:
        raise ValueError(
            f"edge_index{nodes.format_location()} must hold integers in the shape [2, E]: "
            f"transpose it with .t() or convert it with .long() (got {edge_index.dtype} of shape "
            f"{list(edge_index.shape)})"
        )
    row, col = edge_index if edge_index.dtype == torch.int32 else edge_index.long()
    return Edges(row, col, None)


def _read_adj_t(nodes: NodeSet, adj_t: Any, node_counts: NodeCounts) -> Edges:
    """Return the row indices, column indices and values of ``adj_t``, in storage order."""
    is_torch_sparse = isinstance(adj_t, SparseTensor)
    if not (is_torch_sparse or isinstance(adj_t, Tensor)):
        raise ValueError(
            "adj_t must be a torch tensor or a torch_sparse.SparseTensor: convert it, such as with "
            f"torch_geometric.utils.from_scipy_sparse_matrix (got {type(adj_t).__name__})"
        )
    shape = list(adj_t.sizes() if is_torch_sparse else adj_t.shape)
    expected_shape = [
        size if node_count is None else node_count
        for size, node_count in zip(shape, node_counts[::-1], strict=False)
    ]
    if len(shape) < 2 or shape[:2] != expected_shape:
        raise ValueError(
            f"adj_t{nodes.format_location()} must have a row for each target node and a column for "
            f"each source node: build it with the size {expected_shape} (got the shape {shape})"
        )
    if is_torch_sparse:
        return Edges(*adj_t.coo())
    if adj_t.layout == torch.sparse_csr:
        col = adj_t.col_indices()
        return Edges(expand_rows(adj_t.crow_indices(), len(col)), col, adj_t.values())
    if adj_t.layout == torch.sparse_csc:
        row = adj_t.row_indices()
        return Edges(row, expand_rows(adj_t.ccol_indices(), len(row)), adj_t.values())
    return _read_coo(adj_t.to_sparse(2) if adj_t.layout == torch.strided else adj_t)


def _read_coo(adj_t: Tensor) -> Edges:
    adj_t = adj_t.to_sparse_coo()
    # Coalescing sorts, which is slower than the merging that follows; only autograd needs it.
    if adj_t.requires_grad:
        adj_t = adj_t.coalesce()
    row, col = adj_t._indices()
    return Edges(row, col, adj_t.values() if adj_t.requires_grad else adj_t._values())


def _ensure_weights(nodes: NodeSet, edges: Edges) -> Edges:
    """Return ``edges`` with int64 indices and, if unweighted, weight 1 on each distinct edge."""
    if edges.weight is not None:
        return Edges(edges.row.long(), edges.col.long(), edges.weight)
    row, col = torch.stack([edges.row, edges.col]).long().unique(dim=1)
    return Edges(row, col, torch.ones(len(row), dtype=torch.float32, device=nodes.device))


def _build_adjacency(nodes: NodeSet, edges: Edges) -> Adjacency:
    """Return the undirected adjacency of ``edges``. Raise ``ValueError`` if they are invalid."""
    row, col, weight = edges
    if max(len(row), nodes.num_nodes) > MAX_EDGES:
        raise ValueError(
            f"A graph may have at most {MAX_EDGES} nodes and as many edges: impute its connected "
            f"components separately (got {nodes.num_nodes} nodes and {len(row)} edges)"
        )
    try:
        adjacency = build_undirected_adjacency(row, col, weight, nodes.num_nodes)
    except InvalidEdgesError:
        raise ValueError(_describe_invalid_edges(nodes, edges)) from None
    if nodes.graphs.index is None:
        return adjacency
    graph_index = nodes.graphs.index.int()
    if not torch.equal(graph_index.index_select(0, row), graph_index.index_select(0, col)):
        cross_graph_mask = graph_index[row] != graph_index[col]
        raise ValueError(
            "A Batch is imputed graph by graph, so no edge may join two of its graphs: remove "
            f"{_format_edges(edges, cross_graph_mask)}, or pass the batch as one Data"
        )
    return adjacency


def _describe_invalid_edges(nodes: NodeSet, edges: Edges) -> str:
    """Return the error message for out-of-range node indices or invalid weights."""
    row, col, weight = edges
    out_of_range_mask = (torch.minimum(row, col) < 0) | (torch.maximum(row, col) >= nodes.num_nodes)
    if weight is None or out_of_range_mask.any():
        return (
            f"Node ids{nodes.format_location()} must be at least 0 and below {nodes.num_nodes}, "
            "the number of rows of x: renumber the nodes, or build the graph with from_frames "
            f"(got {_format_edges(edges, out_of_range_mask)})"
        )
    invalid_mask = ~weight.isfinite() | (weight < 0)
    graph_index = nodes.graphs.index
    graph_mask = None if graph_index is None else graph_index[row[invalid_mask]].bincount() > 0
    return (
        f"Edge weights{nodes.format_location(graph_mask)} must be finite and not negative: correct "
        "them, drop those edges, or pass edge_weight=None to ignore the weights (got "
        f"{weight[invalid_mask][0].item()} on {_format_edges(edges, invalid_mask)})"
    )


def _format_edges(edges: Edges, edge_mask: Tensor) -> str:
    endpoints = zip(edges.row[edge_mask].tolist(), edges.col[edge_mask].tolist(), strict=True)
    return format_list("edge", list(endpoints))
