"""Measure each correction's effect on leakage, error and two models' fairness, on six graphs."""

import argparse
from itertools import product

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from benchmarks import workloads
from benchmarks.harness import print_header, print_row
from pyg_fair_impute import FeaturePropagation, MaskFeatures, metrics

RATES = {"50/50": (0.5, 0.5), "20/80": (0.2, 0.8), "80/20": (0.8, 0.2)}
CORRECTIONS = {
    "No ε": {},
    '`"once"`': {"epsilon": 0, "projection": "once"},
    '`"observed"`': {"epsilon": "observed"},
    "ε = 0": {"epsilon": 0},
}
# A parity gap on German's 500 held-out nodes is mostly sampling noise, so it gets more seeds.
SMALL_GRAPH_NODE_LIMIT = 5000
SMALL_GRAPH_REPEATS = 4


def compute_model_metrics(name, model, x, y, sens, seed):
    """Return the model's parity gap at the base-rate threshold and AUC, on a held-out half."""
    train_index, test_index = train_test_split(
        np.arange(len(x)), test_size=0.5, stratify=y, random_state=seed
    )
    scores = model.fit(x[train_index], y[train_index]).decision_function(x[test_index])
    positive = scores > np.quantile(scores, 1 - y[train_index].mean())
    gap = abs(positive[sens[test_index] == 1].mean() - positive[sens[test_index] == 0].mean())
    return {f"{name} gap": gap, f"{name} AUC": roc_auc_score(y[test_index], scores)}


def compute_metrics(truth, masked, filled, seed):
    """Return the metrics of one imputation, by column heading."""
    x = filled.x.numpy()
    missing_mask = masked.missing_mask.numpy()
    masked_x = masked.x.numpy()
    std = truth.x.numpy().std(0)
    out_of_range = (x < np.nanmin(masked_x, 0)) | (x > np.nanmax(masked_x, 0))
    task = x, truth.y.numpy(), truth.sens.numpy(), seed
    trees = HistGradientBoostingClassifier(early_stopping=False, random_state=seed)
    linear = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    return {
        "Leak": metrics.group_leakage(filled, seed),
        "Error": np.sqrt(np.mean(((x - truth.x.numpy()) / std)[missing_mask] ** 2)),
        **compute_model_metrics("Trees'", trees, *task),
        **compute_model_metrics("Linear", linear, *task),
        "Out of range": out_of_range[missing_mask].mean(),
        "Risk": metrics.discrimination_risk(filled),
    }


def measure_corrections(graphs, corrections, seeds):
    """Return the metrics' means over seeds, for each graph, pair of rates and correction."""
    rows = []
    for name in graphs:
        truth = workloads.LABELED[name]()
        repeat_count = SMALL_GRAPH_REPEATS if truth.num_nodes < SMALL_GRAPH_NODE_LIMIT else 1
        graph_seeds = [seed + 1000 * repeat for seed in seeds for repeat in range(repeat_count)]
        for (label, rates), seed in product(RATES.items(), graph_seeds):
            masked = MaskFeatures(dict(enumerate(rates)), seed=seed)(truth)
            for correction, options in corrections.items():
                filled = FeaturePropagation(fill_value=0, infeasible="closest", **options)(masked)
                key = {"Graph": name, "Missing": label, "Correction": correction}
                rows.append(key | compute_metrics(truth, masked, filled, seed))
    return pd.DataFrame(rows).groupby(["Graph", "Missing", "Correction"], sort=False).mean()


def print_report(cases):
    overall = cases.groupby("Correction", sort=False).mean()
    print_header("Means over all cases", "Correction", *overall)
    for correction, means in overall.iterrows():
        print_row(correction, *(f"{value:.3f}" for value in means))
    metric_names = cases.columns[:-2]
    print_header(f"Each case, as {' / '.join(overall.index)}", "Graph", "Missing", *metric_names)
    for case, case_rows in cases.groupby(["Graph", "Missing"], sort=False):
        digits = {name: 3 if "gap" in name else 2 for name in metric_names}
        cells = [
            " / ".join(f"{value:.{digits[name]}f}".removeprefix("0") for value in case_rows[name])
            for name in metric_names
        ]
        print_row(*case, *cells)

    uncorrected, corrected = (cases.xs(name, level="Correction") for name in ("No ε", "ε = 0"))
    print_header("At ε = 0", "Metric", "Value")
    print_row("Largest rise of the leak", f"{(corrected.Leak - uncorrected.Leak).max():+.3f}")
    gap_ratio = corrected["Trees' gap"] / uncorrected["Trees' gap"]
    print_row(
        "Trees' gap over that with no ε: of the means",
        f"{corrected[metric_names[2]].mean() / uncorrected[metric_names[2]].mean():.2f}",
    )
    print_row("The same, in the worst case", f"{gap_ratio.max():.2f} {gap_ratio.idxmax()}")
    print_row("Cases over a half", f"{(gap_ratio > 0.5).sum()} of {len(gap_ratio)}")
    auc_loss = 100 * (uncorrected["Trees' AUC"] - corrected["Trees' AUC"])
    print_row("Points of the trees' AUC lost", f"{auc_loss.min():.1f} to {auc_loss.max():.1f}")
    print_row("Largest risk", f"{corrected.Risk.max():.1e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", nargs="+", choices=workloads.LABELED, default=workloads.LABELED)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    args = parser.parse_args()
    # On tables of this size, the trees' threads mostly wait for each other.
    with threadpool_limits(1):
        print_report(measure_corrections(args.graphs, CORRECTIONS, args.seeds))
