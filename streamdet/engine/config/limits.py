"""The [limits] table: size limits and timeouts. See docs/operation.md."""

from typing import Annotated

import msgspec

from streamdet.transports.payloads import MAX_PAYLOAD

Seconds = Annotated[float, msgspec.Meta(gt=0)]
_Count = Annotated[int, msgspec.Meta(ge=1)]


class Limits(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    message_bytes: Annotated[int, msgspec.Meta(ge=64, le=2**28)] = MAX_PAYLOAD
    streams: _Count = 500_000
    state_bytes: _Count = 2**32
    waiting_events: _Count = 10_000_000
    reorder_seconds: Seconds = 1.0
    silent_seconds: Seconds | None = None
    expire_seconds: Seconds = 7 * 86_400.0
    shed_seconds: Seconds = 5.0
