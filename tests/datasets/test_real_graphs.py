import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import minmax_scale
from torch_geometric.utils import coalesce, contains_self_loops, is_undirected

from pyg_fair_impute.datasets import Bail, CreditDefaulter, GermanCredit, Recidivism


@pytest.fixture
def root(data_root, tmp_path):
    """Return a directory with the raw tables and no cache, so that the graphs are built."""
    for name in ("german", "bail", "credit"):
        shutil.copytree(data_root / name / "raw", tmp_path / name / "raw")
    return tmp_path


@pytest.mark.parametrize(
    ("dataset_class", "shape", "num_edges", "label_query", "group_query", "num_excluded_columns"),
    [
        (GermanCredit, (1000, 26), 21_742, "GoodCustomer == 1", "Gender == 'Female'", 4),
        (Recidivism, (18_876, 17), 311_870, "RECID == 1", "WHITE == 1", 2),
        (CreditDefaulter, (30_000, 12), 1_635_712, "NoDefaultNextMonth == 1", "Age == 1", 3),
    ],
)
@pytest.mark.slow
def test_graph_matches_the_raw_table(
    root, dataset_class, shape, num_edges, label_query, group_query, num_excluded_columns
):
    dataset = dataset_class(root)
    data = dataset[0]
    table = pd.read_csv(dataset.raw_paths[0])
    assert (len(dataset), dataset.num_classes) == (1, 2)
    assert (data.x.shape, data.x.dtype) == (shape, torch.float32)
    assert len(set(table) - set(data.feature_names)) == num_excluded_columns
    np.testing.assert_allclose(data.x, minmax_scale(table[list(data.feature_names)]), atol=1e-6)
    assert data.y.tolist() == table.eval(label_query).tolist()
    assert data.sens.tolist() == table.eval(group_query).tolist()

    assert (data.edge_index.shape, data.edge_index.dtype) == ((2, 2 * num_edges), torch.int64)
    assert torch.equal(coalesce(data.edge_index), data.edge_index)
    assert is_undirected(data.edge_index)
    assert not contains_self_loops(data.edge_index)

    masks = torch.stack([data.train_mask, data.val_mask, data.test_mask])
    assert (masks.sum(0) == 1).all()
    for label in (0, 1):
        expected_sizes = torch.tensor([0.5, 0.25, 0.25]) * (data.y == label).sum()
        assert ((masks[:, data.y == label].sum(1) - expected_sizes).abs() < 1).all()


def test_german_edges_match_the_published_edge_list(root, data_root):
    published = GermanCredit(root, edges=data_root / "german" / "german_edges.txt")[0]
    assert torch.equal(GermanCredit(root)[0].edge_index, published.edge_index)


def test_normalize_and_include_sens_change_only_x(root):
    default = GermanCredit(root)[0]
    data = GermanCredit(root, normalize=False, include_sens=True)[0]
    assert data.x.shape == (1000, 27)
    assert data.x[:2, data.feature_names.index("LoanAmount")].tolist() == [1169, 5951]
    assert torch.equal(
        data.x[:, data.feature_names.index(GermanCredit.sens_name)].long(), data.sens
    )
    assert torch.equal(data.edge_index, default.edge_index)
    assert torch.equal(data.train_mask, default.train_mask)


def test_time_column_leaks_the_recidivism_label(data_root):
    data = Bail(data_root)[0]
    matches_label = (data.x[:, data.feature_names.index("TIME")] > 0) == data.y
    assert matches_label.float().mean() == pytest.approx(0.994, abs=5e-4)
