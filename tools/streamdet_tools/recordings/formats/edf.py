"""EDF, EDF+ and BDF, in physical units."""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import edfio
import numpy as np

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.timeseries.tables import Column, Table, TimeOrigin, iter_block_ranges
from streamdet_tools.recordings.options import ReadOptions


def open_table(path: Path, stack: ExitStack, options: ReadOptions) -> Table:
    is_bdf = stack.enter_context(path.open("rb")).read(1) == b"\xff"
    file: Any = edfio.read_bdf(path) if is_bdf else edfio.read_edf(path, lazy_load_data=True)
    if file.reserved.endswith("+D") and not file.is_continuous:
        raise StreamdetError("the records are discontinuous (EDF+D); export one continuous segment")
    signals = file.signals

    def read_blocks(selected: list[int]) -> Iterator[Floats]:
        record_size = signals[selected[0]].samples_per_data_record * len(selected)
        for span in iter_block_ranges(file.num_data_records, record_size):
            start, stop = (record * file.data_record_duration for record in span)
            yield np.column_stack([signals[k].get_data_slice(start, stop) for k in selected])

    origin = None
    with suppress(ValueError):  # The date is anonymised.
        origin = TimeOrigin(datetime.combine(file.startdate, file.starttime, UTC).timestamp())
    columns = [
        # BioSemi's Status channel has trigger codes and flags.
        Column(s.label, rate=s.sampling_frequency, origin=origin, is_auxiliary=s.label == "Status")
        for s in signals
    ]
    return Table(columns, read_blocks)
