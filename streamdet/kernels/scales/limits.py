"""Each test's normal range and thresholds, from the statistics of its normal values.

Among n exchangeable values the newest is the largest with probability 1/n, whatever their
distribution. So a threshold starts from the record: the largest distance that normal data have had
from the rest. It is extended to the false-alarm interval as if the tail were exponential.
"""

import math

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import Record, define_record, view_records

SAMPLE, LEVEL, VARIANCE, BAND, SHAPE, DETAIL, TIME_OF_DAY, TIME_OF_WEEK = range(8)

TEST = define_record(
    "feature",
    "level",  # of the blocks, or of the spectra
    "output",  # the band, the reference set, or the seasonal window's slots
    "window",  # samples
    "hop",  # samples between two values
    "min_length",  # samples of normal data that its thresholds need
    "delay",  # samples in a period: a value counts as normal one or two periods later
    "adaptation",  # samples after which a lasting change is normal
    "interval",  # the false-alarm interval that its thresholds are extrapolated to
    "record_factor",  # for a shape, the least multiple of its record
    "margin",  # the least distance that matters, in the unit that `compute_limits` gives it
)
STATISTICS = define_record("count", "low", "high", "record", "mean", "variance")
"""Of normal values. The values of a shape are its norms."""
LIMITS = define_record(
    *("low", "high", "deviation"),
    *("lower_threshold", "upper_threshold"),  # distances; zero until the test has enough data
    "radius",  # within which a shape matches a reference, or a sample is no outlier
)
"""For a fitted shape, `low` is a usual peak of its norm, and `radius` how far one may exceed it."""

_MIN_ROUGHNESS_WINDOW = 16
_SHAPE_GROWTH = 0.5  # distances in several dimensions have a shorter tail
_TAIL_INDEX = 3  # isolated spikes are allowed for as if they had the tail of Student's t with this
_OUTLIER_FRACTION = 0.05  # of the normal range: a spike this far beyond it is an outlier
_ROUNDING = 1e-9  # relative differences below this are no change
_TINY = 1e-300


@inline
def is_shape(test: Record) -> bool:
    return bool(SHAPE <= test.feature <= DETAIL)


@inline
def is_roughness(test: Record) -> bool:
    return bool(VARIANCE <= test.feature <= BAND)


@inline
def is_seasonal(test: Record) -> bool:
    return bool(test.feature >= TIME_OF_DAY)


@inline
def compute_limits(test: Record, normal: Record, sample_deviation: float, limits: Record) -> None:
    """Fill `limits` from the STATISTICS `normal`, and the deviation of the channel's samples."""
    low, high, record = normal.low, normal.high, normal.record
    limits.low, limits.high, half_width = low, high, (high - low) / 2
    limits.deviation = deviation = math.sqrt(normal.variance)
    shape_margin = test.margin * math.sqrt(normal.mean**2 + normal.variance)
    limits.radius, length = (record + shape_margin) / 2, normal.count * test.hop
    if length < test.min_length:
        limits.lower_threshold = limits.upper_threshold = 0.0
        return
    excess = max(math.log(test.interval / length), 0.0)
    growth = excess / math.log(length / test.window + 1)
    rounding = _ROUNDING * max(abs(low), abs(high)) + _TINY
    if is_shape(test):
        lower = upper = record * max(1 + _SHAPE_GROWTH * growth, test.record_factor) + shape_margin
    elif is_roughness(test):
        # A mean of roots has nearly a Gaussian tail.
        tail = (math.sqrt(1 + growth) - 1) * half_width
        upper = record + math.hypot(tail, test.margin * high)
        # The same ratio downward, and more where a short window is nearly still by chance.
        chance = (tail + test.margin * deviation) * math.sqrt(_MIN_ROUGHNESS_WINDOW / test.window)
        lower = low * upper / (high + upper + _TINY) + chance
    else:
        # For white noise the unit falls as the fourth root of the window, and for a trend it stays.
        margin = test.margin * math.sqrt(sample_deviation) * math.sqrt(deviation)
        lower = upper = record + growth * (record if is_seasonal(test) else half_width) + margin
    if test.feature == SAMPLE:
        spike = half_width * math.expm1(excess / _TAIL_INDEX)
        limits.radius = 2 * _OUTLIER_FRACTION * half_width + rounding if spike > upper else np.inf
        lower = upper = max(upper, spike)
    limits.lower_threshold, limits.upper_threshold = lower + rounding, upper + rounding


@kernel
def fit_limits(tests: Floats, statistics: Floats, limits: Floats) -> None:
    """The same for each test of one channel. The first is its SAMPLE test."""
    deviation = math.sqrt(view_records(statistics, STATISTICS)[0].variance)
    for k, test in enumerate(view_records(tests, TEST)):
        normal = view_records(statistics, STATISTICS)[k]
        compute_limits(test, normal, deviation, view_records(limits, LIMITS)[k])
