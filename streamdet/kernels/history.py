"""Appends a batch to its streams' ring buffers, and reduces it to coarser levels.

A *point* of level 0 is one sample: POSITION, TIME, STATISTIC and its values. A point of a higher
level summarises BRANCHING points of the level below. It has the columns up to SUMMARY, and then
the minimum, the mean and the maximum of each channel.
"""

import math
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.jit.decorators import inline, kernel

BRANCHING, LEVEL_COUNT = 16, 5
POSITION, TIME, STATISTIC, VALUES = range(4)
LAST_POSITION, LAST_TIME, SAMPLE_COUNT, SUMMARY = range(3, 7)
INDEX_BITS = 40
"""A position is the number of the stream's run, followed by so many bits of the sample's index."""
INDEX_MASK = (1 << INDEX_BITS) - 1

# The columns of `counters`. COUNTS and MERGED each begin one column for each level.
RUN_START, CAPTURE_END, BATCH_COUNT, COUNTS = range(4)
MERGED = COUNTS + LEVEL_COUNT
COUNTER_WIDTH = MERGED + LEVEL_COUNT
# The columns of `clocks`.
LATEST_TIME, INTERVAL, HAS_TIMESTAMPS = range(3)
CLOCK_WIDTH = 3

MAX_TIME = 1e11  # seconds: a time beyond it is no date, and is replaced by that of arrival
_MIN_INTERVAL = 1e-6  # seconds: above the resolution of a Unix time
_DEFAULT_INTERVAL = 1e-3  # for the first message of a stream whose rate is unknown
_MAX_INTERVAL_GROWTH = 4  # from one message to the next; a longer wait is a pause


class _Segment(NamedTuple):
    samples: Floats
    trace: Floats
    first: int  # its offset in both
    position: float
    time: float
    interval: float


@kernel
def append_batch(
    counters: Ints,
    clocks: Floats,
    raw: Floats,
    coarse: Floats,
    rows: Ints,
    offsets: Ints,
    start_indices: Ints,
    message_times: Floats,
    samples: Floats,
    trace: Floats,
    rate: float,
    now: float,
    captured: Floats,
    captured_rows: Ints,
) -> int:
    """Return how many points it copied to `captured`: those before their row's CAPTURE_END.

    `raw` is (rows, length, width) and `coarse` (rows, levels - 1, length, width); the lengths are
    powers of two. `message_times` and `rate` are NaN where unknown. Samples without a time of their
    own are spread over the time since the stream's last message.
    """
    state, segments = (counters, clocks, raw, coarse), (rows, offsets, start_indices, message_times)
    return _append_segments(state, segments, (samples, trace), rate, now, captured, captured_rows)


@inline
def _append_segments(
    state: tuple[Ints, Floats, Floats, Floats],
    segments: tuple[Ints, Ints, Ints, Floats],
    signals: tuple[Floats, Floats],
    rate: float,
    now: float,
    captured: Floats,
    captured_rows: Ints,
) -> int:
    """Apart from the kernel, so that no references are counted in its loop."""
    counters, clocks, raw, coarse = state
    rows, offsets, start_indices, message_times = segments
    (samples, trace), captured_count = signals, 0
    for segment in range(len(rows)):
        counters[rows[segment], BATCH_COUNT] += offsets[segment + 1] - offsets[segment]
    for segment in range(len(rows)):
        row, first = rows[segment], offsets[segment]
        length = offsets[segment + 1] - first
        batch_count = counters[row, BATCH_COUNT]
        counters[row, BATCH_COUNT] -= length
        if row >= len(raw):
            continue
        time, interval = _assign_times(
            clocks[row], message_times[segment], rate, now, length, batch_count
        )
        position = counters[row, RUN_START] + (start_indices[segment] & INDEX_MASK)
        capture_length = min(length, counters[row, CAPTURE_END] - position)
        capture_length = max(min(capture_length, len(captured) - captured_count), 0)
        source = _Segment(samples, trace, first, float(position), time, interval)
        _copy_samples(source, 0, capture_length, captured, captured_count)
        for k in range(capture_length):
            captured_rows[captured_count + k] = row
        captured_count += capture_length
        _append_segment(counters, raw, coarse, row, source, length)
    return captured_count


