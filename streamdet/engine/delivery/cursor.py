"""One sink's position in one queue of the journal."""

from collections import deque
from collections.abc import Set

from streamdet.detection.events import Event
from streamdet.engine.delivery.journal import EventQueue


class Cursor:
    def __init__(self, queue: EventQueue, position: int, kinds: Set[str] | None = None) -> None:
        """`kinds` is the sink's filter, and None accepts every event."""
        self.queue, self._kinds = queue, kinds
        self._is_subscribed = kinds is None or not kinds.isdisjoint(queue.kinds)
        self.next_number = position
        """The number of the next event to send."""
        self._unconfirmed: deque[tuple[int, int]] = deque()  # the sink's send index, event number
        self._page_start = 0
        self._page: list[Event] = []

    @property
    def has_unsent(self) -> bool:
        return self._is_subscribed and self.next_number < self.queue.end

    @property
    def position(self) -> int:
        """The number of the first unconfirmed event."""
        if self._unconfirmed:
            return self._unconfirmed[0][1]
        return self.next_number if self._is_subscribed else self.queue.end

    def count_waiting(self, stop: int) -> int:
        """Count the unconfirmed events before number `stop`."""
        return self.queue.count_events(self.position, stop, self._kinds)

    def peek_event(self) -> Event | None:
        """Skip to the next event that the filter accepts. None at the end of the loaded page."""
        while (index := self.next_number - self._page_start) < len(self._page):
            if self._kinds is None or self._page[index].event in self._kinds:
                return self._page[index]
            self.next_number += 1
        return None

    async def load_page(self) -> None:
        self._page_start, self._page = await self.queue.read_page(self.next_number)
        self.next_number = max(self.next_number, self._page_start)

    def record_send(self, number: int, send_index: int) -> None:
        if number == self.next_number:  # else `skip_events` has passed it meanwhile
            self._unconfirmed.append((send_index, number))
            self.next_number += 1

    def confirm_sends(self, confirmed_count: int) -> None:
        """Mark the first `confirmed_count` events sent to the sink as confirmed."""
        while self._unconfirmed and self._unconfirmed[0][0] < confirmed_count:
            self._unconfirmed.popleft()

    def rewind(self) -> None:
        """Treat the unconfirmed events as unsent, since the sink has closed."""
        self.next_number, self._page = self.position, []
        self._unconfirmed.clear()

    def skip_events(self, numbers: range) -> int:
        """Discard the events in `numbers`. Returns how many of them were unsent."""
        if not (self._is_subscribed and numbers):
            return 0
        start = max(numbers.start, self.next_number)
        lost_count = self.queue.count_events(start, numbers.stop, self._kinds)
        if self.next_number in numbers:
            self.next_number = numbers.stop
            self._unconfirmed.clear()
        return lost_count
