"""The five encoders that NIFTY's authors compare."""

import torch
from torch import Tensor
from torch.nn import BatchNorm1d, Linear, Module, ModuleList, PReLU, ReLU, Sequential
from torch_geometric.nn import DeepGraphInfomax, GCNConv, GINConv, JumpingKnowledge, SAGEConv

from pyg_fair_impute.data import checks
from pyg_fair_impute.nn.prepared_graph import Edges, apply_layer

ENCODERS = ("gcn", "gin", "sage", "jk", "infomax")


class Encoder(Module):
    """A node encoder made of PyG's layers, with the sizes of NIFTY's supplement.

    Args:
        kind: ``"gcn"``, ``"gin"`` or ``"sage"`` for one such layer. ``"jk"`` is Jumping
            Knowledge: the maximum over two GCN layers. ``"infomax"`` is Deep Graph Infomax: a GCN
            layer and a PReLU, which :meth:`own_loss` trains to distinguish the graph from one
            with shuffled rows of ``x``.
        in_channels: The number of columns of ``x``.
        out_channels: The size of an embedding.

    Example:
        >>> from pyg_fair_impute.datasets import two_group_sbm
        >>> data = two_group_sbm(100)
        >>> Encoder("gin", 10)(data.x, data.edge_index).shape
        torch.Size([100, 16])
    """

    def __init__(self, kind: str, in_channels: int, out_channels: int = 16) -> None:
        super().__init__()
        self.kind = checks.check_choice("kind", kind, *ENCODERS)
        self.in_channels = checks.check_integer("in_channels", in_channels, 1)
        self.out_channels = checks.check_integer("out_channels", out_channels, 1)
        if kind == "gin":
            layers = [GINConv(build_mlp(in_channels, self.out_channels))]
        else:
            layers = [(SAGEConv if kind == "sage" else GCNConv)(in_channels, self.out_channels)]
        if kind == "jk":
            layers.append(GCNConv(self.out_channels, self.out_channels))
            self.jump = JumpingKnowledge("max")
        if kind == "infomax":
            # Only its PReLU, discriminator and loss are used; `forward` computes the embedding.
            self.infomax = DeepGraphInfomax(
                self.out_channels, PReLU(self.out_channels), _compute_summary, _shuffle_rows
            )
        self.layers = ModuleList(layers)

    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        """Return the embeddings. ``edge_index`` may be a :class:`PreparedGraph`."""
        z = apply_layer(self.layers[0], x, edge_index, edge_weight)
        if self.kind == "jk":
            z = z.relu()
            return self.jump([z, apply_layer(self.layers[1], z, edge_index, edge_weight).relu()])
        return self.infomax.encoder(z) if self.kind == "infomax" else z

    def own_loss(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        """Return the term to add to a training loss: Deep Graph Infomax's, or else zero."""
        if self.kind != "infomax":
            return x.new_zeros(())
        corrupted_x = _shuffle_rows(x)
        positive_z = self(x, edge_index, edge_weight)
        negative_z = self(corrupted_x, edge_index, edge_weight)
        return self.infomax.loss(positive_z, negative_z, _compute_summary(positive_z))


def build_mlp(in_channels: int, out_channels: int) -> Sequential:
    """Return two linear layers with batch normalization and a ReLU between them."""
    return Sequential(
        Linear(in_channels, out_channels),
        BatchNorm1d(out_channels),
        ReLU(),
        Linear(out_channels, out_channels),
    )


def _compute_summary(z: Tensor) -> Tensor:
    """Return Deep Graph Infomax's graph-level summary of the embeddings ``z``."""
    return z.mean(0).sigmoid()


def _shuffle_rows(x: Tensor) -> Tensor:
    return x[torch.randperm(len(x), device=x.device)]
