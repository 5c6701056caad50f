import pytest
import torch
from scipy.stats import norm
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GCNConv

from pyg_fair_impute.metrics import counterfactual_unfairness, instability
from pyg_fair_impute.metrics.group_column import flip_columns


def make_data(low=0.0, high=1.0):
    """Return data in which flipping the group changes the sign of `x.sum(1)` at nodes 1 and 2."""
    sens = torch.tensor([0, 0, 1, 1, 1])
    other = torch.tensor([-3.0, -0.5, -0.5, 3.0, 4.0]) * (high - low) - low
    x = torch.stack([other, torch.where(sens == 1, high, low)], 1)
    return Data(x=x, sens=sens, feature_names=["other", "group"])


def sum_columns(x):
    return x.sum(1)


@pytest.mark.parametrize("values", [(0.0, 1.0), (1.0, 2.0), (-1.0, 1.0)])
@pytest.mark.parametrize("sens_column", [None, 1, -1, "group", [1]])
def test_counts_the_predictions_that_the_flip_changes(values, sens_column, device):
    data = make_data(*values).to(device)
    original_x = data.x.clone()
    assert counterfactual_unfairness(sum_columns, data, sens_column=sens_column) == 0.4
    assert torch.equal(data.x, original_x)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: sum_columns(x)[:, None],
        lambda x: torch.stack([-sum_columns(x), sum_columns(x)], 1),
        lambda x: (sum_columns(x) > 0).long(),
        lambda x: sum_columns(x) > 0,
    ],
)
def test_accepts_logits_and_classes(model):
    mask = torch.tensor([True, True, False, True, True])
    assert counterfactual_unfairness(model, make_data(), mask=mask) == 0.25


def test_flips_both_columns_of_a_one_hot_pair():
    data = make_data()
    data.x = torch.cat([data.x, 1 - data.x[:, 1:]], 1)
    assert counterfactual_unfairness(lambda x: x[:, 1] + x[:, 2] - 1.5, data) == 0
    assert counterfactual_unfairness(lambda x: x[:, 1] - x[:, 2], data) == 1


def test_imputed_entries_are_reflected_about_the_known_midpoint():
    x = torch.tensor([[1.0], [2.0], [1.25], [3.0]])
    missing = torch.tensor([[False], [False], [True], [True]])
    assert flip_columns(x, [0], missing).flatten().tolist() == [2, 1, 1.75, 0]


def test_column_with_few_known_entries_is_not_detected_as_the_group():
    missing = torch.arange(100)[:, None] > 1
    data = Data(x=torch.arange(100.0)[:, None], sens=torch.arange(100) % 2, missing_mask=missing)
    with pytest.raises(ValueError, match="include_sens"):
        counterfactual_unfairness(sum_columns, data)


def test_passes_the_edges_and_their_weights():
    layer = GCNConv(2, 1, add_self_loops=False, normalize=False, bias=False)
    layer.lin.weight.data.fill_(1)
    data = make_data()
    data.edge_index = torch.tensor([[1, 1, 1, 4], [0, 3, 4, 4]])
    assert counterfactual_unfairness(layer, data) == 0.4
    data.edge_weight = torch.tensor([1.0, 1.0, 1.0, 0.01])
    assert counterfactual_unfairness(layer, data) == 0.6


def test_module_runs_in_evaluation_mode_and_its_modes_are_restored():
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Identity().eval())
    data = Data(x=torch.linspace(-2, 2, 200)[:, None])
    assert instability(model, data, noise=0) == 0
    assert [module.training for module in model.modules()] == [True, True, False]


@pytest.mark.parametrize(("noise", "std"), [(1.0, 1), (0.5, 0.5), ([2.0, 0.0], 2)])
def test_instability_matches_the_normal_tail_probability(noise, std, device):
    data = Data(x=torch.ones(20_000, 2)).to(device)
    rng_state = torch.get_rng_state()
    fractions = [instability(lambda x: x[:, 0], data, noise=noise, seed=seed) for seed in (0, 0, 1)]
    assert fractions[0] == fractions[1] != fractions[2]
    assert fractions[0] == pytest.approx(norm.cdf(-1 / std), abs=0.01)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("metric", [counterfactual_unfairness, instability])
@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda x: sum_columns(x).sigmoid(), {}, "probabilities"),
        (lambda x: sum_columns(x) * torch.nan, {}, "got NaN"),
        (lambda x: (x, x), {}, "one tensor"),
        (sum_columns, {"mask": torch.zeros(5, dtype=torch.bool)}, "no nodes"),
    ],
)
def test_invalid_model_output_or_empty_mask_raises(metric, model, options, message):
    with pytest.raises(ValueError, match=message):
        metric(model, make_data(), **options)


@pytest.mark.parametrize(
    ("overrides", "options", "message"),
    [
        ({"sens": torch.tensor([0, 1, 0, 1, 0])}, {}, "include_sens"),
        ({"sens": torch.tensor([0, 0, 1, 1, 2])}, {}, "two groups"),
        ({"x": torch.full((5, 2), torch.nan)}, {}, "run an imputer"),
        ({}, {"sens_column": "other"}, "two values"),
        ({}, {"sens_column": 2}, "one of the 2 columns"),
        ({}, {"sens_column": []}, "one of the 2 columns"),
    ],
)
def test_missing_or_invalid_group_column_raises(overrides, options, message):
    with pytest.raises(ValueError, match=message):
        counterfactual_unfairness(sum_columns, make_data().update(overrides), **options)


def test_hetero_data_and_negative_noise_raise():
    with pytest.raises(ValueError, match="to_homogeneous"):
        instability(sum_columns, HeteroData())
    with pytest.raises(ValueError, match="noise"):
        instability(sum_columns, make_data(), noise=-1)
