"""Converts a table's streams to checkpoint pages, and restores them.

A checkpoint adds pages for the changed rows, and a later page overrides an earlier one. Rows are
copied one page at a time while scoring continues. Copy-on-write keeps the snapshot consistent with
the moment when the checkpoint began.
"""

import time
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from streamdet.arrays import Ints
from streamdet.detection.events import Event
from streamdet.detection.migration import StateLayout
from streamdet.engine.checkpoint.store import VERSION, CheckpointStore, Page
from streamdet.engine.processing.state_table import StateTable, StreamState
from streamdet.engine.processing.stream_table import StreamTable
from streamdet.errors import StreamdetError
from streamdet.transports.payloads import Message

_MAX_PAGE_BYTES, _MAX_PAGE_ROWS = 2**21, 2048
_MAX_EXCESS_PAGES = 64


class _PageHead(msgspec.Struct):
    streams: list[StreamState]
    removed: list[str]


class IncrementalSnapshot:
    """The pages that store one table."""

    def __init__(self, rows: StateTable, page_numbers: Iterator[int]) -> None:
        self._rows, self._page_numbers = rows, page_numbers
        self._rows_per_page = min(max(_MAX_PAGE_BYTES // (8 * rows.width), 1), _MAX_PAGE_ROWS)
        self._pending_rows: Ints = np.zeros(0, np.int64)
        self.row_counts: dict[int, int] = {}
        """By page number, oldest first."""
        self.new_pages: dict[int, Page] = {}

    @property
    def has_changes(self) -> bool:
        return bool(self._rows.removed or self._rows.is_dirty.any())

    def begin(self) -> None:
        rows = self._rows
        rows.needs_snapshot, rows.is_dirty = rows.is_dirty, rows.needs_snapshot
        self._compact_oldest_pages()
        self._pending_rows = np.flatnonzero(rows.needs_snapshot)
        if rows.removed:
            self._copy_rows(self._pending_rows[:0])

    def copy_before_write(self, messages: Sequence[Message]) -> None:
        """Copy the pending rows that `messages` will modify."""
        get_stream = self._rows.streams.get
        streams = (get_stream(message.stream) for message in messages)
        affected = np.unique([stream.row for stream in streams if stream] or [0])
        pending = affected[self._rows.needs_snapshot[affected]]
        for start in range(0, len(pending), self._rows_per_page):
            self._copy_rows(pending[start : start + self._rows_per_page])

    def copy_next_page(self) -> bool:
        """Copy one page of pending rows. Returns whether any remain."""
        self._pending_rows = self._pending_rows[self._rows.needs_snapshot[self._pending_rows]]
        if len(self._pending_rows):
            self._copy_rows(self._pending_rows[: self._rows_per_page])
        return len(self._pending_rows) > self._rows_per_page

    def finish(self) -> list[int]:
        """Return the pages to keep. Only the oldest are dropped, so removals stay in effect."""
        live_pages = self._rows.page[self._rows.page > 0]
        oldest = live_pages.min() if len(live_pages) else np.inf
        self.row_counts = {page: n for page, n in self.row_counts.items() if page >= oldest}
        return list(self.row_counts)

    def _compact_oldest_pages(self) -> None:
        """Rewrite idle streams that keep old pages alive, so that the file stays bounded."""
        rows, stream_count = self._rows, len(self._rows.streams)
        # Tolerate half of the stored rows being stale, and pages that are 1/8 full on average.
        excess_rows = sum(self.row_counts.values()) - 2 * stream_count
        max_pages = _MAX_EXCESS_PAGES + 8 * stream_count // self._rows_per_page
        excess_pages = len(self.row_counts) - max_pages
        last_page = 0
        for number, size in self.row_counts.items():
            if excess_rows <= 0 and excess_pages <= 0:
                break
            last_page, excess_rows, excess_pages = number, excess_rows - size, excess_pages - 1
        if last_page:
            rows.needs_snapshot |= rows.is_live & (rows.page <= last_page)

    def _copy_rows(self, row_indices: Ints) -> None:
        rows, number = self._rows, next(self._page_numbers)
        head = _PageHead([rows.by_row[row] for row in row_indices.tolist()], rows.removed[:])
        # A silent stream stores the Unix time of its last arrival, so that it expires on time.
        clock_offset = time.time() - time.monotonic()
        arrival_times = rows.is_silent[row_indices] * (
            rows.arrival_times[row_indices] + clock_offset
        )
        columns = [table[row_indices] for table in rows.tables]
        columns += [rows.intervals[row_indices, None], arrival_times[:, None]]
        body = np.concatenate(columns, 1, dtype="<f8")
        self.new_pages[number] = Page(msgspec.msgpack.encode(head), body.ravel().view("u1").data)
        self.row_counts[number] = len(row_indices) + len(head.removed)
        rows.needs_snapshot[row_indices], rows.page[row_indices] = False, number
        del rows.removed[:]


def _read_newest_pages(
    store: CheckpointStore, pages: list[int]
) -> Iterator[tuple[int, _PageHead, list[int], bytes]]:
    """Yield (number, head, indices of the streams that no later page overrides, body)."""
    seen: set[str] = set()
    for number in reversed(pages):
        head, body = store.read_page(number, _PageHead)
        yield number, head, [k for k, s in enumerate(head.streams) if s.name not in seen], body
        seen.update(head.removed, (stream.name for stream in head.streams))


def restore_table(
    store: CheckpointStore,
    pages: list[int],
    layout: StateLayout,
    table: StreamTable,
    snapshot: IncrementalSnapshot,
    now: float,
) -> None:
    """Fill `table`. The next checkpoint replaces all pages of an older format version."""
    rows = table.states
    for number, head, indices, body in _read_newest_pages(store, pages):
        if len(body) != 8 * len(head.streams) * (layout.width + 2):
            raise StreamdetError(f"the state file {store.path} does not fit {table.detector.name}")
        for index in indices:
            table.restore_stream(stream := head.streams[index], now)
            if stream.timestamps:
                stream.timestamps.reset_arrival_times(now)
        row_indices = [head.streams[index].row for index in indices]
        saved = np.frombuffer(body, "<f8").reshape(-1, layout.width + 2)[indices]
        rows.load_state(row_indices, layout.convert_rows(saved[:, :-2]))
        rows.intervals[row_indices], arrival_times = saved[:, -2:].T
        rows.is_silent[row_indices] = arrival_times > 0
        rows.arrival_times[row_indices] -= (arrival_times > 0) * np.maximum(
            time.time() - arrival_times, 0
        )
        if store.version == VERSION:
            rows.page[row_indices] = number
            snapshot.row_counts[number] = len(head.streams) + len(head.removed)
        else:
            rows.is_dirty[row_indices] = True
    snapshot.row_counts = dict(sorted(snapshot.row_counts.items()))


def build_end_events(store: CheckpointStore, pages: list[int]) -> list[Event]:
    """Return an `end` for each open episode of a changed or removed detector."""
    return [
        event
        for _, head, indices, _ in _read_newest_pages(store, pages)
        for index in indices
        for event in head.streams[index].close_open_events()
    ]
