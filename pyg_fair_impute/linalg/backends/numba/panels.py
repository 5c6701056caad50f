"""Copies between a matrix and the solver's panels, whose rows are in the solver's node order.

A panel is ``panel_width`` adjacent columns. A matrix is passed flattened, with its row stride. Each
thread fills the panels that it will solve. To write the matrix, the threads partition its rows
instead, since adjacent panels share its cache lines.
"""

from typing import Any

from pyg_fair_impute.linalg.backends.numba.sweeps import INVERSE_PIVOT, SOLUTION
from pyg_fair_impute.linalg.numba_runtime.launch import ParallelKernel
from pyg_fair_impute.linalg.numba_runtime.parallel import parallel_range
from pyg_fair_impute.linalg.numba_runtime.simd import (
    cast_double_like,
    cast_like,
    load_partial,
    load_vector,
    maximum,
    minimum,
    prefetch_vector,
    store_partial,
    store_vector,
    where,
)

_PREFETCH_ROWS = 16
# An ``AffineScaling`` is passed as each node's graph index and scale, which may be empty, and a
# [graphs, panels, 4] array of these rows.
_CENTER, _UNIT, _LOWER_BOUND, _UPPER_BOUND = range(4)


@ParallelKernel
def copy_to_panels(
    dispatcher: int,
    bounds: Any,
    order: Any,
    panel_width: int,
    width: int,
    matrix: Any,
    stride: int,
    out: Any,
) -> None:
    """Copy ``matrix`` to ``out``, an array of [panels, N] rows, with zeros past its last column."""
    for chunk in parallel_range(dispatcher, len(bounds) - 1):
        for i in range(len(order)):
            for panel in range(bounds[chunk], bounds[chunk + 1]):
                column = panel * panel_width
                panel_rows = out[panel]
                value = load_partial(matrix, order[i] * stride + column, width - column)
                store_vector(panel_rows, i, value)


@ParallelKernel
def initialize_panels(
    dispatcher: int,
    bounds: Any,
    order: Any,
    panel_width: int,
    width: int,
    x: Any,
    stride: int,
    scaling: Any,
    panels: Any,
    free: Any,
) -> None:
    """Set ``SOLUTION`` to the normalized ``x``, or 0 where ``free``.

    ``INVERSE_PIVOT`` is set to the mask ``free``.
    """
    graph_index, scale, tables = scaling
    for chunk in parallel_range(dispatcher, len(bounds) - 1):
        for i in range(len(order)):
            node = order[i]
            prefetch_node = order[min(i + _PREFETCH_ROWS, len(order) - 1)]
            graph_tables = tables[graph_index[node] if len(graph_index) else 0]
            for panel in range(bounds[chunk], bounds[chunk + 1]):
                column = panel * panel_width
                y = panels[panel, SOLUTION]
                prefetch_vector(x, prefetch_node * stride + column)
                prefetch_vector(free, prefetch_node * width + column)
                value = cast_double_like(y, load_partial(x, node * stride + column, width - column))
                if len(scale):
                    value = value / scale[node]
                table = graph_tables[panel]
                value = (value - load_vector(table, _CENTER)) / load_vector(table, _UNIT)
                is_free = cast_like(y, load_partial(free, node * width + column, width - column))
                store_vector(y, i, where(is_free, 0.0, value))
                store_vector(panels[panel, INVERSE_PIVOT], i, is_free)


@ParallelKernel
def scatter_solution(
    dispatcher: int,
    bounds: Any,
    order: Any,
    panel_width: int,
    width: int,
    x: Any,
    stride: int,
    scaling: Any,
    panels: Any,
) -> None:
    """Write the denormalized ``SOLUTION`` to the free entries of ``x``."""
    graph_index, scale, tables = scaling
    for chunk in parallel_range(dispatcher, len(bounds) - 1):
        for i in range(bounds[chunk], bounds[chunk + 1]):
            node = order[i]
            prefetch_node = order[min(i + _PREFETCH_ROWS, len(order) - 1)]
            graph_tables = tables[graph_index[node] if len(graph_index) else 0]
            for panel in range(len(panels)):
                column = panel * panel_width
                table = graph_tables[panel]
                prefetch_vector(x, prefetch_node * stride + column)
                center, unit = load_vector(table, _CENTER), load_vector(table, _UNIT)
                value = center + unit * load_vector(panels[panel, SOLUTION], i)
                value = maximum(value, load_vector(table, _LOWER_BOUND))
                value = minimum(value, load_vector(table, _UPPER_BOUND))
                if len(scale):
                    value = value * scale[node]
                offset = node * stride + column
                count = width - column
                is_free = load_vector(panels[panel, INVERSE_PIVOT], i)
                value = where(is_free, value, load_partial(x, offset, count))
                store_partial(x, offset, value, count)
