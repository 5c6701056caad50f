"""Regression tests for cases in which a model could appear fairer than it is."""

import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.nn import GCNConv

from pyg_fair_impute import (
    CapDegree,
    FeaturePropagation,
    GlobalMean,
    GraphRegularization,
    MaskFeatures,
    metrics,
)
from pyg_fair_impute.datasets import two_group_sbm
from pyg_fair_impute.evaluation import evaluate, sweep, train

FAST_OPTIONS = {"seeds": [0], "max_epochs": 30, "progress": False}


def test_base_rate_threshold_splits_tied_scores():
    data = T.Compose([MaskFeatures(0.9, kind="structural", seed=0), GlobalMean()])(two_group_sbm())
    classifier = train(data, "linear", max_epochs=50)
    pred = classifier.predict(cut="base_rate")
    assert pred[data.train_mask].sum() == data.y[data.train_mask].sum()
    assert classifier.evaluate(cut="base_rate").positive_rate == pytest.approx(0.5, abs=0.1)
    assert torch.equal(pred, classifier.predict(data.x, cut="base_rate"))


def test_sweep_trains_on_transformed_edges(tmp_path):
    data = two_group_sbm(300)
    imputers = {
        "plain": T.Compose([GlobalMean()]),
        "capped": T.Compose([GlobalMean(), CapDegree()]),
    }
    rows = sweep(tmp_path / "rows", {"g": data}, imputers, models=["gcn"], **FAST_OPTIONS)
    masked = MaskFeatures(0.5, seed=0)(data)
    expected = [evaluate(transform(masked), "gcn", 0, 30).auc for transform in imputers.values()]
    assert rows.auc.tolist() == expected
    assert expected[0] != expected[1]


def test_sweep_preserves_imputer_sens_option(tmp_path):
    data = two_group_sbm(300)
    data.region = torch.arange(300) % 2
    region_imputer = GlobalMean(sens="region")
    rows = sweep(
        tmp_path / "rows",
        {"g": data},
        {"region": region_imputer, "plain": GlobalMean()},
        epsilons=[0],
        models=[],
        **FAST_OPTIONS,
    )
    expected = metrics.discrimination_risk(
        region_imputer.with_options(epsilon=0)(MaskFeatures(0.5, seed=0)(data))
    )
    assert rows.discrimination_risk.tolist() == pytest.approx([expected, 0], abs=1e-6)
    assert expected > 0.1


@pytest.mark.parametrize(
    "imputer", [FeaturePropagation(), GraphRegularization(), GraphRegularization(beta=0.7)]
)
def test_group_column_is_detected_and_flipped_after_smoothing(imputer):
    data = two_group_sbm(400)
    data.x = torch.cat([data.x, data.sens[:, None]], 1)
    data = imputer(MaskFeatures(0.2, seed=0)(data))
    assert train(data, "nifty-gcn", max_epochs=1).network.sens_columns == [10]
    for column in None, 10:
        unfairness = metrics.counterfactual_unfairness(
            lambda x, _: x[:, 10] - 0.5, data, sens_column=column
        )
        assert unfairness > 0.95


@pytest.mark.parametrize("to_format", [T.Compose([]), T.ToSparseTensor(layout=torch.sparse_csr)])
def test_custom_model_receives_symmetrized_edges(to_format):
    undirected = two_group_sbm(200)
    undirected.edge_weight = 1 + undirected.edge_index.sum(0) % 3.0
    directed = undirected.edge_subgraph(undirected.edge_index[0] < undirected.edge_index[1])
    directed.edge_weight = directed.edge_weight.double()
    actual, expected = (
        train(data, GCNConv, max_epochs=5).scores()
        for data in (to_format(directed), to_format(undirected))
    )
    torch.testing.assert_close(actual, expected)
