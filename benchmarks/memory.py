"""Measure peak memory beyond the inputs, and its growth with the graph. Linux only."""

import ctypes
import re
from functools import partial
from pathlib import Path

import torch

from benchmarks import harness, peers, workloads
from benchmarks.harness import format_ratio, print_header, print_row, time_interleaved
from pyg_fair_impute import ConfidencePropagation, FeaturePropagation, RegressionPropagation

MIB = 2**20


def read_process_status(field):
    """Return the size ``field`` of ``/proc/self/status``, in bytes."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure_peak_bytes(call, device):
    """Return the peak memory that ``call`` adds, in bytes, including its result."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    # Memory cached by malloc would be reused without raising the resident size.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = read_process_status("VmRSS")
    call()
    return read_process_status("VmHWM") - before


def report_peak_memory(device):
    data = workloads.mask_graph(workloads.build_power_law(), 0.5, device=device)
    budget = 2 * data.x.nbytes + 2 * data.edge_index.nbytes
    title = f"Peak memory on the arxiv-size graph; 2 `x` + 2 `edge_index` = {budget / MIB:.0f} MiB"
    print_header(title, "Call", "MiB", "Ratio to PyG's")
    pyg_bytes = measure_peak_bytes(peers.prepare_pyg(data, num_iterations=3), device)
    print_row("PyG", f"{pyg_bytes / MIB:.0f}", "")
    shifts = [{"epsilon": 0, "projection": name} for name in ("once", "each_step")]
    cases = [(FeaturePropagation, options) for options in ({}, {"epsilon": 0}, *shifts)]
    for imputer_class, options in *cases, (RegressionPropagation, {}), (ConfidencePropagation, {}):
        call = partial(imputer_class(**options), data)
        call()
        our_bytes = measure_peak_bytes(call, device)
        arguments = ", ".join(f"{name}={value!r}" for name, value in options.items())
        print_row(
            f"`{imputer_class.__name__}({arguments})`",
            f"{our_bytes / MIB:.0f}",
            f"{our_bytes / pyg_bytes:.2f}",
        )


def report_growth(device):
    print_header("Ten times the nodes and edges, 128 columns", "From", "Time", "Memory")
    imputer = FeaturePropagation()
    for num_nodes in 17_000, 170_000:
        graphs = [
            workloads.build_power_law(size, size * 116 // 17)
            for size in (num_nodes, 10 * num_nodes)
        ]
        calls = [
            partial(imputer, workloads.mask_graph(graph, 0.5, device=device)) for graph in graphs
        ]
        small_ms, large_ms = time_interleaved(*calls)
        small_bytes, large_bytes = (measure_peak_bytes(call, device) for call in calls)
        print_row(
            f"{num_nodes:,} nodes",
            format_ratio(large_ms / small_ms),
            format_ratio(large_bytes / small_bytes),
        )


if __name__ == "__main__":
    device = harness.create_parser(__doc__).parse_args().device
    report_peak_memory(device)
    report_growth(device)
