"""Keeps the events that a sink's receiver refused, and the messages that could not be scored.

The store is a file of JSON lines, so that a user can read, remove or truncate it at any time.
"""

import os
import threading
import time
from collections import Counter
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any

import msgspec

from streamdet.engine.counters import EngineCounters
from streamdet.errors import StreamdetError
from streamdet.transports.contract import Delivery, Sink
from streamdet.transports.files import sync_and_close
from streamdet.transports.filtering import HEALTH_KINDS
from streamdet.transports.payloads import MISSING, Message

MAX_BYTES = 2**28
"""Messages and health events can fill only half of it, so that detections have room."""
_FAULT_SECONDS = 300.0  # for which a record that was not stored fails /health
_MAX_CAUSE_LENGTH = 1000


class DeadLetterStore:
    """Any thread may add a record. With no `path`, records are only counted and logged."""

    def __init__(self, path: Path | None, counters: EngineCounters) -> None:
        self._path, self._counters, self._lock = path, counters, threading.Lock()
        self._unwritten = bytearray()  # lines that the disk has not accepted yet
        self._unwritten_counts: Counter[str] = Counter()  # by the trouble kind to report if lost
        self._needs_sync, self._last_loss_time = False, -inf

    def add_refused_event(self, name: str, sink: Sink, payload: bytes, cause: str) -> None:
        content: dict[str, Any] = {"payload": payload}
        is_health_event = False
        with suppress(ValueError, TypeError, KeyError, RecursionError, msgspec.DecodeError):
            event = sink.format.decode(payload)
            is_health_event = event["event"] in HEALTH_KINDS
            content = {"event": msgspec.Raw(msgspec.json.encode(event))}
        max_bytes = MAX_BYTES // 2 if is_health_event else MAX_BYTES
        self._counters.report_trouble("events refused", f"{name}: {cause}")
        if not self._add_record(cause, {"sink": name} | content, max_bytes, "events lost"):
            self._counters.report_trouble("events lost", f"{self._explain_loss()}: {payload!r}")

    def add_failed_input(self, item: Message | Delivery, cause: str, with_data: bool) -> None:
        """Record a message or an undecoded payload. Without `with_data`, only its description."""
        fields: dict[str, Any]
        if isinstance(item, Message):
            description = f"stream {item.stream!r}, index {item.index}"
            key, data = "samples", item.values
            fields = {"stream": item.stream, "index": item.index, "time": item.time, "dtype": "<f8"}
        else:
            description, key, data = f"topic {item[0]!r}", "payload", item[1]
            fields = {"topic": item[0]}
        self._counters.report_trouble("messages set aside", f"{description}: {cause}")
        value = None if isinstance(item, Message) and item.width == MISSING else data
        max_bytes = MAX_BYTES // 2
        with suppress(MemoryError):
            if with_data and self._path and len(data) < max_bytes:
                content = {"message": fields | {key: value}}
                if self._add_record(cause, content, max_bytes, "messages lost"):
                    return
        self._add_record(cause, {"message": fields}, max_bytes, "messages lost")
        self._counters.report_trouble("messages lost", f"{description}: {self._explain_loss()}")

    def find_faults(self) -> list[str]:
        faults = []
        if self._measure_size():
            faults.append(f"dead letters wait in {self._path}")
        if time.monotonic() - self._last_loss_time < _FAULT_SECONDS:
            faults.append("a refused event or a failed message was not stored")
        return faults

    def sync(self) -> None:
        """Flush the records to disk, or raise StreamdetError. It may block."""
        if not (self._path and self._needs_sync):
            return
        try:
            with self._lock:
                self._needs_sync = False
                self._write_lines(self._path)
            for path in self._path, self._path.parent:
                with suppress(FileNotFoundError):  # the user has cleared it
                    sync_and_close(os.open(path, os.O_RDONLY))
        except OSError as error:
            self._needs_sync = True
            raise StreamdetError(f"cannot write {self._path}: {error.strerror}") from None

    def close(self) -> None:
        """Count the records that cannot be written as lost."""
        try:
            self.sync()
        except StreamdetError as error:
            for kind, count in self._unwritten_counts.items():
                self._counters.report_trouble(kind, str(error), count)

    def _add_record(
        self, cause: str, content: dict[str, Any], max_bytes: int, loss_kind: str
    ) -> bool:
        printable_cause = cause[:_MAX_CAUSE_LENGTH].encode(errors="replace").decode()
        line = msgspec.json.encode({"time": time.time(), "cause": printable_cause} | content)
        with self._lock:
            if self._path is None or self._measure_size() + len(line) >= max_bytes:
                self._last_loss_time = time.monotonic()
                return False
            self._unwritten += line + b"\n"
            self._unwritten_counts[loss_kind] += 1
            self._needs_sync = True
            with suppress(OSError):  # `sync` retries, and no checkpoint is taken until it succeeds
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                self._write_lines(self._path)
        return True

    def _write_lines(self, path: Path) -> None:
        if not self._unwritten:
            return
        with path.open("a+b", buffering=0) as file:
            size = file.tell()
            try:
                if size and os.pread(file.fileno(), 1, size - 1) != b"\n":  # a partial line
                    file.write(b"\n")
                written_count = 0
                while written_count < len(self._unwritten):
                    written_count += os.write(
                        file.fileno(), self._unwritten[written_count : written_count + 2**20]
                    )
            except OSError:
                file.truncate(size)
                raise
        self._unwritten.clear()
        self._unwritten_counts.clear()

    def _measure_size(self) -> int:
        with suppress(OSError):
            if self._path:
                return self._path.stat().st_size + len(self._unwritten)
        return len(self._unwritten)

    def _explain_loss(self) -> str:
        if self._path is None:
            return "there is no [state], and so no dead-letter file"
        return f"it could not be stored in {self._path}"
