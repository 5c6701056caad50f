"""The state of a solve on a GPU, and the kernel launches of its iterations."""

import logging
from math import inf
from typing import ClassVar

import torch
from torch import Tensor

from pyg_fair_impute.linalg.backends.torch.jacobi import JacobiPCGState
from pyg_fair_impute.linalg.backends.triton import kernels
from pyg_fair_impute.linalg.backends.triton.launch import Launch, Tiling
from pyg_fair_impute.linalg.solve.operator import CsrMatrix
from pyg_fair_impute.linalg.solve.system import ErrorNorm
from pyg_fair_impute.linalg.tensors import cache_on_owner

logger = logging.getLogger(__name__)

# The tilings of update_direction, update_solution and check_convergence, by maximum column count.
# Triton 3.6 cannot compile check_convergence for a tile of 32 × 16.
TILINGS = {
    4: (Tiling(32, 4, 1024), Tiling(128, 4, 256), Tiling(32, 4, 2048)),
    32: (Tiling(16, 16, 1024), Tiling(64, 16, 256), Tiling(16, 16, 2048)),
    inf: (Tiling(8, 64, 1024), Tiling(16, 64, 256), Tiling(8, 64, 2048)),
}
# An iteration in which no column is active costs three empty launches.
_MIN_CHECK_INTERVAL = 6
_MAX_CHECK_INTERVAL = 64


class FusedPCGState(JacobiPCGState):
    """Jacobi's state with iterations in Triton. Torch computes the residual that proves the bound.

    Attributes:
        usable: False once a kernel has failed to compile. Torch runs the iterations from then on.
    """

    usable: ClassVar[bool] = True
    _threshold: Tensor | float

    @property
    def method(self) -> str:
        return "jacobi_triton" if self.usable else super().method

    def get_check_interval(self, iteration_count: int) -> int:
        if not self.usable:
            return super().get_check_interval(iteration_count)
        return min(max(_MIN_CHECK_INTERVAL, iteration_count // 2), _MAX_CHECK_INTERVAL)

    def recompute_residual(self) -> tuple[Tensor, Tensor]:
        # If a faulty kernel had changed the fixed entries, the bound would be for another system.
        torch.where(self._operator.free, self.y, self._initial_y, out=self.y)
        return super().recompute_residual()

    def compute_initial_residual(self) -> tuple[Tensor, Tensor]:
        """Compute the first residual without float64, since it only sets the first direction."""
        self._initial_y = self.y
        self.y = self.y.clone(memory_format=torch.contiguous_format)
        self._s = self._operator.compute_residual(self.y, self._system.rhs, self.y.dtype)
        return self._compute_rho_and_bound()

    def reset_direction(self, rho: Tensor, active: Tensor) -> None:
        super().reset_direction(rho, active)
        self._launches: list[Launch] = []

    def run_iteration(self, threshold: Tensor | float) -> Tensor:
        if not self.usable:
            return super().run_iteration(threshold)
        launches = self._launches or self._prepare_launches(threshold)
        if threshold is not self._threshold:
            self._scalars[kernels.THRESHOLD.value] = self._threshold = threshold
        try:
            with torch.cuda.device_of(self.y):
                for launch in launches:
                    launch()
        except Exception:  # A missing C compiler or an old GPU may raise any exception type.
            logger.info("Triton cannot run; falling back to torch", exc_info=True)
            FusedPCGState.usable = False
            return torch.zeros_like(self._active)
        return self._active_row

    def _prepare_launches(self, threshold: Tensor | float) -> list[Launch]:
        """Allocate the buffers, bind the launches, and return those of the first iteration.

        The first iteration has one more launch, which sums the hubs' edge chunks.
        """
        y = self.y
        num_nodes, width = y.shape
        matrix = self._operator.adjacency
        row_order, chunk_rows = _build_row_layout(matrix)
        chunk_count = len(chunk_rows)
        weight, degree = _cast_weight_and_degree(matrix, y.dtype)
        damping = self._operator.damping
        damping = damping.view(torch.uint8) if damping.dtype == torch.bool else damping.to(y.dtype)
        damping = damping.contiguous()
        s = self._s = self._s.contiguous()
        scalars = self._scalars = self._build_scalar_table(threshold)
        self._threshold = threshold
        self._active_row = scalars[kernels.ACTIVE.value]

        direction_tiling, solution_tiling, check_tiling = next(
            tilings for max_width, tilings in TILINGS.items() if width <= max_width
        )
        direction_programs = direction_tiling.count_programs(num_nodes)
        solution_programs = solution_tiling.count_programs(num_nodes)
        check_programs = check_tiling.count_programs(chunk_count) + 1

        def allocate_rows(row_count: int) -> Tensor:
            return y.new_empty(max(1, row_count), width)

        p = allocate_rows(num_nodes)
        q = allocate_rows(num_nodes)
        chunk_sums = allocate_rows(chunk_count)
        partial_curvature = allocate_rows(direction_programs)
        partial_rho = allocate_rows(solution_programs)
        partial_max = allocate_rows(solution_programs)
        edges = matrix.rowptr, matrix.col, weight

        def bind_check(update_scalars: int) -> Launch:
            return Launch(
                kernels.check_convergence, check_tiling, check_programs, width,
                chunk_rows, *edges, s, chunk_sums, scalars, partial_rho, partial_max,
                solution_programs, update_scalars, chunk_count,
            )  # fmt: skip

        self._launches = [
            Launch(
                kernels.update_direction, direction_tiling, direction_programs, width,
                row_order, *edges, degree, damping, s, p, q, chunk_sums, scalars,
                partial_curvature, num_nodes,
            ),
            Launch(
                kernels.update_solution, solution_tiling, solution_programs, width,
                degree, damping, y, s, p, q, scalars, partial_curvature, partial_rho, partial_max,
                direction_programs, num_nodes,
            ),
            bind_check(update_scalars=1),
        ]  # fmt: skip
        return [bind_check(update_scalars=0), *self._launches]

    def _build_scalar_table(self, threshold: Tensor | float) -> Tensor:
        """Build the kernels' ``scalars``. A bound that does not apply gets an infinite factor."""
        zero = torch.zeros_like(self._rho, dtype=torch.float64)
        infinity = zero + torch.inf
        max_factor = infinity if self._system.error_norm is ErrorNorm.ENERGY else self._max_factor
        energy_factor = infinity if self._energy_factor is None else self._energy_factor
        active = self._active
        rows = self._rho, active, active, zero, zero, zero + threshold, max_factor, energy_factor
        return torch.stack([row.expand_as(zero) for row in rows])


@cache_on_owner
def _build_row_layout(matrix: CsrMatrix) -> tuple[Tensor, Tensor]:
    """Return the rows by descending length, and the row in which each edge chunk begins."""
    chunk_rows = matrix.row[:: kernels.CHUNK_SIZE.value].to(torch.int32, copy=True).contiguous()
    return matrix.rowptr.diff().argsort(descending=True, stable=True), chunk_rows


@cache_on_owner
def _cast_weight_and_degree(matrix: CsrMatrix, dtype: torch.dtype) -> tuple[Tensor | None, Tensor]:
    weight = None if matrix.weight is None else matrix.weight.detach().to(dtype).contiguous()
    return weight, matrix.positive_degree.detach().to(dtype)
