"""Gradient-boosted trees, with the prediction interface of a ``Learner``."""

import torch
from torch import Tensor

from pyg_fair_impute.evaluation.task import Task
from pyg_fair_impute.linalg import to_numpy

_MAX_ROUNDS = 10_000


class TreeLearner:
    """scikit-learn's boosted trees, with early stopping on the validation nodes' loss."""

    accepts_new_features = True

    def __init__(self, task: Task, seed: int, max_rounds: int | None) -> None:
        from sklearn.ensemble import HistGradientBoostingClassifier  # Slow to import.

        self.task = task
        self.network = HistGradientBoostingClassifier(
            max_iter=max_rounds or _MAX_ROUNDS, early_stopping=True, random_state=seed % 2**32
        )
        # scikit-learn raises for a validation class that is absent from the training set.
        val_index = task.val_index[torch.isin(task.y[task.val_index], task.y[task.train_index])]
        self.network.fit(
            to_numpy(task.x[task.train_index]),
            to_numpy(task.y[task.train_index]),
            X_val=to_numpy(task.x[val_index]),
            y_val=to_numpy(task.y[val_index]),
        )

    def compute_logits(self, x: Tensor) -> Tensor:
        """Return the logits of every node, with -inf for classes absent from the training set."""
        scores = torch.from_numpy(self.network.decision_function(to_numpy(x))).to(x)
        if scores.dim() == 1:
            scores = torch.stack([torch.zeros_like(scores), scores], 1)
        logits = x.new_full((len(x), self.task.num_classes), -torch.inf)
        return logits.index_copy_(1, torch.from_numpy(self.network.classes_).to(x.device), scores)
