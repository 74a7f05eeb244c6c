"""Parquet, through Arrow."""

from contextlib import ExitStack
from pathlib import Path

from pyarrow.parquet import ParquetFile

from streamdet.timeseries.tables import Table, get_block_length
from streamdet_tools.recordings.cells import open_text_frames
from streamdet_tools.recordings.options import ReadOptions


def open_table(path: Path, stack: ExitStack, options: ReadOptions) -> Table:
    file = ParquetFile(stack.enter_context(path.open("rb")), buffer_size=2**20, pre_buffer=False)
    batches = file.iter_batches(get_block_length(len(file.schema_arrow.names)))
    frames = (batch.to_pandas(ignore_metadata=True, date_as_object=False) for batch in batches)
    return open_text_frames(frames, options)
