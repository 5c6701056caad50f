"""Standardized columns (z-scores), for the imputers that combine different columns."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.core.state import StateKey
from pyg_fair_impute.linalg import (
    ColumnIndex,
    map_rows,
    put_columns,
    reduce_segments,
    select_entries,
    sum_rows,
    take_columns,
    to_slice,
    tracks_grad,
)

COLUMN_SCALES = StateKey[tuple[Tensor, Tensor]]("range and relative deviation of each column")
VARYING_COLUMNS = StateKey[Tensor]("indices of the varying columns")


@dataclass(frozen=True, eq=False)
class StandardizedColumns:
    """Selected columns of a problem, standardized by the mean and deviation of the known values.

    Attributes:
        columns: The indices of the C columns in ``problem.x``.
        z: [N, C], with zero on the missing entries and in a constant column.
        missing: [N, C], boolean.
        std: [graphs, C], the standard deviation, or 1 in a constant column.
    """

    problem: Problem
    columns: ColumnIndex
    z: Tensor
    missing: Tensor
    std: Tensor

    @classmethod
    def from_problem(
        cls, problem: Problem, columns: Tensor, dtype: torch.dtype
    ) -> "StandardizedColumns":
        """Standardize ``columns`` of ``problem.x``. ``z`` gets ``dtype``."""
        graphs = problem.graphs
        column_index = to_slice(columns)
        x = take_columns(problem.x, column_index)
        missing = take_columns(problem.missing, column_index)
        mean = graphs.spread(problem.mean[:, column_index])
        value_range, relative_std = problem.memory.learn_value(
            COLUMN_SCALES, lambda: _compute_column_scales(problem, column_index, x, missing, mean)
        )
        z = map_rows(
            lambda std, *rows: (_center_and_scale(*rows) / std).to(dtype),
            graphs.spread(relative_std),
            x,
            missing,
            mean,
            graphs.spread(value_range),
        )
        return cls(problem, column_index, z, missing, value_range * relative_std)

    def standardize_table(self, table: Tensor) -> Tensor:
        """Standardize ``table`` [graphs, F] in these columns, and spread it over the nodes."""
        mean = self.problem.mean[:, self.columns].detach()
        return self.problem.graphs.spread((table[:, self.columns] - mean) / self.std.detach())

    def destandardize_values(self, z: Tensor) -> Tensor:
        """Return ``z`` [N, C] in the units and dtype of ``problem.x``."""
        problem = self.problem
        return map_rows(
            lambda mean, std, z: torch.addcmul(mean, std, z).to(problem.x.dtype),
            problem.graphs.spread(problem.mean[:, self.columns]),
            problem.graphs.spread(self.std),
            z,
        )

    def build_matrix(self, z: Tensor) -> Tensor:
        """Return a matrix [N, F] with ``z`` destandardized in these columns, and else the mean."""
        problem, values = self.problem, self.destandardize_values(z)
        if values.shape == problem.x.shape:
            return values
        matrix = problem.graphs.spread(problem.mean.to(values.dtype)).expand_as(problem.x).clone()
        put_columns(matrix, self.columns, values)
        return matrix

    def build_estimate(self, z: Tensor) -> Estimate:
        """Return the estimate filled from ``z`` in these columns, and the mean elsewhere."""
        problem, values = self.problem, self.destandardize_values(z)
        filled_columns = select_entries(
            self.missing,
            values,
            take_columns(problem.x, self.columns),
            out=None if tracks_grad(values) else values,
        )
        if filled_columns.shape == problem.x.shape:
            x = filled_columns
        else:
            x = problem.filled()
            put_columns(x, self.columns, filled_columns)
        return Estimate(problem, x, problem.missing, owned=True)


def find_varying_columns(problem: Problem) -> Tensor:
    """Return the indices of the columns whose known values are not all equal in some graph."""
    return problem.memory.learn_value(
        VARYING_COLUMNS, lambda: (problem.known.range > 0).any(0).nonzero()[:, 0]
    )


def _compute_column_scales(
    problem: Problem, columns: ColumnIndex, x: Tensor, missing: Tensor, mean: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the range [graphs, C] of ``x``, and its standard deviation divided by that range.

    Dividing by the range first keeps the squares from overflowing. Both are 1 in a constant column.
    """
    graphs = problem.graphs
    value_range = problem.known.range.detach()[:, columns]
    is_varying = value_range > 0
    value_range = value_range.where(is_varying, 1)
    sum_squares = partial(sum_rows, lambda *rows: _center_and_scale(*rows).square().sum(1))
    squares = reduce_segments(graphs, sum_squares, x, missing, mean, graphs.spread(value_range))
    variance = squares / problem.known.size[:, columns].clamp(min=1)
    return value_range, variance.where(is_varying, 1).sqrt()


def _center_and_scale(x: Tensor, missing: Tensor, mean: Tensor, scale: Tensor) -> Tensor:
    """Return ``(x - mean) / scale``, with zero on the missing entries."""
    centered = x - mean
    # ``scale`` is zero in the rows that pad a stack.
    return select_entries(
        missing.flatten(0, -2), centered.new_zeros(1, 1), centered.flatten(0, -2)
    ).view_as(x) / scale.where(scale > 0, 1)
