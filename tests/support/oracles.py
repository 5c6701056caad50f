"""Independent reference solutions: dense float64 linear algebra, and a general QP solver."""

from itertools import combinations

import numpy as np
import torch
from scipy.sparse.csgraph import connected_components
from scipy.stats import norm


def to_dense_adjacency(data):
    """Return the symmetric [N, N] adjacency matrix of ``data`` as a NumPy array."""
    node_count = data.num_nodes
    row, col = data.edge_index.cpu().numpy()
    adjacency = np.zeros((node_count, node_count))
    if data.get("edge_weight") is None:
        adjacency[row, col] = 1
    else:
        np.add.at(adjacency, (row, col), data.edge_weight.detach().cpu().double().numpy())
    return np.maximum(adjacency, adjacency.T)


def to_column_array(data):
    """Return ``data.x`` as a float64 NumPy array of shape [F, N]."""
    return data.x.detach().cpu().double().numpy().reshape(data.num_nodes, -1).T


def build_objective(adjacency, column, normalization="rw", beta=0.0):
    """Return ``(H, b, free)``: the imputer minimizes ``½ xᵀHx − bᵀx`` over the free entries."""
    known = ~np.isnan(column)
    degree = adjacency.sum(1)
    _, component = connected_components(adjacency > 0, directed=False)
    unreachable = ~np.isin(component, component[known])
    hessian = np.diag(degree) - adjacency
    node_weight = degree
    unreachable_weight = degree[degree > 0].mean() if degree.any() else 1.0
    if normalization == "sym":
        scale = np.where(degree > 0, degree, 1) ** -0.5
        hessian = scale[:, None] * hessian * scale
        node_weight = degree > 0
        unreachable_weight = 1.0
    hessian[unreachable] = hessian[:, unreachable] = 0
    penalty = unreachable_weight * unreachable + (
        known * node_weight * (1 - beta) / beta if beta else 0
    )
    target = np.where(known, column, column[known].mean())
    free = ~known | (degree > 0) if beta else ~known
    return hessian + np.diag(penalty), penalty * target, free


def _minimize_quadratic(hessian, linear, free, column):
    x = column.copy()
    coupling = hessian[np.ix_(free, ~free)]
    x[free] = np.linalg.solve(hessian[np.ix_(free, free)], linear[free] - coupling @ x[~free])
    return x


def solve_fixed_point(data, normalization="rw", beta=0.0):
    """Return the exact limit of propagation, or of regularization if ``beta`` is positive."""
    adjacency = to_dense_adjacency(data)
    solutions = [
        _minimize_quadratic(*build_objective(adjacency, column, normalization, beta), column)
        for column in to_column_array(data)
    ]
    return torch.from_numpy(np.stack(solutions, 1))


def impute_global_mean(data):
    x = to_column_array(data).T
    return torch.from_numpy(np.where(np.isnan(x), np.nanmean(x, 0), x))


def impute_neighbor_mean(data):
    x = to_column_array(data).T
    adjacency = to_dense_adjacency(data)
    weight = adjacency @ ~np.isnan(x)
    mean = adjacency @ np.nan_to_num(x) / np.where(weight > 0, weight, 1)
    return torch.from_numpy(
        np.where(np.isnan(x) & (weight > 0), mean, impute_global_mean(data).numpy())
    )


def build_averaging_matrix(sens):
    """Return the [groups, N] matrix whose rows each average over one group."""
    sens = np.asarray(sens)
    members = np.unique(sens)[:, None] == sens
    return members / members.sum(1, keepdims=True)


def compute_risk(x, sens):
    """Return each column's largest group mean minus its smallest."""
    means = build_averaging_matrix(sens.cpu()) @ x.detach().cpu().double().numpy()
    return torch.from_numpy(np.ptp(means, axis=0))


def compute_observed_epsilon(x, sens, test_count=1):
    """Return each column's largest known gap plus two standard errors, corrected by Bonferroni.

    ``test_count`` is the number of comparisons for each pair of groups.
    """
    limits, sens = [], np.asarray(sens)
    for column in x.detach().cpu().double().numpy().T:
        moments = []
        for group in np.unique(sens):
            values = column[sens == group]
            if len(known := values[~np.isnan(values)]):
                moments.append((known.mean(), known.var() * (1 / len(known) - 1 / len(values))))
        pairs = list(combinations(moments, 2))
        factor = norm.isf(norm.sf(2) / max(len(pairs), 1) / test_count)
        pair_limits = [abs(a[0] - b[0]) + factor * np.sqrt(a[1] + b[1]) for a, b in pairs]
        limits.append(max(pair_limits, default=0))
    return torch.tensor(limits, dtype=torch.float64)


def solve_projection_qp(start, free, averages, epsilon, metric=None, bounds=None):
    """Return the column nearest to ``start`` in the norm of ``metric`` with a risk of at most ε.

    Only the ``free`` entries change. The result is None if the problem is infeasible.
    """
    import cvxpy as cp

    delta, min_mean = cp.Variable(int(free.sum())), cp.Variable()
    means = averages @ start + averages[:, free] @ delta
    constraints = (
        [means >= min_mean, means <= min_mean + epsilon] if epsilon else [means == min_mean]
    )
    if bounds is not None:
        low, high = bounds
        constraints += [start[free] + delta >= low] if np.isfinite(low) else []
        constraints += [start[free] + delta <= high] if np.isfinite(high) else []
    scaled = delta if metric is None else np.linalg.cholesky(metric[np.ix_(free, free)]).T @ delta
    problem = cp.Problem(cp.Minimize(cp.sum_squares(scaled)), constraints)
    problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    if delta.value is None:
        return None
    x = start.copy()
    x[free] += delta.value
    return x


def solve_fair_fixed_point(data, epsilon, normalization="rw", beta=0.0, projection="once"):
    """Return ``fixed_point`` projected onto the ε constraint, in the norm of ``projection``."""
    adjacency = to_dense_adjacency(data)
    averages = build_averaging_matrix(data.sens.cpu())
    solutions = []
    for column in to_column_array(data):
        hessian, linear, free = build_objective(adjacency, column, normalization, beta)
        metric = hessian if projection == "each_step" else None
        start = _minimize_quadratic(hessian, linear, free, column)
        solutions.append(solve_projection_qp(start, free, averages, epsilon, metric))
    return torch.from_numpy(np.stack(solutions, 1))


def assert_within_tol(x, exact, tol=1e-3):
    """Assert that each column's RMS error is at most ``tol`` of its range, plus rounding error."""
    rounding = max(torch.finfo(x.dtype).eps, 1e-13) * exact.abs().amax(0)
    error = (x.detach().cpu().double() - exact).square().mean(0).sqrt()
    max_error = tol * (exact.amax(0) - exact.amin(0)) + rounding
    assert (error <= max_error).all(), f"errors {error.tolist()} exceed {max_error.tolist()}"
