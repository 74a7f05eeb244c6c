"""How a stream goes on learning each test's limits from its own values.

A value becomes normal one or two periods later, so that a change is not compared with itself, and
stays normal until the epoch after next. While a channel is in alarm its values are held back. An
excursion is then learned only in part, unless one as large came before it or it lasts.
"""

import math

import numpy as np

from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.hints import is_likely, is_unlikely
from streamdet.kernels.jit.records import Record, define_record
from streamdet.kernels.scales.limits import (
    LEVEL,
    LIMITS,
    SAMPLE,
    STATISTICS,
    VARIANCE,
    compute_limits,
    is_shape,
)

LEARNING_STATE = define_record(
    ("limits", LIMITS),
    *((name, STATISTICS) for name in ("held", "latest", "staged", "current", "previous")),
    *("period_end", "epoch_length", "epoch_count"),
    "min_radius",  # grows while a shape's references overflow, so that rare ones can stay
    *("anchor_low", "anchor_high"),  # a range that only reported changes extend
    *("peak", "previous_peak", "first_alarm", "last_alarm"),  # of runs of alarms
)

MIN_ADAPTATION = 128  # samples, so that a burst of error codes never counts as lasting
_ADAPTATION_WINDOWS = 4  # that a test needs besides
_OPENING_LENGTH = 3  # of the first two epochs, in `min_length`: the first has all unchecked values
_EPOCH_GROWTH, _MEMORY = 16, 32  # later ones grow by this factor, up to so many `interval`s
_RADIUS_GROWTH, _RADIUS_DECAY = 1.02, 0.998  # for each replaced reference, and for each period
_MAX_LEARNED_RATIO = 2.0  # of the threshold: how much of a first excursion becomes normal
_MAX_EXTRAPOLATION = 16  # of the normal length to `interval`, up to which that much is learned
_MIN_ANCHORED_WINDOW = 64


@inline
def learn_value(
    test: Record, state: Record, value: float, distance: float, threshold: float, is_held: bool
) -> bool:
    """True if the value may be a reference. `threshold` is zero while the test has none."""
    if not threshold or (distance <= threshold and not is_held):
        has_reference = state.current.count + state.previous.count > 0
        add_value(state.latest, value, distance if has_reference else 0.0)
        return True
    record = min(distance, _MAX_LEARNED_RATIO * threshold) * _estimate_tail_probability(test, state)
    allowed = max(record, state.previous_peak)
    add_value(
        state.held, min(max(value, state.limits.low - allowed), state.limits.high + allowed), record
    )
    return bool(threshold < distance <= state.previous_peak)


@inline
def accept_value(
    test: Record, state: Record, value: float, distance: float, threshold: float
) -> None:
    """Make it normal at once."""
    weight = 1.0 if is_shape(test) else _estimate_tail_probability(test, state)
    add_value(state.held, value, min(distance, _MAX_LEARNED_RATIO * threshold) * weight)
    state.period_end = 0


@inline
def _estimate_tail_probability(test: Record, state: Record) -> float:
    """That an excursion is normal. Far short of `interval`, thresholds allow for the tail already,
    and learning an excursion would extrapolate it again."""
    length = (state.current.count + state.previous.count) * test.hop
    return float(min(_MAX_EXTRAPOLATION * length / test.interval, 1.0))


@inline
def track_alarm(test: Record, state: Record, count: float, distance: float) -> bool:
    """Take a value beyond the threshold. True if such values have lasted long enough."""
    if count - state.last_alarm > max(test.delay, 2 * test.window) or state.peak == 0:
        state.previous_peak, state.peak, state.first_alarm = state.peak, 0.0, count
    state.peak, state.last_alarm = max(state.peak, distance), count
    return bool(count - state.first_alarm > _get_adaptation_time(test, state.first_alarm))


@inline
def _get_adaptation_time(test: Record, age: float) -> float:
    """A young stream knows too little to hold out for longer than its age."""
    return float(max(min(test.adaptation, age), MIN_ADAPTATION) + _ADAPTATION_WINDOWS * test.window)


