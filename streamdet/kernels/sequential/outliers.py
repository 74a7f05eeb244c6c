"""Page's sums, less the most that one burst of outliers could have added to them.

A burst spoils the predictions of the next `window` samples. Any outlier may begin one, so each
opens a window, and a sum is taken as it would stand with its best window left out. After a run of
inliers that window is excluded permanently, and the next burst opens a new one.

A ring has a slot for each of the last `window` samples: 1 if the sample opened a window, and then
each test's plain sum before it.
"""

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import Record, Records, define_record
from streamdet.kernels.sequential.cusum import update_cusum

# Samples since the first outlier and since the last; whether one was an outlier to every model;
# and the state of `update_outlier_gate`.
OUTLIER_STATE = define_record("age", "inlier_run", "has_common_outlier", "gate")
# A test's sum with no window left out, with a closed one left out, and with an open one.
OUTLIER_SUMS = define_record("plain", "closed", "open")

_MIN_INLIER_RUN = 8  # samples past a window in which a real change would show


@inline
def open_window(
    state: Record, sums: Records, ring: Floats, tests: Records, is_outlier: bool, is_common: bool
) -> None:
    """Begin a sample, if it `is_outlier` or state.age is not zero.

    The first outlier that `is_common` to all models is certain, so it gets a window of its own,
    beside one for the outliers before it.
    """
    slot_size = 1 + len(sums)
    state.has_common_outlier *= state.age > 0
    if state.age == 0 or (is_common and not state.has_common_outlier):
        state.has_common_outlier = is_common
        for k in range(len(sums)):
            sums[k].plain = sums[k].closed = tests[k].onset_cusum
            sums[k].open = np.inf
    slot = ring[int(state.age) * slot_size % len(ring) :]
    if slot[0]:
        slot[0] = 0.0
        for k in range(len(sums)):
            sums[k].closed, sums[k].open = min(sums[k].closed, slot[1 + k]), np.inf
        for other in range(0, len(ring), slot_size):
            _include_window(sums, ring[other:])
    if is_outlier:
        slot[0] = 1.0
        for k in range(len(sums)):
            slot[1 + k] = sums[k].plain
        _include_window(sums, slot)
    state.age += 1
    state.inlier_run = 0 if is_outlier else state.inlier_run + 1


@inline
def _include_window(sums: Records, slot: Floats) -> None:
    for k in range(len(sums) if slot[0] else 0):
        sums[k].open = min(sums[k].open, slot[1 + k])


@inline
def update_robust_cusum(sums: Record, increment: float) -> float:
    """One test's sum after `increment`, with its best window left out."""
    sums.plain = update_cusum(sums.plain, increment)
    sums.closed = update_cusum(sums.closed, increment)
    return float(min(sums.closed, sums.open))


@inline
def close_windows(state: Record, sums: Records, weights: Floats, window: int, limit: float) -> None:
    """End a sample. A closed window is dropped sooner if the sums after it stay below `limit`."""
    if state.inlier_run < _MIN_INLIER_RUN:
        return
    is_quiet = True
    for k in range(len(sums)):
        is_quiet &= sums[k].closed * weights[k] < limit
    if state.inlier_run >= (window if is_quiet else 2 * window):
        state.age = 0
    elif is_quiet and state.age >= window + _MIN_INLIER_RUN:
        for k in range(len(sums)):
            sums[k].plain = sums[k].closed


@inline
def clear_windows(state: Record, ring: Floats, test_count: int) -> None:
    state.age = 0
    for slot in range(0, len(ring), 1 + test_count):
        ring[slot] = 0.0


@inline
def update_outlier_gate(gate: float, is_outlier: bool, window: int) -> float:
    """A simpler method, for warm-ups and episodes: samples are ignored while the gate is positive.

    It covers one burst, and then stays negative until `window` samples have had no outlier.
    """
    if gate > 0:
        return gate - 1 if gate > 1 else -window
    if is_outlier:
        return window if gate == 0 else -window
    return min(gate + 1, 0)
