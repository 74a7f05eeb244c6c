"""PhysioNet's WFDB records, in physical units."""

from collections.abc import Iterator
from contextlib import ExitStack
from datetime import UTC
from pathlib import Path

import numpy as np
import wfdb

from streamdet.arrays import Floats
from streamdet.timeseries.tables import Column, Table, TimeOrigin, iter_block_ranges
from streamdet_tools.recordings.options import ReadOptions


def open_table(path: Path, stack: ExitStack, options: ReadOptions) -> Table:
    record = str(path.absolute().with_suffix(""))
    length = wfdb.read_header(record).n_frames
    # A multi-segment record has signal names only in its segment headers.
    head = wfdb.read_record(record, layout="expanded", stop=1 if length else None)
    signals = zip(head.metadata.signals, head.signals.samples_per_frame, strict=True)
    start = head.metadata.base_datetime
    origin = TimeOrigin(start.replace(tzinfo=UTC).timestamp()) if start else None
    columns = [
        Column(signal.name or "", rate=head.metadata.fs * per_frame, origin=origin)
        for signal, per_frame in signals
    ]

    def read_blocks(selected: list[int]) -> Iterator[Floats]:
        for start, stop in iter_block_ranges(length, len(columns)) if length else [(0, None)]:
            block = wfdb.read_record(record, layout="expanded", start=start, stop=stop)
            yield np.column_stack([block.signals.values[k] for k in selected])

    return Table(columns, read_blocks)
