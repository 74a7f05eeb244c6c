"""Joins a source's channels into samples, and aligns timestamps to a grid. See docs/payloads.md.

It does no I/O and reads no clock. `now` is the caller's, in Unix seconds.
"""

import sys
from collections.abc import Iterable
from functools import partial

import msgspec

from streamdet.engine.alignment.buffer import NAN, Block, JoinedBlock
from streamdet.engine.alignment.held_stream import HeldStream
from streamdet.engine.alignment.holder import Holder
from streamdet.engine.alignment.index_assigner import MAX_JUMP, AlignBy, IndexAssigner, Loss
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
from streamdet.transports.payloads.native import MAX_PACKED

MAX_HELD_BYTES = 2**26
MAX_READY_BYTES = 2**27  # between calls to `collect`; only NaN padding can reach it
_STREAM_BYTES, _CHANNEL_BYTES, _TIME_INDEX_BYTES = 1500, 800, 8000  # of Python objects
_DEFAULT_WAIT = 2.0  # the default `wait` is this many seconds plus this many intervals
_BURST_GAP = 0.25  # the longest pause within a burst, in intervals
_SWEEPS_PER_EXPIRY = 16  # so a stream expires at most 1/16 of `expire_seconds` late

type _Shape = tuple[AlignBy, int, int]  # the mode, the channel count, and each channel's width


class _JoinedStream(msgspec.Struct, array_like=True):
    name: str
    assigner: IndexAssigner
    accept_time: float
    """The time at which a block was last accepted."""
    deadlines: list[tuple[float, int]] = []
    """Pairs of a deadline and the end index of the samples that it releases, earliest first."""
    bursts: dict[int, list[Block]] = {}
    """By channel, the blocks without timestamps that arrived in the current burst."""
    burst_size: int = 0
    timestamps: dict[int, TimestampFilter] = {}
    """By channel."""
    held_size: int = 0
    """The bytes held by `timestamps`, after the other channels are filled in."""
    shifted_channel: int = -1
    """The last channel whose `TimestampFilter.shift` changed."""
    channels: tuple[str, ...] = ()
    """The channel names from the payload format."""

    @property
    def size(self) -> int:
        return self.assigner.size + self.burst_size + self.held_size

    def estimate_bytes(self) -> int:
        return _estimate_bytes(self.name, self.assigner.mode, len(self.assigner.ends))


class JoinerState(msgspec.Struct):
    layout: Layout
    streams: list[_JoinedStream]
    held_streams: list[HeldStream] = []


