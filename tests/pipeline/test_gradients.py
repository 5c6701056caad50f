"""Gradients with respect to ``x`` and the edge weights."""

import pytest
import torch
from torch_geometric.data import Batch

from pyg_fair_impute import (
    FairProjection,
    FeaturePropagation,
    GlobalMean,
    GraphRegularization,
    MaskFeatures,
    TreePropagation,
)
from tests.support.graphs import make_long_path, make_random_graph
from tests.support.imputers import every_imputer, every_linear_imputer, uses_graph


def make_gradcheck_graph(seed=0, groups=3, num_nodes=14):
    """Return a small float64 graph with unreachable entries, and edges in one direction."""
    data = make_random_graph(
        num_nodes, 2, groups, degree=2, weighted=True, seed=seed, dtype=torch.float64
    )
    one_way = data.edge_index[0] < data.edge_index[1]
    data.edge_index, data.edge_weight = data.edge_index[:, one_way], data.edge_weight[one_way]
    data.missing_mask = data.x.isnan()
    noise = torch.randn(data.x.shape, generator=torch.Generator().manual_seed(seed))
    data.x = torch.where(data.missing_mask, noise, data.x)
    return data


def assert_gradcheck(transform, data):
    def apply_transform(x, edge_weight):
        copy = data.clone()
        copy.x, copy.edge_weight = x, edge_weight
        return transform(copy).x

    weighted = not isinstance(transform, FairProjection) and uses_graph(transform)
    inputs = data.x.clone().requires_grad_(), data.edge_weight.clone().requires_grad_(weighted)
    torch.testing.assert_close(apply_transform(*inputs), apply_transform(data.x, data.edge_weight))
    assert torch.autograd.gradcheck(apply_transform, inputs, fast_mode=True, nondet_tol=1e-9)


def make_with_tight_tol(make, **options):
    imputer = make(**options)
    return make(tol=1e-11, **options) if hasattr(imputer, "tol") else imputer


@every_linear_imputer
@pytest.mark.parametrize("epsilon", [None, 0, 0.2])
@pytest.mark.slow
def test_gradcheck(make, epsilon, backend):
    assert_gradcheck(make_with_tight_tol(make, epsilon=epsilon), make_gradcheck_graph().to(backend))


@every_linear_imputer
def test_gradcheck_on_a_batch(make):
    assert_gradcheck(
        make_with_tight_tol(make, epsilon=0.1),
        Batch.from_data_list([make_gradcheck_graph(1), make_gradcheck_graph(2, groups=2)]),
    )


@pytest.mark.parametrize("make", [FeaturePropagation, GraphRegularization])
def test_gradcheck_on_symmetric_edges(make):
    data = make_random_graph(14, 2, weighted=True, dtype=torch.float64)
    data.missing_mask = data.x.isnan()
    data.x = data.x.nan_to_num(0)
    assert_gradcheck(make(tol=1e-11, normalization="sym", epsilon=0.1, projection="once"), data)


@pytest.mark.parametrize(
    "options",
    [
        {"bounds": (-1, 1)},
        {"bounds": "observed"},
        {"bounds": (-0.05, 0.05)},
        {"entries": "all"},
        {"entries": "all", "bounds": (-0.5, 0.5)},
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_gradcheck_through_bounds(options, seed):
    assert_gradcheck(
        FairProjection(0.1, infeasible="closest", projection="once", **options),
        make_gradcheck_graph(seed, num_nodes=24),
    )


@pytest.mark.parametrize("projection", ["once", "each_step"])
@pytest.mark.parametrize("complete_group_count", [1, 2])
def test_gradcheck_with_complete_groups(projection, complete_group_count):
    data = make_gradcheck_graph(num_nodes=24, groups=4)
    data.missing_mask[data.sens < complete_group_count] = False
    assert_gradcheck(
        FeaturePropagation(epsilon=0, infeasible="closest", projection=projection, tol=1e-11), data
    )


@every_imputer
def test_nan_and_constant_columns_give_finite_gradients(make):
    data = make_random_graph(weighted=True)
    data.x[:, 0] = data.x[:, 0] * 0 + 2
    data.x.requires_grad_()
    data.edge_weight.requires_grad_()
    make(epsilon=0.1)(MaskFeatures(0.1, seed=0)(data)).x.square().sum().backward()
    assert data.x.grad.isfinite().all()
    assert not data.x.grad[data.x.isnan()].any()
    assert data.x.grad.any(0).all()
    if uses_graph(make()) and make is not TreePropagation:
        assert data.edge_weight.grad.isfinite().all()


def test_float32_gradients_are_as_accurate_as_the_result(backend):
    gradients = []
    for dtype, tol in (torch.float32, 1e-3), (torch.float64, 1e-10):
        data = make_random_graph(300, rate=0.9).to(backend)
        data.x = data.x.to(dtype).requires_grad_()
        # The loss is linear, since the matched values are not continuous in the estimates.
        weights = torch.arange(1200, dtype=dtype, device=backend).sin().view(300, 4)
        FeaturePropagation(tol=tol, epsilon=0)(data).x.backward(weights)
        gradients.append(data.x.grad.double())
    assert (gradients[0] - gradients[1]).norm() <= 2e-3 * gradients[1].norm()


def test_gradients_reach_the_values_of_adj_t():
    data = make_gradcheck_graph()
    weight = data.edge_weight.requires_grad_()
    (expected,) = torch.autograd.grad(FeaturePropagation()(data).x.sum(), weight)
    data.adj_t = torch.sparse_coo_tensor(data.edge_index.flip(0), weight, (14, 14))
    del data.edge_index, data.edge_weight
    (actual,) = torch.autograd.grad(FeaturePropagation()(data).x.sum(), weight)
    torch.testing.assert_close(actual, expected)


def test_memory_does_not_grow_with_the_iterations():
    def count_saved_tensors(data):
        saved = []
        data.x.requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
        ):
            FeaturePropagation()(data)
        return len(saved)

    well_conditioned = make_long_path(600)
    well_conditioned.x[::2] = torch.arange(300.0)[:, None]
    assert count_saved_tensors(make_long_path(600)) <= count_saved_tensors(well_conditioned) + 2


def test_global_mean_gradient_matches_the_closed_form():
    data = make_random_graph()
    data.x.requires_grad_()
    GlobalMean()(data).x.sum().backward()
    known = ~data.x.isnan()
    torch.testing.assert_close(data.x.grad, known * 60 / known.sum(0))
