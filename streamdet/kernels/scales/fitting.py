"""The scale monitor's features on whole recordings, and the selection of its references."""

import math

import numpy as np

from streamdet.arrays import Floats, Ints, Singles
from streamdet.kernels.jit.decorators import kernel
from streamdet.kernels.jit.records import get_width, view_records
from streamdet.kernels.scales import blocks, seasons
from streamdet.kernels.scales.blocks import SCRATCH_SIZE, SHAPE_LENGTH
from streamdet.kernels.scales.limits import BAND, SAMPLE, TEST, is_shape
from streamdet.kernels.scales.references import find_nearest

_INPUT_WIDTH, _LEVEL_WIDTH = get_width(blocks.INPUT_STATE), get_width(blocks.LEVEL_STATE)
_FRAME_WIDTH, _SPECTRUM_WIDTH = get_width(blocks.FRAME_STATE), get_width(blocks.SPECTRUM_STATE)


def get_memory_size(level: int) -> int:
    return (
        SCRATCH_SIZE + _INPUT_WIDTH + _FRAME_WIDTH + (level + 1) * (_LEVEL_WIDTH + _SPECTRUM_WIDTH)
    )


@kernel
def extract_values(
    samples: Floats, fields: Floats, memory: Floats, values: Floats, points: Floats
) -> int:
    """Fill in one test's values and, unless `points` is empty, its shapes. Returns their count.

    `memory` is zeros, as many as `get_memory_size` gives.
    """
    test, count = view_records(fields, TEST)[0], 0
    size = int(test.level) + 1
    scratch, rest = memory[:SCRATCH_SIZE], memory[SCRATCH_SIZE:]
    state = view_records(rest, blocks.INPUT_STATE)[0]
    frame = view_records(rest[_INPUT_WIDTH:], blocks.FRAME_STATE)[0]
    rest = rest[_INPUT_WIDTH + _FRAME_WIDTH :]
    levels = view_records(rest[: size * _LEVEL_WIDTH], blocks.LEVEL_STATE)
    spectra = view_records(rest[size * _LEVEL_WIDTH :], blocks.SPECTRUM_STATE)
    for sample in samples:
        value = np.nan
        if not math.isfinite(sample):
            blocks.skip_sample(state)
            frame.sample_count = 0
            continue
        has_difference = test.feature == BAND and state.gap_length == 0 and levels[0].block_count
        difference = sample - state.previous
        if has_difference and blocks.add_difference(frame, spectra, difference, scratch) == size:
            value = spectra[size - 1].bands[int(test.output)]
        if blocks.add_sample(state, levels, sample) == size and test.feature != BAND:
            if is_shape(test):
                value = blocks.measure_shape(levels[size - 1], test.feature, scratch)
            elif test.feature == SAMPLE:
                value = sample
            else:
                value = blocks.measure_window(levels[size - 1], test.feature)
        if not np.isnan(value):
            values[count] = value
            for k in range(SHAPE_LENGTH if len(points) else 0):
                points[count, k] = scratch[k]
            count += 1
    return count


@kernel
def select_farthest_points(coordinates: Singles, selected: Ints) -> None:
    """Each point is the farthest from those before it. `coordinates` has a column for each."""
    nearest, chosen = np.full(coordinates.shape[1], np.inf, np.float32), 0
    for k in range(len(selected)):
        selected[k] = chosen
        for point in range(len(nearest)):
            squares = np.float32(0)
            for axis in range(SHAPE_LENGTH):
                squares += (coordinates[axis, point] - coordinates[axis, selected[k]]) ** 2
            nearest[point] = min(nearest[point], squares)
        farthest = np.float32(-1)
        for point in range(len(nearest)):
            if nearest[point] > farthest:
                farthest, chosen = nearest[point], point


@kernel
def find_largest_distance(references: Singles, points: Floats, record: float) -> float:
    """The largest distance from a point to its nearest reference, or `record` if that is larger."""
    for point in points:
        record = max(record, find_nearest(references, point, record, False)[0])
    return record


@kernel
def cross_validate_season(
    profile: Floats, means: Floats, first_slot: int, width: int, period: int, results: Floats
) -> None:
    """For each slot of `means`, fill in its window's mean and its distance from other periods."""
    for k in range(len(means)):
        value = seasons.average_slots(means, k, width) if k + 1 >= width else np.nan
        difference = seasons.find_seasonal_difference(
            profile, value, first_slot + k, width, period, True, seasons.FIXED_TOLERANCE
        )
        results[k, 0], results[k, 1] = value, abs(difference)
