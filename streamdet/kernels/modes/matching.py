"""Find which mode each sample is in, and hide those of accepted modes from the later stages."""

import math
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import Record, Records, define_record, get_width, view_records
from streamdet.kernels.modes.windows import (
    BLOCK_COUNT,
    DEVIATION,
    FEATURE_COUNT,
    HISTORY,
    HISTORY_WIDTH,
    LEVEL,
    WINDOW,
    WINDOW_WIDTH,
    add_to_window,
    measure_window,
    push_value,
)
from streamdet.kernels.preprocessing.suspension import create_marker
from streamdet.kernels.preprocessing.validity import MAX_OUTLIER_LENGTH

ACCEPTED_MODE, STOPPED_MODE, NAMED_MODE = range(3)
MODE = define_record(
    "role",
    *("hop", "block_count"),
    "lead_time",  # samples for which a start is deferred, in case this mode is beginning
    "min_lead_time",  # the same, while the latest block is unlike the mode
    "settling_time",  # samples for which it outlasts its last matching window
    "max_duration",
    "starts_episodes",
)
VERDICT = define_record(
    "mode_number",  # 1 + the index of the sample's mode, or zero
    "deferral",  # samples for which a start must wait; NaN for a missing sample
)
LOW, HIGH, MAX_DEVIATION = range(3)
MAX_BIAS = 2  # in a box, after its range: how far a feature's average may be off, in half-widths
BLOCK_LOW, BLOCK_HIGH, BOX_WIDTH = range(3, 6)  # and then the range for a single block
BIAS_RATE = 1 / 24  # of that average, for each block
_NEAR = 2.0  # half-widths within which a window counts toward that average
_MODE_STATE = define_record(
    *("sample_count", "is_matching", "loud_count", "is_block_unlike"),
    "duration",  # of the present visit
    *("settling_countdown", "excess_countdown"),
)
_MODE_WIDTH = get_width(_MODE_STATE)


class MatchParameters(NamedTuple):
    modes: Floats  # a MODE for each
    origins: Floats  # (modes, channels): near each mode's level, so that its sums keep precision
    boxes: Floats  # (modes, channels, FEATURE_COUNT, BOX_WIDTH)
    envelopes: Floats  # (modes, channels, 3): what neither a mode nor its transitions exceed
    valid_ranges: Floats  # (channels, 2)


def get_state_size(mode_count: int, channel_count: int) -> int:
    """A row holds each channel's history, and then each mode's state and windows."""
    return channel_count * HISTORY_WIDTH + mode_count * (_MODE_WIDTH + channel_count * WINDOW_WIDTH)


@kernel
def match_modes(
    parameters: MatchParameters,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    samples: Floats,
    output: Floats,
    verdicts: Floats,
) -> None:
    """Fill `verdicts`, and copy `samples` to `output` with NaN for those that are hidden."""
    for segment in range(len(rows)):
        row = table[rows[segment]]
        for t in range(offsets[segment], offsets[segment + 1]):
            verdict = view_records(verdicts, VERDICT)[t]
            _match_sample(parameters, row, samples[t], verdict)
            is_hidden = is_suspending(parameters.modes, verdict)
            for channel in range(samples.shape[1]):
                output[t, channel] = np.nan if is_hidden else samples[t, channel]


@inline
def is_suspending(modes: Floats, verdict: Record) -> bool:
    number = int(verdict.mode_number)
    return number > 0 and view_records(modes, MODE)[number - 1].role != NAMED_MODE


@inline
def _match_sample(
    parameters: MatchParameters, row: Floats, sample: Floats, verdict: Record
) -> None:
    """The latest mode that matches wins, and otherwise one that is settling."""
    first, width = HISTORY_WIDTH * len(sample), _MODE_WIDTH + WINDOW_WIDTH * len(sample)
    histories, ranges = view_records(row[:first], HISTORY), parameters.valid_ranges
    verdict.mode_number, verdict.deferral = 0, np.nan
    for channel, value in enumerate(sample):
        is_valid = math.isfinite(value) and ranges[channel, LOW] <= value <= ranges[channel, HIGH]
        push_value(histories[channel], value if is_valid else np.nan)
        verdict.deferral = 0.0 if is_valid else verdict.deferral
    if np.isnan(verdict.deferral):
        return
    for k, mode in enumerate(view_records(parameters.modes, MODE)):
        columns = row[first + k * width : first + (k + 1) * width]
        state = view_records(columns, _MODE_STATE)[0]
        windows = view_records(columns[_MODE_WIDTH:], WINDOW)
        lengths = int(state.sample_count), int(mode.hop), int(mode.block_count)
        state.sample_count += 1
        if add_to_window(windows, histories, parameters.origins[k], *lengths):
            block = lengths[0] // lengths[1] % lengths[2]
            state.is_block_unlike = _is_block_unlike(parameters, k, windows, block)
            _compare_window(parameters, k, windows, state)
        is_exceeded = _exceeds_envelope(parameters.envelopes[k], histories, mode, state)
        if state.is_matching:
            # A state beside a steady mode matches now and then, and must not stay hidden by that.
            is_steady = mode.role == ACCEPTED_MODE and mode.max_duration == np.inf
            earned = state.settling_countdown + BLOCK_COUNT if is_steady else np.inf
            state.settling_countdown = min(earned, mode.settling_time + 1)
        elif state.settling_countdown:
            state.settling_countdown -= 1
        state.duration = (state.duration + state.is_matching) * (state.settling_countdown > 0)
        if is_exceeded or state.duration > mode.max_duration:
            continue
        lead_time = mode.min_lead_time if state.is_block_unlike else mode.lead_time
        verdict.deferral = max(verdict.deferral, lead_time)
        is_settling = state.settling_countdown > 0 and verdict.mode_number == 0
        if state.is_matching or is_settling:
            verdict.mode_number = k + 1


