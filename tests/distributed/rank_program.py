"""The program that test_ranks.py starts on each rank."""

import gc
import os
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.tensor import Shard, distribute_tensor
from torch_geometric.data import Data

from pyg_fair_impute import FairProjection, FeaturePropagation, GlobalMean, InfeasibleError
from pyg_fair_impute.distributed import impute
from tests.support.graphs import make_random_graph, nan
from tests.support.oracles import assert_within_tol, compute_risk, solve_fair_fixed_point


def check_results_and_checkpoints(directory):
    imputer = FeaturePropagation(epsilon=0.05, projection="once")
    for num_columns in 7, 2:
        data = make_random_graph(columns=num_columns)
        result = impute(data, imputer, block_columns=2)
        assert result.x.placements == (Shard(1),)
        x = result.x.full_tensor().cpu()
        assert_within_tol(x, solve_fair_fixed_point(data, 0.05))
        assert compute_risk(x, data.sens).max() <= 0.05 + 1e-6
        assert torch.equal(result.missing_mask.full_tensor().cpu(), data.x.isnan())

        checkpoint.save({"x": result.x}, checkpoint_id=directory / f"{num_columns}")
        loaded = {"x": torch.zeros_like(result.x)}
        checkpoint.load(loaded, checkpoint_id=directory / f"{num_columns}")
        assert torch.equal(loaded["x"].full_tensor().cpu(), x)

        projected = impute(result, FairProjection(0)).x.full_tensor()
        assert compute_risk(projected, data.sens).max() <= 1e-6
        unsharded = Data(x=x, missing_mask=data.x.isnan(), sens=data.sens)
        torch.testing.assert_close(projected.cpu(), FairProjection(0)(unsharded).x)
        data.x = distribute_tensor(data.x, result.x.device_mesh, [Shard(1)])
        torch.testing.assert_close(impute(data, imputer, block_columns=2).x.full_tensor().cpu(), x)


def check_only_local_columns_are_read(directory):
    """Each rank's file has infinities, which would raise, in the columns of the other ranks."""
    data = make_random_graph(columns=dist.get_world_size())
    rank = dist.get_rank()
    expected = GlobalMean()(data).x
    local_x = data.x.masked_fill(torch.arange(data.x.size(1)) != rank, torch.inf)
    np.save(directory / f"{rank}.npy", local_x.numpy())
    data.x = np.load(directory / f"{rank}.npy", "r")
    torch.testing.assert_close(impute(data, GlobalMean()).x.full_tensor().cpu(), expected)


def check_errors_reach_every_rank():
    data = make_random_graph(columns=7)
    data.x[:, 1], data.x[:, 6] = data.sens, 2 * data.sens
    with pytest.raises(InfeasibleError) as exc_info:
        impute(data, GlobalMean(epsilon=0))
    assert (exc_info.value.columns, exc_info.value.min_epsilon) == ([1, 6], [1, 2])
    mesh = impute(data, GlobalMean(epsilon=exc_info.value.feasible_epsilon)).x.device_mesh
    data.x[:, 6] = nan
    with pytest.raises(ValueError, match="no known value in column 6"):
        impute(data, GlobalMean(epsilon=0))
    data.x = distribute_tensor(data.x, mesh, [Shard(0)])
    with pytest.raises(ValueError, match="sharded by column"):
        impute(data, GlobalMean())


class CrashingImputer(GlobalMean):
    """An imputer that terminates the process of rank 1."""

    def solve(self, problem):
        if dist.get_rank() == 1:
            os._exit(9)
        return super().solve(problem)


if __name__ == "__main__":
    scenario, backend, directory, rank, world_size = sys.argv[1:]
    if backend == "nccl":
        torch.cuda.set_device(int(rank))
    timeout = timedelta(seconds=120)
    gc.disable()
    dist.init_process_group(
        None if backend == "gloo" and not torch.cuda.is_available() else backend,
        f"file://{directory}/rendezvous",
        timeout,
        int(world_size),
        int(rank),
    )
    if scenario == "crash":
        result = impute(make_random_graph(), CrashingImputer())
        checkpoint.save({"x": result.x}, checkpoint_id=f"{directory}/filled")
    else:
        check_results_and_checkpoints(Path(directory))
        check_only_local_columns_are_read(Path(directory))
        check_errors_reach_every_rank()
        print("done")
    dist.destroy_process_group()
    # A thread that outlives the group can abort the interpreter's exit.
    thread_names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert not [name for name in thread_names if "gloo" in name]
