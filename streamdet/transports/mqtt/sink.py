"""Publishes in order, and retransmits each message that the broker has not accepted.

A message that the broker will never accept is reported as a refusal, and the next is sent. Any
other failure may be the broker's, so the message is held and retried.

MQTT 3.1.1 gives no reasons: a broker closes the connection for a size limit as for a missing
permission. So after a connection has ended on one message, the sink sends UNSUBSCRIBE packets,
which change nothing: a minimal one, one with the message's topic, and one of the message's size.
"""

import asyncio
import itertools
import time
from collections import deque
from contextlib import suppress
from enum import IntEnum
from functools import partial
from typing import Any
from urllib.parse import quote

from streamdet.transports.backoff import generate_retry_delays
from streamdet.transports.contract import ALONE, Host, Sink
from streamdet.transports.mqtt.connection import MAX_RETRY_SECONDS, TIMED_OUT, Connection
from streamdet.transports.mqtt.packets import PUBACK, compute_publish_size, get_body
from streamdet.transports.mqtt.settings import SinkSettings

_MAX_IN_FLIGHT = 1000
_V3_IN_FLIGHT = 20  # for an MQTT 3.1.1 broker, which cannot state its limit
_MAX_PACKET_SIZE, _MAX_TOPIC_SIZE = 2**28, 2**16 - 1  # bytes, by the specification
_REQUIRED_PROBE_FAILURES = 2
_PROBED_LIMIT_LIFETIME = 60.0  # seconds

# Reason codes: MQTT 5.0, section 2.4.
_FIRST_FAILURE, _INVALID_TOPIC, _TOO_LARGE = 0x80, 0x90, 0x95
_RETAIN_NOT_SUPPORTED, _QOS_NOT_SUPPORTED = 0x9A, 0x9B
_PERMANENT_REASONS = {
    _INVALID_TOPIC: "topic name invalid",
    _TOO_LARGE: "packet too large",
    0x99: "payload format invalid",
}
_TEMPORARY_REASONS = {0x87: "not authorized", 0x97: "quota exceeded"}


class _Probe(IntEnum):
    """The value is the reason code that a failure of the probe implies."""

    MINIMAL = 0
    TOPIC = _INVALID_TOPIC
    SIZE = _TOO_LARGE


