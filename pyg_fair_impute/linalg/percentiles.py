"""The range between a column's 5th and 95th percentiles, which is robust to outliers."""

from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.linalg.segments import Segments, Summary
from pyg_fair_impute.linalg.sorting import argsort_rows, sort_rows, to_ordinal, to_sortable_bits

_TAIL_FRACTION = 0.05
# The approximate number of values that are sorted per segment and column.
_SAMPLE_SIZE = 128
# Sorting entire columns is faster while they are at most this many times the sample size.
_MAX_PADDING_FACTOR = 4
# An outlier lies more than this many widths outside the range.
_FENCE_FACTOR = 10
_MIN_VALUES_FOR_FENCES = 20
# Its multiples modulo 1 are equidistributed, and do not alias with periodic patterns in the rows.
_INVERSE_GOLDEN_RATIO = 0.6180339887498949


class PercentileRange(NamedTuple):
    """The 5th and the 95th percentile, and the number of values that they were computed from."""

    low: Tensor
    high: Tensor
    size: Tensor

    @classmethod
    def from_sorted(
        cls, sorted_values: Tensor, start: Tensor | int, size: Tensor
    ) -> "PercentileRange":
        """Read the percentiles of sorted runs ``[start, start + size)`` in the last dimension."""
        last_index = (size - 1).clamp(min=0)
        tail_count = torch.minimum((last_index * _TAIL_FRACTION).ceil().long(), last_index // 2)
        low = sorted_values.gather(-1, start + tail_count).double()
        high = sorted_values.gather(-1, start + (last_index - tail_count)).double()
        return cls(low, high, size)

    def get_width(self, default: Tensor) -> Tensor:
        """Return ``high − low``, or ``default`` where that is not positive."""
        return (self.high - self.low).where(self.high > self.low, default)

    def get_outlier_fences(self) -> tuple[Tensor, Tensor]:
        """Return the bounds beyond which values are outliers.

        They are infinite where the range has zero width, or comes from too few values.
        """
        margin = _FENCE_FACTOR * (self.high - self.low)
        margin = margin.where((margin > 0) & (self.size >= _MIN_VALUES_FOR_FENCES), torch.inf)
        return self.low - margin, self.high + margin


def estimate_percentile_range(
    x: Tensor, skip: Tensor, segments: Segments, summary: Summary
) -> PercentileRange:
    """Estimate the range [segments, F] from a deterministic sample of the entries not in ``skip``.

    ``summary`` is ``segments.summarize(x, skip)``.
    """
    x = x.detach()
    index = segments.index
    column_count = x.size(1)
    # Sampling would select the same entries here. A GPU samples, to avoid a synchronization.
    if len(x) <= _SAMPLE_SIZE or (x.is_cpu and summary.size.max() <= _SAMPLE_SIZE):
        sample_mask = ~skip
    else:
        rate = (_SAMPLE_SIZE / summary.size).where(summary.size > 0, 0)
        uniform = (segments.positions.double() * _INVERSE_GOLDEN_RATIO).frac_()[:, None]
        rows = (uniform < segments.spread(rate.amax(1, keepdim=True))).nonzero()[:, 0]
        x = x[rows]
        if index is not None:
            index = index[rows]
            rate = rate[index]
        sample_mask = (uniform[rows].float() < rate.float()) & ~skip[rows]

    if index is None and sample_mask.numel() <= _MAX_PADDING_FACTOR * _SAMPLE_SIZE * column_count:
        sorted_values = sort_rows(x.where(sample_mask, torch.inf).t())
        sorted_values = torch.nn.functional.pad(sorted_values, (0, 1))
        low, high, size = PercentileRange.from_sorted(sorted_values, 0, sample_mask.sum(0)[:, None])
        return PercentileRange(low.t(), high.t(), size.t())

    # One sort serves all segments and columns: a key holds the run's index above the value.
    row, column = sample_mask.nonzero().unbind(1)
    values = x[row, column]
    run_index = column if index is None else column + column_count * index[row]
    order = argsort_rows((run_index << 32) + to_ordinal(to_sortable_bits(values[None])[0].long()))
    size = Segments(index, segments.count, len(x), x.device).sum(sample_mask).long().flatten()
    sorted_values = torch.nn.functional.pad(values[order], (0, 1))
    flat_range = PercentileRange.from_sorted(sorted_values, size.cumsum(0) - size, size)
    return PercentileRange(*(field.view_as(summary.size) for field in flat_range))
