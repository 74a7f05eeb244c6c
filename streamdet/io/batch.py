"""The ragged batch that one step takes."""

from typing import NamedTuple, Self

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.io.samples import SINGLE_ROW, make_single_offsets

_UNKNOWN_TIME = np.full(1, np.nan)
_TIME_TOLERANCE = 1e-5  # seconds: well above the rounding error of a Unix time


class Batch(NamedTuple):
    """Segment i is samples[offsets[i]:offsets[i + 1]], the next of the stream in row rows[i].

    Its first sample has index start_indices[i] in that stream, and Unix time start_times[i], which
    is NaN where unknown. A row may have several segments, in order.
    """

    rows: Ints
    offsets: Ints
    start_indices: Ints
    start_times: Floats
    samples: Floats

    @classmethod
    def from_samples(cls, samples: Floats, start_index: Ints = SINGLE_ROW) -> Self:
        """One segment of the stream in row 0. `start_index` has one element, by default 0."""
        return cls(SINGLE_ROW, make_single_offsets(samples), start_index, _UNKNOWN_TIME, samples)

    @classmethod
    def from_timed_samples(
        cls, samples: Floats, start_index: int, times: Floats, rate: float | None
    ) -> Self:
        """Samples of the stream in row 0, with a new segment wherever `times` leave the `rate`."""
        is_start = np.ones(len(times), bool)
        if rate:
            errors = times - times[0] - np.arange(len(times)) / rate
            is_start[1:] = np.diff(np.rint(errors / _TIME_TOLERANCE)) != 0
        starts = np.flatnonzero(is_start)
        offsets = np.append(starts, len(samples))
        return cls(np.zeros_like(starts), offsets, start_index + starts, times[starts], samples)
