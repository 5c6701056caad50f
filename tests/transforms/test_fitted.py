"""The contract of every fitted transform."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
import torch_geometric.transforms as T
from torch.testing import assert_close
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import NeighborLoader

from pyg_fair_impute import (
    Estimate,
    FairProjection,
    FairQuantiles,
    FeaturePropagation,
    GlobalMean,
    Imputer,
    InfeasibleError,
    MarkCategorical,
    NeighborMean,
    RegressionPropagation,
    TreePropagation,
    from_frames,
    to_frame,
)
from pyg_fair_impute.transforms.fingerprint import compute_fingerprint
from tests.support.backends import force_backend
from tests.support.graphs import make_random_graph, make_small_graph, nan
from tests.support.population import (
    CODE_COLUMN,
    COMMUNITY_SIZE,
    NUMERIC_COLUMNS,
    ONE_HOT_COLUMNS,
    compute_standardized_gaps,
    every_fittable_imputer,
    sample_population,
)


def make_single_node(*values, sens=0):
    return Data(x=torch.tensor([values]), sens=torch.tensor([sens]))


@every_fittable_imputer
def test_fitted_transform_matches_a_direct_call_on_the_training_graph(make, device):
    """A direct call of a regression predicts leave-one-out, which a fitted one cannot."""
    data = sample_population(1000).to(device)
    imputer = make(epsilon=0.05, projection="once")
    difference = (imputer.fit(data)(data).x - imputer(data).x)[:, NUMERIC_COLUMNS].abs()
    is_regression = isinstance(imputer, RegressionPropagation | TreePropagation)
    assert difference.mean() < (0.02 if is_regression else 1e-4)
    assert make().fit(data)(data).x[:, 3:].eq(make()(data).x[:, 3:]).float().mean() > 0.98


@every_fittable_imputer
def test_epsilon_generalizes_to_new_nodes(make):
    train_data, new_data = sample_population(8000), sample_population(8000, seed=1)
    unconstrained, fair = (
        make(epsilon=epsilon).fit(train_data)(new_data).x for epsilon in (None, 0)
    )
    assert compute_standardized_gaps(unconstrained, new_data.sens, 8000).max() > 3
    assert compute_standardized_gaps(fair, new_data.sens, 8000).max() < 3


@pytest.mark.parametrize("make", [GlobalMean, NeighborMean, FeaturePropagation])
def test_training_gap_is_below_one_standard_error(make, device):
    train_data = sample_population(4000, rates=(0.3, 0.5)).to(device)
    x = make(epsilon=0).fit(train_data)(train_data).x
    assert compute_standardized_gaps(x, train_data.sens, 4000).max() < 1


@every_fittable_imputer
@pytest.mark.parametrize("epsilon", [None, 0])
def test_result_is_independent_of_other_components_and_node_order(make, epsilon, device):
    fitted = make(epsilon=epsilon).fit(sample_population(dtype=torch.float64))
    new_data = sample_population(200, seed=1, dtype=torch.float64).to(device)
    new_data.x[-COMMUNITY_SIZE:, :2] *= 20
    new_data.n_id = torch.arange(200, device=device)  # Equal rows with no id depend on their order.
    order = torch.randperm(200, generator=torch.Generator().manual_seed(0)).to(device)
    by_community = torch.cat(
        [fitted(new_data.subgraph(rows)).x for rows in order.sort()[0].split(COMMUNITY_SIZE)]
    )
    shuffled = fitted(new_data.subgraph(order)).x[order.argsort()]
    for x in fitted(new_data).x, shuffled:
        # An estimate within tol of a step of the quantile map may fall on either side.
        assert ((x - by_community).abs() > 0.01 * (1 + x.abs())).sum() <= (
            0 if epsilon is None else 4
        )


@every_fittable_imputer
def test_isolated_node_with_no_known_value_is_filled(make, device):
    train_data = sample_population()
    result = make(epsilon=0).fit(train_data)(make_single_node(*[nan] * 7).to(device))
    assert result.x.device.type == device.type
    assert result.missing_mask.all()
    x = result.x[0].cpu()
    assert (x[NUMERIC_COLUMNS] >= train_data.truth[:, NUMERIC_COLUMNS].amin(0)).all()
    assert (x[NUMERIC_COLUMNS] <= train_data.truth[:, NUMERIC_COLUMNS].amax(0)).all()
    assert x[CODE_COLUMN] in (100, 110, 120)
    assert sorted(x[ONE_HOT_COLUMNS].tolist()) == [0, 0, 1]


@every_fittable_imputer
def test_empty_graph_can_be_transformed_but_not_fitted(make):
    empty = sample_population().subgraph(torch.zeros(400, dtype=torch.bool))
    assert make(epsilon=0).fit(sample_population())(empty).x.shape == (0, 7)
    with pytest.raises(ValueError, match="no node to fit on"):
        make().fit(empty)


def test_unreachable_nodes_get_the_training_mean_and_others_use_their_neighbors():
    fitted = FeaturePropagation().fit(make_small_graph([(0, 1)], [1.0, 3.0]))
    x = fitted(make_small_graph([(0, 1), (2, 3)], [9.0, nan, nan, nan])).x
    assert_close(x[:, 0], torch.tensor([9.0, 9, 2, 2]))


def test_new_nodes_get_observed_values_monotone_in_their_estimates():
    train_data, new_data = sample_population(2000), sample_population(2000, seed=1)
    x = NeighborMean(epsilon=0).fit(train_data)(new_data).x
    estimates = NeighborMean().fit(train_data)(new_data).x
    missing = new_data.x.isnan()
    assert torch.equal(x[~missing], new_data.x[~missing])
    for column in range(3):
        assert torch.isin(x[missing[:, column], column], train_data.x[:, column]).all()
        for group in 0, 1:
            rows = missing[:, column] & (new_data.sens == group)
            # A node with no known neighbor gets the mean, and then draws from the whole column.
            rows &= (estimates[:, column] - train_data.x[:, column].nanmean()).abs() > 1e-6
            group_estimates, values = estimates[rows, column], x[rows, column]
            assert (values[:, None] >= values)[
                group_estimates[:, None] > group_estimates + 1e-4
            ].all()


def test_single_node_requests_break_ties_in_the_training_proportion():
    """Every estimate is the mean, so only a node's tie-break key decides."""
    generator = torch.Generator().manual_seed(0)
    x = torch.stack([torch.arange(2000) % 10 < 3, torch.randn(2000, generator=generator)], 1)
    x[1000:, 0] = nan
    imputer = GlobalMean(epsilon=[0, torch.inf])
    fitted = imputer.fit(Data(x=x, sens=torch.arange(2000) // 10 % 2))
    other_values = torch.randn(400, generator=generator).tolist()
    imputed = torch.stack(
        [fitted(make_single_node(nan, other_value)).x[0, 0] for other_value in other_values]
    )
    assert imputed.unique().tolist() == [0, 1]
    assert imputed.mean() == pytest.approx(0.3, abs=3 * (0.21 / 400) ** 0.5)


def test_indistinguishable_nodes_are_split_between_known_values_that_meet_epsilon():
    x = torch.tensor([0.0, 0, 1, nan, nan, 0, 1, 1, nan, nan]).repeat(100)
    data = Data(x=x, sens=torch.arange(1000) // 5 % 2)
    x = GlobalMean(epsilon=0).fit(data)(data).x
    assert x.unique().tolist() == [0, 1]
    assert x[data.sens == 0].mean() == pytest.approx(x[data.sens == 1].mean().item(), abs=0.005)


def test_fully_missing_nodes_break_ties_by_their_neighbors():
    def make_graph_with_missing_rows(seed):
        data = sample_population(3000, seed, rates=(0, 0))
        data.x[torch.rand(3000, generator=torch.Generator().manual_seed(seed)) < 0.5] = nan
        return data

    new_data = make_graph_with_missing_rows(1)
    x = NeighborMean(epsilon=0).fit(make_graph_with_missing_rows(0))(new_data).x
    assert compute_standardized_gaps(x, new_data.sens, 3000).max() < 3
    assert (x[:, 2] == x[:, 2].round()).float().mean() > 0.95


@pytest.mark.parametrize("make", [RegressionPropagation, TreePropagation])
@pytest.mark.parametrize("epsilon", [None, "observed"])
def test_column_that_was_complete_in_training_is_predicted(make, epsilon):
    new_data = sample_population(1000, seed=1, rates=(0.2, 0.2))
    x = make(epsilon=epsilon).fit(sample_population(1000, rates=(0, 0)))(new_data).x
    missing = new_data.x.isnan()
    assert (x - new_data.truth)[missing[:, 0], 0].square().mean() < 0.5 * new_data.truth[:, 0].var()
    assert (x == new_data.truth)[missing[:, CODE_COLUMN], CODE_COLUMN].float().mean() > 0.55
    assert (x[:, 2] == x[:, 2].round()).all() == (epsilon is not None)


@pytest.mark.parametrize(
    ("node_count", "column_count", "columns_per_mask"), [(300, 6, 1), (300, 6, 2), (30, 40, 2)]
)
def test_fitted_regression_is_as_accurate_as_a_direct_call(
    node_count, column_count, columns_per_mask
):
    """With more columns than nodes, and with columns that go missing together."""
    generator = torch.Generator().manual_seed(0)
    truth = torch.randn(2 * node_count, 1, generator=generator)
    truth = truth + 0.3 * torch.randn(2 * node_count, column_count, generator=generator)
    missing = (
        torch.rand(2 * node_count, column_count // columns_per_mask, generator=generator) < 0.2
    )
    missing = missing.repeat_interleave(columns_per_mask, 1)
    train_data, new_data = (Data(x=x) for x in truth.masked_fill(missing, nan).chunk(2))
    imputer = RegressionPropagation()
    fitted_error, direct_error = (
        (transform(new_data).x - truth[node_count:])[missing[node_count:]].square().mean().sqrt()
        for transform in (imputer.fit(train_data), imputer)
    )
    assert fitted_error < 1.1 * direct_error < 0.7


def test_many_categories_are_predicted_on_a_much_larger_graph():
    def make_graph_with_200_categories(num_nodes, seed):
        data = sample_population(num_nodes, seed)
        data.truth[:, CODE_COLUMN] = torch.arange(num_nodes) // COMMUNITY_SIZE % 200
        data.x[:, CODE_COLUMN] = data.truth[:, CODE_COLUMN] + 0 * data.x[:, CODE_COLUMN]
        return data

    new_data = make_graph_with_200_categories(40_000, 1)
    x = (
        RegressionPropagation(epsilon="observed")
        .fit(make_graph_with_200_categories(2000, 0))(new_data)
        .x
    )
    assert (x == new_data.truth)[
        new_data.x[:, CODE_COLUMN].isnan(), CODE_COLUMN
    ].float().mean() > 0.7


def test_unmarked_block_stays_one_hot():
    train_data, new_data = sample_population(), sample_population(seed=1)
    del train_data.categorical, new_data.categorical
    x = FeaturePropagation(epsilon=0).fit(train_data)(new_data).x[:, ONE_HOT_COLUMNS]
    assert torch.equal(x.sort().values, torch.tensor([0.0, 0, 1]).expand_as(x))


@pytest.mark.parametrize("projection", ["match", "once"])
@pytest.mark.parametrize("bounds", ["observed", (0, 0.5)])
def test_bounds_come_from_the_training_graph(projection, bounds):
    train_data, new_data = make_random_graph(300), make_random_graph(300, seed=1)
    new_data.x *= 10
    options = {"projection": projection, "bounds": bounds, "infeasible": "closest"}
    x = FeaturePropagation(epsilon=0.1, **options).fit(train_data)(new_data).x[new_data.x.isnan()]
    low, high = train_data.x[~train_data.x.isnan()].aminmax() if bounds == "observed" else bounds
    assert low <= x.min() < x.max() <= high


@pytest.mark.parametrize("transform", [FairQuantiles(), FairProjection(0, entries="all")])
def test_corrections_of_known_entries_generalize_to_new_nodes(transform, device):
    train_data, new_data = (
        sample_population(3000, seed, rates=(0, 0)).to(device) for seed in (0, 1)
    )
    fitted = transform.fit(train_data)
    x = fitted(new_data).x
    assert compute_standardized_gaps(new_data.x, new_data.sens, 3000).median() > 3
    assert compute_standardized_gaps(x, new_data.sens, 3000).max() < 3
    assert (x == new_data.x)[:, 2:].float().mean() > 0.9
    assert torch.equal(fitted(new_data.subgraph(torch.tensor([7], device=device))).x[0], x[7])


def test_groups_are_identified_by_label():
    train_data, new_data = sample_population(groups=3), sample_population(seed=1, groups=3)
    train_data.sens = [["a", "b", "?"][group] for group in train_data.sens]
    fitted = GlobalMean(epsilon=0, projection="once", unknown_group="?").fit(train_data)
    shifts = [fitted(Data(x=torch.full((1, 7), nan), sens=[label])).x[0, 0] for label in "ab?"]
    assert shifts[0] > shifts[2] > shifts[1]
    assert shifts[2] == pytest.approx(train_data.x[:, 0].nanmean().item(), abs=1e-5)
    new_data.sens = ["c", "a"] * 200
    with pytest.raises(ValueError, match="never saw the group 'c'"):
        fitted(new_data)


def test_incompatible_input_and_unfittable_options_raise():
    train_data = sample_population()
    train_data.feature_names = [*"abcdefg"]
    fitted = GlobalMean().fit(train_data)
    new_data = sample_population()
    with pytest.raises(ValueError, match="7 columns of the fit"):
        fitted(make_single_node(1.0))
    new_data.feature_names = [*"bacdefg"]
    with pytest.raises(ValueError, match="in their order"):
        fitted(new_data)
    with pytest.raises(ValueError, match="did not read the column"):
        GlobalMean().fit(Data(x=train_data.x))(train_data)
    with pytest.raises(ValueError, match="'each_step' cannot be fitted"):
        FeaturePropagation(epsilon=0, projection="each_step").fit(train_data)
    with pytest.raises(InfeasibleError):
        GlobalMean(epsilon=0).fit(sample_population(rates=(0, 0)))


def test_separately_built_tables_use_the_training_category_codes():
    jobs = pd.DataFrame({"job": ["cook", "vet", "nurse"] * 40, "pay": [1.5, 9.5, 5.0] * 40})
    fitted = TreePropagation().fit(from_frames(jobs))
    table = pd.DataFrame({"job": ["vet", "pilot", None], "pay": [None, None, 1.5]})
    result = fitted(from_frames(table))
    assert result.x[:, 0].tolist() == [2, 3, 0]
    assert to_frame(result, table)["job"].tolist() == ["vet", "pilot", "cook"]
    assert result.x[0, 1] == pytest.approx(9.5, abs=0.2)
    unknown = fitted(from_frames(pd.DataFrame({"job": [np.nan], "pay": [np.nan]})))
    assert result.x[1, 1] == unknown.x[0, 1]
    table = pd.DataFrame({"job": [np.nan], "pay": [9.5]})
    assert to_frame(fitted(from_frames(table)), table)["job"].tolist() == ["vet"]


def test_batch_is_fitted_as_one_graph():
    graphs = [sample_population(100, seed) for seed in range(4)]
    for graph, ids in zip(graphs, torch.arange(400).split(100), strict=True):
        graph.n_id = ids
    batch = Batch.from_data_list(graphs)
    merged = Data(x=batch.x, edge_index=batch.edge_index, sens=batch.sens, n_id=batch.n_id)
    merged.categorical = graphs[0].categorical
    fitted = NeighborMean(epsilon=0).fit(batch)
    assert repr(fitted) == repr(NeighborMean(epsilon=0).fit(merged))
    result = fitted(batch)
    for index, graph in enumerate(graphs):
        assert torch.equal(result[index].x, fitted(graph).x)
        assert torch.equal(result[index].missing_mask, graph.x.isnan())


def test_each_node_type_is_fitted_separately():
    def make_hetero_graph(seed):
        users = sample_population(seed=seed)
        items = make_random_graph(seed=seed)
        data = HeteroData({"user": {"x": users.x, "sens": users.sens}, "item": {"x": items.x}})
        data["user"].categorical = users.categorical
        data["user", "knows", "user"].edge_index = users.edge_index
        data["item", "like", "item"].edge_index = items.edge_index
        return data, users, items

    train_data, users, items = make_hetero_graph(0)
    new_data, new_users, new_items = make_hetero_graph(1)
    fitted = NeighborMean(epsilon=0).fit(train_data)
    assert torch.equal(fitted(new_data)["user"].x, NeighborMean(epsilon=0).fit(users)(new_users).x)
    assert torch.equal(fitted(new_data)["item"].x, NeighborMean().fit(items)(new_items).x)
    assert torch.equal(
        fitted(new_data.node_type_subgraph(["item"]))["item"].x, fitted(new_data)["item"].x
    )
    with pytest.raises(ValueError, match=r"node types 'user', 'item'.*got a Data"):
        fitted(new_users)


@pytest.mark.filterwarnings("ignore:.*(NeighborSampler|fork|worker processes)")
@pytest.mark.parametrize("make", [FeaturePropagation, TreePropagation])
@pytest.mark.slow
def test_fitted_transform_works_in_neighbor_loader_workers(make):
    pytest.importorskip("torch_sparse")
    new_data = sample_population(100, seed=1)
    new_data.n_id = torch.arange(100)  # The loader would add it, and it breaks ties.
    fitted = make(epsilon=0).fit(sample_population())
    pipeline = T.Compose([fitted, T.AddSelfLoops()])
    options = {"batch_size": 20, "subgraph_type": "induced", "num_workers": 2}
    loader = NeighborLoader(new_data, [-1] * 6, transform=pipeline, **options)
    x = torch.cat([batch.x[: batch.batch_size] for batch in loader])
    assert ((x - fitted(new_data).x).abs() > 0.01).sum() <= 2


@pytest.mark.parametrize("make", [FeaturePropagation, TreePropagation])
def test_threads_and_pickled_copies_give_identical_results(make, device):
    if device.type == "cuda" and not torch.cuda.is_available():
        pytest.skip("the simulated GPU supports one thread")
    fitted = make(epsilon=0).fit(sample_population().to(device))
    graphs = [sample_population(size, seed=size).to(device) for size in (10, 50, 300, 3000) * 2]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(fitted, graphs))
    unpickled = pickle.loads(pickle.dumps(fitted))
    assert repr(unpickled) == repr(fitted)
    assert all(
        torch.equal(result.x, unpickled(graph).x)
        for result, graph in zip(results, graphs, strict=True)
    )


@every_fittable_imputer
def test_repr_depends_on_the_state_and_calls_mutate_nothing(make):
    imputer = make(epsilon=0)
    data = sample_population()
    input_fingerprint = compute_fingerprint([imputer, data])
    fitted = imputer.fit(data)
    assert compute_fingerprint([imputer, data]) == input_fingerprint
    identity = repr(fitted), compute_fingerprint(fitted)
    fitted(data)
    assert identity == (repr(imputer.fit(data)), compute_fingerprint(fitted))
    assert compute_fingerprint([imputer, data]) == input_fingerprint
    data.x[data.x[:, 0].nan_to_num().argmax(), 0] += 0.01
    assert repr(imputer.fit(data)) != identity[0]


@pytest.mark.parametrize("projection", ["match", "once"])
@pytest.mark.parametrize("make", [FeaturePropagation, RegressionPropagation])
def test_gradients_are_those_of_the_unconstrained_estimates(make, projection):
    with torch.inference_mode():
        fitted = [
            make(epsilon=epsilon, projection=projection).fit(sample_population())
            for epsilon in (None, 0)
        ]
        fitted[1](sample_population(10))
    new_data = sample_population(100, seed=1)
    new_data.x.requires_grad_()
    unconstrained, fair = (
        torch.autograd.grad(transform(new_data).x[:, NUMERIC_COLUMNS].sum(), new_data.x)[0]
        for transform in fitted
    )
    assert unconstrained.max() > 1
    assert_close(unconstrained, fair)


def test_custom_imputer_reuses_what_it_learned():
    class Median(Imputer):
        uses_graph = False

        def solve(self, problem):
            values = problem.x.masked_fill(problem.missing, nan)
            return Estimate.filling(problem, problem.learn("mean", lambda: values.nanmedian(0)[0]))

    fitted = Median().fit(Data(x=torch.tensor([[1.0], [2], [9]])))
    assert fitted(Data(x=torch.tensor([[nan], [50]]))).x.tolist() == [[2], [50]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_numba_and_cuda_quantile_maps_match_torch(dtype, device):
    """One column is exempt, and the new values lie beyond both ends of the knots."""
    epsilon = {1: torch.inf, ...: 0}
    new_data = sample_population(2000, seed=1, groups=3, dtype=dtype)
    new_data.x[:, 0] *= 3
    fitted = NeighborMean(epsilon=epsilon, unknown_group=2).fit(sample_population(2000, groups=3))
    with force_backend("torch"):
        expected = fitted(new_data).x
    with force_backend("numba"):
        actual = fitted(new_data.to(device)).x.cpu()
    assert_close(actual, expected)


@pytest.mark.parametrize("make", [RegressionPropagation, TreePropagation])
def test_category_that_was_complete_is_predicted_from_other_columns(make):
    """The indicators of a complete feature must not be learned from each other."""
    values = torch.randn(1200, generator=torch.Generator().manual_seed(0))
    x = torch.stack([(values > 0.5).float(), values], 1)
    fitted = make().fit(MarkCategorical([0])(Data(x=x[:600])))
    new_x = x[600:].index_fill(1, torch.tensor(0), nan)
    filled = fitted(MarkCategorical([0])(Data(x=new_x))).x
    assert (filled == x[600:])[:, 0].float().mean() > 0.9
