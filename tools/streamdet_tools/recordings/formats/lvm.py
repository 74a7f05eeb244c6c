"""LabVIEW measurement files (.lvm). Segments are concatenated."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import lvm_read
import numpy as np

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.timeseries.sampling import rates
from streamdet.timeseries.tables import Column, Table
from streamdet_tools.recordings.options import ReadOptions


def open_table(path: Path, stack: ExitStack, options: ReadOptions) -> Table:
    # By default the library reads and writes a pickle cache next to the file.
    file = lvm_read.read(str(path), read_from_pickle=False, dump_file=False)
    segments = [file[number] for number in range(file["Segments"])]
    first_segment, names = segments[0], segments[0]["Channel names"]
    if any(segment["Channel names"] != names for segment in segments):
        raise StreamdetError("the segments have different channels")
    has_time_column = "X_Value" in names
    periods = (period for period in first_segment.get("Delta_X", ()) if np.isfinite(period))
    columns = []
    for name, values in zip(names, first_segment["data"].T, strict=False):
        if name == "X_Value":
            columns.append(Column("time", "s", head=values))
        elif name != "Comment":
            # With a time column, Delta_X is often left at its default of 1.
            rate = rates.parse_rate_setting("Delta_X", next(periods, 0))
            columns.append(Column(name, rate=None if has_time_column else rate))

    def read_blocks(selected: list[int]) -> Iterator[Floats]:
        return (segment["data"][:, selected] for segment in segments if len(segment["data"]))

    return Table(columns, read_blocks)
