"""Receives messages from a broker, and acknowledges them once they are stored."""

import asyncio
import hashlib
import re
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary
from zlib import crc32

import msgspec

from streamdet.errors import StreamdetError
from streamdet.transports.contract import ALONE, BATCH_MESSAGES, Delivery, Host, Source
from streamdet.transports.layout import make_mqtt_filter
from streamdet.transports.mqtt.acknowledgements import WINDOW, make_fingerprint
from streamdet.transports.mqtt.connection import Connection
from streamdet.transports.mqtt.packets import DUP, RETAIN, PublishPacket
from streamdet.transports.mqtt.session import Session
from streamdet.transports.mqtt.settings import SourceSettings
from streamdet.transports.mqtt.spool import Origin
from streamdet.transports.mqtt.window import WindowEstimator

QUEUE_BYTES = 2**26
_OVERHEAD = 256  # bytes of Python objects around each queued payload
_TRANSIENT_EXPIRY = 600  # seconds; the session expiry of a source without checkpoints
_BATCHING_SECONDS = 0.003  # scoring each small window by itself would delay its successor
_REDELIVERY_TIMEOUT = 0.5  # seconds of silence that end the redeliveries on a new connection
_HANDOVER_TIMEOUT, _HANDOVER_POLL_INTERVAL = 15.0, 0.02  # seconds

# The open sources, by host, port and client id. A reload opens a source before it closes the one
# that it replaces, and the two would take the broker's session from each other.
_SESSION_OWNERS: WeakValueDictionary[tuple[tuple[str, int], str], MqttSource] = (
    WeakValueDictionary()
)


def _compute_checksum(message: PublishPacket) -> int:
    return crc32(message[3] or b"", crc32(message[2]))


def _translate_filters(topic_filters: Sequence[str]) -> str:
    """A regular expression for the topics that match any of `topic_filters`."""
    patterns = (re.escape(text).replace(r"\+", "[^/]*") for text in topic_filters)
    return "|".join(x.replace(r"/\#", "(?:/.*)?").replace(r"\#", ".*") for x in patterns)


