"""The ε band ``[level, level + ε]``, which contains every group's mean after a correction."""

import numpy as np
from torch import Tensor


def compute_band_level[Array: (Tensor, np.ndarray)](
    center: Array, lowest_mean: Array, highest_mean: Array, epsilon: Array
) -> Array:
    """Return the level at which ``center`` divides the band as it divides the range of the means.

    The result is undefined where all means are equal, and ε does not bind there.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        return center - epsilon * (center - lowest_mean) / (highest_mean - lowest_mean)


def clip_to_band[Array: (Tensor, np.ndarray)](means: Array, level: Array, epsilon: Array) -> Array:
    """Return the point of the band that is nearest to each mean."""
    return means.clip(level, level + epsilon)
