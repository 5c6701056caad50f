"""Splitting a batch whose graphs differ in their number of groups.

Tables by group are as wide as the batch has groups, so one graph with many would slow all others.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.core.groups import Groups
from pyg_fair_impute.core.problem import Problem
from pyg_fair_impute.linalg import HeteroAdjacency, Segments, Summary


class SubBatch(NamedTuple):
    """Some graphs of a batch. The masks are over the whole batch."""

    graph_mask: Tensor
    node_mask: Tensor
    problem: Problem
    groups: Groups


def split_by_group_count(problem: Problem, groups: Groups | None) -> list[SubBatch]:
    """Return sub-batches of similar group counts, or none if padding is at most half."""
    edges = problem.edges
    if groups is None or groups.graphs.index is None or isinstance(edges, HeteroAdjacency):
        return []
    graph_index = groups.graphs.index
    is_present = groups.sizes > 0
    group_counts = is_present.sum(1).clamp(min=2)
    if is_present.numel() <= 2 * group_counts.sum():
        return []
    local_group_table = torch.nn.functional.pad(
        is_present.cumsum(1) - 1, (0, 1), value=groups.count
    )
    local_group = groups.cells.spread(local_group_table.flatten())
    size_class = group_counts.double().log2().ceil()
    sub_batches = []
    for graph_mask in size_class.unique()[:, None] == size_class:
        node_mask = graph_mask[graph_index]
        local_graph = (graph_mask.cumsum(0) - 1)[graph_index[node_mask]]
        graphs = Segments.from_index(local_graph, int(graph_mask.sum()))
        sub_problem = replace(
            problem,
            x=problem.x[node_mask],
            missing=problem.missing[node_mask],
            graphs=graphs,
            known=Summary(*(table[graph_mask] for table in problem.known)),
            mean=problem.mean[graph_mask],
            edges=edges and edges.select_nodes(node_mask),
            categories=tuple(
                feature.select_graphs(graph_mask, node_mask) for feature in problem.categories
            ),
        )
        count = int(group_counts[graph_mask].max())
        sub_groups = Groups(local_group[node_mask].clamp(max=count), [*range(count)], graphs)
        sub_batches.append(SubBatch(graph_mask, node_mask, sub_problem, sub_groups))
    return sub_batches
