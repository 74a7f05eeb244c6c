"""The sensor-side client, which sends a stream's samples and their indices to an engine.

publisher = streamdet.Publisher("tcp://127.0.0.1:5555", "pump-1")
while True:
    publisher.send(read_sensor())
"""

import asyncio
import atexit
import logging
import queue
import threading
import time as clock
from concurrent.futures import Future
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, Self

import zmq
from numpy.typing import ArrayLike

from streamdet.errors import StreamdetError
from streamdet.io.samples import as_samples
from streamdet.transports import SINKS
from streamdet.transports.building import build_transport, make_table_from_url
from streamdet.transports.contract import Host
from streamdet.transports.payloads import MAX_NAME, MAX_PAYLOAD
from streamdet.transports.payloads.contract import MAX_INDEX, MAX_TIME
from streamdet.transports.payloads.native import MAX_LISTED

log = logging.getLogger(__name__)

_MAX_QUEUED_MESSAGES = 1000  # messages


def build_message(
    stream: str,
    samples: ArrayLike,
    index: int | None,
    time: float | None,
    channels: int | None = None,
) -> tuple[dict[str, Any], int]:
    """Validate the arguments, and return a message's fields and its sample count."""
    if not (isinstance(stream, str) and 0 < len(stream) <= MAX_NAME):
        raise StreamdetError(f"`stream` must be a string of 1 to {MAX_NAME} characters")
    rows = as_samples(samples, channels)
    if rows.size + len(rows) * (rows.shape[1] > 1) > MAX_LISTED:
        raise StreamdetError(f"`samples` exceeds {MAX_LISTED} numbers; send them in parts")
    values = (rows[:, 0] if rows.shape[1] == 1 else rows).tolist()
    if index is not None and not (isinstance(index, Integral) and 0 <= int(index) <= MAX_INDEX):
        raise StreamdetError(f"`index` must be an integer from 0 to {MAX_INDEX}, not {index!r}")
    if time is not None and not (isinstance(time, Real) and abs(float(time)) <= MAX_TIME):
        raise StreamdetError(f"`time` must be Unix time in seconds, not {time!r}")
    timestamp = None if time is None else float(time)
    fields = {"stream": stream, "index": None if index is None else int(index), "time": timestamp}
    return {k: v for k, v in fields.items() if v is not None} | {"samples": values}, len(rows)


class _InlineExecutorLoop(asyncio.SelectorEventLoop):
    """Runs executor calls inline, since Python's thread pools shut down before `atexit` runs."""

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future


class Publisher:
    """Sends samples to an engine. It queues up to 1,000 messages, and reconnects automatically.

    Parameters
    ----------
    url : str
        tcp://HOST:PORT (ZeroMQ) or mqtt://HOST:PORT/TOPIC.
    stream : str
        The stream name.
    channels : int, optional
        The channel count. If given, a flat list of that length is one sample.
    rate : float, optional
        Samples per second, for the default `time` of `send`.
    block : bool
        Whether `send` waits while the queue is full. If not, it drops the samples, which the
        engine reports as a gap.
    bind : bool
        Whether a ZeroMQ socket binds instead of connecting.
    **settings
        Keys of a [[sink]] table, such as `socket`, `format` and credentials.
    """

    def __init__(
        self,
        url: str,
        stream: str,
        *,
        channels: int | None = None,
        rate: float | None = None,
        block: bool = True,
        bind: bool = False,
        **settings: Any,
    ) -> None:
        self.stream, self._channels, self._rate, self._block = stream, channels, rate, block
        self.index = 0
        """The index of the next sample."""
        self.dropped = 0
        """The number of samples dropped because the queue was full."""
        self._refused_count = 0
        self.sink = build_transport(
            SINKS, make_table_from_url(str(url), bind=bind) | settings, "Publisher"
        )
        self._queue: queue.Queue[bytes] = queue.Queue(_MAX_QUEUED_MESSAGES)
        self._loop, self._lock = _InlineExecutorLoop(), threading.Lock()
        self._wakeup, self._is_idle, self._is_closed = asyncio.Event(), False, False
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="publisher", daemon=True
        )
        self._thread.start()
        try:
            self._submit(self._open()).result()
        except StreamdetError:
            self._stop_thread()
            raise
        # Start pyzmq's message tracker thread first, so that it stops after `close` at exit.
        zmq.Frame(b" ", track=True, copy=False)
        atexit.register(self.close)

    def send(self, samples: ArrayLike, time: float | None = None) -> bool:
        """Queue samples as one message.

        Parameters
        ----------
        samples : float or array_like of shape (T,) or (T, channels)
        time : float, optional
            The Unix time of the first sample. The default is now, minus (T - 1) / `rate`.

        Returns
        -------
        bool
            False if the samples were dropped.
        """
        with self._lock:
            if self._is_closed:
                raise StreamdetError("the publisher is closed")
            message, count = build_message(self.stream, samples, self.index, time, self._channels)
            if time is None:
                message["time"] = clock.time() - ((count - 1) / self._rate if self._rate else 0)
            if len(payload := self.sink.format.encode(message)) > MAX_PAYLOAD:
                raise StreamdetError(f"`samples` exceeds {MAX_PAYLOAD} bytes; send them in parts")
            try:
                self._enqueue(payload)
            except queue.Full:
                self.dropped += count
                return False
            finally:
                self.index += count
        if self._is_idle:
            self._is_idle = False
            self._loop.call_soon_threadsafe(self._wakeup.set)
        return True

    def close(self, timeout: float | None = 10) -> None:
        """Flush the queue and close. Raise StreamdetError if messages remain after `timeout` s."""
        if self._is_closed:
            return
        self._is_closed = True
        atexit.unregister(self.close)
        try:
            is_flushed = self._submit(self._flush_and_close(timeout)).result()
        finally:
            self._stop_thread()
        if self._refused_count or not is_flushed:
            unsent_count = self._queue.unfinished_tasks + self.sink.unconfirmed()
            lost = unsent_count + self._refused_count or "some"
            raise StreamdetError(f"{self.sink.address} did not take {lost} message(s)")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            return self.close()
        with suppress(StreamdetError):
            self.close(1)

    def _enqueue(self, payload: bytes) -> None:
        if not self._block:
            return self._queue.put_nowait(payload)
        while not self._is_closed:  # another thread may close it meanwhile
            with suppress(queue.Full):
                return self._queue.put(payload, timeout=0.1)
        raise StreamdetError("the publisher is closed")

    def _submit(self, coroutine: Any) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _open(self) -> None:
        self.sink.open(Host(report_refusal=self._count_refusal))
        self._sender_task = asyncio.create_task(self._run_sender())

    def _count_refusal(self, payload: bytes, cause: str) -> None:
        self._refused_count += 1
        log.warning("a message of stream %r is lost: %s", self.stream, cause)

    async def _run_sender(self) -> None:
        while True:
            self._wakeup.clear()
            self._is_idle = True  # Set before the check, so that no wake-up is lost.
            if self._queue.empty():
                await self._wakeup.wait()
            self._is_idle = False
            for _ in range(self._queue.qsize()):
                await self.sink.send(self._queue.get_nowait())
                self._queue.task_done()
            await asyncio.sleep(0)

    async def _flush_and_close(self, timeout: float | None) -> bool:
        deadline = None if timeout is None else self._loop.time() + timeout
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while self._queue.unfinished_tasks:
                    await asyncio.sleep(0.002)
        self._sender_task.cancel()
        is_flushed = await self.sink.close(deadline and max(deadline - self._loop.time(), 0))
        return is_flushed and not self._queue.unfinished_tasks

    def _stop_thread(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
