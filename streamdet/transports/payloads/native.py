"""streamdet's own messages and events, as MessagePack or JSON. docs/engine.md describes them.

One encoded byte can take 60 in memory, so a large payload's values are counted before decoding.
"""

import json
import struct
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from streamdet.errors import BadMessage
from streamdet.transports.payloads.contract import (
    FLAT,
    INTERLEAVED,
    MAX_INDEX,
    MAX_NAME,
    MAX_TIME,
    MISSING,
    Format,
    Message,
)
from streamdet.transports.payloads.nesting import (
    MAX_DEPTH,
    TOO_DEEP,
    check_json_depth,
    check_msgpack_depth,
)

MAX_LISTED = 2**21
"""The maximum count of numbers in lists, where each row counts as one more."""
MAX_PACKED = 2**23
"""The maximum count of numbers sent as bytes."""

_MAX_UNCOUNTED_BYTES = 2**19  # Smaller payloads are decoded without counting.
_TOO_MANY_VALUES = f"the payload lists more than {MAX_LISTED} values"
type _Row = Annotated[list[float | None], msgspec.Meta(max_length=MAX_LISTED)]
type _Rows = Annotated[list[float | _Row | None], msgspec.Meta(max_length=MAX_LISTED)]


class _WireMessage(msgspec.Struct, gc=False):
    samples: float | _Rows | bytes | None
    stream: str | None = None
    index: Annotated[int, msgspec.Meta(ge=0, le=MAX_INDEX)] | None = None
    time: Annotated[float, msgspec.Meta(ge=-MAX_TIME, le=MAX_TIME)] | None = None
    dtype: str | None = None


class _Envelope(_WireMessage, gc=False):
    samples: msgspec.Raw


class Encoding(NamedTuple):
    """`read` decodes a message's fields. `encode` and `decode` handle any object."""

    read: Callable[[bytes], _WireMessage]
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]

    def decode_message(self, topic: str | None, payload: bytes) -> Message:
        try:
            wire = self.read(payload)
        except RecursionError:  # MessagePack far past MAX_DEPTH, before its depth is checked
            raise BadMessage(TOO_DEEP) from None
        except (ValueError, msgspec.DecodeError) as error:
            raise BadMessage(str(error)) from None
        stream = wire.stream or topic
        if not stream or len(stream) > MAX_NAME:
            raise BadMessage(f"`stream` or the topic must have 1 to {MAX_NAME} characters")
        samples: Any = wire.samples
        try:
            if type(samples) is float:
                return Message(stream, _pack_double(samples), FLAT, wire.index, wire.time)
            if type(samples) is list:
                values = struct.pack(f"{len(samples)}d", *samples)  # 3 times as fast as NumPy
                return Message(stream, values, FLAT, wire.index, wire.time)
            if type(samples) is np.ndarray:
                return Message(stream, samples.tobytes(), FLAT, wire.index, wire.time)
        except struct.error:
            pass
        return Message(stream, *_convert_samples(samples, wire.dtype), wire.index, wire.time)


_pack_double = struct.Struct("d").pack


def _convert_samples(samples: Any, dtype: str | None) -> tuple[bytes, int]:
    if not isinstance(samples, bytes):
        if samples is None:
            return b"", MISSING
        if width := max((len(row) for row in samples if isinstance(row, list)), default=0):
            if (width + 1) * len(samples) > MAX_LISTED:
                raise BadMessage(_TOO_MANY_VALUES)
            missing = np.full(width, np.nan)
            samples = [missing if row is None else row for row in samples]
        try:
            array = np.array(samples, np.float64)
        except ValueError:
            raise BadMessage("the rows of `samples` differ in length") from None
        return array.tobytes(), width
    if dtype not in DTYPES:
        excerpt = dtype and dtype[:20]
        raise BadMessage(f'`samples` are bytes, so `dtype` must be like "<f4", not {excerpt!r}')
    return convert_to_float64(samples, dtype), INTERLEAVED


def convert_to_float64(samples: bytes, dtype: str) -> bytes:
    """Convert numbers of one of DTYPES to float64. A complex number becomes two values."""
    item_type = np.dtype(dtype)
    is_complex = item_type.kind == "c"
    if len(samples) % item_type.itemsize:
        raise BadMessage(f"{len(samples)} bytes of `samples` are not a whole number of {dtype}")
    if len(samples) // item_type.itemsize * (2 if is_complex else 1) > MAX_PACKED:
        raise BadMessage(f"`samples` has more than {MAX_PACKED} numbers")
    with np.errstate(invalid="ignore"):  # A signalling NaN is a missing value too.
        return np.frombuffer(samples, item_type).astype(complex if is_complex else float).tobytes()


