"""Theorem 1: how well two groups can be distinguished by their features."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_fair_impute.data import Sens, read_features
from pyg_fair_impute.metrics.risk import compute_finite_means, require_columns
from pyg_fair_impute.metrics.selection import Mask, read_two_groups, select_single_graph

# A correlation matrix with a smaller eigenvalue has an inverse that is mostly rounding error.
_MIN_CORRELATION_EIGENVALUE = 1e-10


class TotalVariationBounds(NamedTuple):
    """Bounds on the total variation distance between two groups' features.

    Attributes:
        lower: Holds for any distributions with the groups' means and covariances.
        upper: Holds for Gaussians with them. It is 1 where a covariance is singular.
    """

    lower: float
    upper: float


@torch.no_grad()
def total_variation_bounds(
    data: Data | HeteroData,
    *,
    sens: Sens = "sens",
    unknown_group: Any = None,
    mask: Mask = None,
    node_type: str | None = None,
    attr: str = "x",
) -> TotalVariationBounds:
    """Return Theorem 1's bounds on the total variation distance between two groups' features.

    With δ the difference of the group means, and λmax the largest eigenvalue of either group's
    covariance, the distance is at least ‖δ‖² / (‖δ‖² + 4 λmax). For Gaussian groups it is at
    most √(1 − exp(−k)), where 2k = log(det Σ_R / det Σ_Q) − F + tr(Σ_R⁻¹ Σ_Q) + ‖δ‖² / λmin(Σ_R),
    with Q and R in the order that gives the smaller bound. Only the upper bound carries over to
    the predictions of a model, and only of one that reads no other node's features.

    A small lower bound is therefore no certificate of fairness. The upper bound is 1 where a
    covariance is singular, as with one-hot columns.

    Args:
        data: One graph, with a filled ``x`` and exactly two groups.
        sens: The attribute with the groups, or a tuple of attributes for their intersections.
        unknown_group: A value of ``sens`` that means "in no group". Such nodes are excluded.
        mask: The nodes to include, as a boolean tensor or the name of an attribute.
        node_type: The node type to use, if several in a ``HeteroData`` have the groups.
        attr: The node attribute to measure, instead of ``x``.

    Example:
        >>> data = Data(x=torch.tensor([0.0, 2.0, 2.0, 4.0]), sens=torch.tensor([0, 0, 1, 1]))
        >>> [round(bound, 3) for bound in total_variation_bounds(data)]
        [0.5, 0.93]
    """
    nodes = select_single_graph(data, node_type, sens, attr, "A bound")
    features = read_features(nodes)
    require_columns(features)
    groups = read_two_groups(nodes, sens, unknown_group, mask)
    means = compute_finite_means(features, groups)[0]
    squared_gap = float((means[0] - means[1]).square().sum())
    samples = [features.x[groups.index == group] - means[group] for group in (0, 1)]
    max_variance = max(map(_compute_max_variance, samples))
    lower = squared_gap / (squared_gap + 4 * max_variance) if squared_gap else 0.0
    # With no more rows than columns, a covariance is singular.
    if min(map(len, samples)) <= features.num_columns:
        return TotalVariationBounds(lower, 1.0)
    cov_q, cov_r = (centered.T @ centered / len(centered) for centered in samples)
    if _is_singular(cov_q) or _is_singular(cov_r):
        return TotalVariationBounds(lower, 1.0)
    divergence = min(
        _compute_kl_bound(cov_q, cov_r, squared_gap), _compute_kl_bound(cov_r, cov_q, squared_gap)
    )
    return TotalVariationBounds(lower, math.sqrt(-math.expm1(-max(divergence, 0.0))))


def _compute_max_variance(centered: Tensor) -> float:
    """Return the largest eigenvalue of the covariance of the rows of ``centered``.

    The divisor is the row count, so that the lower bound holds for the empirical distribution.
    """
    # XᵀX and XXᵀ have the same largest eigenvalue, so form the smaller one.
    tall = centered if len(centered) >= centered.size(1) else centered.T
    return float(torch.linalg.eigvalsh(tall.T @ tall)[-1]) / len(centered)


def _is_singular(covariance: Tensor) -> bool:
    # Test the correlation matrix, since columns of very different scale are not a singularity.
    scale = covariance.diagonal().sqrt()
    if not scale.all():
        return True
    correlation = covariance / scale / scale[:, None]
    return float(torch.linalg.eigvalsh(correlation)[0]) < _MIN_CORRELATION_EIGENVALUE


def _compute_kl_bound(cov_q: Tensor, cov_r: Tensor, squared_gap: float) -> float:
    """Return an upper bound on KL(Q ‖ R), for Gaussians with these covariances."""
    cholesky_q = torch.linalg.cholesky(cov_q)
    cholesky_r = torch.linalg.cholesky(cov_r)
    precision = torch.cholesky_inverse(cholesky_r)
    log_det_ratio = 2 * (cholesky_r.diagonal() / cholesky_q.diagonal()).log().sum()
    mean_term = squared_gap * torch.linalg.eigvalsh(precision)[-1]
    return float(log_det_ratio - len(cov_q) + (precision * cov_q).sum() + mean_term) / 2
