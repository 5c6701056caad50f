from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyg_fair_impute.data import Features, NodeSet, Sens, checks, read_features, read_groups
from pyg_fair_impute.data.nodes import format_list
from pyg_fair_impute.data.relations import Relations, read_relations
from pyg_fair_impute.data.sens import learn_sets_with_groups
from pyg_fair_impute.linalg.gcn import propagate_gcn
from pyg_fair_impute.pipeline import Tags, compute_result
from pyg_fair_impute.pipeline.equalization import HOP_SCOPE, build_equalization_inputs
from pyg_fair_impute.pipeline.read import build_tie_breaker
from pyg_fair_impute.transforms.base import FittableTransform
from pyg_fair_impute.transforms.one_hot import find_code_columns
from pyg_fair_impute.transforms.options import (
    bind_check,
    declare_attr,
    declare_edge_weight,
    declare_option,
    declare_relations,
    declare_seed,
    declare_sens,
    declare_unknown_group,
)

# The order of summation changes a hop by less than this fraction of its percentile range.
_SUMMATION_TOL = 1e-5


class FairHops(FittableTransform):
    """Adds ``x1``, ``x2``, … as PyG's ``SIGN`` does, each with one distribution in every group.

    A GNN can read a node's group from its neighbours and its degree, however fair ``x`` is. Taken
    beforehand, the hops are plain columns, which can be matched. The model is then an MLP on
    ``[x, x1, x2]``, as in ``evaluate(data, "sign")``.

    Each hop is ``D^-½ (A + I) D^-½`` times the one before, as in ``GCNConv``. Its columns are
    matched as by :class:`FairQuantiles`, before the next hop is taken. ``x`` stays as it is, so
    fill and correct it first. Gradients reach ``x`` and the weights, and pass through the matching
    unchanged. In a ``HeteroData``, the node types that have the groups get hops.

    Once fitted, it gives a new node the right hops if the graph holds all nodes within
    ``num_hops`` + 1 edges of it: the last ones count in the degrees. Its results are values that
    the fit's hops had, and the node's row of ``x`` and its id break ties between equal hops.

    Example:
        >>> x, sens = torch.tensor([1.0, 5.0, 0.0, 6.0]), torch.tensor([0, 0, 1, 1])
        >>> data = FairHops(1)(Data(x=x, sens=sens, edge_index=torch.tensor([[2], [3]])))
        >>> data.x1[:2].tolist() == data.x1[2:].sort().values.tolist()
        True
    """

    num_hops: int = declare_option(
        2, "How many to add.", bind_check(checks.check_integer, 1), kw_only=False
    )
    seed: int = declare_seed("Breaks ties between equal values. The global generator is not used.")
    sens: Sens = declare_sens()
    unknown_group: Any = declare_unknown_group(
        """The value that means "in no group". Such nodes' hops are not matched."""
    )
    edge_weight: str | None = declare_edge_weight(
        "The edge attribute that holds the weights, as for an imputer."
    )
    attr: str = declare_attr(
        "The node attribute to start from. Its hops are ``<attr>1`` and so on."
    )
    relations: Relations | None = declare_relations(
        "As for an imputer. A hop passes through a node of another type, which holds the weighted "
        "mean of its neighbours."
    )

    def get_tags(self) -> Tags:
        tags = Tags.for_filled_input(type(self).__name__)
        return replace(tags, smooths_known_entries=True, tie_tol=_SUMMATION_TOL)

    def transform_nodes(self, node_sets: list[NodeSet]) -> None:
        results = []
        for nodes in learn_sets_with_groups(node_sets, self.sens):
            with torch.autocast(nodes.device.type, enabled=False):
                results.append((nodes, list(self._iter_hops(read_features(nodes)))))
        for nodes, hops in results:
            for hop_number, hop in enumerate(hops, 1):
                nodes.set_node_attribute(f"{self.attr}{hop_number}", hop, split_like=self.attr)

    def _iter_hops(self, features: Features) -> Iterator[Tensor]:
        nodes, hop, tags = features.nodes, features.x, self.get_tags()
        features.require_filled()
        if coded_names := [features.column_names[column] for column in find_code_columns(features)]:
            raise ValueError(
                "A sum over neighbours means nothing for the codes of categories: apply OneHot() "
                f"first (got the {format_list('column', coded_names)}{nodes.format_location()})"
            )
        groups = read_groups(nodes, self.sens, self.unknown_group)
        edges = read_relations(nodes, self.edge_weight, self.relations)
        self_loops = edges.missing_self_loops
        tie_breaker = build_tie_breaker(features, tags, edges, seed=self.seed)
        for hop_number in range(1, self.num_hops + 1):
            operand = hop if edges.fits_float32 else hop.double()
            hop = propagate_gcn(edges.__matmul__, edges.degree, self_loops, operand).to(hop.dtype)
            features.cast_result(hop)  # Raises on an overflow, which matching could hide.
            inputs = build_equalization_inputs(
                features,
                hop,
                groups,
                nodes.state.enter_scope(HOP_SCOPE.with_index(hop_number)),
                tags=tags,
                tie_breaker=tie_breaker,
                owned=True,
            )
            hop = compute_result(inputs)
            yield features.to_input_format(hop)
