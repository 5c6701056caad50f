"""Compare ``TreePropagation`` with baselines, on five tables at 20% missing and graphs at 40%.

miceforest is included if it is installed. All methods get the same masks, and no groups.
"""

import argparse
import math
import time
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, geometric_mean

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.impute import IterativeImputer

import pyg_fair_impute as fair
from benchmarks import workloads
from benchmarks.harness import print_header, print_row
from benchmarks.memory import measure_peak_bytes

FILES = {
    "Penguins": "tables/penguins.csv",
    "Titanic": "tables/titanic.csv",
    "Adult": "tables/adult.csv",
    "German": "german/raw/german.csv",
    "Credit": "credit/raw/credit.csv",
}
# Small tables are masked several times, since one mask's metrics are mostly sampling noise.
MIN_TOTAL_ROWS = 2500
# IterativeImputer passes no column type to its estimator, so this offset identifies category codes.
CODE_OFFSET = 10_000


def read_table(name):
    path = Path(workloads.DATA_ROOT, FILES[name])
    table = pd.read_csv(path, skipinitialspace=True, na_values="?")
    return fair.from_frames(table.loc[:, table.nunique() > 1])


def find_categorical_columns(data):
    """Return a boolean mask of the columns that hold category codes."""
    starts = [start for start, _ in data.categorical.spans] if "categorical" in data else []
    return np.isin(range(data.num_features), starts)


class Forest(BaseEstimator):
    """MissForest's estimator: 100 trees that try the square root of the column count per split."""

    def __init__(self, jobs=-1):
        self.jobs = jobs

    def fit(self, x, y):
        forest_class = RandomForestClassifier if y.min() >= CODE_OFFSET else RandomForestRegressor
        self.forest_ = forest_class(max_features="sqrt", n_jobs=self.jobs, random_state=0).fit(x, y)
        return self

    def predict(self, x):
        return self.forest_.predict(x)


def fill_with_forests(data):
    """Return ``x`` filled by ``IterativeImputer`` with random forests."""
    x = data.x.numpy()
    is_categorical = find_categorical_columns(data)
    center = np.where(is_categorical, -CODE_OFFSET, np.nanmean(x, 0))
    scale = np.where(is_categorical, 1, np.nanstd(x, 0))
    # Its stopping tolerance is relative to the largest value, which is now an offset code.
    imputer = IterativeImputer(Forest(), tol=0, random_state=0)
    return imputer.fit_transform((x - center) / scale) * scale + center


def fill_with_boosted_trees(data):
    """Return ``x`` filled in one pass by scikit-learn's boosted trees, one model per column."""
    x = data.x.numpy()
    is_categorical = find_categorical_columns(data)
    filled = x.copy()
    for column_index, missing in enumerate(np.isnan(x).T):
        model_class = (
            HistGradientBoostingClassifier
            if is_categorical[column_index]
            else HistGradientBoostingRegressor
        )
        trees = model_class(
            categorical_features=np.delete(is_categorical, column_index),
            l2_regularization=1,
            random_state=0,
        )
        predictors = np.delete(x, column_index, 1)
        filled[missing, column_index] = trees.fit(
            predictors[~missing], x[~missing, column_index]
        ).predict(predictors[missing])
    return filled


def fill_with_miceforest(data):
    import miceforest

    table = pd.DataFrame(data.x.numpy()).add_prefix("c")
    table = table.astype(dict.fromkeys(table.columns[find_categorical_columns(data)], "category"))
    kernel = miceforest.ImputationKernel(table, random_state=0, mean_match_candidates=0)
    kernel.mice(3)
    return kernel.complete_data().to_numpy(float)


def fill_with_tree_propagation(data):
    return fair.TreePropagation()(data).x.numpy()


def fill_and_round(data):
    """Return ``TreePropagation``'s result after ``to_frame`` has rounded the integer columns."""
    filled = fair.TreePropagation()(data)
    return fair.from_frames(fair.to_frame(filled)).x.numpy()


