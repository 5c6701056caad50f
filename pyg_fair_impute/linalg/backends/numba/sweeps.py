"""The kernels of conjugate gradients, preconditioned by modified incomplete Cholesky factorization.

With ``H = diag(h) − L − U`` and pivots ``P``, the preconditioner is ``M = (P − U) P⁻¹ (P − L)``. It
eliminates the last node first. The fill-in that this would create is dropped in such a way that
``M`` and ``H`` have the same row sums, and ``H − M`` is then a Laplacian. So ``M ≤ H``, and for a
residual ``r`` with the error ``e``, and any ``v = M⁻¹ b`` with ``b > 0``:

    Σ (b / v) e² ≤ eᵀMe ≤ eᵀHe ≤ rᵀM⁻¹r.

Conjugate gradients computes the last term anyway, so proving the error needs no solve of its own.
On a tree ``M = H``. Eisenstat's trick gets the product with ``H`` out of the two triangular sweeps,
so an iteration reads each edge once.

A sweep is sequential. The threads partition the panels, which are a few columns each. In ``csr``,
row ``i`` is that of ``L``, and row ``N + i`` that of ``U``.
"""

from typing import Any

from pyg_fair_impute.linalg.backends.numba.product import KernelCsr, sum_neighbors
from pyg_fair_impute.linalg.numba_runtime.launch import ParallelKernel, compile_inline
from pyg_fair_impute.linalg.numba_runtime.parallel import parallel_range
from pyg_fair_impute.linalg.numba_runtime.simd import (
    cast_double_like,
    cast_like,
    has_nonzero,
    load_vector,
    maximum,
    store_vector,
    where,
)

# A panel's vectors: the solution, 1 / P (zero on fixed entries), (P − U)⁻¹ r, the direction times
# P⁻¹ (P − L), and the direction itself. ``factorize_panels`` uses the last three as scratch space.
PANEL_VECTOR_COUNT = 5
SOLUTION, INVERSE_PIVOT, RESIDUAL, TRANSFORMED_DIRECTION, DIRECTION = range(PANEL_VECTOR_COUNT)
# The rows of ``nodes``: the row sums of L, and of L + U; the degree with self-loops; the norm's
# weight ``w``; and ``b``.
NODE_FIELD_COUNT = 5
LOWER_WEIGHT, EDGE_WEIGHT, DEGREE, NORM_WEIGHT, BOUND_RHS = range(NODE_FIELD_COUNT)
# The rows of ``out``, which has one scalar per column. ``RHO`` is rᵀM⁻¹r.
OUTPUT_COUNT = 5
RHO, SQUARED_NORM, CURVATURE = range(3)


@compile_inline
def _compute_diagonal_excess(zero: Any, nodes: Any, damping: Any, i: int) -> Any:
    """Return ``h`` minus the degree of node ``i``. A boolean ``damping`` is passed as empty."""
    if not len(damping):
        return zero
    value = cast_like(zero, load_vector(damping, i))
    return where(value, (cast_like(zero, 1.0) - value) * nodes[DEGREE, i] / value, 0.0)


@ParallelKernel
def factorize_panels(
    dispatcher: int,
    csr: KernelCsr,
    nodes: Any,
    panels: Any,
    damping: Any,
    rhs: Any,
    null_vector: Any,
    out: Any,
) -> None:
    """Replace the free mask in ``INVERSE_PIVOT`` with 1 / P, and compute the initial residual.

    The rows of ``out`` get rᵀM⁻¹r, max(w v / b), max(h v / b), Σ h, and the degree-weighted mean
    square of the fixed values. A pivot is a sum of positive terms, so a weak edge to the fixed
    entries is never lost to cancellation.
    """
    num_nodes = nodes.shape[1]
    for panel in parallel_range(dispatcher, len(panels)):
        y = panels[panel, SOLUTION]
        inverse_pivots = panels[panel, INVERSE_PIVOT]
        residual = panels[panel, RESIDUAL]
        grounded_fraction = panels[panel, TRANSFORMED_DIRECTION]
        v = panels[panel, DIRECTION]
        panel_damping, panel_rhs, panel_null_vector = damping[panel], rhs[panel], null_vector[panel]
        zero, one = cast_like(y, 0.0), cast_like(y, 1.0)
        rho = fixed_weight = fixed_square_sum = cast_double_like(y, 0.0)

        for i in range(num_nodes):
            is_free = load_vector(inverse_pivots, i)
            value = load_vector(y, i)
            scale = load_vector(panel_null_vector, i) if len(panel_null_vector) else one
            store_vector(grounded_fraction, i, where(is_free, 0.0, scale))
            # With the fixed values stored here, one sum both computes the residual and sweeps it.
            store_vector(residual, i, value)
            fixed_weight += (one - is_free) * nodes[EDGE_WEIGHT, i]
            fixed_square_sum += value * value * nodes[EDGE_WEIGHT, i]

        # The backward sweep computes the pivots, and applies (P − U)⁻¹ to r and b.
        for i in range(num_nodes - 1, -1, -1):
            is_free = load_vector(inverse_pivots, i)
            if not has_nonzero(is_free):
                store_vector(v, i, zero)
                continue
            # The weight that connects this node to fixed entries, also through eliminated nodes.
            ground_weight = sum_neighbors(zero, csr, num_nodes + i, grounded_fraction, -1, 1, 0)
            r = sum_neighbors(zero, csr, num_nodes + i, residual, -1, 1, 0)
            r += sum_neighbors(zero, csr, i, residual, -1, 1, 0)
            upper_v_sum = sum_neighbors(zero, csr, num_nodes + i, v, -1, 1, 0)
            excess = _compute_diagonal_excess(zero, nodes, panel_damping, i)
            if len(panel_rhs):
                r += (excess + nodes[DEGREE, i]) * load_vector(panel_rhs, i)
            if len(panel_null_vector):
                scale = load_vector(panel_null_vector, i)
                lower_weight = sum_neighbors(zero, csr, i, panel_null_vector, -1, 1, 0)
            else:
                scale = one
                lower_weight = cast_like(y, nodes[LOWER_WEIGHT, i])
                ground_weight = ground_weight + excess
            inverse_pivot = where(is_free, scale / (ground_weight + lower_weight), 0.0)
            ground_weight += sum_neighbors(zero, csr, i, grounded_fraction, -1, 1, 0)
            store_vector(inverse_pivots, i, inverse_pivot)
            store_vector(grounded_fraction, i, where(is_free, ground_weight * inverse_pivot, scale))
            store_vector(residual, i, where(is_free, r * inverse_pivot, load_vector(residual, i)))
            store_vector(v, i, (upper_v_sum + nodes[BOUND_RHS, i]) * inverse_pivot)
            rho += r * (r * inverse_pivot)

        # The forward sweep completes v = M⁻¹ b.
        max_norm_ratio = max_diagonal_ratio = trace = zero
        for i in range(num_nodes):
            inverse_pivot = load_vector(inverse_pivots, i)
            store_vector(residual, i, where(inverse_pivot, load_vector(residual, i), 0.0))
            if has_nonzero(inverse_pivot):
                value = load_vector(v, i) + sum_neighbors(zero, csr, i, v, 1, 1, 0) * inverse_pivot
                store_vector(v, i, value)
                excess = _compute_diagonal_excess(zero, nodes, panel_damping, i)
                h = where(inverse_pivot, excess + nodes[EDGE_WEIGHT, i], 0.0)
                ratio = value * (1 / nodes[BOUND_RHS, i])
                max_norm_ratio = maximum(max_norm_ratio, ratio * nodes[NORM_WEIGHT, i])
                max_diagonal_ratio = maximum(max_diagonal_ratio, ratio * h)
                # The product propagates a NaN or an infinity, which the maxima would not.
                trace += h + ratio * 0.0

        store_vector(out[RHO], panel, rho)
        store_vector(out[1], panel, max_norm_ratio)
        store_vector(out[2], panel, max_diagonal_ratio)
        store_vector(out[3], panel, trace)
        store_vector(out[4], panel, fixed_square_sum / fixed_weight)


@ParallelKernel
def recompute_residual(
    dispatcher: int, csr: KernelCsr, nodes: Any, panels: Any, damping: Any, rhs: Any, out: Any
) -> None:
    """Recompute ``RESIDUAL`` from ``SOLUTION``, summing in float64, and write ``out[RHO]``."""
    num_nodes = nodes.shape[1]
    for panel in parallel_range(dispatcher, len(panels)):
        y = panels[panel, SOLUTION]
        inverse_pivots = panels[panel, INVERSE_PIVOT]
        residual = panels[panel, RESIDUAL]
        panel_damping, panel_rhs = damping[panel], rhs[panel]
        zero = cast_like(y, 0.0)
        rho = double_zero = cast_double_like(y, 0.0)
        for i in range(num_nodes - 1, -1, -1):
            new_residual = zero
            inverse_pivot = load_vector(inverse_pivots, i)
            if has_nonzero(inverse_pivot):
                excess = _compute_diagonal_excess(double_zero, nodes, panel_damping, i)
                r = sum_neighbors(double_zero, csr, i, y, -1, 1, 0)
                r += sum_neighbors(double_zero, csr, num_nodes + i, y, -1, 1, 0)
                r = r - (excess + nodes[EDGE_WEIGHT, i]) * load_vector(y, i)
                if len(panel_rhs):
                    r += (excess + nodes[DEGREE, i]) * load_vector(panel_rhs, i)
                row_sum = cast_like(y, r)
                row_sum += sum_neighbors(zero, csr, num_nodes + i, residual, -1, 1, 0)
                new_residual = where(inverse_pivot, row_sum * inverse_pivot, 0.0)
                rho += where(inverse_pivot, row_sum * new_residual, 0.0)
            store_vector(residual, i, new_residual)
        store_vector(out[RHO], panel, rho)


