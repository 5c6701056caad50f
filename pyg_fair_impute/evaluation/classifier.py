"""A trained node classifier and its metrics on the test nodes."""

from dataclasses import dataclass
from math import inf
from typing import Any, Literal

import torch
from torch import Tensor
from torch_geometric.utils import index_to_mask

from pyg_fair_impute import metrics
from pyg_fair_impute.data import checks
from pyg_fair_impute.evaluation.learners import Learner
from pyg_fair_impute.evaluation.trees import TreeLearner

Cut = Literal["argmax", "base_rate"]


@dataclass(frozen=True)
class Evaluation:
    """Metrics on the test nodes. A constant prediction has no gaps: check ``positive_rate``.

    Attributes:
        accuracy: The fraction of correct predictions.
        auc: The area under the ROC curve; with more than two classes, the mean over classes.
        f1: The F1 score of class 1; with more than two classes, the mean over classes.
        positive_rate: The fraction of nodes predicted as 1; with more than two classes, the
            fraction predicted as the most frequently predicted class.
        statistical_parity: The gap between groups in the fraction predicted positive.
        equal_opportunity: The gap between groups in true-positive rate.
        counterfactual_unfairness: The fraction of predictions that change with the group column.
            None if ``x`` has no such column, and for ``"sign"`` on hops stored in the graph,
            which it cannot recompute.
        instability: The fraction of predictions that change under noise. None in the same cases.
        epochs: The number of training epochs that ran.
    """

    accuracy: float
    auc: float
    f1: float
    positive_rate: float
    statistical_parity: float
    equal_opportunity: float
    counterfactual_unfairness: float | None
    instability: float | None
    epochs: int


class Classifier:
    """A trained model and the graph that it was trained on, as returned by :func:`train`.

    Attributes:
        epochs: The number of training epochs that ran.
    """

    def __init__(self, learner: Learner | TreeLearner, epochs: int, seed: int) -> None:
        self._learner = learner
        self._task = learner.task
        self._seed = seed
        self.epochs = epochs

    @property
    def network(self) -> Any:
        """The torch module or scikit-learn estimator. By default it takes standardized columns."""
        return self._learner.network

    def scores(self, x: Tensor | None = None) -> Tensor:
        """Return each node's log-odds of class 1, or with more classes their probabilities.

        Args:
            x: Alternative features for the same nodes, in the units of ``data.x``.
        """
        task = self._task
        if x is not None and not self._learner.accepts_new_features:
            raise ValueError(
                "'sign' was trained on the graph's stored x1, x2 and so on, which a different x "
                "would change: train it on a graph without them, or omit x"
            )
        with torch.no_grad(), torch.autocast(task.x.device.type, enabled=False):
            logits = self._learner.compute_logits(task.x if x is None else task.to_model_input(x))
        if task.num_classes > 2:
            return logits.softmax(1)
        return logits.flatten() if logits.numel() == len(logits) else logits[:, 1] - logits[:, 0]

    def predict(self, x: Tensor | None = None, *, cut: Cut = "argmax") -> Tensor:
        """Return each node's predicted class. ``cut`` is as for :func:`evaluate`."""
        check_scoring_options(cut, num_classes=self._task.num_classes)
        scores = self.scores(x)
        if scores.dim() == 2:
            return scores.argmax(1)
        if cut == "argmax":
            return (scores > 0).long()
        return self._threshold_at_base_rate(scores)

    def _threshold_at_base_rate(self, scores: Tensor) -> Tensor:
        """Return classes from ``scores``, at the threshold that gives the training base rate."""
        task = self._task
        # Without random tie-breaking, all tied scores would fall into one class.
        generator = torch.Generator().manual_seed(self._seed)
        tie_break_key = torch.randperm(len(scores), generator=generator, device="cpu")
        tie_break_key = tie_break_key.to(scores.device)
        train_index = task.train_index[tie_break_key[task.train_index].argsort()]
        train_scores, order = self.scores()[train_index].sort(stable=True)
        last_negative = int((task.y[train_index] == 0).sum()) - 1
        threshold = train_scores[last_negative]
        threshold_key = tie_break_key[train_index[order[last_negative]]]
        wins_tie = (scores == threshold) & (tie_break_key > threshold_key)
        return ((scores > threshold) | wins_tie).long()

    def accuracy(self, *, cut: Cut = "argmax") -> float:
        """Return the fraction of test nodes that are classified correctly."""
        return float((self.predict(cut=cut) == self._task.y)[self._task.test_index].double().mean())

    def evaluate(self, *, cut: Cut = "argmax", noise: float = 1.0) -> Evaluation:
        """Return the metrics on the test nodes. The options are those of :func:`evaluate`."""
        check_scoring_options(cut, noise)
        task = self._task
        data = task.data
        pred = self.predict(cut=cut)
        test_mask = index_to_mask(task.test_index, len(pred))
        group_options: dict[str, Any] = {"sens": task.sens, "unknown_group": task.unknown_group}
        class_fractions = pred[test_mask].bincount(minlength=2).double() / len(task.test_index)

        def predict_classes(x: Tensor, *_: Any) -> Tensor:
            return self.predict(x, cut=cut)

        unfairness = instability = None
        if task.group_columns and self._learner.accepts_new_features:
            unfairness = metrics.counterfactual_unfairness(
                predict_classes, data, mask=test_mask, **group_options
            )
            instability = metrics.instability(
                predict_classes, data, noise=noise * task.scale, seed=self._seed, mask=test_mask
            )
        auc, f1 = _compute_auc_and_f1(
            *(tensor[test_mask].cpu() for tensor in (self.scores(), pred, task.y))
        )
        return Evaluation(
            accuracy=self.accuracy(cut=cut),
            auc=auc,
            f1=f1,
            positive_rate=float(
                class_fractions[1] if task.num_classes == 2 else class_fractions.max()
            ),
            statistical_parity=metrics.statistical_parity(
                data, pred, mask=test_mask, **group_options
            ),
            equal_opportunity=metrics.equal_opportunity(
                data, pred, mask=test_mask, **group_options
            ),
            counterfactual_unfairness=unfairness,
            instability=instability,
            epochs=self.epochs,
        )


def _compute_auc_and_f1(scores: Tensor, pred: Tensor, y: Tensor) -> tuple[float, float]:
    """Return the AUC and the F1 score, macro-averaged if there are more than two classes."""
    from sklearn.metrics import f1_score, roc_auc_score  # Slow to import.

    classes = y.unique()
    if len(classes) < 2:
        raise ValueError(
            "AUC is undefined with one class: stratify the split by label (got one class in "
            "test_mask)"
        )
    if scores.dim() == 1:
        return float(roc_auc_score(y, scores)), float(f1_score(y, pred))
    auc = roc_auc_score(y[:, None] == classes, scores[:, classes])
    return float(auc), float(f1_score(y, pred, average="macro"))


def check_scoring_options(cut: str, noise: float = 1.0, num_classes: int = 2) -> None:
    """Raise ``ValueError`` if ``cut`` or ``noise`` is invalid for ``num_classes`` classes."""
    checks.check_choice("cut", cut, "argmax", "base_rate")
    checks.check_number("noise", noise, lambda value: 0 <= value < inf, "a number, at least 0")
    if cut == "base_rate" and num_classes > 2:
        raise ValueError(f"A base rate needs two classes: use cut='argmax' (got {num_classes})")
