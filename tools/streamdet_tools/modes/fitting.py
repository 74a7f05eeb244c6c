"""Fit one operating mode to a recorded change.

A steady change is a box around its windows' features, at the shortest window that tells it clearly
from the usual state. A transient one is an excursion of one feature, with a limit on its duration.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from scipy.signal import lfilter

from streamdet.arrays import Bools, Floats
from streamdet.detection.modes import Mode, ModeDesign
from streamdet.kernels.modes.matching import BIAS_RATE, BLOCK_HIGH, BLOCK_LOW, MAX_BIAS
from streamdet.kernels.modes.windows import (
    BLOCK_COUNT,
    DEVIATION,
    HISTORY_LENGTH,
    LEVEL,
    ROUGHNESS,
    SPECTRUM,
)
from streamdet_tools.modes.features import (
    Spread,
    collect_features,
    compute_quantile,
    create_open_box,
    create_open_envelope,
    extract_features,
    find_origins,
    fit_envelope,
    measure_spread,
)

type Role = Literal["accepted", "named"]

MIN_WINDOW, _MAX_WINDOW = 8, 4096
_MIN_WINDOW_COUNT = 2  # in a steady change, so that its spread can be measured
_PREFERRED_WINDOW_COUNT, _WAVEFORM_WINDOW, _READINGS_WINDOW = 8, 256, 16
_BLIND_WINDOW_FACTOR = 4  # with no usual state to compare, a longer window makes a box tighter
# Not every window need match, since a mode outlasts a match by its settling time.
_BOX_DEVIATIONS, _CENTRE_ERRORS, _INLIER_DEVIATIONS, _BIAS_DEVIATIONS = 2.5, 3.0, 5.0, 5.0
# A state never recurs exactly. These are fractions of the deviation of its samples, of the root of
# its amplitude, of its relative variogram, and of its distance from the usual state.
_LEVEL_MARGIN, _GAIN_MARGIN, _SPECTRUM_MARGIN, _DISTANCE_MARGIN = 0.1, 0.03, 0.02, 0.1
# Distances of the usual state from a box's centre, in its half-widths. At the first, a state half
# way between the two is well outside the box.
CLEAR_SEPARATION, MIN_SEPARATION = 3.5, 1.2
_TAIL = 0.02  # of the windows of a state, which its range leaves out
_MIN_TRANSITION_WINDOWS, _MIN_TRANSITION_BLOCKS, _MIN_BOUNDED_BLOCK = 2, 2, 8
TRANSITION_FACTOR, _DURATION_FACTOR = 1.5, 2  # by which a recurrence may take longer
_MIN_PLATEAU_RATIO = 0.6  # of a low quantile of an excursion to a high one
_PLATEAU_WINDOW_COUNT = 16
_PLATEAU_NOISE = 3.0  # median second differences by which those may differ anyway
# A box that a short recording leaves loose also bounds each feature's average. That lags.
_MAX_AVERAGED_SEPARATION, _MAX_AVERAGED_WINDOW, _AVERAGE_LAG = 2.5, 128, 1.5 / BIAS_RATE
_MIN_PEAK_DEVIATIONS = 3.0  # beyond the usual range


class Change(NamedTuple):
    samples: Floats
    """From its onset to its end."""
    usual: list[Floats]
    """Samples of the usual state. It is empty if that is unknown."""
    is_waveform: bool
    has_ended: bool = False
    """Whether the recording goes on after it, so that a recurrence may be as short."""


class Fit(NamedTuple):
    mode: Mode
    separation: float
    """How far nearly all usual windows are from the mode; infinite if there are none."""
    overlap: float = 0.0
    """The fraction of the usual windows that match the mode."""


def fit_mode(change: Change, role: Role, name: str) -> Fit | None:
    """The mode that is best told from the usual state. None if the change is too short for any."""
    best = None
    for window in _iterate_windows(change):
        fit = _fit_steady(change, window, role, name)
        best = fit if best is None or fit.separation > best.separation else best
        if fit.separation >= CLEAR_SEPARATION:
            break
    if best and best.separation >= CLEAR_SEPARATION:
        return best
    return _fit_transient(change, role, name, needs_peak=best is not None) or best


def get_preferred_window(is_waveform: bool) -> int:
    return _WAVEFORM_WINDOW if is_waveform else _READINGS_WINDOW


def _iterate_windows(change: Change) -> Iterator[int]:
    length = int(np.isfinite(change.samples).any(1).sum())
    window = get_preferred_window(change.is_waveform)
    window = window if change.usual else max(window, _BLIND_WINDOW_FACTOR * _READINGS_WINDOW)
    while window > max(length // _PREFERRED_WINDOW_COUNT, MIN_WINDOW):
        window //= 2
    while window <= min(length // _MIN_WINDOW_COUNT, _MAX_WINDOW):
        has_usual = not change.usual or max(map(len, change.usual)) >= window
        if has_usual and len(collect_features([change.samples], window)):
            yield window
        window *= 2


def _fit_steady(change: Change, window: int, role: Role, name: str) -> Fit:
    features = collect_features([change.samples], window)
    spread = measure_spread(features)
    # Windows overlap and may be few, so shorter ones give a second estimate of the deviation.
    shorter = measure_spread(collect_features([change.samples], max(window // 4, BLOCK_COUNT)))
    deviation = np.fmax(spread.deviation, shorter.deviation / 2)
    margin = get_min_margins(spread)
    is_inlier = (
        measure_distances(features, spread.centre, _INLIER_DEVIATIONS * deviation + margin) <= 1
    )
    low, high = (compute_quantile(features[is_inlier], q) for q in (_TAIL, 1 - _TAIL))
    error = _CENTRE_ERRORS / math.sqrt(len(change.samples) / window)
    half_width = np.fmax((_BOX_DEVIATIONS + error) * deviation, (high - low) / 2)
    half_width += margin
    bias = _bound_bias(features[is_inlier] - spread.centre, deviation, error) + margin
    separation, overlap = np.inf, 0.0
    if change.usual and len(usual := collect_features(change.usual, window)):
        distance = np.abs(compute_quantile(usual, 0.5) - spread.centre)
        half_width += (margin := _DISTANCE_MARGIN * np.nan_to_num(distance))
        bias += margin
        distances = measure_distances(usual, spread.centre, half_width)
        separation = float(compute_quantile(distances, _TAIL))
        overlap = float((distances <= 1).mean())
    is_averaged = separation < _MAX_AVERAGED_SEPARATION and window <= _MAX_AVERAGED_WINDOW
    if change.has_ended:  # a recurrence must be recognised before it ends
        is_averaged &= len(change.samples) > _AVERAGE_LAG * window / BLOCK_COUNT + window
    bias = bias if is_averaged else np.full_like(bias, np.inf)
    box = _build_box(spread.centre - half_width, spread.centre + half_width, bias / half_width)
    is_matching = match_box(extract_features(change.samples, window), box)
    _bound_blocks(box, change.samples, is_matching, window)
    mode = _build_mode(change, box, is_matching, window, role, name, separation)
    return Fit(mode, separation, overlap)


def _bound_bias(residuals: Floats, deviation: Floats, error: float) -> Floats:
    """How far a feature's moving average may be off the centre, whose own error is `error`."""
    averages = lfilter([BIAS_RATE], [1, BIAS_RATE - 1], np.nan_to_num(residuals), axis=0)
    noise = _BIAS_DEVIATIONS * math.sqrt(BLOCK_COUNT * BIAS_RATE / 2)
    largest = TRANSITION_FACTOR * np.abs(averages).max(0, initial=0)
    return np.asarray(np.fmax(math.hypot(noise, error) * deviation, largest))


