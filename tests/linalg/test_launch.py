import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch

from pyg_fair_impute import FeaturePropagation
from pyg_fair_impute.linalg.backends.numba import cholesky
from pyg_fair_impute.linalg.numba_runtime import launch
from tests.support.graphs import make_random_graph


@pytest.fixture
def restore_thread_count():
    thread_count = torch.get_num_threads()
    yield
    torch.set_num_threads(thread_count)


@pytest.mark.usefixtures("restore_thread_count")
def test_kernels_use_torchs_thread_count_and_agree_across_thread_counts():
    data = make_random_graph(20_000, 40, degree=20)
    results = []
    for thread_count in 1, 2:
        torch.set_num_threads(thread_count)
        assert launch.get_thread_count() == min(thread_count, numba.config.NUMBA_NUM_THREADS)
        results.append(FeaturePropagation(epsilon=0)(data).x)
        assert torch.get_num_threads() == thread_count
    torch.testing.assert_close(*results)


def test_results_are_bitwise_independent_of_the_panel_width(monkeypatch):
    data = make_random_graph(5000, 21, rate=0.9)
    results = []
    for width in 8, 16:
        monkeypatch.setattr(cholesky, "_select_panel_width", lambda *_, width=width: width)
        results.append(FeaturePropagation()(data).x)
    assert torch.equal(*results)


@pytest.mark.slow
def test_precompile_covers_every_kernel_signature():
    """A kernel gains an overload whether it is compiled or loaded from the disk cache."""
    script = """
import gc, numba, torch
from torch_geometric.data import Batch
from pyg_fair_impute import FairProjection, FairQuantiles, FeaturePropagation, audit
from pyg_fair_impute.precompile import compile_kernels
from tests.support.graphs import make_random_graph
from tests.support.imputers import ALL_IMPUTERS

def get_overloads():
    kernels = [k for k in gc.get_objects() if issubclass(type(k), numba.core.dispatcher.Dispatcher)]
    return {(k.py_func.__qualname__, signature) for k in kernels for signature in k.overloads}

compile_kernels()
precompiled = get_overloads()
for width, weighted, dtype in (1, False, None), (45, True, None), (12, False, torch.float64):
    data = make_random_graph(21_000, width, 3, 0.8, 6, weighted, dtype=dtype)
    for make_imputer in ALL_IMPUTERS.values():
        make_imputer(epsilon=0.1, infeasible="closest")(data)
    filled = FeaturePropagation(epsilon=0.1).fit(data)(data)
    for transform in FairProjection("observed"), FairQuantiles():
        transform.fit(filled)(filled)
    data.edge_index = data.edge_index.int()
    FeaturePropagation(epsilon="observed")(Batch.from_data_list([data, data]))
    audit(data, FeaturePropagation(epsilon=0.1))
assert precompiled and get_overloads() == precompiled, get_overloads() - precompiled
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_concurrent_calls_match_sequential_calls():
    graphs = [make_random_graph(20_000, 12, degree=20, seed=seed) for seed in range(4)]
    imputer = FeaturePropagation()
    with ThreadPoolExecutor(4) as pool:
        for result, graph in zip(pool.map(imputer, graphs), graphs, strict=True):
            torch.testing.assert_close(result.x, imputer(graph).x)


@pytest.mark.slow
def test_a_second_process_loads_cached_kernels_without_warnings():
    script = """
import warnings, numba.core.event
from pyg_fair_impute import FeaturePropagation
from tests.support.graphs import make_random_graph

warnings.simplefilter("error")
with numba.core.event.install_recorder("numba:compile") as compile_events:
    FeaturePropagation(epsilon=0)(make_random_graph(20_000, 12, degree=20))
print(len(compile_events.buffer))
"""
    runs = [subprocess.run([sys.executable, "-c", script], capture_output=True) for _ in range(2)]
    assert [(run.returncode, run.stderr) for run in runs] == [(0, b"")] * 2
    assert int(runs[1].stdout) == 0
