"""Slow reference implementations of the imputers that mix columns: one column at a time."""

import numpy as np
import torch
from scipy.sparse import csr_array, diags_array
from scipy.sparse.csgraph import dijkstra
from scipy.sparse.linalg import spsolve

from tests.support.oracles import to_column_array, to_dense_adjacency


def _count_hops(adjacency, known):
    """Return each node's hop distance to the nearest ``known`` node."""
    return dijkstra(adjacency > 0, indices=known.nonzero()[0], unweighted=True, min_only=True)


def _solve_harmonic(weights, values, free):
    """Return ``values`` with each free entry the weighted mean of all, by a direct solve."""
    values = values.copy()
    if free.any():
        transition = diags_array(1 / weights[free].sum(1)) @ weights[free]
        system_matrix = diags_array(np.ones(free.sum())) - transition[:, free]
        values[free] = spsolve(system_matrix.tocsc(), transition[:, ~free] @ values[~free])
    return values


def _standardize_columns(data):
    """Return the z-scores (0 where missing), the known mask, and each column's mean and std."""
    x = to_column_array(data).T
    mean = np.nanmean(x, 0)
    varies = np.nanmax(x, 0) > np.nanmin(x, 0)
    std = np.nanstd(x, 0) * varies
    return np.nan_to_num((x - mean) / np.where(varies, std, np.inf)), ~np.isnan(x), mean, std


def impute_by_confidence(data, alpha=0.9, beta=1.0):
    adjacency = csr_array(to_dense_adjacency(data))
    estimate, known, mean, std = _standardize_columns(data)
    confidence = np.zeros_like(estimate)
    for index in range(estimate.shape[1]):
        hops = _count_hops(adjacency, known[:, index])
        confidence[:, index] = alpha**hops
        weights = adjacency.tocoo(copy=True)
        finite_hops = np.nan_to_num(hops, posinf=0)
        weights.data *= alpha ** (finite_hops[weights.col] - finite_hops[weights.row])
        free = (hops > 0) & np.isfinite(hops)
        estimate[:, index] = _solve_harmonic(weights.tocsr(), estimate[:, index], free)
    z = (estimate - estimate.mean(0)) / np.where(std > 0, estimate.std(0), 1)
    correlation = z.T @ z / len(z)
    np.fill_diagonal(correlation, 0)
    estimate += beta * (1 - confidence) * ((confidence * z) @ correlation) * estimate.std(0)
    return torch.from_numpy(mean + std * estimate)


def _compute_neighborhood_predictors(adjacency, z, known):
    """Return the seven predictors of each entry from its one- and two-hop neighborhoods."""
    degree = adjacency.sum(1)
    inverse_degree = diags_array(1 / np.where(degree > 0, degree, 1))
    one_hop_weights = adjacency @ inverse_degree
    two_hop_weights = one_hop_weights @ one_hop_weights
    two_hop_weights = two_hop_weights - diags_array(two_hop_weights.diagonal())

    def sum_known_neighbors(weights, edge_weights):
        mean_weight = inverse_degree @ (adjacency * edge_weights).sum(1)
        mean_weight = np.where(degree > 0, mean_weight, 1)[:, None]
        return weights @ z / mean_weight, weights @ known / mean_weight, mean_weight

    direct_sum, direct_count, _ = sum_known_neighbors(adjacency, adjacency)
    two_hop_sum, two_hop_count, _ = sum_known_neighbors(two_hop_weights, one_hop_weights)
    one_hop_sum, one_hop_count, mean_weight = sum_known_neighbors(one_hop_weights, one_hop_weights)
    weak_prior_mean = two_hop_sum / (two_hop_count + 0.01)
    strong_prior_mean = two_hop_sum / (two_hop_count + 1)
    return [
        (one_hop_sum + 0.1 * weak_prior_mean) / (one_hop_count + 0.1),
        (one_hop_sum + 4 * strong_prior_mean) / (one_hop_count + 4),
        one_hop_sum / (one_hop_count + 2),
        one_hop_sum * mean_weight,
        (direct_sum + 0.5 * weak_prior_mean) / (direct_count + 0.5),
        weak_prior_mean,
        strong_prior_mean,
    ]


