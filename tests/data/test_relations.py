"""Propagation through the nodes of other types."""

import pytest
import torch
import torch_geometric.transforms as T
from torch_geometric.data import Batch, Data, HeteroData

import pyg_fair_impute
from pyg_fair_impute import (
    FairHops,
    FeaturePropagation,
    GlobalMean,
    GraphRegularization,
    MarkCategorical,
    NeighborMean,
    RegressionPropagation,
    TreePropagation,
    audit,
    metrics,
    theory,
)
from tests.support import oracles
from tests.support.graphs import make_random_graph, nan
from tests.support.imputers import every_imputer, uses_graph

RATES, TAGGED = ("user", "rates", "item"), ("item", "has", "tag")
USER_COUNT, ITEM_COUNT, TAG_COUNT = 40, 15, 4


def make_rating_graph(seed=0):
    generator = torch.Generator().manual_seed(seed)
    users = make_random_graph(USER_COUNT)
    data = HeteroData()
    data["user"].update({"x": users.x.double() + seed, "sens": users.sens})
    data["item"].x = torch.full((ITEM_COUNT, 1), 1e6)
    data["tag"].pos = torch.ones(TAG_COUNT, 1)
    for relation, shape in (RATES, (USER_COUNT, ITEM_COUNT)), (TAGGED, (ITEM_COUNT, TAG_COUNT)):
        data[relation].edge_index = (torch.rand(shape, generator=generator) < 0.2).nonzero().t()
    data[RATES].edge_weight = 0.5 + torch.rand(data[RATES].num_edges, generator=generator)
    return data


def get_rating_matrix(data):
    edge_store = data[RATES]
    return (
        torch.zeros(USER_COUNT, ITEM_COUNT)
        .index_put_(tuple(edge_store.edge_index), edge_store.edge_weight)
        .double()
    )


def to_homogeneous_graph(data, tags=False):
    """Return one homogeneous graph, in which the other node types have no known value."""
    pairs = data[RATES].edge_index + torch.tensor([[0], [USER_COUNT]])
    weight = data[RATES].edge_weight
    if tags:
        tag_pairs = data[TAGGED].edge_index + torch.tensor(
            [[USER_COUNT], [USER_COUNT + ITEM_COUNT]]
        )
        pairs, weight = (
            torch.cat([pairs, tag_pairs], 1),
            torch.cat([weight, torch.ones(tag_pairs.size(1))]),
        )
    x = torch.cat([data["user"].x, torch.full((ITEM_COUNT + TAG_COUNT, 4), nan)])
    return T.ToUndirected()(Data(x=x, edge_index=pairs, edge_weight=weight))


@pytest.mark.parametrize("normalization", ["rw", "sym"])
@pytest.mark.parametrize(("make", "beta"), [(FeaturePropagation, 0), (GraphRegularization, 0.25)])
@pytest.mark.parametrize("relations", [None, RATES, ["has", RATES]])
def test_result_matches_a_dense_solve_over_all_node_types(
    make, beta, normalization, relations, device
):
    data = make_rating_graph()
    exact = oracles.solve_fixed_point(
        to_homogeneous_graph(data, isinstance(relations, list)), normalization, beta
    )
    result = make(normalization=normalization, relations=relations)(data.to(device)).cpu()
    oracles.assert_within_tol(result["user"].x, exact[:USER_COUNT])
    assert torch.equal(result["item"].x, torch.full((ITEM_COUNT, 1), 1e6))


def test_neighbor_mean_averages_over_users_that_share_an_item():
    data = make_rating_graph()
    ratings = get_rating_matrix(data)
    x = data["user"].x
    two_hop_weights = ratings / ratings.sum(0) @ ratings.t()
    exact = (two_hop_weights @ x.nan_to_num()) / (two_hop_weights @ (~x.isnan()).double())
    exact = x.where(~x.isnan(), exact.where(exact.isfinite(), x.nanmean(0)))
    torch.testing.assert_close(NeighborMean()(data)["user"].x, exact)


