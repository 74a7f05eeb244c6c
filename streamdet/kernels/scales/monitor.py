"""Run one channel's tests on one sample, and list those that are beyond their thresholds."""

import math
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Singles
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.hints import is_likely, is_unlikely, to_index
from streamdet.kernels.jit.records import Record, Records, view_records
from streamdet.kernels.preprocessing.validity import LONG_GAP
from streamdet.kernels.scales import adaptation, blocks, seasons
from streamdet.kernels.scales.findings import describe_finding
from streamdet.kernels.scales.limits import (
    BAND,
    DETAIL,
    LEVEL,
    SAMPLE,
    SHAPE,
    STATISTICS,
    TEST,
    TIME_OF_WEEK,
    VARIANCE,
    is_seasonal,
    is_shape,
)
from streamdet.kernels.scales.references import age_references, find_nearest, insert_reference
from streamdet.kernels.scales.state import ChannelState, MonitorParameters, Scratch
from streamdet.kernels.sequential.outliers import update_outlier_gate

_MAX_RATIO = 1e6
_MAX_SAMPLE = 1e100  # so that squares stay finite
_OUTLIER_WINDOW = 16  # samples in which a spike rings out
_LARGER_OUTLIER = 4.0  # times the one that closed the gate, to close it anew
_STRONG_RATIO = 2.0  # of the threshold: an alarm that needs no longer window
_MAX_SCALE_RATIO, _MIN_MASKED_WINDOW = 32, 256
_FAMILIES = 0, 0, 1, 2, 3, 3, 0, 0  # by feature: those of one family measure the same thing
_LOSS_ALLOWANCE = 1.5  # ranges by which one missing sample may move a sum, at random


class _Measurement(NamedTuple):
    value: float  # NaN if the feature is undefined
    difference: float  # from the nearest normal value; for a shape, the distance
    threshold: float  # zero while the test has none
    is_covered: bool  # whether a shape needs no reference of its own


@inline
def update_channel(
    parameters: MonitorParameters,
    state: ChannelState,
    value: float,
    position: float,
    scratch: Scratch,
) -> tuple[int, float]:
    """Returns how many findings it has filled, and the highest ratio of a test within its limits.

    `position` is the sample's time in sample intervals, from a midnight, or NaN if unknown.
    """
    header, tests = state.headers[0], view_records(parameters.tests, TEST)
    if is_unlikely(not math.isfinite(value)):
        _skip_sample(state)
        return 0, 0.0
    value = min(max(value, -_MAX_SAMPLE), _MAX_SAMPLE)
    header.sample_count += 1
    first_band, first_seasonal = parameters.spectrum_ends[0], parameters.spectrum_ends[-1]
    block_end, spectrum_end, season_end = 1, first_band, 0
    if is_unlikely(_is_gated(parameters, state, value)):
        _skip_sample(state)
    else:
        if len(state.spectra) and header.input.gap_length == 0 and state.levels[0].block_count:
            difference = value - header.input.previous
            depth = blocks.add_difference(
                state.frames[0], state.spectra, difference, scratch.values
            )
            spectrum_end = parameters.spectrum_ends[depth]
        depth = blocks.add_sample(header.input, state.levels, value)
        block_end = parameters.block_ends[to_index(depth)]
        _measure_shapes(state.levels, min(depth, parameters.shape_level_count), scratch.shapes)
        if len(state.seasons) and not np.isnan(position):
            slot = math.floor((position + 0.5) / parameters.samples_per_slot)
            is_last = (position + 1.5) / parameters.samples_per_slot >= slot + 1
            seasonal = header.input.roughness if parameters.is_waveform else value
            season_end = len(tests) * seasons.add_slot_value(
                state.seasons[0], slot, is_last, seasonal
            )
    finding_count, highest, k = 0, 0.0, 0
    end = season_end or (spectrum_end if spectrum_end > first_band else block_end)
    while k < end:
        ratio = _run_test(parameters, state, tests, to_index(k), value, scratch, finding_count)
        if is_unlikely(ratio > 0):
            finding_count += ratio > 1
            highest = max(highest, ratio) if ratio <= 1 else highest
        k += 1
        if is_unlikely(end > block_end):  # skip the tests that have no new value
            k = first_band if k == block_end else k
            k = first_seasonal if k == spectrum_end else k
    if season_end and header.sample_count <= parameters.learning_length:
        slot = int(state.seasons[0].slot)
        state.profile[slot % len(state.profile)] = state.seasons[0].recent[
            slot % seasons.MAX_WINDOW_SLOTS
        ]
    return finding_count, highest


