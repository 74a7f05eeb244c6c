"""JSON Lines: one object per row. Nested fields are named like `ENERGY.Power`."""

import codecs
from collections.abc import Iterator
from typing import Any, BinaryIO

import msgspec
import pandas as pd

from streamdet.errors import StreamdetError
from streamdet.timeseries.tables import Table
from streamdet_tools.recordings.cells import open_text_frames
from streamdet_tools.recordings.options import ReadOptions

_CHUNK_BYTES = 2**22
_DECODER = msgspec.json.Decoder(dict[str, Any])


def open_table(file: BinaryIO, options: ReadOptions) -> Table:
    return open_text_frames(_read_frames(file), options)


def _read_frames(file: BinaryIO) -> Iterator[pd.DataFrame]:
    """Yield chunks, all with the fields of the first."""
    fields, line_count = None, 0
    while lines := file.readlines(_CHUNK_BYTES):
        records = []
        for number, line in enumerate(lines, line_count + 1):
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    # Python's json module writes NaN, which is not JSON.
                    records.append(_DECODER.decode(line.replace(b": NaN", b": null")))
                except msgspec.DecodeError as error:
                    raise StreamdetError(f"line {number} is not a JSON object: {error}") from None
        line_count += len(lines)
        if records:
            frame = pd.json_normalize(records)
            fields = frame.columns if fields is None else fields
            yield frame.reindex(columns=fields)
