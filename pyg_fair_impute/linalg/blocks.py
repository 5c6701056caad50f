"""Blocks of columns: their sizes on each device, and indexing by them."""

from collections.abc import Iterator

import torch
from torch import Tensor

# The number of columns that a kernel holds in one vector register.
SIMD_WIDTH = 16

# Above this many rows, a thread solves half as many columns at a time, which halves the workspace.
_MAX_ROWS_FOR_FULL_PANEL = 2**16

_CPU_ENTRIES_PER_THREAD = 2**19
# A block grows up to this size to give each thread a panel.
_MAX_CPU_ENTRIES = 2**26

_MIN_GPU_ENTRIES = 2**20
_MAX_GPU_ENTRIES = 2**27
# The peak memory of the work on a block, with a margin for fragmentation.
GPU_BYTES_PER_ENTRY = 256

# Gathering a larger fraction of the columns costs more than it saves.
_MAX_GATHERED_FRACTION = 0.8

ColumnIndex = slice | Tensor


def get_max_panel_width(num_rows: int) -> int:
    """Return the maximum number of columns that one thread solves at a time."""
    return SIMD_WIDTH if num_rows <= _MAX_ROWS_FOR_FULL_PANEL else SIMD_WIDTH // 2


def iter_column_blocks(num_rows: int, num_columns: int, device: torch.device) -> Iterator[slice]:
    """Yield blocks of columns that stay in a CPU's cache, or that fit a GPU's free memory."""
    num_rows = max(1, num_rows)
    if device.type == "cpu":
        entries_per_thread = max(_CPU_ENTRIES_PER_THREAD, get_max_panel_width(num_rows) * num_rows)
        entry_count = min(entries_per_thread * torch.get_num_threads(), _MAX_CPU_ENTRIES)
        width = max(SIMD_WIDTH, entry_count // num_rows)
    elif device.type == "cuda" and num_rows * num_columns > _MIN_GPU_ENTRIES:
        width = max(1, _get_gpu_capacity(device, num_rows * num_columns) // num_rows)
    else:
        width = max(SIMD_WIDTH, _MAX_GPU_ENTRIES // num_rows)
    if width > SIMD_WIDTH:
        width -= width % SIMD_WIDTH
    for start in range(0, num_columns, width):
        yield slice(start, min(start + width, num_columns))


def _get_gpu_capacity(device: torch.device, requested_entries: int) -> int:
    """Return the number of entries per block that fit the free memory of ``device``.

    It is a power of two, so that small changes in the free memory do not change the blocks.
    """
    free_bytes = torch.cuda.mem_get_info(device)[0]
    # Querying the allocator's cache is slow, so it is done only when memory is short.
    if free_bytes < min(2 * requested_entries, _MAX_GPU_ENTRIES) * GPU_BYTES_PER_ENTRY:
        free_bytes += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    entry_count = free_bytes // GPU_BYTES_PER_ENTRY
    return min(2 ** max(0, entry_count.bit_length() - 1), _MAX_GPU_ENTRIES)


def to_slice(columns: Tensor) -> ColumnIndex:
    """Return consecutive ``columns`` as a slice, which indexes without a copy, and others as is."""
    indices = columns.tolist()
    consecutive = range(indices[0], indices[0] + len(indices))
    return slice(consecutive.start, consecutive.stop) if indices == list(consecutive) else columns


def take_columns(matrix: Tensor, columns: ColumnIndex) -> Tensor:
    """Return ``matrix[:, columns]``. ``gather`` is several times faster than indexing."""
    # The gradient of ``gather`` would forbid later in-place changes to the matrix.
    if isinstance(columns, slice) or matrix.requires_grad:
        return matrix[:, columns]
    return matrix.gather(1, columns.expand(len(matrix), -1))


def put_columns(matrix: Tensor, columns: ColumnIndex, values: Tensor) -> None:
    """Assign ``matrix[:, columns] = values``."""
    if isinstance(columns, slice):
        matrix[:, columns] = values
    else:
        matrix.scatter_(1, columns.expand(len(matrix), -1), values)


def select_needed_columns(needed: Tensor) -> Tensor:
    """Return the indices in the mask ``needed``, or all indices if it selects nearly all."""
    columns = needed.nonzero()[:, 0]
    if len(columns) > _MAX_GATHERED_FRACTION * len(needed):
        return torch.arange(len(needed), device=needed.device)
    return columns
