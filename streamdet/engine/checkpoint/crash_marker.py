"""Records the input being scored, so that the next process can identify the cause of a crash.

The record is a memory-mapped file. Writing it needs no system call, and it survives SIGKILL.
"""

import mmap
import os
from pathlib import Path

from streamdet.errors import StreamdetError

DIGEST_BYTES = 16
_NO_DIGEST = bytes(DIGEST_BYTES)
_FILE_BYTES = 4096
# Byte 0 is the flag. The slot of the running attempt follows, then earlier ones, newest first.
_CURRENT = slice(DIGEST_BYTES, 2 * DIGEST_BYTES)
_HISTORY = slice(_CURRENT.stop, _FILE_BYTES)


class CrashMarker:
    """If `path` is None, the marker is not persisted."""

    def __init__(self, path: Path | None) -> None:
        self._memory = mmap.mmap(-1, _FILE_BYTES) if path is None else _map_file(path)
        slots = range(_CURRENT.start, _FILE_BYTES, DIGEST_BYTES)
        digests = (self._memory[start : start + DIGEST_BYTES] for start in slots)
        self._crashes = [digest for digest in digests if digest != _NO_DIGEST]
        self._write_history()
        self.end_attempt()
        self.was_flagged = bool(self._memory[0])
        """Whether the previous process left the flag set."""

    def set_flag(self, is_set: bool) -> None:
        self._memory[0] = is_set

    def begin_attempt(self, digest: bytes) -> None:
        self._memory[_CURRENT] = digest

    def end_attempt(self) -> None:
        self._memory[_CURRENT] = _NO_DIGEST

    def count_crashes(self, digest: bytes) -> int:
        """How many processes died during an attempt with this digest."""
        return self._crashes.count(digest)

    def clear_crashes(self, digest: bytes) -> None:
        if digest in self._crashes:
            self._crashes = [other for other in self._crashes if other != digest]
            self._write_history()

    def close(self) -> None:
        self._memory.close()

    def _write_history(self) -> None:
        size = _HISTORY.stop - _HISTORY.start
        self._memory[_HISTORY] = b"".join(self._crashes)[:size].ljust(size, b"\0")


def _map_file(path: Path) -> mmap.mmap:
    try:
        with path.open("a+b") as file:
            # The blocks are allocated now: a full disk would make a later write raise SIGBUS.
            file.write(bytes(max(_FILE_BYTES - os.fstat(file.fileno()).st_size, 0)))
            file.flush()
            return mmap.mmap(file.fileno(), _FILE_BYTES)
    except OSError as error:
        raise StreamdetError(f"cannot use {path}: {error.strerror}") from None
