"""The contraction coefficient α of Theorem 2."""

from typing import Any, Literal, overload

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_fair_impute.core import Groups
from pyg_fair_impute.data import NodeSet, Sens, read_features
from pyg_fair_impute.linalg import iter_column_blocks
from pyg_fair_impute.methods.diffusion.averaging import Averaging, Diffusion
from pyg_fair_impute.metrics.aggregators import (
    MeanAggregator,
    read_averaging,
    require_aggregator,
)
from pyg_fair_impute.metrics.risk import require_columns
from pyg_fair_impute.metrics.selection import (
    Mask,
    read_two_groups,
    require_single_type,
    select_node_sets,
)


@overload
def contraction_coefficient(
    data: Data | HeteroData,
    imputer: MeanAggregator,
    per_feature: Literal[False] = ...,
    *,
    sens: Sens | None = ...,
    unknown_group: Any = ...,
    mask: Mask = ...,
    node_type: str | None = ...,
    attr: str | None = ...,
) -> float: ...
@overload
def contraction_coefficient(
    data: Data | HeteroData,
    imputer: MeanAggregator,
    per_feature: Literal[True],
    *,
    sens: Sens | None = ...,
    unknown_group: Any = ...,
    mask: Mask = ...,
    node_type: str | None = ...,
    attr: str | None = ...,
) -> Tensor: ...
@torch.no_grad()
def contraction_coefficient(
    data: Data | HeteroData,
    imputer: MeanAggregator,
    per_feature: bool = False,
    *,
    sens: Sens | None = None,
    unknown_group: Any = None,
    mask: Mask = None,
    node_type: str | None = None,
    attr: str | None = None,
) -> float | Tensor:
    """Return α, the fraction of the gap between two groups that one step of the imputer keeps.

    With T the imputer's averaging weights and B equal to 1 on missing entries and β on known ones,
    α = |1 − mean over q in Q of B_q T(q, R) − mean over r in R of B_r T(r, Q)|. It is near 1 when
    little is missing or few edges join the groups. It depends on which entries are missing and
    not on the values, so it is the same before and after imputing. For a ``Batch``, the result is
    that of its worst graph.

    Args:
        data: A graph with ``x`` and exactly two groups.
        imputer: A ``GlobalMean``, ``NeighborMean``, ``FeaturePropagation`` or
            ``GraphRegularization``. Its ``epsilon`` is ignored.
        per_feature: Return one value for each column, instead of the maximum.
        sens: The attribute with the groups. By default, the imputer's.
        unknown_group: A value of ``sens`` that means "in no group". By default, the imputer's.
        mask: The nodes that make up the groups. The others still propagate their values.
        node_type: The node type to measure in a ``HeteroData``. By default, the worst of those
            that have the groups.
        attr: The node attribute to measure. By default, the imputer's.

    Returns:
        A float in [0, 1], or with ``per_feature`` a float64 tensor of shape [F].

    Raises:
        ValueError: For another imputer, or a graph that does not have exactly two groups.

    Example:
        >>> from pyg_fair_impute import FeaturePropagation
        >>> data = Data(
        ...     x=torch.tensor([[1.0], [torch.nan], [0.0]]),
        ...     edge_index=torch.tensor([[0, 1], [1, 2]]),
        ...     sens=torch.tensor([0, 1, 1]),
        ... )
        >>> contraction_coefficient(data, FeaturePropagation())
        0.75
    """
    require_aggregator(imputer)
    group_attribute = imputer.sens if sens is None else sens
    unknown_label = imputer.unknown_group if unknown_group is None else unknown_group

    def compute_column_alphas(nodes: NodeSet) -> Tensor:
        features = read_features(nodes)
        require_columns(features)
        groups = read_two_groups(nodes, group_attribute, unknown_label, mask)
        averaging = read_averaging(features, imputer)
        return compute_signed_contraction(averaging, groups, features.missing).abs().amax(0)

    node_sets = select_node_sets(data, node_type, group_attribute, attr or imputer.attr)
    if per_feature:
        return compute_column_alphas(require_single_type(node_sets, "A per-column result"))
    return max(float(compute_column_alphas(nodes).max()) for nodes in node_sets)


def compute_signed_contraction(averaging: Averaging, groups: Groups, missing: Tensor) -> Tensor:
    """Compute the factor a, whose magnitude is α, as [graphs, F].

    ``groups`` must be numbered 0 and 1, which are Q and R in the formula for α.
    """
    in_q, in_r = ((groups.index == group)[:, None] for group in (0, 1))
    sizes = groups.graphs.spread(groups.sizes).double()
    inverse_group_size = in_q / sizes[:, :1] + in_r / sizes[:, 1:]
    all_grouped = bool((in_q | in_r).all())

    def compute_cross_group_weight(missing: Tensor) -> Tensor:
        """Compute each node's averaging weight on the other group, over its own group's size."""
        weight_on_r = averaging.compute_average(in_r.double(), missing)
        if all_grouped:
            weight_on_q = 1 - weight_on_r
        else:
            weight_on_q = averaging.compute_average(in_q.double(), missing)
        return inverse_group_size * torch.where(in_q, weight_on_r, weight_on_q)

    # Diffusion's weights do not depend on the missing mask, so all columns share them.
    shared_weight = (
        compute_cross_group_weight(missing) if isinstance(averaging, Diffusion) else None
    )
    total_weight = inverse_group_size.new_empty(groups.graphs.count, missing.size(1))
    for columns in iter_column_blocks(len(missing), missing.size(1), missing.device):
        block = missing[:, columns]
        weight = compute_cross_group_weight(block) if shared_weight is None else shared_weight
        total_weight[:, columns] = groups.graphs.sum(
            averaging.compute_damping(block, torch.float64).mul_(weight)
        )
    return (1 - total_weight).clamp(-1, 1)
