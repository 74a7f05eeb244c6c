"""Scalar code for Gaussian regressions on past samples, used for missing data and for sampling.

A `buffer` holds consecutive samples, oldest first, with channels interleaved. A `regression` has a
row per channel: the intercept, the coefficients of the lags in buffer order, and the covariances.
"""

import math

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.preprocessing.validity import clip_sample

MAX_RESIDUAL = 1e9  # in standard deviations
MIN_VARIANCE = 1e-200
_LOG_TWO_PI = math.log(2 * math.pi)


@inline
def predict_mean(regression: Floats, buffer: Floats, channel: int) -> float:
    """The mean of one channel, given the lags at the start of `buffer`."""
    mean: float = regression[channel, 0]
    for lag in range(regression.shape[1] - 1 - len(regression)):
        mean += regression[channel, 1 + lag] * buffer[lag]
    return mean


@inline
def factorise_covariance(regression: Floats, sample: Floats, factor: Floats) -> None:
    """Cholesky factor of the covariance of the channels that are finite in `sample`.

    The rows and columns of the other channels are those of the identity.
    """
    covariance_start = regression.shape[1] - len(regression)
    for row in range(len(sample)):
        for column in range(row + 1):
            if np.isfinite(sample[row]) and np.isfinite(sample[column]):
                value = regression[row, covariance_start + column]
                for k in range(column):
                    value -= factor[row, k] * factor[column, k]
                factor[row, column] = (
                    math.sqrt(value) if row == column else value / factor[column, column]
                )
            else:
                factor[row, column] = row == column


@inline
def score_marginal(regression: Floats, buffer: Floats, sample: Floats, scratch: Floats) -> float:
    """Log density of the finite channels of `sample`. `scratch` is (channels + 1, channels)."""
    factorise_covariance(regression, sample, scratch)
    whitened = scratch[len(sample)]
    score = 0.0
    for channel in range(len(sample)):
        whitened[channel] = 0.0
        if np.isfinite(sample[channel]):
            residual = clip_sample(sample[channel]) - predict_mean(regression, buffer, channel)
            for k in range(channel):
                residual -= scratch[channel, k] * whitened[k]
            whitened[channel] = clip_sample(residual / scratch[channel, channel])
            z = min(abs(whitened[channel]), MAX_RESIDUAL)
            score -= 0.5 * (z * z + _LOG_TWO_PI) + math.log(scratch[channel, channel])
    return score
