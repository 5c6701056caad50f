"""Columns that tend to be missing in the same rows, and their effect on leave-one-out estimates.

A row that misses column j then has fewer known predictors than a row that has it, so the residuals
of the known entries understate the error. To correct that, a known entry is estimated with the
excess fraction of each related column hidden. Rows are hashed into strata, and each hides the
columns whose rate exceeds its stratum's threshold.
"""

import torch
from torch import Tensor

from pyg_fair_impute.linalg import map_rows, sum_rows, take_columns
from pyg_fair_impute.linalg.tensors import mix64_
from pyg_fair_impute.methods.regression.ridge import has_room_for_column_pairs
from pyg_fair_impute.methods.standardization import StandardizedColumns

STRATUM_COUNT = 16
# In standard errors. A smaller association between two masks counts as none.
_MIN_Z_SCORE = 4


def count_hiding_strata(known_mask: Tensor, missing: Tensor) -> Tensor | None:
    """Return how many strata [graphs, k, j] hide column k to estimate j, or None if none does.

    If k is missing at the rate a where j is missing, and b where j is known, the fraction to hide
    is (a − b) / (1 − b). The arguments are stacks [graphs, nodes, C].
    """
    if not has_room_for_column_pairs(missing):
        return None
    both_missing = sum_rows(lambda rows: rows.float().mT @ rows.float(), missing)
    missing_count = both_missing.diagonal(0, 1, 2)[:, None]
    known_count = sum_rows(lambda rows: rows.sum(1, keepdim=True), known_mask)
    rate_if_missing = both_missing / missing_count.clamp(min=1)
    rate_if_known = (missing_count.mT - both_missing) / known_count.clamp(min=1)
    excess = rate_if_missing - rate_if_known
    # The z-score of a two-by-two table.
    variance = missing_count * known_count
    z_score = excess * ((missing_count + known_count) * variance / variance.mT.clamp(min=1)).sqrt()
    # A handful of coincidences gives a large z-score between two rarely missing columns.
    is_related = (z_score > _MIN_Z_SCORE) & (both_missing > _MIN_Z_SCORE)
    # The imputers never predict a column from itself, or from one with the same mask.
    is_related &= (rate_if_missing < 1) | (rate_if_known > 0)
    counts = (STRATUM_COUNT * excess / (1 - rate_if_known)).round().where(is_related, 0)
    return counts.to(torch.uint8) if counts.any() else None


def assign_strata(standardized: StandardizedColumns) -> Tensor:
    """Return each row's stratum [N, 1], from its known values, so that row order has no effect."""
    x = take_columns(standardized.problem.x.detach(), standardized.columns)

    def hash_rows(x: Tensor, missing: Tensor) -> Tensor:
        bits = x.double().masked_fill(missing, 0).view(torch.int64)
        return mix64_(mix64_(bits).sum(1, keepdim=True)) % STRATUM_COUNT

    return map_rows(hash_rows, x, standardized.missing)


def sum_hidden_terms(
    values: Tensor, coefficients: Tensor, hiding_counts: Tensor, strata: Tensor
) -> Tensor:
    """Return the part of the stacked product ``values @ coefficients`` that each row hides."""
    result = torch.zeros_like(values)
    for stratum in range(int(hiding_counts.max())):
        is_member = strata == stratum
        # Only the positions where some graph has a row of this stratum.
        rows = is_member.any(0).nonzero()[:, 0]
        terms = values[:, rows] @ (coefficients * (hiding_counts > stratum))
        result[:, rows] += terms * is_member[:, rows]
    return result
