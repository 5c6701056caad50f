"""A Numba type for a SIMD vector of adjacent columns, and its operations.

Numba keeps a short inner loop's sums in memory, which makes a sparse product several times slower.
LLVM lowers these vectors to the processor's instruction set. Every operation emits LLVM IR
directly, since each function that Numba has to compile adds to the first call's latency.

A numeric array is accessed ``SIMD_WIDTH`` elements at a time, and ``offset`` is a flat element
index. An array with a dtype from ``make_row_dtype`` is accessed one row at a time, and ``offset``
is the row's index. No access is bounds-checked.
"""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pyg_fair_impute.linalg.blocks import SIMD_WIDTH


class SimdVector(types.Type):
    """The Numba type of a vector with ``lane_count`` lanes of ``dtype``."""

    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        super().__init__(name=f"SimdVector({dtype}, {lane_count})")


@register_model(SimdVector)
class _SimdVectorModel(models.PrimitiveModel):
    """The data model that represents a ``SimdVector`` as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: SimdVector) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


@cache
def make_row_dtype(dtype: np.dtype, lane_count: int) -> np.dtype:
    """Return a record dtype for one row, which makes ``lane_count`` part of an array's type."""
    return np.dtype([("row", dtype, (lane_count,))])


def _get_vector_type(numba_type: Any) -> SimdVector:
    """Return the type that an array loads as, or a vector's own. Booleans load as 0.0 and 1.0."""
    if isinstance(numba_type, SimdVector):
        return numba_type
    if isinstance(numba_type.dtype, types.Record):
        row = numba_type.dtype.typeof("row")
        return SimdVector(row.dtype, row.nitems)
    dtype = types.float32 if numba_type.dtype == types.boolean else numba_type.dtype
    return SimdVector(dtype, SIMD_WIDTH)


def _emit_address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """Emit a pointer to the vector at ``offset`` in ``array``."""
    data = context.make_array(array_type)(context, builder, array).data
    vector_type = _get_vector_type(array_type)
    if array_type.dtype == types.boolean:
        element_type = cgutils.int8_t
    else:
        element_type = context.get_data_type(vector_type.dtype)
    pointer_type = ir.VectorType(element_type, vector_type.lane_count).as_pointer()
    return builder.bitcast(builder.gep(data, [offset]), pointer_type)


def _emit_cast(context: Any, builder: Any, value: Any, source: Any, target: SimdVector) -> Any:
    """Emit a cast of ``value`` from the type ``source`` to ``target``.

    A scalar is broadcast. A vector is truncated, or padded with zeros, to the target's lane count.
    """
    llvm_type = context.get_value_type(target)
    indices_type = ir.VectorType(cgutils.int32_t, target.lane_count)
    if not isinstance(source, SimdVector):
        scalar = context.cast(builder, value, source, target.dtype)
        first_lane = builder.insert_element(llvm_type(None), scalar, cgutils.int32_t(0))
        return builder.shuffle_vector(first_lane, first_lane, indices_type(None))
    if source.lane_count != target.lane_count:
        indices = indices_type(list(range(target.lane_count)))
        value = builder.shuffle_vector(value, value.type(None), indices)
    if source.dtype == target.dtype:
        return value
    resize = builder.fpext if source.dtype.bitwidth < target.dtype.bitwidth else builder.fptrunc
    return resize(value, llvm_type)


def _emit_void_intrinsic(builder: Any, name: str, args: list[Any]) -> None:
    """Emit a call to the LLVM intrinsic ``name``, which returns nothing."""
    signature = ir.FunctionType(ir.VoidType(), [arg.type for arg in args])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _emit_prefix_mask(context: Any, builder: Any, count: Any, lane_count: int) -> Any:
    """Emit a mask that is true in the first ``count`` of ``lane_count`` lanes."""
    indices_type = SimdVector(types.int32, lane_count)
    indices = context.get_value_type(indices_type)(list(range(lane_count)))
    limit = _emit_cast(context, builder, count, types.intp, indices_type)
    return builder.icmp_signed("<", indices, limit)


def _emit_nonzero_mask(builder: Any, value: Any) -> Any:
    return builder.fcmp_unordered("!=", value, value.type(None))


@intrinsic
def load_vector(_: Any, array: Any, offset: Any) -> Any:
    """Load the vector at ``offset``."""

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.load(_emit_address(context, builder, array, *args), align=1)

    return _get_vector_type(array)(array, types.intp), emit_ir


