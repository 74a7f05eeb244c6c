"""Explicit SIMD vectors for numba, whose auto-vectoriser does not handle short inner loops.

A vector holds LANES numbers: one register of float32, or two of float64. Vectors support + - * /.
Loads and stores address contiguous arrays by flat offset, without bounds checks.
"""

import ctypes
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_jitable, register_model
from numpy.typing import NDArray

_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _FEATURES else 8

type Vector = Any
_INT32 = ir.IntType(32)
INT32_VECTOR = ir.VectorType(_INT32, LANES)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"{dtype}x{LANES}")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, LANES))


def register_instruction(
    get_result_type: Callable[..., Any], *type_classes: Any
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register an LLVM emitter, `emit(builder, *values)`, which kernels call as `emit(*values)`.

    `type_classes` has a numba type class per argument, and `get_result_type` maps the argument
    types to the result type. An array is passed to the emitter as a pointer to its data.
    """

    def register(emit: Callable[..., Any], function: Any = None) -> Callable[..., Any]:
        class Typing(AbstractTemplate):  # type: ignore[misc]
            key = function or emit

            def generic(self, arguments: Any, keywords: Any) -> Any:
                matches = map(isinstance, arguments, type_classes, strict=True)
                if len(arguments) != len(type_classes) or not all(matches):
                    return None
                argument_types = [types.unliteral(argument) for argument in arguments]
                return get_result_type(*argument_types)(*argument_types)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            values = [
                context.make_array(value_type)(context, builder, value).data
                if isinstance(value_type, types.Array)
                else value
                for value_type, value in zip(signature.args, values, strict=True)
            ]
            return emit(builder, *values)

        infer_global(Typing.key, types.Function(Typing))
        lower_builtin(Typing.key, *type_classes)(lower)
        return emit

    return register


def get_first_type(vector: VectorType, *others: VectorType) -> VectorType:
    return vector


def _get_vector_type(array: Any, *others: Any) -> VectorType:
    return VectorType(array.dtype)


def _get_element_type(vector: VectorType) -> Any:
    return vector.dtype


def _get_pointer(builder: Any, data: Any, offset: Any) -> Any:
    vector = ir.VectorType(data.type.pointee, LANES)
    return builder.bitcast(builder.gep(data, [offset], inbounds=True), vector.as_pointer())


def shuffle(builder: Any, vector: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, len(lanes))(lanes))


def _swap_lanes(builder: Any, vector: Any, mask: int) -> Any:
    return shuffle(builder, vector, (lane ^ mask for lane in range(LANES)))


def _call_intrinsic(builder: Any, intrinsic: str, *vectors: Any) -> Any:
    vector_type = vectors[0].type
    name = f"llvm.{intrinsic}.v{LANES}{vector_type.element.intrinsic_name}"
    signature = ir.FunctionType(vector_type, [vector_type] * len(vectors))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), vectors)


def _reduce(builder: Any, vector: Any, combine: Callable[..., Any]) -> Any:
    while (half := vector.type.count // 2) > 0:
        low, high = (shuffle(builder, vector, range(start, start + half)) for start in (0, half))
        vector = combine(builder, low, high)
    return builder.extract_element(vector, _INT32(0))


@register_instruction(_get_vector_type, types.Array, types.Integer)
def load(builder: Any, data: Any, offset: Any) -> Any:
    """The LANES elements from `offset`."""
    return builder.load(_get_pointer(builder, data, offset), align=1)


@register_instruction(lambda *_: types.none, types.Array, types.Integer, VectorType)
def store(builder: Any, data: Any, offset: Any, vector: Any) -> Any:
    builder.store(vector, _get_pointer(builder, data, offset), align=1)


@register_instruction(lambda *_: types.none, types.Array, types.Integer, VectorType)
def store_add(builder: Any, data: Any, offset: Any, vector: Any) -> Any:
    """Add `vector` to the LANES elements from `offset`."""
    store(builder, data, offset, builder.fadd(load(builder, data, offset), vector))


@register_instruction(VectorType, types.Float)
def broadcast(builder: Any, number: Any) -> Any:
    """`number` in every lane."""
    first = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, _INT32(0))
    return shuffle(builder, first, [0] * LANES)


@register_instruction(lambda _: VectorType(types.float32), types.Number)
def broadcast32(builder: Any, number: Any) -> Any:
    """`number` as float32 in every lane."""
    convert = builder.sitofp if isinstance(number.type, ir.IntType) else builder.fptrunc
    return broadcast(builder, convert(number, ir.FloatType()))


@register_instruction(_get_vector_type, types.Array, types.Integer)
def load_broadcast(builder: Any, data: Any, offset: Any) -> Any:
    """The element at `offset` in every lane."""
    return broadcast(builder, builder.load(builder.gep(data, [offset], inbounds=True)))


@register_instruction(_get_vector_type, types.Array, types.Array, types.Integer)
def gather(builder: Any, data: Any, indices: Any, offset: Any) -> Any:
    """data[indices[offset + lane]], for unsigned indices.

    Scalar loads are faster than the gather instructions of most processors.
    """
    vector = ir.VectorType(data.type.pointee, LANES)(None)
    first = builder.gep(indices, [offset], inbounds=True)
    for lane in range(LANES):
        index = builder.load(builder.gep(first, [_INT32(lane)], inbounds=True))
        address = builder.gep(data, [builder.zext(index, ir.IntType(64))], inbounds=True)
        vector = builder.insert_element(vector, builder.load(address), _INT32(lane))
    return vector


@register_instruction(get_first_type, VectorType, VectorType, VectorType)
def fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, fused where the processor supports it."""
    return _call_intrinsic(builder, "fmuladd", a, b, c)


@register_instruction(get_first_type, VectorType)
def sqrt(builder: Any, x: Any) -> Any:
    return _call_intrinsic(builder, "sqrt", x)


@register_instruction(get_first_type, VectorType, VectorType)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@register_instruction(get_first_type, VectorType, VectorType)
def minimum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@register_instruction(get_first_type, VectorType, VectorType, VectorType)
def clamp(builder: Any, x: Any, low: Any, high: Any) -> Any:
    return minimum(builder, maximum(builder, x, low), high)


@register_instruction(lambda *_: types.uint64, VectorType, VectorType)
def mask_greater(builder: Any, a: Any, b: Any) -> Any:
    """A bit per lane, set where a > b."""
    bits = builder.bitcast(builder.fcmp_ordered(">", a, b), ir.IntType(LANES))
    return builder.zext(bits, ir.IntType(64))


@register_instruction(_get_element_type, VectorType)
def reduce_sum(builder: Any, vector: Any) -> Any:
    """The sum of the lanes, in a fixed order."""
    return _reduce(builder, vector, ir.IRBuilder.fadd)


@register_instruction(_get_vector_type, types.Array, types.Integer)
def sum_rows(builder: Any, data: Any, offset: Any) -> Any:
    """The sum of each of LANES consecutive vectors, all reduced in the same order."""
    offsets = (builder.add(offset, offset.type(row * LANES)) for row in range(LANES))
    rows = [load(builder, data, row_offset) for row_offset in offsets]
    halves = [INT32_VECTOR(list(range(first, 2 * LANES, 2))) for first in (0, 1)]
    while len(rows) > 1:
        rows = [
            builder.fadd(*(builder.shuffle_vector(a, b, half) for half in halves))
            for a, b in zip(rows[::2], rows[1::2], strict=True)
        ]
    return rows[0]


def _select_if_used(builder: Any, lane: int, lane_count: Any, if_used: Any, if_unused: Any) -> Any:
    is_used = builder.icmp_signed(">", lane_count, lane_count.type(lane))
    return builder.select(is_used, if_used, if_unused)


@register_instruction(get_first_type, VectorType, types.Integer)
def all_reduce_sum(builder: Any, vector: Any, lane_count: Any) -> Any:
    """The sum of the first `lane_count` lanes, in each of them. The count is a constant 2^k."""
    for lane in (1 << bit for bit in range(LANES.bit_length() - 1)):
        combined = builder.fadd(vector, _swap_lanes(builder, vector, lane))
        vector = _select_if_used(builder, lane, lane_count, combined, vector)
    return vector


@register_instruction(
    get_first_type, VectorType, types.Array, types.Integer, VectorType, types.Integer
)
def multiply_tile(
    builder: Any, vector: Any, data: Any, offset: Any, initial: Any, lane_count: Any
) -> Any:
    """`vector` times the square matrix at `offset`, over `lane_count` lanes, a constant 2^k.

    For low < 4 and high a multiple of 4, row high + low holds matrix[lane ^ low, lane ^ high], so
    few shuffles are needed. Each partial sum of four terms starts at `initial`.
    """
    sums = []
    for high in range(0, LANES, 4):
        partial_sum = initial
        for low in range(4):
            row = load(builder, data, builder.add(offset, offset.type((high + low) * LANES)))
            partial_sum = fma(builder, _swap_lanes(builder, vector, low), row, partial_sum)
        sums.append(_swap_lanes(builder, partial_sum, high))
    while len(sums) > 1:
        lane, pairs = LANES // len(sums), zip(sums[::2], sums[1::2], strict=True)
        sums = [_select_if_used(builder, lane, lane_count, builder.fadd(a, b), a) for a, b in pairs]
    return sums[0]


@register_instruction(_get_element_type, VectorType)
def extract_first_lane(builder: Any, vector: Any) -> Any:
    return builder.extract_element(vector, _INT32(0))


@register_instruction(_get_element_type, VectorType)
def reduce_max(builder: Any, vector: Any) -> Any:
    return _reduce(builder, vector, maximum)


@register_instruction(lambda _: VectorType(types.float32), VectorType)
def to_float32(builder: Any, vector: Any) -> Any:
    return builder.fptrunc(vector, ir.VectorType(ir.FloatType(), LANES))


@register_instruction(lambda _: VectorType(types.float64), VectorType)
def to_float64(builder: Any, vector: Any) -> Any:
    return builder.fpext(vector, ir.VectorType(ir.DoubleType(), LANES))


@register_instruction(get_first_type, VectorType, VectorType, VectorType)
def zero_if_greater(builder: Any, a: Any, b: Any, value: Any) -> Any:
    """0 where a > b, and `value` elsewhere."""
    return builder.select(builder.fcmp_ordered(">", a, b), value.type(None), value)


_register_binary: Any = register_instruction(get_first_type, VectorType, VectorType)
_register_binary(ir.IRBuilder.fadd, operator.add)
_register_binary(ir.IRBuilder.fsub, operator.sub)
_register_binary(ir.IRBuilder.fmul, operator.mul)
_register_binary(ir.IRBuilder.fdiv, operator.truediv)
_register_unary: Any = register_instruction(get_first_type, VectorType)
_register_unary(ir.IRBuilder.fneg, operator.neg)


_CACHE_LINE_BYTES = 64
ALIGNMENT_PADDING = _CACHE_LINE_BYTES // 4  # elements of float32


@register_jitable  # type: ignore[untyped-decorator]
def align_buffer(buffer: NDArray[Any]) -> NDArray[Any]:
    """`buffer` from its first cache line on. Allocate ALIGNMENT_PADDING extra elements."""
    return buffer[(-np.int64(buffer.ctypes.data) % _CACHE_LINE_BYTES) // buffer.itemsize :]


def copy_aligned(array: NDArray[Any]) -> NDArray[Any]:
    """A contiguous copy that starts on a cache line: a load across two lines costs double."""
    copy = allocate_aligned(array.size, array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def allocate_aligned(count: int, dtype: Any = np.float64) -> NDArray[Any]:
    """Zeros that start on a cache line. `buffer.ctypes` would be slow for small arrays."""
    buffer = np.zeros(count + ALIGNMENT_PADDING, dtype)
    address = ctypes.addressof(ctypes.c_char.from_buffer(buffer.data))
    start = -address % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + count]


def pad_to_lanes(count: int) -> int:
    """`count`, rounded up to a multiple of LANES."""
    return -(-count // LANES) * LANES
