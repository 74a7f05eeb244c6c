"""Turns readings that are sent only on change into one sample per interval. See docs/payloads.md.

It does no I/O and reads no clock. `now` is the caller's, in Unix seconds.
"""

import math
import sys
from collections.abc import Iterator

import msgspec

from streamdet.engine.alignment.index_assigner import MAX_JUMP
from streamdet.engine.alignment.timestamps import TimestampFilter
from streamdet.transports.payloads import Message

MAX_HELD_VALUES = 2**20  # for one jump in time; a longer jump is a gap
_MAX_GAP = 2**32
_STREAM_BYTES, _CHANNEL_BYTES = 1000, 500  # of Python objects


class HeldStream(msgspec.Struct, array_like=True):
    """One stream's current values, and its position on the grid."""

    name: str
    parts: list[bytes]
    """The current value of each channel, or one whole row, as float64."""
    origin: float = math.nan
    """The corrected time of index 0."""
    next_index: int = 0
    change_index: int = -1
    """The index of the latest reading. Its sample is due even if the engine stops."""
    clock_offset: float = 0.0
    """The corrected time of the latest reading, less its arrival time."""
    shift: float = 0.0
    """That of the latest reading's `TimestampFilter`."""
    arrival_time: float = 0.0
    timestamps: dict[int, TimestampFilter] = {}
    """By channel."""
    channels: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return len(self.parts) * len(self.parts[0]) // 8

    def estimate_bytes(self) -> int:
        channel_bytes = _CHANNEL_BYTES * len(self.parts) + 8 * self.width
        return sys.getsizeof(self.name) + _STREAM_BYTES + channel_bytes

    def set_values(
        self, channel: int, values: bytes, time: float, now: float, interval: float
    ) -> Iterator[Message]:
        """Yield the samples before `time`, and then change `channel`. Later rows follow on."""
        size = len(self.parts[channel])
        for offset in range(0, len(values), size):
            row_time = time + offset // size * interval
            position = (row_time - self.origin) / interval
            # The first reading starts the grid. So does one that follows a wrong timestamp.
            if not self.next_index - MAX_JUMP <= position <= self.next_index + _MAX_GAP:
                yield from self.release(self.change_index + 1, interval)
                self.origin, position = row_time - self.next_index * interval, self.next_index
            yield from self.release(round(position), interval)
            self.parts[channel], self.change_index = values[offset : offset + size], self.next_index
            self.clock_offset, self.arrival_time = row_time - now, now

    def find_due_index(self, now: float, timeout: float, interval: float) -> int:
        """Return the end of the samples for which no reading can still be in transit."""
        if self.change_index < 0:
            return 0
        return round((now + self.clock_offset - timeout - self.origin) / interval)

    def release(self, end: int, interval: float) -> Iterator[Message]:
        """Yield the samples up to index `end`, which all have the current values."""
        if (count := end - self.next_index) <= 0:
            return
        if count * self.width > MAX_HELD_VALUES:
            count = int(self.change_index == self.next_index)
        time = self.origin + self.next_index * interval - self.shift
        values, first, self.next_index = b"".join(self.parts) * count, self.next_index, end
        if values:
            yield Message(self.name, values, self.width, first, time, 0.0, self.channels)
