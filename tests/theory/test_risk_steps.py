import pytest
import torch
from torch_geometric.data import Data

from pyg_fair_impute import FeaturePropagation, GraphRegularization
from pyg_fair_impute.metrics import discrimination_risk
from pyg_fair_impute.theory import risk_bounds


def build_graph(num_nodes=10, num_columns=2):
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(num_nodes, num_columns, generator=generator, dtype=torch.float64)
    x[1:][x[1:] < 0.5] = torch.nan
    edge_index = torch.randint(num_nodes, (2, 2 * num_nodes), generator=generator)
    return Data(x=x, edge_index=edge_index, sens=torch.arange(num_nodes) % 2)


@pytest.mark.parametrize("shape", [(10, 2), (100_000, 18)])
def test_final_risk_matches_the_imputer_output(shape, device):
    data = build_graph(*shape).to(device)
    imputer = GraphRegularization(num_iterations=3)
    bounds = risk_bounds(data, imputer)
    assert bounds.upper.shape == (4, shape[1])
    torch.testing.assert_close(bounds.risk[-1], discrimination_risk(imputer(data), True))


def test_num_steps_defaults_to_40_without_num_iterations():
    assert len(risk_bounds(build_graph(), FeaturePropagation()).risk) == 41


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"num_steps": -1}, r"num_steps must be .*\(got -1\)"),
        ({}, {"start": torch.zeros(3)}, "start must have the shape of x"),
        ({}, {"start": build_graph().x}, "start is not finite"),
        ({"sens": torch.arange(10) % 3}, {}, "exactly two groups"),
        ({"x": torch.full((10,), torch.nan)}, {}, "no known value"),
        ({"x": torch.full((10,), torch.inf)}, {}, "infinite value"),
    ],
)
def test_invalid_input_raises(changes, options, message):
    with pytest.raises(ValueError, match=message):
        risk_bounds(build_graph().update(changes), FeaturePropagation(), **options)
