from dataclasses import asdict

import pytest
import torch
from fairlearn.metrics import demographic_parity_difference, equal_opportunity_difference
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from torch_geometric.nn import GraphSAGE
from torch_geometric.transforms import ToSparseTensor

from pyg_fair_impute import ConvergenceError
from pyg_fair_impute.datasets import two_group_sbm
from pyg_fair_impute.evaluation import MODELS, Recipe, evaluate, train


@pytest.fixture
def data():
    return two_group_sbm(400, num_features=4)


def add_group_column(data):
    return data.update({"x": torch.cat([data.x, data.sens[:, None]], 1)})


@pytest.mark.parametrize("cut", ["argmax", "base_rate"])
@pytest.mark.parametrize("model", ["linear", "mlp", "gcn", "plain-sage"])
def test_metrics_match_scikit_learn_and_fairlearn(model, cut, data):
    classifier = train(data, model, 1, 40)
    test_mask = data.test_mask
    y, pred, sens = data.y[test_mask], classifier.predict(cut=cut)[test_mask], data.sens[test_mask]
    assert asdict(evaluate(data, model, 1, 40, cut=cut)) == pytest.approx(
        {
            "accuracy": accuracy_score(y, pred),
            "auc": roc_auc_score(y, classifier.scores()[test_mask]),
            "f1": f1_score(y, pred),
            "positive_rate": pred.double().mean().item(),
            "statistical_parity": demographic_parity_difference(y, pred, sensitive_features=sens),
            "equal_opportunity": equal_opportunity_difference(y, pred, sensitive_features=sens),
            "counterfactual_unfairness": None,
            "instability": None,
            "epochs": 40,
        }
    )


def test_multiclass_metrics_match_scikit_learn(data):
    data.y = torch.bucketize(data.x[:, 3].contiguous(), torch.tensor([-0.4, 0.4]))
    classifier = train(data, "mlp", max_epochs=100)
    test_mask = data.test_mask
    result = classifier.evaluate()
    y, pred = data.y[test_mask], classifier.predict()[test_mask]
    expected = roc_auc_score(y, classifier.scores()[test_mask], multi_class="ovr")
    assert result.auc == pytest.approx(expected)
    assert result.f1 == pytest.approx(f1_score(y, pred, average="macro"))
    assert result.accuracy > 0.8
    assert train(data, "nifty-gcn", max_epochs=2).scores().shape == (400, 3)
    with pytest.raises(ValueError, match="two classes"):
        evaluate(data, "linear", cut="base_rate")


def test_linear_model_matches_logistic_regression_in_any_units(data):
    fitted = LogisticRegression().fit(data.x[data.train_mask], data.y[data.train_mask])
    reference_auc = roc_auc_score(
        data.y[data.test_mask], fitted.decision_function(data.x[data.test_mask])
    )
    result = evaluate(data, "linear")
    assert result.auc == pytest.approx(reference_auc, abs=0.02)
    data.x = data.x.double() * torch.tensor([1e-4, 1, 1e3, 1e5]) + 1e6
    assert evaluate(data, "linear").auc == pytest.approx(result.auc, abs=1e-3)
    assert evaluate(data, Recipe("linear", standardize=False)).auc < reference_auc - 0.1


def test_stops_200_epochs_after_last_improvement_and_restores_best_epoch(data):
    accuracy_schedule = {1: 0.0, 30: 0.9, 100: 0.7}  # The accuracy from each epoch on.

    class ScheduledModel(torch.nn.Module):
        def __init__(self, *sizes):
            super().__init__()
            self.unused = torch.nn.Parameter(torch.zeros(()))
            self.register_buffer("epoch", torch.tensor(0))

        def forward(self, x, edge_index):
            self.epoch += self.training
            accuracy = accuracy_schedule[
                max(start for start in accuracy_schedule if start <= self.epoch)
            ]
            is_correct = torch.arange(400) < 400 * accuracy
            return (is_correct == data.y.bool()).float() - 0.5 + 0 * self.unused

    classifier = train(data, ScheduledModel)
    assert classifier.epochs == 230
    assert classifier.network.epoch == 30


def test_training_ignores_test_labels_and_unlabeled_nodes(data):
    data.train_mask[:20] = data.val_mask[:20] = data.test_mask[:20] = False
    relabeled = data.clone()
    relabeled.y[relabeled.test_mask] = 1 - relabeled.y[relabeled.test_mask]
    relabeled.y[:20] = -1
    for model in ("gcn", "nifty-gcn"):
        assert torch.equal(
            *(train(graph, model, max_epochs=8).scores() for graph in (data, relabeled))
        )


