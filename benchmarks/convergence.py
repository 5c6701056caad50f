"""Compare with PyG's propagation, iterated until it reaches our default tolerance."""

from functools import partial

import torch
from torch_geometric.utils import degree

from benchmarks import harness, peers, workloads
from benchmarks.harness import (
    format_mean_ratio,
    format_ms,
    format_ratio,
    print_header,
    print_row,
    time_interleaved,
)
from pyg_fair_impute import FeaturePropagation
from pyg_fair_impute.linalg.adjacency import build_undirected_adjacency

build_symmetric_imputer = partial(FeaturePropagation, normalization="sym", fill_value=0.0)
_MAX_STEPS = 20_000
_SAMPLED_COLUMNS = 16


def measure_convergence(data):
    """Return PyG's error after 40 steps, our error, and PyG's steps to reach our tolerance.

    The error is the worst column's, over the entries that a known value reaches: PyG leaves the
    others at zero. Steps are counted on the 16 columns with the highest variance.
    """
    data = data.clone()
    columns = data.x.nan_to_num(0).std(0).argsort(descending=True)[:_SAMPLED_COLUMNS]
    data.x, data.missing_mask = data.x[:, columns], data.missing_mask[:, columns]
    exact = build_symmetric_imputer(tol=1e-6)(data).x
    value_range = (exact.amax(0) - exact.amin(0)).clamp(min=1e-30)
    scale = degree(data.edge_index[0], data.num_nodes).clamp(min=1).rsqrt()[:, None]
    adjacency = build_undirected_adjacency(*data.edge_index, None, data.num_nodes)
    reachable = ~data.missing_mask
    while True:
        expanded = reachable | (adjacency @ reachable.float() > 0)
        if torch.equal(reachable, expanded):
            break
        reachable = expanded

    def compute_error(x):
        return float((((x - exact) * reachable).square().mean(0).sqrt() / value_range).max())

    x = known = data.x.nan_to_num(0)
    errors = []
    while len(errors) < 40 or (errors[-1] > 1e-3 and len(errors) < _MAX_STEPS):
        x = torch.where(data.missing_mask, scale * (adjacency @ (scale * x)), known)
        errors.append(compute_error(x))
    return errors[39], compute_error(build_symmetric_imputer()(data).x), len(errors)


def compare_at_equal_accuracy(device):
    columns = "PyG's error at 40 steps", "Ours", "Steps to 1e-3", "PyG ms", "Ours ms", "Speed-up"
    print_header('At 99% missing, under `"sym"`', "Graph", *columns)
    ratios = []
    for name, build_graph in workloads.STANDARD.items():
        data = workloads.mask_graph(build_graph(), 0.99, device=device)
        pyg_error, our_error, step_count = measure_convergence(data)
        # PyG's time is its set-up plus a fixed cost per step.
        calls = (
            peers.prepare_pyg(data, 1),
            peers.prepare_pyg(data, 21),
            partial(build_symmetric_imputer(), data),
        )
        one_step_ms, many_steps_ms, our_ms = time_interleaved(*calls)
        pyg_ms = one_step_ms + (step_count - 1) * (many_steps_ms - one_step_ms) / 20
        ratios.append(pyg_ms / our_ms)
        errors = f"{pyg_error:.2f}", f"{our_error:.0e}"
        print_row(
            name,
            *errors,
            f"{step_count:,}",
            format_ms(pyg_ms),
            format_ms(our_ms),
            format_ratio(ratios[-1]),
        )
    print_row("Geometric mean", *[""] * 5, format_mean_ratio(ratios))


if __name__ == "__main__":
    compare_at_equal_accuracy(harness.create_parser(__doc__).parse_args().device)
