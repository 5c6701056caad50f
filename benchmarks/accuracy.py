"""Measure each imputer's error on the missing entries, and its CPU time. Use one thread."""

import time
import warnings
from functools import partial
from statistics import fmean, geometric_mean

import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import IterativeImputer, KNNImputer

import pyg_fair_impute
from benchmarks import peers, workloads
from benchmarks.harness import format_ms, format_ratio, print_header, print_row
from pyg_fair_impute.datasets import two_group_sbm

warnings.filterwarnings("ignore", category=ConvergenceWarning)

# The two groups' missing rates. Each pair uses a different seed.
RATES = (0.5, 0.5), (0.1, 0.7), (0.7, 0.1), (0.9, 0.9), (0.3, 0.3)
REAL_GRAPHS = "German", "Recidivism", "Credit"
# KNNImputer compares each node with all others, so it fills only a sample of this size.
KNN_SAMPLE_SIZE = 1000
# scikit-learn's imputers are not run on wider matrices.
MAX_COLUMNS = 100


def randomize_edges(data):
    """Replace the edges of ``data`` with as many random ones, in place."""
    generator = torch.Generator().manual_seed(0)
    shape = 2, data.num_edges // 2
    data.edge_index = torch.randint(data.num_nodes, shape, generator=generator)
    data.edge_index = torch.cat([data.edge_index, data.edge_index.flip(0)], 1)
    return data


def build_noise_graph():
    """Return a graph whose edges and columns carry no information about any entry."""
    data = randomize_edges(two_group_sbm())
    data.x = torch.randn(data.x.shape, generator=torch.Generator().manual_seed(1))
    return data


GRAPHS = {name: workloads.STANDARD[name] for name in (*REAL_GRAPHS, "Cora")} | {
    "Synthetic": two_group_sbm,
    "Recidivism, random edges": lambda: randomize_edges(workloads.STANDARD["Recidivism"]()),
    "Noise": build_noise_graph,
}


def wrap_imputer(imputer_class):
    """Return a function from a graph to a call that fills it with ``imputer_class``."""
    return lambda data: lambda: imputer_class(fill_value=0)(data).x


def prepare_iterative_imputer(data):
    return lambda: torch.from_numpy(IterativeImputer().fit_transform(data.x.numpy()))


def prepare_knn_imputer(data):
    """Return a call that runs ``KNNImputer`` on evenly spaced nodes, and leaves the rest NaN."""
    sample_index = torch.linspace(0, data.num_nodes - 1, KNN_SAMPLE_SIZE).round().long()

    def fill_sample():
        filled = KNNImputer().fit(data.x.numpy()).transform(data.x[sample_index].numpy())
        return torch.full_like(data.x, torch.nan).index_copy(
            0, sample_index, torch.from_numpy(filled)
        )

    return fill_sample


IMPUTER_CLASSES = (
    pyg_fair_impute.GlobalMean,
    pyg_fair_impute.NeighborMean,
    pyg_fair_impute.FeaturePropagation,
    pyg_fair_impute.GraphRegularization,
    pyg_fair_impute.ConfidencePropagation,
    pyg_fair_impute.RegressionPropagation,
    pyg_fair_impute.TreePropagation,
)
IMPUTERS = {f"`{imputer.__name__}`": wrap_imputer(imputer) for imputer in IMPUTER_CLASSES} | {
    "`ConfidencePropagation(beta=0)`": wrap_imputer(
        partial(pyg_fair_impute.ConfidencePropagation, beta=0)
    ),
    "PyG": peers.prepare_pyg,
    "`IterativeImputer`": prepare_iterative_imputer,
    "`KNNImputer`": prepare_knn_imputer,
}


def should_run(prepare, data):
    """Return whether the imputer is fast enough for the number of columns in ``data``."""
    slow_imputers = prepare_iterative_imputer, prepare_knn_imputer, IMPUTERS["`TreePropagation`"]
    return prepare not in slow_imputers or data.num_features <= MAX_COLUMNS


def compute_rmse(prepare, data):
    """Return the RMSE in units of each column's standard deviation, averaged over ``RATES``."""
    std = data.x.std(0)
    rmse_values = []
    for seed, rates in enumerate(RATES):
        masked = workloads.mask_graph(data, dict(enumerate(rates)), seed=seed)
        residual = (prepare(masked)() - data.x) / std
        scored_mask = masked.missing_mask & (std > 0)
        rmse_values.append(float(residual[scored_mask].square().nanmean().sqrt()))
    return fmean(rmse_values)


def report_errors():
    print_header("Error on the missing entries", "Imputer", *GRAPHS, "Over PyG, on the first three")
    graphs = [build_graph() for build_graph in GRAPHS.values()]
    rmse_by_imputer = {
        name: [
            compute_rmse(prepare, data) if should_run(prepare, data) else None for data in graphs
        ]
        for name, prepare in IMPUTERS.items()
    }
    for name, rmse_values in rmse_by_imputer.items():
        ratio = geometric_mean(
            rmse_values[i] / rmse_by_imputer["PyG"][i] for i in range(len(REAL_GRAPHS))
        )
        print_row(
            name,
            *("" if rmse is None else f"{rmse:.3f}" for rmse in rmse_values),
            format_ratio(ratio),
        )


def measure_cpu_ms(prepare, data, run_count=3):
    """Return the minimum CPU time in ms. ``KNNImputer``'s is extrapolated to all nodes."""
    call = prepare(data)
    durations = []
    for _ in range(run_count):
        start = time.process_time()
        call()
        durations.append(time.process_time() - start)
    extrapolation = data.num_nodes / KNN_SAMPLE_SIZE if prepare is prepare_knn_imputer else 1
    return 1000 * min(durations) * extrapolation


def report_cpu_times():
    cases = [("Credit", 0.5, "uniform"), ("Credit", 0.9, "uniform"), ("Cora", 0.5, "uniform")]
    cases += [("Cora", 0.995, "uniform"), ("Cora", 0.995, "structural")]
    titles = (f"{name}, {rate:.1%} {kind}" for name, rate, kind in cases)
    print_header("CPU time in ms; KNNImputer's is scaled up to all nodes", "Imputer", *titles)
    graphs = [workloads.mask_graph(GRAPHS[name](), rate, kind) for name, rate, kind in cases]
    for name, prepare in IMPUTERS.items():
        print_row(
            name,
            *(
                format_ms(measure_cpu_ms(prepare, data)) if should_run(prepare, data) else ""
                for data in graphs
            ),
        )


if __name__ == "__main__":
    report_errors()
    report_cpu_times()
