"""Decode each row to messages and troubles, with the engine's decoder."""

from collections.abc import Callable, Iterator
from itertools import pairwise, repeat
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from streamdet.plugin import Floats, Message, Watcher

type DecodedRow = tuple[list[Message], list[Watcher.Trouble]]
type Reader = Callable[[str | None, bytes], DecodedRow]


def decode_stream_names(batch: pa.RecordBatch) -> list[str | None]:
    if "stream" not in batch.schema.names:
        return [None] * len(batch)
    return [name.decode(errors="replace") if name else None for name in batch["stream"].to_pylist()]


def decode_payloads(batch: pa.RecordBatch, read: Reader) -> Iterator[DecodedRow]:
    for name, payload in zip(decode_stream_names(batch), batch["value"].to_pylist(), strict=True):
        yield reject_row("its `value` is null") if payload is None else read(name, payload)


def decode_fields(batch: pa.RecordBatch, read: Reader) -> Iterator[DecodedRow]:
    """`read` decodes MessagePack. Arrays bypass it, to avoid creating Python floats."""
    optional = [
        batch[name].to_pylist() if name in batch.schema.names else repeat(None)
        for name in ("index", "time", "dtype")
    ]
    rows = zip(
        decode_stream_names(batch), _extract_samples(batch["samples"]), *optional, strict=False
    )
    for name, samples, index, time, dtype in rows:
        is_array = isinstance(samples, np.ndarray)
        fields = {
            "samples": [] if is_array else samples,
            "index": index,
            "time": time,
            "dtype": dtype,
        }
        messages, troubles = read(None, msgspec.msgpack.encode(fields | {"stream": name}))
        if is_array and messages:
            messages = [Message.of(messages[0].stream, samples, index=index, time=time)]
        elif troubles:
            troubles = [
                trouble._replace(cause=f"index {index}, {trouble.cause}") for trouble in troubles
            ]
        yield messages, troubles


def reject_row(cause: str) -> DecodedRow:
    return [], [Watcher.Trouble("bad messages", cause, 1)]


def _extract_samples(column: pa.Array) -> list[Any]:
    """Return NumPy views if `column` is rectangular, else Python values."""
    if (
        not pa.types.is_list(column.type)
        or (numbers := _convert_to_array(column.flatten())) is None
    ):
        return list(column.to_pylist())
    lengths = column.value_lengths().fill_null(0).to_numpy()
    spans = pairwise([0, *lengths.cumsum().tolist()])
    return [
        numbers[start:end] if valid else None
        for (start, end), valid in zip(spans, column.is_valid().to_pylist(), strict=True)
    ]


def _convert_to_array(items: pa.Array) -> Floats | None:
    """Return (T,) or (T, channels), with NaN for null; None if rows are null or ragged."""
    if not pa.types.is_list(items.type):
        return np.asarray(items.to_numpy(zero_copy_only=False))
    widths = items.value_lengths().unique().to_pylist()
    if len(widths) != 1 or not widths[0]:
        return None
    return np.asarray(items.flatten().to_numpy(zero_copy_only=False)).reshape(-1, widths[0])
