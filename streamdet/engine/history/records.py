"""The records that the history stores."""

import math
from typing import NamedTuple

import msgspec

from streamdet.arrays import Floats, Ints
from streamdet.detection.events import Event
from streamdet.kernels.history import INDEX_BITS, INDEX_MASK, SUMMARY, VALUES

EPISODE_LEVEL = -1
"""The level of the samples around episodes. They are kept apart, so that they last longer."""
_RUN_COUNT = 2 ** (53 - INDEX_BITS)  # a position must be exact as a float64

type StreamKey = tuple[str, str]
"""The names of a detector and of a stream."""


class Series(msgspec.Struct, kw_only=True, gc=False):
    """The samples of one stream, as one detector and its replacements have seen them."""

    id: int
    detector: str
    stream: str
    channels: int
    run: int = 0
    """It advances whenever the stream's indexes begin again."""
    nonce: str = ""
    """That of the stream's state in this run."""
    channel_names: tuple[str, ...] = ()
    rate: float | None = None
    threshold: float = 0.0
    has_timestamps: bool = False
    """Whether the times are the sender's, and not those of arrival."""

    def begin_run(self, nonce: str) -> None:
        self.run, self.nonce = (self.run + 1) % _RUN_COUNT, nonce

    def compute_position(self, index: int) -> int:
        return self.run << INDEX_BITS | index & INDEX_MASK


class Mark(NamedTuple):
    """Where a sample is in its series."""

    position: int
    time: float


class Episode(msgspec.Struct, kw_only=True):
    id: str
    """That of its `start` event."""
    series_id: int | None
    start: Event
    latest: Event
    """The last `start`, `update` or `label`."""
    end: Event | None = None
    severity: float | None = None
    """The highest so far."""
    onset: Mark
    start_time: float
    recovery: Mark | None = None
    """The first sample after the episode."""
    is_acknowledged: bool = False

    @property
    def key(self) -> StreamKey:
        return self.start.detector, self.start.stream

    @property
    def end_position(self) -> float:
        """That of its recovery, but after its `start` event. It is infinite while it is open."""
        after_start = self.onset.position + self.start.index - self.start.onset + 1
        return max(self.recovery.position if self.recovery else math.inf, after_start)


class Chunks(NamedTuple):
    """Runs of consecutive points of one level, each of one series."""

    level: int
    tier: int
    """Chunks of a tier fill the disk at a similar rate, and the oldest are deleted first."""
    series_ids: Ints
    lengths: Ints
    stored_lengths: Ints
    """How many leading points of each run are on disk already, in a chunk that it replaces."""
    points: Floats


def get_point_width(level: int, channels: int) -> int:
    return SUMMARY + 3 * channels if level > 0 else VALUES + channels
