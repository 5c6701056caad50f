from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from torch_geometric.data import Batch, Data, HeteroData

from pyg_fair_impute import (
    FairProjection,
    FeaturePropagation,
    GlobalMean,
    GraphRegularization,
    InfeasibleError,
    NeighborMean,
    metrics,
)
from pyg_fair_impute.names import FeatureNames
from pyg_fair_impute.report import audit
from tests.report.graphs import make_graph

IMPUTERS = [GlobalMean, NeighborMean, FeaturePropagation, GraphRegularization]


def get_frame_in_column_order(report):
    return report.to_frame().sort_index()


@pytest.mark.parametrize("imputer_class", IMPUTERS)
@pytest.mark.parametrize(("num_groups", "unknown_group"), [(2, None), (3, 0), (5, None)])
@pytest.mark.parametrize("projection", ["match", "once"])
def test_statistics_match_a_pandas_groupby(
    imputer_class, num_groups, unknown_group, projection, device
):
    epsilon = 0.05 if projection == "once" else "observed"
    data = make_graph(num_groups=num_groups)[0].to(device)
    imputer = imputer_class(epsilon=epsilon, unknown_group=unknown_group, projection=projection)
    observed, uncorrected, corrected = (
        pd.DataFrame(d.x.cpu().numpy()) for d in (data, imputer_class()(data), imputer(data))
    )
    group = pd.Series(data.sens.cpu().numpy()).replace({unknown_group: np.nan})
    tolerance = 1e-3 * (observed.max() - observed.min())
    outside = (corrected < observed.min() - tolerance) | (corrected > observed.max() + tolerance)
    cell_stats = {
        "missing_rate": observed.isna().groupby(group).mean(),
        "known_mean": observed.groupby(group).mean(),
        "mean_without_epsilon": uncorrected.groupby(group).mean(),
        "mean_with_epsilon": corrected.groupby(group).mean(),
        "filled_mean": corrected[observed.isna()].groupby(group).mean(),
        "largest_correction": (corrected - uncorrected).abs().groupby(group).max(),
        "out_of_range": outside.groupby(group).sum(),
    }
    column_stats = {
        "missing_rate": observed.isna().mean(),
        "known_gap": np.ptp(cell_stats["known_mean"].to_numpy(), axis=0),
        "gap_without_epsilon": np.ptp(cell_stats["mean_without_epsilon"].to_numpy(), axis=0),
        "gap_with_epsilon": np.ptp(cell_stats["mean_with_epsilon"].to_numpy(), axis=0),
        "largest_correction": (corrected - uncorrected).abs().max(),
        "known_range": observed.max() - observed.min(),
        "out_of_range": outside.sum(),
        "highest_group": cell_stats["mean_without_epsilon"].idxmax(),
    }

    report = audit(data, imputer)
    for name, expected in column_stats.items():
        assert_allclose(get_frame_in_column_order(report)[name], expected, atol=1e-9, err_msg=name)
    for name, expected in cell_stats.items():
        actual = report.to_frame(by_group=True)[name].unstack("column").sort_index(axis=1)
        assert_allclose(actual, expected, atol=1e-9, err_msg=name)
    assert report.to_frame()["gap_without_epsilon"].is_monotonic_decreasing
    assert report.infeasible_columns == []


def test_counts_the_values_that_the_correction_pushes_out_of_range():
    data = Data(x=torch.tensor([0, 0, torch.nan, 4, 4, torch.nan]), sens=[*"aaabbb"])
    row = audit(data, GlobalMean(epsilon=0, projection="once")).to_frame().iloc[0]
    assert (row.out_of_range_without_epsilon, row.out_of_range) == (0, 2)
    assert row.largest_correction == pytest.approx(4)


def test_alpha_is_nan_for_more_than_two_groups():
    data = make_graph()[0]
    imputer = NeighborMean(epsilon=0.1)
    expected = metrics.contraction_coefficient(data, imputer, per_feature=True)
    assert_allclose(get_frame_in_column_order(audit(data, imputer))["alpha"], expected)
    assert audit(make_graph(num_groups=3)[0], imputer).to_frame()["alpha"].isna().all()


