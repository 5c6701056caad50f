"""Measure the time and peak memory of building the datasets and of SimilarityGraph.

    python benchmarks/tables.py --root data

Each case runs in a new process, after a warm-up that compiles the search. The memory is that
process's peak, imports included. SciPy's k-d tree answers the same two queries (the nearest
neighbour, then all within the radius) on as many threads, for 2,000 rows spread over the tree;
its time is scaled up to the whole table.
"""

import argparse
import multiprocessing
import resource
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np
import torch
from scipy.spatial import KDTree
from torch_geometric.data import Data

from pyg_fair_impute import FeaturePropagation, MaskFeatures, SimilarityGraph
from pyg_fair_impute.datasets import CreditDefaulter, GermanCredit, Recidivism

DATASETS = (GermanCredit, Recidivism, CreditDefaulter)
THRESHOLD = 0.9
SCIPY_SAMPLE_SIZE = 2000


def format_peak_memory() -> str:
    unit = 1 if sys.platform == "darwin" else 1024
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6:,.0f}"


def measure_dataset_build(dataset: type, root: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as directory:
        shutil.copytree(root / dataset.name / "raw", Path(directory, dataset.name, "raw"))
        start = perf_counter()
        data = dataset(directory)[0]
        seconds = perf_counter() - start
    return [dataset.__name__, f"{data.num_edges // 2:,}", f"{seconds:.2f}", format_peak_memory()]


def estimate_scipy_seconds(x: np.ndarray) -> float:
    """Return the seconds that SciPy's k-d tree needs, extrapolated from a sample of rows."""
    workers = torch.get_num_threads()
    start = perf_counter()
    tree = KDTree(x)
    build_end = perf_counter()
    sample = x[tree.indices[:: len(x) // SCIPY_SAMPLE_SIZE]]
    nearest = tree.query(sample, k=2, workers=workers)[0][:, 1]
    tree.query_ball_point(sample, (1 + nearest) / THRESHOLD - 1, workers=workers)
    return build_end - start + (perf_counter() - build_end) * len(x) / len(sample)


def measure_search(num_rows: int, num_columns: int, kind: str) -> list[str]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((num_rows, num_columns))
    if kind == "30% missing":
        x[rng.random(x.shape) < 0.3] = np.nan
    elif kind == "0 or 1":
        x = (x > 0).astype(float)
    start = perf_counter()
    try:
        edges = f"{SimilarityGraph(THRESHOLD)(Data(x=torch.from_numpy(x))).num_edges // 2:,}"
    except ValueError:
        edges = "ValueError"
    seconds = perf_counter() - start
    row = [f"{num_rows:,} × {num_columns}, {kind}", edges, f"{seconds:.2f}", format_peak_memory()]
    return [*row, f"{estimate_scipy_seconds(x) / seconds:.1f}×" if kind == "normal" else ""]


def measure_accuracy(dataset: type, root: Path) -> list[str]:
    """Return the error on masked entries relative to mean imputation's, without the given edges."""
    truth = dataset(root, normalize=False)[0].x
    row = [dataset.__name__]
    for rate in (0.1, 0.3, 0.6):
        data = MaskFeatures(rate, seed=0)(Data(x=truth))
        errors = []
        for standardize in (True, False):
            graph = SimilarityGraph(standardize=standardize, max_neighbors=20)(data)
            errors.append(FeaturePropagation()(graph).x - truth)
        errors.append(data.x.nanmean(0) - truth)
        standardized_error, raw_error, mean_error = (
            (error / truth.std(0))[data.missing_mask].norm() for error in errors
        )
        row.append(f"{standardized_error / mean_error:.2f} ({raw_error / mean_error:.2f})")
    return row


def run_after_warm_up(case: Callable[..., list[str]], *arguments: object) -> list[str]:
    """Return ``case(*arguments)``, after a small search that loads the kernels."""
    SimilarityGraph()(Data(x=torch.eye(200)))
    return case(*arguments)


def print_table(header: list[str], case: Callable[..., list[str]], cases: list[tuple]) -> None:
    """Print a Markdown table with one row per item of ``cases``, each run in a new process."""
    print("\n| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    for arguments in cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            cells = pool.submit(run_after_warm_up, case, *arguments).result()
        print("| " + " | ".join(cells) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--root", type=Path, default=Path("data"), help="the datasets' directory")
    root = parser.parse_args().root
    # Also downloads the tables and fills Numba's cache, so that no later case pays for those.
    dataset_cases = [(dataset, root) for dataset in DATASETS]
    print_table(
        ["Table", "10% missing", "30% missing", "60% missing"], measure_accuracy, dataset_cases
    )
    print_table(
        ["Dataset", "Undirected edges", "Seconds", "Peak MB"], measure_dataset_build, dataset_cases
    )
    table_cases = [
        (rows, columns, "normal") for rows in (30_000, 300_000) for columns in (4, 8, 12)
    ]
    table_cases += [(300_000, 8, "30% missing"), (300_000, 4, "0 or 1")]
    print_table(
        ["Table", "Undirected edges", "Seconds", "Peak MB", "Speed over SciPy"],
        measure_search,
        table_cases,
    )


if __name__ == "__main__":
    main()
