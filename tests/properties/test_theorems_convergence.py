"""Theorems 3 and 4."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from pyg_fair_impute import FeaturePropagation, GraphRegularization
from pyg_fair_impute.theory import convergence_rate
from tests.properties.theorem_cases import (
    Case,
    draw_case,
    iterative_imputers,
    propagations,
    regularizations,
)

# The documented accuracy of convergence_rate.
ACCURACY = 1e-7
TRIANGLE = Case.from_edges([(0, 1), (1, 2), (0, 2)], [1, 0, 0], [0, 1], [0])
gap_fractions = st.sampled_from([0, 0.5, 2])


def build_objective(case, imputer):
    """Return the free mask, and the Hessian and linear term of the objective on it."""
    node_weight = case.degree if imputer.normalization == "rw" else np.ones(len(case.x))
    laplacian = np.diag(node_weight) - case.normalized * np.sqrt(np.outer(node_weight, node_weight))
    if type(imputer) is FeaturePropagation:
        free = ~case.known
        return free, laplacian[free][:, free], -laplacian[free][:, ~free] @ case.x[~free]
    free = ~case.known | case.weights.any(1)
    fidelity = (1 - imputer.beta) / imputer.beta * node_weight * case.known
    return free, (laplacian + np.diag(fidelity))[free][:, free], (fidelity * case.x)[free]


def compute_minimizer(case, imputer, epsilon=np.inf):
    """Return the minimizer of the objective subject to |gap| ≤ ``epsilon``, by dense solves."""
    free, hessian, linear = build_objective(case, imputer)
    x = case.x.copy()
    x[free] = np.linalg.solve(hessian, linear)
    gap = case.contrast @ x
    c = case.contrast[free]
    if abs(gap) > epsilon:
        system = np.block([[hessian, c[:, None]], [c, 0]])
        target = np.sign(gap) * epsilon - case.contrast[~free] @ x[~free]
        x[free] = np.linalg.solve(system, [*linear, target])[:-1]
    return x


def assert_error_contracts_at_rate(case, imputer, gap_fraction):
    """Assert the rate at each step, with ε at ``gap_fraction`` of the unconstrained gap."""
    free = build_objective(case, imputer)[0]
    epsilon = (
        gap_fraction * abs(case.contrast @ compute_minimizer(case, imputer))
        if free.any()
        else np.inf
    )
    minimizer = compute_minimizer(case, imputer, epsilon)
    fair = replace(imputer, epsilon=epsilon, projection="each_step", max_shift=np.inf)
    steps = [replace(fair, num_iterations=t)(case.data).x[:, 0].numpy() for t in range(1, 6)]
    node_weight = case.degree[free] if imputer.normalization == "rw" else 1
    metric = np.sqrt(node_weight / case.compute_damping(imputer)[free])
    errors = np.linalg.norm(
        metric * (np.array([case.x * case.known, *steps]) - minimizer)[:, free], axis=1
    )
    rate = convergence_rate(case.data, imputer)
    assert rate < 1
    assert (errors[1:] <= (rate + ACCURACY) * errors[:-1] + 1e-9).all()


@given(draw_case(), iterative_imputers)
def test_rate_matches_the_dense_norm(case, imputer):
    sqrt_damping = np.sqrt(case.compute_damping(imputer))
    step = sqrt_damping[:, None] * case.normalized * sqrt_damping + np.diag(
        ~case.known & ~case.weights.any(1)
    )
    expected = np.linalg.norm(step, 2)
    assert convergence_rate(case.data, imputer) == pytest.approx(expected, abs=ACCURACY)


@given(draw_case(known_in_every_component=True))
def test_theorem_3_minimizer_is_unique_and_rate_is_one_minus_lambda_min(case):
    imputer = FeaturePropagation(normalization="sym")
    min_eigenvalue = np.linalg.eigvalsh(build_objective(case, imputer)[1]).min(initial=1)
    assert min_eigenvalue > 1e-9
    assert convergence_rate(case.data, imputer) == pytest.approx(1 - min_eigenvalue, abs=ACCURACY)


def test_theorem_3_needs_a_known_node_in_every_component():
    case = Case.from_edges([(0, 1), (2, 3)], [1, 0, 0, 0], [0], [0, 2])
    imputer = FeaturePropagation(normalization="sym")
    assert np.linalg.matrix_rank(build_objective(case, imputer)[1]) == 2  # Of three free entries.
    assert convergence_rate(case.data, imputer) == pytest.approx(1, abs=ACCURACY)


@given(draw_case(known_in_every_component=True), propagations, gap_fractions)
@pytest.mark.slow
def test_theorem_3_each_fair_step_contracts_the_error_at_the_rate(case, imputer, gap_fraction):
    assert_error_contracts_at_rate(case, imputer, gap_fraction)


@given(draw_case(known_in_every_component=True))
def test_theorem_3_eigenvalue_assumption_fails_without_self_loops(case):
    np.fill_diagonal(case.weights, 0)
    hessian = build_objective(case, FeaturePropagation(normalization="sym"))[1]
    assert not hessian.size or np.linalg.eigvalsh(hessian)[-1] >= 1 - 1e-12


def test_theorem_3_offset_is_c_over_its_squared_norm():
    case = Case.from_edges([(0, 1), (1, 2), (2, 3)], [0, 0, 0, 8], [0, 3], [0, 1])
    unconstrained = FeaturePropagation(normalization="sym", num_iterations=1)
    z = unconstrained(case.data).x[1:3, 0].numpy()
    c = case.contrast[1:3]
    boundary = -1 - case.contrast @ case.x  # c·x on the missing entries, for ε = 1.
    projected = z - c * (c @ z) / (c @ c)
    fair = replace(unconstrained, epsilon=1, projection="each_step")(case.data).x[1:3, 0]
    assert_allclose(fair, projected + c / (c @ c) * boundary)
    # The published offset is a matrix; applied to that constant, it misses the boundary.
    published = projected + np.outer(c, c) / (c @ c) @ np.full(2, boundary)
    assert abs(c @ published - boundary) == pytest.approx(3)


@given(draw_case(known_in_every_component=True), regularizations, gap_fractions)
@pytest.mark.slow
def test_theorem_4_each_weighted_fair_step_contracts_the_error_at_the_rate(
    case, imputer, gap_fraction
):
    assert_error_contracts_at_rate(case, imputer, gap_fraction)


def test_theorem_4_fails_with_the_published_euclidean_projection():
    imputer = GraphRegularization(beta=0.5, normalization="sym", epsilon=0, projection="each_step")
    damping = TRIANGLE.compute_damping(imputer)
    c = TRIANGLE.contrast
    x = TRIANGLE.x
    for _ in range(200):
        z = damping * (TRIANGLE.normalized @ x) + (1 - damping) * TRIANGLE.x
        x = z - c * (c @ z) / (c @ c)
    assert_allclose(x, np.array([11, 9, 13]) / 23)
    minimizer = np.array([4, 3, 5]) / 7
    assert_allclose(compute_minimizer(TRIANGLE, imputer, 0), minimizer)
    assert_allclose(replace(imputer, num_iterations=200)(TRIANGLE.data).x[:, 0], minimizer)