@inline
def _measure_shapes(levels: Records, level_count: int, shapes: Records) -> None:
    """All before any test, so that the processor runs other tests while it takes their roots."""
    for depth in range(level_count):
        shape, detail = shapes[2 * depth], shapes[2 * depth + 1]
        shape.norm = blocks.measure_shape(levels[depth], SHAPE, shape.point)
        detail.norm = blocks.measure_shape(levels[depth], DETAIL, detail.point)


@inline
def _skip_sample(state: ChannelState) -> None:
    blocks.skip_sample(state.headers[0].input)
    for frame in state.frames:
        frame.sample_count = 0


@inline
def _get_limits(state: ChannelState, k: int) -> Record:
    return state.learning[k].limits if len(state.learning) else state.fitted_limits[k]


@inline
def _is_gated(parameters: MonitorParameters, state: ChannelState, value: float) -> bool:
    """Whether the sample is part of an isolated spike that is too small for an alarm."""
    normal, header = _get_limits(state, 0), state.headers[0]
    distance, is_outlier = max(value - normal.high, normal.low - value), False
    if is_unlikely(distance > 0) and normal.upper_threshold:
        is_outlier = distance > normal.radius or parameters.rejects_outliers
        if distance > normal.upper_threshold * parameters.sensitivity:
            is_outlier = parameters.rejects_outliers
    if is_unlikely(is_outlier or header.gate != 0):
        if is_outlier and (header.gate == 0 or distance > _LARGER_OUTLIER * header.gate_distance):
            header.gate, header.gate_distance = 0.0, distance  # a chance outlier exposes no spike
        header.gate = update_outlier_gate(header.gate, is_outlier, _OUTLIER_WINDOW)
    return bool(header.gate > 0)


@inline
def _run_test(
    parameters: MonitorParameters,
    state: ChannelState,
    tests: Records,
    k: int,
    sample: float,
    scratch: Scratch,
    finding_count: int,
) -> float:
    """Returns the distance from normal over its threshold. Above 1, it fills the next finding."""
    test, count = tests[k], state.headers[0].sample_count
    is_learning = count <= parameters.learning_length
    if is_unlikely(not (is_learning or _get_limits(state, k).upper_threshold)):
        return 0.0
    measurement = _measure_test(parameters, state, test, k, sample, scratch.shapes)
    value, difference, threshold, _ = measurement
    is_done = difference == 0 and (not is_learning or _learn_normal(state, test, k, measurement))
    if is_likely(is_done):
        state.tests[k].is_holding = False
        return 0.0
    if np.isnan(difference):
        return 0.0
    ratio, is_adapted = abs(difference) / threshold if difference and threshold else 0.0, False
    if test.feature == SAMPLE and parameters.rejects_outliers:
        ratio = min(ratio, 1.0)
    is_masked = state.tests[k].masked_count > max(count - test.window, 0)
    if is_learning and (threshold or not is_masked):
        references = state.references[_locate_references(parameters, test)]
        ratio, difference, is_adapted = _learn(
            state, test, k, measurement, ratio, scratch, references
        )
    state.tests[k].is_holding = ratio > 1 and (state.tests[k].is_holding or not is_masked)
    if ratio <= 1:
        return ratio
    if state.tests[k].is_holding:
        header = state.headers[0]
        header.alarm_end = max(header.alarm_end, count + max(test.delay / 2, 2 * test.hop))
    if not is_masked:
        _mask_coarser_tests(state, tests, test, ratio > _STRONG_RATIO)
    finding = scratch.findings[finding_count]
    describe_finding(
        parameters, test, _get_limits(state, k), _get_limits(state, 0), value, difference, finding
    )
    finding.ratio, finding.is_holding = min(ratio, _MAX_RATIO), state.tests[k].is_holding
    finding.is_adapted = is_adapted
    return ratio


