"""Tests with real processes, which communicate over the loopback interface."""

import os
import re
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as checkpoint

from pyg_fair_impute import FeaturePropagation, GlobalMean
from pyg_fair_impute.distributed import impute
from pyg_fair_impute.distributed.ranks import _get_device_mesh
from tests.support.graphs import make_random_graph

LOOPBACK_ENV = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"}
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


def run_ranks(scenario, backend, directory, world_size):
    """Run rank_program.py on each rank, and return the exit codes and the outputs."""
    command = [sys.executable, "-m", "tests.distributed.rank_program", scenario, backend, directory]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [
        subprocess.Popen([*command, str(rank), str(world_size)], env=LOOPBACK_ENV, **pipes)
        for rank in range(world_size)
    ]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], outputs


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=requires_cuda)])
@pytest.mark.slow
def test_results_checkpoints_and_errors_on_every_rank(backend, tmp_path):
    world_size = 3 if backend == "gloo" else torch.cuda.device_count()
    exit_codes, outputs = run_ranks("success", backend, tmp_path, world_size)
    assert exit_codes == [0] * world_size, "\n".join(outputs)
    assert all(output.endswith("done\n") for output in outputs)


@pytest.mark.slow
def test_crashed_rank_fails_the_job_with_no_output(tmp_path):
    exit_codes, outputs = run_ranks("crash", "gloo", tmp_path, 2)
    assert exit_codes == [1, 9]
    # Rank 0 reports the lost connection, and does not wait for the timeout.
    assert re.search("Connection (closed|reset) by peer|Broken pipe", outputs[0]), outputs[0]
    assert not (tmp_path / "filled").exists()


def test_raises_without_a_process_group():
    with pytest.raises(ValueError, match="torchrun"):
        impute(make_random_graph(), GlobalMean())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.slow
def test_example_script_runs_under_torchrun(tmp_path):
    data = make_random_graph(columns=5)
    for name in "x", "edge_index", "sens":
        np.save(tmp_path / f"{name}.npy", data[name].numpy())
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    script = ["examples/impute_distributed.py", tmp_path, tmp_path / "filled", "--epsilon=0.05"]
    subprocess.run([*torchrun, *address, *script], env=LOOPBACK_ENV, check=True, timeout=300)
    loaded = {"x": torch.empty(60, 5)}
    checkpoint.load(loaded, checkpoint_id=tmp_path / "filled")
    torch.testing.assert_close(loaded["x"], FeaturePropagation(epsilon=0.05)(data).x)


@pytest.mark.parametrize(
    ("config", "device"), [("cpu:gloo,cuda:nccl", "cuda"), ("cpu:gloo,cuda:gloo", "cpu")]
)
def test_default_process_group_selects_cuda_only_with_nccl(config, device, monkeypatch):
    return_values = {
        "is_initialized": True,
        "get_backend": "undefined",
        "get_backend_config": config,
        "get_world_size": 2,
    }
    for name, value in return_values.items():
        monkeypatch.setattr(torch.distributed, name, lambda value=value: value)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        "pyg_fair_impute.distributed.ranks.DeviceMesh", lambda device_type, _: device_type
    )
    assert _get_device_mesh(make_random_graph()) == device
