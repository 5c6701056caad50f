"""Leave-one-out ridge regression of every column on the other columns, from one matrix inverse.

Let ``A = [target, covariates]`` be the design matrix, and ``P = (AᵀA + λI)⁻¹`` the precision.
Regressing column j on the other columns leaves the residuals ``s / P[j, j]``, where the scaled
residuals ``s`` are column j of ``A P``. Leaving out a row with leverage ``h`` is a rank-one update
of P, which turns that row's residual into ``s / ((1 − h) P[j, j] + s²)``.

Columns that are always missing together, such as those of a one-hot block, cannot predict each
other. They form a group, which is regressed on the remaining columns. The group's block of P then
replaces ``P[j, j]``.

Matrices are stacks [graphs, nodes, C], in which rows of zeros have no effect. Columns are
standardized, so the penalty λ is in units of observations.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from pyg_fair_impute.core.state import FittedState, StateKey
from pyg_fair_impute.linalg import map_rows, sum_rows
from pyg_fair_impute.linalg.tensors import mix64_

# The penalty for each column that takes part in predicting another.
_PENALTY_PER_COLUMN = 4.0
# Groups need a [C, C] matrix. They are ignored if C exceeds both this and the number of nodes.
_MAX_GROUPED_COLUMNS = 2048

# Computes predictions from rows of ``target``, of the target columns of ``A P``, and of ``1 − h``.
_RowPredictor = Callable[[Tensor, Tensor, Tensor], Tensor]

RESIDUAL_OPERATOR = StateKey[Tensor]("matrix that gives a new node's residuals")


def predict_loo_ridge(
    state: FittedState, target: Tensor, covariates: Tensor, missing: Tensor
) -> Tensor:
    """Predict each column of ``target`` from its other columns and all columns of ``covariates``.

    Each node is predicted by the regression that leaves that node out. New nodes are predicted by
    the regression on all nodes of the fit. ``covariates`` may have any number of columns.
    """
    residual_operator = state.recall_value(RESIDUAL_OPERATOR)
    if residual_operator is not None:
        predict_rows = partial(_predict_new_rows, residual_operator.to(target.dtype))
        return map_rows(predict_rows, target, covariates)
    same_group = _find_column_groups(missing)
    penalty = _compute_penalty(target)
    _, row_count, column_count = target.shape
    if column_count + covariates.size(2) > row_count:
        return _solve_dual(state, target, covariates, penalty, same_group)
    return _solve_primal(state, target, covariates, penalty, same_group)


def invert_penalized_gram(gram: Tensor, penalty: Tensor | float) -> Tensor:
    """Return ``(gram + penalty I)⁻¹``."""
    identity = torch.eye(gram.size(-1), dtype=gram.dtype, device=gram.device)
    return torch.linalg.inv(gram + penalty * identity)


def has_room_for_column_pairs(stack: Tensor) -> bool:
    """Return whether a [C, C] matrix is affordable beside ``stack`` [graphs, nodes, C]."""
    return stack.size(2) <= max(_MAX_GROUPED_COLUMNS, stack.size(1))


def _find_column_groups(missing: Tensor) -> Tensor | None:
    """Return the mask [graphs, C, C] of the pairs of columns in one group, or None without groups.

    Incomplete columns are in one group if their masks have the same hash.
    """
    _, row_count, column_count = missing.shape
    row_hashes = (mix64_(torch.arange(1, row_count + 1, device=missing.device)) & (2**24 - 1)) + 1
    # [graphs, 1, C], and zero for a complete column.
    mask_hashes = sum_rows(
        lambda missing, row_hashes: row_hashes.mT @ missing.double(),
        missing,
        row_hashes.double()[None, :, None],
    )
    sorted_hashes = mask_hashes.sort().values
    has_groups = ((sorted_hashes.diff() == 0) & (sorted_hashes[..., 1:] > 0)).any()
    if not has_groups or not has_room_for_column_pairs(missing):
        return None
    diagonal = torch.eye(column_count, dtype=torch.bool, device=missing.device)
    return ((mask_hashes == mask_hashes.mT) & (mask_hashes > 0)) | diagonal


def _compute_penalty(target: Tensor) -> Tensor:
    """Return λ [graphs, 1, 1], which is proportional to the number of nonzero columns."""
    column_norms = sum_rows(lambda rows: rows.abs().sum(1, keepdim=True), target.detach())
    nonzero_column_count = (column_norms > 0).sum(2, keepdim=True)
    return _PENALTY_PER_COLUMN * nonzero_column_count.clamp(min=1)


def _solve_primal(
    state: FittedState,
    target: Tensor,
    covariates: Tensor,
    penalty: Tensor,
    same_group: Tensor | None,
) -> Tensor:
    """Return the leave-one-out predictions, from the inverse P."""
    column_count = target.size(2)
    gram = sum_rows(_compute_design_gram, target, covariates)
    precision = invert_penalized_gram(gram, penalty).to(target.dtype)
    target_precision = precision[:, :column_count, :column_count]
    if same_group is None:
        target_precision = target_precision.diagonal(0, 1, 2)[:, None]
    predict_rows = _build_row_predictor(
        state, target_precision, lambda: precision[..., :column_count], same_group, target.dtype
    )
    return map_rows(partial(_predict_primal_rows, predict_rows, precision), target, covariates)


def _compute_design_gram(target: Tensor, covariates: Tensor) -> Tensor:
    design = torch.cat([target, covariates], 2)
    return design.mT @ design


def _predict_primal_rows(
    predict_rows: _RowPredictor, precision: Tensor, target: Tensor, covariates: Tensor
) -> Tensor:
    design = torch.cat([target, covariates], 2)
    scaled_residuals = design @ precision
    one_minus_leverage = 1 - (scaled_residuals * design).sum(2, keepdim=True)
    return predict_rows(target, scaled_residuals[..., : target.size(2)], one_minus_leverage)


def _solve_dual(
    state: FittedState,
    target: Tensor,
    covariates: Tensor,
    penalty: Tensor,
    same_group: Tensor | None,
) -> Tensor:
    """Return the same predictions from ``K = (AAᵀ + λI)⁻¹``, which is smaller if A is wide.

    ``A P = K A``, ``P = (I − Aᵀ K A) / λ``, and ``1 − h`` is the diagonal of ``λ K``.
    """
    column_count = target.size(2)
    design = torch.cat([target, covariates], 2)
    kernel_inverse = invert_penalized_gram((design @ design.mT).double(), penalty).to(design.dtype)
    scaled_residuals = kernel_inverse @ target
    if same_group is None:
        scaled_precision = 1 - (scaled_residuals * target).sum(1, keepdim=True)
    else:
        scaled_precision = torch.eye(column_count).to(target) - target.mT @ scaled_residuals
    one_minus_leverage = penalty * kernel_inverse.diagonal(0, 1, 2)[..., None]

    def compute_precision_columns() -> Tensor:
        identity = torch.eye(design.size(2), column_count).to(design)
        return (identity - design.mT @ scaled_residuals) / penalty

    predict_rows = _build_row_predictor(
        state, scaled_precision / penalty, compute_precision_columns, same_group, target.dtype
    )
    return predict_rows(target, scaled_residuals, one_minus_leverage)


def _build_row_predictor(
    state: FittedState,
    target_precision: Tensor,
    compute_precision_columns: Callable[[], Tensor],
    same_group: Tensor | None,
    dtype: torch.dtype,
) -> _RowPredictor:
    """Return the leave-one-out formula. In a fit, also record the operator for new nodes.

    Args:
        target_precision: The block [graphs, C, C] of P for ``target`` or, if ``same_group`` is
            None, its diagonal [graphs, 1, C].
        compute_precision_columns: Returns the C columns of P for ``target``.
    """
    if same_group is None:
        state.record_value(
            RESIDUAL_OPERATOR, lambda: compute_precision_columns() / target_precision
        )
        return partial(_predict_ungrouped_rows, target_precision)
    block_inverse = torch.linalg.inv(target_precision.double() * same_group).to(dtype)
    state.record_value(RESIDUAL_OPERATOR, lambda: compute_precision_columns() @ block_inverse)
    return partial(_predict_grouped_rows, block_inverse, same_group.to(dtype))


def _predict_ungrouped_rows(
    precision_diagonal: Tensor, target: Tensor, scaled_residuals: Tensor, one_minus_leverage: Tensor
) -> Tensor:
    return target - scaled_residuals / (
        one_minus_leverage * precision_diagonal + scaled_residuals.square()
    )


def _predict_grouped_rows(
    block_inverse: Tensor,
    same_group: Tensor,
    target: Tensor,
    scaled_residuals: Tensor,
    one_minus_leverage: Tensor,
) -> Tensor:
    residuals = scaled_residuals @ block_inverse
    return target - residuals / (one_minus_leverage + (scaled_residuals * residuals) @ same_group)


def _predict_new_rows(residual_operator: Tensor, target: Tensor, covariates: Tensor) -> Tensor:
    return target - torch.cat([target, covariates], 2) @ residual_operator
