"""Sinks that write one JSON line for each event."""

import asyncio
import errno
import logging
import os
import select
import stat
import sys
import threading
from collections import deque
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import ClassVar

import msgspec

from streamdet.errors import StreamdetError
from streamdet.transports.contract import ALONE, Host, Settings, Sink

log = logging.getLogger(__name__)

_MAX_LINE_BYTES = 2**16
_MAX_PIPE_LINES = 2**16  # exceeds the capacity of any pipe


class _LineSettings(Settings):
    def __post_init__(self) -> None:
        if self.format != "json":
            raise StreamdetError(f'`format` must be "json" for this sink, not {self.format!r}')


class _FileSettings(_LineSettings):
    path: Path


def sync_and_close(descriptor: int) -> None:
    """Call fsync on `descriptor`, if its file type supports that, and close it."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EROFS, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


class _PipeBuffer:
    """Counts the lines that are still in a pipe, which its reader's exit would lose."""

    def __init__(self, file: FileIO) -> None:
        self._file, self._is_pipe = file, stat.S_ISFIFO(os.fstat(file.fileno()).st_mode)
        self.written_bytes = 0
        self._line_ends: deque[int] = deque(maxlen=_MAX_PIPE_LINES)

    def end_line(self) -> None:
        if self._is_pipe:
            self._line_ends.append(self.written_bytes)

    def count_unread_lines(self) -> int:
        if self._line_ends and not self._file.closed:
            import fcntl  # Windows has neither module, and must still import this one
            import termios

            unread = fcntl.ioctl(self._file, termios.FIONREAD, bytes(4))
            read_bytes = self.written_bytes - int.from_bytes(unread, sys.byteorder)
            while self._line_ends and self._line_ends[0] <= read_bytes:
                self._line_ends.popleft()
        return len(self._line_ends)

    def has_lost_lines(self) -> bool:
        """Whether lines are unread, and the pipe has no reader."""
        if self._file.closed or not self.count_unread_lines():
            return False
        poller = select.poll()
        poller.register(self._file, select.POLLERR)
        return bool(poller.poll(0))


class StdoutSink(Sink):
    settings_type: ClassVar[type[Settings]] = _LineSettings
    address = "standard output"
    outlasts_reader = False
    _mid_line = False  # whether the output ends in a partial line

    def __init__(self, settings: _LineSettings) -> None:
        super().__init__(settings)
        self._close_lock = threading.Lock()  # keeps `sync` from using a closing descriptor

    def open(self, host: Host = ALONE) -> None:
        self._file = FileIO(sys.stdout.fileno(), "w", closefd=False)
        self._pipe = _PipeBuffer(self._file)

    async def send(self, payload: bytes) -> None:
        line = b"\n" * self._mid_line + payload + b"\n"
        while line:
            # A full pipe must block only this sink. A writable pipe accepts PIPE_BUF bytes.
            poller = select.poll()
            poller.register(self._file, select.POLLOUT)
            while not poller.poll(0):
                await asyncio.sleep(0.01)
            if written := self._file.write(line[: select.PIPE_BUF]):
                self._mid_line, line = line[written - 1] != ord("\n"), line[written:]
                self._pipe.written_bytes += written
        self._pipe.end_line()

    def unconfirmed(self) -> int:
        return self._pipe.count_unread_lines()

    def sync(self) -> None:
        with self._close_lock:
            if self._file.closed:
                return
            descriptor = os.dup(self._file.fileno())
        sync_and_close(descriptor)

    async def close(self, timeout: float | None) -> bool:
        has_lost_lines = self._pipe.has_lost_lines()
        with self._close_lock:
            self._file.close()
        return not has_lost_lines


class FileSink(StdoutSink):
    """Appends complete lines, and reopens the path after the file is renamed or removed."""

    settings_type = _FileSettings
    outlasts_reader = True

    def __init__(self, settings: _FileSettings) -> None:
        super().__init__(settings)
        self.address = str(settings.path)

    def open(self, host: Host = ALONE) -> None:
        try:
            self._file = self._open_file()
        except OSError as error:
            raise StreamdetError(f"cannot write {self.address}: {error.strerror}") from None

    def _open_file(self) -> FileIO:
        # Without O_NONBLOCK, opening a named pipe would wait for its reader.
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK
        file = FileIO(os.open(self.address, flags, 0o666), "w")
        self._stat, self._mid_line, self._is_dir_synced = os.fstat(file.fileno()), False, False
        self._pipe = _PipeBuffer(file)
        if stat.S_ISREG(self._stat.st_mode):
            with suppress(OSError):  # it may be write-only or append-only
                self._repair_tail(file, self._stat.st_size)
        return file

    def _repair_tail(self, file: FileIO, size: int) -> None:
        """Truncate a partial event left by a crash. Any other unterminated line is kept."""
        with self.settings.path.open("rb") as reader:
            reader.seek(max(size - _MAX_LINE_BYTES, 0))
            tail = reader.read(_MAX_LINE_BYTES).rpartition(b"\n")[2]
        self._mid_line = bool(tail)
        if tail.startswith((b"{", b"\0")) and len(tail) < _MAX_LINE_BYTES:
            try:
                msgspec.json.decode(tail, type=msgspec.Raw)
            except msgspec.DecodeError, RecursionError:
                file.truncate(size - len(tail))
                self._mid_line = False
                log.warning("%s: removed a partial line of %d bytes", self.address, len(tail))

    def _is_rotated(self) -> bool:
        try:
            return not os.path.samestat(self.settings.path.stat(), self._stat)
        except FileNotFoundError:
            return True

    async def send(self, payload: bytes) -> None:
        if self._is_rotated():
            await asyncio.to_thread(super().sync)
            with self._close_lock:
                old_file, self._file = self._file, self._open_file()
                old_file.close()
        if not stat.S_ISREG(self._stat.st_mode):
            return await super().send(payload)
        line, written = b"\n" * self._mid_line + payload + b"\n", 0
        try:
            while written < len(line):
                written += self._file.write(line[written:])
        except OSError:
            if written:
                was_mid_line, self._mid_line = self._mid_line, True
                with suppress(OSError):
                    self._file.truncate(self._file.tell() - written)
                    self._mid_line = was_mid_line
            raise
        self._mid_line = False

    def sync(self) -> None:
        super().sync()
        if not self._is_dir_synced:  # A new file is durable only once its directory is synced.
            self._is_dir_synced = True
            with suppress(FileNotFoundError, PermissionError):
                sync_and_close(os.open(self.settings.path.resolve().parent, os.O_RDONLY))
