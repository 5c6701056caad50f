"""The contract of every imputer for categorical columns."""

import io
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.loader import NeighborLoader

from pyg_fair_impute import (
    FairProjection,
    FairQuantiles,
    FeaturePropagation,
    GlobalMean,
    InfeasibleError,
    MarkCategorical,
    MaskFeatures,
    NeighborMean,
    OneHot,
    RegressionPropagation,
    audit,
    distributed,
    metrics,
    theory,
)
from pyg_fair_impute.evaluation import evaluate
from tests.support import oracles
from tests.support.graphs import make_random_graph, nan
from tests.support.imputers import changes_known_entries, every_imputer
from tests.support.modes import every_mode

DORM_CODES = torch.tensor([101.0, 340, 7, 5000, 12])
MARK_CATEGORICAL = MarkCategorical([1, range(2, 6)])


def make_campus_graph(size=240, groups=2, seed=0):
    """Return a graph with a numeric column, a dorm code, and a group-dependent one-hot major."""
    rng = np.random.default_rng(seed)
    sens = np.arange(size) % groups
    dorm = rng.integers(5, size=size)
    major = np.where(rng.random(size) < 0.25, sens % 4, rng.integers(4, size=size))
    pairs = rng.integers(size, size=(2, 30 * size))
    keep_mask = (dorm[pairs[0]] == dorm[pairs[1]]) | (rng.random(30 * size) < 0.02)
    numeric_column = torch.tensor(rng.normal(size=size) + major).float()
    x = torch.column_stack([numeric_column, DORM_CODES[dorm], torch.eye(4)[major]])
    return MARK_CATEGORICAL(
        Data(x=x, edge_index=torch.tensor(pairs[:, keep_mask]), sens=torch.tensor(sens))
    )


def mask_features(data, rate=0.5):
    return MaskFeatures(rate, seed=0)(data)


def compute_frequency_gap(labels, sens):
    frequencies = pd.crosstab(np.asarray(sens.cpu()), np.asarray(labels.cpu()), normalize="index")
    return (frequencies.max() - frequencies.min()).max()


def compute_category_gaps(data):
    """Return the largest gap in category frequency for the dorm, and for the major."""
    x = data.x.detach()
    return compute_frequency_gap(x[:, 1], data.sens), compute_frequency_gap(
        x[:, 2:].argmax(1), data.sens
    )


def assert_valid_categories(result, data):
    x = result.x.cpu()
    input_x = data.x.cpu()
    assert torch.isin(x[:, 1], DORM_CODES).all()
    assert ((x[:, 2:] == 0) | (x[:, 2:] == 1)).all()
    assert (x[:, 2:].sum(1) == 1).all()
    known = ~input_x[:, 1:].isnan()
    assert torch.equal(x[:, 1:][known], input_x[:, 1:][known])


@every_imputer
@pytest.mark.parametrize(("epsilon", "groups"), [(None, 2), (0, 2), (0.05, 3)])
@pytest.mark.slow
def test_imputed_values_are_categories_and_meet_epsilon(make, epsilon, groups, device):
    data = mask_features(make_campus_graph(groups=groups)).to(device)
    result = make(epsilon=epsilon, max_shift=np.inf)(data)
    assert_valid_categories(result, data)
    assert torch.equal(result.missing_mask, data.x.isnan())
    if epsilon is not None:
        assert max(compute_category_gaps(result)) <= epsilon + 2 * groups / 240
        assert oracles.compute_risk(result.x, data.sens)[0] <= epsilon + 1e-5
    elif not make().mixes_columns:
        numeric_only = make()(Data(x=data.x[:, :1], edge_index=data.edge_index)).x
        torch.testing.assert_close(result.x[:, :1], numeric_only, rtol=0, atol=0.02)
        known = ~data.x[:, 0].isnan()
        assert torch.equal(numeric_only[known, 0], data.x[known, 0]) != changes_known_entries(
            make()
        )


@pytest.mark.parametrize(
    ("make", "exact"),
    [(NeighborMean, oracles.impute_neighbor_mean), (FeaturePropagation, oracles.solve_fixed_point)],
)
@pytest.mark.parametrize("category_count", [3, 70])
def test_without_epsilon_the_most_likely_category_is_imputed(
    make, exact, category_count, backend, monkeypatch
):
    monkeypatch.setattr("pyg_fair_impute.methods.indicators._BLOCK_ENTRIES", 1)
    data = make_random_graph(200, weighted=True)
    codes = torch.arange(200) % category_count
    missing = data.x[:, :1].isnan()
    data.x = torch.eye(category_count)[codes].masked_fill(missing, nan)
    scores = exact(data)
    data.x = codes[:, None].float().masked_fill(missing, nan)
    imputed_codes = make()(MarkCategorical([0])(data.to(backend))).x.long().cpu()
    assert (scores.gather(1, imputed_codes)[:, 0] >= scores.amax(1) - 2e-3).all()


