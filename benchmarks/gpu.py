"""Compare speed with PyG's on one GPU, offline. On a CPU, run a short smoke test."""

from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import torch

from benchmarks import harness, workloads
from benchmarks.harness import format_ms, print_header, print_row, time_interleaved
from benchmarks.hops import compare_with_sign
from benchmarks.speed import IMPUTER, compare_with_pyg
from pyg_fair_impute.linalg.backends import dispatch

DATASET_DIRECTORIES = {"German": "german", "Recidivism": "bail", "Credit": "credit", "Cora": "Cora"}


def load_graphs(device):
    """Return the graphs to time on ``device`` by name, skipping datasets that are not on disk."""
    if device.type == "cpu":
        return {"power law": workloads.build_power_law(2000, 10_000, 16)}
    builders = workloads.STANDARD | {
        "10 × arxiv": partial(workloads.build_power_law, 1_700_000, 11_600_000)
    }
    for name, directory in DATASET_DIRECTORIES.items():
        raw_directory = Path(workloads.DATA_ROOT, directory, "raw")
        if not raw_directory.is_dir():
            print(f"Skipped {name}: there is no {raw_directory}")
            del builders[name]
    return {name: build_graph() for name, build_graph in builders.items()}


def report_epsilon_cost(graphs, device):
    print_header("With ε = 0, at 50% missing, in ms", "Graph", "No ε", '`"once"`', '`"match"`')
    build_imputer = partial(IMPUTER.with_options, epsilon=0, infeasible="closest")
    imputers = IMPUTER, build_imputer(projection="once"), build_imputer(projection="match")
    for name, graph in graphs.items():
        data = workloads.mask_graph(graph, 0.5, device=device)
        print_row(
            name,
            *map(
                format_ms,
                time_interleaved(
                    *(partial(imputer, data) for imputer in imputers), seconds_each=0.5
                ),
            ),
        )


def describe_device(device):
    if device.type == "cpu":
        return "the CPU"
    uses_triton = dispatch.is_triton_available()
    if uses_triton:
        from pyg_fair_impute.linalg.backends.triton import FusedPCGState

        uses_triton = FusedPCGState.usable
    return f"{torch.cuda.get_device_name(device)}, {'with' if uses_triton else 'without'} Triton"


def main():
    parser = harness.create_parser(__doc__)
    parser.add_argument("--out", type=Path, default="results/gpu.md")
    args = parser.parse_args()
    graphs = load_graphs(args.device)
    with redirect_stdout(StringIO()) as table:
        compare_with_pyg(
            "Against PyG, with entries missing at random", graphs, "uniform", args.device
        )
        report_epsilon_cost(graphs, args.device)
        compare_with_sign(graphs, args.device)
        print(f"\nOn {describe_device(args.device)}, with torch {torch.__version__}.")
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text(table.getvalue(), encoding="utf-8")
    print(table.getvalue(), f"Saved as {args.out}", sep="\n")


if __name__ == "__main__":
    main()
