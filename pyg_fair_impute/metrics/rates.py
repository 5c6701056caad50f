"""Each group's selection, true-positive and false-positive rates, for every class."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_fair_impute.core import Groups
from pyg_fair_impute.data import NodeSet, Sens
from pyg_fair_impute.data.nodes import format_list
from pyg_fair_impute.data.sens import get_attribute_names
from pyg_fair_impute.metrics.selection import (
    Mask,
    read_compared_groups,
    read_mask,
    require_single_type,
    select_node_sets,
)

# From this class index on, the count tables get a column only for the classes that occur.
_MAX_DENSE_CLASSES = 64


@dataclass(frozen=True, eq=False)
class ConfusionCounts:
    """One-vs-rest counts of predictions and labels. Counts and rates are [graphs, groups, classes].

    Attributes:
        pred: Each node's predicted class, as an index into ``classes``.
        y: Each node's label, likewise. Zero where the metric needs no labels.
        classes: The user's class values. The first two are always 0 and 1.
    """

    nodes: NodeSet
    groups: Groups
    pred: Tensor
    y: Tensor
    classes: Tensor

    def compute_selection_rates(self) -> Tensor:
        return self._num_predicted / self._group_sizes.clamp(min=1)

    def compute_true_positive_rates(self) -> Tensor:
        class_mask = self._class_mask & (self._is_binary | self._num_positives.any(1, keepdim=True))
        return self._compute_rates(
            self._num_true_positives, self._num_positives, class_mask, "true-positive", "the label"
        )

    def compute_false_positive_rates(self) -> Tensor:
        num_false_positives = self._num_predicted - self._num_true_positives
        num_negatives = self._group_sizes - self._num_positives
        return self._compute_rates(
            num_false_positives,
            num_negatives,
            self._class_mask,
            "false-positive",
            "a label other than",
        )

    def compute_max_gap(self, rates: Tensor) -> float:
        """Compute the largest difference between two groups' rates, over graphs and classes."""
        return float(self.groups.compute_gap(rates).max())

    @property
    def _group_sizes(self) -> Tensor:
        return self.groups.sizes[:, :, None]

    @cached_property
    def _num_predicted(self) -> Tensor:
        return self._count_classes(self.pred)

    @cached_property
    def _num_positives(self) -> Tensor:
        return self._count_classes(self.y)

    @cached_property
    def _num_true_positives(self) -> Tensor:
        return self._count_classes(self.y, self.pred == self.y)

    @cached_property
    def _is_binary(self) -> Tensor:
        """Whether only the classes 0 and 1 occur, as [graphs, 1, 1]."""
        return (self._num_predicted + self._num_positives)[:, :, 2:].sum((1, 2), keepdim=True) == 0

    @cached_property
    def _class_mask(self) -> Tensor:
        """The classes to evaluate, as [graphs, 1, classes]: class 1 if binary, and else all."""
        return ~self._is_binary | (self.classes == 1)

    def _count_classes(self, class_index: Tensor, mask: Tensor | None = None) -> Tensor:
        """Count the nodes of ``mask`` by graph, group and class."""
        cells = self.groups.cells
        num_classes = len(self.classes)
        num_bins = cells.count * num_classes
        bins = torch.add(class_index, cast(Tensor, cells.index), alpha=num_classes)
        if mask is not None:
            bins = bins.where(mask, num_bins)  # An extra bin, which is discarded.
        counts = torch.bincount(bins, minlength=num_bins + 1)[:num_bins]
        return self.groups.reshape_by_group(counts.view(-1, num_classes)).double()

    def _compute_rates(
        self,
        numerator: Tensor,
        denominator: Tensor,
        class_mask: Tensor,
        rate_name: str,
        label_condition: str,
    ) -> Tensor:
        """Divide the counts for the classes of ``class_mask``, and return 0 for the others.

        A zero denominator raises, with ``rate_name`` and ``label_condition`` in the message.
        """
        undefined = class_mask & (denominator == 0) & (self._group_sizes > 0)
        if undefined.any():
            class_index = int(undefined.nonzero()[0, 2])
            undefined_cells = undefined[:, :, class_index]
            group_indices = undefined_cells.any(0).nonzero()[:, 0].tolist()
            labels = [self.groups.labels[group] for group in group_indices]
            location = self.nodes.format_location(undefined_cells.any(1))
            raise ValueError(
                f"The {rate_name} rate is undefined for {format_list('group', labels)}{location}: "
                "select more nodes, merge small groups, or exclude them with mask= (got no node "
                f"with {label_condition} {int(self.classes[class_index])})"
            )
        return class_mask * numerator / denominator.clamp(min=1)


