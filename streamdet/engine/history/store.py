"""The history file: SQLite, held within a size budget. See docs/files.md.

Only one thread uses it at a time. Each statement handles many rows, since a thread that returns
from SQLite must wait for the GIL.
"""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.events import Event
from streamdet.engine.history.records import Chunks, Episode, Series, get_point_width
from streamdet.engine.history.rings import EPISODE_TIER, TIER_COUNT, expand_ranges
from streamdet.errors import StreamdetError
from streamdet.kernels.history import POSITION, TIME

VERSION, _APPLICATION_ID = 1, 0x53444849  # "SDHI"
_SCHEMA = f"""
BEGIN;
CREATE TABLE series (id INTEGER PRIMARY KEY, body TEXT);
CREATE TABLE chunks (
    id INTEGER PRIMARY KEY, series INTEGER, level INTEGER, time REAL, position INTEGER, points BLOB,
    UNIQUE (series, level, time, position)
);
CREATE TABLE episodes (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, stream TEXT, is_open INTEGER,
    is_acknowledged INTEGER DEFAULT 0, body TEXT
);
CREATE INDEX episodes_by_stream ON episodes (stream);
CREATE INDEX open_episodes ON episodes (is_open) WHERE is_open;
CREATE TABLE events (number INTEGER PRIMARY KEY, id TEXT UNIQUE, stream TEXT, body TEXT);
CREATE INDEX events_by_stream ON events (stream);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {VERSION};
COMMIT;
"""
_PAGE_BYTES = 4096
# Fractions of the budget. The write-ahead log has what the database leaves.
_MAX_DATABASE, _TARGET_DATABASE, _MAX_LOG, _MAX_STATEMENT = 13 / 16, 3 / 4, 1 / 16, 1 / 32
_PAGES_PER_ROW = 2  # that writing or deleting a row may change, apart from its own
_MAX_STATEMENT_ROWS, _MAX_LOG_PAGES = 2000, 2**14
_MAX_CHUNK_BYTES = 2**15
_TIER_BITS = 56  # a chunk's id is its tier, followed by the bytes that the tier has ever had
_ROW_OVERHEAD_BYTES = 80
_EPISODE_TIER_WEIGHT = 4  # its size over that of any other full tier
_BUDGET_PER_ROW = {"episodes": 2**14, "events": 2**13}  # each table then fills about a tenth
_EPISODE_BODY = (
    "json_set(body, '$.is_acknowledged', json(iif(is_acknowledged, 'true', 'false'))) AS body"
)


