"""A source's SQLite file beside the state file: its session, and messages that await a checkpoint.

It is in write-ahead mode, where a commit survives a crash of the process with no call to fsync.
"""

import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from streamdet.errors import StreamdetError
from streamdet.transports.contract import Delivery

_VERSION = 1
_SESSION_KEY = 0  # Batches are numbered from 1.
_UPSERT = "INSERT INTO records VALUES (?, ?) ON CONFLICT DO UPDATE SET value = excluded.value"


class Batch(NamedTuple):
    number: int
    end_position: int
    """The position that follows its last QoS 1 message."""
    deliveries: list[Delivery]
    size: int
    """Its memory use in bytes."""
    fingerprints: bytes = b""
    """In the last batch of each write: the unconfirmed fingerprints up to `end_position`."""


class Origin(msgspec.Struct):
    """What is needed to read a spool whose source is no longer in the config."""

    source_name: str = ""
    client_id: str = ""
    table: dict[str, Any] = {}
    """The source's config keys that determine decoding. It has no credentials."""


class SessionRecord(msgspec.Struct):
    identity: str = ""
    """The identity of the state file that the other fields, except `topic_filters`, refer to."""
    topic_filters: list[str] = []
    """The filters that the broker's session may be subscribed to."""
    checkpoint_number: int = 0
    """The last batch that a checkpoint is known to cover."""
    confirmed_position: int = 0
    origin: Origin = msgspec.field(default_factory=Origin)


class Spool:
    """Any thread may call its methods. They raise StreamdetError."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        self._is_syncing, self._deleted_number = False, -1
        with self._guard_access():
            self._database = sqlite3.connect(path, isolation_level=None, check_same_thread=False)

    def read(self) -> tuple[SessionRecord, list[Batch]]:
        execute, decode = self._database.execute, msgspec.msgpack.decode
        with self._guard_access():
            execute("PRAGMA locking_mode = EXCLUSIVE")
            if (version := execute("PRAGMA user_version").fetchone()[0]) > _VERSION:
                raise ValueError(f"it has format version {version}, and {_VERSION} is supported")
            execute("PRAGMA wal_autocheckpoint = 8000")  # pages; each transfer costs an fsync
            for pragma in "journal_mode = WAL", "synchronous = NORMAL", "secure_delete = OFF":
                execute(f"PRAGMA {pragma}")
            execute("CREATE TABLE IF NOT EXISTS records (key INTEGER PRIMARY KEY, value BLOB)")
            execute(f"PRAGMA user_version = {_VERSION}")
            rows = dict(execute("SELECT key, value FROM records ORDER BY key"))
            value = rows.pop(_SESSION_KEY, None)
            record = decode(value, type=SessionRecord) if value else SessionRecord()
            return record, [decode(value, type=Batch) for value in rows.values()]

    def write(self, record: SessionRecord, batches: Sequence[Batch], sync: bool) -> None:
        """Add `batches`, and delete those that the checkpoint in `record` covers."""
        database, encode = self._database, msgspec.msgpack.encode
        rows = [(_SESSION_KEY, encode(record)), *((x.number, encode(x)) for x in batches)]
        with self._guard_access():
            if sync != self._is_syncing:  # SQLite compiles a pragma anew each time.
                database.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
                self._is_syncing = sync
            with database:
                database.execute("BEGIN")
                if (number := record.checkpoint_number) != self._deleted_number:
                    database.execute("DELETE FROM records WHERE key <= ?", (number,))
                database.executemany(_UPSERT, rows)
            self._deleted_number = number

    def close(self) -> None:
        with self._guard_access():
            self._database.close()

    @contextmanager
    def _guard_access(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (sqlite3.Error, ValueError, TypeError, msgspec.DecodeError) as error:
            raise StreamdetError(f"cannot use the spool file {self._path}: {error}") from None
