"""Takes consistent checkpoints of streams, undelivered events and source receipts.

State is copied on the engine's thread, one page at a time, and written on a separate thread.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import msgspec

from streamdet.detection.events import Event
from streamdet.engine.alignment.joiner import JoinerState, flush_saved_state
from streamdet.engine.checkpoint import snapshots
from streamdet.engine.checkpoint.orphaned_spools import OrphanedSpools
from streamdet.engine.checkpoint.snapshots import IncrementalSnapshot
from streamdet.engine.checkpoint.store import CheckpointStore, Manifest, Page, QueueState
from streamdet.engine.config.schema import Config, StateSettings
from streamdet.engine.counters import EngineCounters
from streamdet.engine.delivery.dead_letters import DeadLetterStore
from streamdet.engine.delivery.dispatcher import Dispatcher
from streamdet.engine.delivery.journal import EVENTS_PER_PAGE
from streamdet.engine.ingest.consumer import SourceConsumer
from streamdet.engine.ingest.decoder import Decoder
from streamdet.engine.ingest.fair_queue import FairQueue
from streamdet.engine.processing.stream_table import StreamTable
from streamdet.errors import StreamdetError
from streamdet.transports.contract import Delivery, Sink, Source
from streamdet.transports.payloads import Message

log = logging.getLogger(__name__)

_BACKLOG_PAGE_BYTES = 2**21


class _Checkpoint(NamedTuple):
    manifest: Manifest
    pages: dict[int, Page]
    events: list[list[Event]]
    """For each queue of the journal, its latest events."""
    backlog: list[Message]


class Checkpointer:
    def __init__(
        self,
        state: StateSettings,
        consumers: Mapping[str, SourceConsumer],
        dispatcher: Dispatcher,
        dead_letters: DeadLetterStore,
        counters: EngineCounters,
    ) -> None:
        self.interval_seconds, self._consumers = state.every, consumers
        self._dispatcher, self._counters = dispatcher, counters
        self.store, self._dead_letters = CheckpointStore(state.path), dead_letters
        self.orphaned_spools = OrphanedSpools(state.path, counters)
        self.lock = asyncio.Lock()
        """Held while a checkpoint is taken. The tables must not be replaced meanwhile."""
        self.is_copying = False
        """While true, a row may change only after `copy_before_write`."""
        self.is_failing = False
        self.is_aborted = False
        """Set when a message may have been read and not scored. No later copy is written."""
        self.total_pause_seconds = self.max_pause_seconds = 0.0
        """Time for which checkpoints have blocked scoring."""
        self._snapshots: dict[StreamTable, IncrementalSnapshot] = {}
        last_page = max(self.store.manifest.get_page_numbers(), default=0)
        self._page_numbers = itertools.count(last_page + 1)
        self._executor = ThreadPoolExecutor(1, "checkpoints")
        self._unwritten: _Checkpoint | None = None
        saved_queues = self.store.manifest.get_queues()
        for index, queue in enumerate(dispatcher.journal.queues):
            queue.end = queue.saved_count = saved_queues[index].end
            queue.fetch = partial(self._fetch_events, index)
        dispatcher.restore_positions([saved.positions for saved in saved_queues])

    def _fetch_events(self, queue_index: int, number: int) -> Awaitable[tuple[int, list[Event]]]:
        return self._run_in_executor(partial(self.store.read_events, queue_index, number))

    def restore(
        self, tables: Sequence[StreamTable], now: float
    ) -> tuple[list[Event], list[Message]]:
        """Fill `tables`. Returns `end` events for changed detectors, and the unscored messages."""
        self.set_tables(tables)
        manifest, end_events = self.store.manifest, []
        for key, pages in manifest.table_pages.items():
            for table in tables:
                if layout := table.find_saved_layout(key, self.store.version):
                    snapshot = self._snapshots[table]
                    snapshots.restore_table(self.store, pages, layout, table, snapshot, now)
                    break
            else:
                if pages:
                    name = key.partition(" ")[2]
                    log.info("%s was changed or removed: its streams are reset", name)
                end_events += snapshots.build_end_events(self.store, pages)
        for index, queue in enumerate(manifest.get_queues()):
            number = queue.first_needed
            while (page := self.store.read_events(index, number))[1]:  # verify checksums
                number = page[0]
        batches = (self.store.read_page(page, list[Message])[0] for page in manifest.backlog_pages)
        return end_events, list(itertools.chain.from_iterable(batches))

    def restore_joiner(self, consumer: SourceConsumer) -> None:
        """Restore the saved joiner state of the source of `consumer`."""
        # At a reload, the store's thread may be writing.
        if saved := self._executor.submit(self._load_joiner_state, consumer.name).result():
            consumer.decoder.joiner.restore(saved, time.time())
            consumer.backlog.extend(consumer.decoder.joiner.collect())

    def load_orphaned_messages(
        self, config: Config, decode: Callable[[Decoder, Sequence[Delivery], float], list[Message]]
    ) -> list[Message]:
        """Return the messages in the saved joiners and spools of sources not in `config`."""
        manifest, now = self.store.manifest, time.time()
        names = [name for name in manifest.joiner_pages if name not in config.sources]
        joiner_states = {name: self._load_joiner_state(name) for name in names}
        messages: list[Message] = []

        def decode_spool(name: str, source: Source, batches: Sequence[list[Delivery]]) -> None:
            decoder = Decoder(source, self._counters, config.limits)
            if saved := joiner_states.pop(name, None):
                decoder.joiner.restore(saved, now)
            for deliveries in batches:
                messages.extend(decode(decoder, deliveries, now))
            decoder.joiner.flush(now)
            messages.extend(decoder.joiner.collect())

        self.orphaned_spools.recover(manifest, config.sources.values(), decode_spool)
        states = filter(None, joiner_states.values())
        return [m for x in states for m in flush_saved_state(x, self._counters, now)] + messages

    def _load_joiner_state(self, source: str) -> JoinerState | None:
        number = self.store.manifest.joiner_pages.get(source)
        return None if number is None else self.store.read_page(number, JoinerState)[0]

    def set_tables(self, tables: Sequence[StreamTable]) -> None:
        existing = self._snapshots
        self._snapshots = {
            table: existing.get(table) or IncrementalSnapshot(table.states, self._page_numbers)
            for table in tables
        }

    def copy_before_write(self, messages: Sequence[Message]) -> None:
        with self._measure_pause():
            for snapshot in self._snapshots.values():
                snapshot.copy_before_write(messages)

    async def try_checkpoint(self) -> None:
        try:
            await self.checkpoint()
        except StreamdetError as error:
            self._counters.report_trouble(
                "failed checkpoints", f"{error}; the last good one is intact"
            )

    async def checkpoint(self) -> None:
        async with self.lock:
            if self._unwritten:  # the snapshots depend on its pages
                await self._write(self._unwritten)
            try:
                checkpoint = None if self.is_aborted else await self._copy_state()
            except BaseException:  # the snapshots no longer match the file
                self.is_aborted = True
                raise
            if checkpoint and not self.is_aborted:
                await self._write(checkpoint)
            sources = [consumer.source for consumer in self._consumers.values()]
            self.orphaned_spools.delete_covered(self.store.manifest.receipts, sources)

    async def _copy_state(self) -> _Checkpoint | None:
        with self._measure_pause():
            previous, queues = self.store.manifest, self._dispatcher.journal.queues
            positions = self._dispatcher.get_positions()
            receipts = {
                name: receipt
                for name, consumer in self._consumers.items()
                if (receipt := consumer.source.receipt()) is not None
            }
            joiner_pages, pages = self._copy_joiners(previous)
            manifest = msgspec.structs.replace(
                previous,
                joiner_pages=joiner_pages,
                table_pages={
                    table.key: previous.table_pages.get(table.key, []) for table in self._snapshots
                },
                receipts=self.orphaned_spools.get_receipts() | receipts,
                detection_count=queues[0].end,
                detection_positions=positions[0],
                health_count=queues[1].end,
                health_positions=positions[1],
            )
            has_changes = any(snapshot.has_changes for snapshot in self._snapshots.values())
            if manifest == previous and not (previous.backlog_pages or has_changes):
                return None
            events = [
                queue.get_recent(max(queue.saved_count, saved.first_needed))
                for queue, saved in zip(queues, manifest.get_queues(), strict=True)
            ]
            backlog = [m for name in receipts for m in self._consumers[name].backlog]
            for snapshot in self._snapshots.values():
                snapshot.begin()
        self.is_copying = True
        for table, snapshot in self._snapshots.items():
            while True:
                with self._measure_pause():
                    if not snapshot.copy_next_page():
                        manifest.table_pages[table.key] = snapshot.finish()
                        break
                await asyncio.sleep(0)
            pages |= snapshot.new_pages
            snapshot.new_pages = {}
        self.is_copying = False
        return _Checkpoint(manifest, pages, events, backlog)

    def _copy_joiners(self, previous: Manifest) -> tuple[dict[str, int], dict[int, Page]]:
        numbers, pages = {}, {}
        for name, consumer in self._consumers.items():
            if consumer.decoder.joiner.is_dirty:
                numbers[name] = next(self._page_numbers)
                pages[numbers[name]] = Page(consumer.decoder.joiner.save())
            elif name in previous.joiner_pages:
                numbers[name] = previous.joiner_pages[name]
        return numbers, pages

    async def _write(self, checkpoint: _Checkpoint) -> None:
        self._unwritten = checkpoint
        sinks = [
            outbox.sink for outbox in self._dispatcher.outboxes.values() if not outbox.is_closed
        ]
        try:
            await self._run_in_executor(partial(self._commit, checkpoint, sinks))
        except StreamdetError:
            self.is_failing = True
            raise
        if self.is_failing:
            log.info("checkpoints are being written again")
        self._unwritten, self.is_failing = None, False
        saved_queues = checkpoint.manifest.get_queues()
        for queue, saved in zip(self._dispatcher.journal.queues, saved_queues, strict=True):
            queue.saved_count = saved.end
        self._counters.counts["checkpoints"] += 1
        for name, receipt in checkpoint.manifest.receipts.items():
            if name in self._consumers:
                self._consumers[name].source.acknowledge(receipt)

    def _commit(self, checkpoint: _Checkpoint, sinks: list[Sink]) -> None:
        manifest, pages, events, backlog = checkpoint
        for sink in sinks:  # the checkpoint records their events as delivered
            try:
                sink.sync()
            except (OSError, ValueError) as error:
                self._counters.report_trouble("failed writes", f"{sink.address}: {error}")
        self._dead_letters.sync()
        event_pages = list(map(_encode_event_pages, events, manifest.get_queues(), strict=True))
        unscored, backlog_pages = FairQueue(backlog), {}
        while unscored.size:
            messages = unscored.pop_batch(_BACKLOG_PAGE_BYTES)
            backlog_pages[next(self._page_numbers)] = Page(msgspec.msgpack.encode(messages))
        manifest.backlog_pages = list(backlog_pages)
        self.store.commit(manifest, pages | backlog_pages, event_pages)

    def close(self) -> None:
        self._executor.shutdown()
        self.store.close()

    def _run_in_executor[T](self, function: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._executor, function)

    @contextmanager
    def _measure_pause(self) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            yield
        finally:
            pause = time.perf_counter() - start_time
            self.total_pause_seconds += pause
            self.max_pause_seconds = max(self.max_pause_seconds, pause)


def _encode_event_pages(events: list[Event], queue: QueueState) -> dict[int, bytes]:
    """Pages of a queue's latest events, by the number at which each page ends."""
    pages, end_number = {}, queue.end - len(events)
    for page in itertools.batched(events, EVENTS_PER_PAGE, strict=False):
        end_number += len(page)
        pages[end_number] = msgspec.msgpack.encode(page)
    return pages