def _make_padding_filters(size: int) -> list[str]:
    """Topic filters that take `size` bytes of a packet, with their 2-byte lengths."""
    count = -(-size // (_MAX_TOPIC_SIZE + 2)) if size > 2 else 0
    return ["x" * ((size + index) // count - 2) for index in range(count)]


class MqttSink(Connection, Sink):
    settings_type = SinkSettings
    pushes_back = False
    is_cancellable = True
    _retains = False

    def open(self, host: Host = ALONE) -> None:
        super().open(host)
        self._payloads: deque[tuple[str, bytes]] = deque()  # oldest unacknowledged first
        self._in_flight: deque[int] = deque()  # the packet ids of those sent on this connection
        self._reason_codes: dict[int, int] = {}  # by packet id
        self._unsent_ids = itertools.count(-1, -1)  # for messages that are refused locally
        self._qos, self._is_retain_available = 1, True
        self._serial_count = 0  # how many of the oldest are sent one at a time
        self._is_blocked = False  # the oldest has failed, and is being retried
        self._retry_timer: asyncio.TimerHandle | None = None
        self._message_retry_delays = generate_retry_delays(MAX_RETRY_SECONDS)
        self._probe: _Probe | None = None
        self._probe_failure_count = 0
        self._probed_limit, self._probed_limit_expiry = _MAX_PACKET_SIZE, 0.0

    def _on_refusal(self, reason_code: int) -> None:
        # The will of the next CONNECT must not use the feature.
        if reason_code == _QOS_NOT_SUPPORTED:
            self._qos = 0
        elif reason_code == _RETAIN_NOT_SUPPORTED:
            self._is_retain_available = False

    def _on_session_start(self, is_resumed: bool, properties: Any) -> None:
        default = _MAX_IN_FLIGHT if self._is_v5 else _V3_IN_FLIGHT
        self._window = min(getattr(properties, "ReceiveMaximum", default), _MAX_IN_FLIGHT)
        self._max_packet_size = getattr(properties, "MaximumPacketSize", _MAX_PACKET_SIZE)
        self._qos = min(getattr(properties, "MaximumQoS", 1), 1)
        self._is_retain_available = bool(getattr(properties, "RetainAvailable", True))
        if self._qos:
            self._client.on_publish = self._on_puback
        else:
            self._report_limit("allows only QoS 0, and keeps nothing for absent subscribers")
        if self._retains and not self._is_retain_available:
            self._report_limit("keeps no retained messages")
        self.connected = not self._is_blocked
        if self._probe is not None:
            self._send_probe(_Probe.MINIMAL)
        elif self.connected:
            self._clear_fault()

    def _on_session_end(self) -> None:
        assert self._socket
        is_timeout = self._socket.close_reason.result() == TIMED_OUT
        if self._probe is not None:
            self._on_probe_failure(_Probe.MINIMAL if is_timeout else self._probe)
        elif self._in_flight:
            self._serial_count = max(self._serial_count, len(self._in_flight))
            self._is_blocked = True
            if len(self._in_flight) == 1 and self._disconnect_code in _PERMANENT_REASONS:
                self._complete_oldest(self._disconnect_code)
                self._reset_backoff()
            elif len(self._in_flight) == 1 and not is_timeout:
                self._probe = _Probe.MINIMAL
        self._in_flight.clear()
        self._reason_codes.clear()

    def _send_probe(self, probe: _Probe | None) -> None:
        self._probe = probe
        if probe is None:
            self._probe_failure_count = 0
            return
        topic, payload = self._payloads[0]
        filters = ["streamdet" if probe is _Probe.MINIMAL else topic]
        if probe is _Probe.SIZE:
            filters += _make_padding_filters(len(payload))
        self._client.unsubscribe(filters)
        self._send_ping(partial(self._send_probe, next((x for x in _Probe if x > probe), None)))

    def _on_probe_failure(self, probe: _Probe) -> None:
        if probe is _Probe.MINIMAL:  # This shows nothing about the message.
            return self._send_probe(None)
        self._reset_backoff()
        self._probe_failure_count += 1
        if self._probe_failure_count == _REQUIRED_PROBE_FAILURES:
            if probe is _Probe.SIZE:
                self._probed_limit = self._compute_size(*self._payloads[0]) - 1
                self._probed_limit_expiry = time.monotonic() + _PROBED_LIMIT_LIFETIME
            self._send_probe(None)
            self._complete_oldest(probe)

    def _handle_packet(self, packet: bytes) -> None:
        if packet[0] == PUBACK:
            body = get_body(packet)
            self._puback_code = int.from_bytes(body[2:3])
            # paho rejects codes that the specification does not list here, and brokers send them.
            packet = bytes([PUBACK, 2]) + body[:2]
        super()._handle_packet(packet)

    def _on_puback(self, client: Any, data: Any, packet_id: int, reason: Any, *_: Any) -> None:
        self._reason_codes[packet_id] = self._puback_code

    def _on_data(self, data: bytes) -> None:
        super()._on_data(data)
        self._advance()

    def _advance(self) -> None:
        in_flight, reason_codes = self._in_flight, self._reason_codes
        unconfirmed_ids: list[int] = []
        while self._socket and self._is_online and self._probe is None and not self._retry_timer:
            window = min(1 if self._serial_count else self._window, len(self._payloads))
            if in_flight and (code := reason_codes.get(in_flight[0])) is not None:
                if code >= _FIRST_FAILURE and code not in _PERMANENT_REASONS:
                    if len(reason_codes) >= len(in_flight):  # so Receive Maximum holds at the retry
                        self._schedule_retry(code)
                    break
                del reason_codes[in_flight.popleft()]
                self._complete_oldest(code)
            elif len(in_flight) < window and not self._socket.close_reason.done():
                in_flight.append(packet_id := self._publish(*self._payloads[len(in_flight)]))
                if not self._qos and packet_id > 0:
                    unconfirmed_ids.append(packet_id)
            else:
                break
        if unconfirmed_ids:  # QoS 0 has no PUBACK, but a PINGRESP shows that they were read.
            self._send_ping(partial(reason_codes.update, dict.fromkeys(unconfirmed_ids, 0)))

    def _compute_size(self, topic: str, payload: bytes) -> int:
        return compute_publish_size(topic, payload, self._qos, self._is_v5)

    def _publish(self, topic: str, payload: bytes) -> int:
        size = self._compute_size(topic, payload)
        exceeds_probed = size > self._probed_limit and time.monotonic() < self._probed_limit_expiry
        is_too_large = size > self._max_packet_size or exceeds_probed
        if is_too_large or not 0 < len(topic.encode()) <= _MAX_TOPIC_SIZE:
            packet_id = next(self._unsent_ids)
            self._reason_codes[packet_id] = _TOO_LARGE if is_too_large else _INVALID_TOPIC
            return packet_id
        retain = self._retains and self._is_retain_available
        return self._client.publish(topic, payload, self._qos, retain).mid

    def _complete_oldest(self, reason_code: int) -> None:
        topic, payload = self._payloads.popleft()
        if reason := _PERMANENT_REASONS.get(reason_code):
            size = self._compute_size(topic, payload)
            self._report_refusal(topic, payload, f"a packet of {size} bytes ({reason})")
        self._serial_count = max(self._serial_count - 1, 0)
        if self._is_blocked:
            self._is_blocked, self.connected = False, self._is_online
            self._message_retry_delays = generate_retry_delays(MAX_RETRY_SECONDS)
            if self._is_online:
                self._clear_fault()
        self._state_changed.set()

    def _report_refusal(self, topic: str, payload: bytes, description: str) -> None:
        self._host.report_refusal(payload, f"{self.address}: the broker refuses {description}")

    def _schedule_retry(self, reason_code: int) -> None:
        """Later messages are sent again too, even if accepted, so that the last is the newest."""
        reason = _TEMPORARY_REASONS.get(reason_code, f"reason code {reason_code:#x}")
        cause = f"{self.address}: the broker does not accept a message ({reason}); trying again"
        self._host.trouble("failed writes", cause, 1)
        self._serial_count = max(self._serial_count, len(self._in_flight))
        self._in_flight.clear()
        self._reason_codes.clear()
        self._is_blocked, self.connected = True, False
        delay = next(self._message_retry_delays)
        self._retry_timer = asyncio.get_running_loop().call_later(delay, self._retry)

    def _retry(self) -> None:
        self._retry_timer = None
        self._advance()

    async def deliver(self, event: Any) -> None:
        # Escaped, a name is one level, with no wildcard and no leading $.
        topic = self.settings.topic.replace("{stream}", quote(event.stream, safe=""))
        await self._send(topic, self.format.encode(event))

    async def send(self, payload: bytes) -> None:
        await self._send(self.settings.topic, payload)

    def _has_capacity(self) -> bool:
        return self._is_online and len(self._payloads) < self._window

    async def _send(self, topic: str, payload: bytes) -> None:
        await self._wait_until(self._has_capacity)
        self._payloads.append((topic, payload))
        self._advance()

    def unconfirmed(self) -> int:
        return len(self._payloads)

    async def close(self, timeout: float | None) -> bool:
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wait_until(lambda: not self._payloads), timeout)
        finally:
            if self._retry_timer:
                self._retry_timer.cancel()
            if self._payloads and self._socket:
                self._socket.abort("closed")  # A stalled broker would not respond to DISCONNECT.
            self._disconnect(end_session=False)
        return not self._payloads
