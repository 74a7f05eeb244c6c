"""paho's client on a `BufferedSocket`. This module is imported at the first connection."""

from typing import Any

from paho.mqtt.client import Client, MQTTv5, MQTTv311
from paho.mqtt.enums import CallbackAPIVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions

from streamdet.transports.mqtt.buffered_socket import BufferedSocket


class _SocketAdapter:
    """The socket interface that paho expects."""

    def __init__(self, sock: BufferedSocket) -> None:
        self._socket, self.unread = sock, b""

    def recv(self, size: int) -> bytes:
        if not self.unread:
            raise BlockingIOError
        data, self.unread = self.unread[:size], self.unread[size:]
        return data

    def send(self, data: bytes) -> int:
        self._socket.write(data)
        return len(data)

    def setblocking(self, flag: bool) -> None:
        pass

    def close(self) -> None:
        pass


class SingleConnectionClient(Client):
    """A client for one connection, so that paho neither reconnects nor retransmits."""

    def __init__(self, sock: BufferedSocket, client_id: str, is_v5: bool, is_clean: bool) -> None:
        super().__init__(
            CallbackAPIVersion.VERSION2,
            client_id,
            clean_session=None if is_v5 else is_clean,
            protocol=MQTTv5 if is_v5 else MQTTv311,
            reconnect_on_failure=False,
        )
        self._adapter, self._is_v5, self._is_clean = _SocketAdapter(sock), is_v5, is_clean
        self.max_inflight_messages_set(0)

    def _create_socket(self) -> Any:
        return self._adapter

    def send_connect(self, host: str, port: int, keepalive: int, **requested: int) -> None:
        if self._is_v5:
            properties = _build_properties(PacketTypes.CONNECT, requested)
            self.connect(host, port, keepalive, clean_start=self._is_clean, properties=properties)
        else:
            self.connect(host, port, keepalive)

    def feed_packet(self, packet: bytes) -> bool:
        """Process one incoming packet. False if the connection has failed."""
        self._adapter.unread = packet
        return not (self.loop_read() or self.loop_write())

    def send_subscribe(self, topic: str) -> None:
        if self._is_v5:
            options = SubscribeOptions(qos=1, retainHandling=SubscribeOptions.RETAIN_DO_NOT_SEND)
            self.subscribe(topic, options=options)
        else:
            self.subscribe(topic, qos=1)

    def send_disconnect(self, end_session: bool) -> None:
        requested = {"SessionExpiryInterval": 0} if end_session else {}
        properties = _build_properties(PacketTypes.DISCONNECT, requested) if self._is_v5 else None
        self.disconnect(properties=properties)


def _build_properties(packet_type: int, values: dict[str, int]) -> Properties:
    properties = Properties(packet_type)  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties
