"""Single-process imputation, streaming ``x`` through host or GPU memory in blocks of columns."""

import copy
import os
from pathlib import Path
from tempfile import TemporaryDirectory
from traceback import clear_frames

import numpy as np
import torch
from torch_geometric.data import Data

from pyg_fair_impute.distributed.column_job import ColumnJob, get_result_dtype
from pyg_fair_impute.transforms.constrained import ConstrainedTransform

_OUTPUT_FILENAMES = "x.npy", "missing_mask.npy"
_WRITE_CHUNK_BYTES = 2**24


def stream(
    data: Data,
    imputer: ConstrainedTransform,
    folder: str | os.PathLike[str] | None = None,
    *,
    device: str | torch.device = "cpu",
    block_columns: int | None = None,
) -> Data:
    """Return ``imputer(data)``, with only one block of columns of ``x`` in memory at a time.

    The files are preallocated, so a full disk raises ``OSError`` and leaves no output. A job
    that is killed leaves a directory with ``unfinished`` in its name, which can be deleted. Writing
    into the result changes the files, which have the memory order of the input.

    Args:
        data: Its ``x`` and ``missing_mask`` may be NumPy memory maps. No gradient flows to them.
        imputer: An imputer that treats each column independently, or ``FairProjection``.
        folder: A new directory for ``x.npy`` and ``missing_mask.npy``, which the result maps for
            reading and writing. It appears only once both are complete. If it is None, the
            result is in host memory.
        device: The device that solves each block. The graph stays on it throughout.
        block_columns: The number of columns in a block. By default, 16 or more on a CPU, and on a
            GPU as many as fit its free memory.

    Example:
        >>> from pyg_fair_impute import GlobalMean
        >>> data = Data(x=np.array([[0, 1], [np.nan, 3], [8, np.nan]], np.float32))
        >>> stream(data, GlobalMean(), block_columns=1).x.tolist()
        [[0.0, 1.0], [4.0, 3.0], [8.0, 2.0]]
    """
    job = ColumnJob(data, imputer, torch.device(device), block_columns)
    x_key, mask_key = job.keys
    dtype = get_result_dtype(data[x_key])
    if folder is None:
        shape = job.num_nodes, job.num_columns
        out_x = torch.empty(shape, dtype=dtype, device="cpu")
        out_mask = torch.empty(shape, dtype=torch.bool, device="cpu")
        job.impute_columns(data[x_key], data.get(mask_key), 0, (out_x, out_mask))
    else:
        _impute_to_directory(job, data, Path(folder), dtype)
        paths = [Path(folder, filename) for filename in _OUTPUT_FILENAMES]
        out_x, out_mask = (torch.from_numpy(np.load(path, "r+")) for path in paths)
    return copy.copy(data).update({x_key: out_x, mask_key: out_mask})


def _impute_to_directory(job: ColumnJob, data: Data, directory: Path, dtype: torch.dtype) -> None:
    """Write the result to a temporary directory, and rename that to ``directory`` on success."""
    if directory.exists():
        raise ValueError(f"The output directory must be new: remove it first (got {directory})")
    if dtype == torch.bfloat16:
        raise ValueError("A .npy file cannot hold bfloat16: convert x to float32 or float16")
    x, mask = map(data.get, job.keys)
    shape = job.num_nodes, job.num_columns
    fortran_order = bool(x.flags.f_contiguous if isinstance(x, np.ndarray) else x.stride(0) == 1)
    directory.parent.mkdir(parents=True, exist_ok=True)
    prefix = f"{directory.name}.unfinished-"
    with TemporaryDirectory(prefix=prefix, dir=directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory, "part")
        staging_directory.mkdir()
        # Only this list may reference the memory maps, so that clearing it unmaps the files.
        memmaps = []
        try:
            for filename, file_dtype in zip(_OUTPUT_FILENAMES, (dtype, torch.bool), strict=True):
                path = staging_directory / filename
                memmaps.append(_create_memmap(path, shape, file_dtype, fortran_order))
            job.impute_columns(
                x, mask, 0, (torch.from_numpy(memmaps[0]), torch.from_numpy(memmaps[1]))
            )
            for index in range(len(memmaps)):
                memmaps[index].flush()
        except BaseException as error:
            # The traceback's frames would keep the files mapped, and so on the disk.
            clear_frames(error.__traceback__)
            raise
        finally:
            memmaps.clear()
        staging_directory.rename(directory)


def _create_memmap(
    path: Path, shape: tuple[int, int], dtype: torch.dtype, fortran_order: bool
) -> np.memmap:
    """Create and map a ``.npy`` file.

    It is preallocated, because a write to a sparse file on a full disk would raise SIGBUS.
    """
    numpy_dtype = torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    header = {
        "descr": np.lib.format.dtype_to_descr(numpy_dtype),
        "fortran_order": fortran_order,
        "shape": shape,
    }
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.flush()
        num_bytes = numpy_dtype.itemsize * shape[0] * shape[1]
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, file.tell() + num_bytes)
        else:
            for start in range(0, num_bytes, _WRITE_CHUNK_BYTES):
                file.write(bytes(min(_WRITE_CHUNK_BYTES, num_bytes - start)))
    return np.load(path, "r+")
