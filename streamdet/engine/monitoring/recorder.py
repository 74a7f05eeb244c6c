"""Buffers the samples of each episode, and those around it, to be saved for `learn`."""

import fnmatch
from dataclasses import dataclass

from msgspec.structs import replace

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.events import Event
from streamdet.engine.config.schema import RecorderSettings
from streamdet.engine.counters import EngineCounters
from streamdet.engine.monitoring.episode_files import Episode, EpisodeFiles, SuspendedEpisode
from streamdet.engine.processing.observers import SampleBuffer, ScoredBatch

_LOOKBACK_SAMPLES = 4000  # the maximum by which an onset may precede its `start` event
_MEMORY_FULL_CAUSE = "the recorder has used all of `memory_bytes`"


@dataclass(eq=False)
class _Recording:
    episode: Episode
    saved: Episode | None = None
    """The version that is on disk, or queued for it."""


class _StreamBuffer:
    """One stream's recent samples, and the recordings that are in progress."""

    def __init__(self, detector: Detector) -> None:
        self.history, self._detector = SampleBuffer(detector.channels), detector
        self.buffered: list[_Recording] = []
        """The recordings whose samples are in `history`, oldest first."""
        self.open: _Recording | None = None
        """The open episode's recording. It gets events even after it is truncated and saved."""

    def begin_recording(self, event: Event, onset: int, before: int) -> None:
        episode = Episode(
            events=(event,),
            first=max(onset - before, self.history.first),
            onset=max(onset, self.history.first),
            rate=self._detector.rate,
            has_provisional_start=len(self._detector.targets) > 1,
        )
        self.open = _Recording(episode)
        self.buffered.append(self.open)


