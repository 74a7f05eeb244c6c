"""Binds the tables' rows to series, and collects their points for the store."""

import math
import time
from collections.abc import Callable, Collection, Sequence

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.events import Event
from streamdet.engine.config.schema import HistorySettings
from streamdet.engine.counters import EngineCounters
from streamdet.engine.history import rings as ring_buffers
from streamdet.engine.history.records import Chunks, Mark, Series, StreamKey
from streamdet.engine.history.rings import MAX_LENGTH, MIN_LENGTH, Rings, compute_row_bytes
from streamdet.engine.processing.observers import ScoredBatch
from streamdet.engine.processing.state_table import StateTable, StreamState
from streamdet.kernels.history import CAPTURE_END, COUNTS, HAS_TIMESTAMPS, POSITION, RUN_START, TIME

CONTEXT_SAMPLES = 1000  # kept before and after an episode
MAX_EPISODE_SAMPLES = 100_000  # kept after an episode's `start`, and after each `update`
_MAX_PENDING_FRACTION = 1 / 4  # of `memory_bytes`; the rings have the rest


class SampleCollector:
    """An observer of scored batches. `get_detector_names` lists the configured detectors."""

    def __init__(
        self,
        settings: HistorySettings,
        counters: EngineCounters,
        saved_series: Sequence[Series],
        get_detector_names: Callable[[], Collection[str]],
    ) -> None:
        self._memory_bytes, self._counters = settings.memory_bytes, counters
        self._get_detector_names = get_detector_names
        self.series = {series.id: series for series in saved_series}
        self._series_by_stream: dict[str, list[Series]] = {}
        for series in saved_series:
            self._series_by_stream.setdefault(series.stream, []).append(series)
        self._last_id = max(self.series, default=0)
        self._rings: dict[StateTable, Rings] = {}
        self._bindings: dict[StreamKey, tuple[Rings, int]] = {}
        self._length = MAX_LENGTH
        self._changed_series: dict[int, Series] = {}
        self._pending: list[Chunks] = []
        self._pending_bytes = 0
        self.marks: dict[str, tuple[Mark, float]] = {}
        """By the id of an event that is not yet published: its onset, and its own time."""

    def observe_batch(self, scored: ScoredBatch) -> None:
        detector, states, batch, trace, events, message_times = scored
        rings = self._rings.get(states)
        if rings is None or len(rings.series_ids) < len(states.is_live):
            rings = self._rings.setdefault(states, Rings(detector))
            rings.extend_rows(len(states.is_live))
            self._allocate_memory()
        new_rows = batch.rows[rings.series_ids[batch.rows] == 0]
        new_rows = np.unique(new_rows[new_rows < rings.row_count]) if len(new_rows) else new_rows
        for row in new_rows.tolist():
            self._bind_row(rings, detector, states.by_row[row])
        located = [
            (event, row, self.series[rings.series_ids.item(row)])
            for segment, event in events
            if (row := batch.rows.item(segment)) < rings.row_count
        ]
        for event, row, series in located:
            if event.event in ("start", "update"):
                self._begin_capture(rings, row, series, event)
            elif event.event == "end":
                capture_end = series.compute_position(event.index) + CONTEXT_SAMPLES
                rings.counters[row, CAPTURE_END] = min(
                    rings.counters[row, CAPTURE_END], capture_end
                )
        if captured := rings.append(batch, message_times, trace, time.time()):
            self._add_pending(captured)
        for row in new_rows.tolist():
            series = self.series[rings.series_ids.item(row)]
            series.has_timestamps = bool(rings.clocks.item(row, HAS_TIMESTAMPS))
        for event, row, series in located:
            onset, position = map(series.compute_position, (event.onset, event.index))
            mark = Mark(onset, rings.find_time(row, onset))
            self.marks[event.id] = mark, rings.find_time(row, position)

    def forget_stream(self, detector: str, stream: str) -> None:
        if series := self.release_stream((detector, stream)) or self.find_series(detector, stream):
            series.nonce = ""  # so that its next sample begins a run
            self._changed_series[series.id] = series

    def release_stream(self, key: StreamKey) -> Series | None:
        """Unbind the stream from its row, which it is about to leave."""
        if not (binding := self._bindings.pop(key, None)):
            return None
        rings, row = binding
        series, rows = self.series[rings.series_ids.item(row)], np.array([row])
        rings.finish(rows)
        for chunks in rings.take_unsaved(rows):
            self._add_pending(chunks)
        rings.clear(row)
        return series

    def find_series(self, detector: str, stream: str) -> Series | None:
        candidates = reversed(self._series_by_stream.get(stream, ()))
        return next((series for series in candidates if series.detector == detector), None)

    def list_series(self, stream: str) -> Sequence[Series]:
        return self._series_by_stream.get(stream, ())

    def get_points(self, series: Series, level: int) -> Floats | None:
        """Those in memory."""
        rings, row = self._bindings.get((series.detector, series.stream), (None, 0))
        is_bound = rings and level >= 0 and rings.series_ids[row] == series.id
        return rings.get_points(row, level) if rings and is_bound else None

    def find_recent_times(self, series: Series, sample_count: int) -> tuple[float, float] | None:
        """Those of the latest `sample_count` samples. None unless they came since it was bound."""
        rings, row = self._bindings.get((series.detector, series.stream), (None, 0))
        if (
            not rings
            or rings.series_ids[row] != series.id
            or rings.counters[row, COUNTS] < sample_count
        ):
            return None
        position, latest = rings.get_latest_point(row)[[POSITION, TIME]].tolist()
        return min(rings.find_time(row, int(position) - sample_count + 1), latest), latest

    def remove_unused_series(self, empty_ids: Sequence[int]) -> list[int]:
        """Forget those of the series that no stream is using, and return their ids."""
        removed = []
        for series in filter(None, map(self.series.get, empty_ids)):
            if (series.detector, series.stream) not in self._bindings and not self._pending:
                removed.append(self.series.pop(series.id).id)
                self._changed_series.pop(series.id, None)
                self._series_by_stream[series.stream].remove(series)
                if not self._series_by_stream[series.stream]:
                    del self._series_by_stream[series.stream]
        return removed

    def take_pending(self) -> tuple[list[Series], list[Chunks]]:
        """The changed series, and the points that are no longer in a ring."""
        series, self._changed_series = list(self._changed_series.values()), {}
        chunks, self._pending, self._pending_bytes = self._pending, [], 0
        return series, chunks

    def take_unsaved(self, max_bytes: float, is_final: bool = False) -> list[Chunks]:
        """The rings' new points. Slow streams and coarse levels have priority for `max_bytes`."""
        self._rings = {states: x for states, x in self._rings.items() if x.series_ids.any()}
        if not (all_rings := list(self._rings.values())):
            return []
        bound_rows = [np.flatnonzero(rings.series_ids) for rings in all_rings]
        for rings, rows in zip(all_rings, bound_rows, strict=True) if is_final else ():
            rings.finish(rows)
        counts, sizes = np.concatenate([rings.count_unsaved() for rings in all_rings], 1)
        max_count = math.inf
        if sizes.sum() > max_bytes:
            order = np.argsort(counts, None)
            first_excluded = np.searchsorted(np.cumsum(sizes.flat[order]), max_bytes, "right")
            max_count = int(counts.flat[order[first_excluded]]) - 1
        return [
            chunks
            for rings, rows in zip(all_rings, bound_rows, strict=True)
            for chunks in rings.take_unsaved(rows, max_count)
        ]

    def _allocate_memory(self) -> None:
        """Give every row a ring of the same length. Rings only ever become shorter."""
        available, all_rings = (
            self._memory_bytes * (1 - _MAX_PENDING_FRACTION),
            self._rings.values(),
        )
        while self._length > MIN_LENGTH and available < sum(
            len(x.series_ids) * compute_row_bytes(self._length, x.channels) for x in all_rings
        ):
            self._length //= 2
        available -= sum(
            x.row_count * compute_row_bytes(self._length, x.channels) for x in all_rings
        )
        for rings in all_rings:
            row_bytes = compute_row_bytes(self._length, rings.channels)
            missing = len(rings.series_ids) - rings.row_count
            added = max(min(missing, int(available // row_bytes)), 0)
            available -= added * row_bytes
            if added < missing:
                cause = f"[history] `memory_bytes` allows {rings.row_count + added} in a detector"
                self._counters.report_trouble("streams without history", cause)
            if self._length < rings.length:  # its oldest unsaved points would be lost
                for chunks in rings.take_unsaved(np.flatnonzero(rings.series_ids)):
                    self._add_pending(chunks)
            if added or self._length != rings.length:
                rings.resize(rings.row_count + added, self._length)

    def _bind_row(self, rings: Rings, detector: Detector, stream: StreamState) -> None:
        self.release_stream(key := (detector.name, stream.name))
        series = self._choose_series(detector, stream.name)
        if series.nonce != stream.nonce:
            series.begin_run(stream.nonce)
        series.detector, series.channel_names = detector.name, tuple(detector.channel_names)
        series.rate, series.threshold = detector.rate, detector.threshold
        self._bindings[key], self._changed_series[series.id] = (rings, stream.row), series
        rings.series_ids[stream.row] = series.id
        rings.counters[stream.row, RUN_START] = series.compute_position(0)
        if episode := stream.episode:  # it may have been open at a restart
            capture_end = series.compute_position(episode.index) + MAX_EPISODE_SAMPLES
            rings.counters[stream.row, CAPTURE_END] = capture_end

    def _choose_series(self, detector: Detector, stream: str) -> Series:
        """The detector's own, or that of a detector which has been removed, or a new one."""
        all_series = self._series_by_stream.setdefault(stream, [])
        matches = [series for series in all_series if series.channels == detector.channels]
        own = [series for series in matches if series.detector == detector.name]
        if own or (own := [x for x in matches if x.detector not in self._get_detector_names()]):
            all_series.remove(series := own[-1])
        else:
            self._last_id += 1
            series = self.series[self._last_id] = Series(
                id=self._last_id, detector=detector.name, stream=stream, channels=detector.channels
            )
        all_series.append(series)
        return series

    def _begin_capture(self, rings: Rings, row: int, series: Series, event: Event) -> None:
        """Keep the samples from before the event's onset, and have the kernel copy later ones."""
        first = series.compute_position(event.onset) - CONTEXT_SAMPLES
        points = rings.get_points(row, 0)
        points = points[points[:, POSITION] >= max(first, rings.counters[row, CAPTURE_END])]
        if len(points):
            ids, lengths = np.array([series.id]), np.array([len(points)])
            self._add_pending(ring_buffers.build_episode_chunks(ids, lengths, points))
        capture_end = series.compute_position(event.index) + MAX_EPISODE_SAMPLES
        rings.counters[row, CAPTURE_END] = capture_end

    def _add_pending(self, chunks: Chunks) -> None:
        if self._pending_bytes > _MAX_PENDING_FRACTION * self._memory_bytes:
            cause = "the disk cannot keep up"
            return self._counters.report_trouble("history lost", cause, len(chunks.points))
        self._pending.append(chunks)
        self._pending_bytes += chunks.points.nbytes


def merge_chunks(all_chunks: Sequence[Chunks]) -> list[Chunks]:
    """Join those that one statement can write, and each series' runs of an episode's samples."""
    groups: dict[tuple[int, int, int], list[Chunks]] = {}
    for chunks in all_chunks:
        groups.setdefault((chunks.level, chunks.tier, chunks.points.shape[1]), []).append(chunks)
    merged = []
    for (level, tier, _), group in groups.items():
        ids, lengths, stored, points = map(np.concatenate, list(zip(*group, strict=True))[2:])
        if level < 0:
            owners = np.repeat(ids, lengths)
            ids, lengths = np.unique(owners, return_counts=True)
            stored, points = 0 * lengths, points[np.argsort(owners, kind="stable")]
        merged.append(Chunks(level, tier, ids, lengths, stored, points))
    return merged
