"""The Numba and CUDA kernels of matching, against torch's on the CPU."""

import pytest
import torch
from torch_geometric.data import Data

from pyg_fair_impute import Estimate, FairProjection, Imputer
from tests.support.backends import force_backend
from tests.support.graphs import nan
from tests.support.modes import every_mode

COLUMN_COUNT = 16
OPTIONS = {
    "epsilon": [0, 0.05, "observed", 100] * (COLUMN_COUNT // 4),
    "infeasible": "closest",
    "unknown_group": 4,
}


class FirstColumn(Imputer):
    """Estimates every column by the first, so that all backends receive identical estimates."""

    uses_graph = False

    def solve(self, problem):
        estimates = problem.x[:, :1]
        return Estimate.filling(problem, estimates, leave_one_out=estimates)


def make_table(node_count, dtype):
    """Return continuous, count, binary and skewed columns. The first is complete, and has ties."""
    generator = torch.Generator().manual_seed(0)
    sens = torch.randint(5, (node_count,), generator=generator)
    x = torch.randn(node_count, COLUMN_COUNT, generator=generator, dtype=dtype)
    x[::2, 0] = x[::2, 0].round()
    x[:, 1:] = x[:, :1] + 0.5 * x[:, 1:] + 0.1 * sens[:, None]
    x[:, 4:8], x[:, 8:12], x[:, 12:] = x[:, 4:8].round(), x[:, 8:12] > 1, x[:, 12:].exp()
    rates = torch.tensor([0.05, 0.3, 0.8]).repeat(COLUMN_COUNT)[:COLUMN_COUNT]
    missing = torch.rand(x.shape, generator=generator) < rates
    missing[:, 0] = missing[0] = False
    return Data(x=x.masked_fill(missing, nan), sens=sens)


@every_mode
@pytest.mark.parametrize("has_donors", [True, False])
# An entry draws eight values, a few or one, and a column has fewer than eight donors or many.
@pytest.mark.parametrize("node_count", [12, 400, 7000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_numba_and_cuda_kernels_match_torch(run, has_donors, node_count, dtype, device):
    data, transform = make_table(node_count, dtype), FirstColumn(**OPTIONS)
    if not has_donors:
        data, transform = FirstColumn()(data), FairProjection(**OPTIONS)
    with force_backend("torch"):
        expected = run(transform, data).x
    with force_backend("numba"):
        actual = run(transform, data.to(device)).x.cpu()
    torch.testing.assert_close(actual, expected)
