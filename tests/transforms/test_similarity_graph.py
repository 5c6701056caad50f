import copy
import pickle

import numpy as np
import pytest
import torch
import torch_geometric.transforms as T
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.preprocessing import scale
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.utils import scatter

from pyg_fair_impute import FeaturePropagation, MarkCategorical, OneHot
from pyg_fair_impute.transforms.similarity_graph import SimilarityGraph

PAIR_EDGES = [[0, 1, 2, 3], [1, 0, 3, 2]]


def make_two_pairs(**attributes):
    return Data(x=torch.tensor([[0.0], [1.0], [10.0], [11.0]]), **attributes)


def make_table(num_rows, num_columns, rate=0.0, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(num_rows, num_columns)).cumsum(1)
    return torch.from_numpy(np.where(rng.random(x.shape) < rate, np.nan, x))


def compute_dense_edges(x, threshold, max_neighbors=None):
    """Return the expected ``edge_index`` of a complete table, from its full distance matrix."""
    similarity = 1 / (1 + cdist(x, x))
    np.fill_diagonal(similarity, 0)
    linked = similarity > threshold * similarity.max(1, keepdims=True)
    if max_neighbors:
        linked &= (-similarity).argsort(1).argsort(1) < max_neighbors
    return torch.from_numpy(linked | linked.T).nonzero().T


@given(
    num_rows=st.sampled_from([1, 2, 3, 63, 64, 65, 128, 129, 700]),
    num_columns=st.integers(1, 10),
    threshold=st.sampled_from([0.1, 0.5, 0.6, 0.75, 0.9, 0.999]),
    scale_factor=st.sampled_from([0.1, 1, 1000]),
    is_integer=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_matches_the_dense_rule(num_rows, num_columns, threshold, scale_factor, is_integer, seed):
    x = make_table(num_rows, num_columns, seed=seed) * scale_factor
    x = x.round() if is_integer else x  # Gives equal rows, and pairs exactly on the threshold.
    expected = compute_dense_edges(x, threshold)
    # With an exact max_edges, an overestimate of the edge count would raise.
    transform = SimilarityGraph(threshold, standardize=False, max_edges=expected.size(1))
    assert torch.equal(transform(Data(x=x)).edge_index, expected)


@pytest.mark.parametrize("max_neighbors", [1, 5, 100, 10**9])
def test_max_neighbors_keeps_the_nearest(max_neighbors):
    x = make_table(400, 3)
    result = SimilarityGraph(0.5, standardize=False, max_neighbors=max_neighbors)(Data(x=x))
    assert torch.equal(result.edge_index, compute_dense_edges(x, 0.5, max_neighbors))


def test_standardize_is_invariant_to_column_scale_and_offset():
    x = make_table(200, 3)
    rescaled = x * torch.tensor([1e-3, 1, 1e4]) + 50
    result = SimilarityGraph()(Data(x=rescaled))
    assert torch.equal(result.edge_index, compute_dense_edges(scale(x), 0.8))
    assert result.x is rescaled


@pytest.mark.slow
def test_300_000_rows_match_scipys_kd_tree():
    x = make_table(300_000, 3) * 100
    row, col = SimilarityGraph(0.9, standardize=False)(Data(x=x)).edge_index
    tree = KDTree(x)
    radius = (1 + tree.query(x, k=2)[0][:, 1]) / 0.9 - 1
    links = ((x[row] - x[col]).norm(dim=1).numpy() < radius[row]).nonzero()[0]
    expected = tree.query_ball_point(x, radius, return_length=True) - 1
    np.testing.assert_array_equal(np.bincount(row[links]), expected)
    assert len(row) <= 2 * len(links)


@pytest.mark.parametrize("jitter", [0, 1e-3])
def test_many_equal_rows_raise_unless_max_neighbors_is_set(jitter):
    x = (torch.arange(300_000) % 3)[:, None] + jitter * make_table(300_000, 1)
    with pytest.raises(ValueError, match=r"max_edges=50,000,000.*max_neighbors.*300,000 rows"):
        SimilarityGraph()(Data(x=x))
    row, col = SimilarityGraph(max_neighbors=3)(Data(x=x[:30_000])).edge_index
    assert row.bincount().min() >= 3
    assert len(row) <= 6 * 30_000
    assert torch.equal(row % 3, col % 3)


@pytest.mark.parametrize("fraction", [0.1, 1])
def test_max_edges_counts_the_columns_of_edge_index(fraction):
    x = make_table(500, 8)
    limit = int(fraction * compute_dense_edges(scale(x), 0.8).size(1)) - 1
    with pytest.raises(ValueError, match=f"in graph 1 would have more than max_edges={limit:,}"):
        SimilarityGraph(max_edges=limit)(Batch.from_data_list([Data(x=x[:3]), Data(x=x)]))


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("placeholder", [0.0, 1e9, torch.inf])
def test_masked_values_do_not_affect_the_edges(standardize, placeholder):
    x = make_table(300, 5, rate=0.3)
    marked = Data(x=x.nan_to_num(placeholder), missing_mask=x.isnan())
    transform = SimilarityGraph(standardize=standardize)
    assert torch.equal(transform(marked).edge_index, transform(Data(x=x)).edge_index)
    assert torch.equal(marked.x, x.nan_to_num(placeholder))


@pytest.mark.parametrize("num_rows", [50, 700])
@pytest.mark.parametrize("max_neighbors", [None, 4])
def test_an_incomplete_row_selects_neighbors_by_its_known_columns(num_rows, max_neighbors):
    x = make_table(num_rows, 6).numpy()
    x[::3, 2] = np.nan
    z = scale(x)
    missing = np.isnan(x)
    squares = np.where(missing[:, None], 0, np.nan_to_num((z[:, None] - z) ** 2, nan=np.inf))
    distance = np.sqrt(squares.sum(2)) + np.diag(np.full(num_rows, np.inf))
    rank = distance.argsort().argsort()
    similarity = 1 / (1 + distance)
    by_threshold = similarity > 0.8 * similarity.max(1, keepdims=True)
    by_threshold &= rank < (max_neighbors or np.inf)
    nearest = rank < min(max_neighbors or 20, int(num_rows**0.5))
    linked = np.where(missing.any(1, keepdims=True), nearest, by_threshold)
    edge_index = SimilarityGraph(max_neighbors=max_neighbors)(
        Data(x=torch.from_numpy(x))
    ).edge_index
    assert edge_index.T.tolist() == np.argwhere(linked | linked.T).tolist()


@pytest.mark.parametrize("num_columns", [2, 5, 20])
@pytest.mark.parametrize("frequency", [0.1, 0.3])
@pytest.mark.parametrize("rate", [0, 0.2])
def test_imputation_preserves_the_frequency_of_a_rare_value(num_columns, frequency, rate):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.random(3000) < frequency, rng.normal(size=(3000, num_columns))])
    x[rng.random(x.shape) < rate] = x[:1000, 0] = np.nan
    filled = FeaturePropagation()(SimilarityGraph()(Data(x=torch.from_numpy(x)))).x
    assert abs(filled[:1000, 0].mean() - np.nanmean(x[:, 0])) < 0.03


