"""The distance from the latest subsequence to the nearest normal one, at several lengths.

A subsequence is reduced to POINTS block means, centred, and divided by the hypotenuse of its
deviation and a floor. Its shape then matters most, but a flat one is not all noise.
"""

import math

import numpy as np

from streamdet.arrays import Bools, Floats, Ints, Singles
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import define_record, view_records
from streamdet.kernels.preprocessing.validity import clip_sample, extend_run
from streamdet.kernels.simd.vectors import (
    LANES,
    broadcast,
    fma,
    load,
    load_broadcast,
    maximum,
    reduce_max,
)

POINTS = 16
BLOCK_SIZES = (1, 2, 4)  # samples per point, and between two measurements at that length
MAX_LENGTH = POINTS * BLOCK_SIZES[-1]
SHAPE_STATE = define_record(
    "valid_run", "position", ("distances", float, len(BLOCK_SIZES)), ("ring", float, MAX_LENGTH)
)


@inline
def _compute_shape(
    ring: Floats, newest: int, block_size: int, floor: float, shape: Singles, means: Floats
) -> None:
    mean = variance = 0.0
    for point in range(POINTS):
        means[point] = 0.0
        for k in range(block_size):
            position = np.uint64(newest + MAX_LENGTH - point * block_size - k)
            means[point] += ring[position % np.uint64(MAX_LENGTH)] / block_size
        mean += means[point] / POINTS
    for point in range(POINTS):
        variance += (means[point] - mean) ** 2 / POINTS
    scale = 1 / math.sqrt(variance + floor**2)
    for point in range(POINTS):
        shape[point] = (means[point] - mean) * scale


@kernel
def compute_shape_distances(
    references: Singles,
    floors: Floats,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    samples: Floats,
    is_valid: Bools,
    values: Floats,
) -> None:
    """Fill values[length, t] with squared distances, once MAX_LENGTH samples are contiguous.

    `references` is (lengths, groups, POINTS + 1, LANES): twice each point, then -|reference|².
    """
    shape, means = np.empty(POINTS, np.float32), np.empty(POINTS)
    for segment in range(len(rows)):
        state = view_records(table[rows[segment]], SHAPE_STATE)[0]
        for t in range(offsets[segment], offsets[segment + 1]):
            is_finite = math.isfinite(samples[t, 0])
            state.valid_run = extend_run(state.valid_run, is_finite, MAX_LENGTH)
            state.position = position = (int(state.position) + 1) % MAX_LENGTH * is_finite
            if is_finite:
                state.ring[position] = clip_sample(samples[t, 0])
            is_full = state.valid_run == MAX_LENGTH
            for length, block_size in enumerate(BLOCK_SIZES):
                if is_full and position % block_size == 0:
                    _compute_shape(state.ring, position, block_size, floors[length], shape, means)
                    state.distances[length] = _find_nearest(references[length], shape)
                values[length, t] = state.distances[length] if is_full and is_valid[t] else np.nan


@inline
def _find_nearest(references: Singles, shape: Singles) -> float:
    best, norm = broadcast(np.float32(-1e30)), 0.0
    for point in range(POINTS):
        norm += shape[point] ** 2
    for group in range(0, references.size, (POINTS + 1) * LANES):
        even, odd = load(references, group + POINTS * LANES), broadcast(np.float32(0))
        for point in range(0, POINTS, 2):
            even = fma(load_broadcast(shape, point), load(references, group + point * LANES), even)
            odd = fma(
                load_broadcast(shape, point + 1), load(references, group + (point + 1) * LANES), odd
            )
        best = maximum(best, even + odd)
    return float(max(norm - reduce_max(best), 0.0))
