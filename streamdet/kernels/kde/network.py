"""The tanh network that turns windows of samples into statistics, a layer at a time."""

from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.vectors import LANES, Vector, broadcast, fma, load, store


class Network(NamedTuple):
    weights: Floats  # for each layer, the biases and then a row for each input, in whole vectors
    layers: Ints  # units per layer
    units: int  # in all layers


def pack_layers(layers: list[Floats]) -> Network:
    """Each layer is (units, inputs + 1), with the bias last."""
    rows = [
        np.pad(
            np.roll(layer, 1, axis=1).T, [(0, 0), (0, simd.pad_to_lanes(len(layer)) - len(layer))]
        )
        for layer in layers
    ]
    return Network(
        simd.copy_aligned(np.concatenate(rows, axis=None)),
        np.array([len(layer) for layer in layers], np.int64),
        sum(map(len, layers)),
    )


@inline
def evaluate_windows(
    network: Network, buffer: Floats, size: int, stride: int, count: int, activations: Floats
) -> int:
    """Evaluate `count` windows of `size` values, `stride` apart. Returns the outputs' offset.

    The outputs are in `activations`, one row per statistic. That array needs `count` values per
    unit and, like `buffer`, LANES of padding.

    The lanes hold windows, or units if that takes fewer vectors. Each sum has the same terms in the
    same order in both cases, so a window's result does not depend on `count`.
    """
    weights, inputs, step, base, start, end = network.weights, buffer, 1, 0, 0, 0
    for units in network.layers:
        start, end, width = end, end + units * count, (units + LANES - 1) // LANES * LANES
        if stride == 1 and units * ((count + LANES - 1) // LANES * LANES) <= count * width:
            for unit in range(units):
                for t in range(0, count, LANES):
                    z = simd.load_broadcast(weights, base + unit)
                    z = _dot(z, inputs, t, step, weights, base + width + unit, width, size)
                    store(activations, start + unit * count + t, z)
        else:
            for t in range(count):
                for lane in range(0, units, LANES):
                    index = base + lane
                    z = load(weights, index)
                    z = _dot(z, weights, index + width, width, inputs, t * stride, step, size)
                    store(activations, end, z)
                    for unit in range(lane, min(lane + LANES, units)):
                        value = activations[np.uint64(end + unit - lane)]
                        activations[np.uint64(start + unit * count + t)] = value
        for k in range(start, end, LANES):
            store(activations, k, _tanh(load(activations, k)))
        base += (1 + size) * width
        inputs, size, stride, step = activations[start:], units, 1, count
    return start


@inline
def _dot(
    total: Vector, a: Floats, i: int, a_step: int, b: Floats, j: int, b_step: int, size: int
) -> Vector:
    """`total` + `size` vectors of `a` times scalars of `b`. Two accumulators halve the latency."""
    other = broadcast(0.0)
    for _ in range(size):
        total, other = other, fma(load(a, i), simd.load_broadcast(b, j), total)
        i, j = i + a_step, j + b_step
    return total + other


@inline
def _tanh(z: Vector) -> Vector:
    """Accurate to about 1e-13, with exp(2z) as the 256th power of a Taylor series."""
    x = simd.clamp(z, broadcast(-20.0), broadcast(20.0)) * broadcast(1 / 128)
    power = one = broadcast(1.0)
    for k in range(8, 0, -1):
        power = fma(power, x * broadcast(1 / k), one)
    for _ in range(8):
        power = power * power
    return (power - one) / (power + one)
