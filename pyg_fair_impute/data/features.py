"""Reading and writing ``x``, or the attribute named by ``attr``, and its ``missing_mask``."""

from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from typing import Any

import torch
from torch import Tensor

from pyg_fair_impute.data.categorical_spans import read_categorical_spans
from pyg_fair_impute.data.checks import PerColumn, to_column_vector
from pyg_fair_impute.data.nodes import NodeSet, format_list, require_batch_vector
from pyg_fair_impute.linalg import Summary, iter_column_blocks
from pyg_fair_impute.linalg.segments import MIN_ROUNDING_ERROR


@dataclass(frozen=True, eq=False)
class Features:
    """A node set's ``x`` as a dense [N, F] float32 or float64 matrix, with its missing entries.

    Attributes:
        x: The matrix, which may share the input's memory.
        missing: Mask of the entries that are NaN or in ``missing_mask``. ``x`` still holds the
            input's values there.
        dtype: The dtype of a result.
        column_partition: If the graph's ``x`` is partitioned by column, the index of this
            partition's first column and the total number of columns.
    """

    nodes: NodeSet
    x: Tensor
    missing: Tensor
    dtype: torch.dtype
    column_partition: tuple[int, int] | None = None

    @property
    def num_columns(self) -> int:
        return self.x.size(1)

    @property
    def _num_global_columns(self) -> int:
        return self.column_partition[1] if self.column_partition else self.num_columns

    @property
    def columns(self) -> range:
        """The indices of this partition's columns in the unpartitioned ``x``."""
        start = self.column_partition[0] if self.column_partition else 0
        return range(start, start + self.num_columns)

    @property
    def column_names(self) -> list[Any]:
        """The names of all columns of the unpartitioned ``x``."""
        return self.nodes.get_column_names(self._num_global_columns)

    @cached_property
    def categorical_spans(self) -> list[slice]:
        """The categorical column ranges, in local indices. No partition splits a one-hot block."""
        columns = self.columns
        return [
            slice(span.start - columns.start, span.stop - columns.start)
            for span in read_categorical_spans(self.nodes, self._num_global_columns)
            if span.start in columns
        ]

    @property
    def block_start_columns(self) -> Tensor:
        """Each column's index or, in a one-hot block, the block's first index. Shape [F]."""
        starts = torch.arange(self.num_columns)
        for span in self.categorical_spans:
            starts[span] = span.start
        return starts.to(self.x.device)

    @property
    def rounding(self) -> float:
        """The bound on the relative rounding error of a value in the result's dtype."""
        return max(torch.finfo(self.dtype).eps, MIN_ROUNDING_ERROR)

    @cached_property
    def known(self) -> Summary:
        """Statistics of the known values by graph and column. Raises if a value is infinite."""
        known = self.nodes.graphs.summarize(self.x, skip=self.missing)
        self.require_finite(known, skip=self.missing)
        return known

    def require_filled(self) -> None:
        """Raise if ``x`` has a NaN or an infinity."""
        if find_non_finite_columns(self.x) is not None:
            self.require_finite(self.nodes.graphs.summarize(self.x.detach()))

    def require_finite(self, summary: Summary, skip: Tensor | None = None) -> None:
        """Raise if ``summary``, computed over ``x`` without ``skip``, has a non-finite total."""
        if find_non_finite_columns(summary.total) is None:
            return
        non_finite_mask = ~self.x.isfinite() if skip is None else ~self.x.isfinite() & ~skip
        attr = self.nodes.attr
        if not non_finite_mask.any():
            raise ValueError(f"The values of {attr} are too large to sum in float64: rescale them")
        columns = self.format_columns(non_finite_mask.any(0))
        nodes = self.nodes.locate_nodes(non_finite_mask.any(1))
        if self.x[non_finite_mask].isnan().any():
            raise ValueError(f"{attr} has NaN in {columns}, at {nodes}: run an imputer first")
        raise ValueError(
            f"{attr} has an infinite value in {columns}, at {nodes}: replace it with a finite "
            "value, or with NaN to have it imputed"
        )

    def to_column_vector(self, name: str, value: PerColumn) -> Tensor:
        """Convert the per-column option ``name`` to a float64 tensor of shape [F]."""
        global_vector = to_column_vector(name, value, self.column_names, self.x.device)
        return global_vector[self.columns.start : self.columns.stop]

    def format_columns(self, column_mask: Tensor) -> str:
        """Format the names of the columns in the boolean [F] ``column_mask``."""
        names = self.column_names[self.columns.start :]
        indices = column_mask.nonzero()[:, 0].tolist()
        return format_list("column", [names[index] for index in indices])

    def format_span(self, span: slice) -> str:
        """Format the names of the columns in ``span``, and their node type."""
        names = self.column_names[self.columns.start :][span]
        return format_list("column", names) + self.nodes.format_location()

    def locate_columns(self, mask: Tensor) -> str:
        """Format the columns and the graphs in the boolean [graphs, F] ``mask``."""
        return self.format_columns(mask.any(0)) + self.nodes.format_location(mask.any(1))

    @cached_property
    def std(self) -> Tensor:
        """The standard deviation of the known values, or 0 if there are none. Shape [graphs, F]."""
        known = self.known
        graphs = self.nodes.graphs
        mean = known.mean.detach()
        value_range = known.range.detach()
        # Dividing by the range first keeps the squares from overflowing.
        scale = value_range.where(value_range > 0, 1)
        sum_of_squares = torch.empty_like(mean)
        for block in iter_column_blocks(len(self.x), self.num_columns, self.x.device):
            deviations = self.x.detach()[:, block] - graphs.spread(mean[:, block])
            deviations.div_(graphs.spread(scale[:, block])).square_()
            sum_of_squares[:, block] = graphs.summarize(deviations, self.missing[:, block]).total
        return value_range * (sum_of_squares / known.size.clamp(min=1)).sqrt()

    def compute_known_mean(self, fill_value: PerColumn | None) -> Tensor:
        """Return the [graphs, F] mean of the known values, or ``fill_value`` if there are none."""
        known = self.known
        # A constant column must keep its value exactly, whatever the rounding of its sum.
        mean = known.mean
        mean.detach().clamp_(known.low.detach(), known.high.detach())
        if fill_value is None and known.size.all():
            return mean
        empty_mask = known.size == 0
        if fill_value is not None:
            return torch.where(empty_mask, self.to_column_vector("fill_value", fill_value), mean)
        empty_mask = empty_mask & (self.nodes.graphs.sizes[:, None] > 0)
        if empty_mask.any():
            raise ValueError(
                f"There is no known value in {self.locate_columns(empty_mask)}: pass fill_value= "
                "to fill such a column with a constant, or drop it"
            )
        return mean

    def cast_result(self, x: Tensor) -> Tensor:
        """Cast the filled matrix ``x`` to the result's dtype. Raise unless it is then finite."""
        x = x.to(self.dtype)
        overflow_mask = find_non_finite_columns(x)
        if overflow_mask is None:
            return x
        raise ValueError(
            f"The result in {self.format_columns(overflow_mask)}{self.nodes.format_location()} is "
            f"too large for its dtype: rescale {self.nodes.attr}, or cast it to a wider dtype "
            f"(got {x.dtype})"
        )

    def write_result(self, x: Tensor, missing: Tensor) -> None:
        """Store ``x`` and the mask ``missing`` on the graph, in the input's shape and dtype."""
        nodes = self.nodes
        x = self.to_input_format(x)
        nodes.store[nodes.attr] = x
        nodes.set_node_attribute(
            nodes.get_key("missing_mask"), missing.reshape(x.shape), split_like=nodes.attr
        )

    def to_input_format(self, x: Tensor) -> Tensor:
        """Convert ``x`` to the input's shape, dtype and device."""
        nodes = self.nodes
        return x.to(self.dtype).reshape(nodes.store[nodes.attr].shape).to(nodes.input_device)

    @property
    def has_mask(self) -> bool:
        return self.nodes.store.get(self.nodes.get_key("missing_mask")) is not None


