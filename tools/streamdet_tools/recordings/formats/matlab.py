"""MATLAB's .mat: SciPy reads versions 4 to 7, and h5py version 7.3.

Tables, timetables and dates are objects in an undocumented encoding, which mat-io decodes.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import matlab

from streamdet.timeseries.tables import Table
from streamdet_tools.recordings.formats import variables
from streamdet_tools.recordings.options import ReadOptions


class _Hdf5Array:
    """A version 7.3 array, which is stored transposed, with complex numbers as records."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._is_vector = dataset, dataset.size == max(dataset.shape)
        self.shape = (dataset.size,) if self._is_vector else dataset.shape[::-1]
        self.dtype = np.dtype(complex) if dataset.dtype.names else dataset.dtype

    def __getitem__(self, key: Any) -> Any:
        if self._is_vector and key != ():
            key = tuple(key if size > 1 else 0 for size in self._dataset.shape)
        else:
            key = key[::-1] if isinstance(key, tuple) else (slice(None), key)
        values = np.asarray(self._dataset[key]).T
        return values["real"] + 1j * values["imag"] if values.dtype.names else values


def open_table(path: Path, stack: ExitStack, options: ReadOptions) -> Table:
    file: Any = stack.enter_context(path.open("rb"))
    if matlab.matfile_version(file)[0] < 2:
        contents = matlab.loadmat(file, simplify_cells=True)
        has_objects = "__function_workspace__" in contents
    else:
        import h5py

        contents = stack.enter_context(h5py.File(path, "r"))
        has_objects = "#subsystem#" in contents
    arrays = dict(_iter_arrays(contents))
    if has_objects:
        try:
            import matio
        except ModuleNotFoundError:
            if not any(array.shape and np.prod(array.shape) > 1 for array in arrays.values()):
                raise
        else:
            arrays |= dict(_iter_objects(matio.load_from_mat(str(path))))
    return variables.open_table(arrays)


def _iter_objects(struct: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dates, the durations and the tables' variables, from mat-io's result."""
    frames = [value for value in struct.values() if hasattr(value, "columns")]
    for name, value in struct.items():
        if hasattr(value, "columns"):
            frame = value.reset_index() if value.index.dtype.kind in "Mm" else value
            table_prefix = f"{prefix}{name}." if len(frames) > 1 or prefix else ""
            for label, column in frame.items():
                yield f"{table_prefix}{label}", np.asarray(column.values)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "Mm":
            yield prefix + name, value.ravel()
        elif isinstance(value, np.ndarray) and value.dtype.names and value.size == 1:
            fields = dict(zip(value.dtype.names, value.item(), strict=True))
            yield from _iter_objects(fields, f"{prefix}{name}.")


def _iter_arrays(struct: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the variables, with struct fields named `name.field`."""
    for name, value in struct.items():
        if name.startswith(("__", "#")):
            continue
        if isinstance(value, Mapping):
            yield from _iter_arrays(value, f"{prefix}{name}.")
        elif hasattr(value, "attrs"):
            is_numeric = not {"MATLAB_empty", "MATLAB_object_decode"} & set(value.attrs)
            if is_numeric and value.attrs.get("MATLAB_class") != b"char":
                yield prefix + name, _Hdf5Array(value)
        elif isinstance(value, np.ndarray | int | float):
            yield prefix + name, np.asarray(value)
