"""The checkpoint file: SQLite, in which each checkpoint is one transaction. See docs/files.md.

Only one thread uses it at a time. Rows are large, since each call releases the GIL.
"""

import sqlite3
import uuid
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from streamdet.detection.events import Event
from streamdet.errors import StreamdetError

VERSION = 2
_APPLICATION_ID = 0x53444554  # "SDET"
_MANIFEST_PAGE = 0  # its page number
_EVENT_TABLES = "events", "health_events"  # one for each queue of the journal
_CREATE_EVENT_TABLE = (
    "CREATE TABLE IF NOT EXISTS {} (until INTEGER PRIMARY KEY, checksum INTEGER, head BLOB)"
)
_SCHEMA = (
    "CREATE TABLE pages (number INTEGER PRIMARY KEY, checksum INTEGER, head BLOB, body BLOB)",
    _CREATE_EVENT_TABLE.format("events"),
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_ERROR_CAUSES = {
    sqlite3.SQLITE_BUSY: "another engine is using it",
    sqlite3.SQLITE_FULL: "the disk is full",
    sqlite3.SQLITE_IOERR: "the disk is full or failing",
    sqlite3.SQLITE_CANTOPEN: "it cannot be opened or created",
    sqlite3.SQLITE_READONLY: "it or its directory is read-only",
}


class Page(NamedTuple):
    head: bytes
    """MessagePack."""
    body: bytes | memoryview = b""


class QueueState(NamedTuple):
    """One queue of the journal: how many events it has had, and each sink's position."""

    end: int
    positions: dict[str, int]

    @property
    def first_needed(self) -> int:
        return min(self.positions.values(), default=self.end)


class Manifest(msgspec.Struct, kw_only=True):
    """The index of a checkpoint. Each `name` is the key in the stored format."""

    identity: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    table_pages: dict[str, list[int]] = msgspec.field(default={}, name="tables")
    """Each table's page numbers, oldest first."""
    backlog_pages: list[int] = msgspec.field(default=[], name="backlog")
    """The pages of messages that have been acknowledged, but not yet scored."""
    joiner_pages: dict[str, int] = msgspec.field(default={}, name="joiners")
    """For each source, the page of its joiner's state."""
    receipts: dict[str, bytes] = {}
    detection_count: int = msgspec.field(default=0, name="events")
    """In a file without "health_events", this counts events of every kind."""
    detection_positions: dict[str, int] = msgspec.field(default={}, name="cursors")
    """For each sink, the number of its first unconfirmed event."""
    health_count: int = msgspec.field(default=0, name="health_events")
    health_positions: dict[str, int] = msgspec.field(default={}, name="health_cursors")

    def get_queues(self) -> list[QueueState]:
        return [
            QueueState(self.detection_count, self.detection_positions),
            QueueState(self.health_count, self.health_positions),
        ]

    def get_page_numbers(self) -> set[int]:
        return set(self.backlog_pages).union(self.joiner_pages.values(), *self.table_pages.values())


class CheckpointStore:
    def __init__(self, path: Path) -> None:
        self.path = path
        with self._translate_errors():
            self._database = sqlite3.connect(
                self.path, timeout=1, isolation_level=None, check_same_thread=False
            )
        try:
            self.manifest = self._open()
        except StreamdetError:
            self.close()
            raise

    def _open(self) -> Manifest:
        execute = self._database.execute
        with self._translate_errors():
            for pragma in "locking_mode = EXCLUSIVE", "synchronous = FULL", "secure_delete = OFF":
                execute(f"PRAGMA {pragma}")
            with self._database:
                execute("BEGIN EXCLUSIVE")
                if not execute("SELECT * FROM sqlite_master").fetchone():
                    for statement in _SCHEMA:
                        execute(statement)
                    self._write_pages({_MANIFEST_PAGE: Page(msgspec.msgpack.encode(Manifest()))})
            if execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise ValueError("it is another program's database")
            self.version: int = execute("PRAGMA user_version").fetchone()[0]
            """The next checkpoint upgrades an older format to VERSION."""
            if not 1 <= self.version <= VERSION:
                raise StreamdetError(
                    f"the state file {self.path} has format version {self.version}, "
                    f"and this streamdet reads up to {VERSION}: upgrade streamdet"
                )
            execute("PRAGMA journal_mode = TRUNCATE")
        return self.read_page(_MANIFEST_PAGE, Manifest)[0]

    def read_page[T](self, number: int, head_type: type[T]) -> tuple[T, bytes]:
        query = "SELECT checksum, head, body FROM pages WHERE number = ?"
        with self._translate_errors():
            if (row := self._database.execute(query, (number,)).fetchone()) is None:
                raise ValueError(f"page {number} is missing")
            return _verify_and_decode(head_type, *row), row[2]

    def read_events(self, queue_index: int, number: int) -> tuple[int, list[Event]]:
        """Return (end number, events) of the first page that ends after event `number`."""
        if number >= self.manifest.get_queues()[queue_index].end:  # its table may not exist
            return number, []
        query = f"SELECT * FROM {_EVENT_TABLES[queue_index]} WHERE until > ? ORDER BY until LIMIT 1"
        with self._translate_errors():
            row = self._database.execute(query, (number,)).fetchone()
            return (row[0], _verify_and_decode(list[Event], *row[1:])) if row else (number, [])

    def commit(
        self, manifest: Manifest, pages: Mapping[int, Page], events: Sequence[Mapping[int, bytes]]
    ) -> None:
        """Write a checkpoint atomically. `events` has each queue's pages, by end number."""
        database = self._database
        obsolete_pages = self.manifest.get_page_numbers() - manifest.get_page_numbers()
        with self._translate_errors(), database:
            database.execute("BEGIN IMMEDIATE")
            # Adding first keeps SQLite from copying reused pages to its journal.
            self._write_pages({**pages, _MANIFEST_PAGE: Page(msgspec.msgpack.encode(manifest))})
            queues = manifest.get_queues()
            for table, queue, heads in zip(_EVENT_TABLES, queues, events, strict=True):
                if queue.end:
                    self._update_events(table, heads, queue.first_needed)
            database.executemany("DELETE FROM pages WHERE number = ?", zip(obsolete_pages))
            if self.version != VERSION:
                database.execute(f"PRAGMA user_version = {VERSION}")
        self.manifest, self.version = manifest, VERSION

    def close(self) -> None:
        self._database.close()

    def _update_events(self, table: str, heads: Mapping[int, bytes], first_needed: int) -> None:
        self._database.execute(_CREATE_EVENT_TABLE.format(table))
        if rows := [(end_number, zlib.crc32(head), head) for end_number, head in heads.items()]:
            self._database.executemany(f"REPLACE INTO {table} VALUES (?, ?, ?)", rows)
        self._database.execute(f"DELETE FROM {table} WHERE until <= ?", (first_needed,))

    def _write_pages(self, pages: Mapping[int, Page]) -> None:
        rows = ((number, _compute_checksum(*page), *page) for number, page in pages.items())
        self._database.executemany("REPLACE INTO pages VALUES (?, ?, ?, ?)", rows)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except StreamdetError:
            raise
        except (sqlite3.Error, ValueError, TypeError, msgspec.DecodeError) as error:
            cause = _ERROR_CAUSES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF)
            damaged = "it is damaged and was not modified; move it to start with empty state"
            raise StreamdetError(
                f"cannot use the state file {self.path}: {cause or damaged} ({error})"
            ) from None


def _compute_checksum(head: bytes, body: bytes | memoryview = b"") -> int:
    return zlib.crc32(body, zlib.crc32(head))


def _verify_and_decode[T](head_type: type[T], checksum: int, head: bytes, body: Any = b"") -> T:
    if _compute_checksum(head, body) != checksum:
        raise ValueError("a checksum does not match")
    return msgspec.msgpack.decode(head, type=head_type)