@every_imputer
def test_batch_matches_single_graphs(make):
    graphs = [
        mask_features(make_campus_graph(size, groups, size))
        for size, groups in [(40, 2), (90, 9), (30, 2)]
    ]
    graphs[0].x[:, 1] += 1000
    imputer = make(epsilon="observed", infeasible="closest")
    batch_result = imputer(Batch.from_data_list(graphs))
    for i, graph in enumerate(graphs):
        assert torch.isin(batch_result[i].x[:, 1], graph.x[:, 1]).all()
        # The solver's error may flip a near tie.
        assert (batch_result[i].x[:, 1:] == imputer(graph).x[:, 1:]).all(1).float().mean() >= 0.9


@every_mode
def test_global_mean_gives_every_group_the_known_frequencies_where_epsilon_does_not_bind(run):
    data = mask_features(make_campus_graph(6000))
    x, missing = run(GlobalMean(epsilon="observed"), data).x[:, 2:], data.missing_mask[:, 2]
    known_frequencies = x[~missing].mean(0)
    torch.testing.assert_close(x[missing].mean(0), known_frequencies, rtol=0, atol=0.015)
    for group in 0, 1:
        # The standard error is 0.012, and a group's own known frequencies differ by 0.13.
        frequencies = x[missing & (data.sens == group)].mean(0)
        torch.testing.assert_close(frequencies, known_frequencies, rtol=0, atol=0.04)


@every_mode
def test_inactive_epsilon_changes_few_categories(run):
    complete = make_campus_graph(2000)
    unconstrained, fair = (
        run(FeaturePropagation(epsilon=epsilon), mask_features(complete)).x[:, 1]
        for epsilon in (None, 1)
    )
    assert (unconstrained == complete.x[:, 1]).float().mean() > 0.97
    assert (unconstrained == fair).float().mean() > 0.99


def test_observed_epsilon_and_std_unit_apply_to_category_frequencies():
    data = mask_features(make_campus_graph(1000))
    observed_gap = oracles.compute_observed_epsilon(data.x[:, 2:], data.sens, test_count=4).max()
    assert compute_category_gaps(NeighborMean(epsilon="observed")(data))[1] <= observed_gap
    assert (
        0.1 - 8 / 1000
        <= compute_category_gaps(NeighborMean(epsilon=0.1, epsilon_unit="std")(data))[1]
        <= 0.1
    )


@pytest.mark.parametrize("rate", [0, 0.05])
def test_infeasible_epsilon_raises_with_a_feasible_one(rate):
    data = mask_features(make_campus_graph(1000), rate)
    requested_epsilon = [np.inf, np.inf, 0.01, *[np.inf] * 3]
    with pytest.raises(InfeasibleError, match="too few" if rate else "nothing is") as exc_info:
        GlobalMean(epsilon=requested_epsilon)(data)
    assert exc_info.value.columns == [2, 3, 4, 5]
    result = GlobalMean(epsilon=exc_info.value.feasible_epsilon)(data)
    assert compute_category_gaps(result)[1] == pytest.approx(
        exc_info.value.min_epsilon[0], abs=0.004
    )


@pytest.mark.parametrize("epsilon", [None, 0.0, 0.1])
@pytest.mark.parametrize("rate", [0.15, 0.7])
def test_partly_missing_block_keeps_its_known_zeros(epsilon, rate):
    complete = make_campus_graph(800)
    data = MARK_CATEGORICAL(
        mask_features(Data(x=complete.x, edge_index=complete.edge_index, sens=complete.sens), rate)
    )
    imputer = FeaturePropagation(epsilon=epsilon)
    try:
        result = imputer(data)
    except InfeasibleError as error:
        assert rate == 0.15
        result = imputer.with_options(epsilon=error.feasible_epsilon)(data)
        epsilon = error.feasible_epsilon[2]
    assert_valid_categories(result, data)
    assert epsilon is None or compute_category_gaps(result)[1] <= epsilon + 4 / 800


