"""NumPy's .npy."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from streamdet.timeseries.tables import Table
from streamdet_tools.recordings.formats import variables
from streamdet_tools.recordings.options import ReadOptions


class _RemappedArray:
    """An array that is memory-mapped per slice, so that pages already read are released."""

    def __init__(self, path: Path, field: str | None = None) -> None:
        self._path, self._field = path, field
        self.shape, self.dtype = self[...].shape, self[...].dtype

    def __getitem__(self, key: Any) -> Any:
        array = np.lib.format.open_memmap(self._path, "r")
        return (array[self._field] if self._field else array)[key]


def open_table(path: Path, stack: ExitStack, options: ReadOptions) -> Table:
    array = _RemappedArray(path)
    fields = {field: _RemappedArray(path, field) for field in array.dtype.names or ()}
    return variables.open_table(fields or {"": array})
