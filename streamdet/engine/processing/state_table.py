"""One detector's streams, each with a row in its state tables."""

import sys
import uuid
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamdet.arrays import Bools, Floats
from streamdet.detection.detector import Detector
from streamdet.detection.events import Event, compute_event_id
from streamdet.engine.alignment.ordering import Chunk, ReorderBuffer
from streamdet.engine.alignment.sampling import Probe, Sampling
from streamdet.engine.alignment.timestamps import TimestampFilter
from streamdet.engine.memory import MemoryAccount
from streamdet.engine.processing.rates import RateEstimate

TAIL_SAMPLES = 8
_STREAM_OVERHEAD = 1500  # bytes of Python objects for a stream, with one waiting event


class StreamState(ReorderBuffer, kw_only=True):
    """The engine's state for one stream, apart from its row in the detector's tables.

    It is stored as an array, so a new field goes last and has a default.
    """

    name: str
    row: int = 0
    nonce: str = ""
    """Makes event ids unique for messages without indexes, which cannot be replays."""
    episode: Event | None = None
    """The latest event of the episode that is open."""
    tail: bytes = b""
    """The last TAIL_SAMPLES samples of the latest message with an index and a time."""
    tail_end: int = 0
    rate_window_end: int = 0
    rate_estimate: RateEstimate | None = None
    timestamps: TimestampFilter | None = None
    """For messages with a time and no index."""
    early: list[Chunk] | None = None
    """The chunks of `EarlyChunks`."""
    degradation: Event | None = None
    """The latest `degraded` event, until the stream is restored."""
    probe: Probe | None = None
    """While a self-starting detector infers the stream's rate."""
    sampling: Sampling | None = None
    """What it has inferred, if the stream's messages have no index."""

    @property
    def is_waiting(self) -> bool:
        """Whether it has chunks to release after the reorder timeout."""
        return bool(self.held or (self.early and self.early[0].index <= self.next_index))

    def get_buffered_chunks(self) -> list[Chunk]:
        return [*(self.held or ()), *(self.early or ())]

    @property
    def held_bytes(self) -> int:
        return super().held_bytes + (self.timestamps.held_bytes if self.timestamps else 0)

    def compare_tail(self, chunk: Chunk) -> bool | None:
        """Whether `chunk` equals `tail` where they overlap. None if they do not overlap."""
        stride = len(chunk.values) // chunk.count
        tail_index = self.tail_end - len(self.tail) // stride
        start, end = max(chunk.index, tail_index), min(chunk.index + chunk.count, self.tail_end)
        if start >= end:
            return None
        expected = self.tail[(start - tail_index) * stride : (end - tail_index) * stride]
        return chunk.values.startswith(expected, (start - chunk.index) * stride)

    def record_event(self, event: Event) -> None:
        """Follow the open episode and the stream's health, from one of the detector's events."""
        if event.event in ("degraded", "restored"):
            self.degradation = event if event.event == "degraded" else None
        elif event.event == "update" and self.episode:  # its onset is that of the further change
            self.episode = msgspec.structs.replace(event, onset=self.episode.onset)
        else:
            self.episode = None if event.event == "end" else event

    def close_open_events(self) -> list[Event]:
        """End the open episode and the degradation, since the state is about to be dropped."""
        open_events, last = {"end": self.episode, "restored": self.degradation}, self.next_index - 1
        self.episode = self.degradation = None
        fields: dict[str, Any] = dict.fromkeys(("time", "score", "threshold"))
        fields |= {"index": last, "onset": last, "reason": "dropped"}
        fields["summary"] = f"{self.name}: the stream's state was dropped."
        return [
            msgspec.structs.replace(
                event, id=compute_event_id(event.id, last), event=kind, **fields
            )
            for kind, event in open_events.items()
            if event
        ]


