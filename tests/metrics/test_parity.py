import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn import metrics as fairlearn
from torch_geometric.data import Batch, Data, HeteroData

from pyg_fair_impute.metrics import equal_opportunity, equalized_odds, statistical_parity

FAIRLEARN_METRICS = {
    statistical_parity: fairlearn.demographic_parity_difference,
    equal_opportunity: fairlearn.equal_opportunity_difference,
    equalized_odds: fairlearn.equalized_odds_difference,
}
every_metric = pytest.mark.parametrize("metric", FAIRLEARN_METRICS)


def make_predictions(num_groups=2, num_classes=2, seed=0):
    """Return a graph in which every group has every label, and a different accuracy."""
    rng = np.random.default_rng(seed)
    node = rng.permutation(20 * num_groups * num_classes)
    sens = node % num_groups
    y = node // num_groups % num_classes
    is_correct = rng.random(len(y)) < rng.random(num_groups)[sens]
    pred = np.where(is_correct, y, rng.integers(num_classes, size=len(y)))
    sens, y, pred = map(torch.tensor, (sens, y, pred))
    return Data(sens=sens, y=y, pred=pred, num_nodes=len(y))


def compute_with_fairlearn(metric, data, classes=(1,), sens=None):
    sens = data.sens.numpy() if sens is None else sens
    return max(
        FAIRLEARN_METRICS[metric](
            (data.y == label).long().numpy(),
            (data.pred == label).long().numpy(),
            sensitive_features=sens,
        )
        for label in classes
    )


@every_metric
@pytest.mark.parametrize(("num_groups", "num_classes"), [(2, 2), (3, 2), (64, 2), (2, 3), (3, 5)])
def test_matches_fairlearn(metric, num_groups, num_classes, device):
    data = make_predictions(num_groups, num_classes)
    expected = compute_with_fairlearn(metric, data, [1] if num_classes == 2 else range(num_classes))
    data = data.to(device)
    actual = metric(data, data.pred)
    assert type(actual) is float
    assert actual == pytest.approx(expected, abs=1e-12)


def test_opportunity_ignores_the_false_positives_that_odds_count():
    data = Data(sens=torch.tensor([0, 0, 0, 1, 1, 1]), y=torch.tensor([0, 0, 1, 0, 0, 1]))
    pred = torch.tensor([1, 0, 1, 0, 0, 1])
    assert (equal_opportunity(data, pred), equalized_odds(data, pred)) == (0, 0.5)


@every_metric
def test_intersectional_groups_exclude_unknown_and_masked_nodes(metric):
    data = make_predictions(6)
    data.sex = data.sens % 2
    data.age = data.sens // 2 * 2 - 1
    data.test_mask = torch.arange(data.num_nodes) >= 50
    selected = data.subgraph(data.test_mask & (data.age != -1))
    expected = compute_with_fairlearn(
        metric, selected, sens=pd.DataFrame({"sex": selected.sex, "age": selected.age})
    )
    data.y[:50] = -1
    options = {"sens": ("sex", "age"), "unknown_group": -1, "mask": "test_mask"}
    assert metric(data, data.pred, **options) == pytest.approx(expected)
    assert metric(data, data.pred[50:], **options) == pytest.approx(expected)


@every_metric
@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.bool,
        torch.Tensor.half,
        torch.Tensor.byte,
        torch.Tensor.tolist,
        lambda classes: classes.float()[:, None],
        lambda classes: pd.Series(classes.numpy()),
    ],
)
def test_accepts_every_dtype_and_container_of_classes(metric, convert):
    data = make_predictions()
    expected = metric(data, data.pred)
    data.y = convert(data.y)
    data.sens = ["fm"[group] for group in data.sens]
    assert metric(data, convert(data.pred)) == expected


@every_metric
def test_accepts_large_non_contiguous_class_indices(metric):
    data = make_predictions(2, 4)
    expected = metric(data, data.pred)
    data.y = data.y * 10**12 + 7
    assert metric(data, data.pred * 10**12 + 7) == expected


