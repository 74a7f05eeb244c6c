"""The rungs' thresholds must let all of the normal data pass, with a margin.

A healthy machine has rare transients that resemble a faint fault, and the held-out part often has
none. Their peaks are too few to extrapolate, so they only set a floor.
"""

import numpy as np

from streamdet.arrays import Floats

BURST_LIMIT = 6.0  # nats; less than half of any usual threshold


def compute_threshold_floors(evidence: Floats, intervals: Floats, burst_limit: float) -> Floats:
    """For each test, its highest CUSUM with one more transient on top of it.

    The margin is no more than a true likelihood ratio needs for the test's false-alarm interval.
    """
    sample_count, floors = evidence.shape[1], np.zeros(len(evidence))
    for k in np.flatnonzero(intervals > sample_count):
        sums = np.cumsum(np.append(0.0, evidence[k]))
        peak = (sums - np.minimum.accumulate(sums)).max()
        floors[k] = peak + min(burst_limit, np.log(intervals[k] / sample_count))
    return floors
