"""NIFTY: a node classifier whose embeddings agree across noisy and counterfactual views."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch.nn.functional import cosine_similarity
from torch.nn.utils import parametrize
from torch_geometric.utils import dropout_edge

from pyg_fair_impute.data import checks
from pyg_fair_impute.metrics.group_column import flip_columns
from pyg_fair_impute.nn.encoders import build_mlp
from pyg_fair_impute.nn.losses import compute_classification_loss
from pyg_fair_impute.nn.prepared_graph import Edges, PreparedGraph
from pyg_fair_impute.nn.spectral import apply_spectral_norm


class View(NamedTuple):
    """A perturbed copy of a graph, as the arguments of an encoder."""

    x: Tensor
    edge_index: Edges
    edge_weight: Tensor | None = None


class NIFTY(Module):
    """The model of Agarwal, Lakkaraju and Zitnik (UAI 2021), around any PyG encoder.

    With ``z`` a view's embedding, ``p = projection(z)`` and ``h = predictor(p)``, the loss is
    ``λ · ½[−cos(h₁, p₂) − cos(h₂, p₁)] + (1 − λ) · cross-entropy``, where ``p`` gets no gradient
    inside a cosine. Save the model by its ``state_dict``.

    Args:
        encoder: An :class:`Encoder`, or a module called as ``encoder(x, edge_index)``. Each of
            its ``Linear`` layers is spectrally normalized, in place.
        hidden_channels: The size of its embeddings. By default, its ``out_channels``.
        out_channels: The number of logits: 1 for two classes, or one for each class.
        sens_column: The index of the group's column in ``x``, or several for a one-hot pair.
            With None nothing is flipped, and the model is trained for stability only.
        similarity_weight: λ.
        edge_drop: The probability that an edge is dropped from a view.
        noise_rate: The probability that a view adds standard normal noise to a column.

    Example:
        >>> from pyg_fair_impute.datasets import two_group_sbm
        >>> from pyg_fair_impute.nn import Encoder
        >>> data = two_group_sbm(100)
        >>> x = torch.cat([data.sens[:, None], data.x], dim=1)
        >>> model = NIFTY(Encoder("gcn", 11), sens_column=0)
        >>> views = model.views(x, data.edge_index)
        >>> model.loss(views, data.y, data.train_mask).backward()
        >>> model(x, data.edge_index).shape
        torch.Size([100, 1])
    """

    def __init__(
        self,
        encoder: Module,
        hidden_channels: int | None = None,
        out_channels: int = 1,
        *,
        sens_column: int | Sequence[int] | None,
        similarity_weight: float = 0.6,
        edge_drop: float = 0.001,
        noise_rate: float = 0.1,
    ) -> None:
        super().__init__()
        if not isinstance(encoder, Module):
            raise ValueError(
                f"encoder must be a module: build one, as in Encoder('gcn', 10) (got {encoder!r})"
            )
        if hidden_channels is None:
            hidden_channels = getattr(encoder, "out_channels", None)
        hidden_channels = checks.check_integer("hidden_channels", hidden_channels, 1)
        columns = sens_column if isinstance(sens_column, Sequence) else [sens_column]
        self.sens_columns = [
            checks.check_integer("sens_column", column, 0)
            for column in columns
            if column is not None
        ]
        self.similarity_weight = check_fraction("similarity_weight", similarity_weight)
        self.noise_rate = check_fraction("noise_rate", noise_rate)
        self.edge_drop = checks.check_number(
            "edge_drop", edge_drop, lambda value: 0 <= value < 1, "at least 0 and below 1"
        )
        self.encoder = encoder
        self.projection = build_mlp(hidden_channels, hidden_channels)
        self.predictor = Linear(hidden_channels, hidden_channels)
        out_channels = checks.check_integer("out_channels", out_channels, 1)
        self.classifier = Linear(hidden_channels, out_channels)
        apply_spectral_norm(self)

    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        """Return the logits, of shape [N, out_channels]."""
        return self.classifier(self._embed_view(View(x, edge_index, edge_weight)))

    def views(
        self,
        x: Tensor,
        edge_index: Edges,
        edge_weight: Tensor | None = None,
        *,
        missing_mask: Tensor | None = None,
    ) -> tuple[View, View]:
        """Sample two views with dropped edges and added noise. The second has the group flipped.

        Args:
            x: The features, with no NaN.
            edge_index: The edges, of shape [2, E], or a :class:`PreparedGraph`.
            edge_weight: Their weights, if the encoder takes them.
            missing_mask: The [N, F] mask of imputed entries, if the group's column has some.
        """
        if any(column >= x.size(1) for column in self.sens_columns):
            raise ValueError(
                f"sens_column must be one of the {x.size(1)} columns of x: load the dataset with "
                f"include_sens=True, and give that column's index (got {self.sens_columns})"
            )
        flipped_x = flip_columns(x, self.sens_columns, missing_mask)
        return (
            self._sample_view(x, edge_index, edge_weight),
            self._sample_view(flipped_x, edge_index, edge_weight),
        )

    def loss(self, views: tuple[View, View], y: Tensor, mask: Tensor) -> Tensor:
        """Return the loss over the nodes in ``mask``, given every node's class ``y``."""
        with parametrize.cached():  # Both views must use the same normalized weights.
            z1, z2 = (self._embed_view(view)[mask] for view in views)
            p1 = self.projection(z1)
            p2 = self.projection(z2)
            similarity = cosine_similarity(self.predictor(p1), p2.detach()).mean()
            similarity = similarity + cosine_similarity(self.predictor(p2), p1.detach()).mean()
            loss1 = compute_classification_loss(self.classifier(z1), y[mask])
            loss2 = compute_classification_loss(self.classifier(z2), y[mask])
        weight = self.similarity_weight
        return ((1 - weight) * (loss1 + loss2) - weight * similarity) / 2

    def _embed_view(self, view: View) -> Tensor:
        if view.edge_weight is None:  # A user's encoder may take no weights.
            return self.encoder(view.x, view.edge_index)
        return self.encoder(view.x, view.edge_index, view.edge_weight)

    def _sample_view(self, x: Tensor, edges: Edges, edge_weight: Tensor | None) -> View:
        """Add noise to random columns of ``x`` other than the group's, and drop random edges."""
        is_noisy = torch.rand(x.size(1), device=x.device) < self.noise_rate
        is_noisy[self.sens_columns] = False
        noisy_columns = is_noisy.nonzero()[:, 0]
        x = x.index_add(1, noisy_columns, x.new_empty(len(x), len(noisy_columns)).normal_())
        if isinstance(edges, PreparedGraph):
            return View(x, edges.drop_edges(self.edge_drop).remembering(x))
        if not isinstance(edges, Tensor) or edges.is_floating_point() or len(edges) != 2:
            raise ValueError(
                "Edges are dropped from an edge_index of shape [2, E]: for adj_t, pass "
                f"PreparedGraph(data) (got another kind of {type(edges).__name__})"
            )
        edges, edge_mask = dropout_edge(edges, self.edge_drop)
        return View(x, edges, None if edge_weight is None else edge_weight[edge_mask])


def check_fraction(name: str, value: float) -> float:
    """Return ``value`` as a float, or raise ``ValueError`` if it is not in [0, 1]."""
    return checks.check_number(name, value, lambda value: 0 <= value <= 1, "a number from 0 to 1")
