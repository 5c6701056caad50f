"""Fit with ε = 0 on 70% of the nodes, and measure fairness and speed on the other 30%."""

import argparse
import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import IterativeImputer
from threadpoolctl import threadpool_limits
from torch_geometric.utils import k_hop_subgraph

import pyg_fair_impute
from benchmarks import peers, real_tables, workloads
from benchmarks.harness import format_ms, format_ratio, print_header, print_row, time_interleaved
from pyg_fair_impute import MaskFeatures, to_frame
from pyg_fair_impute.sklearn import FairImputer

GRAPHS = list(workloads.LABELED)[1:]
RATES = {"50/50": 0.5, "70/30": {0: 0.7, 1: 0.3}}
NEW_NODE_FRACTION = 0.3
BATCH_COUNT = 20
REQUEST_COUNT = 30
# The baseline keeps ten forests for each column, which exhaust memory with more rows.
MAX_FIT_ROWS = 1000


def sample_new_nodes(data, seed):
    """Return a mask of the nodes that are held out of the fit."""
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(data.num_nodes, generator=generator) < NEW_NODE_FRACTION


def fill_in_batches(fitted, data, new_mask):
    """Fill the new nodes in batches, each added to the training graph to preserve its density."""
    x = torch.empty_like(data.x)
    node_batch = torch.arange(data.num_nodes) % BATCH_COUNT
    for batch_index in range(BATCH_COUNT):
        present_mask = ~new_mask | (node_batch == batch_index)
        x[present_mask] = fitted(data.subgraph(present_mask)).x
    return x[new_mask]


def fill_without_edges(fitted, data, new_mask):
    request = data.subgraph(new_mask)
    request.edge_index = request.edge_index[:, :0]
    return fitted(request).x


SERVING_MODES = {
    "few at a time": fill_in_batches,
    "all at once": lambda fitted, data, new_mask: fitted(data).x[new_mask],
    "among themselves": lambda fitted, data, new_mask: fitted(data.subgraph(new_mask)).x,
    "with no edges": fill_without_edges,
}


def compute_standardized_gaps(x, sens, fitted_sizes):
    """Return each column's gap between the group means, in standard errors."""
    group_values = [x[sens == group].double() for group in (0, 1)]
    values_and_sizes = zip(group_values, fitted_sizes, strict=True)
    variance = sum(
        values.var(0) * (1 / len(values) + 1 / size) for values, size in values_and_sizes
    )
    gaps = (group_values[0].mean(0) - group_values[1].mean(0)).abs()
    return (gaps / variance.sqrt()).nan_to_num()


def compute_parity_gap(trees, x, sens, base_rate):
    scores = trees.decision_function(x)
    positive = scores > np.quantile(scores, 1 - base_rate)
    return abs(positive[sens == 0].mean() - positive[sens == 1].mean())


def compute_metrics(imputer_class, truth, rate, seed):
    """Return a frame with one row of metrics for each serving mode."""
    data = workloads.mask_graph(truth, rate, seed=seed)
    new_mask = sample_new_nodes(truth, seed)
    train_data = data.subgraph(~new_mask)
    y = truth.y[~new_mask].numpy()
    sens = data.sens[new_mask]
    imputers = imputer_class(), imputer_class(epsilon=0, infeasible="closest")
    fitted_imputers = [imputer.fit(train_data) for imputer in imputers]
    filled = [fitted(train_data).x for fitted in fitted_imputers]
    trees = [HistGradientBoostingClassifier(random_state=seed).fit(x, y) for x in filled]
    group_sizes = train_data.sens.bincount()
    # A column with too few missing entries cannot reach ε = 0 in the fit either.
    train_gaps = compute_standardized_gaps(imputers[1](train_data).x, train_data.sens, group_sizes)
    feasible = train_gaps < 0.01

    def compute_rmse(x):
        residual = (x - truth.x[new_mask]) / truth.x.std(0)
        return residual[data.missing_mask[new_mask]].square().mean().sqrt()

    single_call_rmse = compute_rmse(imputers[1](data).x[new_mask])
    metrics_by_mode = {}
    for mode, serve in SERVING_MODES.items():
        unconstrained, constrained = (serve(fitted, data, new_mask) for fitted in fitted_imputers)
        gaps = compute_standardized_gaps(constrained, sens, group_sizes)[feasible]
        metrics_by_mode[mode] = {
            "Trees' gap, no ε": compute_parity_gap(trees[0], unconstrained, sens.numpy(), y.mean()),
            "Trees' gap": compute_parity_gap(trees[1], constrained, sens.numpy(), y.mean()),
            "Largest gap in standard errors": float(gaps.max()),
            "Fraction over three": float((gaps > 3).float().mean()),
            "Error over that of one call": float(compute_rmse(constrained) / single_call_rmse),
        }
    return pd.DataFrame(metrics_by_mode).T


