"""Convert the DataFrames that one stream gets, a chunk at a time, to blocks of a recording."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from streamdet.timeseries.conversion import as_recording, get_record_names
from streamdet.timeseries.recording import Recording
from streamdet.timeseries.sampling import gaps
from streamdet.timeseries.tables import TimedRows, concatenate_rows

_MAX_STEP = 1.75  # In periods, as for a file whose timestamps have little jitter.


class ChunkConverter:
    """A chunk may be too short to show its rate, so gaps are found with the detector's."""

    def __init__(self, record: Mapping[str, Any], channels: int, rate: float | None) -> None:
        self._record, self._channels, self._rate = record, channels, rate
        self._row_count = 0
        self._last_row: TimedRows | None = None

    def convert_chunk(self, chunk: Any) -> Recording:
        if isinstance(chunk, Recording):
            return as_recording(chunk, self._record, self._channels, self._rate)
        if self._is_one_row(chunk):
            chunk = chunk.to_frame().T.infer_objects()
        block = as_recording(chunk, self._record, self._channels, gap_mode="skip")
        if block.rows is None:
            return block
        rows, self._row_count = block.rows + self._row_count, self._row_count + len(chunk)
        is_unit_assumed = block.rate_estimate and block.rate_estimate.unit_assumed
        if block.times is None or not self._rate or is_unit_assumed:
            return replace(block, rows=rows)
        parts = [*filter(None, [self._last_row]), TimedRows(block.samples, block.times, rows)]
        steps = gaps.StepStatistics.from_period(1 / self._rate)._replace(max_step=_MAX_STEP)
        is_held = np.full(self._channels, bool(self._record.get("is_held")))
        filled = concatenate_rows(
            list(gaps.fill_gaps(iter([concatenate_rows(parts)]), steps, "the chunk", is_held))
        )
        self._last_row = filled.take([-1])
        samples, times, rows = filled.take(slice(len(parts) - 1, None))
        return replace(block, samples=samples, times=times, rows=rows)

    def _is_one_row(self, chunk: Any) -> bool:
        """Whether `chunk` is a row of a DataFrame, as `iterrows` gives, rather than a column."""
        if chunk.ndim > 1 or chunk.index.nlevels > 1:
            return False
        if (names := get_record_names(self._record)) and chunk.index.dtype.kind == "O":
            return all(name in chunk.index for name in names)
        return 1 < self._channels == len(chunk) and chunk.dtype.kind != "c"
