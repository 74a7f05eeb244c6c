"""Tests for missing and extreme samples. A value that is not finite is missing."""

import math

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline

LONG_GAP = 1024  # missing samples after which a stream's dynamic state is reset
MAX_OUTLIER_LENGTH = 3  # samples; a longer run of outliers is a change
MAX_BURST_LENGTH = 100  # arbitrary values that training and warm-ups must withstand
MAX_SAMPLE = 1e150  # leaves room for any allowed coefficient before float64 overflows


@inline
def clip_sample(value: float) -> float:
    return min(max(value, -MAX_SAMPLE), MAX_SAMPLE)


@inline
def is_missing(sample: Floats) -> bool:
    """Whether every channel is missing."""
    missing = True
    for value in sample:
        missing &= not math.isfinite(value)
    return missing


@inline
def is_incomplete(samples: Floats, t: int) -> bool:
    """Whether any channel of samples[t] is missing."""
    missing = False
    for channel in range(samples.shape[1]):
        missing |= not math.isfinite(samples[t, channel])
    return missing


@inline
def extend_run[Count: (int, float)](length: Count, condition: bool, limit: int) -> Count:
    """The number of consecutive samples that meet `condition`, such as a gap's, up to `limit`."""
    return min(length + 1, limit) if condition else 0
