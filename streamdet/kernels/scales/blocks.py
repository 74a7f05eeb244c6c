"""One channel's block statistics. A block of level k has 4^k samples, so the cost is amortised.

Blocks count the samples that arrive, so short bursts with long gaps between them add up.
"""

import math

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.hints import is_likely, is_unlikely
from streamdet.kernels.jit.records import Record, Records, define_record
from streamdet.kernels.preprocessing.validity import LONG_GAP
from streamdet.kernels.scales.limits import DETAIL, LEVEL

BRANCHING = 4  # blocks in a block of the next level, and in the window of a scalar feature
SHAPE_LENGTH = 8  # blocks
FRAME_LENGTH, BAND_COUNT = 16, 8
FRAMES_PER_SPECTRUM = 16  # at the first spectral level
SCRATCH_SIZE = 2 * BAND_COUNT
_MAX_COORDINATE = 1e37  # of a shape, within the range of float32
_MAX_MISSING_FRACTION = 1 / 32  # of a block whose position in a waveform is still known

INPUT_STATE = define_record(
    "previous",
    "roughness",  # of the latest two adjacent samples
    "gap_length",  # since `previous`
)
LEVEL_STATE = define_record(
    "block_count",
    "contiguous_count",  # the latest blocks with no gap that would distort a waveform
    ("means", float, SHAPE_LENGTH + 1),  # the newest is last
    ("roughness", float, BRANCHING),
    ("missing", float, BRANCHING),
)
SHAPE_POINT = define_record("norm", ("point", float, SHAPE_LENGTH))
FRAME_STATE = define_record("sample_count", ("samples", float, FRAME_LENGTH))
SPECTRUM_STATE = define_record("count", ("sums", float, BAND_COUNT), ("bands", float, BAND_COUNT))

# Differences are transformed, so that neither an offset nor a slow trend leaks into the bands.
_PHASES = np.pi * (np.arange(FRAME_LENGTH) + 0.5) / FRAME_LENGTH
_ANGLES = np.outer(_PHASES, 2 * np.arange(BAND_COUNT) + 1)
_BASIS = np.sin(_PHASES)[:, None] ** 2 * np.hstack([np.cos(_ANGLES), np.sin(_ANGLES)])


@inline
def skip_sample(state: Record) -> None:
    state.gap_length = min(state.gap_length + 1, LONG_GAP)


@inline
def add_sample(state: Record, levels: Records, value: float) -> int:
    """Returns the number of levels that have a new block.

    Roughness is the mean of √|x_t − x_t−1|. It is the root of an amplitude, and unlike a variance
    it is hardly moved by a spike (Cressie and Hawkins' robust variogram).
    """
    if state.gap_length == 0 and levels[0].block_count:
        state.roughness = math.sqrt(abs(value - state.previous))
    mean, roughness, missing, size = value, state.roughness, state.gap_length, 1.0
    state.previous, state.gap_length = value, 0.0
    for depth in range(len(levels)):
        level = levels[depth]
        _append(level.means, mean)
        _append(level.roughness, roughness)
        _append(level.missing, missing)
        level.block_count += 1
        is_contiguous = missing <= size * _MAX_MISSING_FRACTION
        level.contiguous_count = level.contiguous_count + 1 if is_contiguous else 0
        if int(level.block_count) % BRANCHING:
            return depth + 1
        mean, roughness = average_window(level.means), average_window(level.roughness)
        missing, size = BRANCHING * average_window(level.missing), size * BRANCHING
    return len(levels)


@inline
def _append(ring: Floats, value: float) -> None:
    for k in range(len(ring) - 1):
        ring[k] = ring[k + 1]
    ring[len(ring) - 1] = value


@inline
def average_window(ring: Floats) -> float:
    """The mean of the latest BRANCHING blocks."""
    return _sum_four(ring, len(ring) - BRANCHING) / BRANCHING


@inline
def _sum_four(values: Floats, first: int) -> float:
    return float((values[first] + values[first + 1]) + (values[first + 2] + values[first + 3]))


@inline
def measure_window(level: Record, feature: float) -> float:
    """The LEVEL or the roughness of the latest blocks, or NaN if there are too few."""
    if is_unlikely(level.block_count < BRANCHING):
        return np.nan
    return average_window(level.means) if feature == LEVEL else average_window(level.roughness)


@inline
def measure_shape(level: Record, feature: float, point: Floats) -> float:
    """Fill `point` from the latest block means, and return its root mean square, or NaN.

    Differences show fine detail. Otherwise the means are centred, and scaled to the root of their
    amplitude, so that the quiet parts of a waveform count beside the loud ones.
    """
    if is_unlikely(level.contiguous_count <= SHAPE_LENGTH):
        return np.nan
    means = level.means
    if feature == DETAIL:
        for k in range(SHAPE_LENGTH):
            point[k] = means[k + 1] - means[k]
        norm = _compute_norm(point)
    else:
        origin = means[1]  # so that a constant is centred with no rounding error
        for k in range(SHAPE_LENGTH):
            point[k] = means[k + 1] - origin
        centre = (_sum_four(point, 0) + _sum_four(point, 4)) / SHAPE_LENGTH
        for k in range(SHAPE_LENGTH):
            point[k] -= centre
        norm = math.sqrt(_compute_norm(point))
        scale = 1.0 if is_unlikely(norm == 0) else 1 / norm
        for k in range(SHAPE_LENGTH):
            point[k] *= scale
    if is_unlikely(norm > _MAX_COORDINATE / SHAPE_LENGTH):
        for k in range(SHAPE_LENGTH):
            point[k] = min(max(point[k], -_MAX_COORDINATE), _MAX_COORDINATE)
    return norm


@inline
def _compute_norm(x: Floats) -> float:
    """The root mean square of a shape. Its pairs are summed independently, for speed."""
    first = (x[0] ** 2 + x[1] ** 2) + (x[2] ** 2 + x[3] ** 2)
    second = (x[4] ** 2 + x[5] ** 2) + (x[6] ** 2 + x[7] ** 2)
    return math.sqrt((first + second) / SHAPE_LENGTH)


@inline
def add_difference(frame: Record, spectra: Records, difference: float, scratch: Floats) -> int:
    """Returns the number of spectral levels with new `bands`.

    A band is the root of its amplitude, relative to the mean over the bands.
    """
    frame.samples[int(frame.sample_count)] = difference
    frame.sample_count += 1
    if is_likely(frame.sample_count < FRAME_LENGTH):
        return 0
    frame.sample_count = 0
    for k in range(2 * BAND_COUNT):
        scratch[k] = 0.0
    for t in range(FRAME_LENGTH):
        for k in range(2 * BAND_COUNT):
            scratch[k] += frame.samples[t] * _BASIS[t, k]
    for k in range(BAND_COUNT):
        scratch[k] = math.sqrt(math.sqrt(scratch[k] ** 2 + scratch[k + BAND_COUNT] ** 2))
    for depth in range(len(spectra)):
        spectrum = spectra[depth]
        spectrum.count += 1
        for k in range(BAND_COUNT):
            spectrum.sums[k] += scratch[k]
        if spectrum.count < (BRANCHING if depth else FRAMES_PER_SPECTRUM):
            return depth
        mean = 0.0
        for k in range(BAND_COUNT):
            mean += spectrum.sums[k] / BAND_COUNT
        for k in range(BAND_COUNT):
            spectrum.bands[k] = spectrum.sums[k] / mean if mean else 0.0
            scratch[k], spectrum.sums[k] = spectrum.sums[k] / spectrum.count, 0.0
        spectrum.count = 0
    return len(spectra)