@pytest.mark.parametrize("marked", [False, True])
def test_matching_and_quantiles_keep_a_block_valid(marked, device):
    complete = make_campus_graph(600).to(device)
    data = mask_features(make_campus_graph(600)).to(device)
    if not marked:
        del complete.categorical, data.categorical
    for result in FeaturePropagation(epsilon=0)(data), FairQuantiles()(complete):
        block = result.x[:, 2:]
        assert ((block == 1).sum(1) == 1).all()
        assert ((block == 0).sum(1) == 3).all()
        assert compute_category_gaps(result)[1] <= 4 / 600
    # Only the surplus of each group's categories has to change.
    counts = pd.crosstab(complete.sens.cpu().numpy(), complete.x[:, 2:].argmax(1).cpu().numpy())
    assert (block != complete.x[:, 2:]).any(1).sum() <= counts.diff().abs().sum().sum() / 2 + 4


def test_fair_projection_turns_averaged_columns_into_categories():
    data = mask_features(make_campus_graph())
    del data.categorical
    averaged = MARK_CATEGORICAL(NeighborMean()(data))
    for epsilon in None, 0:
        assert_valid_categories(FairProjection(epsilon)(averaged), data)
    assert (
        max(
            compute_category_gaps(
                FairProjection(0, entries="all")(MARK_CATEGORICAL(make_campus_graph()))
            )
        )
        <= 4 / 240
    )


def test_column_with_no_known_category_requires_fill_value():
    data = make_campus_graph()
    data.x[:, 1:] = nan
    with pytest.raises(ValueError, match="no known value"):
        GlobalMean()(data)
    x = FeaturePropagation(fill_value=[0, 7, 0, 0, 1, 0])(data).x
    assert (x[:, 1:] == torch.tensor([7, 0, 0, 1, 0])).all()


def test_regression_learns_a_block_from_the_other_columns_and_not_from_itself():
    z = torch.rand(3000, generator=torch.Generator().manual_seed(0))
    x = torch.column_stack([z, torch.eye(3)[(3 * z).long()]])
    x[:600, 1:] = nan
    for data in Data(x=x), MarkCategorical([range(1, 4)])(Data(x=x)):
        imputed_codes = RegressionPropagation()(data).x[:600, 1:].argmax(1)
        assert (imputed_codes == (3 * z[:600]).long()).float().mean() > 0.85


def test_memory_does_not_grow_with_nodes_times_categories(monkeypatch):
    monkeypatch.setattr("pyg_fair_impute.methods.indicators._BLOCK_ENTRIES", 1)
    node_count, category_count = 6000, 1500
    widths = []

    class WidthRecorder(GlobalMean):
        def solve(self, problem):
            widths.append(problem.x.size(1))
            return super().solve(problem)

    data = Data(
        x=(torch.arange(node_count) % category_count).float(),
        sens=torch.arange(node_count) // category_count % 2,
    )
    data = mask_features(MarkCategorical([0])(data))
    tracemalloc.start()
    WidthRecorder(epsilon=0)(data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(widths) <= 32
    assert peak < node_count * category_count


def test_gradients_reach_the_numeric_columns():
    data = mask_features(make_campus_graph())
    data.x.requires_grad_()
    RegressionPropagation(epsilon=0.1)(data).x.square().sum().backward()
    assert data.x.grad.isfinite().all()
    assert data.x.grad[:, 0].any()


def test_categorical_mark_survives_saving_subgraphs_and_batching():
    data = mask_features(make_campus_graph())
    file = io.BytesIO()
    torch.save(data.to_dict(), file)
    file.seek(0)
    unmarked = Data(x=data.x, edge_index=data.edge_index)
    graphs = [
        Data.from_dict(torch.load(file, weights_only=True)),
        data.subgraph(torch.arange(100)),
        Batch.from_data_list([data, data])[1],
        MARK_CATEGORICAL(Batch.from_data_list([unmarked, unmarked]))[1],
    ]
    for graph in graphs:
        assert_valid_categories(GlobalMean()(graph), graph)
    hetero = HeteroData(user={"x": data.x}, shop={"x": torch.ones(2, 1)})
    with pytest.raises(ValueError, match="node_type="):
        MARK_CATEGORICAL(hetero)
    marked = MarkCategorical(MARK_CATEGORICAL.columns, node_type="user")(hetero)
    assert_valid_categories(GlobalMean()(marked)["user"], data)


@pytest.mark.filterwarnings("ignore:Using .NeighborSampler")
def test_categorical_mark_survives_neighbor_loader():
    pytest.importorskip("torch_sparse")
    batch = next(iter(NeighborLoader(mask_features(make_campus_graph()), [5], batch_size=30)))
    assert_valid_categories(FeaturePropagation()(batch), batch)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ([9], "no column 9"),
        (["dorm"], "no column 'dorm'"),
        ([[0, 2]], "adjacent"),
        ([3], "one mark only"),
    ],
)
def test_invalid_columns_raise(columns, message):
    with pytest.raises(ValueError, match=message):
        MarkCategorical(columns)(make_campus_graph())


