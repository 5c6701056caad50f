"""Sum-preserving rounding of imputed values, by the largest remainder method."""

import numpy as np
import torch

from pyg_fair_impute.linalg.tensors import mix64_


def round_preserving_sums(
    values: np.ndarray, low: np.ndarray, high: np.ndarray, group_index: np.ndarray
) -> np.ndarray:
    """Round each value to its ``low`` or its ``high``. Those nearest to ``high`` are rounded up.

    The sum of each group in ``group_index`` changes by at most half a step. Rounding to the nearest
    would turn a 0/1 column with estimates of 0.3 into zeros, and could open a gap between groups.
    """
    step = high - low
    fraction = (values - low) / np.where(step > 0, step, 1)
    tie_break_keys = mix64_(torch.arange(1, len(values) + 1)).numpy()
    order = np.lexsort((tie_break_keys, -fraction, group_index))
    sorted_step = step[order]
    sorted_group = group_index[order]
    # The exclusive prefix sum of the steps, restarted in each group.
    prefix_sum = sorted_step.cumsum() - sorted_step
    prefix_sum -= prefix_sum[sorted_group.searchsorted(sorted_group)]
    group_remainder = np.bincount(group_index, values - low)
    round_up_mask = np.empty(len(values), bool)
    round_up_mask[order] = prefix_sum + sorted_step / 2 < group_remainder[sorted_group]
    return np.where(round_up_mask & (fraction > 0), high, low)


def round_to_integers(values: np.ndarray, group_index: np.ndarray) -> np.ndarray:
    """Round ``values`` to integers, changing each group's sum by at most 1/2."""
    return round_preserving_sums(values, np.floor(values), np.ceil(values), group_index)
