"""Quantile matching, ``projection="match"``, on specific inputs."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import ks_2samp
from torch_geometric.data import Batch, Data, HeteroData

from pyg_fair_impute import (
    FairProjection,
    FeaturePropagation,
    GlobalMean,
    InfeasibleError,
    MaskFeatures,
    RegressionPropagation,
    metrics,
)
from pyg_fair_impute.datasets import GermanCredit
from pyg_fair_impute.distributed import stream
from tests.support.graphs import make_random_graph, nan
from tests.support.modes import call_transform, every_mode
from tests.support.oracles import compute_observed_epsilon, compute_risk


def make_generator(seed=0):
    return torch.Generator().manual_seed(seed)


@every_mode
@pytest.mark.parametrize("epsilon", [0, "observed"])
def test_matching_recovers_the_hidden_mean_when_missing_at_random(run, epsilon):
    age, noise, mask_noise = torch.randn(3, 6000, generator=make_generator())
    pay = age + 0.5 * noise
    missing = age + 0.5 * mask_noise > 0.3
    x = torch.stack([age, pay.masked_fill(missing, nan)], 1)
    data = Data(x=x, edge_index=torch.empty(2, 0).long(), sens=torch.arange(6000) % 2)
    matched_mean = run(RegressionPropagation(epsilon=[np.inf, epsilon]), data).x[missing, 1].mean()
    hidden_mean, known_mean = pay[missing].mean(), pay[~missing].mean()
    # Some bias remains, because no value may exceed the highest known one.
    assert abs(matched_mean - hidden_mean) < 0.1 * (hidden_mean - known_mean)


@every_mode
@pytest.mark.parametrize("rates", [(0.5, 0.5), (0.3, 0.8)])
def test_zero_epsilon_equalizes_the_group_distributions(run, rates, backend):
    sens = torch.arange(8000) % 2
    x = (
        torch.randn(8000, 1, generator=make_generator()) * (1 + 0.2 * sens[:, None])
        + 0.2 * sens[:, None]
    )
    x = torch.cat([x, x.exp(), x.round(), (x > 1).float()], 1)
    data = MaskFeatures(dict(enumerate(rates)), seed=0)(Data(x=x, sens=sens))
    filled = run(GlobalMean(epsilon=0), data.to(backend)).x.cpu()
    assert ks_2samp(x[sens == 0], x[sens == 1], method="asymp").statistic.min() > 0.08
    # A fit draws tied entries independently, for which 0.035 is the critical value at 0.1%.
    max_distance = 0.01 if run is call_transform else 0.035
    distances = ks_2samp(filled[sens == 0], filled[sens == 1], method="asymp").statistic
    assert distances.max() < max_distance


@every_mode
@pytest.mark.parametrize("sens", [[0] * 4, [0, 1, 9, 9], [9] * 4], ids=str)
def test_single_group_and_ungrouped_nodes_get_the_pooled_known_distribution(run, sens):
    sens = torch.tensor(sens).repeat(2000)
    members = sens == sens[-1]
    x = torch.randn(8000, generator=make_generator()) * (1 + 2 * members)
    data = MaskFeatures(0.5, seed=0)(Data(x=x, sens=sens))
    filled, missing = run(GlobalMean(epsilon=0, unknown_group=9), data).x, data.missing_mask
    assert ks_2samp(filled[members & missing], x[~missing]).statistic < 0.04


@every_mode
def test_tie_breaks_are_deterministic_and_uncorrelated_with_columns_and_row_order(run, backend):
    x = torch.cat([torch.arange(1000.0), torch.full((4000,), nan)])[:, None].repeat(1, 8)
    data = Data(x=x, sens=torch.arange(5000) % 2).to(backend)
    rng_state = torch.get_rng_state()
    first, second = (run(GlobalMean(epsilon=0), data).x.cpu()[1000:] for _ in range(2))
    assert torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), rng_state)
    # Independent variables have a sample correlation of about 1/√4000 = 0.016.
    variables = torch.cat([first, torch.arange(4000.0)[:, None], first[:, :1].roll(2)], 1)
    assert (variables.t().corrcoef() - torch.eye(10)).abs().max() < 0.06


@every_mode
@pytest.mark.parametrize("fraction", [0.25, 0.5, 0.95])
def test_values_move_only_as_far_as_epsilon_requires(run, fraction):
    sens = torch.arange(8000) % 2
    latent, noise = torch.randn(2, 8000, generator=make_generator())
    x = (latent + 0.5 * sens)[:, None]
    data = Data(x=x, sens=sens, missing_mask=(noise > 0)[:, None])
    inactive = run(FairProjection(100), data).x
    gap = compute_risk(inactive, sens).item()
    moved = run(FairProjection(fraction * gap), data).x
    # Half of each group is free, and each group closes half of the excess.
    min_distance = (1 - fraction) * gap
    distance = (moved - inactive)[data.missing_mask].abs().mean()
    assert distance.item() == pytest.approx(min_distance, abs=0.01)


def test_barely_binding_epsilon_keeps_the_values_at_the_end_of_the_known_range(backend):
    x, mask_noise = torch.randn(2, 6000, 1, generator=make_generator())
    data = Data(x=x, missing_mask=x + 0.5 * mask_noise > 0.3, sens=torch.arange(6000) % 2)
    inactive = FairProjection(100)(data).x
    epsilon = 0.99 * compute_risk(inactive, data.sens).item()
    moved = FairProjection(epsilon)(data.to(backend)).x.cpu()
    assert (inactive == inactive.max()).sum() > 300
    assert (moved - inactive).abs().mean() < 0.01


def test_epsilon_holds_for_64_intersectional_groups(backend):
    data = make_random_graph(3200, groups=8, rate=0.8)
    data.town = torch.arange(3200) // 400
    x = GlobalMean(epsilon=0.01, sens=("sens", "town"))(data.clone().to(backend)).x
    assert compute_risk(x, 8 * data.sens + data.town).max() <= 0.01 + 1e-6


@every_mode
def test_exempt_column_and_ungrouped_node_type_keep_their_estimates(run):
    graph = make_random_graph()
    data = HeteroData()
    data["user"].update({"x": graph.x, "sens": graph.sens})
    data["item"].x = graph.x
    result = run(GlobalMean(epsilon={0: np.inf, ...: 0.1}), data)
    unconstrained = GlobalMean()(graph).x
    assert torch.equal(result["item"].x, unconstrained)
    assert (result["user"].x == unconstrained).all(0).tolist() == [True, False, False, False]


@every_mode
def test_entries_all_leaves_columns_that_meet_epsilon_unchanged(run):
    data = Data(x=torch.randn(2000, 2, generator=make_generator()), sens=torch.arange(2000) % 2)
    data.x[:, 1] += data.sens
    x = run(FairProjection(0.3, entries="all"), data).x
    assert torch.equal(x[:, 0], data.x[:, 0])
    assert compute_risk(x, data.sens)[1] == pytest.approx(0.3, abs=0.01)


@pytest.mark.parametrize("projection", ["match", "once", "each_step"])
def test_observed_epsilon_and_std_unit_are_computed_per_graph(projection):
    graphs = [make_random_graph(300, seed=seed, dtype=torch.float64) for seed in range(2)]
    graphs[1].x *= 1000
    for graph in graphs:
        graph.x[:, 3] = graph.x[:, 3].nan_to_num(0)
    options = {
        "epsilon": {0: 0.1, ...: "observed"},
        "epsilon_unit": "std",
        "projection": projection,
    }
    imputer = FeaturePropagation(normalization="sym", **options)
    batch = Batch.from_data_list(graphs)
    for x in imputer(batch).x, stream(batch, imputer, block_columns=3).x:
        for graph_x, graph in zip(x.split(300), graphs, strict=True):
            table = pd.DataFrame(graph.x.numpy())
            max_gaps = compute_observed_epsilon(graph.x, graph.sens).numpy()
            max_gaps[0] = 0.1 * table[0].std(ddof=0)
            gaps = compute_risk(graph_x, graph.sens).numpy()
            assert (gaps <= max_gaps * (1 + 1e-9)).all()
            assert gaps[0] == pytest.approx(max_gaps[0], rel=0.2)


def test_feasible_epsilon_keeps_the_requested_unit_and_observed():
    data = make_random_graph()
    data.x[:, 1] = 10.0 * data.sens
    imputer = GlobalMean(epsilon={1: 0.5, ...: "observed"}, epsilon_unit="std")
    for transform in imputer, lambda data: stream(data, imputer, block_columns=1):
        with pytest.raises(InfeasibleError) as exc_info:
            transform(data)
        assert exc_info.value.feasible_epsilon == ["observed", 2, "observed", "observed"]
    imputer.with_options(epsilon=exc_info.value.feasible_epsilon)(data)


def test_ellipsis_key_sets_the_default_and_unknown_columns_still_raise():
    data = make_random_graph(columns=3)
    data.feature_names = ["a", "b", "c"]
    data.x[:, 1:] = nan
    x = GlobalMean(fill_value={"b": 5, ...: 7}, bounds=(-9, {"c": 6, ...: 9}))(data).x
    assert x[0, 1:].tolist() == [5, 6]
    with pytest.raises(ValueError, match="names column 'A', which x does not have"):
        GlobalMean(epsilon={"A": 0, ...: np.inf}, fill_value=0)(data)


def test_matching_reduces_group_leakage_where_a_shift_increases_it(data_root):
    data = MaskFeatures(0.5, seed=0)(GermanCredit(data_root)[0])
    configurations = {}, {"epsilon": 0, "projection": "once"}, {"epsilon": 0}
    unconstrained, shifted, matched = (
        metrics.group_leakage(FeaturePropagation(**options)(data)) for options in configurations
    )
    assert matched < 0.72 < 0.9 < unconstrained < shifted


@every_mode
@pytest.mark.parametrize("epsilon", [0, "observed"])
@pytest.mark.parametrize("outlier", [9_999_999, -9_999_999])
@pytest.mark.parametrize("neighbor_value", [40, nan])
def test_one_outlier_does_not_bias_the_other_imputed_values(run, epsilon, outlier, neighbor_value):
    x = 40 + 10 * torch.randn(4000, generator=make_generator())
    x[torch.rand(4000, generator=make_generator(1)) < 0.5] = nan
    x[:9] = torch.tensor([40, *[neighbor_value] * 3, outlier, *[neighbor_value] * 3, 40])
    edge_index = torch.stack([torch.arange(3999), torch.arange(1, 4000)])
    data = Data(x=x, edge_index=edge_index, sens=torch.arange(4000) % 2)
    filled = run(FeaturePropagation(epsilon=epsilon), data).x
    for group in 0, 1:
        assert ks_2samp(filled[x.isnan() & (data.sens == group)], x[~x.isnan()]).statistic < 0.1
