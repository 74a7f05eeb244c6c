"""One detector's streams: it orders each stream's messages, and passes them to the scorer.

It does no I/O and reads no clock. `now` is the caller's, in seconds from any origin.
"""

import fnmatch
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from copy import copy
from itertools import takewhile
from typing import NamedTuple, Self
from urllib.parse import quote

import numpy as np

from streamdet.arrays import Bools
from streamdet.detection.detector import Detector
from streamdet.detection.events import Event
from streamdet.detection.migration import StateLayout, get_state_layout
from streamdet.detection.transfer import transfer_tables
from streamdet.engine.alignment.early import EarlyChunks
from streamdet.engine.alignment.ordering import Action, Actions, Chunk
from streamdet.engine.alignment.timestamps import (
    DROP_CAUSE,
    StampedValues,
    TimestampFilter,
    describe_set_back,
)
from streamdet.engine.config.limits import Limits
from streamdet.engine.config.schema import DetectorBinding
from streamdet.engine.counters import EngineCounters
from streamdet.engine.ingest.shaping import SampleShaper
from streamdet.engine.processing import silence
from streamdet.engine.processing.rates import RateMonitor
from streamdet.engine.processing.scorer import Scorer
from streamdet.engine.processing.state_table import TAIL_SAMPLES, StateTable, StreamState
from streamdet.engine.processing.workers import WorkerPool
from streamdet.errors import StreamdetError
from streamdet.transports.payloads import FLAT, Message

_MAX_HELD_BYTES = 2**27  # for all held messages together


class SavedDeadlines(NamedTuple):
    """A table's reorder deadlines for some streams, and its totals, for a rollback."""

    deadlines: dict[str, float]
    other_deadline_count: int
    held_bytes: int


class Revision(NamedTuple):
    """How feedback has changed a table from the one that the config gives."""

    digest: str = ""
    """It names the changed detector."""
    stream: str | None = None
    """The only stream of a table that has been split off."""

    @property
    def suffix(self) -> str:
        """It follows the configured detector's fingerprint in the table's key."""
        stream = "" if self.stream is None else f"@{quote(self.stream, safe='')}"
        return f"+{self.digest}{stream}" if self.digest else ""