def test_known_gap_requires_two_groups_with_known_values():
    data = make_graph()[0]
    data.x[data.sens == 0, 1] = data.x[:, 2] = torch.nan
    frame = get_frame_in_column_order(audit(data, GlobalMean(fill_value=7.0)))
    assert frame["known_gap"].isna().tolist() == [False, True, True, False]
    assert frame["out_of_range"].sum() == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("options", "complete_groups", "cause"),
    [
        ({}, [0, 1, 2], "nothing missing"),
        ({}, [0, 1], "complete groups"),
        ({"max_shift": 1e-3}, [], "max_shift"),
        ({"bounds": (3.0, 3.1)}, [], "bounds or max_shift"),
    ],
)
def test_infeasible_epsilon_is_reported_with_its_cause_and_a_feasible_value(
    options, complete_groups, cause, dtype
):
    data, truth = make_graph(num_groups=3)
    rows = torch.isin(data.sens, torch.tensor(complete_groups))
    data.x[rows, 1] = truth[rows, 1]
    data.x = data.x.to(dtype)
    imputer = FeaturePropagation(epsilon=[np.inf, 0.01, 9, np.inf], projection="once", **options)
    with pytest.raises(InfeasibleError) as exc_info:
        imputer(data)

    report = audit(data, imputer)
    frame = report.to_frame()
    assert report.infeasible_columns == [1] == frame.index[:1].tolist()
    assert frame["met"].tolist() == [False, True, True, True]
    assert frame["cause"].tolist() == [cause, "", "", ""]
    min_epsilon = float(exc_info.value.min_epsilon[0])
    assert report.feasible_epsilon == pytest.approx([np.inf, min_epsilon, 9, np.inf], rel=1e-4)
    replace(imputer, epsilon=report.feasible_epsilon)(data)
    assert "NOT MET in 1 column" in str(report)


@given(
    st.integers(0, 2**32).map(np.random.default_rng),
    st.sampled_from(IMPUTERS),
    st.sampled_from([{}, {"bounds": "observed"}, {"max_shift": 0.5}]),
    st.sampled_from(["match", "once"]),
)
@pytest.mark.slow
def test_infeasible_columns_match_those_of_the_imputers_error(
    rng, imputer_class, options, projection
):
    options = options | {"projection": projection}
    data, truth = make_graph(int(rng.integers(8, 30)), num_groups=int(rng.integers(2, 5)))
    data.x = truth.float()
    data.x[1:][torch.tensor(rng.random(truth[1:].shape) < rng.random(4) / 2)] = torch.nan
    imputer = imputer_class(epsilon=rng.choice([0, 0.1, 1]), **options)
    infeasible_columns = []
    try:
        imputer(data)
    except InfeasibleError as error:
        infeasible_columns = list(error.columns)
    report = audit(data, imputer)
    assert sorted(report.infeasible_columns) == infeasible_columns
    replace(imputer, epsilon=report.feasible_epsilon)(data)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.half,
        torch.Tensor.bfloat16,
        torch.Tensor.long,
        torch.Tensor.to_sparse,
        torch.Tensor.requires_grad_,
        lambda x: x[:, 0],
        lambda x: x.float() + 1e6,
    ],
)
def test_accepts_every_dtype_and_layout_of_x(convert):
    data, truth = make_graph()
    data.missing_mask = data.x[:, 0].isnan()
    data.x = convert(truth.round())
    imputer = FeaturePropagation(epsilon=0.05)
    report = audit(data, imputer)
    expected = metrics.discrimination_risk(imputer(data), per_feature=True)
    assert_allclose(get_frame_in_column_order(report)["gap_with_epsilon"], expected)
    assert report.infeasible_columns == []
    assert report.error_curve([0])["error"].between(0.5, 5).all()


def test_audits_a_projection_after_another_imputer():
    data = make_graph()[0]
    # Matching would differ, because only the imputer has leave-one-out estimates.
    actual = audit(NeighborMean()(data), FairProjection(0.05, projection="once")).to_frame()
    expected = audit(data, NeighborMean(epsilon=0.05, projection="once")).to_frame()
    undefined = ["alpha", "residual_deviation", "movement_in_deviations"]
    assert actual[undefined].isna().all(axis=None)
    pd.testing.assert_frame_equal(actual.drop(columns=undefined), expected.drop(columns=undefined))


def test_uses_column_names_and_group_labels():
    data = make_graph()[0]
    data.feature_names = FeatureNames(["age", "debt", "rent", "pay"])
    data.sex = ["fm"[group] for group in data.sens]
    data.town = torch.arange(120) // 60
    report = audit(data, GlobalMean(sens=("sex", "town")))
    rows = (data.sens == 1) & (data.town == 0)
    mean = report.to_frame(by_group=True)["known_mean"].to_dict()["debt", ("m", 0)]
    assert mean == pytest.approx(data.x[rows, 1].nanmean().item())
    assert "m & 0" in str(report)


