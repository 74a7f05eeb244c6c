"""Remove slow drift of gain and level from each channel, and leave steps in.

A fast average measures the present gain or level, and a slow one follows it while the two are
close. After a step they are not, so the slow average stops and the step stays visible. It then
waits, so that pauses in a fault do not drag it along.

The slow average is the cumulative correction. Past a bound it is dropped, so the models meet the
whole change as a step, which stays visible until the stream is back near its reference.
"""

import math

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import Record, define_record, get_width, view_records
from streamdet.kernels.preprocessing.burst_gate import ACCEPT, BURST_GATE, RESTART, screen_sample
from streamdet.kernels.preprocessing.validity import MAX_BURST_LENGTH, clip_sample

# A normal channel's mean, mean absolute first difference, and mean absolute deviation.
_REFERENCE = define_record("mean", "step", "deviation")
_PARAMETERS = define_record(("reference", _REFERENCE), "gain_rate", "level_rate")
DRIFT_STATE = define_record(
    ("reference", _REFERENCE),  # only for a stream that measures its own, in a warm-up
    *("sample_count", "previous", "has_previous", "fast_gain", "gain", "fast_level", "level"),
    *("gain_wait", "level_wait", "previous_output"),
)
_STATE_WIDTH = get_width(DRIFT_STATE)
# One burst reaches at most two of five parts of a warm-up, so their median is unaffected.
_PART_COUNT = 5
MIN_VERIFIED_WARM_UP = _PART_COUNT * MAX_BURST_LENGTH
WARM_UP_STATE = define_record(
    ("gate", BURST_GATE),
    *((name, float, (_PART_COUNT,)) for name in ("means", "steps", "deviations")),
)

CLIP = 6.0  # the most that one sample counts, in mean steps or mean deviations
CLIPPING_PASSES = 3  # in which a clipped mean converges, whatever an outlier's size
_PASS_DIVISOR = 16  # each of them takes this fraction of a warm-up, and leaves most for the last
_MAX_STEP_ERROR, _MAX_MEAN_ERROR = 0.08, 0.3  # of a reference, in median steps and deviations
_MIN_GAIN = 1e-30  # keeps a stuck channel's gain above zero, which stands for a new stream
_SLOW_RATE = 1 / 4  # of the slow average, relative to the fast one
_WAIT = 4.0  # after a step, in time constants of the fast average
_GAIN_TOLERANCE = 0.25  # relative, between the two averages; beyond it a change is a step
BASE_TIME_CONSTANT = 128  # samples; a faster average is noisier, and gets a wider tolerance
_MAX_LEVEL_DIFFERENCE = 0.75  # the same for the level, in mean deviations
MAX_GAIN_CORRECTION = 1.6  # 4.7 deviations of a 10% wander, and with the lag still under 2
_LARGE_CORRECTION = 1.15  # more than the noise of the slow average explains
MAX_LEVEL_CORRECTION = 3.75  # mean deviations, which is 3 standard deviations of Gaussian noise


@kernel
def compensate_drift(
    parameters: Floats,
    warm_up: int,
    preserves_repeats: bool,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    samples: Floats,
    output: Floats,
) -> None:
    """Fill `output`. `parameters` has a row for each channel, with the fields of _PARAMETERS.

    A state row has a DRIFT_STATE for each channel and then, with a warm-up, a WARM_UP_STATE.
    """
    warm_up_start = _STATE_WIDTH * len(parameters)
    for segment in range(len(rows)):
        row = table[rows[segment]]
        warm_ups = view_records(row[warm_up_start:], WARM_UP_STATE)
        for channel, state in enumerate(view_records(row[:warm_up_start], DRIFT_STATE)):
            fitted = view_records(parameters[channel], _PARAMETERS)[0]
            reference = state.reference if warm_up else fitted.reference
            gain_rate, level_rate = fitted.gain_rate, fitted.level_rate
            max_ratio = 1 + _GAIN_TOLERANCE * math.sqrt(max(gain_rate * BASE_TIME_CONSTANT, 1.0))
            gain, fast_gain, gain_wait = state.gain or 1.0, state.fast_gain or 1.0, state.gain_wait
            level, fast_level, level_wait = state.level, state.fast_level, state.level_wait
            previous, has_previous = state.previous, state.has_previous > 0
            compensated = state.previous_output
            for t in range(offsets[segment], offsets[segment + 1]):
                output[t, channel] = value = samples[t, channel]
                if not math.isfinite(value):
                    has_previous = False
                    continue
                value = clip_sample(value)
                step, centred = abs(value - previous), value - reference.mean
                if state.sample_count < warm_up:
                    verdict, compensated = screen_sample(warm_ups[channel].gate, value), value
                    if verdict == RESTART:
                        state.sample_count = reference.mean = 0.0
                        reference.step = reference.deviation = 0.0
                    if verdict != ACCEPT:
                        has_previous = False
                        continue
                    step = step if has_previous else np.nan
                    _update_part(warm_ups[channel], state.sample_count, warm_up, step, value)
                    _update_reference(state, warm_up, step, centred)
                    if state.sample_count == warm_up >= MIN_VERIFIED_WARM_UP:
                        _verify_reference(reference, warm_ups[channel])
                elif reference.step > 0:
                    if step or not (has_previous and preserves_repeats):
                        is_dropped = gain_wait > 0 and _is_past_bound(gain, fast_gain)
                        compensated = reference.mean + (centred - level) / (
                            1.0 if is_dropped else gain
                        )
                    output[t, channel] = compensated
                    if has_previous:
                        relative_step = min(step / reference.step, CLIP * gain) + _MIN_GAIN
                        fast_gain += gain_rate * (relative_step - fast_gain)
                    is_close = _are_gains_close(fast_gain, gain, max_ratio)
                    is_back = _are_gains_close(fast_gain, 1, max_ratio)
                    is_back &= abs(fast_gain - 1) < abs(gain - 1)
                    gain_wait, speed = _update_wait(gain_wait, gain_rate, is_close, is_back)
                    gain += speed * (fast_gain - gain)
                    if not _are_gains_close(gain, 1, MAX_GAIN_CORRECTION):
                        gain = 1.0

                    limit = CLIP * gain * reference.deviation
                    clipped = min(max(centred, level - limit), level + limit)
                    fast_level += level_rate * (clipped - fast_level)
                    tolerance = limit * (_MAX_LEVEL_DIFFERENCE / CLIP)
                    is_close = abs(fast_level - level) < tolerance
                    is_back = abs(fast_level) < min(tolerance, abs(level))
                    level_wait, speed = _update_wait(level_wait, level_rate, is_close, is_back)
                    level += speed * (fast_level - level)
                    if abs(level) > MAX_LEVEL_CORRECTION * reference.deviation:
                        level = 0.0
                previous, has_previous = value, True
            state.gain, state.fast_gain, state.gain_wait = gain, fast_gain, gain_wait
            state.level, state.fast_level, state.level_wait = level, fast_level, level_wait
            state.previous, state.has_previous = previous, has_previous
            state.previous_output = compensated


