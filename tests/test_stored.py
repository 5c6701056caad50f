"""Files that earlier releases wrote. Never regenerate them: every release must open them."""

import pickle
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch_geometric.transforms as T
from pandas.testing import assert_frame_equal
from torch_geometric.data import Data, HeteroData

from pyg_fair_impute import (
    FairHops,
    FairProjection,
    FairQuantiles,
    FeaturePropagation,
    GlobalMean,
    RegressionPropagation,
    load,
    to_frame,
)
from pyg_fair_impute.datasets import two_group_sbm
from pyg_fair_impute.evaluation import Synthetic, read_sweep, sweep

STORED = Path(__file__).with_name("stored")

# The pickles hold estimators of the scikit-learn that wrote them.
allow_older_sklearn = pytest.mark.filterwarnings(
    "ignore::sklearn.exceptions.InconsistentVersionWarning"
)


def load_tensors(name):
    return torch.load(STORED / name, weights_only=True)


@pytest.fixture(params=["as stored", "saved again", "pickled again"])
def load_fitted(request, tmp_path):
    """Return a function that loads a stored fit, and may pass it through the current format."""

    def load_stored_fit(name):
        fitted = load(STORED / name)
        if request.param == "saved again":
            fitted.save(tmp_path / name)
            assert torch.load(tmp_path / name, weights_only=True)["version"] == 2
            return load(tmp_path / name)
        return fitted if request.param == "as stored" else pickle.loads(pickle.dumps(fitted))

    return load_stored_fit


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_saved_graph_keeps_its_names(weights_only):
    data = Data.from_dict(torch.load(STORED / "graph_3fcf46d.pt", weights_only=weights_only))
    table = to_frame(FeaturePropagation()(data))
    assert table.index.name == "id"
    assert table.to_dict("index") == {
        "a": {"age": 24, "pay": 21},
        "b": {"age": 24, "pay": 23},
        "c": {"age": 58, "pay": 56},
        "d": {"age": 61, "pay": 56},
    }


def test_a_saved_graph_keeps_its_categories_and_dtypes():
    data = Data.from_dict(torch.load(STORED / "graph_with_categories.pt", weights_only=True))
    table = to_frame(GlobalMean()(data))
    assert table.loc[1].astype(str).tolist() == ["cook", "2", "2024-01-03 00:00:00"]
    assert table["cars"].dtype == "Int64"


def test_a_sweep_opens_and_resumes(tmp_path):
    path = shutil.copy(STORED / "sweep_3fcf46d.jsonl", tmp_path)
    before = read_sweep(path)
    assert before.discrimination_risk.round(3).tolist() == [0.698, 0.05, 0.707, 0.05]
    graphs, imputers = {"sbm": two_group_sbm(200)}, {"fp": FeaturePropagation(projection="once")}
    options = {"epsilons": [None, 0.05], "models": [], "seeds": range(3), "progress": False}
    after = sweep(path, graphs, imputers, **options)
    assert_frame_equal(after[:4], before)
    fresh = sweep(tmp_path / "new.jsonl", graphs, imputers, **options)
    # Two solves agree to within the promised error.
    assert_frame_equal(after, fresh, atol=1e-3)


def test_a_sweep_started_with_once_resumes_only_with_once(tmp_path):
    path = shutil.copy(STORED / "sweep_version_1.jsonl", tmp_path)
    graphs = {"sbm": Synthetic(120, num_features=3)}
    rates = [{0: 0.2, 1: 0.6}, {0: 0, 1: 0}]
    options = {"rates": rates, "epsilons": [None, 0], "seeds": range(2), "progress": False}
    with pytest.raises(ValueError, match="pass projection='once'"):
        sweep(path, graphs, {"mean": GlobalMean()}, **options)
    assert len(sweep(path, graphs, {"mean": GlobalMean(projection="once")}, **options)) == 8


