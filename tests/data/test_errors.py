"""Invalid input raises an error that states the cause and a remedy."""

import pytest
import torch
from torch import tensor
from torch_geometric.data import Data

from pyg_fair_impute import (
    FairProjection,
    FeaturePropagation,
    GlobalMean,
    GraphRegularization,
    MaskFeatures,
    NeighborMean,
)
from tests.support.graphs import make_path_edges, make_small_graph, nan


def make_path_graph(**overrides):
    data = make_small_graph(make_path_edges(4), [0, nan, nan, 8], [0, 0, 1, 1])
    return Data(**(data.to_dict() | overrides))


@pytest.mark.parametrize(
    "transform_factory", [NeighborMean, FeaturePropagation, GraphRegularization]
)
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"x": None}, r"no 'x': set data\.x"),
        ({"x": torch.zeros(4, 1, 1)}, r"shape \[N, F\] or \[N\].*got .*\[4, 1, 1\]"),
        ({"x": [0, 1, 2, 3]}, "must be a real tensor.*got list"),
        ({"num_nodes": 6}, "a row for each of the 6 nodes.*got 4 rows"),
        ({"x": tensor([0, nan, torch.inf, 8])}, "infinite value in column 0, at node 2: replace"),
        (
            {
                "x": tensor([0, nan, -torch.inf, 8]),
                "node_ids": list("abcd"),
                "feature_names": ["age"],
            },
            "infinite value in column 'age', at node 'c'",
        ),
        ({"missing_mask": torch.zeros(1, 4).bool()}, r"shape \[4, 1\], or \[4\].*got \[1, 4\]"),
        ({"missing_mask": tensor([0, 1, 2, 0])}, "only 0 and 1.*got the value 2"),
        ({"edge_index": None}, "neither edge_index nor adj_t.*SimilarityGraph"),
        ({"edge_index": tensor(make_path_edges(4))}, r"shape \[2, E\]: transpose"),
        ({"edge_index": tensor([[0.0], [1.0]])}, "must hold integers"),
        ({"edge_index": tensor([[0, 1], [1, 4]])}, r"below 4.*got edge \(1, 4\)"),
        ({"edge_index": tensor([[0, -1], [1, 2]])}, r"at least 0.*got edge \(-1, 2\)"),
        ({"edge_index": None, "adj_t": torch.eye(3)}, r"size \[4, 4\].*\[3, 3\]"),
        ({"edge_index": None, "adj_t": -torch.eye(4)}, "not negative"),
        ({"edge_weight": tensor([1, -2.0, 1])}, r"not negative.*got -2.0 on edge \(1, 2\)"),
        ({"edge_weight": tensor([1, 1, nan])}, r"finite.*got nan on edge \(2, 3\)"),
        ({"edge_weight": torch.ones(3, 2)}, "one real number for each of the 3 edges"),
        ({"sens": None}, r"no groups: set data\.sens"),
        ({"sens": tensor([0, 0, nan, 1])}, "NaN at node 2.*unknown_group"),
        ({"sens": ["a", None, "b", "b"]}, "NaN at node 1.*unknown_group"),
        ({"sens": tensor([0, 0.5, 1, 1])}, "fractional values at node 1: bin"),
        ({"sens": tensor([0, 1, torch.inf, 1])}, "fractional values at node 2"),
        ({"sens": torch.eye(4)}, "one group for each of the 4 nodes.*argmax"),
        ({"sens": [0, 1]}, "one group for each of the 4 nodes"),
    ],
)
def test_invalid_graph_raises(transform_factory, overrides, message):
    with pytest.raises(ValueError, match=message):
        transform_factory(epsilon=1)(make_path_graph(**overrides))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilon": [1, 2]}, r"one for each of the 1 columns of x \(got 2\)"),
        ({"fill_value": [1, 2]}, "fill_value must be one number, or one for each"),
        ({"bounds": ([0, 0], 1)}, "bounds must be one number, or one for each"),
        ({"bounds": ([2], 1)}, "a low above the high in column 0"),
        ({"epsilon": {"age": 1}}, "no entry for column 0.*got key 'age'"),
        ({"edge_weight": "length"}, "no edge attribute 'length'"),
        ({"epsilon": 1, "sens": ("sens", "race")}, r"set data\.race"),
    ],
)
def test_options_incompatible_with_graph_raise(options, message):
    with pytest.raises(ValueError, match=message):
        FeaturePropagation(**options)(make_path_graph())


def test_non_graph_input_raises():
    with pytest.raises(ValueError, match=r"Expected a graph.*got Tensor"):
        GlobalMean()(torch.zeros(3, 2))


def test_too_many_groups_raise():
    data = Data(x=torch.zeros(65), sens=torch.arange(65))
    with pytest.raises(ValueError, match=r"at most 64 groups: merge or bin them \(got 65\)"):
        GlobalMean(epsilon=0)(data)


def test_too_many_edges_raise():
    edge_index = torch.zeros(2, 1, dtype=torch.long).expand(2, 2**31)
    with pytest.raises(ValueError, match="at most 1073741823 nodes and as many edges"):
        FeaturePropagation()(make_path_graph(edge_index=edge_index))


@pytest.mark.parametrize(
    ("transform_factory", "option", "value"),
    [
        (GlobalMean, "epsilon", -0.1),
        (GlobalMean, "epsilon", [0, nan]),
        (GlobalMean, "epsilon", "0.1"),
        (GlobalMean, "epsilon", True),
        (GlobalMean, "sens", tensor([0, 1])),
        (GlobalMean, "sens", ()),
        (GlobalMean, "edge_weight", torch.ones(3)),
        (GlobalMean, "fill_value", nan),
        (GlobalMean, "bounds", (1, 0)),
        (GlobalMean, "bounds", (0, nan)),
        (GlobalMean, "bounds", "seen"),
        (GlobalMean, "max_shift", 0),
        (GlobalMean, "infeasible", "ignore"),
        (FeaturePropagation, "normalization", "gcn"),
        (FeaturePropagation, "projection", "twice"),
        (FeaturePropagation, "num_iterations", 0),
        (FeaturePropagation, "num_iterations", 2.5),
        (FeaturePropagation, "tol", 0),
        (FeaturePropagation, "max_iter", 0),
        (GraphRegularization, "beta", 0),
        (GraphRegularization, "beta", 1),
        (lambda **options: FeaturePropagation(projection="each_step", **options), "bounds", (0, 1)),
        (lambda **options: FairProjection(0, **options), "entries", "known"),
        (MaskFeatures, "rate", 1.5),
        (MaskFeatures, "rate", {0: -1}),
        (lambda **options: MaskFeatures(0.5, **options), "kind", "nodes"),
        (lambda **options: MaskFeatures(0.5, **options), "seed", 0.5),
    ],
)
def test_invalid_option_value_raises(transform_factory, option, value):
    with pytest.raises(ValueError, match=option):
        transform_factory(**{option: value})
