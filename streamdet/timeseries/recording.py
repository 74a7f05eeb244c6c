"""A recording: samples at a constant rate, with their names, times and source rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import tzinfo
from typing import Any

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.timeseries.sampling.rates import Rate


@dataclass(frozen=True, eq=False)
class Recording:
    """A recording, or one block of it. It is accepted wherever an array of samples is."""

    samples: Floats
    """Shape (T, channels), with NaN for missing samples."""
    names: list[str] | None = None
    """The channel names, or None if the source has none."""
    rate_estimate: Rate | None = None
    """The sample rate with its uncertainty."""
    times: Floats | None = None
    """Shape (T,), in seconds: Unix times if `has_dates`, and otherwise the source's own."""
    rows: Ints | None = None
    """Shape (T,): the source's data row, from 0. A sample in a gap has the row before the gap."""
    row_count: int | None = None
    """The number of rows of the source, if it is a DataFrame or a Series."""
    has_dates: bool = False
    time_zone: tzinfo | None = None
    """The zone of the source's dates, in which labels that state none are read."""
    is_held: bool = False
    """Whether the source reports only changes, so that values were held between its rows."""
    is_regridded: bool = False
    """Whether a sample may combine several rows, as after pivoting or resampling."""

    @property
    def rate(self) -> float | None:
        """The sample rate in Hz, from the source's metadata or its time column."""
        return self.rate_estimate.hz if self.rate_estimate else None

    @property
    def start_time(self) -> float | None:
        """The Unix time of the first sample, or None if the source has no dates."""
        if not self.has_dates or self.times is None or not len(self.times):
            return None
        return float(self.times[0])

    def locate_sample(self, index: int) -> tuple[float | None, int | None]:
        """Return the time and the row of a sample, where they are known."""
        index = min(max(index, 0), len(self) - 1)
        time = math.nan if self.times is None else float(self.times[index])
        row = None if self.rows is None else int(self.rows[index])
        return time if math.isfinite(time) else None, row

    def __len__(self) -> int:
        return len(self.samples)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.samples, dtype, copy=copy)

    def __getitem__(self, key: slice) -> Recording:
        times = None if self.times is None else self.times[key]
        rows = None if self.rows is None else self.rows[key]
        return replace(self, samples=self.samples[key], times=times, rows=rows)


def concatenate_recordings(blocks: Sequence[Recording]) -> Recording:
    """Join the consecutive blocks of one recording."""
    if len(blocks) == 1:
        return blocks[0]
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(block, name) for block in blocks])
        for name in ("samples", "times", "rows")
        if getattr(blocks[0], name) is not None
    }
    return replace(blocks[0], **arrays)