def test_a_sweep_rejects_a_changed_projection_after_an_external_transform(tmp_path):
    def run_sweep(**options):
        imputers = {
            "external": T.Compose([T.ToUndirected(), lambda d: d.update({"x": d.x.nan_to_num()})])
        }
        common = {"epsilons": ["observed", 0], "models": [], "seeds": [0], "progress": False}
        return sweep(tmp_path / "rows", {"g": Synthetic(120)}, imputers, **common, **options)

    rows = run_sweep(projection="once")
    assert rows.epsilon.tolist() == ["observed", 0]
    assert "projection" not in rows.attrs["settings"]["options"]
    with pytest.raises(ValueError, match="pass projection='once'"):
        run_sweep()


@pytest.mark.parametrize("name", ["propagation", "regression", "confidence", "quantiles"])
def test_a_fitted_transform_serves_unchanged_results(name, load_fitted):
    request = load_tensors("fitted_1_requests.pt")[name]
    expected = request.pop("result")
    x = load_fitted(f"fitted_1_{name}.pt")(Data(**request)).x
    torch.testing.assert_close(x, expected, rtol=0, atol=1e-3)


def test_fitted_hops_through_another_node_type_serve_unchanged_results(load_fitted):
    request = load_tensors("fitted_1_hops_request.pt")
    served = load_fitted("fitted_1_hops.pt")(HeteroData.from_dict(request["graph"]))
    torch.testing.assert_close(served["user"].x1, request["result"])


@pytest.mark.parametrize("name", ["feature", "regression"])
def test_a_fitted_file_of_the_last_release_serves_unchanged_results(name, load_fitted):
    stored = load_tensors("fitted_0e673f2_expected.pt")
    request = Data(x=stored["x"], edge_index=stored["edge_index"], sens=stored["sens"])
    torch.testing.assert_close(load_fitted(f"fitted_{name}_0e673f2.pt")(request).x, stored[name])


def test_a_fitted_file_of_version_2_serves_unchanged_results(load_fitted):
    """The fit had complete columns. The request has isolated nodes, ids, and equal rows."""
    request = load_tensors("fitted_2_regression_request.pt")
    expected = request.pop("result")
    torch.testing.assert_close(load_fitted("fitted_2_regression.pt")(Data(**request)).x, expected)


def test_a_fitted_shift_with_bounds_serves_unchanged_results(load_fitted):
    request = load_tensors("fitted_shift_0e673f2_request.pt")
    expected = request.pop("result")
    assert torch.equal(load_fitted("fitted_shift_0e673f2.pt")(Data(**request)).x, expected)


@allow_older_sklearn
def test_pickled_trees_serve_unchanged_results_and_pickle_again_in_the_versioned_format():
    stored = load_tensors("fitted_trees_0e673f2_request.pt")
    migrated = pickle.loads((STORED / "fitted_trees_0e673f2.pkl").read_bytes())
    content = pickle.dumps(migrated)
    assert b"pyg_fair_impute.methods" not in content
    for fitted in migrated, pickle.loads(content):
        assert repr(fitted) == stored["repr"]
        assert torch.equal(fitted(Data(x=stored["x"], sens=stored["sens"])).x, stored["result"])


@allow_older_sklearn
def test_a_pickled_fair_imputer_serves_unchanged_results():
    imputer = pickle.loads((STORED / "fair_imputer_0e673f2.pkl").read_bytes())
    table, expected = (
        pd.read_csv(STORED / f"fair_imputer_0e673f2_{name}.csv") for name in ("input", "expected")
    )
    assert table.isna().any(axis=None)
    assert_frame_equal(imputer.transform(table), expected)
    assert_frame_equal(pickle.loads(pickle.dumps(imputer)).transform(table), expected)


def test_a_sweep_over_fitted_and_correcting_transforms_resumes(tmp_path):
    path = shutil.copy(STORED / "sweep_0e673f2.jsonl", tmp_path)
    before = read_sweep(path)
    imputers = {
        "fitted": load(STORED / "fitted_shift_0e673f2.pt"),
        "projection": T.Compose([GlobalMean(), FairProjection(0.1)]),
        "quantiles": T.Compose([RegressionPropagation(), FairQuantiles(), FairHops()]),
    }
    options = {"epsilons": [None], "models": [], "seeds": range(2), "progress": False}
    after = sweep(path, {"sbm": two_group_sbm(120)}, imputers, **options)
    assert len(after) == 6
    assert_frame_equal(after[:3], before)
