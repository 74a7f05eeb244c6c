"""Log densities of a block of complete samples under every state, in bits.

Each state's regression and covariance are combined into one whitening filter, so that
log2 density = log_peak - sum over channels of (bias + weights . window)^2, where the window is the
sample with its lags. This needs float64: a residual is a small difference of large numbers.
"""

import math
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.hints import to_index
from streamdet.kernels.linear.gaussians import MAX_RESIDUAL, factorise_covariance
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.vectors import LANES, Vector, broadcast, fma, load, store

TILE_SAMPLES = 4  # samples that share each load of the weights
LN2 = math.log(2)  # nats per bit
LOG_ZERO = -1e30  # a log density below that of any clamped residual
BITS_PER_SQUARE = 0.5 / LN2  # log2 of a normal density falls by this times z^2
MAX_SQUARE = BITS_PER_SQUARE * MAX_RESIDUAL**2


class WhiteningFilters(NamedTuple):
    weights: Floats
    log_peaks: Floats


@kernel
def _build_filters(regressions: Floats, weights: Floats, log_peaks: Floats, factor: Floats) -> None:
    """Fill the filters, with the bias last. `factor` is zeroed, (channels + 1, channels)."""
    channels, size = weights.shape[1], weights.shape[2]
    lags = size - 1 - channels
    for state in range(len(regressions)):
        regression, group, lane = regressions[state], weights[state // LANES], state % LANES
        factorise_covariance(regression, factor[channels], factor)
        log_peaks[state] = 0.0
        for row in range(channels):  # forward substitution, which is invariant to channel scales
            log_peaks[state] -= math.log2(factor[row, row] * math.sqrt(2 * math.pi))
            for k in range(size):
                value = 1.0 if k == lags + row else 0.0
                if k < lags or k == size - 1:
                    value = -regression[row, k + 1 if k < lags else 0]
                value *= math.sqrt(BITS_PER_SQUARE)
                for previous in range(row):
                    value -= factor[row, previous] * group[previous, k, lane]
                group[row, k, lane] = value / factor[row, row]
    for state in range(len(regressions), len(log_peaks)):
        log_peaks[state] = LOG_ZERO


def pack_across_states(regressions: Floats) -> WhiteningFilters:
    """Filters for `score_block`: weights are (state groups, channels, window + 1, LANES)."""
    states, channels, size = regressions.shape
    width = simd.pad_to_lanes(states)
    storage = simd.allocate_aligned(width * (channels * size + 1))
    filters = WhiteningFilters(storage[width:].reshape(-1, channels, size, LANES), storage[:width])
    _build_filters(regressions, *filters, np.zeros((channels + 1, channels)))
    return filters


def pack_across_lags(regressions: Floats) -> WhiteningFilters:
    """Filters for `score_window`: weights are (regressions, channels, vectors + 1, LANES).

    The last vector holds the bias.
    """
    count, channels, size = regressions.shape
    by_state, log_peaks = pack_across_states(regressions)
    rows = by_state.transpose(0, 3, 1, 2).reshape(-1, channels, size)[:count]
    weights = np.zeros((count, channels, simd.pad_to_lanes(size - 1) + LANES))
    weights[..., : size - 1] = rows[..., :-1]
    weights[..., -LANES] = rows[..., -1]
    weights = simd.copy_aligned(weights.reshape(count, channels, -1, LANES))
    return WhiteningFilters(weights, log_peaks[:count])


@inline
def _subtract_square(log_peak: Vector, residual: Vector) -> Vector:
    return log_peak - simd.minimum(residual * residual, broadcast(MAX_SQUARE))


@inline
def score_block(
    filters: WhiteningFilters, buffer: Floats, start: int, count: int, logs: Floats
) -> None:
    """Fill logs[t, state] for `count` windows of `buffer` from `start`.

    It processes whole tiles, so both arrays need padding for TILE_SAMPLES - 1 more samples.
    """
    weights, log_peaks = filters
    groups, channels, size, _ = weights.shape
    width = groups * LANES
    for group in range(groups):
        for t in range(0, count, TILE_SAMPLES):
            log0 = log1 = log2 = log3 = load(log_peaks, group * LANES)
            offset = (start + t) * channels
            for channel in range(channels):
                row = (group * channels + channel) * size * LANES
                z0 = z1 = z2 = z3 = load(weights, row + (size - 1) * LANES)
                for k in range(size - 1):
                    weight = load(weights, row + k * LANES)
                    z0 = fma(weight, simd.load_broadcast(buffer, offset + k), z0)
                    z1 = fma(weight, simd.load_broadcast(buffer, offset + k + channels), z1)
                    z2 = fma(weight, simd.load_broadcast(buffer, offset + k + 2 * channels), z2)
                    z3 = fma(weight, simd.load_broadcast(buffer, offset + k + 3 * channels), z3)
                log0, log1 = _subtract_square(log0, z0), _subtract_square(log1, z1)
                log2, log3 = _subtract_square(log2, z2), _subtract_square(log3, z3)
            out = t * width + group * LANES
            store(logs, out, log0)
            store(logs, out + width, log1)
            store(logs, out + 2 * width, log2)
            store(logs, out + 3 * width, log3)


@inline
def score_window(filters: WhiteningFilters, index: int, buffer: Floats, t: int) -> float:
    """Log density of window `t` under regression `index`. `buffer` needs LANES finite padding."""
    log: float = filters.log_peaks[np.uint64(index)]
    for channel in range(filters.weights.shape[1]):
        residual = whiten_window(filters.weights, index, channel, buffer, t)
        log -= min(residual * residual, MAX_SQUARE)
    return log


@inline
def whiten_window(weights: Floats, index: int, channel: int, buffer: Floats, t: int) -> float:
    """One channel's residual in window `t`, in standard deviations times √BITS_PER_SQUARE."""
    _, channels, size, _ = weights.shape
    row = (index * channels + channel) * size * LANES
    z = load(weights, row + (size - 1) * LANES)
    for k in range(0, (size - 1) * LANES, LANES):
        z = fma(load(weights, row + k), load(buffer, t * channels + k), z)
    return simd.reduce_sum(z)  # type: ignore[no-any-return]


@inline
def whiten_channel(weights: Floats, lag_count: int, channel: int, buffer: Floats, t: int) -> float:
    """`whiten_window` under the last regression, if `channel` depends on its own past alone."""
    own, channels = weights[-1, channel], weights.shape[1]
    z: float = own[-1, 0]
    for k in range(channel, lag_count + channels, channels):
        z += own.flat[to_index(k)] * buffer[to_index(t * channels + k)]
    return z


@inline
def whiten_lanes(weights: Floats, lags: int, buffer: Floats, t: int) -> Vector:
    """`whiten_window` for LANES windows from `t`, of one channel, under the last regression."""
    row = (len(weights) - 1) * weights.shape[2] * LANES
    even, odd = simd.load_broadcast(weights, row + (weights.shape[2] - 1) * LANES), broadcast(0.0)
    for k in range(0, lags + 1, 2):
        even = fma(simd.load_broadcast(weights, row + k), load(buffer, t + k), even)
        odd = fma(simd.load_broadcast(weights, row + k + 1), load(buffer, t + k + 1), odd)
    return even + odd


@inline
def score_lanes(filters: WhiteningFilters, lags: int, buffer: Floats, t: int) -> Vector:
    """`score_window` for LANES windows from `t`, of one channel, under the last regression."""
    log_peak = simd.load_broadcast(filters.log_peaks, len(filters.log_peaks) - 1)
    return _subtract_square(log_peak, whiten_lanes(filters.weights, lags, buffer, t))
