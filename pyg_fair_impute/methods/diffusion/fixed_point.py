"""The fixed point of a ``Diffusion``, solved for one block of columns at a time."""

from functools import cached_property

import torch
from torch import Tensor

from pyg_fair_impute.core import Problem
from pyg_fair_impute.core.tolerance import get_error_floors
from pyg_fair_impute.linalg import (
    AffineScaling,
    ColumnIndex,
    ErrorNorm,
    NotConvergedError,
    Operator,
    Solver,
    SolverOptions,
    find_connected_components,
    fits_dense_solve,
    iter_column_blocks,
    map_rows,
    put_columns,
    remap_failed_columns,
    select_entries,
    select_needed_columns,
    take_columns,
    to_slice,
    tracks_grad,
)
from pyg_fair_impute.methods.diffusion.averaging import Diffusion


class FixedPoint:
    """The linear solves of one diffusion on one problem.

    Errors are root-mean-square, over each graph and column.

    Args:
        has_energy_projection: Whether a projection in the objective's energy norm will follow.
    """

    def __init__(
        self,
        problem: Problem,
        diffusion: Diffusion,
        options: SolverOptions,
        has_energy_projection: bool = False,
    ) -> None:
        self.diffusion = diffusion
        self.options = options
        self.has_energy_projection = has_energy_projection
        self._problem = problem
        self._components = find_connected_components(diffusion.adjacency, problem.x)
        self._norm_weight = problem.graphs.spread(
            problem.graphs.sizes[:, None].double().reciprocal_()
        )
        if diffusion.symmetric:
            self._norm_weight = self._norm_weight * diffusion.adjacency.degree.detach()
            self._column_scale = problem.known.magnitude.detach()
        else:
            self._column_scale = problem.known.range.detach()

    @cached_property
    def has_shared_mask(self) -> bool:
        """Whether all columns are missing on the same nodes, and so have the same operator."""
        known_count = self._problem.known.size
        missing = self._problem.missing
        return bool((known_count == known_count[:, :1]).all() and (missing == missing[:, :1]).all())

    def solve(self, allowed_error: Tensor) -> Tensor:
        """Return the filled matrix, within ``allowed_error`` [graphs, F] of the exact one."""
        filled = self._problem.filled()
        for columns in self.options.progress.track_items(self._list_column_blocks()):
            with remap_failed_columns(columns, filled.size(1)):
                block = take_columns(filled, columns)
                self._solve_block(block, columns, allowed_error)
                # A slice gives a view, which the solve has already written through.
                if isinstance(columns, Tensor):
                    put_columns(filled, columns, block)
        return filled

    def apply_inverse(self, rhs: Tensor, columns: Tensor, tol: float) -> tuple[Tensor, Tensor]:
        """Return ``H⁻¹ rhs`` and a bound on its error, as ``Hessian.apply_inverse`` specifies."""
        diffusion = self.diffusion
        column_index = to_slice(columns)
        with remap_failed_columns(column_index, self._problem.x.size(1)):
            solver = self._build_solver(column_index)
            if diffusion.symmetric:
                scale = diffusion.sqrt_degree.to(rhs.dtype)
                solution, error = solver.apply_inverse(rhs * scale, tol)
                solution = solution * scale
            else:
                solution, error = solver.apply_inverse(rhs, tol)
        unreachable = take_columns(self._problem.missing, column_index) & ~solver.operator.free
        stiffness = diffusion.compute_unreachable_stiffness(self._problem.graphs).to(rhs.dtype)
        unreachable_solution = map_rows(torch.div, rhs, stiffness)
        return select_entries(unreachable, unreachable_solution, solution.to(rhs.dtype)), error

    def _list_column_blocks(self) -> list[ColumnIndex]:
        """Return the columns that need a solve, in blocks."""
        problem = self._problem
        diffusion = self.diffusion
        # On a small matrix, selecting the columns takes longer than solving for all of them.
        if fits_dense_solve(problem.x):
            return [slice(0, problem.x.size(1))]
        needs_solve = problem.known.size > 0
        if not diffusion.beta:
            needs_solve &= problem.known.size < problem.graphs.sizes[:, None]
        if not tracks_grad(problem.x, diffusion.adjacency.weight):
            needs_solve &= self._column_scale > 0
        needs_solve = needs_solve.any(0)
        if needs_solve.all():
            return list(iter_column_blocks(len(problem.x), len(needs_solve), needs_solve.device))
        columns = select_needed_columns(needs_solve)
        blocks = iter_column_blocks(len(problem.x), len(columns), columns.device)
        return [to_slice(columns[block]) for block in blocks]

    def _solve_block(self, filled: Tensor, columns: ColumnIndex, allowed_error: Tensor) -> None:
        """Overwrite the free entries of ``filled``, which holds ``columns`` of the problem.

        A column that does not converge is solved again with the next larger error floor.
        """
        allowed_error = allowed_error[:, columns]
        allowed_error = allowed_error.where(allowed_error > 0, self.options.tol)
        column_scale = self._column_scale[:, columns]
        solver = self._build_solver(columns)
        min_floor, *fallback_floors = get_error_floors(self.options.tol)
        allowed_error = allowed_error.maximum(min_floor * column_scale)
        while True:
            scaling = self._build_scaling(filled, columns, allowed_error)
            rhs = None
            if self.diffusion.beta:
                rhs = (1 - solver.operator.damping) * scaling.normalize_values(filled.clone())
            try:
                solver.solve(filled, rhs, (column_scale / allowed_error).amax(0), scaling)
                return
            except NotConvergedError as failure:
                for floor in fallback_floors:
                    min_error = floor * column_scale * failure.columns
                    if (min_error > allowed_error).any():
                        allowed_error = allowed_error.maximum(min_error)
                        break
                else:
                    raise

    def _build_scaling(
        self, filled: Tensor, columns: ColumnIndex, allowed_error: Tensor
    ) -> AffineScaling:
        """Return the change of variables that centres ``filled`` and makes ``allowed_error`` 1."""
        problem = self._problem
        graphs = problem.graphs
        if not self.diffusion.symmetric:
            mean = problem.mean.detach()[:, columns]
            # The exact solution is a weighted mean, so clipping to this range only reduces error.
            low = problem.known.low.detach()[:, columns]
            high = problem.known.high.detach()[:, columns]
            return AffineScaling(graphs.index, mean, allowed_error, (low, high))
        # A step preserves multiples of D^½ 1. The centre is the one nearest the known values.
        missing = take_columns(problem.missing, columns)
        degree = self.diffusion.adjacency.degree.detach()
        squared_norm = graphs.summarize(
            degree.to(filled.dtype).expand_as(filled), skip=missing
        ).total
        inner_product = graphs.summarize(
            degree.sqrt().to(filled.dtype) * filled.detach(), skip=missing
        ).total
        center = (inner_product / squared_norm).nan_to_num(0, 0, 0)
        return AffineScaling(graphs.index, center, allowed_error, scale=self.diffusion.sqrt_degree)

    def _build_solver(self, columns: ColumnIndex) -> Solver:
        error_norm = ErrorNorm.ENERGY if self.has_energy_projection else ErrorNorm.WEIGHTED_L2
        return Solver(self._build_operator(columns), self._problem.graphs, self.options, error_norm)

    def _build_operator(self, columns: ColumnIndex) -> Operator:
        """Return the operator of ``columns``. Unreachable entries are fixed, and keep the mean."""
        diffusion = self.diffusion
        components = self._components
        missing = take_columns(self._problem.missing, columns)
        if components.index is None:
            reachable = self._problem.known.size[:, columns].any(0, keepdim=True)
        else:
            reachable = components.spread(~components.all(missing))
        if diffusion.beta:
            damping = diffusion.compute_damping(missing, torch.float64) * reachable
        else:
            damping = missing & reachable
        return Operator(diffusion.adjacency, damping, self._norm_weight)
