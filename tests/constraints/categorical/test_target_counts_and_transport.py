"""The target counts and the assignment of categories, against SciPy's solvers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment, linprog

from pyg_fair_impute.constraints.categorical.target_counts import FrequencyConstraint
from pyg_fair_impute.constraints.categorical.transport import solve_transport


def compute_min_gap_by_linprog(fixed, free):
    """Return the minimum gap, by a linear program over the groups' category fractions."""
    group_count, category_count = fixed.shape
    fraction_variables = np.eye(group_count * category_count + 1)[:-1].reshape(
        group_count, category_count, -1
    )
    gap_variable = np.eye(group_count * category_count + 1)[-1]
    pair_constraints = (fraction_variables[:, None] - fraction_variables - gap_variable).reshape(
        -1, len(gap_variable)
    )
    min_fractions = (fixed / (fixed.sum(1) + free)[:, None]).ravel()
    bounds = [(low, 1) for low in [*min_fractions, 0]]
    return linprog(
        gap_variable,
        pair_constraints,
        np.zeros(len(pair_constraints)),
        fraction_variables.sum(1),
        np.ones(group_count),
        bounds,
    ).fun


@given(
    group_count=st.integers(2, 5),
    category_count=st.integers(1, 9),
    scale=st.sampled_from([2, 30, 10**5]),
    epsilon=st.sampled_from([0, 0.02, 0.2, np.inf]),
    seed=st.integers(0, 10**6),
)
def test_target_counts_meet_the_minimum_epsilon_of_a_linear_program(
    group_count, category_count, scale, epsilon, seed
):
    rng = np.random.default_rng(seed)
    fixed = rng.integers(scale, size=(1, group_count + 1, category_count)) * (
        rng.random((group_count + 1, category_count)) < 0.8
    )
    fixed[0, range(group_count + 1), rng.integers(category_count, size=group_count + 1)] += 1
    fixed[0, -1] += 1
    free = rng.integers(scale * category_count, size=(1, group_count + 1, 1)) * (
        rng.random((group_count + 1, 1)) < 0.8
    )
    constraint = FrequencyConstraint(fixed, free)
    requested_epsilon = np.full((1, category_count), float(epsilon))
    effective_epsilon = np.maximum(
        requested_epsilon, constraint.find_min_epsilon(requested_epsilon)
    )
    assert effective_epsilon[0, 0] == pytest.approx(
        max(epsilon, compute_min_gap_by_linprog(fixed[0, :-1], free[0, :-1, 0])), abs=1e-7
    )
    preferred_counts = free * rng.dirichlet(np.ones(category_count), group_count + 1)
    target_counts = constraint.compute_target_counts(
        preferred_counts, effective_epsilon, fixed.sum(1) / fixed.sum()
    )
    assert (target_counts >= 0).all()
    assert (target_counts.sum(2, keepdims=True) == free).all()
    counts = (fixed + target_counts)[0, :-1]
    sizes = counts.sum(1, keepdims=True)
    assert (
        ((counts - 1) / sizes).max(0) - ((counts + 1) / sizes).min(0) <= effective_epsilon
    ).all()
    assert epsilon < np.inf or (abs(target_counts - preferred_counts) < 1).all()


@pytest.mark.parametrize(
    ("category_count", "candidate_count"), [(2, 2), (5, 5), (16, 16), (60, 16)]
)
@pytest.mark.parametrize("signal", [1e-4, 1])
def test_transport_is_near_the_optimal_assignment(category_count, candidate_count, signal):
    rng = np.random.default_rng(0)
    prior = rng.dirichlet(np.ones(category_count))
    scores = (1 - signal) * prior + signal * rng.dirichlet(np.full(category_count, 0.3), 900)
    codes = (-scores).argsort(1)[:, :candidate_count]
    np.put_along_axis(scores, (-scores).argsort(1)[:, candidate_count:], 0, 1)
    row_group = np.arange(900) % 2
    target_counts = np.stack(
        [rng.multinomial(450, rng.dirichlet(np.ones(category_count))) for _ in range(2)]
    )
    assignment = solve_transport(
        row_group, codes, np.take_along_axis(scores, codes, 1), target_counts, rng.random(900)
    )
    for group, group_counts in enumerate(target_counts):
        assert (
            np.bincount(assignment[row_group == group], minlength=category_count) == group_counts
        ).all()
        score_matrix = scores[row_group == group][:, np.arange(category_count).repeat(group_counts)]
        optimal_score = score_matrix[linear_sum_assignment(score_matrix, True)].sum()
        random_score = score_matrix.mean(1).sum()
        assert scores[range(900), assignment][row_group == group].sum() >= optimal_score - 0.02 * (
            optimal_score - random_score
        )