class HistoryStore:
    """`path` is None for a store in memory."""

    def __init__(self, path: Path | None, budget_bytes: int) -> None:
        self._path, self._budget = path, budget_bytes
        self._max_bytes = int(budget_bytes * _MAX_STATEMENT)
        self._max_rows = min(self._max_bytes // (_PAGES_PER_ROW * _PAGE_BYTES), _MAX_STATEMENT_ROWS)
        with self._translate_errors():
            self._database = sqlite3.connect(
                path or ":memory:", timeout=1, isolation_level=None, check_same_thread=False
            )
        try:
            with self._translate_errors():
                self._open()
        except StreamdetError:
            self.close()
            raise

    def _open(self) -> None:
        self._execute("PRAGMA locking_mode = EXCLUSIVE")
        if not self._fetch_value("SELECT count(*) FROM sqlite_master"):
            self._database.executescript(f"PRAGMA page_size = {_PAGE_BYTES}; {_SCHEMA}")
        identity = [self._fetch_value(f"PRAGMA {x}") for x in ("application_id", "user_version")]
        if identity != [_APPLICATION_ID, VERSION]:
            raise sqlite3.DatabaseError("it is another kind of file, or from a later version")
        log_pages = min(int(self._budget * _MAX_LOG) // _PAGE_BYTES, _MAX_LOG_PAGES)
        for pragma in (
            "journal_mode = WAL",
            "synchronous = NORMAL",
            "secure_delete = OFF",
            "cache_size = -16384",
            f"wal_autocheckpoint = {log_pages}",
            f"journal_size_limit = {log_pages * _PAGE_BYTES}",
        ):
            self._execute(f"PRAGMA {pragma}")
        self._tier_ends = [max(self._find_tier_range(tier)) for tier in range(TIER_COUNT)]
        max_pages = int(self._budget * _MAX_DATABASE) // _PAGE_BYTES
        if self._fetch_value("PRAGMA page_count") > max_pages:  # the budget has been lowered
            for table in _BUDGET_PER_ROW:
                self._trim_table(table)
            self._free_space(0)
            self._execute("VACUUM")
            self._execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._execute(f"PRAGMA max_page_count = {max_pages}")

    def close(self) -> None:
        self._database.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            is_damaged = type(error) is sqlite3.DatabaseError
            advice = "; move it away to start an empty history" * is_damaged
            raise StreamdetError(f"the history file {self._path}: {error}{advice}") from None

    def _execute(self, statement: str, *parameters: Any) -> list[Any]:
        with self._translate_errors():
            return self._database.execute(statement, parameters).fetchall()

    def _fetch_value(self, statement: str, *parameters: Any) -> Any:
        return self._execute(statement, *parameters)[0][0]

    def _fetch_records[T](self, kind: type[T], query: str, *parameters: Any) -> list[T]:
        text = self._fetch_value(f"SELECT group_concat(body) FROM ({query})", *parameters)
        return msgspec.json.decode(f"[{text or ''}]", type=list[kind])  # type: ignore[valid-type]

    def _write_records(self, statement: str, records: Sequence[Any]) -> None:
        for part in batched(records, self._max_rows, strict=False):
            text = msgspec.json.encode(part).decode()
            self._free_space(2 * len(text))
            self._execute(statement, text)

    def write_series(self, series: Sequence[Series]) -> None:
        statement = "REPLACE INTO series SELECT value ->> 'id', value FROM json_each(?)"
        self._write_records(statement, series)

    def read_series(self) -> list[Series]:
        return self._fetch_records(Series, "SELECT body FROM series")

    def find_empty_series(self) -> list[int]:
        query = (
            "SELECT id AS body FROM series "
            "WHERE NOT EXISTS (SELECT 1 FROM chunks WHERE chunks.series = series.id)"
        )
        return self._fetch_records(int, query)

    def delete_series(self, ids: Sequence[int]) -> None:
        self._write_records("DELETE FROM series WHERE id IN (SELECT value FROM json_each(?))", ids)

    def write_events(self, events: Sequence[Event]) -> None:
        """An event that is replayed after a crash has the same id, and is stored once."""
        statement = (
            "INSERT OR IGNORE INTO events (id, stream, body) "
            "SELECT value ->> 'id', value ->> 'stream', value FROM json_each(?)"
        )
        self._write_limited("events", statement, events)

    def write_episodes(self, episodes: Sequence[Episode]) -> None:
        statement = (
            "INSERT INTO episodes (id, stream, is_open, body) SELECT value ->> 'id', "
            "value ->> '$.start.stream', value ->> 'end' IS NULL, value FROM json_each(?) "
            "WHERE true ON CONFLICT (id) "
            "DO UPDATE SET is_open = excluded.is_open, body = excluded.body"
        )
        self._write_limited("episodes", statement, episodes)

    def _write_limited(self, table: str, statement: str, records: Sequence[Any]) -> None:
        newest = records[-(self._budget // _BUDGET_PER_ROW[table]) :]
        for part in batched(newest, self._max_rows, strict=False):
            self._write_records(statement, part)
            self._trim_table(table)

    def _trim_table(self, table: str) -> None:
        self._execute(
            f"DELETE FROM {table} WHERE number <= (SELECT max(number) FROM {table}) - ?",
            self._budget // _BUDGET_PER_ROW[table],
        )

    def read_events(self, stream: str | None, limit: int) -> list[Event]:
        """The newest first."""
        query = f"SELECT body FROM events WHERE {_match(stream)} ORDER BY number DESC LIMIT ?2"
        return self._fetch_records(Event, query, stream, limit)

    def read_episodes(self, stream: str | None, limit: int) -> list[Episode]:
        """The newest first."""
        clauses = f"WHERE {_match(stream)} ORDER BY number DESC LIMIT ?2"
        return self._fetch_episodes(clauses, stream, limit)

    def read_open_episodes(self) -> list[Episode]:
        return self._fetch_episodes("WHERE is_open")

    def find_episodes(self, prefix: str) -> list[Episode]:
        """Up to two whose id begins with `prefix`."""
        return self._fetch_episodes("WHERE id >= ?1 AND id < ?1 || '~' LIMIT 2", prefix)

    def _fetch_episodes(self, clauses: str, *parameters: Any) -> list[Episode]:
        query = f"SELECT {_EPISODE_BODY} FROM episodes {clauses}"
        return self._fetch_records(Episode, query, *parameters)

    def set_acknowledged(self, episode_id: str, is_acknowledged: bool) -> None:
        statement = "UPDATE episodes SET is_acknowledged = ? WHERE id = ?"
        self._execute(statement, is_acknowledged, episode_id)

    def write_chunks(self, chunks: Chunks) -> None:
        point_bytes = 8 * chunks.points.shape[1]
        max_length = max(_MAX_CHUNK_BYTES // point_bytes, 1)
        part_counts = -(-chunks.lengths // max_length)
        owners = np.repeat(np.arange(len(part_counts)), part_counts)
        offsets = max_length * expand_ranges(0 * part_counts, part_counts)
        lengths = np.minimum(chunks.lengths[owners] - offsets, max_length)
        stored = np.clip(chunks.stored_lengths[owners] - offsets, 0, lengths)
        added_bytes = point_bytes * (lengths - stored) + _ROW_OVERHEAD_BYTES * (stored == 0)
        ids = self._tier_ends[chunks.tier] + np.cumsum(np.maximum(added_bytes, 1))
        self._tier_ends[chunks.tier] = int(ids[-1])
        ends, first = np.cumsum(lengths), 0
        starts = ends - lengths
        while first < len(ids):
            limit = np.searchsorted(ends, starts[first] + self._max_bytes // point_bytes, "right")
            part = slice(first, min(max(int(limit), first + 1), first + self._max_rows))
            heads = chunks.points[starts[part]]
            columns = (
                *(ids[part], chunks.series_ids[owners[part]], heads[:, TIME], heads[:, POSITION]),
                *((starts[part] - starts[first]) * point_bytes + 1, lengths[part] * point_bytes),
            )
            rows = list(zip(*(column.tolist() for column in columns), strict=True))
            content = chunks.points[starts[first] : ends[part][-1]].astype("<f8", copy=False)
            self._free_space(2 * content.nbytes + _ROW_OVERHEAD_BYTES * len(rows))
            self._execute(
                "REPLACE INTO chunks SELECT value ->> 0, value ->> 1, ?, value ->> 2, value ->> 3, "
                "substr(?, value ->> 4, value ->> 5) FROM json_each(?)",
                *(chunks.level, content.data, msgspec.json.encode(rows).decode()),
            )
            first = part.stop

    def read_points(
        self, series: Series, level: int, start: float, end: float, limit: int
    ) -> Floats:
        """The newest chunks that overlap the times from `start` to `end`: about `limit` points."""
        width, scope = get_point_width(level, series.channels), "series = ?1 AND level = ?2"
        content = self._fetch_value(
            f"""
            SELECT CAST(group_concat(points, '') AS BLOB) FROM chunks WHERE id IN (
                SELECT id FROM (
                    SELECT id, sum(size) OVER (ORDER BY time DESC) - size AS newer_bytes FROM (
                        SELECT id, time, length(points) AS size FROM chunks
                        WHERE {scope} AND time <= ?4 AND time >= coalesce(
                            (SELECT max(time) FROM chunks WHERE {scope} AND time < ?3), ?3
                        )
                        ORDER BY time DESC LIMIT ?5
                    )
                ) WHERE newer_bytes < ?6
            )
            """,
            *(series.id, level, start, end, limit if level < 0 else limit // 8 + 2),
            8 * width * limit,
        )
        return np.frombuffer(content or b"", "<f8").reshape(-1, width)

    def _find_tier_range(self, tier: int) -> tuple[int, int]:
        low, high = tier << _TIER_BITS, (tier + 1 << _TIER_BITS) - 1
        bounds = (
            f"(SELECT {x}(id) FROM chunks WHERE id BETWEEN ?1 AND ?2)" for x in ("min", "max")
        )
        [(first, last)] = self._execute(f"SELECT {', '.join(bounds)}", low, high)
        return first or low, last or low

    def _free_space(self, byte_count: int) -> None:
        """Delete the oldest chunks of the largest tier, until `byte_count` more fit."""
        used = "SELECT page_count - freelist_count FROM pragma_page_count, pragma_freelist_count"
        while self._fetch_value(used) * _PAGE_BYTES + byte_count > self._budget * _TARGET_DATABASE:
            ranges = [self._find_tier_range(tier) for tier in range(TIER_COUNT)]
            sizes = [last - first + (last % 2**_TIER_BITS > 0) for first, last in ranges]
            if not any(sizes):
                return
            sizes[EPISODE_TIER] = -(-sizes[EPISODE_TIER] // _EPISODE_TIER_WEIGHT)
            first, _ = ranges[sizes.index(max(sizes))]
            self._execute(
                "DELETE FROM chunks WHERE id IN "
                "(SELECT id FROM chunks WHERE id BETWEEN ? AND ? ORDER BY id LIMIT ?)",
                *(first, first + self._max_bytes // 4, self._max_rows),
            )


def _match(stream: str | None) -> str:
    """A condition on parameter 1."""
    return "?1 IS NULL" if stream is None else "stream = ?1"
