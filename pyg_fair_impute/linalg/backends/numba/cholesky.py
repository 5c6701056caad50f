"""The workspace of a solve on the CPU, and the calls to the kernels in ``sweeps``."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyg_fair_impute.linalg.backends.numba import panels, sweeps
from pyg_fair_impute.linalg.backends.numba.ordering import split_triangles
from pyg_fair_impute.linalg.backends.numba.product import get_prefetch_distance
from pyg_fair_impute.linalg.blocks import SIMD_WIDTH, get_max_panel_width
from pyg_fair_impute.linalg.numba_runtime.launch import (
    flatten_matrix,
    get_thread_count,
    split_evenly,
    to_array,
)
from pyg_fair_impute.linalg.numba_runtime.simd import make_row_dtype
from pyg_fair_impute.linalg.solve.operator import CsrMatrix
from pyg_fair_impute.linalg.solve.pcg import PCGState
from pyg_fair_impute.linalg.solve.system import AffineScaling, LinearSystem
from pyg_fair_impute.linalg.tensors import allocate_tensor, cache_on_owner

# The size of the term in ``b`` that is proportional to the degrees, relative to the norm's weights.
# This term makes max(h v / b) an estimate of the condition number.
_DEGREE_FRACTION = 0.1
# Rounding changes the smallest eigenvalue by up to this factor times epsilon times the condition
# number.
_EIGENVALUE_ERROR_FACTOR = 4
# The cost of a sweep that is independent of the panel's width, in columns.
_SWEEP_OVERHEAD = 8


class CholeskyPCGState(PCGState):
    """The state of conjugate gradients with the preconditioner and error bound of ``sweeps``."""

    def __init__(self, system: LinearSystem, dtype: torch.dtype) -> None:
        operator = system.operator
        triangles = split_triangles(operator.adjacency)
        num_nodes, width = system.x.shape
        self._x = system.x
        self._dtype = dtype
        self._width = width
        self._panel_width = _select_panel_width(num_nodes, width)
        self._panel_starts = np.arange(0, width, self._panel_width)
        self._panel_count = len(self._panel_starts)
        self._panel_bounds = split_evenly(self._panel_count)
        self._layout = triangles.order, self._panel_width, width

        self._nodes = _build_node_table(operator.norm_weight, operator.adjacency)
        # The padding edges point to one extra row of zeros.
        self._panels = self._allocate_panels(sweeps.PANEL_VECTOR_COUNT, num_nodes + 1)
        csr = *triangles.csr, get_prefetch_distance(self._panels[0, 0].nbytes)
        is_damped = operator.damping.dtype != torch.bool
        damping = self._copy_to_panels(operator.damping if is_damped else None)
        self._sweep_args = csr, self._nodes, self._panels, damping
        self._rhs = self._copy_to_panels(system.rhs)
        self._scaling = self._pack_scaling(system.scaling)

        # The kernels' per-column outputs and coefficients (alpha or beta). Each buffer has a view
        # by panel for the kernels, and a view by column for this class.
        out = np.zeros((sweeps.OUTPUT_COUNT, self._panel_count, self._panel_width))
        self._out_by_panel = _view_as_rows(out)
        self._out = out.reshape(sweeps.OUTPUT_COUNT, -1)[:, :width]
        coefficients = np.zeros((self._panel_count, self._panel_width))
        self._coefficients_by_panel = _view_as_rows(coefficients)
        self._coefficients = coefficients.reshape(-1)[:width]

        panels.initialize_panels(
            self._panel_bounds,
            *self._layout,
            *flatten_matrix(self._x),
            self._scaling,
            self._panels,
            operator.free,
        )
        null_vector = self._copy_to_panels(operator.null_vector)
        sweeps.factorize_panels(*self._sweep_args, self._rhs, null_vector, self._out_by_panel)
        self._initialize_error_bounds(system, total_edge_weight=triangles.degrees[1].sum())
        self._has_iterated = False

    @property
    def method(self) -> str:
        return "incomplete_cholesky"

    def estimate_roundoff(self, magnitude: Tensor | float) -> Tensor:
        with np.errstate(all="ignore"):
            worst_case = self._roundoff_gain * to_array(magnitude)
            typical = self._typical_roundoff
            return torch.from_numpy(np.where(typical < worst_case, typical, worst_case))

    def recompute_residual(self) -> tuple[np.ndarray, np.ndarray]:
        # The factorization computes the initial residual.
        if self._has_iterated:
            sweeps.recompute_residual(*self._sweep_args, self._rhs, self._out_by_panel)
        return self._get_rho_and_error_bound()

    def compute_solution_norm(self) -> np.ndarray:
        sweeps.compute_squared_norm(self._nodes, self._panels, self._out_by_panel)
        return np.sqrt(self._out[sweeps.SQUARED_NORM])

    def update_direction(self, beta: np.ndarray | None, active: np.ndarray) -> np.ndarray:
        self._coefficients[:] = 0 if beta is None else np.where(active, beta, 0)
        self._active_panels = np.logical_or.reduceat(active, self._panel_starts).nonzero()[0]
        sweeps.update_direction(
            self._active_panels, *self._sweep_args, self._coefficients_by_panel, self._out_by_panel
        )
        return self._out[sweeps.CURVATURE]

    def update_solution(
        self, alpha: np.ndarray, active: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        self._coefficients[:] = np.where(active, alpha, 0)
        self._has_iterated = True
        sweeps.update_solution(
            self._active_panels, *self._sweep_args, self._coefficients_by_panel, self._out_by_panel
        )
        return self._get_rho_and_error_bound()

    def write_solution(self) -> None:
        x = self._x if self._x.stride(1) == 1 else self._x.contiguous()
        panels.scatter_solution(
            split_evenly(len(x)), *self._layout, *flatten_matrix(x), self._scaling, self._panels
        )
        if x is not self._x:
            self._x.copy_(x)

    def _initialize_error_bounds(self, system: LinearSystem, total_edge_weight: float) -> None:
        """Compute the factors of the error bound and the roundoff from the factorization's output.

        The squared error is at most ``_error_factor · rᵀM⁻¹r``. The factor is NaN in the columns
        where rounding invalidates this bound.
        """
        _, max_norm_ratio, condition, trace, fixed_mean_square = self._out
        finfo = torch.finfo(self._dtype)
        null_vector = system.operator.null_vector
        is_null_vector_in_range = null_vector is None or bool(null_vector.min() > finfo.tiny**0.5)
        with np.errstate(all="ignore"):
            eigenvalue_error = _EIGENVALUE_ERROR_FACTOR * finfo.eps * condition
            is_valid = is_null_vector_in_range & (eigenvalue_error < 0.5)
            factor = np.where(is_valid, max_norm_ratio / (1 - eigenvalue_error), np.nan)
            self._error_factor = factor
            self._roundoff_gain = np.sqrt(factor * trace).clip(min=1)
            # Rounding the fixed values causes an error bounded by its energy, to which an outlier
            # contributes little.
            self._typical_roundoff = np.sqrt(factor * fixed_mean_square * total_edge_weight)
        if system.rhs is not None:
            self._typical_roundoff[:] = np.inf

    def _get_rho_and_error_bound(self) -> tuple[np.ndarray, np.ndarray]:
        rho = self._out[sweeps.RHO]
        return rho.copy(), np.sqrt(rho * self._error_factor)

    def _allocate_panels(self, *shape: int) -> np.ndarray:
        """Return uninitialized rows of shape [panels, *shape]. Each vector's last row is zero."""
        shape = self._panel_count, *shape, self._panel_width
        array = allocate_tensor(shape, self._dtype).numpy()
        array[..., -1:, :] = 0
        return _view_as_rows(array)

    def _copy_to_panels(self, matrix: Tensor | None) -> np.ndarray:
        """Return ``matrix`` as [panels, N + 1] rows, or as [panels, 0] rows if it is None."""
        if matrix is None:
            return self._panels[:, 0, :0].copy()
        out = self._allocate_panels(len(matrix) + 1)
        values, stride = flatten_matrix(matrix.detach().to(self._dtype))
        panels.copy_to_panels(self._panel_bounds, *self._layout, values, stride, out)
        return out

    def _pack_scaling(self, scaling: AffineScaling | None) -> tuple[Any, Any, Any]:
        """Return ``scaling`` in the layout that ``panels`` reads. None is the identity."""
        graph_count = 1 if scaling is None else len(scaling.unit)
        tables = np.empty((graph_count, 4, self._panel_count * self._panel_width))
        tables[:] = [[0.0], [1.0], [-np.inf], [np.inf]]
        graph_index = np.empty(0, np.int64)
        scale = np.empty(0)
        if scaling is not None:
            value_range = scaling.value_range or ()
            for row, table in enumerate((scaling.center, scaling.unit, *value_range)):
                tables[:, row, : self._width] = table.numpy()
            if scaling.graph_index is not None:
                graph_index = to_array(scaling.graph_index.long())
            if scaling.scale is not None:
                scale = to_array(scaling.scale[:, 0])
        by_panel = tables.reshape(graph_count, 4, -1, self._panel_width).swapaxes(1, 2)
        return graph_index, scale, _view_as_rows(np.ascontiguousarray(by_panel))


