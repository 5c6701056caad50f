"""The torch backend, for any device, for small inputs, and for operations that autograd records."""

from pyg_fair_impute.linalg.backends.torch.edges import coo_to_csr, expand_rows, label_components
from pyg_fair_impute.linalg.backends.torch.jacobi import JacobiPCGState
from pyg_fair_impute.linalg.backends.torch.segments import (
    reduce_all_segments,
    sum_segments,
    summarize_segments,
)
from pyg_fair_impute.linalg.backends.torch.select import select_entries
from pyg_fair_impute.linalg.backends.torch.sparse import multiply_sparse

create_pcg_state = JacobiPCGState.from_system

__all__ = [
    "coo_to_csr",
    "create_pcg_state",
    "expand_rows",
    "label_components",
    "multiply_sparse",
    "reduce_all_segments",
    "select_entries",
    "sum_segments",
    "summarize_segments",
]
