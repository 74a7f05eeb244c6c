"""CURVE keys, and client authentication. The side that binds is the server.

A key is 40 characters of Z85. An error never quotes one, since it may be a misplaced secret.
"""

import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import zmq
from zmq.utils import z85

from streamdet.errors import StreamdetError
from streamdet.transports.secrets import read_file, read_secret
from streamdet.transports.zeromq.settings import ZmqSettings

if TYPE_CHECKING:
    from zmq.auth.thread import ThreadAuthenticator


@dataclass(frozen=True)
class CurveKeys:
    secret: bytes = field(repr=False)
    peers: frozenset[bytes]
    is_server: bool

    def get_socket_options(self) -> dict[int, Any]:
        if self.is_server:
            return {zmq.CURVE_SERVER: 1, zmq.CURVE_SECRETKEY: self.secret}
        (server_key,) = self.peers
        return {
            zmq.CURVE_SERVERKEY: server_key,
            zmq.CURVE_PUBLICKEY: zmq.curve_public(self.secret),
            zmq.CURVE_SECRETKEY: self.secret,
        }


def read_keys(settings: ZmqSettings) -> CurveKeys | None:
    if (secret := read_secret(settings, "secret_key")) is None:
        return None
    if not zmq.has("curve"):
        raise StreamdetError("this build of libzmq has no CURVE")
    if not _is_key(secret := secret.strip()):
        name = "secret_key_file" if settings.secret_key_file else "secret_key_env"
        raise StreamdetError(f"`{name}` must hold one secret key, as from `streamdet keygen`")
    if settings.client_keys_file:
        client_keys = _read_public_keys("client_keys_file", settings.client_keys_file)
        return CurveKeys(secret, client_keys, True)
    assert settings.server_key_file
    if len(server_keys := _read_public_keys("server_key_file", settings.server_key_file)) != 1:
        raise StreamdetError("`server_key_file` must hold one key")
    return CurveKeys(secret, server_keys, False)


def _read_public_keys(name: str, path: Path) -> frozenset[bytes]:
    keys = set()
    for number, line in enumerate(read_file(name, path).splitlines(), 1):
        token = (line.split() or [b"#"])[0]
        if _is_key(token):
            keys.add(token)
        elif token != b"#":  # a key may begin with # too, so a comment needs the space
            raise StreamdetError(f"line {number} of `{name}` does not begin with a key")
    return frozenset(keys)


def _is_key(text: bytes) -> bool:
    with suppress(KeyError, ValueError, struct.error):
        return len(text) == 40 and bool(z85.decode(text))
    return False


class _AllowList:
    def __init__(self, keys: frozenset[bytes], on_refusal: Callable[[str], None]) -> None:
        self._keys, self._on_refusal = keys, on_refusal

    def callback(self, domain: str, key: bytes) -> bool:
        if key not in self._keys:
            self._on_refusal(f"the client key {key.decode()} is not in `client_keys_file`")
        return key in self._keys


def start_authenticator(
    context: zmq.Context[Any], keys: CurveKeys, on_refusal: Callable[[str], None]
) -> ThreadAuthenticator:
    """Without it a CURVE server accepts any client, so it must outlive the socket."""
    from zmq.auth.thread import ThreadAuthenticator

    authenticator = ThreadAuthenticator(context)
    authenticator.configure_curve_callback(credentials_provider=_AllowList(keys.peers, on_refusal))
    authenticator.start()
    return authenticator
