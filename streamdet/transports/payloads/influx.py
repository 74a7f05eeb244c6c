"""InfluxDB's line protocol, as Telegraf publishes it.

line-protocol-parser 2.0.1 is not used, since malformed lines can crash the interpreter in it.
"""

import re
from collections.abc import Iterator
from typing import Literal

from streamdet.errors import BadMessage
from streamdet.transports.payloads.contract import MAX_NAME, Decoded, Format, Reading

_MAX_BYTES = 2**22  # bytes
_TICKS_PER_SECOND = {"ns": 10**9, "us": 10**6, "ms": 10**3, "s": 1}
_BOOLEANS = dict.fromkeys(["t", "T", "true", "True", "TRUE"], 1.0)
_BOOLEANS |= dict.fromkeys(["f", "F", "false", "False", "FALSE"], 0.0)

# Possessive quantifiers keep the time linear in the payload's length.
_NAME = r"(?:[^\\,= \n]++|\\.)++"
_NUMBER = r"[-+]?(?:\d++[iu]|(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?)"
_VALUE = rf'{_NUMBER}|"(?:[^"\\]++|\\[\s\S])*+"|{"|".join(sorted(_BOOLEANS, reverse=True))}'
_PAIR = rf"{_NAME}=(?:{_VALUE})"
_LINE = re.compile(
    r"[ \t]*+(?:#.*+|\r?$|"
    rf"(?P<measurement>(?:[^\\, \n]++|\\.)++)(?P<tags>(?:,{_NAME}={_NAME})*+) ++"
    rf"(?P<fields>{_PAIR}(?:,{_PAIR})*+)(?: ++(?P<time>-?\d{{1,19}}))?[ \r]*+$"
    r"|(?P<bad>.++))\n?",
    re.MULTILINE | re.ASCII,
)
_TAG = re.compile(rf",({_NAME})=({_NAME})")
_FIELD = re.compile(rf"({_NAME})=({_VALUE})(?:,|$)", re.ASCII)
_ESCAPE = re.compile(r"\\([,= ])")


class Influx(Format, frozen=True):
    """Each numeric field is a reading. Its stream is the measurement and the tags' values."""

    measurement: str | None = None
    """If set, other measurements are ignored."""
    stream_tags: tuple[str, ...] | None = None
    """The tags that identify a stream. The default is all tags, sorted by key."""
    precision: Literal["ns", "us", "ms", "s"] = "ns"

    def read(self, topic: str, payload: bytes) -> Iterator[Decoded]:
        if len(payload) > _MAX_BYTES:
            raise BadMessage(f"the payload exceeds {_MAX_BYTES} bytes, the line protocol limit")
        for line in _LINE.finditer(payload.decode(errors="replace")):
            if line["bad"]:
                yield BadMessage(f"{line['bad'][:80]!r} is not line protocol")
            elif line["fields"] and self.measurement in (None, _unescape(line["measurement"])):
                yield from self._parse_line(line)

    def _parse_line(self, line: re.Match[str]) -> Iterator[Decoded]:
        tags = {_unescape(key): _unescape(value) for key, value in _TAG.findall(line["tags"])}
        keys = sorted(tags) if self.stream_tags is None else self.stream_tags
        if missing := [key for key in keys if key not in tags]:
            yield BadMessage(f"{line[0][:80]!r} lacks the tag {missing[0]!r} of `stream_tags`")
            return
        stream = "/".join([_unescape(line["measurement"]), *(tags[key] for key in keys)])
        if len(stream) > MAX_NAME:
            yield BadMessage(f"{stream[:80]!r} is too long a name: choose fewer `stream_tags`")
            return
        time = int(line["time"]) / _TICKS_PER_SECOND[self.precision] if line["time"] else None
        for key, text in _FIELD.findall(line["fields"]):
            if not text.startswith('"'):
                value = _BOOLEANS[text] if text in _BOOLEANS else float(text.rstrip("iu"))
                yield Reading(stream, value, _unescape(key), time)


def _unescape(name: str) -> str:
    return _ESCAPE.sub(r"\1", name) if "\\" in name else name