def _bound_blocks(box: Floats, samples: Floats, is_matching: Bools, window: int) -> None:
    """Fill in the range of a single block's features. Short blocks are left unbounded."""
    if (hop := window // BLOCK_COUNT) < _MIN_BOUNDED_BLOCK:
        return
    blocks = extract_features(samples, hop)[::BLOCK_COUNT][1 : len(is_matching) + 1]
    spread = measure_spread(blocks[is_matching])
    margin = _BOX_DEVIATIONS * spread.deviation + (box[..., 1] - box[..., 0]) / 2
    box[..., BLOCK_LOW] = np.nan_to_num(spread.low - margin, nan=-np.inf, neginf=-np.inf)
    box[..., BLOCK_HIGH] = np.nan_to_num(spread.high + margin, nan=np.inf, posinf=np.inf)


def _build_box(low: Floats, high: Floats, max_bias: Floats) -> Floats:
    """It is open where a limit is NaN."""
    box = np.stack([low, high, max_bias, *np.full((2, *low.shape), np.nan)], -1)
    return np.where(np.isnan(box), create_open_box(len(box)), box)


def get_min_margins(spread: Spread) -> Floats:
    margins = np.full_like(spread.centre, _SPECTRUM_MARGIN)
    margins[:, DEVIATION:SPECTRUM] = _GAIN_MARGIN * spread.centre[:, DEVIATION:SPECTRUM]
    margins[:, LEVEL] = _LEVEL_MARGIN * spread.centre[:, DEVIATION] ** 2
    rounding = 1e-9 * np.abs(spread.centre[:, LEVEL]) + 1e-300
    margins[:, LEVEL] += rounding
    margins[:, DEVIATION:SPECTRUM] += np.sqrt(rounding)[:, None]
    return margins


def measure_distances(features: Floats, centre: Floats, half_width: Floats) -> Floats:
    """Each window's largest distance from `centre`, in half-widths."""
    return np.asarray(np.nan_to_num(np.abs(features - centre) / half_width).max((1, 2)))


def match_box(features: Floats, box: Floats) -> Bools:
    is_outside = (features < box[..., 0]) | (features > box[..., 1])
    return np.asarray(~is_outside.any((1, 2)) & np.isfinite(features[..., LEVEL]).any(1))


def _fit_transient(change: Change, role: Role, name: str, needs_peak: bool) -> Fit | None:
    """None if no feature clearly leaves its usual range or, with `needs_peak`, if it levels off."""
    best, best_height, window = None, _MIN_PEAK_DEVIATIONS, BLOCK_COUNT
    while change.usual and window <= min(len(change.samples), _MAX_WINDOW):
        usual, own = (collect_features(x, window) for x in (change.usual, [change.samples]))
        if len(usual) < BLOCK_COUNT * (_MIN_WINDOW_COUNT + 1) or not len(own):
            break
        normal, spread = measure_spread(usual), measure_spread(own)
        unit = normal.deviation + get_min_margins(normal)
        heights = np.nan_to_num([normal.low - spread.low, spread.high - normal.high] / unit)
        heights[..., ROUGHNESS + 1 :] = 0  # a relative variogram is too noisy for a single peak
        # A longer window defers other starts for longer, so it must be clearly better.
        if heights.max() > best_height:
            best, best_height = (window, normal, own, unit, heights), 2 * heights.max()
        window *= 2
    if best is None:
        return None
    window, normal, own, unit, heights = best
    spread = measure_spread(own)
    is_up, channel, feature = np.unravel_index(heights.argmax(), heights.shape)
    if needs_peak and _is_plateau(change, normal.centre, (channel, feature)):
        return None
    # A recurrence may exceed the recorded peak by half of that peak's height.
    excess = np.fmax(np.fmax(normal.low - spread.low, spread.high - normal.high), 0)
    margin = excess / 2 + _INLIER_DEVIATIONS * unit
    margin[:, SPECTRUM:] = np.nan
    low, high = np.fmin(normal.low, spread.low), np.fmax(normal.high, spread.high)
    box = _build_box(low - margin, high + margin, np.full_like(low, np.inf))
    offset = max(excess[channel, feature] / 3, _MIN_PEAK_DEVIATIONS / 2 * unit[channel, feature])
    edge = (
        normal.high[channel, feature] + offset if is_up else normal.low[channel, feature] - offset
    )
    box[channel, feature, 1 - is_up] = edge
    is_matching = match_box(extract_features(change.samples, window), box)
    duration = _DURATION_FACTOR * (int(is_matching.sum()) * window // BLOCK_COUNT + window)
    mode = _build_mode(change, box, is_matching, window, role, name, MIN_SEPARATION, duration)
    return Fit(mode, MIN_SEPARATION)


def _is_plateau(change: Change, usual: Floats, key: tuple[np.intp, ...]) -> bool:
    """Whether the feature at `key` stays near its largest excursion from `usual`."""
    window = max(len(change.samples) // (_PLATEAU_WINDOW_COUNT * BLOCK_COUNT), 1) * BLOCK_COUNT
    series = collect_features([change.samples], window)[:, key[0], key[1]]
    if len(reference := collect_features(change.usual, window)):
        usual = compute_quantile(reference, 0.5)
    lower, upper = (compute_quantile(np.abs(series - usual[key]), q) for q in (0.2, 0.9))
    noise = compute_quantile(np.abs(np.diff(series[::BLOCK_COUNT], 2)), 0.5)
    return bool(lower > _MIN_PLATEAU_RATIO * upper or upper - lower < _PLATEAU_NOISE * noise)


def _build_mode(
    change: Change,
    box: Floats,
    is_matching: Bools,
    window: int,
    role: Role,
    name: str,
    separation: float,
    max_duration: int | None = None,
) -> Mode:
    hop, matches = window // BLOCK_COUNT, np.flatnonzero(is_matching)
    lead, tail = (matches[0], len(is_matching) - 1 - matches[-1]) if len(matches) else (0, 0)
    # A recording may end within the mode, and then the way out is taken to mirror the way in.
    transition = max(lead, tail, np.diff(matches).max(initial=1) - 1) * hop
    transition_time = math.ceil(TRANSITION_FACTOR * transition)
    settling_time = transition_time + _MIN_TRANSITION_WINDOWS * window
    # A steady mode bounds the variogram, whose lags reach back to the samples before the change.
    lag_time = 0 if max_duration else 2 * HISTORY_LENGTH
    lead_time = max(settling_time, transition_time + window + lag_time)
    design = ModeDesign(
        role=role,
        name=name,
        window=window,
        lead_time=lead_time
        + round(_AVERAGE_LAG * hop) * bool(np.isfinite(box[..., MAX_BIAS]).any()),
        min_lead_time=transition_time + max(_MIN_TRANSITION_BLOCKS * hop, lag_time),
        settling_time=settling_time,
        max_duration=max_duration,
        starts_episodes=role == "named" and CLEAR_SEPARATION / 2 <= separation < np.inf,
    )
    envelope = create_open_envelope(len(box))
    if change.usual:
        envelope = fit_envelope([change.samples, *change.usual], window)
    return Mode(design, find_origins(change.samples), box, envelope)
