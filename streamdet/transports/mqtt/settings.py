"""The config keys of MQTT sources and sinks, and the credentials that they refer to."""

import ssl
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import urlsplit

import msgspec

from streamdet.errors import StreamdetError
from streamdet.transports.contract import Settings
from streamdet.transports.layout import make_mqtt_filter
from streamdet.transports.secrets import read_file, read_secret
from streamdet.transports.tls import create_tls_context

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_TLS_FILES = ("ca_file", "cert_file", "key_file")


class MqttSettings(Settings):
    url: str
    topic: str
    version: Literal[5, "5", "3.1.1"] | None = None
    client_id: str | None = None
    keepalive: Annotated[int, msgspec.Meta(ge=1, lt=2**16)] = 60
    username: str | None = None
    password_env: str | None = None
    password_file: Path | None = None
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    key_password_env: str | None = None
    key_password_file: Path | None = None
    verify: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.get_endpoint()
        for key in ("topic", "client_id", "username"):
            text = getattr(self, key)
            if text is not None and (not 0 < len(text.encode()) < 2**16 or "\0" in text):
                raise StreamdetError(f"`{key}` must be 1 to 65,535 bytes of text, with no NUL")
        if self.username is None and (self.password_env or self.password_file):
            raise StreamdetError("a password needs a `username`")
        if self.key_file and not self.cert_file:
            raise StreamdetError("`key_file` needs a `cert_file`")
        if (self.key_password_env or self.key_password_file) and not self.cert_file:
            raise StreamdetError("`key_password_env` and `key_password_file` need a `cert_file`")
        for key in (*_TLS_FILES, "verify"):
            if getattr(self, key) not in (None, True) and not self.uses_tls:
                raise StreamdetError(f"`{key}` applies only to a `url` that begins mqtts://")

    @property
    def uses_tls(self) -> bool:
        return urlsplit(self.url).scheme == "mqtts"

    def get_endpoint(self) -> tuple[str, int]:
        try:
            url = urlsplit(self.url)
            extra = set(self.url) & set("@?#") or url.path.strip("/")
            if url.scheme in _DEFAULT_PORTS and url.hostname and url.port != 0 and not extra:
                url.hostname.encode("idna")
                return url.hostname, url.port or _DEFAULT_PORTS[url.scheme]
        except ValueError:
            pass  # its message quotes the URL, which may hold a password
        raise StreamdetError(
            "`url` must be mqtt://HOST[:PORT] or mqtts://HOST[:PORT], without credentials or port 0"
        )


class SourceSettings(MqttSettings):
    session_expiry: Annotated[int, msgspec.Meta(ge=1, lt=2**32)] = 7 * 86400

    def __post_init__(self) -> None:
        super().__post_init__()
        topic_filter = make_mqtt_filter(self.topic)
        levels = topic_filter.removesuffix("/#").split("/") if self.topic != "#" else []
        if any("#" in level or ("+" in level and level != "+") for level in levels):
            raise StreamdetError("in `topic`, + must be a whole level, and # the last level")
        if self.topic.startswith("$share/"):
            raise StreamdetError("a shared subscription would split each stream among subscribers")


class SinkSettings(MqttSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        if set(self.topic) & set("+#"):
            raise StreamdetError("a `topic` to publish on cannot contain + or #")


class Credentials:
    """Equal if the password and the files' contents are."""

    def __init__(self, settings: MqttSettings) -> None:
        self.password = read_secret(settings, "password")
        if len(self.password or b"") >= 2**16:
            raise StreamdetError("`password_file` or `password_env` holds more than 65,535 bytes")
        paths = {key: getattr(settings, key) for key in _TLS_FILES}
        self._files = [read_file(key, path) for key, path in paths.items() if path]
        self.tls = _create_client_context(settings) if settings.uses_tls else None

    def __eq__(self, other: object) -> bool:
        contents = self.password, self._files
        return isinstance(other, Credentials) and contents == (other.password, other._files)


def _create_client_context(settings: MqttSettings) -> ssl.SSLContext:
    def get_key_password() -> bytes:
        if (password := read_secret(settings, "key_password")) is None:
            raise StreamdetError(
                "the key in `key_file` is encrypted: set `key_password_file` or `key_password_env`"
            )
        return password

    context = create_tls_context(settings.ca_file)
    if not settings.verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if settings.cert_file:
        try:
            context.load_cert_chain(settings.cert_file, settings.key_file, get_key_password)
        except OSError:
            raise StreamdetError(
                "`cert_file` and `key_file` must hold a PEM certificate and its key, "
                "and an encrypted key needs the right password"
            ) from None
    return context
