"""Group fairness metrics of a classifier's predictions."""

from typing import Any

from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_fair_impute.data import Sens
from pyg_fair_impute.metrics.rates import read_confusion_counts
from pyg_fair_impute.metrics.selection import Mask


def statistical_parity(
    data: Data | HeteroData,
    pred: Tensor,
    *,
    sens: Sens = "sens",
    unknown_group: Any = None,
    mask: Mask = None,
    node_type: str | None = None,
) -> float:
    """Return the largest difference between two groups in the fraction predicted positive.

    With more than two classes, it is that of the worst class.

    Args:
        data: A graph with groups. For a ``Batch``, the result is that of its worst graph.
        pred: The predicted class, from 0, of each node or of each node in ``mask``.
        sens: The attribute with the groups, or a tuple of attributes for their intersections.
        unknown_group: A value of ``sens`` that means "in no group". Such nodes are excluded.
        mask: The nodes to include, as a boolean tensor or the name of an attribute.
        node_type: The type that ``pred`` is for, where several in a ``HeteroData`` have groups.

    Raises:
        ValueError: If a graph has fewer than two groups, or ``pred`` holds scores.

    Example:
        >>> data = Data(sens=torch.tensor([0, 0, 1, 1]))
        >>> statistical_parity(data, torch.tensor([1, 1, 0, 1]))
        0.5
    """
    counts = read_confusion_counts(data, pred, None, sens, unknown_group, mask, node_type)
    return counts.compute_max_gap(counts.compute_selection_rates())


def equal_opportunity(
    data: Data | HeteroData,
    pred: Tensor,
    *,
    y: Tensor | str = "y",
    sens: Sens = "sens",
    unknown_group: Any = None,
    mask: Mask = None,
    node_type: str | None = None,
) -> float:
    """Return the largest difference between two groups in true-positive rate.

    Class 1 is the positive one. If the selected nodes have a class other than 0 and 1, the result
    is that of the worst class among their labels.

    Args:
        data: A graph with groups. For a ``Batch``, the result is that of its worst graph.
        pred: The predicted class, from 0, of each node or of each node in ``mask``.
        y: The true classes, as a tensor or the name of an attribute.
        sens: The attribute with the groups, or a tuple of attributes for their intersections.
        unknown_group: A value of ``sens`` that means "in no group". Such nodes are excluded.
        mask: The nodes to include, as a boolean tensor or the name of an attribute.
        node_type: The type that ``pred`` is for, where several in a ``HeteroData`` have groups.

    Raises:
        ValueError: If a graph has fewer than two groups, a group has no node of an evaluated
            class, or ``pred`` holds scores.

    Example:
        >>> data = Data(sens=torch.tensor([0, 0, 1, 1]), y=torch.tensor([0, 1, 0, 1]))
        >>> equal_opportunity(data, torch.tensor([1, 1, 0, 1]))
        0.0
    """
    counts = read_confusion_counts(data, pred, y, sens, unknown_group, mask, node_type)
    return counts.compute_max_gap(counts.compute_true_positive_rates())


def equalized_odds(
    data: Data | HeteroData,
    pred: Tensor,
    *,
    y: Tensor | str = "y",
    sens: Sens = "sens",
    unknown_group: Any = None,
    mask: Mask = None,
    node_type: str | None = None,
) -> float:
    """Return the larger of the gaps between groups in true-positive and in false-positive rate.

    With more than two classes, it is that of the worst class against the rest.

    Args:
        data: A graph with groups. For a ``Batch``, the result is that of its worst graph.
        pred: The predicted class, from 0, of each node or of each node in ``mask``.
        y: The true classes, as a tensor or the name of an attribute.
        sens: The attribute with the groups, or a tuple of attributes for their intersections.
        unknown_group: A value of ``sens`` that means "in no group". Such nodes are excluded.
        mask: The nodes to include, as a boolean tensor or the name of an attribute.
        node_type: The type that ``pred`` is for, where several in a ``HeteroData`` have groups.

    Raises:
        ValueError: If a graph has fewer than two groups, a group has no positive or no negative
            label, or ``pred`` holds scores.

    Example:
        >>> data = Data(sens=torch.tensor([0, 0, 1, 1]), y=torch.tensor([0, 1, 0, 1]))
        >>> equalized_odds(data, torch.tensor([1, 1, 0, 1]))
        1.0
    """
    counts = read_confusion_counts(data, pred, y, sens, unknown_group, mask, node_type)
    true_positive_gap = counts.compute_max_gap(counts.compute_true_positive_rates())
    false_positive_gap = counts.compute_max_gap(counts.compute_false_positive_rates())
    return max(true_positive_gap, false_positive_gap)