def test_y_accepts_an_attribute_name_or_a_tensor():
    data = make_predictions()
    expected = equalized_odds(data, data.pred)
    data.target, data.y = data.y, None
    assert equalized_odds(data, data.pred, y="target") == expected
    assert equalized_odds(data, data.pred, y=data.target) == expected


@every_metric
def test_batch_metric_is_the_maximum_over_graphs(metric, device):
    graphs = [make_predictions(2 + seed % 2, 2 + seed // 3, seed) for seed in range(6)]
    per_graph = [metric(graph, graph.pred) for graph in graphs]
    for start in range(5):
        batch = Batch.from_data_list(graphs[start : start + 2]).to(device)
        assert metric(batch, batch.pred) == max(per_graph[start : start + 2])


def test_error_names_the_undefined_graph_of_a_batch():
    graphs = [make_predictions(), make_predictions(), make_predictions()]
    graphs[2].y[graphs[2].sens == 1] = 0
    batch = Batch.from_data_list(graphs)
    with pytest.raises(ValueError, match="undefined for group 1 in graph 2:"):
        equal_opportunity(batch, batch.pred)


def test_batch_without_a_batch_vector_raises():
    batch = Batch.from_data_list([Data(sens=torch.tensor([0, 1]))] * 2)
    with pytest.raises(ValueError, match="set num_nodes"):
        statistical_parity(batch, torch.tensor([0, 1, 1, 0]))


@every_metric
def test_node_type_is_required_only_if_several_have_groups(metric):
    users = make_predictions()
    data = HeteroData(item={"x": torch.ones(3, 1)}, user=users.to_dict())
    assert metric(data, users.pred) == metric(users, users.pred)
    data["item"].sens = torch.tensor([0, 0, 1])
    assert metric(data, users.pred, node_type="user") == metric(users, users.pred)
    with pytest.raises(ValueError, match="say which with node_type="):
        metric(data, users.pred)


@every_metric
@pytest.mark.parametrize(
    ("pred", "message"),
    [
        (torch.tensor([0.2, 0.9, 0.1, 0.7]), "turn scores into classes"),
        (torch.tensor([0, 1, torch.nan, 1]), "got nan at node 2"),
        (torch.tensor([0, 1, torch.inf, 1]), "got inf at node 2"),
        (torch.tensor([-1, 1, -1, 1]), "integers from 0"),
        (torch.eye(4), "argmax"),
        (torch.tensor([0, 1]), "each of the 4 nodes"),
        ([*"nyny"], "number the classes"),
    ],
)
def test_invalid_pred_raises(metric, pred, message):
    data = Data(sens=torch.tensor([0, 0, 1, 1]), y=torch.tensor([0, 1, 0, 1]))
    with pytest.raises(ValueError, match=message):
        metric(data, pred)


@pytest.mark.parametrize(
    ("metric", "sens", "y", "message"),
    [
        (statistical_parity, "aaaa", None, "fewer than two"),
        (equal_opportunity, "aabb", None, "no labels"),
        (equal_opportunity, "aabb", [0, 1, 0, 0], r"group 'b'.*the label 1"),
        (equal_opportunity, "aabb", [0, 0, 0, 0], r"groups 'a', 'b'.*the label 1"),
        (equal_opportunity, "aabb", [1, 2, 1, 1], r"group 'b'.*the label 2"),
        (equal_opportunity, "aabb", [-1, 1, 0, 1], "exclude unlabelled nodes"),
        (equalized_odds, "aabb", [1, 1, 0, 1], r"false-positive.*group 'a'.*other than 1"),
    ],
)
def test_undefined_metric_raises(metric, sens, y, message):
    with pytest.raises(ValueError, match=message):
        metric(Data(sens=[*sens], y=y), torch.tensor([0, 1, 1, 1]))
