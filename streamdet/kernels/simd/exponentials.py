"""exp2 and log2 for vectors of float32."""

import math
from typing import Any

from llvmlite import ir

from streamdet.kernels.simd.vectors import (
    INT32_VECTOR,
    LANES,
    VectorType,
    fma,
    get_first_type,
    register_instruction,
)

_FLOAT32S = ir.VectorType(ir.FloatType(), LANES)
_MANTISSA_BITS = INT32_VECTOR([23] * LANES)
_EXPONENT_BIAS = 127
_EXP2_TAYLOR = [math.log(2) ** k / math.factorial(k) for k in range(6)]
_EXP2_MINIMAX = [0.99999926, 0.69312181, 0.24024745, 0.055917872, 0.0095701037]


def _make_constant(value: float) -> Any:
    return _FLOAT32S([value] * LANES)


def _evaluate_polynomial(builder: Any, x: Any, coefficients: list[float]) -> Any:
    value = _make_constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        value = fma(builder, value, x, _make_constant(coefficient))
    return value


def _split_exponent(builder: Any, x: Any, bias: int) -> tuple[Any, Any]:
    """round(x) + `bias` in the exponent field of an int32, and x - round(x)."""
    magic = _make_constant(1.5 * 2**23 + bias)  # adding it leaves the integer in the low bits
    shifted = builder.fadd(x, magic)
    fraction = builder.fsub(x, builder.fsub(shifted, magic))
    return builder.shl(builder.bitcast(shifted, INT32_VECTOR), _MANTISSA_BITS), fraction


@register_instruction(get_first_type, VectorType)
def exp2(builder: Any, x: Any) -> Any:
    """2^x for |x| <= 125, to a relative error of 4e-6."""
    exponent, fraction = _split_exponent(builder, x, 0)
    power = _evaluate_polynomial(builder, fraction, _EXP2_TAYLOR)
    return builder.bitcast(builder.add(builder.bitcast(power, INT32_VECTOR), exponent), _FLOAT32S)


@register_instruction(get_first_type, VectorType, VectorType)
def add_exp2(builder: Any, total: Any, x: Any) -> Any:
    """`total` + 2^x, in fewer instructions than `exp2` and an addition."""
    exponent, fraction = _split_exponent(builder, x, _EXPONENT_BIAS)
    power = _evaluate_polynomial(builder, fraction, _EXP2_MINIMAX)
    return fma(builder, power, builder.bitcast(exponent, _FLOAT32S), total)


@register_instruction(get_first_type, VectorType)
def bound_exp2(builder: Any, x: Any) -> Any:
    """2^x interpolated linearly between integers, which overestimates it by at most 6.2%."""
    bits = fma(builder, x, _make_constant(2.0**23), _make_constant(_EXPONENT_BIAS * 2.0**23))
    return builder.bitcast(builder.fptosi(bits, INT32_VECTOR), _FLOAT32S)


@register_instruction(get_first_type, VectorType)
def log2(builder: Any, x: Any) -> Any:
    """log2(x) for positive, normal float32, by the series of artanh."""
    bits = builder.bitcast(x, INT32_VECTOR)
    sqrt_half = builder.bitcast(_make_constant(math.sqrt(0.5)), INT32_VECTOR)
    exponent = builder.ashr(builder.sub(bits, sqrt_half), _MANTISSA_BITS)
    mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, _MANTISSA_BITS)), _FLOAT32S)
    one = _make_constant(1.0)
    ratio = builder.fdiv(builder.fsub(mantissa, one), builder.fadd(mantissa, one))
    terms = [2 / math.log(2) / k for k in (1, 3, 5, 7)]
    series = _evaluate_polynomial(builder, builder.fmul(ratio, ratio), terms)
    return fma(builder, ratio, series, builder.sitofp(exponent, _FLOAT32S))
