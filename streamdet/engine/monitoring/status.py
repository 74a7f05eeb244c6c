"""The state of the engine and its streams. Its size does not grow with the number of streams."""

import heapq
import time
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np

from streamdet.arrays import Bools
from streamdet.engine.feedback.feedback import Feedback
from streamdet.engine.history.history import History
from streamdet.engine.history.records import Episode
from streamdet.engine.monitoring import metrics
from streamdet.engine.monitoring.engine_view import EngineView
from streamdet.engine.processing.state_table import StreamState
from streamdet.engine.processing.stream_table import StreamTable

_CONDITIONS = "alarmed", "degraded", "silent", "warming_up", "stopped"
_RANK_COUNT = 4  # the first three conditions, in that order, and then the other streams
_CHUNK_ROWS = 4096  # converted to Python objects at a time

type _Flags = dict[StreamTable, dict[str, Bools]]


def build_status(
    engine: EngineView, history: History, feedback: Feedback, substring: str, limit: int
) -> dict[str, Any]:
    counts, flags = dict(engine.counters.counts), _compute_flags(engine.tables)
    sizes = {name: sum(int(x[name].sum()) for x in flags.values()) for name in _CONDITIONS}
    sizes["streams"] = sum(len(table.states.streams) for table in flags)
    open_episodes = history.episodes.open.values()
    sizes["unacknowledged"] = sum(not episode.is_acknowledged for episode in open_episodes)
    found = _find_streams(flags, substring, limit + 1)
    return {
        "clock": time.monotonic(),
        "time": time.time(),
        "cpu_seconds": time.process_time(),
        "faults": metrics.find_faults(engine),
        "work": {kind: counts.pop(kind, 0) for kind in metrics.WORK_COUNTERS},
        "troubles": {kind: count for kind, count in counts.items() if count},
        "sizes": sizes,
        "streams": [_describe_stream(*pair, flags, history, feedback) for pair in found[:limit]],
        "more": len(found) > limit,
    }


def describe_named_stream(
    engine: EngineView, history: History, feedback: Feedback, name: str, detector: str | None
) -> dict[str, Any] | None:
    """As `detector` sees it or, if that does not have the stream, as any other does."""
    tables = [table for table in engine.tables if name in table.states.streams]
    if not (table := max(tables, key=lambda x: x.detector.name == detector, default=None)):
        return None
    stream = table.states.streams[name]
    return _describe_stream(table, stream, _compute_flags([table]), history, feedback)


def describe_episode(episode: Episode) -> dict[str, Any]:
    names = "feature", "direction", "time_scale", "channel", "channel_name"
    end, recovery = episode.end, episode.recovery
    cause = end if end and end.feature else episode.latest
    return {
        "id": episode.id,
        "detector": episode.start.detector,
        "stream": episode.start.stream,
        **{name: getattr(cause, name) for name in names},
        "label": (end or episode.latest).label,
        "summary": (episode.start if end else episode.latest).summary,
        "severity": episode.severity,
        "onset_time": episode.onset.time,
        "start_time": episode.start_time,
        "end_time": recovery and max(recovery.time, episode.start_time),
        "reason": end and end.reason,
        "acknowledged": episode.is_acknowledged,
    }


def _compute_flags(tables: list[StreamTable]) -> _Flags:
    flags = {}
    for table in tables:
        states = table.states
        columns = states.in_episode, states.is_degraded, states.is_silent, states.find_warming_up()
        flags[table] = dict(zip(_CONDITIONS, (*columns, table.find_stopped()), strict=True))
    return flags


def _find_streams(flags: _Flags, text: str, limit: int) -> list[tuple[StreamTable, StreamState]]:
    """The streams whose name contains `text`. The shortest come first, and so an exact match."""
    if not text:
        return list(islice(_iterate_by_rank(flags), limit))
    substring = text.casefold()
    matches = [
        (len(name), name != text, name, number)
        for number, table in enumerate(flags)
        for name in table.states.streams
        if substring in name.casefold()
    ]
    tables = list(flags)
    return [
        (tables[k], tables[k].states.streams[x]) for *_, x, k in heapq.nsmallest(limit, matches)
    ]


def _iterate_by_rank(flags: _Flags) -> Iterator[tuple[StreamTable, StreamState]]:
    last = _RANK_COUNT - 1
    ranks = {
        table: np.select([*x.values()][:last], range(last), last) for table, x in flags.items()
    }
    for rank in range(_RANK_COUNT):
        for table in flags:
            rows = np.flatnonzero(table.states.is_live & (ranks[table] == rank))
            chunks = (rows[k : k + _CHUNK_ROWS].tolist() for k in range(0, len(rows), _CHUNK_ROWS))
            yield from ((table, table.states.by_row[row]) for row in chain.from_iterable(chunks))


def _describe_stream(
    table: StreamTable, stream: StreamState, flags: _Flags, history: History, feedback: Feedback
) -> dict[str, Any]:
    episode = history.episodes.open.get((table.detector.name, stream.name))
    return {
        "detector": table.detector.name,
        "stream": stream.name,
        **{name: bool(flags[table][name][stream.row]) for name in _CONDITIONS},
        "episode": episode and describe_episode(episode),
        "reason": stream.degradation and stream.degradation.reason,
        "muted": stream.name in feedback.muter.muted_streams,
        "index": stream.next_index,
        "idle": time.monotonic() - float(table.states.arrival_times[stream.row]),
    }
