"""Count a call's kernel launches and device-to-host reads on a simulated GPU."""

from functools import partial
from unittest.mock import patch

from benchmarks import peers, workloads
from benchmarks.harness import print_header, print_row
from benchmarks.simulated_gpu import simulate_gpu
from pyg_fair_impute import FeaturePropagation
from pyg_fair_impute.linalg.backends.torch.jacobi import JacobiPCGState
from pyg_fair_impute.linalg.backends.triton import FusedPCGState

CALLS = {
    "PyG": peers.prepare_pyg,
    "No ε": lambda data: partial(FeaturePropagation(), data),
    '`"once"`': lambda data: partial(FeaturePropagation(epsilon=0, projection="once"), data),
    '`"match"`': lambda data: partial(FeaturePropagation(epsilon=0), data),
}


def count_launches(prepare, data):
    """Return the launch and read counts of the call ``prepare(data)``.

    Triton's interpreter takes seconds per step, so each step is counted as Triton's launches and
    computed by torch, whose operators are not counted.
    """

    def count_step(iterate, limit):
        counts.add("launches", len(iterate._launches or iterate._prepare_launches(limit)))
        saved_counts = dict(counts)
        active = JacobiPCGState.run_iteration(iterate, limit)
        dict.update(counts, saved_counts)
        return active

    with simulate_gpu() as counts, patch.object(FusedPCGState, "run_iteration", count_step):
        call = prepare(data.clone().to("cuda"))
        counts.clear()
        call()
    return counts


if __name__ == "__main__":
    print_header("Launches / reads back to the host", "Graph", "Missing", *CALLS)
    for rate in 0.5, 0.99:
        for name in "Recidivism", "Credit":
            data = workloads.mask_graph(workloads.STANDARD[name](), rate)
            counts_by_call = (count_launches(prepare, data) for prepare in CALLS.values())
            print_row(
                name,
                f"{rate:.0%}",
                *(f"{counts['launches']:,} / {counts['reads']}" for counts in counts_by_call),
            )
