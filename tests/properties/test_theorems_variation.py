"""Theorem 1."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import MultivariateNormal, kl_divergence
from torch_geometric.data import Data

from pyg_fair_impute.metrics import statistical_parity
from pyg_fair_impute.theory import total_variation_bounds

rngs = st.integers(0, 2**32).map(np.random.default_rng)
points = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 1)), min_size=1, max_size=12)


def build_two_groups(q, r):
    x = torch.tensor(np.concatenate([q, r]), dtype=torch.float64)
    return Data(x=x, sens=torch.arange(len(x)) >= len(q))


def draw_similar_samples(rng, num_columns):
    """Return two samples that are similar enough for the upper bound to be below 1."""
    mixing = np.eye(num_columns) + 0.3 * rng.normal(size=(num_columns, num_columns))
    q = rng.normal(size=(30, num_columns)) @ mixing
    noise = rng.normal(size=q.shape)
    shift = rng.normal(size=num_columns)
    return q, q * rng.uniform(0.7, 1.4) + rng.uniform(0, 0.3) * noise + rng.uniform(0, 0.7) * shift


def compute_moments(sample):
    return sample.mean(0), np.atleast_2d(np.cov(sample.T, bias=True))


@given(points, points)
def test_lower_bound_holds_for_any_distributions(q, r):
    counts_q, counts_r = Counter(q), Counter(r)
    distance = (
        sum(
            abs(counts_q[point] / len(q) - counts_r[point] / len(r))
            for point in counts_q | counts_r
        )
        / 2
    )
    assert total_variation_bounds(build_two_groups(q, r)).lower <= distance + 1e-12


@given(st.integers(1, 9))
def test_lower_bound_is_tight(num_common):
    q, r = [-1] * (10 - num_common) + [0] * num_common, [1] * (10 - num_common) + [0] * num_common
    assert total_variation_bounds(build_two_groups(q, r)).lower == pytest.approx(
        1 - num_common / 10
    )


def test_lower_bound_does_not_hold_for_predictions():
    data = build_two_groups([[0, 0], [0, 1]], [[9, 0], [9, 1]])
    assert total_variation_bounds(data).lower > 0.98
    assert statistical_parity(data, data.x[:, 1] > 0.5) == 0


@given(rngs, st.integers(1, 2))
def test_distance_of_two_gaussians_lies_between_the_bounds(rng, num_columns):
    q, r = draw_similar_samples(rng, num_columns)
    mean, covariance = compute_moments(q)
    axis, step = np.linspace(-12, 12, 200, retstep=True)
    cholesky = np.linalg.cholesky(covariance)
    grid = mean + np.stack(np.meshgrid(*[axis] * num_columns), -1) @ cholesky.T
    densities = [stats.multivariate_normal(*compute_moments(sample)).pdf(grid) for sample in (q, r)]
    distance = (
        abs(densities[0] - densities[1]).sum() / 2 * step**num_columns * np.linalg.det(cholesky)
    )
    lower, upper = total_variation_bounds(build_two_groups(q, r))
    assert lower <= distance <= upper


@given(rngs, st.integers(1, 4))
def test_upper_bound_holds_for_predictions(rng, num_columns):
    q, r = draw_similar_samples(rng, num_columns)
    weights = np.linalg.solve(compute_moments(q)[1], q.mean(0) - r.mean(0))
    scores = q @ weights, r @ weights
    thresholds = np.linspace(scores[0].min(), scores[0].max())
    rates = [stats.norm(s.mean(), s.std()).sf(thresholds) for s in scores]
    assert abs(rates[0] - rates[1]).max() <= total_variation_bounds(build_two_groups(q, r)).upper


@given(rngs, st.integers(1, 4))
def test_upper_bound_matches_the_documented_formula(rng, num_columns):
    q, r = draw_similar_samples(rng, num_columns)
    (mean_q, cov_q), (mean_r, cov_r) = (map(torch.tensor, compute_moments(s)) for s in (q, r))
    origin = torch.zeros_like(mean_q)
    squared_gap = (mean_q - mean_r).square().sum()
    divergence = min(
        kl_divergence(MultivariateNormal(origin, first), MultivariateNormal(origin, second))
        + squared_gap / torch.linalg.eigvalsh(second)[0] / 2
        for first, second in ((cov_q, cov_r), (cov_r, cov_q))
    )
    upper = total_variation_bounds(build_two_groups(q, r)).upper
    assert upper == pytest.approx((1 - (-divergence).exp()).sqrt().item())


def test_upper_bound_fails_for_non_gaussians():
    # The same mean and variance, and no value in common: the distance is 1.
    data = build_two_groups([-1, 1], [-2, 2, 0, 0, 0, 0, 0, 0])
    assert total_variation_bounds(data) == (0, 0)
    assert statistical_parity(data, data.x.abs() == 1) == 1