def report_fairness(imputer_class, seeds):
    cases = {}
    for name in GRAPHS:
        truth = workloads.LABELED[name]()
        for (label, rate), seed in product(RATES.items(), seeds):
            cases[name, label, seed] = compute_metrics(imputer_class, truth, rate, seed)
    table = pd.concat(cases, names=["Graph", "Missing", "Seed", "Mode"])
    for mode in SERVING_MODES:
        means_by_graph = table.xs(mode, level="Mode").groupby("Graph", sort=False).mean()
        means_by_graph.loc["Mean"] = means_by_graph.mean()
        print_header(f"New nodes served {mode}", "Graph", *means_by_graph)
        for name, means in means_by_graph.iterrows():
            print_row(name, *(f"{value:.3f}" for value in means))


def report_node_latency(imputer_class):
    print_header("One node with its neighbours", "Graph", "Nodes", "PyG ms", "Ours ms", "Speed-up")
    for name in GRAPHS:
        data = workloads.mask_graph(workloads.LABELED[name](), 0.5)
        new_mask = sample_new_nodes(data, 0)
        fitted = imputer_class(epsilon=0, infeasible="closest").fit(data.subgraph(~new_mask))
        measurements = []
        for node in new_mask.nonzero()[:REQUEST_COUNT]:
            neighborhood = k_hop_subgraph(node, 1, data.edge_index, num_nodes=data.num_nodes)[0]
            request = data.subgraph(neighborhood)
            calls = peers.prepare_pyg(request), partial(fitted, request)
            measurements.append([len(neighborhood), *time_interleaved(*calls, seconds_each=0.1)])
        median_size = np.median(measurements, 0)[0]
        pyg_ms, our_ms = np.mean(measurements, 0)[1:]
        print_row(
            name,
            f"{median_size:.0f}",
            format_ms(pyg_ms),
            format_ms(our_ms),
            format_ratio(pyg_ms / our_ms),
        )


def report_row_latency():
    print_header("One row", "Table", "IterativeImputer ms", "FairImputer ms", "Speed-up")
    for name in "Penguins", "Titanic", "Adult":
        data = MaskFeatures(0.2, seed=0)(real_tables.read_table(name))
        new_mask = sample_new_nodes(data, 0).numpy()
        table = to_frame(data).assign(group=np.arange(len(new_mask)) % 2)
        is_categorical = real_tables.find_categorical_columns(data)
        x = data.x.numpy() + real_tables.CODE_OFFSET * is_categorical
        x = np.where(is_categorical, x, (x - np.nanmean(x, 0)) / np.nanstd(x, 0))
        # Threads only slow a forest down on one row.
        baseline = IterativeImputer(real_tables.Forest(jobs=1), tol=0, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            baseline.fit(x[~new_mask][:MAX_FIT_ROWS])
        fair_imputer = (
            FairImputer("group").set_output(transform="pandas").fit(table[~new_mask][:MAX_FIT_ROWS])
        )
        timings = []
        for row_index in np.flatnonzero(new_mask)[:REQUEST_COUNT]:
            calls = (
                partial(baseline.transform, x[[row_index]]),
                partial(fair_imputer.transform, table.iloc[[row_index]]),
            )
            timings.append(time_interleaved(*calls, seconds_each=0.1))
        baseline_ms, our_ms = np.mean(timings, 0)
        print_row(
            name, format_ms(baseline_ms), format_ms(our_ms), format_ratio(baseline_ms / our_ms)
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--imputer", default="FeaturePropagation")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--parts", nargs="+", default=["fairness", "node", "row"])
    args = parser.parse_args()
    imputer_class = getattr(pyg_fair_impute, args.imputer)
    if "fairness" in args.parts:
        with threadpool_limits(1):
            report_fairness(imputer_class, args.seeds)
    if "node" in args.parts:
        report_node_latency(imputer_class)
    if "row" in args.parts:
        report_row_latency()
