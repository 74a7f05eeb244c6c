"""One TCP or TLS connection to a broker, buffered, on the event loop."""

import asyncio
import socket
import ssl
import threading
import time
from collections.abc import Callable
from contextlib import suppress

_READ_BYTES = 2**18
_CONNECT_TIMEOUT = 10
_CLOSE_TIMEOUT = 1
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


async def open_socket(host: str, port: int, tls: ssl.SSLContext | None) -> socket.socket:
    """Connect in a daemon thread, so that a blocked DNS lookup cannot delay exit."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[socket.socket] = loop.create_future()

    def set_outcome(result: socket.socket | OSError) -> None:
        if isinstance(result, OSError):
            if not future.cancelled():
                future.set_exception(result)
        elif future.cancelled():
            result.close()
        else:
            future.set_result(result)

    def connect() -> None:
        result: socket.socket | OSError
        try:
            result = socket.create_connection((host, port), _CONNECT_TIMEOUT)
            result.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if tls:
                result = tls.wrap_socket(result, server_hostname=host)
        except OSError as error:
            result = error
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(set_outcome, result)

    threading.Thread(target=connect, name="mqtt-connect", daemon=True).start()
    return await future


class BufferedSocket:
    def __init__(self, connection: socket.socket, on_data: Callable[[bytes], None]) -> None:
        self._socket, self._on_data, self._loop = connection, on_data, asyncio.get_running_loop()
        self._unsent = bytearray()
        self.close_reason: asyncio.Future[str] = self._loop.create_future()
        """Resolves to the cause when the connection ends."""
        self.is_reading, self.last_read_time = False, time.monotonic()
        connection.setblocking(False)
        self.set_reading(True)

    def set_reading(self, enabled: bool) -> None:
        if enabled == self.is_reading or self.close_reason.done():
            return
        self.is_reading, self.last_read_time = enabled, time.monotonic()
        if enabled:
            self._loop.add_reader(self._socket.fileno(), self._on_readable)
        else:
            self._loop.remove_reader(self._socket.fileno())

    def _on_readable(self) -> None:
        self.last_read_time, size = time.monotonic(), 0
        try:
            while self.is_reading and size < _READ_BYTES:
                if not (data := self._socket.recv(_READ_BYTES)):
                    return self.abort("the connection broke")
                self._on_data(data)
                if not isinstance(self._socket, ssl.SSLSocket):  # TLS gives a record at a time
                    return
                size += len(data)
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            self.abort(f"the connection broke ({error.strerror})")
        except Exception as error:  # Reconnect after any malformed input.
            self.abort(f"cannot process the broker's data ({error!r})")

    def write(self, data: bytes | bytearray) -> None:
        if not self.close_reason.done():
            was_pending = bool(self._unsent)
            self._unsent += data
            if not was_pending and self._flush():
                self._loop.add_writer(self._socket.fileno(), self._on_writable)

    def _on_writable(self) -> None:
        if not self._flush() and not self.close_reason.done():
            self._loop.remove_writer(self._socket.fileno())

    def _flush(self) -> bool:
        """Write as much as possible. True if data remains in the buffer."""
        try:
            del self._unsent[: self._socket.send(self._unsent)]
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            self.abort(f"the connection broke ({error.strerror})")
        return bool(self._unsent)

    def abort(self, cause: str) -> None:
        if not self.close_reason.done():
            self.set_reading(False)
            self._loop.remove_writer(self._socket.fileno())
            self._unsent.clear()
            self._socket.close()
            self.close_reason.set_result(cause)

    def close_gracefully(self, on_data: Callable[[bytes], None]) -> None:
        """Block until the broker closes, for at most a second, passing its data to `on_data`.

        Closing with input unread resets the connection, which can discard the last writes.
        """
        deadline = time.monotonic() + _CLOSE_TIMEOUT
        with suppress(OSError, ValueError, IndexError):
            self._socket.settimeout(_CLOSE_TIMEOUT)
            if self._unsent:
                self._socket.sendall(self._unsent)
            while (remaining := deadline - time.monotonic()) > 0:
                self._socket.settimeout(remaining)
                if not (data := self._socket.recv(_READ_BYTES)):
                    break
                on_data(data)
        self.abort("closed")
