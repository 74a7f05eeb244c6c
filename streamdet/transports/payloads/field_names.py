"""What the name of a field or a topic says about its values. docs/monitor.md lists the rules."""

import re
from functools import lru_cache

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\x00-\x7f]+")
_GENERIC_LEVELS = {("state",), ("value",), ()}  # as in NODE/sensor/uptime/state
_TIME_NAMES = {("time",), ("timestamp",), ("time", "stamp"), ("ts",), ("datetime",), ("date",)}
_TIME_NAMES |= {("date", "time"), ("last", "seen"), ("epoch",)}
_METADATA_WORDS = {"timestamp", "uptime", "version", "firmware"}
_METADATA_ENDINGS = {"id", "seq", "sequence", "serial", "address", "port", "channel", "yesterday"}
_DATE_ENDINGS = {"time", "at", "seen", "updated", "changed", "date"}
_COUNTER_ENDINGS = {"total", "counter", "energy", "kwh", "wh", "today"}
_MIN_UNIX_SECONDS = 1e9


@lru_cache(2**16)
def _split_name(name: str) -> tuple[str, ...]:
    """The words of the last level of `name` that has a meaning, in lower case."""
    levels = (tuple(map(str.lower, _WORD.findall(x))) for x in reversed(re.split("[/.]", name)))
    return next((words for words in levels if words not in _GENERIC_LEVELS), ("",))


def is_time_name(name: str) -> bool:
    return _split_name(name) in _TIME_NAMES


def is_counter_name(name: str) -> bool:
    return _split_name(name)[-1] in _COUNTER_ENDINGS


def is_measurement(name: str, value: float) -> bool:
    """False for timestamps, identifiers and the like. A `response_time` is a measurement."""
    words = _split_name(name)
    if (
        words in _TIME_NAMES
        or words[-1] in _METADATA_ENDINGS
        or _METADATA_WORDS.intersection(words)
    ):
        return False
    return not (words[-1] in _DATE_ENDINGS and value >= _MIN_UNIX_SECONDS)
