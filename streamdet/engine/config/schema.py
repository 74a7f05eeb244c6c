"""The components of a validated config."""

from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from streamdet.detection.detector import Detector
from streamdet.engine.config.limits import Limits
from streamdet.errors import StreamdetError
from streamdet.transports.contract import Sink, Source
from streamdet.transports.secrets import read_secret

_Size = Annotated[int, msgspec.Meta(ge=0)]


class SelfStartingSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    rate: Annotated[float, msgspec.Meta(ge=1e-7, le=1e9)] | None = None
    """In Hz. By default, each stream's is inferred."""
    threshold: Annotated[float, msgspec.Meta(gt=0, le=1e6)] = 1.0
    counters: bool = True
    """Whether to recognise counters, and score their increases."""


class DetectorBinding(NamedTuple):
    detector: Detector
    streams: str = "*"
    """A glob that selects the detector's streams by name."""
    self_starting: SelfStartingSettings | None = None
    """If set, `detector` is a placeholder, and each stream gets a detector for its own rate."""


class StateSettings(NamedTuple):
    path: Path
    """The SQLite file."""
    every: float = 1.0

    @property
    def crash_marker_path(self) -> Path:
        return Path(f"{self.path}.crash-marker")

    @property
    def feedback_path(self) -> Path:
        return Path(f"{self.path}.feedback")


class HttpSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)] = 8642
    host: Annotated[str, msgspec.Meta(min_length=1)] = "127.0.0.1"
    allowed_hosts: tuple[str, ...] = ()
    token_file: Path | None = None
    token_env: str | None = None

    def __post_init__(self) -> None:
        self.read_token()

    def read_token(self) -> bytes | None:
        if (token := read_secret(self, "token")) is not None and not token.strip():
            raise StreamdetError("the token is empty")
        return token and token.strip()


class HistorySettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    enabled: bool = True
    """If false, it has no samples, and its events are in memory."""
    path: Path | None = None
    """In a validated config, None is a history in memory."""
    disk_bytes: Annotated[int, msgspec.Meta(ge=2**22, le=2**43)] = 2**30
    memory_bytes: Annotated[int, msgspec.Meta(ge=2**20)] = 2**28
    write_rate: Annotated[int, msgspec.Meta(ge=2**10)] = 2**20
    """In bytes per second."""


class RecorderSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    path: Path
    streams: str = "*"
    before: _Size = 1000
    after: _Size = 1000
    longest: Annotated[int, msgspec.Meta(ge=1)] = 1_000_000
    memory_bytes: _Size = 2**30
    folder_bytes: _Size = 10 * 2**30


class Config(NamedTuple):
    sources: dict[str, Source]
    """Sources and sinks are keyed by the names that checkpoints store."""
    bindings: list[DetectorBinding]
    sinks: dict[str, Sink]
    state: StateSettings | None = None
    limits: Limits = Limits()
    http: HttpSettings | None = None
    recorder: RecorderSettings | None = None
    dead_letter_path: Path | None = None
    history: HistorySettings | None = None
    """With it, the engine also takes feedback."""
