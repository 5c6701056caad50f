"""The Numba backend, for the CPU. It is imported on first use."""

from pyg_fair_impute.linalg.backends.numba.cholesky import CholeskyPCGState
from pyg_fair_impute.linalg.backends.numba.edges import coo_to_csr, expand_rows
from pyg_fair_impute.linalg.backends.numba.ordering import label_components
from pyg_fair_impute.linalg.backends.numba.product import multiply_sparse
from pyg_fair_impute.linalg.backends.numba.segments import (
    reduce_all_segments,
    sum_segments,
    summarize_segments,
)
from pyg_fair_impute.linalg.backends.numba.select import select_entries

create_pcg_state = CholeskyPCGState
