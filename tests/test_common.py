"""The contract of every imputer."""

import copy
import dataclasses
import pickle
import subprocess
import sys

import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.transforms import BaseTransform

from pyg_fair_impute import FairProjection, InfeasibleError
from tests.support.graphs import ILL_CONDITIONED_GRAPHS, make_random_graph, nan
from tests.support.imputers import (
    changes_known_entries,
    every_imputer,
    every_imputer_with_oracle,
    every_linear_imputer,
)
from tests.support.oracles import assert_within_tol, compute_risk


def assert_unchanged(data, original):
    assert sorted(data.keys()) == sorted(original.keys())
    for key, value in original.items():
        torch.testing.assert_close(data[key], value, rtol=0, atol=0, equal_nan=True)


@every_imputer_with_oracle
@pytest.mark.parametrize("weighted", [False, True])
def test_matches_a_dense_solve(make, exact, weighted, backend):
    data = make_random_graph(45, columns=19, weighted=weighted)
    assert_within_tol(make()(data.to(backend)).x, exact(data))


@every_imputer_with_oracle
@pytest.mark.parametrize("graph", ILL_CONDITIONED_GRAPHS)
@pytest.mark.slow
def test_ill_conditioned_graphs_match_a_dense_solve(make, exact, graph, device):
    data = ILL_CONDITIONED_GRAPHS[graph]()
    assert_within_tol(make()(data.to(device)).x, exact(data))


@every_imputer
@pytest.mark.parametrize("graph", ILL_CONDITIONED_GRAPHS)
def test_ill_conditioned_graphs_meet_epsilon(make, graph, device):
    data = ILL_CONDITIONED_GRAPHS[graph]()
    data.sens = torch.arange(data.num_nodes) >= data.num_nodes // 3
    x = make(epsilon=0)(data.to(device)).x
    assert (compute_risk(x, data.sens) <= 1e-6 * x.abs().amax(0).cpu()).all()


@every_linear_imputer
@pytest.mark.parametrize("groups", [2, 5])
def test_meets_epsilon_and_keeps_known_entries(make, groups, backend):
    data = make_random_graph(groups=groups).to(backend)
    epsilon = torch.tensor([0, 0.01, 0.1, torch.inf])
    imputer = make(epsilon=epsilon)
    result = imputer(data)
    unconstrained = make()(data).x
    assert (compute_risk(unconstrained, data.sens) > epsilon)[:3].all()
    torch.testing.assert_close(
        compute_risk(result.x, data.sens)[:3].float(), epsilon[:3], rtol=0, atol=2e-6
    )
    torch.testing.assert_close(result.x[:, 3], unconstrained[:, 3], rtol=0, atol=0.02)
    assert torch.equal(result.missing_mask, data.x.isnan())
    known = ~result.missing_mask
    assert torch.equal(result.x[known], data.x[known]) != changes_known_entries(imputer)


@every_imputer
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_keeps_shape_dtype_and_device(make, dtype, device):
    data = make_random_graph(dtype=dtype).to(device)
    x = make(epsilon=0.05)(data).x
    assert (x.shape, x.dtype, x.device) == (data.x.shape, dtype, data.x.device)
    rounding = max(torch.finfo(dtype).eps, 1e-13) * x.abs().amax(0).cpu().double()
    assert (compute_risk(x, data.sens) <= 0.05 + rounding).all()


@every_imputer
def test_masked_values_are_never_read(make, backend):
    data = make_random_graph().to(backend)
    masked = copy.copy(data)
    masked.missing_mask = data.x.isnan()
    masked.x = data.x.nan_to_num(torch.inf)
    assert torch.equal(make(epsilon=0.1)(masked).x.cpu().isfinite(), torch.ones(60, 4).bool())
    torch.testing.assert_close(make(epsilon=0.1)(masked).x, make(epsilon=0.1)(data).x)


@every_imputer
def test_input_is_not_mutated(make, backend):
    data = make_random_graph(weighted=True).to(backend)
    data.missing_mask = torch.zeros(60, 4, dtype=torch.bool, device=backend)
    original = data.clone()
    make(epsilon=0.1)(data)
    assert_unchanged(data, original)
    linear_projection = make().projection.replace("match", "once")
    with pytest.raises(InfeasibleError):
        make(epsilon=0, max_shift=1e-4).with_options(projection=linear_projection)(data)
    assert_unchanged(data, original)


