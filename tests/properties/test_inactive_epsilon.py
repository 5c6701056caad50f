"""Where ε does not bind, the groups play no part, and matching adds little error."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data

from pyg_fair_impute import (
    FairProjection,
    FeaturePropagation,
    GlobalMean,
    NeighborMean,
    RegressionPropagation,
)
from tests.support.graphs import nan
from tests.support.modes import every_mode
from tests.support.population import FITTABLE_IMPUTERS, sample_population

INACTIVE_EPSILON = 1e6
MATCHING_IMPUTERS = [
    pytest.param(make, id=name, marks=[pytest.mark.slow] if name == "trees" else [])
    for name, make in FITTABLE_IMPUTERS.items()
    if name != "once"
]


def replace_groups(data, sens):
    return data.clone().update({"sens": sens})


def assert_groups_play_no_part(run, transform, data, other_sens):
    expected = run(transform, data).x
    torch.testing.assert_close(
        run(transform, replace_groups(data, other_sens)).x, expected, rtol=0, atol=0
    )


@every_mode
@pytest.mark.parametrize("make", MATCHING_IMPUTERS)
def test_every_imputer_gives_identical_numbers_and_categories_for_any_groups(run, make):
    imputer = make(epsilon=INACTIVE_EPSILON)
    assert_groups_play_no_part(run, imputer, sample_population(120), torch.arange(120) // 25)


@every_mode
@given(
    st.integers(0, 2**31),
    st.sampled_from([30, 200, 1000]),
    st.sampled_from([(0.02, 0.02), (0.1, 0.7), (0.6, 0.6)]),
    st.integers(1, 12),
    st.sampled_from([GlobalMean, NeighborMean]),
)
@pytest.mark.slow
def test_result_is_identical_for_any_groups(run, backend, seed, node_count, rates, groups, make):
    data = sample_population(node_count, seed, rates)
    generator = torch.Generator().manual_seed(seed + 1)
    # The label -1 marks an ungrouped node.
    other_sens = torch.randint(-1, groups, (node_count,), generator=generator)
    imputer = make(epsilon=INACTIVE_EPSILON, unknown_group=-1)
    assert_groups_play_no_part(run, imputer, data.to(backend), other_sens.to(backend))


@every_mode
def test_fair_projection_gives_identical_results_for_any_groups(run):
    filled = NeighborMean()(sample_population())
    assert_groups_play_no_part(run, FairProjection(INACTIVE_EPSILON), filled, filled.sens.flip(0))


@every_mode
def test_a_binding_column_does_not_bring_the_groups_into_the_others(run, backend):
    data = sample_population().to(backend)
    imputer = NeighborMean(epsilon={1: 0, ...: INACTIVE_EPSILON})
    first, second = (
        run(imputer, replace_groups(data, sens)).x for sens in (data.sens, data.sens.flip(0))
    )
    assert (first != second).any(0).tolist() == [column == 1 for column in range(7)]


def test_a_fit_gives_a_new_node_the_same_values_in_any_group():
    fitted = RegressionPropagation(epsilon=INACTIVE_EPSILON).fit(sample_population(seed=0))
    data = sample_population(seed=1)
    assert torch.equal(fitted(data).x, fitted(replace_groups(data, 1 - data.sens)).x)


def make_predictable_graph(noise, rate, node_count=2000):
    """Return disjoint cliques of ten nodes, with normal, skewed, count and rare 0/1 columns.

    A node's latent value is its clique's plus ``noise``. Column 0 holds it, and is complete.
    So is each clique's first node, so that every estimate is informed.
    """
    generator = torch.Generator().manual_seed(0)
    clique = torch.arange(node_count) // 10
    shared, own = torch.randn(2, node_count, generator=generator)
    latent = shared[clique] + noise * own
    latent_copies = latent[:, None] + noise * torch.randn(node_count, 4, generator=generator)
    normal, skewed, count, flag = latent_copies.T
    # With a heavier tail, the error is that of whichever entry draws the largest known value.
    skewed = skewed / skewed.std()
    truth = torch.stack([latent, normal, skewed.exp(), (3 * count).round().relu(), flag > 1.5], 1)
    missing = torch.rand(truth.shape, generator=generator) < rate
    missing[:, 0] = missing[::10] = False
    edge_index = (clique[:, None] == clique).triu(1).nonzero().T
    sens = torch.randint(2, (node_count,), generator=generator)
    return Data(x=truth.masked_fill(missing, nan), edge_index=edge_index, sens=sens), truth


def compute_error_ratios(run, make, data, truth):
    estimate_error, matched_error = (
        (run(make(epsilon=epsilon), data).x - truth).norm(dim=0)
        for epsilon in (None, INACTIVE_EPSILON)
    )
    return (matched_error / estimate_error)[data.x.isnan().any(0)]


@every_mode
@pytest.mark.parametrize("make", [NeighborMean, FeaturePropagation, RegressionPropagation])
@pytest.mark.parametrize("noise", [0.02, 0.3, 2])
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_error_is_at_most_one_and_a_half_times_that_of_the_estimate(run, make, noise, rate):
    assert compute_error_ratios(run, make, *make_predictable_graph(noise, rate)).max() <= 1.5


@every_mode
def test_an_uninformative_estimate_gets_the_error_of_an_independent_draw(run):
    """That is √2 times the mean's. A small sample of a heavy tail can exceed 1.5 by chance."""
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(40_000, generator=generator)
    truth = torch.stack([normal, normal.abs(), (3 * normal).round().relu(), normal > 1.5], 1)
    missing = torch.rand(truth.shape, generator=generator) < 0.5
    data = Data(x=truth.masked_fill(missing, nan), sens=torch.arange(40_000) % 2)
    ratios = compute_error_ratios(run, GlobalMean, data, truth)
    assert ratios.tolist() == pytest.approx([2**0.5] * 4, abs=0.05)
