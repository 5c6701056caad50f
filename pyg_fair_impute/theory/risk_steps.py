"""Theorem 2: the discrimination risk at each step of an imputer, between its bounds."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_fair_impute.core import Groups
from pyg_fair_impute.data import Features, read_features
from pyg_fair_impute.data.checks import check_integer
from pyg_fair_impute.linalg import iter_column_blocks
from pyg_fair_impute.methods.diffusion.averaging import Averaging, Diffusion
from pyg_fair_impute.metrics.aggregators import (
    MeanAggregator,
    read_averaging,
    require_aggregator,
    require_known_values,
)
from pyg_fair_impute.metrics.contraction import compute_signed_contraction
from pyg_fair_impute.metrics.reconstruction import read_like_x, require_finite_entries
from pyg_fair_impute.metrics.risk import require_columns
from pyg_fair_impute.metrics.selection import Mask, read_two_groups, select_single_graph

# The default of PyG's FeaturePropagation.
_DEFAULT_NUM_STEPS = 40


@dataclass(frozen=True, eq=False)
class RiskBounds:
    """The terms of Theorem 2, in float64. Row t of a [steps + 1, F] tensor is after t steps.

    Each step obeys ``|gap[t + 1] - factor * gap[t] - drift[t]| <= 2 * spread[t]``, and so
    ``lower <= risk <= upper``.

    Attributes:
        factor: [F]. The signed contraction coefficient a.
        gap: The mean of the group with the smaller label, minus that of the other.
        spread: σ, the largest distance of a node from its group's mean. For a node in no group,
            the farther of the two means is used.
        drift: d, the change in the gap from resetting known entries towards their values. Zero
            unless β > 0.
        lower: The lower bound on the risk.
        upper: The upper bound on the risk.
    """

    factor: Tensor
    gap: Tensor
    spread: Tensor
    drift: Tensor
    lower: Tensor
    upper: Tensor

    @property
    def alpha(self) -> Tensor:
        """The contraction coefficient α, of shape [F]."""
        return self.factor.abs()

    @property
    def risk(self) -> Tensor:
        """The discrimination risk of each column after each step."""
        return self.gap.abs()


@torch.no_grad()
def risk_bounds(
    data: Data | HeteroData,
    imputer: MeanAggregator,
    num_steps: int | None = None,
    *,
    start: Tensor | None = None,
    mask: Mask = None,
    node_type: str | None = None,
) -> RiskBounds:
    """Iterate the imputer's unconstrained step, and bound each column's risk after each step.

    The risk R after t steps obeys |R_t − αᵗ R₀| ≤ Σ_{j<t} α^(t−1−j) (2σ_j + |d_j|). This is
    Theorem 2, corrected: σ can grow, so its value at each step is used. Under
    ``normalization="sym"`` every term refers to D^-½ x, not x.

    σ is a maximum over nodes, so on real data the bounds are wide. Values stay within the range of
    the starting values. ``GlobalMean`` leaves exactly α times the gap between the known means.

    Args:
        data: One graph, with missing entries and exactly two groups.
        imputer: A ``GlobalMean``, ``NeighborMean``, ``FeaturePropagation`` or
            ``GraphRegularization``. Its ``sens`` defines the groups. Its ``epsilon`` and ``bounds``
            are ignored.
        num_steps: By default 1 for the two mean imputers; else ``num_iterations``, or 40.
        start: In the shape of ``x``, the values that the missing entries start from. By default
            zero, as with ``num_iterations``.
        mask: The nodes that make up the groups. The others still propagate their values.
        node_type: The node type to use, if several in a ``HeteroData`` have the groups.

    Example:
        >>> from pyg_fair_impute import FeaturePropagation
        >>> data = Data(
        ...     x=torch.tensor([1.0, torch.nan, 0.0]),
        ...     edge_index=torch.tensor([[0, 1], [1, 2]]),
        ...     sens=torch.tensor([0, 1, 1]),
        ... )
        >>> bounds = risk_bounds(data, FeaturePropagation(), num_steps=2)
        >>> bounds.risk[:, 0].tolist(), bounds.upper[:, 0].tolist()
        ([1.0, 0.75, 0.75], [1.0, 0.75, 1.0625])
    """
    require_aggregator(imputer)
    nodes = select_single_graph(data, node_type, imputer.sens, imputer.attr, "A bound")
    features = read_features(nodes)
    require_columns(features)
    if features.categorical_spans:
        column_name = features.format_span(features.categorical_spans[0])
        raise ValueError(
            "The theorems are about means, which a categorical column is not filled with: apply "
            f"OneHot, and delete data.categorical (got {column_name})"
        )
    require_known_values(features, "drop the column")
    groups = read_two_groups(nodes, imputer.sens, imputer.unknown_group, mask)
    averaging = read_averaging(features, imputer)
    if num_steps is None:
        num_steps = getattr(imputer, "num_iterations", 1)
    num_steps = check_integer(
        "num_steps", _DEFAULT_NUM_STEPS if num_steps is None else num_steps, 0
    )

    start_values = 0 if start is None else _read_start(features, start)
    initial_x = features.x.where(~features.missing, start_values)
    blocks = []
    for columns in iter_column_blocks(nodes.num_nodes, features.num_columns, nodes.device):
        missing = features.missing[:, columns]
        x = initial_x[:, columns].double()
        if isinstance(averaging, Diffusion) and getattr(imputer, "normalization", "") == "sym":
            x = x / averaging.sqrt_degree
        blocks.append(_compute_step_terms(averaging, groups, x, missing, num_steps))
    gap, spread, drift = torch.cat(blocks, dim=2)

    factor = compute_signed_contraction(averaging, groups, features.missing)[0]
    alpha = factor.abs()
    center = gap.abs()
    radius = torch.zeros_like(gap)
    for step in range(num_steps):
        center[step + 1] = alpha * center[step]
        radius[step + 1] = alpha * radius[step] + 2 * spread[step] + drift[step].abs()
    return RiskBounds(factor, gap, spread, drift, (center - radius).clamp(min=0), center + radius)


def _read_start(features: Features, start: Tensor) -> Tensor:
    """Return ``start`` in the shape of ``x``, after checking it on the missing entries."""
    values = read_like_x(features, start, "start")
    require_finite_entries(
        features, values, "start", features.missing, "give each missing entry a number"
    )
    return values


def _compute_step_terms(
    averaging: Averaging, groups: Groups, start: Tensor, missing: Tensor, num_steps: int
) -> Tensor:
    """Return the gap, the spread and the drift at each step, as [3, num_steps + 1, columns]."""
    damping = averaging.compute_damping(missing, torch.float64)
    x = start
    terms = []
    for step in range(num_steps + 1):
        # The three cells are Q, R and the nodes in no group.
        statistics = groups.cells.summarize(x)
        mean_q, mean_r, _ = statistics.mean
        above = statistics.high - torch.stack([mean_q, mean_r, torch.minimum(mean_q, mean_r)])
        below = torch.stack([mean_q, mean_r, torch.maximum(mean_q, mean_r)]) - statistics.low
        spread = torch.maximum(above, below).amax(0)
        group_drift = groups.compute_means((1 - damping) * (start - x))[0]
        terms.append(torch.stack([mean_q - mean_r, spread, group_drift[0] - group_drift[1]]))
        if step < num_steps:
            x = averaging.apply_step(x, start, missing, damping)
    return torch.stack(terms, dim=1)
