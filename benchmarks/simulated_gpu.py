"""A simulated GPU, which runs the CUDA code path on a CPU and counts launches and reads.

Its tensors are in host memory, and their storage is marked. They report the device ``cuda:0``, and
raise when combined with unmarked tensors. It does not measure time, or test CUDA's kernels.
"""

import weakref
from collections import Counter
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_DEVICE_PROPERTIES = {
    Tensor.device.__get__: CUDA,
    Tensor.is_cpu.__get__: False,
    Tensor.is_cuda.__get__: True,
}
_INDEXING_FUNCTIONS = Tensor.__getitem__, Tensor.__setitem__
_OPERATORS_WITHOUT_KERNEL = {
    "empty",
    "empty_like",
    "new_empty",
    "empty_strided",
    "_unsafe_view",
    "lift_fresh",
}
# The host needs these operators' results, or their sizes.
_READS_BY_OPERATOR = {"bincount": 2} | dict.fromkeys(
    ["_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_dim"], 1
)


def _get_storage(tensor):
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return tensor.untyped_storage()


def _is_on_gpu(value):
    return isinstance(value, Tensor) and hasattr(_get_storage(value), "on_gpu")


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


class _DeviceMode(TorchFunctionMode):
    """A mode that tracks which tensors are on the simulated GPU, and raises as CUDA would."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts
        self.on_gpu = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.device:
            return function(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [value for value in leaves if isinstance(value, Tensor)]
        input_on_gpu = any(map(_is_on_gpu, tensors))
        if input_on_gpu and function in _DEVICE_PROPERTIES:
            return _DEVICE_PROPERTIES[function]
        if input_on_gpu and function in (Tensor.numpy, Tensor.__array__):
            raise TypeError("A CUDA tensor cannot be converted to NumPy")
        result_on_gpu = self._is_result_on_gpu(function, args, leaves, tensors, input_on_gpu)
        is_transfer = function in (Tensor.to, Tensor.cpu, torch.as_tensor, Tensor.copy_)
        mixes_devices = input_on_gpu and any(
            tensor.dim() and not _is_on_gpu(tensor) for tensor in tensors
        )
        if mixes_devices and not is_transfer and function not in _INDEXING_FUNCTIONS:
            raise RuntimeError(f"{function.__name__} got tensors on two devices")
        args, kwargs = tree_map(lambda value: CPU if _is_cuda(value) else value, (args, kwargs))
        self.on_gpu = input_on_gpu or result_on_gpu
        try:
            result = function(*args, **kwargs)
            if is_transfer and tensors and input_on_gpu != result_on_gpu and result is args[0]:
                result = result if function is Tensor.copy_ else result.clone()
        finally:
            self.on_gpu = False
        if input_on_gpu and (function is Tensor.tolist or not result_on_gpu):
            self.counts.add("reads")
        for value in tree_leaves(result) if result_on_gpu else ():
            if isinstance(value, Tensor):
                self.counts.track_storage(_get_storage(value))
        return result

    @staticmethod
    def _is_result_on_gpu(function, args, leaves, tensors, input_on_gpu):
        """Return whether the result of ``function`` is on the GPU."""
        if function is Tensor.__getitem__ and input_on_gpu and not _is_on_gpu(args[0]):
            raise RuntimeError("A tensor on the CPU was indexed by one on the GPU")
        if function in (Tensor.copy_, Tensor.__setitem__):
            return _is_on_gpu(args[0])
        if function is Tensor.to and len(tensors) == 2:
            return _is_on_gpu(tensors[1])
        to_cpu = any(
            isinstance(value, str | torch.device) and str(value) == "cpu" for value in leaves
        )
        return any(map(_is_cuda, leaves)) or (
            input_on_gpu and not to_cpu and function is not Tensor.cpu
        )


class _CountingMode(TorchDispatchMode):
    """A mode that counts the operators that run on the simulated GPU."""

    def __init__(self, device_mode):
        super().__init__()
        self._device_mode = device_mode
        self._counts = device_mode.counts

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if (
            self._device_mode.on_gpu
            and not operator.is_view
            and name not in _OPERATORS_WITHOUT_KERNEL
        ):
            self._counts.add("launches", name != "_local_scalar_dense")
            indexes_by_mask = name.startswith("index") and isinstance(args[1], list)
            indexes_by_mask = indexes_by_mask and any(
                index is not None and index.dtype == torch.bool for index in args[1]
            )
            lacks_output_size = name == "repeat_interleave" and not (kwargs or {}).get(
                "output_size"
            )
            self._counts.add(
                "reads", _READS_BY_OPERATOR.get(name, indexes_by_mask or lacks_output_size)
            )
        return operator(*args, **(kwargs or {}))


class Counts(Counter):
    """Counts of ``"launches"`` and ``"reads"``, and the memory in use.

    Launches are Triton kernels and operators other than views. Reads synchronize the host with the
    GPU.
    """

    allocated_bytes = peak_bytes = 0

    def add(self, kind, amount=1):
        self[kind] += amount

    def track_storage(self, storage):
        """Mark ``storage`` as on the GPU, and count its bytes until it is freed."""
        if not hasattr(storage, "on_gpu"):
            storage.on_gpu = weakref.finalize(
                storage, self._update_allocated_bytes, -storage.nbytes()
            )
            self._update_allocated_bytes(storage.nbytes())

    def _update_allocated_bytes(self, byte_delta):
        self.allocated_bytes += byte_delta
        self.peak_bytes = max(self.peak_bytes, self.allocated_bytes)


@contextmanager
def simulate_gpu(memory=16 * 2**30, counts=None):
    """Make ``.to("cuda")`` use a simulated GPU of ``memory`` bytes, and yield its ``Counts``.

    Triton needs ``TRITON_INTERPRET=1``.
    """
    counts = Counts() if counts is None else counts
    device_mode = _DeviceMode(counts)
    memory_patch = patch(
        "torch.cuda.mem_get_info", lambda _: (memory - counts.allocated_bytes, memory)
    )
    with memory_patch, _patch_triton_launches(counts), _CountingMode(device_mode), device_mode:
        yield counts


def _patch_triton_launches(counts):
    """Return a context in which each interpreted Triton kernel counts as one launch."""
    try:
        from triton.runtime.interpreter import GridExecutor
    except ImportError:
        return nullcontext()
    original_call = GridExecutor.__call__

    def count_and_call(*args, **kwargs):
        counts.add("launches")
        with torch._C.DisableTorchFunction(), _disable_current_modes():
            return original_call(*args, **kwargs)

    return patch.object(GridExecutor, "__call__", count_and_call)
