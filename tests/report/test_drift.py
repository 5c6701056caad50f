import numpy as np
import pytest
import torch
from torch_geometric.data import Batch

from pyg_fair_impute import FeaturePropagation, NeighborMean, audit, metrics
from tests.support.population import CODE_COLUMN, sample_population


@pytest.fixture(scope="module")
def fitted():
    return NeighborMean(epsilon=0).fit(sample_population(3000))


def test_reports_gaps_and_standard_errors(fitted, device):
    new_graph = sample_population(2000, seed=1).to(device)
    report = audit(new_graph, fitted)
    assert report.infeasible_columns == []
    assert "within its sampling error" in repr(report)
    assert "standard error" in report.to_html()
    frame = report.to_frame()
    result = fitted(new_graph)
    gaps = metrics.discrimination_risk(result, per_feature=True).cpu()
    assert frame["gap_with_epsilon"][[0, 1, 2, 3]].tolist() == pytest.approx(gaps[:4].tolist())
    uncorrected = NeighborMean().fit(sample_population(3000))(new_graph)
    uncorrected_gaps = metrics.discrimination_risk(uncorrected, per_feature=True)
    assert frame["gap_without_epsilon"][[0, 1, 2, 3]].tolist() == pytest.approx(
        uncorrected_gaps[:4].tolist()
    )
    variance = float(result.x[:, 0].var()) * (2 / 1000 + 2 / 1500)
    assert frame["standard_error"][0] == pytest.approx(variance**0.5, rel=0.05)


@pytest.mark.slow
def test_standard_error_matches_the_rms_gap_across_fits_and_graphs():
    gaps, standard_errors = [], []
    for seed in range(60):
        new_graph = sample_population(300, seed + 100)
        fitted = NeighborMean(epsilon=0, infeasible="closest").fit(sample_population(seed=seed))
        report = audit(new_graph, fitted)
        frame = report.to_frame().loc[[0, 1, 2]]
        gaps.append(frame["gap_with_epsilon"])
        standard_errors.append(frame["standard_error"])
    assert np.sqrt(np.mean(np.square(np.divide(gaps, standard_errors)))) == pytest.approx(
        1, abs=0.2
    )


def test_drifted_columns_are_reported(fitted):
    new_graph = sample_population(2000, seed=1)
    new_graph.x[new_graph.sens == 1, 1] += 1
    new_graph.x[(new_graph.sens == 1) & (new_graph.x[:, CODE_COLUMN] == 100), CODE_COLUMN] = 110
    new_graph.edge_index = new_graph.edge_index[:, new_graph.edge_index.sum(0) % 5 > 0]
    report = audit(new_graph, fitted)
    assert sorted(report.infeasible_columns) == [1, CODE_COLUMN]
    assert report.to_frame()["cause"].tolist() == ["drift"] * 2 + [""] * 3
    assert "NO LONGER HOLDS in 2 columns" in repr(report)
    assert "neighbours on average" in repr(report)


def test_mask_selects_nodes_from_a_pooled_batch():
    fitted = NeighborMean(epsilon=0.05).fit(sample_population(2000, groups=3))
    graphs = [sample_population(seed=seed, groups=3) for seed in (1, 2)]
    graphs[1].sens.clamp_(min=1)
    # Without ids, ties between equal rows are broken by their order in the whole batch.
    graphs[0].n_id, graphs[1].n_id = torch.arange(800).chunk(2)
    expected = audit(graphs[1], fitted).to_frame(by_group=True)
    actual = audit(Batch.from_data_list(graphs), fitted, mask=torch.arange(800) >= 400)
    actual = actual.to_frame(by_group=True).loc[expected.index]
    assert actual["mean_with_epsilon"][:6].tolist() == expected["mean_with_epsilon"][:6].tolist()
    assert actual.index.unique("group").tolist() == [1, 2]


def test_one_group_an_error_curve_or_an_unfitted_mask_raises(fitted):
    new_graph = sample_population(seed=1)
    with pytest.raises(ValueError, match="fewer than two"):
        audit(new_graph, fitted, mask=new_graph.sens == 0)
    with pytest.raises(ValueError, match="no curve"):
        audit(new_graph, fitted).error_curve()
    with pytest.raises(ValueError, match="mask is for a fitted"):
        audit(new_graph, NeighborMean(), mask=new_graph.sens >= 0)


def test_audits_an_all_missing_column_without_epsilon():
    new_graph = sample_population(seed=1)
    new_graph.x[:, 1] = torch.nan
    report = audit(new_graph, FeaturePropagation().fit(sample_population()))
    assert "No epsilon is set" in repr(report)
    assert report.to_frame()["standard_error"][0] > 0
    assert report.plot().axes
