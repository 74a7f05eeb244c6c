"""HDF5. Datasets are named by their paths, and the fields of a compound dataset follow a dot."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from streamdet.errors import StreamdetError
from streamdet.timeseries.tables import Table
from streamdet_tools.recordings.formats import variables
from streamdet_tools.recordings.options import ReadOptions


class _Field:
    def __init__(self, dataset: Any, name: str) -> None:
        self._view = dataset.fields(name)
        self.shape, self.dtype = dataset.shape, dataset.dtype[name]

    def __getitem__(self, key: Any) -> Any:
        return self._view[key]


def open_table(path: Path, stack: ExitStack, options: ReadOptions) -> Table:
    file = stack.enter_context(h5py.File(path, "r"))
    arrays: dict[str, Any] = {}
    attributes: dict[str, Any] = {}

    def collect_arrays(name: str, item: Any) -> None:
        if "pandas_type" in item.attrs:
            raise StreamdetError("it is a pandas HDFStore, which has pickles; save it as Parquet")
        for key, value in item.attrs.items():
            if np.ndim(value) == 0 and variables.parse_scalar_rate(key, np.asarray(value)):
                attributes[f"{name}.{key}"] = np.asarray(value)
        if isinstance(item, h5py.Dataset) and item.shape is not None:
            fields = {f"{name}.{x}": _Field(item, x) for x in item.dtype.names or ()}
            arrays.update(fields or {name: item})

    collect_arrays("", file)
    file.visititems(collect_arrays)
    table = variables.open_table(arrays | attributes)
    if len(table.columns) == 1:
        table.columns[0] = table.columns[0]._replace(name=table.columns[0].variable)
    return table
