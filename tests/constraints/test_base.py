import numpy as np
import pytest
import torch
from scipy.optimize import brentq

from pyg_fair_impute.constraints.band import clip_to_band, compute_band_level
from pyg_fair_impute.constraints.base import Correction
from pyg_fair_impute.constraints.roots import bisect_predicate, find_root


def test_a_correction_must_define_its_fitted_form():
    class Unfittable(Correction):
        def apply(self, estimate, groups):
            return estimate.x

    with pytest.raises(TypeError, match="freeze"):
        Unfittable()


def test_find_root_converges_where_newton_alone_diverges():
    offsets = torch.tensor([-1.2, 0.0, 0.7, 1.56], dtype=torch.float64)

    def compute_value_and_slope(x):
        return offsets - x.atan(), 1 / (1 + x.square())

    limit = torch.full_like(offsets, 20)
    roots = find_root(compute_value_and_slope, limit / 2, -limit, limit, limit * 1e-12)
    expected = [brentq(lambda x, c=c: c - np.arctan(x), -20, 20) for c in offsets[:3].tolist()]
    # The last root lies beyond the interval.
    assert roots.tolist() == pytest.approx([*expected, 20], abs=1e-9)


@pytest.mark.parametrize("to_array", [np.array, lambda v: torch.tensor(v, dtype=torch.float64)])
def test_bisection_ends_just_above_the_threshold(to_array):
    thresholds = to_array([0.1, 1 / 3, 0.9])
    points = bisect_predicate(lambda x: x > thresholds, 0 * thresholds, 0 * thresholds + 1, 30)
    assert (points > thresholds).all()
    assert (points <= thresholds + 2**-30).all()


@pytest.mark.parametrize("to_array", [np.array, torch.tensor])
def test_the_band_contracts_the_means_about_their_center(to_array):
    center, lowest, highest, epsilon = (to_array([value]) for value in (2.0, 0.0, 8.0, 4.0))
    level = compute_band_level(center, lowest, highest, epsilon)
    assert clip_to_band(to_array([0.0, 3.0, 8.0]), level, epsilon).tolist() == [1, 3, 5]
