"""The latest points of one table's streams, in memory until they are written."""

import math
from collections.abc import Iterator

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.detection.detector import Detector
from streamdet.engine.history.records import EPISODE_LEVEL, Chunks, get_point_width
from streamdet.io.batch import Batch
from streamdet.kernels import history as kernels
from streamdet.kernels.history import BRANCHING, CAPTURE_END, COUNTS, LEVEL_COUNT

MIN_LENGTH, MAX_LENGTH = 64, 2**16  # samples in a ring
EPISODE_TIER, TIER_COUNT = 0, 16
_SECOND_TIER = 7  # that of one point per second
_MIN_CHUNK_LENGTH = 32  # a shorter chunk is written again with the points that follow it


def compute_row_bytes(length: int, channels: int) -> int:
    coarse_size = (LEVEL_COUNT - 1) * _get_coarse_length(length) * get_point_width(1, channels)
    return 8 * (length * get_point_width(0, channels) + coarse_size)


def _get_coarse_length(length: int) -> int:
    return max(length // BRANCHING, BRANCHING)


def expand_ranges(starts: Ints, lengths: Ints) -> Ints:
    """The concatenation of `range(start, start + length)` for each pair."""
    offsets = np.repeat(starts - np.cumsum(lengths) + lengths, lengths)
    return np.asarray(offsets + np.arange(len(offsets)))


class Rings:
    """Its rows are those of the table. Rows from `row_count` on have no ring."""

    def __init__(self, detector: Detector) -> None:
        self.channels, self.rate = detector.channels, detector.rate
        self.series_ids = np.zeros(0, np.int64)
        """Zero for a row that is not bound to a series."""
        self.counters = np.zeros((0, kernels.COUNTER_WIDTH), np.int64)
        self.clocks = np.zeros((0, kernels.CLOCK_WIDTH))
        self._saved_counts = np.zeros((0, LEVEL_COUNT), np.int64)
        self._chunk_starts = np.zeros((0, LEVEL_COUNT), np.int64)
        self._raw, self._coarse = self._allocate(0, MIN_LENGTH)
        self._tier = _SECOND_TIER - round(math.log(self.rate or 1, BRANCHING))

    row_count = property(lambda self: len(self._raw))
    length = property(lambda self: self._raw.shape[1])

    def extend_rows(self, count: int) -> None:
        for name in "series_ids", "counters", "clocks", "_saved_counts", "_chunk_starts":
            array = getattr(self, name)
            padding = [(0, count - len(array))] + [(0, 0)] * (array.ndim - 1)
            setattr(self, name, np.pad(array, padding))

    def resize(self, row_count: int, length: int) -> None:
        """Keep the newest points that fit. A ring must not grow, or it would have holes."""
        old_rings = [self._get_rings(level) for level in range(LEVEL_COUNT)]
        rows = np.arange(min(row_count, self.row_count))
        self._raw, self._coarse = self._allocate(row_count, length)
        for level, old in enumerate(old_rings):
            new, counts = self._get_rings(level), self.counters[rows, COUNTS + level]
            lengths = np.minimum(counts, new.shape[1])
            owners, numbers = np.repeat(rows, lengths), expand_ranges(counts - lengths, lengths)
            new[owners, numbers % new.shape[1]] = old[owners, numbers % old.shape[1]]

    def _allocate(self, row_count: int, length: int) -> tuple[Floats, Floats]:
        shape = LEVEL_COUNT - 1, _get_coarse_length(length), get_point_width(1, self.channels)
        raw = np.zeros((row_count, length, get_point_width(0, self.channels)))
        return raw, np.zeros((row_count, *shape))

    def _get_rings(self, level: int) -> Floats:
        return self._coarse[:, level - 1] if level else self._raw

    def append(
        self, batch: Batch, message_times: Floats, trace: Floats, now: float
    ) -> Chunks | None:
        """Return the samples that lie before their row's CAPTURE_END, if there are any."""
        capacity = len(trace) if self.counters[batch.rows, CAPTURE_END].any() else 0
        points, rows = np.empty((capacity, self._raw.shape[2])), np.empty(capacity, np.int64)
        state = self.counters, self.clocks, self._raw, self._coarse
        inputs = batch.rows, batch.offsets, batch.start_indices, message_times, batch.samples, trace
        arguments = *state, *inputs, float(self.rate or np.nan), now, points, rows
        count = kernels.append_batch(*arguments)
        if not count:
            return None
        order = np.argsort(rows[:count], kind="stable")
        owners, lengths = np.unique(rows[:count], return_counts=True)
        return build_episode_chunks(self.series_ids[owners], lengths, points[order])

    def get_points(self, row: int, level: int) -> Floats:
        """A copy of the row's points, oldest first."""
        ring, count = self._get_rings(level)[row], self.counters[row, COUNTS + level]
        return np.asarray(ring[np.arange(max(count - len(ring), 0), count) & (len(ring) - 1)])

    def get_latest_point(self, row: int) -> Floats:
        return np.asarray(self._raw[row, (self.counters[row, COUNTS] - 1) % self.length])

    def find_time(self, row: int, position: int) -> float:
        """The time of a sample, interpolated in the finest level that still has it."""
        ring, count = self._raw[row], self.counters.item(row, COUNTS)
        age = int(self.get_latest_point(row)[kernels.POSITION]) - position
        point = ring[(count - 1 - age) % len(ring)]
        if point[kernels.POSITION] == position:  # as it is unless a gap lies between
            return float(point[kernels.TIME])
        for level in range(LEVEL_COUNT):
            points = self.get_points(row, level)
            if len(points) and points[0, kernels.POSITION] <= position:
                positions, times = points[:, kernels.POSITION], points[:, kernels.TIME]
                if level:
                    positions = np.append(positions, points[-1, kernels.LAST_POSITION])
                    times = np.append(times, points[-1, kernels.LAST_TIME])
                return float(np.interp(position, positions, times))
        oldest = self.get_points(row, 0)[0]
        interval = 1 / self.rate if self.rate else self.clocks[row, kernels.INTERVAL]
        return float(oldest[kernels.TIME] - (oldest[kernels.POSITION] - position) * interval)

    def count_unsaved(self) -> tuple[Ints, Ints]:
        """Both (rows, levels): the unsaved points, and the bytes of those that remain."""
        rings = [self._get_rings(level) for level in range(LEVEL_COUNT)]
        lengths, widths = np.array([ring.shape[1:] for ring in rings]).T
        counts = self.counters[:, COUNTS : COUNTS + LEVEL_COUNT] - self._saved_counts
        return counts, 8 * widths * np.minimum(counts, lengths)

    def take_unsaved(self, rows: Ints, max_count: float = math.inf) -> Iterator[Chunks]:
        """Take the unsaved points of each row and level that has at most `max_count` of them."""
        for level in range(LEVEL_COUNT):
            rings = self._get_rings(level)
            unsaved = self.counters[rows, COUNTS + level] - self._saved_counts[rows, level]
            if not len(owners := rows[(unsaved > 0) & (unsaved <= max_count)]):
                continue
            ends, saved = self.counters[owners, COUNTS + level], self._saved_counts[owners, level]
            oldest, previous = ends - rings.shape[1], self._chunk_starts[owners, level]
            is_extended = (saved - previous < _MIN_CHUNK_LENGTH) & (previous >= oldest)
            starts = np.where(is_extended, previous, np.maximum(saved, oldest))
            self._saved_counts[owners, level], self._chunk_starts[owners, level] = ends, starts
            lengths = ends - starts
            numbers = expand_ranges(starts, lengths) & (rings.shape[1] - 1)
            yield Chunks(
                level,
                min(max(self._tier + level, EPISODE_TIER + 1), TIER_COUNT - 1),
                self.series_ids[owners],
                lengths,
                np.maximum(saved - starts, 0),
                rings[np.repeat(owners, lengths), numbers],
            )

    def finish(self, rows: Ints) -> None:
        """Complete the coarse levels of rows that will get no more samples."""
        kernels.finish_rows(self.counters, self._raw, self._coarse, rows[rows < self.row_count])

    def clear(self, row: int) -> None:
        self.series_ids[row] = self.counters[row] = self.clocks[row] = 0
        self._saved_counts[row] = self._chunk_starts[row] = 0


def build_episode_chunks(series_ids: Ints, lengths: Ints, points: Floats) -> Chunks:
    return Chunks(EPISODE_LEVEL, EPISODE_TIER, series_ids, lengths, 0 * lengths, points)


def compile_kernels(detector: Detector) -> None:
    rings, batch = Rings(detector), Batch.from_samples(np.zeros((1, detector.channels)))
    rings.extend_rows(1)
    rings.resize(1, MIN_LENGTH)
    # A step's arrays are writable, and the shared ones of `from_samples` may not be.
    rings.append(Batch._make(map(np.copy, batch)), np.zeros(1), np.zeros(1), 0.0)
    rings.finish(np.zeros(1, np.int64))
