"""Assigns an index to each block of one stream, from its sender's index or timestamp.

No index is derived by counting earlier blocks, so a lost block cannot shift its channel.
"""

import math
from collections.abc import Iterator
from enum import Enum
from typing import Self

import msgspec

from streamdet.engine.alignment import grid
from streamdet.engine.alignment.buffer import AlignmentBuffer, Block, JoinedBlock
from streamdet.transports.payloads.contract import MAX_INDEX

MAX_JUMP = 64  # messages; a longer jump is accepted only if the next message confirms it
_MAX_GAP = 2**32


class AlignBy(Enum):
    """What determines the indexes of a stream's blocks. The values are stored in checkpoints."""

    INDEX = "index"
    GRID = "time"
    TIMESTAMP = "equal times"


class Loss(msgspec.Struct, gc=False):
    kind: str
    channel: int
    count: int
    cause: str


class IndexAssigner(msgspec.Struct, array_like=True):
    mode: AlignBy
    width: int
    """The number of values per sample in each channel."""
    interval: float
    buffer: AlignmentBuffer
    ends: list[int]
    """For each channel, the index after its highest sample."""
    clocks: list[grid.Clock | None]
    unconfirmed: dict[int, Block] = {}
    """By channel, a block whose index jump is not yet confirmed."""
    index_by_time: dict[float, int] = {}
    late_count: int = 0
    """The number of consecutive blocks that were dropped as late."""
    latest_times: dict[int, float] = {}
    """By channel, the time of the last block that advanced `ends`, in INDEX mode."""

    @classmethod
    def create(cls, mode: AlignBy, channel_count: int, width: int, interval: float) -> Self:
        buffer = AlignmentBuffer([[] for _ in range(channel_count)])
        return cls(mode, width, interval, buffer, [0] * channel_count, [None] * channel_count)

    @property
    def size(self) -> int:
        sizes = (block.estimate_bytes(len(self.ends)) for block in self.unconfirmed.values())
        return self.buffer.size + sum(sizes)

    def add_block(self, block: Block) -> Iterator[JoinedBlock | Loss]:
        index = self._find_index(block)
        is_plausible = self._is_plausible(block, index)
        if earlier := self.unconfirmed.pop(block.channel, None):
            if self._confirms_jump(earlier, block, is_plausible):
                yield from self._accept_jump(earlier)
                yield from self.add_block(block)
                return
            yield Loss("stray samples", block.channel, earlier.count, "unconfirmed index jump")
        if is_plausible:
            yield from self._insert_block(block, index)
        else:
            self.unconfirmed[block.channel] = block

    def is_vacant(self, channel: int, count: int, time: float) -> bool:
        """Whether a block of `count` samples at `time` has indexes that are not yet released."""
        if self.mode is AlignBy.TIMESTAMP:
            return self.index_by_time.get(time, -1) >= self.buffer.next_index
        index = grid.find_index(self.clocks, channel, time, count)
        min_index = max(self.buffer.next_index, self.ends[channel] - MAX_JUMP * count)
        return index is not None and index >= min_index

    def flush(self) -> Iterator[JoinedBlock | Loss]:
        while self.unconfirmed:
            yield from self._accept_jump(self.unconfirmed.pop(next(iter(self.unconfirmed))))
        yield from self.buffer.release(max(self.ends))

    def restart_at(self, block: Block) -> Iterator[JoinedBlock | Loss]:
        """Release all buffered samples, and restart the indexes at `block`."""
        yield from self.buffer.release(max_end := max(self.ends))
        cause = f"its {self.mode.value} decreased, or increased beyond the maximum gap"
        yield Loss("feed jumps", block.channel, 1, cause)
        # The stream table needs the sender's indexes to distinguish a restart from a replay.
        self.buffer.next_index = block.index if self.mode is AlignBy.INDEX else max_end + MAX_JUMP
        self.ends = [self.buffer.next_index] * len(self.ends)
        self.clocks = [None] * len(self.ends)
        yield from self._insert_block(block, self.buffer.next_index)

    def _find_index(self, block: Block) -> int:
        if self.mode is AlignBy.INDEX or block.time is None:
            return block.index
        if self.mode is AlignBy.TIMESTAMP:
            return self.index_by_time.get(block.time, max(self.ends))
        index = grid.find_index(self.clocks, block.channel, block.time, block.count)
        return self.buffer.next_index if index is None else index

    def _is_plausible(self, block: Block, index: int) -> bool:
        end, max_end, max_jump = self.ends[block.channel], max(self.ends), MAX_JUMP * block.count
        if self.mode is AlignBy.TIMESTAMP or not max_end:
            return True
        return end - max_jump <= index <= max_end + max_jump and not self._may_be_restart(block)

    def _may_be_restart(self, block: Block) -> bool:
        """Whether the block's index is 0 again, or has decreased while its time has advanced."""
        if self.mode is not AlignBy.INDEX or block.end >= self.ends[block.channel]:
            return False
        latest_time = self.latest_times.get(block.channel, math.inf)
        is_later = block.time is not None and block.time > latest_time
        return block.index == 0 or (is_later and block.index < self.buffer.next_index)

    def _confirms_jump(self, earlier: Block, block: Block, is_plausible: bool) -> bool:
        if self.mode is AlignBy.INDEX:
            return block.index == earlier.end or (not is_plausible and block.index > earlier.index)
        return not is_plausible and (block.time or 0) > (earlier.time or 0)

    def _accept_jump(self, block: Block) -> Iterator[JoinedBlock | Loss]:
        index, max_end = self._find_index(block), max(self.ends)
        grid_limit = min(max_end + _MAX_GAP, MAX_INDEX // 2)
        max_index = MAX_INDEX if self.mode is AlignBy.INDEX else grid_limit
        if self.ends[block.channel] <= index <= max_index:
            yield from self._insert_block(block, index)
        else:
            yield from self.restart_at(block)
        for other in list(self.unconfirmed.values()):
            if self._is_plausible(other, index := self._find_index(other)):
                yield from self._insert_block(self.unconfirmed.pop(other.channel), index)

    def _insert_block(self, block: Block, index: int) -> Iterator[JoinedBlock | Loss]:
        channel, block.index = block.channel, index
        if not any(self.ends):
            self.buffer.next_index = index
        if self.mode is AlignBy.GRID and block.time is not None:
            grid.update_clock(self.clocks, channel, index, block.time, block.count, self.interval)
        elif self.mode is AlignBy.TIMESTAMP and block.time is not None:
            indexes, min_index = self.index_by_time, self.buffer.next_index - MAX_JUMP
            indexes[block.time] = index
            while indexes and indexes[oldest := next(iter(indexes))] < min_index:
                del indexes[oldest]
        elif block.time is not None and block.end > self.ends[channel]:
            self.latest_times[channel] = block.time
        self.ends[channel] = max(self.ends[channel], block.end)
        if dropped := self.buffer.insert(block):
            cause = "its index is occupied, or was released after `wait` seconds"
            yield Loss("repeated or late samples", channel, dropped, cause)
        self.late_count = self.late_count + 1 if dropped == block.count else 0
        yield from self.buffer.release(self.buffer.next_index)
