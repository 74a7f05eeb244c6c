"""What a step reports. Each stage appends to a buffer, and the step's last kernel lists it.

A buffer is a float64 array. Its first row holds the count, and each later row one CROSSING.
"""

from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import Record, define_record, view_records

START, END, LABEL, UPDATE, DEGRADED, RESTORED, NO_CROSSING = range(7)
NO_REASON, RECOVERED, ADAPTED, HOLD_OFF = range(4)
MISSING, LOSS, DEAD_CHANNEL, OUT_OF_RANGE, STUCK = range(16, 21)  # why a stream is degraded
ACCEPTED, STOPPED = range(8, 10)  # the operating mode that has ended an episode
NO_TEST = NO_FEATURE = NO_CHANNEL = -1
NO_SCORE = -np.inf
_MAX_PER_SAMPLE = 5  # one of each kind, and either change of health


class Crossing(NamedTuple):
    segment: int
    kind: int
    test: int  # of the rule: it gives the label, and the cause unless there is a `feature`
    sample_index: int
    onset: int
    score: float  # NO_SCORE if no threshold was crossed
    digest: float  # of the recent input
    reason: int
    severity: float  # zero if unknown
    feature: int  # of the scale monitor
    direction: int  # 1 for up, -1 for down, or 0
    time_scale: int  # zero if unknown
    channel: int


CROSSING = define_record(*Crossing._fields)
_WIDTH = len(Crossing._fields)


def allocate_crossings(sample_count: int) -> Floats:
    """A buffer for one step. The first kernel that uses it must call `clear_crossings`."""
    return np.empty((1 + _MAX_PER_SAMPLE * sample_count, _WIDTH))


@inline
def clear_crossings(buffer: Floats) -> None:
    buffer[0, 0] = 0


@kernel
def clear_result(buffer: Floats, trace: Floats) -> None:
    clear_crossings(buffer)
    for t in range(len(trace)):
        trace[t] = 0.0


@inline
def count_crossings(buffer: Floats) -> int:
    return int(buffer[0, 0])


@inline
def get_crossing(buffer: Floats, position: int) -> Record:
    return view_records(buffer[position + 1], CROSSING)[0]


@inline
def append_crossing(buffer: Floats, segment: int, kind: int, index: int) -> Record:
    """Returns the new record, whose other fields are unknown."""
    buffer[0, 0] += 1
    crossing = get_crossing(buffer, count_crossings(buffer) - 1)
    crossing.segment, crossing.kind = segment, kind
    crossing.sample_index = crossing.onset = index
    crossing.test, crossing.feature, crossing.channel = NO_TEST, NO_FEATURE, NO_CHANNEL
    crossing.score, crossing.digest, crossing.reason = NO_SCORE, 0.0, NO_REASON
    crossing.severity = crossing.direction = crossing.time_scale = 0.0
    return crossing


@kernel
def list_crossings(buffer: Floats) -> list[Crossing]:
    """In order of segment and index, and otherwise in the order of appending."""
    crossings = [_read_crossing(get_crossing(buffer, k)) for k in range(count_crossings(buffer))]
    for k in range(1, len(crossings)):
        item, key = crossings[k], (crossings[k].segment, crossings[k].sample_index)
        while k and (crossings[k - 1].segment, crossings[k - 1].sample_index) > key:
            crossings[k], k = crossings[k - 1], k - 1
        crossings[k] = item
    return crossings


@inline
def _read_crossing(x: Record) -> Crossing:
    return Crossing(
        int(x.segment),
        int(x.kind),
        int(x.test),
        int(x.sample_index),
        int(x.onset),
        x.score,
        x.digest,
        int(x.reason),
        x.severity,
        int(x.feature),
        int(x.direction),
        int(x.time_scale),
        int(x.channel),
    )