def read_confusion_counts(
    data: Data | HeteroData,
    pred: Tensor,
    y: Tensor | str | None,
    sens: Sens,
    unknown_group: Any,
    mask: Mask,
    node_type: str | None,
) -> ConfusionCounts:
    """Validate the arguments of a parity metric. ``y`` is None if the metric needs no labels."""
    required_attr = get_attribute_names(sens)[0]  # These metrics need no x.
    nodes = require_single_type(
        select_node_sets(data, node_type, required_attr=required_attr), "pred"
    )
    node_mask = read_mask(nodes, mask)
    groups = read_compared_groups(nodes, sens, unknown_group, node_mask)
    is_grouped = groups.index < groups.count
    pred = read_classes(nodes, "pred", pred, node_mask, is_grouped)
    if y is None:
        labels = pred.new_zeros(()).expand_as(pred)
    else:
        labels = read_classes(nodes, "y", find_labels(nodes, y), node_mask, is_grouped)

    max_class = max(1, int(pred.max()), 0 if y is None else int(labels.max()))
    if max_class < _MAX_DENSE_CLASSES:
        classes = torch.arange(max_class + 1, device=nodes.device)
    else:
        classes = torch.cat([pred.new_tensor([0, 1]), pred, labels]).unique()
        pred = torch.bucketize(pred.contiguous(), classes)
        labels = torch.bucketize(labels.contiguous(), classes)
    return ConfusionCounts(nodes, groups, pred, labels, classes)


def find_labels(nodes: NodeSet, y: Tensor | str) -> Tensor:
    """Return ``y``, or the attribute of that name if it is a string."""
    labels = nodes.store.get(y) if isinstance(y, str) else y
    if labels is None:
        raise ValueError(
            f"The graph has no labels{nodes.format_location()}: set data.{y} to one class per "
            f"node, or pass them as y= (got the attributes {sorted(nodes.store.keys())})"
        )
    return labels


def read_classes(
    nodes: NodeSet, name: str, raw: Any, node_mask: Tensor | None, is_included: Tensor
) -> Tensor:
    """Convert the argument ``name`` to one class index per node.

    ``raw`` has a value for each node, or for each node of ``node_mask``. Outside ``is_included``,
    its values are not validated and the result is 0.
    """
    try:
        # np.array copies, which avoids a warning about the read-only arrays of pandas.
        values = raw.detach() if isinstance(raw, Tensor) else torch.from_numpy(np.array(raw))
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must hold class indices: number the classes from 0, in a tensor (got "
            f"{type(raw).__name__})"
        ) from None
    shape = list(values.shape)
    values = values.to(nodes.device)
    values = values[:, 0] if shape[1:] == [1] else values
    if (
        node_mask is not None
        and values.shape != node_mask.shape
        and values.shape == (node_mask.sum(),)
    ):
        values = values.new_zeros(node_mask.shape).masked_scatter_(node_mask, values)
    if values.shape != is_included.shape:
        raise ValueError(
            f"{name}{nodes.format_location()} must hold one class for each of the "
            f"{nodes.num_nodes} nodes, or for each in mask=: turn scores into classes with "
            f"argmax(-1) (got the shape {shape})"
        )

    values = values.masked_fill(~is_included, 0)
    classes = values.long()
    if (values.is_floating_point() and (classes != values).any()) or classes.min() < 0:
        is_invalid = (classes != values) | (classes < 0)
        remedy = "turn scores into classes, as in logits > 0"
        if name == "y":
            remedy = "renumber the classes, or exclude unlabelled nodes with mask="
        raise ValueError(
            f"{name} must hold classes, as integers from 0: {remedy} (got "
            f"{values[is_invalid][0].item()} at {nodes.locate_nodes(is_invalid)})"
        )
    return classes