class MqttSource(Connection, Source):
    settings_type = SourceSettings
    pushes_back = False

    def open(self, host: Host = ALONE) -> None:
        self._loop = asyncio.get_running_loop()
        self._is_durable = host.identity is not None
        self._topic_filter = make_mqtt_filter(self.settings.topic)
        super().open(host)
        if self._is_durable and not self.settings.client_id:
            digest = hashlib.sha256(f"{host.identity}\0{self.address}".encode()).hexdigest()
            self._client_id = f"streamdet{digest[:14]}"  # Every broker accepts 23 characters.
        self._session_key = self.settings.get_endpoint(), self._client_id
        self._session = Session(host, self._client_id, self._send_acknowledgements)
        self._is_subscribed = self._is_stalled = False
        self._stall_timer: asyncio.TimerHandle | None = None
        self._alignment_timer: asyncio.TimerHandle | None = None
        try:
            self._acquire_session()
        except StreamdetError:
            self._task.cancel()
            raise

    def get_spool_path(self, state_path: Path) -> Path:
        key = f"{self.settings.get_endpoint()}\0{self.settings.client_id or self.address}"
        digest = hashlib.sha256(key.encode()).hexdigest()[:12]
        return state_path.with_name(f"{state_path.name}.{digest}.spool")

    def _build_origin(self) -> Origin:
        table = {key: getattr(self.settings, key) for key in ("url", "topic", "format")}
        for component in self.format, self.layout:
            table |= msgspec.to_builtins(component, enc_hook=str)
        return Origin(f"mqtt {self.address}", self._client_id, table | {"type": "mqtt"})

    def _acquire_session(self) -> bool:
        """False while another source of this process has the same client id."""
        if owner := _SESSION_OWNERS.get(self._session_key):
            return owner is self
        if self._is_durable and (state_path := self._host.state_path):
            path = self.get_spool_path(state_path)
            self._session.open_spool(path, self._topic_filter, self._build_origin())
        _SESSION_OWNERS[self._session_key] = self
        self._state_changed.set()
        return True

    async def _connect(self) -> str:
        deadline = time.monotonic() + _HANDOVER_TIMEOUT
        try:
            while not self._acquire_session():
                if time.monotonic() > deadline:
                    return "another source has the same `client_id`"
                await asyncio.sleep(_HANDOVER_POLL_INTERVAL)
        except StreamdetError as error:
            return str(error)
        return await super()._connect()

    def _get_session_request(self) -> tuple[bool, dict[str, int]]:
        if self._is_durable:
            expiry = self.settings.session_expiry
            return False, {"ReceiveMaximum": WINDOW, "SessionExpiryInterval": expiry}
        # An MQTT 3.1.1 session never expires, so one with a random client id would leak.
        is_clean = not (self._is_v5 and self._session.exists)
        return is_clean, {"ReceiveMaximum": 2**16 - 1, "SessionExpiryInterval": _TRANSIENT_EXPIRY}

    def _on_session_start(self, is_resumed: bool, properties: Any) -> None:
        assert self._socket
        session = self._session
        if session.exists and not is_resumed:
            cause = f"{self.address}: the broker has lost the session, and any messages in it"
            self._host.trouble("sessions lost", cause, 1)
        requested = self._get_session_request()[1]["SessionExpiryInterval"]
        if (expiry := getattr(properties, "SessionExpiryInterval", requested)) < requested:
            self._report_limit(f"keeps the session for {expiry} s, not the {requested} s requested")
        session.begin_connection(is_resumed)
        self._window, self._pinged_position = WindowEstimator(), 0
        self._unaligned: list[PublishPacket] = []
        self._unaligned_count = self._unaligned_bytes = 0
        self._obsolete_topics = None
        has_wildcard = bool(set(self._topic_filter) & set("+#"))
        if has_wildcard and not getattr(properties, "WildcardSubscriptionAvailable", True):
            return self._socket.abort("the broker allows no wildcard in `topic`")
        self._client.on_subscribe = self._on_subscribe
        self._client.send_subscribe(self._topic_filter)
        if previous := session.previous_filters:
            self._client.unsubscribe(previous)  # Second, so that a topic in both has no gap.
            current, obsolete = map(_translate_filters, ([self._topic_filter], previous))
            self._obsolete_topics = re.compile(f"(?!(?:{current})\\Z)(?:{obsolete})", re.DOTALL)
        self._apply_backpressure()

    def _on_session_end(self) -> None:
        for timer in self._stall_timer, self._alignment_timer:
            if timer:
                timer.cancel()
        self._stall_timer = self._alignment_timer = None
        self._is_stalled = False

    def _on_subscribe(self, client: Any, data: Any, mid: int, reasons: Any, *_: Any) -> None:
        assert self._socket
        if reasons[0].is_failure:
            return self._socket.abort(f"the broker refuses the subscription ({reasons[0]})")
        if reasons[0].value == 0:
            self._report_limit("grants only QoS 0, and redelivers nothing")
        self._is_subscribed = True
        self._clear_fault()
        self._state_changed.set()

    def _receive(self, messages: list[PublishPacket]) -> None:
        tracker = self._session.tracker
        for index, message in enumerate(messages):
            if not tracker.unaligned_count:
                return self._accept(messages[index:] if index else messages)
            self._buffer_redelivery(message)
        if self._alignment_timer:
            self._alignment_timer.cancel()
        if self._unaligned:
            self._restart_alignment_timer()

    def _buffer_redelivery(self, message: PublishPacket) -> None:
        """Collect a connection's leading DUP messages until the repeats among them are known."""
        tracker, (flags, packet_id, topic, payload) = self._session.tracker, message
        if not packet_id and not self._unaligned:
            return self._accept([message])
        self._unaligned.append(message)
        self._unaligned_count += bool(packet_id)
        self._unaligned_bytes += len(payload or b"") + len(topic) + _OVERHEAD
        fingerprint = make_fingerprint(packet_id, _compute_checksum(message))
        if len(self._unaligned) == 1 and tracker.has_kept_packet_id(fingerprint):
            tracker.end_alignment()
        is_new = packet_id and not flags & DUP
        if is_new or self._unaligned_count >= tracker.unaligned_count:
            self._accept_unaligned(is_complete=True)
        elif self._unaligned_bytes > QUEUE_BYTES:
            self._accept_unaligned(is_complete=False)

    def _restart_alignment_timer(self) -> None:
        self._alignment_timer = self._loop.call_later(
            _REDELIVERY_TIMEOUT, self._on_alignment_timeout
        )

    def _on_alignment_timeout(self) -> None:
        assert self._socket
        idle_time = time.monotonic() - self._socket.last_read_time
        if not self._socket.is_reading or idle_time < _REDELIVERY_TIMEOUT / 2:
            self._restart_alignment_timer()  # A message is incomplete or unread.
        elif self._unaligned:
            self._accept_unaligned(is_complete=True)

    def _accept_unaligned(self, is_complete: bool) -> None:
        messages, self._unaligned = self._unaligned, []
        self._unaligned_count = self._unaligned_bytes = 0
        if self._alignment_timer:
            self._alignment_timer.cancel()
        if self._session.tracker.unaligned_count:
            resent = [make_fingerprint(m[1], _compute_checksum(m)) for m in messages if m[0] & DUP]
            self._session.tracker.align(resent, is_complete)
        self._accept(messages)

    def _accept(self, messages: list[PublishPacket]) -> None:
        tracker, obsolete_topics, size = self._session.tracker, self._obsolete_topics, _OVERHEAD
        batch: list[Delivery] = []
        for flags, packet_id, topic, payload in messages:
            if packet_id:
                checksum = crc32(payload or b"", crc32(topic))  # `_compute_checksum`, inlined
                if not tracker.register(packet_id, checksum, flags & DUP):
                    continue
            if flags & RETAIN:  # A retained message is stale, and repeats at each subscription.
                continue
            if payload is None:
                self._reject(topic, f"the payload exceeds {self._host.max_bytes} bytes")
                continue
            try:
                name = topic.decode()
            except UnicodeDecodeError:
                self._reject(topic, "the topic is not UTF-8")
                continue
            if obsolete_topics and obsolete_topics.fullmatch(name):
                self._reject(topic, "it was queued for an earlier `topic`", "ignored messages")
                continue
            batch.append((name, payload))
            size += len(payload) + len(topic) + _OVERHEAD
            if len(batch) == BATCH_MESSAGES:
                self._session.append(batch, size)
                batch, size = [], _OVERHEAD
        self._session.append(batch, size)
        if self._is_durable:
            self._window.record_arrival(tracker.pending_count, self._loop.time())
        else:
            tracker.covered = tracker.arrived
        self._send_acknowledgements()
        self._state_changed.set()
        self._apply_backpressure()

    def _reject(self, topic: bytes, cause: str, kind: str = "bad messages") -> None:
        name = topic[:200].decode(errors="replace")
        self._host.trouble(kind, f"topic {name!r}: {cause}", 1)

    def _apply_backpressure(self) -> None:
        if self._socket and self._is_online:
            self._socket.set_reading(self._is_running and self._session.queued_bytes < QUEUE_BYTES)

    def _send_acknowledgements(self) -> None:
        if not (self._socket and self._is_online):
            return
        tracker = self._session.tracker
        pending_count = tracker.pending_count
        if pubacks := tracker.pop_pubacks():
            self._window.record_acknowledgement(
                pending_count, tracker.pending_count, self._loop.time()
            )
            if self._is_durable or tracker.acknowledged - self._pinged_position > BATCH_MESSAGES:
                self._confirm_acknowledgements(pubacks)
            else:
                self._socket.write(pubacks)
        self._check_window()

    def _confirm_acknowledgements(self, pubacks: bytes | bytearray = b"") -> None:
        # A broker reads in order, so its PINGRESP shows that it has read the acknowledgements.
        self._pinged_position = self._session.tracker.acknowledged
        self._send_ping(partial(self._session.confirm, self._pinged_position), pubacks)

    def _send_keepalive(self) -> None:
        self._confirm_acknowledgements()

    def _check_window(self) -> None:
        now, timer = self._loop.time(), self._stall_timer
        stall_time = self._window.get_stall_time(self._session.tracker.pending_count, now)
        self._is_stalled = stall_time is not None and stall_time <= now
        if self._is_stalled:
            self._session.request_spooling()
        elif stall_time is not None and not (timer and timer.when() <= stall_time):
            if timer:
                timer.cancel()
            self._stall_timer = self._loop.call_at(stall_time, self._on_stall_timer)

    def _on_stall_timer(self) -> None:
        self._stall_timer = None
        self._check_window()

    async def listening(self) -> None:
        # The SUBACK may follow more queued messages than QUEUE_BYTES allows.
        session = self._session
        await self._wait_until(lambda: self._is_subscribed or session.queued_bytes >= QUEUE_BYTES)

    async def wait(self) -> None:
        await self._wait_until(lambda: self._session.queue)
        if self._is_online and self._window.is_window_known(self._loop.time()):
            await asyncio.sleep(_BATCHING_SECONDS)

    def drain(self) -> list[Delivery]:
        deliveries = self._session.drain()
        self._apply_backpressure()
        return deliveries

    def receipt(self) -> bytes | None:
        return self._session.make_receipt() if self._is_durable else None

    def acknowledge(self, receipt: bytes) -> None:
        self._session.cover(receipt)
        self._send_acknowledgements()

    def pressed(self) -> bool:
        is_filling = self._is_online and self._session.tracker.pending_count >= WINDOW // 2
        return self._is_durable and self._session.needs_checkpoint(is_filling, self._is_stalled)

    def stop(self) -> None:
        self._is_running = False
        self._apply_backpressure()

    def _on_final_data(self, data: bytes) -> None:
        for confirm in self._pop_ping_callbacks(self._parser.parse(data)[1]):
            confirm()

    def close(self) -> None:
        self._disconnect(end_session=not self._is_durable)
        self._on_session_end()
        self._session.close()
        if _SESSION_OWNERS.get(self._session_key) is self:
            del _SESSION_OWNERS[self._session_key]