class StreamTable:
    is_scoring = True
    adds_streams = True
    """Whether a stream's first message adds it. Otherwise another table passes it on."""

    def __init__(
        self,
        watch: DetectorBinding,
        counters: EngineCounters,
        limits: Limits | None = None,
        workers: WorkerPool | None = None,
    ) -> None:
        self.detector, self._counters = watch.detector, counters
        self.base_detector, self.revision = self.detector, Revision()
        self.key = self.base_key = self.format_key(self.detector.fingerprint)
        """Saved state is restored only to a table with the same key."""
        self.states = StateTable(self.detector)
        self.scorer = Scorer(self.detector, self.states, counters, workers or WorkerPool())
        self.rates = RateMonitor(self.detector, counters)
        self._shaper, self._stride = SampleShaper(self.detector), 8 * self.detector.channels
        self._is_out_of_memory = False
        self._deadlines: dict[str, float] = {}  # earliest first
        self._held_bytes = 0
        self.configure(watch.streams, limits or Limits())

    def format_key(self, fingerprint: str) -> str:
        return f"{fingerprint} {self.detector.name}"

    def find_saved_layout(self, key: str, version: int) -> StateLayout | None:
        """The layout of state that was saved under `key`, or None if it is another detector's."""
        layout = get_state_layout(self.detector, version)
        if self.revision.digest:
            return layout if key == self.key else None
        return layout if layout and key == self.format_key(layout.fingerprint) else None

    def derive(self, detector: Detector, revision: Revision) -> Self:
        """An empty table of the same kind, for a revision of its `base_detector`."""
        table, binding = copy(self), DetectorBinding(detector, self.pattern)
        StreamTable.__init__(table, binding, self._counters, self._limits, self.scorer.workers)
        table.base_detector, table.base_key = self.base_detector, self.base_key
        table.key = self.format_key(self.base_detector.fingerprint + revision.suffix)
        table.revision, table.scorer.observers = revision, self.scorer.observers
        return table

    def transfer_streams(self, names: Sequence[str], target: StreamTable) -> None:
        """Move streams, with all that they have learned, to a table of another revision."""
        if not names:
            return
        old, new = self.states, target.states
        streams = [old.streams[name] for name in names]
        rows = [stream.row for stream in streams]
        tables = transfer_tables(self.detector, target.detector, [x[rows] for x in old.tables])
        clocks = old.arrival_times[rows], old.intervals[rows], old.is_silent[rows]
        for stream in streams:
            self.rates.reset_stream(stream)
            self._held_bytes -= stream.held_bytes
            old.remove(stream)
            is_waiting = self._deadlines.pop(stream.name, None) is not None
            target.restore_stream(stream, self.scorer.now, None if is_waiting else math.inf)
        rows = [stream.row for stream in streams]
        new.load_state(rows, np.hstack(tables))
        new.arrival_times[rows], new.intervals[rows], new.is_silent[rows] = clocks
        new.is_dirty[rows] = True

    def claims_stream(self, name: str) -> bool:
        """Whether it would score the stream's next message."""
        return name in self.states.streams or bool(self.adds_streams and self.matches(name))

    def find_stopped(self) -> Bools:
        return self.states.is_live & self.detector.find_stopped(self.states.tables)

    def configure(
        self, pattern: str, limits: Limits, split_tables: Mapping[str, StreamTable] | None = None
    ) -> list[Event]:
        """Set the glob and the limits. Streams that no longer match are dropped.

        `split_tables` are those of this detector's name that have one stream, by its name.
        """
        self.pattern, self._limits = pattern, limits
        match = re.compile(fnmatch.translate(pattern)).match
        self.matches: Callable[[str], object] = match
        """Whether a stream that it does not have is to be added."""
        if self.revision.stream is not None:
            self.matches = lambda x: x == self.revision.stream and self.adds_streams and match(x)
        elif split := split_tables:
            self.matches = lambda x: match(x) and not (x in split and split[x].claims_stream(x))
        self._capacity = max(min(limits.streams, limits.state_bytes // (8 * self.states.width)), 1)
        if pattern == "*":
            return []
        streams = self.states.streams.values()
        return self.drop_streams([stream for stream in streams if not match(stream.name)])

    def process(self, messages: Iterable[Message], now: float = 0.0) -> list[Event]:
        """Score the messages whose streams match `pattern`. Each stream's events are in order."""
        get_stream, add, stride = self.states.streams.get, self.scorer.add, self._stride
        self.scorer.now, tail_bytes = now, TAIL_SAMPLES * stride
        for message in messages:
            stream, values = get_stream(message.stream), message.values
            if stream is None and not self.matches(message.stream):
                continue
            if stride != 8 or message.width != FLAT or message.channels:
                values = self._shape_values(message)
            if not values:
                continue
            if stream is None and (stream := self._add_stream(message.stream)) is None:
                continue
            first, index, count = stream.next_index, message.index, len(values) // stride
            if index is None:
                if (time := message.time) is not None:
                    timestamps = stream.timestamps
                    if not (timestamps and timestamps.accept_regular(values, time, now)):
                        self._filter_by_time(stream, StampedValues(values, time), message.fold)
                        continue
                if stream.held is not None:
                    self._admit_chunk(stream, Chunk(first, count, values, time))
                    continue
            elif index != first or stream.held is not None or stream.early is not None:
                self._admit_chunk(stream, Chunk(index, count, values, message.time))
                continue
            else:
                if (time := message.time) is not None:
                    stream.latest_time, stream.tail_end = time or stream.latest_time, first + count
                    stream.tail = values[-tail_bytes:]
                    if index >= stream.rate_window_end:
                        self.rates.end_window(stream, index, time)
                if first + count > stream.next_checksum_index:
                    stream.record_checksums(Chunk(index, count, values, time))
            stream.next_index = first + count
            add(stream.row, first, count, values, message)
        return self._collect_events()

    def stop_waiting(self, now: float) -> list[Event]:
        """Score the held messages whose reorder timeout has passed."""
        self.scorer.now = now
        while self._deadlines and next(iter(self._deadlines.values())) <= now:
            stream = self.states.streams[next(iter(self._deadlines))]
            self._apply_actions(stream, EarlyChunks.release_held)
            self._deadlines.pop(stream.name, None)
        return self._collect_events()

    def flush(self) -> list[Event]:
        """Score all held messages, and treat the samples before them as missing.

        Far early messages that are not yet due are kept.
        """
        self._release_all_held(keep_early=True)
        return self._collect_events()

    def sweep(self, now: float) -> list[Event]:
        """Report newly silent streams, and drop expired ones."""
        states, events = self.states, []
        silent_rows = silence.find_newly_silent(states, self._limits, now, self.detector.rate)
        states.is_silent[silent_rows] = states.is_dirty[silent_rows] = True
        for stream in map(states.by_row.__getitem__, silent_rows.tolist()):
            nonce, index = states.create_nonce(), stream.next_index
            events.append(self.scorer.create_health_event("silent", stream, nonce, index=index))
            self.rates.reset_stream(stream)
        capacity = self._capacity
        if self._is_out_of_memory:
            capacity = min(len(states.by_row), capacity)
        if len(expired := silence.find_expired(states, self._limits, capacity, now)):
            self._counters.counts["streams expired"] += len(expired)
        return events + self.drop_streams([states.by_row[row] for row in expired.tolist()])

    def drop_streams(self, streams: list[StreamState]) -> list[Event]:
        """Remove `streams`, after scoring their held messages and ending their episodes."""
        for stream in streams:
            self._release_held(stream, keep_early=False)
        for stream in streams:
            self.scorer.end_stream(stream)
            self.rates.reset_stream(stream)
            self.states.remove(stream)
        return self._collect_events()

    def restore_stream(
        self, stream: StreamState, now: float, deadline: float | None = None
    ) -> None:
        """Add a saved stream, by default with a new timeout. The caller fills its row."""
        self.states.add(stream, now)
        self._held_bytes += stream.held_bytes
        self.rates.update_status(stream)
        if stream.is_waiting and deadline != math.inf:
            default = now + self._limits.reorder_seconds
            self._deadlines[stream.name] = default if deadline is None else deadline

    def get_deadline(self, name: str) -> float:
        """Return the stream's reorder deadline, or infinity if it holds no message."""
        return self._deadlines.get(name, math.inf)

    def find_overdue_streams(self, now: float) -> set[str]:
        """The names of the streams that `stop_waiting(now)` would change."""
        return set(takewhile(lambda name: self._deadlines[name] <= now, self._deadlines))

    def discard_held_chunk(self, name: str, chunk: Chunk) -> None:
        stream = self.states.streams[name]
        held_bytes = stream.held_bytes
        stream.held = [other for other in stream.held or () if other is not chunk] or None
        stream.early = [other for other in stream.early or () if other is not chunk] or None
        self._held_bytes += stream.held_bytes - held_bytes
        self.states.is_dirty[stream.row] = True

    def save_deadlines(self, names: Collection[str]) -> SavedDeadlines:
        deadlines = {name: self._deadlines[name] for name in names if name in self._deadlines}
        return SavedDeadlines(deadlines, len(self._deadlines) - len(deadlines), self._held_bytes)

    def restore_deadlines(self, names: Collection[str], saved: SavedDeadlines) -> bool:
        """Undo changes since `save_deadlines(names)`. False if other streams' have changed."""
        current = self.save_deadlines(names)
        if current.other_deadline_count != saved.other_deadline_count:
            return False
        for name in current.deadlines.keys() - saved.deadlines.keys():
            del self._deadlines[name]
        self._deadlines |= saved.deadlines
        self._held_bytes = saved.held_bytes
        return True

    def _add_stream(self, name: str) -> StreamState | None:
        states, limit = self.states, "[limits] allows"
        if len(states.streams) < self._capacity:
            if states.has_memory_for(name):
                self._is_out_of_memory &= len(states.streams) < len(states.by_row)
                stream = StreamState(name=name, nonce=states.create_nonce())
                return states.add(stream, self.scorer.now)
            self._is_out_of_memory, limit = True, "free memory allows"
        cause = f"{self.detector.name} has {len(states.streams)} streams, all that {limit}"
        self._counters.report_trouble("refused messages", f"{cause}, and {name!r} is new")
        return None

    def _shape_values(self, message: Message) -> bytes:
        """Return the message's values as the detector's samples, or b"" after an error."""
        try:
            return self._shaper.shape_values(message)
        except StreamdetError as error:
            self._counters.report_trouble("bad messages", f"stream {message.stream!r}: {error}")
            return b""

    def _filter_by_time(self, stream: StreamState, message: StampedValues, fold: float) -> None:
        timestamps = stream.timestamps = stream.timestamps or TimestampFilter()
        self.states.is_dirty[stream.row] = True
        self._held_bytes -= timestamps.held_bytes
        admission = timestamps.admit(message, fold, self.scorer.now)
        self._held_bytes += timestamps.held_bytes
        self._count_old_samples(stream, admission.dropped_bytes)
        if seconds := admission.set_back_seconds:
            cause = f"stream {stream.name!r}: {describe_set_back(seconds)}"
            self._counters.report_trouble("feed jumps", cause)
        for each in admission.accepted:
            self._add_stamped(stream, each)
        self._limit_held_bytes()

    def _add_stamped(self, stream: StreamState, message: StampedValues) -> None:
        first, count = stream.next_index, len(message.values) // self._stride
        if stream.held is None:
            stream.next_index += count
            accepted = Message(stream.name, message.values, FLAT, None, message.time)
            self.scorer.add(stream.row, first, count, message.values, accepted)
        else:
            self._admit_chunk(stream, Chunk(first, count, message.values, message.time))

    def _count_old_samples(self, stream: StreamState, byte_count: int) -> None:
        if byte_count:
            cause = f"stream {stream.name!r}: {DROP_CAUSE}"
            self._counters.report_trouble(
                "repeated or late samples", cause, byte_count // self._stride
            )

    def _admit_chunk(self, stream: StreamState, chunk: Chunk) -> None:
        self._apply_actions(stream, lambda buffer: buffer.admit(chunk, stream.compare_tail(chunk)))
        self._limit_held_bytes()

    def _limit_held_bytes(self) -> None:
        # While a checkpoint is being copied, only the current messages' streams may change.
        if self._held_bytes > _MAX_HELD_BYTES and not self.states.needs_snapshot.any():
            self._release_all_held(keep_early=False)

    def _release_held(self, stream: StreamState, keep_early: bool) -> None:
        if stream.is_waiting:
            self._apply_actions(stream, lambda buffer: buffer.release_held(is_final=True))
        if stream.early and not keep_early:
            self._apply_actions(stream, EarlyChunks.drop_all)
        if stream.timestamps and stream.timestamps.held_bytes:
            self.states.is_dirty[stream.row] = True
            self._held_bytes -= stream.timestamps.held_bytes
            self._count_old_samples(stream, stream.timestamps.drop_held())

    def _apply_actions(
        self, stream: StreamState, operation: Callable[[EarlyChunks], Actions]
    ) -> None:
        old_index, held_bytes = stream.next_index, stream.held_bytes
        self.states.is_dirty[stream.row] = True
        early = stream.early or []
        for action, chunk in operation(EarlyChunks(stream, early)):
            self._apply_action(action, stream, chunk)
        stream.early = early or None
        self._held_bytes += stream.held_bytes - held_bytes
        if not stream.is_waiting or stream.next_index != old_index:
            self._deadlines.pop(stream.name, None)
        if stream.is_waiting:
            self._deadlines.setdefault(stream.name, self.scorer.now + self._limits.reorder_seconds)

    def _apply_action(self, action: Action, stream: StreamState, chunk: Chunk) -> None:
        expected = stream.next_index
        if action is Action.ACCEPT:
            count = chunk.index + chunk.count - expected
            if chunk.time is not None:
                stream.tail = chunk.values[-TAIL_SAMPLES * self._stride :]
                stream.tail_end = expected + count
                if chunk.index >= stream.rate_window_end:
                    self.rates.end_window(stream, chunk.index, chunk.time)
            return self.scorer.add(stream.row, expected, count, chunk.slice_from(expected), chunk)
        cause = f"stream {stream.name!r} sent index {chunk.index} where {expected} was expected"
        if action is Action.SKIP:
            self._counters.report_trouble("samples lost in gaps", cause, chunk.index - expected)
            self.scorer.add_gap(stream, chunk)
        elif action is Action.REPEAT:
            count = min(chunk.count, expected - chunk.index)
            self._counters.report_trouble("repeated or late samples", cause, count)
        elif action is Action.STRAY:
            self._counters.report_trouble("stray samples", cause, chunk.count)
        else:
            self._counters.report_trouble("restarts", cause)
            self.scorer.end_stream(stream)
            self.states.clear(stream)
            self.rates.reset_stream(stream)
            stream.tail = b""

    def _release_all_held(self, keep_early: bool) -> None:
        for stream in self.states.streams.values():
            self._release_held(stream, keep_early)

    def _collect_events(self) -> list[Event]:
        self.scorer.step()
        events, self.scorer.events = self.scorer.events, []
        return events
