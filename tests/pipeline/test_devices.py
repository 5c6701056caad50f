"""Backend selection, the device of new tensors, and a call's use of GPU memory."""

import pytest
import torch
from torch_geometric.data import Batch

from benchmarks.simulated_gpu import simulate_gpu
from pyg_fair_impute import FeaturePropagation, MaskFeatures
from pyg_fair_impute.distributed import stream
from pyg_fair_impute.linalg import blocks
from pyg_fair_impute.linalg.backends import BACKENDS, dispatch
from tests.support.backends import force_backend
from tests.support.graphs import make_random_graph
from tests.support.imputers import every_imputer


@pytest.mark.parametrize(("outer", "inner"), [("torch", "numba"), ("numba", "torch")])
@pytest.mark.parametrize("entry_count", [1, 10**6])
def test_innermost_forced_backend_is_selected_at_any_size(outer, inner, entry_count):
    """Otherwise the tests that compare two backends would compare one with itself."""
    x = torch.zeros(entry_count)
    expected = BACKENDS.load_kernels(inner)
    assert expected is not BACKENDS.load_kernels(outer)
    with force_backend(outer), force_backend(inner):
        assert BACKENDS.select_by_size(entry_count, x) is expected
        assert BACKENDS.select_by_device(x) is expected


def assert_ignores_default_device(transform, data):
    expected = transform(data).x
    with torch.device("meta"):
        actual = transform(data).x
    torch.testing.assert_close(actual, expected, equal_nan=True)


@every_imputer
@pytest.mark.parametrize("sizes", [(30,), (200, 150)])
@pytest.mark.slow
def test_imputers_ignore_the_default_device(make, sizes, backend):
    batch = Batch.from_data_list(
        [make_random_graph(node_count, groups=3, weighted=True) for node_count in sizes]
    )
    assert_ignores_default_device(
        make(epsilon=0.1, fill_value=0, infeasible="closest"), batch.to(backend)
    )


@pytest.mark.parametrize("projection", ["match", "once"])
def test_options_and_masking_ignore_the_default_device(projection, backend):
    data = make_random_graph(200, groups=3).to(backend)
    data.race = ["a", "b", "?", "a"] * 50
    options = {"sens": ("sens", "race"), "unknown_group": "?", "bounds": (-1, 1), "max_shift": 0.1}
    imputer = FeaturePropagation(epsilon=0, infeasible="closest", projection=projection, **options)
    assert_ignores_default_device(imputer, data)
    assert_ignores_default_device(MaskFeatures({0: 0.1, 1: 0.5, 2: 0}, seed=0), data)


@pytest.fixture
def no_triton(monkeypatch):
    monkeypatch.setattr(dispatch, "is_triton_available", lambda: False)


def test_simulated_gpu_rejects_device_errors_and_counts_operations():
    with simulate_gpu() as counts:
        x = torch.arange(3.0, device="cuda")
        assert (x[1:] + 1).sum().item() == 5
        assert +counts == {"launches": 3, "reads": 1}
        with pytest.raises(RuntimeError, match="two devices"):
            x + torch.ones(3)
        with pytest.raises(TypeError, match="NumPy"):
            x.numpy()
        assert x.cpu().numpy().sum() == 3


@every_imputer
@pytest.mark.parametrize("groups", [3, 12])
@pytest.mark.slow
def test_gpu_code_path_matches_the_cpu(make, groups, no_triton):
    data = make_random_graph(200, groups=groups, degree=8, dtype=torch.float64)
    data.x[-1, 0] = 500
    tol_option = {"tol": 1e-9} if hasattr(make(), "tol") else {}
    imputer = make(epsilon=0.1, infeasible="closest", **tol_option)
    with simulate_gpu():
        x = imputer(data.clone().to("cuda")).x.cpu()
    torch.testing.assert_close(x.sort(0).values, imputer(data).x.sort(0).values, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("gib", "rows", "width"),
    [(80, 10**6, 128), (16, 10**6, 64), (4, 10**6, 16), (1, 10**6, 4), (1, 10**8, 1)],
)
def test_block_width_depends_on_free_gpu_memory(gib, rows, width):
    with simulate_gpu(gib * 2**30):
        assert next(blocks.iter_column_blocks(rows, 1000, torch.device("cuda"))) == slice(0, width)


@pytest.mark.parametrize("projection", ["match", "once", "each_step"])
@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.slow
def test_call_fits_in_limited_gpu_memory(projection, streamed, no_triton, monkeypatch):
    """The GPU holds 8 times ``x``, or 3 times when streaming. A single block would need more."""
    monkeypatch.setattr(blocks, "_MIN_GPU_ENTRIES", 1)
    data = make_random_graph(1000, 160, groups=3, dtype=torch.float64)
    imputer = FeaturePropagation(epsilon=0.1, projection=projection)
    capacity = (3 if streamed else 8) * data.x.nbytes
    peaks = []
    for memory in capacity, 1000 * capacity:
        with simulate_gpu(memory) as counts:
            if streamed:
                stream(data, imputer, device="cuda")
            else:
                imputer(data.clone().to("cuda"))
        peaks.append(counts.peak_bytes)
    assert peaks[0] < capacity < peaks[1]
