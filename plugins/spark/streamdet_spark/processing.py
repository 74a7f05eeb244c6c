"""After the shuffle: convert one stream's sorted items to result rows."""

from collections.abc import Iterable
from typing import Any

import msgspec
import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema

from streamdet import Event
from streamdet.plugin import Message, Watcher
from streamdet_spark.ordering import decode_item

type Row = dict[str, Any]

ARROW_SCHEMA = pa.schema(
    dict.fromkeys(("id", "detector", "stream", "event", "label"), pa.string())
    | dict.fromkeys(("index", "onset"), pa.int64())
    | dict.fromkeys(("time", "score", "threshold", "snr_db"), pa.float64())
    | {"channel": pa.int64(), "cause": pa.string(), "amount": pa.int64()}
    | dict.fromkeys(("channel_name", "feature", "direction", "reason", "summary"), pa.string())
    | {"severity": pa.float64(), "time_scale": pa.int64(), "row": pa.int64()}
)
SCHEMA = from_arrow_schema(ARROW_SCHEMA)
_TIE_CAUSE = "two messages with no index have the same time or `order`, so either may come first"


class StreamProcessor:
    """Passes items to a watcher, and converts its events and troubles to rows."""

    def __init__(self, watcher: Watcher, detector_name: str) -> None:
        self.watcher, self._detector_name = watcher, detector_name
        self._last_sort_key = b""

    def process(self, items: Iterable[tuple[bytes, bytes]], now: float = 0.0) -> list[Row]:
        messages, troubles = [], []
        for sort_key, packed in items:
            if isinstance(item := decode_item(packed), Message):
                messages.append(item)
                if item.index is None and sort_key == self._last_sort_key:
                    troubles.append(Watcher.Trouble("unordered messages", _TIE_CAUSE, 1))
                self._last_sort_key = sort_key
            else:
                troubles.append(item)
        return self.build_rows(self.watcher.take(messages, now), troubles)

    def build_rows(
        self, events: list[Event], troubles: Iterable[Watcher.Trouble] = ()
    ) -> list[Row]:
        """Return rows for `events`, `troubles` and the watcher's pending troubles."""
        common_fields = {"detector": self._detector_name, "stream": self.watcher.stream or None}
        return [msgspec.structs.asdict(event) for event in events] + [
            common_fields | {"event": "trouble", "label": kind, "cause": cause, "amount": amount}
            for kind, cause, amount in (*troubles, *self.watcher.troubles())
        ]


def to_record_batch(rows: list[Row]) -> pa.RecordBatch:
    return pa.RecordBatch.from_pylist(rows, ARROW_SCHEMA)
