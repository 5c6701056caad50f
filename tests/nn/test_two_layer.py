import torch
from torch.testing import assert_close

from pyg_fair_impute.nn.two_layer import apply_relu_dropout_


def test_dropout_zeroes_half_independently_and_doubles_the_rest(device):
    torch.manual_seed(0)
    out = apply_relu_dropout_(torch.ones(4001, 9, device=device), training=True)
    assert out.unique().tolist() == [0, 2]
    assert_close(out.mean(0).cpu(), torch.ones(9), atol=0.06, rtol=0)
    assert_close(out.t().corrcoef().cpu(), torch.eye(9), atol=0.06, rtol=0)
    assert apply_relu_dropout_(torch.tensor([-1.0, 3.0]), training=False).tolist() == [0, 3]
