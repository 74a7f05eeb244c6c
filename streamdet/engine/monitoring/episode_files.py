"""The recorder's directory: its layout, its size limit, and the thread that writes to it."""

import io
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

import msgspec
import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.events import Event
from streamdet.engine.config.schema import RecorderSettings
from streamdet.engine.counters import EngineCounters
from streamdet.errors import StreamdetError

MANIFEST_NAME = ".open-episodes.json"
_UNLABELLED_DIRECTORY = "@unlabelled"  # No label encodes to this name.
_MAX_NAME_LENGTH = 100
_MIN_SCAN_INTERVAL_SECONDS = 10.0
_SCAN_INTERVAL_RATIO = 10  # The least ratio of the interval after a scan to its duration.
_SCAN_CLOSE_TIMEOUT_SECONDS = 2.0
_WRITE_CLOSE_TIMEOUT_SECONDS = 20.0


class Episode(msgspec.Struct, frozen=True, kw_only=True):
    """The metadata of one recording. `events[0]` is the `start`, unless the recorder missed it."""

    events: tuple[Event, ...]
    first: int
    """The index of the first recorded sample, including those before the onset."""
    onset: int
    """The index of the first recorded sample of the episode itself."""
    rate: float | None
    has_provisional_start: bool
    """Whether a later event may replace the label of the `start`."""

    @property
    def has_ended(self) -> bool:
        return self.events[-1].event == "end"

    @property
    def label(self) -> str | None:
        """None while it is provisional."""
        labels = [
            event.label
            for event in self.events
            if event.event in ("label", "end") or not self.has_provisional_start
        ]
        return labels[-1] if labels else None

    @property
    def stop(self) -> float:
        """The index after the episode's last sample. Infinite while it is open."""
        if not self.has_ended:
            return math.inf
        start, end = self.events[0], self.events[-1]
        return max(end.onset, start.index + 1) if start.event == "start" else end.onset


class SuspendedEpisode(msgspec.Struct, frozen=True):
    """An episode that was open when the engine stopped."""

    episode: Episode
    saved: Episode | None
    """The version that is on disk."""
    next_index: int


class _Paths(NamedTuple):
    """In the order of writing, so that `samples` exists only if the others do."""

    metadata: Path
    context: Path
    samples: Path


def encode_name(text: str) -> str:
    """Make one path component from any text."""
    return quote(text, safe="").replace(".", "%2E")[:_MAX_NAME_LENGTH]