@every_imputer
def test_imputer_is_stateless_and_picklable(make):
    imputer = make(epsilon=torch.tensor([0.1, 0.2, 0.3, 0.4]))
    assert isinstance(imputer, BaseTransform)
    pickled = pickle.dumps(imputer)
    first = imputer(make_random_graph(seed=1)).x
    imputer(make_random_graph(90, seed=2))
    assert pickle.dumps(imputer) == pickled
    assert torch.equal(pickle.loads(pickled)(make_random_graph(seed=1)).x, first)


@every_imputer
def test_repr_shows_every_option(make):
    epsilon = torch.linspace(0, 1, 2000, dtype=torch.float64)
    imputer = make(epsilon=epsilon, fill_value=0.125, unknown_group=nan)
    text = repr(imputer)
    assert all(
        f"{field.name}=" in text
        for field in dataclasses.fields(imputer)
        if field.name != "progress"
    )
    assert repr(epsilon[1000].item()) in text
    assert "<" not in text


@every_imputer
def test_empty_column_takes_the_fill_value(make, backend):
    data = make_random_graph().to(backend)
    data.x[:, 2] = nan
    with pytest.raises(ValueError, match=r"no known value in column 2.*fill_value"):
        make()(data)
    assert (make(fill_value=[0, 0, 7, 0], epsilon=0)(data).x[:, 2] == 7).all()


@every_imputer
def test_complete_input_gets_an_empty_missing_mask(make, backend):
    data = make_random_graph().to(backend)
    data.x = data.x.nan_to_num(0.5)
    result = make()(data)
    assert torch.equal(result.x, data.x) != changes_known_entries(make())
    assert result.missing_mask.shape == data.x.shape
    assert not result.missing_mask.any()
    if not changes_known_entries(make()):
        with pytest.raises(InfeasibleError, match="nothing is missing"):
            make(epsilon=0)(data)


@every_imputer
@pytest.mark.parametrize("shape", [(0, 3), (5, 0)])
def test_empty_input_keeps_its_shape(make, shape):
    edge_index = torch.empty(2, 0, dtype=torch.long)
    data = Data(x=torch.empty(shape), edge_index=edge_index, sens=torch.arange(shape[0]) % 2)
    result = make(epsilon=0)(data)
    assert result.x.shape == result.missing_mask.shape == shape


@every_linear_imputer
def test_epsilon_has_no_effect_with_one_group(make):
    data = make_random_graph(groups=1)
    assert torch.equal(make(epsilon=0)(data).x, make()(data).x)


@every_imputer_with_oracle
def test_columns_of_any_scale_and_offset_match_a_dense_solve(make, exact, backend):
    data = make_random_graph(columns=6)
    scale = torch.tensor([1, 1e-20, 1e20, 1e-34, 1e34, 0])
    offset = torch.tensor([1e6, 0, 0, 0, 0, 3])
    data.x = data.x * scale + offset
    assert_within_tol(make()(data.to(backend)).x, exact(data))


@every_imputer_with_oracle
def test_epsilon_option_matches_fair_projection(make, exact):
    data = make_random_graph(groups=4)
    options = {"epsilon": 0.2, "bounds": (-3, 3), "projection": "once"}
    entries = "all" if changes_known_entries(make()) else "missing"
    data.edge_index = torch.cat([data.edge_index, torch.arange(60).expand(2, -1)], 1)
    projected = FairProjection(entries=entries, **options)(make()(data))
    torch.testing.assert_close(make(**options)(data).x, projected.x, rtol=0, atol=0.02)


@every_imputer
def test_autocast_and_inference_mode_do_not_change_the_result(make, backend):
    if backend.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("the simulated GPU has no autocast")
    data = make_random_graph().to(backend)
    imputer = make(epsilon=0.1)
    expected = imputer(data).x
    with torch.autocast(backend.type, dtype=torch.bfloat16):
        torch.testing.assert_close(imputer(data).x, expected)
    with torch.inference_mode():
        torch.testing.assert_close(imputer(data).x, expected)


@pytest.mark.slow
def test_fresh_process_prints_nothing_and_compiles_nothing_for_a_small_graph():
    """Torch gives some warnings only once in a process."""
    program = """
import sys, warnings
import pyg_fair_impute as p
from tests.support.graphs import make_random_graph
warnings.simplefilter("error")
for make in p.GlobalMean, p.NeighborMean:
    make(epsilon=0.1)(p.MaskFeatures(0.1)(make_random_graph(300, 26, degree=20)))
for make in p.FeaturePropagation, p.GraphRegularization:
    make(epsilon=0.1)(p.MaskFeatures(0.1)(make_random_graph(60, 8)))
modules = [name for name in sys.modules if name.startswith("pyg_fair_impute.")]
assert not [name for name in modules if name.endswith(".numba")]
p.FeaturePropagation()(make_random_graph(1000, 26, degree=40))
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")
