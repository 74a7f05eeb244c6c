"""Which QoS 1 messages have arrived, which may be acknowledged, and which are redeliveries.

A message's position is its number in order of first arrival. Its fingerprint, the packet id and a
checksum of topic and payload, is kept until the broker is known to have read its PUBACK.

Only a message with the DUP flag can be a redelivery. MQTT 5.0, section 4.4, has it keep its packet
id, but some brokers assign a new one. So where the ids do not show that they were kept, the DUP
messages that begin a connection are matched, as a sequence, with the last unconfirmed messages.
"""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Sequence

WINDOW = 2**14
"""The Receive Maximum of a source that acknowledges at checkpoints."""

_CHECKSUM_MASK, _MAX_PACKET_ID = 2**32 - 1, 2**16 - 1
_pack_puback = struct.Struct(">HH").pack


def make_fingerprint(packet_id: int, checksum: int) -> int:
    return packet_id << 32 | checksum


def find_overlap(stored: Sequence[int], resent: Sequence[int], is_complete: bool) -> int | None:
    """The index in `stored` from which `resent` repeats it, comparing checksums.

    The repetition must extend to the end of `stored`, unless `is_complete` is false and `resent`
    ends first. Of several matches, one with equal packet ids is preferred, and then the longest.
    """
    stored_bytes, resent_bytes = (
        array("I", [fingerprint & _CHECKSUM_MASK for fingerprint in fingerprints]).tobytes()
        for fingerprints in (stored, resent)
    )
    view = memoryview(stored_bytes)
    starts = [
        start
        for start in range(max(len(stored) - len(resent), 0) if is_complete else 0, len(stored))
        if resent_bytes.startswith(view[4 * start : 4 * start + len(resent_bytes)])
    ]
    return min(starts, key=lambda start: stored[start] != resent[0], default=None)


class AckTracker:
    def __init__(self, fingerprints: bytes = b"", position: int = 0) -> None:
        """`fingerprints` are those of the stored messages that end at `position`."""
        self._fingerprints = array("Q", fingerprints)
        self.confirmed = position - len(self._fingerprints)
        """The broker will not redeliver a message before this position."""
        self.covered = position
        """The messages before this position are stored, and may be acknowledged."""
        self.begin_connection()

    def begin_connection(self) -> None:
        # The positions and PUBACK packets that this connection still has to acknowledge.
        self._pending, self._pubacks = array("Q"), bytearray()
        # Positions by fingerprint: messages of earlier connections that may be redelivered, those
        # that have been, and a lazily built index of the messages that are new on this one.
        self._expected = {x: i for i, x in enumerate(self._fingerprints, self.confirmed)}
        self._redelivered: dict[int, int] = {}
        self._index: dict[int, int] = {}
        self._connection_start = self._indexed_end = self.arrived
        self._unaligned_start = self.confirmed
        self.acknowledged = 0
        """The position up to which this connection has carried acknowledgements."""

    @property
    def arrived(self) -> int:
        return self.confirmed + len(self._fingerprints)

    @property
    def pending_count(self) -> int:
        return len(self._pending)

    @property
    def unaligned_count(self) -> int:
        """How many messages of earlier connections `align` may still have to find."""
        return max(self._connection_start - max(self._unaligned_start, self.confirmed), 0)

    def get_fingerprints(self, end: int) -> bytes:
        return self._fingerprints[: max(end - self.confirmed, 0)].tobytes()

    def has_kept_packet_id(self, fingerprint: int) -> bool:
        """Whether a connection's first DUP message shows that the broker does not renumber."""
        packet_id, last_id = fingerprint >> 32, self._fingerprints[-1] >> 32
        # A broker that renumbers begins at 1, which an earlier message may have had by chance.
        return packet_id != 1 and (fingerprint in self._expected or packet_id == last_id + 1)

    def end_alignment(self) -> None:
        self._unaligned_start = self._connection_start

    def align(self, resent: Sequence[int], is_complete: bool) -> None:
        """Decide which of a connection's leading DUP messages `register` will take as repeats."""
        first = self._connection_start - self.unaligned_count
        stored = self._fingerprints[first - self.confirmed :][: self.unaligned_count]
        if (start := find_overlap(stored, resent, is_complete)) is not None:
            positions = range(first + start, self._connection_start)
            self._expected = dict(zip(resent, positions, strict=False))
            self._unaligned_start = first + start + len(self._expected)
            return
        # The order is guaranteed only within a topic, so equal ids count if none contradicts them.
        stored_ids = {fingerprint >> 32 for fingerprint in stored}
        if {x in self._expected for x in resent if x >> 32 in stored_ids} != {True}:
            self._expected = {}
        self.end_alignment()

    def register(self, packet_id: int, checksum: int, has_dup_flag: int) -> bool:
        """Record a message. True if it is new."""
        fingerprint = packet_id << 32 | checksum
        if has_dup_flag:
            if self._is_on_this_connection(fingerprint):
                return False  # A second PUBACK could acknowledge a later message with this id.
            if (position := self._expected.pop(fingerprint, -1)) >= self.confirmed:
                self._redelivered[fingerprint] = position
                self._pending.append(max(position, self._pending[-1] if self._pending else 0))
                self._pubacks += _pack_puback(0x4002, packet_id)
                return False
        elif self._expected:
            self._expected = {}  # Redeliveries precede new messages.
        self._pending.append(self.confirmed + len(self._fingerprints))
        self._pubacks += _pack_puback(0x4002, packet_id)
        self._fingerprints.append(fingerprint)
        return True

    def _is_on_this_connection(self, fingerprint: int) -> bool:
        # A packet id can have been reused once the ids have wrapped around.
        oldest = max(self.confirmed, self.arrived - _MAX_PACKET_ID + 1)
        for position in range(max(self._indexed_end, oldest), self.arrived):
            self._index[self._fingerprints[position - self.confirmed]] = position
        self._indexed_end = self.arrived
        return self._index.get(fingerprint, self._redelivered.get(fingerprint, -1)) >= oldest

    def pop_pubacks(self) -> bytearray:
        """The PUBACK packets that may be sent now."""
        count = bisect_left(self._pending, self.covered)
        pubacks = self._pubacks[: 4 * count]
        if count:
            self.acknowledged = self._pending[count - 1] + 1
            del self._pending[:count], self._pubacks[: 4 * count]
        return pubacks

    def confirm(self, position: int) -> None:
        """The broker will not redeliver a message before `position`."""
        if position > self.confirmed:
            del self._fingerprints[: position - self.confirmed]
            self.confirmed, self._index, self._indexed_end = position, {}, self._connection_start
