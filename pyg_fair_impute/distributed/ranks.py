"""Multi-process imputation, with one shard of columns on each rank."""

import copy
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch_geometric.data import Data

from pyg_fair_impute.distributed.column_job import ColumnJob, Matrix, get_result_dtype
from pyg_fair_impute.errors import InfeasibleError
from pyg_fair_impute.transforms.constrained import ConstrainedTransform


def impute(data: Data, imputer: ConstrainedTransform, *, block_columns: int | None = None) -> Data:
    """Return ``imputer(data)``, with the columns sharded across the ``torch.distributed`` ranks.

    Every rank calls it, with the full graph. The ranks exchange only one integer for each node,
    which breaks ties, and their errors, so that one rank's is raised on all. Under NCCL each runs
    on its current GPU, and under gloo on the CPU.

    The split is that of ``torch.chunk``, so ranks past the last column get an empty shard. An
    ``InfeasibleError`` covers every rank's columns. If a rank terminates, the others raise at the
    latest after the process group's timeout, which must exceed the time between the first rank's
    finish and the last's.

    Args:
        data: Its ``x`` and ``missing_mask`` are tensors, NumPy memory maps, or ``DTensor``s
            sharded by column. A rank reads only the columns of its shard. No gradient flows to
            them.
        imputer: An imputer that treats each column independently, or ``FairProjection``.
        block_columns: The number of columns that a rank imputes at once.

    Returns:
        The graph, with ``x`` and ``missing_mask`` as ``DTensor``s sharded by column.
    """
    mesh = _get_device_mesh(getattr(data, getattr(imputer, "attr", "x"), None))
    with _raise_on_every_rank(mesh, None):
        job = ColumnJob(data, imputer, _get_local_device(mesh), block_columns)
        x, mask, start = _get_local_columns(job, data, mesh)
        value_hashes = job.hash_rows(x, mask, start)
    dist.all_reduce(value_hashes, group=mesh.get_group())
    with _raise_on_every_rank(mesh, job):
        dtypes = get_result_dtype(x), torch.bool
        out_x, out_mask = (value_hashes.new_empty(x.shape, dtype=dtype) for dtype in dtypes)
        job.impute_columns(x, mask, start, (out_x, out_mask), value_hashes)
    result = copy.copy(data)
    shape = torch.Size((job.num_nodes, job.num_columns))
    for key, shard in zip(job.keys, (out_x, out_mask), strict=True):
        result[key] = DTensor.from_local(shard, mesh, [Shard(1)], shape=shape, stride=(shape[1], 1))
    return result


@contextmanager
def _raise_on_every_rank(mesh: DeviceMesh, job: ColumnJob | None) -> Iterator[None]:
    """Wait for all ranks to leave the block, and raise their combined error if any has one."""
    local_error: Exception | None = None
    try:
        yield
    except Exception as error:  # The other ranks would wait for this one until their timeout.
        local_error = error
    rank_errors: list[Any] = [None] * mesh.size()
    dist.all_gather_object(rank_errors, _make_picklable(local_error), group=mesh.get_group())
    try:
        if any(rank_errors):
            raise _combine_rank_errors(rank_errors, job) from local_error
    finally:
        # An error's traceback references this frame, and with it the group: break that cycle.
        del local_error, rank_errors


def _get_device_mesh(x: Any) -> DeviceMesh:
    """Return the 1-D mesh that ``x`` is sharded over, or else a new mesh of all ranks."""
    if not dist.is_initialized():
        raise ValueError(
            "There is no process group: start the program with torchrun and call "
            "torch.distributed.init_process_group(), or use distributed.stream in one process"
        )
    if isinstance(x, DTensor) and x.device_mesh.ndim == 1:
        return x.device_mesh
    # After init_process_group() with no arguments, get_backend() is "undefined", whereas the
    # config lists the backend of each device type.
    use_cuda = "nccl" in dist.get_backend_config() and torch.cuda.is_available()
    mesh = DeviceMesh("cuda" if use_cuda else "cpu", range(dist.get_world_size()))
    # Torch's caches never release a mesh. If that kept the group alive too, its threads would
    # outlive destroy_process_group(), and could abort the interpreter's exit.
    if hasattr(mesh, "_pg_registry"):
        vars(mesh)["_pg_registry"] = WeakValueDictionary(mesh._pg_registry)
    return mesh


def _get_local_device(mesh: DeviceMesh) -> torch.device:
    if mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device(mesh.device_type)


def _get_local_columns(
    job: ColumnJob, data: Data, mesh: DeviceMesh
) -> tuple[Matrix, Matrix | None, int]:
    """Return this rank's columns of ``x`` and of the mask, and the index of the first."""
    # The split of torch.chunk, which a DTensor assumes: the last ranks' shards may be empty.
    shard_width = -(-job.num_columns // mesh.size())
    start = min(shard_width * mesh.get_local_rank(), job.num_columns)
    stop = min(start + shard_width, job.num_columns)

    def get_local_shard(key: str) -> Matrix | None:
        matrix = data.get(key)
        if not isinstance(matrix, DTensor):
            return matrix if matrix is None or matrix.ndim == 1 else matrix[:, start:stop]
        if matrix.placements != (Shard(1),) or matrix.device_mesh != mesh:
            raise ValueError(
                f"{key} must be sharded by column over one mesh: call .redistribute(mesh, "
                f"[Shard(1)]) (got {matrix.placements})"
            )
        return matrix.to_local()

    x, mask = map(get_local_shard, job.keys)
    assert x is not None
    return x, mask, start


def _make_picklable(error: Exception | None) -> Exception | None:
    """Return a copy of ``error``, or a ``RuntimeError`` if it fails a pickle round trip."""
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(repr(error))


def _combine_rank_errors(rank_errors: list[Any], job: ColumnJob | None) -> Exception:
    """Merge the errors if all are ``InfeasibleError``, and otherwise return the first other one."""
    errors = {rank: error for rank, error in enumerate(rank_errors) if error is not None}
    failed_ranks = [rank for rank in errors if not isinstance(errors[rank], InfeasibleError)]
    if job is not None and not failed_ranks:
        return job.merge_errors(list(errors.values()))
    rank = min(failed_ranks or errors)
    errors[rank].add_note(f"Raised on rank {rank}.")
    return errors[rank]
