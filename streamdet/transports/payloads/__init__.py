"""Payload formats: bytes in, messages and readings out. docs/payloads.md describes them."""

from streamdet.registry import Registry
from streamdet.transports.payloads.auto import Auto
from streamdet.transports.payloads.contract import (
    FLAT,
    INTERLEAVED,
    MAX_NAME,
    MAX_PAYLOAD,
    MISSING,
    Decoded,
    Format,
    Message,
    Reading,
)
from streamdet.transports.payloads.influx import Influx
from streamdet.transports.payloads.json_paths import JsonPaths
from streamdet.transports.payloads.native import ENCODINGS, Json, MessagePack
from streamdet.transports.payloads.number import Number
from streamdet.transports.payloads.raw import Raw

__all__ = [
    "ENCODINGS",
    "FLAT",
    "FORMATS",
    "INTERLEAVED",
    "MAX_NAME",
    "MAX_PAYLOAD",
    "MISSING",
    "Decoded",
    "Format",
    "Message",
    "Reading",
]

FORMATS: Registry[Format] = Registry(
    "streamdet.formats",
    Format,
    {
        "msgpack": MessagePack,
        "json": Json,
        "json-paths": JsonPaths,
        "number": Number,
        "influx": Influx,
        "raw": Raw,
        "auto": Auto,
    },
)
