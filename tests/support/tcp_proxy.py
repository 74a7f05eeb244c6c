"""A loopback proxy that injects faults between an MQTT client and its broker."""

import select
import socket
import threading
from contextlib import contextmanager, suppress


class TcpProxy:
    """Relays one connection at a time to `port`. It can drop the client's data, or disconnect.

    `v5_policy` is the response to MQTT 5: "relay", "refuse", "disconnect" or "ignore".
    """

    def __init__(self, port, v5_policy):
        self.broker_port, self.v5_policy = port, v5_policy
        self.drops_client_data, self.sockets = False, []
        self.versions = []  # the protocol level of each CONNECT
        self.failure_count = 0  # the number of initial connections to close
        self.disconnect_trigger = None  # client bytes that trigger a disconnect
        self.server = socket.create_server(("127.0.0.1", 0))
        self.port = self.server.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}"

    @property
    def connection_count(self):
        return len(self.versions)

    def serve(self):
        with suppress(OSError):
            while True:
                with self.server.accept()[0] as client, suppress(OSError):
                    self.handle_connection(client)

    def handle_connection(self, client):
        self.versions.append(5 if b"MQTT\5" in client.recv(64, socket.MSG_PEEK) else 4)
        if self.connection_count <= self.failure_count:
            return
        if self.v5_policy == "relay" or self.versions[-1] == 4:
            return self.relay(client)
        client.recv(4096)
        if self.v5_policy == "ignore":
            client.recv(1)
        elif self.v5_policy == "refuse":
            client.sendall(b"\x20\2\0\1")

    def relay(self, client):
        with socket.create_connection(("127.0.0.1", self.broker_port)) as upstream:
            self.sockets, self.drops_client_data = [client, upstream], False
            while data := (sock := select.select(self.sockets, [], [])[0][0]).recv(2**16):
                if sock is upstream:
                    client.sendall(data)
                elif self.disconnect_trigger and self.disconnect_trigger in data:
                    return
                elif not self.drops_client_data:
                    upstream.sendall(data)

    def disconnect(self):
        for sock in self.sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)


@contextmanager
def run_proxy(port, v5_policy="relay"):
    proxy = TcpProxy(port, v5_policy)
    threading.Thread(target=proxy.serve, daemon=True).start()
    with proxy.server:
        yield proxy
        proxy.server.shutdown(socket.SHUT_RDWR)
        proxy.disconnect()
