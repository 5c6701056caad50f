"""The choice of method, backend and dtype for a solve, and the loop that tries each in order.

Every attempt that is skipped, fails or succeeds is logged at ``DEBUG``. A message that reads a
tensor synchronizes with the device, so it is built only if that level is enabled.
"""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.linalg.backends import select_solver_backend
from pyg_fair_impute.linalg.backends import torch as torch_backend
from pyg_fair_impute.linalg.backends.protocol import Backend
from pyg_fair_impute.linalg.backends.torch.dense import fits_dense_solve, solve_dense
from pyg_fair_impute.linalg.solve.errors import NotConvergedError
from pyg_fair_impute.linalg.solve.pcg import run_pcg
from pyg_fair_impute.linalg.solve.result import SolveResult
from pyg_fair_impute.linalg.solve.system import LinearSystem

logger = logging.getLogger(__name__)

# The residual that rounding alone leaves, in units of machine epsilon times the solution.
_ROUNDOFF_FACTOR = 2
_FLOAT64_ROUNDOFF = _ROUNDOFF_FACTOR * torch.finfo(torch.float64).eps
# After this many iterations, a float32 solve has more likely stagnated than it is slow.
_MAX_FLOAT32_ITERATIONS = 2000
# Above this ratio of degrees, the energy norm bounds the error at low-degree nodes too loosely.
_MAX_DEGREE_RATIO = 1e6


class Attempt(NamedTuple):
    """One way to solve a system: PCG on ``backend``, or a dense solve if ``backend`` is None."""

    backend: Backend | None
    dtype: torch.dtype
    max_iter: int


_DENSE_ATTEMPT = Attempt(None, torch.float64, 0)


def iter_attempts(system: LinearSystem, result_dtype: torch.dtype) -> Iterator[Attempt]:
    """Yield the attempts for ``system``, fastest first.

    It is lazy, because selecting a backend imports Numba, and the last test reads a tensor.
    """
    if fits_dense_solve(system.x):
        yield _DENSE_ATTEMPT

    operator = system.operator
    max_iter = system.options.max_iter
    backend = select_solver_backend(system.x)
    dtypes = operator.list_working_dtypes(result_dtype)
    if result_dtype == torch.float32 and result_dtype not in dtypes:
        logger.debug("Skipped torch.float32: the degrees are too large or too small for it")
    for dtype in dtypes:
        is_float32 = dtype == torch.float32
        yield Attempt(
            backend, dtype, min(max_iter, _MAX_FLOAT32_ITERATIONS) if is_float32 else max_iter
        )

    if backend is torch_backend:
        return
    # Jacobi's entrywise bound may succeed where incomplete Cholesky's energy bound cannot.
    # On a GPU, the failure may come from the kernels as they were compiled for that device.
    min_degree, max_degree = operator.adjacency.positive_degree.aminmax()
    if (
        not system.x.is_cpu
        or operator.null_vector is not None
        or max_degree > _MAX_DEGREE_RATIO * min_degree
    ):
        yield Attempt(torch_backend, torch.float64, max_iter)


def solve_system(
    system: LinearSystem, magnitude: Tensor | float, tol: float | None, result_dtype: torch.dtype
) -> SolveResult:
    """Write the solution of the first attempt that proves its error bound to ``system.x``.

    ``magnitude`` and ``tol`` are those of ``Solver.solve``.

    Raises:
        NotConvergedError: If no attempt succeeds. It marks the columns that failed the last one.
    """
    for attempt in iter_attempts(system, result_dtype):
        if attempt.backend is None:
            outcome = _try_dense(system, magnitude, tol)
        else:
            outcome = _try_pcg(system, magnitude, tol, attempt)
        if isinstance(outcome, SolveResult):
            _log_result(outcome, system)
            return outcome
        failed_columns = outcome
    raise NotConvergedError(failed_columns, system.options)


def _try_dense(
    system: LinearSystem, magnitude: Tensor | float, tol: float | None
) -> SolveResult | Tensor:
    """Return the result of a dense solve, or else a mask of all columns: they fail together."""
    error_bound = solve_dense(system, _FLOAT64_ROUNDOFF * magnitude, tol)
    if error_bound is None:
        logger.debug("Failed with dense in torch.float64: the error bound exceeds the tolerance")
        return system.x.new_ones(system.x.size(1), dtype=torch.bool)
    return SolveResult("dense", torch.float64, 0, error_bound)


def _try_pcg(
    system: LinearSystem, magnitude: Tensor | float, tol: float | None, attempt: Attempt
) -> SolveResult | Tensor:
    """Return the result of a PCG solve, or else the mask of the columns that it cannot solve."""
    backend, dtype, max_iter = attempt
    assert backend is not None
    state = backend.create_pcg_state(system, dtype)
    max_roundoff = 1 / (_ROUNDOFF_FACTOR * torch.finfo(dtype).eps)
    attainable = state.estimate_roundoff(magnitude) <= max_roundoff
    if not attainable.all():
        failed = ~attainable
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug(
                "Skipped %s in %s: no error bound within the tolerance is attainable in %s",
                state.method,
                dtype,
                _format_column_count(failed),
            )
        return failed

    converged, iteration_count, error_bound = run_pcg(
        state, tol or 1, max_iter, system.options.progress, relative=tol is not None
    )
    if not converged:
        failed = ~error_bound.isfinite()
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug(
                "Failed with %s in %s: %s did not converge in %d iterations (max_iter=%d)",
                state.method,
                dtype,
                _format_column_count(failed),
                iteration_count,
                max_iter,
            )
        return failed

    state.write_solution()
    return SolveResult(state.method, dtype, iteration_count, error_bound)


def _format_column_count(mask: Tensor) -> str:
    return f"{int(mask.sum())} of {len(mask)} columns"


def _log_result(result: SolveResult, system: LinearSystem) -> None:
    """Log ``result`` at ``DEBUG``. Handlers can read it from the record's ``solve_result``."""
    if logger.isEnabledFor(logging.DEBUG):
        logger.debug(
            "Solved %d nodes x %d columns with %s in %s: %d iterations, max error bound %.3g",
            *system.x.shape,
            result.method,
            result.dtype,
            result.iteration_count,
            max(result.error_bound.tolist(), default=0.0),
            extra={"solve_result": result},
        )
