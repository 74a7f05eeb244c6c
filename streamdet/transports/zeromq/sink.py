"""A sink that waits while no peer is connected or a peer's queue is full, instead of dropping."""

import asyncio
import sys
import time
from collections import deque
from contextlib import suppress
from functools import partial
from math import inf

import zmq

from streamdet.transports.contract import ALONE, Host, Sink
from streamdet.transports.zeromq.endpoint import NOBLOCK, Endpoint
from streamdet.transports.zeromq.settings import SinkSettings

STALL_TIMEOUT = 2.0
"""How long one subscriber with a full queue may block the others."""
_MAX_SUBSCRIPTION_BYTES = 2**16
_MIN_LINGER = 0.1
_MORE = NOBLOCK | int(zmq.SNDMORE)


class ZmqSink(Endpoint, Sink):
    settings_type = SinkSettings
    is_cancellable = True

    def open(self, host: Host = ALONE) -> None:
        self._is_lossless, self._topic = True, self.settings.topic.encode()
        self._prefixes: set[bytes] = set()
        self._trackers: deque[zmq.MessageTracker] = deque()
        self._abandoned_count, self._sent_count, self._min_size = 0, 0, sys.maxsize
        options: dict[int, int] = {
            zmq.SNDHWM: self.settings.high_water_mark,
            zmq.MAXMSGSIZE: _MAX_SUBSCRIPTION_BYTES,
        }
        if self.settings.socket == "push":
            self._open_socket(host, zmq.PUSH, options)
        else:
            self._open_socket(host, zmq.XPUB, options | {zmq.XPUB_NODROP: 1})

    async def send(self, payload: bytes) -> None:
        try_send, frame = partial(self._try_send, payload), self._topic or payload
        if self.settings.socket == "push":
            return await self._wait_until(lambda: self.connected and try_send())
        while True:
            await self._wait_until(partial(self._poll_subscribers, frame))
            if try_send():
                return
            try:
                async with asyncio.timeout(STALL_TIMEOUT):
                    await self._wait_until(lambda: not self._poll_subscribers(frame) or try_send())
            except TimeoutError:
                return self._send_lossy(payload)
            if self._has_subscriber(frame):  # Otherwise the subscriber has disconnected.
                return

    def _poll_subscribers(self, frame: bytes) -> bool:
        while self._is_readable():
            subscription = self._socket.recv()
            if subscription[:1] == b"\1":
                self._prefixes.add(subscription[1:])
            elif subscription[:1] == b"\0":
                self._prefixes.discard(subscription[1:])
        return self._has_subscriber(frame)

    def _has_subscriber(self, frame: bytes) -> bool:
        return self.connected and frame.startswith(tuple(self._prefixes))

    def _try_send(self, payload: bytes) -> bool:
        frame = zmq.Frame(payload, track=True, copy=False)
        try:
            if self._topic:
                self._socket.send(self._topic, _MORE)
            self._socket.send(frame, NOBLOCK)
        except zmq.Again:
            return False
        assert frame.tracker
        self.unconfirmed()
        self._trackers.append(frame.tracker)
        self._sent_count, self._min_size = self._sent_count + 1, min(self._min_size, len(payload))
        return True

    def _send_lossy(self, payload: bytes) -> None:
        cause = f"{self.address}: a subscriber has stalled, and loses messages until it reads"
        self._host.trouble("subscribers stalled", cause, 1)
        self._is_lossless = False
        self._socket.setsockopt(zmq.XPUB_NODROP, 0)
        self._try_send(payload)
        self._socket.setsockopt(zmq.XPUB_NODROP, 1)
        self._trackers.clear()  # Frames queued for that subscriber must not block confirmation.

    def unconfirmed(self) -> int:
        """libzmq releases a frame once it has written it to the connection."""
        while self._trackers and self._trackers[0].done:
            self._trackers.popleft()
        return len(self._trackers) + self._abandoned_count

    def _count_unread(self) -> int:
        """At most how many payloads wait in the kernel for an ipc:// peer.

        If that peer's queue is full when the connection closes, its libzmq discards them.
        """
        if not (self._ipc_descriptors and self._is_lossless and sys.platform == "linux"):
            return 0
        from fcntl import ioctl  # not on Windows, where a Publisher may run
        from termios import TIOCOUTQ

        byte_count = 0
        for descriptor in self._ipc_descriptors:
            with suppress(OSError):  # libzmq has just closed it
                unread = int.from_bytes(ioctl(descriptor, TIOCOUTQ, bytes(4)), sys.byteorder)
                byte_count = max(byte_count, unread)
        return min(-(-byte_count // max(self._min_size, 1)), self._sent_count)

    async def close(self, timeout: float | None) -> bool:
        deadline = time.monotonic() + (inf if timeout is None else timeout)
        if self._context.closed:
            return self._is_lossless and not self._abandoned_count
        try:
            self._on_monitor()
            while (self.unconfirmed() or self._count_unread()) and time.monotonic() < deadline:
                await asyncio.sleep(0.002)
        finally:
            unread_count = self._count_unread()
            self._abandoned_count = min(self.unconfirmed() + unread_count, self._sent_count)
            self._trackers.clear()
            linger = 0 if self._abandoned_count else max(deadline - time.monotonic(), _MIN_LINGER)
            self._close_socket(-1 if linger == inf else int(1000 * linger))
            await asyncio.to_thread(self._context.term)
        return self._is_lossless and not self._abandoned_count
