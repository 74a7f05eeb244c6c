"""Infer the separator, header, units and first data row of delimited text."""

import csv
import io
import re
import unicodedata
from collections import Counter
from itertools import pairwise, zip_longest
from typing import NamedTuple

import pandas as pd

from streamdet.errors import StreamdetError
from streamdet.timeseries.frames import DATE_PATTERN, STATE_VALUES
from streamdet.timeseries.sampling import rates
from streamdet.timeseries.time_columns import is_axis_name
from streamdet_tools.recordings.cells import COMMA_GROUPED, NUMBER, is_text

HEAD_LINES = 400  # Lines used to infer the layout.
BLANK_CHARACTERS = " \t\r\n,;|"
_EMPTY_ROW = re.compile(r"^[ \t,;|]+$", re.MULTILINE)
_DATA_CELL = re.compile(r"\d\.\d|^[\d\-/. T]*\d[:-]\d\d|#[A-Z/0]+[!?]")  # 1.5, 10:00 or #DIV/0!
_VALUE = r"\+?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?"
_SETTING = re.compile(rf"""[\s#%"]*([^\d,;\t=:"]+)[\s,;=:"]+({_VALUE})[ ,;\t"]*([\w/]*)[\s,;"]*$""")
_UNIT = re.compile(r"[-\u2013]*|[(\[].*[)\]]")  # A unit in brackets, or a placeholder for none.
_STATUS = re.compile(r"(?i)unavailable|unknown|#.+[!?]")  # It does not make a column one of text.
_ANNOTATION = re.compile(r"#(group|datatype|default),")  # In InfluxDB's annotated CSV.
_VALUE_NAMES = "state", "value", "_value"
_MAX_HEADER_ROWS = 6


class Layout(NamedTuple):
    separator: str
    header_line_count: int
    width: int
    names: list[str]
    units: list[str]
    numeric_columns: list[int]
    decimal: str | None
    rate: float | None
    state_columns: list[int]
    """The columns of on and off, or of true and false."""


