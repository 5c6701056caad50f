"""Timing helpers, and output of the results as Markdown tables."""

import argparse
import time
import warnings
from statistics import geometric_mean

import torch

# The baselines build sparse tensors, for which torch emits a beta warning.
warnings.filterwarnings("ignore", "Sparse")

_MAX_RUNS = 200


def create_parser(description):
    """Return an argument parser with the ``--device`` option."""
    argument_parser = argparse.ArgumentParser(description=description)
    argument_parser.add_argument("--device", default="cpu", type=torch.device)
    return argument_parser


def time_call(call):
    """Return the seconds that one ``call`` takes, synchronizing the GPU before and after."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


def time_interleaved(*calls, seconds_each=1.5):
    """Return the minimum time of each call, in ms.

    The calls are interleaved, so that a period of system noise affects them all. Each repeats until
    it has used ``seconds_each``, and at least twice, since a first run may compile kernels.
    """
    durations_by_call = [[] for _ in calls]
    for round_index in range(_MAX_RUNS):
        for call, durations in zip(calls, durations_by_call, strict=True):
            if round_index < 2 or sum(durations) < seconds_each:
                durations.append(time_call(call))
    return [1000 * min(durations) for durations in durations_by_call]


def format_ms(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def format_ratio(ratio):
    if ratio >= 20:
        return f"{ratio:.0f}×"
    return f"{ratio:.1f}×" if ratio >= 2 else f"{ratio:.2f}×"


def format_mean_ratio(ratios):
    """Return the geometric mean of ``ratios``, in bold."""
    return f"**{format_ratio(geometric_mean(ratios))}**"


def print_header(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|")


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
