import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm
from sklearn.ensemble import HistGradientBoostingClassifier
from torch_geometric.data import Batch, Data

from pyg_fair_impute import FairQuantiles, from_frames
from pyg_fair_impute.metrics import group_leakage


def make_gaussians(*means, size=4000):
    sens = torch.arange(size) % len(means)
    noise = torch.randn(size, generator=torch.Generator().manual_seed(0))
    return Data(x=torch.tensor(means)[sens] + noise, sens=sens)


@pytest.mark.parametrize("distance", [0.0, 1.0, 3.0])
def test_two_gaussians_give_the_theoretical_auc(distance, device):
    auc = group_leakage(make_gaussians(0.0, distance).to(device))
    assert auc >= 0.5
    assert auc == pytest.approx(norm.cdf(distance / 2**0.5), abs=0.04)


def test_detects_a_group_that_is_the_xor_of_two_columns():
    bits = torch.randint(2, (600, 2), generator=torch.Generator().manual_seed(0))
    assert group_leakage(Data(x=bits.float(), sens=bits.sum(1) % 2)) == 1


def test_returns_the_maximum_over_groups_and_graphs():
    inseparable = make_gaussians(0.0, 0.0, size=600)
    separable = make_gaussians(0.0, 0.0, 9.0, size=600)
    assert group_leakage(separable) > 0.99
    assert group_leakage(separable, unknown_group=2) < 0.6
    assert group_leakage(separable, mask=separable.sens < 2) < 0.6
    assert group_leakage(Batch.from_data_list([inseparable, separable])) == group_leakage(separable)


def test_small_group_is_detected_or_raises():
    sens = torch.arange(30) < 4
    assert group_leakage(Data(x=sens.float(), sens=sens)) == 1
    with pytest.raises(ValueError, match="undefined for group True"):
        group_leakage(Data(x=sens[1:].float(), sens=sens[1:]))


def test_one_group_or_missing_values_raise():
    with pytest.raises(ValueError, match="fewer than two"):
        group_leakage(make_gaussians(0.0))
    with pytest.raises(ValueError, match="run an imputer first"):
        group_leakage(make_gaussians(0.0, torch.nan))


def make_table(sens, **columns):
    text_columns = {name: [f"c{code}" for code in codes] for name, codes in columns.items()}
    return from_frames(pd.DataFrame({"sens": sens, **text_columns}), sens="sens")


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [5, 30])
@pytest.mark.parametrize("group_count", [2, 3])
def test_small_group_is_detected_among_noise_columns(group_size, group_count):
    rng = np.random.default_rng(0)
    sens = rng.integers(1, group_count, 200_000 if group_count == 2 else 3000)
    sens[-group_size:] = 0
    x = rng.normal(size=(len(sens), 4))
    x[-group_size:, 2] += 12
    assert group_leakage(Data(x=torch.from_numpy(x), sens=torch.from_numpy(sens))) > 0.95


def test_small_group_is_detected_by_its_category():
    rng = np.random.default_rng(0)
    sens = np.arange(5000) >= 6
    assert group_leakage(make_table(sens, job=rng.integers(1, 5, 5000) * sens)) == 1


@pytest.mark.parametrize(("category_count", "rows_per_category"), [(60, 12), (1500, 8), (600, 90)])
def test_column_with_many_categories_gives_the_auc_of_its_mapping(
    category_count, rows_per_category
):
    rng = np.random.default_rng(0)
    codes = np.arange(category_count).repeat(rows_per_category)
    determined = (rng.random(category_count) < 0.4)[codes]
    assert group_leakage(make_table(determined, postcode=codes)) > 0.97
    assert group_leakage(make_table(rng.permutation(determined), postcode=codes)) < 0.57


def test_detects_a_group_that_is_the_xor_of_two_categorical_columns():
    first, second = np.random.default_rng(0).integers(4, size=(2, 2000))
    assert group_leakage(make_table((first + second) % 2, first=first, second=second)) > 0.99


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_noise_is_at_chance_before_and_after_matching(seed):
    x = torch.rand(600, 40, generator=torch.Generator().manual_seed(seed))
    noise = Data(x=x, sens=torch.arange(600) % 3 == 0)
    # Three standard errors for 200 nodes.
    assert 0.5 <= group_leakage(noise, seed) < 0.59
    # Equal marginals make each fold the complement of the other, so the raw AUC is below chance.
    assert group_leakage(FairQuantiles()(noise), seed) == 0.5


def test_seed_of_any_size_selects_the_folds_reproducibly():
    data = make_gaussians(0.0, 1.0, size=300)
    seeds = 7, 7 + 2**32, 7 + 2**64
    aucs = [group_leakage(data, seed) for seed in seeds]
    assert len(set(aucs)) == len(seeds)
    assert group_leakage(data, seeds[-1]) == aucs[-1]


def test_result_does_not_depend_on_the_order_of_two_labels():
    data = make_gaussians(0.0, 1.0, size=300)
    assert group_leakage(Data(x=data.x, sens=1 - data.sens)) == group_leakage(data)


@pytest.mark.slow
def test_large_graph_is_subsampled_without_bias(monkeypatch):
    fit, row_counts = HistGradientBoostingClassifier.fit, []

    def record_fit(classifier, x, y):
        row_counts.append(len(x))
        return fit(classifier, x, y)

    monkeypatch.setattr(HistGradientBoostingClassifier, "fit", record_fit)
    data = make_gaussians(0.0, 1.0, size=1_000_000)
    # Sorted rows would bias a sample that is not random.
    order = data.x.argsort()
    auc = group_leakage(Data(x=data.x[order], sens=data.sens[order]))
    assert auc == pytest.approx(norm.cdf(2**-0.5), abs=0.01)
    assert sum(row_counts) <= 60_000
