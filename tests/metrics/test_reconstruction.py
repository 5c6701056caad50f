import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData

from pyg_fair_impute.metrics import reconstruction_error


@pytest.mark.parametrize("num_nodes", [20, 50_000])
@pytest.mark.parametrize("missing_only", [False, True])
@pytest.mark.parametrize("mask", [None, "test_mask"])
def test_matches_numpy(num_nodes, missing_only, mask, device):
    rng = np.random.default_rng(0)
    x, truth = rng.normal(size=(2, num_nodes, 3))
    missing = rng.random(x.shape) < 0.5
    node_mask = rng.random(num_nodes) < 0.5
    entry_mask = (missing | (not missing_only)) & (node_mask[:, None] | (mask is None))
    expected = np.linalg.norm((x - truth)[entry_mask]) / np.linalg.norm(truth[entry_mask])

    truth[~entry_mask] = np.nan
    data = Data(
        x=torch.tensor(x), missing_mask=torch.tensor(missing), test_mask=torch.tensor(node_mask)
    )
    error = reconstruction_error(data.to(device), torch.tensor(truth), missing_only, mask=mask)
    assert error == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "convert",
    [torch.Tensor.long, torch.Tensor.to_sparse, lambda x: (x * 1000).half(), lambda x: x * 1e30],
)
def test_accepts_every_dtype_and_layout_without_overflow(convert):
    x, truth = convert(torch.tensor([3.0, 5.0])), convert(torch.tensor([3.0, 4.0]))
    assert reconstruction_error(Data(x=x), truth) == pytest.approx(0.2)


def test_node_type_is_required_only_if_there_are_several():
    data = HeteroData(user={"x": torch.tensor([3.0])})
    assert reconstruction_error(data, torch.tensor([2.0])) == 0.5
    data["item"].x = torch.tensor([4.0])
    assert reconstruction_error(data, torch.tensor([2.0]), node_type="item") == 1
    with pytest.raises(ValueError, match="say which with node_type="):
        reconstruction_error(data, torch.tensor([2.0]))


@pytest.mark.parametrize(
    ("x", "truth", "options", "message"),
    [
        ([1, torch.nan], [1, 2], {}, "x has NaN in column 0, at node 1"),
        ([1, 2], [1, torch.nan], {}, "x_true is not finite in column 0, at node 1"),
        ([1, 2], [0, 0], {}, "undefined"),
        ([1, 2], [1, 2], {"mask": torch.tensor([False, False])}, "undefined"),
        ([1, 2], [1, 2, 3], {}, "must have the shape of x"),
        ([1, 2], [1, 2], {"missing_only": True}, "needs missing_mask"),
    ],
)
def test_an_undefined_error_raises(x, truth, options, message):
    with pytest.raises(ValueError, match=message):
        reconstruction_error(Data(x=torch.tensor(x)), torch.tensor(truth), **options)
