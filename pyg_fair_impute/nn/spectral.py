"""Spectral normalization of every linear layer in a model."""

import torch
import torch_geometric
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.nn.utils.parametrizations import spectral_norm
from torch.nn.utils.parametrize import is_parametrized


def apply_spectral_norm(model: Module) -> None:
    """Parametrize each ``Linear`` of ``model`` to divide its weight by its spectral norm."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if is_parametrized(child, "weight"):
                continue
            if not isinstance(child, torch.nn.Linear | torch_geometric.nn.Linear):
                continue
            if is_lazy(child.weight):
                raise ValueError(
                    "A layer of unknown size cannot be normalized: give the encoder its "
                    f"in_channels, or run it once first (got a lazy layer {name!r})"
                )
            setattr(parent, name, spectral_norm(_to_torch_linear(child)))


def _to_torch_linear(layer: torch.nn.Linear | torch_geometric.nn.Linear) -> torch.nn.Linear:
    """Return a ``torch.nn.Linear`` that shares the parameters of ``layer``.

    PyG's ``Linear`` saves and loads its weight by name, which loses a parametrized weight.
    """
    if isinstance(layer, torch.nn.Linear):
        return layer
    converted = torch.nn.Linear(layer.in_channels, layer.out_channels, device="meta")
    converted.weight = layer.weight
    converted.bias = layer.bias
    vars(converted).update(in_channels=layer.in_channels, out_channels=layer.out_channels)
    return converted
