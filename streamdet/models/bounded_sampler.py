"""Bounded draws from an HFHMM whose unconstrained draws diverge.

In a recording, the samples determine when a state ends, so a state's regression can be unstable
and still predict well. In an unconstrained draw the state path is independent of the samples,
which can then diverge. This sampler uses the same transitions, with a particle filter that
selects for samples within the range that each state was trained on.
"""

from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.linear import sampling
from streamdet.models.moments import Moments

_RANGE_DEVIATIONS = 3.0  # the half-width of a state's range
_MARGIN = 0.5  # the distance from all ranges, relative to their total width, that is divergence
_MAX_PARTICLES = 256
_BLOCK_VALUES, _MIN_BLOCK_SAMPLES = 1024, 256
_LOOKAHEAD = 64  # samples drawn past a block, to check that it has a bounded continuation


def compute_ranges(moments: Moments) -> Floats:
    """(states, 2, channels): the low and the high end of each state's samples."""
    radius = _RANGE_DEVIATIONS * np.sqrt(np.abs(np.diagonal(moments.covariances, axis1=1, axis2=2)))
    return np.stack([moments.means - radius, moments.means + radius], axis=1)


def compute_limits(ranges: Floats, lags: Floats) -> Floats:
    """(2, channels): the bounds at which a draw that follows `lags` has diverged."""
    values = np.append(ranges, lags).reshape(-1, ranges.shape[2])
    margin = _MARGIN * np.ptp(values, axis=0)
    return np.array([values.min(0) - margin, values.max(0) + margin])


class BoundedSampler(NamedTuple):
    chain: sampling.Chain
    regressions: Floats
    ranges: Floats
    limits: Floats

    def has_diverged(self, samples: Floats) -> bool:
        low, high = self.limits
        return bool(((samples <= low) | (samples >= high))[:, low < high].any())

    def draw(
        self, state: int, lags: Floats, samples: Floats, generator: np.random.Generator
    ) -> None:
        """Resampling favours low amplitudes, so each block uses as few particles as it can."""
        channels, particles = samples.shape[1], 2
        size = max(_BLOCK_VALUES // channels, _MIN_BLOCK_SAMPLES)
        for start in range(0, len(samples), size):
            block = samples[start : start + size]
            path = np.full(len(block) + _LOOKAHEAD, state)
            buffer = np.append(lags, np.empty(len(path) * channels))
            drawn = buffer[len(lags) :].reshape(-1, channels)
            while True:
                sampling.run_particle_filter(*self, particles, generator, path, buffer)
                if particles == _MAX_PARTICLES or not self.has_diverged(drawn):
                    break
                particles *= 2
            block[:] = drawn[: len(block)]
            state, lags = path[len(block)], buffer[block.size :][: len(lags)]
            particles = max(particles // 2, 2)