def test_fair_hops_propagates_through_items():
    data = GlobalMean()(make_rating_graph())
    data["user"].sens = torch.zeros(USER_COUNT)
    ratings = get_rating_matrix(data)
    two_hop_weights = ratings / ratings.sum(0) @ ratings.t() + torch.eye(USER_COUNT)
    scale = two_hop_weights.sum(1, keepdim=True).rsqrt()
    exact = scale * (two_hop_weights @ (scale * data["user"].x))
    torch.testing.assert_close(FairHops()(data)["user"].x1, exact)


@pytest.mark.parametrize("num_iterations", [None, 6])
def test_each_step_matches_a_homogeneous_graph_with_ungrouped_items(num_iterations):
    data = make_rating_graph()
    homogeneous = to_homogeneous_graph(data).update(
        {"sens": torch.cat([data["user"].sens, torch.full((19,), 9)])}
    )
    options = {
        "epsilon": 0.01,
        "projection": "each_step",
        "num_iterations": num_iterations,
        "tol": 1e-9,
    }
    imputer = FeaturePropagation(unknown_group=9, normalization="sym", **options)
    torch.testing.assert_close(imputer(data)["user"].x, imputer(homogeneous).x[:USER_COUNT])


@every_imputer
def test_epsilon_holds_and_a_batch_matches_single_graphs(make, device):
    imputer = make(epsilon=0.05)
    imputer = imputer.with_options(tol=1e-9) if hasattr(imputer, "tol") else imputer
    graphs = [make_rating_graph(seed).to(device) for seed in range(2)]
    batch = imputer(Batch.from_data_list(graphs))
    assert metrics.discrimination_risk(batch) <= 0.05 + 1e-9
    actual, expected = batch[1]["user"].x, imputer(graphs[1])["user"].x
    torch.testing.assert_close(actual.mean(0), expected.mean(0))
    unconstrained = imputer.with_options(epsilon=None)
    actual = unconstrained(Batch.from_data_list(graphs))[1]["user"].x
    torch.testing.assert_close(actual, unconstrained(graphs[1])["user"].x)
    assert uses_graph(imputer) != torch.equal(actual, GlobalMean()(graphs[1])["user"].x)


@pytest.mark.parametrize(
    "make", [FeaturePropagation, NeighborMean, RegressionPropagation, TreePropagation]
)
def test_user_clusters_are_recovered_through_items(make):
    generator = torch.Generator().manual_seed(0)
    data = HeteroData()
    cluster = torch.arange(300) % 3
    users = torch.arange(300).repeat(4)
    items = cluster[users] + 3 * torch.randint(20, users.shape, generator=generator)
    truth = torch.stack([cluster.float(), 10.0 * cluster], 1)
    data["user"].x = truth.masked_fill(torch.rand(300, 1, generator=generator) < 0.4, nan)
    data[RATES].edge_index = torch.stack([users, items])
    filled = make()(MarkCategorical([0])(data))["user"].x
    assert torch.equal(filled[:, 0], truth[:, 0])
    assert (filled - truth).square().mean().sqrt() < 0.5


@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_csc, torch.sparse_coo, None])
def test_reverse_relations_and_adj_t_give_the_same_result(layout):
    data = make_rating_graph()
    imputer = FeaturePropagation(tol=1e-9)
    expected = imputer(data)["user"].x
    adj_t = get_rating_matrix(data).t()
    torch.testing.assert_close(imputer(T.ToUndirected()(data))["user"].x, expected)
    del data[RATES]
    data[RATES].adj_t = adj_t if layout is None else adj_t.to_sparse(layout=layout)
    torch.testing.assert_close(imputer(data)["user"].x, expected)


