"""Measure the fairness and accuracy of each pipeline to a node classifier, on six graphs.

Rows are appended to a file, so an interrupted run resumes.
"""

import json
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fairlearn.postprocessing import ThresholdOptimizer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from threadpoolctl import threadpool_limits
from torch_geometric.data import Data

from benchmarks import harness, workloads
from benchmarks.corrections import RATES
from benchmarks.harness import print_header, print_row
from pyg_fair_impute import (
    CapDegree,
    FairHops,
    FairQuantiles,
    FeaturePropagation,
    MaskFeatures,
    metrics,
)
from pyg_fair_impute.datasets.splits import create_split_masks
from pyg_fair_impute.evaluation import Classifier, Recipe
from pyg_fair_impute.evaluation.learners import Learner, build_learner
from pyg_fair_impute.evaluation.task import read_task
from pyg_fair_impute.evaluation.training_loop import fit_learner, seed_generators

MAX_EPOCHS = 300
EARLY_STOPPING_EPOCHS = 30
POSITIVE_RATES = np.linspace(0.05, 0.95, 19)


def train_and_score(data, model, seed):
    """Train ``model`` with the protocol shared by all routes, and return its scores.

    That is Adam at 0.01, keeping the epoch with the lowest validation classification loss.
    """
    task = read_task(data, True, "sens", None)
    with seed_generators(seed, task.x.device):
        learner = build_learner(task, Recipe(model))
        learner.learning_rate = 0.01
        learner.weight_decay = 0
        learner.early_stopping_epochs = EARLY_STOPPING_EPOCHS
        learner.compute_validation_score = lambda: (Learner.compute_validation_score(learner)[1], 0)
        return Classifier(learner, fit_learner(learner, MAX_EPOCHS), seed).scores().cpu()


def add_group_column(data):
    """Return a copy of ``data`` with the group as a column of ``x``, for NIFTY to flip."""
    data = data.clone().update({"x": torch.cat([data.x, data.sens[:, None]], 1)})
    del data.missing_mask
    return data


def match_scores(scores, data):
    """Match the groups' score quantiles, with a map fitted on the validation nodes."""
    scored = Data(score=scores, sens=data.sens, num_nodes=len(scores))
    return FairQuantiles(attr="score").fit(scored.subgraph(data.val_mask))(scored).score


def compute_prediction_metrics(data, pred):
    test_mask = data.test_mask
    return {
        "Parity gap": metrics.statistical_parity(data, pred, mask=test_mask),
        "Opportunity gap": metrics.equal_opportunity(data, pred, mask=test_mask),
        "Accuracy": float((pred == data.y)[test_mask].double().mean()),
        "Positive rate": float(pred[test_mask].double().mean()),
    }


def compute_score_metrics(data, scores):
    """Return the test metrics, at the threshold that gives validation nodes their base rate."""

    def predict_at_rate(positive_rate):
        return (scores > scores[data.val_mask].quantile(1 - positive_rate)).long()

    gaps = [
        metrics.statistical_parity(data, predict_at_rate(rate), mask="test_mask")
        for rate in POSITIVE_RATES
    ]
    base_rate = data.y[data.val_mask].float().mean()
    return compute_prediction_metrics(data, predict_at_rate(base_rate)) | {
        "AUC": roc_auc_score(data.y[data.test_mask], scores[data.test_mask]),
        "Worst threshold": max(gaps),
    }


def compare_with_fairlearn(data, scores, seed):
    """Yield the metrics of fairlearn's ``ThresholdOptimizer`` and of matched scores.

    Both are fitted on the validation nodes, and choose the threshold that is most accurate there.
    """
    val_mask = data.val_mask.numpy()
    score_column = scores.double().numpy()[:, None]
    y, sens = data.y.numpy(), data.sens.numpy()
    optimizer = ThresholdOptimizer(
        estimator=LogisticRegression(), predict_method="decision_function"
    )
    optimizer.fit(score_column[val_mask], y[val_mask], sensitive_features=sens[val_mask])
    fairlearn_pred = optimizer.predict(score_column, sensitive_features=sens, random_state=seed)
    yield (
        "GCN, `ThresholdOptimizer`",
        compute_prediction_metrics(data, torch.from_numpy(fairlearn_pred).long()),
    )
    matched_scores = match_scores(scores, data).numpy()
    thresholds = np.unique(matched_scores[val_mask])
    accuracies = ((matched_scores[val_mask, None] > thresholds) == y[val_mask, None]).mean(0)
    best_threshold = thresholds[accuracies.argmax()]
    yield (
        "GCN, matched scores, best cut",
        compute_prediction_metrics(data, torch.tensor(matched_scores > best_threshold).long()),
    )


