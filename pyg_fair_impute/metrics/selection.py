"""Selection of the nodes that a metric is computed over: by node type, mask and group."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_fair_impute.core import Groups
from pyg_fair_impute.data import NodeSet, Sens, get_node_sets, read_groups, select_sets_with_groups
from pyg_fair_impute.data.features import to_boolean_mask
from pyg_fair_impute.data.nodes import require_batch_vector

Mask = Tensor | str | None


def select_node_sets(
    data: Data | HeteroData,
    node_type: str | None,
    sens: Sens | None = None,
    attr: str = "x",
    required_attr: str = "",
) -> list[NodeSet]:
    """Return the node set of ``node_type``, or else all those that have the groups of ``sens``.

    Only node types with the attribute ``required_attr``, by default ``attr``, are considered.
    """
    candidates = get_node_sets(data, attr, required_attr)
    if node_type is not None:
        matches = [nodes for nodes in candidates if nodes.node_type == node_type]
        if not matches:
            types = [nodes.node_type for nodes in candidates if nodes.node_type is not None]
            remedy = f"choose among {types}" if types else "leave it out for a plain Data"
            raise ValueError(
                f"node_type must be a node type that has {required_attr or attr!r}: {remedy} "
                f"(got {node_type!r})"
            )
        return matches
    return candidates if sens is None else select_sets_with_groups(candidates, sens)


def require_single_type(candidates: list[NodeSet], description: str) -> NodeSet:
    """Return the only candidate. ``description`` names what requires that, in the error."""
    if len(candidates) > 1:
        raise ValueError(
            f"{description} belongs to one node type: say which with node_type= (got the types "
            f"{[nodes.node_type for nodes in candidates]})"
        )
    return candidates[0]


def read_mask(nodes: NodeSet, mask: Mask) -> Tensor | None:
    """Convert ``mask`` to booleans of shape [N]. None stays None."""
    if mask is None:
        return None
    values = nodes.store.get(mask) if isinstance(mask, str) else mask
    if values is None:
        raise ValueError(
            f"The graph has no mask {mask!r}{nodes.format_location()}: name one that it has, or "
            f"pass a tensor (got the attributes {sorted(nodes.store.keys())})"
        )
    node_mask = to_boolean_mask(values, "mask", nodes.device)
    if node_mask.shape not in ((nodes.num_nodes,), (nodes.num_nodes, 1)):
        raise ValueError(
            f"mask{nodes.format_location()} must have one entry for each of the {nodes.num_nodes} "
            "nodes: select one split, or convert indices with index_to_mask (got "
            f"{list(node_mask.shape)})"
        )
    return node_mask.reshape(-1)


def read_compared_groups(
    nodes: NodeSet, sens: Sens, unknown_group: Any, mask: Mask = None
) -> Groups:
    """Read the groups, with nodes outside ``mask`` in none. Each graph must have two or more."""
    require_batch_vector(nodes)
    groups = read_groups(nodes, sens, unknown_group)
    node_mask = read_mask(nodes, mask)
    if node_mask is not None:
        groups = replace(groups, index=torch.where(node_mask, groups.index, groups.count))
    num_groups = groups.sizes.count_nonzero(1)
    min_num_groups = int(num_groups.min())
    if min_num_groups < 2:
        location = nodes.format_location(num_groups < 2)
        raise ValueError(
            f"A gap between groups is undefined with fewer than two{location}: "
            f"select nodes from at least two groups of {sens!r} (got {min_num_groups})"
        )
    return groups


def read_two_groups(nodes: NodeSet, sens: Sens, unknown_group: Any, mask: Mask = None) -> Groups:
    """Read exactly two groups in each graph, numbered 0 and 1 in the order of their labels."""
    groups = read_compared_groups(nodes, sens, unknown_group, mask)
    if groups.count == 2:
        return groups
    is_present = groups.sizes > 0
    has_extra_groups = is_present.sum(1) > 2
    if has_extra_groups.any():
        raise ValueError(
            f"The theorems compare exactly two groups{nodes.format_location(has_extra_groups)}: "
            f"select two with mask=, or merge them (got {int(is_present.sum(1).max())} groups of "
            f"{sens!r})"
        )
    binary_index = torch.nn.functional.pad(is_present.cumsum(1) - 1, (0, 1), value=2)
    return replace(groups, index=groups.cells.spread(binary_index.flatten()), labels=[0, 1])


def select_single_graph(
    data: Data | HeteroData, node_type: str | None, sens: Sens | None, attr: str, description: str
) -> NodeSet:
    """Return the nodes of one graph and type, for a result that cannot be reduced over several."""
    nodes = require_single_type(select_node_sets(data, node_type, sens, attr), description)
    if nodes.graphs.count > 1:
        raise ValueError(
            f"{description} belongs to one graph: pass batch[i] (got a Batch of "
            f"{nodes.graphs.count})"
        )
    return nodes
