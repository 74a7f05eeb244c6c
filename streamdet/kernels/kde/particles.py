"""Weighted copies of a KDE's lags, in which each missing value is a draw from the model.

The state is the header, the weights, and each particle's lags. It is zero while no lag is missing.
The draws are quasi-random functions of the sample's position, so scores are reproducible.
"""

import math
from statistics import NormalDist

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import define_record, get_width
from streamdet.kernels.linear.lags import copy_values

PARTICLE_COUNT = 16
PARTICLE_HEADER = define_record("countdown")  # samples until the last draw has left the lags
WEIGHTS_START = get_width(PARTICLE_HEADER)
_LAGS_START = WEIGHTS_START + PARTICLE_COUNT
_GOLDEN_RATIO = (5**0.5 - 1) / 2
_STRIDE = 7  # coprime to PARTICLE_COUNT: pairs the two strata of a draw as a lattice
_QUANTILES = np.array(
    [NormalDist().inv_cdf((k + 0.5) / PARTICLE_COUNT) for k in range(PARTICLE_COUNT)]
)
_NORMALS = _QUANTILES / _QUANTILES.std()


def get_state_size(lag_count: int) -> int:
    return _LAGS_START + PARTICLE_COUNT * lag_count


@inline
def locate_lags(lag_count: int, particle: int) -> int:
    return _LAGS_START + particle * lag_count


@inline
def clear_particles(state: Floats, lag_count: int) -> None:
    for k in range(_LAGS_START + PARTICLE_COUNT * lag_count):
        state[k] = 0.0


@inline
def draw_variates(position: float, particle: int, output: int) -> tuple[float, float]:
    """A uniform and a normal variate, each stratified over the particles."""
    uniform = ((particle + 0.5) / PARTICLE_COUNT + position * _GOLDEN_RATIO) % 1
    stratum = (particle + output) * _STRIDE + int(position * position * _GOLDEN_RATIO % 1e9)
    return uniform, _NORMALS[stratum % PARTICLE_COUNT]


@inline
def update_weights(weights: Floats, scores: Floats) -> tuple[float, float]:
    """Returns the mixture's score, and the posterior mean of the particles' `scores`."""
    highest, total, expected = -np.inf, 0.0, 0.0
    for k in range(PARTICLE_COUNT):
        highest = max(highest, scores[k] if weights[k] > 0 else -np.inf)
    for k in range(PARTICLE_COUNT):
        weights[k] *= math.exp(min(scores[k] - highest, 0.0))
        total += weights[k]
    for k in range(PARTICLE_COUNT):
        weights[k] /= total
        expected += weights[k] * scores[k]
    return highest + math.log(total), expected


@inline
def resample_particles(state: Floats, lag_count: int) -> None:
    """Systematic resampling, in place: a particle's copies replace those that have none."""
    counts, cumulative, taken_count = state[WEIGHTS_START:], 0.0, 0
    for k in range(PARTICLE_COUNT):
        cumulative += counts[k]
        counts[k] = int(cumulative * PARTICLE_COUNT + 0.5) - taken_count
        taken_count += int(counts[k])
    source = 0
    for k in range(PARTICLE_COUNT):
        if counts[k] == 0:
            while counts[source] < 2:
                source += 1
            counts[source] -= 1
            lags = state[locate_lags(lag_count, source) :]
            copy_values(lags, 0, state[locate_lags(lag_count, k) :], 0, lag_count)
    for k in range(PARTICLE_COUNT):
        counts[k] = 1 / PARTICLE_COUNT


@inline
def compute_mean_lags(state: Floats, lag_count: int, means: Floats) -> None:
    """A lag on which the particles agree keeps its exact value."""
    first, weights = state[locate_lags(lag_count, 0) :], state[WEIGHTS_START:]
    copy_values(first, 0, means, 0, lag_count)
    for k in range(1, PARTICLE_COUNT):
        for lag, value in enumerate(state[locate_lags(lag_count, k) :][:lag_count]):
            means[lag] += weights[k] * (value - first[lag])
