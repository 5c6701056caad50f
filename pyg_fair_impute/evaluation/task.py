"""A node-classification task, read from a graph and validated."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch_geometric.data import Data
from torch_geometric.typing import SparseTensor
from torch_geometric.utils import sort_edge_index, to_torch_coo_tensor

from pyg_fair_impute.data import Features, Sens, has_graph, has_groups, read_graph
from pyg_fair_impute.data.nodes import get_hop_names
from pyg_fair_impute.metrics.group_column import find_group_columns
from pyg_fair_impute.metrics.rates import find_labels, read_classes
from pyg_fair_impute.metrics.robustness import read_complete_features
from pyg_fair_impute.metrics.selection import read_mask
from pyg_fair_impute.nn import PreparedGraph
from pyg_fair_impute.transforms.one_hot import OneHot


@dataclass(frozen=True, eq=False)
class Task:
    """Validated features, labels and splits.

    Attributes:
        train_index, val_index, test_index: The node indices of each split.
        center, scale: Per column, in float64. A model's input is ``(x - center) / scale``.
    """

    features: Features
    y: Tensor
    train_index: Tensor
    val_index: Tensor
    test_index: Tensor
    center: Tensor
    scale: Tensor
    sens: Sens
    unknown_group: Any

    @property
    def data(self) -> Data:
        return self.features.nodes.data

    @cached_property
    def num_classes(self) -> int:
        return int(self.y.max()) + 1

    @cached_property
    def x(self) -> Tensor:
        return self.to_model_input(self.features.x)

    @cached_property
    def graph(self) -> PreparedGraph:
        if not has_graph(self.features.nodes):
            raise ValueError(
                "This model needs edges: build them with SimilarityGraph, or train 'linear' or "
                "'mlp' (got neither edge_index nor adj_t)"
            )
        return PreparedGraph(self.data).remembering(self.x)

    @property
    def stored_hops(self) -> list[Tensor]:
        return [
            read_complete_features(self.data, name).x.detach() for name in get_hop_names(self.data)
        ]

    @property
    def edge_arguments(self) -> tuple[Any, ...]:
        """The edges for a user's model: those of the built-in models, in the input's format."""
        nodes = self.features.nodes
        data = self.data
        if not has_graph(nodes):
            return ()
        with torch.no_grad():
            adjacency = read_graph(nodes)
        weight = (
            torch.ones_like(adjacency.col)
            if adjacency.weight is None
            else adjacency.weight.detach()
        )
        num_nodes = nodes.num_nodes
        edge_index = torch.stack([adjacency.row, adjacency.col]).long()
        edge_index, weight = sort_edge_index(edge_index, weight.float(), num_nodes)
        if data.edge_index is not None:
            return (edge_index,) if data.edge_weight is None else (edge_index, weight)
        if isinstance(data.adj_t, SparseTensor):
            values = None if adjacency.weight is None else weight
            return (SparseTensor.from_edge_index(edge_index, values, (num_nodes, num_nodes)),)
        matrix = to_torch_coo_tensor(edge_index, weight, num_nodes, is_coalesced=True)
        layout = data.adj_t.layout
        return (matrix.to_dense() if layout == torch.strided else matrix.to_sparse(layout=layout),)

    @cached_property
    def group_columns(self) -> list[int]:
        if not has_groups(self.features.nodes, self.sens):
            return []
        return find_group_columns(self.features, self.sens, self.unknown_group)

    def to_model_input(self, x: Tensor) -> Tensor:
        """Center and scale ``x``, and return it in float32 on the task's device."""
        x = x.detach().to(self.center.device).reshape(self.features.x.shape)
        return ((x - self.center) / self.scale).float()


def read_task(data: Data, standardize: bool, sens: Sens, unknown_group: Any) -> Task:
    """Return the task of ``data``, with categorical columns one-hot encoded."""
    features = read_complete_features(data)
    if features.categorical_spans:
        features = read_complete_features(OneHot()(data))
    nodes = features.nodes
    masks = [_read_split_mask(features, f"{split}_mask") for split in ("train", "val", "test")]
    split_counts = torch.stack(masks).sum(0)
    if (split_counts > 1).any():
        raise ValueError(
            "train_mask, val_mask and test_mask must not overlap: put each node in at most one "
            f"(got {nodes.locate_nodes(split_counts > 1)} in several)"
        )
    y = read_classes(nodes, "y", find_labels(nodes, "y"), None, split_counts > 0)
    train_index, val_index, test_index = (mask.nonzero()[:, 0] for mask in masks)
    train_classes = y[train_index].unique()
    if len(train_classes) < 2:
        raise ValueError(
            "A classifier needs two classes to learn from: stratify the split by label (got only "
            f"the class {int(train_classes)} in train_mask)"
        )
    center, scale = compute_standardization(features.x, standardize)
    return Task(features, y, train_index, val_index, test_index, center, scale, sens, unknown_group)


def compute_standardization(x: Tensor, standardize: bool) -> tuple[Tensor, Tensor]:
    """Return each column's center and scale in float64: 0 and 1 unless ``standardize``."""
    x = x.detach().double()
    if standardize:
        return x.mean(0), x.std(0).where(x.amin(0) < x.amax(0), 1)
    return x.new_zeros(x.size(1)), x.new_ones(x.size(1))


def _read_split_mask(features: Features, name: str) -> Tensor:
    nodes = features.nodes
    mask = read_mask(nodes, name) if name in nodes.store else None
    if mask is None or not mask.any():
        raise ValueError(
            "Training needs nodes in train_mask, val_mask and test_mask: set them, with "
            f"torch_geometric.transforms.RandomNodeSplit for example (got none in {name})"
        )
    return mask