@pytest.mark.parametrize("num_rows", [100, 2000])
def test_tie_breaking_is_invariant_to_row_order(num_rows):
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.integers(3, size=(num_rows, 2)), rng.normal(size=num_rows)])
    x[rng.random(num_rows) < 0.4, 2] = np.nan
    x = torch.from_numpy(x)
    order = torch.from_numpy(rng.permutation(num_rows))
    first, second = (SimilarityGraph(max_neighbors=5)(Data(x=rows)) for rows in (x, x[order]))
    assert first.edge_index.T.tolist() == sorted(order[second.edge_index].T.tolist())


@pytest.mark.parametrize("category_count", [3, 40])
def test_category_distances_do_not_depend_on_the_codes(category_count):
    rng = np.random.default_rng(0)
    codes = torch.from_numpy(rng.integers(category_count, size=600))
    x = torch.stack([codes**3, torch.from_numpy(rng.random(600) / 100)], 1)
    marked = MarkCategorical([0])(Data(x=x))
    row, col = SimilarityGraph(standardize=False, max_neighbors=4)(marked).edge_index
    assert torch.equal(codes[row], codes[col])
    assert torch.equal(*(SimilarityGraph()(d).edge_index for d in (marked, OneHot()(marked))))


def test_a_node_with_no_known_entry_gets_no_edge():
    x = make_table(100, 3)
    empty = torch.arange(100) % 4 == 0
    result = SimilarityGraph()(Data(x=x, missing_mask=empty))
    assert torch.equal(
        result.edge_index, (~empty).nonzero()[:, 0][compute_dense_edges(scale(x[~empty]), 0.8)]
    )


@pytest.mark.parametrize("load_dataset", [load_breast_cancer, load_diabetes, load_wine])
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_the_neighbor_mean_has_less_error_than_the_column_mean_on_real_tables(load_dataset, rate):
    truth = torch.from_numpy(load_dataset().data)
    missing = torch.from_numpy(np.random.default_rng(0).random(truth.shape) < rate)
    x = truth.masked_fill(missing, torch.nan)
    row, col = SimilarityGraph(standardize=True)(Data(x=x)).edge_index
    neighbor_mean = scatter(x.nan_to_num()[col], row) / scatter((~missing).double()[col], row)
    neighbor_mean = torch.where(neighbor_mean.isnan(), x.nanmean(0), neighbor_mean)

    def compute_error(estimate):
        return ((estimate - truth) / truth.std(0))[missing].norm()

    assert compute_error(neighbor_mean) < 0.9 * compute_error(x.nanmean(0))


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.long(),
        lambda x: x.bfloat16(),
        lambda x: x[:, 0],
        lambda x: x.to_sparse(),
        lambda x: x.repeat(1, 2)[:, :1],
        lambda x: x.requires_grad_(),
    ],
)
def test_accepts_other_dtypes_shapes_and_layouts_of_x(convert, device):
    edge_index = SimilarityGraph()(Data(x=convert(make_two_pairs().x.to(device)))).edge_index
    assert (edge_index.tolist(), edge_index.dtype) == (PAIR_EDGES, torch.int64)
    assert edge_index.device.type == device.type


