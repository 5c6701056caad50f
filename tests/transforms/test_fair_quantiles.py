import pickle

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from torch_geometric.data import Batch, Data, HeteroData

from pyg_fair_impute import FairQuantiles, GlobalMean
from tests.support.graphs import make_random_graph, nan
from tests.support.oracles import compute_risk


def make_filled_graph(num_nodes=90, groups=3, seed=0, dtype=None, has_mask=False):
    """Return a complete graph with unequal groups and many ties. Column 1 is binary."""
    data = GlobalMean()(make_random_graph(num_nodes, groups=groups, seed=seed, dtype=dtype))
    data.sens[: num_nodes // 4] = 0
    data.x[:, 1] = data.x[:, 1] > data.x[:, 1].median()
    if not has_mask:
        del data.missing_mask
    return data


def test_result_matches_the_pooled_quantiles(backend):
    """Rank r in a group of n lies between the pooled quantiles at r/n and (r + 1)/n."""
    data = make_filled_graph(dtype=torch.float64)
    x = FairQuantiles()(data.clone().to(backend)).x.cpu().numpy()
    original = data.x.numpy()
    for group in range(3):
        members = (data.sens == group).numpy()
        quantiles = np.sort(original, 0)[
            np.minimum(np.arange(members.sum() + 1) * 90 // members.sum(), 89)
        ]
        ranks = np.lexsort([x[members], original[members]], axis=0)
        ranked = np.take_along_axis(x[members], ranks, 0)
        assert ((quantiles[:-1] <= ranked) & (ranked <= quantiles[1:])).all()
        np.testing.assert_allclose(ranked.mean(0), original.mean(0), atol=1e-12)
        assert all(
            (~np.isin(*columns)).sum() <= 1 for columns in zip(ranked.T, original.T, strict=True)
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_means_are_equal_in_every_dtype(dtype, device):
    data = make_filled_graph(dtype=dtype, has_mask=True).to(device)
    result = FairQuantiles()(data)
    assert (result.x.dtype, result.x.device) == (dtype, data.x.device)
    rounding = max(torch.finfo(dtype).eps, 1e-13) * result.x.abs().amax(0).cpu().double()
    assert (compute_risk(result.x, data.sens) <= rounding).all()
    assert (compute_risk(data.x, data.sens) > 0.05).all()
    assert torch.equal(result.missing_mask, data.missing_mask)


@pytest.mark.parametrize("groups", [2, 7])
def test_groups_have_equal_fractions_above_every_threshold(groups):
    data = make_filled_graph(500, groups)
    data.x = data.x * torch.tensor([1, 1, 1e-30, 1e30]) + torch.tensor([1e6, 0, 0, 0])
    x = FairQuantiles()(data).x
    thresholds = torch.cat([x, data.x])[:, None]
    pooled = (data.x > thresholds).sum(1)
    for group in range(groups):
        group_x = x[data.sens == group]
        # The fractions differ by at most 1/n, checked in integer arithmetic.
        assert ((group_x > thresholds).sum(1) * 500 - pooled * len(group_x)).abs().max() <= 500
        assert ((group_x[:, 1] != 0) & (group_x[:, 1] != 1)).sum() <= 1


def test_earlier_estimates_become_known_values_with_one_distribution_in_all_groups():
    data = make_filled_graph(500, groups=2, has_mask=True)
    x = FairQuantiles()(data).x
    for column in range(4):
        known_values = data.x[~data.missing_mask[:, column], column]
        first, second = (x[data.sens == group, column] for group in (0, 1))
        for values in first, second:
            assert (~torch.isin(values, known_values)).sum() <= 1
        assert ks_2samp(first, second).statistic <= 1 / len(first) + 1 / len(second)


def test_ties_are_broken_by_seed_and_not_by_node_order():
    data = Data(x=(torch.arange(400) >= 200).float(), sens=torch.arange(400) >= 200)
    rng_state = torch.get_rng_state()
    first, same_seed, other_seed = (FairQuantiles(seed=seed)(data).x for seed in (0, 0, 1))
    assert torch.equal(first, same_seed)
    assert not torch.equal(first, other_seed)
    assert 0.35 < first[:100].mean() < 0.65
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_unselected_columns_and_ungrouped_nodes_are_unchanged():
    data = make_filled_graph()
    original = data.x.clone()
    x = FairQuantiles(columns=torch.tensor([3, 1]), unknown_group=1)(data).x
    assert torch.equal(data.x, original)
    assert torch.equal(x[:, [0, 2]], original[:, [0, 2]])
    assert torch.equal(x[data.sens == 1], original[data.sens == 1])
    grouped = data.sens != 1
    assert compute_risk(x[grouped], data.sens[grouped])[[1, 3]].max() < 1e-6
    torch.testing.assert_close(x[grouped].mean(0), original[grouped].mean(0))
    assert torch.equal(x[:, 1], FairQuantiles(unknown_group=1)(data).x[:, 1])


def test_batch_matches_single_graphs(device):
    graphs = [
        make_filled_graph(30 + 20 * seed, groups, seed, has_mask=True)
        for seed, groups in enumerate((2, 4, 1, 3))
    ]
    for graph, scale in zip(graphs, (1e20, 1e-20, 1, 1), strict=True):
        graph.x = graph.x * scale
    graphs.insert(1, graphs[0].subgraph(torch.zeros(30, dtype=torch.bool)))
    transform = pickle.loads(pickle.dumps(FairQuantiles(unknown_group=2)))
    results = transform(Batch.from_data_list(graphs).to(device)).cpu().to_data_list()
    for actual, graph in zip(results, graphs, strict=True):
        torch.testing.assert_close(actual.x, transform(graph).x, rtol=1e-6, atol=0)
    assert torch.equal(results[3].x, graphs[3].x)


def test_only_node_types_with_groups_change():
    users = make_filled_graph()
    data = HeteroData()
    data["user"].update({"x": users.x, "sens": users.sens})
    data["item"].x = torch.tensor([1, nan])
    result = FairQuantiles()(data)
    assert torch.equal(result["user"].x, FairQuantiles()(users).x)
    assert result["item"].x is data["item"].x


def test_gradients_pass_through():
    x = torch.arange(46.0).double().sin().view(23, 2).requires_grad_()
    sens = torch.arange(23) % 3
    FairQuantiles()(Data(x=x, sens=sens)).x.backward(x.detach().cos())
    assert torch.equal(x.grad, x.detach().cos())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": [4]}, r"below 4.*\(got 4\)"),
        ({"columns": [-1]}, "columns must be an integer"),
        ({"columns": "age"}, "columns must be an integer"),
        ({"seed": None}, "seed must be"),
        ({"sens": "race"}, r"set data\.race"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        FairQuantiles(**options)(make_filled_graph())


def test_nan_entries_raise():
    with pytest.raises(ValueError, match="run an imputer first"):
        FairQuantiles()(make_random_graph())
