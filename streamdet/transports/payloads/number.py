"""One number as text, as ESPHome publishes a sensor's state."""

import math

from streamdet.errors import BadMessage
from streamdet.transports.payloads.contract import Format, Reading

_MAX_LENGTH = 400
_STATE_VALUES = {"on": 1.0, "true": 1.0, "off": 0.0, "false": 0.0}
_STATE_VALUES |= dict.fromkeys(["none", "null", "unknown", "unavailable"], math.nan)


class Number(Format, frozen=True):
    def read(self, topic: str, payload: bytes) -> tuple[Reading, ...]:
        if not payload:  # An empty payload deletes a retained message.
            return ()
        return (Reading(topic, parse_number(payload[: _MAX_LENGTH + 1].decode(errors="replace"))),)


def parse_number(text: str) -> float:
    """Parse a device state: a number, a switch state (1 or 0), or an unknown state (NaN)."""
    try:
        if len(text) <= _MAX_LENGTH:
            return float(text)
    except ValueError:
        if (value := _STATE_VALUES.get(text.strip().lower())) is not None:
            return value
    raise BadMessage(f"{text[:40]!r} is not a number")