def decode_text(content: bytes) -> str:
    """Decode by byte order mark, else as UTF-8, else as Windows-1252, with universal newlines."""
    if content.isascii():
        text = content.decode()
    else:
        from bs4 import UnicodeDammit  # Importing it takes longer than reading a small file.

        text = UnicodeDammit(content, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
    return io.StringIO(text, newline=None).read() if "\r" in text else text


def read_columns(text: str, decimal: str | None) -> tuple[list[str], list[pd.Series[str]]]:
    """Return a small table's header, if any, and its columns as text indexed by line number."""
    lines = _EMPTY_ROW.sub("", text).split("\n")
    layout = infer_layout(lines[:HEAD_LINES], decimal, dates_are_values=True)
    rows = {n: _split_line(line, layout.separator) for n, line in enumerate(lines, 1) if line}
    # A malformed data row must be reported, not skipped as a title or a comment.
    full_rows = {n: row for n, row in rows.items() if _get_width(row) >= layout.width}
    data = {n for n, row in full_rows.items() if any(map(_is_value, row)) and any(row[1:])}
    data |= {n for n in rows if n > layout.header_line_count and not lines[n - 1].startswith("#")}
    headers = [row for n, row in full_rows.items() if n < min(data)][-2:]  # Names and units.
    names = [" ".join(parts) for parts in zip(*headers, strict=False)]
    frame = pd.DataFrame.from_dict({n: rows[n] for n in sorted(data)}, "index").fillna("")
    width = max(_get_width(names), *(_get_width(rows[n]) for n in data))
    frame = frame.reindex(columns=range(width), fill_value="")
    return names[:width], [frame[k] for k in range(width)]


def _is_value(cell: str) -> bool:
    return bool(NUMBER.fullmatch(cell) or DATE_PATTERN.search(cell))


def _split_line(line: str, separator: str) -> list[str]:
    line = line.lstrip("#")
    line = line.strip() if separator == " " else line
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error as error:
        raise StreamdetError(f"cannot split a line into cells: {error}") from None
    return [cell.strip() for cell in cells]


def _get_width(cells: list[str]) -> int:
    """Return the number of cells, excluding trailing empty ones."""
    return max((k + 1 for k, cell in enumerate(cells) if cell), default=0)


def _infer_separator(lines: list[str], decimal: str | None) -> str:
    """Return the first separator that splits most `lines`, or "|" for a single column."""
    for separator in "\t;| " if decimal == "," and '"' not in "".join(lines) else "\t;|, ":
        if 2 * sum(len(_split_line(line, separator)) > 1 for line in lines) > len(lines):
            return separator
    return "|"


def infer_layout(head: list[str], decimal: str | None, dates_are_values: bool = False) -> Layout:
    lines = {n: line for n, line in enumerate(head) if line.strip(BLANK_CHARACTERS)}
    body = list(lines.values())[len(lines) // 2 :]  # The second half is assumed to be data.
    separator = _infer_separator(body, decimal)
    rows = {n: _split_line(line, separator) for n, line in lines.items()}
    body_rows = [_split_line(line, separator) for line in body]
    body_cells = [(k, cell) for row in body_rows for k, cell in enumerate(row)]
    is_number = _is_value if dates_are_values else NUMBER.fullmatch
    number_counts = Counter(k for k, cell in body_cells if is_number(cell))
    state_counts = Counter(k for k, cell in body_cells if cell.casefold() in STATE_VALUES)
    text_counts = Counter(k for k, c in body_cells if is_text(c) and not _STATUS.fullmatch(c))
    text_counts -= number_counts if dates_are_values else Counter()
    date_counts = Counter(k for k, c in body_cells if is_text(c) and DATE_PATTERN.search(c))
    date_columns = [k for k in date_counts if 2 * date_counts[k] > len(body_rows)]
    state_columns = [
        k for k in state_counts if 2 * state_counts[k] > text_counts[k] + number_counts[k]
    ]
    numeric = sorted(k for k in number_counts if number_counts[k] >= text_counts[k])
    if not numeric and date_columns:  # The sensors of a long-format file may mostly give text.
        top_rows = list(rows.values())[:_MAX_HEADER_ROWS]
        named = {k for row in top_rows for k, c in enumerate(row) if c.casefold() in _VALUE_NAMES}
        numeric = sorted(named & {*number_counts, *state_counts}) or state_columns
    if not numeric:
        raise StreamdetError("the file has no numeric column")
    row_length = Counter(map(len, body_rows)).most_common(1)[0][0]
    width = max(_get_width(row) for row in body_rows if len(row) == row_length)
    numeric = [k for k in numeric if k < row_length]

    def get_values(n: int) -> list[str]:
        return [cell for k, cell in enumerate(rows[n]) if cell and k in numeric]

    def is_word(cell: str) -> bool:
        return is_text(cell) and not is_number(cell)

    def has_dates(n: int) -> bool:
        cells = [cell for k, cell in enumerate(rows[n]) if k in date_columns]
        return bool(cells) and all(map(DATE_PATTERN.search, cells)) and lines[n][0] != "#"

    def get_next_rows(n: int) -> list[int]:
        return [m for m in rows if m > n][:_MAX_HEADER_ROWS]

    def is_data_row(n: int) -> bool:
        row = rows[n]
        if has_dates(n) and len(row) == row_length and all(map(has_dates, get_next_rows(n))):
            return True  # Its values may be text, such as "unavailable".
        # A row without values is a title or a missing sample; the next row with values decides.
        next_values = next(filter(None, (get_values(m) for m in rows if m >= n)), [])
        if len(row) < width or lines[n].startswith("#") or any(map(is_word, next_values)):
            return False
        # pandas writes the indices of unnamed columns as a header.
        is_range = list(filter(None, row)) == [str(k) for k in range(row_length - (not row[0]))]
        if is_range and row_length > 1 and n == min(rows) and (row_length > 2 or "." in body[-1]):
            return False
        is_dated = any(cell.count(".") > 1 and "," not in cell for cell in get_values(n))
        return dates_are_values or not is_dated

    if (data_start := next(filter(is_data_row, rows), None)) is None:
        raise StreamdetError("the file has no numeric row")
    preamble = [n for n, row in rows.items() if n < data_start and _get_width(row)]
    # A malformed first data row must be reported, not skipped as a row of units.
    if [_get_width(rows[n]) for n in preamble[-2:]] == [width, width]:
        upper, lower = preamble[-2:]
        has_number = {n: any(map(NUMBER.fullmatch, get_values(n))) for n in (upper, lower)}
        has_data = _DATA_CELL.search(unicodedata.normalize("NFKC", lines[lower]))
        if lower == upper + 1 and (has_data or (has_number[lower] and not has_number[upper])):
            data_start = preamble.pop()
    header_rows = [rows[n] for n in preamble[-_MAX_HEADER_ROWS:] if not _ANNOTATION.match(lines[n])]
    header, units = _find_header(header_rows, numeric, width, row_length)
    if not header and header_rows and _lacks_row_names(header_rows[-1], body, body_rows, width):
        header = ["", *header_rows[-1]]
    if header:
        width = max(width, min(row_length, _get_width(header)))
        numeric += [k for k in range(width) if k not in number_counts | text_counts and header[k]]

    ambiguous = all(re.fullmatch(r"[-+]?\d+(,\d+([eE][-+]?\d+)?)?", line.strip()) for line in body)
    if separator == "," and ambiguous and not header and not decimal:
        raise StreamdetError(
            f"{body[-1]!r} may be two integers, or one number with a decimal comma; "
            "specify --decimal . or --decimal ,"
        )
    with_comma = [cell for n in rows if n >= data_start for cell in get_values(n) if "," in cell]
    if any(separator == ";" or not re.fullmatch(COMMA_GROUPED, cell) for cell in with_comma):
        decimal = decimal or ","
    rate = _parse_preamble_rate([head[n] for n in preamble], separator)
    names = (header or [])[:width]
    return Layout(
        separator, data_start, width, names, units, sorted(numeric), decimal, rate, state_columns
    )


def _find_header(
    rows: list[list[str]], numeric: list[int], width: int, row_length: int
) -> tuple[list[str] | None, list[str]]:
    """Return the names and the units among the `rows` above the data.

    Loggers add rows of groups, units, types and statistics, on either side of the names.
    """

    def can_be_names(row: list[str]) -> bool:
        cells = [row[k] if k < len(row) else "" for k in numeric if k or len(numeric) == 1]
        filled = list(filter(None, row))
        is_distinct = len(set(filled)) == len(filled) and not any(map(_UNIT.fullmatch, cells))
        return _get_width(row) >= width and is_distinct

    def is_full(row: list[str]) -> bool:
        return len(row) >= width and not row[0].endswith(("=", ":"))

    if not rows:
        return None, []
    index = len(rows) - 1
    while index and not can_be_names(rows[index]) and is_full(rows[index]):
        index -= 1
    has_values = index < len(rows) - 1 and any(map(_is_value, rows[index]))
    if (
        not can_be_names(rows[index])
        or has_values
        or (index < len(rows) - 1 and _get_width(rows[index]) > row_length)
    ):
        index = len(rows) - 1
    if _get_width(rows[index]) < width:
        return None, []
    if index and width > 1 and _are_names_and_units(rows[index - 1], rows[index]):
        index -= 1
    below = [*zip_longest(*rows[index + 1 :], fillvalue="")]
    return rows[index], [next(filter(rates.parse_time_unit, cells), "") for cells in below]


def _lacks_row_names(
    header: list[str], lines: list[str], rows: list[list[str]], width: int
) -> bool:
    """Whether the header has no cell for a first column of row names, as R writes it."""
    if len(header) != width - 1 or not all(map(is_text, header)):
        return False
    row_names = [row[0] for row in rows]
    is_counter = width > 2 and all(map(str.isdecimal, row_names))
    return len(set(row_names)) == len(rows) and (is_counter or lines[0].startswith('"'))


def _are_names_and_units(upper: list[str], lower: list[str]) -> bool:
    """Whether two header rows are names above units, rather than a setting above names."""
    if _get_width(upper) != _get_width(lower) or upper[0].endswith(("=", ":")):
        return False
    if any(map(_is_value, upper[1:])):  # Numbered channels, or the value of a setting.
        return rates.parse_time_unit(lower[0]) is not None
    if len(filled := list(filter(None, upper))) > len(set(filled)) and len(set(lower)) == len(
        lower
    ):
        return False  # A row of groups.
    lower_names_axis = any(is_axis_name(cell) and not rates.parse_time_unit(cell) for cell in lower)
    return not lower_names_axis or any(map(is_axis_name, upper))


def _parse_preamble_rate(lines: list[str], separator: str) -> float | None:
    """Find a rate setting in `lines`, with its value beside or below its name."""
    settings = [match.groups() for line in lines if (match := _SETTING.match(line))]
    for upper, lower in pairwise(_split_line(line, separator) for line in lines):
        pairs = zip(upper, lower, strict=False)
        settings += [(name, value, "") for name, value in pairs if re.fullmatch(_VALUE, value)]
    candidates = (
        rates.parse_rate_setting(name, float(value.replace(",", ".")), unit)
        for name, value, unit in settings
        if not re.fullmatch(r"[1-9]\d{0,2}[.,]\d00", value)  # Ambiguous: thousands or decimals.
    )
    return next(filter(None, candidates), None)