@ParallelKernel
def compute_squared_norm(dispatcher: int, nodes: Any, panels: Any, out: Any) -> None:
    """Write Σ w y² over the free entries of ``SOLUTION`` to ``out[SQUARED_NORM]``."""
    for panel in parallel_range(dispatcher, len(panels)):
        y = panels[panel, SOLUTION]
        inverse_pivots = panels[panel, INVERSE_PIVOT]
        total = cast_double_like(y, 0.0)
        for i in range(nodes.shape[1]):
            is_free = load_vector(inverse_pivots, i)
            value = cast_double_like(y, where(is_free, load_vector(y, i), 0.0))
            total += value * value * nodes[NORM_WEIGHT, i]
        store_vector(out[SQUARED_NORM], panel, total)


@ParallelKernel
def update_direction(
    dispatcher: int,
    active_panels: Any,
    csr: KernelCsr,
    nodes: Any,
    panels: Any,
    damping: Any,
    betas: Any,
    out: Any,
) -> None:
    """Set ``p = M⁻¹r + beta · p`` by a forward sweep, and write pᵀHp to ``out[CURVATURE]``."""
    for chunk in parallel_range(dispatcher, len(active_panels)):
        panel = active_panels[chunk]
        inverse_pivots = panels[panel, INVERSE_PIVOT]
        residual = panels[panel, RESIDUAL]
        transformed = panels[panel, TRANSFORMED_DIRECTION]
        direction = panels[panel, DIRECTION]
        beta = cast_like(transformed, load_vector(betas, panel))
        panel_damping = damping[panel]
        zero = cast_like(transformed, 0.0)
        curvature = cast_double_like(transformed, 0.0)
        for i in range(nodes.shape[1]):
            transformed_p = p = zero
            inverse_pivot = load_vector(inverse_pivots, i)
            if has_nonzero(inverse_pivot):
                transformed_p = load_vector(residual, i)
                transformed_p += where(beta, load_vector(transformed, i) * beta, 0.0)
                lower_sum = sum_neighbors(zero, csr, i, direction, 1, 1, 0)
                p = transformed_p + lower_sum * inverse_pivot
                h = _compute_diagonal_excess(zero, nodes, panel_damping, i) + nodes[EDGE_WEIGHT, i]
                curvature += p * (p * h - lower_sum * 2.0)
            store_vector(transformed, i, transformed_p)
            store_vector(direction, i, p)
        store_vector(out[CURVATURE], panel, curvature)


@ParallelKernel
def update_solution(
    dispatcher: int,
    active_panels: Any,
    csr: KernelCsr,
    nodes: Any,
    panels: Any,
    damping: Any,
    alphas: Any,
    out: Any,
) -> None:
    """Add ``alpha · p`` to the solution, update the residual, and write ``out[RHO]``.

    The backward sweep overwrites ``DIRECTION``.
    """
    num_nodes = nodes.shape[1]
    for chunk in parallel_range(dispatcher, len(active_panels)):
        panel = active_panels[chunk]
        y = panels[panel, SOLUTION]
        inverse_pivots = panels[panel, INVERSE_PIVOT]
        residual = panels[panel, RESIDUAL]
        transformed = panels[panel, TRANSFORMED_DIRECTION]
        direction = panels[panel, DIRECTION]
        alpha = cast_like(y, load_vector(alphas, panel))
        panel_damping = damping[panel]
        zero = cast_like(y, 0.0)
        rho = cast_double_like(y, 0.0)
        for i in range(num_nodes - 1, -1, -1):
            inverse_pivot = load_vector(inverse_pivots, i)
            if has_nonzero(inverse_pivot):
                p = load_vector(direction, i)
                h = _compute_diagonal_excess(zero, nodes, panel_damping, i) + nodes[EDGE_WEIGHT, i]
                upper_sum = sum_neighbors(zero, csr, num_nodes + i, direction, -1, 1, 0)
                # p + remainder = (P − U)⁻¹ H p.
                remainder = load_vector(transformed, i) + p * (h * inverse_pivot - 2.0)
                remainder += upper_sum * inverse_pivot
                new_residual = load_vector(residual, i) - (p + remainder) * alpha
                store_vector(direction, i, remainder)
                store_vector(y, i, load_vector(y, i) + p * alpha)
                store_vector(residual, i, new_residual)
                rho += where(inverse_pivot, new_residual * new_residual / inverse_pivot, 0.0)
        store_vector(out[RHO], panel, rho)
