"""The audited imputer, solved once on the audited nodes."""

from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from pyg_fair_impute.core import Groups
from pyg_fair_impute.data import Features
from pyg_fair_impute.linalg.adjacency import Adjacency, build_undirected_adjacency
from pyg_fair_impute.pipeline.shared_estimate import SharedEstimate
from pyg_fair_impute.transforms.constrained import ConstrainedTransform
from pyg_fair_impute.transforms.similarity_graph import SimilarityGraph, get_edge_builder


class AuditSubject:
    """The audited imputer, with its input and its estimate.

    Attributes:
        epsilon: The imputer's ε for each column; infinite where it has none.
    """

    def __init__(
        self,
        imputer: ConstrainedTransform,
        features: Features,
        groups: Groups,
        edges_from: SimilarityGraph | None,
    ) -> None:
        self.imputer = imputer
        self.features = features
        self.groups = groups
        self._edges_from = edges_from
        self._config = replace(imputer.build_config(), infeasible="closest")
        self.shared_estimate = SharedEstimate(self._config, features)
        self.epsilon = self.shared_estimate.read_epsilon(imputer.epsilon)

    def solve_with_holdout(self, holdout_mask: Tensor) -> SharedEstimate:
        """Solve again with the entries of ``holdout_mask`` missing.

        Edges that were built from ``x`` are rebuilt without those entries too.
        """
        features = replace(self.features, missing=self.features.missing | holdout_mask)
        edges = self.shared_estimate.estimate.problem.edges
        if self._graph_builder is not None:
            edges = _build_adjacency(self._graph_builder, features)
        return SharedEstimate(self._config, features, edges)

    @cached_property
    def _graph_builder(self) -> SimilarityGraph | None:
        """The transform that built the edges from ``x``, if any."""
        edges = self.shared_estimate.estimate.problem.edges
        if not isinstance(edges, Adjacency):
            return None
        if self._edges_from is not None:
            return self._edges_from
        builder = get_edge_builder(self.features.nodes)
        if builder is None:
            return None
        # The edges may have been replaced since, so require it to reproduce more than half.
        rebuilt_keys = _compute_edge_keys(_build_adjacency(builder, self.features))
        current_keys = _compute_edge_keys(edges)
        num_reproduced = torch.isin(current_keys, rebuilt_keys).sum()
        return builder if 2 * num_reproduced > len(current_keys) else None


def _build_adjacency(builder: SimilarityGraph, features: Features) -> Adjacency:
    row, col = builder.build_edges(features)[0].to(features.x.device)
    return build_undirected_adjacency(row, col, None, len(features.x))


def _compute_edge_keys(edges: Adjacency) -> Tensor:
    """Return one unique integer for each (row, column) pair."""
    return edges.row.long() * edges.num_nodes + edges.col
