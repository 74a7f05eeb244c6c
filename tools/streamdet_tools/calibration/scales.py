"""Design a scale monitor, and fit its references and thresholds to normal recordings.

Every sample is a reference, and is also tested against the other folds' references.
"""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from streamdet.arrays import Floats, Singles
from streamdet.detection import scales
from streamdet.detection.detector import Detector
from streamdet.detection.rules.brief import split_targets
from streamdet.detection.rules.likelihood_ratio import CLIP
from streamdet.detection.scales import ScaleDesign, ScaleMonitor
from streamdet.detection.self_starting import design_monitor, get_default_interval
from streamdet.kernels.jit.records import get_width
from streamdet.kernels.scales import blocks, fitting, limits
from streamdet.kernels.scales.references import ACTIVE, GROUP_SIZE
from streamdet_tools.calibration import seasons
from streamdet_tools.labelling import Labels, parse_labels, split_labelled

_MAX_HOLD_WITH_RULE = 32  # since the rule's own recovery test bridges pauses
_WAVEFORM_HOLD = 256  # samples, in which the spectrum can be measured again
_FOLD_COUNT, _GROUPS_PER_FOLD, _MAX_CANDIDATES = 4, 24, 6000
_MAX_TOTAL_GROUPS = 256  # over all channels, for each fold and shape
_PEAK_COUNT, _MAX_TAIL_EXPONENT = 16, 1 / 3  # that of Student's t with 3 degrees of freedom
_HEAVY_TAIL_EXPONENTS = 0.1, 0.15  # below these, the record allows for the tail
_PHASE_COUNT = 4  # alignments of the blocks, since a stream may begin anywhere
_MAX_EVENTS_PER_WINDOW, _MIN_EVENT_LENGTH = 8, 16  # beside brief targets
_SPARE_FACTOR = 1.25  # since the first blocks of a recording give no value
_GROSS_MARGIN = 4  # times the usual margins: about 3 times the highest normal amplitude
_MIN_DAYS = 3  # of dated recordings, for seasonal tests


def add_scale_monitor(
    detector: Detector,
    recordings: Sequence[Floats],
    min_duration: int | None,
    start_times: Sequence[float | None] = (),
) -> Detector:
    """`recordings` are normal, and have been through the detector's front end.

    `start_times` has the Unix time of each, or None. With a warm-up neither is used.
    """
    if detector.threshold <= 0:
        return detector
    _, back_end = detector.split_front_end()
    normal, channels = list(map(back_end.pipeline.apply, recordings)), detector.background.scored
    length = back_end.warm_up or _count_valid_samples(normal)
    design = _design_beside_rule(detector, length)
    if back_end.warm_up:  # a fleet's state must stay small
        design = replace(design, learns=True, shape_level_count=0, spectrum_count=0)
        return detector.replace(min_duration=min_duration, scales=ScaleMonitor(design, channels))
    group_count = min(
        _GROUPS_PER_FOLD,
        _MAX_TOTAL_GROUPS // len(channels),
        math.ceil(length / (_FOLD_COUNT * GROUP_SIZE)),
    )
    design = replace(design, group_count=_FOLD_COUNT * max(group_count, 1))
    is_dated = design.rate and start_times and None not in start_times and not design.is_waveform
    if is_dated and length >= _MIN_DAYS * max(scales.SECONDS_PER_DAY * (design.rate or 0), 1):
        design = replace(design, day_count=scales.MAX_DAYS)
    fitted = [_fit_channel(design, [x[:, k] for x in normal], start_times) for k in channels]
    monitor = ScaleMonitor(design, channels, *zip(*fitted, strict=True))
    return detector.replace(min_duration=min_duration, scales=monitor)


