"""One parallel loop that is shared by every kernel.

Numba takes most of a second to compile each ``prange``, and a forked process needs a serial version
as well. So a kernel is compiled once, as serial code, and the shared loop calls it back for each
chunk. The kernel's first argument, ``dispatcher``, selects what ``parallel_range`` does:

- ``SERIAL``: iterate over every chunk in this thread.
- The address of the shared loop, which is positive: have the loop call the kernel once per chunk,
  wait for those calls, and iterate over nothing.
- ``~chunk``, which is negative, in such a call: iterate over that chunk only.
"""

import sys
from functools import cache, partial
from typing import Any

import numba
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from pyg_fair_impute.linalg.numba_runtime.cache import compile_cached
from pyg_fair_impute.linalg.processes import preserve_start_method

SERIAL = 0

_INTP = cgutils.intp_t
_CALLBACK_TYPE = ir.FunctionType(ir.VoidType(), [_INTP] * 2)
_LOOP_TYPE = ir.FunctionType(ir.VoidType(), [_INTP] * 3)
# Numba's calling convention passes pointers for the return value and for an exception first.
_DISPATCHER_ARG_INDEX = 2


@intrinsic
def parallel_range(_: Any, dispatcher: Any, count: Any) -> Any:
    """Return the part of ``range(count)`` that this call of the kernel processes.

    Code outside the loop runs in every call, so a kernel may write only inside the loop.
    """
    range_type = types.range_state64_type

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
        dispatcher, count = args
        zero, one = _INTP(0), _INTP(1)
        is_launcher = builder.icmp_signed(">", dispatcher, zero)
        is_callback = builder.icmp_signed("<", dispatcher, zero)
        with builder.if_then(is_launcher):
            _emit_parallel_launch(builder, dispatcher, count)
        start = builder.select(is_callback, builder.not_(dispatcher), zero)
        length = builder.select(is_callback, one, builder.select(is_launcher, zero, count))
        chunk_range = context.make_helper(builder, range_type)
        chunk_range.start = start
        chunk_range.stop = builder.add(start, length)
        chunk_range.step = one
        return chunk_range._getvalue()

    return range_type(types.intp, types.intp), emit_ir


def _emit_parallel_launch(builder: Any, loop_address: Any, count: Any) -> None:
    """Emit a call to the shared loop, which calls the current kernel back with its arguments."""
    kernel = builder.function
    kernel.attributes.add("noinline")
    packed_args = cgutils.make_anonymous_struct(builder, kernel.args)
    callback = _define_callback(kernel, packed_args.type)
    pointers = callback, cgutils.alloca_once_value(builder, packed_args)
    operands = [*(builder.ptrtoint(pointer, _INTP) for pointer in pointers), count]
    builder.call(builder.inttoptr(loop_address, _LOOP_TYPE.as_pointer()), operands)


def _define_callback(kernel: Any, args_type: Any) -> Any:
    """Define ``callback(args_address, chunk)``, which calls ``kernel`` for that chunk."""
    callback = ir.Function(kernel.module, _CALLBACK_TYPE, f"{kernel.name}.chunk")
    callback.linkage = "internal"
    builder = ir.IRBuilder(callback.append_basic_block())
    args_address, chunk = callback.args
    packed_args = builder.load(builder.inttoptr(args_address, args_type.as_pointer()))
    args = cgutils.unpack_tuple(builder, packed_args, len(kernel.args))
    args[_DISPATCHER_ARG_INDEX] = builder.not_(chunk)
    builder.call(kernel, args)
    builder.ret_void()
    return callback


@intrinsic
def _run_callback(_: Any, callback_address: Any, args_address: Any, chunk: Any) -> Any:
    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], _CALLBACK_TYPE.as_pointer()), args[1:])

    return types.void(types.intp, types.intp, types.intp), emit_ir


def _run_chunks(callback_address: int, args_address: int, count: int) -> None:
    for chunk in prange(count):
        _run_callback(callback_address, args_address, chunk)


@cache
def compile_parallel_loop() -> Any:
    """Start Numba's thread pool, and return the shared loop as a ``cfunc``.

    A kernel runs on the pool if its ``dispatcher`` is the result's ``address``.
    """
    if sys.platform == "darwin":
        # Numba's OpenMP runtime would be a second copy beside torch's.
        numba.config.THREADING_LAYER_PRIORITY = ["tbb", "workqueue", "omp"]
    with preserve_start_method():
        numba.get_num_threads()
    cfunc = partial(numba.cfunc, types.void(types.intp, types.intp, types.intp))
    return compile_cached(_run_chunks, cfunc, parallel=True)