def evaluate_routes(data, seed, device):
    """Yield each route's name and metrics, for the masked graph ``data``."""
    unconstrained = FeaturePropagation()(data.clone().to(device))
    constrained = FeaturePropagation(epsilon=0, infeasible="closest")(data.clone().to(device))
    quantiles = FairQuantiles()(unconstrained)
    for name, model in ("GCN", "gcn"), ("GraphSAGE", "sage"), ("GAT", "gat"):
        scores = train_and_score(unconstrained, model, seed)
        yield name, compute_score_metrics(data, scores)
        yield f"{name}, matched scores", compute_score_metrics(data, match_scores(scores, data))
        if model == "gcn":
            yield from compare_with_fairlearn(data, scores, seed)
    for name, graph, model in (
        ("NIFTY", add_group_column(unconstrained), "nifty-gcn"),
        ("GCN, ε = 0", constrained, "gcn"),
        ("GCN, `FairQuantiles`, `CapDegree`", CapDegree()(quantiles), "gcn"),
        ("`FairQuantiles`, `FairHops`", FairHops()(quantiles), "sign"),
    ):
        yield name, compute_score_metrics(data, train_and_score(graph, model, seed))
    scores = train_and_score(FairHops()(constrained), "sign", seed)
    yield "ε = 0, `FairHops`", compute_score_metrics(data, scores)
    yield (
        "ε = 0, `FairHops`, matched scores",
        compute_score_metrics(data, match_scores(scores, data)),
    )


@cache
def load_graph(name):
    data = workloads.LABELED[name]()
    return Data(x=data.x, edge_index=data.edge_index, y=data.y, sens=data.sens)


def measure_case(device, case):
    """Return one row per route for ``case``. Its seed determines both the mask and the split."""
    name, rates_label, seed = case
    torch.set_num_threads(1)
    data = MaskFeatures(dict(enumerate(RATES[rates_label])), seed=seed)(load_graph(name))
    data.update(create_split_masks(data.y, np.random.default_rng(seed)))
    key = {"Graph": name, "Missing": rates_label, "Seed": seed}
    with threadpool_limits(1):
        return [
            key | {"Route": route} | route_metrics
            for route, route_metrics in evaluate_routes(data, seed, device)
        ]


def print_report(rows):
    """Print the tables, and return the means by route and graph."""
    cases = rows.drop(columns="Seed").groupby(["Route", "Graph", "Missing"], sort=False).mean()
    by_graph = cases.groupby(["Route", "Graph"], sort=False).mean()
    overall = cases.groupby("Route", sort=False).mean()
    graphs = rows.Graph.unique()

    def format_metric(value):
        return "" if np.isnan(value) else f"{value:.3f}"

    print_header("Means over all cases", "Route", *overall)
    for route, means in overall.iterrows():
        print_row(route, *map(format_metric, means))
    for metric in "Parity gap", "Opportunity gap", "AUC":
        print_header(metric, "Route", *graphs)
        for route in overall.index:
            print_row(route, *map(format_metric, by_graph[metric][route][graphs]))
    print_header("The parity gap at each pair of rates", "Route", "Missing", *graphs)
    for (route, missing), gaps in cases["Parity gap"].unstack("Graph", sort=False).iterrows():
        print_row(route, missing, *map(format_metric, gaps[graphs]))
    return by_graph


def plot_routes(by_graph, path):
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(2, 3, figsize=(11, 6), sharey=True, layout="constrained")
    styles = {
        "GCN": ("o", "0.45"),
        "GraphSAGE": ("s", "0.45"),
        "GAT": ("^", "0.45"),
        "GCN, matched scores": ("o", "C0"),
        "GraphSAGE, matched scores": ("s", "C0"),
        "GAT, matched scores": ("^", "C0"),
        "NIFTY": ("X", "C4"),
        "GCN, ε = 0": ("o", "C2"),
        "GCN, `FairQuantiles`, `CapDegree`": ("D", "C2"),
        "ε = 0, `FairHops`": ("*", "C3"),
        "`FairQuantiles`, `FairHops`": ("*", "C1"),
        "ε = 0, `FairHops`, matched scores": ("*", "C0"),
    }
    rows_by_graph = by_graph.groupby("Graph", sort=False)
    for axes, (name, graph_rows) in zip(panels.flat, rows_by_graph, strict=False):
        for route, (marker, color) in styles.items():
            point = graph_rows.loc[route, name]
            size = 13 if marker == "*" else 7
            label = route.replace("`", "")
            axes.plot(point.AUC, point["Parity gap"], marker, color=color, ms=size, label=label)
        axes.set(title=name)
        axes.grid(color="0.92")
    panels[0, 0].set_ylim(bottom=0)
    figure.supxlabel("AUC (higher is better)")
    figure.supylabel("Parity gap (lower is fairer)")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


def main():
    parser = harness.create_parser(__doc__)
    parser.add_argument("--graphs", nargs="+", default=[*workloads.LABELED])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--out", type=Path, default="results/routes.jsonl")
    args = parser.parse_args()
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.touch()
    rows = [record for line in args.out.read_text().splitlines() for record in json.loads(line)]
    completed_cases = {(record["Graph"], record["Missing"], record["Seed"]) for record in rows}
    cases = [
        case for case in product(args.graphs, RATES, args.seeds) if case not in completed_cases
    ]
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool, args.out.open("a") as file:
        for case_rows in pool.map(partial(measure_case, args.device), cases):
            print(json.dumps(case_rows), file=file, flush=True)
            rows += case_rows
    plot_routes(print_report(pd.DataFrame(rows)), args.out.with_suffix(".png"))


if __name__ == "__main__":
    main()
