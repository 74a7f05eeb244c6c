"""Delivers the journal's events to one sink. An unavailable sink blocks no other.

Events go in the order in which they were raised while the sink keeps up. Otherwise detections go
first.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

from streamdet.engine.counters import EngineCounters
from streamdet.engine.delivery.cursor import Cursor
from streamdet.engine.delivery.journal import EVENTS_PER_PAGE, MAX_UNSAVED_EVENTS
from streamdet.errors import StreamdetError
from streamdet.transports.backoff import generate_retry_delays
from streamdet.transports.contract import RetryAfterError, Sink

MAX_HEALTH_BACKLOG = 1000
"""With more health events waiting than this, a sink is not keeping up."""
_MAX_DETECTION_DELAY = 0.1  # seconds for which detections wait for earlier health events
_MAX_RETRY_SECONDS = 8.0
_MAX_CLOSE_TIMEOUTS = 5  # bounds the shutdown time of a slow sink that still makes progress


class Outbox:
    def __init__(self, sink: Sink, cursors: Sequence[Cursor], counters: EngineCounters) -> None:
        self.sink, self._cursors, self._counters = sink, cursors, counters
        self._detections, self._health = cursors
        self.is_closed = self.is_pipe_broken = False
        self.task: asyncio.Task[Any] | None = None
        self._send_count = 0
        self._failing_cursors: set[Cursor] = set()
        self._retry_delays = generate_retry_delays(_MAX_RETRY_SECONDS)
        self._published = asyncio.Event()
        self._health_deadline: float | None = None  # loop time; None while no detection waits
        self._health_timeout: asyncio.Timeout | None = None

    @property
    def is_failing(self) -> bool:
        """Whether an event waits after a failed attempt to send it."""
        return any(cursor.has_unsent for cursor in self._failing_cursors)

    def update_cursors(self) -> None:
        """Advance the cursors past the events that the sink has confirmed."""
        if not self.is_closed:
            self._confirm_sends(self.sink.unconfirmed())

    def notify_published(self) -> None:
        self._published.set()
        if self._health_timeout and self._health_deadline is None and self._detections.has_unsent:
            self._health_timeout.reschedule(self._get_health_deadline())

    async def deliver(self, on_broken_pipe: Callable[[], None]) -> None:
        while not self.is_pipe_broken:
            if (cursor := self._select_cursor()) is None:
                self._published.clear()
                await self._published.wait()
                continue
            try:
                await self._deliver_next(cursor)
            except OSError as error:
                self._failing_cursors.add(cursor)
                cause = f"{self.sink.address}: {error.strerror or error}"
                self._counters.report_trouble("failed writes", cause)
                if isinstance(error, BrokenPipeError) and not self.sink.outlasts_reader:
                    self.is_pipe_broken = True
                else:
                    await self._wait_before_retry(cursor, error)
        on_broken_pipe()

    def _select_cursor(self) -> Cursor | None:
        detections, health = self._detections, self._health
        if not detections.has_unsent:
            self._health_deadline = None
            return health if health.has_unsent else None
        if 0 < health.queue.end - health.next_number <= MAX_HEALTH_BACKLOG and health.has_unsent:
            health_rank = health.queue.get_sequence_number(health.next_number)
            detection_rank = detections.queue.get_sequence_number(detections.next_number)
            if (
                health_rank is not None
                and health_rank < (detection_rank or 0)
                and not self._failing_cursors
                and asyncio.get_running_loop().time() < self._get_health_deadline()
            ):
                return health
        return detections

    def _get_health_deadline(self) -> float:
        if self._health_deadline is None:
            self._health_deadline = asyncio.get_running_loop().time() + _MAX_DETECTION_DELAY
        return self._health_deadline

    async def _deliver_next(self, cursor: Cursor) -> None:
        number = cursor.next_number
        if (event := cursor.peek_event()) is None:
            return await self._load_page(cursor)
        if cursor.next_number != number:  # the other queue may now have the earlier event
            return
        if cursor is self._detections and self._health_deadline is not None:
            start_time = time.monotonic()
            await self.sink.deliver(event)
            self._health_deadline += time.monotonic() - start_time  # only health events use it up
        elif cursor is self._detections or not self.sink.is_cancellable:
            await self.sink.deliver(event)
        elif not await self._run_until_preempted(self.sink.deliver(event)):
            return
        cursor.record_send(number, self._send_count)
        self._send_count += 1
        if cursor in self._failing_cursors:
            self._failing_cursors.remove(cursor)
            self._retry_delays = generate_retry_delays(_MAX_RETRY_SECONDS)
        # Yield to scoring during a burst of health events, unless it could overflow the queue.
        is_page_end = cursor is self._health and self._send_count % EVENTS_PER_PAGE == 0
        if is_page_end and cursor.queue.end - cursor.next_number < MAX_UNSAVED_EVENTS // 2:
            await asyncio.sleep(0)

    async def _load_page(self, cursor: Cursor) -> None:
        self.update_cursors()
        try:
            await cursor.load_page()
        except StreamdetError as error:
            self._failing_cursors.add(cursor)
            self._counters.report_trouble("failed reads", str(error))
            await self._wait_before_retry(cursor, error)

    async def _wait_before_retry(self, cursor: Cursor, error: Exception) -> None:
        requested_delay = error.delay_seconds if isinstance(error, RetryAfterError) else 0.0
        await asyncio.sleep(requested_delay)
        backoff = asyncio.sleep(next(self._retry_delays) - requested_delay)
        await (self._run_until_preempted(backoff) if cursor is self._health else backoff)

    async def _run_until_preempted(self, operation: Awaitable[None]) -> bool:
        """Await `operation` for a health event. Returns False if a detection preempted it."""
        deadline = self._get_health_deadline() if self._detections.has_unsent else None
        self._health_deadline, timeout = deadline, asyncio.timeout_at(deadline)
        try:
            async with timeout as self._health_timeout:
                await operation
        except TimeoutError:
            if not timeout.expired():
                raise
            return False
        finally:
            self._health_timeout = None
        return True

    def _confirm_sends(self, unconfirmed_count: int) -> None:
        for cursor in self._cursors:
            cursor.confirm_sends(self._send_count - unconfirmed_count)

    async def close(self, timeout: float) -> None:
        """Deliver the remaining events, until the sink accepts none for `timeout` seconds."""
        ends = {cursor: cursor.queue.end for cursor in self._cursors}
        send_count, deadline = -1, 0.0
        final_deadline = time.monotonic() + _MAX_CLOSE_TIMEOUTS * timeout
        while self.task and not self.task.done():
            if self._send_count != send_count:
                send_count = self._send_count
                deadline = min(time.monotonic() + timeout, final_deadline)
            if time.monotonic() > deadline or not any(
                cursor.has_unsent and cursor.next_number < end for cursor, end in ends.items()
            ):
                break
            await asyncio.sleep(0.01)
        if self.task:
            self.task.cancel()
        with suppress(OSError):
            await asyncio.to_thread(self.sink.sync)
        self.update_cursors()
        self.is_closed = True
        self._confirm_sends(0 if await self.sink.close(timeout) else self.sink.unconfirmed())
        for cursor in self._cursors:
            cursor.rewind()
