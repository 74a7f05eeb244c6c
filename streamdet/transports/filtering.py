"""The kinds of event, and the `event_kinds` key by which any sink selects among them."""

import msgspec

from streamdet.errors import StreamdetError

DETECTION_KINDS = frozenset({"start", "label", "update", "end"})
HEALTH_KINDS = frozenset({"gap", "silent", "resumed", "degraded", "restored"})
EVENT_KINDS = DETECTION_KINDS | HEALTH_KINDS


class EventFilter(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    event_kinds: frozenset[str] | None = None
    """The values of `event` that the sink receives. None selects every event."""

    def __post_init__(self) -> None:
        kinds = self.event_kinds
        if kinds is not None and not (kinds and kinds <= EVENT_KINDS):
            raise StreamdetError(
                f"`event_kinds` must list one or more of {', '.join(sorted(EVENT_KINDS))}; "
                f"got {sorted(kinds)}"
            )
