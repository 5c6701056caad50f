import copy
import datetime
import io
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from pandas.testing import assert_frame_equal
from torch_geometric.data import Batch, Data, HeteroData

from pyg_fair_impute import (
    FeaturePropagation,
    GlobalMean,
    MarkCategorical,
    OneHot,
    from_frames,
    to_frame,
)


@pytest.fixture
def nodes():
    """A table with as many features as rows, so that PyG could mistake names for node data."""
    return pd.DataFrame(
        {
            "income": [0.1, np.nan, 1 / 3],
            "name": ["cy", "ann", "bo"],
            "age": pd.array([None, 31, 2**24 + 1], "Int64"),
            "sex": ["m", "f", "f"],
            "cars": [1, 0, 2],
        },
        index=[7, 7, 2],
    )


def build_graph(nodes, edges=None, **options):
    return from_frames(nodes, edges, **{"node_id": "name", "sens": "sex", **options})


def fill_missing(data, value=0.5):
    data = copy.copy(data)
    data.x = data.x.nan_to_num(value)
    return data


def decode_labels(data, key):
    return [data[f"{key}_labels"][code] for code in data[key]]


def test_from_frames_builds_all_attributes(nodes):
    edges = pd.DataFrame({"w": [2, 0.5], "to": ["bo", "cy"], "from": ["ann", "bo"]})
    original = nodes.copy()
    data = build_graph(nodes, edges, source="from", target="to", weight="w", label="cars")
    np.testing.assert_array_equal(data.x, [[0.1, np.nan], [np.nan, 31], [1 / 3, 2**24 + 1]])
    assert list(data.feature_names) == ["income", "age"]
    assert decode_labels(data, "node_ids") == ["cy", "ann", "bo"]
    assert decode_labels(data, "sens") == ["m", "f", "f"]
    assert (data.y.tolist(), data.y.dtype) == ([1, 0, 2], torch.int64)
    assert data.edge_index.tolist() == [[1, 2], [2, 0]]
    assert data.edge_weight.tolist() == [2, 0.5]
    data.x.zero_()
    assert_frame_equal(nodes, original)


def test_absent_and_empty_edge_tables_differ(nodes):
    assert build_graph(nodes).edge_index is None
    assert build_graph(nodes, pd.DataFrame(columns=["source", "target"])).edge_index.shape == (2, 0)


@pytest.mark.parametrize(
    "column",
    [
        pd.Series([1, None, 0], dtype=object),
        pd.Series([1.0, pd.NA, 0], dtype=object),
        pd.Series([True, np.nan, False], dtype=object),
        pd.Series([Decimal(1), None, Decimal(0)]),
        *(
            pd.Series([1, None, 0], dtype=dtype)
            for dtype in ("float32", "Float64", "UInt8", "boolean")
        ),
        pd.Series([1, None, 0], dtype="category"),
    ],
    ids=lambda column: str(column.dtype),
)
def test_every_kind_of_null_is_missing(column):
    table = pd.DataFrame({"a": column, "empty": None})
    data = from_frames(table)
    np.testing.assert_array_equal(data.x.T, [[1, np.nan, 0], [np.nan] * 3])
    assert to_frame(fill_missing(data, 1), table).to_dict("list") == {
        "a": [1, 1, 0],
        "empty": [1] * 3,
    }
    assert_frame_equal(to_frame(data, table), table)


@pytest.mark.parametrize(
    "ids",
    [
        pd.Index([2**60 + 1, 2**60, -4]),
        pd.Index([2**64 - 1, 2**64 - 2, 0], dtype="uint64"),
        pd.Index([1.5, 0.5, 2.0]),
        pd.Index(["1", 1, ("a", 2)], tupleize_cols=False),
        pd.CategoricalIndex(["b", "c", "a"]),
        pd.MultiIndex.from_tuples([("b", 1), ("a", 2), ("a", 1)]),
        pd.date_range("2020-01-01", periods=3),
    ],
    ids=lambda ids: str(ids.dtype),
)
def test_ids_of_any_dtype_round_trip(ids):
    table = pd.DataFrame({"a": [1, np.nan, 3]}, ids)
    data = from_frames(table, pd.DataFrame({"source": [ids[1]], "target": [ids[0]]}))
    assert data.edge_index.tolist() == [[1], [0]]
    assert_frame_equal(to_frame(save_and_load(fill_missing(data, 2)), table), table.fillna(2))


