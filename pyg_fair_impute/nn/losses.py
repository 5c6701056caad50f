"""The supervised loss, for one logit or for one per class."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy


def compute_classification_loss(logits: Tensor, y: Tensor) -> Tensor:
    """Return the mean cross-entropy, which is binary if ``logits`` has one value per node."""
    if logits.numel() == len(logits):
        return binary_cross_entropy_with_logits(logits.flatten(), y.flatten().to(logits.dtype))
    # With nodes as the last dimension, the softmax is vectorized over them, not over a few classes.
    return cross_entropy(logits.t()[None], y.flatten().long()[None])
