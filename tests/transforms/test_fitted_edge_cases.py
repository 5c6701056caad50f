"""Degenerate training input, and input that differs between training and new nodes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch_geometric.data import Data

from pyg_fair_impute import FairQuantiles, FeaturePropagation, GlobalMean, MarkCategorical
from tests.support.graphs import make_random_graph, nan
from tests.support.imputers import changes_known_entries
from tests.support.population import (
    FITTABLE_IMPUTERS,
    ONE_HOT_COLUMNS,
    every_fittable_imputer,
    sample_population,
)

ENTRIES = st.sampled_from([nan, nan, 0, 1, 2, -0.0, 0.5, 1e6])


@st.composite
def tiny_graphs(draw):
    node_count = draw(st.integers(1, 8))

    def draw_matrix(entries, rows, columns):
        values = draw(st.lists(entries, min_size=rows * columns, max_size=rows * columns))
        return torch.tensor(values).view(rows, columns)

    edges = draw_matrix(st.integers(0, node_count - 1), 2, draw(st.integers(0, 8))).long()
    sens = draw_matrix(st.integers(0, 2), node_count, 1)[:, 0]
    return Data(x=draw_matrix(ENTRIES, node_count, 3).float(), edge_index=edges, sens=sens)


@every_fittable_imputer
@given(train_data=tiny_graphs(), new_data=tiny_graphs(), marked=st.booleans())
def test_any_new_graph_is_filled_and_known_entries_are_unchanged(
    make, train_data, new_data, marked
):
    imputer = make(epsilon=0, infeasible="closest", fill_value=3, unknown_group=2)
    fitted = imputer.fit(MarkCategorical([1])(train_data) if marked else train_data)
    new_data.sens = new_data.sens.where(torch.isin(new_data.sens, train_data.sens), 2)
    x = fitted(new_data).x
    known = ~new_data.x.isnan()
    assert x.isfinite().all()
    if not changes_known_entries(imputer):
        assert torch.equal(x[known], new_data.x[known])


@every_fittable_imputer
@pytest.mark.parametrize("dtypes", [(torch.float64, torch.float32), (torch.float32, torch.float64)])
def test_new_data_may_have_a_different_dtype(make, dtypes):
    fitted = make(epsilon=0).fit(sample_population(dtype=dtypes[0]))
    same_dtype_x, other_dtype_x = (
        fitted(sample_population(100, seed=1, dtype=dtype)).x for dtype in dtypes
    )
    assert other_dtype_x.dtype == dtypes[1]
    assert ((same_dtype_x - other_dtype_x).abs() > 0.01).sum() <= 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_one_dimensional_x_with_missing_mask_meets_epsilon(dtype):
    sens = torch.arange(600) % 2
    missing = torch.arange(600) % 6 < 4
    data = Data(x=(torch.arange(600) % 5 + sens).to(dtype), sens=sens, missing_mask=missing)
    x = GlobalMean(epsilon=0).fit(data)(data).x
    assert (x.shape, x.is_floating_point()) == ((600,), True)
    assert abs(x[sens == 0].float().mean() - x[sens == 1].float().mean()) < 0.02


@pytest.mark.parametrize("name", ["propagation", "confidence", "regression"])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_result_is_equivariant_to_scaling_x_and_edge_weights(name, scale):
    train_data, new_data = (
        make_random_graph(200, weighted=True, seed=seed, dtype=torch.float64) for seed in (0, 1)
    )
    imputer = FITTABLE_IMPUTERS[name](epsilon=0, projection="once")
    expected = imputer.fit(train_data)(new_data).x
    train_data.x, new_data.x, new_data.edge_weight = (
        train_data.x * scale,
        new_data.x * scale,
        new_data.edge_weight * scale,
    )
    assert_close(imputer.fit(train_data)(new_data).x / scale, expected, rtol=0, atol=1e-2)


def test_partly_known_one_hot_block_and_unseen_category_stay_valid():
    train_data, new_data = sample_population(), sample_population(seed=1)
    train_data.x[train_data.x[:, 6] == 1, ONE_HOT_COLUMNS] = nan
    fitted = FeaturePropagation(epsilon=0).fit(train_data)
    new_data.x[:300, ONE_HOT_COLUMNS] = torch.tensor(
        [[0, nan, nan], [0, 0, nan], [0, 0, 1]]
    ).repeat(100, 1)
    expected = torch.tensor([[0.0, 1, 0], [0, 0, 1], [0, 0, 1]]).repeat(100, 1)
    assert torch.equal(fitted(new_data).x[:300, ONE_HOT_COLUMNS], expected)


def test_heavy_tailed_column_keeps_its_mean_and_order():
    generator = torch.Generator().manual_seed(0)
    sens = torch.arange(50_000) % 2
    data = Data(x=(2 * torch.randn(50_000, generator=generator) + sens).exp(), sens=sens)
    x = FairQuantiles().fit(data)(data).x
    for group in 0, 1:
        sorted_group_x = x[sens == group][data.x[sens == group].argsort()]
        assert (
            abs(sorted_group_x.mean() - data.x.mean())
            < sorted_group_x.std() / len(sorted_group_x) ** 0.5 / 2
        )
        assert (sorted_group_x.diff() >= 0).all()
