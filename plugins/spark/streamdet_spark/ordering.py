"""Before the shuffle: convert any input to rows of (stream, sort_key, item).

An item is a message or a trouble, as MessagePack. A sort key is bytes that sort in arrival order,
so that Spark's sort of a batch and Python's sort of a micro-batch agree.
"""

import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import msgspec
import pyarrow as pa
from pyspark.sql import DataFrame

from streamdet import StreamdetError
from streamdet.plugin import Message, Watcher
from streamdet_spark import columns, decoding

_SCHEMA = pa.schema({"stream": pa.string(), "sort_key": pa.binary(), "item": pa.binary()})
_SIGN_BIT = 2**63
_pack_double = struct.Struct(">d").pack
decode_item = msgspec.msgpack.Decoder(Message | Watcher.Trouble).decode


def add_sort_keys(
    frame: DataFrame,
    format: str | None,
    options: Mapping[str, Any] | None,
    order: Sequence[str],
    streams: str,
) -> DataFrame:
    if format is not None:
        Watcher.reader(format, **options or {})  # Validates `options` on the driver.
        selected = columns.select_payload_columns(frame)
    elif options:
        raise StreamdetError("`options` requires `format`, but none is given")
    else:
        selected = columns.select_field_columns(frame, bool(order))
    map_batches = partial(
        key_partition, format=format, options=dict(options or {}), streams=streams
    )
    projected = frame.select(*selected, *columns.select_rank_columns(frame, order))
    return projected.mapInArrow(map_batches, "stream string, sort_key binary, item binary")


def key_partition(
    batches: Iterable[pa.RecordBatch], format: str | None, options: dict[str, Any], streams: str
) -> Iterator[pa.RecordBatch]:
    reader = Watcher.reader(format or "msgpack", **options)
    decode = decoding.decode_payloads if format else decoding.decode_fields
    for batch in batches:
        ranks = [batch[name].to_pylist() for name in batch.schema.names if name.startswith("rank")]
        rows = [
            (stream, sort_key, msgspec.msgpack.encode(item))
            for decoded, name, *rank in zip(
                decode(batch, reader), decoding.decode_stream_names(batch), *ranks, strict=True
            )
            for stream, sort_key, item in _generate_items(decoded, name or "", rank)
            if streams == "*" or not sort_key or fnmatchcase(stream, streams)
        ]
        if rows:
            yield pa.record_batch(list(zip(*rows, strict=True)), schema=_SCHEMA)


def _generate_items(
    decoded: decoding.DecodedRow, name: str, rank: list[Any]
) -> Iterator[tuple[str, bytes, Message | Watcher.Trouble]]:
    """Yield (stream, sort_key, item). A trouble's sort key is empty."""
    messages, troubles = decoded
    for trouble in troubles:
        yield name, b"", trouble
    for message_index, message in enumerate(messages):
        time, index = message.time, message.index
        if None in rank or (not rank and time is None and index is None):
            cause = "a column of `order` is null" if rank else "it needs `index`, `time` or `order`"
            yield from _generate_items(decoding.reject_row(cause), message.stream, rank)
        else:
            keys = rank or (math.inf if time is None else time, -1 if index is None else index)
            sort_key = b"".join(map(_encode_sortable, keys)) + message_index.to_bytes(4)
            yield message.stream, sort_key, message


def _encode_sortable(number: float) -> bytes:
    if isinstance(number, int):
        return (number + _SIGN_BIT).to_bytes(8)
    bits = int.from_bytes(_pack_double(number))
    return (bits + _SIGN_BIT if bits < _SIGN_BIT else 2 * _SIGN_BIT - 1 - bits).to_bytes(8)
