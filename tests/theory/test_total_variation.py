import pytest
import torch
from torch_geometric.data import Data

from pyg_fair_impute.theory import total_variation_bounds

SIGNS = torch.tensor([[1.0, 1], [1, -1], [-1, 1], [-1, -1]])


def build_two_groups(q, r):
    return Data(x=torch.cat([q, r]), sens=[*"q" * len(q), *"r" * len(r)])


def test_lower_bound_uses_the_full_mean_difference_and_the_larger_variance(device):
    data = build_two_groups(SIGNS, SIGNS * torch.tensor([1, 2]) + torch.tensor([3, 4])).to(device)
    assert total_variation_bounds(data).lower == pytest.approx(25 / (25 + 4 * 4))


@pytest.mark.parametrize(
    "extra_column", [torch.ones(4), SIGNS.sum(1)], ids=["constant", "dependent"]
)
def test_singular_covariance_gives_an_upper_bound_of_one(extra_column):
    x = torch.column_stack([SIGNS, extra_column])
    assert total_variation_bounds(build_two_groups(x, x)) == (0, 1)


def test_columns_of_very_different_scale_are_not_singular():
    x = SIGNS * torch.tensor([1e-6, 1e6])
    assert total_variation_bounds(build_two_groups(x, x)) == pytest.approx((0, 0), abs=1e-7)


def test_mask_selects_two_of_three_groups():
    data = Data(x=torch.cat([SIGNS, SIGNS + 1, SIGNS * torch.nan]), sens=torch.arange(12) // 4)
    expected = total_variation_bounds(build_two_groups(SIGNS, SIGNS + 1))
    assert total_variation_bounds(data, mask=data.sens < 2) == expected
    with pytest.raises(ValueError, match="exactly two groups"):
        total_variation_bounds(data)
    with pytest.raises(ValueError, match="run an imputer first"):
        total_variation_bounds(data, unknown_group=0)


def test_wide_table_does_not_allocate_a_square_covariance():
    x = torch.zeros(4, 100_000)
    x[:, 0] = torch.tensor([0, 2, 2, 4])
    bounds = total_variation_bounds(Data(x=x, sens=torch.tensor([0, 0, 1, 1])))
    assert bounds == pytest.approx((0.5, 1))
