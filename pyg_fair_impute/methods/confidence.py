"""PCFI: propagation weighted by confidence (stage 1), then a correction across columns (stage 2).

The confidence ``ξ`` of an entry is ``alpha`` to the power of its hop distance from a known one. In
``z = ξ y`` the propagation is an ``Operator`` with the damping ``ξ d / (A ξ)``.
"""

from dataclasses import replace
from functools import partial, reduce
from math import log

import torch
from torch import Tensor

from pyg_fair_impute.core import Estimate, Problem
from pyg_fair_impute.core.state import FittedState, StateKey
from pyg_fair_impute.core.tolerance import (
    compute_band_error,
    compute_band_gradient_tol,
    compute_confidence_error,
)
from pyg_fair_impute.linalg import (
    Adjacency,
    ErrorNorm,
    Operator,
    Solver,
    SolverOptions,
    allocate_tensor,
    iter_column_blocks,
    map_rows,
    map_segments,
    remap_failed_columns,
    select_entries,
    sum_rows,
    tracks_grad,
)
from pyg_fair_impute.linalg.hops import compute_hop_distances
from pyg_fair_impute.methods.diffusion.averaging import Diffusion
from pyg_fair_impute.methods.standardization import StandardizedColumns, find_varying_columns

# An error in z becomes that error over ξ in y. So a band of hops ends where ξ has fallen to this.
_MIN_BAND_CONFIDENCE = 1e-3

COLUMN_MOMENTS = StateKey[list[Tensor]]("moments of the columns")


def propagate_with_confidence(
    problem: Problem, alpha: float, beta: float, options: SolverOptions
) -> Estimate:
    """Return PCFI's estimate, accurate to ``tol`` times each column's percentile range."""
    column_count = problem.x.size(1)
    columns = find_varying_columns(problem)
    if tracks_grad(problem.x) and not problem.must_be_batch_invariant:
        columns = torch.arange(column_count, device=columns.device)
    if not len(columns):
        return Estimate.filling(problem, leave_one_out=problem.graphs.spread(problem.mean))
    standardized = StandardizedColumns.from_problem(problem, columns, torch.float64)
    allowed_error = compute_confidence_error(
        options.tol, problem, standardized.columns, standardized.std, beta
    )
    y = standardized.z
    hops = allocate_tensor(y.shape, torch.int32, problem.x.device)
    blocks = list(iter_column_blocks(len(y), y.size(1), y.device))
    for block in options.progress.track_items(blocks):
        block_hops = compute_hop_distances(problem.adjacency, ~standardized.missing[:, block])
        hops[:, block] = block_hops
        with remap_failed_columns(columns[block], column_count):
            y[:, block] = _propagate_in_bands(
                y[:, block], block_hops, problem, alpha, allowed_error[:, block], options
            )
    if beta:
        # The correction is in standard deviations, which one outlier would dominate.
        fences = [
            standardized.standardize_table(fence).expand_as(y)
            for fence in problem.outlier_fences or ()
        ]
        correct_graphs = partial(_correct_across_columns, problem.memory, alpha, beta)
        y = map_segments(problem.graphs, correct_graphs, y, hops, y.new_ones(len(y), 1), *fences)
    estimate = standardized.build_estimate(y)
    leave_one_out = partial(
        Diffusion(problem.adjacency).estimate_known_entries, problem, estimate.x
    )
    return replace(estimate, leave_one_out=leave_one_out)


def _propagate_in_bands(
    y: Tensor,
    hops: Tensor,
    problem: Problem,
    alpha: float,
    allowed_error: Tensor,
    options: SolverOptions,
) -> Tensor:
    """Return ``y`` after stage 1, with one solve for each band of hop distances.

    Each solve fixes the nearer bands, and rescales ξ to start at 1. A band passes on no more error
    than its worst entry has, so the bands divide ``allowed_error``.
    """
    graphs = problem.graphs
    max_hops = int(hops.max())
    band_width = max(1, int(log(_MIN_BAND_CONFIDENCE) / log(alpha)))
    band_starts = range(0, max_hops, band_width)
    damping = _compute_damping(problem.adjacency, hops, alpha)
    norm_weight = y.new_ones(len(y), 1)
    magnitude = graphs.summarize(y.detach()).magnitude
    for band_start in band_starts:
        free = hops > band_start
        min_confidence = alpha ** min(band_width, max_hops - band_start)
        band_error = compute_band_error(allowed_error, min_confidence, len(band_starts))
        confidence = map_rows(partial(_compute_confidence, alpha), hops - band_start)
        scale = map_rows(torch.div, confidence, graphs.spread(band_error))
        operator = Operator(
            problem.adjacency, map_rows(torch.mul, damping, free), norm_weight, confidence
        )
        # The gradients' tolerance is relative to a norm over all nodes, and is also met in z.
        gradient_tol = compute_band_gradient_tol(options.tol, min_confidence, len(y))
        band_options = options._replace(tol=gradient_tol)
        z = map_rows(torch.mul, y, scale)
        relative_magnitude = (magnitude / band_error).amax(0)
        Solver(operator, graphs, band_options, ErrorNorm.MAX).solve(z, None, relative_magnitude)
        in_band = free & (hops <= band_start + band_width)
        # Beyond the band, ``scale`` may have underflowed to zero.
        scale = select_entries(in_band, scale, scale.new_ones(1, 1))
        y = select_entries(in_band, map_rows(torch.div, z, scale), y)
    return y