class EpisodeFiles:
    def __init__(self, settings: RecorderSettings, counters: EngineCounters) -> None:
        self._settings, self._counters = settings, counters
        try:
            settings.path.mkdir(exist_ok=True)
        except OSError as error:
            raise StreamdetError(f"[recorder] cannot create `path`: {error}") from None
        self.queued_bytes = self._stored_bytes = 0
        self._next_scan_time, self._close_time = 0.0, math.inf
        self._thread, self._lock = ThreadPoolExecutor(1, "recorder"), threading.Lock()
        self._thread.submit(self._scan_directory)

    def save(self, episode: Episode, samples: Floats, previous: Episode | None) -> bool:
        """Queue `samples`, from index `episode.first`, to replace the version `previous`.

        Returns False if the queue is full.
        """
        with self._lock:
            total_bytes = self.queued_bytes + samples.nbytes
            if is_queued := not self.queued_bytes or total_bytes <= self._settings.memory_bytes:
                self.queued_bytes = total_bytes
        if is_queued:
            self._thread.submit(self._write_queued, episode, samples, previous)
        else:
            self.report_loss(episode.events[0], "the disk cannot keep up")
        return is_queued

    def update(self, episode: Episode, previous: Episode) -> None:
        """Queue the files of `previous` to be rewritten with the events and label of `episode`."""
        self._thread.submit(self._rewrite, episode, previous)

    def load_samples(self, episode: Episode) -> Floats | None:
        """Read the samples from index `episode.first`. None if the files were moved or damaged."""
        paths = self._get_paths(episode)
        with suppress(OSError, ValueError, EOFError):
            if paths.samples.exists():
                samples = np.ascontiguousarray(np.load(paths.context), np.float64)
                return samples.reshape(len(samples), -1)
        return None

    def load_manifest(self) -> list[SuspendedEpisode]:
        path = self._settings.path / MANIFEST_NAME
        try:
            return msgspec.json.decode(path.read_bytes(), type=list[SuspendedEpisode])
        except FileNotFoundError:
            return []
        except (OSError, msgspec.DecodeError) as error:
            self._counters.report_trouble("recordings cut short", f"cannot read {path}: {error}")
            return []

    def close(self, suspended: Sequence[SuspendedEpisode]) -> None:
        """Write the queued recordings, within a timeout, and then the manifest."""
        self._close_time = time.monotonic()
        self._thread.shutdown()
        path = self._settings.path / MANIFEST_NAME
        try:
            if suspended:
                _replace_file(path, msgspec.json.encode(suspended))
            else:
                path.unlink(missing_ok=True)
        except OSError as error:
            self._counters.report_trouble("recordings cut short", f"cannot write {path}: {error}")

    def report_loss(self, event: Event, cause: str) -> None:
        self._counters.report_trouble("episodes not recorded", f"stream {event.stream!r}: {cause}")

    def _get_paths(self, episode: Episode) -> _Paths:
        start, label = episode.events[0], episode.label
        directory = self._settings.path / encode_name(start.detector)
        directory /= _UNLABELLED_DIRECTORY if label is None else encode_name(label)
        stem = f"{encode_name(start.stream)}-{episode.onset}-{encode_name(start.id)}"
        context = directory / "around" / f"{stem}.npy"
        return _Paths(context.with_suffix(".json"), context, directory / context.name)

    def _write_queued(self, episode: Episode, samples: Floats, previous: Episode | None) -> None:
        try:
            if self._is_past_close(_WRITE_CLOSE_TIMEOUT_SECONDS):
                self.report_loss(episode.events[0], "it was not written before shutdown")
            else:
                self._write(episode, samples, previous, check_limit=True)
        finally:
            with self._lock:
                self.queued_bytes -= samples.nbytes

    def _rewrite(self, episode: Episode, previous: Episode) -> None:
        if self._is_past_close(_WRITE_CLOSE_TIMEOUT_SECONDS):
            cause = f"stream {episode.events[0].stream!r}: its last events arrived during shutdown"
            self._counters.report_trouble("recordings cut short", cause)
        elif episode.stop > episode.onset and (samples := self.load_samples(previous)) is not None:
            # It adds no samples, so a full directory must not keep the old label.
            self._write(episode, samples, previous, check_limit=False)

    def _write(
        self, episode: Episode, samples: Floats, previous: Episode | None, *, check_limit: bool
    ) -> None:
        paths = self._get_paths(episode)
        contents = self._encode_files(episode, samples)
        old_paths = set(self._get_paths(previous or episode))
        added_bytes = sum(map(len, contents)) - sum(map(_get_size, old_paths))
        if check_limit and not self._has_capacity(added_bytes):
            cause = f"{self._settings.path} has reached `folder_bytes`"
            return self.report_loss(episode.events[0], cause)
        self._stored_bytes += added_bytes
        try:
            paths.context.parent.mkdir(parents=True, exist_ok=True)
            for path, content in zip(paths, contents, strict=True):
                _replace_file(path, content)
            for path in old_paths.difference(paths):
                path.unlink(missing_ok=True)
        except OSError as error:
            self.report_loss(episode.events[0], str(error))

    def _encode_files(self, episode: Episode, samples: Floats) -> tuple[bytes, bytes, bytes]:
        """The contents of the files, in the order of `_Paths`."""
        first, onset, start = episode.first, episode.onset, episode.events[0]
        stop = int(min(episode.stop, onset + self._settings.longest, first + len(samples)))
        metadata = {
            "first": first,
            "onset": onset,
            "stop": stop,
            "complete": (start.event, start.onset, episode.stop) == ("start", onset, stop),
            "rate": episode.rate,
            "events": episode.events,
        }
        return (
            msgspec.json.encode(metadata),
            _encode_npy(samples[: stop + self._settings.after - first]),
            _encode_npy(samples[onset - first : stop - first]),
        )

    def _has_capacity(self, byte_count: int) -> bool:
        allowed_bytes = self._settings.folder_bytes - byte_count
        if self._stored_bytes > allowed_bytes and time.monotonic() >= self._next_scan_time:
            self._scan_directory()  # Files may have been removed.
        return self._stored_bytes <= allowed_bytes

    def _scan_directory(self) -> None:
        start_time, total_bytes = time.monotonic(), 0
        for path in self._settings.path.rglob("*.*"):
            total_bytes += _get_size(path)
            if self._is_past_close(_SCAN_CLOSE_TIMEOUT_SECONDS):
                self._stored_bytes = max(self._stored_bytes, total_bytes)
                self._next_scan_time = math.inf
                return
        now = time.monotonic()
        interval = max(_MIN_SCAN_INTERVAL_SECONDS, _SCAN_INTERVAL_RATIO * (now - start_time))
        self._stored_bytes, self._next_scan_time = total_bytes, now + interval

    def _is_past_close(self, seconds: float) -> bool:
        return time.monotonic() >= self._close_time + seconds


def _get_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0


def _replace_file(path: Path, content: bytes) -> None:
    temporary_path = path.with_name(".unfinished")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def _encode_npy(samples: Floats) -> bytes:
    np.save(file := io.BytesIO(), samples[:, 0] if samples.shape[1] == 1 else samples)
    return file.getvalue()
