"""Keeps Home Assistant's sensors correct across restarts of the engine and of the broker.

At its first connection it asks the broker which sensors exist, and the engine which episodes are
open. At every connection it publishes them all, since the broker may have lost them.
"""

import asyncio
import hashlib
from collections import deque
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from streamdet.errors import StreamdetError
from streamdet.transports.contract import ALONE, Host
from streamdet.transports.homeassistant.discovery import Retained, SensorRegistry
from streamdet.transports.mqtt.packets import RETAIN, PublishPacket
from streamdet.transports.mqtt.settings import SinkSettings
from streamdet.transports.mqtt.sink import MqttSink

if TYPE_CHECKING:
    from streamdet.transports.mqtt.client import SingleConnectionClient

_POLL_INTERVAL = 0.5  # seconds between checks of the detector names and the streams' conditions
_INDEX_PAGE_SIZE = 8  # topics in one SUBSCRIBE, which brokers may limit


class HomeAssistantSettings(SinkSettings):
    topic: str = "streamdet"
    discovery_prefix: Annotated[str, msgspec.Meta(pattern=r"^[^+#\x00]+\Z")] = "homeassistant"
    stream_sensors: Annotated[int, msgspec.Meta(ge=0)] = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.format != "json":
            raise StreamdetError("Home Assistant reads only JSON, so leave `format` out")
        if "{stream}" in self.topic:
            raise StreamdetError("`topic` is the root of all the sensors, and takes no {stream}")


class HomeAssistantSink(MqttSink):
    settings_type = HomeAssistantSettings
    _retains = True

    def open(self, host: Host = ALONE) -> None:
        super().open(host)
        settings = self.settings
        # With a fixed client id a new connection replaces the old, whose will cannot come late.
        digest = hashlib.sha256(settings.topic.encode()).hexdigest()
        self._client_id = settings.client_id or f"streamdet{digest[:14]}"
        prefix, max_streams = settings.discovery_prefix, settings.stream_sensors
        self._sensors = SensorRegistry(settings.topic, prefix, max_streams)
        self._is_restored, self._queued_count = False, 0
        self._event_ends: deque[int] = deque()  # `_queued_count` after each unconfirmed event
        self._refused: Retained = {}
        self._poll_task = asyncio.create_task(self._poll_detectors())

    def _configure_client(self, client: SingleConnectionClient) -> None:
        topic = self._sensors.availability_topic
        client.will_set(topic, "offline", self._qos, self._is_retain_available)

    def _on_session_start(self, is_resumed: bool, properties: Any) -> None:
        super()._on_session_start(is_resumed, properties)
        if self._is_restored:
            return self._publish_all()
        self._fetched: Retained = {}
        self._client.on_subscribe = self._on_subscribe
        if getattr(properties, "WildcardSubscriptionAvailable", True):
            self._fetch_retained([self._sensors.states_filter], 0)
        else:
            self._fetch_index(0)

    def _fetch_retained(self, topic_filters: list[str], requested_count: int) -> None:
        self._client.subscribe([(topic_filter, 0) for topic_filter in topic_filters])
        self._on_fetched = partial(self._continue_fetching, topic_filters, requested_count)

    def _continue_fetching(self, topic_filters: list[str], requested_count: int) -> None:
        self._client.unsubscribe(topic_filters)
        self._fetch_index(requested_count)

    def _fetch_index(self, requested_count: int) -> None:
        """Fetch index pages until an entry that was requested by its exact topic is absent."""
        number = max(requested_count - _INDEX_PAGE_SIZE, 0)
        while self._sensors.get_index_topic(number) in self._fetched:
            number += 1
        if number < requested_count:
            return self._restore_sensors()
        page = range(number, number + _INDEX_PAGE_SIZE)
        self._fetch_retained([self._sensors.get_index_topic(n) for n in page], page.stop)

    def _on_subscribe(self, client: Any, data: Any, mid: int, reasons: Any, *_: Any) -> None:
        if reasons[0].is_failure:
            cause = f"the broker refuses the subscription to retained states ({reasons[0]})"
            self._host.trouble("connection faults", f"{self.address}: {cause}", 1)
        self._send_ping(self._on_fetched)  # The PINGRESP follows the retained messages.

    def _receive(self, messages: list[PublishPacket]) -> None:
        for flags, _, topic, payload in messages:
            if flags & RETAIN and payload:
                self._fetched[topic.decode(errors="replace")] = payload

    def _restore_sensors(self) -> None:
        changes = self._sensors.restore(self._fetched)
        changes |= self._sensors.sync_detectors(self._host.detectors())
        for event in *self._host.episodes(), *self._host.degradations():
            changes |= self._sensors.apply_event(event)
        self._enqueue(changes | self._sensors.sync_streams(self._host.stream_conditions))
        self._is_restored, self._fetched = True, {}
        self._publish_all()
        self._state_changed.set()

    def _publish_all(self) -> None:
        # Repeated reconnections must not grow the queue, or resend a refused message.
        pending = self._refused | dict(self._payloads)
        messages = self._sensors.encode_all() | {self._sensors.availability_topic: b"online"}
        self._enqueue({topic: x for topic, x in messages.items() if pending.get(topic) != x})

    def _report_refusal(self, topic: str, payload: bytes, description: str) -> None:
        self._refused[topic] = payload
        super()._report_refusal(topic, payload, description)

    def _enqueue(self, changes: Retained) -> None:
        self._payloads.extend(changes.items())
        self._queued_count += len(changes)
        self._advance()

    async def _poll_detectors(self) -> None:
        while True:
            await asyncio.sleep(_POLL_INTERVAL)
            if self._is_restored:
                self._enqueue(self._sensors.sync_detectors(self._host.detectors()))
                if self._is_online and self._has_capacity():  # An outage must not grow the queue.
                    self._enqueue(self._sensors.sync_streams(self._host.stream_conditions))

    async def deliver(self, event: Any) -> None:
        await self._wait_until(lambda: self._is_restored and self._has_capacity())
        self._enqueue(self._sensors.sync_detectors(self._host.detectors()))
        self._enqueue(self._sensors.apply_event(event))
        self._event_ends.append(self._queued_count)
        self._drop_confirmed()
        has_sensor = self._sensors.has_sensor(event.detector, event.stream)
        if event.event == "start" and (limit := self.settings.stream_sensors) and not has_sensor:
            cause = f"{event.detector} has reached `stream_sensors` = {limit}"
            self._host.trouble("episodes without a sensor", f"{self.address}: {cause}", 1)

    async def send(self, payload: bytes) -> None:
        raise StreamdetError("a Home Assistant sink takes only events")

    def _drop_confirmed(self) -> None:
        while self._event_ends and self._event_ends[0] <= self._queued_count - len(self._payloads):
            self._event_ends.popleft()

    def unconfirmed(self) -> int:
        self._drop_confirmed()
        return len(self._event_ends)

    async def close(self, timeout: float | None) -> bool:
        self._poll_task.cancel()
        if self._is_online or self._payloads:  # DISCONNECT cancels the will.
            self._enqueue({self._sensors.availability_topic: b"offline"})
        return await super().close(timeout)