def _compute_confidence(alpha: float, hops: Tensor) -> Tensor:
    """Return ``alpha ** hops`` in float64, or 1 where ``hops`` is negative."""
    return hops.clamp(min=0).double().mul_(log(alpha)).exp_()


def _compute_damping(adjacency: Adjacency, hops: Tensor, alpha: float) -> Tensor:
    """Return ``ξ d / (A ξ)`` without computing ξ, which underflows.

    Its reciprocal is the neighbours' mean of ``alpha ** Δ``, where a neighbour's difference Δ in
    hop distance is -1, 0 or 1. At these three values, ``alpha ** Δ = 1 + a |Δ| + b Δ``, and
    ``|Δ|`` is 1 exactly if the two distances differ in parity.
    """
    abs_coefficient = (alpha + 1 / alpha) / 2 - 1
    linear_coefficient = (alpha - 1 / alpha) / 2

    def combine_sums(
        distance: Tensor,
        parity: Tensor,
        distance_sum: Tensor,
        parity_sum: Tensor,
        inverse_degree: Tensor,
    ) -> Tensor:
        mean_delta = distance_sum * inverse_degree - distance
        mean_abs_delta = (parity_sum * inverse_degree - parity) * (1 - 2 * parity)
        mean_power = 1 + abs_coefficient * mean_abs_delta + linear_coefficient * mean_delta
        return mean_power.clamp(min=alpha).reciprocal()

    distance = map_rows(Tensor.double, hops)
    parity = map_rows(lambda hops: (hops & 1).double(), hops)
    distance_sum = adjacency @ distance
    parity_sum = adjacency @ parity
    return map_rows(
        combine_sums, distance, parity, distance_sum, parity_sum, adjacency.inverse_degree
    )


def _correct_across_columns(
    state: FittedState,
    alpha: float,
    beta: float,
    y: Tensor,
    hops: Tensor,
    row_mask: Tensor,
    *fences: Tensor,
) -> Tensor:
    """Return stage 2, ``y + β (1 − ξ) ⊙ [(ξ ⊙ Z) R]``, in the units of ``y``.

    Z is ``y``, winsorized and standardized. R is its correlation matrix, with a zero diagonal.

    Args:
        y: A stack [graphs, nodes, C], like the other tensors.
        row_mask: 0 on the rows that pad the stack, and 1 elsewhere.
        fences: The lower and upper outlier fences, if there are outliers.
    """
    winsorized = map_rows(torch.clamp, y, *fences) if fences else y
    moments = state.recall_value(COLUMN_MOMENTS) or _compute_moments(winsorized, row_mask)
    mean, squares, *factors = moments
    # The size of the factors can grow with the number of nodes, and that of their product does not.
    state.record_value(COLUMN_MOMENTS, lambda: [mean, squares, reduce(torch.matmul, factors)])
    inverse_squares = (squares > 0) / squares.where(squares > 0, 1)

    def correct_rows(y: Tensor, winsorized: Tensor, hops: Tensor) -> Tensor:
        confidence = _compute_confidence(alpha, hops) * (hops >= 0)
        weighted = confidence * (winsorized - mean) * inverse_squares
        off_diagonal_product = reduce(torch.matmul, factors, weighted) - weighted * squares
        return y.addcmul(1 - confidence, off_diagonal_product, value=beta)

    return map_rows(correct_rows, y, winsorized, hops)


def _compute_moments(y: Tensor, row_mask: Tensor) -> list[Tensor]:
    """Return the means, the centred sums of squares, and then the factors of the scatter matrix."""
    mean = sum_rows(lambda rows: rows.sum(1, keepdim=True), y) / row_mask.sum(1, keepdim=True)
    squares = sum_rows(lambda rows, mask: ((rows - mean) * mask).square().sum(1, True), y, row_mask)
    if y.size(2) > y.size(1):
        # With more columns than nodes, the two factors are smaller than their product.
        centered = (y - mean) * row_mask
        return [mean, squares, centered.mT, centered]
    scatter = sum_rows(lambda rows, mask: (rows - mean).mT @ ((rows - mean) * mask), y, row_mask)
    return [mean, squares, scatter]
