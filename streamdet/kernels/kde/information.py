"""Two measures of the information in coordinates about outputs, with gradients (Ihler, 2.5)."""

import math

import numpy as np

from streamdet.arrays import Floats, Ints, Singles
from streamdet.kernels.hmm.emissions import BITS_PER_SQUARE, LOG_ZERO
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.kde import examples
from streamdet.kernels.kde.examples import POINT_STRIDE, compute_delta, compute_output
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.vectors import LANES, Vector, broadcast32, load, store

_NEGLIGIBLE = 1e-6  # a group with lower relative weights is left out of the gradient


@kernel
def score_leave_out(
    table: Singles,
    points: Floats,
    coordinates: int,
    excluded: Ints,
    gradient: Singles,
    point_gradients: Floats,
) -> Floats:
    """log p(y | g) of each point j, without the examples from excluded[j, 0] to excluded[j, 1].

    Unless `point_gradients` is empty, it receives each score's gradient with respect to the point's
    coordinates, and the gradients with respect to the examples are added to `gradient`. That has
    the table's layout, with the log weight in place of the gate's peak, and the log width or log
    deviation in place of each precision.
    """
    channels, width = points.shape[1] - coordinates, len(table) * LANES
    scratch_size = 2 * width + coordinates * LANES
    gates = simd.align_buffer(np.empty(simd.ALIGNMENT_PADDING + scratch_size, np.float32))
    joints, partials, sizes = gates[width:], gates[2 * width :], (coordinates, channels)
    point, scores = np.empty(POINT_STRIDE * points.shape[1], np.float32), np.empty(len(points))
    for j in range(len(points)):
        for k in range(points.shape[1]):
            examples.set_value(point, k, points[j, k])
        examples.score_all(table, point, coordinates, channels, False, gates, joints)
        for example in range(excluded[j, 0], excluded[j, 1]):
            gates[example] = joints[example] = LOG_ZERO
        maxima = _find_max(gates, width), _find_max(joints, width)
        totals = examples.sum_weights(gates, joints, len(table), maxima)
        scores[j] = examples.compute_log_density(maxima, totals)
        if len(point_gradients):
            for k in range(coordinates):
                store(partials, k * LANES, broadcast32(0))
            for lane in range(0, width, LANES):
                prior = examples.compute_weights(gates, lane, maxima[0])
                posterior = examples.compute_weights(joints, lane, maxima[1])
                if simd.reduce_max(simd.maximum(prior, posterior)) > _NEGLIGIBLE:
                    prior = prior * broadcast32(1 / totals[0])
                    posterior = posterior * broadcast32(1 / totals[1])
                    _add_gradients(table, lane, point, sizes, prior, posterior, gradient, partials)
            for k in range(coordinates):
                point_gradients[j, k] = simd.reduce_sum(load(partials, k * LANES))
    return scores


@inline
def _find_max(logs: Singles, width: int) -> np.float32:
    maxima = load(logs, 0)
    for lane in range(LANES, width, LANES):
        maxima = simd.maximum(maxima, load(logs, lane))
    result: np.float32 = simd.reduce_max(maxima)
    return result


@inline
def _add_gradients(
    table: Singles,
    lane: int,
    point: Singles,
    sizes: tuple[int, int],
    prior: Vector,
    posterior: Vector,
    gradient: Singles,
    partials: Singles,
) -> None:
    """`prior` and `posterior` are the examples' probabilities given g, and given g and y."""
    one, per_bit = broadcast32(1), broadcast32(1 / BITS_PER_SQUARE)
    (coordinates, channels), base, weight = sizes, lane * table.shape[1], posterior - prior
    simd.store_add(gradient, base, weight)
    for k in range(coordinates):
        field = examples.locate_coordinate(base, k)
        distance, precision = compute_delta(table, field, point, k), load(table, field + LANES)
        derivative = distance * precision * precision * per_bit
        simd.store_add(gradient, field, weight * derivative)
        simd.store_add(gradient, field + LANES, weight * (distance * derivative - one))
        simd.store_add(partials, k * LANES, -(weight * derivative))
    for channel in range(channels):
        output = examples.locate_output(base, coordinates, channel)
        residual, precision, _ = compute_output(table, base, point, coordinates, channel, False)
        derivative = posterior * residual * precision * precision * per_bit
        simd.store_add(gradient, output, derivative)
        simd.store_add(gradient, output + LANES, residual * derivative - posterior)
        for k in range(coordinates):
            field, slope = examples.locate_coordinate(base, k), output + (3 + k) * LANES
            simd.store_add(gradient, slope, derivative * compute_delta(table, field, point, k))
            simd.store_add(gradient, field, -(derivative * load(table, slope)))
            simd.store_add(partials, k * LANES, derivative * load(table, slope))


@kernel
def compute_ise(points: Floats, width: float) -> tuple[float, Floats]:
    """The integrated squared error, a proxy for negative entropy, and its gradient (2.5.2, A.1).

    It is half of ∫(p - u)² / u, for the Parzen density p of the points and the uniform density u on
    the cube from -1 to 1: the second-order expansion of their relative entropy.
    """
    count, size = points.shape
    gradient, value = np.zeros((count, size)), 0.5
    pair_scale = 2.0**size / (count * count * (4 * math.pi * width * width) ** (size / 2))
    masses = np.empty(size)
    for i in range(count):
        value += pair_scale / 2
        for j in range(i):  # the integral of p²
            square = 0.0
            for k in range(size):
                square += (points[i, k] - points[j, k]) ** 2
            overlap = pair_scale * math.exp(-square / (4 * width * width))
            value += overlap
            for k in range(size):
                derivative = overlap * (points[i, k] - points[j, k]) / (2 * width * width)
                gradient[i, k] -= derivative
                gradient[j, k] += derivative
        mass = 1 / count  # the integral of p·u
        for k in range(size):
            low, high = (-1 - points[i, k]) / width, (1 - points[i, k]) / width
            masses[k] = max((math.erf(high / 2**0.5) - math.erf(low / 2**0.5)) / 2, 1e-100)
            mass *= masses[k]
        value -= mass
        for k in range(size):
            low, high = (-1 - points[i, k]) / width, (1 - points[i, k]) / width
            edge = math.exp(-low * low / 2) - math.exp(-high * high / 2)
            gradient[i, k] -= mass / masses[k] * edge / (width * math.sqrt(2 * math.pi))
    return value, gradient
