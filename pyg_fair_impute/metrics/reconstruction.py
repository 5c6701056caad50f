"""The error of the filled features relative to the true ones."""

import math

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data, HeteroData

from pyg_fair_impute.data import Features, read_features
from pyg_fair_impute.data.categories import decode_labels
from pyg_fair_impute.metrics.selection import Mask, read_mask, require_single_type, select_node_sets

# The float64 copies of this many entries stay in the cache.
_BLOCK_ENTRIES = 2**16


def reconstruction_error(
    data: Data | HeteroData,
    x_true: Tensor,
    missing_only: bool = False,
    *,
    mask: Mask = None,
    node_type: str | None = None,
    attr: str = "x",
) -> float:
    """Return the relative error ‖x − x_true‖ / ‖x_true‖, in the Frobenius norm.

    Columns are weighted by their magnitude, so scale them first. The graphs of a ``Batch`` are
    pooled. A categorical column or block counts as one column, whose true value is 1,
    and whose value is 0 where the category is wrong.

    Args:
        data: A graph with the filled ``x``.
        x_true: The true values, in the shape of ``x``.
        missing_only: Include only the entries marked in ``data.missing_mask``.
        mask: The nodes to include, as a boolean tensor or the name of an attribute.
        node_type: The node type to measure, where a ``HeteroData`` has several with ``x``.
        attr: The node attribute to measure, instead of ``x``.

    Raises:
        ValueError: If an included value is not finite, or the true values are all zero.

    Example:
        >>> data = Data(x=torch.tensor([[3.0], [5.0]]))
        >>> reconstruction_error(data, torch.tensor([[3.0], [4.0]]))
        0.2
    """
    nodes = require_single_type(select_node_sets(data, node_type, attr=attr), "x_true")
    features = read_features(nodes)
    truth = read_like_x(features, x_true, "x_true")
    node_mask = read_mask(nodes, mask)
    entry_mask = None if node_mask is None else node_mask[:, None]
    if missing_only:
        if not features.has_mask:
            raise ValueError(
                f"missing_only=True needs {nodes.get_key('missing_mask')}"
                f"{nodes.format_location()}: pass the result of an imputer, or set it (got the "
                f"attributes {sorted(nodes.store.keys())})"
            )
        entry_mask = features.missing if entry_mask is None else features.missing & entry_mask

    encoded_x, encoded_truth = _encode_category_matches(features, truth)
    squared_error, squared_norm = _compute_squared_norms(encoded_x, encoded_truth, entry_mask)
    if not math.isfinite(squared_error + squared_norm):
        skip = None if entry_mask is None else ~entry_mask.expand_as(truth)
        remedy = "pass the features as they were before masking, or exclude nodes with mask="
        require_finite_entries(features, truth, "x_true", entry_mask, remedy)
        features.require_finite(nodes.graphs.summarize(features.x.detach(), skip), skip)
        raise ValueError("The values of x are too large to square in float64: rescale them")
    if squared_norm == 0:
        raise ValueError(
            "A relative error is undefined when no entry is selected, or x_true is zero on all of "
            f"them: select other entries (got missing_only={missing_only})"
        )
    return math.sqrt(squared_error) / math.sqrt(squared_norm)


def read_like_x(features: Features, values: Tensor, name: str) -> Tensor:
    """Convert the argument ``name`` to a dense matrix with the shape and device of ``x``."""
    if not isinstance(values, Tensor):
        values = torch.from_numpy(np.array(values, dtype=np.float64))
    dense = values.detach().to(features.x.device).to_dense()
    matrix = dense[:, None] if dense.dim() == 1 else dense
    if matrix.shape != features.x.shape:
        raise ValueError(
            f"{name} must have the shape of {features.nodes.description}, "
            f"{list(features.x.shape)}: give one value for each node and column (got "
            f"{list(dense.shape)})"
        )
    return matrix.to(torch.promote_types(matrix.dtype, features.x.dtype))


def require_finite_entries(
    features: Features, values: Tensor, name: str, entry_mask: Tensor | None, remedy: str
) -> None:
    """Raise ``ValueError`` if the argument ``name`` is NaN or infinite within ``entry_mask``."""
    is_invalid = ~values.isfinite() if entry_mask is None else ~values.isfinite() & entry_mask
    if is_invalid.any():
        raise ValueError(
            f"{name} is not finite in {features.format_columns(is_invalid.any(0))}, at "
            f"{features.nodes.locate_nodes(is_invalid.any(1))}: {remedy} (got "
            f"{values[is_invalid][0].item()})"
        )


def _encode_category_matches(features: Features, truth: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``x`` and ``truth``, with each category as 1 if it matches the true one, else 0."""
    x = features.x.detach()
    if features.categorical_spans:
        x, truth = x.clone(), truth.clone()
    for span in features.categorical_spans:
        is_correct = decode_labels(x[:, span]) == decode_labels(truth[:, span])
        # Multiplying preserves a NaN, for the caller to detect.
        x[:, span] *= 0
        truth[:, span] *= 0
        x[:, span.start] += is_correct
        truth[:, span.start] += 1
    return x, truth


def _compute_squared_norms(x: Tensor, truth: Tensor, mask: Tensor | None) -> tuple[float, float]:
    """Compute the sums of squares of ``x - truth`` and of ``truth``, over ``mask``."""
    block_rows = max(1, _BLOCK_ENTRIES // max(1, x.size(1)) if x.is_cpu else len(x))
    totals = x.new_zeros(2, dtype=torch.float64)
    for start in range(0, len(x), block_rows):
        rows = slice(start, start + block_rows)
        block_mask = None if mask is None else mask[rows]
        totals[0].add_(_sum_squares(x[rows] - truth[rows], block_mask))
        totals[1].add_(_sum_squares(truth[rows], block_mask))
    squared_error, squared_norm = totals.tolist()
    return squared_error, squared_norm


def _sum_squares(values: Tensor, mask: Tensor | None) -> Tensor:
    flat = (values if mask is None else values * mask).double().reshape(-1)
    total = flat.dot(flat)
    # Multiplying by the mask is several times faster than where(), but propagates a masked NaN.
    if mask is not None and total.isnan():
        return _sum_squares(values.where(mask, 0), None)
    return total
