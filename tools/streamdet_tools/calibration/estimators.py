"""One threshold estimator for each kind of test.

The textbook threshold, log(interval), holds only if the background model is right, and held-out
normal data are far shorter than the false-alarm interval. So the tail of the statistic is also
extrapolated from the data, and the highest threshold is taken. It is infinite for a test that the
data cannot calibrate.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq

from streamdet.arrays import Floats
from streamdet.detection.episodes import SequentialTest, TestKind, measure_baseline
from streamdet.detection.rules.likelihood_ratio import CLIP
from streamdet_tools.training.corpus import find_runs

_BLOCK_SIZES = (1, 4, 16, 64, 256)  # at which autocorrelated evidence is taken as independent
_STANDARD_ERROR_MARGIN = 0.5  # by which the held-out mean may flatter a test
_MIN_SAMPLES = 32  # below which a standard error means little
# A distance must be at least 2 × √4 times the largest held-out one, which is a noisy maximum.
_DISTANCE_MARGIN, _MIN_EXTRAPOLATION = 2, 4
_MIN_THRESHOLD = 3.0  # nats; a very short interval would let a single sample start an episode
_PEAK_COUNT = 30  # to which an exponential tail is fitted
_ANCHOR_PEAK_COUNT = 10  # from which a tail of known slope is extended
_TAIL_INDEX = 0.15  # a control chart's highest peak grows as this power of the stream's length
_MIN_RANGE = 1e-3  # nats; evidence that varies less is constant
_PARETO_COUNT = 200  # ratios to which a heavy tail is fitted


class TestData(NamedTuple):
    """One test on normal data. Lengths are in samples at the models' rate."""

    test: SequentialTest
    evidence: Floats
    interval: float
    """This test's own false-alarm interval."""
    window: int
    compute_ratios: Callable[[], Floats]
    """The unclipped log-likelihood ratios, for a test of a target."""


def estimate_cusum_threshold(data: TestData) -> float:
    evidence, interval = data.evidence[data.evidence != 0].astype(float), data.interval
    if len(evidence) < _MIN_SAMPLES:
        return math.inf
    mean, deviation = measure_baseline(evidence)
    standard_error, factor = deviation / math.sqrt(len(evidence)), interval / len(evidence)
    if mean + 2 * standard_error >= 0:  # the data cannot show that the evidence drifts down
        return math.inf
    sums = np.cumsum(evidence)
    cusum = sums - np.minimum.accumulate(np.minimum(sums, 0))
    peaks = np.append(_find_peaks(cusum, 0), np.zeros(_PEAK_COUNT + 1))
    raised = evidence + _STANDARD_ERROR_MARGIN * standard_error
    scale = max(_solve_tail_scale(_split_blocks(raised, size).sum(1)) for size in _BLOCK_SIZES)
    # A true ratio passes h once in at least exp(h) / |mean| samples, when the mean is small.
    theoretical, power_law = math.log(interval * min(-mean, 1)), 0.0
    if data.test.feature:
        # A control chart responds to any disturbance, and real ones come in bursts of all sizes.
        theoretical *= (deviation / evidence.std()) ** 2 if np.ptp(evidence) > _MIN_RANGE else 1
        power_law = peaks.max() * max(factor, 1) ** _TAIL_INDEX
    return max(
        extrapolate_peaks(peaks, _PEAK_COUNT, factor),
        extrapolate_peaks(peaks, _ANCHOR_PEAK_COUNT, factor, scale),
        theoretical,
        power_law,
        _MIN_THRESHOLD,
    )


def estimate_distance_threshold(data: TestData) -> float:
    """Chaos and spikes keep bringing new shapes, so the tail is taken to be 1 / distance²."""
    factor = max(data.interval / max(len(data.evidence), 1), _MIN_EXTRAPOLATION)
    multiple = _DISTANCE_MARGIN * math.sqrt(factor)  # of the largest held-out distance
    return data.test.slope * multiple / (1 + multiple) + data.test.offset


def estimate_moving_sum_threshold(data: TestData) -> float:
    ratios, window = data.compute_ratios(), data.window
    if np.clip(ratios, -CLIP, CLIP).mean() >= 0:
        return math.inf
    # The floor keeps one huge ratio from rounding all later sums away.
    running = np.cumsum(np.append(0, np.maximum(ratios, -1e6)))
    sums, factor = running[window:] - running[:-window], data.interval / len(ratios)
    peaks = _split_blocks(sums, window).max(1)
    return max(
        _extrapolate_largest_ratio(ratios, factor) + float(np.median(sums)),
        extrapolate_peaks(peaks, min(_PEAK_COUNT, len(peaks) // 2), factor),
        math.log(data.interval),
    )


def estimate_shewhart_threshold(data: TestData) -> float:
    """For a statistic of any kind, from the peaks of its runs above its median."""
    statistic = data.evidence - data.test.offset
    peaks = _find_peaks(statistic, np.median(statistic))
    if len(peaks) < _MIN_SAMPLES // 2:
        return math.inf
    factor = data.interval / len(statistic)
    return extrapolate_peaks(peaks, min(_PEAK_COUNT, len(peaks) // 2), factor)


ESTIMATORS: dict[TestKind, Callable[[TestData], float]] = {
    "cusum": estimate_cusum_threshold,
    "distance": estimate_distance_threshold,
    "moving_sum": estimate_moving_sum_threshold,
    "shewhart": estimate_shewhart_threshold,
}


def _find_peaks(values: Floats, level: float) -> Floats:
    return np.asarray(np.maximum.reduceat(values, find_runs(values > level)[:, 0]))


def _split_blocks(values: Floats, size: int) -> Floats:
    return values[: len(values) // size * size].reshape(-1, size)


def _extrapolate_largest_ratio(ratios: Floats, factor: float) -> float:
    """The most that one unclipped ratio adds in `factor` times the data, given a heavy tail."""
    from scipy.stats import genpareto  # slow to import, and only the window rule needs it

    count = min(len(ratios) // 10, _PARETO_COUNT)
    *top, base = np.sort(ratios)[::-1][: count + 1]
    excesses = np.array(top) - base
    if not excesses.any():
        return float(base)
    shape, _, scale = genpareto.fit(excesses, 0.1, floc=0, scale=excesses.mean())
    if shape < 2 / math.sqrt(count):  # no more than chance would give an exponential tail
        return float(base)
    return float(base + genpareto.isf(min(1 / (count * factor), 1), shape, scale=scale))


def extrapolate_peaks(
    peaks: Floats, count: int, factor: float, scale: float | None = None
) -> float:
    """Extend an exponential tail over the `count` highest peaks to `factor` times the data."""
    *top, base = np.sort(peaks)[::-1][: count + 1]
    scale = float(np.mean(top) - base) if scale is None else scale
    return float(base + scale * math.log(max(count * factor, 1)))


def _solve_tail_scale(sums: Floats) -> float:
    """1/θ, where mean exp(θ · sum) = 1: a random walk's peaks have a tail like exp(−θ · height)."""

    def compute_log_mgf(theta: float) -> float:
        top = sums.max()
        return float(theta * top + np.log(np.exp(theta * (sums - top)).mean()))

    low, high = 1e-6, 10.0
    if len(sums) < 10 or compute_log_mgf(high) <= 0 or compute_log_mgf(low) >= 0:
        return 0.0
    return 1 / float(brentq(compute_log_mgf, low, high))
