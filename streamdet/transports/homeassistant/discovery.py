"""The retained messages that show detectors and streams as Home Assistant's binary sensors.

Names come from senders. They go into topics only as slugs, and never into a template.

Some brokers return no retained messages for a wildcard. So each sensor is also named in an index,
a run of retained topics numbered from 0, which can be read one by one.
"""

import hashlib
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal

import msgspec

from streamdet.transports.filtering import DETECTION_KINDS

type Retained = dict[str, bytes]
"""Payloads by topic, in the order to publish them. An empty one removes its topic."""

_STATE_KINDS = DETECTION_KINDS | {"degraded", "restored"}
_MAX_SLUG_LENGTH = 40  # characters


class _State(msgspec.Struct, omit_defaults=True):
    """A sensor's state and attributes: a stream's if it names one, and otherwise a detector's."""

    state: Literal["ON", "OFF", "None"]
    """Home Assistant shows "None" as unknown."""
    detector: str
    stream: str | None = None
    episodes: int | None = None
    label: str | None = None
    onset: int | None = None
    time: float | None = None
    severity: float | None = None
    summary: str | None = None
    degraded: str | None = None
    degraded_streams: int = 0
    condition: str | None = None
    availability: Literal["online", "offline"] | None = None


class _IndexEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    detector: str
    stream: str | None = None


def slugify(name: str) -> str:
    """Map `name` to a unique id of letters, digits, _ and -, as MQTT discovery requires."""
    sanitised = re.sub(r"[^A-Za-z0-9_-]|(?<=-)-", "_", name)[:_MAX_SLUG_LENGTH]
    if name and sanitised == name:
        return name
    return f"{sanitised}--{hashlib.sha256(name.encode()).hexdigest()[:12]}"


