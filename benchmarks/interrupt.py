"""Measure how soon a long solve responds to Ctrl-C."""

import signal
import time
from contextlib import suppress

import torch

from benchmarks import workloads
from benchmarks.harness import print_header, print_row
from pyg_fair_impute import ConvergenceError, FeaturePropagation


def build_slow_mesh(side, column_count=32):
    """Return a float64 mesh in which only two corners are known."""
    data = workloads.build_mesh(side, column_count)
    data.x = data.x.double()
    data.x[1:-1] = torch.nan
    return data


def measure_interrupt_latency(data, interrupt_time):
    """Interrupt a solve after ``interrupt_time`` seconds, and return how long it takes to stop."""
    signal.setitimer(signal.ITIMER_REAL, interrupt_time)
    start = time.perf_counter()
    try:
        FeaturePropagation()(data)
    except KeyboardInterrupt:
        return time.perf_counter() - start - interrupt_time
    raise RuntimeError("The solve ended before the interrupt")


if __name__ == "__main__":
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    print_header("The longest of five waits", "Mesh", "Seconds")
    for side in 700, 1500:
        data = build_slow_mesh(side)
        with suppress(ConvergenceError):
            FeaturePropagation(max_iter=2)(data)  # Compiles the kernels.
        latencies = [measure_interrupt_latency(data, 0.5 + 0.13 * trial) for trial in range(5)]
        print_row(f"{side:,} × {side:,}", f"{max(latencies):.2f}")
