"""Routes events to sinks: the journal, each sink's cursors, and an outbox per open sink."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping, Sequence

from msgspec.structs import replace

from streamdet.detection.events import Event
from streamdet.engine.counters import EngineCounters
from streamdet.engine.delivery.cursor import Cursor
from streamdet.engine.delivery.journal import MAX_UNSAVED_EVENTS, Journal
from streamdet.engine.delivery.outbox import Outbox
from streamdet.transports.contract import Sink

_CLOSE_TIMEOUT = 3.0  # seconds


class Dispatcher:
    def __init__(self, counters: EngineCounters) -> None:
        self.journal, self._counters = Journal(), counters
        self.outboxes: dict[str, Outbox] = {}
        self.route_events: Callable[[Sequence[Event]], Sequence[Event]] = lambda events: events
        """It sees every event, and returns those for the sinks."""
        self.broken_pipes: list[str] = []
        """The addresses of the closed sinks whose pipe had lost its only reader."""
        self._cursors: dict[str, list[Cursor]] = {}  # one for each queue, for closed sinks too

    def restore_positions(self, positions: Sequence[Mapping[str, int]]) -> None:
        """Restore the result of `get_positions`. A missing entry means that no event waits."""
        pairs = list(zip(self.journal.queues, positions, strict=True))
        for name in positions[0]:
            self._cursors[name] = [Cursor(q, saved.get(name, q.end)) for q, saved in pairs]

    def get_positions(self) -> list[dict[str, int]]:
        """For each queue and sink, return the number of the first unconfirmed event."""
        for outbox in self.outboxes.values():
            outbox.update_cursors()
        return [
            {name: cursors[index].position for name, cursors in self._cursors.items()}
            for index in range(len(self.journal.queues))
        ]

    def count_waiting(self) -> dict[str, int]:
        """Count each sink's unconfirmed events."""
        for outbox in self.outboxes.values():
            outbox.update_cursors()
        return {
            name: sum(cursor.count_waiting(cursor.queue.end) for cursor in cursors)
            for name, cursors in self._cursors.items()
        }

    def publish(self, events: Sequence[Event]) -> None:
        """An event whose message had no time gets the current one, which its id does not cover."""
        if events:
            now = time.time()
            events = [x if x.time is not None else replace(x, time=now) for x in events]
            self._counters.counts["events"] += len(events)
            self.deliver(self.route_events(events))

    def deliver(self, events: Sequence[Event]) -> None:
        if events:
            self.journal.append(events)
            for outbox in self.outboxes.values():
                outbox.notify_published()

    def add_sink(self, name: str, sink: Sink, names: Collection[str]) -> None:
        """A new sink inherits the events of sinks not in `names`, since it may replace one."""
        cursors = []
        for queue, positions in zip(self.journal.queues, self.get_positions(), strict=True):
            removed = [position for other, position in positions.items() if other not in names]
            position = positions.get(name, min(removed, default=queue.end))
            cursors.append(Cursor(queue, position, sink.event_filter.event_kinds))
        self._cursors[name], self.outboxes[name] = cursors, Outbox(sink, cursors, self._counters)

    async def close_sinks(self, names: Collection[str]) -> None:
        await asyncio.gather(*(self.outboxes[name].close(_CLOSE_TIMEOUT) for name in names))
        closed = [self.outboxes.pop(name) for name in names]
        self.broken_pipes += [outbox.sink.address for outbox in closed if outbox.is_pipe_broken]

    def remove_closed_sinks(self, cause: str) -> None:
        """Count the events that only a closed sink was waiting for as lost."""
        needed = [
            min((positions[name] for name in self.outboxes), default=queue.end)
            for queue, positions in zip(self.journal.queues, self.get_positions(), strict=True)
        ]
        for name in [name for name in self._cursors if name not in self.outboxes]:
            counts = map(Cursor.count_waiting, self._cursors.pop(name), needed, strict=True)
            self._report_loss(name, cause, sum(counts))

    def trim(self, max_waiting: int) -> None:
        """Bound memory and disk use by discarding each queue's oldest events."""
        for outbox in self.outboxes.values():
            outbox.update_cursors()
        for index, queue in enumerate(self.journal.queues):
            losses = {
                f"has reached `waiting_events` = {max_waiting}": range(queue.end - max_waiting),
                f"has {MAX_UNSAVED_EVENTS} unsaved events waiting": queue.find_overflow(),
            }
            for name, cursors in self._cursors.items():
                for cause, numbers in losses.items():
                    self._report_loss(name, cause, cursors[index].skip_events(numbers))
            positions = (cursors[index].position for cursors in self._cursors.values())
            queue.trim(min(positions, default=queue.end))

    def _report_loss(self, name: str, cause: str, count: int) -> None:
        if count:
            self._counters.report_trouble("events lost", f"{name} {cause}", count)
