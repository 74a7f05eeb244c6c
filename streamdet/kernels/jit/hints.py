"""Hints that let the compiler shorten a kernel's usual path. None of them changes a result."""

from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic

from streamdet.kernels.jit.decorators import inline


@intrinsic  # type: ignore[untyped-decorator]
def is_likely(typing_context: Any, condition: Any) -> Any:
    """`bool(condition)`. The branch that it selects is laid out, and given registers, first."""
    return _define_expectation(condition, cgutils.true_bit)


@intrinsic  # type: ignore[untyped-decorator]
def is_unlikely(typing_context: Any, condition: Any) -> Any:
    """`bool(condition)`, which is seldom true."""
    return _define_expectation(condition, cgutils.false_bit)


def _define_expectation(condition: Any, expected: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = context.is_true(builder, condition, arguments[0])
        function_type = ir.FunctionType(value.type, [value.type] * 2)
        expect = cgutils.get_or_insert_function(builder.module, function_type, "llvm.expect.i1")
        return builder.call(expect, [value, expected])

    return types.boolean(condition), emit


@inline
def to_index(value: float) -> int:
    """`int(value)`, for 0 ≤ value < 2³². Indexing with it needs no test for a negative index."""
    return int(value) & 0xFFFF_FFFF
