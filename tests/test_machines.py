"""Behavior on other platforms, and in unusual process and file system configurations."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import pyg_fair_impute
from pyg_fair_impute import FeaturePropagation, GlobalMean, MaskFeatures, SimilarityGraph, metrics
from pyg_fair_impute.distributed import stream
from pyg_fair_impute.linalg.numba_runtime import launch
from tests.support.graphs import make_random_graph, nan

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fork and /proc")

IMPUTE_SCRIPT = """
import torch, pyg_fair_impute as fair
from tests.support.graphs import make_random_graph
data = make_random_graph(60_000)
torch.testing.assert_close(fair.GlobalMean()(data).x[0], data.x.nanmean(0))
"""
SIMILARITY_SCRIPT = "assert fair.SimilarityGraph()(make_random_graph(150)).num_edges >= 150\n"


def run_script(script, **environment):
    """Run ``script`` in a new interpreter, assert that it succeeds, and return its stdout."""
    command = [sys.executable, "-c", script]
    result = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def package_copy(tmp_path):
    """A copy of the package with no cache, and the preamble that makes a script import it."""
    package_directory = tmp_path / "pyg_fair_impute"
    shutil.copytree(
        Path(pyg_fair_impute.__file__).parent,
        package_directory,
        ignore=shutil.ignore_patterns("__pycache__"),
    )
    return package_directory, f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"


@pytest.mark.slow
def test_changing_inlined_code_invalidates_the_kernel_cache(package_copy):
    package_directory, preamble = package_copy
    script = f"""{preamble}
import torch
from pyg_fair_impute.linalg import Segments
print(int(Segments(None, 1, 300_000, torch.device("cpu")).sum(torch.ones(300_000, 1))))
"""
    assert run_script(script) == "300000\n"
    simd_path = package_directory / "linalg/numba_runtime/simd.py"
    source = simd_path.read_text(encoding="utf-8")
    simd_path.write_text(source.replace('"fadd"', '"fsub"'), encoding="utf-8")
    assert run_script(script) == "-300000\n"


@pytest.mark.slow
def test_kernels_run_without_a_writable_cache_directory(package_copy, tmp_path):
    """Regular files take the paths of the cache directories, which also blocks root."""
    package_directory, preamble = package_copy
    for package in package_directory.rglob("__init__.py"):
        package.with_name("__pycache__").touch()
    regular_file = tmp_path / "file"
    regular_file.touch()
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(regular_file))
    run_script(preamble + IMPUTE_SCRIPT + SIMILARITY_SCRIPT, NUMBA_CACHE_DIR="", **environment)
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.slow
def test_transforms_run_with_numba_jit_disabled():
    run_script(IMPUTE_SCRIPT + SIMILARITY_SCRIPT, NUMBA_DISABLE_JIT="1")


@pytest.mark.slow
def test_the_multiprocessing_start_method_stays_unset():
    script = """
import multiprocessing
fair.FeaturePropagation(progress=True)(make_random_graph())
multiprocessing.set_start_method("spawn")
"""
    run_script(IMPUTE_SCRIPT + script)


@linux_only
@pytest.mark.parametrize("first_import", ["import pyg_fair_impute", ""])
@pytest.mark.slow
def test_kernels_run_in_a_child_forked_after_parallel_numba_code(first_import):
    script = f"""
import os, numba, numpy, torch
{first_import}
assert numba.njit(parallel=True)(lambda x: x.sum())(numpy.ones(10_000)) == 10_000
if not os.fork():
    torch.set_num_threads(2)
    from pyg_fair_impute.linalg import Segments
    x = torch.from_numpy(numpy.ones((300_000, 1)))
    os._exit(int(Segments(None, 1, len(x), x.device).sum(x)) != 300_000)
assert os.wait()[1] == 0
"""
    run_script(script)


@pytest.mark.slow
def test_numba_avoids_the_openmp_threading_layer_on_macos():
    # Without TBB, Numba's default choice is OpenMP.
    preamble = """
