"""Present named arrays as one table, for the formats that store several."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from streamdet.errors import StreamdetError
from streamdet.timeseries.frames import create_datetime_parser
from streamdet.timeseries.sampling import rates
from streamdet.timeseries.tables import (
    Column,
    Table,
    TableBlock,
    get_block_length,
    iter_block_ranges,
)

_MAX_COLUMNS = 32  # An array with more columns than this, and than rows, has one channel per row.


def open_table(variables: Mapping[str, Any]) -> Table:
    """Each variable needs only `shape`, `dtype` and slicing."""
    numeric = {name: array for name, array in variables.items() if array.dtype.kind in "fiubcMm"}
    stated_rates = (parse_scalar_rate(name, array) for name, array in numeric.items())
    rate = next(filter(None, stated_rates), None)
    arrays = {
        name: array
        for name, array in numeric.items()
        if len(array.shape) in (1, 2) and (len(numeric) == 1 or np.prod(array.shape) > 1)
    }
    if not arrays:
        contents = ", ".join(f"{name} {a.dtype} {a.shape}".strip() for name, a in variables.items())
        raise StreamdetError(f"no numeric array of shape (T,) or (T, channels); found: {contents}")
    return open_arrays(arrays, rate)


def parse_scalar_rate(name: str, array: Any) -> float | None:
    """Return the rate in Hz if the variable is a scalar with a name such as `run.Fs`."""
    if array.dtype.kind not in "fiu" or np.prod(array.shape) != 1:
        return None
    return rates.parse_rate_setting(re.split(r"[./]", name)[-1], abs(array[()].item()))


def open_arrays(arrays: Mapping[str, Any], rate: float | None = None) -> Table:
    """Each array has one or two dimensions, and numbers, datetime64 or timedelta64."""
    columns, locations, time_parsers = list[Column](), [], {}
    for name, array in arrays.items():
        length = array.shape[_is_transposed(array)]
        width = int(np.prod(array.shape)) // max(length, 1) or 1
        head = _read_rows(array, 0, min(get_block_length(width), length))
        for k in range(width):
            column_name = "" if len(arrays) == 1 else name if width == 1 else f"{name}[{k}]"
            column = Column(column_name, "", rate, length, variable=name)
            if head.dtype.kind in "Mm":
                column = column._replace(is_numeric=False)
                if parser := create_datetime_parser(head[:, k], np.asarray):
                    time_parsers[len(columns)] = parser.parse
                    column = column._replace(head=parser.parse(head[:, k]), origin=parser.origin)
            elif head.dtype.kind != "c" and length:
                column = column._replace(head=head[:, k].astype(np.float64))
            columns.append(column)
            locations.append((name, k))

    def read_rows(selected: list[int], time_indices: list[int]) -> Iterator[TableBlock]:
        if names := [columns[k].name for k in selected if not columns[k].is_numeric]:
            raise StreamdetError(f"column {names[0]!r} is not numeric")
        sources = {k: locations[k] for k in (*selected, *time_indices)}
        for span in iter_block_ranges(columns[selected[0]].length or 0, len(columns)):
            rows = {name: _read_rows(arrays[name], *span) for name in dict(sources.values())}
            values = {index: rows[name][:, k] for index, (name, k) in sources.items()}
            yield TableBlock(
                np.column_stack([_split_complex(values[k]) for k in selected]),
                [time_parsers.get(k, np.float64)(values[k]) for k in time_indices],  # type: ignore[misc]
            )

    return Table(columns, read_rows=read_rows)


def _is_transposed(array: Any) -> bool:
    return len(array.shape) == 2 and array.shape[1] > max(array.shape[0], _MAX_COLUMNS)


def _read_rows(array: Any, start: int, stop: int) -> NDArray[Any]:
    rows = np.asarray(array[:, start:stop].T if _is_transposed(array) else array[start:stop])
    return rows[:, None] if rows.ndim == 1 else rows


def _split_complex(values: NDArray[Any]) -> NDArray[Any]:
    return np.column_stack([values.real, values.imag]) if values.dtype.kind == "c" else values
