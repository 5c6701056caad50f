import subprocess
import sys

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Batch, Data, HeteroData

from pyg_fair_impute import FairProjection, FeaturePropagation, GlobalMean, InfeasibleError
from pyg_fair_impute.distributed import stream
from tests.support.graphs import make_random_graph, nan
from tests.support.imputers import every_imputer
from tests.support.oracles import assert_within_tol, compute_risk


@every_imputer
def test_matches_the_imputer_or_raises_if_it_mixes_columns(make, device):
    data = make_random_graph(columns=7, weighted=True)
    data.x[:, 5] = nan
    imputer = make(epsilon=torch.linspace(0, 0.3, 7), fill_value=torch.arange(7))
    if imputer.mixes_columns:
        with pytest.raises(ValueError, match=f"{type(imputer).__name__} fills a column from"):
            stream(data, imputer)
        return
    result = stream(data, imputer, device=device, block_columns=3)
    assert_within_tol(result.x, imputer(data).x.double(), tol=2e-3)
    assert (compute_risk(result.x, data.sens) <= torch.linspace(0, 0.3, 7) + 1e-5).all()
    assert torch.equal(result.missing_mask, data.x.isnan())
    assert result.edge_index is data.edge_index


def test_supports_a_batch_and_per_column_bounds():
    batch = GlobalMean()(Batch.from_data_list([make_random_graph(seed=seed) for seed in range(3)]))
    project = FairProjection(0.1, bounds=(-torch.arange(2, 6), 4))
    assert torch.equal(stream(batch, project, block_columns=3).x, project(batch).x)


@pytest.mark.parametrize("order", ["C", "F"])
def test_streams_between_memory_maps_in_the_same_order(order, tmp_path):
    data = make_random_graph(columns=5)
    expected = FeaturePropagation()(data)
    np.save(tmp_path / "x.npy", np.array(data.x.nan_to_num(9).numpy(), order=order))
    np.save(tmp_path / "mask.npy", data.x.isnan().numpy())
    data.x, data.missing_mask = (np.load(tmp_path / f"{name}.npy", "r") for name in ("x", "mask"))
    result = stream(data, FeaturePropagation(), tmp_path / "filled", block_columns=2)
    stored = np.load(tmp_path / "filled/x.npy")
    assert stored.flags[order]
    assert torch.equal(result.x, torch.from_numpy(stored))
    torch.testing.assert_close(result.x, expected.x)
    assert np.array_equal(np.load(tmp_path / "filled/missing_mask.npy"), expected.missing_mask)
    with pytest.raises(ValueError, match="must be new"):
        stream(data, GlobalMean(), tmp_path / "filled")
    assert np.array_equal(np.load(tmp_path / "filled/x.npy"), stored)


def test_errors_use_global_column_indices_and_leave_no_file(tmp_path):
    data = make_random_graph(columns=7)
    data.x[:, 3], data.x[:, 6] = data.sens, 2 * data.sens
    with pytest.raises(InfeasibleError, match=r"(?s)in column 3.*in column 6") as exc_info:
        stream(data, GlobalMean(epsilon=0.5), tmp_path / "filled", block_columns=2)
    assert (exc_info.value.columns, exc_info.value.min_epsilon) == ([3, 6], [1, 2])
    assert exc_info.value.feasible_epsilon == [0.5, 0.5, 0.5, 1, 0.5, 0.5, 2]
    data.x[:, 5] = nan
    with pytest.raises(ValueError, match="no known value in column 5"):
        stream(data, GlobalMean(), tmp_path / "filled", block_columns=2)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "imputer", "message"),
    [
        (make_random_graph(), T.Compose([GlobalMean()]), "got Compose"),
        (HeteroData(), GlobalMean(), "got HeteroData"),
        (Data(x=torch.zeros(3)), GlobalMean(), r"shape \[N, F\]"),
        (Data(x=torch.zeros(3, 2), missing_mask=torch.zeros(3, 4)), GlobalMean(), r"\[3, 2\]"),
        (make_random_graph(), GlobalMean(epsilon=[0] * 5), "each of the 4 columns"),
        (Data(x=torch.zeros(3, 2)), FeaturePropagation(), "neither edge_index nor adj_t"),
    ],
)
def test_invalid_input_raises(data, imputer, message):
    with pytest.raises(ValueError, match=message):
        stream(data, imputer, block_columns=2)


@pytest.mark.skipif(sys.platform != "linux", reason="relies on Linux's RLIMIT_DATA")
@pytest.mark.slow
def test_streams_an_x_larger_than_the_memory_limit(tmp_path):
    command = [sys.executable, "-m", "tests.distributed.memory_limit_program", tmp_path]
    assert float(subprocess.check_output(command)) == pytest.approx(0.01, abs=1e-5)
