import signal
import subprocess
import sys
from dataclasses import asdict

import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from torch_geometric.nn import GCNConv
from torch_geometric.transforms import BaseTransform

from pyg_fair_impute import FeaturePropagation, GlobalMean, MaskFeatures, metrics
from pyg_fair_impute.datasets import two_group_sbm
from pyg_fair_impute.evaluation import (
    Recipe,
    Synthetic,
    evaluate,
    read_sweep,
    summarize,
    sweep,
)

SETTINGS = {
    "datasets": {"sbm": Synthetic(120, num_features=3)},
    "imputers": {"mean": GlobalMean(), "fp": FeaturePropagation()},
    "rates": [{0: 0.2, 1: 0.6}],
    "epsilons": [None, 0.0],
    "models": ["linear", "gcn"],
    "seeds": [0, 1],
    "max_epochs": 3,
    "progress": False,
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new directory" / "rows.jsonl"


def run_sweep(path, **overrides):
    return sweep(path, **SETTINGS | overrides)


class Constant(BaseTransform):
    """An imputer whose repr omits its option, and which modifies its input."""

    def __init__(self, value):
        self.value = value

    def forward(self, data):
        data.x[data.missing_mask] = self.value
        return data


def test_rows_match_direct_calls(path, device):
    rows = run_sweep(path, cuts=["argmax", "base_rate"], epsilons=[None, 0.0, 9.0], device=device)
    assert len(rows) == 2 * 3 * 2 * 2 * 2
    assert_frame_equal(rows, read_sweep(path))
    assert (rows[["rate_0", "rate_1"]] == [0.2, 0.6]).all(axis=None)
    for row in rows.itertuples():
        truth = two_group_sbm(120, num_features=3, seed=row.seed).to(device)
        imputer_class = {"mean": GlobalMean, "fp": FeaturePropagation}[row.imputer]
        imputer = imputer_class(epsilon=None if pd.isna(row.epsilon) else row.epsilon)
        data = imputer(MaskFeatures({0: 0.2, 1: 0.6}, seed=row.seed)(truth))
        expected = asdict(evaluate(data, row.model, row.seed, 3, cut=row.cut)) | {
            "discrimination_risk": metrics.discrimination_risk(data),
            "alpha": metrics.contraction_coefficient(data, imputer),
            "reconstruction_error": metrics.reconstruction_error(data, truth.x),
            "missing_error": metrics.reconstruction_error(data, truth.x, missing_only=True),
        }
        expected = {name: torch.nan if value is None else value for name, value in expected.items()}
        actual = {name: getattr(row, name) for name in expected}
        assert actual == pytest.approx(expected, nan_ok=True, abs=1e-6)


def test_resume_after_truncation_writes_identical_bytes(path):
    expected = run_sweep(path, seeds=[0])
    content = path.read_bytes()
    line_ends = [offset + 1 for offset, byte in enumerate(content) if byte == ord("\n")]
    for size in (
        0,
        20,
        line_ends[0] - 1,
        line_ends[0],
        line_ends[1] - 1,
        line_ends[1],
        line_ends[3] + 50,
        len(content),
    ):
        path.write_bytes(content[:size])
        assert_frame_equal(run_sweep(path, seeds=[0]), expected)
        assert path.read_bytes() == content


KILLED_SWEEP_SCRIPT = """
import os, signal, sys
from pyg_fair_impute.evaluation import masked_graph
from tests.evaluation.test_sweeps import run_sweep

train = masked_graph.train
calls = []

def train_or_kill(*args, **options):
    calls.append(1)
    if len(calls) == 6:
        os.kill(os.getpid(), signal.SIGKILL)
    return train(*args, **options)

masked_graph.train = train_or_kill
run_sweep(sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.slow
def test_resumes_after_sigkill(path, tmp_path, request):
    command = [sys.executable, "-c", KILLED_SWEEP_SCRIPT, str(path)]
    assert subprocess.run(command, cwd=request.config.rootpath).returncode == -signal.SIGKILL
    assert len(read_sweep(path)) == 5
    expected = run_sweep(tmp_path / "uninterrupted.jsonl")
    assert_frame_equal(run_sweep(path), expected)
    assert_frame_equal(read_sweep(path), expected)


def test_resume_does_not_recompute_stored_rows(path):
    built_models = []

    class RecordedModel(GCNConv):
        def __init__(self, *channels):
            super().__init__(*channels)
            built_models.append(self)

    models = {"recorded": RecordedModel}
    expected = run_sweep(path, models=models, seeds=[0])
    assert len(built_models) == len(expected) == 4
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
    built_models.clear()
    assert_frame_equal(run_sweep(path, models=models, seeds=[0]), expected)
    assert len(built_models) == 1


def test_seeds_can_be_added(path):
    run_sweep(path, seeds=[0], models=[])
    assert run_sweep(path, seeds=[2], models=[]).seed.tolist() == [2] * 4
    assert read_sweep(path).seed.tolist() == [0] * 4 + [2] * 4


def make_scaling_imputer(factor):
    return lambda data: data.update({"x": factor * data.x.nan_to_num()})


def make_perturbed_graph():
    data = two_group_sbm(120)
    data.x[5, 0] += 1e-3
    return data


@pytest.mark.parametrize(
    ("name", "original", "changed"),
    [
        ("datasets", {"g": two_group_sbm(120)}, {"g": make_perturbed_graph()}),
        ("datasets", {"g": Synthetic(120)}, {"g": Synthetic(120, inter=0.5)}),
        (
            "datasets",
            {"g": lambda seed: two_group_sbm(120)},
            {"g": lambda seed: make_perturbed_graph()},
        ),
        ("imputers", {"i": FeaturePropagation()}, {"i": FeaturePropagation(normalization="sym")}),
        ("imputers", {"i": Constant(0)}, {"i": Constant(1)}),
        ("imputers", {"i": make_scaling_imputer(1)}, {"i": make_scaling_imputer(2)}),
        ("rates", [0.5], [0.4]),
        ("epsilons", [None], [None, 0.1]),
        ("models", {"m": "linear"}, {"m": Recipe("linear", standardize=False)}),
        ("max_epochs", 1, 2),
        ("cuts", ["argmax"], ["base_rate"]),
        ("kind", "uniform", "structural"),
        ("noise", 1, 2),
        ("target", "y", "groups"),
    ],
)
def test_changed_settings_raise_and_leave_file_unchanged(name, original, changed, path):
    options = {"seeds": [0], "models": ["linear"], "epsilons": [None]}
    run_sweep(path, **options | {name: original})
    before = path.read_bytes()
    with pytest.raises(ValueError, match="holds results for other"):
        run_sweep(path, **options | {name: changed})
    run_sweep(path, **options | {name: original})
    assert path.read_bytes() == before


def test_epsilon_applies_to_arbitrary_transforms(path):
    def fill_with_noise(data):
        return data.update({"x": data.x.where(~data.missing_mask, torch.randn(120, 3))})

    imputers = {"=1+1": Constant(0), "one": Constant(1), "noisy": fill_with_noise}
    rows = run_sweep(path, imputers=imputers, models=[])
    assert rows.imputer.unique().tolist() == list(imputers)
    assert rows.alpha.isna().all()
    unconstrained = rows.epsilon.isna()
    assert rows[unconstrained].discrimination_risk.min() > 0.1
    assert rows[~unconstrained].discrimination_risk.max() < 1e-5
    assert rows[unconstrained & (rows.imputer == "=1+1")].missing_error.tolist() == [1, 1]
    path.unlink()
    assert_frame_equal(run_sweep(path, imputers=imputers, models=[]), rows)


def test_error_excludes_originally_missing_entries(path):
    data = MaskFeatures(0.3, seed=9)(two_group_sbm(120))
    rows = run_sweep(
        path, datasets={"g": data}, imputers={"0": Constant(0)}, models=[], epsilons=[None]
    )
    assert rows.missing_error.tolist() == [1, 1]


def test_infeasible_epsilon_gives_rows_without_metrics(path):
    rows = run_sweep(path, rates=[0, 0.5], seeds=[0], models=["linear"])
    failed = (rows.rate == "0.0") & (rows.epsilon == 0)
    assert rows.error[failed].str.startswith("InfeasibleError").tolist() == [True, True]
    assert rows.error[~failed].isna().all()
    assert rows.statistical_parity.isna().tolist() == failed.tolist()
    summary = summarize(rows, ["epsilon"])
    assert summary.failed.tolist() == [0, 2]
    assert summary.statistical_parity.isna().tolist() == [False, True]


def test_target_groups_reports_group_accuracy(path):
    graphs = {"g": Synthetic(200, intra=0.3, inter=0)}
    rows = run_sweep(
        path, datasets=graphs, target="groups", seeds=[0], epsilons=[None], max_epochs=20
    )
    assert rows[rows.model == "gcn"].group_accuracy.tolist() == [1, 1]
    assert rows.accuracy.isna().all()


def test_shows_progress(path, capsys):
    run_sweep(path, models=[])
    assert capsys.readouterr() == ("", "")
    run_sweep(path, models=[], seeds=[0, 1, 2], progress=True)
    assert "12/12" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"datasets": {"g": two_group_sbm(50)}, "target": "groups"}, "only Synthetic"),
        ({"datasets": {"g": [two_group_sbm(50)]}}, "must be a Data"),
        ({"imputers": [GlobalMean()]}, "must map"),
        ({"imputers": {"i": GlobalMean}}, "build it"),
        ({"imputers": {"i": GlobalMean(epsilon=0.1)}}, "move it to epsilons"),
        ({"rates": {0: 0.1, 1: 0.5}}, "rates must list"),
        ({"rates": [2]}, "rate must be"),
        ({"seeds": [0, 0]}, "each once"),
        ({"epsilons": [-1]}, "at least 0"),
        ({"models": "gcn"}, "models must list"),
        ({"models": ["cnn"]}, "model must be"),
    ],
)
def test_invalid_settings_raise_before_file_is_created(overrides, message, path):
    with pytest.raises(ValueError, match=message):
        run_sweep(path, **overrides)
    assert not path.exists()


@pytest.mark.parametrize(("imputer", "message"), [(None, "every NaN"), (id, "return the graph")])
def test_an_imputer_that_does_not_fill_raises(imputer, message, path):
    with pytest.raises(ValueError, match=message):
        run_sweep(path, imputers={"i": imputer})


def test_summary_std_is_over_seeds_not_settings():
    rows = pd.DataFrame(
        {"model": "m", "seed": [0, 0, 1, 1], "auc": [0.0, 1.0, 0.2, 1.0], "error": None}
    )
    summary = summarize(rows, ["model"]).iloc[0]
    assert (summary.auc, summary.auc_std, summary.seeds) == pytest.approx((0.55, 0.1 / 2**0.5, 2))
    with pytest.raises(ValueError, match="by must name"):
        summarize(rows, ["imputer"])
