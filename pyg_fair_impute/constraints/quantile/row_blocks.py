"""Blocks of a matrix, transposed so that each row holds one column of one graph."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pyg_fair_impute.linalg import (
    ColumnIndex,
    Segments,
    allocate_tensor,
    iter_column_blocks,
    put_columns,
    take_columns,
    to_slice,
)
from pyg_fair_impute.linalg.stacks import iter_padded_stacks


class RowBlock(NamedTuple):
    """Some columns of some graphs, as rows [graphs · columns, nodes].

    Attributes:
        graphs: The graphs' indices.
        nodes: [graphs, max nodes], their nodes in the order of the rows.
        is_valid: Which of those are not padding. None for a single graph.
    """

    columns: ColumnIndex
    graphs: Tensor
    nodes: Tensor
    is_valid: Tensor | None = None

    def gather_rows(self, matrix: Tensor, max_nodes: int | None = None) -> Tensor:
        """Return a copy of this block of ``matrix`` [N, F], with zeros as padding."""
        block, nodes = take_columns(matrix, self.columns), self.nodes[:, :max_nodes]
        if self.is_valid is not None:
            stack = block[nodes].masked_fill_(~self.is_valid[:, :max_nodes, None], 0)
            return stack.mT.flatten(0, 1).contiguous()
        permuted = allocate_tensor((nodes.size(1), block.size(1)), block.dtype, block.device)
        torch.index_select(block, 0, nodes[0], out=permuted)
        # Torch transposes a stack several times faster than a matrix.
        rows = allocate_tensor((1, *permuted.shape[::-1]), block.dtype, block.device)
        return rows.copy_(permuted[None].mT)[0]

    def scatter_rows(self, matrix: Tensor, rows: Tensor) -> None:
        """Write ``rows`` to this block of ``matrix``."""
        if self.is_valid is None:
            restored = allocate_tensor(rows.shape, rows.dtype, rows.device)
            restored.scatter_(1, self.nodes.expand_as(rows), rows)
            put_columns(matrix, self.columns, restored.t())
            return
        columns = torch.arange(matrix.size(1), device=matrix.device)[self.columns]
        stack = rows.unflatten(0, (len(self.nodes), -1)).mT
        matrix[self.nodes[self.is_valid][:, None], columns] = stack[self.is_valid]

    def gather_table(self, table: Tensor) -> Tensor:
        """Return this block of ``table`` [graphs, F], with one value for each row."""
        return (table if self.is_valid is None else table[self.graphs])[:, self.columns].flatten()

    def scatter_table(self, table: Tensor, values: Tensor) -> None:
        """Write one value for each row to this block of ``table``."""
        columns = torch.arange(table.size(1), device=table.device)[self.columns]
        table[self.graphs[:, None], columns] = values.view(len(self.graphs), -1)


def iter_row_blocks(
    graphs: Segments, node_order: Tensor, columns: Tensor, max_rows: int
) -> Iterator[RowBlock]:
    """Yield blocks that cover ``columns`` of every graph, whose nodes are in ``node_order``."""
    for column_block in iter_column_blocks(graphs.num_rows, len(columns), columns.device):
        for block_columns in columns[column_block].split(max_rows):
            column_index = to_slice(block_columns)
            if graphs.index is None:
                yield RowBlock(column_index, columns.new_zeros(1), node_order[None])
                continue
            max_graphs = max(1, max_rows // len(block_columns))
            for graph_index, positions, is_valid in iter_padded_stacks(graphs):
                stack = graph_index, node_order[positions], is_valid
                for chunk in zip(*(tensor.split(max_graphs) for tensor in stack), strict=True):
                    yield RowBlock(column_index, *chunk)
