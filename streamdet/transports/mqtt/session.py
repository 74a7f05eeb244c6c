"""A source's message queue, and the delivery state that it needs after a restart.

A message may be acknowledged once a checkpoint covers it, or once it is in the spool. The spool is
used only when the broker has stalled, since one checkpoint for each small window would be slow.
"""

import asyncio
import os
import struct
import time
from collections import deque
from collections.abc import Callable
from copy import copy
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

from streamdet.errors import StreamdetError
from streamdet.transports.contract import BATCH_BYTES, BATCH_MESSAGES, Delivery, Host
from streamdet.transports.mqtt.acknowledgements import AckTracker
from streamdet.transports.mqtt.spool import Batch, Origin, SessionRecord, Spool
from streamdet.transports.mqtt.window import MAX_SMALL_WINDOW

_MAX_RETAINED_BYTES = 2**22  # A window that is larger justifies a checkpoint.
_MAX_SPOOLED_BYTES = 2**26
_MAX_TOPIC_FILTERS = 16
_SYNC_SPACING_FACTOR = 6  # times as long as the last fsync took

# A receipt is a header and then 8-byte fingerprints, so its length tells the version.
_HEADER_V1 = struct.Struct("<I8sQ")
_HEADER_V2 = struct.Struct("<I8sQQ4x")


class _Receipt(NamedTuple):
    fingerprints: bytes
    client_checksum: int
    token: bytes
    """It identifies the `Session` object that issued the receipt."""
    position: int
    batch_number: int = 0


def _decode_receipt(data: bytes) -> _Receipt | None:
    for header in _HEADER_V1, _HEADER_V2:
        if len(data) >= header.size and (len(data) - header.size) % 8 == 0:
            return _Receipt(data[header.size :], *header.unpack_from(data))
    return None