@inline
def _measure_test(
    parameters: MonitorParameters,
    state: ChannelState,
    test: Record,
    k: int,
    sample: float,
    shapes: Records,
) -> _Measurement:
    normal, difference, is_covered = _get_limits(state, k), np.nan, True
    if is_shape(test):
        shape = shapes[to_index(test.output)]
        value = shape.norm
        if is_likely(not np.isnan(value)):
            is_learning = state.headers[0].sample_count <= parameters.learning_length
            radius = normal.upper_threshold * parameters.sensitivity
            radius = adaptation.get_match_radius(state.learning[k]) if is_learning else radius
            references = state.references[_locate_references(parameters, test)]
            difference, is_covered = find_nearest(references, shape.point, radius, is_learning)
            if is_unlikely(difference > 0) and not is_learning:  # less what a heavy tail explains
                difference = max(difference - min(max(value - normal.low, 0.0), normal.radius), 0.0)
    elif is_unlikely(is_seasonal(test)):
        value, difference = _measure_season(parameters, state, test)
    else:
        if test.feature == SAMPLE:
            value = sample
        elif is_unlikely(test.feature == BAND):
            value = state.spectra[int(test.level)].bands[int(test.output)]
        else:
            value = blocks.measure_window(state.levels[to_index(test.level)], test.feature)
        difference = value - min(max(value, normal.low), normal.high)
    threshold = normal.upper_threshold * parameters.sensitivity
    if is_unlikely(difference != 0):
        threshold = threshold if difference > 0 else normal.lower_threshold * parameters.sensitivity
        if threshold and test.feature == LEVEL:
            threshold += _allow_for_loss(state, test)
        if threshold and test.feature == VARIANCE:  # fewer pairs make it noisier
            missing = blocks.average_window(state.levels[int(test.level)].missing) / test.hop
            threshold += (normal.high - normal.low) * min(2 * missing, 1)
    return _Measurement(value, difference, threshold, is_covered)


@inline
def _measure_season(
    parameters: MonitorParameters, state: ChannelState, test: Record
) -> tuple[float, float]:
    """The window's mean, and its difference from the nearest in other periods."""
    season, width = state.seasons[0], int(test.output)
    value = seasons.average_slots(season.recent, int(season.slot), width)
    if season.run < width or np.isnan(value):
        return np.nan, np.nan
    period = parameters.slots_per_day * (7 if test.feature == TIME_OF_WEEK else 1)
    is_own = len(state.learning) > 0
    tolerance = seasons.LEARNING_TOLERANCE if is_own else seasons.FIXED_TOLERANCE
    return value, seasons.find_seasonal_difference(
        state.profile, value, int(season.slot), width, period, is_own, tolerance
    )


@inline
def _locate_references(parameters: MonitorParameters, test: Record) -> slice:
    """The test's part of a channel's references. It is empty unless the test is of a shape."""
    size = to_index(parameters.set_size) * is_shape(test)
    first = to_index(int(test.output) * size)
    return slice(first, first + size)


