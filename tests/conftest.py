"""Command-line options, Hypothesis profiles, and the fixtures for devices and backends."""

import os
import re
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    # Triton reads this when it is imported, which importing PyG causes.
    os.environ["TRITON_INTERPRET"] = "1"

from benchmarks.simulated_gpu import simulate_gpu
from pyg_fair_impute.linalg.backends import dispatch
from tests.support.backends import force_backend

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), derandomize=False, max_examples=1000
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption(
        "--simulate-gpu", action="store_true", help="run CUDA tests on a simulated GPU"
    )
    parser.addoption("--skip-missing", action="store_true", help="skip tests that lack a package")


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _skip_if_module_missing((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _skip_if_module_missing((yield), item)


def _skip_if_module_missing(report, node):
    if report.failed and node.config.getoption("skip_missing"):
        match = re.search(r"ModuleNotFoundError: No module named '(\w+)'", report.longreprtext)
        if match:
            report.outcome = "skipped"
            report.longrepr = (str(node.path), 0, f"needs {match[1]}")
    return report


@contextmanager
def _use_device(name, request, monkeypatch):
    """Yield the device ``name``. Without a GPU, "cuda" is skipped, or simulated on request."""
    is_simulated = name == "cuda" and not torch.cuda.is_available()
    if is_simulated and not request.config.getoption("simulate_gpu"):
        pytest.skip("no CUDA device")
    if is_simulated and request.path.parent.name in ("nn", "evaluation"):
        pytest.skip("the simulated GPU cannot hold a model")
    if is_simulated:  # Triton's interpreter would take hours. Triton is tested separately.
        monkeypatch.setattr(dispatch, "is_triton_available", lambda: False)
    with simulate_gpu() if is_simulated else nullcontext():
        yield torch.device(name)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """Run a test on each device."""
    with _use_device(request.param, request, monkeypatch) as torch_device:
        yield torch_device


@pytest.fixture(scope="session")
def data_root():
    """Return the directory that holds the real graphs' raw files."""
    root = os.environ.get("PYG_FAIR_IMPUTE_DATA")
    if not root:
        pytest.skip("set PYG_FAIR_IMPUTE_DATA to the parent of german/, bail/, credit/ and Cora/")
    return Path(root)


@pytest.fixture(params=["default", "torch", "numba", "cuda"])
def backend(request, monkeypatch):
    """Run a test on each backend, whatever the size of its input, and yield the device.

    "default" forces nothing, so a tiny graph uses the dense solver. The backend applies to the
    whole test: to compare two backends, compute the expected value inside ``force_backend``.
    """
    device_name = "cuda" if request.param == "cuda" else "cpu"
    # In a CUDA test, CPU tensors use torch's kernels.
    cpu_backend = "numba" if request.param == "numba" else "torch"
    with (
        nullcontext() if request.param == "default" else force_backend(cpu_backend),
        _use_device(device_name, request, monkeypatch) as torch_device,
    ):
        yield torch_device
