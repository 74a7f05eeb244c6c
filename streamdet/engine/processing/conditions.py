"""The streams' present conditions, for sinks that show states as well as events."""

from collections.abc import Collection, Iterable
from itertools import islice

import numpy as np

from streamdet.detection.events import Event
from streamdet.engine.processing.stream_table import StreamTable


def list_silences(tables: Iterable[StreamTable]) -> list[Event]:
    """A `silent` event for each stream that has not resumed."""
    return [
        table.scorer.create_health_event("silent", stream, index=stream.next_index)
        for table in tables
        for stream in map(table.states.by_row.__getitem__, np.flatnonzero(table.states.is_silent))
    ]


def find_conditions(
    tables: Iterable[StreamTable], detector: str, names: Collection[str], limit: int
) -> dict[str, str | None]:
    """See `Host.stream_conditions`. A stream that the engine does not have is silent."""
    conditions: dict[str, str | None] = dict.fromkeys(names, "silent")
    for states in (table.states for table in tables if table.detector.name == detector):
        new_names = (name for name in states.streams if name not in conditions)
        conditions |= dict.fromkeys(list(islice(new_names, max(limit - len(conditions), 0))))
        is_warming_up = states.find_warming_up()
        for stream in filter(None, map(states.streams.get, conditions)):
            condition = "warming_up" if is_warming_up[stream.row] else None
            conditions[stream.name] = "silent" if states.is_silent[stream.row] else condition
    return conditions