import sys, numba, torch, pyg_fair_impute, tests.support.graphs
sys.platform = "darwin"
sys.modules["numba.np.ufunc.tbbpool"] = None
torch.set_num_threads(2)
"""
    script = preamble + IMPUTE_SCRIPT + "print(numba.threading_layer())"
    assert run_script(script, NUMBA_NUM_THREADS="2") == "workqueue\n"


def test_chunk_boundaries_do_not_overflow_if_numpy_defaults_to_int32(monkeypatch):
    arange = np.arange
    monkeypatch.setattr(np, "arange", lambda n, dtype=np.int32: arange(n, dtype=dtype))
    assert launch.split_evenly(2**30, 8).tolist() == [2**27 * chunk for chunk in range(9)]
    rowptr = np.array([0, 2**30, 2**31 - 1], np.int32)
    assert launch.split_csr_rows(rowptr, row_cost=8, chunk_count=2).tolist() == [0, 1, 2]


class MockMpsTensor(torch.Tensor):
    """A mock of a tensor on Apple's GPU: it reports the device mps, and raises on float64."""

    device, is_cpu = torch.device("mps"), False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs or {})
        if (
            isinstance(result, MockMpsTensor)
            and result.as_subclass(torch.Tensor).dtype == torch.float64
        ):
            raise TypeError("MPS has no float64")
        return result


class MockMpsTransferMode(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        arguments = *args[1:], *(kwargs or {}).values()
        devices = [argument for argument in arguments if isinstance(argument, torch.device)]
        if function in (torch.Tensor.to, torch.as_tensor) and devices and torch.is_tensor(args[0]):
            with torch._C.DisableTorchFunctionSubclass():
                return args[0].as_subclass(
                    MockMpsTensor if devices[0].type == "mps" else torch.Tensor
                )
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "transform",
    [
        FeaturePropagation(epsilon=0.1),
        MaskFeatures({0: 0.2, 1: 0.4}, seed=0),
        SimilarityGraph(),
        pyg_fair_impute.CapDegree(),
    ],
)
def test_mps_is_computed_on_the_cpu_and_returned_on_the_device(transform):
    data = make_random_graph(weighted=True)
    expected = transform(data)
    with MockMpsTransferMode():
        result = transform(data.clone().apply(lambda tensor: tensor.as_subclass(MockMpsTensor)))
        if isinstance(transform, FeaturePropagation):
            assert metrics.discrimination_risk(result) == metrics.discrimination_risk(expected)
    for key, value in expected.items():
        assert result[key].device.type == "mps"
        torch.testing.assert_close(result[key].as_subclass(torch.Tensor), value, equal_nan=True)


@linux_only
def test_a_full_disk_raises_at_preallocation_and_leaves_no_files(tmp_path, monkeypatch):
    allocated_bytes = []
    posix_fallocate = os.posix_fallocate

    def allocate_until_full(file, start, size):
        if allocated_bytes:
            raise OSError(errno.ENOSPC, "No space left on device")
        posix_fallocate(file, start, size)
        allocated_bytes.append(512 * os.fstat(file).st_blocks)

    monkeypatch.setattr(os, "posix_fallocate", allocate_until_full)
    with pytest.raises(OSError, match="No space"):
        stream(make_random_graph(10_000), GlobalMean(), tmp_path / "filled")
    assert allocated_bytes[0] >= 160_000
    assert not list(tmp_path.iterdir())


@linux_only
def test_a_failed_stream_has_unmapped_its_files(tmp_path):
    data = make_random_graph()
    data.x[:, 3] = nan
    with pytest.raises(ValueError, match="no known value") as exc_info:
        stream(data, GlobalMean(), tmp_path / "filled", block_columns=1)
    assert exc_info.value.__traceback__
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


LONG_SOLVE_SCRIPT = """
import signal, torch, pyg_fair_impute as fair
from tests.support.graphs import make_sparse_grid
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
torch.set_num_threads(1)
data = make_sparse_grid(700, known=2)
data.x = data.x.double().repeat(1, 16)
try:
    fair.FeaturePropagation(max_iter=2)(data)
except fair.ConvergenceError:
    fair.FeaturePropagation(progress=True)(data)
"""


@linux_only
@pytest.mark.slow
def test_a_long_solve_updates_the_progress_bar_and_handles_sigint():
    with subprocess.Popen(
        [sys.executable, "-c", LONG_SOLVE_SCRIPT], stderr=subprocess.PIPE
    ) as process:
        stderr = b""
        while stderr.count(b"steps") < 2 and process.poll() is None:
            stderr += process.stderr.read1()
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate()[1]
    assert b"100%" not in stderr