@pytest.mark.parametrize(
    ("row", "message"),
    [([0, 0, 0, 0], "only zeros at node 3: put NaN"), ([1, 1, 0, 0], "other values.*node 3")],
)
def test_block_that_is_not_one_hot_raises(row, message):
    data = make_campus_graph()
    data.x[3, 2:] = torch.tensor(row)
    with pytest.raises(ValueError, match=message):
        GlobalMean()(data)


def test_stale_or_conflicting_marks_raise():
    narrower, other = make_campus_graph(), make_campus_graph()
    narrower.x = narrower.x[:, 1:]
    with pytest.raises(ValueError, match="lost columns"):
        GlobalMean()(narrower)
    with pytest.raises(ValueError, match="same 'categorical'"):
        GlobalMean()(Batch.from_data_list([other, MarkCategorical([0])(other)]))
    with pytest.raises(ValueError, match="at most 20,000 categories"):
        GlobalMean()(MarkCategorical([0])(Data(x=torch.arange(20_001.0))))
    with pytest.raises(ValueError, match="theorems are about means"):
        theory.risk_bounds(other, GlobalMean())


def test_masks_and_metrics_treat_a_block_as_one_column():
    complete = make_campus_graph(600)
    data = mask_features(complete)
    assert (data.missing_mask[:, 2:] == data.missing_mask[:, 2:3]).all()
    filled = FeaturePropagation()(data)
    dorm_gap, major_gap = compute_category_gaps(filled)
    risks = metrics.discrimination_risk(filled, per_feature=True)
    assert risks[1:].tolist() == pytest.approx([dorm_gap, *[major_gap] * 4])
    mismatch_count = (filled.x[:, 1] != complete.x[:, 1]).sum() + (filled.x != complete.x)[
        :, 2:
    ].any(1).sum()
    error = (filled.x - complete.x)[:, 0].square().sum() + mismatch_count
    expected = float(error / (complete.x[:, 0].square().sum() + 2 * 600)) ** 0.5
    assert metrics.reconstruction_error(filled, complete.x) == pytest.approx(expected, rel=1e-5)
    assert metrics.group_leakage(filled) == metrics.group_leakage(OneHot()(filled))


def test_audit_has_one_row_for_a_block(tmp_path):
    complete = make_campus_graph(1500)
    imputer = FeaturePropagation(epsilon=0.05)
    complete.feature_names = ["age", "dorm", *(f"major={name}" for name in "abcd")]
    data = mask_features(complete)
    report = audit(data, imputer)
    table = report.to_frame()
    assert sorted(table.index) == ["age", "dorm", "major"]
    for name, transform in (
        ("gap_without_epsilon", FeaturePropagation()),
        ("gap_with_epsilon", imputer),
    ):
        assert table[name][["dorm", "major"]].tolist() == pytest.approx(
            compute_category_gaps(transform(data))
        )
    assert table["category"]["major"] in ("major=a", "major=b")
    assert not table["out_of_range"].any()
    true_error = audit(data, imputer, x_true=complete.x).error_curve([0.05])["error"][0]
    assert report.error_curve([0.05])["error"][0] == pytest.approx(true_error, rel=0.1)
    report.to_csv(tmp_path / "audit.csv")
    assert "major" in str(report)


def test_stream_never_splits_a_one_hot_block():
    data = mask_features(make_campus_graph())
    imputer = NeighborMean(epsilon=0.05)
    assert torch.equal(distributed.stream(data, imputer, block_columns=3).x, imputer(data).x)


def test_one_hot_matches_pandas_get_dummies():
    data = mask_features(make_campus_graph())
    encoded = OneHot()(data)
    dummies = pd.get_dummies(data.x[:, 1].numpy(), dtype="float32").mask(
        data.x[:, 1].isnan().numpy()[:, None].repeat(5, 1)
    )
    np.testing.assert_array_equal(
        encoded.x, np.column_stack([data.x[:, 0], dummies, data.x[:, 2:]])
    )
    assert torch.equal(encoded.missing_mask, encoded.x.isnan())
    assert list(encoded.feature_names)[:3] == [0, "1=7", "1=12"]
    assert torch.equal(NeighborMean()(encoded).x, OneHot()(NeighborMean()(data)).x)


def test_evaluate_treats_codes_as_categories():
    data = make_campus_graph(600)
    data.y = torch.isin(data.x[:, 1], torch.tensor([7, 340])).long()
    split = torch.arange(600) // 200
    data.train_mask, data.val_mask, data.test_mask = (split == part for part in range(3))
    assert evaluate(data, "linear").auc > 0.99
