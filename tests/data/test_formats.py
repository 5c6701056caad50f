"""Every format of the same input gives the same result."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric import EdgeIndex
from torch_geometric.data import Data

from pyg_fair_impute import (
    FairProjection,
    FeaturePropagation,
    GlobalMean,
    MaskFeatures,
    NeighborMean,
    metrics,
)
from tests.support.graphs import make_random_graph, make_small_graph, nan
from tests.support.imputers import every_imputer, every_imputer_with_oracle
from tests.support.oracles import assert_within_tol


def replace_attributes(data, **changes):
    return Data(**(data.to_dict() | changes))


def make_adj_t_converter(convert):
    def convert_edges(edge_index, weight):
        ones = torch.ones(edge_index.size(1), device=edge_index.device)
        coo = torch.sparse_coo_tensor(
            edge_index.flip(0), ones if weight is None else weight, (60, 60)
        )
        return {"edge_index": None, "edge_weight": None, "adj_t": convert(coo)}

    return convert_edges


def make_edge_selector(get_selection):
    def select_edges(edge_index, weight):
        selection = get_selection(edge_index)
        return {
            "edge_index": edge_index[:, selection],
            "edge_weight": weight if weight is None else weight[selection],
        }

    return select_edges


def duplicate_edges(edge_index, weight):
    halves = None if weight is None else weight.repeat(2) / 2
    return {"edge_index": edge_index.repeat(1, 2), "edge_weight": halves}


def halve_reverse_weights(edge_index, weight):
    return {"edge_weight": weight / (1 + (edge_index[0] > edge_index[1]))}


def to_sparse_tensor(edge_index, weight):
    sparse_tensor_class = pytest.importorskip(
        "torch_sparse", reason="needs the sparse extra"
    ).SparseTensor
    adj_t = sparse_tensor_class(
        row=edge_index[1], col=edge_index[0], value=weight, sparse_sizes=(60, 60)
    )
    return {"edge_index": None, "edge_weight": None, "adj_t": adj_t}


EDGE_FORMATS = {
    "shuffled": make_edge_selector(
        lambda edge_index: (edge_index[0] * 37 + edge_index[1] * 11).remainder(17).argsort()
    ),
    "one direction": make_edge_selector(lambda edge_index: edge_index[0] > edge_index[1]),
    "repeated": duplicate_edges,
    "smaller reverse weights": halve_reverse_weights,
    "int32": lambda edge_index, _: {"edge_index": edge_index.int()},
    "transposed": lambda edge_index, _: {"edge_index": edge_index.t().contiguous().t()},
    "EdgeIndex": lambda edge_index, _: {"edge_index": EdgeIndex(edge_index, sort_order="row")},
    "weights [E, 1]": lambda _, weight: {"edge_weight": weight.double()[:, None]},
    "edge_attr": lambda edge_index, _: {"edge_attr": edge_index[0].float()},
    "COO": make_adj_t_converter(lambda coo: coo),
    "CSR": make_adj_t_converter(lambda coo: coo.to_sparse_csr()),
    "CSC": make_adj_t_converter(lambda coo: coo.to_sparse_csc()),
    "dense": make_adj_t_converter(lambda coo: coo.to_dense()),
    "SparseTensor": to_sparse_tensor,
}


# Without weights, these formats would compare an input with itself.
WEIGHT_FORMATS = {"smaller reverse weights", "weights [E, 1]"}
EDGE_CASES = [(name, True) for name in EDGE_FORMATS]
EDGE_CASES += [(name, False) for name in EDGE_FORMATS if name not in WEIGHT_FORMATS]


@pytest.mark.parametrize(("format_name", "weighted"), EDGE_CASES)
def test_edge_formats_give_the_same_result(format_name, weighted, backend):
    data = make_random_graph(weighted=weighted).to(backend)
    converted = replace_attributes(
        data, **EDGE_FORMATS[format_name](data.edge_index, data.get("edge_weight"))
    )
    for imputer in NeighborMean(), FeaturePropagation(epsilon=0.1, tol=1e-5):
        torch.testing.assert_close(imputer(converted).x, imputer(data).x, rtol=0, atol=1e-4)
    alphas = [
        metrics.contraction_coefficient(graph, FeaturePropagation()) for graph in (data, converted)
    ]
    assert alphas[0] == pytest.approx(alphas[1])


@every_imputer_with_oracle
def test_self_loops_are_kept(make, exact, backend):
    data = make_random_graph(weighted=True, degree=2)
    data.edge_index = torch.cat([data.edge_index, torch.arange(0, 60, 2).expand(2, -1)], 1)
    data.edge_weight = torch.cat([data.edge_weight, torch.linspace(0.1, 50, 30)])
    assert_within_tol(make()(data.to(backend)).x, exact(data))


def test_edge_weight_option_selects_or_disables_the_weights():
    data = make_random_graph(weighted=True)
    named = replace_attributes(data, edge_weight=None, edge_attr=data.edge_weight[:, None])
    assert torch.equal(NeighborMean(edge_weight="edge_attr")(named).x, NeighborMean()(data).x)
    assert torch.equal(NeighborMean(edge_weight=None)(data).x, NeighborMean()(named).x)
    assert not torch.equal(NeighborMean()(data).x, NeighborMean()(named).x)


FEATURE_FORMATS = {
    "non-contiguous": lambda x, _: {"x": x.t().contiguous().t()},
    "sparse COO": lambda x, mask: {"x": x.nan_to_num(0).to_sparse(), "missing_mask": mask},
    "sparse CSR": lambda x, _: {"x": x.to_sparse_csr()},
    "integer": lambda x, mask: {"x": x.nan_to_num(9).long(), "missing_mask": mask},
    "boolean": lambda x, mask: {"x": x == 1, "missing_mask": mask},
    "0/1 mask": lambda x, mask: {"x": x.nan_to_num(9), "missing_mask": mask.long()},
    "NumPy mask": lambda x, mask: {"x": x.nan_to_num(9), "missing_mask": mask.cpu().numpy()},
}


def make_binary_graph():
    data = make_random_graph()
    return replace_attributes(data, x=torch.where(data.x.isnan(), nan, (data.x > 0).float()))


@every_imputer
@pytest.mark.parametrize("format_name", FEATURE_FORMATS)
def test_feature_formats_give_the_same_result(make, format_name, device):
    data = make_binary_graph().to(device)
    converted = replace_attributes(data, **FEATURE_FORMATS[format_name](data.x, data.x.isnan()))
    torch.testing.assert_close(make(epsilon=0.01)(converted).x, make(epsilon=0.01)(data).x)


@pytest.mark.parametrize("format_name", FEATURE_FORMATS)
def test_feature_formats_give_the_same_mask(format_name):
    data = make_binary_graph()
    converted = replace_attributes(data, **FEATURE_FORMATS[format_name](data.x, data.x.isnan()))
    mask = MaskFeatures(0.3, seed=0)
    torch.testing.assert_close(mask(converted).x, mask(data).x, equal_nan=True)


def test_projection_accepts_integer_features():
    data = Data(x=torch.tensor([0, 2, 6, 8]), sens=[0, 0, 1, 1], missing_mask=[0, 1, 1, 0])
    assert FairProjection(1, projection="once")(data).x.tolist() == [0, 7, 1, 8]


@every_imputer
def test_one_dimensional_features_match_a_single_column(make):
    data = make_random_graph(columns=1)
    result = make(epsilon=0.1)(replace_attributes(data, x=data.x[:, 0]))
    assert torch.equal(result.x, make(epsilon=0.1)(data).x[:, 0])
    assert torch.equal(result.missing_mask, data.x[:, 0].isnan())


def test_node_level_missing_mask_is_combined_with_nan_entries():
    data = Data(
        x=torch.tensor([[1, 2], [nan, 4], [9, 9], [3, 6]]), missing_mask=torch.arange(4) == 2
    )
    result = GlobalMean()(data)
    assert result.x.tolist() == [[1, 2], [2, 4], [2, 4], [3, 6]]
    assert result.missing_mask.tolist() == [
        [False, False],
        [True, False],
        [True, True],
        [False] * 2,
    ]


GROUP_FORMATS = {
    "bool": lambda sens: sens.bool(),
    "minus one": lambda sens: 2 * sens - 1,
    "uint8": lambda sens: sens.to(torch.uint8),
    "floats": lambda sens: sens * 5.0,
    "column": lambda sens: sens[:, None],
    "strings": lambda sens: [["m", "f"][group] for group in sens],
    "list": lambda sens: sens.tolist(),
    "NumPy": lambda sens: np.array(["m", "f"])[sens.cpu()],
    "pandas": lambda sens: pd.Series(sens.tolist(), dtype="category"),
}


@pytest.mark.parametrize("format_name", GROUP_FORMATS)
def test_group_formats_give_the_same_result(format_name, device):
    data = make_random_graph().to(device)
    converted = replace_attributes(data, sens=GROUP_FORMATS[format_name](data.sens))
    torch.testing.assert_close(
        GlobalMean(epsilon=0.1)(converted).x, GlobalMean(epsilon=0.1)(data).x
    )


@pytest.mark.parametrize(
    ("sens", "unknown"),
    [
        (torch.tensor([0, 0, 1, 1, -1]), -1),
        (torch.tensor([0, 0, 1, 1, nan]), nan),
        (torch.tensor([0, 0, 1, 1, 0.5]), 0.5),
        (["a", "a", "b", "b", None], nan),
        (["a", "a", "b", "b", pd.NA], nan),
        (["a", "a", "b", "b", None], pd.NA),
        (["a", "a", "b", "b", ""], ""),
    ],
)
def test_unknown_group_is_excluded_from_the_constraint(sens, unknown):
    data = replace_attributes(make_small_graph([], [0, nan, nan, 8, nan]), sens=sens)
    imputer = GlobalMean(epsilon=0, unknown_group=unknown, projection="once")
    assert imputer(data).x.flatten().tolist() == [0, 8, 0, 8, 4]


@pytest.mark.parametrize("mapping_type", [dict, pd.Series])
def test_per_column_options_are_matched_by_name_or_index(mapping_type):
    data = replace_attributes(make_random_graph(columns=3), feature_names=["a", "b", "c"])
    epsilon, high = (
        mapping_type({"c": 0.3, "b": 0.2, "a": 0.1}),
        mapping_type({2: 3.0, 0: 1.0, 1: 2.0}),
    )
    expected = GlobalMean(epsilon=[0.1, 0.2, 0.3], bounds=(-5, [1, 2, 3]))(data).x
    assert torch.equal(GlobalMean(epsilon=epsilon, bounds=(-5, high))(data).x, expected)
