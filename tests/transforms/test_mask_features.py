import numpy as np
import pytest
import torch
from torch_geometric.data import Data

from pyg_fair_impute import MaskFeatures


def make_constant_graph(device="cpu"):
    return Data(x=torch.ones(6000, 8), sens=torch.arange(6000) % 3).to(device)


@pytest.mark.parametrize("rate", [0, 0.3, 1])
def test_masked_fraction_matches_rate(rate, backend):
    data = make_constant_graph(backend)
    result = MaskFeatures(rate, seed=0)(data)
    tolerance = 0.01 if 0 < rate < 1 else 0
    assert result.missing_mask.float().mean().item() == pytest.approx(rate, abs=tolerance)
    assert torch.equal(result.x.isnan(), result.missing_mask)
    assert (data.x == 1).all()
    assert "missing_mask" not in data


def test_each_group_is_masked_at_its_rate():
    mask = MaskFeatures({0: 0.1, 1: 0.8}, seed=0, unknown_group=2)(
        make_constant_graph()
    ).missing_mask.float()
    assert [mask[group::3].mean().item() for group in range(3)] == pytest.approx(
        [0.1, 0.8, 0], abs=0.02
    )
    assert (
        MaskFeatures({0: 0, 1: 0, 2: 1}, unknown_group=2)(make_constant_graph())
        .missing_mask[2::3]
        .all()
    )
    with pytest.raises(ValueError, match="no entry for group 2"):
        MaskFeatures({0: 0.1, 1: 0.8})(make_constant_graph())


def test_structural_kind_masks_entire_nodes():
    mask = MaskFeatures(0.5, kind="structural", seed=0)(make_constant_graph()).missing_mask
    assert set(mask.sum(1).tolist()) == {0, 8}


def test_existing_mask_is_extended():
    first = MaskFeatures(0.5, seed=0)(make_constant_graph())
    second = MaskFeatures(0.5, seed=1)(first)
    assert second.missing_mask[first.missing_mask].all()
    assert second.missing_mask.float().mean().item() == pytest.approx(0.75, abs=0.01)


def test_seed_fixes_mask_and_preserves_global_rng_state(device):
    torch_state = torch.get_rng_state()
    numpy_state = np.random.get_state()
    transform = MaskFeatures(0.5, seed=7)
    assert torch.equal(
        transform(make_constant_graph(device)).missing_mask.cpu(),
        transform(make_constant_graph()).missing_mask,
    )
    assert torch.equal(torch.get_rng_state(), torch_state)
    # The state includes the position: a short draw leaves the key array unchanged.
    np.testing.assert_equal(np.random.get_state(), numpy_state)


def test_unseeded_mask_uses_torch_generator():
    def sample_two_masks():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return [MaskFeatures(0.5)(make_constant_graph()).missing_mask for _ in range(2)]

    first, second = sample_two_masks()
    assert not torch.equal(first, second)
    assert torch.equal(first, sample_two_masks()[0])
