"""``epsilon="observed"``: its formula, and how often chance alone exceeds it."""

import numpy as np
import pytest
import torch
from scipy.stats import norm
from torch_geometric.data import Batch, Data

from pyg_fair_impute import GlobalMean, MarkCategorical
from tests.support.graphs import make_random_graph, nan
from tests.support.oracles import compute_observed_epsilon, compute_risk
from tests.support.pipeline import compute_epsilon_limits

NOMINAL_RATE = 2 * norm.sf(2)


def compute_limits(data, **options):
    return compute_epsilon_limits(GlobalMean(epsilon="observed", **options), data)


def test_limit_of_a_worked_example():
    # The known means are 1 and 6, and the variances are 1 · 2 / (4 · 2) and 4 · 1 / (3 · 2).
    x = torch.tensor([0, 2, nan, nan, 4, 8, nan])
    data = Data(x=x, sens=torch.tensor([0, 0, 0, 0, 1, 1, 1]))
    assert compute_limits(data).item() == pytest.approx(5 + 2 * (1 / 4 + 2 / 3) ** 0.5)


@pytest.mark.parametrize("groups", [1, 2, 3, 8])
def test_limit_matches_the_formula(groups, backend):
    data = make_random_graph(200, columns=5, groups=groups, dtype=torch.float64)
    data.x[:, 1] = data.x[:, 1].nan_to_num(0)
    data.x[data.sens == 2, 2] = nan
    data.x[data.sens == 1, 3] *= 30
    expected = compute_observed_epsilon(data.x, data.sens)
    torch.testing.assert_close(compute_limits(data.to(backend))[0], expected)


def test_each_graph_of_a_batch_has_its_own_limit_without_ungrouped_nodes(backend):
    graphs = [
        make_random_graph(node_count, groups=groups, seed=groups, dtype=torch.float64)
        for node_count, groups in [(50, 2), (120, 6), (20, 1), (70, 3)]
    ]
    graphs[3].sens += 1
    expected = [compute_observed_epsilon(g.x[g.sens != 1], g.sens[g.sens != 1]) for g in graphs]
    limits = compute_limits(Batch.from_data_list(graphs).to(backend), unknown_group=1)
    torch.testing.assert_close(limits, torch.stack(expected))


@pytest.mark.parametrize(
    ("scale", "offset", "dtype"),
    [(1e30, 0, torch.float32), (1e-30, 0, torch.float32), (1e200, 0, torch.float64),
     (1, 1e9, torch.float64)],
)  # fmt: skip
def test_limit_follows_the_scale_and_ignores_the_offset(scale, offset, dtype):
    data = make_random_graph(dtype=dtype)
    expected = compute_observed_epsilon(data.x, data.sens)
    data.x = data.x * scale + offset
    torch.testing.assert_close(compute_limits(data)[0] / scale, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(("category_count", "test_count"), [(2, 1), (5, 5)])
@pytest.mark.parametrize("groups", [2, 4])
def test_categorical_limit_is_the_largest_of_the_indicators(category_count, test_count, groups):
    rng = np.random.default_rng(0)
    codes, sens = (torch.tensor(rng.integers(n, size=300)) for n in (category_count, groups))
    x = torch.column_stack([codes, torch.eye(category_count)[codes]])
    x[rng.random(300) < 0.4] = nan
    data = MarkCategorical([0, range(1, x.size(1))])(Data(x=x, sens=sens))
    expected = compute_observed_epsilon(x[:, 1:], sens, test_count).max()
    torch.testing.assert_close(compute_limits(data), expected.expand(1, x.size(1)))


def compute_exceedance_rate(group_means):
    """Return the fraction of 3,000 random columns whose complete gap exceeds the limit."""
    generator = torch.Generator().manual_seed(0)
    sens = torch.arange(100 * len(group_means)) % len(group_means)
    truth = (
        torch.randn(len(sens), 3000, generator=generator) + torch.tensor(group_means)[sens, None]
    )
    x = truth.masked_fill(torch.rand(truth.shape, generator=generator) < 0.5, nan)
    limits = compute_limits(Data(x=x, sens=sens))[0]
    return (compute_risk(truth, sens) > limits).double().mean().item()


def test_chance_exceeds_a_real_gap_between_two_groups_at_the_one_sided_rate():
    """The rate's standard error is 0.003. Estimating the variances from 50 values adds 0.003."""
    assert compute_exceedance_rate([0.0, 1.0]) == pytest.approx(NOMINAL_RATE / 2, abs=0.01)


@pytest.mark.parametrize("group_means", [[0.0] * 2, [0.0] * 8, [0.0, 1.0] * 4], ids=str)
def test_chance_exceeds_the_limit_at_no_more_than_the_nominal_rate(group_means):
    assert compute_exceedance_rate(group_means) <= NOMINAL_RATE