def test_audits_one_node_type_without_mutating_the_input():
    homogeneous = make_graph()[0]
    data = HeteroData(
        user={"x": homogeneous.x.clone(), "sens": homogeneous.sens}, item={"x": homogeneous.x}
    )
    data["user", "to", "user"].edge_index = homogeneous.edge_index
    imputer = FeaturePropagation(epsilon=0.1)
    report = audit(data, imputer)
    expected = audit(homogeneous, imputer)
    pd.testing.assert_frame_equal(report.to_frame(), expected.to_frame())
    pd.testing.assert_frame_equal(report.error_curve([0]), expected.error_curve([0]))
    assert "missing_mask" not in data["user"]
    assert "x" in data["item"]
    torch.testing.assert_close(data["user"].x, homogeneous.x, equal_nan=True, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("data", "imputer", "message"),
    [
        (make_graph()[0], GlobalMean, "must be one imputer"),
        (make_graph()[0], lambda data: data, "must be one imputer"),
        (make_graph(num_groups=1)[0], GlobalMean(), "fewer than two"),
        (make_graph()[0], GlobalMean(sens="sex"), "no groups"),
        (Batch.from_data_list([make_graph()[0]] * 2), GlobalMean(), r"pass batch\[i\]"),
    ],
)
def test_invalid_arguments_raise(data, imputer, message):
    with pytest.raises(ValueError, match=message):
        audit(data, imputer)


def test_leakage_matches_group_leakage_and_is_computed_lazily(monkeypatch):
    data = make_graph(400)[0]
    imputer = GlobalMean(epsilon=0, infeasible="closest")
    expected = [metrics.group_leakage(transform(data), 3) for transform in (GlobalMean(), imputer)]
    with monkeypatch.context() as patch:
        # Training a classifier now raises.
        patch.setattr("sklearn.ensemble.HistGradientBoostingClassifier", None)
        report = audit(data, imputer, seed=3)
        report.to_frame()
    assert report.leakage().to_dict() == dict(
        zip(["without_epsilon", "with_epsilon"], expected, strict=True)
    )
    assert f"AUC of {expected[0]:.2f} without epsilon, {expected[1]:.2f} with it" in str(report)


def test_expensive_leakage_is_displayed_only_after_it_is_requested(monkeypatch):
    monkeypatch.setattr("pyg_fair_impute.report.report._MAX_LEAKAGE_COST_FOR_TEXT", 0)
    report = audit(make_graph()[0], GlobalMean())
    assert "Call leakage()" in str(report)
    assert f"AUC of {report.leakage().iloc[0]:.2f}." in str(report)


def test_report_with_a_group_too_small_for_leakage_still_prints():
    report = audit(make_graph(6)[0], GlobalMean(fill_value=0))
    assert "too small to measure the leak" in str(report)
    with pytest.raises(ValueError, match="undefined"):
        report.leakage()


@pytest.mark.parametrize(("projection", "raises_leakage"), [("once", True), ("match", False)])
def test_warns_if_the_correction_raises_the_leakage(projection, raises_leakage):
    rng = np.random.default_rng(0)
    sens = np.arange(2000) % 2
    flag = np.where(rng.random(2000) < 0.5, np.nan, rng.random(2000) < 0.4 + 0.1 * sens)
    data = Data(x=torch.from_numpy(flag), sens=torch.from_numpy(sens))
    # A shift gives each group's filled entries a value of their own.
    report = audit(data, GlobalMean(epsilon=0, projection=projection))
    for output in str(report), report.to_html():
        assert ("RAISES THE LEAK" in output) == raises_leakage


def test_reports_filled_means_opposite_to_the_known_means():
    is_woman = torch.arange(400) % 2 == 1
    husband = (~is_woman & (torch.arange(400) % 8 > 0)).float()
    x = torch.stack([husband, (torch.arange(400) % 3).float()], 1)
    x[200:] = torch.nan
    data = Data(x=x, sens=["f" if w else "m" for w in is_woman], feature_names=["husband", "other"])
    report = audit(data, GlobalMean(epsilon=0))
    assert report.to_frame()["against_known"].to_dict() == {"husband": True, "other": False}
    assert "AGAINST THE KNOWN ONES in 1 column" in str(report)
    assert "group f: the known mean is 0, and the filled mean 0.75" in str(report)
    assert "AGAINST" not in str(audit(data, GlobalMean(epsilon="observed")))


def test_summary_risk_excludes_exempt_columns():
    data = make_graph()[0]
    data.x[:, 0] *= 1000
    report = audit(data, GlobalMean(epsilon={0: np.inf, ...: 0.25}, projection="once"))
    max_gap = get_frame_in_column_order(report)["gap_without_epsilon"][1:].max()
    assert f"not exempt: {max_gap:.3g} without epsilon, 0.25 with it" in str(report)


def test_std_epsilon_is_reported_in_column_units_and_swept_in_std_units():
    data, truth = make_graph()
    imputer = GlobalMean(epsilon=0.1, epsilon_unit="std", projection="once")
    limits = 0.1 * np.nanstd(data.x.numpy(), axis=0)
    report = audit(data, imputer, x_true=truth)
    assert_allclose(get_frame_in_column_order(report)["epsilon"], limits)
    assert report.feasible_epsilon == [0.1] * 4
    error = ((imputer(data).x - truth) / torch.tensor(10 * limits))[data.x.isnan()]
    assert report.error_curve([0.1])["error"][0] == pytest.approx(error.square().mean().sqrt())