@inline
def _learn_normal(state: ChannelState, test: Record, k: int, measurement: _Measurement) -> bool:
    """The usual case of `_learn`: a value with no difference. False if it needs all of `_learn`."""
    header, learning = state.headers[0], state.learning[k]
    value, _, threshold, _ = measurement
    if is_unlikely(threshold == 0) or is_unlikely(header.sample_count >= learning.period_end):
        return False
    if is_unlikely(_is_adapting(header, test)):
        return False
    if is_unlikely(adaptation.measure_drift(test, learning, value)[1] > 1):
        return False
    distance = adaptation.get_match_radius(learning) if is_shape(test) else 0.0
    is_held = header.sample_count <= header.alarm_end or header.gate > 0
    adaptation.learn_value(test, learning, value, distance, threshold, is_held)
    return True


@inline
def _is_adapting(header: Record, test: Record) -> bool:
    """When one test has taken a change for normal, the others learn it as their windows fill."""
    return bool(header.adapted_count > max(header.sample_count - 2 * test.window, 0))


@inline
def _learn(
    state: ChannelState,
    test: Record,
    k: int,
    measurement: _Measurement,
    ratio: float,
    scratch: Scratch,
    references: Singles,
) -> tuple[float, float, bool]:
    """Returns the ratio and the difference to report, and whether they have just become normal."""
    header, learning = state.headers[0], state.learning[k]
    value, difference, threshold, is_covered = measurement
    count, distance, is_adapted = header.sample_count, abs(difference), False
    is_adapting = _is_adapting(header, test)
    if is_adapting:
        ratio = 0.0
    elif ratio > 1:
        is_adapted = adaptation.track_alarm(test, learning, count, distance)
    else:
        drift, drift_ratio = adaptation.measure_drift(test, learning, value)
        if drift_ratio > 1 and count > header.alarm_end:
            ratio, difference, is_adapted = drift_ratio, drift, True
    header.adapted_count = count if is_adapted else header.adapted_count
    if is_shape(test):  # a match ends the search, so its distance is only known to be no more
        distance = max(distance, adaptation.get_match_radius(learning))
    is_accepted = is_adapted or is_adapting
    is_held = count <= header.alarm_end or header.gate > 0 or ratio > 1
    if is_accepted:
        adaptation.accept_value(test, learning, value, distance, threshold)
    is_normal = is_accepted or adaptation.learn_value(
        test, learning, value, distance, threshold, is_held
    )
    if is_normal and not is_covered:
        point = scratch.shapes[int(test.output)].point
        if insert_reference(references, point):
            adaptation.widen_match_radius(learning)
    if count >= learning.period_end:
        adaptation.end_period(test, learning, count, is_held and not is_accepted)
        age_references(references)
        merged = view_records(scratch.values, STATISTICS)[0]
        adaptation.refresh_limits(test, learning, _get_limits(state, 0).deviation, merged)
    return ratio, difference, is_adapted


@inline
def _allow_for_loss(state: ChannelState, test: Record) -> float:
    """The error in a mean that missing samples can cause, such as in that of whole cycles."""
    missing = blocks.BRANCHING * blocks.average_window(state.levels[int(test.level)].missing)
    error = math.sqrt(min(missing, test.window, LONG_GAP)) / test.window
    return float(_LOSS_ALLOWANCE * _get_sample_range(state) * error)


@inline
def _get_sample_range(state: ChannelState) -> float:
    return float(_get_limits(state, 0).high - _get_limits(state, 0).low)


@inline
def _mask_coarser_tests(state: ChannelState, tests: Records, test: Record, is_strong: bool) -> None:
    """An alarm explains those of longer windows that include it, which would outlast the change.

    A weak alarm, or one of another feature, explains only much longer ones.
    """
    much_longer = max(_MAX_SCALE_RATIO * test.window, _MIN_MASKED_WINDOW)
    for k, other in enumerate(tests):
        is_related = _FAMILIES[int(other.feature)] == _FAMILIES[int(test.feature)]
        longest = 2 * test.window if is_strong and is_related else much_longer
        if other.window > longest and (is_strong or is_related):
            state.tests[k].masked_count = state.headers[0].sample_count
