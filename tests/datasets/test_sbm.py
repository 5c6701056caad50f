import random

import numpy as np
import pytest
import torch
from torch_geometric.utils import coalesce, contains_self_loops, is_undirected

from pyg_fair_impute.datasets import two_group_sbm


def test_default_graph_is_balanced_and_undirected():
    data = two_group_sbm()
    assert (data.x.shape, data.x.dtype) == ((1000, 10), torch.float32)
    assert data.sens.bincount().tolist() == data.y.bincount().tolist() == [500, 500]
    assert is_undirected(data.edge_index)
    assert not contains_self_loops(data.edge_index)
    assert torch.equal(coalesce(data.edge_index), data.edge_index)
    masks = torch.stack([data.train_mask, data.val_mask, data.test_mask])
    assert masks.sum(1).tolist() == [500, 250, 250]
    assert (masks.sum(0) == 1).all()


@pytest.mark.parametrize(("intra", "inter"), [(0.1, 0.02), (0.3, 0.6), (1, 0), (0, 1)])
def test_edge_counts_match_intra_and_inter(intra, inter):
    data = two_group_sbm(400, 0.25, intra, inter)
    row, col = data.sens[data.edge_index[:, data.edge_index[0] < data.edge_index[1]]]
    pair_counts = torch.tensor([300 * 299 / 2, 300 * 100, 100 * 99 / 2])
    probabilities = torch.tensor([intra, inter, intra])
    edge_counts = (row + col).bincount(minlength=3)
    assert (
        (edge_counts - pair_counts * probabilities).abs()
        <= 4 * (pair_counts * probabilities * (1 - probabilities)).sqrt()
    ).all()


def test_large_graph_has_the_documented_degree_and_gaps():
    data = two_group_sbm(50_000, num_features=2)
    assert data.num_edges / data.num_nodes == pytest.approx(25, rel=0.01)
    gaps = data.x[data.sens == 1].mean(0) - data.x[data.sens == 0].mean(0)
    assert gaps.tolist() == pytest.approx([1, 0.5], abs=0.04)
    assert data.y[data.sens == 1].float().mean() > 0.6


def test_seed_determines_the_graph_without_global_generators():
    def get_global_rng_states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    initial_states = get_global_rng_states()
    first, same_seed, other_seed = (two_group_sbm(100, seed=seed) for seed in (1, 1, 2))
    assert get_global_rng_states() == initial_states
    for key, value in first:
        assert torch.equal(value, same_seed[key])
        assert not torch.equal(value, other_seed[key])


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("num_nodes", 1),
        ("num_nodes", 10.5),
        ("num_features", 0),
        ("group_fraction", 1e-5),
        ("group_fraction", 1),
        ("intra", 1.5),
        ("inter", float("nan")),
        ("seed", -1),
    ],
)
def test_invalid_options_raise(option, value):
    with pytest.raises(ValueError, match=rf"{option}.*\(got {value}"):
        two_group_sbm(**{option: value})