def read_features(nodes: NodeSet) -> Features:
    """Validate the attribute ``nodes.attr`` and its mask, and return them as ``Features``."""
    x = nodes.store.get(nodes.attr)
    if not isinstance(x, Tensor) or x.dim() not in (1, 2) or x.is_complex():
        actual = (
            f"{x.dtype} of shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
        )
        raise ValueError(
            f"{nodes.description} must be a real tensor of shape [N, F] or [N]: convert or reshape "
            f"it (got {actual})"
        )
    _check_row_count(nodes, len(x))
    dense = x.to(nodes.device).to_dense()
    dense = dense[:, None] if x.dim() == 1 else dense
    mask = _read_missing_mask(nodes, dense.shape)
    dtype = x.dtype if x.is_floating_point() else _choose_float_dtype(nodes, dense, mask)
    matrix = dense.to(torch.promote_types(dtype, torch.float32)).contiguous()
    missing = matrix.isnan()
    return Features(nodes, matrix, missing if mask is None else missing.bitwise_or_(mask), dtype)


def _check_row_count(nodes: NodeSet, row_count: int) -> None:
    """Raise unless ``row_count`` matches every node count that the graph declares."""
    # PyG infers the node count and the batch vector from x, even if nodes.attr is another name.
    x = nodes.store.get("x")
    if x is None and nodes.batch_graphs is None:
        require_batch_vector(nodes)
    x_row_count = len(x) if isinstance(x, Tensor) and x.dim() else None
    for node_count in (nodes.num_nodes, nodes.store.get("num_nodes"), x_row_count):
        if node_count is not None and node_count != row_count:
            raise ValueError(
                f"{nodes.description} must have a row for each of the {node_count} nodes: add rows "
                f"of NaN for the nodes that have no features (got {row_count} rows)"
            )