@inline
def measure_drift(test: Record, state: Record, value: float) -> tuple[float, float]:
    """The value less the nearest in the anchor, and that distance over its threshold.

    The threshold is the anchor's own width, or the test's threshold if that is larger.
    """
    is_anchored = LEVEL <= test.feature <= VARIANCE and test.window >= _MIN_ANCHORED_WINDOW
    if is_likely(not is_anchored):
        return 0.0, 0.0
    low, high, limits = state.anchor_low, state.anchor_high, state.limits
    difference = value - min(max(value, low), high)
    if not (state.epoch_count >= 2 and difference):
        return 0.0, 0.0
    if test.feature == LEVEL:
        return difference, abs(difference) / max(high - low, limits.upper_threshold)
    # Roughness is compared by ratio, since its thresholds follow the present amplitude.
    limit = max(1 + limits.upper_threshold / limits.high, high / low)
    ratio = max(value / high, low / value) / limit
    return difference, 0.0 if np.isnan(ratio) else ratio


@inline
def end_period(test: Record, state: Record, count: float, is_held: bool) -> None:
    """Pass the statistics on. Epochs grow, so a bad opening is soon dropped."""
    state.period_end = count + max(min(count // 8, test.delay), 2 * test.window)
    state.min_radius *= _RADIUS_DECAY
    held, is_overdue = state.held, state.held.count * test.hop > _get_adaptation_time(test, count)
    if held.count and (is_overdue or not is_held):
        _merge_statistics(state.current, held)
        state.anchor_low = min(state.anchor_low, held.low)
        state.anchor_high, held.count = max(state.anchor_high, held.high), 0
    _merge_statistics(state.current, state.staged)
    _move_statistics(state.staged, state.latest)
    length = state.current.count * test.hop
    if length < (state.epoch_length or _OPENING_LENGTH * test.min_length):
        return
    longest = max(_MEMORY * test.interval, _EPOCH_GROWTH * test.min_length)
    state.epoch_length = min(_EPOCH_GROWTH * length, longest) if state.epoch_count else length
    _move_statistics(state.previous, state.current)
    state.epoch_count += 1
    if state.epoch_count == 2:
        state.anchor_low, state.anchor_high = state.previous.low, state.previous.high


@inline
def refresh_limits(test: Record, state: Record, sample_deviation: float, scratch: Record) -> None:
    """`scratch` is a STATISTICS record."""
    scratch.count = 0
    _merge_statistics(scratch, state.previous)
    _merge_statistics(scratch, state.current)
    if scratch.count:
        deviation = math.sqrt(scratch.variance) if test.feature == SAMPLE else sample_deviation
        compute_limits(test, scratch, deviation, state.limits)
        state.min_radius = min(state.min_radius, scratch.high)


@inline
def get_match_radius(state: Record) -> float:
    return float(max(state.limits.radius, state.min_radius))


@inline
def widen_match_radius(state: Record) -> None:
    state.min_radius = _RADIUS_GROWTH * get_match_radius(state)


@inline
def add_value(statistics: Record, value: float, distance: float) -> None:
    _add_group(statistics, 1.0, value, value, distance, value, 0.0)


@inline
def _merge_statistics(target: Record, x: Record) -> None:
    if x.count:
        _add_group(target, x.count, x.low, x.high, x.record, x.mean, x.variance)


@inline
def _add_group(
    target: Record,
    count: float,
    low: float,
    high: float,
    record: float,
    mean: float,
    variance: float,
) -> None:
    if is_unlikely(target.count == 0):
        target.low, target.high, target.record, target.mean, target.variance = (
            low,
            high,
            0.0,
            mean,
            0.0,
        )
    target.low, target.high = min(target.low, low), max(target.high, high)
    target.record, target.count = max(target.record, record), target.count + count
    weight, shift = count / target.count, mean - target.mean
    target.mean += weight * shift
    target.variance += weight * (variance + (1 - weight) * shift**2 - target.variance)


@inline
def _move_statistics(target: Record, source: Record) -> None:
    target.count = 0
    _merge_statistics(target, source)
    source.count = 0
