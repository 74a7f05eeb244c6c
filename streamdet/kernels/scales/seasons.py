"""A value against those at the same time of other days, or of other weeks.

A profile is a ring of whole days, with a mean for each slot of the day. It is indexed by time, so
gaps do not shift it. Zero is a slot with no value.
"""

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.hints import is_unlikely, to_index
from streamdet.kernels.jit.records import Record, define_record

MAX_SLOTS_PER_DAY = 48
MAX_WINDOW_SLOTS = 16
# Slots by which a routine may move. A fixed profile cannot follow daylight saving time.
LEARNING_TOLERANCE, FIXED_TOLERANCE = 1, 2
SEASON_STATE = define_record(
    *("slot", "total", "count"),  # of the slot that is being filled
    "previous_count",
    "run",  # consecutive slots with a value, up to the latest
    ("recent", float, MAX_WINDOW_SLOTS),  # their values, indexed by slot
)
NONZERO = 1e-300  # stands for a mean of zero


@inline
def add_slot_value(state: Record, slot: int, is_last: bool, value: float) -> bool:
    """True if this completes a slot. One with under half the samples of the last has no value."""
    if slot != state.slot:
        state.run *= state.count == 0 and slot == state.slot + 1
        state.slot, state.total, state.count = slot, 0.0, 0.0
    state.total += value
    state.count += 1
    if not is_last:
        return False
    is_complete = 2 * state.count >= state.previous_count
    state.recent[slot % MAX_WINDOW_SLOTS] = state.total / state.count or NONZERO
    state.run = state.run + 1 if is_complete else 0
    state.previous_count, state.total, state.count = state.count, 0.0, 0.0
    return bool(is_complete)


@inline
def average_slots(ring: Floats, last: int, width: int) -> float:
    """The mean of the `width` slots up to `last`, or NaN if one has no value."""
    return _average_from(ring, (last - width + 1) % len(ring), width)


@inline
def _average_from(ring: Floats, first: int, width: int) -> float:
    total = 0.0
    for index in range(first, first + width):
        value = ring[to_index(index - len(ring) if is_unlikely(index >= len(ring)) else index)]
        if is_unlikely(value == 0):
            return np.nan
        total += value
    return total / width


@inline
def find_seasonal_difference(
    profile: Floats, value: float, slot: int, width: int, period: int, is_own: bool, tolerance: int
) -> float:
    """`value` less the nearest mean a whole number of periods away, within `tolerance` slots.

    It is NaN if fewer than two periods have one. `is_own` leaves out the row that holds `slot`.
    """
    nearest, period_count = np.inf, 0
    for lag in range(is_own * period, len(profile), period):
        first = (slot - lag - tolerance - width + 1) % len(profile)
        for shift in range(-tolerance, tolerance + 1):
            difference = value - _average_from(profile, first, width)
            first = first + 1 if first + 1 < len(profile) else 0
            nearest = difference if abs(difference) < abs(nearest) else nearest
            period_count += shift == 0 and not np.isnan(difference)
    return nearest if period_count >= 2 else np.nan
