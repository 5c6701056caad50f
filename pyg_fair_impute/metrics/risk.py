"""Discrimination risk: the largest difference between two groups' means of a column."""

from typing import Any, Literal, overload

from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_fair_impute.core import Groups
from pyg_fair_impute.data import Features, NodeSet, Sens, read_features
from pyg_fair_impute.data.categories import decode_categories
from pyg_fair_impute.metrics.selection import (
    Mask,
    read_compared_groups,
    require_single_type,
    select_node_sets,
)


@overload
def discrimination_risk(
    data: Data | HeteroData,
    per_feature: Literal[False] = ...,
    *,
    sens: Sens = ...,
    unknown_group: Any = ...,
    mask: Mask = ...,
    node_type: str | None = ...,
    attr: str = ...,
) -> float: ...
@overload
def discrimination_risk(
    data: Data | HeteroData,
    per_feature: Literal[True],
    *,
    sens: Sens = ...,
    unknown_group: Any = ...,
    mask: Mask = ...,
    node_type: str | None = ...,
    attr: str = ...,
) -> Tensor: ...
def discrimination_risk(
    data: Data | HeteroData,
    per_feature: bool = False,
    *,
    sens: Sens = "sens",
    unknown_group: Any = None,
    mask: Mask = None,
    node_type: str | None = None,
    attr: str = "x",
) -> float | Tensor:
    """Return the largest difference between two group means, over the columns of ``x``.

    This is the metric that ``epsilon`` bounds. It is in the column's units, and is computed in
    float64. For a ``Batch``, it is that of its worst graph. For a categorical column it is the
    largest gap in any category's frequency.

    Args:
        data: A graph with ``x`` and groups.
        per_feature: Return one value for each column. A one-hot block's columns all get the
            block's.
        sens: The attribute with the groups, or a tuple of attributes for their intersections.
        unknown_group: A value of ``sens`` that means "in no group". Such nodes are excluded.
        mask: The nodes to include, as a boolean tensor or the name of an attribute.
        node_type: The node type to measure in a ``HeteroData``. By default, the worst of those
            that have the groups.
        attr: The node attribute to measure, instead of ``x``.

    Returns:
        A float, or with ``per_feature`` a float64 tensor of shape [F].

    Raises:
        ValueError: If a graph has fewer than two groups, or an included value is not finite.

    Example:
        >>> data = Data(x=torch.tensor([[0.0], [2.0], [4.0]]), sens=torch.tensor([0, 0, 1]))
        >>> discrimination_risk(data)
        3.0
    """

    def compute_column_risks(nodes: NodeSet) -> Tensor:
        features = read_features(nodes)
        require_columns(features)
        groups = read_compared_groups(nodes, sens, unknown_group, mask)
        risks = groups.compute_gap(compute_finite_means(features, groups)).amax(0)
        for feature in decode_categories(features, features.x, skip=groups.index == groups.count):
            risks[feature.columns] = feature.compute_gaps(groups).max()
        return risks

    node_sets = select_node_sets(data, node_type, sens, attr)
    if per_feature:
        return compute_column_risks(require_single_type(node_sets, "A per-column result"))
    return max(float(compute_column_risks(nodes).max()) for nodes in node_sets)


def compute_finite_means(features: Features, groups: Groups) -> Tensor:
    """Compute the group means of ``x``. Raise if a node in a group has a NaN or an infinity."""
    means = groups.compute_means(features.x.detach())
    if not means.isfinite().all():
        skip = (groups.index == groups.count)[:, None].expand_as(features.x).contiguous()
        features.require_finite(groups.cells.summarize(features.x.detach(), skip), skip)
    return means


def require_columns(features: Features) -> None:
    if not features.num_columns:
        raise ValueError(
            f"The metric is undefined for an x with no columns{features.nodes.format_location()}: "
            f"give it at least one (got the shape {list(features.x.shape)})"
        )
