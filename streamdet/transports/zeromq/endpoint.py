"""The base of ZeroMQ sources and sinks: socket setup, readiness and reconnection."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from streamdet.errors import StreamdetError
from streamdet.transports.backoff import generate_retry_delays
from streamdet.transports.contract import Host, Transport
from streamdet.transports.zeromq.curve import read_keys, start_authenticator
from streamdet.transports.zeromq.settings import ZmqSettings

log = logging.getLogger(__name__)

# pyzmq's enums cost more than a receive.
NOBLOCK, _EVENTS, _POLLIN = int(zmq.NOBLOCK), int(zmq.EVENTS), int(zmq.POLLIN)

_MAX_RETRY_SECONDS = 5.0
_DRAIN_POLL_SECONDS = 0.1
_LOCAL_PREFIXES = ("tcp://127.", "tcp://[::1]:", "tcp://[::ffff:127.", "ipc://")
_OPTIONS: dict[int, Any] = {
    zmq.RECONNECT_IVL_MAX: 1000,
    # ZeroMQ's heartbeats would queue behind messages, and disconnect a peer that is only slow.
    zmq.TCP_KEEPALIVE: 1,
    zmq.TCP_KEEPALIVE_IDLE: 60,
    zmq.TCP_KEEPALIVE_INTVL: 10,
    zmq.TCP_KEEPALIVE_CNT: 3,
}
_FAILURES: dict[int, str] = {
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: "the server refuses this key",
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: "a handshake failed; do both sides have the right keys?",
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: "the handshake failed; are `socket` and the keys right?",
}
_CLIENT_EVENTS = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED
_CLIENT_EVENTS |= sum(_FAILURES)
_PEER_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED


class Endpoint(Transport):
    settings: ZmqSettings

    def __init__(self, settings: ZmqSettings) -> None:
        super().__init__(settings)
        self.address, self._keys = settings.get_address(), read_keys(settings)
        self._is_bound = settings.side == "bind"

    def same_as(self, other: Transport) -> bool:
        return isinstance(other, Endpoint) and self._keys == other._keys and super().same_as(other)

    def _open_socket(self, host: Host, socket_type: int, options: dict[int, Any]) -> None:
        self._host, self._loop = host, asyncio.get_running_loop()
        self._state_changed, self.connected = asyncio.Event(), self._is_bound
        self._retry_timer: asyncio.TimerHandle | None = None
        self._reset_backoff()
        self._context = zmq.Context()
        self._socket = self._context.socket(socket_type)
        self._monitor = self._context.socket(zmq.PAIR)
        self._authenticator = None
        if self._keys and self._is_bound:
            self._authenticator = start_authenticator(self._context, self._keys, self._on_refusal)
        options = _OPTIONS | options | (self._keys.get_socket_options() if self._keys else {})
        for option, value in (options | {zmq.IPV6: "[" in self.address}).items():
            self._socket.setsockopt(option, value)
        # The authenticator reports a bound socket's refusals, and a port probe is not a fault.
        events = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL if self._is_bound else _CLIENT_EVENTS
        events |= _PEER_EVENTS if self.address.startswith("ipc://") else 0
        self._ipc_descriptors: set[int] = set()
        self._socket.monitor("inproc://monitor", events)
        self._monitor.rcvhwm = 0  # libzmq's I/O thread would block on a full monitor
        self._monitor.connect("inproc://monitor")
        self._loop.add_reader(self._socket.FD, self._on_signal)
        self._loop.add_reader(self._monitor.FD, self._on_monitor)
        try:
            (self._socket.bind if self._is_bound else self._socket.connect)(self.address)
        except zmq.ZMQError as error:
            self._close_socket(0)
            self._context.term()
            cause = zmq.strerror(error.errno or 0)
            raise StreamdetError(f"cannot open {self.address}: {cause}") from None
        self._on_monitor()  # Its descriptor is edge-triggered, so it must be read until empty.
        if self._is_bound:
            self.address = self._socket.getsockopt_string(zmq.LAST_ENDPOINT)
            if not (self._keys or self.address.startswith(_LOCAL_PREFIXES)):
                log.warning("%s is open to anyone who can reach it, with no keys", self.address)

    def _reset_backoff(self) -> None:
        self._retry_delays = generate_retry_delays(_MAX_RETRY_SECONDS)
        self._retry_delay, self._last_fault = next(self._retry_delays), ""

    def _is_readable(self) -> bool:
        return bool(self._socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def _on_signal(self) -> None:
        self._is_readable()  # Reading ZMQ_EVENTS resets the edge-triggered descriptor.
        self._state_changed.set()

    async def _wait_until(self, condition: Callable[[], Any]) -> None:
        while not condition():
            self._state_changed.clear()
            await self._state_changed.wait()

    def _on_refusal(self, cause: str) -> None:
        self._host.trouble("connections refused", f"{self.address}: {cause}", 1)

    def _on_monitor(self) -> None:
        while self._monitor.poll(0):
            message = parse_monitor_message(self._monitor.recv_multipart())
            if (event := message["event"]) == zmq.EVENT_DISCONNECTED:
                self._ipc_descriptors.discard(message["value"])
            if event in (zmq.EVENT_CONNECTED, zmq.EVENT_ACCEPTED):
                self._ipc_descriptors.add(message["value"])
            elif self._is_bound:
                if event in _FAILURES:
                    self._on_refusal(_FAILURES[event])
            elif event in _FAILURES:
                self._report_fault(_FAILURES[event])
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.connected = True
                self._reset_backoff()
                self._state_changed.set()
            elif event == zmq.EVENT_DISCONNECTED:
                self.connected = False
                self._schedule_retry(self._retry_delay)
            elif self._retry_timer:  # libzmq is reconnecting automatically.
                self._schedule_retry(None)
                self._report_fault(self._last_fault or "the connection broke")

    def _report_fault(self, cause: str) -> None:
        if cause != self._last_fault:
            self._last_fault = cause
            self._host.trouble("connection faults", f"{self.address}: {cause}; trying again", 1)

    def _schedule_retry(self, delay: float | None) -> None:
        if self._retry_timer:
            self._retry_timer.cancel()
        self._retry_timer = None if delay is None else self._loop.call_later(delay, self._reconnect)

    def _reconnect(self) -> None:
        """libzmq does not reconnect after a refused handshake or a frame over MAXMSGSIZE."""
        if self._socket.type != zmq.XPUB and self._is_readable():  # Disconnecting discards input.
            self._schedule_retry(_DRAIN_POLL_SECONDS)
        else:
            self._report_fault(self._last_fault or "a frame was too large or not ZeroMQ's")
            self._retry_timer, self._retry_delay = None, next(self._retry_delays)
            self._socket.disconnect(self.address)
            self._socket.connect(self.address)
        self._on_signal()

    def _close_socket(self, linger: int) -> None:
        """Close the sockets. Terminating the context then waits up to `linger` milliseconds."""
        self._schedule_retry(None)
        self._loop.remove_reader(self._socket.FD)
        self._loop.remove_reader(self._monitor.FD)
        self._socket.disable_monitor()
        self._monitor.close(0)
        self._socket.close(linger)
        if self._authenticator:
            self._authenticator.stop()