@pytest.mark.parametrize("x", [torch.empty(0, 3), torch.ones(1, 3), torch.full((5, 2), torch.nan)])
def test_fewer_than_two_known_rows_give_no_edges(x):
    assert SimilarityGraph(standardize=True)(Data(x=x)).edge_index.shape == (2, 0)


@pytest.mark.parametrize("num_edges", [1, 3, 4])
@pytest.mark.parametrize(
    "pre_transform", [T.Compose([]), T.ToSparseTensor(layout=torch.sparse_csr)]
)
def test_old_edges_and_their_attributes_are_removed(num_edges, pre_transform):
    row = torch.arange(num_edges)
    data = make_two_pairs(
        edge_index=torch.stack([row, 3 - row]), edge_weight=row + 1.0, edge_type=row
    )
    data = pre_transform(data)
    data.update({"y": torch.tensor([1]), "sens": list("abab"), "train_mask": torch.ones(4) > 0})
    original = data.to_dict()
    result = SimilarityGraph()(data)
    assert set(result.keys()) == {"x", "edge_index", "y", "sens", "train_mask"}
    assert result.edge_index.tolist() == PAIR_EDGES
    assert data.to_dict() == original


@pytest.mark.parametrize("had_edges", [False, True])
def test_a_batch_matches_separate_graphs(had_edges):
    graphs = [Data(x=make_table(n, 4, 0.2, seed=n) * (n + 1)) for n in (70, 0, 1, 30, 0)]
    transform = SimilarityGraph(standardize=True)
    separate_results = [transform(graph) for graph in graphs]
    if had_edges:
        graphs = [T.Compose([SimilarityGraph(0.5), T.GCNNorm(False)])(graph) for graph in graphs]
    batch = Batch.from_data_list(graphs)
    result = transform(batch)
    assert torch.equal(result.edge_index, Batch.from_data_list(separate_results).edge_index)
    for i, graph in enumerate(separate_results):
        assert set(result[i].keys()) == {"x", "edge_index"}
        assert torch.equal(result[i].edge_index, graph.edge_index)
        assert set(batch[i].keys()) == set(graphs[i].keys())


def test_a_shuffled_batch_has_no_edge_between_its_graphs():
    shuffled = Batch.from_data_list([make_two_pairs()] * 2).subgraph(torch.tensor([0, 4, 1, 5]))
    edges = SimilarityGraph()(shuffled).edge_index
    assert sorted(edges.T.tolist()) == [[0, 2], [1, 3], [2, 0], [3, 1]]


def test_hetero_data_gets_a_relation_for_each_type_with_features():
    data = HeteroData(user={"x": make_two_pairs().x}, shop={"pos": torch.zeros(1, 2)})
    data["user", "visits", "shop"].edge_index = torch.tensor([[2], [0]])
    batched = SimilarityGraph()(Batch.from_data_list([data, copy.copy(data)]))
    for result in (SimilarityGraph()(data), batched[1]):
        assert {
            edge_type: edges.tolist() for edge_type, edges in result.edge_index_dict.items()
        } == {
            ("user", "visits", "shop"): [[2], [0]],
            ("user", "similar", "user"): PAIR_EDGES,
        }
    assert len(data.edge_types) == 1


def test_repr_and_pickle():
    transform = SimilarityGraph(0.7, standardize=True, max_neighbors=5, max_edges=99)
    assert repr(pickle.loads(pickle.dumps(transform))) == (
        "SimilarityGraph(threshold=0.7, standardize=True, max_neighbors=5, max_edges=99, attr='x')"
    )


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("threshold", 0),
        ("threshold", 1),
        ("threshold", float("nan")),
        ("standardize", None),
        ("max_neighbors", 0),
        ("max_edges", -1),
    ],
)
def test_invalid_options_raise(option, value):
    with pytest.raises(ValueError, match=rf"{option} must .*\(got {value}\)"):
        SimilarityGraph(**{option: value})


def test_invalid_input_raises():
    with pytest.raises(ValueError, match="infinite value in column 0, at node 1"):
        SimilarityGraph()(Data(x=torch.tensor([[0], [torch.inf]])))
    with pytest.raises(ValueError, match="no 'x'"):
        SimilarityGraph()(Data(num_nodes=3))


@pytest.mark.parametrize("options", [{}, {"standardize": True, "max_neighbors": 3}])
def test_stacked_graphs_of_equal_size_match_separate_graphs(options):
    graphs = [Data(x=make_table(10 + seed % 3, 4, 0.1 * (seed % 2), seed)) for seed in range(60)]
    graphs[7].x[:, 2] = 5
    transform = SimilarityGraph(**options)
    expected = Batch.from_data_list([transform(graph) for graph in graphs]).edge_index
    assert torch.equal(transform(Batch.from_data_list(graphs)).edge_index, expected)