def add_lasting_change_monitor(
    detector: Detector, recordings: list[Floats], labels: Labels | None
) -> Detector:
    """For a detector with brief targets: gross changes of level and variance, at one time scale.

    `recordings` are its input. Their brief events count as normal, since they are no such change.
    """
    (front_end, back_end), (_, brief) = detector.split_front_end(), split_targets(detector.targets)
    intervals = parse_labels(recordings, labels or ())
    intervals = [[label for label in own if label[2] not in brief] for own in intervals]
    normal = list(map(back_end.pipeline.apply, split_labelled(recordings, intervals, front_end)[0]))
    # The longest time scale within this many events, but one that the data give thresholds for.
    longest = _MAX_EVENTS_PER_WINDOW * max(_MIN_EVENT_LENGTH, *(x.window for x in brief.values()))
    length = min(_count_valid_samples(normal) / _SPARE_FACTOR, longest * scales.MIN_WINDOWS)
    design = ScaleDesign(
        level_count=_count_levels(length),
        interval=_get_channel_interval(detector),
        rejects_outliers=True,
    )
    channels = detector.background.scored
    fitted = [_fit_channel(design, [x[:, k] for x in normal], (), _GROSS_MARGIN) for k in channels]
    monitor = ScaleMonitor(design, channels, *zip(*fitted, strict=True))
    records = monitor.limits.view(limits.LIMITS)[..., 0]
    windows = monitor.tests["window"]  # the test of single samples stays, to reject outliers
    records["upper_threshold"][:, (windows > 1) & (windows < windows.max())] = 0
    return detector.replace(scales=monitor if records["upper_threshold"][:, 1:].any() else None)


def _count_valid_samples(recordings: Sequence[Floats]) -> int:
    return sum(int(np.isfinite(x).any(1).sum()) for x in recordings)


def _count_levels(length: float) -> int:
    """The levels that `length` normal samples can give thresholds for."""
    window = max(length / scales.MIN_WINDOWS, blocks.BRANCHING)
    return min(int(math.log(window, blocks.BRANCHING)), scales.MAX_LEVELS)


def _get_channel_interval(detector: Detector) -> float:
    """The false-alarm interval at the models' rate, of one of the channels that share it."""
    interval = detector.record.get("false_alarm_every") or get_default_interval(detector.rate)
    return float(interval * len(detector.background.scored) / detector.decimation)


def _design_beside_rule(detector: Detector, length: int) -> ScaleDesign:
    rate = detector.rate and detector.rate / detector.decimation
    design = design_monitor(rate, _get_channel_interval(detector), _count_levels(length))
    min_hold = min(design.min_hold, _MAX_HOLD_WITH_RULE)
    design = replace(design, threshold=float(detector.threshold), min_hold=min_hold)
    if not detector.targets and (design.is_waveform or rate is None):
        design = replace(design, rule_hold=_WAVEFORM_HOLD)
    if not (detector.targets or detector.background.learning_samples):
        return design
    # Outliers start nothing, and the rule has the time that it needs to name a target.
    outlier_window = detector.decision_rule.tracker.parameters.outlier_window
    delay = 2 * (outlier_window + math.ceil(detector.threshold / CLIP))
    return replace(design, rejects_outliers=True, start_delay=max(delay, design.start_delay))


