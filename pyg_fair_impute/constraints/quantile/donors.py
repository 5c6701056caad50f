"""The donors of a predictive distribution: known entries, with their leave-one-out residuals."""

import torch
from torch import Tensor

from pyg_fair_impute.constraints.quantile.kernels.protocol import (
    KNOWN_FLAG,
    Donors,
    QuantileKernels,
    Rows,
)

# The nodes are in a random order, and only the first this many may be donors.
MAX_DONOR_CANDIDATES = 2**15
# The distribution of the residuals hardly changes within this fraction of their mean magnitude.
_RADIUS_FRACTION = 1 / 4
# Leaving an entry out moves its estimate by its leverage times its residual, so equal rows get
# estimates that are sorted by their values. A radius of this many times 1/k covers all of them.
_LEVERAGE_FACTOR = 4


def sort_donors(kernels: QuantileKernels, rows: Rows, estimates: Tensor) -> Donors:
    """Return the donors among the first nodes, whose leave-one-out ``estimates`` are given."""
    width = estimates.size(1)
    residuals = rows.known_values[:, :width] - estimates
    is_donor = (rows.tags[:, :width] & KNOWN_FLAG).bool() & residuals.isfinite()
    count = is_donor.sum(1)
    magnitudes = residuals.masked_fill_(~is_donor, 0).abs()
    total = _RADIUS_FRACTION * magnitudes.sum(1, dtype=torch.float64)
    radius = (total + _LEVERAGE_FACTOR * magnitudes.amax(1).double()) / count.clamp(min=1)
    order = kernels.argsort_estimates(estimates.masked_fill_(~is_donor, torch.inf), rows.salt)
    order = order[:, : max(1, int(count.max()))].long()
    return Donors(estimates.gather(1, order), residuals.gather(1, order), count, radius)