def _fit_shrunk_ridge(design, target, prior):
    """Return ridge coefficients, shrunk toward ``prior`` unless they beat a fit to noise."""
    regularized_gram = design.T @ design + 10 * np.eye(len(prior))
    prior_residual = target - design @ prior
    step = np.linalg.solve(regularized_gram, design.T @ prior_residual)
    penalized_loss = ((prior_residual - design @ step) ** 2).sum() + 10 * step @ step
    degrees_of_freedom = np.trace(np.linalg.solve(regularized_gram, design.T @ design))
    null_gain = degrees_of_freedom * penalized_loss / max(len(design) - degrees_of_freedom, 1)
    gain = max(prior_residual @ prior_residual - penalized_loss, 1e-12)
    return prior + step * max(0, 1 - 4 * null_gain / gain)


def _stack_predictors(z, known, predictors, prior_shrinkage=0):
    """Return each column's ridge prediction from ``predictors``, with a pooled fit as prior."""
    design = np.stack(predictors, 2)
    prior = np.eye(len(predictors))[0] / (1 + prior_shrinkage * (design[known, 0] ** 2).sum())
    pooled = _fit_shrunk_ridge(design[known], z[known], prior)
    predictions = []
    for index, rows in enumerate(known.T):
        coefficients = _fit_shrunk_ridge(design[rows, index], z[rows, index], pooled)
        predictions.append(design[:, index] @ coefficients)
    return np.stack(predictions, 1)


def predict_loo_ridge(target, others, penalty, known):
    """Return leave-one-out ridge predictions, with a separate fit for every node and column.

    A column is not predicted from the incomplete columns that have the same missing mask.
    """
    result = np.zeros_like(target)
    for index, column in enumerate(target.T):
        same_mask = (known == known[:, index, None]).all(0) & ~known.all(0)
        design = np.hstack([np.delete(target, [index, *np.flatnonzero(same_mask)], 1), others])
        gram = design.T @ design + penalty * np.eye(design.shape[1])
        # One system for each node, without that node's row.
        gram = gram - design[:, None] * design[:, :, None]
        cross = design.T @ column - design * column[:, None]
        coefficients = np.linalg.solve(gram, cross[:, :, None])[:, :, 0]
        result[:, index] = (coefficients * design).sum(1)
    return result


def impute_by_regression(data):
    adjacency = to_dense_adjacency(data)
    result, known, mean, std = _standardize_columns(data)
    np.fill_diagonal(adjacency, 0)
    adjacency = csr_array(adjacency)
    z = result[:, std > 0]
    known = known[:, std > 0]
    if z.size:
        predictors = _compute_neighborhood_predictors(adjacency, z, known * 1.0)
        estimate = _stack_predictors(z, known, predictors, prior_shrinkage=1 / 3)
        for index in range(z.shape[1]):
            hops = _count_hops(adjacency, known[:, index])
            free = (hops > 2) & np.isfinite(hops)
            estimate[:, index] = _solve_harmonic(adjacency, estimate[:, index], free)
        residual = (z - estimate) * known
        scale = np.sqrt((residual**2).sum(0) / known.sum(0) + 1e-6)
        predicted_residual = (
            predict_loo_ridge(residual / scale, estimate, 4 * z.shape[1], known) * scale
        )
        low = z.min(0)
        high = z.max(0)
        estimate = _stack_predictors(z, known, [estimate, predicted_residual]).clip(low, high)
        quadratic_term = (estimate - low) * (high - estimate) / (high - low)
        cubic_term = quadratic_term * 2 * (2 * estimate - low - high) / (high - low)
        result[:, std > 0] = np.where(
            known,
            z,
            _stack_predictors(z, known, [estimate, quadratic_term, cubic_term]).clip(low, high),
        )
    return torch.from_numpy(mean + std * result)
