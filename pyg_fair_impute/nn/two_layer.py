"""The MLP and the GCN that the fair-imputation paper trains, and the same with other layers."""

import torch
from torch import Tensor
from torch.nn import Linear, Module
from torch_geometric.nn import GCNConv, MessagePassing

from pyg_fair_impute.nn.prepared_graph import Edges, apply_layer

_HIDDEN_CHANNELS = 64


class MLP(Module):
    """Two linear layers, with a ReLU and dropout of 0.5 between them."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = Linear(in_channels, _HIDDEN_CHANNELS)
        self.second = Linear(_HIDDEN_CHANNELS, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.second(apply_relu_dropout_(self.first(x), self.training))


class TwoLayers(Module):
    """Two graph layers of one kind, with a ReLU and dropout of 0.5 between them."""

    def __init__(self, layer: type[MessagePassing], in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.first = layer(in_channels, _HIDDEN_CHANNELS)
        self.second = layer(_HIDDEN_CHANNELS, out_channels)

    def forward(self, x: Tensor, edge_index: Edges, edge_weight: Tensor | None = None) -> Tensor:
        """Return the logits. ``edge_index`` may be a :class:`PreparedGraph`."""
        hidden = apply_relu_dropout_(
            apply_layer(self.first, x, edge_index, edge_weight), self.training
        )
        return apply_layer(self.second, hidden, edge_index, edge_weight)


class GCN(TwoLayers):
    """Two ``GCNConv`` layers, with 64 channels, a ReLU and dropout of 0.5 between them.

    Args:
        in_channels: The number of columns of ``x``.
        out_channels: The number of logits for each node.

    Example:
        >>> from pyg_fair_impute.datasets import two_group_sbm
        >>> data = two_group_sbm(100)
        >>> GCN(10, 2)(data.x, data.edge_index).shape
        torch.Size([100, 2])
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(GCNConv, in_channels, out_channels)


def apply_relu_dropout_(x: Tensor, training: bool) -> Tensor:
    """Apply a ReLU and, if ``training``, dropout of 0.5 to ``x``, in place."""
    if not training:
        return x.relu_()
    # torch's dropout makes one random draw per element, where this makes one per eight, and on a
    # CPU it makes an MLP's epoch 2.3 to 2.7 times slower on the Recidivism and Credit graphs.
    num_words = (x.numel() + 7) // 8
    random_words = torch.empty(num_words, dtype=torch.int64, device=x.device).random_()
    random_bytes = random_words.view(torch.uint8)[: x.numel()].view(x.shape)
    # Masking one bit gives 0 or 2, which includes the rescaling by 1 / (1 − 0.5).
    return x.mul_(random_bytes.bitwise_and_(2).to(x.dtype)).relu_()
