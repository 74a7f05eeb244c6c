"""Keeps a muted stream's events from the sinks, without leaving a sink with half of a pair."""

from collections.abc import Collection, Iterable, Sequence

from streamdet.detection.events import Event

_CONDITIONS = {"start": "episode", "degraded": "degradation", "silent": "silence"}
_CHANGES = {"update": "episode", "label": "episode"}
_ENDINGS = {"end": "episode", "restored": "degradation", "resumed": "silence"}


class Muter:
    """The end of a condition that a sink knows of is delivered. So is, when a mute ends, the
    beginning of one that began during it and still lasts."""

    def __init__(self, withheld: Iterable[Event]) -> None:
        self.muted_streams: Collection[str] = ()
        self._withheld: dict[tuple[str, str, str | None], list[Event]] = {}
        self._delivered_degradations: set[tuple[str, str]] = set()
        self.has_changed = False
        for event in withheld:
            self._withheld.setdefault(_get_key(event), []).append(event)

    def list_withheld(self) -> list[Event]:
        return [event for events in self._withheld.values() for event in events]

    def is_withheld(self, event: Event) -> bool:
        """Whether no sink knows of the condition that `event` belongs to."""
        return _get_key(event) in self._withheld

    def select_events(self, events: Sequence[Event]) -> Sequence[Event]:
        """Return those to deliver."""
        if self.muted_streams or self._withheld:
            events = [event for event in events if self._admit_event(event)]
        self.record_delivery(events)
        return events

    def record_delivery(self, events: Iterable[Event]) -> None:
        """`degraded` is repeated when its reason changes, so it may not begin a condition."""
        for event in events:
            if event.event == "degraded":
                self._delivered_degradations.add((event.detector, event.stream))
            elif event.event == "restored":
                self._delivered_degradations.discard((event.detector, event.stream))

    def release_events(self) -> list[Event]:
        """Return the withheld events of the streams that are no longer muted."""
        keys = [key for key in self._withheld if key[1] not in self.muted_streams]
        self.has_changed |= bool(keys)
        self.record_delivery(events := [x for key in keys for x in self._withheld.pop(key)])
        return events

    def _admit_event(self, event: Event) -> bool:
        key, is_muted = _get_key(event), event.stream in self.muted_streams
        if event.event in _ENDINGS:
            self.has_changed |= (was_withheld := self._withheld.pop(key, None) is not None)
            return not was_withheld
        if event.event == "degraded" and key[:2] in self._delivered_degradations:
            return not is_muted
        if key in self._withheld or (is_muted and event.event in _CONDITIONS):
            opening = [] if event.event in _CONDITIONS else self._withheld[key][:1]
            self._withheld[key], self.has_changed = [*opening, event], True
            return False
        return not is_muted


def _get_key(event: Event) -> tuple[str, str, str | None]:
    return event.detector, event.stream, (_CONDITIONS | _CHANGES | _ENDINGS).get(event.event)
