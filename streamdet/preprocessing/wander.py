"""Measure and simulate a gain that wanders within a few thousand samples."""

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.preprocessing.drift import CLIP

_SHORT_BLOCK, _LONG_BLOCK = 32, 512
_MIN_BLOCK_COUNT, _WINDOW_BLOCK_COUNT = 8, 16  # long blocks; a compensator removes slower changes
_MIN_VARIANCE_RATIO = 2.0  # of long blocks' means to what noise explains; less may be chance
_CORRELATION_BLOCK_COUNT = 4


def measure_wander(samples: Floats) -> Floats:
    """(channels,): the standard deviation of each channel's relative gain, or 0 if it is steady."""
    wander = np.zeros(samples.shape[1])
    for channel, column in enumerate(samples.T):
        steps = np.abs(np.diff(column[np.isfinite(column)]))
        if len(steps) >= _MIN_BLOCK_COUNT * _LONG_BLOCK and steps.any():
            steps = np.minimum(steps / steps.mean(), CLIP)
            noise = measure_block_noise(steps, _SHORT_BLOCK) * _SHORT_BLOCK / _LONG_BLOCK
            gains = _average_blocks(steps, _LONG_BLOCK)
            windows = np.array_split(gains, max(len(gains) // _WINDOW_BLOCK_COUNT, 1))
            variance = np.median([window.var(ddof=1) for window in windows])
            if variance > _MIN_VARIANCE_RATIO * noise:
                wander[channel] = np.sqrt(variance - noise)
    return wander


def simulate_wander(wander: Floats, count: int, generator: np.random.Generator) -> Floats:
    """(count, channels): gains that wander together, as a first-order autoregression."""
    knots = generator.standard_normal(count // _LONG_BLOCK + 2)
    decay = np.exp(-1 / _CORRELATION_BLOCK_COUNT)
    for k in range(1, len(knots)):
        knots[k] = decay * knots[k - 1] + np.sqrt(1 - decay**2) * knots[k]
    path = np.interp(np.arange(count) / _LONG_BLOCK, np.arange(len(knots)), knots)
    return np.asarray(np.exp(np.outer(path, wander)))


def measure_block_noise(values: Floats, block: int) -> float:
    """The variance of a block's mean. Differences between neighbouring blocks leave out drift."""
    return float(np.mean(np.diff(_average_blocks(values, block)) ** 2) / 2)


def _average_blocks(values: Floats, block: int) -> Floats:
    return np.asarray(values[: len(values) // block * block].reshape(-1, block).mean(1))