@inline
def _are_gains_close(gain: float, other: float, max_ratio: float) -> bool:
    return gain < max_ratio * other and other < max_ratio * gain


@inline
def _is_past_bound(gain: float, fast_gain: float) -> bool:
    """Whether a large correction and a step on top of it exceed the bound together."""
    if gain > 1:
        return gain > _LARGE_CORRECTION and fast_gain > MAX_GAIN_CORRECTION
    return gain * _LARGE_CORRECTION < 1 and fast_gain * MAX_GAIN_CORRECTION < 1


@inline
def _update_wait(wait: float, rate: float, is_close: bool, is_back: bool) -> tuple[float, float]:
    """The remaining wait, and the rate of the slow average.

    During a wait, the slow average still follows a stream that `is_back` at its reference.
    """
    wait = max(wait - rate, 0.0) if is_close else _WAIT
    return wait, (_SLOW_RATE if wait == 0 else 1.0 * is_back) * rate


@inline
def _update_reference(state: Record, warm_up: int, step: float, centred: float) -> None:
    """Short passes precede the long one. Each restarts the averages and clips by those of
    the pass before, so that an outlier leaves no trace."""
    reference, pass_length = state.reference, max(warm_up // _PASS_DIVISOR, 1)
    can_clip = state.sample_count >= pass_length and reference.step != 0
    count = (
        state.sample_count
        - min(state.sample_count // pass_length, CLIPPING_PASSES) * pass_length
        + 1
    )
    state.sample_count += 1
    if can_clip:
        limit, count = CLIP * reference.deviation, count + 1
        step = step if np.isnan(step) else min(step, CLIP * reference.step)
        centred = min(max(centred, -limit), limit)
    reference.mean += centred / count
    if not np.isnan(step):
        reference.step += (step - reference.step) / count
        reference.deviation += (abs(centred) - reference.deviation) / count


@inline
def _update_part(
    parts: Record, sample_count: float, warm_up: int, step: float, value: float
) -> None:
    length = math.ceil(warm_up / _PART_COUNT)
    k, count = int(sample_count // length), sample_count % length + 1
    parts.means[k] = parts.means[k] + (value - parts.means[k]) / count if count > 1 else value
    if count == 1:
        parts.steps[k] = parts.deviations[k] = 0.0
    parts.deviations[k] += (abs(value - parts.means[k]) - parts.deviations[k]) / count
    if not np.isnan(step):
        parts.steps[k] += (step - parts.steps[k]) / count


@inline
def _verify_reference(reference: Record, parts: Record) -> None:
    """Clipping limits a burst's effect, but the compensator would pull the stream toward what is
    left of it. The parts' medians are noisier, so they replace only a reference that is off."""
    mean, step = _find_median(parts.means), _find_median(parts.steps)
    deviation = _find_median(parts.deviations)
    is_off = abs(reference.step - step) > _MAX_STEP_ERROR * step
    is_off |= abs(reference.mean - mean) > _MAX_MEAN_ERROR * deviation
    if is_off and step > 0:
        reference.mean, reference.step, reference.deviation = mean, step, deviation


@inline
def _find_median(values: Floats) -> float:
    """The smallest value that over half of them do not exceed."""
    median = np.inf
    for k in range(_PART_COUNT):
        count = 0
        for other in range(_PART_COUNT):
            count += values[other] <= values[k]
        if count > _PART_COUNT // 2:
            median = min(median, values[k])
    return median
