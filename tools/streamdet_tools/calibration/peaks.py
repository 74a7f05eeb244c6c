"""The threshold of a brief target, from the peaks of its ratio at occurrences and elsewhere."""

import math
from typing import NamedTuple

import numpy as np
from scipy.ndimage import maximum_filter1d
from scipy.special import expit

from streamdet.arrays import Bools, Floats, Ints
from streamdet_tools.calibration.estimators import extrapolate_peaks
from streamdet_tools.calibration.goals import ThresholdGoal

MIN_THRESHOLD = 0.1  # nats; a stream's ratio is not evaluated below zero
MIN_RATIO = -60.0  # nats; low enough to show the tail of the false peaks
_GRID_SIZE = 200
# A new peak may lie this far from an observed one: fractions of the examples' deviation and median.
_SMOOTHING, _MIN_SMOOTHING = 0.5, 0.1
_MAX_TOLERANCE = 0.025  # of F1. Thresholds within it, and within one error, are equally good
_MAX_FALSE_PEAKS, _TAIL_COUNT = 2000, 30


class Peaks(NamedTuple):
    """Log ratios, in nats, on data that the densities do not include."""

    examples: Floats
    """The highest peak at each occurrence; empty if there is only one occurrence."""
    false: Floats
    """The peaks elsewhere, at most one in each hold-off."""
    sample_count: int
    """The samples in which `false` were found."""
    prior_threshold: float
    """The threshold that the target's frequency in the training data suggests."""
    false_weight: float = 1.0
    """The length of the data that held `examples`, over `sample_count`."""


def match_peaks(
    ratios: Floats, example_ends: Ints, lookahead: int, tolerance: int, hold_off: int
) -> tuple[Floats, Floats]:
    """Each example's highest peak, and the peaks that would be false alarms. Lengths are blocks."""

    def keep_maxima(values: Floats, radius: int) -> Floats:
        return np.where(values == maximum_filter1d(values, 2 * radius + 1), values, MIN_RATIO)

    peaks = keep_maxima(ratios, lookahead)
    example_peaks = maximum_filter1d(peaks, 2 * tolerance + 1)[example_ends]
    peaks[mark_neighbours(example_ends, -tolerance, max(tolerance, hold_off), len(peaks))] = (
        MIN_RATIO
    )
    peaks = keep_maxima(peaks, hold_off)
    return example_peaks, peaks[peaks > MIN_RATIO]


def mark_neighbours(indices: Ints, low: int, high: int, length: int) -> Bools:
    mask = np.zeros(length, bool)
    mask[(indices[:, None] + np.arange(low, high + 1)).clip(0, length - 1)] = True
    return mask


def maximise_f1(peaks: Peaks) -> tuple[float, float]:
    """A threshold, and its F1 with every peak smoothed, which rewards a margin.

    Few examples leave a range of thresholds equally good. The one nearest the prior's is taken.
    """
    false = np.sort(peaks.false[peaks.false > 0])[-_MAX_FALSE_PEAKS:]
    if not (found := peaks.examples[peaks.examples > 0]).size:
        highest = false.max(initial=0)
        return float(max((highest + peaks.prior_threshold) / 2, highest + 1)), 0.0
    thresholds = np.linspace(MIN_THRESHOLD, found.max() + MIN_THRESHOLD, _GRID_SIZE)[:, None]
    width = max(_SMOOTHING * found.std(), _MIN_SMOOTHING * np.median(found))
    count = len(peaks.examples)
    hits = expit((found - thresholds) / width).sum(1)
    false_alarms = expit((false - thresholds) / width).sum(1) * peaks.false_weight
    f1 = 2 * hits / (count + hits + false_alarms)
    # Most alarms must be true. If no threshold gives that, the best that is left is to raise none.
    if not (is_precise := false_alarms <= hits).any():
        return float(false.max() + 1), 0.0
    f1 *= is_precise
    good = thresholds[f1 >= f1.max() * (1 - min(1 / (2 * count), _MAX_TOLERANCE)), 0]
    return float(good[np.abs(good - peaks.prior_threshold).argmin()]), float(f1.max())


def choose_threshold(peaks: Peaks, goal: ThresholdGoal, interval_scale: float) -> float:
    """By default, the best F1. The goal's interval is multiplied by `interval_scale`."""
    if goal.threshold is not None:
        return goal.threshold
    threshold, _ = maximise_f1(peaks)
    if goal.is_default or goal.interval is None:
        return threshold
    # Below half of the weakest example, a threshold gains no recall for its false alarms.
    lowest = max(min(threshold, peaks.examples.min(initial=np.inf) / 2), MIN_THRESHOLD)
    false, factor = np.sort(peaks.false)[::-1], goal.interval * interval_scale
    factor /= max(peaks.sample_count, 1)
    count = min(_TAIL_COUNT, len(false) // 2)
    if count * factor > 1:
        return max(extrapolate_peaks(false, count, factor), lowest)
    allowed_count = math.floor(1 / factor)
    return max(float(false[allowed_count]), lowest) if allowed_count < len(false) else lowest
