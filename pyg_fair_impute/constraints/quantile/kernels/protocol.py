"""The functions that each implementation of the quantile kernels provides."""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from pyg_fair_impute.constraints.quantile.quantile_map import QuantileMap

# Each row's lowest and highest value that may be assigned, each [R].
Limits = tuple[Tensor, Tensor]

# An entry's int16 tag is its cell times ``CELL_STRIDE``, plus its flags.
FREE_FLAG, KNOWN_FLAG, PREDICTED_FLAG, CELL_STRIDE = 1, 2, 4, 8

# An entry has at least this many donors, and draws at most this many values.
MIN_DONOR_COUNT = 8
# Each entry draws as many values as fit in this total, and at least one.
DRAW_BUDGET = 4096
# Its multiples spread the entries' draws evenly over their donors.
GOLDEN_FRACTION = 0.6180339887498949


def warp_rank(fraction: Any) -> Any:
    """Map a rank in (0, 1) to its position among the bins, which are narrower in the tails.

    Estimates beyond the known range collect on the few extreme values, which lie far apart, and a
    bin would spread them over all of its values. It runs on tensors, and compiled on scalars.
    """
    # The offset keeps the median off an edge, where devices might round differently.
    return (1 + fraction + fraction**0.5 - (1 - fraction) ** 0.5) / 3 + 1e-9


class Rows(NamedTuple):
    """A block of ``Entries``, with one column of one graph in each of R rows.

    Attributes:
        x, known_values, tags: [R, n]. The first two may be one tensor.
        low, high: [R], the range of the values that may be assigned.
        epsilon, salt: [R]. The salt shuffles ties.
    """

    x: Tensor
    known_values: Tensor
    tags: Tensor
    low: Tensor
    high: Tensor
    epsilon: Tensor
    salt: Tensor


class Donors(NamedTuple):
    """Each row's first ``size`` leave-one-out ``estimates``, sorted, and their ``residuals``.

    An entry's donors are those within ``radius`` of its estimate, or else the nearest by rank.
    """

    estimates: Tensor
    residuals: Tensor
    size: Tensor
    radius: Tensor


class BinnedValues(NamedTuple):
    """Each row's known values, in K bins that never separate equal values.

    Attributes:
        values: [R, n], sorted, then clamped. Those after the last bin are undefined.
        edges: [R, K + 1], where each bin starts. A row with fewer than K bins ends in empty ones.
        totals: [R, K], each bin's sum in float64.
        counts: [R, K, cells, 2], each cell's fixed and free entries in the bin.
        cell_totals: [R, cells, 2], the sums of each cell's fixed and free entries, in float64.
    """

    values: Tensor
    edges: Tensor
    totals: Tensor
    counts: Tensor
    cell_totals: Tensor


class QuantileKernels(Protocol):
    """The kernels of matching, and of the fitted map.

    ``cell_starts`` [R, cells + 1] gives the interval of each cell's free entries in ``quantiles``.
    """

    def argsort_estimates(self, x: Tensor, salt: Tensor) -> Tensor:
        """Return the indices that sort each row, with ties shuffled by its ``salt``."""

    def bin_known_values(
        self, rows: Rows, order: Tensor, cell_count: int, bin_count: int
    ) -> BinnedValues:
        """Bin the ranks by ``warp_rank``. A run of equal values goes by its middle rank.

        The counts and totals of the free entries are left at zero.
        """

    def assign_predictive_quantiles(
        self, rows: Rows, order: Tensor, bins: BinnedValues, donors: Donors | None
    ) -> BinnedValues:
        """Write the quantiles of the free entries' pooled draws to ``rows.x``, in ``order``.

        A predicted entry draws its estimate plus a donor's residual. Any other draws one of the two
        known values around its estimate, with that as the expectation. Each quantile becomes the
        nearest known value. Returns ``bins`` with the counts and totals of the free entries.
        """

    def sample_quantiles(
        self, bins: BinnedValues, cdf: Tensor, cell_starts: Tensor, rank_offset: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each cell's values in ascending order [R, n], and their sum [R, cells].

        The r-th of u is the quantile at ``(r + rank_offset) / u`` of ``cdf`` [R, cells, K].
        """

    def assign_quantiles(
        self,
        quantiles: Tensor,
        cell_starts: Tensor,
        sum_deficit: Tensor,
        box: Limits,
        tags: Tensor,
        order: Tensor,
        out: Tensor,
    ) -> None:
        """Shift each cell's ranks until its sum has gained ``sum_deficit``, and write them.

        A shift drops values at one end, and appends the limit of ``box`` at the other. The
        remainder interpolates one more value. This overwrites ``quantiles`` and ``order``.
        """

    def apply_quantile_map(
        self,
        quantile_map: QuantileMap,
        x: Tensor,
        is_mapped: Tensor,
        inexact: Tensor,
        row_hashes: Tensor,
        group_index: Tensor,
        out: Tensor,
    ) -> None:
        """Write the map's values for the entries of ``x`` [N, F] that are in ``is_mapped``."""

    def compute_sample_keys(
        self,
        quantile_map: QuantileMap,
        block: slice,
        x: Tensor,
        is_sampled: Tensor,
        inexact: Tensor,
        row_hashes: Tensor,
    ) -> Tensor:
        """Return the float32 keys of ``x`` [C, N], and infinity outside ``is_sampled``."""
