"""Measure matching where a mean over graphs hides harm, in one call and fitted."""

import argparse
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits
from torch_geometric.data import Data

from benchmarks import workloads
from benchmarks.harness import print_header, print_row
from pyg_fair_impute import FeaturePropagation, RegressionPropagation, metrics

ROW_COUNT = 3000
MAX_ERROR_RATIO = 1.5
# No gap of these columns reaches it.
NONBINDING_EPSILON = 1e9


def sample_dates(latent, rng):
    """An end date 1 to 14 days after its start."""
    start = np.round(400 * latent)
    x = np.stack([start, start + rng.integers(1, 15, len(start))], 1)
    return x, np.array([0, 0.2]), None


def sample_heights(latent, rng):
    """Children's heights, missing mostly for the youngest."""
    age = np.clip(8 + 4 * latent, 0, 18)
    height = 50 + 32 * np.sqrt(age) + rng.normal(0, 5, len(age))
    rates = np.stack([np.zeros(len(age)), np.where(age < 4, 0.7, 0.05)], 1)
    return np.stack([age, height], 1), rates, None


def sample_cliques(latent, rng):
    """Cliques of ten nodes, each with a value of its own."""
    clique = latent.argsort().argsort() // 10
    x = 100 * clique[:, None] / clique.max() + rng.normal(size=(len(clique), 1))
    return x, 0.25, np.stack(np.nonzero(clique[:, None] == clique))


def sample_counts(latent, rng):
    return rng.poisson(np.exp(latent)[:, None], (len(latent), 4)), 0.3, None


def sample_binary(latent, rng):
    return latent[:, None] + rng.normal(size=(len(latent), 6)) > 0, 0.3, None


def sample_rare_flags(latent, rng):
    """Three flags that about 1% have, beside a complete score."""
    noisy = latent[:, None] + rng.normal(size=(len(latent), 4))
    return np.c_[noisy[:, 0], noisy[:, 1:] > 3.3], np.array([0, 0.3, 0.3, 0.3]), None


def sample_skewed(latent, rng):
    return np.exp(latent[:, None] + rng.normal(0, 0.5, (len(latent), 3))), 0.3, None


def sample_graph(sample_columns, row_count, group_effect, rng):
    """Return a complete graph and its masked copy, whose groups differ by ``group_effect``."""
    sens = rng.integers(0, 2, row_count)
    x, rates, edges = sample_columns(rng.normal(size=row_count) + group_effect * (sens - 0.5), rng)
    return mask_graph(x, sens, rates, edges, rng)


def sample_defendants(group_effect, rng):
    """Return rows of the Recidivism table with no edges, and with race shuffled for no effect."""
    table = workloads.LABELED["Recidivism"]()
    rows = rng.choice(table.num_nodes, ROW_COUNT, replace=False)
    sens = table.sens.numpy()[rows]
    sens = sens if group_effect else rng.permutation(sens)
    return mask_graph(table.x.numpy()[rows], sens, 0.3, None, rng)


def mask_graph(x, sens, rates, edges, rng):
    x, sens = torch.tensor(x, dtype=torch.float64), torch.tensor(sens)
    missing = torch.tensor(rng.random(x.shape) < rates)
    edge_index = None if edges is None else torch.tensor(edges)
    masked = Data(x=x.masked_fill(missing, torch.nan), sens=sens, edge_index=edge_index)
    return Data(x=x, sens=sens), masked


CASES = {
    "Dates": partial(sample_graph, sample_dates, ROW_COUNT),
    "Heights": partial(sample_graph, sample_heights, ROW_COUNT),
    "Cliques": partial(sample_graph, sample_cliques, ROW_COUNT),
    "Counts": partial(sample_graph, sample_counts, ROW_COUNT),
    "0/1": partial(sample_graph, sample_binary, ROW_COUNT),
    "Rare flags": partial(sample_graph, sample_rare_flags, ROW_COUNT),
    "Skewed": partial(sample_graph, sample_skewed, ROW_COUNT),
    "Dates, 100 rows": partial(sample_graph, sample_dates, 100),
    "Defendants": sample_defendants,
}


def fill_graph(mode, epsilon, train, masked):
    """Fill ``masked``, in one call or by a fit on ``train``."""
    imputer_class = RegressionPropagation if masked.edge_index is None else FeaturePropagation
    if isinstance(epsilon, float):
        epsilon = [epsilon if is_open else np.inf for is_open in masked.x.isnan().any(0).tolist()]
    imputer = imputer_class(epsilon=epsilon, infeasible="closest")
    return (imputer if mode == "call" else imputer.fit(train))(masked)


def compute_error(filled, truth, masked):
    residuals = (filled.x - truth.x) / truth.x.std(0)
    return float(residuals[masked.x.isnan()].square().mean().sqrt())


def measure_errors(sample, mode, seed):
    """Return the errors over that with no ε, where the groups are random."""
    rng = np.random.default_rng(seed)
    (_, train), (truth, masked) = sample(0.0, rng), sample(0.0, rng)
    baseline, nonbinding, observed = (
        compute_error(fill_graph(mode, epsilon, train, masked), truth, masked)
        for epsilon in (None, NONBINDING_EPSILON, "observed")
    )
    return {"nonbinding": nonbinding / baseline, "observed": observed / baseline}


def measure_leaks(sample, mode, seed):
    """Return the leaks over the larger of the complete data's and no ε's, where groups differ."""
    rng = np.random.default_rng(seed)
    (_, train), (truth, masked) = sample(0.4, rng), sample(0.4, rng)
    baseline, observed, zero = (
        metrics.group_leakage(fill_graph(mode, epsilon, train, masked), seed)
        for epsilon in (None, "observed", 0.0)
    )
    baseline = max(baseline, metrics.group_leakage(truth, seed))
    return {"observed": observed - baseline, "zero": zero - baseline}


def print_report(cases, seeds, leak_seed_count):
    print_header(
        "Matching on hard columns",
        "Case",
        "Mode",
        "Error ratio, ε not binding: mean / worst",
        f'Seeds within {MAX_ERROR_RATIO}× at `"observed"`',
        'Added leak at `"observed"`: mean / worst',
        "At ε = 0",
    )
    for name, mode in product(cases, ("call", "fit")):
        errors = pd.DataFrame(measure_errors(CASES[name], mode, seed) for seed in seeds)
        leak_seeds = seeds[:leak_seed_count]
        leaks = pd.DataFrame(measure_leaks(CASES[name], mode, seed) for seed in leak_seeds)
        print_row(
            name,
            mode,
            f"{errors.nonbinding.mean():.2f} / {errors.nonbinding.max():.2f}",
            f"{(errors.observed <= MAX_ERROR_RATIO).sum()} of {len(errors)}",
            *(f"{leaks[column].mean():+.3f} / {leaks[column].max():+.3f}" for column in leaks),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(20))
    parser.add_argument("--leak-seed-count", type=int, default=5)
    args = parser.parse_args()
    with threadpool_limits(1):
        print_report(args.cases, args.seeds, args.leak_seed_count)