def _fit_channel(
    design: ScaleDesign,
    series: list[Floats],
    start_times: Sequence[float | None],
    margin_factor: float = 1.0,
) -> tuple[Floats, Singles, Floats]:
    """One channel's limits, references and seasonal profile."""
    tests = design.list_tests()
    tests["margin"] *= margin_factor
    statistics = np.zeros((len(tests), get_width(limits.STATISTICS)))
    references = np.zeros(
        (2 * design.shape_level_count, design.group_count, blocks.SHAPE_LENGTH + 1, GROUP_SIZE),
        np.float32,
    )
    # Separate recordings join as a stream's bursts do.
    samples = np.concatenate([part for x in series for part in (x, [np.nan])])
    slot_means = seasons.average_slots(design, series, start_times)
    profile = seasons.build_profile(design, slot_means)
    tails = {}
    for number, (test, row) in enumerate(zip(tests, statistics, strict=True)):
        if test["feature"] >= limits.TIME_OF_DAY:
            values, record = seasons.cross_validate(design, test, profile, slot_means)
            count: float = len(values)
        else:
            is_shape = test["feature"] in (limits.SHAPE, limits.DETAIL)
            values, points, phase_count = _extract_values(samples, test, is_shape)
            if (count := len(values) // phase_count) * test["hop"] < test["min_length"]:
                continue
            if is_shape:
                record = _select_references(points, references[int(test["output"])])
                tails[number] = _extrapolate_norms(values, test["interval"] / (count * test["hop"]))
            else:
                record = _cross_validate_range(values)
                count /= _estimate_correlation_time(values, int(test["window"] // test["hop"]))
        if count:
            row[:] = count, values.min(), values.max(), record, values.mean(), values.var()
    fitted = np.zeros((len(tests), get_width(limits.LIMITS)))
    limits.fit_limits(tests.view(float).reshape(len(tests), -1), statistics, fitted)
    named = fitted.view(limits.LIMITS)[:, 0]
    for number, tail in tails.items():
        named["low"][number], named["radius"][number] = tail
    return fitted, references, profile


def _extract_values(samples: Floats, test: np.void, is_shape: bool) -> tuple[Floats, Floats, int]:
    """A test's values and shapes in order of time, and the number of alignments that they cover."""
    hop, fields = int(test["hop"]), np.array(test.item())
    phases, parts = range(0, hop, max(hop // _PHASE_COUNT, 1)), []
    phases = phases if is_shape else phases[:1]
    for phase in phases:
        values = np.empty(len(samples) // hop + 1)
        points = np.empty((len(values) * is_shape, blocks.SHAPE_LENGTH))
        memory = np.zeros(fitting.get_memory_size(int(test["level"])))
        count = fitting.extract_values(samples[phase:], fields, memory, values, points)
        parts.append((np.arange(count) / max(count, 1), values[:count], points[:count]))
    positions, values, points = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(positions, kind="stable") if len(phases) > 1 else slice(None)
    return values[order], points[order], len(phases)


def _extrapolate_norms(norms: Floats, factor: float) -> tuple[float, float]:
    """A usual peak of a shape's norm, and by how much `factor` times the data may exceed it.

    The peaks are given a power-law tail. Those of a waveform that repeats are nearly equal.
    """
    peaks = [x.max() for x in np.array_split(norms, min(_PEAK_COUNT, len(norms)))]
    if not (usual := float(np.median(peaks))):
        return 0.0, 0.0
    exponent = math.log(max(peaks) / usual) / math.log(len(peaks) / math.log(2))
    excess = max(peaks) * max(factor, 1) ** min(exponent, _MAX_TAIL_EXPONENT) - usual
    return usual, excess * float(np.interp(exponent, _HEAVY_TAIL_EXPONENTS, (0, 1)))


def _estimate_correlation_time(values: Floats, lag: int) -> float:
    """How many windows count as one. A channel that wanders has shown little of its range."""
    variance = values.var()
    half_squares = np.mean((values[lag:] - values[:-lag]) ** 2) / 2
    return float(np.clip(2 * variance / half_squares - 1, 1, len(values))) if half_squares else 1.0


def _cross_validate_range(values: Floats) -> float:
    """The most by which one fold leaves the range of the others."""
    folds = np.array_split(values, _FOLD_COUNT)
    lows, highs = np.sort([x.min() for x in folds]), np.sort([x.max() for x in folds])
    return float(max(lows[1] - lows[0], highs[-1] - highs[-2]))


def _select_references(points: Floats, references: NDArray[np.float32]) -> float:
    """Fill `references`, and return the largest distance from a fold to the others' references."""
    folds, scale = np.array_split(points, _FOLD_COUNT), np.abs(points).max() or 1.0
    # The folds' groups alternate, so that the first groups cover all of them coarsely.
    for number, fold in enumerate(folds):
        own = references[number::_FOLD_COUNT]
        candidates = fold[:: -(-len(fold) // _MAX_CANDIDATES)]
        selected = np.zeros(len(own) * GROUP_SIZE, np.int64)
        fitting.select_farthest_points(
            np.ascontiguousarray((candidates / scale).T, np.float32), selected
        )
        own[:, :-1] = candidates[selected].clip(-1e37, 1e37).reshape(len(own), GROUP_SIZE, -1).mT
        own[:, -1] = ACTIVE
    record = 0.0
    for number, fold in enumerate(folds):
        others = np.delete(references, np.s_[number::_FOLD_COUNT], 0).ravel()
        record = fitting.find_largest_distance(others, fold, max(record, 1e-6 * scale))
    return record
