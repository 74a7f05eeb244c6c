"""Orders a stream's messages by index. It reads no clock: the caller applies the timeouts."""

import zlib
from bisect import bisect_left, insort
from collections.abc import Iterator
from enum import Enum, auto
from operator import attrgetter

import msgspec

WINDOW = 64  # the maximum reordering distance, in messages
_OVERHEAD = 200  # bytes of Python objects per held chunk
_NO_CHECKSUM = b"\0\0"

# Offsets from a stream's first sample whose checksums distinguish a replay from a restart.
# Geometric spacing detects a restart within 1/8 of its offset, with 400 bytes for a year.
_CHECKSUM_OFFSETS = [0]
while _CHECKSUM_OFFSETS[-1] < 2**54:
    _CHECKSUM_OFFSETS.append(_CHECKSUM_OFFSETS[-1] + max(1, _CHECKSUM_OFFSETS[-1] // 8))


class Chunk(msgspec.Struct, array_like=True, gc=False):
    """The samples of one message, as float64 rows."""

    index: int
    count: int
    values: bytes
    time: float | None

    @property
    def end(self) -> int:
        return self.index + self.count

    def slice_from(self, index: int) -> bytes:
        return self.values[(index - self.index) * (len(self.values) // self.count) :]


class Action(Enum):
    """What to do with a chunk. The buffer advances only after the caller has done it."""

    ACCEPT = auto()
    """Score its samples from `next_index` on."""
    SKIP = auto()
    """The samples from `next_index` up to its first are missing."""
    RESTART = auto()
    """The sender has restarted: reset the stream's state."""
    REPEAT = auto()
    """Drop its samples before `next_index`, which were scored or declared missing."""
    STRAY = auto()
    """Drop it: its index is an outlier that the stream has not approached."""


type Actions = Iterator[tuple[Action, Chunk]]


class ReorderBuffer(msgspec.Struct, array_like=True, gc=False, kw_only=True):
    """A stream's position, its out-of-order chunks, and checksums for detecting replays."""

    next_index: int = 0
    """The index of the next sample."""
    first_index: int = 0
    first_time: float | None = None
    """The time of the first message. It makes event ids unique across sender restarts."""
    latest_time: float | None = None
    checksums: bytes = b""
    next_checksum_index: int = 0
    held: list[Chunk] | None = None
    """Early chunks after `next_index`; before it, unconfirmed repeats or a restart."""
    accepted_count: int = 0
    """The number of messages accepted since the last held one."""
    replayed_at: int = -1
    """The value of `next_index` when a replay was last confirmed."""
    repeat_end: int = -1
    unconfirmed_gap: tuple[int, int] = (0, 0)
    """`next_index` before and after the last gap that only one message indicated."""

    @property
    def held_bytes(self) -> int:
        return sum(len(chunk.values) + _OVERHEAD for chunk in self.get_buffered_chunks())

    def get_buffered_chunks(self) -> list[Chunk]:
        return list(self.held or ())

    def record_checksums(self, chunk: Chunk) -> None:
        """Record an accepted chunk. Required only once `next_index` > `next_checksum_index`."""
        if not self.checksums:
            self.first_time = chunk.time
        covered = self._find_checksum_range(chunk)
        stored_count = len(self.checksums) // 2
        new = [self._compute_checksum(chunk, k) for k in covered if k >= stored_count]
        self.checksums += _NO_CHECKSUM * (covered.start - stored_count) + b"".join(new)
        self.next_checksum_index = self.first_index + _CHECKSUM_OFFSETS[covered.stop]

    def admit(self, chunk: Chunk, matches_tail: bool | None = None) -> Actions:
        """`matches_tail` is whether `chunk` equals the latest accepted samples that it overlaps."""
        if chunk.index < self.next_index:
            yield from self._admit_old_chunk(chunk, matches_tail)
            return
        yield from self._drop_unconfirmed()
        if chunk.index == self.next_index:
            yield from self._accept_chunk(chunk)
        elif any(chunk.index == other.index and chunk == other for other in self.held or ()):
            return
        elif self._hold_chunk(chunk) > WINDOW:
            yield from self._skip_gap()

    def release_held(self, is_final: bool = False) -> Actions:
        """Release held chunks. A single unconfirmed chunk stays held unless `is_final`."""
        unconfirmed = self._get_unconfirmed()
        if len(unconfirmed) > 1 and unconfirmed[-2].end == unconfirmed[-1].index:
            yield from self._restart(unconfirmed[-1])
        elif is_final:
            yield from self._drop_unconfirmed()
        while self.held and self.held[-1].index > self.next_index:
            yield from self._skip_gap()

    def _accept_chunk(self, chunk: Chunk) -> Actions:
        yield from self._drop_unconfirmed()
        pending, self.held = [chunk, *(self.held or ())], None
        self.accepted_count += 1
        for position, each in enumerate(pending):
            if each.index > self.next_index:
                self.held = pending[position:]
                break
            if each.index < self.next_index:
                yield Action.REPEAT, each
            if each.end > self.next_index:
                yield Action.ACCEPT, each
                self.next_index, self.latest_time = each.end, each.time or self.latest_time
                self.record_checksums(each)
            self.accepted_count *= position == 0
        if self.accepted_count > 2 * WINDOW:
            strays, self.held = self.held or [], None
            yield from ((Action.STRAY, stray) for stray in strays)

    def _skip_gap(self) -> Actions:
        yield from self._drop_unconfirmed()
        chunk, *rest = self.held or []
        if self.next_index:
            yield Action.SKIP, chunk
        else:  # samples before a stream's first message are no gap
            self.first_index = chunk.index
        if not rest:
            self.unconfirmed_gap = self.next_index, chunk.end
        self.next_index, self.held, self.accepted_count = chunk.index, rest or None, 0
        yield from self._accept_chunk(chunk)

    def _admit_old_chunk(self, chunk: Chunk, matches_tail: bool | None) -> Actions:
        # A restart has an index near 0; a repeat or a late message has one near `next_index`.
        gap_start, gap_end = self.unconfirmed_gap
        is_in_gap = gap_start <= chunk.index and gap_end == self.next_index
        is_far_back = is_in_gap or chunk.index <= self.next_index // 2
        is_contiguous = chunk.index == self.repeat_end
        self.repeat_end = chunk.end
        is_match = self._compare_checksums(chunk)
        is_later = is_stale = False
        if not (chunk.time is None or self.latest_time is None or self.first_time is None):
            is_later = chunk.time > self.latest_time
            is_stale = self.first_time <= chunk.time <= self.latest_time
        is_unseen_start = chunk.index == 0 and self.first_index > WINDOW * chunk.count
        # Near `next_index`, a later time means a resume from a saved index, or a retransmission.
        if is_later and matches_tail is not None:
            is_match = matches_tail and is_match is not False
        is_mismatch = (is_far_back or is_contiguous or is_later) and is_match is False
        may_be_resume = is_later and (bool(is_match) or self.repeat_end <= self.next_index)
        may_be_restart = is_far_back or may_be_resume
        if (is_far_back and is_later) or is_mismatch or is_unseen_start:
            yield from self._restart(chunk)
        elif may_be_restart and not (is_match or is_stale or self.replayed_at == self.next_index):
            self._hold_chunk(chunk)
            if len(self._get_unconfirmed()) > WINDOW:
                yield from self._restart(chunk)
        else:
            if is_match and may_be_restart:
                self.replayed_at = self.next_index
                yield from self._drop_unconfirmed()
            if self.repeat_end > self.next_index:
                yield from self._accept_chunk(chunk)
            else:
                yield Action.REPEAT, chunk

    def _restart(self, chunk: Chunk) -> Actions:
        run = [each for each in self._get_unconfirmed() if each is not chunk] + [chunk]
        self.held = [each for each in self.held or () if each.index > self.next_index] or None
        yield from self.release_held()
        yield Action.RESTART, chunk
        for name, value in msgspec.structs.asdict(ReorderBuffer()).items():
            setattr(self, name, value)
        for each in sorted(run, key=attrgetter("index")):
            yield from self.admit(each)

    def _hold_chunk(self, chunk: Chunk) -> int:
        if self.held is None:
            self.held, self.accepted_count = [], 0
        insort(self.held, chunk, key=attrgetter("index"))
        return len(self.held)

    def _get_unconfirmed(self) -> list[Chunk]:
        return [chunk for chunk in self.held or () if chunk.index < self.next_index]

    def _drop_unconfirmed(self) -> Actions:
        if self.held and self.held[0].index < self.next_index:
            unconfirmed = self._get_unconfirmed()
            self.held = self.held[len(unconfirmed) :] or None
            yield from ((Action.REPEAT, chunk) for chunk in unconfirmed)

    def _find_checksum_range(self, chunk: Chunk) -> range:
        start = chunk.index - self.first_index
        first = bisect_left(_CHECKSUM_OFFSETS, start)
        return range(first, bisect_left(_CHECKSUM_OFFSETS, start + chunk.count))

    def _compute_checksum(self, chunk: Chunk, position: int) -> bytes:
        stride = len(chunk.values) // chunk.count
        offset = (self.first_index + _CHECKSUM_OFFSETS[position] - chunk.index) * stride
        crc = zlib.crc32(chunk.values[offset : offset + stride])
        return (crc % 0xFFFF + 1).to_bytes(2, "little")  # never _NO_CHECKSUM

    def _compare_checksums(self, chunk: Chunk) -> bool | None:
        """Whether `chunk` matches the stored checksums, or None if it overlaps none."""
        stored = {k: self.checksums[2 * k : 2 * k + 2] for k in self._find_checksum_range(chunk)}
        matches = [crc == self._compute_checksum(chunk, k) for k, crc in stored.items() if any(crc)]
        return all(matches) if matches else None
