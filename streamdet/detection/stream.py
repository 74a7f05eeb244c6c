"""One stream of a detector, fed a chunk at a time."""

import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from streamdet.arrays import Floats
from streamdet.detection.episodes import StepResult
from streamdet.detection.events import Event
from streamdet.detection.health import HealthMonitor
from streamdet.io.batch import Batch
from streamdet.io.chunks import ChunkReplayer
from streamdet.io.samples import PLAIN_TYPES, as_samples, is_labelled
from streamdet.kernels.episodes.crossings import Crossing

if TYPE_CHECKING:
    from streamdet.timeseries.chunks import ChunkConverter
    from streamdet.timeseries.recording import Recording

log = logging.getLogger(__name__)


class _Detector(Protocol):
    channels: int
    decimation: int
    step_size: int
    uses_time: bool
    health: HealthMonitor
    record: dict[str, Any]

    @property
    def rate(self) -> Any: ...

    def create_tables(self, stream_count: int) -> list[Floats]: ...

    def step(self, tables: list[Floats], batch: Batch) -> StepResult: ...

    def create_event(
        self,
        crossing: Crossing,
        stream: str,
        time: float | None = None,
        *,
        row: int | None = None,
        names: Sequence[str] | None = None,
    ) -> Event: ...


class DetectorStream:
    """One stream's events. They do not depend on how the stream is cut into chunks."""

    def __init__(self, detector: _Detector, name: str) -> None:
        self._detector, self._name = detector, name
        self._tables = detector.create_tables(1)
        self._next_index = np.zeros(1, np.int64)
        self._replayer = ChunkReplayer(detector.channels)
        self._converter: ChunkConverter | None = None

    @property
    def is_warming_up(self) -> bool:
        """Whether the stream is still learning its baseline, and so can report no episode."""
        return bool(self._detector.health.find_warming_up(self._tables)[0])

    def warn_if_warming_up(self) -> None:
        """Call this at the end of a recording."""
        if self.is_warming_up:
            log.warning(
                "the recording ends inside the warm-up, so none of its %d samples was judged",
                self._next_index[0],
            )

    def convert_chunk(self, chunk: ArrayLike) -> Floats | Recording:
        """The next samples, with the detector's channels, and with their times if they have any."""
        detector = self._detector
        if not is_labelled(chunk):
            return as_samples(chunk, detector.channels)
        if self._converter is None:
            from streamdet.timeseries.chunks import ChunkConverter

            self._converter = ChunkConverter(detector.record, detector.channels, detector.rate)
        return self._converter.convert_chunk(chunk)

    def iterate_steps(self, chunk: ArrayLike) -> Iterator[StepResult]:
        block, detector = self.convert_chunk(chunk), self._detector
        samples, times = np.asarray(block), None
        if detector.uses_time and not isinstance(block, np.ndarray) and block.has_dates:
            times = block.times
        for first in range(0, len(samples), detector.step_size):
            span = slice(first, first + detector.step_size)
            if times is None:
                batch = Batch.from_samples(samples[span], self._next_index)
            else:
                index = self._next_index[0]
                batch = Batch.from_timed_samples(samples[span], index, times[span], detector.rate)
            result = detector.step(self._tables, batch)
            self._next_index[0] += len(batch.samples)
            yield result

    def create_events(
        self, crossings: Sequence[Crossing], block: Floats | Recording
    ) -> list[Event]:
        """The events for the crossings of `block`, which holds the stream's latest samples."""
        create_event, name = self._detector.create_event, self._name
        if isinstance(block, np.ndarray):
            return [create_event(each, name) for each in crossings]
        first_index, events = int(self._next_index[0]) - len(block), []
        for crossing in crossings:
            time, row = block.locate_sample(crossing.sample_index - first_index)
            events.append(create_event(crossing, name, time, row=row, names=block.names))
        return events

    def update(self, chunk: ArrayLike) -> list[Event]:
        """The events that the next samples bring.

        Parameters
        ----------
        chunk : (T,) or (T, channels), or one sample. NaN is a missing value. The columns of a
            DataFrame are matched by name, and a jump in its times is a gap.
        """
        if type(chunk) not in PLAIN_TYPES and is_labelled(chunk):
            steps = self.iterate_steps(block := self.convert_chunk(chunk))
            return self.create_events([each for step in steps for each in step.crossings], block)
        replayer, detector = self._replayer, self._detector
        # With decimation, the arrays of a step vary in length, so it cannot be replayed.
        if detector.decimation > 1:
            samples: Floats | None = as_samples(chunk, detector.channels)
        else:
            samples = replayer.load_chunk(chunk)
        if samples is not None:
            crossings = [each for step in self.iterate_steps(samples) for each in step.crossings]
        else:
            if not replayer.calls:
                batch = Batch.from_samples(replayer.samples, self._next_index)
                result: Any = replayer.record_step(detector.step, self._tables, batch)
            else:
                for call in replayer.calls:
                    result = call()
            # A replay returns what the step's last kernel does.
            crossings = result if type(result) is list else result.crossings
            self._next_index[0] += len(replayer.samples)
        return [detector.create_event(each, self._name) for each in crossings] if crossings else []