def _choose_float_dtype(nodes: NodeSet, x: Tensor, mask: Tensor | None) -> torch.dtype:
    """Return the default float dtype, or float64 if only that represents the known integers."""
    magnitudes = x.double().abs_() if mask is None else x.double().abs_().masked_fill_(mask, 0)
    max_magnitude = float(magnitudes.max()) if x.numel() else 0
    candidates = [torch.get_default_dtype()]
    if nodes.input_device == nodes.device:  # They differ on MPS, which has no float64.
        candidates.append(torch.float64)
    for dtype in candidates:
        if max_magnitude < 2 / torch.finfo(dtype).eps:
            return dtype
    column_name = nodes.get_column_names(x.size(1))[int(magnitudes.amax(0).argmax())]
    raise ValueError(
        f"The integers in {format_list('column', [column_name])}{nodes.format_location()} are too "
        f"large for {dtype} to represent exactly: subtract an offset, or use a coarser unit "
        f"(got {max_magnitude:.3g})"
    )


def find_non_finite_columns(x: Tensor) -> Tensor | None:
    """Return a mask of the columns of ``x`` with a NaN or an infinity, or None if none has."""
    if isfinite(x.detach().sum()):  # A sum is the fastest way to rule them out.
        return None
    non_finite_mask = ~x.isfinite().all(0)
    return non_finite_mask if non_finite_mask.any() else None


def to_boolean_mask(mask: object, name: str, device: torch.device) -> Tensor:
    """Convert a ``mask`` of booleans, or of zeros and ones, to a dense boolean tensor."""
    mask = torch.as_tensor(mask, device=device).to_dense()
    if mask.dtype != torch.bool:
        invalid_values = mask[(mask != 0) & (mask != 1)]
        if invalid_values.numel():
            raise ValueError(
                f"{name} must hold booleans, or only 0 and 1: convert indices or scores to a mask "
                f"(got the value {invalid_values[0].item()})"
            )
    return mask.bool()


def _read_missing_mask(nodes: NodeSet, shape: torch.Size) -> Tensor | None:
    """Return the graph's ``missing_mask`` with shape [N, F] or [N, 1], or None if it has none."""
    key = nodes.get_key("missing_mask")
    stored_mask = nodes.store.get(key)
    if stored_mask is None:
        return None
    name = key + nodes.format_location()
    mask = to_boolean_mask(stored_mask, name, nodes.device)
    if mask.shape not in (shape, shape[:1]):
        raise ValueError(
            f"{name} must have the shape {list(shape)}, or [{shape[0]}] for entire nodes: reshape "
            f"it, or delete it if {nodes.attr} has changed since (got {list(mask.shape)})"
        )
    return mask if mask.dim() == 2 else mask[:, None]
