"""Sparse graphs and the Laplacian solver, independent of PyG and of the layers above."""

from pyg_fair_impute.linalg.adjacency import Adjacency, find_connected_components
from pyg_fair_impute.linalg.backends import select_backend
from pyg_fair_impute.linalg.backends.torch.dense import fits_dense_solve
from pyg_fair_impute.linalg.blocks import (
    ColumnIndex,
    iter_column_blocks,
    put_columns,
    select_needed_columns,
    take_columns,
    to_slice,
)
from pyg_fair_impute.linalg.hetero_adjacency import HeteroAdjacency
from pyg_fair_impute.linalg.progress import Progress
from pyg_fair_impute.linalg.row_chunks import map_rows, sum_rows
from pyg_fair_impute.linalg.segments import Segments, Summary
from pyg_fair_impute.linalg.select import select_entries
from pyg_fair_impute.linalg.solve.errors import NotConvergedError, remap_failed_columns
from pyg_fair_impute.linalg.solve.operator import Operator
from pyg_fair_impute.linalg.solve.result import SolveResult
from pyg_fair_impute.linalg.solve.solver import Solver
from pyg_fair_impute.linalg.solve.system import AffineScaling, ErrorNorm, SolverOptions
from pyg_fair_impute.linalg.stacks import map_segments, reduce_segments
from pyg_fair_impute.linalg.tensors import allocate_tensor, tracks_grad
from pyg_fair_impute.linalg.transfer import choose_table_device, to_numpy, transfer_tensors