def save_and_load(data):
    """Round-trip ``data`` through ``torch.save`` as a dict, as PyG's datasets do."""
    file = io.BytesIO()
    torch.save(data.to_dict(), file)
    file.seek(0)
    return Data.from_dict(torch.load(file, weights_only=True))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_known_values_round_trip_exactly(nodes, dtype):
    nodes["big"] = pd.array([2**62 + 1, -(2**53) - 1, None], "Int64")
    nodes["price"] = [Decimal("0.10"), None, Decimal("7.35")]
    original = nodes.copy()
    filled = to_frame(fill_missing(build_graph(nodes, dtype=dtype), 2), nodes)
    assert filled.pop("big").tolist() == [2**62 + 1, -(2**53) - 1, 2]
    assert filled.pop("price").tolist() == [Decimal("0.10"), Decimal(2), Decimal("7.35")]
    expected = nodes.drop(columns=["big", "price"])
    assert_frame_equal(filled, expected.fillna({"income": 2, "age": 2}), check_exact=True)
    assert_frame_equal(nodes, original)


def test_modified_known_value_is_written_back(nodes):
    data = build_graph(nodes)
    data.x[0] = 4.25
    assert to_frame(data, nodes).iloc[0][["income", "cars"]].tolist() == [4.25, 4]


def test_to_frame_without_node_table(nodes):
    expected = nodes.drop(columns="sex").set_index("name").fillna(2)
    result = to_frame(fill_missing(build_graph(nodes), 2))
    assert_frame_equal(result, expected, check_exact=True, check_index_type=False)
    assert to_frame(Data(x=torch.eye(2))).to_dict() == {0: {0: 1, 1: 0}, 1: {0: 0, 1: 1}}


def test_names_are_preserved_by_subgraph_and_batch(nodes):
    data = save_and_load(fill_missing(build_graph(nodes)).to("cpu").clone())
    expected = to_frame(fill_missing(build_graph(nodes)), nodes)
    subgraph = data.subgraph(torch.tensor([2, 0]))
    assert (decode_labels(subgraph, "node_ids"), decode_labels(subgraph, "sens")) == (
        ["bo", "cy"],
        ["f", "m"],
    )
    assert list(subgraph.feature_names) == ["income", "age", "cars"]
    assert to_frame(subgraph, nodes).to_dict("list") == expected.iloc[[0, 2]].to_dict("list")

    batch = Batch.from_data_list([subgraph, data])
    assert_frame_equal(to_frame(batch[1], nodes), expected)
    assert to_frame(batch).index.tolist() == ["bo", "cy", "cy", "ann", "bo"]


def test_group_columns_preserve_values(nodes):
    nodes["band"] = pd.cut(nodes["income"], [0, 0.2, 1])
    data = save_and_load(build_graph(nodes, sens=["sex", "cars", "band"]))
    assert (decode_labels(data, "sex"), data.cars.tolist()) == (["m", "f", "f"], [1, 0, 2])
    assert decode_labels(data, "band")[::2] == ["(0.0, 0.2]", "(0.2, 1.0]"]
    assert np.isnan(decode_labels(data, "band")[1])
    assert list(data.feature_names) == ["income", "age"]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"name": ["a", "b", "a"]}, {}, "drop or merge.*id 'a' more than once"),
        ({"name": ["a", None, "b"]}, {}, "needs an id in the column 'name'.*row 1"),
        ({}, {"node_id": None}, "in the index.*node_id=.*id 7 more than once"),
        ({}, {"sens": None, "label": "sex"}, "'sex' must hold numbers.*factorize"),
        ({}, {"sens": "Sex", "features": "age"}, "no column 'Sex'.*sens=.*'income', 'name'"),
        ({}, {"features": ["age", "height"]}, "no column 'height'.*features="),
        ({}, {"features": []}, "no feature column"),
        ({"x": 0}, {"sens": ["sex", "x"]}, "rename the column.*'x'"),
        ({}, {"dtype": torch.int64}, "floating.*int64"),
        ({}, {"edges": [("ann", "bo")]}, "edges must be a pandas DataFrame.*list"),
        ({}, {"edges": pd.DataFrame({"a": ["bo"], "b": ["bo"]})}, "no column 'source'.*source="),
        (
            {},
            {"edges": pd.DataFrame({"source": ["bo", "bo"], "target": ["ann", "di"]})},
            "column 'target' has id 'di'.*add those nodes",
        ),
    ],
)
def test_invalid_table_raises(nodes, columns, options, message):
    with pytest.raises(ValueError, match=message):
        build_graph(nodes.assign(**columns), **options)


def test_duplicate_column_names_raise(nodes):
    with pytest.raises(ValueError, match="name 'age' more than once"):
        build_graph(nodes.rename(columns={"cars": "age"}))


def test_to_frame_rejects_mismatched_input(nodes):
    with pytest.raises(ValueError, match="lacks the graph's node 'bo'"):
        to_frame(build_graph(nodes), nodes.iloc[:2])
    with pytest.raises(ValueError, match="lacks the graph's column 'age'"):
        to_frame(build_graph(nodes), nodes.drop(columns="age"))
    with pytest.raises(ValueError, match="takes a Data"):
        to_frame(HeteroData())


