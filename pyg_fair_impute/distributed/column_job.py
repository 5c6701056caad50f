"""Imputation of one block of columns at a time."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch_geometric.data import Data

from pyg_fair_impute.constraints.tie_breaking import hash_known_values
from pyg_fair_impute.data import Features, checks, get_node_sets, read_features
from pyg_fair_impute.data.categorical_spans import read_categorical_spans
from pyg_fair_impute.data.epsilon import to_epsilon_option
from pyg_fair_impute.data.nodes import format_list, get_attribute_key, get_compute_device
from pyg_fair_impute.errors import InfeasibleError
from pyg_fair_impute.linalg import Adjacency, HeteroAdjacency, iter_column_blocks
from pyg_fair_impute.pipeline import cast_result, compute_result, read_inputs
from pyg_fair_impute.transforms.constrained import ConstrainedTransform

Matrix = Tensor | np.ndarray


class ColumnJob:
    """A graph and an imputer, prepared to impute any range of columns of ``x``.

    The constructor reads no value of ``x``.

    Attributes:
        keys: The attribute names of the feature matrix and of its missing mask.
    """

    def __init__(
        self,
        data: Data,
        imputer: ConstrainedTransform,
        device: torch.device,
        block_columns: int | None,
    ) -> None:
        _check_splittable(data, imputer)
        self.keys = _get_attribute_keys(imputer)
        self.num_nodes, self.num_columns = data[imputer.attr].shape
        self._imputer = imputer
        self._device = get_compute_device(device)
        if block_columns is not None:
            checks.check_integer("block_columns", block_columns, 1)
        self._block_columns = block_columns
        template = copy.copy(data)
        # These may be too large for the device.
        for key in (*self.keys, "x", "missing_mask"):
            template[key] = None
        template[imputer.attr] = torch.empty(self.num_nodes, 0)
        (self._nodes,) = get_node_sets(template.to(self._device), imputer.attr)
        self._column_names = self._nodes.get_column_names(self.num_columns)
        self._categorical_spans = read_categorical_spans(self._nodes, self.num_columns)
        self._edges: Adjacency | HeteroAdjacency | None = None

    def hash_rows(self, x: Matrix, mask: Matrix | None, column_offset: int) -> Tensor:
        """Return these columns' terms of the hashes that break ties. Without ε, nothing is read."""
        hashes = torch.zeros(self.num_nodes, dtype=torch.long, device=self._device)
        if self._imputer.epsilon is not None:
            for block, features in self._iter_features(x, mask, column_offset):
                first_column = column_offset + block.start
                hashes += hash_known_values(features.x, features.missing, first_column)
        return hashes

    @torch.no_grad()
    def impute_columns(
        self,
        x: Matrix,
        mask: Matrix | None,
        column_offset: int,
        out: tuple[Tensor, Tensor],
        value_hashes: Tensor | None = None,
    ) -> None:
        """Impute ``x`` block by block, and write the result and its missing mask to ``out``.

        ``x`` holds the columns of the full matrix from ``column_offset`` on. An infeasible ε is
        raised after the last block, as one error for all of them. If ``x`` lacks some columns,
        ``value_hashes`` must be the sum of ``hash_rows`` over all of them.
        """
        config = self._imputer.build_config()
        if value_hashes is None:
            value_hashes = self.hash_rows(x, mask, column_offset)
        out_x, out_mask = out
        infeasible_errors = []
        for block, features in self._iter_features(x, mask, column_offset):
            inputs = read_inputs(config, features, edges=self._edges, value_hashes=value_hashes)
            # Every block would otherwise validate and compress the same edges again.
            self._edges = inputs.problem.edges
            if inputs.features.dtype != out_x.dtype:
                raise ValueError(
                    f"x has integers that are too large for {out_x.dtype} to hold exactly: "
                    f"convert it to float64 (got {x.dtype})"
                )
            try:
                out_x[:, block] = cast_result(inputs, compute_result(inputs))
                out_mask[:, block] = inputs.features.missing
            except InfeasibleError as error:
                infeasible_errors.append(error.with_traceback(None))
            del inputs, features
        if infeasible_errors:
            raise self.merge_errors(infeasible_errors)

    def merge_errors(self, errors: Sequence[InfeasibleError]) -> InfeasibleError:
        """Merge the errors of several blocks, whose ``columns`` index the full matrix."""
        columns = [column for error in errors for column in error.columns]
        min_epsilon = [value for error in errors for value in error.min_epsilon]
        names = self._column_names
        feasible = checks.to_column_vector("epsilon", self._imputer.epsilon, names, "cpu").clone()
        feasible[columns] = torch.tensor(min_epsilon, dtype=torch.float64)
        message = str(errors[0])
        other_names = [names[column] for column in columns[len(errors[0].columns) :]]
        if other_names:
            message += f"\nNor can it be met in {format_list('column', other_names)}."
        return InfeasibleError(message, columns, min_epsilon, to_epsilon_option(feasible))

    def _iter_features(
        self, x: Matrix, mask: Matrix | None, column_offset: int
    ) -> Iterator[tuple[slice, Features]]:
        """Load and check one block of columns at a time."""
        store, (x_key, mask_key) = self._nodes.store, self.keys
        for block in self._iter_aligned_blocks(column_offset, x.shape[1]):
            store[x_key] = self._load_block(x[:, block])
            if mask is not None:
                store[mask_key] = self._load_block(mask if mask.ndim == 1 else mask[:, block])
            partition = column_offset + block.start, self.num_columns
            yield block, replace(read_features(self._nodes), column_partition=partition)

    def _iter_aligned_blocks(self, column_offset: int, num_columns: int) -> Iterator[slice]:
        """Iterate over blocks of columns, merging those that would split a one-hot block."""
        invalid_boundaries = {
            column - column_offset
            for span in self._categorical_spans
            for column in range(span.start + 1, span.stop)
        }
        if rank_boundaries := invalid_boundaries & {0, num_columns}:
            names = [self._column_names[column_offset + index] for index in rank_boundaries]
            raise ValueError(
                "A one-hot block must lie on one rank: store it as one column of codes, or use "
                f"another number of ranks (got a split at {format_list('column', names)})"
            )
        blocks = self._iter_blocks(num_columns)
        stops = [block.stop for block in blocks if block.stop not in invalid_boundaries]
        return map(slice, [0, *stops], stops)

    def _iter_blocks(self, num_columns: int) -> Iterator[slice]:
        width = self._block_columns
        if width is None:
            return iter_column_blocks(self.num_nodes, num_columns, self._device)
        starts = range(0, num_columns, width)
        return (slice(start, min(start + width, num_columns)) for start in starts)

    def _load_block(self, block: Matrix) -> Tensor:
        if not isinstance(block, Tensor):
            # A copy, because torch does not accept a read-only array.
            block = torch.from_numpy(np.array(block, order="C"))
        return block.detach().to(self._device)