class Session:
    def __init__(self, host: Host, client_id: str, on_covered: Callable[[], None]) -> None:
        self._host, self._on_covered = host, on_covered
        self._client_checksum, self._token = crc32(client_id.encode()), os.urandom(8)
        receipt = _decode_receipt(host.receipt or b"") if host.identity else None
        if receipt and receipt.client_checksum != self._client_checksum:
            receipt = None
        self.exists = receipt is not None
        """Whether the broker is expected to have this session."""
        self._receipt = host.receipt if receipt else None
        receipt = receipt or _Receipt(b"", 0, b"", 0)
        self.tracker = AckTracker(receipt.fingerprints, receipt.position)
        self.queue: deque[Batch] = deque()
        self.queued_bytes = 0
        self._newest = self._drained = Batch(receipt.batch_number, receipt.position, [], 0)
        self._receipt_number = receipt.batch_number
        self._record = SessionRecord(checkpoint_number=receipt.batch_number)
        self._spool: Spool | None = None
        # Batches that are neither in a checkpoint nor in the spool, and the last that was left out.
        self._retained: deque[Batch] = deque()
        self._retained_bytes = self._discarded_number = 0
        self._spooled: deque[tuple[int, int]] = deque()  # batch numbers and sizes
        self._spooled_bytes = 0
        self._is_spool_requested = self._is_spool_failing = False
        self._write_requested = asyncio.Event()

    def open_spool(self, path: Path, topic_filter: str, origin: Origin) -> None:
        """Queue the spooled messages that the checkpoint lacks, and update the record."""
        spool = Spool(path)
        try:
            record, batches = spool.read()
            if record.identity != self._host.identity:  # The state file has been replaced.
                last_number = max((batch.number for batch in batches), default=0)
                record = SessionRecord(record.identity, record.topic_filters, last_number)
            record.identity, record.origin = self._host.identity or "", origin
            record.checkpoint_number = max(record.checkpoint_number, self._drained.number)
            others = [other for other in record.topic_filters if other != topic_filter]
            record.topic_filters = [*others, topic_filter][-_MAX_TOPIC_FILTERS:]
            spool.write(record, [], sync=True)
        except StreamdetError:
            spool.close()
            raise
        self._spool, self._record = spool, record
        self._newest = self._drained = self._drained._replace(number=record.checkpoint_number)
        if batches := [batch for batch in batches if batch.number > record.checkpoint_number]:
            self.exists = True
            self.tracker = AckTracker(batches[-1].fingerprints, batches[-1].end_position)
        if record.confirmed_position > self.tracker.arrived:
            self.tracker = AckTracker(b"", record.confirmed_position)
        self.tracker.confirm(record.confirmed_position)
        for batch in batches:
            self._enqueue(batch)
            self._count_spooled(batch)
        self._writer = asyncio.create_task(self._run_writer(spool))

    @property
    def previous_filters(self) -> list[str]:
        return self._record.topic_filters[:-1]

    def begin_connection(self, is_resumed: bool) -> None:
        if not is_resumed:
            del self._record.topic_filters[:-1]
            self._receipt = None
            self.confirm(self.tracker.arrived)
        self.exists = True
        self.tracker.begin_connection()

    def append(self, deliveries: list[Delivery], size: int) -> None:
        """Queue the messages that have been registered with `tracker` since the last call."""
        if not deliveries and self.tracker.arrived == self._newest.end_position:
            return
        batch = Batch(self._newest.number + 1, self.tracker.arrived, deliveries, size)
        self._enqueue(batch)
        if self._spool:
            self._retained.append(batch)
            self._retained_bytes += size
            is_large = self.tracker.pending_count > MAX_SMALL_WINDOW
            if is_large or self._retained_bytes > _MAX_RETAINED_BYTES:
                self._release_retained(batch.number)
                self._discarded_number = batch.number

    def _enqueue(self, batch: Batch) -> None:
        self._newest = batch._replace(deliveries=[])
        if batch.deliveries:
            self.queue.append(batch)
            self.queued_bytes += batch.size
        elif not self.queue:
            self._drained = self._newest

    def drain(self) -> list[Delivery]:
        deliveries: list[Delivery] = []
        size = 0
        while self.queue and size < BATCH_BYTES and len(deliveries) < BATCH_MESSAGES:
            batch = self.queue.popleft()
            deliveries += batch.deliveries
            size += batch.size
            self._drained = batch if self.queue else self._newest
        self.queued_bytes -= size
        return deliveries

    def make_receipt(self) -> bytes | None:
        number, position, *_ = self._drained
        if self.exists and (self._receipt is None or number != self._receipt_number):
            header = _HEADER_V2.pack(self._client_checksum, self._token, position, number)
            self._receipt = header + self.tracker.get_fingerprints(position)
            self._receipt_number = number
        return self._receipt

    def cover(self, data: bytes) -> None:
        """The checkpoint with the receipt `data` is on disk."""
        receipt, record = _decode_receipt(data), self._record
        if not receipt or receipt.token != self._token:
            return
        self.tracker.covered = max(self.tracker.covered, receipt.position)
        if receipt.batch_number > record.checkpoint_number:
            record.checkpoint_number = receipt.batch_number
            self._release_retained(receipt.batch_number)
            while self._spooled and self._spooled[0][0] <= receipt.batch_number:
                self._spooled_bytes -= self._spooled.popleft()[1]
            self._write_requested.set()

    def confirm(self, position: int) -> None:
        """The broker will not redeliver a message before `position`."""
        if position > self.tracker.confirmed:
            self.tracker.confirm(position)
            self._record.confirmed_position = position
            self._write_requested.set()

    def needs_checkpoint(self, is_window_filling: bool, is_stalled: bool) -> bool:
        if self._drained.number <= self._record.checkpoint_number:
            return False
        if is_window_filling or self._spooled_bytes > _MAX_SPOOLED_BYTES // 4:
            return True
        return is_stalled and (self._is_spool_failing or not self._can_spool())

    def request_spooling(self) -> None:
        """Request that all received messages be spooled, if possible, and `on_covered` called."""
        self._is_spool_requested = True
        self._write_requested.set()

    def _can_spool(self) -> bool:
        is_contiguous = self._discarded_number <= self._record.checkpoint_number
        return bool(self._spool) and is_contiguous and self._spooled_bytes < _MAX_SPOOLED_BYTES

    def _release_retained(self, last_number: int) -> None:
        while self._retained and self._retained[0].number <= last_number:
            self._retained_bytes -= self._retained.popleft().size

    def _count_spooled(self, batch: Batch) -> None:
        self._spooled.append((batch.number, batch.size))
        self._spooled_bytes += batch.size

    async def _run_writer(self, spool: Spool) -> None:
        """Sync before acknowledging, except while that would take over a seventh of the time."""
        loop, sync_time, is_synced = asyncio.get_running_loop(), 0.0, True
        while True:
            await self._write_requested.wait()
            self._write_requested.clear()
            batches = list(self._retained) if self._is_spool_requested and self._can_spool() else []
            self._is_spool_requested = False
            record = copy(self._record)
            if batches:
                fingerprints = self.tracker.get_fingerprints(batches[-1].end_position)
                batches[-1] = batches[-1]._replace(fingerprints=fingerprints)
            start_time = time.monotonic()
            try:
                if start_time >= sync_time and (batches or not is_synced):
                    await asyncio.to_thread(spool.write, record, batches, True)
                    now, is_synced = time.monotonic(), True
                    sync_time = now + _SYNC_SPACING_FACTOR * (now - start_time)
                else:
                    spool.write(record, batches, sync=False)
                    if batches and is_synced:
                        is_synced = False
                        loop.call_later(sync_time - start_time + 0.001, self._write_requested.set)
            except StreamdetError as error:
                self._is_spool_failing = True
                self._host.trouble("failed writes", str(error), 1)
                continue
            self._is_spool_failing = False
            if batches:
                self._commit_spooled(batches)

    def _commit_spooled(self, batches: list[Batch]) -> None:
        self._release_retained(batches[-1].number)
        for batch in batches:
            self._count_spooled(batch)
        self.tracker.covered = max(self.tracker.covered, batches[-1].end_position)
        self._on_covered()

    def close(self) -> None:
        if spool := self._spool:
            self._spool = None
            self._writer.cancel()
            try:
                spool.write(self._record, [], sync=False)  # Closing syncs the file.
            except StreamdetError as error:
                self._host.trouble("failed writes", str(error), 1)
            finally:
                spool.close()