def _select_panel_width(num_nodes: int, width: int) -> int:
    """Return the panel width with the lowest estimated run time. It does not affect the result."""

    def estimate_cost(panel_width: int) -> float:
        panels_per_thread = -(-width // (panel_width * get_thread_count()))
        return panels_per_thread * (panel_width + _SWEEP_OVERHEAD)

    return min(SIMD_WIDTH // 2, get_max_panel_width(num_nodes), key=estimate_cost)


def _view_as_rows(array: np.ndarray) -> np.ndarray:
    """Return a view of ``array`` whose last axis is part of the dtype."""
    return array.view(make_row_dtype(array.dtype, array.shape[-1])).reshape(array.shape[:-1])


@cache_on_owner
def _build_node_table(norm_weight: Tensor, matrix: CsrMatrix) -> np.ndarray:
    """Return the ``nodes`` argument of the kernels in ``sweeps``, in the solver's node order."""
    triangles = split_triangles(matrix)
    degree = to_array(matrix.degree)[:, 0]
    weight = to_array(norm_weight)[:, 0]
    table = np.empty((sweeps.NODE_FIELD_COUNT, len(degree)))
    table[sweeps.LOWER_WEIGHT], table[sweeps.EDGE_WEIGHT] = triangles.degrees
    table[sweeps.DEGREE] = degree.take(triangles.order)
    table[sweeps.NORM_WEIGHT] = weight.take(triangles.order) if len(weight) > 1 else weight
    degree, weight, bound_rhs = table[sweeps.DEGREE :]
    with np.errstate(all="ignore"):
        np.multiply(degree, _DEGREE_FRACTION * weight.sum() / degree.sum(), out=bound_rhs)
    bound_rhs += weight
    return table
