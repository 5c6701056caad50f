"""The guarantees of the imputers and projections, for any graph, mask, grouping and ε."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pyg_fair_impute import FairProjection, FeaturePropagation, GraphRegularization, InfeasibleError
from tests.support import oracles
from tests.support.graphs import make_random_graph, nan
from tests.support.imputers import (
    ALL_IMPUTERS,
    IMPUTERS_WITH_ORACLES,
    LINEAR_IMPUTERS,
    changes_known_entries,
)
from tests.support.oracles import assert_within_tol, compute_risk


@st.composite
def graphs(draw, dtype=torch.float64):
    """Draw a graph that is often disconnected, and sometimes has a complete group."""
    groups = draw(st.integers(2, 6))
    data = make_random_graph(
        num_nodes=draw(st.integers(groups + 2, 70)),
        columns=draw(st.integers(1, 3)),
        groups=groups,
        rate=draw(st.sampled_from([0, 0.2, 0.5, 0.95])),
        degree=draw(st.integers(0, 6)),
        weighted=True,
        seed=draw(st.integers(0, 2**31)),
        dtype=dtype,
    )
    data.edge_weight = data.edge_weight ** draw(st.sampled_from([0, 1, 4]))
    for group in draw(st.sets(st.integers(0, groups - 1), max_size=2)):
        data.x[data.sens == group] = data.x[data.sens == group].nan_to_num(draw(st.floats(-2, 2)))
    return data


epsilons = st.sampled_from([0, 1e-3, 0.1, 0.5, 2])
bounds = st.sampled_from([None, "observed", (-1, 1), (0, np.inf), (0.25, 0.25)])
imputer_factories = st.sampled_from(list(ALL_IMPUTERS.values()))
ALWAYS_FEASIBLE = {"infeasible": "closest", "max_shift": np.inf}


def estimate_features(data):
    return FeaturePropagation(normalization="sym")(data)


@given(graphs(torch.float32), imputer_factories, epsilons, st.sampled_from([1e-6, 1, 1e6]))
def test_epsilon_is_met_or_the_error_gives_a_feasible_epsilon(data, make, epsilon, scale):
    data.x = data.x * scale
    epsilon = requested_epsilon = epsilon * scale
    try:
        x = make(epsilon=epsilon)(data).x
    except InfeasibleError as error:
        epsilon = torch.tensor(error.feasible_epsilon, dtype=torch.float64)
        assert epsilon.max() > requested_epsilon
        x = make(epsilon=epsilon)(data).x
    assert (compute_risk(x, data.sens) <= epsilon + 1e-6 * x.abs().amax(0).double()).all()
    known = ~data.x.isnan()
    assert changes_known_entries(make()) or torch.equal(x[known], data.x[known])


@given(graphs(torch.float32), st.sampled_from(list(IMPUTERS_WITH_ORACLES.values())))
def test_error_is_within_tol(data, case):
    make, exact = case
    assert_within_tol(make()(data).x, exact(data))


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@given(graphs(), epsilons, bounds)
def test_projection_is_the_nearest_point(data, epsilon, bounds):
    data = estimate_features(data)
    x = FairProjection(epsilon, bounds=bounds, projection="once", **ALWAYS_FEASIBLE)(data).x
    start = data.x[:, 0].numpy()
    free = data.missing_mask[:, 0].numpy()
    value_range = (start[~free].min(), start[~free].max()) if bounds == "observed" else bounds
    if not free.any():
        assert torch.equal(x[:, 0], data.x[:, 0])
        return
    attained_epsilon = max(epsilon, compute_risk(x, data.sens)[0].item())
    # At the smallest ε the feasible set has no interior, which the QP solver needs.
    relaxed_epsilon = attained_epsilon + 1e-7 if attained_epsilon > epsilon + 1e-9 else epsilon
    averages = oracles.build_averaging_matrix(data.sens)
    np.testing.assert_allclose(
        x[:, 0],
        oracles.solve_projection_qp(start, free, averages, relaxed_epsilon, bounds=value_range),
        atol=2e-3,
    )
    if attained_epsilon > epsilon + 1e-3:
        assert (
            oracles.solve_projection_qp(
                start, free, averages, attained_epsilon - 1e-3, bounds=value_range
            )
            is None
        )


@given(graphs(), epsilons, st.sampled_from(["rw", "sym"]), st.sampled_from([0, 0.3]))
def test_each_step_is_the_constrained_minimizer(data, epsilon, normalization, beta):
    data.x[: int(data.sens.max()) + 1] = nan
    options = {"normalization": normalization, "projection": "each_step"}
    make = (
        (lambda **kwargs: GraphRegularization(beta=beta, **kwargs)) if beta else FeaturePropagation
    )
    exact = oracles.solve_fair_fixed_point(data, epsilon, beta=beta, **options)
    assert_within_tol(make(epsilon=epsilon, max_shift=np.inf, **options)(data).x, exact)


@given(graphs(torch.float32), epsilons, bounds, st.sampled_from(["missing", "all"]))
def test_projection_is_idempotent(data, epsilon, bounds, entries):
    project = FairProjection(
        epsilon, bounds=bounds, entries=entries, projection="once", **ALWAYS_FEASIBLE
    )
    once = project(estimate_features(data))
    # With entries="all", the known values that set the observed range have moved.
    if (bounds, entries) != ("observed", "all"):
        torch.testing.assert_close(project(once).x, once.x, rtol=0, atol=1e-5)


@given(graphs(), epsilons, epsilons, bounds)
def test_distance_moved_is_nonincreasing_in_epsilon(data, first, second, bounds):
    data = estimate_features(data)

    def compute_distance(epsilon):
        project = FairProjection(epsilon, bounds=bounds, projection="once", **ALWAYS_FEASIBLE)
        return (project(data).x - data.x).norm(dim=0)

    tight_distance, loose_distance = map(compute_distance, sorted([first, second]))
    assert (loose_distance <= tight_distance + 1e-9).all()


@given(
    graphs(),
    st.sampled_from(list(LINEAR_IMPUTERS.values())),
    epsilons,
    st.randoms(use_true_random=False),
)
def test_result_is_equivariant_to_node_and_group_permutations(data, make, epsilon, random):
    order = torch.tensor(random.sample(range(data.num_nodes), data.num_nodes))
    permuted = data.subgraph(order)
    permuted.sens = torch.tensor(random.sample(range(-3, 9), 6))[permuted.sens]
    imputer = make(epsilon=epsilon, **ALWAYS_FEASIBLE)
    assert_within_tol(imputer(permuted).x, imputer(data).x[order], tol=2e-3)


@given(
    graphs(),
    st.sampled_from([FeaturePropagation, GraphRegularization]),
    st.sampled_from(["once", "each_step"]),
    epsilons,
    st.sampled_from([(1.8, 32), (-1e-3, 0), (1, 1e6)]),
)
def test_rw_normalization_is_affine_equivariant(data, make, projection, epsilon, affine_map):
    scale, offset = affine_map
    x = make(epsilon=epsilon, projection=projection, **ALWAYS_FEASIBLE)(data).x
    data.x = scale * data.x + offset
    converted = make(epsilon=abs(scale) * epsilon, projection=projection, **ALWAYS_FEASIBLE)(data).x
    assert_within_tol(converted, scale * x + offset, tol=2e-3)
