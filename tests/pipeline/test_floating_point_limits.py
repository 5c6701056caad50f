"""Input at the limits of floating point gives the correct value, or raises a clear error."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Batch, Data

from pyg_fair_impute import (
    ConfidencePropagation,
    FairProjection,
    FeaturePropagation,
    GlobalMean,
    InfeasibleError,
    MaskFeatures,
    RegressionPropagation,
    audit,
    metrics,
    theory,
)
from pyg_fair_impute.distributed import stream
from pyg_fair_impute.linalg.percentiles import estimate_percentile_range
from pyg_fair_impute.linalg.segments import Segments
from tests.support import oracles
from tests.support.graphs import make_random_graph, nan
from tests.support.imputers import IMPUTERS_WITH_ORACLES, every_linear_imputer
from tests.support.oracles import assert_within_tol, compute_risk


def make_path_edge_index(node_count):
    return torch.stack([torch.arange(node_count - 1), torch.arange(1, node_count)])


WEIGHT_SCALES = [
    (1e-40, torch.float32),
    (2e38, torch.float32),
    (1e-60, torch.float64),
    (1e-310, torch.float64),
    (1e300, torch.float64),
]


@every_linear_imputer
@pytest.mark.parametrize(("scale", "dtype"), WEIGHT_SCALES)
@pytest.mark.slow
def test_result_is_invariant_to_scaling_the_weights(make, scale, dtype, backend):
    data = make_random_graph(weighted=True)
    scaled = data.clone()
    scaled.edge_weight = (data.edge_weight.double() * scale).to(dtype)
    expected = make(epsilon=0.1)(data).x.double()
    batch = make(epsilon=0.1)(Batch.from_data_list([scaled, data]).to(backend))
    for x in make(epsilon=0.1)(scaled.to(backend)).x, batch[0].x, batch[1].x:
        assert_within_tol(x, expected, tol=2e-3)


def test_theory_is_invariant_to_scaled_and_duplicated_edges():
    data = make_random_graph(weighted=True, degree=8)
    imputer = FeaturePropagation()
    expected = (
        metrics.contraction_coefficient(data, imputer),
        theory.convergence_rate(data, imputer),
    )
    data.edge_index = data.edge_index.repeat(1, 2)
    data.edge_weight = data.edge_weight.repeat(2) * 1e38
    actual = metrics.contraction_coefficient(data, imputer), theory.convergence_rate(data, imputer)
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize("weight", [1e-41, 1e-200])
@pytest.mark.parametrize("options", [{}, {"num_iterations": 40}])
def test_node_with_one_tiny_weight_takes_its_neighbors_value(weight, options, backend):
    data = Data(
        x=torch.arange(100.0), edge_index=make_path_edge_index(100), sens=torch.arange(100) // 50
    )
    data.edge_weight = torch.ones(99, dtype=torch.float32 if weight > 1e-45 else torch.float64)
    data.x[1::2] = nan
    data.edge_weight[-1] = weight
    x = FeaturePropagation(**options)(data.to(backend)).x.cpu()
    torch.testing.assert_close(x, torch.arange(100.0).clamp(max=98), atol=0.1, rtol=0)
    assert (
        compute_risk(FeaturePropagation(epsilon=30, **options)(data).x[:, None], data.sens)
        <= 30.001
    )


def make_path_with_outlier(outlier, size=2000):
    generator = torch.Generator().manual_seed(0)
    x = 40 + 10 * torch.randn(size, 2, generator=generator)
    x[torch.rand(size, 2, generator=generator) < 0.5] = nan
    x[4:7, 0] = torch.tensor([40, outlier, 40])
    return Data(x=x, edge_index=make_path_edge_index(size))


@pytest.mark.parametrize("outlier", [9_999_999, -1e11])
def test_one_outlier_affects_only_its_neighborhood(outlier, backend):
    data = make_path_with_outlier(outlier)
    known = np.flatnonzero(~data.x[:, 0].isnan())
    exact = np.interp(np.arange(2000), known, data.x[known, 0])
    error = FeaturePropagation()(data.to(backend)).x[:, 0].cpu().numpy() - exact
    assert np.sqrt(np.mean(error**2)) <= 1e-3 * np.ptp(np.percentile(exact[known], [5, 95]))


@pytest.mark.parametrize("make", [RegressionPropagation, ConfidencePropagation])
def test_one_outlier_barely_affects_imputers_that_mix_columns(make):
    with_outlier_x, without_outlier_x = (
        make()(make_path_with_outlier(value)).x[100:] for value in (9_999_999, 40)
    )
    assert (with_outlier_x - without_outlier_x).abs().mean() < 0.5


COLUMNWISE = {
    name: case for name, case in IMPUTERS_WITH_ORACLES.items() if not case[0]().mixes_columns
}


@pytest.mark.parametrize(("make", "exact"), COLUMNWISE.values(), ids=COLUMNWISE)
def test_tol_is_relative_to_the_percentile_range_under_a_heavy_tail(make, exact):
    data = make_random_graph(400, degree=3, dtype=torch.float64)
    data.x = (4 * data.x).exp()
    percentile_range = np.ptp(np.nanpercentile(data.x, [5, 95], axis=0), axis=0)
    assert (
        (make()(data).x - exact(data)).square().mean(0).sqrt().numpy() <= 1e-3 * percentile_range
    ).all()


def test_near_zero_percentile_range_does_not_prevent_convergence():
    data = make_random_graph(400, dtype=torch.float64)
    data.x = torch.where(data.x > 2.5, 1, 1e-25 * data.x)
    assert_within_tol(FeaturePropagation()(data).x, oracles.solve_fixed_point(data))


@pytest.mark.parametrize("rate", [0, 0.5, 0.97])
def test_sampled_percentile_range_contains_about_90_percent_of_the_values(rate):
    """From 128 samples, the fraction has a std of 0.027, and its mean over 40 columns 0.004."""
    generator = torch.Generator().manual_seed(0)
    graph_index = (torch.arange(30_000) >= 10_000).long()
    x = torch.randn(30_000, 40, generator=generator) * (1 + 9 * graph_index[:, None])
    skip = torch.rand(x.shape, generator=generator) < rate
    skip[::2, 0] = True
    graphs = Segments.from_index(graph_index, 2)
    percentile_range = estimate_percentile_range(x, skip, graphs, graphs.summarize(x, skip))
    for index, part in enumerate(x.masked_fill(skip, nan).split([10_000, 20_000])):
        inside = (part >= percentile_range.low[index]) & (part <= percentile_range.high[index])
        fractions = inside.sum(0) / (~part.isnan()).sum(0)
        assert abs(fractions.mean() - 0.885) < 0.02
        assert fractions.max() < 0.98


@pytest.mark.parametrize("transform", [GlobalMean(), MaskFeatures(0), FairProjection(None)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_large_integers_stay_exact(transform, dtype):
    x = torch.tensor([1_700_000_001, 0, 1_700_000_063, 16_777_217], dtype=dtype)
    result = transform(Data(x=x, missing_mask=x == 0)).x
    assert result[x != 0].tolist() == x[x != 0].tolist()


def test_integers_too_large_for_float64_raise_unless_missing():
    x = torch.tensor([[1, 2**53 + 1], [3, 5]])
    with pytest.raises(ValueError, match=r"column 1 are too large for torch\.float64"):
        GlobalMean()(Data(x=x))
    assert GlobalMean()(Data(x=x, missing_mask=x > 9)).x.dtype == torch.float32
    with pytest.raises(ValueError, match="convert it to float64"):
        stream(Data(x=x.clamp(max=2**30)), GlobalMean())


@pytest.mark.parametrize(
    ("offset", "step", "dtype"),
    [(1.7e9, 128, torch.float32), (256, 2, torch.bfloat16), (2048, 2, torch.float16)],
)
def test_gap_of_half_the_range_is_not_treated_as_rounding_error(offset, step, dtype):
    sens = torch.arange(1000) % 2
    data = Data(x=(offset + step * sens.double()).to(dtype)[:, None], sens=sens)
    with pytest.raises(InfeasibleError, match="nothing is missing"):
        GlobalMean(epsilon=0)(data)
    data.x[:600] = nan
    assert compute_risk(GlobalMean(epsilon=0)(data).x, sens) < step / 100
    shift = GlobalMean(epsilon=0, projection="once")
    with pytest.raises(InfeasibleError, match="too far from zero") as exc_info:
        shift(data)
    epsilon = exc_info.value.feasible_epsilon[0]
    assert compute_risk(shift.with_options(epsilon=epsilon)(data).x, sens) <= epsilon + step / 32


@given(
    st.integers(0, 2**31),
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32]),
    st.sampled_from([0, 30, 1000]),
    st.sampled_from([{}, {"projection": "once"}, {"projection": "once", "max_shift": 0.3}]),
)
def test_audit_feasible_epsilon_never_raises(seed, dtype, offset, options):
    data = make_random_graph(20, groups=3, rate=0.15, seed=seed)
    data.x = (data.x + offset).to(dtype)
    imputer = FeaturePropagation(epsilon=0.01, **options)
    epsilon = audit(data, imputer).feasible_epsilon
    x = imputer.with_options(epsilon=epsilon)(data).x.double()
    assert (
        compute_risk(x, data.sens) <= torch.tensor(epsilon) + (x.amax(0) - x.amin(0)) / 16
    ).all()
