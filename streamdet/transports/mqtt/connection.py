"""The base of MQTT sources and sinks: version negotiation, keep-alive and reconnection."""

import asyncio
import logging
import os
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from streamdet.transports.backoff import generate_retry_delays
from streamdet.transports.contract import ALONE, Host, Transport
from streamdet.transports.mqtt.buffered_socket import BufferedSocket, open_socket
from streamdet.transports.mqtt.packets import (
    CONNACK,
    DISCONNECT,
    PINGREQ,
    PINGRESP,
    PacketParser,
    PublishPacket,
    get_body,
    refuses_version,
)
from streamdet.transports.mqtt.settings import Credentials, MqttSettings

if TYPE_CHECKING:
    from streamdet.transports.mqtt.client import SingleConnectionClient

log = logging.getLogger(__name__)

MAX_RETRY_SECONDS = 5.0
_STABLE_SECONDS = 1.0  # a connection that breaks sooner does not reset the backoff
_FIRST_CONNACK_TIMEOUT = 5.0  # seconds; it doubles while neither protocol version is answered
_POLL_INTERVAL = 0.25  # seconds
_MAX_CONNACK_TIMEOUT = 2**17  # seconds; exceeds 1.5 times the maximum `keepalive`
_V5_REFUSED = "the broker refuses MQTT 5"
TIMED_OUT = "the broker's response timed out"


def _make_client_id() -> str:
    return f"streamdet{os.urandom(7).hex()}"


