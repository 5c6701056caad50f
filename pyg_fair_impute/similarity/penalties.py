"""The penalty on a query's squared distance for an entry that only the candidate row lacks.

The candidate is later filled from the rows that selected it. With a constant penalty, rows with a
rare value would find it cheaper than a mismatch, select such candidates more often, and so spread
their value. This penalty makes the selection equally likely for every value. If the number of rows
within a squared distance d grows as exp(d / T), it is the soft minimum, at the temperature T, of
the squared differences to the column's known values.
"""

import numpy as np
import torch

_MAX_QUANTILES = 128
_SAMPLE_ROWS = 64
# The growth is measured among the nearest rows, and is slower at the distance of a mismatch.
_TEMPERATURE_FACTOR = 1.5
_CHUNK_ENTRIES = 2**20


def compute_penalties(
    x: np.ndarray, variance: np.ndarray, tie_factor: np.ndarray, donor_count: int
) -> np.ndarray:
    """Return the penalty for each entry of ``x``, a stack [tables, rows, columns].

    A missing entry gets 0. A complete row gets inf, and so selects only complete rows.
    ``donor_count`` is the number of neighbors that an incomplete row selects.
    """
    missing = np.isnan(x)
    if not missing.any():
        return np.broadcast_to(np.inf, x.shape)
    temperature = torch.from_numpy(_estimate_temperature(x, variance, tie_factor, donor_count))
    temperature = temperature[:, None, None, None]
    known_count = (~missing).sum(1, keepdims=True)
    quantile_count = min(_MAX_QUANTILES, x.shape[1])
    ranks = ((np.arange(quantile_count)[:, None] + 0.5) * known_count / quantile_count).astype(int)
    quantiles = torch.from_numpy(np.take_along_axis(np.sort(x, 1), ranks, 1)).mT[:, None]

    values = torch.from_numpy(x)
    log_sums = torch.empty_like(values)
    chunk_rows = max(1, _CHUNK_ENTRIES // quantiles.numel())
    for chunk, out in zip(values.split(chunk_rows, 1), log_sums.split(chunk_rows, 1), strict=True):
        out.copy_((chunk[..., None] - quantiles).square_().div_(-temperature).logsumexp(3))
    soft_minimum = temperature[..., 0] * (np.log(quantile_count) - log_sums)
    penalty = soft_minimum.nan_to_num(0).clamp(min=0).numpy()
    return np.where(missing.any(2, keepdims=True), penalty, np.inf)


def _estimate_temperature(
    x: np.ndarray, variance: np.ndarray, tie_factor: np.ndarray, donor_count: int
) -> np.ndarray:
    """Return T for each table, from a sample of rows that ``tie_factor`` selects.

    It is the mean gap in squared distance between a row's ``donor_count`` nearest neighbors and the
    next nearest, times ``_TEMPERATURE_FACTOR``.
    """
    known = (~np.isnan(x)).astype(float)
    centered = np.nan_to_num(x - np.nanmean(x, 1, keepdims=True))
    # (q − c)² = q² − 2qc + c² as a matrix product. A missing c adds twice the column's variance.
    squares = centered * centered + 2 * variance * (1 - known)
    candidate_terms = np.concatenate([known, centered, squares], 2).swapaxes(1, 2)
    last_rank = min(donor_count + 1, x.shape[1] - 1)
    gaps = []
    for rows in np.array_split(tie_factor.argsort()[:, :_SAMPLE_ROWS, None], 4, 1):
        query = np.take_along_axis(centered, rows, 1)
        query_known = np.take_along_axis(known, rows, 1)
        query_terms = np.concatenate([query * query, -2 * query, query_known], 2)
        squared_distance = query_terms @ candidate_terms
        nearest = np.sort(np.partition(squared_distance, last_rank)[:, :, : last_rank + 1])
        gaps.append((nearest[:, :, -1:] - nearest[:, :, 1:-1]).sum(2) / max(1, last_rank - 1))
    min_temperature = 1e-6 * variance.mean((1, 2)) + 1e-150
    return np.maximum(_TEMPERATURE_FACTOR * np.hstack(gaps).mean(1), min_temperature)