COLUMNS = {
    "text": pd.Series(["b", None, "a", "b"]),
    "objects": pd.Series([("b", 1), None, 7, ("b", 1)]),
    "string": pd.Series(["b", None, "a", "b"], dtype="string"),
    "categorical": pd.Series(pd.Categorical([340, None, 101, 340], [340, 5, 101], ordered=True)),
    "boolean": pd.Series([True, None, False, True], dtype="boolean"),
    "python booleans": pd.Series([True, None, False, True]),
    "integers": pd.Series([1, None, 8, 2], dtype="Int16"),
    "integer-valued floats": pd.Series([1, None, 8, 2], dtype="float32"),
    "days": pd.Series(pd.to_datetime(["2024-01-01", None, "2024-01-08", "2024-01-02"])),
    "local days": pd.Series(
        pd.to_datetime(["2024-03-29", None, "2024-04-05", "2024-03-30"])
    ).dt.tz_localize("Europe/Oslo"),
    "instants": pd.Series(
        pd.to_datetime([1e15 + 1, None, 1e15 + 8, 1e15 + 2], unit="us", utc=True)
    ).dt.tz_convert("Asia/Tokyo"),
    "python dates": pd.Series(
        [datetime.date(2024, 1, day) if day else None for day in (1, 0, 8, 2)]
    ),
    "durations": pd.Series(pd.to_timedelta([1, None, 8, 2], unit="s")),
}


def drop_time_zone(value):
    return value.tz_localize(None) if hasattr(value, "tz") else value


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_column_round_trips_in_original_dtype(column):
    table = pd.DataFrame({"a": column})
    data = save_and_load(from_frames(table))
    assert_frame_equal(to_frame(data, table), table)
    filled = to_frame(GlobalMean()(data), table)
    assert_frame_equal(filled.drop(1), table.drop(1))
    if "categorical" in data:
        assert filled["a"][1] == column[0]
    else:  # The mean of 1, 8 and 2 steps is nearest to 4.
        first, last = map(drop_time_zone, column[[0, 3]])
        assert drop_time_zone(filled["a"][1]) == first + 3 * (last - first)
    assert_frame_equal(
        to_frame(GlobalMean()(data)), filled, check_index_type=False, check_column_type=False
    )


def test_non_builtin_categories_are_restored_from_table():
    table = pd.DataFrame(
        {
            "a": pd.cut([1, np.nan, 1, 7.0], [0, 5, 9]),
            "b": pd.PeriodIndex(["2024", None, "2024", "2025"], freq="Y"),
        }
    )
    assert_frame_equal(to_frame(GlobalMean()(from_frames(table)), table), table.ffill())


@pytest.mark.parametrize("sens", ["sex", ["sex", "region"]])
def test_integer_rounding_preserves_group_sums(sens):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"sex": rng.choice(["f", "m"], 900), "region": rng.integers(3, size=900)})
    table["smoker"] = pd.Series(rng.random(900) < 0.3, dtype="Int8").mask(rng.random(900) < 0.5)
    edges = pd.DataFrame(rng.integers(900, size=(9000, 2)), columns=["source", "target"])
    data = FeaturePropagation()(from_frames(table, edges, sens=sens, features="smoker"))
    filled = to_frame(data, table)
    assert set(filled["smoker"]) == {0, 1}
    filled["rounding_error"] = filled["smoker"] - data.x[:, 0].numpy()
    assert filled.groupby(sens)["rounding_error"].sum().abs().max() <= 0.5


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"P{i}" for i in range(50)], "'a' looks like an id.*node_id=.*50 distinct"),
        ([f"{i}.5" for i in range(50)], "looks like an id.*to_numeric"),
        ([*map(str, range(20)), "?"] * 3, r"'a' must hold numbers.*NaN.*'\?' in row 20"),
    ],
)
def test_non_categorical_text_raises(cells, message):
    with pytest.raises(ValueError, match=message):
        from_frames(pd.DataFrame({"a": cells}))


def test_boolean_dummies_can_be_marked_as_one_block():
    table = pd.get_dummies(pd.Series([*"aabbccc", None]), dtype="boolean")
    table.iloc[-1] = pd.NA
    filled = to_frame(GlobalMean()(MarkCategorical([[*"abc"]])(from_frames(table))), table)
    assert filled.iloc[-1].tolist() == [False, False, True]


def test_invalid_category_codes_raise():
    table = pd.DataFrame({"job": ["a", "b", None, "c"]})
    with pytest.raises(ValueError, match=r"'job' of x holds 0\.5, which is not the code"):
        to_frame(fill_missing(from_frames(table)), table)
    with pytest.raises(ValueError, match=r"too many categories for torch\.bfloat16"):
        from_frames(pd.DataFrame({"a": pd.Categorical(range(300))}), dtype=torch.bfloat16)


def test_one_hot_subgraph_has_all_table_categories():
    table = pd.DataFrame({"job": ["a", "b", None, "c"]})
    subgraph = OneHot()(from_frames(table).subgraph(torch.tensor([1])))
    assert to_frame(subgraph).to_dict("list") == {"job=a": [0], "job=b": [1], "job=c": [0]}