_CODES = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
DTYPES = {order + code for order in ("<", ">", "|", "") for code in _CODES}
DTYPES |= {np.dtype(code).name for code in _CODES}

_DELIMITERS = b",", b"[", b"{"
_MAX_DELIMITERS = MAX_LISTED + 64  # with an allowance for the fields other than `samples`
_decode_strict_json = msgspec.json.Decoder(_WireMessage).decode


def _read_json(payload: bytes) -> _WireMessage:
    if (size := len(payload)) > MAX_DEPTH:
        if size > _MAX_UNCOUNTED_BYTES and sum(map(payload.count, _DELIMITERS)) > _MAX_DELIMITERS:
            raise BadMessage(_TOO_MANY_VALUES)
        check_json_depth(payload)
    try:
        return _decode_strict_json(payload)
    except msgspec.DecodeError:
        if b"NaN" not in payload and b"Infinity" not in payload:
            raise
    # Not JSON, but it is how Python's json module writes a missing sample.
    wire = msgspec.convert(json.loads(payload), _WireMessage)
    (wire.stream or "").encode()  # That module accepts lone surrogates, which this rejects.
    return wire


_MIN_VIEW_BYTES = 800  # bytes, and at most MAX_DEPTH
_LIST_HEADER_BYTES, _BIG_ENDIAN_DOUBLE = {0xDC: 3, 0xDD: 5}, np.dtype(">f8")
_decode_message = msgspec.msgpack.Decoder(_WireMessage).decode
_decode_envelope = msgspec.msgpack.Decoder(_Envelope).decode
_decode_flat = msgspec.msgpack.Decoder(float | _Row | bytes | None).decode
_decode_row = msgspec.msgpack.Decoder(_Row | None).decode
_decode_raw_rows = msgspec.msgpack.Decoder(
    Annotated[list[msgspec.Raw], msgspec.Meta(max_length=MAX_LISTED // 2)]
).decode


def _read_msgpack(payload: bytes) -> _WireMessage:
    if len(payload) < _MIN_VIEW_BYTES:
        return _decode_message(payload)
    envelope = _decode_envelope(payload)
    encoded_samples = memoryview(envelope.samples)
    if len(payload) - len(encoded_samples) > MAX_DEPTH:  # The type of `samples` limits its depth.
        check_msgpack_depth(payload, encoded_samples, MAX_LISTED)
    samples: Any = _read_float_list(encoded_samples)
    if samples is None and len(payload) <= _MAX_UNCOUNTED_BYTES:
        return _decode_message(payload)
    try:
        samples = _decode_flat(envelope.samples) if samples is None else samples
    except msgspec.ValidationError:
        samples = _decode_rows(envelope.samples)
    return _WireMessage(samples, envelope.stream, envelope.index, envelope.time, envelope.dtype)


def _read_float_list(raw: memoryview) -> NDArray[np.float64] | None:
    """Read a list of only doubles as a strided array, which avoids creating Python floats."""
    header_size = _LIST_HEADER_BYTES.get(raw[0], 0)
    count = int.from_bytes(raw[1:header_size])
    if not (0 < count <= MAX_LISTED and len(raw) == header_size + 9 * count):
        return None
    if raw.tobytes()[header_size::9] != b"\xcb" * count:
        return None
    return np.ndarray((count,), _BIG_ENDIAN_DOUBLE, raw, header_size + 1, (9,)).astype(float)


def _decode_rows(raw: msgspec.Raw) -> list[Any]:
    rows = []
    try:
        raw_rows = _decode_raw_rows(raw)
        for raw_row in raw_rows:
            rows.append(row := _decode_row(raw_row))
            if row and (len(row) + 1) * len(raw_rows) > MAX_LISTED:
                raise BadMessage(_TOO_MANY_VALUES)
    except msgspec.ValidationError:
        raise BadMessage(f"`samples` must be numbers or rows, of {MAX_LISTED} at most") from None
    return rows


ENCODINGS = {
    "msgpack": Encoding(_read_msgpack, msgspec.msgpack.encode, msgspec.msgpack.decode),
    "json": Encoding(_read_json, msgspec.json.encode, msgspec.json.decode),
}


class Native(Format, frozen=True):
    encoding: ClassVar[Encoding]

    def read(self, topic: str, payload: bytes) -> tuple[Message]:
        return (self.encoding.decode_message(topic, payload),)


class MessagePack(Native, frozen=True):
    encoding = ENCODINGS["msgpack"]


class Json(Native, frozen=True):
    encoding = ENCODINGS["json"]
