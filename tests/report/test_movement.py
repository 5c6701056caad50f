from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from torch_geometric.data import Data

from pyg_fair_impute import (
    FairProjection,
    FeaturePropagation,
    GlobalMean,
    GraphRegularization,
    NeighborMean,
    RegressionPropagation,
    from_frames,
)
from pyg_fair_impute.report import audit
from tests.report.graphs import make_graph

# Exempt, binding, too large to bind, binding.
EPSILON = [np.inf, 0.05, 50, 0.1]
NON_BINDING_EPSILON = [np.inf, 1e6, 1e6, 1e6]


def compute_rms(values, mask):
    return np.sqrt(np.nanmean(np.where(mask, values, np.nan) ** 2, 0))


@pytest.mark.parametrize(
    ("imputer_class", "projection"),
    [
        (GlobalMean, "match"),
        (NeighborMean, "match"),
        (FeaturePropagation, "match"),
        (RegressionPropagation, "match"),
        (FeaturePropagation, "once"),
        (FeaturePropagation, "each_step"),
    ],
)
def test_movement_is_the_difference_from_a_non_binding_epsilon(imputer_class, projection, device):
    data = make_graph()[0].to(device)
    imputer = imputer_class(epsilon=EPSILON, projection=projection)
    reference = replace(imputer, epsilon=NON_BINDING_EPSILON)(data)
    change, missing = (imputer(data).x - reference.x).cpu().numpy(), data.x.isnan().cpu().numpy()
    frame = audit(data, imputer).to_frame().sort_index()
    assert (frame["moved_fraction"] > 0).tolist() == [False, True, False, True]
    assert_allclose(frame["moved_fraction"], (change != 0).sum(0) / missing.sum(0))
    assert_allclose(frame["movement"], compute_rms(change, missing))


@pytest.mark.parametrize("projection", ["match", "once", "each_step"])
def test_smoothed_known_entries_are_moved_only_where_epsilon_binds(projection):
    imputer = GraphRegularization(epsilon=[np.inf, 0, 50, 0], projection=projection)
    frame = audit(make_graph()[0], imputer).to_frame().sort_index()
    assert (frame["moved_fraction"] > 0).tolist() == [False, True, False, True]


def test_movement_is_unaffected_by_a_refined_estimate():
    data = make_graph(400)[0]
    # With edges only within groups, the shift shrinks the range enough to require a second solve.
    data.x[:, 1] += 1e4 * data.sens
    data.edge_index = data.edge_index[:, 400:]
    imputer = GraphRegularization(epsilon=[np.inf, 0, 50, 50], projection="once", max_shift=np.inf)
    frame = audit(data, imputer).to_frame().sort_index()
    # Two equal groups that are 10,000 apart meet in the middle.
    assert_allclose(frame["movement"], [0, 5000, 0, 0], rtol=1e-3)


def test_residual_deviation_is_the_error_of_imputing_each_known_value():
    data = make_graph(40)[0]
    residuals = torch.full_like(data.x, torch.nan)
    for node in range(40):
        held_out = data.clone()
        held_out.x[node] = torch.nan
        residuals[node] = data.x[node] - NeighborMean()(held_out).x[node]
    expected = compute_rms(residuals, True)
    report = audit(data, NeighborMean(epsilon=0.1, projection="once"))
    frame = report.to_frame().sort_index()
    # A node with no known neighbour gets the column's mean, which includes its own value.
    assert_allclose(frame["residual_deviation"], expected, rtol=0.02)
    ratios = frame["movement"] / frame["residual_deviation"]
    assert_allclose(frame["movement_in_deviations"], ratios)
    assert "moved 4 columns" in str(report)
    assert f"group: {ratios.idxmax()} ({ratios.max():.2g} dev.)" in str(report)


def test_matching_alone_is_not_reported_as_movement():
    report = audit(make_graph()[0], FeaturePropagation(epsilon=50))
    frame = report.to_frame()
    assert (frame["largest_correction"] > 0).all()
    assert (frame[["moved_fraction", "movement", "movement_in_deviations"]] == 0).all(axis=None)
    assert "Epsilon moved no column" in str(report)


def test_movement_without_residuals_is_in_column_units():
    # Both fills are 2, and the shift moves them to 6 and -2.
    data = Data(x=torch.tensor([0, 0, torch.nan, 4, 4, torch.nan]), sens=[*"aaabbb"])
    report = audit(GlobalMean()(data), FairProjection(0, projection="once"))
    assert report.to_frame()["residual_deviation"].isna().all()
    assert "depend on the group: 0 (4 units)." in str(report)
    assert "0 (2 dev.)." in str(audit(data, GlobalMean(epsilon=0, projection="once")))


def test_movement_in_deviations_does_not_depend_on_the_scale():
    data = make_graph()[0]
    imputer = GlobalMean(epsilon=0, projection="once")
    expected = audit(data, imputer).to_frame()["movement_in_deviations"]
    data.x = data.x * 1e170
    assert_allclose(audit(data, imputer).to_frame()["movement_in_deviations"], expected)


def test_categorical_column_reports_the_fraction_of_changed_fills():
    rng = np.random.default_rng(0)
    sex = np.arange(300) % 2
    table = pd.DataFrame(
        {"job": rng.integers(2, size=300) + sex, "town": rng.integers(3, size=300)}
    )
    table = table.astype(str).mask(rng.random((300, 2)) < 0.5).assign(sex=sex)
    data = from_frames(table, sens="sex")
    imputer = GlobalMean(epsilon={"job": 0.1, "town": 0.9})
    is_changed = imputer(data).x != GlobalMean(epsilon=1)(data).x
    expected = int(is_changed[:, 0].sum()) / table["job"].isna().sum()
    report = audit(data, imputer)
    frame = report.to_frame()
    assert frame["moved_fraction"].to_dict() == {"job": pytest.approx(expected), "town": 0}
    assert frame["movement"].isna().all()
    assert f"depend on the group: job ({expected:.0%} of fills)." in str(report)


@pytest.mark.parametrize("projection", ["match", "once"])
def test_fitted_movement_is_the_difference_from_a_node_in_no_group(projection):
    data = make_graph(600)[0]
    fitted = FeaturePropagation(epsilon=EPSILON, projection=projection, unknown_group=-1).fit(data)
    ungrouped = data.clone().update({"sens": torch.full_like(data.sens, -1)})
    change = fitted(data).x - fitted(ungrouped).x
    mask = torch.arange(600) >= 400
    frame = audit(data, fitted, mask=mask).to_frame().sort_index()
    assert (frame["moved_fraction"] > 0).tolist() == [False, True, False, True]
    assert_allclose(frame["movement"], compute_rms(change, data.x.isnan() & mask[:, None]))
