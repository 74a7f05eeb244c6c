"""Sample from AR models and HFHMMs."""

import math

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.linear.gaussians import factorise_covariance, predict_mean
from streamdet.kernels.preprocessing.validity import clip_sample

_RANGE_PENALTY = 50.0  # nats for a sample that is one range width outside its state's range

type Chain = tuple[Ints, Ints, Floats, float]
"""Transitions in CSR form (row starts, destinations, cumulative probabilities), and the leak."""


@kernel
def draw_path(chain: Chain, state: int, uniforms: Floats) -> Ints:
    """A path of states that starts at `state`."""
    path = np.empty(len(uniforms), np.int64)
    for t, uniform in enumerate(uniforms):
        path[t] = state
        state = _draw_successor(chain, state, uniform)
    return path


@inline
def _draw_successor(chain: Chain, state: int, uniform: float) -> int:
    starts, destinations, cumulative, leak = chain
    if uniform < leak:
        return int(uniform / leak * (len(starts) - 1))
    edge = starts[state]
    while edge < starts[state + 1] - 1 and cumulative[edge] * (1 - leak) < uniform - leak:
        edge += 1
    return int(destinations[edge])


@kernel
def draw_samples(regressions: Floats, path: Ints, normals: Floats, buffer: Floats) -> None:
    """Append a sample from each regression on `path` to the lags at the start of `buffer`."""
    factors = _factorise_all(regressions)
    for t, state in enumerate(path):
        window = buffer[t * normals.shape[1] :]
        _append_sample(regressions[state], factors[state], normals[t], window)


@kernel
def run_particle_filter(
    chain: Chain,
    regressions: Floats,
    ranges: Floats,
    limits: Floats,
    n: int,
    generator: np.random.Generator,
    path: Ints,
    buffer: Floats,
) -> None:
    """Fill `path` and `buffer` from path[0] on with the best of `n` particles.

    Systematic resampling penalises a particle whose sample is outside its state's range. Samples
    are clipped to `limits`, whose rows are the minimum and the maximum.
    """
    factors, count, channels = _factorise_all(regressions), len(path), regressions.shape[1]
    lag_count = len(buffer) - count * channels
    windows, values = np.empty((2, n, lag_count + channels)), np.empty((count, n, channels))
    states, parents = np.empty((count, n), np.int64), np.empty((count, n), np.int64)
    normals, costs, cdf = np.empty(channels), np.empty(n), np.empty(n)
    best = 0
    for t in range(count):
        offset, parent = generator.random(), 0
        for k in range(n):
            state, window = path[0], windows[t % 2, k]
            if t:
                while cdf[parent] < (k + offset) / n * cdf[-1]:
                    parent += 1
                state, uniform = states[t - 1, parent], generator.random()
                state = _draw_successor(chain, state, uniform)
            previous = windows[1 - t % 2, parent, channels:] if t else buffer
            for lag in range(lag_count):
                window[lag] = previous[lag]
            for channel in range(channels):
                normals[channel] = generator.standard_normal()
            _append_sample(regressions[state], factors[state], normals, window)
            states[t, k], parents[t, k], costs[k] = state, parent, 0.0
            for channel in range(channels):
                value = window[lag_count + channel]
                low, high = ranges[state, 0, channel], ranges[state, 1, channel]
                excess = max(low - value, value - high, 0.0) / max(high - low, 1e-100)
                costs[k] += _RANGE_PENALTY * min(excess, 1e100) ** 2
                value = min(max(value, limits[0, channel]), limits[1, channel])
                values[t, k, channel] = window[lag_count + channel] = value
            best = k if k == 0 or costs[k] < costs[best] else best
        for k in range(n):
            cdf[k] = (cdf[k - 1] if k else 0.0) + math.exp(costs[best] - costs[k])
    for t in range(count - 1, -1, -1):
        path[t] = states[t, best]
        for channel in range(channels):
            buffer[lag_count + t * channels + channel] = values[t, best, channel]
        best = parents[t, best]


@kernel
def _factorise_all(regressions: Floats) -> Floats:
    channels = regressions.shape[1]
    factors = np.empty((len(regressions), channels, channels))
    for index in range(len(regressions)):
        factorise_covariance(regressions[index], np.zeros(channels), factors[index])
    return factors


@inline
def _append_sample(regression: Floats, factor: Floats, normals: Floats, buffer: Floats) -> None:
    lag_count = regression.shape[1] - 1 - len(normals)
    for channel in range(len(normals)):
        value = predict_mean(regression, buffer, channel)
        for k in range(channel + 1):
            value += factor[channel, k] * normals[k]
        buffer[lag_count + channel] = clip_sample(value)
