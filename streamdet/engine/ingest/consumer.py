"""Reads one source, decodes its payloads, and passes the messages to scoring.

While scoring is fast, messages are not queued. While it is slow, or kernels are compiling, the
consumer prefetches into a backlog, which serves the streams round-robin.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from streamdet.engine.config.limits import Limits
from streamdet.engine.counters import EngineCounters
from streamdet.engine.ingest.decoder import Decoder
from streamdet.engine.ingest.fair_queue import FairQueue, estimate_bytes
from streamdet.transports.contract import BATCH_BYTES, Delivery, Source
from streamdet.transports.payloads import Message

log = logging.getLogger(__name__)

_TIME_SLICE = 0.02  # seconds of scoring before yielding to the event loop
_PREFETCH_SLICES, _MAX_PREFETCH_BYTES = 100, 2**25
_MAX_BACKLOG_BYTES = 2**28  # while kernels compile, and at shutdown
_MIN_SLICE_BYTES, _MAX_SLICE_BYTES = 1024, 8 * BATCH_BYTES
_CATCH_UP_FACTOR = 60  # multiplies `shed_seconds` for the backlog that follows an outage
_CATCH_UP_IDLE_TICKS = 10  # consecutive idle ticks that end the catch-up
_POLL_SECONDS = 0.02  # between checks of the joiner's deadlines
_DRAIN_SECONDS, _LINGER_SECONDS, _IDLE_SECONDS = 5.0, 1.0, 0.1  # timeouts at shutdown


class SourceConsumer:
    def __init__(
        self,
        name: str,
        source: Source,
        decode: Callable[[Decoder, Sequence[Delivery], float], list[Message]],
        score: Callable[[Sequence[Message]], None],
        counters: EngineCounters,
        limits: Limits,
        worker_count: int = 1,
    ) -> None:
        self.name, self.source, self.limits, self.backlog = name, source, limits, FairQueue()
        self._decode, self._score, self._counters = decode, score, counters
        self._worker_count = worker_count
        self.decoder, self._poll_time = Decoder(source, counters, limits), 0.0
        self._slice_bytes = float(BATCH_BYTES)  # scored in one time slice
        self._slice_seconds = 0.0  # the duration of the last time slice
        self._is_open, self._is_caught_up, self._idle_ticks = True, False, 0
        self._full_since: float | None = None
        self._recent_streams: set[str] = set()  # collected since `_full_since`, until 2
        self.task: asyncio.Task[Any] | None = None

    async def run(self, compiled: asyncio.Event) -> None:
        while not compiled.is_set():
            messages = self._read_messages() if self.backlog.size < _MAX_BACKLOG_BYTES else None
            for message in messages or ():
                message.arrival_time = time.time()
            self.backlog.extend(messages or ())
            await asyncio.sleep(0.005 if messages is None else 0)
        while True:
            if self._run_slice():
                await asyncio.sleep(0)
            elif self.decoder.joiner.has_deadlines:
                with suppress(TimeoutError):
                    async with asyncio.timeout(2 * _POLL_SECONDS):
                        await self.source.wait()
            else:
                await self.source.wait()

    async def finish(self, saving: bool = False) -> None:
        """Stop reading and score the backlog, unless `saving` leaves it to a checkpoint."""
        if self.task:
            self.task.cancel()
        is_drained = await self._drain_source()
        self.source.stop()
        is_drained &= await self._drain_source()
        # A source without backpressure may have acknowledged the payloads in its queue.
        has_backpressure = self.source.pushes_back
        while not (is_drained or has_backpressure) and self.backlog.size < _MAX_BACKLOG_BYTES:
            messages = self._read_messages()
            self.backlog.extend(messages or ())
            is_drained = messages is None
        self._flush_joiner()
        if self.source.receipt() is None:
            self.close()  # immediately, so that senders retain their later messages
            if not is_drained:
                log.warning("%s was still sending; the rest is not read", self.source.address)
        elif saving:
            return
        await self.score_queue(self.backlog)

    async def score_queue(self, backlog: FairQueue) -> None:
        while backlog.size:
            self._score(backlog.pop_batch(self._slice_bytes, self._worker_count))
            await asyncio.sleep(0)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.source.close()

    def tick(self) -> None:
        """Call periodically, to distinguish overload from catching up after an outage."""
        is_busy = self.backlog.size or self._slice_seconds > _TIME_SLICE
        self._idle_ticks = 0 if is_busy or not self.source.connected else self._idle_ticks + 1
        is_caught_up = self._is_caught_up or self._idle_ticks >= _CATCH_UP_IDLE_TICKS
        self._is_caught_up = self.source.connected and is_caught_up

    async def _drain_source(self) -> bool:
        deadline = time.monotonic() + _DRAIN_SECONDS
        while time.monotonic() < deadline:
            if not self._run_slice():
                deadline = min(deadline, time.monotonic() + _LINGER_SECONDS)
                await asyncio.sleep(_IDLE_SECONDS)
                if not self._run_slice():
                    return True
            await asyncio.sleep(0)
        return False

    def _run_slice(self) -> bool:
        """Score messages for one time slice. Return False if there were none."""
        if is_queued := bool(self.backlog.size or self._slice_seconds > _TIME_SLICE):
            self._prefetch()
            messages = self.backlog.pop_batch(self._slice_bytes, self._worker_count) or None
        else:
            messages = self._read_messages()
        if messages is None:
            self._slice_seconds, self._full_since = 0.0, None
            return False
        start_time = time.perf_counter()
        self._score(messages)
        self._slice_seconds = time.perf_counter() - start_time
        if is_queued or self._slice_seconds > _TIME_SLICE:
            size = sum(map(estimate_bytes, messages)) / self._slice_seconds * _TIME_SLICE
            self._slice_bytes = min(max(size, _MIN_SLICE_BYTES), _MAX_SLICE_BYTES)
        return True

    def _read_messages(self) -> list[Message] | None:
        now, joiner = time.time(), self.decoder.joiner
        if deliveries := self.source.drain():
            return self._decode(self.decoder, deliveries, now)
        # Deadlines apply only while the source is connected and has no unread payloads.
        if self.source.connected and abs(now - self._poll_time) >= _POLL_SECONDS:
            self._poll_time, joiner.limits = now, self.limits
            joiner.stop_waiting(now)
        return joiner.collect() or None

    def _flush_joiner(self) -> None:
        """Release the joiner's incomplete samples."""
        self.decoder.joiner.flush(time.time())
        if self.backlog.size:
            self.backlog.extend(self.decoder.joiner.collect())
        else:
            self._score(self.decoder.joiner.collect())

    def _prefetch(self) -> None:
        deadline = time.perf_counter() + max(self._slice_seconds, _TIME_SLICE)
        limit = max(_PREFETCH_SLICES * self._slice_bytes, _MAX_SLICE_BYTES)
        limit = min(limit, _MAX_PREFETCH_BYTES)
        while time.perf_counter() < deadline and (self.backlog.size < limit or self._shed_load()):
            if (messages := self._read_messages()) is None:
                return
            self.backlog.extend(messages)
            if len(self._recent_streams) < 2:
                self._recent_streams |= {message.stream for message in messages}

    def _shed_load(self) -> bool:
        """Drop messages of the dominant stream, before the transport drops arbitrary ones."""
        if self._full_since is None:
            self._full_since, self._recent_streams = time.monotonic(), set()
        timeout = self.limits.shed_seconds * (1 if self._is_caught_up else _CATCH_UP_FACTOR)
        has_timed_out = time.monotonic() - self._full_since > timeout
        if self.source.pushes_back or not has_timed_out or len(self._recent_streams) < 2:
            return False
        if dropped := self.backlog.shed_load():
            cause = f"stream {dropped[0].stream!r} sends more than can be scored beside the others"
            self._counters.report_trouble("messages shed", cause, len(dropped))
        return bool(dropped)
