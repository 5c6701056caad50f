"""Time a graph of ogbn-products' size at 50% missing, on one rank and on two. Linux only."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch_geometric.data import Data

from benchmarks import workloads
from benchmarks.harness import format_ratio, print_header, print_row, time_call
from benchmarks.memory import measure_peak_bytes
from pyg_fair_impute import FeaturePropagation, distributed

CPU = torch.device("cpu")
IMPUTER = FeaturePropagation(epsilon=0.025, projection="once")


def write_graph(directory, fraction):
    """Write ``.npy`` files with each edge once and unsorted, as OGB distributes them."""
    num_nodes = int(2_400_000 * fraction)
    rng = np.random.default_rng(0)
    np.save(
        directory / "edge_index.npy",
        workloads.sample_power_law_edges(num_nodes, int(62e6 * fraction), rng),
    )
    sens = rng.integers(2, size=num_nodes)
    group_shift = np.float32(0.2) * sens[:, None].astype(np.float32)
    x = rng.standard_normal((num_nodes, 100), np.float32) + group_shift
    x[rng.random(x.shape, np.float32) < 0.5] = np.nan
    np.save(directory / "x.npy", x)
    np.save(directory / "sens.npy", sens)


def run_rank(rank, rank_count, thread_count, directory, results):
    torch.set_num_threads(thread_count)
    dist.init_process_group(
        "gloo", f"file://{directory}/{rank_count}-{thread_count}", rank=rank, world_size=rank_count
    )
    # Not memory-mapped, since mapped pages would count toward the call's resident memory.
    data = Data(**{path.stem: torch.from_numpy(np.load(path)) for path in directory.glob("*.npy")})
    warm_up_edges = data.edge_index[:, :2_000_000] % 100_000
    IMPUTER(Data(x=data.x[:100_000, :16], edge_index=warm_up_edges, sens=data.sens[:100_000]))
    dist.barrier()
    durations = []
    peak = measure_peak_bytes(
        lambda: durations.append(time_call(lambda: distributed.impute(data, IMPUTER))), CPU
    )
    results.put((durations[0], peak))
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=1, help="the fraction of nodes and edges")
    fraction = parser.parse_args().share
    columns = "Ranks", "Threads each", "Seconds", "Speed-up", "GB beyond the inputs, per rank"
    print_header(f"{2.4 * fraction:g} M nodes, {62 * fraction:g} M edges, 100 columns", *columns)
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    baseline_duration = None
    with tempfile.TemporaryDirectory() as directory:
        write_graph(Path(directory), fraction)
        for rank_count, thread_count in (1, 1), (2, 1), (1, 2):
            torch.multiprocessing.spawn(
                run_rank, (rank_count, thread_count, Path(directory), results), rank_count
            )
            duration, peak = map(max, zip(*(results.get() for _ in range(rank_count)), strict=True))
            baseline_duration = baseline_duration or duration
            print_row(
                rank_count,
                thread_count,
                f"{duration:.1f}",
                format_ratio(baseline_duration / duration),
                f"{peak / 1e9:.2f}",
            )


if __name__ == "__main__":
    main()
