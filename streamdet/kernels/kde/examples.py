"""The examples of a conditional KDE, LANES at a time, in bits.

Example i has a Gaussian kernel on the D coordinates g, and one on each of the C outputs y:

    gate_i  = weight_i * N(g; centre_i, width_i)
    joint_i = gate_i * N(y; output_i + slopes_i . (g - centre_i), deviation_i)
    p(y | g) = sum(joint) / sum(gate)                                      (Ihler, eq. A.5)

A `point` holds g and then y. Each value is split into two float32, high and low, so that its
distance from an example is as accurate as in float64. A third float32 flags a missing value.
"""

import math

import numpy as np

from streamdet.arrays import Floats, Singles
from streamdet.kernels.hmm.emissions import BITS_PER_SQUARE, LN2, LOG_ZERO, MAX_SQUARE
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.exponentials import exp2, log2
from streamdet.kernels.simd.vectors import LANES, Vector, broadcast, broadcast32, fma, load, store

POINT_STRIDE = 3  # float32 values per coordinate or output of a point
PRECISION_SCALE = math.sqrt(BITS_PER_SQUARE)  # precision = this / standard deviation
_LOG_NORMALISER = math.log2(PRECISION_SCALE * math.sqrt(2 * math.pi))
_MAX_VALUE = 1e15
_MIN_EXPONENT = -60  # the square of 2 to this power is still a normal float32


def pack_table(
    log_weights: Floats,
    centres: Floats,
    widths: Floats,
    outputs: Floats,
    slopes: Floats,
    deviations: Floats,
) -> Singles:
    """A table of (groups, fields, LANES).

    The fields are the gate's log2 peak; a centre and a precision per coordinate; and per output its
    value, precision, log2 peak and slopes.
    """
    count, coordinates = centres.shape
    log_peaks = -np.log2(deviations * math.sqrt(2 * math.pi))
    field_count = 1 + 2 * coordinates + outputs.shape[1] * (3 + coordinates)
    rows = np.ones((simd.pad_to_lanes(count), field_count), np.float32)
    rows[:, 0] = LOG_ZERO
    rows[:count, 0] = log_weights / LN2 - np.log2(widths).sum(1)
    rows[:count, 1 : 1 + 2 * coordinates : 2] = centres
    rows[:count, 2 : 2 + 2 * coordinates : 2] = PRECISION_SCALE / widths
    parts = [np.stack([outputs, PRECISION_SCALE / deviations, log_peaks], axis=2), slopes]
    rows[:count, 1 + 2 * coordinates :] = np.concatenate(parts, axis=2).reshape(count, -1)
    return simd.copy_aligned(rows.reshape(-1, LANES, rows.shape[1]).mT)


@inline
def set_value(point: Singles, k: int, value: float) -> None:
    """Set value `k` of `point`. NaN means missing."""
    missing = math.isnan(value)
    value = 0.0 if missing else min(max(value, -_MAX_VALUE), _MAX_VALUE)
    base = np.uint64(POINT_STRIDE * k)
    point[base] = high = np.float32(value)
    point[base + np.uint64(1)] = value - high
    point[base + np.uint64(2)] = missing


@inline
def is_missing(point: Singles, k: int) -> bool:
    return bool(point[POINT_STRIDE * k + 2] > 0)


@inline
def locate_coordinate(base: int, k: int) -> int:
    """The offset of coordinate `k` in the group that starts at `base`."""
    return base + (1 + 2 * k) * LANES


@inline
def locate_output(base: int, coordinates: int, channel: int) -> int:
    return base + (1 + 2 * coordinates + channel * (3 + coordinates)) * LANES


@inline
def compute_delta(table: Singles, field: int, point: Singles, k: int) -> Vector:
    base = POINT_STRIDE * k
    high, low = simd.load_broadcast(point, base), simd.load_broadcast(point, base + 1)
    return (high - load(table, field)) + low


