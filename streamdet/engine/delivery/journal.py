"""The events that some sink has not confirmed, in memory and on disk.

Detections and health events have separate queues, so that neither can evict the other.
"""

from collections.abc import Awaitable, Callable, Sequence, Set

from streamdet.detection.events import Event
from streamdet.transports.filtering import DETECTION_KINDS, HEALTH_KINDS

MAX_UNSAVED_EVENTS = 100_000  # per queue, in memory and in no checkpoint
_MAX_CACHED_EVENTS = 10_000  # per queue, in memory and also on disk
EVENTS_PER_PAGE = 1000


class EventQueue:
    """Events of some `kinds`, numbered in order."""

    def __init__(self, kinds: Set[str]) -> None:
        self.kinds = kinds
        self.end = 0
        """The number of the next event."""
        self.saved_count = 0
        """Unconfirmed events with a lower number are on disk."""
        self.fetch: Callable[[int], Awaitable[tuple[int, list[Event]]]] | None = None
        self._events: list[Event] = []
        self._sequence_numbers: list[int] = []

    @property
    def first(self) -> int:
        """The number of the oldest event in memory."""
        return self.end - len(self._events)

    def append(self, event: Event, sequence_number: int) -> None:
        self._events.append(event)
        self._sequence_numbers.append(sequence_number)
        self.end += 1

    def get_sequence_number(self, number: int) -> int | None:
        """The event's rank among those of both queues, or None if it is not in memory."""
        index = number - self.end + len(self._events)
        return self._sequence_numbers[index] if index >= 0 else None

    def get_recent(self, number: int) -> list[Event]:
        return self._events[max(number - self.first, 0) :]

    def count_events(self, start: int, stop: int, kinds: Set[str] | None) -> int:
        """Count the events of `kinds` from `start` to `stop`. Every one on disk counts."""
        count = max(stop - start, 0)
        if kinds is not None:
            events = self._events[max(start - self.first, 0) : max(stop - self.first, 0)]
            count -= sum(event.event not in kinds for event in events)
        return count

    async def read_page(self, number: int) -> tuple[int, list[Event]]:
        """Return (first number, events) from `number` on, skipping any discarded events."""
        if self.fetch and number < min(self.first, self.saved_count):
            page_end, events = await self.fetch(number)
            if events:
                first = max(number, page_end - len(events))
                return first, events[first - page_end :]
        first = max(number, self.first)
        return first, self._events[first - self.first : first - self.first + EVENTS_PER_PAGE]

    def find_overflow(self) -> range:
        """The numbers of the events that neither fit in memory nor are on disk."""
        return range(max(self.first, self.saved_count), self.end - MAX_UNSAVED_EVENTS)

    def trim(self, first_needed: int) -> None:
        """Free the events that are before `first_needed`, on disk, or over MAX_UNSAVED_EVENTS."""
        first_cached = min(self.saved_count, self.end - _MAX_CACHED_EVENTS)
        first_kept = max(first_needed, first_cached, self.end - MAX_UNSAVED_EVENTS)
        count = max(first_kept - self.first, 0)
        del self._events[:count], self._sequence_numbers[:count]


class Journal:
    def __init__(self) -> None:
        self.queues = EventQueue(DETECTION_KINDS), EventQueue(HEALTH_KINDS)

    @property
    def end(self) -> int:
        """The total number of events published."""
        return sum(queue.end for queue in self.queues)

    @property
    def saved_count(self) -> int:
        """The number of events that the last checkpoint covers."""
        return sum(queue.saved_count for queue in self.queues)

    def append(self, events: Sequence[Event]) -> None:
        detections, health = self.queues
        for sequence_number, event in enumerate(events, self.end):
            (health if event.event in HEALTH_KINDS else detections).append(event, sequence_number)
