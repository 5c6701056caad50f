"""Conversion of an edge list to CSR format, and connected components."""

import torch
from torch import Tensor

from pyg_fair_impute.linalg.backends.protocol import CsrArrays
from pyg_fair_impute.linalg.backends.torch.dense import build_dense_matrix
from pyg_fair_impute.linalg.solve.operator import CsrMatrix
from pyg_fair_impute.linalg.tensors import mix64_, tracks_grad

# Up to this size, counting the walks between all pairs of nodes takes the fewest operations.
_MAX_DENSE_NODES = 64
# Each pointer jump halves the trees' depth. A check after every one would synchronize with a GPU.
_JUMPS_PER_CHECK = 6


def coo_to_csr(row: Tensor, col: Tensor, weight: Tensor | None, num_nodes: int) -> CsrArrays | None:
    """Validate, coalesce and symmetrize an edge list, skipping the steps that it does not need."""
    row, col = row.long(), col.long()
    keys = torch.add(col, row, alpha=num_nodes)
    transposed_keys = torch.add(row, col, alpha=num_nodes)
    is_coalesced = is_symmetric = True
    if len(keys):
        checks = [(keys[1:] > keys[:-1]).all(), _is_symmetric(keys, transposed_keys, weight)]
        if weight is not None:
            checks.append(((weight >= 0) & (weight < torch.inf)).all())
        # One transfer to the host serves all the checks.
        scalars = torch.stack([*row.aminmax(), *col.aminmax(), *checks]).tolist()
        index_extremes = scalars[:4]
        is_coalesced, is_symmetric, *weight_checks = scalars[4:]
        if min(index_extremes) < 0 or max(index_extremes) >= num_nodes or not all(weight_checks):
            return None
    if not is_coalesced:
        keys, weight = _coalesce_edges(keys, weight, "sum")
        row, col = keys // num_nodes, keys % num_nodes
        transposed_keys = torch.add(row, col, alpha=num_nodes)
        is_symmetric = bool(_is_symmetric(keys, transposed_keys, weight))
    # Autograd must record the maximum over the two directions even where they are equal.
    if tracks_grad(weight) or not is_symmetric:
        repeated_weight = None if weight is None else weight.repeat(2)
        keys, weight = _coalesce_edges(torch.cat([keys, transposed_keys]), repeated_weight, "amax")
        row, col = keys // num_nodes, keys % num_nodes
    nodes = torch.arange(num_nodes + 1, device=row.device)
    return torch.searchsorted(row.contiguous(), nodes, out_int32=True), col.int(), weight, row


def expand_rows(rowptr: Tensor, num_entries: int) -> Tensor:
    return torch.repeat_interleave(rowptr.diff(), output_size=num_entries)


def label_components(matrix: CsrMatrix) -> Tensor:
    """Hook each tree to its smallest neighbor and compress paths, until no edge joins two trees."""
    num_nodes = len(matrix.degree)
    if 0 < num_nodes <= _MAX_DENSE_NODES:
        walk_length = 2 ** (num_nodes - 1).bit_length()
        pattern = build_dense_matrix(matrix).sign().fill_diagonal_(1)
        return torch.linalg.matrix_power(pattern, walk_length).sign_().argmax(1)
    row, col = matrix.row.long(), matrix.col.long()
    root = torch.arange(num_nodes, device=row.device)
    col = col if matrix.weight is None else col.where(matrix.weight > 0, row)
    if matrix.weight is None and len(col):
        # A row's first neighbor is its smallest, and a hub's atomics would contend on a GPU.
        first_neighbor = col.index_select(0, matrix.rowptr[:-1].clamp(max=len(col) - 1))
        root = root.minimum(first_neighbor).where(matrix.degree[:, 0].bool(), root)
    else:
        root.scatter_reduce_(0, row, col, "amin")
    while True:
        for _ in range(_JUMPS_PER_CHECK):
            previous_root = root
            root = root.index_select(0, root)
        row, col = root.index_select(0, row), root.index_select(0, col)
        is_crossing = row != col
        counts = torch.stack([(root != previous_root).sum(), is_crossing.sum()])
        changed_count, crossing_count = counts.tolist()
        if changed_count:
            continue
        if not crossing_count:
            return root
        crossing_index = is_crossing.nonzero_static(size=crossing_count)[:, 0]
        row, col = row.index_select(0, crossing_index), col.index_select(0, crossing_index)
        root.scatter_reduce_(0, torch.maximum(row, col), torch.minimum(row, col), "amin")


def _coalesce_edges(
    keys: Tensor, weight: Tensor | None, reduce: str
) -> tuple[Tensor, Tensor | None]:
    """Sort and deduplicate ``keys``, and combine the weights of duplicates with ``reduce``."""
    if weight is None:
        return keys.unique(), None
    keys, inverse = keys.unique(return_inverse=True)
    # Autograd would split the gradient of a zero maximum with an initial value of zero.
    initial = weight.new_full(keys.shape, 0 if reduce == "sum" else -1)
    return keys, initial.scatter_reduce(0, inverse, weight, reduce)


def _is_symmetric(keys: Tensor, transposed_keys: Tensor, weight: Tensor | None) -> Tensor:
    """Compare sums of hashes, to avoid a sort. A false positive has probability about 2⁻⁶³."""
    hashes = mix64_(torch.stack([keys, transposed_keys]))
    if weight is not None:
        mix64_(hashes.bitwise_xor_(weight.detach().double().contiguous().view(torch.int64)))
    return torch.eq(*hashes.sum(1))
