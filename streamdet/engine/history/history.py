"""Writes the history on a thread of its own, and answers queries from disk and memory together."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.events import Event
from streamdet.engine.config.schema import HistorySettings
from streamdet.engine.counters import EngineCounters
from streamdet.engine.history.episodes import EpisodeLog
from streamdet.engine.history.records import (
    EPISODE_LEVEL,
    Chunks,
    Episode,
    Series,
    StreamKey,
)
from streamdet.engine.history.samples import CONTEXT_SAMPLES, SampleCollector, merge_chunks
from streamdet.engine.history.store import HistoryStore
from streamdet.engine.history.stretches import Stretch
from streamdet.errors import StreamdetError
from streamdet.kernels.history import BRANCHING, LEVEL_COUNT, POSITION, TIME
from streamdet.transports.filtering import DETECTION_KINDS

MAX_READ_VALUES = 2**22  # of one level, in an export
_MEMORY_STORE_BYTES = 2**25  # the budget of a history without a file
_TICK_SECONDS, _MIN_WRITE_INTERVAL_SECONDS, _MAX_WRITE_INTERVAL_SECONDS = 0.2, 1.0, 60.0
_MAX_OVERHEAD = 0.01  # the fraction of a core that writing the rings may take
_BURST_SECONDS = 16  # of `write_rate` that one write may use
_MAX_PENDING_EVENTS = 100_000
_PRUNE_INTERVAL_SECONDS = 600.0


class NotFoundError(StreamdetError):
    """The request names something that does not exist."""


class History:
    def __init__(
        self,
        settings: HistorySettings,
        counters: EngineCounters,
        get_detector_names: Callable[[], Collection[str]],
    ) -> None:
        self.settings, self._counters = settings, counters
        budget = settings.disk_bytes if settings.path else _MEMORY_STORE_BYTES
        self._store = HistoryStore(settings.path, budget)
        self.samples = SampleCollector(
            settings, counters, self._store.read_series(), get_detector_names
        )
        self.episodes = EpisodeLog(self._store.read_open_episodes())
        self._events: deque[Event] = deque(maxlen=_MAX_PENDING_EVENTS)
        self._thread = ThreadPoolExecutor(1, "history")
        self.is_failing = False
        self.write_seconds = 0.0
        """The CPU time of the periodic writes of samples and coarse values."""

    def reconcile(self, open_events: Mapping[StreamKey, Event]) -> None:
        """Agree with a restored state, which after a crash may be older or newer."""
        self.episodes.reconcile(open_events)
        for key in open_events.keys() - self.episodes.open.keys():
            event, recent = open_events[key], self._store.read_episodes(key[1], 16)
            if same := [x for x in recent if x.key == key and x.start.onset == event.onset]:
                self.episodes.reopen(same[0])
            else:
                self.episodes.add_event(event, self.samples.find_series(*key), None)

    def add_events(self, events: Sequence[Event]) -> None:
        self._events += events
        for event in events:
            if event.event in DETECTION_KINDS:
                series = self.samples.find_series(event.detector, event.stream)
                self.episodes.add_event(event, series, self.samples.marks.pop(event.id, None))

    async def write_periodically(self) -> None:
        """Events are written at once. The rings are written as often as _MAX_OVERHEAD allows."""
        rate, allowance = self.settings.write_rate, math.inf
        last_time = due_time = prune_time = time.monotonic()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if (now := time.monotonic()) < due_time:
                await self._write_pending()
                continue
            allowance = min(allowance + rate * (now - last_time), rate * _BURST_SECONDS)
            start_time, last_time = time.thread_time(), now
            chunks = self.samples.take_unsaved(allowance)
            allowance -= sum(
                8 * x.points.shape[1] * int(np.sum(x.lengths - x.stored_lengths)) for x in chunks
            )
            cost = time.thread_time() - start_time
            cost += await self._write_pending(chunks)
            self.write_seconds += cost
            interval = max(cost / _MAX_OVERHEAD, _MIN_WRITE_INTERVAL_SECONDS)
            due_time = now + min(interval, _MAX_WRITE_INTERVAL_SECONDS)
            if now >= prune_time + _PRUNE_INTERVAL_SECONDS:
                prune_time = now
                await self._prune_series()

    async def close(self) -> None:
        await self._write_pending(self.samples.take_unsaved(math.inf, is_final=True))
        self._thread.shutdown()
        self._store.close()

    async def _run[T](self, function: Callable[[], T]) -> T:
        # A cancelled caller must not cancel a write that has taken its data from memory.
        return await asyncio.shield(asyncio.wrap_future(self._thread.submit(function)))

    async def _write_pending(self, ring_chunks: Sequence[Chunks] = ()) -> float:
        """Return the CPU time of the write."""
        series, chunks = self.samples.take_pending()
        episodes, events = self.episodes.take_changed(), list(self._events)
        self._events.clear()
        self.samples.marks.clear()  # any that remain are of a batch that was rolled back
        chunks += ring_chunks
        if not (series or chunks or episodes or events):
            return 0.0
        return await self._run(partial(self._write, series, episodes, events, chunks))

    def _write(
        self,
        series: list[Series],
        episodes: list[Episode],
        events: list[Event],
        unmerged: list[Chunks],
    ) -> float:
        start_time = time.thread_time()
        try:
            self._store.write_episodes(episodes)
            self._store.write_events(events)
            self._store.write_series(series)
            for chunks in merge_chunks(unmerged):
                self._store.write_chunks(chunks)
            self.is_failing = False
        except StreamdetError as error:
            self.is_failing = True
            self._counters.report_trouble("failed writes", str(error))
        return time.thread_time() - start_time

    async def _prune_series(self) -> None:
        try:
            ids = self.samples.remove_unused_series(
                await self._query(self._store.find_empty_series)
            )
            await self._run(partial(self._store.delete_series, ids))
        except StreamdetError as error:
            self._counters.report_trouble("failed writes", str(error))

    async def _query[T](self, function: Callable[[], T]) -> T:
        await self._write_pending()
        return await self._run(function)

    async def read_events(self, stream: str | None, limit: int) -> list[Event]:
        return await self._query(partial(self._store.read_events, stream, limit))

    async def read_episodes(self, stream: str | None, limit: int) -> list[Episode]:
        return await self._query(partial(self._store.read_episodes, stream, limit))

    async def find_episode(self, prefix: str) -> Episode:
        """The episode whose id begins with `prefix`."""
        episodes = await self._query(partial(self._store.find_episodes, prefix))
        if len(episodes) > 1:
            raise StreamdetError(f"several episodes have an id that begins with {prefix!r}")
        if not episodes:
            raise NotFoundError(f"the history has no episode with the id {prefix!r}")
        return episodes[0]

    async def set_acknowledged(self, episode: Episode, is_acknowledged: bool) -> None:
        await self._query(partial(self._store.set_acknowledged, episode.id, is_acknowledged))
        for record in episode, self.episodes.open.get(episode.key):
            if record and record.id == episode.id:
                record.is_acknowledged = is_acknowledged

    def get_series(self, stream: str, detector: str | None) -> Series:
        """Without a `detector` that has seen the stream, the series that was bound last."""
        if not (all_series := self.samples.list_series(stream)):
            raise NotFoundError(f"the history has no samples of the stream {stream!r}")
        return self.samples.find_series(detector or "", stream) or all_series[-1]

    async def find_recent_times(self, series: Series, sample_count: int) -> tuple[float, float]:
        """The times of the first and the last of its latest `sample_count` samples, or fewer."""
        if times := self.samples.find_recent_times(series, sample_count):
            return times
        recent = await self.read_stretch(series, -math.inf, math.inf, sample_count // BRANCHING + 1)
        latest = float(recent.times.max()) if len(recent.times) else time.time()
        is_included = recent.sample_counts[::-1].cumsum()[::-1] <= sample_count
        return float(recent.times[is_included].min(initial=latest)), latest

    async def read_stretch(self, series: Series, start: float, end: float, limit: int) -> Stretch:
        """Each level gives about `limit` of its newest points, and coarser ones give the rest."""
        read_levels = self._prepare_read(series, start, end, limit)
        return await self._query(lambda: Stretch.from_levels(read_levels(), start, end))

    def _prepare_read(
        self, series: Series, start: float, end: float, limit: int
    ) -> Callable[[], dict[int, Floats]]:
        """Copy the points in memory, and return a function for the store's thread."""
        all_levels = range(EPISODE_LEVEL, LEVEL_COUNT)
        in_memory = {level: self.samples.get_points(series, level) for level in all_levels}

        def read_points(level: int) -> Floats:
            if (recent := in_memory[level]) is None:
                return self._store.read_points(series, level, start, end, limit)
            recent = recent[recent[:, TIME] <= end][-limit:]
            if len(recent) == limit or (len(recent) and recent[0, TIME] < start):
                return recent
            return np.concatenate(
                [self._store.read_points(series, level, start, end, limit), recent]
            )

        def read_levels() -> dict[int, Floats]:
            levels = {level: read_points(level) for level in all_levels}
            levels[0] = np.concatenate([levels.pop(EPISODE_LEVEL), levels[0]])
            return levels

        return read_levels

    async def read_episode(
        self, episode: Episode, before: int = CONTEXT_SAMPLES, after: int = 0
    ) -> tuple[Series, Stretch]:
        """The episode's samples, with up to `before` and `after` more on either side."""
        if not (series := self.samples.series.get(episode.series_id or 0)):
            raise NotFoundError(f"the history no longer has the samples of episode {episode.id}")
        onset, limit = episode.onset, MAX_READ_VALUES // series.channels
        end_position = episode.end_position + after
        end_time = max(episode.recovery.time if episode.recovery else math.inf, episode.start_time)
        if after and episode.recovery:  # twice the mean interval allows for jitter
            sample_count = max(episode.end_position - onset.position - 1, 1)
            end_time += 2 * after * (end_time - onset.time) / sample_count
        earlier = (
            await self._query(self._prepare_read(series, -math.inf, onset.time, before + 1))
        )[0]
        earlier = earlier[earlier[:, POSITION] >= onset.position - before]
        start_time = float(earlier[:, TIME].min(initial=onset.time))
        stretch = await self.read_stretch(series, start_time, end_time, limit)
        positions = stretch.positions
        return series, stretch.select(
            (positions >= onset.position - before) & (positions < end_position)
        )
