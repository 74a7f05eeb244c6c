"""Split timestamps in text into their hour, which many rows share, and the time within it."""

import unicodedata
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from streamdet.arrays import Ints
from streamdet.kernels.jit.decorators import inline, kernel

NANOSECONDS_PER_SECOND = 10**9
_NO_SEPARATOR = -1
_COLON, _POINT, _COMMA, _ZERO = b":.,0"

type Bytes = NDArray[np.uint8]


class SplitHours(NamedTuple):
    """Cells such as "4.5.2026 8:15:30.5", as "4.5.2026 8:00:00.0" and 930.5 seconds."""

    texts: list[str]
    """The distinct hours."""
    codes: Ints
    """Each cell's index in `texts`."""
    nanoseconds: Ints


type Cells = pd.Series[Any] | SplitHours


def split_hours(column: Cells) -> SplitHours:
    if isinstance(column, SplitHours):
        return column
    cells = pa.array(column if column.dtype == "str" else column.astype(str), pa.large_string())
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    cells = cells.fill_null("") if cells.null_count else cells
    _, offset_buffer, text_buffer = cells.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64)[cells.offset :][: len(cells) + 1]
    return _split_rows(np.frombuffer(text_buffer or b"", np.uint8), offsets, _NO_SEPARATOR)[0]


def split_first_column(lines: bytes, separator: str) -> tuple[SplitHours, bytes]:
    """Return the first cells of unquoted `lines`, and the lines with those cells left empty.

    It spares pandas the cost of making a string of each timestamp.
    """
    text = np.frombuffer(lines, np.uint8)
    offsets = np.append(-1, np.flatnonzero(text[:-1] == ord("\n"))) + 1
    hours, remainder = _split_rows(text, np.append(offsets, len(text)), ord(separator))
    return hours, remainder.tobytes()


def _split_rows(text: Bytes, offsets: Ints, separator: int) -> tuple[SplitHours, Bytes]:
    offsets.flags.writeable = text.flags.writeable = False  # So that one compilation serves all.
    run_numbers, nanoseconds = np.empty((2, len(offsets) - 1), np.int64)
    run_text, remainder = np.empty((2, len(text)), np.uint8)
    run_offsets = np.empty(len(offsets), np.int64)
    outputs = run_numbers, nanoseconds, run_text, run_offsets, remainder
    run_count, remainder_length = _find_runs(text, offsets, separator, *outputs)
    buffers = [None, pa.py_buffer(run_offsets), pa.py_buffer(run_text)]
    distinct = pa.Array.from_buffers(pa.large_string(), run_count, buffers).dictionary_encode()
    texts = [unicodedata.normalize("NFKC", x).strip() for x in distinct.dictionary.to_pylist()]
    if len(texts) < run_count:
        run_numbers = distinct.indices.to_numpy().astype(np.int64)[run_numbers]
    return SplitHours(texts, run_numbers, nanoseconds), remainder[:remainder_length]


@inline
def _get_digit(text: Bytes, position: int) -> int:
    """Return a value above 9 for any other character. An unsigned index needs no wraparound."""
    return int(np.int64(text[np.uint64(position)]) - _ZERO) & 0xFF


@inline
def _parse_field(text: Bytes, colon: int, end: int) -> int:
    """Return the minutes or seconds after `colon`, or -1 if there are none."""
    if colon + 3 > end or text[np.uint64(colon)] != _COLON:
        return -1
    tens, ones = _get_digit(text, colon + 1), _get_digit(text, colon + 2)
    return 10 * tens + ones if tens < 6 and ones < 10 else -1


@inline
def _parse_clock(text: Bytes, colon: int, end: int, separator: int) -> tuple[int, int]:
    """Parse ":MM[:SS[.F]]", and return its nanoseconds and the position after it."""
    minutes, seconds = _parse_field(text, colon, end), _parse_field(text, colon + 3, end)
    if minutes < 0:
        return 0, colon
    if seconds < 0:
        return 60 * minutes * NANOSECONDS_PER_SECOND, colon + 3
    scale, position = NANOSECONDS_PER_SECOND, colon + 6
    value = (60 * minutes + seconds) * scale
    if position + 1 < end and _get_digit(text, position + 1) < 10:
        mark = text[np.uint64(position)]
        if mark == _POINT or (mark == _COMMA and separator != _COMMA):
            position += 1
            while position < end and _get_digit(text, position) < 10:
                scale //= 10
                value, position = value + _get_digit(text, position) * scale, position + 1
    return value, position


@inline
def _are_equal(text: Bytes, first: int, second: int, length: int) -> bool:
    difference = 0
    for k in range(length):
        difference |= text[np.uint64(first + k)] ^ text[np.uint64(second + k)]
    return difference == 0


@inline
def _find_byte(text: Bytes, value: int, start: int, end: int) -> int:
    while start < end and text[np.uint64(start)] != value:
        start += 1
    return start


@kernel
def _find_runs(
    text: Bytes,
    offsets: Ints,
    separator: int,
    run_numbers: Ints,
    nanoseconds: Ints,
    run_text: Bytes,
    run_offsets: Ints,
    remainder: Bytes,
) -> tuple[int, int]:
    """Number the runs of cells that differ only in minutes and seconds.

    A cell is a row up to `separator`, and `remainder` receives the rest of each row. `run_text`
    receives the first cell of each run, with zeros for those digits. Return the number of runs and
    the length of `remainder`.
    """
    run_count = run_offsets[0] = remainder_length = 0
    prefix = prefix_length = suffix = suffix_length = 0  # Of the current run's first cell.
    for row in range(len(run_numbers)):
        start, row_end = offsets[row], offsets[row + 1]
        colon = end = start + prefix_length
        is_in_run = run_count > 0 and colon <= row_end
        if is_in_run and _are_equal(text, prefix, start, prefix_length):
            nanoseconds[row], rest = _parse_clock(text, colon, row_end, separator)
            end = _find_byte(text, separator, rest, row_end)
            is_in_run = end - rest == suffix_length and _are_equal(text, suffix, rest, end - rest)
        else:
            is_in_run = False
        if not is_in_run:
            end = _find_byte(text, separator, start, row_end)
            colon = _find_byte(text, _COLON, start, end)
            nanoseconds[row], rest = _parse_clock(text, colon, end, separator)
            prefix, prefix_length, suffix, suffix_length = start, colon - start, rest, end - rest
            shift = run_offsets[run_count] - start
            for position in range(start, end):
                is_zeroed = colon <= position < rest and _get_digit(text, position) < 10
                run_text[shift + position] = _ZERO if is_zeroed else text[position]
            run_offsets[run_count + 1] = shift + end
            run_count += 1
        run_numbers[row] = run_count - 1
        for k in range(row_end - end):
            remainder[np.uint64(remainder_length + k)] = text[np.uint64(end + k)]
        remainder_length += row_end - end
    return run_count, remainder_length