@kernel
def finish_rows(counters: Ints, raw: Floats, coarse: Floats, rows: Ints) -> None:
    """Summarise the points that are too few for a whole point of the next level."""
    for row in rows:
        _merge_levels(counters, raw, coarse, row, 1)


@inline
def _append_segment(
    counters: Ints, raw: Floats, coarse: Floats, row: int, source: _Segment, length: int
) -> None:
    """Whole groups are summarised where they are, and only what the ring can hold is copied."""
    ring, count = raw[row], counters[row, COUNTS]
    head = min((counters[row, MERGED] - count) % BRANCHING, length)
    _fill_ring(source, 0, head, ring, count)
    counters[row, COUNTS] = count + head
    if count + head - counters[row, MERGED] == BRANCHING:
        _merge_levels(counters, raw, coarse, row, BRANCHING)
    for start in range(head, length - BRANCHING + 1, BRANCHING):
        point = coarse[row, 0, counters[row, COUNTS + 1] & (coarse.shape[2] - 1)]
        _summarise_group(source, start, point)
        counters[row, COUNTS] = counters[row, MERGED] = count + start + BRANCHING
        counters[row, COUNTS + 1] += 1
        if counters[row, COUNTS + 1] - counters[row, MERGED + 1] == BRANCHING:
            _merge_levels(counters, raw, coarse, row, BRANCHING)
    _fill_ring(source, max(head, length - len(ring)), length, ring, count)
    counters[row, COUNTS] = count + length


@inline
def _fill_ring(source: _Segment, start: int, end: int, ring: Floats, count: int) -> None:
    """`count` is the number of samples that the ring had before the segment."""
    slot = (count + start) & (len(ring) - 1)
    middle = min(end, start + len(ring) - slot)
    _copy_samples(source, start, middle, ring, slot)
    _copy_samples(source, middle, end, ring, 0)


@inline
def _copy_samples(source: _Segment, start: int, end: int, points: Floats, first_point: int) -> None:
    for k in range(start, end):
        target, index = np.uint64(first_point + k - start), np.uint64(source.first + k)
        points[target, POSITION] = source.position + k
        points[target, TIME] = source.time + k * source.interval
        points[target, STATISTIC] = source.trace[index]
        points[target, VALUES] = source.samples[index, 0]
    for k in range(start, end if source.samples.shape[1] > 1 else start):
        for channel in range(1, source.samples.shape[1]):
            value = source.samples[source.first + k, channel]
            points[first_point + k - start, VALUES + channel] = value


@inline
def _summarise_group(source: _Segment, start: int, point: Floats) -> None:
    last, first = start + BRANCHING - 1, source.first + start
    point[POSITION], point[TIME] = source.position + start, source.time + start * source.interval
    point[LAST_POSITION] = source.position + last
    point[LAST_TIME], point[SAMPLE_COUNT] = source.time + last * source.interval, BRANCHING
    statistic = -np.inf
    for k in range(BRANCHING):
        value = source.trace[np.uint64(first + k)]
        statistic = value if value > statistic else statistic
    point[STATISTIC] = statistic
    for channel in range(source.samples.shape[1]):
        _summarise_values(source.samples, first, BRANCHING, -1, channel, point, channel)


@inline
def _summarise_values(
    rows: Floats, first: int, length: int, mask: int, column: int, point: Floats, channel: int
) -> None:
    """Row numbers are reduced by `mask`. The first loop has no branch, and so is much faster."""
    low, high, total, count = np.inf, -np.inf, 0.0, length
    for k in range(length):
        value = rows[np.uint64((first + k) & mask), np.uint64(column)]
        low, high = value if value < low else low, value if value > high else high
        total += value
    if not math.isfinite(total):
        low, high, total, count = np.inf, -np.inf, 0.0, 0
        for k in range(length):
            value = rows[(first + k) & mask, column]
            if math.isfinite(value):
                low, high = min(low, value), max(high, value)
                total, count = total + value, count + 1
    _store_summary(point, channel, low, high, total, count)


