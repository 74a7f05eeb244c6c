"""CSV and other delimited text, parsed by pandas in chunks."""

import codecs
import io
import logging
import re
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.timeseries.frames import TextCounter, factorize_column, get_text_head
from streamdet.timeseries.long_format import has_key_name
from streamdet.timeseries.tables import Column, Table, TableBlock
from streamdet.timeseries.time_columns import is_axis
from streamdet_tools.recordings import cells, dates
from streamdet_tools.recordings.hours import split_first_column
from streamdet_tools.recordings.layout import (
    BLANK_CHARACTERS,
    HEAD_LINES,
    Layout,
    decode_text,
    infer_layout,
)
from streamdet_tools.recordings.options import ReadOptions

log = logging.getLogger(__name__)

_CHUNK_BYTES = 2**22
_TAIL_BYTES = 2**12
_BLANK_BYTES = BLANK_CHARACTERS.encode()
_LEADING_DATE = re.compile(r"[^:]*[ T]\d\d?:\d\d")
_SEPARATOR_ROW = re.compile(r"^ *[\t,;|][ \t,;|]*$", re.MULTILINE)

type DateParser = Callable[[Any], Floats]


class _Chunk:
    """Complete data lines, starting at line number `first_line` of the file."""

    def __init__(self, content: bytes, first_line: int, layout: Layout, options: ReadOptions):
        self._first_line, self._layout, self._options = first_line, layout, options
        self.empty_line: int | None = None
        """The line number of the first row that contains only separators."""
        self._kept_rows: Ints | None = None
        self._dropped_count = 0
        self._parse(content)
        # Spreadsheets write such rows as spacing, and pandas writes them for missing samples.
        column = self.frame[layout.numeric_columns[0]]
        may_have_empty_rows = column.dtype.kind not in "fiu" or column.hasnans
        if may_have_empty_rows and (match := _SEPARATOR_ROW.search(text := decode_text(content))):
            if layout.width > 1:
                self.empty_line = first_line + text.count("\n", 0, match.start())
            if options.empty_rows != "missing":
                self._parse(_SEPARATOR_ROW.sub("", text).encode())

    def _parse(self, content: bytes) -> None:
        content = content if content.isascii() else decode_text(content).encode()
        layout, self._content = self._layout, content
        self.time_cache: dict[int, Floats] = {}  # By column index.
        line_count = _count_character(content, "\n") or _count_character(content, "\r")
        separator_count = _count_character(content, layout.separator)
        self.next_line = self._first_line + line_count
        # An extra column absorbs trailing separators, but slows the parser.
        has_extra = layout.separator == " " or separator_count > line_count * (layout.width - 1)
        try:
            self.frame = pd.read_csv(
                io.BytesIO(content),
                sep=r"\s+" if layout.separator == " " else layout.separator,
                decimal="," if layout.decimal == "," != layout.separator else ".",
                header=None,
                names=range(layout.width + has_extra),
                skipinitialspace=b" " in content,
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            cause = str(error).split(": ")[-1]
            cause = re.sub(r"(?<=line )\d+", lambda n: str(int(n[0]) + self._first_line - 1), cause)
            raise StreamdetError(f"cannot split the rows into cells: {cause}") from None
        too_wide = self.frame[layout.width].notna().to_numpy() if has_extra else np.zeros(1, bool)
        if too_wide.any() or not isinstance(self.frame.index, pd.RangeIndex):
            line = self._get_line_numbers()[int(too_wide.argmax())]
            raise StreamdetError(f"line {line} has more cells than the expected {layout.width}")

    def _get_line_numbers(self) -> list[int]:
        """Return the line number of each row of `frame`."""
        lines = enumerate(decode_text(self._content).split("\n"), self._first_line)
        whitespace = " \t".replace(self._layout.separator.strip(" "), "")
        return [number for number, line in lines if line.strip(whitespace)][: len(self.frame)]

    def drop_untimed_rows(self, time_index: int) -> None:
        """Drop totals, footers and repeated headers: the rows with text in the time column."""
        if (times := self.frame[time_index]).dtype.kind in "fiu":
            return
        no_digits = times[times.notna() & ~times.astype(str).str.contains(r"\d")]
        if rows := [row for row, cell in no_digits.items() if cells.is_text(str(cell).strip())]:
            lines = decode_text(self._content).split("\n")
            dropped = np.take(self._get_line_numbers(), np.array(rows))
            log.warning("skipped %d row(s) with no timestamp, from line %d", len(rows), dropped[0])
            for number in dropped:
                lines[number - self._first_line] = ""
            self._kept_rows = np.delete(np.arange(len(self.frame)), np.array(rows))
            self._dropped_count = len(rows)
            self._parse("\n".join(lines).encode())

    def number_rows(self, first_row: int) -> tuple[Ints, int]:
        """Return the numbers of the data rows, which count dropped rows too, and the next one."""
        next_row = first_row + len(self.frame) + self._dropped_count
        if self._kept_rows is None:
            return np.arange(first_row, next_row), next_row
        return first_row + self._kept_rows, next_row

    def factorize(self, index: int) -> tuple[Ints, list[Any]]:
        return factorize_column(self.frame[index])

    def parse_column(self, index: int, text_counter: TextCounter, has_states: bool) -> Floats:
        if (column := self.frame[index]).dtype.kind in "fiub":
            return column.to_numpy(np.float64)
        decimals = self._options.decimal, self._layout.decimal
        column = column.set_axis(self._get_line_numbers())
        return cells.parse_numbers(column, *decimals, text_counter, has_states)


def _parse_dated_chunk(
    content: bytes, first_line: int, layout: Layout, options: ReadOptions, parse: DateParser | None
) -> _Chunk | None:
    """The fast path for dates in the first column. Return None if any row is unusual."""
    if not parse or layout.separator == " " or b'"' in content or not content.isascii():
        return None
    hours, remainder = split_first_column(content, layout.separator)
    if not np.isfinite(times := parse(hours)).all():
        return None
    chunk = _Chunk(remainder, first_line, layout, options)
    chunk.time_cache[0] = times
    return chunk if len(chunk.frame) == len(times) else None


def open_table(file: BinaryIO, options: ReadOptions) -> Table:
    # Freeing a block this large raises glibc's trim threshold to twice its size (see mallopt(3)).
    # Otherwise the parser's buffers are unmapped after each chunk and page-faulted in again.
    np.empty(30 * 2**20, np.uint8)
    contents = _read_line_chunks(file)
    head = decode_text(next(contents, b""))
    layout = infer_layout(head.split("\n", HEAD_LINES)[:HEAD_LINES], options.decimal)

    leading_date_parser: DateParser | None = None

    def parse_chunks() -> Iterator[_Chunk]:
        line = layout.header_line_count + 1
        for content in chain([head.split("\n", layout.header_line_count)[-1].encode()], contents):
            chunk = _parse_dated_chunk(content, line, layout, options, leading_date_parser)
            yield (chunk := chunk or _Chunk(content, line, layout, options))
            line = chunk.next_line

    first_chunk = next(chunks := parse_chunks())
    frame, numeric = first_chunk.frame, layout.numeric_columns
    names, units = (
        [*row, *[""] * layout.width][: layout.width] for row in (layout.names, layout.units)
    )
    text_columns = [None if k in numeric else frame[k] for k in range(layout.width)]
    columns, parsers = [], []
    for k, parser in enumerate(dates.create_time_parsers(text_columns, names, options)):
        parsers.append(parse := cells.coerce_numbers if k in numeric else parser and parser.parse)
        if parse:
            first_chunk.time_cache[k] = parse(frame[k])
        columns.append(
            Column(
                name=names[k],
                unit=units[k],
                rate=layout.rate,
                head=first_chunk.time_cache.get(k),
                is_numeric=k in numeric,
                text_head=() if parse else get_text_head(frame[k]),
                origin=parser and parser.origin,
            )
        )
    if columns[0].origin and _LEADING_DATE.match(get_text_head(frame[0])[0]):
        leading_date_parser = parsers[0]
    is_long_format = any(map(has_key_name, columns))
    axis = next((k for k, column in enumerate(columns) if is_axis(column)), None)
    # In a file with a time or text column, the row of a missing sample would not be empty.
    empty_rows_ambiguous = not options.empty_rows and 0 in numeric and axis is None

    def get_times(chunk: _Chunk, index: int) -> Floats:
        if index not in chunk.time_cache:
            parse = parsers[index]
            chunk.time_cache[index] = parse(chunk.frame[index]) if parse else np.full(1, np.nan)
        return chunk.time_cache[index]

    def has_invalid_times(chunk: _Chunk, index: int) -> bool:
        return not np.isfinite(get_times(chunk, index)).all()

    def read_rows(selected: list[int], time_indices: list[int]) -> Iterator[TableBlock]:
        text_counter, next_row = TextCounter(), 0
        # Among an analogue sensor's readings, "off" is a status and not a zero.
        has_states = {k: is_long_format or k in layout.state_columns for k in selected}
        for k in selected:
            if k not in numeric and k not in layout.state_columns:
                raise StreamdetError(f"column {columns[k].name or k!r} is not numeric")
        for chunk in chain([first_chunk], chunks):
            if axis is not None and axis not in selected and has_invalid_times(chunk, axis):
                chunk.drop_untimed_rows(axis)
            samples = [chunk.parse_column(k, text_counter, has_states[k]) for k in selected]
            if chunk.empty_line and empty_rows_ambiguous:
                raise StreamdetError(
                    f"line {chunk.empty_line} is an empty row, which may be spacing or a missing "
                    "sample; specify --empty-rows skip or --empty-rows missing"
                )
            rows, next_row = chunk.number_rows(next_row)
            times = [get_times(chunk, k) for k in time_indices]
            yield TableBlock(np.column_stack(samples), times, rows, chunk.factorize)
        text_counter.log_counts(options.source)

    return Table(columns, read_rows=read_rows, has_text=True)


def _count_character(content: bytes, character: str) -> int:
    """Several times faster than bytes.count."""
    return int(np.count_nonzero(np.frombuffer(content, np.uint8) == ord(character)))


def _read_line_chunks(file: BinaryIO) -> Iterator[bytes]:
    """Yield chunks of complete lines, without the empty rows at the end of the file."""
    remainder, at_end, decoder = b"", False, None
    while not at_end:
        data = file.read(_CHUNK_BYTES)
        at_end = len(data) < _CHUNK_BYTES
        if decoder is None:  # UTF-16 cannot be split at newline bytes until it is transcoded.
            is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            decoder = is_utf16 and codecs.getincrementaldecoder("utf-16")("replace")
        data = decoder.decode(data, at_end).encode() if decoder else data
        if b"\0" in data:
            raise StreamdetError(
                "unknown binary format, or text with a NUL character; "
                "if it is raw binary, specify --dtype"
            )
        # Only the tail is searched, so that the chunk is copied once.
        tail_start = max(len(data) - _TAIL_BYTES, 0)
        if at_end or b"\n" not in data[tail_start:].rstrip(_BLANK_BYTES):
            data, remainder, tail_start = remainder + data, b"", 0
        length = tail_start + len(data[tail_start:].rstrip(_BLANK_BYTES))
        if at_end:
            end = length + len(data[length:].splitlines()[0]) if data[length:] else length
        else:
            end = data.rfind(b"\n", 0, length) + 1 or data.rfind(b"\r", 0, length) + 1
        content, remainder = remainder + memoryview(data)[:end], data[end:]
        if length and end:
            yield content
