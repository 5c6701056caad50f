"""The guarantees of ``projection="match"``, for any graph, mask, grouping and ε."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch

from pyg_fair_impute import FairProjection, FeaturePropagation, InfeasibleError
from pyg_fair_impute.distributed import stream
from tests.support.backends import force_backend
from tests.support.graphs import make_random_graph
from tests.support.imputers import DEFAULT_IMPUTERS, changes_known_entries
from tests.support.modes import call_transform, every_mode_with_slow_fit, fit_and_apply
from tests.support.oracles import build_averaging_matrix, compute_observed_epsilon, compute_risk

UNKNOWN_GROUP = 9
DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


@st.composite
def graphs(draw, dtypes=DTYPES):
    """Draw continuous, count, binary and heavy-tailed columns, with some ungrouped nodes."""
    groups = draw(st.integers(1, 5))
    data = make_random_graph(
        num_nodes=draw(st.integers(groups + 2, 90) | st.just(700)),
        groups=groups,
        rate=draw(st.sampled_from([0.1, 0.5, 0.9])),
        degree=draw(st.integers(0, 5)),
        seed=draw(st.integers(0, 2**31)),
        dtype=torch.float64,
    )
    x = data.x
    # The counts are even, or they could form a one-hot block with the binary column.
    counts = 2 * x[:, 1].abs().round()
    x = torch.stack([x[:, 0], counts, x[:, 2].sign().relu(), x[:, 3].exp()], 1)
    data.x = x.masked_fill(data.x.isnan(), torch.nan).to(draw(st.sampled_from(dtypes)))
    if draw(st.booleans()):
        data.x[data.sens == 0] = data.x[data.sens == 0].nan_to_num(1)
    data.sens[groups + 2 :: draw(st.sampled_from([3, 1000]))] = UNKNOWN_GROUP
    return data


epsilons = st.sampled_from([0, 0.01, 0.3, 50, "observed"])
bounds = st.sampled_from([None, "observed", (-0.5, 1.5), (0.25, 0.25)])
CLOSEST_OPTIONS = {"infeasible": "closest", "unknown_group": UNKNOWN_GROUP}


def estimate_features(data):
    """Return unconstrained estimates, which under "sym" can leave the known range."""
    return FeaturePropagation(normalization="sym")(data)


def iter_missing_by_column_and_group(data):
    for column in range(data.x.size(1)):
        for group in data.sens.unique():
            yield column, (data.sens == group) & data.x[:, column].isnan()


def compute_grouped_risk(x, data):
    grouped = data.sens != UNKNOWN_GROUP
    return compute_risk(x.cpu()[grouped], data.sens[grouped])


def compute_sampling_error(x, data, is_free):
    """Return how far independent draws of the free entries may widen each column's gap.

    It is four standard errors of two groups' means, with half the range as each entry's deviation.
    """
    groups = [data.sens == group for group in data.sens.unique() if group != UNKNOWN_GROUP]
    variances = torch.stack([is_free[rows].sum(0) / rows.sum() ** 2 for rows in groups])
    return 4 * (x.amax(0) - x.amin(0)).double() / 2 * (2 * variances.amax(0)).sqrt()


@every_mode_with_slow_fit
@given(graphs(), st.sampled_from(list(DEFAULT_IMPUTERS.values())), epsilons)
def test_epsilon_holds_and_known_entries_are_unchanged(run, backend, data, make, epsilon):
    imputer = make(epsilon=epsilon, unknown_group=UNKNOWN_GROUP)
    known = ~data.x.isnan()
    try:
        x = run(imputer, data.clone().to(backend)).x.cpu()
    except InfeasibleError as error:
        assert epsilon != "observed"
        epsilon = torch.tensor(error.feasible_epsilon, dtype=torch.float64)
        x = run(imputer.with_options(epsilon=epsilon), data.clone().to(backend)).x.cpu()
    if isinstance(epsilon, str):
        grouped = data.sens != UNKNOWN_GROUP
        epsilon = compute_observed_epsilon(data.x[grouped], data.sens[grouped])
    slack = max(torch.finfo(x.dtype).eps, 1e-13) * x.abs().amax(0).double()
    if run is fit_and_apply:
        slack += compute_sampling_error(x, data, ~known | changes_known_entries(imputer))
    assert (compute_grouped_risk(x, data) <= epsilon + slack).all()
    assert changes_known_entries(imputer) or torch.equal(x[known], data.x[known])


@every_mode_with_slow_fit
@given(graphs(), epsilons, bounds)
def test_imputed_values_are_observed_within_bounds_and_monotone_in_the_estimates(
    run, backend, data, epsilon, bounds
):
    filled = estimate_features(data)
    project = FairProjection(epsilon, bounds=bounds, **CLOSEST_OPTIONS)
    x = run(project, filled.clone().to(backend)).x.cpu()
    low, high = bounds if isinstance(bounds, tuple) else (-np.inf, np.inf)
    for column, rows in iter_missing_by_column_and_group(data):
        known = data.x[:, column].double()
        values = x[rows, column].double()
        known = known[(known >= low) & (known <= high)]
        assert ((values >= low) & (values <= high)).all()
        if len(known):
            assert ((values >= known.min()) & (values <= known.max())).all()
            assert (~torch.isin(values, known)).sum() <= (run is call_transform)
        estimates = filled.x[rows, column].double()
        # In a fit, an estimate spans the default tol of its column's range in each direction.
        tie_width = (
            0 if run is call_transform else 2.01e-3 * np.ptp(filled.x[:, column].double().numpy())
        )
        is_higher = estimates[:, None] > estimates + tie_width
        assert not (is_higher & (values[:, None] < values)).any()


@every_mode_with_slow_fit
@given(graphs(), epsilons)
def test_ungrouped_nodes_get_only_observed_values(run, data, epsilon):
    x = run(FeaturePropagation(epsilon=epsilon, **CLOSEST_OPTIONS), data).x
    ungrouped = (data.sens == UNKNOWN_GROUP) | bool((data.sens % UNKNOWN_GROUP == 0).all())
    assert all(torch.isin(x[ungrouped, column], data.x[:, column]).all() for column in range(4))


@every_mode_with_slow_fit
@given(graphs([torch.float64]), st.sampled_from([0, 0.01, 0.3]))
def test_matching_is_infeasible_exactly_when_a_shift_within_observed_bounds_is(run, data, epsilon):
    def get_min_epsilons(**options):
        try:
            run(FeaturePropagation(epsilon=epsilon, unknown_group=UNKNOWN_GROUP, **options), data)
        except InfeasibleError as error:
            return dict(zip(error.columns, error.min_epsilon, strict=True))
        return {}

    assert get_min_epsilons() == pytest.approx(
        get_min_epsilons(projection="once", bounds="observed")
    )


@every_mode_with_slow_fit
@given(graphs([torch.float32, torch.float64]), epsilons)
def test_gradients_pass_through_to_the_estimates(run, data, epsilon):
    imputer = FeaturePropagation(epsilon=epsilon, **CLOSEST_OPTIONS)
    untracked = run(imputer, data).x
    data.x = data.x.requires_grad_()
    weights = torch.arange(data.x.numel()).sin().view_as(data.x)
    unconstrained, fair = run(FeaturePropagation(), data).x, run(imputer, data).x
    assert torch.equal(*(torch.autograd.grad(x, data.x, weights)[0] for x in (unconstrained, fair)))
    assert torch.equal(fair, untracked)


@given(graphs([torch.float64]), epsilons, bounds)
@pytest.mark.slow
def test_a_fit_on_every_backend_matches_torch(backend, data, epsilon, bounds):
    project = FairProjection(epsilon, bounds=bounds, **CLOSEST_OPTIONS)
    filled = estimate_features(data)
    with force_backend("torch"):
        expected = fit_and_apply(project, filled).x
    torch.testing.assert_close(fit_and_apply(project, filled.to(backend)).x.cpu(), expected)


@given(st.lists(graphs([torch.float64]), min_size=1, max_size=4), epsilons, bounds)
@pytest.mark.slow
def test_batches_and_column_blocks_on_every_backend_match_torch(backend, graphs, epsilon, bounds):
    project = FairProjection(epsilon, bounds=bounds, **CLOSEST_OPTIONS)
    graphs = [estimate_features(graph) for graph in graphs]
    batch = Batch.from_data_list(graphs)
    with force_backend("torch"):
        expected = torch.cat([project(graph).x for graph in graphs])
    torch.testing.assert_close(stream(batch, project, device=backend, block_columns=3).x, expected)
    torch.testing.assert_close(project(batch.to(backend)).x.cpu(), expected)


@every_mode_with_slow_fit
@given(st.integers(0, 2**31), st.sampled_from([0, 0.05, "observed", 50]), st.integers(2, 4))
def test_group_means_stay_within_the_range_of_the_estimated_ones(run, seed, epsilon, groups):
    """The group means are close here, so the known range does not force them elsewhere."""
    data = make_random_graph(3000, groups=1, seed=seed)
    data.sens = torch.arange(3000) % groups
    data.x = data.x + 0.2 * data.sens[:, None]
    data.missing_mask = data.x.isnan()
    data.x = torch.where(data.missing_mask, 0.4 + data.x.nanmean(0), data.x)
    averages = torch.from_numpy(build_averaging_matrix(data.sens)).float()
    estimated, matched = averages @ data.x, averages @ run(FairProjection(epsilon), data).x
    sampling_error = 0.02 if run is fit_and_apply else 0.002
    assert (matched >= estimated.amin(0) - sampling_error).all()
    assert (matched <= estimated.amax(0) + sampling_error).all()
