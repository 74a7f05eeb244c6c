"""Passes input to the decoders and tables, and dead-letters a message that fails repeatedly.

After an exception, the batch is rolled back and its messages are scored one at a time. If the
process crashes, or the batch had no savepoint, the next process starts by scoring one message at a
time, and records each attempt in the crash marker.
"""

import hashlib
import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial
from math import inf

from streamdet.detection.events import Event
from streamdet.engine.alignment.ordering import Chunk
from streamdet.engine.checkpoint.crash_marker import DIGEST_BYTES, CrashMarker
from streamdet.engine.config.schema import DetectorBinding
from streamdet.engine.counters import EngineCounters
from streamdet.engine.delivery.dead_letters import DeadLetterStore
from streamdet.engine.ingest.decoder import Decoder
from streamdet.engine.processing.savepoint import Savepoint
from streamdet.engine.processing.stream_table import StreamTable
from streamdet.transports.contract import Delivery
from streamdet.transports.payloads import Message

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 2  # per isolated message
_ISOLATED_MESSAGES = 20_000  # after a crash; more than a broker's window of unacknowledged ones
# These keep a savepoint's cost to about 1% of a full batch's.
_MAX_SAVEPOINT_BYTES, _STREAM_OVERHEAD_BYTES = 2**19, 4096

type _Action = Callable[[], list[Event]]


class _AttemptError(Exception):
    """An action has failed, and its effects on the tables have been undone."""


