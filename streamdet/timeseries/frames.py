"""Present pandas objects as tables. pandas is never imported: whoever has a DataFrame has it."""

import logging
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.timeseries.tables import Column, Table, TableBlock, TimeOrigin

log = logging.getLogger(__name__)

STATE_VALUES = {"on": 1.0, "true": 1.0, "off": 0.0, "false": 0.0}
DATE_PATTERN = re.compile(
    r"^([A-Za-z]{3,9},? +){0,2}\d{1,8}"
    r"(([-/.])\w{1,9}\3\d{1,4}|:\d\d|,? [A-Za-z]{3,9},? \d\d|, \d{4}|[ T]\d\d?:\d\d|T\d{4})"
)
_TICKS_PER_SECOND = {"ms": 1e3, "us": 1e6, "ns": 1e9}
_TEXT_HEAD_LENGTH = 200  # Cells used to infer the type of a text column.
_HEAD_LENGTH = 2**16  # Values used to tell a time column from a signal.


class TimeParser(NamedTuple):
    parse: Callable[[Any], Floats]
    """From a block of the column to seconds since `origin`."""
    origin: TimeOrigin | None
    """None for durations and times of day."""


class TextCounter:
    """Counts the cells of text among numbers, which are missing values."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._first_location = ""

    def add(self, cells: Any, location: str) -> None:
        self._first_location = self._first_location or location
        for text, count in cells.value_counts().items():
            self._counts[text if len(self._counts) < 100 or text in self._counts else "…"] += count

    def log_counts(self, source: str) -> None:
        if self._counts:
            examples = ", ".join(f"{text!r} ({n})" for text, n in self._counts.most_common(3))
            log.warning(
                "%s: %d cell(s) of text are missing values, from %s: %s",
                *(source, self._counts.total(), self._first_location, examples),
            )


def get_text_head(column: Any) -> list[str]:
    return [str(cell) for cell in column.dropna().iloc[:_TEXT_HEAD_LENGTH]]


def factorize_column(column: Any) -> tuple[Ints, list[Any]]:
    try:
        codes, values = column.factorize()
    except TypeError:  # Lists cannot be hashed.
        codes, values = column.astype(str).factorize()
    return codes, values.tolist()


def count_seconds(durations: Any) -> Floats:
    """Convert timedelta64 to seconds. Dividing by a timedelta64 is several times slower."""
    unit, _ = np.datetime_data(durations.dtype)
    if unit not in _TICKS_PER_SECOND or np.isnat(durations).any():
        return np.asarray(durations / np.timedelta64(1, "s"))
    return np.asarray(durations.view("i8") / _TICKS_PER_SECOND[unit])


def create_datetime_parser(first_block: Any, convert: Callable[[Any], Any]) -> TimeParser | None:
    """`convert` gives a block as a NumPy array of datetime64 in UTC, or of timedelta64."""
    values = convert(first_block)
    if values.dtype.kind == "m":
        return TimeParser(lambda block: count_seconds(convert(block)), None)
    if not len(valid := values[~np.isnat(values)]):
        return None
    # Unix times in float64 would resolve only 0.2 microseconds.
    origin = valid[0].astype("datetime64[s]")
    return TimeParser(
        lambda block: count_seconds(convert(block) - origin), TimeOrigin(int(origin.view("i8")))
    )


def convert_datetimes(column: Any) -> Any:
    if hasattr(column.dtype, "freq"):  # Periods.
        column = column.dt.to_timestamp()
    if column.dtype.kind == "m":
        return column.to_numpy("timedelta64[ns]")
    dates = sys.modules["pandas"].to_datetime(column, utc=True, format="ISO8601", errors="coerce")
    return dates.dt.tz_localize(None).to_numpy()


def _create_iso_parser(column: Any) -> TimeParser | None:
    head = get_text_head(column)
    if 2 * sum(bool(re.match(r"\d{4}-\d\d-\d\d", cell)) for cell in head) > len(head):
        return create_datetime_parser(column, convert_datetimes)
    return None


def _parse_numbers(column: Any, text_counter: TextCounter | None = None) -> Floats:
    if column.dtype.kind == "c":
        return np.asarray(column.to_numpy()).view(np.float64).reshape(-1, 2)
    if column.dtype.kind not in "fiub":
        cells = column.astype(object)
        column = sys.modules["pandas"].to_numeric(cells, errors="coerce").astype(np.float64)
        if (is_text := (column.isna() & cells.notna()).to_numpy()).any():
            text = cells[is_text].astype(str).str.strip()
            column[is_text] = (states := text.str.casefold().map(STATE_VALUES)).to_numpy(float)
            if text_counter and states.hasnans:
                text_counter.add(text[states.isna().to_numpy()], f"column {cells.name!r}")
    return np.asarray(column.to_numpy(np.float64, na_value=np.nan))


def _is_numeric(column: Any) -> bool:
    """Whether the column has a numeric type, or holds mostly numbers."""
    if column.dtype.kind in "fiubcMm":
        return column.dtype.kind not in "Mm"
    head = column.dropna().iloc[:_TEXT_HEAD_LENGTH]
    number_count = np.isfinite(_parse_numbers(head.astype(str))).sum()
    if str(column.name).strip("_").casefold() in ("state", "value"):
        return bool(number_count)
    is_state = head.astype(str).str.casefold().isin(STATE_VALUES)
    is_boolean = len(head) and all(isinstance(cell, bool | np.bool_) for cell in head)
    return bool(is_boolean or 2 * (number_count - is_state.sum()) > len(head))


def open_frames(
    frames: Iterator[Any],
    source: str,
    create_text_parser: Callable[[Any], TimeParser | None] = _create_iso_parser,
    index_count: int = 0,
) -> Table:
    """Present consecutive DataFrames, which have the same columns, as one table.

    The last `index_count` columns are levels of the index.
    """
    if (first_frame := next(frames, None)) is None:
        raise StreamdetError("the file contains no samples")
    columns, parsers = [], {}
    for k, (label, values) in enumerate(first_frame.iloc[:_HEAD_LENGTH].items()):
        name = re.sub(r"^Unnamed: \d+$", "", label.strip()) if isinstance(label, str) else ""
        if isinstance(label, tuple):
            name = ".".join(filter(None, map(str, label)))
        column = Column(name, is_auxiliary=k >= first_frame.shape[1] - index_count)
        if values.dtype.kind in "Mm" or hasattr(values.dtype, "freq"):
            parser = create_datetime_parser(values, convert_datetimes)
        elif _is_numeric(values):
            head = None if values.dtype.kind == "c" else _parse_numbers(values)
            columns.append(column._replace(head=head))
            continue
        else:
            parser = create_text_parser(values)
        if parser:
            if parser.origin and (zone := getattr(values.dtype, "tz", None)):
                parser.origin.time_zone = zone
            parsers[k] = parser.parse
            column = column._replace(head=parser.parse(values), origin=parser.origin)
        else:
            column = column._replace(text_head=get_text_head(values))
        columns.append(column._replace(is_numeric=False))

    def read_rows(selected: list[int], time_indices: list[int]) -> Iterator[TableBlock]:
        for column in (columns[k] for k in selected if not columns[k].is_numeric):
            if not any(cell.casefold() in STATE_VALUES for cell in column.text_head):
                raise StreamdetError(f"column {column.name!r} is not numeric")
        text_counter = TextCounter()
        for frame in chain([first_frame], frames):
            yield TableBlock(
                np.column_stack([_parse_numbers(frame.iloc[:, k], text_counter) for k in selected]),
                [parsers.get(k, _parse_numbers)(frame.iloc[:, k]) for k in time_indices],
                factorize=lambda k, frame=frame: factorize_column(frame.iloc[:, k]),  # type: ignore[misc]
            )
        text_counter.log_counts(source)

    return Table(columns, read_rows=read_rows, has_text=True)


def open_pandas(data: Any, source: str) -> Table:
    """Present a DataFrame or a Series as a table, with its index after its columns."""
    is_series = data.ndim == 1
    frame = (data.to_frame(data.name) if is_series else data).reset_index(drop=True)
    frame.columns = frame.columns.to_flat_index()
    value_count, is_unnamed = frame.shape[1], not any(isinstance(x, str | tuple) for x in frame)
    for level in map(data.index.get_level_values, range(data.index.nlevels)):
        if level.name is not None or level.dtype.kind not in "iub":
            name = level.name if isinstance(level.name, str) else ""
            frame.insert(frame.shape[1], name, level.array, allow_duplicates=True)
    table = open_frames(iter([frame]), source, index_count=frame.shape[1] - value_count)
    columns = table.columns
    if is_series or is_unnamed:  # As in an array, every column of numbers is a channel.
        columns[:value_count] = [
            c._replace(head=None) if c.is_numeric else c for c in columns[:value_count]
        ]
    if not any(column.origin for column in columns):
        for column in columns:
            if column.text_head and all(map(DATE_PATTERN.match, column.text_head)):
                raise StreamdetError(
                    f"{column.name or 'the index'!r} has times as text, such as "
                    f"{column.text_head[0]!r}; convert them with pandas.to_datetime"
                )
    return table
