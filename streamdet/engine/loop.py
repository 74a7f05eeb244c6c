"""The engine's main loop: opens the transports, scores messages and dispatches events."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    closing,
    contextmanager,
    nullcontext,
    suppress,
)
from functools import partial

import numpy as np

from streamdet.detection.events import Event
from streamdet.engine.checkpoint.checkpointer import Checkpointer
from streamdet.engine.checkpoint.crash_marker import CrashMarker
from streamdet.engine.checkpoint.schedule import schedule_checkpoints
from streamdet.engine.config.schema import Config, DetectorBinding
from streamdet.engine.counters import EngineCounters
from streamdet.engine.delivery.dead_letters import DeadLetterStore
from streamdet.engine.delivery.dispatcher import Dispatcher
from streamdet.engine.feedback.decisions import DecisionStore
from streamdet.engine.feedback.feedback import Feedback
from streamdet.engine.feedback.revisions import DetectorUpdater
from streamdet.engine.history import rings
from streamdet.engine.history.history import History
from streamdet.engine.ingest.consumer import SourceConsumer
from streamdet.engine.ingest.fair_queue import FairQueue
from streamdet.engine.isolation import Isolator
from streamdet.engine.monitoring.recorder import Recorder
from streamdet.engine.processing.conditions import find_conditions, list_silences
from streamdet.engine.processing.observers import Observer
from streamdet.engine.processing.stream_table import StreamTable
from streamdet.engine.processing.workers import WorkerPool
from streamdet.engine.self_starting.probe_table import ProbeTable, list_tables
from streamdet.errors import StreamdetError
from streamdet.transports.contract import Host
from streamdet.transports.payloads import Message

log = logging.getLogger(__name__)

_TICK_SECONDS, _TICKS_PER_SWEEP = 0.05, 10  # a sweep finds silent and idle streams


class Engine:
    def __init__(
        self, config: Config, workers: int = 1, update_detector: DetectorUpdater | None = None
    ) -> None:
        self.config, self.counters, self._workers = config, EngineCounters(), WorkerPool(workers)
        self.ready = asyncio.Event()
        """Set once kernels are compiled and sources are open."""
        self.url: str | None = None
        """The HTTP server's URL, if the config has [http]."""
        self.observers: list[Observer] = []
        self.tables = [self._create_table(binding, config) for binding in config.bindings]
        """A self-starting detector has several, with one name. A stream is in one of them."""
        self.consumers: dict[str, SourceConsumer] = {}
        self.dispatcher = Dispatcher(self.counters)
        self.dead_letters = DeadLetterStore(config.dead_letter_path, self.counters)
        self.checkpointer: Checkpointer | None = None
        self.history: History | None = None
        self.feedback: Feedback | None = None
        self._update_detector = update_detector
        self.lost_at_stop_count = 0
        """The number of events lost between `stop` and the end of `run`."""
        self._isolator: Isolator  # set by `run`
        self._failure: BaseException | None = None
        self._compiled, self._stopping = asyncio.Event(), asyncio.Event()
        self._reconfigure_lock = asyncio.Lock()
        self._tasks = asyncio.TaskGroup()

    @property
    def is_scoring(self) -> bool:
        return self._compiled.is_set() and not self._stopping.is_set()

    def stop(self) -> None:
        """Make `run` score the received messages, deliver their events, and return."""
        self._stopping.set()

    async def run(self) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(self._workers.close)
            end_events, unscored = self._restore_state(stack)
            marker = CrashMarker(self.config.state and self.config.state.crash_marker_path)
            stack.callback(marker.close)
            self._isolator = Isolator(marker, self.dead_letters, self.counters)
            if self.checkpointer:
                decode = self._isolator.decode_payloads
                unscored += self.checkpointer.load_orphaned_messages(self.config, decode)
            if self.config.http:
                from streamdet.engine.monitoring import server  # aiohttp is slow to import

                http_server = server.serve_http(self, self.config.http)
                self.url = await stack.enter_async_context(http_server)
            if self.config.recorder:
                recorder = Recorder(self.config.recorder, self.counters)
                self.observers.append(stack.enter_context(closing(recorder)))
            stack.push_async_callback(self._close_transports)
            # Sources open first, so that messages are buffered while kernels compile.
            self._open_transports(self.config)
            self.dispatcher.remove_closed_sinks("is no longer a sink")
            self.dispatcher.publish(end_events)
            if self.history and self.feedback:
                self.feedback.muter.record_delivery(self._get_degradations())
                self.history.reconcile({(x.detector, x.stream): x for x in self._list_episodes()})
            async with self._tasks:
                background_tasks = await self._start_scoring(unscored)
                await self._stopping.wait()
                lost_count = self.counters.counts["events lost"]
                await self._shut_down(background_tasks)
            if self.checkpointer:
                await self.checkpointer.checkpoint()
                marker.set_flag(False)
                for name, waiting_count in self.dispatcher.count_waiting().items():
                    if waiting_count:
                        log.warning("%d events for %s wait in the state file", waiting_count, name)
            else:
                self.dispatcher.remove_closed_sinks("did not accept them before shutdown")
            self.dead_letters.close()
            self.lost_at_stop_count = self.counters.counts["events lost"] - lost_count
        log.info("streamdet stopped: %s", self.counters)

    async def reload(self, config: Config) -> None:
        """Apply `config`, keeping unchanged components. If this raises, the old config stays."""
        await self._compiled.wait()
        try:
            await self._apply_config(config)
        finally:
            if self._failure:  # scoring has failed, so the old config cannot continue either
                self.stop()
        if self.feedback:
            await self.feedback.synchronise()
        log.info("streamdet reloaded")

    @asynccontextmanager
    async def edit_tables(self) -> AsyncIterator[None]:
        """Within it, `tables` may be replaced and their streams changed."""
        async with self._reconfigure_lock, self._block_checkpoints():
            with self._record_failure():
                yield
                self._configure_tables(self.config)
                if self.checkpointer:
                    self.checkpointer.set_tables(self.tables)

    async def _apply_config(self, config: Config) -> None:
        async with self._reconfigure_lock:
            old = self.config
            if self._stopping.is_set():
                raise StreamdetError("the engine is stopping")
            if _get_fixed_settings(config) != _get_fixed_settings(old):
                raise StreamdetError(
                    "a change to [state], [http], [history] or [recorder] needs a restart"
                )
            await asyncio.to_thread(_compile_kernels, config.bindings)
            try:
                await self._reconnect(config)
            except Exception:
                with suppress(StreamdetError):  # /health lists transports that stay closed
                    await self._reconnect(old)
                raise
            finally:
                self._start_tasks()
            async with self._block_checkpoints():
                with self._record_failure():
                    self._isolator.run_flagged(partial(self._replace_tables, config))

    def _restore_state(self, stack: AsyncExitStack) -> tuple[list[Event], list[Message]]:
        if not (state := self.config.state):
            self._open_history(stack)
            return [], []
        try:
            state.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StreamdetError(
                f"cannot create the state directory {state.path.parent}: {error.strerror}; "
                "in [state], set `path`, or `enabled = false`"
            ) from None
        self.checkpointer = Checkpointer(
            state, self.consumers, self.dispatcher, self.dead_letters, self.counters
        )
        log.info("state is kept in %s", state.path)
        stack.callback(self.checkpointer.close)
        self._open_history(stack)
        self.tables = list_tables(self.tables, keys := self.checkpointer.store.manifest.table_pages)
        if self.feedback:
            self.tables = self.feedback.reviser.restore_tables(self.tables, keys)
        return self.checkpointer.restore(self.tables, time.monotonic())

    def _open_history(self, stack: AsyncExitStack) -> None:
        if not (settings := self.config.history):
            return
        store = DecisionStore(self.config.state and self.config.state.feedback_path)
        self.history = History(settings, self.counters, self._list_detector_names)
        stack.push_async_callback(self.history.close)
        self.feedback = Feedback(self, self.history, store, self._update_detector)
        stack.callback(self.feedback.save_withheld)
        self.dispatcher.route_events = self.feedback.route_events
        if settings.enabled:
            self.observers.append(self.history.samples)

    def _list_detector_names(self) -> list[str]:
        return [binding.detector.name for binding in self.config.bindings]

    async def _start_scoring(self, unscored: list[Message]) -> list[asyncio.Task[None]]:
        """Compile the kernels, score `unscored`, and return the background tasks."""
        self._start_tasks()
        await asyncio.to_thread(_compile_kernels, self.config.bindings)
        if self.history and self.history.settings.enabled:
            await asyncio.to_thread(rings.compile_kernels, self.config.bindings[0].detector)
        self._isolator.run_flagged(partial(self._configure_tables, self.config))
        if self.feedback:
            await self.feedback.synchronise()
        await next(iter(self.consumers.values())).score_queue(FairQueue(unscored))
        if self.checkpointer and self.checkpointer.orphaned_spools.get_receipts():
            await self.checkpointer.try_checkpoint()  # before a reload can reopen such a spool
        self._compiled.set()
        coroutines = [self._announce_ready(), self._supervise(self._run_periodic_tasks)]
        if self.checkpointer:
            journal = self.dispatcher.journal
            coroutines.append(schedule_checkpoints(self.checkpointer, journal, self.consumers))
        if self.history and self.feedback:
            coroutines += (
                self.history.write_periodically(),
                self.feedback.synchronise_periodically(),
            )
        return [self._tasks.create_task(coroutine) for coroutine in coroutines]

    async def _shut_down(self, background_tasks: list[asyncio.Task[None]]) -> None:
        async with self._reconfigure_lock:
            if self._failure:
                raise self._failure
            is_saving = self.checkpointer is not None
            drains = (
                partial(consumer.finish, saving=is_saving) for consumer in self.consumers.values()
            )
            await asyncio.gather(*map(self._supervise, drains))
            for task in background_tasks:
                task.cancel()
            async with self._block_checkpoints():
                with self._record_failure():
                    self._finish_streams()
            await self.dispatcher.close_sinks(list(self.dispatcher.outboxes))

    def _finish_streams(self) -> None:
        # A saved backlog may contain the messages that a stream is waiting for.
        if any(consumer.backlog.size for consumer in self.consumers.values()):
            return
        for probe_table in self._get_probe_tables():
            probe_table.stop_probing()
        self._move_streams(time.monotonic())
        for table in self.tables:
            self.dispatcher.publish(self._isolator.release_all(table))
            if not self.checkpointer:  # no later run could end episodes or score early chunks
                streams = [
                    x
                    for x in table.states.streams.values()
                    if x.episode or x.degradation or x.early
                ]
                self.dispatcher.publish(table.drop_streams(streams))

    async def _supervise(self, action: Callable[[], Awaitable[None]]) -> None:
        with self._record_failure():
            await action()

    @contextmanager
    def _record_failure(self) -> Iterator[None]:
        """Wrap work that reads or scores messages, so that no checkpoint follows its failure."""
        try:
            yield
        except asyncio.CancelledError:  # scoring is synchronous, so no batch is interrupted
            raise
        except BaseException as error:
            if self.checkpointer:
                self.checkpointer.is_aborted = True
            self._failure = error
            raise

    def _block_checkpoints(self) -> AbstractAsyncContextManager[None]:
        return self.checkpointer.lock if self.checkpointer else nullcontext()

    def _open_transports(self, config: Config) -> None:
        manifest = self.checkpointer.store.manifest if self.checkpointer else None
        identity, receipts = (manifest.identity, manifest.receipts) if manifest else (None, {})
        host = Host(
            self.counters.report_trouble,
            config.limits.message_bytes,
            identity,
            detectors=self._list_detector_names,
            episodes=self._get_open_episodes,
            degradations=self._get_degradations,
            silences=lambda: self._select_delivered(list_silences(self.tables)),
            stream_conditions=lambda *arguments: find_conditions(self.tables, *arguments),
            state_path=self.checkpointer.store.path if self.checkpointer else None,
        )
        for name, source in config.sources.items():
            if name not in self.consumers:
                source.open(host._replace(receipt=receipts.get(name)))
                callbacks = self._isolator.decode_payloads, self._score_messages
                self.consumers[name] = SourceConsumer(
                    name, source, *callbacks, self.counters, config.limits, self._workers.count
                )
                if self.checkpointer:
                    self.checkpointer.restore_joiner(self.consumers[name])
        for name, sink in config.sinks.items():
            if name not in self.dispatcher.outboxes:
                report_refusal = partial(self.dead_letters.add_refused_event, name, sink)
                sink.open(host._replace(report_refusal=report_refusal))
                self.dispatcher.add_sink(name, sink, config.sinks)

    def _get_open_episodes(self) -> list[Event]:
        return self._select_delivered(self._list_episodes())

    def _select_delivered(self, events: list[Event]) -> list[Event]:
        return [x for x in events if not (self.feedback and self.feedback.muter.is_withheld(x))]

    def _list_episodes(self) -> list[Event]:
        streams = (stream for table in self.tables for stream in table.states.streams.values())
        return [stream.episode for stream in streams if stream.episode]

    def _get_degradations(self) -> list[Event]:
        streams = (stream for table in self.tables for stream in table.states.streams.values())
        return self._select_delivered([x.degradation for x in streams if x.degradation])

    def _start_tasks(self) -> None:
        for consumer in self.consumers.values():
            consume = partial(consumer.run, self._compiled)
            consumer.task = consumer.task or self._tasks.create_task(self._supervise(consume))
        for outbox in self.dispatcher.outboxes.values():
            outbox.task = outbox.task or self._tasks.create_task(outbox.deliver(self.stop))

    async def _reconnect(self, config: Config) -> None:
        self._open_transports(config)  # first, so that an invalid config closes no transport
        has_new_size_limit = config.limits.message_bytes != self.config.limits.message_bytes
        self.config = config
        sources = [
            name
            for name, consumer in self.consumers.items()
            if has_new_size_limit
            or not (name in config.sources and consumer.source.same_as(config.sources[name]))
        ]
        sinks = [
            name
            for name, outbox in self.dispatcher.outboxes.items()
            if not (name in config.sinks and outbox.sink.same_as(config.sinks[name]))
        ]
        await asyncio.gather(*(self._supervise(self.consumers[name].finish) for name in sources))
        if sources and self.checkpointer:
            await self._supervise(self.checkpointer.try_checkpoint)
            for name in sources:
                source = self.consumers[name].source
                self.checkpointer.orphaned_spools.add_closed(name, source, config.sources.values())
        self._close_sources(sources)
        await self.dispatcher.close_sinks(sinks)
        self._open_transports(config)
        self.dispatcher.remove_closed_sinks("is no longer a sink")

    def _replace_tables(self, config: Config) -> None:
        old_tables = {table.key: table for table in self.tables}
        new_tables = [self._create_table(binding, config) for binding in config.bindings]
        new_tables = list_tables(new_tables, old_tables)
        base_keys = {table.key for table in new_tables}
        kept = [old_tables.pop(x.key) for x in self.tables if x.base_key in base_keys]
        configured = {x.base_key: x for x in kept if x.revision.stream is None}
        self.tables = [configured.get(table.key, table) for table in new_tables]
        self.tables += [table for table in kept if table.revision.stream is not None]
        for table in old_tables.values():
            log.info("%s was changed or removed: its streams are reset", table.detector.name)
            self.dispatcher.publish(table.drop_streams(list(table.states.streams.values())))
        self._configure_tables(config)
        for consumer in self.consumers.values():
            consumer.limits = config.limits
        if self.checkpointer:
            self.checkpointer.set_tables(self.tables)

    def _configure_tables(self, config: Config) -> None:
        bindings = {binding.detector.name: binding for binding in config.bindings}
        split_tables: dict[str, dict[str, StreamTable]] = {name: {} for name in bindings}
        for table in self.tables:
            if table.revision.stream is not None:
                split_tables[table.detector.name][table.revision.stream] = table
        for table in self.tables:
            binding, split = bindings[table.detector.name], split_tables[table.detector.name]
            self.dispatcher.publish(table.configure(binding.streams, config.limits, split))
            if isinstance(table, ProbeTable):
                table.bind(binding, self.tables)

    def _create_table(self, binding: DetectorBinding, config: Config) -> StreamTable:
        table_type = ProbeTable if binding.self_starting else StreamTable
        table = table_type(binding, self.counters, config.limits, self._workers)
        table.scorer.observers = self.observers
        return table

    def _score_messages(self, messages: Sequence[Message]) -> None:
        if self.feedback:
            messages = self.feedback.select_messages(messages)
        if self.checkpointer and self.checkpointer.is_copying:
            self.checkpointer.copy_before_write(messages)
        now = time.monotonic()
        self.dispatcher.publish(self._isolator.score_messages(self.tables, messages, now))
        self._move_streams(now)
        if all(table.pattern != "*" for table in self.tables):
            for message in messages:
                name = message.stream
                if not any(name in t.states.streams or t.matches(name) for t in self.tables):
                    self.counters.report_trouble("unwatched messages", f"no detector has {name!r}")

    def _get_probe_tables(self) -> list[ProbeTable]:
        return [table for table in self.tables if isinstance(table, ProbeTable)]

    def _move_streams(self, now: float) -> None:
        """Give each new stream whose rate is now known to its detector, with its samples so far."""
        if self.checkpointer and self.checkpointer.is_copying:
            return
        for probe_table in self._get_probe_tables():
            for table, messages in probe_table.move_streams(now).items():
                if table not in self.tables:
                    self.tables = [*self.tables, table]
                    if self.checkpointer:
                        self.checkpointer.set_tables(self.tables)
                self.dispatcher.publish(self._isolator.score_messages([table], messages, now))

    async def _announce_ready(self) -> None:
        while True:
            sources = [consumer.source for consumer in self.consumers.values()]
            with suppress(TimeoutError):  # retry, since a reload may have replaced them
                async with asyncio.timeout(1):
                    for source in sources:
                        await source.listening()
                    break
        log.info("streamdet ready: %s", ", ".join(source.address for source in sources))
        self.ready.set()

    async def _run_periodic_tasks(self) -> None:
        tick_count = 0
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            for consumer in self.consumers.values():
                consumer.tick()
            self.dispatcher.trim(self.config.limits.waiting_events)
            if self.checkpointer and self.checkpointer.is_copying:
                continue
            now, tick_count = time.monotonic(), tick_count + 1
            for table in self.tables:
                self.dispatcher.publish(self._isolator.release_overdue(table, now))
                if tick_count % _TICKS_PER_SWEEP == 0:
                    self.dispatcher.publish(self._isolator.run_flagged(partial(table.sweep, now)))
            self._move_streams(now)
            self.counters.tick()

    def _close_sources(self, names: Collection[str]) -> None:
        for name in names:
            self.consumers.pop(name).close()

    async def _close_transports(self) -> None:
        self._close_sources(list(self.consumers))
        await self.dispatcher.close_sinks(list(self.dispatcher.outboxes))


def _get_fixed_settings(config: Config) -> tuple[object, ...]:
    return config.state, config.http, config.history, config.recorder


def _compile_kernels(bindings: Sequence[DetectorBinding]) -> None:
    for binding in bindings:
        # Not `detect`, which warns that so short a recording ends inside the warm-up.
        samples = np.zeros((1, binding.detector.channels))
        binding.detector.compute_valid_mask(samples)
        list(binding.detector.stream().iterate_steps(samples))