class Joiner:
    def __init__(self, layout: Layout, counters: EngineCounters, limits: Limits) -> None:
        self.layout, self.limits, self._counters = layout, limits, counters
        self.is_dirty = False
        """Whether it differs from what was last saved."""
        self.size = 0
        """The number of buffered bytes."""
        self._interval = layout.interval or 0.0
        self._timeout = layout.wait or _DEFAULT_WAIT * (1 + self._interval)
        self._streams: dict[str, _JoinedStream] = {}
        self._pending: dict[str, _JoinedStream] = {}
        self._ready: list[Message] = []
        self._sweep_time, self._ready_bytes = 0.0, 0
        self._names, self._memory = layout.names, MemoryAccount()
        self._holder = Holder(layout, counters)

    @property
    def has_deadlines(self) -> bool:
        """Whether `stop_waiting` may release samples although no further message arrives."""
        return bool(self.size or self._holder.streams)

    def add(self, message: Message, channel: int | None, now: float) -> None:
        """Add values of one channel, or complete samples if `channel` is None."""
        if channel is None and (message.index is not None or not self._interval):
            if self._names:
                message.channels = self._names
            return self._ready.append(message)
        if self._ready_bytes > MAX_READY_BYTES:
            raise BadMessage(f"missing channels expand its batch past {MAX_READY_BYTES} bytes")
        if self.layout.hold and message.index is None:
            self.is_dirty = True
            return self._add_ready(self._holder.add_message(message, channel, now, self.limits))
        mode, channel_count, width = shape = self._get_shape(message, channel)
        values = NAN * width if message.width == MISSING else message.values
        count, remainder = divmod(len(values), 8 * width)
        is_too_large = count * width * channel_count > MAX_PACKED
        if remainder or is_too_large or (mode is AlignBy.TIMESTAMP and count > 1):
            raise BadMessage(_describe_bad_shape(len(values) // 8, width, remainder, mode))
        if not count or not (stream := self._get_or_add_stream(message.stream, shape, now)):
            return
        if channel is None and not self._names:
            stream.channels = message.channels
        old_size = stream.size
        block = Block(channel or 0, count, values, message.index or 0, message.time)
        if mode is AlignBy.GRID and block.time is None:
            self._end_bursts(stream, now, now - _BURST_GAP * self._interval)
            block.time = now
            stream.bursts.setdefault(block.channel, []).append(block)
            stream.burst_size += block.estimate_bytes(channel_count)
        elif mode is AlignBy.INDEX or block.time is None:
            self._add_block(stream, block, now)
        else:
            self._filter_by_time(stream, block, block.time, message.fold, now)
        self._update_size(stream, old_size)
        if self.size > MAX_HELD_BYTES:
            self._counters.report_trouble(
                "joins cut short", f"over {MAX_HELD_BYTES} bytes were buffered"
            )
            self.flush(now)

    def stop_waiting(self, now: float) -> None:
        """Release overdue samples. Call it only when the source has no unread payloads."""
        self._add_ready(self._holder.release_due(now, self.limits))
        for stream in list(self._pending.values()):
            if stream.bursts or self._is_overdue(stream, now):
                old_size = stream.size
                self._end_bursts(stream, now, now - _BURST_GAP * self._interval)
                while self._is_overdue(stream, now):
                    _, end = stream.deadlines.pop(0)
                    self._emit_results(stream, stream.assigner.buffer.release(end))
                self._update_size(stream, old_size)
        if abs(now - self._sweep_time) > self.limits.expire_seconds / _SWEEPS_PER_EXPIRY:
            self._sweep_time, oldest = now, now - self.limits.expire_seconds
            for stream in [each for each in self._streams.values() if each.accept_time < oldest]:
                self._remove_stream(stream, now)

    def flush(self, now: float) -> None:
        """Release all buffered samples, with NaN for missing channels."""
        self._add_ready(self._holder.flush())
        for stream in list(self._pending.values()):
            self._flush_stream(stream, now)

    def collect(self) -> list[Message]:
        """Remove and return the released samples."""
        ready, self._ready, self._ready_bytes = self._ready, [], 0
        return ready

    def save(self) -> bytes:
        self.is_dirty = False
        streams, held_streams = list(self._streams.values()), list(self._holder.streams.values())
        return msgspec.msgpack.encode(JoinerState(self.layout, streams, held_streams))

    def restore(self, saved: JoinerState, now: float) -> None:
        """Restart all timeouts. State for other `channels`, `interval` or `hold` is flushed."""
        self.is_dirty, old = True, saved.layout
        is_same_grid = (old.channels, old.interval) == (self.layout.channels, self.layout.interval)
        if not is_same_grid or bool(old.hold) != bool(self.layout.hold):
            self._ready += flush_saved_state(saved, self._counters, now)
            return
        for held_stream in saved.held_streams:
            held_stream.arrival_time = now
            self._holder.add_stream(held_stream)
        for stream in saved.streams:
            self._streams[stream.name], stream.accept_time = stream, now
            self._memory.used_bytes += stream.estimate_bytes()
            stream.deadlines = [(now + self._timeout, end) for _, end in stream.deadlines[-1:]]
            self._update_size(stream, 0)

    def _add_ready(self, messages: Iterable[Message]) -> None:
        for message in messages:
            self._ready.append(message)
            self._ready_bytes, self.is_dirty = self._ready_bytes + len(message.values), True

    def _get_shape(self, message: Message, channel: int | None) -> _Shape:
        if channel is None:
            stream = self._streams.get(message.stream) if message.width == MISSING else None
            default_width = stream.assigner.width if stream else len(self.layout.channels) or 1
            return AlignBy.GRID, 1, message.width if message.width > 0 else default_width
        if message.width > 1:
            raise BadMessage(f"one channel cannot have rows of {message.width} numbers")
        if message.index is None and message.time is None and not self._interval:
            raise BadMessage("to be joined it needs an index, a time, or the source's `interval`")
        timed_mode = AlignBy.GRID if self._interval else AlignBy.TIMESTAMP
        mode = timed_mode if message.index is None else AlignBy.INDEX
        return mode, len(self.layout.channels), 1

    def _get_or_add_stream(self, name: str, shape: _Shape, now: float) -> _JoinedStream | None:
        mode, channel_count, width = shape
        if stream := self._streams.get(name):
            assigner = stream.assigner
            if (assigner.mode, len(assigner.ends), assigner.width) == shape:
                return stream
            self._counters.report_trouble(
                "feed jumps", f"stream {name!r}: the message shape changed"
            )
            self._remove_stream(stream, now)
        elif limit := self._find_exceeded_limit(name, mode, channel_count):
            cause = f"{len(self._streams)} streams are being joined, all that {limit} allows"
            self._counters.report_trouble("refused messages", f"{cause}, and {name!r} is new")
            return None
        assigner = IndexAssigner.create(mode, channel_count, width, self._interval)
        stream = self._streams[name] = _JoinedStream(name, assigner, now)
        self._memory.used_bytes += stream.estimate_bytes()
        return stream

    def _find_exceeded_limit(self, name: str, mode: AlignBy, channel_count: int) -> str | None:
        if len(self._streams) * channel_count >= self.limits.streams:
            return "[limits]"
        has_memory = self._memory.can_allocate(_estimate_bytes(name, mode, channel_count))
        return None if has_memory else "free memory"

    def _remove_stream(self, stream: _JoinedStream, now: float) -> None:
        self._flush_stream(self._streams.pop(stream.name), now)
        self._memory.used_bytes -= stream.estimate_bytes()

    def _filter_by_time(
        self, stream: _JoinedStream, block: Block, time: float, fold: float, now: float
    ) -> None:
        assigner, channel = stream.assigner, block.channel
        if (timestamps := stream.timestamps.get(channel)) is None:
            timestamps = stream.timestamps[channel] = TimestampFilter()
        if self._interval:
            timestamps.step = block.count * self._interval
        shift, peer = timestamps.shift, stream.timestamps.get(stream.shifted_channel)
        if peer and peer.shift == shift:
            peer = None
        if peer is None and timestamps.accept_regular(block.values, time, now):
            block.time, block.shift = time + shift, shift
            return self._add_block(stream, block, now)
        held_bytes = timestamps.held_bytes
        is_vacant = partial(assigner.is_vacant, channel, block.count)
        admission = timestamps.admit(StampedValues(block.values, time), fold, now, peer, is_vacant)
        stream.held_size += (timestamps.held_bytes - held_bytes) * len(assigner.ends)
        if timestamps.shift != shift:
            stream.shifted_channel, shift = channel, timestamps.shift
        self._count_old_samples(stream, channel, admission.dropped_bytes)
        if seconds := admission.set_back_seconds:
            self._report_loss(stream, Loss("feed jumps", channel, 1, describe_set_back(seconds)))
        for each in admission.accepted:
            count = len(each.values) // (8 * assigner.width)
            block = Block(channel, count, each.values, 0, each.time + shift, shift)
            self._add_block(stream, block, now)

    def _count_old_samples(self, stream: _JoinedStream, channel: int, byte_count: int) -> None:
        if count := byte_count // (8 * stream.assigner.width):
            self._report_loss(stream, Loss("repeated or late samples", channel, count, DROP_CAUSE))

    def _is_overdue(self, stream: _JoinedStream, now: float) -> bool:
        """Whether the first deadline has passed, or the system clock has been set back."""
        return bool(stream.deadlines) and not 0 < stream.deadlines[0][0] - now <= 2 * self._timeout

    def _add_block(self, stream: _JoinedStream, block: Block, now: float) -> None:
        assigner = stream.assigner
        # Otherwise a channel that jumps ahead and stops would make the others permanently late.
        is_stalled = assigner.late_count > MAX_JUMP and now - stream.accept_time > 2 * self._timeout
        add_block = assigner.restart_at if is_stalled else assigner.add_block
        self._emit_results(stream, add_block(block))
        if not assigner.late_count:
            stream.accept_time = now
        deadlines, max_end = stream.deadlines, max(assigner.ends)
        if not assigner.buffer.size or (deadlines and deadlines[-1][1] > max_end):
            deadlines.clear()
        while deadlines and deadlines[0][1] <= assigner.buffer.next_index:
            del deadlines[0]
        if assigner.buffer.size and not (deadlines and deadlines[-1][1] == max_end):
            deadlines.append((now + self._timeout, max_end))

    def _end_bursts(self, stream: _JoinedStream, now: float, cutoff_time: float) -> None:
        """Backdate all but the last block of each burst, since they were delayed in transit."""
        backdated = []
        for channel, burst in list(stream.bursts.items()):
            start_time, time = burst[0].time or 0.0, burst[-1].time or 0.0
            if time < cutoff_time or not 0 <= now - start_time <= self._timeout:
                for block in reversed(stream.bursts.pop(channel)):
                    block.time, time = time, time - block.count * self._interval
                    stream.burst_size -= block.estimate_bytes(len(stream.assigner.ends))
                    backdated.append(block)
        for block in sorted(backdated, key=lambda block: block.time or 0.0):
            self._add_block(stream, block, now)

    def _flush_stream(self, stream: _JoinedStream, now: float) -> None:
        old_size = stream.size
        self._end_bursts(stream, now, float("inf"))
        self._emit_results(stream, stream.assigner.flush())
        stream.deadlines.clear()
        for channel, timestamps in stream.timestamps.items():
            self._count_old_samples(stream, channel, timestamps.drop_held())
        stream.held_size = 0
        self._update_size(stream, old_size)

    def _update_size(self, stream: _JoinedStream, old_size: int) -> None:
        self.size, self.is_dirty = self.size + (size := stream.size) - old_size, True
        if size:
            self._pending[stream.name] = stream
        else:
            self._pending.pop(stream.name, None)

    def _emit_results(self, stream: _JoinedStream, results: Iterable[JoinedBlock | Loss]) -> None:
        assigner = stream.assigner
        for result in results:
            if isinstance(result, Loss):
                self._report_loss(stream, result)
                continue
            time, offset = result.first_block.time, result.index - result.first_block.index
            if time is not None:
                time -= result.first_block.shift
            if offset and time is not None:
                time = time + offset * self._interval if self._interval else None
            width = assigner.width * len(assigner.ends)
            names = self._names or stream.channels
            message = Message(stream.name, result.values, width, result.index, time, 0.0, names)
            self._add_ready([message])
            for channel in result.missing_channels:
                loss = Loss("missing readings", channel, result.count, "no value arrived")
                self._report_loss(stream, loss)

    def _report_loss(self, stream: _JoinedStream, loss: Loss) -> None:
        subject = f"stream {stream.name!r}"
        if len(stream.assigner.ends) > 1:
            subject += f", channel {self.layout.channels[loss.channel]!r}"
        self._counters.report_trouble(loss.kind, f"{subject}: {loss.cause}", loss.count)


def flush_saved_state(saved: JoinerState, counters: EngineCounters, now: float) -> list[Message]:
    """Return the buffered samples of a saved joiner that will not be resumed."""
    joiner = Joiner(saved.layout, counters, Limits())
    joiner.restore(saved, now)
    joiner.flush(now)
    return joiner.collect()


def _estimate_bytes(name: str, mode: AlignBy, channel_count: int) -> int:
    time_index_bytes = _TIME_INDEX_BYTES if mode is AlignBy.TIMESTAMP else 0
    return sys.getsizeof(name) + _STREAM_BYTES + _CHANNEL_BYTES * channel_count + time_index_bytes


def _describe_bad_shape(value_count: int, width: int, remainder: int, mode: AlignBy) -> str:
    if remainder:
        return f"{value_count} numbers are not whole samples of the {width} `channels`"
    if mode is AlignBy.TIMESTAMP:
        return "to be joined, several samples need an index or the source's `interval`"
    return f"with the other channels it makes more than {MAX_PACKED} numbers"