def score_method(fill, data, seed):
    """Return the numeric RMSE, the categorical accuracy, seconds, and the largest bias.

    The bias is that of a numeric column's mean, in standard errors.
    """
    masked = fair.MaskFeatures(0.2, seed=seed)(data)
    truth = data.x.numpy()
    is_categorical = find_categorical_columns(data)
    scored_mask = masked.missing_mask.numpy() & ~np.isnan(truth)
    start = time.perf_counter()
    filled = fill(masked)
    seconds = time.perf_counter() - start
    residual = np.where(scored_mask, filled - truth, np.nan) / np.nanstd(truth, 0)
    accuracy = (
        (residual[:, is_categorical] == 0).sum() / scored_mask[:, is_categorical].sum()
        if is_categorical.any()
        else np.nan
    )
    standard_error = np.sqrt(1 / scored_mask.sum(0) + 1 / (~masked.missing_mask).sum(0).numpy())
    bias = abs(np.nanmean(residual, 0)) / standard_error
    return (
        np.sqrt(np.nanmean(residual[:, ~is_categorical] ** 2)),
        accuracy,
        seconds,
        bias[~is_categorical].max(),
    )


def score_over_seeds(fill, data):
    """Return a row of scores per seed, with enough seeds to mask ``MIN_TOTAL_ROWS`` rows."""
    seed_count = math.ceil(MIN_TOTAL_ROWS / data.num_nodes)
    return np.array([score_method(fill, data, seed) for seed in range(seed_count)])


def report_tables(methods):
    datasets = {name: read_table(name) for name in FILES}
    scores_by_method = {
        method: [score_over_seeds(fill, data) for data in datasets.values()]
        for method, fill in methods.items()
    }
    titles = {
        "Error on numbers, in deviations": (fmean, "{:.3f}"),
        "Categories, fraction correct": (fmean, "{:.3f}"),
        "Seconds": (fmean, "{:.1f}"),
        "The fills' mean in the worst column, in standard errors from the truth": (max, "{:.1f}"),
    }
    for metric_index, (title, (aggregate, template)) in enumerate(titles.items()):
        print_header(title, "Method", *datasets, "Geometric mean")
        for method, scores in scores_by_method.items():
            values = [aggregate(table_scores[:, metric_index]) for table_scores in scores]
            mean = geometric_mean(value for value in values if not math.isnan(value))
            print_row(
                method, *(template.format(value).replace("nan", "") for value in [*values, mean])
            )


def report_graphs():
    names = "German", "Recidivism", "Credit", "Income", "Twitch ENGB"
    print_header("Error at 40% missing, in deviations", "Imputer", *names)
    complete_graphs = [workloads.LABELED[name]() for name in names]
    for imputer_class in fair.FeaturePropagation, fair.RegressionPropagation, fair.TreePropagation:
        errors = []
        for data in complete_graphs:
            masked = workloads.mask_graph(data, 0.4)
            std = data.x.std(0)
            residual = ((imputer_class()(masked).x - data.x) / std)[masked.missing_mask & (std > 0)]
            errors.append(f"{residual.square().mean().sqrt():.3f}")
        print_row(f"`{imputer_class.__name__}`", *errors)


def report_campus():
    data = workloads.build_campus()
    masked = fair.MaskFeatures(0.4, seed=0)(data)
    print_header(
        "Fraction correct on a synthetic campus",
        "Imputer",
        *data.feature_names,
        "Seconds",
        "Peak MiB",
    )
    imputer_classes = (
        fair.NeighborMean,
        fair.FeaturePropagation,
        fair.RegressionPropagation,
        fair.TreePropagation,
    )
    for imputer_class in imputer_classes:
        is_correct = imputer_class()(masked).x == data.x
        start = time.perf_counter()
        peak_mib = measure_peak_bytes(partial(imputer_class(), masked), masked.x.device) / 2**20
        seconds = time.perf_counter() - start
        accuracies = torch.where(masked.missing_mask, is_correct, torch.nan).nanmean(0)
        print_row(
            f"`{imputer_class.__name__}`",
            *(f"{accuracy:.3f}" for accuracy in accuracies),
            f"{seconds:.1f}",
            f"{peak_mib:.0f}",
        )


def main():
    methods = {
        "`TreePropagation`": fill_with_tree_propagation,
        "The same, rounded": fill_and_round,
        "Boosted trees": fill_with_boosted_trees,
        "Forests": fill_with_forests,
    }
    if find_spec("miceforest"):
        methods["miceforest"] = fill_with_miceforest
    parts = {
        "tables": lambda: report_tables(methods),
        "graphs": report_graphs,
        "campus": report_campus,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    warnings.simplefilter("ignore")
    for part in parser.parse_args().parts:
        parts[part]()


if __name__ == "__main__":
    main()
