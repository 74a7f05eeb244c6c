"""Raw binary samples, optionally preceded by the tag header of GNU Radio's ZeroMQ sinks."""

import struct
from typing import Annotated

import msgspec
import numpy as np

from streamdet.errors import BadMessage, StreamdetError
from streamdet.transports.payloads.contract import Format, Message
from streamdet.transports.payloads.native import DTYPES, convert_to_float64

_HEADER = struct.Struct("<3sQQ")  # magic number, index of the first item, tag count
_MAGIC = b"\xf0\x5f\x01"  # 0x5FF0, version 1
_MAX_TAG_VALUES = 2**18  # in one message's tags

# GNU Radio's serialised values (PMTs) open with a type code, and their lengths are big-endian.
_SIZES = {0x00: 0, 0x01: 0, 0x03: 4, 0x04: 8, 0x05: 16, 0x06: 0, 0x0B: 8, 0x0D: 8}
_SYMBOL, _PAIRS, _SEQUENCES, _ARRAY = 0x02, (0x07, 0x09), (0x08, 0x0C), 0x0A
_ITEM_SIZES = (1, 1, 2, 2, 4, 4, 8, 8, 4, 8, 8, 16)


class Raw(Format, frozen=True):
    dtype: str
    vector: Annotated[int, msgspec.Meta(ge=1, le=2**16)] = 1
    """The count of numbers per sample: GNU Radio's vector length."""
    tags: bool = False
    """Whether the sink passes tags."""

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise StreamdetError('`dtype` must be a NumPy type such as "float32" or "complex64"')

    @property
    def width(self) -> int:
        """The number of channels."""
        return self.vector * (2 if np.dtype(self.dtype).kind == "c" else 1)

    def read(self, topic: str, payload: bytes) -> tuple[Message]:
        index, item_type = None, np.dtype(self.dtype)
        if self.tags:
            index, start = _parse_header(payload)
            payload = payload[start:]
        elif payload.startswith(_MAGIC) and _has_header(payload):
            raise BadMessage("the payload begins with GNU Radio's tag header: set tags = true")
        if len(payload) % (item_type.itemsize * self.vector):
            shape = f"{self.vector} × {self.dtype}"
            raise BadMessage(f"{len(payload)} bytes are not a whole number of samples of {shape}")
        return (Message(topic, convert_to_float64(payload, self.dtype), self.width, index, None),)


def _has_header(payload: bytes) -> bool:
    """Samples can match the magic number by chance, but are unlikely to form a valid header."""
    try:
        return _parse_header(payload)[0] < 2**48
    except BadMessage:
        return False


def _parse_header(payload: bytes) -> tuple[int, int]:
    """Return the first sample's index and byte offset. The header has no length field."""
    if len(payload) < _HEADER.size or not payload.startswith(_MAGIC):
        raise BadMessage("the payload has no version 1 tag header: is the sink's Pass Tags set?")
    _, index, tag_count = _HEADER.unpack_from(payload)
    offset, remaining = _HEADER.size, 0
    try:
        for _ in range(_MAX_TAG_VALUES):
            if offset > len(payload):
                break
            if not remaining:
                if not tag_count:
                    return index, offset
                # A tag is an 8-byte offset and three values: key, value and source.
                offset, tag_count, remaining = offset + 8, tag_count - 1, 3
            offset, child_count = _skip_value(payload, offset)
            remaining += child_count - 1
    except IndexError:
        pass
    raise BadMessage(f"the tags are truncated, or hold more than {_MAX_TAG_VALUES} values")


def _skip_value(payload: bytes, offset: int) -> tuple[int, int]:
    """Return the end offset of the value at `offset`, without its children, and their count."""
    code, offset = payload[offset], offset + 1
    if code in _SIZES:
        return offset + _SIZES[code], 0
    if code == _SYMBOL:
        return offset + 2 + int.from_bytes(payload[offset : offset + 2]), 0
    if code in _PAIRS:
        return offset, 2
    if code in _SEQUENCES:
        return offset + 4, int.from_bytes(payload[offset : offset + 4])
    if code == _ARRAY:
        item_count = int.from_bytes(payload[offset + 1 : offset + 5])
        size = _ITEM_SIZES[payload[offset] & 0x7F] * item_count
        return offset + 6 + payload[offset + 5] + size, 0  # the sixth byte counts padding
    raise BadMessage(f"a tag holds a value of the unknown type {code:#x}")
