"""Training, validation and test masks."""

import numpy as np
import torch
from torch import Tensor


def create_split_masks(y: Tensor, rng: np.random.Generator) -> dict[str, Tensor]:
    """Return masks that split the nodes 50/25/25, stratified by the label `y`."""
    order = rng.permutation(len(y))
    order = order[np.argsort(y.numpy()[order], kind="stable")]
    # Round-robin assignment in label order gives those fractions per label and overall.
    fold = torch.from_numpy(np.argsort(order) % 4)
    return {"train_mask": fold % 2 == 0, "val_mask": fold == 1, "test_mask": fold == 3}
