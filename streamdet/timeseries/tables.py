"""The interface of the sources of recordings: a table of columns, read in blocks of rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from streamdet.arrays import Floats, Ints

_VALUES_PER_BLOCK = 2**19


@dataclass
class TimeOrigin:
    """The zero of a column of dates. A reader may revise it when later rows resolve a date."""

    unix_time: float
    warning: str = ""
    """Why the dates may be wrong. It is logged if the column becomes the time axis."""
    time_zone: tzinfo | None = None


class Column(NamedTuple):
    name: str = ""
    unit: str = ""
    rate: float | None = None
    length: int | None = None
    head: Floats | None = None
    """The first values, in formats where a column may contain timestamps or row numbers."""
    is_numeric: bool = True
    """False for text, dates and times of day. The `head` of the last two is in seconds."""
    variable: str = ""
    """The name of the array that contains the column, in a file with several arrays."""
    text_head: Sequence[str] = ()
    """The first cells of a text column."""
    origin: TimeOrigin | None = None
    """For dates, the time of the value 0. For a signal with a `rate`, that of its first sample."""
    is_auxiliary: bool = False
    """Whether it is a channel only if it is selected, as an index or a trigger channel is."""


class TableBlock(NamedTuple):
    """Consecutive rows, as a source gives them."""

    samples: NDArray[Any]
    times: Sequence[Floats] = ()
    """The requested time columns, in the units of `Column.head`."""
    rows: Ints | None = None
    """The row numbers, if the source skips rows."""
    factorize: Callable[[int], tuple[Ints, Sequence[Any]]] | None = None
    """Return a column's distinct values, and each cell's index in them, or -1 if it is empty."""


class Table(NamedTuple):
    """A source has `read_blocks` or `read_rows`, and either can be called only once."""

    columns: list[Column]
    read_blocks: Callable[[list[int]], Iterator[NDArray[Any]]] | None = None
    """Yield the values of the columns at the given indices."""
    read_rows: Callable[[list[int], list[int]], Iterator[TableBlock]] | None = None
    """Yield the given channels and time columns, in formats that have dates or text."""
    has_text: bool = False
    """Whether its blocks have `factorize`."""
    is_segmented: bool = False
    """Whether `read_rows` always gives exact times, in seconds from the first sample."""

    def iter_blocks(self, selected: list[int], time_indices: list[int]) -> Iterator[TableBlock]:
        if self.read_rows:
            return self.read_rows(selected, time_indices)
        assert self.read_blocks
        if not (count := len(time_indices)):
            return map(TableBlock, self.read_blocks(selected))
        blocks = self.read_blocks([*selected, *time_indices])
        return (TableBlock(x[:, :-count], list(x[:, -count:].real.T.astype(float))) for x in blocks)


class TimedRows(NamedTuple):
    """Samples with their times, in the units of the time axis, and their source rows."""

    samples: Floats
    times: Floats
    rows: Ints

    def take(self, key: Any) -> TimedRows:
        return TimedRows(self.samples[key], self.times[key], self.rows[key])


def concatenate_rows(blocks: Sequence[TimedRows]) -> TimedRows:
    if len(blocks) == 1:
        return blocks[0]
    return TimedRows(*map(np.concatenate, zip(*blocks, strict=True)))


def get_block_length(column_count: int) -> int:
    return max(_VALUES_PER_BLOCK // max(column_count, 1), 1)


def iter_block_ranges(length: int, column_count: int) -> Iterator[tuple[int, int]]:
    """Yield the start and stop index of each block."""
    step = get_block_length(column_count)
    return ((start, min(start + step, length)) for start in range(0, length, step))
