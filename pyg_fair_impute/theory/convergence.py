"""Theorems 3 and 4: how fast the fair iteration reaches the constrained minimizer."""

from typing import Literal, overload

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_fair_impute.data import read_features
from pyg_fair_impute.linalg import iter_column_blocks
from pyg_fair_impute.methods.diffusion.averaging import Diffusion
from pyg_fair_impute.metrics.aggregators import read_direct_edges
from pyg_fair_impute.metrics.risk import require_columns
from pyg_fair_impute.metrics.selection import select_single_graph
from pyg_fair_impute.theory.lanczos import compute_largest_eigenvalues
from pyg_fair_impute.transforms.feature_propagation import FeaturePropagation
from pyg_fair_impute.transforms.graph_regularization import GraphRegularization

IterativeImputer = FeaturePropagation | GraphRegularization


@overload
def convergence_rate(
    data: Data | HeteroData,
    imputer: IterativeImputer,
    per_feature: Literal[False] = ...,
    *,
    node_type: str | None = ...,
) -> float: ...
@overload
def convergence_rate(
    data: Data | HeteroData,
    imputer: IterativeImputer,
    per_feature: Literal[True],
    *,
    node_type: str | None = ...,
) -> Tensor: ...
@torch.no_grad()
def convergence_rate(
    data: Data | HeteroData,
    imputer: IterativeImputer,
    per_feature: bool = False,
    *,
    node_type: str | None = None,
) -> float | Tensor:
    """Return an upper bound on the factor by which each iteration multiplies the error.

    It is ‖B^½ P B^½‖₂, with P = D^-½ A D^-½ and B equal to 1 on missing entries and β on known
    ones. For ``FeaturePropagation`` that is Theorem 3's 1 − λmin(H), and for
    ``GraphRegularization`` it is the corrected Theorem 4. It holds without ``epsilon``, and with
    ``projection="each_step"``. The error is ‖B^-½ (x − x*)‖ over the free entries under
    ``"sym"``, and ‖D^½ B^-½ (x − x*)‖ under ``"rw"``.

    The rate is 1, which guarantees no convergence, for a column in which some connected component
    has no known value. The iterations are those that ``num_iterations`` counts. The default solver
    does not run them, and is much faster.

    Args:
        data: One graph with missing entries. It needs no groups.
        imputer: A ``FeaturePropagation`` or ``GraphRegularization``.
        per_feature: Return one rate for each column, instead of the largest.
        node_type: The node type to use, if several in a ``HeteroData`` have ``x``.

    Returns:
        A float in [0, 1], or with ``per_feature`` a float64 tensor of shape [F]; within 1e-7.

    Example:
        >>> from pyg_fair_impute import FeaturePropagation
        >>> data = Data(
        ...     x=torch.tensor([0.0, torch.nan, torch.nan, 3.0]),
        ...     edge_index=torch.tensor([[0, 1, 2], [1, 2, 3]]),
        ... )
        >>> round(convergence_rate(data, FeaturePropagation()), 6)
        0.5
    """
    if not isinstance(imputer, IterativeImputer):
        raise ValueError(
            "Only an imputer that iterates has a rate: pass a FeaturePropagation or "
            f"GraphRegularization (got {imputer!r})"
        )
    nodes = select_single_graph(data, node_type, None, imputer.attr, "A rate")
    features = read_features(nodes)
    require_columns(features)
    diffusion = Diffusion(read_direct_edges(nodes, imputer), imputer.smoothing)

    missing = features.missing
    if (missing == missing[:, :1]).all():  # Columns with the same mask have the same rate.
        missing = missing[:, :1]
    blocks = iter_column_blocks(len(missing), missing.size(1), nodes.device)
    rates = torch.cat([_compute_step_norms(diffusion, missing[:, columns]) for columns in blocks])
    rates = rates.clamp(0, 1).expand(features.num_columns).contiguous()
    return rates if per_feature else float(rates.max())


def _compute_step_norms(diffusion: Diffusion, missing: Tensor) -> Tensor:
    """Return ‖B^½ P B^½‖₂ for each column of ``missing``.

    The norm of a symmetric, non-negative matrix is its largest eigenvalue.
    """
    adjacency = diffusion.adjacency
    scale = (diffusion.compute_damping(missing, torch.float64) * adjacency.inverse_degree).sqrt()
    norms = compute_largest_eigenvalues(lambda x: (adjacency @ (scale * x)).mul_(scale), scale > 0)
    # A missing entry on an isolated node is a component with no known value.
    return norms.masked_fill((missing & ~diffusion.has_edge).any(0), 1)
