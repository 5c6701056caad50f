"""Time the public transforms and metrics on small and large graphs, at 50% missing."""

from functools import partial

import torch

import pyg_fair_impute as fair
from benchmarks import harness, workloads
from benchmarks.harness import format_ratio, print_header, print_row, time_interleaved
from pyg_fair_impute import metrics

GRAPHS = {"30 nodes": workloads.build_tiny_graph} | {
    name: workloads.STANDARD[name] for name in ("German", "Credit", "Cora")
}


def build_calls(complete, data):
    """Return each call to time, by label. ``data`` is ``complete`` after masking."""
    imputer = fair.FeaturePropagation()
    filled = imputer(data)
    filled.y = torch.arange(data.num_nodes, device=data.x.device) % 2
    predicted = filled.x[:, 0] > filled.x[:, 0].mean()
    transforms = {
        "`FeaturePropagation`": imputer,
        'The same, `"sym"`': fair.FeaturePropagation(normalization="sym"),
        "The same, 40 steps": fair.FeaturePropagation(normalization="sym", num_iterations=40),
        "`GraphRegularization`": fair.GraphRegularization(),
        "`NeighborMean`": fair.NeighborMean(),
        "`GlobalMean`": fair.GlobalMean(),
    }
    return {name: partial(transform, data) for name, transform in transforms.items()} | {
        "`FairProjection`": partial(fair.FairProjection(0, infeasible="closest"), filled),
        "`MaskFeatures`": partial(fair.MaskFeatures(0.5, seed=0), complete),
        "`discrimination_risk`": partial(metrics.discrimination_risk, filled),
        "`contraction_coefficient`": partial(metrics.contraction_coefficient, data, imputer),
        "`statistical_parity`": partial(metrics.statistical_parity, filled, predicted),
        "`equal_opportunity`": partial(metrics.equal_opportunity, filled, predicted),
        "`equalized_odds`": partial(metrics.equalized_odds, filled, predicted),
        "`reconstruction_error`": partial(metrics.reconstruction_error, filled, complete.x),
    }


def main():
    device = harness.create_parser(__doc__).parse_args().device
    complete_graphs = [build_graph().to(device) for build_graph in GRAPHS.values()]
    graphs = [workloads.mask_graph(complete, 0.5, device=device) for complete in complete_graphs]
    calls_by_graph = [
        build_calls(complete, data) for complete, data in zip(complete_graphs, graphs, strict=True)
    ]
    print_header("Each call, over `FeaturePropagation()`", "Call", *GRAPHS)
    baseline_name, *names = calls_by_graph[0]
    for name in names:
        timings = [
            time_interleaved(graph_calls[baseline_name], graph_calls[name], seconds_each=0.4)
            for graph_calls in calls_by_graph
        ]
        print_row(name, *(format_ratio(call_ms / baseline_ms) for baseline_ms, call_ms in timings))

    print_header("`audit` over one imputation", "Imputer", *GRAPHS)
    for imputer_class in fair.FeaturePropagation, fair.GlobalMean:
        for epsilon in 0.01, None:
            imputer = imputer_class(epsilon=epsilon, infeasible="closest")
            pairs = [
                (partial(imputer, data), partial(fair.audit, data, imputer)) for data in graphs
            ]
            timings = [time_interleaved(*pair, seconds_each=0.5) for pair in pairs]
            print_row(
                f"`{imputer_class.__name__}`, ε = {epsilon}",
                *(format_ratio(audit_ms / impute_ms) for impute_ms, audit_ms in timings),
            )


if __name__ == "__main__":
    main()