@pytest.mark.parametrize("model", MODELS)
def test_training_is_seeded_and_has_no_side_effects(model, data, device):
    data = add_group_column(data).to(device)
    before = data.clone()
    rng_state = torch.get_rng_state()
    first, repeated, reseeded = (train(data, model, seed, 4) for seed in (3, 3, 4))
    torch.testing.assert_close(first.scores(), repeated.scores())
    assert model == "trees" or not torch.allclose(first.scores(), reseeded.scores())
    assert first.scores().device.type == device.type
    assert first.evaluate().instability is not None
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert data.keys() == before.keys()
    assert all(torch.equal(value, before[name]) for name, value in data)


def test_base_rate_threshold_matches_training_positive_count(data):
    data.y = (data.x[:, 3] > 0.8).long()
    pred = train(data, "linear", max_epochs=5).predict(cut="base_rate")
    assert pred[data.train_mask].sum() == data.y[data.train_mask].sum()


def test_unfairness_and_instability_measure_changed_predictions(data):
    classifier = train(add_group_column(data), "mlp", max_epochs=10)
    test_mask = data.test_mask
    flipped = torch.cat([data.x[:, :4], 1 - data.x[:, 4:]], 1)
    changed = (
        (classifier.predict(flipped) != classifier.predict())[test_mask].double().mean().item()
    )
    assert classifier.evaluate().counterfactual_unfairness == changed > 0
    no_noise, unit_noise, high_noise = (
        classifier.evaluate(noise=noise).instability for noise in (0, 1, 30)
    )
    assert 0 == no_noise < unit_noise < high_noise


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_training_ignores_grad_and_autocast_modes(context, data):
    expected = evaluate(data, "gcn", max_epochs=5)
    with context():
        assert evaluate(data.clone(), "gcn", max_epochs=5) == expected


def test_equivalent_input_formats_give_equal_metrics(data):
    expected = evaluate(data, "gcn", max_epochs=5)
    sparse = ToSparseTensor(layout=torch.sparse_csr)(data)
    named = data.clone().update({"sex": ["fm"[group] for group in data.sens], "y": data.y[:, None]})
    del named.sens
    assert evaluate(sparse, "gcn", max_epochs=5) == expected
    assert evaluate(named, "gcn", max_epochs=5, sens="sex") == expected


def test_trains_custom_model(data):
    def build_model(in_channels, num_classes):
        return GraphSAGE(in_channels, 8, 2, num_classes)

    assert evaluate(data, build_model, max_epochs=60).auc > 0.85


@pytest.mark.parametrize(
    ("get_updates", "message"),
    [
        (lambda data: {"x": data.x.where(data.x > 0, torch.nan)}, "run an imputer"),
        (lambda data: {"val_mask": None}, "RandomNodeSplit"),
        (lambda data: {"val_mask": data.train_mask}, "overlap"),
        (lambda data: {"y": data.x[:, 0]}, "integers"),
        (lambda data: {"y": data.y * ~data.train_mask}, "two classes"),
        (lambda data: {"y": data.y | data.test_mask}, "AUC is undefined"),
        (lambda data: {"y": data.y * data.sens}, "true-positive rate is undefined"),
        (lambda data: {"sens": data.sens * 0}, "fewer than two"),
        (lambda data: {"sens": None}, "sens"),
        (lambda data: {"edge_index": None}, "needs edges"),
    ],
)
def test_invalid_graph_raises(get_updates, message, data):
    with pytest.raises(ValueError, match=message):
        evaluate(data.update(get_updates(data)), "gcn", max_epochs=1)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("cnn", {}, "nifty-gin"),
        (torch.nn.Linear(4, 2), {}, "already built"),
        ("mlp", {"max_epochs": 0}, "max_epochs"),
        ("mlp", {"seed": -1}, "seed"),
        ("mlp", {"cut": 0.5}, "cut"),
        ("mlp", {"noise": -1}, "noise"),
    ],
)
def test_invalid_option_raises(model, options, message, data):
    with pytest.raises(ValueError, match=message):
        evaluate(data, model, **options)


def test_divergence_raises(data):
    data.x = data.x.double() * 1e200
    with pytest.raises(ConvergenceError, match="diverged"):
        evaluate(data, Recipe("mlp", standardize=False))