class Isolator:
    def __init__(
        self, marker: CrashMarker, dead_letters: DeadLetterStore, counters: EngineCounters
    ) -> None:
        self._marker, self._dead_letters, self._counters = marker, dead_letters, counters
        self._is_isolating = marker.was_flagged
        self._isolated_count = 0
        self._end_checkpoint_count: int | None = None
        self._verified_chunks: set[tuple[str, str, int]] = set()  # table key, stream, index
        if self._is_isolating:
            log.warning("the last run ended while scoring: messages are scored singly at first")

    def decode_payloads(
        self, decoder: Decoder, deliveries: Sequence[Delivery], now: float
    ) -> list[Message]:
        if not self._is_isolating:
            return self.run_flagged(partial(decoder.decode, deliveries, now))
        messages: list[Message] = []
        for delivery in deliveries:
            # A decoder has no savepoint, so it is not run twice.
            attempt = partial(_run_attempt, partial(decoder.decode, [delivery], now))
            messages += self._run_isolated(delivery, attempt, attempt_count=1) or ()
        return messages

    def score_messages(
        self, tables: Sequence[StreamTable], messages: Sequence[Message], now: float
    ) -> list[Event]:
        names = {message.stream for message in messages}
        tables = [x for x in tables if x.revision.stream is None or x.revision.stream in names]
        if not self._is_isolating:
            try:
                return self._run_batch(tables, names, partial(_ingest, tables, messages, now))
            except _AttemptError:
                self._verified_chunks.clear()
        events = self.run_flagged(partial(self._score_individually, tables, messages, now))
        self._update_isolation(len(messages))
        return events

    def release_overdue(self, table: StreamTable, now: float) -> list[Event]:
        """Score the buffered messages whose reorder timeout has expired."""
        names = table.find_overdue_streams(now)
        return self._release(table, names, partial(table.stop_waiting, now)) if names else []

    def release_all(self, table: StreamTable) -> list[Event]:
        """Score every message in the reorder buffers."""
        return self._release(table, table.find_overdue_streams(inf), table.flush)

    def _release(self, table: StreamTable, names: Collection[str], release: _Action) -> list[Event]:
        if not self._is_isolating:
            try:
                return self._run_batch([table], names, release)
            except _AttemptError:
                self._verified_chunks.clear()
        return self.run_flagged(partial(self._release_verified, table, names, release))

    def run_flagged[Result](self, action: Callable[[], Result]) -> Result:
        """Run `action`. If it raises or kills the process, the next process isolates messages."""
        self._marker.set_flag(True)
        try:
            return action()
        except _AttemptError:
            raise
        except BaseException:
            self._is_isolating, self._isolated_count, self._end_checkpoint_count = True, 0, None
            raise
        finally:
            self._marker.set_flag(self._is_isolating)

    def _run_batch(
        self, tables: Sequence[StreamTable], names: Collection[str], action: _Action
    ) -> list[Event]:
        row_bytes = sum(8 * table.states.width for table in tables)
        if len(names) * (row_bytes + _STREAM_OVERHEAD_BYTES) <= _MAX_SAVEPOINT_BYTES:
            action = partial(self._run_with_savepoints, tables, names, action)
        return self.run_flagged(action)

    def _run_with_savepoints(
        self, tables: Sequence[StreamTable], names: Collection[str], action: _Action
    ) -> list[Event]:
        savepoints, counts = (
            [Savepoint(table, names) for table in tables],
            {**self._counters.counts},
        )
        try:
            return action()
        except Exception as error:
            if not all(savepoint.roll_back() for savepoint in savepoints):
                raise RuntimeError("scoring failed, and cannot be rolled back") from error
            dict.update(self._counters.counts, counts)
            raise _AttemptError(repr(error)) from None

    def _score_individually(
        self, tables: Sequence[StreamTable], messages: Sequence[Message], now: float
    ) -> list[Event]:
        events: list[Event] = []
        for message in messages:
            for table in tables:
                self._verify_held_chunks(table, message.stream)
            ingest = partial(_ingest, tables, [message], now)
            attempt = partial(self._run_with_savepoints, tables, {message.stream}, ingest)
            events += self._run_isolated(message, attempt) or ()
        return events

    def _release_verified(
        self, table: StreamTable, names: Collection[str], release: _Action
    ) -> list[Event]:
        for name in names:
            self._verify_held_chunks(table, name)
        positions = sorted((name, table.states.streams[name].next_index) for name in names)
        digest = _compute_digest((table.key, positions))
        try:
            return self._retry(digest, partial(self._run_with_savepoints, [table], names, release))
        except _AttemptError as error:  # the failure depends on the streams' state
            for name in names:
                for chunk in table.states.streams[name].get_buffered_chunks():
                    self._dead_letter(_build_message(table, name, chunk), digest, str(error))
                    table.discard_held_chunk(name, chunk)
        return release()

    def _verify_held_chunks(self, table: StreamTable, name: str) -> None:
        """Score each on a new stream, so that its failure is not attributed to a later message."""
        stream = table.states.streams.get(name)
        for chunk in stream.get_buffered_chunks() if stream else ():
            if (key := (table.key, name, chunk.index)) not in self._verified_chunks:
                message = _build_message(table, name, chunk)
                attempt = partial(_run_attempt, partial(_score_on_new_stream, table, message))
                if self._run_isolated(message, attempt) is None:
                    table.discard_held_chunk(name, chunk)
                else:
                    self._verified_chunks.add(key)

    def _run_isolated[Result](
        self,
        item: Message | Delivery,
        action: Callable[[], Result],
        attempt_count: int = _MAX_ATTEMPTS,
    ) -> Result | None:
        """Return the result of `action`, or None if `item` was dead-lettered."""
        if isinstance(item, Message):
            digest = _compute_digest((item.stream, item.index, item.time), item.values)
        else:
            digest = _compute_digest(*item)
        try:
            return self._retry(digest, action, attempt_count)
        except _AttemptError as error:
            cause = str(error)
        self._dead_letter(item, digest, cause)
        return None

    def _retry[Result](
        self, digest: bytes, action: Callable[[], Result], attempt_count: int = _MAX_ATTEMPTS
    ) -> Result:
        if (crash_count := self._marker.count_crashes(digest)) >= _MAX_ATTEMPTS:
            raise _AttemptError(f"the process died on it {crash_count} times")
        self._marker.begin_attempt(digest)
        for _ in range(attempt_count):
            try:
                result = action()
            except _AttemptError as error:
                cause = str(error)
            else:
                self._marker.end_attempt()
                self._marker.clear_crashes(digest)
                return result
        self._marker.end_attempt()
        raise _AttemptError(cause)

    def _dead_letter(self, item: Message | Delivery, digest: bytes, cause: str) -> None:
        # A further crash means that storing the data has killed the process too.
        with_data = self._marker.count_crashes(digest) <= _MAX_ATTEMPTS
        self._marker.begin_attempt(digest)
        self._dead_letters.add_failed_input(item, cause, with_data)
        self._marker.end_attempt()

    def _update_isolation(self, message_count: int) -> None:
        """End isolation only after a checkpoint, so that a restart does not repeat the work."""
        self._isolated_count += message_count
        if self._is_isolating and self._isolated_count >= _ISOLATED_MESSAGES:
            checkpoint_count = self._counters.counts["checkpoints"]
            # The next checkpoint may have been copied already.
            self._end_checkpoint_count = self._end_checkpoint_count or checkpoint_count + 2
            if checkpoint_count >= self._end_checkpoint_count:
                self._is_isolating = False
                self._verified_chunks.clear()
                self._marker.set_flag(False)


def _ingest(tables: Sequence[StreamTable], messages: Sequence[Message], now: float) -> list[Event]:
    """A table of one stream gets only its own messages, so that many of them cost little."""
    own: dict[str | None, list[Message]] = {
        name: [] for table in tables if (name := table.revision.stream) is not None
    }
    for message in messages if own else ():
        if message.stream in own:
            own[message.stream].append(message)
    return [
        x for table in tables for x in table.process(own.get(table.revision.stream, messages), now)
    ]


def _score_on_new_stream(table: StreamTable, message: Message) -> list[Event]:
    unindexed = Message(message.stream, message.values, message.width, None, None)
    return StreamTable(DetectorBinding(table.detector), EngineCounters()).process([unindexed])


def _run_attempt[Result](action: Callable[[], Result]) -> Result:
    """Run an action that changes no table."""
    try:
        return action()
    except Exception as error:
        raise _AttemptError(repr(error)) from None


def _build_message(table: StreamTable, name: str, chunk: Chunk) -> Message:
    return Message(name, chunk.values, table.detector.channels, chunk.index, chunk.time)


def _compute_digest(description: object, data: bytes = b"") -> bytes:
    digest = hashlib.blake2b(ascii(description).encode(), digest_size=DIGEST_BYTES)
    digest.update(data)
    return digest.digest()
