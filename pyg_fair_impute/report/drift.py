"""Drift detection: whether a fitted transform's ε holds on new nodes, up to sampling error."""

from statistics import NormalDist

import torch
from torch import Tensor

from pyg_fair_impute.data.sens import GROUP_LABELS, GROUP_SIZES
from pyg_fair_impute.names import to_builtin_label
from pyg_fair_impute.pipeline.read import MEAN_DEGREE
from pyg_fair_impute.report.subject import AuditSubject

# In standard errors, for one pair of groups. More pairs or categories get a Bonferroni correction.
Z_THRESHOLD = 3


def check_drift(subject: AuditSubject, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the standard error of each column's gap, and whether ε holds within the threshold.

    Both have shape [F]. The nodes of the fit were a sample too, so their error is included.
    """
    groups = subject.groups
    state = subject.features.nodes.state
    sizes = groups.sizes[0, :, None]
    means = groups.compute_means(x)[0]
    centered = x - groups.cells.spread(groups.reshape_by_cell(means[None]))
    sum_squares = groups.reshape_by_group(groups.cells.sum(centered.square_()))[0]
    # A small group may have no variance at all, so the pooled variance is a lower bound.
    variance = (sum_squares / (sizes - 1).clamp(min=1)).maximum(sum_squares.sum(0) / sizes.sum())
    size_by_label = dict(
        zip(state.get_value(GROUP_LABELS) or (), state.get_value(GROUP_SIZES) or (), strict=True)
    )
    fitted_sizes = x.new_tensor(
        [size_by_label.get(to_builtin_label(label), torch.inf) for label in groups.labels]
    )
    mean_variance = variance * (1 / sizes + 1 / fitted_sizes.double()[:, None])
    # These are [groups, groups, F]: one value for each ordered pair of groups.
    standard_errors = (mean_variance + mean_variance[:, None]).sqrt()
    gaps = means - means[:, None]

    normal = NormalDist()
    num_pairs = groups.count * (groups.count - 1) / 2
    significance = normal.cdf(-Z_THRESHOLD) / num_pairs
    z_critical = torch.full_like(means[0], -normal.inv_cdf(significance))
    for feature in subject.shared_estimate.estimate.problem.categories:
        num_tests = feature.count if feature.count > 2 else 1
        z_critical[feature.columns] = -normal.inv_cdf(significance / num_tests)
    max_gap = subject.epsilon.limits[0] + subject.features.rounding * means.abs().amax(0)
    worst_pair = gaps.flatten(0, 1).argmax(0, keepdim=True)
    is_met = (gaps <= max_gap + z_critical * standard_errors).flatten(0, 1).all(0)
    return standard_errors.flatten(0, 1).gather(0, worst_pair)[0], is_met


def compute_mean_degrees(subject: AuditSubject) -> tuple[float, float] | None:
    """Return the mean degree of the audited nodes and of the fit's, if the imputer reads edges."""
    edges = subject.shared_estimate.estimate.problem.edges
    if edges is None:
        return None
    fitted_degree = subject.features.nodes.state.get_value(MEAN_DEGREE)
    if not fitted_degree:
        return None
    is_grouped = subject.groups.index < subject.groups.count
    return float(edges.num_edges[is_grouped].double().mean()), fitted_degree
