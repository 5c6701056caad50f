"""Each model with its paper's training protocol: losses, optimizer and stopping rule."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, ModuleDict
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

from pyg_fair_impute.evaluation.recipe import Recipe
from pyg_fair_impute.evaluation.task import Task, compute_standardization
from pyg_fair_impute.metrics.robustness import predict_classes
from pyg_fair_impute.nn import NIFTY, Encoder
from pyg_fair_impute.nn.losses import compute_classification_loss
from pyg_fair_impute.nn.two_layer import MLP, TwoLayers

_CONV_CLASSES = {"gcn": GCNConv, "sage": SAGEConv, "gat": GATConv}
_NUM_HOPS = 2


class Learner(ABC):
    """A network and its training protocol on one task.

    The defaults are those of the fair-imputation paper's appendix, B.3.
    """

    learning_rate = 0.005
    weight_decay = 0.0
    max_epochs = 10_000
    # Training stops after this many epochs without a higher validation score.
    early_stopping_epochs: float = 200
    # Whether ``compute_logits`` accepts features other than ``task.x``.
    accepts_new_features = True

    def __init__(self, task: Task, network: Module) -> None:
        self.task = task
        self.network = network.to(task.x.device, task.x.dtype)

    @abstractmethod
    def compute_logits(self, x: Tensor) -> Tensor:
        """Return the logits of every node, for ``x`` in the model's input units."""

    def compute_logits_at(self, node_index: Tensor) -> Tensor:
        """Return the logits of the nodes in ``node_index``, for the task's features."""
        return self.compute_logits(self.task.x).index_select(0, node_index)

    def compute_training_loss(self) -> Tensor:
        return compute_classification_loss(
            self.compute_logits_at(self.task.train_index), self.task.y[self.task.train_index]
        )

    def compute_validation_score(self) -> tuple[float, float]:
        """Return the validation score, where higher is better. Its second item breaks ties."""
        logits = self.compute_logits_at(self.task.val_index)
        y = self.task.y[self.task.val_index]
        return float((predict_classes(logits) == y).sum()), -float(
            compute_classification_loss(logits, y)
        )


class _RowLearner(Learner):
    """A model that ignores the edges, so a split's logits need only that split's rows."""

    def compute_logits(self, x: Tensor) -> Tensor:
        return self.network(x)

    def compute_logits_at(self, node_index: Tensor) -> Tensor:
        return self.network(self.task.x.index_select(0, node_index))


class _HopLearner(Learner):
    """An MLP on ``x`` and the stored ``x1``, ``x2`` and so on, or else on two GCN hops."""

    def __init__(self, task: Task, standardize: bool) -> None:
        stored_hops = task.stored_hops
        self.accepts_new_features = not stored_hops
        hops = torch.cat(stored_hops, 1) if stored_hops else self._compute_hops(task, task.x)
        self.hop_center, self.hop_scale = compute_standardization(hops, standardize)
        self.inputs = self._concatenate_hops(task.x, hops)
        super().__init__(task, MLP(self.inputs.size(1), task.num_classes))

    def compute_logits(self, x: Tensor) -> Tensor:
        task = self.task
        if x is task.x:
            return self.network(self.inputs)
        return self.network(self._concatenate_hops(x, self._compute_hops(task, x)))

    def compute_logits_at(self, node_index: Tensor) -> Tensor:
        return self.network(self.inputs.index_select(0, node_index))

    def _concatenate_hops(self, x: Tensor, hops: Tensor) -> Tensor:
        return torch.cat([x, ((hops - self.hop_center) / self.hop_scale).float()], 1)

    @staticmethod
    def _compute_hops(task: Task, x: Tensor) -> Tensor:
        hops = [x]
        for _ in range(_NUM_HOPS):
            hops.append(task.graph.aggregate(hops[-1], "gcn"))
        return torch.cat(hops[1:], 1)


class _GraphLearner(Learner):
    """A message-passing model, called as ``network(x, *edge_arguments)``."""

    def __init__(self, task: Task, network: Module, *edge_arguments: Any) -> None:
        super().__init__(task, network)
        self.edge_arguments = edge_arguments

    def compute_logits(self, x: Tensor) -> Tensor:
        return self.network(x, *self.edge_arguments)


class _EncoderLearner(Learner):
    """The protocol of NIFTY's supplement: no early stopping, and the lowest validation loss."""

    learning_rate = 1e-3
    weight_decay = 1e-5
    max_epochs = 1000
    early_stopping_epochs = torch.inf


class _BaselineLearner(_EncoderLearner):
    """NIFTY's baseline: its encoder and classifier, with no views and no normalization."""

    def __init__(self, task: Task, encoder: Encoder) -> None:
        self.encoder = encoder
        self.classifier = Linear(encoder.out_channels, _count_logits(task))
        super().__init__(task, ModuleDict({"encoder": encoder, "classifier": self.classifier}))

    def compute_logits(self, x: Tensor) -> Tensor:
        return self.classifier(self.encoder(x, self.task.graph))

    def compute_training_loss(self) -> Tensor:
        return super().compute_training_loss() + self.encoder.own_loss(self.task.x, self.task.graph)

    def compute_validation_score(self) -> tuple[float, float]:
        return super().compute_validation_score()[1], 0


class _NiftyLearner(_EncoderLearner):
    """NIFTY, trained on newly sampled views in each epoch."""

    def __init__(self, task: Task, encoder: Encoder, similarity_weight: float) -> None:
        self.encoder = encoder
        self.nifty = NIFTY(
            encoder,
            out_channels=_count_logits(task),
            sens_column=task.group_columns,
            similarity_weight=similarity_weight,
        )
        super().__init__(task, self.nifty)
        # Sampled once, or the selected epoch would be the one with the least noise.
        self.validation_views = self._sample_views()

    def compute_logits(self, x: Tensor) -> Tensor:
        return self.nifty(x, self.task.graph)

    def compute_training_loss(self) -> Tensor:
        task = self.task
        loss = self.nifty.loss(self._sample_views(), task.y, task.train_index)
        return loss + self.encoder.own_loss(task.x, task.graph)

    def compute_validation_score(self) -> tuple[float, float]:
        return -float(self.nifty.loss(self.validation_views, self.task.y, self.task.val_index)), 0

    def _sample_views(self) -> Any:
        task = self.task
        return self.nifty.views(task.x, task.graph, missing_mask=task.features.missing)


def build_learner(task: Task, recipe: Recipe) -> Learner:
    """Return an untrained learner for ``recipe.model``, which must not be ``"trees"``."""
    model = recipe.model
    channels = (task.x.size(1), task.num_classes)
    if callable(model):
        return _GraphLearner(task, model(*channels), *task.edge_arguments)
    if model in _CONV_CLASSES:
        return _GraphLearner(task, TwoLayers(_CONV_CLASSES[model], *channels), task.graph)
    if model == "sign":
        return _HopLearner(task, recipe.standardize)
    if model in ("linear", "mlp"):
        return _RowLearner(task, Linear(*channels) if model == "linear" else MLP(*channels))
    family, encoder_name = model.split("-")
    encoder = Encoder(encoder_name, task.x.size(1))
    if family == "plain":
        return _BaselineLearner(task, encoder)
    return _NiftyLearner(task, encoder, recipe.similarity_weight)


def _count_logits(task: Task) -> int:
    return 1 if task.num_classes == 2 else task.num_classes