def _get_attribute_keys(imputer: ConstrainedTransform) -> tuple[str, str]:
    """Return the attribute names of the feature matrix and of its missing mask."""
    return imputer.attr, get_attribute_key(imputer.attr, "missing_mask")


def _check_splittable(data: Data, imputer: ConstrainedTransform) -> None:
    """Raise ``ValueError`` unless the columns of ``data`` can be imputed independently."""
    name = type(imputer).__name__
    if not isinstance(imputer, ConstrainedTransform):
        raise ValueError(f"Only an Imputer can be split by column: pass one at a time (got {name})")
    if imputer.get_tags().mixes_columns:
        raise ValueError(
            f"{name} fills a column from the others, so it cannot be split by column: use "
            "FeaturePropagation, or call it on one machine. An imputer of your own that does not "
            "can say so, with mixes_columns = False"
        )
    if not isinstance(data, Data):
        raise ValueError(
            "Only a Data can be split by column: for a HeteroData, pass one node type's x and "
            f"edges as a Data (got {type(data).__name__})"
        )
    x_key, mask_key = _get_attribute_keys(imputer)
    x, mask = data.get(x_key), data.get(mask_key)
    is_dense = isinstance(x, np.ndarray) or (isinstance(x, Tensor) and x.layout == torch.strided)
    if not is_dense or x.ndim != 2 or not x.shape[1]:
        raise ValueError(
            f"{x_key} must be a dense tensor, array or memory map of shape [N, F]: convert it "
            f"(got {type(x).__name__} of shape {list(getattr(x, 'shape', []))})"
        )
    if mask is not None and tuple(mask.shape) not in (tuple(x.shape), (len(x),)):
        raise ValueError(
            f"{mask_key} must have the shape {list(x.shape)}, or [{len(x)}] for whole nodes: "
            f"reshape it (got {list(mask.shape)})"
        )


def get_result_dtype(x: Matrix) -> torch.dtype:
    """Return the dtype of ``x`` if it is floating point, and otherwise the default dtype."""
    dtype = x.dtype if isinstance(x, Tensor) else torch.from_numpy(np.empty(0, x.dtype)).dtype
    return dtype if dtype.is_floating_point else torch.get_default_dtype()
