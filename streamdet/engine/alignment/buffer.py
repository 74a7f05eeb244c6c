"""Buffers one stream's values by channel and index, until all channels of a sample arrive."""

import math
import struct
from bisect import bisect_right
from collections.abc import Iterator
from operator import attrgetter

import msgspec
import numpy as np

NAN = struct.pack("d", math.nan)
_OVERHEAD = 300  # bytes of Python objects per block


class Block(msgspec.Struct, array_like=True, gc=False):
    """Consecutive values of one channel, as float64."""

    channel: int
    count: int
    values: bytes
    index: int
    time: float | None
    shift: float = 0.0
    """The offset added to the sender's timestamp to give `time`."""

    @property
    def end(self) -> int:
        return self.index + self.count

    def slice_values(self, start: int, end: int) -> bytes:
        stride = len(self.values) // self.count
        return self.values[(start - self.index) * stride : (end - self.index) * stride]

    def estimate_bytes(self, channel_count: int) -> int:
        """Return its size in bytes after the other channels are filled in."""
        return len(self.values) * channel_count + _OVERHEAD


class JoinedBlock(msgspec.Struct, gc=False):
    """Consecutive samples, as rows."""

    index: int
    count: int
    values: bytes
    first_block: Block
    """The block of the first channel that is present."""
    missing_channels: list[int]


class AlignmentBuffer(msgspec.Struct, array_like=True):
    queues: list[list[Block]]
    """For each channel, disjoint blocks sorted by index."""
    next_index: int = 0
    """The index of the next sample to release."""
    size: int = 0

    def insert(self, block: Block) -> int:
        """Return the number of values dropped because their indexes are occupied or released."""
        queue = self.queues[block.channel]
        position = bisect_right(queue, block.index, key=attrgetter("index"))
        start = max(
            block.index, self.next_index, queue[position - 1].end if position else block.index
        )
        end = min(block.end, queue[position].index) if position < len(queue) else block.end
        if start >= end:
            return block.count
        if dropped := block.count - (end - start):
            block = Block(block.channel, end - start, block.slice_values(start, end), start, None)
        queue.insert(position, block)
        self.size += block.estimate_bytes(len(self.queues))
        return dropped

    def release(self, overdue_end: int) -> Iterator[JoinedBlock]:
        """Yield all samples before `overdue_end`, then the complete ones contiguous with them."""
        while self.size and (self.next_index < overdue_end or all(self.queues)):
            heads = [queue[0] for queue in self.queues if queue]
            start = max(self.next_index, min([head.index for head in heads]))
            active = [head for head in heads if head.index <= start]
            end = min([head.end if head.index <= start else head.index for head in heads])
            if start > self.next_index or len(active) < len(self.queues):
                if start >= overdue_end:
                    return
                end = min(end, overdue_end)
            self.next_index = end
            for block in active:
                if block.end == end:
                    self.size -= self.queues[block.channel].pop(0).estimate_bytes(len(self.queues))
            yield self._join_blocks(active, start, end)

    def _join_blocks(self, blocks: list[Block], start: int, end: int) -> JoinedBlock:
        present = {block.channel: block.slice_values(start, end) for block in blocks}
        count, channels = end - start, range(len(self.queues))
        values = b"".join([present.get(channel) or NAN * count for channel in channels])
        if count > 1 and len(channels) > 1:
            values = np.frombuffer(values).reshape(-1, count).T.tobytes()
        missing_channels = [channel for channel in channels if channel not in present]
        return JoinedBlock(start, count, values, blocks[0], missing_channels)
