"""Weighted sums of outer products, accumulated in registers one square tile at a time."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from streamdet.kernels.simd.vectors import LANES, load_broadcast, register_instruction, shuffle

FLOAT64_LANES = LANES // 2  # float64 values per register
TILE_SIDE = 5 if LANES == 16 else 3  # the side of the largest tile whose sums fit in the registers


@register_instruction(lambda *_: types.none, *[types.Array] * 3, *[types.Integer] * 5)
def accumulate_tile(builder: Any, out: Any, weights: Any, buffer: Any, *integers: Any) -> Any:
    """Sum over t < count, where `integers` are (count, width, step, row, column).

    Let w be the FLOAT64_LANES float32 weights from t * width, and x the buffer from t * step. `out`
    receives the sums of w * x[row + i] * x[column + j] for i, j < TILE_SIDE. If row == column it
    receives those with i <= j, followed after the tile by the sums of w * x[row + i] and of w.
    """
    count, width, step, row, column = integers
    doubles = ir.VectorType(ir.DoubleType(), FLOAT64_LANES)
    singles = ir.VectorType(ir.FloatType(), FLOAT64_LANES)
    signature = ir.FunctionType(doubles, [doubles] * 3)
    name = f"llvm.fmuladd.v{FLOAT64_LANES}f64"
    fmuladd = cgutils.get_or_insert_function(builder.module, signature, name)

    def get_pointer(data: Any, offset: Any, ir_type: Any) -> Any:
        return builder.bitcast(builder.gep(data, [offset], inbounds=True), ir_type.as_pointer())

    def load_values(start: Any) -> Any:
        for k in range(TILE_SIDE):
            value = load_broadcast(builder, buffer, builder.add(start, start.type(k)))
            yield shuffle(builder, value, range(FLOAT64_LANES))

    def accumulate(diagonal: bool) -> None:
        sums = [cgutils.alloca_once(builder, doubles) for _ in range(TILE_SIDE**2 + TILE_SIDE + 1)]
        for slot in sums:
            builder.store(doubles(None), slot)
        with cgutils.for_range(builder, count) as loop:
            w = builder.load(get_pointer(weights, builder.mul(loop.index, width), singles), align=1)
            w, start = builder.fpext(w, doubles), builder.mul(loop.index, step)
            weighted = [builder.fmul(w, x) for x in load_values(builder.add(start, row))]
            for j, x in enumerate(load_values(builder.add(start, row if diagonal else column))):
                for i in range(j + 1 if diagonal else TILE_SIDE):
                    slot = sums[i * TILE_SIDE + j]
                    builder.store(builder.call(fmuladd, [weighted[i], x, builder.load(slot)]), slot)
            if diagonal:
                for slot, term in zip(sums[TILE_SIDE * TILE_SIDE :], [*weighted, w], strict=True):
                    builder.store(builder.fadd(builder.load(slot), term), slot)
        for k, slot in enumerate(sums):
            pointer = get_pointer(out, count.type(k * FLOAT64_LANES), doubles)
            builder.store(builder.load(slot), pointer, align=1)

    with builder.if_else(builder.icmp_signed("==", row, column)) as branches:
        for branch, diagonal in zip(branches, (True, False), strict=True):
            with branch:
                accumulate(diagonal)
