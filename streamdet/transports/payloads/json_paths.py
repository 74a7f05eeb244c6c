"""Numbers selected by path from arbitrary JSON, as Tasmota and Zigbee2MQTT publish it."""

import json
import math
import struct
from datetime import UTC, datetime
from functools import cache
from typing import Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec

from streamdet.errors import BadMessage, StreamdetError
from streamdet.transports.payloads.contract import UNKNOWN_FOLD, Format, Message
from streamdet.transports.payloads.local_time import compute_fold
from streamdet.transports.payloads.nesting import MAX_DEPTH, check_json_depth
from streamdet.transports.payloads.number import parse_number

_MAX_BYTES = 2**20  # bytes, since all of a payload becomes Python objects
MAX_UNIX_SECONDS = 1e11  # Larger times are in milliseconds; in seconds, this is the year 5138.
_ABSENT = object()

_Path = Annotated[str, msgspec.Meta(min_length=1)] | tuple[str, ...]


class JsonPaths(Format, frozen=True):
    paths: Annotated[tuple[_Path, ...], msgspec.Meta(min_length=1, max_length=1024)]
    """One path per channel: keys and list indices, joined by dots or as a list."""
    time_path: _Path | None = None
    time_zone: str | None = None
    """The IANA name of the zone of times that have no offset."""

    def __post_init__(self) -> None:
        if self.time_zone is not None and self.time_path is None:
            raise StreamdetError("`time_zone` applies only with `time_path`")
        check_time_zone(self.time_zone)

    @property
    def names(self) -> tuple[str, ...]:
        """Each of `paths`, joined by dots."""
        return _join_paths(self.paths)

    def read(self, topic: str, payload: bytes) -> tuple[Message, ...]:
        if not payload[:64].lstrip().startswith((b"{", b"[")):
            return ()  # such as "Online"
        document = parse_json(payload)
        selected = [_resolve_path(document, path) for path in self.paths]
        if all(value is _ABSENT for value in selected):
            return ()
        row = [_convert_value(x, path) for x, path in zip(selected, self.paths, strict=True)]
        time, fold = None, 0.0
        if self.time_path:
            timestamp = _resolve_path(document, self.time_path)
            time, fold = parse_time(timestamp, self.time_path, self.time_zone)
        values = struct.pack(f"{len(row)}d", *row)
        return (Message(topic, values, len(row), None, time, fold, self.names),)


def check_time_zone(name: str | None) -> None:
    try:
        ZoneInfo("UTC" if name is None else name)
    except ZoneInfoNotFoundError, OSError, ValueError:
        raise StreamdetError(
            f'`time_zone` must be an IANA name such as "Europe/Berlin", not {name!r}'
        ) from None


@cache
def _join_paths(paths: tuple[_Path, ...]) -> tuple[str, ...]:
    return tuple(path if isinstance(path, str) else ".".join(path) for path in paths)


def parse_json(payload: bytes) -> Any:
    if len(payload) > _MAX_BYTES:
        raise BadMessage(f"the payload exceeds {_MAX_BYTES} bytes, the limit for JSON fields")
    if len(payload) > MAX_DEPTH:
        check_json_depth(payload)
    try:
        return json.loads(payload, parse_int=float)  # unlike msgspec, it takes NaN
    except (ValueError, RecursionError) as error:
        raise BadMessage(f"the payload is not JSON: {error}") from None


def _resolve_path(value: Any, path: _Path) -> Any:
    for key in path.split(".") if isinstance(path, str) else path:
        if isinstance(value, dict):
            value = value.get(key, _ABSENT)
        elif isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        else:
            return _ABSENT
    return value


def _convert_value(value: Any, path: _Path) -> float:
    if value is None or value is _ABSENT:
        return math.nan
    if isinstance(value, dict | list):
        raise BadMessage(f"{path!r} holds several values: add a key or an index to the path")
    return parse_number(value) if isinstance(value, str) else float(value)


def parse_time(value: Any, path: _Path, time_zone: str | None) -> tuple[float, float]:
    """The `time` and `fold` of a Message."""
    if isinstance(value, float):
        return value / 1000 if value > MAX_UNIX_SECONDS else value, 0.0
    try:
        parsed = datetime.fromisoformat(value)
    except TypeError, ValueError:
        raise BadMessage(f"{path!r} holds neither an ISO 8601 time nor a Unix time") from None
    if parsed.tzinfo:
        return parsed.timestamp(), 0.0
    if time_zone is None:
        return parsed.replace(tzinfo=UTC).timestamp(), UNKNOWN_FOLD
    zone = ZoneInfo(time_zone)
    return parsed.replace(tzinfo=zone).timestamp(), compute_fold(parsed, zone)
