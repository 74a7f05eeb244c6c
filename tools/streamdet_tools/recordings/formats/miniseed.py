"""miniSEED 2 and 3, in counts. Channels are aligned by time, and gaps become missing samples."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pymseed

from streamdet.errors import StreamdetError
from streamdet.timeseries.tables import Column, Table, TableBlock, TimeOrigin, iter_block_ranges
from streamdet_tools.recordings.options import ReadOptions


def open_table(path: Path, stack: ExitStack, options: ReadOptions) -> Table:
    traces = pymseed.MS3TraceList.from_file(str(path), unpack_data=True)
    stack.callback(traces.close)  # It owns the sample buffers.
    signals = [trace for trace in traces if trace[0].samprate > 0]  # The others are logs.
    origin = TimeOrigin(0.0)
    columns = [
        Column(".".join(pymseed.sourceid2nslc(x.sourceid)), rate=x[0].samprate, origin=origin)
        for x in signals
    ]

    def read_rows(selected: list[int], _: list[int]) -> Iterator[TableBlock]:
        segments = [(channel, s) for channel, k in enumerate(selected) for s in signals[k]]
        # The longest segment sets the grid, because another may be dated 1970 by an unset clock.
        reference = max((segment for _, segment in segments), key=lambda s: s.samplecnt)
        rate, origin.unix_time = reference.samprate, reference.starttime / 10**9
        if any(abs(segment.samprate / rate - 1) > 1e-3 for _, segment in segments):
            raise StreamdetError("a channel's sample rate changes between segments")
        aligned = [
            (channel, round((s.starttime - reference.starttime) * 1e-9 * rate), s.np_datasamples)
            for channel, s in segments
        ]
        for first, end in _merge_spans([(offset, offset + len(x)) for _, offset, x in aligned]):
            for start, stop in np.array([*iter_block_ranges(end - first, len(selected))]) + first:
                block = np.full((stop - start, len(selected)), np.nan)
                for channel, offset, values in aligned:
                    if offset < stop and start < offset + len(values):
                        part = values[max(start - offset, 0) : stop - offset]
                        block[max(offset - start, 0) :][: len(part), channel] = part
                yield TableBlock(block, [np.arange(start, stop) / rate])

    return Table(columns, read_rows=read_rows, is_segmented=True)


def _merge_spans(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Return the union of half-open `spans`, in order."""
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(span for span in spans if span[0] < span[1]):
        if merged and start <= merged[-1][1]:
            start, previous_stop = merged.pop()
            stop = max(stop, previous_stop)
        merged.append((start, stop))
    return merged
