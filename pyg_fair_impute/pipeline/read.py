"""Step 1: reading and checking the graph, before any work."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from pyg_fair_impute.constraints.constraint import Constraint
from pyg_fair_impute.constraints.registry import PROJECTIONS
from pyg_fair_impute.constraints.tie_breaking import TieBreaker
from pyg_fair_impute.core import Groups, Problem
from pyg_fair_impute.core.problem import COLUMN_MEAN
from pyg_fair_impute.core.state import Mode, StateKey
from pyg_fair_impute.data import Features, has_graph, read_groups
from pyg_fair_impute.data.bounds import read_bounds
from pyg_fair_impute.data.categories import mask_categorical_columns, read_categories
from pyg_fair_impute.data.epsilon import read_epsilon
from pyg_fair_impute.data.node_ids import read_id_hashes
from pyg_fair_impute.data.relations import read_relations
from pyg_fair_impute.data.sens import HAS_GROUPS
from pyg_fair_impute.linalg import Adjacency, HeteroAdjacency
from pyg_fair_impute.pipeline.config import PipelineConfig, Tags
from pyg_fair_impute.pipeline.inputs import Inputs

# For the audit of drift. None if the imputer read no edges.
MEAN_DEGREE = StateKey[float | None]("mean degree")
# Whether a node type with no relation to itself had missing entries.
IS_FILLED_INDIRECTLY = StateKey[bool]("flag for filling through other node types")


def read_inputs(
    config: PipelineConfig,
    features: Features,
    *,
    has_groups: bool = True,
    edges: Adjacency | HeteroAdjacency | None = None,
    value_hashes: Tensor | None = None,
) -> Inputs:
    """Read and check everything that a result depends on.

    Args:
        has_groups: False for a node type that ε does not apply to.
        edges: The edges of an earlier call on the same graph, to avoid reading them again.
        value_hashes: The hashes of the whole rows, if ``features`` has only some columns.
    """
    nodes, x, tags, state = features.nodes, features.x, config.tags, features.nodes.state
    if tags.requires_filled_input:
        features.require_filled()
    requested_epsilon = (
        config.epsilon if state.learn_value(HAS_GROUPS, lambda: has_groups) else None
    )
    box = None if config.bounds is None else read_bounds(features, config.bounds)
    groups = None if requested_epsilon is None else _read_groups(config, features)
    mean = state.learn_value(COLUMN_MEAN, partial(features.compute_known_mean, config.fill_value))
    categories = []
    if features.categorical_spans and len(x):
        fallback = x if tags.requires_filled_input else nodes.graphs.spread(mean)
        categories = read_categories(features, fallback)
    epsilon = read_epsilon(features, groups, requested_epsilon, config.epsilon_unit, categories)
    if edges is None and tags.uses_graph and x.numel():
        edges = _read_edges(config, features)
    state.record_value(
        MEAN_DEGREE, lambda: None if edges is None else int(edges.num_edges.sum()) / len(x)
    )

    problem = Problem(
        x=x,
        missing=features.missing,
        graphs=nodes.graphs,
        known=features.known,
        mean=mean,
        rounding=features.rounding,
        edges=edges,
        constrained=groups is not None and groups.count > 1,
        first_column=features.columns.start,
        memory=state,
    )
    if categories:
        problem = mask_categorical_columns(problem, categories)
    tie_breaker = build_tie_breaker(features, tags, edges, value_hashes=value_hashes)
    return Inputs(
        features=features,
        problem=problem.extend_to_fitted_range(),
        solve=config.solve,
        tags=tags,
        groups=groups,
        epsilon=epsilon,
        constraint=Constraint(PROJECTIONS[config.projection], tie_breaker, box, config.max_shift),
        infeasible=config.infeasible,
    )


def build_tie_breaker(
    features: Features, tags: Tags, edges: Adjacency | HeteroAdjacency | None, **options: Any
) -> TieBreaker:
    """Return the ``TieBreaker`` of these nodes, with any other ``options`` of that class."""
    read_ids = partial(read_id_hashes, features.nodes)
    traits = tags.tie_tol, tags.smooths_known_entries, tags.mixes_columns
    return TieBreaker(features.x, features.missing, edges, *traits, read_ids=read_ids, **options)


def _read_groups(config: PipelineConfig, features: Features) -> Groups | None:
    """Return the groups, or None if ``x`` is empty. An empty request need not have any."""
    if not len(features.x) and features.nodes.state.mode is Mode.SERVE:
        return None
    groups = read_groups(features.nodes, config.sens, config.unknown_group)
    # If no node is in a group, all are matched as one group would be.
    return replace(groups, labels=groups.labels or [None]) if features.x.numel() else None


def _read_edges(config: PipelineConfig, features: Features) -> Adjacency | HeteroAdjacency | None:
    """Return the edges, or None for a complete node type that only passes values on."""
    nodes, state = features.nodes, features.nodes.state
    is_pass_through = False
    if nodes.node_type is not None and not has_graph(nodes):
        # If the fit had missing entries, complete new nodes are treated like incomplete ones.
        is_filled = bool(features.missing.any() or state.recall_value(IS_FILLED_INDIRECTLY))
        state.record_value(IS_FILLED_INDIRECTLY, lambda: is_filled)
        is_pass_through = not is_filled
    # A fit still solves for such a type, because its new nodes may have missing entries.
    if is_pass_through and state.mode is not Mode.FIT:
        return None
    is_required = config.tags.needs_graph and not is_pass_through
    edges = read_relations(nodes, config.edge_weight, config.relations, is_required)
    return edges.rescale_weights(nodes.graphs)
