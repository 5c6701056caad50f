"""Compare with SciPy's direct solver on long paths, and try weights of very unequal magnitude."""

from functools import partial

import numpy as np
import torch
from scipy.spatial import KDTree
from torch_geometric.data import Data

from benchmarks import peers, workloads
from benchmarks.harness import format_ms, format_ratio, print_header, print_row, time_interleaved
from pyg_fair_impute import ConvergenceError, FeaturePropagation


def report_long_paths():
    print_header(
        "At 99.9% missing", "Graph", "Missing", "SciPy ms", "Ours ms", "Speed-up", "Difference"
    )
    builders = {
        "path": workloads.build_path,
        "road": workloads.build_road_network,
        "mesh": workloads.build_mesh,
    }
    for name, build_graph in builders.items():
        graph = build_graph()
        for kind, label in ("uniform", "Entries"), ("structural", "Nodes"):
            data = workloads.mask_graph(graph, 0.999, kind)
            solve_directly = peers.prepare_direct_solve(data)
            propagate = partial(FeaturePropagation(), data)
            scipy_ms, our_ms = time_interleaved(solve_directly, propagate)
            exact = solve_directly()
            error = (propagate().x - exact).square().mean(0).sqrt() / (
                exact.amax(0) - exact.amin(0)
            )
            print_row(
                name,
                label,
                format_ms(scipy_ms),
                format_ms(our_ms),
                format_ratio(scipy_ms / our_ms),
                f"{error.max():.0e}",
            )


def build_gaussian_graph(orders, seed, num_nodes=2000, neighbor_count=8):
    """Return a k-NN graph whose Gaussian weights span ``orders`` orders of magnitude.

    Seeds 0 to 11 cover two or five dimensions, with or without clusters, and three missing rates.
    """
    rng = np.random.default_rng(seed)
    dimensions = (2, 5)[seed % 2]
    is_clustered = seed // 2 % 2
    points = rng.normal(size=(num_nodes, dimensions))
    points += is_clustered * 4 * rng.normal(size=(20, dimensions))[rng.integers(20, size=num_nodes)]
    distance, nearest = (
        part[:, 1:].ravel() for part in KDTree(points).query(points, neighbor_count + 1)
    )
    x = np.sin(points @ rng.normal(size=(dimensions, 4))).astype(np.float32)
    x[rng.random(x.shape) < (0.5, 0.9, 0.99)[seed // 4]] = np.nan
    edges = np.stack([np.arange(num_nodes).repeat(neighbor_count), nearest])
    weight = 10.0 ** (-orders * (distance / distance.max()) ** 2)
    return Data(*map(torch.from_numpy, (x, edges)), edge_weight=torch.from_numpy(weight))


def is_solved(data):
    try:
        FeaturePropagation()(data)
    except ConvergenceError:
        return False
    return True


def report_gaussian_weights():
    spans = 10, 20, 30, 45, 70, 150
    print_header("Gaussian weights", "Orders of magnitude", *spans)
    solved_counts = (
        sum(is_solved(build_gaussian_graph(span, seed)) for seed in range(12)) for span in spans
    )
    print_row("Solved, of 12 graphs", *solved_counts)


if __name__ == "__main__":
    report_long_paths()
    report_gaussian_weights()
