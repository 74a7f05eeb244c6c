"""The interface for observers of scored batches, and a buffer for their samples."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.events import Event
from streamdet.engine.processing.state_table import StateTable
from streamdet.io.batch import Batch


class ScoredBatch(NamedTuple):
    detector: Detector
    states: StateTable
    batch: Batch
    trace: Floats
    events: Sequence[tuple[int, Event]]
    """Pairs of a segment index and an event of an episode."""
    message_times: Floats
    """The time of each segment's first sample if the rate is known, else of its message, or NaN."""


class Observer(Protocol):
    def observe_batch(self, scored: ScoredBatch) -> None: ...

    def forget_stream(self, detector: str, stream: str) -> None:
        """Called when the stream expires or restarts."""


class SampleBuffer:
    """Consecutive samples of one stream, as float64 rows."""

    def __init__(self, width: int) -> None:
        self.first = self.end = 0
        self.width, self._bytes = width, bytearray()

    @property
    def size(self) -> int:
        return len(self._bytes)

    def append(self, first: int, rows: Floats) -> None:
        """Append `rows` at index `first`. Non-contiguous rows replace the contents."""
        if first != self.end:
            self.first, self._bytes = first, bytearray()
        self._bytes += rows.data
        self.end = first + len(rows)

    def keep_last(self, count: int) -> None:
        if (excess := self.end - self.first - count) > 0:
            del self._bytes[: 8 * self.width * excess]
            self.first += excess

    def get_range(self, start: int, stop: int) -> Floats:
        """Return a copy of the buffered samples with indexes from `start` up to `stop`."""
        low, high = (8 * self.width * max(index - self.first, 0) for index in (start, stop))
        return np.frombuffer(self._bytes[low:high]).reshape(-1, self.width)
