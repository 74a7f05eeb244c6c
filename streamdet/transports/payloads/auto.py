"""Recognises each payload's format, and reads every measurement in it. See docs/monitor.md."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from streamdet.errors import BadMessage
from streamdet.transports.payloads import json_paths
from streamdet.transports.payloads.contract import MAX_NAME, Decoded, Format, Reading
from streamdet.transports.payloads.field_names import is_measurement, is_time_name
from streamdet.transports.payloads.influx import Influx
from streamdet.transports.payloads.native import ENCODINGS

_MAX_FIELDS, _MAX_LIST_LENGTH, _MAX_DEPTH = 1024, 16, 8
_NUMBER = re.compile(r"\s*([-+]?(\d{1,99}(\.\d{0,99})?|\.\d{1,99})(e[-+]?\d{1,3})?|nan)\s*", re.I)
_LINE_PROTOCOL = re.compile(rb"\s*+(#.*+\s*+)*+(\\.|[^ \n])++ ++[^ =\n]++=")
_MESSAGEPACK_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
# Commands to devices, and the topics of discovery and bridges.
_CONTROL_TOPIC = re.compile(
    r"cmnd/|tasmota/discovery/|zigbee2mqtt/(bridge/|.*/[sg]et/)|.*/(set|get|command|config)\Z"
)
_OWN_KEYS = {"detector", "stream", "event"}, {"detector", "state"}  # events, and sensors' states
_MIN_UNIX_SECONDS = 1e8  # a smaller number is more likely an uptime
_MIN_DATE_TIME_LENGTH = len("20260101T0000")
_INFLUX = Influx(precision="s")


class Auto(Format, frozen=True):
    ignore: tuple[str, ...] = ()
    """Globs for the names of streams to leave out."""
    time_zone: str | None = None
    """The IANA name of the zone of times that have no offset."""

    def __post_init__(self) -> None:
        json_paths.check_time_zone(self.time_zone)

    def read(self, topic: str, payload: bytes) -> Iterator[Decoded]:
        if _CONTROL_TOPIC.match(topic):
            return
        for item in self._read_items(topic, payload):
            if isinstance(item, BadMessage):
                yield item
                continue
            name = item.stream
            if isinstance(item, Reading):
                name = "/".join(filter(None, [name, item.channel]))
                if len(name) <= MAX_NAME and not is_measurement(name, item.value):
                    continue
            if not any(fnmatchcase(name, pattern) for pattern in self.ignore):
                yield item

    def _read_items(self, topic: str, payload: bytes) -> Iterable[Decoded]:
        if payload[:64].lstrip().startswith((b"{", b"[")):
            return self._read_json(topic, payload)
        if payload and payload[0] in _MESSAGEPACK_MAPS:
            is_native = b"\xa7samples" in payload
            return [ENCODINGS["msgpack"].decode_message(topic, payload)] if is_native else []
        if (value := _parse_number(payload[:256].decode("latin-1"))) is not None:
            return [Reading(topic, value)]
        return _read_lines(topic, payload) if _LINE_PROTOCOL.match(payload) else []

    def _read_json(self, topic: str, payload: bytes) -> Iterator[Decoded]:
        if b'"samples"' in payload:
            with suppress(BadMessage):  # Other programs have a field of that name too.
                yield ENCODINGS["json"].decode_message(topic, payload)
                return
        document = json_paths.parse_json(payload)
        time, fold = None, 0.0
        if isinstance(document, dict):
            if any(keys <= document.keys() for keys in _OWN_KEYS):
                return
            time, fold = self._find_time(document)
        for count, (path, value) in enumerate(_iterate_numbers(document, ())):
            if count == _MAX_FIELDS:
                raise BadMessage(f"numeric fields after the first {_MAX_FIELDS} are dropped")
            yield Reading(topic, value, ".".join(path), time, fold)

    def _find_time(self, document: dict[str, Any]) -> tuple[float | None, float]:
        for key, value in document.items():
            if len(key) > MAX_NAME or not is_time_name(key):
                continue
            if isinstance(value, str) and (number := _parse_number(value)) is not None:
                value = number
            if isinstance(value, float) and _MIN_UNIX_SECONDS <= value < math.inf:
                return _convert_to_seconds(value), 0.0
            if isinstance(value, str) and len(value) >= _MIN_DATE_TIME_LENGTH:
                with suppress(BadMessage):
                    return json_paths.parse_time(value, key, self.time_zone)
        return None, 0.0


def _read_lines(topic: str, payload: bytes) -> Iterator[Decoded]:
    for item in _INFLUX.read(topic, payload):
        if isinstance(item, Reading) and item.time:
            item.time = _convert_to_seconds(item.time)
        yield item


def _convert_to_seconds(unix_time: float) -> float:
    """From seconds, milliseconds, microseconds or nanoseconds, as its size shows."""
    units = (unit for unit in (1, 1e3, 1e6) if unix_time / unit <= json_paths.MAX_UNIX_SECONDS)
    return unix_time / next(units, 1e9)


def _parse_number(text: str) -> float | None:
    return float(text) if len(text) < 256 and text.isascii() and _NUMBER.fullmatch(text) else None


def _iterate_numbers(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], float]]:
    if isinstance(value, str):
        value = _parse_number(value)
    if isinstance(value, float):
        yield path, value
    elif isinstance(value, list) and len(value) <= _MAX_LIST_LENGTH:
        value = dict(enumerate(value))
    if isinstance(value, dict) and len(path) < _MAX_DEPTH:
        for key, item in value.items():
            yield from _iterate_numbers(item, (*path, str(key)[:MAX_NAME]))
