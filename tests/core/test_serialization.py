"""Saving and loading a fitted transform."""

import os

import pytest
import torch

from pyg_fair_impute import (
    ConfidencePropagation,
    Estimate,
    FairQuantiles,
    FeaturePropagation,
    Imputer,
    RegressionPropagation,
    TreePropagation,
    load,
)
from tests.support.graphs import make_random_graph
from tests.support.population import every_fittable_imputer, sample_population


@pytest.fixture
def saved_path(tmp_path):
    FeaturePropagation(epsilon=0).fit(sample_population()).save(tmp_path / "imputer.pt")
    return tmp_path / "imputer.pt"


@every_fittable_imputer
def test_loaded_transform_gives_identical_results(make, tmp_path, device):
    fitted = make(epsilon={0: 0.1, ...: "observed"}).fit(sample_population().to(device))
    if make is TreePropagation:
        with pytest.raises(ValueError, match=r"trees of scikit-learn.*pickle"):
            fitted.save(tmp_path / "f")
        assert not os.listdir(tmp_path)
        return
    fitted.save(tmp_path / "f")
    assert torch.load(tmp_path / "f", weights_only=True)["version"] == 2
    loaded = load(str(tmp_path / "f"))
    new_data = sample_population(seed=1).to(device)
    assert repr(loaded) == repr(fitted)
    assert torch.equal(loaded(new_data).x, fitted(new_data).x)


def test_saving_tree_propagation_raises_even_when_no_tree_was_fitted(tmp_path):
    with pytest.raises(ValueError, match="pickle"):
        TreePropagation().fit(make_random_graph(20)).save(tmp_path / "f")


@pytest.mark.parametrize(
    "transform", [FairQuantiles(), RegressionPropagation(epsilon=1), ConfidencePropagation()]
)
def test_file_size_is_independent_of_the_node_count(transform, tmp_path):
    sizes = []
    for num_nodes in 300, 30_000:
        transform.fit(sample_population(num_nodes, rates=(0, 0))).save(tmp_path / "f")
        sizes.append((tmp_path / "f").stat().st_size)
    assert sizes[1] < sizes[0] + 1000


def test_truncated_file_raises(saved_path):
    content = saved_path.read_bytes()
    for size in 0, 1, 100, len(content) // 2, len(content) - 1:
        saved_path.write_bytes(content[:size])
        with pytest.raises(ValueError, match="cut off"):
            load(saved_path)


def test_corrupted_value_raises(saved_path):
    stored = torch.load(saved_path)
    stored["content"][2][None]["mean"][0, 0] += 1e-9
    torch.save(stored, saved_path)
    with pytest.raises(ValueError, match="damaged"):
        load(saved_path)


def test_newer_foreign_and_missing_files_raise(saved_path):
    torch.save(torch.load(saved_path) | {"version": 3}, saved_path)
    with pytest.raises(ValueError, match="newer release"):
        load(saved_path)
    for content in torch.ones(3), sample_population():
        torch.save(content, saved_path)
        with pytest.raises(ValueError, match=r"not a file that Fitted\.save wrote"):
            load(saved_path)
    with pytest.raises(FileNotFoundError):
        load(saved_path.with_name("absent"))


def test_failed_save_preserves_the_previous_file(saved_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError("No space left on device")

    previous_content = saved_path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        FeaturePropagation().fit(sample_population()).save(saved_path)
    assert saved_path.read_bytes() == previous_content
    assert os.listdir(saved_path.parent) == [saved_path.name]


def test_custom_imputer_loads_only_if_its_class_is_defined(saved_path):
    class Constant(Imputer):
        value: float = 0.0

        def solve(self, problem):
            return Estimate.filling(problem, self.value)

    data = make_random_graph()
    Constant(value=7).fit(data).save(saved_path)
    assert torch.equal(load(saved_path)(data).x, data.x.nan_to_num(7))
    Constant.__name__ = "Renamed"
    with pytest.raises(ValueError, match="define or import"):
        load(saved_path)
