"""Finds silent and expired streams. The default timeout adapts to each stream's arrivals."""

from math import ceil

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.engine.config.limits import Limits
from streamdet.engine.processing.state_table import StateTable

_MIN_TIMEOUT_SECONDS = 10.0
_TIMEOUT_INTERVALS = 3  # the timeout, in arrival intervals
_INTERVAL_DECAY_RATIO = 10  # the estimate decays by 1 second in this many
_HIGH_WATERMARK = 0.9  # the fraction of a table's capacity above which silent streams expire early
_MAX_SWEEP_STREAMS = 5000  # bounds the duration of a sweep when many streams stop at once


def record_arrivals(states: StateTable, row_indexes: Ints, now: float) -> Ints:
    """Record that samples arrived for `row_indexes`. Return those that were silent."""
    elapsed, interval = now - states.arrival_times[row_indexes], states.intervals[row_indexes]
    # A decaying peak estimate. Its growth is limited, so that one outage has little effect.
    peak = np.minimum(elapsed, 2 * _compute_timeout(interval))
    states.intervals[row_indexes] = np.maximum(peak, interval - elapsed / _INTERVAL_DECAY_RATIO)
    states.arrival_times[row_indexes] = now
    resumed = row_indexes[states.is_silent[row_indexes]]
    states.is_silent[resumed] = False
    return np.unique(resumed) if len(resumed) else resumed


def find_newly_silent(states: StateTable, limits: Limits, now: float, rate: float | None) -> Ints:
    """`rate` is the detector's. No stream is expected to send more often than it samples."""
    intervals = np.maximum(states.intervals, 1 / rate if rate else 0)
    timeout = limits.silent_seconds or _compute_timeout(intervals)
    has_timed_out = now - states.arrival_times > timeout
    return np.flatnonzero(states.is_live & ~states.is_silent & has_timed_out)[:_MAX_SWEEP_STREAMS]


def find_expired(states: StateTable, limits: Limits, capacity: int, now: float) -> Ints:
    is_expired = states.is_live & (now - states.arrival_times > limits.expire_seconds)
    expired = np.flatnonzero(is_expired)
    excess = len(states.streams) - ceil(_HIGH_WATERMARK * capacity) + 1
    if not len(expired) and excess > 0:
        silent = np.flatnonzero(states.is_silent)
        expired = silent[np.argsort(states.arrival_times[silent])[:excess]]
    return expired[:_MAX_SWEEP_STREAMS]


def _compute_timeout(interval: Floats) -> Floats:
    return np.maximum(_TIMEOUT_INTERVALS * interval, _MIN_TIMEOUT_SECONDS)
