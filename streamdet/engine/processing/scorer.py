"""Batches the streams' samples for the detector's step, and creates its events."""

import zlib
from collections.abc import Sequence
from operator import itemgetter

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.detection.detector import Detector
from streamdet.detection.events import Event, compute_event_id
from streamdet.engine.alignment.buffer import NAN
from streamdet.engine.alignment.ordering import Chunk
from streamdet.engine.counters import EngineCounters
from streamdet.engine.processing import silence
from streamdet.engine.processing.observers import Observer, ScoredBatch
from streamdet.engine.processing.state_table import StateTable, StreamState
from streamdet.engine.processing.workers import WorkerPool
from streamdet.io.batch import Batch
from streamdet.kernels.episodes.crossings import Crossing
from streamdet.transports.filtering import DETECTION_KINDS
from streamdet.transports.payloads import Message

_BATCH_SAMPLES = 2**16  # per worker
_BATCH_NUMBERS, _MAX_BATCH_NUMBERS = 2**22, 2**24  # float64 temporaries: per worker, and in total
_SAMPLE_COPIES = 4  # made by one step

type Origin = Message | Chunk
type Segment = tuple[int, int, int, bytes | memoryview, Origin]
"""A row, the first index, the offset of its end in the batch, the values, and their message."""


class Scorer:
    def __init__(
        self, detector: Detector, states: StateTable, counters: EngineCounters, workers: WorkerPool
    ) -> None:
        self.detector, self._states = detector, states
        self._counters, self.workers = counters, workers
        self.events: list[Event] = []
        self.observers: Sequence[Observer] = ()
        self.now = 0.0
        """The arrival time of the samples that are being added."""
        self._segments: list[Segment] = []
        self._size, self._limit = 0, _compute_batch_samples(detector, workers.count)
        # These three refer to segments by index.
        self._gaps: dict[int, Event] = {}
        self._gap_segments: list[int] = []
        self._message_starts: dict[int, int] = {}  # the first index of a split message

    def add(self, row: int, first: int, count: int, values: bytes, message: Origin) -> None:
        if (size := self._size + count) < self._limit:
            self._size = size
            self._segments.append((row, first, size, values, message))
        else:
            self._add_split(row, first, count, memoryview(values), message)

    def _add_split(
        self, row: int, first: int, count: int, values: memoryview | None, message: Origin
    ) -> None:
        """Add samples, and score each batch that they fill. `values` is None for a gap."""
        channels, start = self.detector.channels, 0
        while start < count:
            end = min(start + self._limit - self._size, count)
            self._message_starts[len(self._segments)] = first
            if values is None:
                self._gap_segments.append(len(self._segments))
                part = memoryview(NAN * ((end - start) * channels))
            else:
                part = values[8 * channels * start : 8 * channels * end]
            self._size += end - start
            self._segments.append((row, first + start, self._size, part, message))
            if self._size == self._limit:
                self.step()
            start = end

    def add_gap(self, stream: StreamState, chunk: Chunk) -> None:
        """Add the gap before `chunk` as missing samples. The middle of a long gap is skipped."""
        id_parts = stream.next_index, chunk.index, zlib.crc32(chunk.values), str(stream.first_time)
        gap = self.create_health_event("gap", stream, *id_parts, index=chunk.index, time=chunk.time)
        self._gaps[len(self._segments)] = gap
        count = min(chunk.index - stream.next_index, self.detector.long_gap)
        # A filter still gives output at the start of a gap.
        head_count = min(chunk.index - stream.next_index - count, self.detector.pipeline.memory)
        self._add_split(stream.row, stream.next_index, head_count, None, chunk)
        self._add_split(stream.row, chunk.index - count, count, None, chunk)

    def create_health_event(
        self,
        kind: str,
        stream: StreamState,
        *id_parts: str | float,
        index: int,
        time: float | None = None,
    ) -> Event:
        """Create a stream health event. `id_parts` make its id unique."""
        name = self.detector.name
        return Event(
            id=compute_event_id(kind, name, stream.name, *id_parts),
            detector=name,
            stream=stream.name,
            event=kind,
            index=index,
            onset=min(stream.next_index, index),
            time=time,
        )

    def step(self) -> None:
        """Score the pending segments. Each stream's events are appended in order."""
        if not self._segments:
            return
        segments, gaps, gap_segments = self._segments, self._gaps, self._gap_segments
        message_starts, self._message_starts = self._message_starts, {}
        self._segments, self._gaps, self._gap_segments, self._size = [], {}, [], 0
        rows, starts, ends, values, messages = zip(*segments, strict=True)
        samples = np.frombuffer(bytearray().join(values)).reshape(-1, self.detector.channels)
        times = np.full(len(rows), np.nan)
        if self.detector.uses_time:
            for i, segment in enumerate(segments):
                times[i] = self._compute_time(segment, message_starts.get(i), segment[1])
        batch = Batch(_to_ints(rows), _to_ints((0, *ends)), _to_ints(starts), times, samples)
        self._states.is_dirty[batch.rows] = True
        if resumed := silence.record_arrivals(self._states, batch.rows, self.now).tolist():
            first_segments = dict(zip(rows[::-1], segments[::-1], strict=True))
            self.events += [self._create_resumed_event(first_segments[row]) for row in resumed]
        self._count_samples(batch, gap_segments)
        crossings, trace = self.workers.step(self.detector, self._states.tables, batch)
        events = [(c[0], self._create_event(c, segments, message_starts)) for c in crossings]
        self.events += [event for _, event in sorted([*gaps.items(), *events], key=itemgetter(0))]
        events = [pair for pair in events if pair[1].event in DETECTION_KINDS]
        if self.observers:
            if not self.detector.uses_time:
                times = self._list_times(segments, messages, message_starts)
            scored = ScoredBatch(self.detector, self._states, batch, trace, events, times)
            for observer in self.observers:
                observer.observe_batch(scored)

    def _list_times(
        self, segments: list[Segment], messages: Sequence[Origin], message_starts: dict[int, int]
    ) -> Floats:
        times = [message.time for message in messages]
        if times[0] is None and times.count(None) == len(times):
            return np.full(len(times), np.nan)
        for i, start in message_starts.items():
            times[i] = self._compute_time(segments[i], start, segments[i][1])
        return np.array(times, float)

    def discard_pending(self) -> None:
        """Discard the unscored samples and the uncollected events."""
        self._segments, self._gaps, self._gap_segments, self._size = [], {}, [], 0
        self._message_starts, self.events = {}, []

    def end_stream(self, stream: StreamState) -> None:
        """Score pending samples and end the open episode, before a stream's state is dropped."""
        self.step()
        self.events += stream.close_open_events()
        for observer in self.observers:
            observer.forget_stream(self.detector.name, stream.name)

    def _create_resumed_event(self, segment: Segment) -> Event:
        row, first, _, _, message = segment
        stream, nonce = self._states.by_row[row], self._states.create_nonce()
        return self.create_health_event("resumed", stream, nonce, index=first, time=message.time)

    def _count_samples(self, batch: Batch, gap_segments: list[int]) -> None:
        self._counters.counts["samples"] += len(batch.samples)
        if np.isfinite(batch.samples).all():
            return
        is_missing = ~self.detector.compute_valid_mask(batch.samples)
        missing = np.add.reduceat(is_missing, batch.offsets[:-1], dtype=int)
        self._counters.counts["samples"] -= int(missing[gap_segments].sum())
        missing[gap_segments] = 0
        if missing.any():
            name = self._states.by_row[batch.rows[missing.argmax()]].name
            cause = f"stream {name!r} in {self.detector.name}"
            self._counters.report_trouble("missing samples", cause, int(missing.sum()))

    def _compute_time(
        self, segment: Segment, message_start: int | None, index: int
    ) -> float | None:
        """The time of sample `index` if the rate is known, and else that of its message."""
        _, first, _, _, message = segment
        if message.time is None or not (rate := self.detector.rate):
            return message.time
        start = next(x for x in (message.index, message_start, first) if x is not None)
        return float(message.time + (index - start) / rate)

    def _create_event(
        self, crossing: Crossing, segments: list[Segment], message_starts: dict[int, int]
    ) -> Event:
        row, _, _, _, message = segment = segments[crossing[0]]
        stream = self._states.by_row[row]
        time = self._compute_time(segment, message_starts.get(crossing[0]), crossing[3])
        salt = stream.nonce if message.index is None else str(stream.first_time or "")
        event = self.detector.create_event(crossing, stream.name, time, salt)
        stream.record_event(event)
        self._states.update_flags(stream)
        return event


def _compute_batch_samples(detector: Detector, worker_count: int) -> int:
    """Return the maximum samples per step, which bounds its memory for any message size."""
    rule = detector.decision_rule
    numbers_per_sample = len(rule.models) + len(rule.tests) + _SAMPLE_COPIES * detector.channels
    number_count = min(_BATCH_NUMBERS * worker_count, _MAX_BATCH_NUMBERS)
    return max(min(_BATCH_SAMPLES * worker_count, number_count // numbers_per_sample), 1)


def _to_ints(values: Sequence[int]) -> Ints:
    return np.fromiter(values, np.int64, len(values))