class Connection(Transport):
    connected = False
    _is_online = False
    """The broker has accepted the connection. `connected` can be false even so."""
    _client: SingleConnectionClient

    def __init__(self, settings: MqttSettings) -> None:
        super().__init__(settings)
        self.address = f"{settings.url.rstrip('/')}/{settings.topic}"
        self._credentials = Credentials(settings)

    def same_as(self, other: Transport) -> bool:
        is_same = isinstance(other, Connection) and self._credentials == other._credentials
        return is_same and super().same_as(other)

    def open(self, host: Host = ALONE) -> None:
        self._host, self._state_changed = host, asyncio.Event()
        self._client_id: str = self.settings.client_id or _make_client_id()
        self._socket: BufferedSocket | None = None
        self._last_fault: str | None = None
        self._is_running = True
        self._reset_backoff()
        self._connack_timeout, self._has_fallen_back = _FIRST_CONNACK_TIMEOUT, False
        self._reported_limits: set[str] = set()
        self._task = asyncio.get_running_loop().create_task(self._run_reconnect_loop())
        if not self.settings.verify:
            log.warning("%s: the broker's certificate is not verified", self.address)

    def _get_session_request(self) -> tuple[bool, dict[str, int]]:
        """Return the Clean Start flag and the CONNECT properties."""
        return True, {}

    def _configure_client(self, client: SingleConnectionClient) -> None:
        """Set further CONNECT fields, such as the will."""

    @abstractmethod
    def _on_session_start(self, is_resumed: bool, properties: Any) -> None:
        """The broker has accepted the connection."""

    def _on_refusal(self, reason_code: int) -> None:
        """The broker has refused the connection."""

    def _on_session_end(self) -> None:
        """A connection that the broker had accepted has ended."""

    def _receive(self, messages: list[PublishPacket]) -> None:
        pass

    async def _run_reconnect_loop(self) -> None:
        while self._is_running:
            self._connect_time = float("inf")
            cause = await self._connect()
            if cause != self._last_fault and self._is_running:
                self._last_fault = cause
                self._host.trouble("connection faults", f"{self.address}: {cause}; trying again", 1)
            if time.monotonic() - self._connect_time > _STABLE_SECONDS:
                self._reset_backoff()
            await asyncio.sleep(next(self._retry_delays))

    def _reset_backoff(self) -> None:
        self._retry_delays = generate_retry_delays(MAX_RETRY_SECONDS)

    async def _connect(self) -> str:
        """Negotiate the protocol version, run one connection, and return why it ended."""
        cause = await self._run_connection(self.settings.version != "3.1.1")
        if self.settings.version is not None:
            return cause
        if self._is_unanswered:
            # The broker ignores MQTT 5 only if it does so again after it has answered MQTT 3.1.1.
            await self._run_connection(False, is_probe=True)
            if not self._has_connack:
                if cause == TIMED_OUT:
                    self._connack_timeout = min(2 * self._connack_timeout, _MAX_CONNACK_TIMEOUT)
                return cause
            if self._has_fallen_back:
                return await self._run_connection(False)
            cause = await self._run_connection(True)
        if cause == _V5_REFUSED or self._is_unanswered:
            return await self._run_connection(False)
        return cause

    async def _run_connection(self, is_v5: bool, is_probe: bool = False) -> str:
        """Run one connection, and return why it ended.

        A probe ends at CONNACK, and has a client id of its own so that it changes no session.
        """
        from streamdet.transports.mqtt.client import SingleConnectionClient

        host, port = self.settings.get_endpoint()
        self._has_connack = self._is_unanswered = False
        try:
            connection = await open_socket(host, port, self._credentials.tls)
        except OSError as error:
            return f"cannot reach the broker ({error.strerror or error})"
        self._socket = sock = BufferedSocket(connection, self._on_data)
        self._is_v5, self._parser = is_v5, PacketParser(self._host.max_bytes, is_v5)
        self._is_probe, self._disconnect_code = is_probe, 0
        self._ping_callbacks: deque[Callable[[], None]] = deque()
        try:
            is_clean, requested = (True, {}) if is_probe else self._get_session_request()
            client_id = _make_client_id() if is_probe else self._client_id
            self._client = client = SingleConnectionClient(sock, client_id, is_v5, is_clean)
            client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
            if self.settings.username:
                client.username_pw_set(self.settings.username, self._credentials.password)  # type: ignore[arg-type]
            if not is_probe:
                self._configure_client(client)
            self._keepalive = self.settings.keepalive
            client.send_connect(host, port, self._keepalive, **requested)
            await self._keep_alive(sock)
        except Exception as error:
            sock.abort(f"cannot communicate with the broker ({type(error).__name__})")
        cause, was_online = sock.close_reason.result(), self._is_online
        self._is_unanswered = not self._has_connack and cause != _V5_REFUSED
        self.connected = self._is_online = False
        if was_online:
            self._on_session_end()
        return cause

    async def _keep_alive(self, sock: BufferedSocket) -> None:
        # Count idle time in iterations, since the clock advances while the event loop is blocked.
        idle_time, read_time = 0.0, sock.last_read_time
        ping_time = time.monotonic()
        while not (await asyncio.wait([sock.close_reason], timeout=_POLL_INTERVAL))[0]:
            is_idle = sock.is_reading and sock.last_read_time == read_time
            idle_time = idle_time + _POLL_INTERVAL if is_idle else 0
            read_time = sock.last_read_time
            is_negotiating = self.settings.version is None and not self._is_online
            is_connack_late = is_negotiating and idle_time > self._connack_timeout
            if is_connack_late or idle_time > 1.5 * self._keepalive:
                sock.abort(TIMED_OUT)
            elif self._is_online and time.monotonic() - ping_time > self._keepalive / 2:
                ping_time = time.monotonic()
                self._send_keepalive()

    def _send_keepalive(self) -> None:
        self._send_ping(lambda: None)

    def _send_ping(self, callback: Callable[[], None], preceding: bytes | bytearray = b"") -> None:
        """Call `callback` once the broker has read `preceding` and all earlier writes."""
        assert self._socket
        self._ping_callbacks.append(callback)
        self._socket.write(preceding + PINGREQ)

    def _on_data(self, data: bytes) -> None:
        assert self._socket
        messages, control_packets = self._parser.parse(data)
        for packet in control_packets:
            if packet[0] != PINGRESP and not self._socket.close_reason.done():
                self._handle_packet(packet)
        callbacks = self._pop_ping_callbacks(control_packets)
        if messages and self._is_online:
            self._receive(messages)
        for callback in callbacks:
            callback()

    def _pop_ping_callbacks(self, packets: list[bytes]) -> list[Callable[[], None]]:
        callbacks = self._ping_callbacks
        return [callbacks.popleft() for packet in packets if packet[0] == PINGRESP and callbacks]

    def _handle_packet(self, packet: bytes) -> None:
        assert self._socket
        if self._is_v5 and refuses_version(packet):
            return self._socket.abort(_V5_REFUSED)
        if packet[0] == DISCONNECT:
            self._disconnect_code = int.from_bytes(get_body(packet)[:1])
        if not self._client.feed_packet(packet):
            self._socket.abort("the connection broke")
        elif packet[0] == CONNACK and self._has_connack and not self._socket.close_reason.done():
            self._on_acceptance()  # Not in paho's callback, during which it defers its writes.

    def _on_connect(self, client: Any, data: Any, flags: Any, reason: Any, properties: Any) -> None:
        assert self._socket
        self._has_connack, self._connack = True, (flags.session_present, properties)
        if reason.is_failure:
            self._on_refusal(reason.value)
            self._socket.abort(f"the broker refuses the connection ({reason})")

    def _on_acceptance(self) -> None:
        assert self._socket
        if self._is_probe:
            self._client.send_disconnect(end_session=False)
            return self._socket.abort("closed")
        is_resumed, properties = self._connack
        self.connected = self._is_online = True
        self._connect_time, self._has_fallen_back = time.monotonic(), not self._is_v5
        self._keepalive = getattr(properties, "ServerKeepAlive", 0) or self._keepalive
        self._on_session_start(is_resumed, properties)
        self._state_changed.set()

    def _report_limit(self, limit: str) -> None:
        """Report once that the broker offers less than was requested."""
        if limit not in self._reported_limits:
            self._reported_limits.add(limit)
            self._host.trouble("broker limits", f"{self.address}: the broker {limit}", 1)

    def _clear_fault(self) -> None:
        if self._last_fault:
            log.info("%s: connected", self.address)
        self._last_fault = None

    def _on_disconnect(self, client: Any, data: Any, flags: Any, reason: Any, *_: Any) -> None:
        if flags.is_disconnect_packet_from_server and self._socket:
            self._socket.abort(f"the broker ended the connection ({reason})")

    async def _wait_until(self, condition: Callable[[], Any]) -> None:
        while not condition():
            self._state_changed.clear()
            await self._state_changed.wait()

    def _disconnect(self, end_session: bool) -> None:
        self._task.cancel()
        was_online = self._is_online
        self.connected = self._is_online = False
        if self._socket and was_online:
            self._client.send_disconnect(end_session)
            self._socket.close_gracefully(self._on_final_data)
        elif self._socket:
            self._socket.abort("closed")

    def _on_final_data(self, data: bytes) -> None:
        """Handle data that arrives after the client's DISCONNECT, until the connection ends."""
