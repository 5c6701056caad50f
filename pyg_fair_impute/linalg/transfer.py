"""Transfers between devices. Small tables are faster on the host: a launch outweighs their work."""

import numpy as np
import torch
from torch import Tensor

_MAX_HOST_ENTRIES = 2**16


def choose_table_device(entry_count: int, device: torch.device) -> torch.device:
    """Return the device for tables of ``entry_count`` entries about a matrix on ``device``."""
    return torch.device("cpu") if entry_count <= _MAX_HOST_ENTRIES else device


def transfer_tensors(device: torch.device, *tensors: Tensor) -> list[Tensor]:
    """Move ``tensors`` to ``device`` in one transfer, which does not propagate gradients.

    Their promoted dtype must represent every value exactly.
    """
    if tensors[0].device == device:
        return list(tensors)
    buffer = torch.cat([tensor.detach().flatten() for tensor in tensors]).to(device)
    chunks = buffer.split([tensor.numel() for tensor in tensors])
    return [
        chunk.view(tensor.shape).to(tensor.dtype)
        for chunk, tensor in zip(chunks, tensors, strict=True)
    ]


def to_numpy(values: Tensor) -> np.ndarray:
    return values.detach().cpu().numpy()
