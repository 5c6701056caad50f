import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data

from pyg_fair_impute import (
    FairProjection,
    FeaturePropagation,
    GlobalMean,
    MaskFeatures,
    SimilarityGraph,
)
from pyg_fair_impute.report import audit
from tests.report.graphs import make_graph


def test_with_x_true_the_error_is_the_rmse_in_standard_deviations(device):
    data, truth = make_graph()
    data.x[:, 0] *= 1000
    truth[:, 0] *= 1000
    missing = data.x.isnan().numpy()
    std = np.nanstd(data.x.numpy(), axis=0)
    expected = []
    for epsilon in (0, 0.5):
        x = FeaturePropagation(epsilon=[np.inf, epsilon, epsilon, epsilon])(data.to(device)).x.cpu()
        expected.append(np.sqrt(np.mean(((x - truth).numpy() / std)[missing] ** 2)))

    report = audit(data.to(device), FeaturePropagation(epsilon=[np.inf, 1, 1, 1]), x_true=truth)
    assert report.error_curve([0, 0.5])["error"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("rates", [(0.3, 0.6), (0.0, 0.5), (0.9, 0.2)])
def test_held_out_entries_estimate_the_true_error(rates, device):
    data, truth = make_graph(20_000, rates=rates)
    data = data.to(device)
    epsilons = [0, 0.5, np.inf]
    true_error, estimated_error = (
        audit(data, GlobalMean(), x_true=x_true).error_curve(epsilons)["error"].to_numpy()
        for x_true in (truth, None)
    )
    # Holding out 10% more entries reduces the correction per entry by 10%.
    assert estimated_error == pytest.approx(true_error, rel=0.1)


@pytest.mark.slow
def test_standard_error_matches_the_standard_deviation_across_seeds():
    data = make_graph(1000)[0]
    curves = [audit(data, GlobalMean(), seed=seed).error_curve([np.inf]) for seed in range(60)]
    errors, standard_errors = (pd.concat(curves)[name] for name in ("error", "standard_error"))
    # The standard deviation of 60 samples has a relative error of 9%.
    assert standard_errors.mean() == pytest.approx(errors.std(), rel=0.3)


def test_default_epsilons_span_the_risk_and_unmet_columns_are_counted():
    data, truth = make_graph()
    data.x[:, 3] = truth[:, 3]
    report = audit(data, GlobalMean(epsilon=0.123))
    curve = report.error_curve()
    risk = report.to_frame()["gap_without_epsilon"].max()
    assert curve["epsilon"].iloc[[0, 1, -1]].tolist() == [0, 0.123, risk]
    assert curve["unmet_columns"].tolist() == [1] * 7 + [0]


def test_held_out_entries_depend_only_on_the_seed():
    data = make_graph()[0]
    rng_state = torch.get_rng_state()
    errors = [audit(data, GlobalMean(), seed=s).error_curve([0])["error"][0] for s in (0, 0, 1)]
    assert errors[0] == errors[1] != errors[2]
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_curve_is_computed_lazily_from_a_snapshot_of_the_graph():
    data = make_graph()[0]
    expected = audit(data, GlobalMean()).error_curve([0])

    class MeanWithoutHoldout(GlobalMean):
        def solve(self, problem):
            if data.x is not None:
                assert torch.equal(problem.missing, data.x.isnan()), "entries were held out"
            return super().solve(problem)

    report = audit(data, MeanWithoutHoldout(epsilon=0.1))
    for render in report.__repr__, report.to_html, report.to_frame:
        render()
    with pytest.raises(AssertionError, match="held out"):
        report.error_curve([0])
    data.x = None
    assert report.error_curve([0]).equals(expected)


def test_undefined_curve_or_negative_epsilon_raises():
    with pytest.raises(ValueError, match="none to measure"):
        audit(make_graph(rates=(0.0, 0.0))[0], GlobalMean()).error_curve()
    with pytest.raises(ValueError, match="pass x_true="):
        audit(GlobalMean()(make_graph()[0]), FairProjection(0.1)).error_curve()
    with pytest.raises(ValueError, match="epsilons must be at least 0"):
        audit(make_graph()[0], GlobalMean()).error_curve([-1])


def test_similarity_edges_are_rebuilt_without_the_held_out_entries():
    generator = torch.Generator().manual_seed(0)
    truth = torch.randn(1500, 4, generator=generator) + torch.randn(1500, 1, generator=generator)
    complete = Data(x=truth, sens=torch.arange(1500) % 2)
    build_edges = SimilarityGraph(0.9, max_neighbors=20)
    mask_features = MaskFeatures(0.3, seed=0)

    def measure_error(data, **options):
        return audit(data, FeaturePropagation(), **options).error_curve([np.inf])["error"][0]

    masked_first = build_edges(mask_features(complete))
    true_error = measure_error(masked_first, x_true=truth)
    without_provenance = Data.from_dict(masked_first.to_dict())
    assert measure_error(masked_first) == pytest.approx(true_error, rel=0.08)
    assert measure_error(without_provenance) < 0.6 * true_error
    assert measure_error(without_provenance, edges_from=build_edges) == measure_error(masked_first)
    # Edges built before masking leak the missing and the held-out entries equally.
    edges_first = mask_features(build_edges(complete))
    assert measure_error(edges_first) == pytest.approx(
        measure_error(edges_first, x_true=truth), rel=0.15
    )
    masked_first.edge_index = without_provenance.edge_index = torch.randint(
        1500, (2, 9000), generator=generator
    )
    assert measure_error(masked_first) == measure_error(without_provenance)
