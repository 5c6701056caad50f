"""Reading each node's group from the attributes that the ``sens`` option names.

Groups are passed around as an ``index`` [N] into a list of ``labels``. A node with no group has
the index ``len(labels)``.
"""

from functools import partial
from operator import contains
from typing import Any

import torch
from torch import Tensor

from pyg_fair_impute.core import Groups
from pyg_fair_impute.core.state import StateKey
from pyg_fair_impute.data.checks import to_builtin
from pyg_fair_impute.data.group_attribute import read_group_attribute
from pyg_fair_impute.data.nodes import NodeSet, format_list
from pyg_fair_impute.names import to_builtin_label

MAX_GROUPS = 64

Sens = str | tuple[str, ...]

HAS_GROUPS = StateKey[bool]("presence of groups")
# None if the fit read no groups.
GROUP_LABELS = StateKey[list[Any] | None]("labels of the groups")
GROUP_SIZES = StateKey[list[int] | None]("sizes of the groups")


def get_attribute_names(sens: Sens) -> tuple[str, ...]:
    """Validate the ``sens`` option, and return its attribute names as a tuple."""
    names = (sens,) if isinstance(sens, str) else sens
    if not isinstance(names, tuple | list) or {type(name) for name in names} != {str}:
        raise ValueError(
            "sens must be the name of a node attribute, or a tuple of names: put the groups on "
            f"the graph, as in data.sens = groups (got {type(sens).__name__})"
        )
    return tuple(names)


def has_groups(nodes: NodeSet, sens: Sens) -> bool:
    """Return whether ``nodes`` has any of the attributes in ``sens``."""
    return any(nodes.store.get(name) is not None for name in get_attribute_names(sens))


def select_sets_with_groups(node_sets: list[NodeSet], sens: Sens) -> list[NodeSet]:
    """Return the node sets that have groups, or else the first, so that reading it raises."""
    return [nodes for nodes in node_sets if has_groups(nodes, sens)] or node_sets[:1]


def learn_sets_with_groups(node_sets: list[NodeSet], sens: Sens) -> list[NodeSet]:
    """Return ``select_sets_with_groups`` or, when serving, the node types that the fit selected."""
    selected_sets = select_sets_with_groups(node_sets, sens)
    return [
        nodes
        for nodes in node_sets
        if nodes.state.learn_value(HAS_GROUPS, partial(contains, selected_sets, nodes))
    ]


def read_groups(
    nodes: NodeSet, sens: Sens, unknown_group: Any = None, limit_group_count: bool = True
) -> Groups:
    """Return each node's group. Several attributes in ``sens`` give their intersections.

    Args:
        unknown_group: The value that marks a node with no group.
        limit_group_count: Whether to raise if a graph has more than ``MAX_GROUPS`` groups.
    """
    first_name, *other_names = get_attribute_names(sens)
    unknown_group = to_builtin(unknown_group)
    index, labels = read_group_attribute(nodes, first_name, unknown_group)
    if other_names:
        labels = [(label,) for label in labels]
    for name in other_names:
        other_index, other_labels = read_group_attribute(nodes, name, unknown_group)
        index, labels = _intersect_groups(index, labels, other_index, other_labels)

    if (fitted_labels := nodes.state.recall_value(GROUP_LABELS)) is not None:
        return _map_to_fitted_groups(nodes, index, labels, fitted_labels, sens)
    if limit_group_count and len(labels) > MAX_GROUPS:
        index, labels = _renumber_groups_per_graph(nodes, index, len(labels), sens)
    groups = Groups(index, labels, nodes.graphs)
    nodes.state.record_value(GROUP_LABELS, lambda: [to_builtin_label(label) for label in labels])
    nodes.state.record_value(GROUP_SIZES, lambda: groups.sizes[0].tolist())
    return groups


def _map_to_fitted_groups(
    nodes: NodeSet, index: Tensor, labels: list[Any], fitted_labels: list[Any], sens: Sens
) -> Groups:
    """Return the groups with the fit's numbering. Raise for a label that the fit did not have."""
    if labels == fitted_labels:
        return Groups(index, labels, nodes.graphs)
    index_by_label = {label: group for group, label in enumerate(fitted_labels)}
    unseen_labels = [label for label in labels if to_builtin_label(label) not in index_by_label]
    if unseen_labels:
        raise ValueError(
            f"The fit never saw the {format_list('group', unseen_labels)} of {sens!r}"
            f"{nodes.format_location()}: correct the label, fit again on nodes of every group, or "
            "give those nodes the value of unknown_group= "
            f"(got {format_list('group', fitted_labels)} in the fit)"
        )
    fitted_indices = [index_by_label[to_builtin_label(label)] for label in labels]
    lookup_table = index.new_tensor([*fitted_indices, len(fitted_labels)])
    return Groups(lookup_table.index_select(0, index), fitted_labels, nodes.graphs)


def _intersect_groups(
    index: Tensor, labels: list[Any], other_index: Tensor, other_labels: list[Any]
) -> tuple[Tensor, list[Any]]:
    """Return the index and labels of the non-empty intersections. ``labels`` are tuples."""
    other_count = len(other_labels)
    ungrouped_key = len(labels) * other_count
    is_ungrouped = (index == len(labels)) | (other_index == other_count)
    pair_keys = (index * other_count + other_index).masked_fill_(is_ungrouped, ungrouped_key)
    distinct_keys, pair_index = pair_keys.unique(return_inverse=True)
    pairs = [divmod(key, other_count) for key in distinct_keys.tolist() if key != ungrouped_key]
    return pair_index, [(*labels[first], other_labels[second]) for first, second in pairs]


def _renumber_groups_per_graph(
    nodes: NodeSet, index: Tensor, group_count: int, sens: Sens
) -> tuple[Tensor, list[Any]]:
    """Number each graph's groups from 0, so that ``MAX_GROUPS`` limits a graph, not a batch."""
    graphs = nodes.graphs
    graph_index = torch.zeros_like(index) if graphs.index is None else graphs.index
    is_grouped = index < group_count
    pair_keys = (graph_index * group_count + index)[is_grouped]
    distinct_keys, pair_index = pair_keys.unique(return_inverse=True)
    group_counts = torch.bincount(distinct_keys // group_count, minlength=graphs.count)
    max_count = int(group_counts.max())
    if max_count > MAX_GROUPS:
        location = nodes.format_location(group_counts > MAX_GROUPS)
        raise ValueError(
            f"sens={sens!r} may give at most {MAX_GROUPS} groups{location}: merge or bin them "
            f"(got {max_count})"
        )
    graph_offsets = group_counts.cumsum(0) - group_counts
    local_index = pair_index - graph_offsets[graph_index[is_grouped]]
    index = torch.full_like(index, max_count).masked_scatter_(is_grouped, local_index)
    return index, list(range(max_count))