@inline
def _assign_times(
    clock: Floats, message_time: float, rate: float, now: float, length: int, batch_count: int
) -> tuple[float, float]:
    """The time of a segment's first sample, and its interval. `batch_count` includes later ones."""
    is_stamped, has_rate = abs(message_time) < MAX_TIME, math.isfinite(rate)
    clock[HAS_TIMESTAMPS] = is_stamped and (has_rate or length == 1)
    if is_stamped and has_rate:
        time, interval = message_time, 1 / rate
    else:
        end, count = (message_time, length) if is_stamped else (now, batch_count)
        longest = 1 / rate if has_rate else _MAX_INTERVAL_GROWTH * clock[INTERVAL]
        if clock[LATEST_TIME]:
            interval = min((end - clock[LATEST_TIME]) / count, longest or np.inf)
            clock[INTERVAL] = interval = max(interval, _MIN_INTERVAL)
        else:
            interval = longest or _DEFAULT_INTERVAL
        time = end - (count - 1) * interval
        if not is_stamped:
            time = max(time, clock[LATEST_TIME] + _MIN_INTERVAL)
    clock[LATEST_TIME] = time + (length - 1) * interval
    return time, interval


@inline
def _merge_levels(counters: Ints, raw: Floats, coarse: Floats, row: int, min_count: int) -> None:
    mask = coarse.shape[2] - 1
    for level in range(LEVEL_COUNT - 1):
        first, end = counters[row, MERGED + level], counters[row, COUNTS + level]
        if end - first >= min_count:
            point = coarse[row, level, counters[row, COUNTS + level + 1] & mask]
            if level:
                _summarise_points(coarse[row, level - 1], first, end, point)
            else:
                _summarise_samples(raw[row], first, end, point)
            counters[row, MERGED + level] = end
            counters[row, COUNTS + level + 1] += 1


@inline
def _summarise_samples(ring: Floats, first: int, end: int, point: Floats) -> None:
    mask = len(ring) - 1
    point[POSITION], point[TIME] = ring[first & mask, POSITION], ring[first & mask, TIME]
    point[LAST_POSITION] = ring[(end - 1) & mask, POSITION]
    point[LAST_TIME], point[SAMPLE_COUNT] = ring[(end - 1) & mask, TIME], end - first
    point[STATISTIC] = -np.inf
    for k in range(first, end):
        point[STATISTIC] = max(point[STATISTIC], ring[k & mask, STATISTIC])
    for channel in range(ring.shape[1] - VALUES):
        _summarise_values(ring, first, end - first, mask, VALUES + channel, point, channel)


@inline
def _summarise_points(ring: Floats, first: int, end: int, point: Floats) -> None:
    mask = len(ring) - 1
    point[POSITION], point[TIME] = ring[first & mask, POSITION], ring[first & mask, TIME]
    point[LAST_POSITION] = ring[(end - 1) & mask, LAST_POSITION]
    point[LAST_TIME] = ring[(end - 1) & mask, LAST_TIME]
    point[STATISTIC], point[SAMPLE_COUNT] = -np.inf, 0
    for k in range(first, end):
        point[STATISTIC] = max(point[STATISTIC], ring[k & mask, STATISTIC])
        point[SAMPLE_COUNT] += ring[k & mask, SAMPLE_COUNT]
    for channel in range((len(point) - SUMMARY) // 3):
        low, high, total, count, column = np.inf, -np.inf, 0.0, 0.0, SUMMARY + 3 * channel
        for k in range(first, end):
            source = ring[k & mask]
            if not math.isnan(source[column]):
                low, high = min(low, source[column]), max(high, source[column + 2])
                total += source[column + 1] * source[SAMPLE_COUNT]
                count += source[SAMPLE_COUNT]
        _store_summary(point, channel, low, high, total, count)


@inline
def _store_summary(
    point: Floats, channel: int, low: float, high: float, total: float, count: float
) -> None:
    column = SUMMARY + 3 * channel
    if count:
        point[column], point[column + 1], point[column + 2] = low, total / count, high
    else:
        point[column] = point[column + 1] = point[column + 2] = np.nan