class Recorder:
    def __init__(self, settings: RecorderSettings, counters: EngineCounters) -> None:
        self._settings, self._counters = settings, counters
        self._files = EpisodeFiles(settings, counters)
        self._buffers: dict[tuple[str, str], _StreamBuffer] = {}
        self._buffered_bytes = 0
        self._suspended = {
            (entry.episode.events[0].detector, entry.episode.events[0].stream): entry
            for entry in self._files.load_manifest()
        }

    def observe_batch(self, scored: ScoredBatch) -> None:
        detector, rows, batch, _, events, _ = scored
        segment_events: dict[int, list[Event]] = {}
        first_events: dict[str, Event] = {}
        for segment, event in events:
            segment_events.setdefault(segment, []).append(event)
            first_events.setdefault(event.stream, event)
        offsets, start_indices = batch.offsets.tolist(), batch.start_indices.tolist()
        for segment, row in enumerate(batch.rows.tolist()):
            stream, first = rows.by_row[row], start_indices[segment]
            if (buffer := self._buffers.get((detector.name, stream.name))) is None:
                if self._is_full() or not self._is_selected(stream.name):
                    continue
                # `stream.episode` already reflects this batch's events.
                event_in_batch = first_events.get(stream.name)
                is_open = not event_in_batch or event_in_batch.event != "start"
                open_event = (event_in_batch or stream.episode) if is_open else None
                buffer = self._add_buffer(detector, stream.name, first, open_event)
            samples = batch.samples[offsets[segment] : offsets[segment + 1]]
            self._extend_buffer(buffer, first, samples, segment_events.pop(segment, []))
        for event in (event for unrecorded in segment_events.values() for event in unrecorded):
            if event.event == "start" and self._is_selected(event.stream):
                self._files.report_loss(event, _MEMORY_FULL_CAUSE)

    def forget_stream(self, detector: str, stream: str) -> None:
        self._suspended.pop((detector, stream), None)
        if buffer := self._buffers.pop((detector, stream), None):
            self._release_buffer(buffer)

    def close(self) -> None:
        """Save every recording, and list the open episodes so that the next run continues them."""
        while self._buffers:
            key, buffer = self._buffers.popitem()
            self._release_buffer(buffer)
            if recording := buffer.open:
                entry = SuspendedEpisode(recording.episode, recording.saved, buffer.history.end)
                self._suspended[key] = entry
        self._files.close(list(self._suspended.values()))

    def _is_selected(self, stream: str) -> bool:
        return fnmatch.fnmatchcase(stream, self._settings.streams)

    def _is_full(self, added_bytes: int = 0) -> bool:
        used_bytes = self._buffered_bytes + self._files.queued_bytes
        return used_bytes + added_bytes > self._settings.memory_bytes

    def _add_buffer(
        self, detector: Detector, stream: str, first: int, open_event: Event | None
    ) -> _StreamBuffer:
        """`open_event` is any event of the episode that was open before sample `first`."""
        buffer = self._buffers[detector.name, stream] = _StreamBuffer(detector)
        buffer.history.first = buffer.history.end = first
        entry = self._suspended.pop((detector.name, stream), None)
        if open_event and not (entry and self._resume_recording(buffer, entry, open_event)):
            buffer.begin_recording(open_event, first, 0)
        return buffer

    def _resume_recording(
        self, buffer: _StreamBuffer, entry: SuspendedEpisode, open_event: Event
    ) -> bool:
        """Returns False if `entry` is another episode's, or its files are gone."""
        history = buffer.history
        if open_event.event in ("update", "end"):  # Its onset may be that of a later change.
            is_same_episode = entry.next_index == history.end
        else:
            is_same_episode = entry.episode.events[0].onset == open_event.onset
        if not (is_same_episode and entry.saved):
            return False
        if (samples := self._files.load_samples(entry.saved)) is None:
            return False
        buffer.open = _Recording(entry.episode, entry.saved)
        if entry.saved.first + len(samples) == history.end and samples.shape[1] == history.width:
            history.append(entry.saved.first, samples)
            self._buffered_bytes += history.size
            buffer.buffered.append(buffer.open)
        return True

    def _extend_buffer(
        self, buffer: _StreamBuffer, first: int, samples: Floats, events: list[Event]
    ) -> None:
        history, buffered, old_size = buffer.history, buffer.buffered, buffer.history.size
        if first != history.end:  # a long gap
            self._save_all(buffer)
        history.append(first, samples)
        for event in events:
            self._add_event(buffer, event)
        while buffered and self._is_finished(buffered[0].episode, history.end):
            self._save_recording(buffered.pop(0), history)
        oldest_index = history.end - _LOOKBACK_SAMPLES - self._settings.before
        if buffered:
            oldest_index = min(oldest_index, buffered[0].episode.first)
        history.keep_last(history.end - oldest_index)
        if history.size > old_size and self._is_full(history.size - old_size):
            for recording in buffered:
                stream = recording.episode.events[0].stream
                self._counters.report_trouble(
                    "recordings cut short", f"stream {stream!r}: {_MEMORY_FULL_CAUSE}"
                )
            self._save_all(buffer)
            history.keep_last(old_size * (history.end - history.first) // history.size)
        self._buffered_bytes += history.size - old_size

    def _add_event(self, buffer: _StreamBuffer, event: Event) -> None:
        if event.event == "start":
            return buffer.begin_recording(event, event.onset, self._settings.before)
        if (recording := buffer.open) is None:
            return
        if event not in (events := recording.episode.events)[-1:]:
            recording.episode = replace(recording.episode, events=(*events, event))
            if recording.saved and recording not in buffer.buffered:
                self._files.update(recording.episode, recording.saved)
                recording.saved = recording.episode
        if event.event == "end":
            buffer.open = None

    def _is_finished(self, episode: Episode, end: int) -> bool:
        settings = self._settings
        return end >= min(episode.stop + settings.after, episode.onset + settings.longest)

    def _release_buffer(self, buffer: _StreamBuffer) -> None:
        self._save_all(buffer)
        self._buffered_bytes -= buffer.history.size

    def _save_all(self, buffer: _StreamBuffer) -> None:
        while buffer.buffered:
            self._save_recording(buffer.buffered.pop(0), buffer.history)

    def _save_recording(self, recording: _Recording, history: SampleBuffer) -> None:
        episode = recording.episode
        stop = int(min(episode.stop, episode.onset + self._settings.longest, history.end))
        if stop <= episode.onset:
            return self._files.report_loss(episode.events[0], "its samples were not buffered")
        samples = history.get_range(episode.first, stop + self._settings.after)
        if self._files.save(episode, samples, recording.saved):
            recording.saved = episode
