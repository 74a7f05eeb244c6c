"""The decisions that are in force, and the directory that keeps them across restarts."""

import io
import os
import secrets
import time
from collections.abc import Collection
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.events import Event
from streamdet.detection.loading import load_detector
from streamdet.errors import StreamdetError

type Scope = Literal["stream", "detector"]
_INDEX_NAME, TOKEN_NAME = "decisions.json", "token"


class Decision(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    id: str
    action: Literal["acknowledge", "accept", "name", "mute", "retire"]
    time: float
    stream: str
    until: float | None = None
    """The Unix time at which a mute ends."""
    episode: str | None = None
    detector: str | None = None
    scope: Scope | None = None
    label: str | None = None
    channels: int | None = None
    rate: float | None = None
    """With `channels`, it tells which detectors the episode's samples fit."""
    span: tuple[int, int] | None = None
    """The episode's first and end index in its saved samples."""

    @property
    def is_in_force(self) -> bool:
        return not self.until or self.until > time.time()

    def applies_to(self, detector: Detector, stream: str | None) -> bool:
        """Whether it changes `detector` for `stream`, or for all its streams if that is None."""
        has_stream = self.scope == "detector" or self.stream == stream
        shape = detector.name, detector.channels, detector.rate
        return has_stream and (self.detector, self.channels, self.rate) == shape


class _Index(msgspec.Struct):
    decisions: list[Decision] = []
    withheld: list[Event] = []


class DecisionStore:
    """Without a `directory`, nothing outlasts the process."""

    def __init__(self, directory: Path | None) -> None:
        self.directory, index = directory, _Index()
        self._unsaved_files: dict[str, bytes] = {}
        try:
            index = msgspec.json.decode(self._read_file(_INDEX_NAME) or b"{}", type=_Index)
        except msgspec.DecodeError as error:
            raise StreamdetError(f"{directory}/{_INDEX_NAME} is damaged: {error}") from None
        self._set_index(index)

    def _set_index(self, index: _Index) -> None:
        self.decisions, self.withheld = index.decisions, index.withheld
        self._revisions: dict[str | None, list[Decision]] = {}

    def list_revisions(self, stream: str | None) -> list[Decision]:
        """The decisions that may change the stream's detector, oldest first."""
        if stream not in self._revisions:
            scoped = (x for x in self.decisions if x.scope)
            self._revisions[stream] = [
                x for x in scoped if x.scope == "detector" or x.stream == stream
            ]
        return self._revisions[stream]

    def save(self, decisions: list[Decision], withheld: list[Event]) -> None:
        """If this raises, the earlier decisions stay in force."""
        self._write_file(_INDEX_NAME, msgspec.json.encode(index := _Index(decisions, withheld)))
        self._set_index(index)

    def save_samples(self, decision: Decision, samples: Floats) -> None:
        np.save(file := io.BytesIO(), samples)
        self._write_file(f"{decision.id}.npy", file.getvalue())

    def load_samples(self, decision: Decision) -> Floats:
        try:
            return np.asarray(np.load(io.BytesIO(self._read_file(f"{decision.id}.npy") or b"")))
        except ValueError, EOFError:
            raise StreamdetError(
                f"{self.directory}/{decision.id}.npy is missing or damaged"
            ) from None

    def save_detector(self, digest: str, detector: Detector) -> None:
        if self.directory:
            detector.save(self.directory / f"{digest}.detector")

    def load_detector(self, digest: str) -> Detector | None:
        path = self.directory and self.directory / f"{digest}.detector"
        return load_detector(path) if path and path.exists() else None

    def remove_unused_files(self, digests: Collection[str]) -> None:
        """Delete the samples of undone decisions, and the detectors that are not in `digests`."""
        used = {*digests, *(decision.id for decision in self.decisions)}
        for path in self.directory.glob("*") if self.directory else ():
            if path.suffix in (".npy", ".detector") and path.stem not in used:
                path.unlink(missing_ok=True)

    def load_or_create_token(self) -> bytes:
        if not (token := (self._read_file(TOKEN_NAME) or b"").strip()):
            self._write_file(TOKEN_NAME, token := secrets.token_urlsafe(24).encode())
        return token

    def _read_file(self, name: str) -> bytes | None:
        if self.directory is None:
            return self._unsaved_files.get(name)
        try:
            return (self.directory / name).read_bytes()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StreamdetError(f"cannot read {self.directory / name}: {error.strerror}") from None

    def _write_file(self, name: str, content: bytes) -> None:
        if self.directory is None:
            self._unsaved_files[name] = content
            return
        path = self.directory / name
        try:
            self.directory.mkdir(0o700, exist_ok=True)
            with (temporary_path := path.with_suffix(".unfinished")).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            temporary_path.replace(path)
        except OSError as error:
            raise StreamdetError(f"cannot write {path}: {error.strerror}") from None
