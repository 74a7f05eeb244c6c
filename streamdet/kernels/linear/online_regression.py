"""A linear predictor that one stream fits from sums of products kept in its own state.

An accumulator is a slice of a state row, all zero when empty: the header, an origin per channel,
a constant 1 followed by the window, and the lower triangle of the window's products, row by row.
"""

import math

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import define_record, get_width, view_records
from streamdet.kernels.linear.gaussians import MIN_VARIANCE
from streamdet.kernels.preprocessing.validity import clip_sample

_HEADER = define_record("window_length", "window_count")
_ORIGIN = get_width(_HEADER)
_MIN_PIVOT = 1e-12  # relative to a sum of squares; anything smaller is rounding error


def get_state_size(order: int, channels: int) -> int:
    size = 1 + (order + 1) * channels
    return _ORIGIN + channels + size * (size + 3) // 2


@inline
def get_window_count(sums: Floats) -> float:
    return float(view_records(sums, _HEADER)[0].window_count)


@inline
def clear_window(sums: Floats) -> None:
    """Call this after a discontinuity in the samples."""
    view_records(sums, _HEADER)[0].window_length = 0


@inline
def _locate_row(size: int, channels: int, row: int) -> int:
    """The offset of a row of the products. Row 0 follows the window."""
    return _ORIGIN + channels + size + row * (row + 1) // 2


@inline
def add_sample(sums: Floats, order: int, sample: Floats, channel_indices: Ints) -> bool:
    """Append `channel_indices` of a complete sample. Returns whether a full window was summed."""
    header, channels = view_records(sums, _HEADER)[0], len(channel_indices)
    size = 1 + (order + 1) * channels
    window, newest = sums[_ORIGIN + channels :], size - channels
    for k in range(1, newest):
        window[k] = window[k + channels]
    for k in range(channels):
        value = clip_sample(sample[channel_indices[k]])
        if header.window_length == 0 and header.window_count == 0:
            sums[_ORIGIN + k] = value
        window[newest + k] = value - sums[_ORIGIN + k]
    window[0], header.window_length = 1.0, min(header.window_length + 1, order + 1)
    if header.window_length <= order:
        return False
    header.window_count += 1
    for row in range(size):
        products, value = sums[_locate_row(size, channels, row) :], window[row]
        for column in range(row + 1):
            products[np.uint64(column)] += value * window[np.uint64(column)]
    return True


@inline
def factorise_sums(sums: Floats, order: int, channels: int) -> float:
    """Replace the products by their Cholesky factor, after which no sample can be added.

    Returns Akaike's estimate of the best predictor's mean score on new samples.
    """
    count, size, score = get_window_count(sums), 1 + (order + 1) * channels, 0.0
    for row in range(size):
        entries = sums[_locate_row(size, channels, row) :]
        for column in range(row + 1):
            pivot_row, value = sums[_locate_row(size, channels, column) :], entries[column]
            for k in range(column):
                value -= entries[k] * pivot_row[k]
            if column < row:
                entries[column] = value / pivot_row[column]
            else:
                entries[row] = math.sqrt(max(value, _MIN_PIVOT * entries[row], MIN_VARIANCE))
        if row >= size - channels:
            entropy = math.log(entries[row] * math.sqrt(2 * math.pi * math.e / count))
            score -= entropy + (row + 1) / count
    return score


@inline
def measure_output_mean(sums: Floats, channels: int, weights: Floats) -> float:
    """The mean of weights @ (1, window), from factorised `sums`."""
    size, mean, root_count = len(weights), weights[0], math.sqrt(get_window_count(sums))
    for row in range(1, size):
        origin = sums[_ORIGIN + (row - 1) % channels]
        mean += weights[row] * (origin + sums[_locate_row(size, channels, row)] / root_count)
    return float(mean)


@inline
def measure_output_variance(sums: Floats, channels: int, weights: Floats) -> float:
    """The variance of weights @ (1, window), from factorised `sums`."""
    size, squares = len(weights), 0.0
    for column in range(1, size):
        value = 0.0
        for row in range(column, size):
            value += weights[row] * sums[_locate_row(size, channels, row) + column]
        squares += value**2
    return squares / get_window_count(sums)


@inline
def solve_regression(sums: Floats, order: int, regression: Floats) -> None:
    """Write factorised `sums` as a regression in the layout of gaussians.py."""
    count, channels = get_window_count(sums), len(regression)
    size = 1 + (order + 1) * channels
    inputs = size - channels
    for channel in range(channels):
        entries = sums[_locate_row(size, channels, inputs + channel) :]
        for column in range(inputs - 1, -1, -1):
            value = entries[column]
            for k in range(column + 1, inputs):
                value -= regression[channel, k] * sums[_locate_row(size, channels, k) + column]
            regression[channel, column] = value / sums[_locate_row(size, channels, column) + column]
        regression[channel, 0] += sums[_ORIGIN + channel]
        for lag in range(inputs - 1):
            regression[channel, 0] -= regression[channel, 1 + lag] * sums[_ORIGIN + lag % channels]
        for other in range(channel + 1):
            total = 0.0
            for k in range(inputs, inputs + other + 1):
                total += entries[k] * sums[_locate_row(size, channels, inputs + other) + k]
            # Akaike's final prediction error, for `count` windows and `inputs` regressors.
            total *= (1 + inputs / count) / (count - inputs)
            regression[channel, inputs + other] = regression[other, inputs + channel] = total