@intrinsic
def store_vector(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Store ``value`` at ``offset``, rounded to the dtype of ``array``."""

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> None:
        data = _emit_cast(context, builder, args[2], value, _get_vector_type(array))
        builder.store(data, _emit_address(context, builder, array, *args[:2]), align=1)

    return types.void(array, types.intp, value), emit_ir


@intrinsic
def load_partial(_: Any, array: Any, offset: Any, count: Any) -> Any:
    """Load the first ``count`` lanes at ``offset``, and set the other lanes to zero.

    Only AVX-512 has a masked load for bytes. So this reads a full vector, unless ``array`` ends
    first: then it reads a copy of the remaining elements.
    """
    vector_type = _get_vector_type(array)

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
        address = _emit_address(context, builder, array, *args[:2])
        array_struct = context.make_array(array)(context, builder, args[0])
        remaining = builder.sub(array_struct.nitems, args[1])
        buffer = cgutils.alloca_once(builder, address.type.pointee)
        is_near_end = builder.icmp_signed("<", remaining, remaining.type(vector_type.lane_count))
        with builder.if_then(is_near_end, likely=False):
            cgutils.raw_memcpy(builder, buffer, address, remaining, array_struct.itemsize)
        value = builder.load(builder.select(is_near_end, buffer, address), align=1)
        if array.dtype == types.boolean:
            value = builder.uitofp(value, context.get_value_type(vector_type))
        mask = _emit_prefix_mask(context, builder, args[2], vector_type.lane_count)
        return builder.select(mask, value, value.type(None))

    return vector_type(array, types.intp, types.intp), emit_ir


@intrinsic
def store_partial(_: Any, array: Any, offset: Any, value: Any, count: Any) -> Any:
    """Store at most ``count`` lanes of ``value`` at ``offset``.

    A masked store is slow on some processors, so a full vector gets a plain store.
    """
    vector_type = SimdVector(array.dtype, value.lane_count)

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> None:
        data = _emit_cast(context, builder, args[2], value, vector_type)
        address = _emit_address(context, builder, array, *args[:2])
        address = builder.bitcast(address, data.type.as_pointer())
        count = args[3]
        is_partial = builder.icmp_signed("<", count, count.type(vector_type.lane_count))
        with builder.if_else(is_partial) as (partial_branch, full_branch):
            with partial_branch:
                mask = _emit_prefix_mask(context, builder, count, vector_type.lane_count)
                name = f"llvm.masked.store.v{data.type.count}{data.type.element.intrinsic_name}.p0"
                _emit_void_intrinsic(builder, name, [data, address, cgutils.int32_t(1), mask])
            with full_branch:
                builder.store(data, address, align=1)

    return types.void(array, types.intp, value, types.intp), emit_ir


@intrinsic
def prefetch_vector(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line at ``offset``, which may be out of bounds."""

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> None:
        read_access, max_locality, data_cache = map(cgutils.int32_t, (0, 3, 1))
        address = builder.bitcast(_emit_address(context, builder, array, *args), cgutils.voidptr_t)
        operands = [address, read_access, max_locality, data_cache]
        _emit_void_intrinsic(builder, "llvm.prefetch.p0", operands)

    return types.void(array, types.intp), emit_ir


def _define_cast(get_target_type: Callable[[SimdVector], SimdVector]) -> Any:
    @intrinsic
    def cast_value(_: Any, reference: Any, value: Any) -> Any:
        target = get_target_type(_get_vector_type(reference))

        def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
            return _emit_cast(context, builder, args[1], value, target)

        return target(reference, value), emit_ir

    return cast_value


# ``cast_like(reference, value)`` casts a scalar or a vector to the vector type of ``reference``, a
# vector or an array. ``cast_double_like`` casts to float64 with the same number of lanes.
cast_like = _define_cast(lambda vector_type: vector_type)
cast_double_like = _define_cast(
    lambda vector_type: SimdVector(types.float64, vector_type.lane_count)
)


def _define_operator(function: Any, instruction: str) -> None:
    """Define a binary operator whose left operand is a vector, in that operand's precision."""

    @type_callable(function)
    def infer_type(_: Any) -> Any:
        return lambda left, right: left if isinstance(left, SimdVector) else None

    @lower_builtin(function, SimdVector, types.Any)
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left_type, right_type = signature.args
        right = _emit_cast(context, builder, args[1], right_type, left_type)
        return _emit_arithmetic(builder, instruction, args[0], right)


def _emit_arithmetic(builder: Any, instruction: str, left: Any, right: Any) -> Any:
    """Emit ``instruction``, which LLVM may contract into a fused multiply-add."""
    return getattr(builder, instruction)(left, right, flags=["contract"])


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def apply_weight(_: Any, reference: Any, value: Any, weight: Any, index: Any) -> Any:
    """Return ``cast_like(reference, value) * weight[index]``. A ``weight`` of None means ones."""

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
        term = _emit_cast(context, builder, args[1], value, reference)
        if weight == types.none:
            return term
        data = context.make_array(weight)(context, builder, args[2]).data
        scalar = builder.load(builder.gep(data, [args[3]]))
        factor = _emit_cast(context, builder, scalar, weight.dtype, reference)
        return _emit_arithmetic(builder, "fmul", term, factor)

    return reference(reference, value, weight, index), emit_ir


def _define_extremum(comparison: str) -> Any:
    @intrinsic
    def select_extremum(_: Any, left: Any, right: Any) -> Any:
        def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
            other = _emit_cast(context, builder, args[1], right, left)
            return builder.select(builder.fcmp_ordered(comparison, other, args[0]), other, args[0])

        return left(left, right), emit_ir

    return select_extremum


# Each returns its first operand in the lanes where either operand is NaN.
maximum = _define_extremum(">")
minimum = _define_extremum("<")


@intrinsic
def where(_: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return ``if_true`` in the lanes where ``mask`` is not zero, and ``if_false`` elsewhere."""
    vector_type = if_true if isinstance(if_true, SimdVector) else if_false

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
        condition = _emit_nonzero_mask(builder, args[0])
        true_value = _emit_cast(context, builder, args[1], if_true, vector_type)
        false_value = _emit_cast(context, builder, args[2], if_false, vector_type)
        return builder.select(condition, true_value, false_value)

    return vector_type(mask, if_true, if_false), emit_ir


@intrinsic
def has_nonzero(_: Any, vector: Any) -> Any:
    """Return whether any lane of ``vector`` is not zero."""

    def emit_ir(context: Any, builder: Any, _: Any, args: Any) -> Any:
        bits = builder.bitcast(_emit_nonzero_mask(builder, args[0]), ir.IntType(vector.lane_count))
        return builder.icmp_unsigned("!=", bits, bits.type(0))

    return types.boolean(vector), emit_ir
