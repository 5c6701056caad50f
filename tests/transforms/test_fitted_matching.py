"""What a fitted ``projection="match"`` promises for new nodes, against sampling distributions."""

import pytest
import torch
from scipy.stats import chi2_contingency, ks_2samp
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

from pyg_fair_impute import (
    FairProjection,
    FeaturePropagation,
    GlobalMean,
    MarkCategorical,
    NeighborMean,
    RegressionPropagation,
    TreePropagation,
)
from tests.support.graphs import nan

NODE_COUNT = 4000
SLOW_TREES = pytest.param(TreePropagation, marks=pytest.mark.slow)
every_informed_imputer = pytest.mark.parametrize(
    "make", [NeighborMean, FeaturePropagation, RegressionPropagation, SLOW_TREES]
)
every_imputer = pytest.mark.parametrize(
    "make", [GlobalMean, FeaturePropagation, RegressionPropagation, SLOW_TREES]
)
numeric_and_categorical = pytest.mark.parametrize(
    "is_categorical", [False, True], ids=["numeric", "categorical"]
)


def sample_graph(seed, to_target, missing_rates, group_effect=0.0, is_categorical=False):
    """Return rings of eight nodes, with a target column and a complete, noisy copy of its cause.

    A ring's nodes share their group and most of the cause, so estimates inherit the group's effect.
    """
    generator = torch.Generator().manual_seed(seed)
    nodes = torch.arange(NODE_COUNT)
    ring = nodes // 8
    sens = ring % 2
    noise = torch.randn(3, NODE_COUNT, generator=generator)
    # Shuffled normal quantiles: the few rings in a tail would otherwise dominate its error.
    ring_ranks = noise[0, : NODE_COUNT // 8].argsort()
    ring_effects = torch.special.ndtri((ring_ranks + 0.5) / len(ring_ranks))
    cause = 0.6 * ring_effects[ring] + 0.8 * noise[1] + group_effect * sens
    truth = torch.stack([to_target(cause).float(), cause + noise[2]], 1)
    is_missing = torch.rand(NODE_COUNT, generator=generator) < torch.tensor(missing_rates)[sens]
    x = truth.clone()
    x[is_missing, 0] = nan
    edge_index = to_undirected(torch.stack([nodes, 8 * ring + (nodes + 1) % 8]))
    data = Data(x=x, edge_index=edge_index, sens=sens, truth=truth, is_missing=is_missing)
    return MarkCategorical([0])(data) if is_categorical else data


def to_level(cause):
    return torch.bucketize(cause, torch.tensor([0.0, 1.0]))


def fit_target(make, epsilon, data):
    return make(epsilon=[epsilon, torch.inf], infeasible="skip_complete").fit(data)


def isolate_nodes(data, node_mask):
    """Remove the edges and all known values of the nodes in ``node_mask``."""
    data = data.clone()
    data.x[node_mask] = nan
    data.edge_index = data.edge_index[:, ~node_mask[data.edge_index].any(0)]
    return data


def compute_gaps(values, sens, is_categorical):
    """Return the gap in the mean or in each level's frequency, and its standard error.

    The error is doubled in variance for the fit's own sample, and again for the rings.
    """
    columns = (values[:, None] == torch.arange(3) if is_categorical else values[:, None]).double()
    first, second = columns[sens == 0], columns[sens == 1]
    variance = first.var(0) / len(first) + second.var(0) / len(second)
    return (first.mean(0) - second.mean(0)).abs(), 2 * variance.sqrt()


@every_imputer
@pytest.mark.parametrize("epsilon", [0, "observed"])
@pytest.mark.parametrize("missing_rates", [(0.3, 0.6), (0, 0)])
def test_filled_values_are_known_values_of_the_fit(make, epsilon, missing_rates):
    def to_count(cause):
        return 7 * cause.exp().round()

    train_data = sample_graph(0, to_count, missing_rates, group_effect=0.2)
    new_data = sample_graph(1, to_count, (0.5, 0.5), group_effect=0.2)
    new_data = isolate_nodes(new_data, torch.arange(NODE_COUNT) < 400)
    filled = fit_target(make, epsilon, train_data)(new_data).x[new_data.x[:, 0].isnan(), 0]
    assert torch.isin(filled, train_data.x[:, 0]).all()
    assert len(filled.unique()) > 5


@every_imputer
@numeric_and_categorical
@pytest.mark.parametrize("missing_rates", [(0.5, 0.5), (0.002, 0.002), (0, 0)])
def test_rare_flag_keeps_its_rate(make, is_categorical, missing_rates):
    def to_flag(cause):
        return cause > 2.054  # The upper 2% of a standard normal variable.

    train_data = sample_graph(0, to_flag, missing_rates, is_categorical=is_categorical)
    new_data = sample_graph(1, to_flag, (0.5, 0.5), is_categorical=is_categorical)
    filled = fit_target(make, "observed", train_data)(new_data).x[new_data.is_missing, 0]
    assert filled.unique().tolist() == [0, 1]
    # Two samples of about 2,000 entries each have a difference with a standard error of 0.0044.
    assert filled.mean() == pytest.approx(train_data.x[:, 0].nanmean().item(), abs=0.0133)


@every_imputer
@numeric_and_categorical
def test_discrete_values_do_not_encode_an_independent_group(make, is_categorical):
    train_data, new_data = (
        sample_graph(seed, to_level, (0.2, 0.7), is_categorical=is_categorical) for seed in (0, 1)
    )
    # The rings' levels are dependent, so the test takes one node of each.
    values = fit_target(make, 0, train_data)(new_data).x[::8, 0]
    assert values.unique().tolist() == [0, 1, 2]
    table = torch.bincount(3 * new_data.sens[::8] + values.long()).view(2, 3)
    assert chi2_contingency(table).pvalue > 1e-3


@every_imputer
@numeric_and_categorical
@pytest.mark.parametrize("missing_rates", [(0.3, 0.6), (0, 0)])
def test_group_has_no_effect_where_epsilon_does_not_bind(make, is_categorical, missing_rates):
    train_data = sample_graph(0, to_level, missing_rates, 0.5, is_categorical)
    new_data = sample_graph(1, to_level, (0.5, 0.5), 0.5, is_categorical)
    new_data = isolate_nodes(new_data, torch.arange(NODE_COUNT) < 400)
    fitted = fit_target(make, 0.9, train_data)
    expected = fitted(new_data).x
    new_data.sens = 1 - new_data.sens
    assert torch.equal(fitted(new_data).x, expected)


@numeric_and_categorical
@pytest.mark.parametrize("make", [GlobalMean, RegressionPropagation, SLOW_TREES])
def test_epsilon_holds_on_identical_rows(make, is_categorical):
    def sample_table(seed):
        data = sample_graph(seed, to_level, (0.6, 0.6), 0.5, is_categorical)
        data.x[:, 1] = 1
        del data.edge_index
        return data

    new_data = sample_table(1)
    values = fit_target(make, 0.02, sample_table(0))(new_data).x[:, 0]
    assert values.unique().tolist() == [0, 1, 2]
    gaps, errors = compute_gaps(values, new_data.sens, is_categorical)
    assert (gaps < 0.02 + 2 * errors).all()
    true_gaps, _ = compute_gaps(new_data.truth[:, 0], new_data.sens, is_categorical)
    assert (true_gaps > 0.02 + 4 * errors).any()


@every_informed_imputer
@numeric_and_categorical
def test_epsilon_holds_if_the_incomplete_nodes_are_isolated(make, is_categorical):
    train_data, new_data = (
        sample_graph(seed, to_level, (0.6, 0.6), 0.7, is_categorical) for seed in (0, 1)
    )
    new_data = isolate_nodes(new_data, new_data.is_missing)
    values, unconstrained = (
        fit_target(make, epsilon, train_data)(new_data).x[:, 0] for epsilon in (0, 0.9)
    )
    gaps, errors = compute_gaps(values, new_data.sens, is_categorical)
    assert (gaps < 2 * errors).all()
    assert (compute_gaps(unconstrained, new_data.sens, is_categorical)[0] > 2 * errors).any()


@every_informed_imputer
@pytest.mark.parametrize(
    ("to_target", "is_categorical"),
    [(torch.exp, False), (to_level, False), (to_level, True)],
    ids=["skewed", "discrete", "categorical"],
)
def test_isolated_nodes_get_the_distribution_of_the_column(make, to_target, is_categorical):
    train_data = sample_graph(0, to_target, (0.3, 0.3), is_categorical=is_categorical)
    new_data = isolate_nodes(train_data, torch.ones(NODE_COUNT, dtype=torch.bool))
    values = fit_target(make, "observed", train_data)(new_data).x[:, 0]
    known_values = train_data.x[~train_data.is_missing, 0]
    assert ks_2samp(values, known_values).statistic < 0.06
    assert values.mean() == pytest.approx(known_values.mean().item(), rel=0.15)


@every_informed_imputer
@numeric_and_categorical
@pytest.mark.parametrize("epsilon", [0, 0.1])
def test_filled_values_meet_epsilon_in_a_column_that_was_complete(make, is_categorical, epsilon):
    train_data = sample_graph(0, to_level, (0, 0), 1.0, is_categorical)
    # With two neighbors, a much higher missing rate changes the distribution of the estimates.
    new_data = sample_graph(1, to_level, (0.2, 0.2), 1.0, is_categorical)
    sens, truth = new_data.sens[new_data.is_missing], new_data.truth[new_data.is_missing, 0]
    filled, unconstrained = (
        fit_target(make, limit, train_data)(new_data).x[new_data.is_missing, 0]
        for limit in (epsilon, 0.99)
    )
    gaps, errors = compute_gaps(filled, sens, is_categorical)
    assert (gaps < epsilon + 2 * errors).all()
    assert (compute_gaps(unconstrained, sens, is_categorical)[0] > epsilon + 2 * errors).any()
    for group in 0, 1:
        assert torch.corrcoef(torch.stack([filled, truth])[:, sens == group])[0, 1] > 0.15


@every_informed_imputer
def test_unmarked_block_that_was_complete_meets_epsilon(make):
    def sample_block(seed, missing_rate):
        data = sample_graph(seed, to_level, (missing_rate, missing_rate), 1.0)
        block = torch.eye(3)[data.truth[:, 0].long()].masked_fill(data.is_missing[:, None], nan)
        data.x = torch.cat([block, data.x[:, 1:]], 1)
        return data

    imputer = make(epsilon={3: torch.inf, ...: 0}, infeasible="skip_complete")
    new_data = sample_block(1, 0.2)
    filled = imputer.fit(sample_block(0, 0))(new_data).x[new_data.is_missing, :3]
    assert torch.equal(filled, torch.eye(3)[filled.argmax(1)])
    gaps, errors = compute_gaps(filled.argmax(1), new_data.sens[new_data.is_missing], True)
    assert (gaps < 2 * errors).all()


@numeric_and_categorical
def test_projection_applies_epsilon_to_a_column_that_was_complete(is_categorical):
    train_data = sample_graph(0, to_level, (0, 0), 1.0, is_categorical)
    train_data.missing_mask = train_data.x.isnan()
    new_data = sample_graph(1, to_level, (0.5, 0.5), 1.0, is_categorical)
    new_data.x, new_data.missing_mask = new_data.truth, new_data.x.isnan()
    filled = fit_target(FairProjection, 0, train_data)(new_data).x[new_data.is_missing, 0]
    gaps, errors = compute_gaps(filled, new_data.sens[new_data.is_missing], is_categorical)
    assert (gaps < 2 * errors).all()


@every_informed_imputer
@numeric_and_categorical
def test_group_that_was_complete_is_filled_like_the_corrected_other_group(make, is_categorical):
    train_data = sample_graph(0, to_level, (0, 0.7), 0.5, is_categorical)
    new_data = sample_graph(1, to_level, (0.4, 0.7), 0.5, is_categorical)
    values = fit_target(make, 0, train_data)(new_data).x[:, 0]
    gaps, errors = compute_gaps(values, new_data.sens, is_categorical)
    assert (gaps < 2 * errors).all()
