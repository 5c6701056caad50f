"""The ``attr`` option: another attribute is treated as ``x`` would be, and ``x`` is unchanged."""

from functools import partial

import pytest
import torch
import torch_geometric.transforms as T
from fairlearn.metrics import demographic_parity_difference
from torch_geometric.data import Batch, Data

import pyg_fair_impute
from pyg_fair_impute import (
    FairProjection,
    FairQuantiles,
    FeaturePropagation,
    GlobalMean,
    MarkCategorical,
    MaskFeatures,
    OneHot,
    SimilarityGraph,
    audit,
    metrics,
    theory,
)
from pyg_fair_impute.distributed import stream
from tests.support.graphs import make_random_graph, nan
from tests.support.imputers import every_imputer


def move_x_to_z(data):
    """Return ``data`` with ``x`` as ``z``, and an ``x``, mask and marks that must not be read."""
    result = Data(x=torch.full((data.num_nodes, 2), nan), missing_mask=torch.ones(data.num_nodes))
    result = MarkCategorical([0])(result)
    names = {"x": "z", "missing_mask": "z_missing_mask"}
    return result.update({names.get(key, key): value for key, value in data})


@every_imputer
def test_imputer_fills_attr_and_ignores_x(make):
    data = make_random_graph()
    expected = make(epsilon=0.1)(data)
    actual = make(epsilon=0.1, attr="z")(move_x_to_z(data))
    assert torch.equal(actual.z, expected.x)
    assert torch.equal(actual.z_missing_mask, expected.missing_mask)
    assert actual.x.isnan().all()
    assert actual.missing_mask.shape == (60,)


def test_pipeline_on_a_batch_uses_attr():
    def make_pipeline(**attr):
        steps = partial(MarkCategorical, [1]), partial(MaskFeatures, 0.2, seed=0), SimilarityGraph
        steps += FeaturePropagation, partial(FairProjection, "observed"), OneHot
        return T.Compose([step(**attr) for step in steps])

    graphs = [make_random_graph(seed=seed, rate=0.1) for seed in range(2)]
    for graph in graphs:
        graph.x[:, 1] = torch.arange(60) % 3
    expected = make_pipeline()(Batch.from_data_list(graphs))[1]
    actual = make_pipeline(attr="z")(Batch.from_data_list([*map(move_x_to_z, graphs)]))[1]
    assert torch.equal(actual.z, expected.x)
    assert torch.equal(actual.z_missing_mask, expected.missing_mask)
    assert torch.equal(actual.edge_index, expected.edge_index)
    assert (actual.z_categorical, actual.categorical.spans) == (expected.categorical, [(0, 1)])


def test_fair_quantiles_uses_attr_and_its_mask():
    data = FeaturePropagation()(make_random_graph())
    renamed = move_x_to_z(data)
    # The rows of ``x`` would break the ties of ``z``.
    del renamed.x
    renamed.num_nodes = data.num_nodes
    assert torch.equal(FairQuantiles(attr="z")(renamed).z, FairQuantiles()(data).x)


def subtract_second_column(x, _):
    return x[:, 0] - x[:, 1]


@pytest.mark.parametrize(
    "metric",
    [
        metrics.discrimination_risk,
        metrics.group_leakage,
        theory.total_variation_bounds,
        partial(metrics.reconstruction_error, x_true=torch.ones(60, 4), missing_only=True),
        partial(metrics.contraction_coefficient, imputer=GlobalMean()),
        partial(metrics.instability, subtract_second_column),
        partial(metrics.counterfactual_unfairness, subtract_second_column),
    ],
)
def test_metric_reads_attr(metric):
    data = GlobalMean()(make_random_graph())
    data.x[:, 0] = data.sens
    data.missing_mask[:, 0] = False
    assert metric(move_x_to_z(data), attr="z") == metric(data)


def test_audit_theory_stream_and_fit_use_the_imputers_attr(tmp_path):
    data = make_random_graph()
    x_imputer = FeaturePropagation(epsilon=0.1)
    z_data = move_x_to_z(data)
    z_imputer = x_imputer.with_options(attr="z")
    assert audit(z_data, z_imputer).to_frame().equals(audit(data, x_imputer).to_frame())
    assert theory.convergence_rate(z_data, z_imputer) == theory.convergence_rate(data, x_imputer)
    assert torch.equal(
        theory.risk_bounds(z_data, z_imputer).risk, theory.risk_bounds(data, x_imputer).risk
    )
    streamed = stream(z_data, z_imputer, tmp_path / "out")
    assert torch.equal(streamed.z, stream(data, x_imputer).x)
    assert streamed.x is z_data.x
    z_imputer.fit(z_data).save(tmp_path / "fit.pt")
    assert torch.equal(
        pyg_fair_impute.load(tmp_path / "fit.pt")(z_data).z, x_imputer.fit(data)(data).x
    )


@pytest.mark.parametrize("rounded", [False, True])
def test_matched_scores_have_parity_at_every_threshold(rounded, device):
    generator = torch.Generator().manual_seed(0)
    sens = torch.arange(20_000) % 3
    x = torch.randn(20_000, 2, generator=generator)
    score = x[:, 0] * (1 + sens) / 2 + sens
    score = score.round().clamp(0, 2) if rounded else score
    data = Data(x=x, score=score, sens=sens).to(device)
    val_mask = torch.arange(20_000) < 10_000
    fair = FairQuantiles(attr="score").fit(data.subgraph(val_mask.to(device)))(data).score.cpu()

    def compute_parity_gaps(scores):
        predictions = (scores[~val_mask] > threshold for threshold in (0.25, 0.75, 1.5))
        return [
            demographic_parity_difference(predicted, predicted, sensitive_features=sens[~val_mask])
            for predicted in predictions
        ]

    # A gap between two of these groups has a standard error of up to 0.017.
    assert max(compute_parity_gaps(fair)) < 0.05 < 0.3 < min(compute_parity_gaps(score))


def test_batch_without_a_batch_vector_raises():
    scores = Data(score=torch.rand(4), sens=torch.arange(4) % 2)
    with pytest.raises(ValueError, match="set num_nodes"):
        FairQuantiles(attr="score")(Batch.from_data_list([scores, scores]))


def test_errors_name_the_attribute():
    data = make_random_graph()
    with pytest.raises(ValueError, match="no 'score'"):
        GlobalMean(attr="score")(data)
    with pytest.raises(ValueError, match="attr must be the name"):
        FairQuantiles(attr=data.x)
    with pytest.raises(ValueError, match="score must have a row for each of the 60 nodes"):
        GlobalMean(attr="score")(data.update({"score": torch.ones(7)}))
    with pytest.raises(ValueError, match="score has NaN"):
        FairQuantiles(attr="score")(data.update({"score": data.x[:, 0]}))
