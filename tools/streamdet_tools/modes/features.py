"""The window features of whole recordings, and their statistics."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.modes import windows
from streamdet.kernels.modes.windows import BLOCK_COUNT, DEVIATION, FEATURE_COUNT

_ENVELOPE_DEVIATIONS, _ENVELOPE_FACTOR = 8.0, 2.0  # the second multiplies the largest excursion
_DEVIATION_FACTOR, _DEVIATION_ERRORS = 1.25, 4.0  # the second is over the root of the window


class Spread(NamedTuple):
    """Each is (channels, FEATURE_COUNT), with NaN for a feature that has no value."""

    low: Floats
    centre: Floats
    high: Floats
    deviation: Floats


def find_origins(samples: Floats) -> Floats:
    return np.nan_to_num(compute_quantile(samples, 0.5))


def compute_quantile(values: Floats, quantile: float) -> Floats:
    """Along the first axis, of the values that are not NaN. It is NaN where there are none."""
    if not len(values):
        return np.full(values.shape[1:], np.nan)
    counts = np.isfinite(values).sum(0, keepdims=True)
    ranks = np.rint(quantile * np.maximum(counts - 1, 0)).astype(int)
    return np.asarray(np.take_along_axis(np.sort(values, 0), ranks, 0)[0])


def extract_features(samples: Floats, window: int) -> Floats:
    """(windows, channels, FEATURE_COUNT). Row k begins at sample k × window / BLOCK_COUNT."""
    hop = window // BLOCK_COUNT
    count = max(len(samples) // hop - BLOCK_COUNT + 1, 0)
    features = np.empty((count, samples.shape[1], FEATURE_COUNT))
    windows.extract_features(np.ascontiguousarray(samples), find_origins(samples), hop, features)
    return features


def collect_features(parts: Sequence[Floats], window: int) -> Floats:
    """Those of the windows that have at least half of their samples."""
    collected = []
    for samples in parts:
        features = extract_features(samples, window)
        counts = np.cumsum(np.append(0, np.isfinite(samples).any(1)))
        starts = np.arange(len(features)) * (window // BLOCK_COUNT)
        collected.append(features[2 * (counts[starts + window] - counts[starts]) >= window])
    return np.concatenate(collected)


def measure_spread(features: Floats) -> Spread:
    """The deviation is robust."""
    centre = compute_quantile(features, 0.5)
    deviation = compute_quantile(np.abs(features - centre), 0.68)
    return Spread(compute_quantile(features, 0), centre, compute_quantile(features, 1), deviation)


def fit_envelope(parts: Sequence[Floats], window: int) -> Floats:
    """(channels, 3): bounds that hold for each part and for transitions between them."""
    lows, highs, deviations, levels = [], [], [], []
    for samples in filter(len, parts):
        spread = measure_spread(samples)
        excursion = np.fmax(spread.high - spread.centre, spread.centre - spread.low)
        reach = np.fmax(_ENVELOPE_DEVIATIONS * spread.deviation, _ENVELOPE_FACTOR * excursion)
        lows.append(spread.centre - reach)
        highs.append(spread.centre + reach)
        largest = compute_quantile(extract_features(samples, window)[..., DEVIATION], 1) ** 2
        deviations.append(np.fmax(largest, spread.deviation))
        levels.append(spread.centre)
    step = np.fmax.reduce(levels) - np.fmin.reduce(levels)
    deviation = np.hypot(np.fmax.reduce(deviations), step / 2)
    deviation *= _DEVIATION_FACTOR + _DEVIATION_ERRORS / np.sqrt(window)
    envelope = np.column_stack([np.fmin.reduce(lows), np.fmax.reduce(highs), np.sqrt(deviation)])
    return np.where(np.isnan(envelope), create_open_envelope(len(envelope)), envelope)


def create_open_envelope(channel_count: int) -> Floats:
    return np.tile([-np.inf, np.inf, np.inf], (channel_count, 1))


def create_open_box(channel_count: int) -> Floats:
    return np.tile([-np.inf, np.inf, np.inf, -np.inf, np.inf], (channel_count, FEATURE_COUNT, 1))
