"""Theorem 2. The others are in test_theorems_variation.py and test_theorems_convergence.py.

"Published" refers to a statement as the paper has it, before the corrections in ``theory``.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from numpy.testing import assert_allclose

from pyg_fair_impute import FeaturePropagation, GlobalMean, GraphRegularization, NeighborMean
from pyg_fair_impute.metrics import contraction_coefficient, discrimination_risk
from pyg_fair_impute.theory import risk_bounds
from tests.properties.theorem_cases import (
    Case,
    draw_case,
    iterative_imputers,
    mean_imputers,
    paper_imputers,
)

NUM_STEPS = 6
TOLERANCE = 1e-10
PATH_EDGES = [(0, 1), (1, 2)]
any_case = draw_case() | draw_case(ungrouped=True)
# The examples are divided among four imputers and two normalizations.
more_examples = settings(max_examples=max(150, settings().max_examples))


def compute_terms(case, imputer, num_steps=NUM_STEPS):
    """Return the result of ``risk_bounds`` for the one column of ``case``."""
    bounds = risk_bounds(case.data, imputer, num_steps, start=torch.tensor(case.x))
    return type(bounds)(**{name: value[..., 0] for name, value in vars(bounds).items()})


@more_examples
@given(any_case, paper_imputers)
def test_alpha_matches_the_dense_formula_and_is_at_most_one(case, imputer):
    expected = abs(case.compute_factor(imputer))
    assert expected <= 1 + TOLERANCE
    assert contraction_coefficient(case.data, imputer) == pytest.approx(expected, abs=TOLERANCE)


@more_examples
@given(any_case, paper_imputers)
def test_terms_match_the_dense_iteration(case, imputer):
    terms = compute_terms(case, imputer)
    x = case.compute_iterates(imputer, NUM_STEPS)
    node_drift = (1 - case.compute_damping(imputer)) * (x[0] - x)
    assert_allclose(terms.factor, case.compute_factor(imputer), atol=TOLERANCE)
    assert_allclose(terms.gap, x @ case.contrast, atol=TOLERANCE)
    assert_allclose(terms.spread, [case.compute_spread(row) for row in x], atol=TOLERANCE)
    assert_allclose(terms.drift, node_drift @ case.contrast, atol=TOLERANCE)


@given(any_case, iterative_imputers)
def test_steps_match_num_iterations(case, imputer):
    imputer = replace(imputer, num_iterations=NUM_STEPS)
    x = imputer(case.data).x[:, 0].numpy() / case.compute_scale(imputer)
    gap = risk_bounds(case.data, imputer).gap[-1, 0]
    assert gap == pytest.approx(case.contrast @ x, abs=TOLERANCE)


@given(any_case, mean_imputers)
def test_mean_imputers_take_one_step(case, imputer):
    gap = risk_bounds(case.data, imputer).gap[:, 0]
    assert len(gap) == 2
    assert gap[1] == pytest.approx(
        case.contrast @ imputer(case.data).x[:, 0].numpy(), abs=TOLERANCE
    )


@more_examples
@given(any_case, paper_imputers)
@pytest.mark.slow
def test_one_step_scales_the_gap_by_the_factor_within_drift_and_spread(case, imputer):
    terms = compute_terms(case, imputer)
    predicted = terms.factor * terms.gap[:-1] + terms.drift[:-1]
    assert ((terms.gap[1:] - predicted).abs() <= 2 * terms.spread[:-1] + TOLERANCE).all()


def test_published_one_step_bound_fails_without_the_drift():
    terms = compute_terms(
        Case.from_edges([(0, 1)], [1, 0], [0, 1], [0]), GraphRegularization(beta=0.5), 40
    )
    assert terms.alpha == 0
    assert (terms.spread == 0).all()  # So the published bound is zero after every step.
    assert_allclose(terms.risk[[0, 1, 2, -1]], [1, 0, 0.5, 1 / 3], atol=TOLERANCE)
    assert_allclose(terms.upper, terms.risk, atol=TOLERANCE)


@more_examples
@given(any_case, paper_imputers)
@pytest.mark.slow
def test_risk_stays_between_the_bounds(case, imputer):
    terms = compute_terms(case, imputer)
    risk = torch.tensor(abs(case.compute_iterates(imputer, NUM_STEPS) @ case.contrast))
    assert (terms.lower - TOLERANCE <= risk).all()
    assert (risk <= terms.upper + TOLERANCE).all()


@given(any_case, paper_imputers)
def test_bounds_match_the_closed_form(case, imputer):
    terms = compute_terms(case, imputer)
    alpha = terms.alpha
    step_error = 2 * terms.spread + terms.drift.abs()
    for t in range(NUM_STEPS + 1):
        center = alpha**t * terms.risk[0]
        radius = sum(alpha ** (t - 1 - j) * step_error[j] for j in range(t))
        assert_allclose(terms.upper[t], center + radius, atol=TOLERANCE)
        assert_allclose(terms.lower[t], max(center - radius, 0), atol=TOLERANCE)


def test_published_limit_fails_when_the_spread_grows():
    terms = compute_terms(
        Case.from_edges(PATH_EDGES, [1, 0, 0], [0, 2], [0]), FeaturePropagation(), 50
    )
    assert (terms.alpha, terms.spread[0], terms.spread[1]) == (0.75, 0, 0.25)
    published_limit = 2 * terms.spread[0] / (1 - terms.alpha)
    assert published_limit == 0
    assert (terms.risk[1:] == 0.75).all()
    assert (terms.risk <= terms.upper).all()


def test_published_running_sum_has_reversed_exponents():
    terms = compute_terms(
        Case.from_edges(PATH_EDGES, [1, 1, 0], [0], [0, 1]), FeaturePropagation(), 2
    )
    alpha = terms.alpha
    sigma = terms.spread
    published = alpha**2 * terms.risk[0] + 2 * (sigma[0] + alpha * sigma[1])
    assert (published, terms.risk[2]) == (0.1875, 0.5)
    assert terms.risk[2] <= terms.upper[2]


@given(any_case, iterative_imputers)
def test_values_stay_within_the_range_of_the_starting_values(case, imputer):
    scale = case.compute_scale(imputer)
    start = case.x * case.known / scale
    for num_steps in (1, 2, NUM_STEPS):
        x = replace(imputer, num_iterations=num_steps)(case.data).x[:, 0].numpy() / scale
        assert start.min() - TOLERANCE <= x.min() <= x.max() <= start.max() + TOLERANCE


@given(any_case, mean_imputers)
def test_means_stay_within_the_range_of_the_known_values(case, imputer):
    x = imputer(case.data).x
    known = case.x[case.known]
    assert known.min() - TOLERANCE <= x.min() <= x.max() <= known.max() + TOLERANCE


def test_sym_normalization_can_leave_the_range_of_x():
    star = Case.from_edges([(0, leaf) for leaf in range(1, 10)], [20] * 10, range(1, 10), [0])
    hub = FeaturePropagation(normalization="sym", num_iterations=1)(star.data).x[0]
    assert hub.item() == pytest.approx(60)


@given(draw_case())
def test_global_mean_risk_equals_alpha_times_the_known_gap(case):
    q, r = case.sens == 0, case.sens == 1
    case.known[[q.argmax(), r.argmax()]] = True
    known = case.known
    alpha = 1 - (~known)[q].mean() * r[known].mean() - (~known)[r].mean() * q[known].mean()
    known_gap = abs(case.x[q & known].mean() - case.x[r & known].mean())
    assert contraction_coefficient(case.data, GlobalMean()) == pytest.approx(alpha)
    risk = discrimination_risk(GlobalMean()(case.data))
    assert risk == pytest.approx(alpha * known_gap, abs=TOLERANCE)


@given(draw_case())
def test_published_neighbor_mean_equals_one_propagation_step(case):
    published = np.where(case.known, case.x, case.weights @ (case.x * case.known) / case.degree)
    assert_allclose(
        FeaturePropagation(num_iterations=1)(case.data).x[:, 0], published, atol=TOLERANCE
    )


def test_published_neighbor_mean_counts_missing_neighbors_as_zeros():
    data = Case.from_edges(PATH_EDGES, [4, 0, 0], [0], [0]).data
    assert FeaturePropagation(num_iterations=1)(data).x[1] == 2
    assert NeighborMean()(data).x[1] == 4