@inline
def _exceeds_envelope(envelope: Floats, histories: Records, mode: Record, state: Record) -> bool:
    """An isolated outlier does not end a mode, although it makes BLOCK_COUNT windows loud."""
    window, is_outside = mode.hop * mode.block_count, False
    for channel, history in enumerate(histories):
        value = history.values[0]
        is_outside |= value < envelope[channel, LOW] or value > envelope[channel, HIGH]
    countdown = max(state.excess_countdown - 1, 0) + window * is_outside
    state.excess_countdown = min(countdown, (MAX_OUTLIER_LENGTH + 1) * window)
    is_loud = state.loud_count > 2 * BLOCK_COUNT * (state.settling_countdown > 0)
    return bool(is_loud or state.excess_countdown > MAX_OUTLIER_LENGTH * window)


@inline
def _is_block_unlike(parameters: MatchParameters, k: int, windows: Records, block: int) -> bool:
    is_unlike = False
    for channel, window in enumerate(windows):
        measure_window(window, block, block + 1, parameters.origins[k, channel], window.features)
        for feature in range(FEATURE_COUNT):
            limits, value = parameters.boxes[k, channel, feature], window.features[feature]
            is_unlike |= value < limits[BLOCK_LOW] or value > limits[BLOCK_HIGH]
    return is_unlike


@inline
def _compare_window(parameters: MatchParameters, k: int, windows: Records, state: Record) -> None:
    """A channel with no sample matches only a mode that ignores its level."""
    is_matching, is_near, is_loud = True, True, False
    for channel, window in enumerate(windows):
        measure_window(window, 0, BLOCK_COUNT, parameters.origins[k, channel], window.features)
        box, features = parameters.boxes[k, channel], window.features
        for feature in range(FEATURE_COUNT):
            value = features[feature]
            is_matching &= not (value < box[feature, LOW] or value > box[feature, HIGH])
            is_near &= not abs(_compute_bias(box[feature], value)) > _NEAR
        is_ignored = box[LEVEL, LOW] == -np.inf and box[LEVEL, HIGH] == np.inf
        is_matching &= is_ignored or not np.isnan(features[LEVEL])
        is_loud |= features[DEVIATION] > parameters.envelopes[k, channel, MAX_DEVIATION]
    for channel, window in enumerate(windows):
        for feature in range(FEATURE_COUNT):
            limits = parameters.boxes[k, channel, feature]
            bias = _compute_bias(limits, window.features[feature])
            bias = bias if is_near and math.isfinite(bias) else 0.0
            window.biases[feature] += BIAS_RATE * (bias - window.biases[feature])
            is_matching &= abs(window.biases[feature]) <= limits[MAX_BIAS]
    state.is_matching, state.loud_count = is_matching, (state.loud_count + 1) * is_loud


@inline
def _compute_bias(limits: Floats, value: float) -> float:
    """The distance from the middle of the range, in half-widths. NaN if the range is open."""
    return float((2 * value - limits[LOW] - limits[HIGH]) / (limits[HIGH] - limits[LOW]))


@inline
def get_verdict(
    verdicts: Floats, inputs: tuple[Ints, Ints, int], segment: int, index: int
) -> Record:
    """That of transformed sample `index`. `inputs` are offsets, start indices and decimation."""
    offsets, start_indices, decimation = inputs
    position = offsets[segment] + (index + 1) * decimation - 1 - start_indices[segment]
    return view_records(verdicts, VERDICT)[position]


@kernel
def mark_suspended(
    modes: Floats,
    verdicts: Floats,
    inputs: tuple[Ints, Ints, int],
    offsets: Ints,
    start_indices: Ints,
    samples: Floats,
) -> None:
    """Mark the transformed `samples` that stand for hidden ones."""
    for segment in range(len(start_indices)):
        for t in range(offsets[segment], offsets[segment + 1]):
            index = start_indices[segment] + t - offsets[segment]
            if is_suspending(modes, get_verdict(verdicts, inputs, segment, index)):
                samples[t] = create_marker()
