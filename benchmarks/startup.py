"""Time the first call in a new process against PyG's, at 50% missing, excluding imports."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import torch

from benchmarks import workloads
from benchmarks.harness import format_ms, format_ratio, print_header, print_row

# The graph comes from a file, since building or masking it would load our kernels.
PROGRAM = """
import sys, time, warnings, torch, torch_geometric.transforms as T, pyg_fair_impute
warnings.simplefilter("ignore")
data = torch.load(sys.argv[1], weights_only=False)
transform = {}
start = time.perf_counter()
transform(data)
print(time.perf_counter() - start)
"""
PYG_TRANSFORM = "T.FeaturePropagation(data.missing_mask)"
OUR_TRANSFORM = "pyg_fair_impute.FeaturePropagation()"
RUN_COUNT = 5


def time_first_call(transform, graph_path, cache_directory):
    """Return the ms that the first call of the expression ``transform`` takes in a new process."""
    command = [sys.executable, "-c", PROGRAM.format(transform), graph_path]
    return 1000 * float(
        subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)})
    )


if __name__ == "__main__":
    print_header(
        f"The first call, median of {RUN_COUNT}", "Graph", "PyG ms", "With a cache", "With none"
    )
    for name in "German", "Credit":
        with tempfile.TemporaryDirectory() as directory:
            graph_path = Path(directory, "graph.pt")
            timings = []
            torch.save(workloads.mask_graph(workloads.STANDARD[name](), 0.5), graph_path)
            for run_index in range(RUN_COUNT):
                cache_directory = Path(directory, str(run_index))
                timings.append(
                    [
                        time_first_call(call, graph_path, cache_directory)
                        for call in (PYG_TRANSFORM, OUR_TRANSFORM, OUR_TRANSFORM)
                    ]
                )
        pyg_ms, cold_ms, warm_ms = map(median, zip(*timings, strict=True))
        print_row(
            name,
            format_ms(pyg_ms),
            *(
                f"{format_ms(our_ms)} ms = {format_ratio(our_ms / pyg_ms)}"
                for our_ms in (warm_ms, cold_ms)
            ),
        )
