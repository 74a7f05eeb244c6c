"""The M step of Baum-Welch: each state's regression from its moments, and the transitions."""

import math

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.simd import vectors as simd
from streamdet.kernels.simd.vectors import LANES, broadcast, fma, load

_RIDGE = 1e-11  # shrinks toward the previous coefficients, so a step cannot lower the likelihood
_MIN_COUNT = 1e-3  # a transition with a lower expected count is pruned


@kernel
def update_regressions(
    means: Floats, covariances: Floats, intercepts: Floats, coefficients: Floats, residuals: Floats
) -> None:
    """Least squares by Cholesky factorisation. `coefficients` holds the previous ones on entry."""
    states, channels, lags = coefficients.shape
    size = channels + lags
    # The right-hand sides follow the factor's rows, so the same loop forward-substitutes them.
    factor = np.empty((size + 1) * size)
    cross = factor[size * size :]
    for state in range(states):
        moments, slopes = covariances[state], coefficients[state]
        for i in range(size):
            entries = moments[(i + channels) % size, channels:]
            for j in range(min(i + 1, lags)):
                value = entries[j] - _dot(factor, i * size, factor, j * size, j)
                if i == j:
                    factor[i * size + j] = 1 / math.sqrt(max(value + _RIDGE, _RIDGE / 2))
                else:
                    value += _RIDGE * slopes[i - lags, j] if i >= lags else 0.0
                    factor[i * size + j] = value * factor[j * size + j]
        for row in range(channels):
            solution = factor[(lags + row) * size :]
            for j in range(lags - 1, -1, -1):
                slopes[row, j] = slope = solution[j] * factor[j * size + j]
                for k in range(j):
                    solution[np.uint64(k)] -= slope * factor[np.uint64(j * size + k)]
            mean = _dot(slopes[row], 0, means[state], channels, lags)
            intercepts[state, row] = means[state, row] - mean
            for i in range(size):
                cross[i] = moments[i, row] - _dot(slopes[row], 0, moments[i], channels, lags)
            for other in range(row + 1):
                value = cross[other] - _dot(slopes[other], 0, cross, channels, lags)
                residuals[state, row, other] = residuals[state, other, row] = value


@inline
def _dot(a: Floats, a_start: int, b: Floats, b_start: int, count: int) -> float:
    sums, vector_end = broadcast(0.0), count - count % LANES
    for k in range(0, vector_end, LANES):
        sums = fma(load(a, a_start + k), load(b, b_start + k), sums)
    result: float = simd.reduce_sum(sums)
    for k in range(vector_end, count):
        result += a[np.uint64(a_start + k)] * b[np.uint64(b_start + k)]
    return result


@kernel
def update_transitions(counts: Floats, transitions: Floats) -> None:
    """Set each row of `transitions` to its normalised expected `counts`, unless all are pruned."""
    for source in range(len(counts)):
        total = 0.0
        for count in counts[source]:
            total += count * (count > _MIN_COUNT)
        for target in range(len(counts) if total else 0):
            count = counts[source, target]
            transitions[source, target] = count * (count > _MIN_COUNT) / total
