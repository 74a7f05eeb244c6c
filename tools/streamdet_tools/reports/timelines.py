"""Run a detector on a stream, and keep the data for a plot of it in bounded memory."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import tzinfo

import numpy as np
from numpy.typing import ArrayLike

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.events import Event
from streamdet.timeseries.recording import Recording

MAX_LISTED_EPISODES = 200
_BIN_COUNT = 2048  # at least one bin per pixel of a figure
_MAX_MAGNITUDE = 1e150  # an axis cannot span numbers whose difference overflows


class MinMaxBins:
    """Each channel's minimum and maximum in bins of `width` samples.

    `width` doubles whenever the bins are full. The result does not depend on the chunk sizes.
    """

    def __init__(self, channel_count: int) -> None:
        self.sample_count, self.width = 0, 1
        self._minima, self._maxima = np.full((2, channel_count, _BIN_COUNT), np.nan)
        self._has_missing = np.zeros((channel_count, _BIN_COUNT), bool)

    def add_samples(self, samples: Floats) -> None:
        """`samples` is (T, channels)."""
        if not len(samples):
            return
        while self.sample_count + len(samples) > _BIN_COUNT * self.width:
            self._double_width()
        values = np.array(samples.T, np.float64, order="C")
        is_missing = ~np.isfinite(values)
        values[is_missing] = np.nan
        first_bin, offset = divmod(self.sample_count, self.width)
        edges = np.arange(-offset, len(samples), self.width).clip(0)
        for ufunc, bins, operand in (
            (np.fmin, self._minima, values),
            (np.fmax, self._maxima, values),
            (np.logical_or, self._has_missing, is_missing),
        ):
            updated = bins[:, first_bin : first_bin + len(edges)]
            ufunc(updated, ufunc.reduceat(operand, edges, axis=1), out=updated)
        self.sample_count += len(samples)

    def get_extrema(self, channel: int) -> tuple[Floats, Floats, Floats]:
        """Each bin's central sample index, minimum and maximum. An empty bin has NaN extrema."""
        starts = np.arange(0, self.sample_count, self.width)
        centres = (starts + np.minimum(starts + self.width, self.sample_count) - 1) / 2
        extrema = np.array([self._minima[channel], self._maxima[channel]])[:, : len(starts)]
        minima, maxima = extrema.clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        return centres, minima, maxima

    def find_missing(self, channel: int) -> Floats:
        """The central sample index of each bin that has a missing value."""
        centres = self.get_extrema(channel)[0]
        return centres[self._has_missing[channel, : len(centres)]]

    def _double_width(self) -> None:
        for ufunc, bins, fill_value in (
            (np.fmin, self._minima, np.nan),
            (np.fmax, self._maxima, np.nan),
            (np.logical_or, self._has_missing, False),
        ):
            bins[:, : _BIN_COUNT // 2] = ufunc(bins[:, ::2], bins[:, 1::2])
            bins[:, _BIN_COUNT // 2 :] = fill_value
        self.width *= 2


@dataclass
class Episode:
    label: str
    channel: int | None
    onset: int
    start: int
    start_time: float | None = None
    end_time: float | None = None
    end: int | None = None
    """None if it was still open when its recording ended."""


class Timeline:
    """A detector's stream that also keeps the data for `plot_timeline`, in bounded memory.

    Parameters
    ----------
    detector : the detector to run.
    name : the stream name that the events carry.
    """

    def __init__(self, detector: Detector, name: str = "") -> None:
        self.detector, self.name = detector, name
        self.waveform, self.trace = MinMaxBins(detector.channels), MinMaxBins(1)
        self.incomplete_count = 0
        """Samples with a missing value in any channel."""
        self.recording_offsets = [0]
        self.episodes: list[Episode] = []
        """The first MAX_LISTED_EPISODES."""
        self.label_counts, self.channel_counts = Counter[str](), Counter[int]()
        """Episodes by their last label, and by channel."""
        self.onset_spans: dict[str, list[list[int]]] = defaultdict(list)
        self.alarm_spans: dict[str, list[list[int]]] = defaultdict(list)
        self.start_indices: dict[str, list[int]] = defaultdict(list)
        """By label: onset to start, start to end, and starts. Those within one bin are merged."""
        self.has_lead_in = False
        self.channel_names: list[str] | None = None
        self.time_zone: tzinfo | None = None
        """The names and the zone of the chunks, if they have them."""
        self._times = MinMaxBins(1)
        self._stream = detector.stream(name)
        self._origin = 0  # the timeline index of the stream's sample 0
        self._open_episode: Episode | None = None

    def update(self, chunk: ArrayLike) -> list[Event]:
        """Process the next samples, (T,) or (T, channels), and return their events."""
        block, crossings = self._stream.convert_chunk(chunk), []
        samples = np.asarray(block)
        if isinstance(block, Recording):
            self.channel_names = self.channel_names or block.names
            if block.has_dates and block.times is not None:
                self._times.add_samples(block.times[:, None])
                self.time_zone = block.time_zone
        for step in self._stream.iterate_steps(block):
            processed, samples = np.split(samples, [len(step.trace)])
            self.waveform.add_samples(processed)
            self.trace.add_samples(step.trace[:, None])
            if not (is_finite := np.isfinite(processed)).all():
                self.incomplete_count += int((~is_finite.all(1)).sum())
            crossings += step.crossings
        events = self._stream.create_events(crossings, block)
        for event in events:
            self._record_event(event)
        return events

    def warn_if_warming_up(self) -> None:
        self._stream.warn_if_warming_up()

    def get_dates(self) -> tuple[Floats, Floats] | None:
        """Sample indices and their Unix times, or None unless every sample has a later date."""
        count = self._times.sample_count
        if count < 2 or count != self.waveform.sample_count or len(self.recording_offsets) > 2:
            return None
        _, minima, maxima = self._times.get_extrema(0)
        indices = np.append(np.arange(0.0, count, self._times.width), count - 1)
        times = np.fmax.accumulate(np.append(minima, maxima[-1]))
        return (indices, times) if times[-1] > times[0] else None

    def add_lead_in(self, samples: Floats) -> None:
        """Before the first `update`, process samples that the plot omits."""
        self._stream.update(samples)
        self._origin -= len(samples)
        self.has_lead_in = True

    def end_recording(self) -> None:
        """Later samples are appended to the timeline as a new stream."""
        self._close_episode(self.waveform.sample_count)
        for spans in (*self.onset_spans.values(), *self.alarm_spans.values()):
            unmerged, spans[:] = spans.copy(), []  # the bins have widened since the early spans
            for start, end in unmerged:
                self._add_span(spans, start, end)
        if self.waveform.sample_count > self.recording_offsets[-1]:
            self._origin = self.waveform.sample_count
            self.recording_offsets.append(self._origin)
            self._stream = self.detector.stream(self.name)

    def _record_event(self, event: Event) -> None:
        index = self._origin + event.index
        if event.event == "start":
            self._open_episode = Episode(
                "", event.channel, self._origin + event.onset, index, event.time
            )
        if episode := self._open_episode:
            episode.label = event.label or episode.label
            if event.event == "end":
                episode.end, episode.end_time = index, event.time
                self._close_episode(index)

    def _close_episode(self, end: int) -> None:
        episode, self._open_episode = self._open_episode, None
        if episode is None:
            return
        self.label_counts[episode.label] += 1
        if episode.channel is not None:
            self.channel_counts[episode.channel] += 1
        if len(self.episodes) < MAX_LISTED_EPISODES:
            self.episodes.append(episode)
        self._add_span(self.onset_spans[episode.label], episode.onset, episode.start)
        self._add_span(self.alarm_spans[episode.label], episode.start, end)
        starts = self.start_indices[episode.label]
        if not starts or episode.start - starts[-1] >= self.waveform.width:
            starts.append(episode.start)

    def _add_span(self, spans: list[list[int]], start: int, end: int) -> None:
        if spans and start - spans[-1][1] < self.waveform.width:
            spans[-1][1] = end
        else:
            spans.append([start, end])
