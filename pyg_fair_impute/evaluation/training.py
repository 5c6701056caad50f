"""The public functions that train a model on a graph and evaluate it."""

from typing import Any

import torch
from torch_geometric.data import Data

from pyg_fair_impute import metrics
from pyg_fair_impute.data import Sens, checks
from pyg_fair_impute.evaluation.classifier import Classifier, Cut, Evaluation, check_scoring_options
from pyg_fair_impute.evaluation.learners import build_learner
from pyg_fair_impute.evaluation.recipe import Model, to_recipe
from pyg_fair_impute.evaluation.task import read_task
from pyg_fair_impute.evaluation.training_loop import fit_learner, seed_generators
from pyg_fair_impute.evaluation.trees import TreeLearner


def evaluate(
    data: Data,
    model: Model,
    seed: int = 0,
    max_epochs: int | None = None,
    *,
    cut: Cut = "argmax",
    noise: float = 1.0,
    sens: Sens = "sens",
    unknown_group: Any = None,
) -> Evaluation:
    """Train a node classifier, and return its accuracy and fairness on the test nodes.

    Training is full-batch, on the device of ``data``. On a CPU, one seed gives one result.

    - ``"linear"`` has one layer. ``"mlp"``, ``"gcn"``, ``"sage"`` and ``"gat"`` have two, with 64
      channels and dropout of 0.5. They follow the fair-imputation paper: Adam at 0.005, until the
      validation accuracy has not risen for 200 epochs. The most accurate epoch is kept, and a tie
      goes to the lower loss.
    - ``"sign"`` is that MLP on ``x`` and the ``x1``, ``x2``, … of :class:`FairHops` or PyG's
      ``SIGN``. On a graph without them, it computes two uncorrected hops.
    - ``"trees"`` are scikit-learn's boosted trees on ``x``. They are fitted on the CPU, until the
      validation loss has not fallen for ten rounds.
    - ``"nifty-gcn"``, its variants and their baselines ``"plain-gcn"`` and so on follow NIFTY's
      paper: Adam at 0.001 with a weight decay of 1e-5 for 1,000 epochs, keeping the lowest
      validation loss.

    Args:
        data: A graph with a complete ``x``, ``y``, groups, ``train_mask``, ``val_mask`` and
            ``test_mask``.
        model: A name in ``MODELS``, a :class:`Recipe`, or a function that builds a PyG model from
            the numbers of columns and classes.
        seed: The seed of the weights, the dropout and the noise. No global generator changes.
        max_epochs: A lower or higher limit than the paper's.
        cut: ``"argmax"`` predicts the most probable class, as the papers do. ``"base_rate"``
            thresholds the scores so that as many training nodes are predicted 1 as are labeled 1,
            which keeps a weak model from appearing fair by predicting one class. Tied scores are
            split at random.
        noise: The standard deviation of the noise for ``instability``, in the model's input units:
            by default, each column's standard deviations.
        sens: The attribute with the groups, or a tuple of attributes for their intersections.
        unknown_group: A value of ``sens`` that means "in no group". The gaps exclude such nodes.

    Raises:
        ValueError: If ``x`` has NaN, a split is empty, or a metric is undefined on the test nodes.

    Example:
        >>> from pyg_fair_impute.datasets import two_group_sbm
        >>> result = evaluate(two_group_sbm(400), "linear")
        >>> result.auc > 0.9, result.statistical_parity > 0.3
        (True, True)
    """
    # Raise before training for inputs on which the metrics would fail after it.
    task = read_task(data, False, sens, unknown_group)
    check_scoring_options(cut, noise, task.num_classes)
    metrics.equal_opportunity(
        data, task.y, sens=sens, unknown_group=unknown_group, mask="test_mask"
    )
    classifier = train(data, model, seed, max_epochs, sens=sens, unknown_group=unknown_group)
    return classifier.evaluate(cut=cut, noise=noise)


def train(
    data: Data,
    model: Model,
    seed: int = 0,
    max_epochs: int | None = None,
    *,
    sens: Sens = "sens",
    unknown_group: Any = None,
) -> Classifier:
    """Train as :func:`evaluate` does, with the same arguments, and return the classifier.

    Example:
        >>> from pyg_fair_impute.datasets import two_group_sbm
        >>> classifier = train(two_group_sbm(400), "linear")
        >>> classifier.predict().shape
        torch.Size([400])
        >>> classifier.evaluate(cut="base_rate").accuracy > 0.8
        True
    """
    recipe = to_recipe(model, max_epochs)
    seed = checks.check_integer("seed", seed, 0)
    with torch.inference_mode(False), torch.enable_grad():
        task = read_task(data, recipe.standardize, sens, unknown_group)
        if recipe.model == "trees":
            trees = TreeLearner(task, seed, recipe.max_epochs)
            return Classifier(trees, trees.network.n_iter_, seed)
        device = task.x.device
        with seed_generators(seed, device), torch.autocast(device.type, enabled=False):
            learner = build_learner(task, recipe)
            epoch_count = fit_learner(learner, recipe.max_epochs)
            return Classifier(learner, epoch_count, seed)
