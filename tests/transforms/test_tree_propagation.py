import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Batch, Data

from benchmarks import workloads
from pyg_fair_impute import (
    GlobalMean,
    MaskFeatures,
    NeighborMean,
    RegressionPropagation,
    TreePropagation,
    from_frames,
)


def compute_error(imputer, complete):
    data = MaskFeatures(0.2, seed=0)(complete)
    return (
        ((imputer(data).x - complete.x) / complete.x.std(0))[data.missing_mask]
        .square()
        .mean()
        .sqrt()
    )


def make_nonlinear_table(row_count, seed=0):
    first, second = torch.randn(2, row_count, generator=torch.Generator().manual_seed(seed))
    return Data(x=torch.stack([first, second, first.abs(), first * second, second.cos()], 1))


def test_trees_beat_regression_on_nonlinear_columns():
    assert compute_error(TreePropagation(), make_nonlinear_table(3000)) < 0.75 * compute_error(
        RegressionPropagation(), make_nonlinear_table(3000)
    )


@pytest.mark.parametrize("row_count", [30, 100, 2000])
def test_error_on_noise_is_near_that_of_the_mean(row_count):
    complete = Data(x=torch.randn(row_count, 6, generator=torch.Generator().manual_seed(0)))
    assert compute_error(TreePropagation(), complete) < 1.04 * compute_error(GlobalMean(), complete)


@pytest.mark.slow
def test_result_is_determined_by_the_seed_and_independent_of_other_graphs():
    graphs = [
        MaskFeatures(0.2, seed=0)(make_nonlinear_table(row_count, row_count))
        for row_count in (300, 20, 200)
    ]
    graphs[2].x = 100 - graphs[2].x
    expected = TreePropagation()(graphs[0]).x
    assert torch.equal(TreePropagation()(graphs[0]).x, expected)
    assert not torch.equal(TreePropagation(seed=1)(graphs[0]).x, expected)
    batch_result = TreePropagation()(Batch.from_data_list(graphs))
    assert (batch_result[0].x - expected).abs().mean() < 0.02


@pytest.mark.slow
def test_rare_category_is_predicted_from_another_column():
    city = np.random.default_rng(0).integers(600, size=6000)
    complete = from_frames(pd.DataFrame({"city": city, "state": city % 90}).astype("category"))
    data = complete.clone()
    data.x[:1000, 1] = torch.nan
    assert (TreePropagation()(data).x == complete.x)[:1000, 1].float().mean() > 0.98


@pytest.mark.slow
def test_trees_beat_a_majority_vote_in_every_campus_column():
    complete = workloads.build_campus(4000, 300)
    data = MaskFeatures(0.4, seed=0)(complete)
    tree_correct_counts, vote_correct_counts = (
        (make()(data).x == complete.x).sum(0) for make in (TreePropagation, NeighborMean)
    )
    assert (tree_correct_counts > vote_correct_counts).all()


def test_wide_table_is_predicted_from_its_most_correlated_columns():
    x = torch.randn(600, 80, generator=torch.Generator().manual_seed(0))
    x[:, 0] = x[:, 70].clamp(min=0)
    data = Data(x=x.clone())
    data.x[:100, 0] = torch.nan
    assert (TreePropagation()(data).x - x)[:100, 0].abs().mean() < 0.1
