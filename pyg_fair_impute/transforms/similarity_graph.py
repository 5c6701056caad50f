"""The transform that builds a graph from the rows of a table."""

from collections.abc import Iterator
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import BaseTransform

from pyg_fair_impute.core.categories import get_graph_index
from pyg_fair_impute.data import Features, NodeSet, checks, get_node_sets, read_features
from pyg_fair_impute.data.batches import get_slices, set_slices
from pyg_fair_impute.data.categories import read_categories
from pyg_fair_impute.data.nodes import check_attr
from pyg_fair_impute.similarity import (
    Points,
    TooManyEdgesError,
    build_points,
    compute_tie_breakers,
    embed_categories,
    find_edges,
    find_edges_dense,
    get_donor_count,
)

_RELATION = "similar"
# Graphs of up to this many nodes are searched in stacks, with dense distance matrices.
_MAX_DENSE_NODES = 128
_MAX_PAIRS_PER_STACK = 2**18
_EDGE_KEYS = ("edge_index", "edge_weight", "edge_attr", "adj_t", "adj")
# Their length can match the number of edges by chance.
_NON_EDGE_KEYS = ("y", "ptr", "edge_label", "edge_label_index")


@dataclass(eq=False)
class SimilarityGraph(BaseTransform):
    """A transform that builds ``edge_index`` from ``x``, for a table that has no graph.

    The similarity of two nodes is ``1 / (1 + distance)``, with the Euclidean distance between
    their rows. A node links to every other whose similarity exceeds ``threshold`` times that of
    its nearest neighbor, and the edges are then made undirected. This is the rule of Agarwal,
    Lakkaraju and Zitnik (UAI 2021). The search is exact, runs on the CPU, and needs no N×N matrix.

    A missing entry (NaN, or marked in ``missing_mask``) is never read or imputed. An incomplete
    row links to its 20 nearest neighbors, or to ``max_neighbors``, measured over its known columns.
    A complete row selects among the complete rows, and a row with no known entry gets no edge. A
    categorical column or block counts as one column.

    In a table of N rows, an incomplete row selects at most √N neighbors. Where the other row lacks
    a column, a penalty is added that makes the link equally likely for every value, so a rare value
    keeps about its frequency. With many independent columns, the time tends to grow as N².

    In an experiment, mask first and build the graph second. A graph built from the complete table
    carries information about the hidden values.

    The new edges are sorted and have no self-loops. They replace ``edge_index`` or ``adj_t``, and
    the old edges' attributes are dropped. Each graph of a ``Batch`` is built separately. In a
    ``HeteroData``, each node type with ``x`` gets the relation ``(type, "similar", type)``.

    Args:
        threshold: Between 0 and 1. A higher one gives fewer edges.
        standardize: Measure each column in its standard deviations. Turn it off only if the columns
            share a unit. ``x`` itself is not scaled.
        max_neighbors: Let each node select at most this many neighbors, the nearest first. Others
            may still select it, so its degree can be higher. Ties are broken by a hash of the
            values, independently of the order of the rows.
        max_edges: Raise ``ValueError`` if a graph's ``edge_index`` would have more columns.
        attr: The node attribute to read instead of ``x``.

    Example:
        >>> data = Data(x=torch.tensor([[0.0], [1.0], [10.0], [11.0]]))
        >>> SimilarityGraph()(data).edge_index.tolist()
        [[0, 1, 2, 3], [1, 0, 3, 2]]
    """

    threshold: float = 0.8
    _: KW_ONLY
    standardize: bool = True
    max_neighbors: int | None = None
    max_edges: int = 50_000_000
    attr: str = "x"

    def __post_init__(self) -> None:
        self.threshold = checks.check_number(
            "threshold", self.threshold, lambda value: 0 < value < 1, "above 0 and below 1"
        )
        if not isinstance(self.standardize, bool):
            raise ValueError(f"standardize must be True or False (got {self.standardize!r})")
        if self.max_neighbors is not None:
            self.max_neighbors = checks.check_integer("max_neighbors", self.max_neighbors, 1)
        self.max_edges = checks.check_integer("max_edges", self.max_edges, 0)
        check_attr(self.attr)

    @torch.compiler.disable
    def forward(self, data: Data | HeteroData) -> Data | HeteroData:
        for nodes in get_node_sets(data, self.attr):
            features = read_features(nodes)
            _replace_edges(nodes, *self.build_edges(features))
            # A private attribute follows copies and subgraphs, and stays out of batches and files.
            nodes.store._built_by = asdict(self) if features.missing.any() else None
        return data

    def build_edges(self, features: Features) -> tuple[Tensor, np.ndarray]:
        """Return the ``edge_index`` of all graphs, sorted by graph, and each graph's edge count.

        :meta private:
        """
        graphs = features.nodes.graphs
        features.known  # noqa: B018  (raises on infinite values)
        x = features.x.detach().masked_fill(features.missing, torch.nan).cpu().double().numpy()
        graph_index = get_graph_index(graphs)
        if self.max_neighbors is not None or features.missing.any():
            tie_breakers = compute_tie_breakers(x, graph_index)
        else:
            tie_breakers = np.stack([np.ones(len(x)), np.arange(len(x))])
        x, source_column = embed_categories(x, read_categories(features))

        edge_blocks = []
        has_known_entry = ~np.isnan(x).all(1)
        for graph_ids, rows in _iter_graph_stacks(graph_index, graphs.count, has_known_entry):
            donor_count = get_donor_count(rows.shape[1], self.max_neighbors)
            points = build_points(
                x[rows], source_column, tie_breakers[:, rows], self.standardize, donor_count
            )
            edge_blocks.append(self._find_stack_edges(points, rows, graph_ids, features.nodes))
        if len(edge_blocks) == 1:
            edges = edge_blocks[0]  # Avoids a copy.
        else:
            edges = np.hstack([np.empty((2, 0), np.int64), *edge_blocks])

        if graphs.index is None:
            return torch.from_numpy(edges), np.array([edges.shape[1]])
        edge_graph = graph_index[edges[0]]
        edges = np.ascontiguousarray(edges[:, edge_graph.argsort(kind="stable")])
        return torch.from_numpy(edges), np.bincount(edge_graph, minlength=graphs.count)

    def _find_stack_edges(
        self, points: Points, rows: np.ndarray, graph_ids: np.ndarray, nodes: NodeSet
    ) -> np.ndarray:
        """Return the [2, E] edges in a stack of graphs, whose nodes are ``rows`` [graphs, size]."""
        graph_count, size = rows.shape
        if size > _MAX_DENSE_NODES:
            graph_points = Points(*(field[0] for field in points))
            thread_count = torch.get_num_threads()
            try:
                edges = find_edges(
                    graph_points, self.threshold, self.max_neighbors, self.max_edges, thread_count
                )
            except TooManyEdgesError:
                raise self._make_max_edges_error(graph_ids, size, nodes) from None
            return rows[0][edges]
        edges = find_edges_dense(points, self.threshold, self.max_neighbors)
        stack_index, endpoints = edges[0], edges[1:]
        exceeds_limit = np.bincount(stack_index, minlength=graph_count) > self.max_edges
        if exceeds_limit.any():
            raise self._make_max_edges_error(graph_ids[exceeds_limit], size, nodes)
        return rows[stack_index, endpoints]

    def _make_max_edges_error(self, graph_ids: np.ndarray, size: int, nodes: NodeSet) -> ValueError:
        graph_mask = torch.from_numpy(np.isin(np.arange(nodes.graphs.count), graph_ids))
        return ValueError(
            f"The similarity graph{nodes.format_location(graph_mask)} would have more than "
            f"max_edges={self.max_edges:,} edges, since many rows are equal or close. Set "
            "max_neighbors, for example to 10, or increase threshold or max_edges (got "
            f"{size:,} rows and threshold={self.threshold})"
        )


