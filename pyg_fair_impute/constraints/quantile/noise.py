"""Noise in the order of the estimates, where ε binds and the estimates follow from their rows.

A group's value is then a function of the row that differs from the other groups', so a classifier
reads the group from the row and its value. Noise hides that difference. An entry's sort key becomes
``(1 − w) · rank + w · uniform``, and the values to assign, and so the gaps, stay the same.
"""

import torch
from torch import Tensor

from pyg_fair_impute.constraints.quantile.kernels.protocol import (
    FREE_FLAG,
    Donors,
    QuantileKernels,
    Rows,
)
from pyg_fair_impute.constraints.tie_breaking import pack_sort_key


def compute_noise_weight(donors: Donors, shift: Tensor) -> Tensor:
    """Return ``w`` for each row. The noise's deviation is ``shift``, or the residuals' if smaller.

    ``shift`` is the distance by which ε separates two groups' values.
    """
    count = donors.size.clamp(min=1)[:, None]
    is_donor = torch.arange(donors.estimates.size(1), device=count.device) < donors.size[:, None]

    def compute_std(values: Tensor) -> Tensor:
        values = values.double().where(is_donor, 0)
        deviations = (values - values.sum(1, keepdim=True) / count).where(is_donor, 0)
        scale = deviations.abs().amax(1, keepdim=True).clamp(min=torch.finfo(values.dtype).tiny)
        return (scale * ((deviations / scale).square().sum(1, keepdim=True) / count).sqrt())[:, 0]

    noise = compute_std(donors.residuals).minimum(shift)
    return (noise / (noise + compute_std(donors.estimates))).nan_to_num_(0)


def add_noise(kernels: QuantileKernels, rows: Rows, order: Tensor, weight: Tensor) -> Tensor:
    """Return ``order`` after adding noise of this ``weight`` to the free entries' ranks."""
    order = order.long()
    ranks = (rows.tags.gather(1, order) & FREE_FLAG).cumsum(1, dtype=torch.float64)
    draws = pack_sort_key(0, order, ~rows.salt[:, None]).double().div_(2**32)
    keys = ranks.div_(ranks[:, -1:].clamp(min=1)).lerp_(draws, weight[:, None])
    return kernels.argsort_estimates(torch.empty_like(keys).scatter_(1, order, keys), rows.salt)
