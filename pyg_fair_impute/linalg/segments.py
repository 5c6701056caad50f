"""Reductions over segments of rows, such as the graphs of a batch or connected components."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.linalg.backends import select_backend

# The relative rounding error to assume for a long float64 sum.
MIN_ROUNDING_ERROR = 2.0**-44

_KERNEL_DTYPES = (torch.float32, torch.float64)


class Summary(NamedTuple):
    """Float64 statistics of shape [segments, columns]. An empty segment has low > high."""

    size: Tensor
    total: Tensor
    low: Tensor
    high: Tensor

    @property
    def mean(self) -> Tensor:
        """The mean, or zero for an empty segment."""
        return self.total / self.size.clamp(min=1)

    @property
    def range(self) -> Tensor:
        """The maximum minus the minimum, or zero for an empty segment."""
        return (self.high - self.low).clamp(min=0)

    @property
    def magnitude(self) -> Tensor:
        """The largest absolute value, or zero for an empty segment."""
        return torch.maximum(self.high, -self.low).clamp(min=0).abs()


@dataclass(frozen=True, eq=False)
class Segments:
    """A partition of rows. ``index`` gives each row's segment, and is None if there is only one."""

    index: Tensor | None
    count: int
    num_rows: int
    device: torch.device

    @classmethod
    def from_index(cls, index: Tensor, count: int) -> "Segments":
        return cls(index, count, len(index), index.device)

    @cached_property
    def sizes(self) -> Tensor:
        """The number of rows in each segment."""
        if self.index is None:
            return torch.full((1,), self.num_rows, device=self.device)
        if self.index.is_cpu:
            return torch.bincount(self.index, minlength=self.count)
        # On a GPU, bincount would synchronize to read the minimum and maximum index.
        return self.sum(torch.ones_like(self.index)).long()

    @property
    def positions(self) -> Tensor:
        """Each row's index within its segment. The rows of a segment must be contiguous."""
        row_index = torch.arange(self.num_rows, device=self.device)
        if self.index is None:
            return row_index
        return row_index - self.spread(self.sizes.cumsum(0) - self.sizes)

    def spread(self, table: Tensor) -> Tensor:
        """Return the row of ``table`` for each row's segment, in a shape that broadcasts."""
        return table if self.index is None else table.index_select(0, self.index)

    def sum(self, values: Tensor) -> Tensor:
        """Return each segment's sum of ``values``, in float64."""
        entry_count = values.numel() if values.dim() == 2 and values.dtype in _KERNEL_DTYPES else 0
        return select_backend(entry_count, values).sum_segments(values, self.index, self.count)

    def all(self, flags: Tensor) -> Tensor:
        """Return whether all ``flags`` are true, for each segment and column."""
        assert self.index is not None
        return select_backend(flags.numel(), flags).reduce_all_segments(
            flags, self.index, self.count
        )

    def summarize(self, x: Tensor, skip: Tensor | None = None) -> Summary:
        """Return the statistics of ``x`` per segment and column, omitting the mask ``skip``."""
        backend = select_backend(x.numel(), x)
        return Summary(*backend.summarize_segments(x, skip, self.index, self.count))