class SensorRegistry:
    """Sensor states. Mutating methods return the messages to publish, and do no I/O."""

    def __init__(self, topic: str, prefix: str, max_streams: int) -> None:
        self._topic, self._prefix, self._max_streams = topic, prefix, max_streams
        self.availability_topic, self.states_filter = f"{topic}/status", f"{topic}/sensors/#"
        self._episodes: dict[str, dict[str, _State]] = {}  # open episodes by detector
        self._degradations: dict[str, dict[str, str]] = {}  # each stream's reason, by detector
        # By detector, the condition of each stream that has a sensor.
        self._streams: dict[str, dict[str, str | None]] = {}
        self._index: list[_IndexEntry | None] = []  # as on the broker; None if it is unreadable

    def get_index_topic(self, number: int) -> str:
        return f"{self._topic}/sensors/~{number}"  # No slug has a tilde.

    def restore(self, retained: Retained) -> Retained:
        """Restore sensors from the broker's retained messages. All start in the OFF state."""
        changes: Retained = {}
        self._index = list(self._read_index(retained))
        states = sorted(self._decode_states(retained), key=lambda state: state.state == "OFF")
        entries = [_IndexEntry(state.detector, state.stream) for state in states]
        for old in dict.fromkeys([*entries, *filter(None, self._index)]):
            self._add_detector(old.detector)
            if old.stream is not None and not self._add_stream(old.detector, old.stream):
                changes[self._get_config_topic(old.detector, old.stream)] = b""  # over the limit
                changes[self._get_state_topic(old.detector, old.stream)] = b""
        return changes | self._rebuild_index(entries)

    def sync_detectors(self, detectors: Sequence[str]) -> Retained:
        """Add sensors for new detectors, and delete those of removed detectors."""
        changes: Retained = {}
        for name in self._episodes.keys() - set(detectors):
            changes |= dict.fromkeys(reversed(self._encode_detector(name)), b"")
            del self._episodes[name], self._degradations[name], self._streams[name]
        if changes:
            changes |= self._rebuild_index([])
        for name in detectors:
            if name not in self._episodes:
                self._add_detector(name)
                changes |= self._append_to_index(_IndexEntry(name)) | self._encode_detector(name)
        return changes

    def sync_streams(
        self, find_conditions: Callable[[str, Collection[str], int], Mapping[str, str | None]]
    ) -> Retained:
        """Add sensors for new streams, and update the others. See `Host.stream_conditions`."""
        changes: Retained = {}
        for detector, known in self._streams.items():
            for stream, condition in find_conditions(detector, known, self._max_streams).items():
                if stream not in known or known[stream] != condition:
                    changes |= self._publish_stream(detector, stream)
                    known[stream] = condition
                    changes |= self._encode_state(detector, stream)
        return changes

    def apply_event(self, event: Any) -> Retained:
        name, stream = event.detector, event.stream
        if event.event not in _STATE_KINDS or name not in self._episodes:
            return {}
        episodes, degradations = self._episodes[name], self._degradations[name]
        if event.event == "degraded":
            degradations[stream] = event.reason
        elif event.event == "restored":
            degradations.pop(stream, None)
        elif event.event == "end":
            episodes.pop(stream, None)
        else:
            first = episodes.get(stream, event) if event.event == "update" else event
            details = event.label, first.onset, event.time, event.severity, event.summary
            episodes[stream] = _State("ON", name, stream, None, *details)
        return self._publish_stream(name, stream) | self._encode_state(name, None)

    def has_sensor(self, detector: str, stream: str) -> bool:
        return stream in self._streams.get(detector, ())

    def encode_all(self) -> Retained:
        sensors = {
            topic: x for name in self._episodes for topic, x in self._encode_detector(name).items()
        }
        return self._encode_index(range(len(self._index))) | sensors

    def _read_index(self, retained: Retained) -> Iterator[_IndexEntry | None]:
        for number in itertools.count():
            if (payload := retained.get(self.get_index_topic(number))) is None:
                return
            try:
                yield msgspec.json.decode(payload, type=_IndexEntry)
            except ValueError, msgspec.DecodeError:
                yield None

    def _encode_index(self, numbers: Iterable[int]) -> Retained:
        return {self.get_index_topic(n): msgspec.json.encode(self._index[n]) for n in numbers}

    def _append_to_index(self, entry: _IndexEntry) -> Retained:
        self._index.append(entry)
        return self._encode_index([len(self._index) - 1])

    def _rebuild_index(self, additions: Sequence[_IndexEntry]) -> Retained:
        """Entries only move down, so an interrupted update leaves every sensor listed."""
        old = self._index
        self._index = [
            entry
            for entry in dict.fromkeys([*filter(None, old), *additions])
            if entry.detector in self._streams
            and (entry.stream is None or self.has_sensor(entry.detector, entry.stream))
        ]
        changed = (n for n, entry in enumerate(self._index) if old[n : n + 1] != [entry])
        surplus = map(self.get_index_topic, reversed(range(len(self._index), len(old))))
        return self._encode_index(changed) | dict.fromkeys(surplus, b"")

    def _decode_states(self, retained: Retained) -> Iterator[_State]:
        for topic, payload in retained.items():
            with suppress(ValueError):
                state = msgspec.json.decode(payload, type=_State)
                if topic == self._get_state_topic(state.detector, state.stream):
                    yield state

    def _add_detector(self, detector: str) -> None:
        self._episodes.setdefault(detector, {})
        self._degradations.setdefault(detector, {})
        self._streams.setdefault(detector, {})

    def _publish_stream(self, detector: str, stream: str) -> Retained:
        if self.has_sensor(detector, stream):
            return self._encode_state(detector, stream)
        if not self._add_stream(detector, stream):
            return {}
        entry = self._append_to_index(_IndexEntry(detector, stream))
        return entry | self._encode_state(detector, stream) | self._encode_config(detector, stream)

    def _add_stream(self, detector: str, stream: str) -> bool:
        """Register a sensor for `stream`. False if `detector` has reached `max_streams`."""
        if has_capacity := len(self._streams[detector]) < self._max_streams:
            self._streams[detector].setdefault(stream)
        return has_capacity

    def _encode_detector(self, detector: str) -> Retained:
        retained: Retained = {}
        for stream in None, *self._streams[detector]:
            retained |= self._encode_state(detector, stream) | self._encode_config(detector, stream)
        return retained

    def _encode_state(self, detector: str, stream: str | None) -> Retained:
        episodes, topic = self._episodes[detector], self._get_state_topic(detector, stream)
        degradations = self._degradations[detector]
        if stream is None:
            state = _State("ON" if episodes else "OFF", detector, episodes=len(episodes))
            state.degraded_streams = len(degradations)
        else:
            reason, condition = degradations.get(stream), self._streams[detector].get(stream)
            idle_state = _State("None" if reason or condition else "OFF", detector, stream)
            state = episodes.get(stream) or idle_state
            state.degraded, state.condition = reason, condition
            state.availability = "offline" if reason or condition == "silent" else "online"
        return {topic: msgspec.json.encode(state)}

    def _encode_config(self, detector: str, stream: str | None) -> Retained:
        topic = self._get_state_topic(detector, stream)
        device_id = slugify(self._get_state_topic(detector, None))
        availability = [{"topic": self.availability_topic}]
        if stream is not None:
            availability.append({"topic": topic, "value_template": "{{ value_json.availability }}"})
        config = {
            "name": None if stream is None else stream or "unnamed",  # None takes the device's
            "unique_id": slugify(topic),
            "device": {"identifiers": [device_id], "name": detector},
            "origin": {"name": "streamdet"},
            "device_class": "problem",
            "state_topic": topic,
            "value_template": "{{ value_json.state }}",
            "json_attributes_topic": topic,
            "availability": availability,
            "availability_mode": "all",
            "qos": 1,
        }
        return {self._get_config_topic(detector, stream): msgspec.json.encode(config)}

    def _get_state_topic(self, detector: str, stream: str | None) -> str:
        names = [detector] if stream is None else [detector, stream]
        return self.states_filter.removesuffix("#") + "/".join(map(slugify, names))

    def _get_config_topic(self, detector: str, stream: str | None) -> str:
        object_id = slugify(self._get_state_topic(detector, stream))
        return f"{self._prefix}/binary_sensor/{object_id}/config"