@inline
def compute_gate(
    table: Singles, base: int, point: Singles, coordinates: int, partial: bool
) -> Vector:
    """The log2 gates of one group. If `partial`, missing coordinates are marginalised."""
    log = load(table, base)
    for k in range(coordinates):
        field = locate_coordinate(base, k)
        precision = load(table, field + LANES)
        if partial and is_missing(point, k):
            log = log - log2(precision)
        else:
            z = compute_delta(table, field, point, k) * precision
            log = fma(-z, z, log)
    return log


@inline
def compute_output(
    table: Singles, base: int, point: Singles, coordinates: int, channel: int, partial: bool
) -> tuple[Vector, Vector, Vector]:
    """One output's residual, precision and log2 peak."""
    output = locate_output(base, coordinates, channel)
    residual = compute_delta(table, output, point, coordinates + channel)
    precision, log_peak = load(table, output + LANES), load(table, output + 2 * LANES)
    for k in range(coordinates):
        field, slope = locate_coordinate(base, k), load(table, output + (3 + k) * LANES)
        if partial and is_missing(point, k):  # its variance propagates through the slope
            ratio = slope * precision / load(table, field + LANES)
            precision = precision / simd.sqrt(fma(ratio, ratio, broadcast32(1)))
            log_peak = log2(precision) - broadcast32(_LOG_NORMALISER)
        else:
            residual = fma(-slope, compute_delta(table, field, point, k), residual)
    return residual, precision, log_peak


@inline
def score_group(
    table: Singles, group: int, point: Singles, coordinates: int, channels: int, partial: bool
) -> tuple[Vector, Vector]:
    """One group's log2 gates and log2 joint densities."""
    base = group * locate_output(0, coordinates, channels)
    joint = log = compute_gate(table, base, point, coordinates, partial)
    for channel in range(channels):
        if not (partial and is_missing(point, coordinates + channel)):
            residual, precision, log_peak = compute_output(
                table, base, point, coordinates, channel, partial
            )
            z = residual * precision
            joint = (joint + log_peak) - simd.minimum(z * z, broadcast32(MAX_SQUARE))
    return log, joint


@inline
def score_all(
    table: Singles,
    point: Singles,
    coordinates: int,
    channels: int,
    partial: bool,
    gates: Singles,
    joints: Singles,
) -> tuple[np.float32, np.float32]:
    """Fill `gates` and `joints` with log2 values. Returns the maximum of each."""
    max_gate = max_joint = broadcast32(LOG_ZERO)
    for group in range(len(table)):
        log, joint = score_group(table, group, point, coordinates, channels, partial)
        store(gates, group * LANES, log)
        store(joints, group * LANES, joint)
        max_gate, max_joint = simd.maximum(max_gate, log), simd.maximum(max_joint, joint)
    return simd.reduce_max(max_gate), simd.reduce_max(max_joint)


@inline
def compute_weights(bits: Singles, base: int, max_bits: np.float32) -> Vector:
    """2^(bits - max_bits), with the exponent clamped at _MIN_EXPONENT."""
    return exp2(simd.maximum(load(bits, base) - broadcast(max_bits), broadcast32(_MIN_EXPONENT)))


@inline
def sum_weights(
    gates: Singles, joints: Singles, groups: int, maxima: tuple[np.float32, np.float32]
) -> tuple[float, float]:
    gate_sum = joint_sum = broadcast32(0)
    for base in range(0, groups * LANES, LANES):
        gate_sum = gate_sum + compute_weights(gates, base, maxima[0])
        joint_sum = joint_sum + compute_weights(joints, base, maxima[1])
    return float(simd.reduce_sum(gate_sum)), float(simd.reduce_sum(joint_sum))


@inline
def compute_log_density(
    maxima: tuple[np.float32, np.float32], totals: tuple[float, float]
) -> float:
    """log p(y | g) in nats."""
    max_ratio_bits = np.float64(maxima[1]) - np.float64(maxima[0])
    return math.log(totals[1] / totals[0]) + max_ratio_bits * LN2
