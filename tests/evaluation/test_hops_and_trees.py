import pytest
import torch
import torch_geometric.transforms as T
from sklearn.ensemble import HistGradientBoostingClassifier

from pyg_fair_impute import FairHops, GlobalMean
from pyg_fair_impute.datasets import two_group_sbm
from pyg_fair_impute.evaluation import Recipe, evaluate, sweep, train


@pytest.fixture
def data():
    return two_group_sbm(400, num_features=4)


def test_sign_computes_gcn_hops_if_none_are_stored(data):
    recipe = Recipe("sign", standardize=False, max_epochs=5)
    with_computed_hops = train(data, recipe)
    with_stored_hops = train(T.SIGN(2)(T.AddSelfLoops()(data)), recipe)
    torch.testing.assert_close(with_computed_hops.scores(), with_stored_hops.scores())
    torch.testing.assert_close(
        with_computed_hops.scores(data.x.clone()), with_computed_hops.scores()
    )


def test_sign_uses_all_stored_hops_and_reports_no_counterfactual_metrics(data):
    data.x = torch.cat([data.x, data.sens[:, None]], 1)
    data.update({"x1": data.x, "x2": data.x, "x3": data.y.float()})
    classifier = train(data, "sign", max_epochs=60)
    result = classifier.evaluate()
    assert (result.auc, result.counterfactual_unfairness, result.instability) == (1, None, None)
    with pytest.raises(ValueError, match="x1, x2"):
        classifier.scores(data.x)


def test_trees_match_scikit_learn(data):
    x, y = data.x.numpy(), data.y.numpy()
    val_mask = data.val_mask
    reference = HistGradientBoostingClassifier(max_iter=1000, early_stopping=True)
    reference.fit(x[data.train_mask], y[data.train_mask], X_val=x[val_mask], y_val=y[val_mask])
    classifier = train(data, Recipe("trees", standardize=False))
    torch.testing.assert_close(
        classifier.scores(), torch.tensor(reference.decision_function(x)).float()
    )
    assert classifier.epochs == reference.n_iter_ < 1000


def test_trees_give_zero_probability_to_class_absent_from_training(data):
    data.y = torch.where(data.train_mask, 2 * data.y, torch.arange(400) % 3)
    scores = train(data, "trees", max_epochs=3).scores()
    assert scores.shape == (400, 3)
    assert scores[:, 1].max() == 0 < scores[:, ::2].min()


def test_sweep_uses_imputer_hops_and_drops_ground_truth_hops(data, tmp_path):
    pipeline = T.Compose([GlobalMean(), FairHops()])
    rows = sweep(
        tmp_path / "rows.jsonl",
        datasets={"sbm": data.clone().update({"x1": data.y.float()})},
        imputers={"plain": GlobalMean(), "hops": pipeline},
        rates=[0],
        epsilons=[None],
        models=["sign"],
        seeds=[0],
        max_epochs=9,
        progress=False,
    )
    expected = [evaluate(graph, "sign", 0, 9).auc for graph in (data, pipeline(data))]
    assert rows.auc.tolist() == expected
    assert expected[0] != expected[1]