def test_same_type_relations_take_precedence_unless_relations_is_set():
    data = make_rating_graph()
    through_items = FeaturePropagation()(data)["user"].x
    friends = make_random_graph(USER_COUNT)
    data["user", "knows", "user"].edge_index = friends.edge_index
    through_friends = FeaturePropagation()(friends.update({"x": data["user"].x})).x
    assert torch.equal(FeaturePropagation()(data)["user"].x, through_friends)
    assert torch.equal(FeaturePropagation(relations="rates")(data)["user"].x, through_items)


def test_gradients_reach_the_weights():
    data = make_rating_graph()

    def impute_users(weight):
        data[RATES].edge_weight = weight
        return FeaturePropagation(tol=1e-11)(data)["user"].x

    weight = data[RATES].edge_weight.double().requires_grad_()
    assert torch.autograd.gradcheck(impute_users, weight, fast_mode=True)


@pytest.mark.parametrize("make", [FeaturePropagation, RegressionPropagation])
def test_loaded_fit_works_with_and_without_pass_through_nodes(make, tmp_path):
    data = make_rating_graph()
    imputer = make(relations=[RATES], tol=1e-9)
    imputer.fit(data).save(tmp_path / "fit.pt")
    fitted = pyg_fair_impute.load(tmp_path / "fit.pt")
    served = fitted(data)["user"].x
    torch.testing.assert_close(served, imputer.fit(data)(data)["user"].x)
    # A fitted regression differs from a call on the nodes with few neighbours.
    degree = data[RATES].edge_index[0].bincount(minlength=USER_COUNT)
    is_compared = (degree > degree.median()) | (make is FeaturePropagation)
    torch.testing.assert_close(served[is_compared], imputer(data)["user"].x[is_compared])
    single_user = HeteroData(user={"x": data["user"].x[:1]})
    assert fitted(single_user)["user"].x.isfinite().all()


def test_new_nodes_use_the_relations_of_the_fit():
    data, friends = make_rating_graph(), make_rating_graph()
    friends["user", "knows", "user"].edge_index = make_random_graph(USER_COUNT).edge_index
    through_items, among_friends = (FeaturePropagation().fit(graph) for graph in (data, friends))
    assert torch.equal(through_items(friends)["user"].x, through_items(data)["user"].x)
    torch.testing.assert_close(among_friends(data)["user"].x, GlobalMean()(data)["user"].x)
    complete = GlobalMean()(data)
    del complete["user"].missing_mask
    assert not torch.equal(GraphRegularization().fit(data)(complete)["user"].x, complete["user"].x)


def test_audit_supports_pass_through_nodes_and_theory_raises():
    report = audit(make_rating_graph(), FeaturePropagation(epsilon=0.05))
    assert report.to_frame().alpha.isna().all()
    assert report.error_curve().error.gt(0).all()
    with pytest.raises(ValueError, match="to_homogeneous"):
        theory.convergence_rate(make_rating_graph(), FeaturePropagation(), node_type="user")


def test_pass_through_node_type_without_a_batch_vector_raises():
    batch = Batch.from_data_list([make_rating_graph(), make_rating_graph(1)])
    del batch["item"].batch
    with pytest.raises(ValueError, match="node type 'item': set num_nodes"):
        FeaturePropagation()(batch)


def test_invalid_relations_and_node_ids_raise():
    data = make_rating_graph()
    with pytest.raises(ValueError, match=r"no relation 'likes'.*'rates'"):
        FeaturePropagation(relations=["likes"])(data)
    with pytest.raises(ValueError, match="No relation leads to the node type 'user'"):
        FeaturePropagation(relations=["has"])(data)
    with pytest.raises(ValueError, match="for a HeteroData"):
        FeaturePropagation(relations=["rates"])(make_random_graph())
    for invalid_relations in [], [("user", "item")], 3:
        with pytest.raises(ValueError, match="must list edge types"):
            FeaturePropagation(relations=invalid_relations)
    data[RATES].edge_index[0, 0] = USER_COUNT
    with pytest.raises(ValueError, match=r"ids of 'user' must be at least 0 and below 40"):
        FeaturePropagation()(data)
