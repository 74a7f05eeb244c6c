"""Sensor Measurement Lists in JSON (RFC 8428)."""

from operator import itemgetter
from typing import Any

import msgspec

from streamdet.plugin import BadMessage, Format, Reading

_VERSION = 10
_MIN_ABSOLUTE_TIME = 2**28  # seconds; smaller times count from roughly now (section 4.5.3)
_MAX_BYTES = 2**20
_MAX_NAME_LENGTH = 1024  # each record has its own copy of the base name


class _Record(msgspec.Struct):
    """With the base fields in force. Units, sums, strings and data are not samples."""

    bn: str = ""
    bt: float = 0.0
    bv: float = 0.0
    bver: int = _VERSION
    n: str = ""
    t: float = 0.0
    v: float | None = None
    vb: bool | None = None


class SenML(Format, frozen=True):
    names_are_channels: bool = False
    """Whether `bn` names the stream and `n` its channel. If not, they join to name the stream."""

    def read(self, topic: str, payload: bytes) -> list[Reading]:
        timed_readings = []
        for record in _resolve_records(payload):
            if (value := record.vb if record.v is None else record.bv + record.v) is None:
                continue
            names = record.bn, record.n
            stream, channel = names if self.names_are_channels else ("".join(names), "")
            time = record.bt + record.t
            absolute_time = time if time >= _MIN_ABSOLUTE_TIME else None
            timed_readings.append(
                (time, Reading(stream or topic, float(value), channel, absolute_time))
            )
        return [reading for _, reading in sorted(timed_readings, key=itemgetter(0))]


def _resolve_records(payload: bytes) -> list[_Record]:
    """A base field applies to its record and to those after it, until it is given again."""
    if len(payload) > _MAX_BYTES:
        raise BadMessage(f"a SenML pack may have at most {_MAX_BYTES} bytes")
    records, bases = [], dict[str, Any]()
    try:
        for fields in msgspec.json.decode(payload, type=list[dict[str, Any]]):
            if mandatory := [key for key in fields if key.endswith("_")]:  # section 4.4
                raise ValueError(f"the field {mandatory[0][:40]!r} must be understood, and is not")
            bases |= {key: fields[key] for key in ("bn", "bt", "bv", "bver") if key in fields}
            records.append(record := msgspec.convert(bases | fields, _Record))
            if record.bver > _VERSION:
                raise ValueError(f"its version is newer than {_VERSION}")
            if len(record.bn) > _MAX_NAME_LENGTH:
                raise ValueError(f"its base name has more than {_MAX_NAME_LENGTH} characters")
    except (ValueError, RecursionError) as error:
        raise BadMessage(f"not a usable SenML pack: {error}") from None
    return records
