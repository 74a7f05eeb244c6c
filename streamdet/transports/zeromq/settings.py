"""The config keys of ZeroMQ sources and sinks."""

from pathlib import Path
from typing import Annotated, Literal

import msgspec

from streamdet.errors import StreamdetError
from streamdet.transports.contract import Settings
from streamdet.transports.layout import make_zmq_prefix

_DEFAULT_QUEUE_SIZES = {"pull": 1000, "push": 1000, "sub": 100_000, "pub": 100_000}


class ZmqSettings(Settings):
    format: str = "msgpack"
    socket: str = ""
    bind: str | int | None = None
    connect: str | int | None = None
    topic: str = ""
    queue: Annotated[int, msgspec.Meta(ge=1, lt=2**31)] | None = None
    secret_key_file: Path | None = None
    secret_key_env: str | None = None
    client_keys_file: Path | None = None
    server_key_file: Path | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.bind is None) == (self.connect is None):
            raise StreamdetError("give either `bind` or `connect`")
        self.get_address()
        peer_key, invalid_key = "client_keys_file", "server_key_file"
        if self.side == "connect":
            peer_key, invalid_key = invalid_key, peer_key
        if getattr(self, invalid_key):
            raise StreamdetError(f"`{self.side}` takes `{peer_key}`, not `{invalid_key}`")
        has_secret = self.secret_key_file is not None or self.secret_key_env is not None
        if has_secret != bool(getattr(self, peer_key)):
            raise StreamdetError(
                f"CURVE needs both `{peer_key}` and `secret_key_file` or `secret_key_env`"
            )

    @property
    def side(self) -> str:
        return "connect" if self.bind is None else "bind"

    @property
    def high_water_mark(self) -> int:
        return self.queue or _DEFAULT_QUEUE_SIZES[self.socket]

    def get_address(self) -> str:
        text = str(getattr(self, self.side))
        if text.isascii() and text.isdigit() and len(text) <= 5 and 0 < int(text) < 2**16:
            return f"tcp://127.0.0.1:{text}"
        if not text.startswith(("tcp://", "ipc://")) or "\0" in text:
            raise StreamdetError(
                f"`{self.side}` must be a port, tcp://HOST:PORT or ipc://PATH, not {text!r}"
            )
        return text


class SourceSettings(ZmqSettings):
    socket: Literal["pull", "sub"] = "pull"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.topic and self.socket != "sub" and make_zmq_prefix(self.topic) == self.topic:
            raise StreamdetError('`topic` applies only to socket = "sub", or as a template')


class SinkSettings(ZmqSettings):
    socket: Literal["push", "pub"] = "push"