def get_edge_builder(nodes: NodeSet) -> SimilarityGraph | None:
    """Return the transform that last built these nodes' edges, if its input was incomplete."""
    options = vars(nodes.store).get("_built_by")
    if not options:
        return None
    builder = SimilarityGraph(**options)
    return builder if builder.attr == nodes.attr else None


def _iter_graph_stacks(
    graph_index: np.ndarray, graph_count: int, node_mask: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield stacks of graphs of equal size, as their indices and their nodes [graphs, size].

    Only the nodes in ``node_mask`` count. A graph of fewer than two is skipped, and one of more
    than ``_MAX_DENSE_NODES`` gets a stack of its own.
    """
    node_ids = np.flatnonzero(node_mask)
    sorted_nodes = node_ids[graph_index[node_ids].argsort(kind="stable")]
    sizes = np.bincount(graph_index[node_ids], minlength=graph_count)
    starts = sizes.cumsum() - sizes
    for size in np.unique(sizes[sizes > 1]).tolist():
        same_size_ids = np.flatnonzero(sizes == size)
        stack_size = _MAX_PAIRS_PER_STACK // size**2 if size <= _MAX_DENSE_NODES else 1
        for offset in range(0, len(same_size_ids), stack_size):
            graph_ids = same_size_ids[offset : offset + stack_size]
            yield graph_ids, sorted_nodes[starts[graph_ids, None] + np.arange(size)]


def _replace_edges(nodes: NodeSet, edge_index: Tensor, edge_counts: np.ndarray) -> None:
    """Set ``edge_index``, delete the old edges' attributes, and update a batch's slices."""
    data, node_type = nodes.data, nodes.node_type
    relation = None if node_type is None else (node_type, _RELATION, node_type)
    store = nodes.store if relation is None else data[relation]
    stale_keys = _list_edge_keys(store, nodes.num_nodes)
    for key in stale_keys:
        del store[key]
    store.edge_index = edge_index.to(nodes.input_device)
    if get_slices(data, node_type):
        node_offsets = nodes.store.ptr.cpu()[:-1]
        # The last graphs may have no nodes.
        slices = np.pad(edge_counts, (1, len(node_offsets) - len(edge_counts))).cumsum()
        set_slices(data, relation, "edge_index", torch.from_numpy(slices), node_offsets, stale_keys)


def _list_edge_keys(store: Any, num_nodes: int) -> list[str]:
    """Return the keys of the existing edges, and of every attribute with one entry per edge."""
    standard_keys = [key for key in store if key in _EDGE_KEYS]
    if not standard_keys:
        return []
    # With as many edges as nodes, only its name identifies an edge attribute.
    is_ambiguous = store.num_edges == num_nodes and store._key is None
    return standard_keys + [
        key
        for key in store
        if key not in _EDGE_KEYS + _NON_EDGE_KEYS
        and ("edge" in key or not is_ambiguous)
        and store.is_edge_attr(key)
    ]
