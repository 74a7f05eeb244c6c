"""Raw binary: numbers of one type, with the channels interleaved."""

from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from streamdet.errors import StreamdetError
from streamdet.timeseries.tables import Column, Table, get_block_length

DTYPE_BY_SUFFIX = {".f32": "<f4", ".f64": "<f8", ".cf32": "<c8", ".fc32": "<c8", ".cfile": "<c8"}


def open_table(file: BinaryIO, dtype: str, channels: int) -> Table:
    try:
        item_type = np.dtype(dtype)
    except TypeError, ValueError, SyntaxError:
        item_type = np.dtype(object)
    if item_type.kind not in "fiuc":
        raise StreamdetError(f"--dtype takes a type such as int16 or '>f4', not {dtype!r}")
    frame_size = item_type.itemsize * channels

    def read_blocks(selected: list[int]) -> Iterator[NDArray[Any]]:
        while content := file.read(frame_size * get_block_length(channels)):
            if remainder := len(content) % frame_size:
                raise StreamdetError(
                    f"the file ends {remainder} byte(s) into a sample of {channels} × "
                    f"{item_type.name}; check --dtype and --interleaved"
                )
            yield np.frombuffer(content, item_type).reshape(-1, channels)[:, selected]

    return Table([Column()] * channels, read_blocks)
