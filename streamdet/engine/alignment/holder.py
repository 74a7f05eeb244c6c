"""The streams of a source that has `hold`. It does no I/O and reads no clock."""

from collections.abc import Iterator

from streamdet.engine.alignment.buffer import NAN
from streamdet.engine.alignment.held_stream import HeldStream
from streamdet.engine.alignment.timestamps import (
    DROP_CAUSE,
    StampedValues,
    TimestampFilter,
    describe_set_back,
)
from streamdet.engine.config.limits import Limits
from streamdet.engine.counters import EngineCounters
from streamdet.engine.memory import MemoryAccount
from streamdet.errors import BadMessage
from streamdet.transports.layout import Layout
from streamdet.transports.payloads import MISSING, Message

_DEFAULT_WAIT = 2.0  # seconds
_MAX_SWEEP_SECONDS = 1.0  # between passes over the streams, or half an interval if that is less
_MAX_ROWS = 1024  # in one message, since each becomes a message of its own


class Holder:
    def __init__(self, layout: Layout, counters: EngineCounters) -> None:
        self._layout, self._counters = layout, counters
        self._interval, self._timeout = layout.interval or 0.0, layout.wait or _DEFAULT_WAIT
        self.streams: dict[str, HeldStream] = {}
        self._memory, self._sweep_time = MemoryAccount(), 0.0

    def add_message(
        self, message: Message, channel: int | None, now: float, limits: Limits
    ) -> Iterator[Message]:
        """Add values of one channel, or complete samples if `channel` is None."""
        stream, names = self.streams.get(message.stream), self._layout.channels
        part_count, width = len(names), 1
        if channel is None:
            is_unknown = message.width == MISSING and stream and len(stream.parts) == 1
            default_width = stream.width if stream and is_unknown else len(names) or 1
            part_count, width = 1, message.width if message.width > 0 else default_width
        elif message.width > 1:
            raise BadMessage(f"one channel cannot have rows of {message.width} numbers")
        values = NAN * width if message.width == MISSING else message.values
        row_count, remainder = divmod(len(values), 8 * width)
        if remainder or row_count > _MAX_ROWS:
            raise BadMessage(
                f"with `hold` it needs up to {_MAX_ROWS} samples of {width} number(s), "
                f"and has {len(values) // 8} number(s)"
            )
        if not values:
            return
        if stream and (len(stream.parts), stream.width) != (part_count, part_count * width):
            self._report("feed jumps", stream, "the message shape changed")
            yield from self._remove_stream(stream)
            stream = None
        if stream is None:
            stream = HeldStream(message.stream, [NAN * width] * part_count, arrival_time=now)
            is_full = len(self.streams) * part_count >= limits.streams
            if is_full or not self._memory.can_allocate(stream.estimate_bytes()):
                limit = "[limits]" if is_full else "free memory"
                cause = f"it is new, and {len(self.streams)} are all that {limit} allows"
                self._report("refused messages", stream, cause)
                return
            self.add_stream(stream)
        stream.channels = self._layout.names or message.channels or stream.channels
        for each in self._filter_by_time(stream, channel or 0, values, message, now):
            yield from stream.set_values(channel or 0, each.values, each.time, now, self._interval)

    def _filter_by_time(
        self, stream: HeldStream, channel: int, values: bytes, message: Message, now: float
    ) -> list[StampedValues]:
        """Return the readings that are live, with corrected times."""
        if message.time is None:
            return [StampedValues(values, now + stream.clock_offset)]
        timestamps = stream.timestamps.setdefault(channel, TimestampFilter())
        timestamps.step = self._interval
        admission = timestamps.admit(StampedValues(values, message.time), message.fold, now)
        if count := admission.dropped_bytes // len(stream.parts[channel]):
            self._report("repeated or late samples", stream, DROP_CAUSE, count)
        if admission.set_back_seconds:
            self._report("feed jumps", stream, describe_set_back(admission.set_back_seconds))
        stream.shift = timestamps.shift
        return [StampedValues(x.values, x.time + stream.shift) for x in admission.accepted]

    def add_stream(self, stream: HeldStream) -> None:
        self.streams[stream.name] = stream
        self._memory.used_bytes += stream.estimate_bytes()

    def release_due(self, now: float, limits: Limits) -> Iterator[Message]:
        """Yield the samples whose time has passed, and drop the streams that have expired."""
        if abs(now - self._sweep_time) < min(self._interval / 2, _MAX_SWEEP_SECONDS):
            return
        self._sweep_time = now
        for stream in list(self.streams.values()):
            if now - stream.arrival_time > limits.expire_seconds:
                yield from self._remove_stream(stream)
            else:
                end = stream.find_due_index(now, self._timeout, self._interval)
                yield from stream.release(end, self._interval)

    def flush(self) -> Iterator[Message]:
        """Yield each stream's latest reading, if it is still waiting."""
        for stream in self.streams.values():
            yield from stream.release(stream.change_index + 1, self._interval)

    def _remove_stream(self, stream: HeldStream) -> Iterator[Message]:
        self._memory.used_bytes -= self.streams.pop(stream.name).estimate_bytes()
        return stream.release(stream.change_index + 1, self._interval)

    def _report(self, kind: str, stream: HeldStream, cause: str, count: int = 1) -> None:
        self._counters.report_trouble(kind, f"stream {stream.name!r}: {cause}", count)
