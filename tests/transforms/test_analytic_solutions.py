"""Analytic solutions on tiny graphs, to four decimal places."""

from functools import partial

import pytest
import torch

from pyg_fair_impute import FeaturePropagation, GlobalMean, GraphRegularization, NeighborMean
from tests.support.graphs import make_path_edges, make_small_graph, nan

make_sym_propagation = partial(FeaturePropagation, normalization="sym")
EACH_STEP_OPTIONS = {"epsilon": 1, "projection": "each_step"}


def assert_imputed_values(imputer, data, expected, device):
    result = imputer(data.to(device)).x.cpu().flatten()
    torch.testing.assert_close(result, torch.tensor(expected).float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("imputer", "expected"),
    [
        (GlobalMean(), [0, 4, 4, 4, 8]),
        (GlobalMean(epsilon=1, projection="once"), [0, 5.6471, 5.6471, 1.5294, 8]),
        (NeighborMean(), [0, 0, 4, 8, 8]),
        (NeighborMean(epsilon=1, projection="once"), [0, 4, 8, 2, 8]),
        (FeaturePropagation(), [0, 2, 4, 6, 8]),
        (FeaturePropagation(epsilon=1, projection="once"), [0, 4.8235, 6.8235, 1.7647, 8]),
        (FeaturePropagation(**EACH_STEP_OPTIONS), [0, 6.8, 8.1143, 3.9429, 8]),
        (FeaturePropagation(**EACH_STEP_OPTIONS, num_iterations=80), [0, 6.8, 8.1143, 3.9429, 8]),
        (FeaturePropagation(num_iterations=1), [0, 0, 0, 4, 8]),
        (make_sym_propagation(), [0, 2.8284, 5.6569, 8.4853, 8]),
        (make_sym_propagation(epsilon=1, projection="once"), [0, 5.9443, 8.7728, 3.8114, 8]),
        (make_sym_propagation(**EACH_STEP_OPTIONS), [0, 8.1255, 10.1972, 6.2151, 8]),
        (
            make_sym_propagation(**EACH_STEP_OPTIONS, num_iterations=80),
            [0, 8.1255, 10.1972, 6.2151, 8],
        ),
        (GraphRegularization(), [0.5714, 2.2857, 4, 5.7143, 7.4286]),
        (GraphRegularization(epsilon=1, projection="once"), [1.8857, 3.6, 5.3143, 3.7429, 5.4571]),
        (GraphRegularization(**EACH_STEP_OPTIONS), [1.8298, 4.9702, 5.7617, 4.2043, 6.1702]),
        (
            GraphRegularization(**EACH_STEP_OPTIONS, num_iterations=80),
            [1.8298, 4.9702, 5.7617, 4.2043, 6.1702],
        ),
    ],
)
def test_path_of_five_nodes(imputer, expected, backend):
    data = make_small_graph(make_path_edges(5), [0, nan, nan, nan, 8], [0, 0, 0, 1, 1])
    assert_imputed_values(imputer, data, expected, backend)


def test_unreachable_pair_gets_the_mean(backend):
    data = make_small_graph([(0, 1), (1, 2), (3, 4)], [0, nan, 4, nan, nan])
    assert_imputed_values(FeaturePropagation(), data, [0, 2, 4, 2, 2], backend)


@pytest.mark.parametrize(
    ("projection", "expected"),
    [("once", [0, 6, 4, 2, 2, 8]), ("each_step", [0, 5.4286, 4, 1.4286, 1.4286, 8])],
)
def test_unreachable_pair_with_epsilon(projection, expected, backend):
    data = make_small_graph(
        [(0, 1), (1, 2), (2, 5), (3, 4)], [0, nan, 4, nan, nan, 8], [0, 0, 1, 1, 1, 1]
    )
    assert_imputed_values(
        FeaturePropagation(epsilon=1, projection=projection), data, expected, backend
    )


@pytest.mark.parametrize(
    ("projection", "expected"), [("once", [0, 8, 4, 6, 2, 10]), ("each_step", [0, 7, 4, 3, 1, 10])]
)
def test_three_groups(projection, expected, backend):
    data = make_small_graph(make_path_edges(6), [0, nan, 4, nan, nan, 10], [0, 0, 1, 1, 2, 2])
    assert_imputed_values(
        FeaturePropagation(epsilon=2, projection=projection), data, expected, backend
    )


@pytest.mark.parametrize(("normalization", "hub_value"), [("rw", 20), ("sym", 60)])
def test_star_with_constant_leaves(normalization, hub_value, backend):
    data = make_small_graph([(0, leaf) for leaf in range(1, 10)], [nan, *[20] * 9])
    assert_imputed_values(
        FeaturePropagation(normalization=normalization), data, [hub_value, *[20] * 9], backend
    )
