"""Measure whether aligning the groups' covariances before ranking reduces group leakage.

Each group keeps the values that matching gave it. The alignment only permutes them among nodes.
"""

import argparse

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm, rankdata
from sklearn.ensemble import HistGradientBoostingClassifier
from threadpoolctl import threadpool_limits
from torch_geometric.data import Data

from benchmarks import workloads
from benchmarks.corrections import compute_model_metrics
from benchmarks.harness import print_header, print_row
from pyg_fair_impute import FairQuantiles, FeaturePropagation, MaskFeatures, metrics


def compute_matrix_power(matrix, exponent):
    """Return a symmetric ``matrix`` to the power ``exponent``, with eigenvalues clipped at 1e-3."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors * eigenvalues.clip(min=1e-3) ** exponent @ eigenvectors.T


def align_covariances(z, group_masks):
    """Give each group the pooled covariance, by the linear map that moves ``z`` least."""
    z = z / z.std(0).clip(min=1e-12)
    pooled_covariance = np.cov(z.T)
    result = np.empty_like(z)
    for group_mask in group_masks:
        covariance = np.cov(z[group_mask].T)
        root = compute_matrix_power(covariance, 0.5)
        inverse_root = compute_matrix_power(covariance, -0.5)
        result[group_mask] = (
            (z[group_mask] - z[group_mask].mean(0))
            @ inverse_root
            @ compute_matrix_power(root @ pooled_covariance @ root, 0.5)
            @ inverse_root
        )
    return result


def compute_normal_scores(x):
    return norm.ppf(rankdata(x, axis=0) / (len(x) + 1))


def reorder_values(x, keys, free_mask, group_masks):
    """Permute each group's ``free_mask`` entries in each column into the order of ``keys``."""
    x = x.copy()
    for group_mask in group_masks:
        for column in range(x.shape[1]):
            free_rows = np.flatnonzero(group_mask & free_mask[:, column])
            x[free_rows[keys[free_rows, column].argsort()], column] = np.sort(x[free_rows, column])
    return x


def iter_designs(estimate, matched, free_mask, group_masks):
    """Yield the name and the filled matrix of each variant of joint matching."""
    yield "One by one", matched
    yield (
        "Covariances",
        reorder_values(matched, align_covariances(estimate, group_masks), free_mask, group_masks),
    )
    yield (
        "Of the ranks",
        reorder_values(
            matched,
            align_covariances(compute_normal_scores(estimate), group_masks),
            free_mask,
            group_masks,
        ),
    )
    for _ in range(5):
        matched = reorder_values(
            matched, align_covariances(matched, group_masks), free_mask, group_masks
        )
    yield "Five rounds, after matching", matched


def measure_designs(name, seed):
    """Yield a row of metrics for each route and design, on the graph ``name``."""
    truth = workloads.LABELED[name]()
    masked = MaskFeatures(0.5, seed=seed)(truth)
    sens = truth.sens.numpy()
    estimate = FeaturePropagation()(masked)
    missing_mask = masked.missing_mask.numpy()
    routes = {
        "ε = 0": (FeaturePropagation(epsilon=0, infeasible="closest")(masked), missing_mask),
        "FairQuantiles": (FairQuantiles()(estimate), np.ones_like(missing_mask)),
    }
    for route, (matched, free_mask) in routes.items():
        matrices = estimate.x.double().numpy(), matched.x.double().numpy()
        for design, x in iter_designs(*matrices, free_mask, [sens == 0, sens == 1]):
            trees = HistGradientBoostingClassifier(early_stopping=False, random_state=seed)
            leakage = metrics.group_leakage(Data(x=torch.from_numpy(x), sens=truth.sens), seed)
            model_metrics = compute_model_metrics("Trees'", trees, x, truth.y.numpy(), sens, seed)
            yield {"Route": route, "Design": design, "Graph": name, "Leak": leakage} | model_metrics


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    seeds = parser.parse_args().seeds
    with threadpool_limits(1):
        cases = [(name, seed) for name in workloads.LABELED for seed in seeds]
        rows = pd.DataFrame([record for case in cases for record in measure_designs(*case)])
    metric_names = list(rows.columns[3:])
    print_header(
        "The leak on each graph, then means", "Route", "Design", *workloads.LABELED, *metric_names
    )
    for key, design_rows in rows.groupby(["Route", "Design"], sort=False):
        means = (
            *design_rows.groupby("Graph", sort=False).Leak.mean(),
            *design_rows[metric_names].mean(),
        )
        print_row(*key, *(f"{value:.3f}" for value in means))
