"""A queue of unscored messages that serves the streams round-robin, with equal byte quotas."""

from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator

from streamdet.transports.payloads import Message

_OVERHEAD = 200  # bytes of Python objects around a message's values


def estimate_bytes(message: Message) -> int:
    return len(message.values) + _OVERHEAD


class FairQueue:
    def __init__(self, messages: Iterable[Message] = ()) -> None:
        self.size = 0
        self._queues: OrderedDict[str, deque[Message]] = OrderedDict()  # in round-robin order
        self.extend(messages)

    def __iter__(self) -> Iterator[Message]:
        return (message for queue in self._queues.values() for message in queue)

    def extend(self, messages: Iterable[Message]) -> None:
        for message in messages:
            if (queue := self._queues.get(message.stream)) is None:
                queue = self._queues[message.stream] = deque()
            queue.append(message)
            self.size += estimate_bytes(message)

    def pop_batch(self, size: float, min_streams: int = 1) -> list[Message]:
        """Pop about `size` bytes, from at least `min_streams` streams if that many are queued."""
        batch: list[Message] = []
        target_size, quota = self.size - size, size / max(len(self._queues), 1)
        min_streams = min(min_streams, len(self._queues))
        while self._queues and (self.size > target_size or min_streams > 0):
            name, queue = self._queues.popitem(last=False)
            batch += self._pop_messages(queue, quota)
            if queue:
                self._queues[name] = queue
            min_streams -= 1
        return batch

    def shed_load(self) -> list[Message]:
        """Drop and return the older half of the stream that has over half of the bytes, if any."""
        name, queue = max(self._queues.items(), key=lambda item: sum(map(estimate_bytes, item[1])))
        if 2 * (size := sum(map(estimate_bytes, queue))) <= self.size:
            return []
        dropped = self._pop_messages(queue, size / 2)
        if not queue:
            del self._queues[name]
        return dropped

    def _pop_messages(self, queue: deque[Message], size: float) -> list[Message]:
        messages, target_size = [], self.size - size
        while queue and self.size > target_size:
            messages.append(queue.popleft())
            self.size -= estimate_bytes(messages[-1])
        return messages
