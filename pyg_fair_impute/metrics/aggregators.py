"""The mean aggregators: the four imputers that the paper's theorems cover."""

from typing import Any

from pyg_fair_impute.data import Features, NodeSet
from pyg_fair_impute.data.relations import read_relations
from pyg_fair_impute.linalg import Adjacency, HeteroAdjacency
from pyg_fair_impute.methods.diffusion.averaging import Averaging, Diffusion, KnownMean
from pyg_fair_impute.transforms.feature_propagation import FeaturePropagation
from pyg_fair_impute.transforms.global_mean import GlobalMean
from pyg_fair_impute.transforms.graph_regularization import GraphRegularization
from pyg_fair_impute.transforms.neighbor_mean import NeighborMean
from pyg_fair_impute.transforms.propagation import Propagation

MeanAggregator = GlobalMean | NeighborMean | FeaturePropagation | GraphRegularization


def require_aggregator(imputer: Any) -> None:
    if not isinstance(imputer, MeanAggregator):
        raise ValueError(
            "The theorems cover mean aggregation only: pass a GlobalMean, NeighborMean, "
            f"FeaturePropagation or GraphRegularization (got {imputer!r})"
        )


def read_direct_edges(nodes: NodeSet, imputer: MeanAggregator) -> Adjacency:
    """Read the imputer's edges with rescaled weights. Raise if they reach other node types."""
    edges = read_relations(nodes, imputer.edge_weight, imputer.relations)
    if isinstance(edges, HeteroAdjacency):
        raise ValueError(
            "The theorems cover edges within one node type: convert the graph with "
            f"to_homogeneous() (got relations from {nodes.node_type!r} to other types)"
        )
    return edges.rescale_weights(nodes.graphs)


def read_averaging(
    features: Features, imputer: MeanAggregator, edges: Adjacency | None = None
) -> Averaging:
    """Return one step of the imputer. The theorems treat ``"sym"`` as ``"rw"`` in other units."""
    if edges is None and imputer.uses_graph:
        edges = read_direct_edges(features.nodes, imputer)
    if isinstance(imputer, Propagation) and edges is not None:
        return Diffusion(edges, imputer.smoothing)
    if imputer.fill_value is None:
        require_known_values(features, "give the imputer a fill_value, or drop the column")
    return KnownMean(features.nodes.graphs, edges)


def require_known_values(features: Features, remedy: str) -> None:
    """Raise ``ValueError``, with ``remedy``, if a column of a graph has no known value."""
    is_empty = features.known.size == 0
    if is_empty.any():
        raise ValueError(
            f"x has nothing to average in {features.locate_columns(is_empty)}: {remedy} "
            "(got no known value)"
        )