class StateTable:
    """An unused row is all zero, in `tables` and in the per-row arrays."""

    def __init__(self, detector: Detector) -> None:
        self.streams: dict[str, StreamState] = {}
        self.by_row: list[StreamState] = []
        self.tables = detector.create_tables(1)
        self.width = sum(table.shape[1] for table in self.tables)
        self.removed: list[str] = []
        """The names of removed streams that a checkpoint still contains."""
        self.is_live, self.is_silent = np.zeros(1, bool), np.zeros(1, bool)
        self.in_episode, self.is_degraded = np.zeros(1, bool), np.zeros(1, bool)
        self._health = detector.health
        self.arrival_times, self.intervals = np.zeros(1), np.zeros(1)
        self.is_dirty = np.zeros(1, bool)
        """Whether the row has changed since the last checkpoint began."""
        self.needs_snapshot = np.zeros(1, bool)
        """Whether the checkpoint in progress has yet to copy the row."""
        self.page = np.zeros(1, np.int64)
        """The number of the checkpoint page that contains the row."""
        self._free_rows: list[int] = []
        self._memory = MemoryAccount()
        self._run_id, self._nonce_count = uuid.uuid4().hex[:12], 0

    _FLAGS = "is_live", "is_silent", "in_episode", "is_degraded", "is_dirty", "needs_snapshot"
    _COLUMNS = *_FLAGS, "arrival_times", "intervals", "page"

    def create_nonce(self) -> str:
        self._nonce_count += 1
        return f"{self._run_id}{self._nonce_count:x}"

    def has_memory_for(self, name: str) -> bool:
        is_full = not self._free_rows and len(self.by_row) == len(self.is_live)
        growth_bytes = 8 * self.width * len(self.is_live) if is_full else 0
        return self._memory.can_allocate(self._estimate_bytes(name), growth_bytes)

    def add(self, stream: StreamState, now: float) -> StreamState:
        self._memory.used_bytes += self._estimate_bytes(stream.name)
        if self._free_rows:
            stream.row = self._free_rows.pop()
            self.by_row[stream.row] = stream
        else:
            stream.row = len(self.by_row)
            self.by_row.append(stream)
            if stream.row == len(self.is_live):
                self._grow()
        self.streams[stream.name] = stream
        self.is_live[stream.row], self.arrival_times[stream.row] = True, now
        self.update_flags(stream)
        return stream

    def update_flags(self, stream: StreamState) -> None:
        self.in_episode[stream.row] = stream.episode is not None
        self.is_degraded[stream.row] = stream.degradation is not None

    def find_warming_up(self) -> Bools:
        return np.asarray(self.is_live & self._health.find_warming_up(self.tables))

    def load_state(self, rows: list[int], values: Floats) -> None:
        """Fill `rows` of every table from `values`, the tables concatenated by column."""
        for table in self.tables:
            table[rows], values = values[:, : table.shape[1]], values[:, table.shape[1] :]

    def clear(self, stream: StreamState) -> None:
        for table in self.tables:
            table[stream.row] = 0
        self.in_episode[stream.row] = self.is_degraded[stream.row] = False

    def remove(self, stream: StreamState) -> None:
        if self.page[stream.row]:
            self.removed.append(stream.name)
        del self.streams[stream.name]
        self._memory.used_bytes -= self._estimate_bytes(stream.name)
        self.clear(stream)
        for name in self._COLUMNS:
            getattr(self, name)[stream.row] = 0
        self._free_rows.append(stream.row)

    def _estimate_bytes(self, name: str) -> int:
        return 8 * self.width + sys.getsizeof(name) + _STREAM_OVERHEAD

    def _grow(self) -> None:
        for index, table in enumerate(self.tables):
            self.tables[index] = _double_rows(table)
        for name in self._COLUMNS:
            setattr(self, name, _double_rows(getattr(self, name)))


def _double_rows(array: NDArray[Any]) -> NDArray[Any]:
    larger = np.zeros((2 * len(array), *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger
