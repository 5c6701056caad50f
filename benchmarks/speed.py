"""Time the full public call, run to convergence, against PyG's 40 iterations."""

from functools import partial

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

RATES = 0.5, 0.9, 0.99
# From 99% on, a column can have no known value.
IMPUTER = FeaturePropagation(fill_value=0.0)


def compare_with_pyg(title, graphs, kind, device):
    print_header(title, "Graph", *(f"{rate:.0%}: PyG ms / ours ms" for rate in RATES))
    ratios = {rate: {} for rate in RATES}
    for name, graph in graphs.items():
        cells = []
        for rate in RATES:
            data = workloads.mask_graph(graph, rate, kind, device)
            pyg_ms, our_ms = time_interleaved(peers.prepare_pyg(data), partial(IMPUTER, data))
            ratios[rate][name] = pyg_ms / our_ms
            cells.append(
                f"{format_ms(pyg_ms)} / {format_ms(our_ms)} = {format_ratio(pyg_ms / our_ms)}"
            )
        print_row(name, *cells)
    print_row(
        "Geometric mean", *(format_mean_ratio(by_graph.values()) for by_graph in ratios.values())
    )
    if graphs.keys() > workloads.STANDARD.keys():
        means = (
            format_mean_ratio(by_graph[name] for name in workloads.STANDARD)
            for by_graph in ratios.values()
        )
        print_row("Of the first five", *means)


def compare_with_csr_loop(graphs, device):
    print_header("Against a 40-step CSR loop, at 50%", "Graph", "Loop ms", "Ours ms", "Speed-up")
    ratios = []
    for name, graph in graphs.items():
        data = workloads.mask_graph(graph, 0.5, device=device)
        loop_ms, our_ms = time_interleaved(peers.prepare_csr_loop(data), partial(IMPUTER, data))
        ratios.append(loop_ms / our_ms)
        print_row(name, format_ms(loop_ms), format_ms(our_ms), format_ratio(loop_ms / our_ms))
    print_row("Geometric mean", "", "", format_mean_ratio(ratios))


def main():
    parser = harness.create_parser(__doc__)
    parser.add_argument("--graphs", nargs="+", choices=workloads.ALL, default=workloads.ALL)
    parser.add_argument("--kinds", nargs="+", default=["uniform"], help="or structural")
    args = parser.parse_args()
    graphs = {name: workloads.ALL[name]() for name in args.graphs}
    for kind in args.kinds:
        compare_with_pyg(f"{kind.capitalize()} masks", graphs, kind, args.device)
    compare_with_csr_loop(graphs, args.device)


if __name__ == "__main__":
    main()
