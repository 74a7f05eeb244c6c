"""Parse columns of dates and of times of day.

pandas parses a date that is not ISO 8601 twenty times more slowly than it reads the row. So the
minutes and seconds are split off first, and pandas parses each distinct hour once.
"""

import calendar
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, timedelta, timezone, tzinfo
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.timeseries.frames import (
    TimeParser,
    count_seconds,
    create_datetime_parser,
    get_text_head,
)
from streamdet.timeseries.tables import TimeOrigin
from streamdet_tools.recordings.hours import NANOSECONDS_PER_SECOND, Cells, SplitHours, split_hours
from streamdet_tools.recordings.options import DATE_ORDERS, ReadOptions

log = logging.getLogger(__name__)

_ISO = re.compile(r"(\d{4}-\d\d-\d\d([T ]\d\d[\d:.,]*)?|\d{8}[T ]\d{4,6}[\d.]*) ?(Z|[-+][\d:]+)?")
_CLOCK = re.compile(
    r"(?i)(\d+):\d\d?(?P<seconds>:\d\d?(?P<fraction>[.,]\d+)?)?(?P<meridiem> ?[ap]m\b)?"
)
_ZONE = re.compile(r"(?<=[\dM ])(Z|[-+]\d\d(:?\d\d)?)$")
_OFFSET = r"([-+])(\d\d?)(?::?([0-5]\d))?"
_WORD_CODES = {
    word.casefold(): code
    for code, words in (
        ("%B", calendar.month_name),
        ("%b", calendar.month_abbr),
        ("%A", calendar.day_name),
        ("%a", calendar.day_abbr),
    )
    for word in words
}
_ORDER_NAMES = {"dmy": "day first", "mdy": "month first", "ymd": "year first"}
_MAX_FORMATS = 6  # Tried on one block: midnight may lack its time, and a zone's name may change.


def create_time_parsers(
    columns: Sequence[pd.Series[Any] | None], names: Sequence[str], options: ReadOptions
) -> list[TimeParser | None]:
    """Return a parser for each column of text that holds dates or times of day."""
    parsers = [
        None if column is None else create_date_parser(column, name, options)
        for column, name in zip(columns, names, strict=True)
    ]
    has_dates = any(parsers)
    return [
        parser or (None if column is None else _create_clock_parser(column, has_dates))
        for parser, column in zip(parsers, columns, strict=True)
    ]


def create_date_parser(
    column: pd.Series[Any], name: str, options: ReadOptions, default_zone: tzinfo | None = None
) -> TimeParser | None:
    """Return None unless most of the first cells of `column` are dates."""
    head = [cell.strip() for cell in get_text_head(column)]
    zone = _get_zone(name, options.time_zone) or default_zone
    stated_zone = next(filter(None, map(_find_stated_zone, head[:9])), None)
    parser = _create_date_parser(column, head, None if stated_zone else zone, options)
    if parser and parser.origin:
        parser.origin.time_zone = zone or stated_zone
    return parser


def _create_date_parser(
    column: pd.Series[Any], head: list[str], zone: tzinfo | None, options: ReadOptions
) -> TimeParser | None:
    if 2 * sum(bool(_ISO.fullmatch(cell)) for cell in head) > len(head):
        return create_datetime_parser(
            column, lambda block: _localize_dates(_parse_iso(block), zone)
        )
    orders = [
        order
        for order in ([options.date_order] if options.date_order else DATE_ORDERS)
        if 2 * sum(bool(_infer_format(cell, order)) for cell in head[:20]) > len(head[:20])
    ]
    if options.date_order and not orders:  # It does not apply to a date such as 4 May 2026.
        return _create_date_parser(column, head, zone, options._replace(date_order=None))
    if not orders:
        return None
    if "/" in head[0]:  # The usual order for the separator comes first.
        orders.sort(key=lambda order: order != "mdy")
    parser = _DateParser(orders, zone, head[0], options.source)
    if np.isfinite(parser.parse(column)).sum() <= column.count() / 2:
        if options.date_order:
            raise StreamdetError(f"{head[0]!r} is not in the --date-order {options.date_order}")
        return None
    return TimeParser(parser.parse, parser.origin)


class _DateParser:
    """Parses in each possible order of day, month and year, until the rows rule out all but one."""

    def __init__(self, orders: list[str], zone: tzinfo | None, example: str, source: str) -> None:
        self._orders, self._zone, self._example, self._source = orders, zone, example, source
        self._origins: dict[str, np.datetime64] = {}
        self.origin = TimeOrigin(0.0)

    def parse(self, column: Cells) -> Floats:
        hours, codes, nanoseconds = split_hours(column)
        dates = {order: _parse_formats(hours, order) for order in self._orders}
        if len(dates) > 1:
            self._eliminate_orders(dates)
        order = self._orders[0]
        if order not in self._origins:
            return self._parse_first_block(SplitHours(hours, codes, nanoseconds), dates)
        first_date = _localize_dates(np.array([self._origins[order]]), self._zone, False)[0]
        self.origin.unix_time = int(first_date.astype("M8[s]").view("i8"))
        if self._zone not in (None, UTC):
            times = _localize_dates(dates[order][codes] + nanoseconds.view("m8[ns]"), self._zone)
            return count_seconds(times - first_date)
        offsets = dates[order] - first_date
        seconds = (offsets.view("i8")[codes] + nanoseconds) / NANOSECONDS_PER_SECOND
        if (is_invalid := np.isnat(offsets)).any():
            seconds[is_invalid[codes]] = np.nan
        return np.asarray(seconds)

    def _parse_first_block(self, column: SplitHours, dates: dict[str, Any]) -> Floats:
        if np.isnat(dates[self._orders[0]]).all():
            return np.full(len(column.codes), np.nan)
        self._origins = {order: dates[order][~np.isnat(dates[order])][0] for order in self._orders}
        return self.parse(column)

    def _eliminate_orders(self, dates: dict[str, Any]) -> None:
        """Keep the orders with the most valid dates, and then with the shortest longest step."""
        invalid_counts = {order: np.isnat(values).sum() for order, values in dates.items()}
        valid = [order for order in dates if invalid_counts[order] == min(invalid_counts.values())]
        max_steps = {}
        for order in valid:
            values = np.append(dates[order], self._origins.get(order, dates[order][:0]))
            days = np.unique(values[~np.isnat(values)].astype("M8[D]").view("i8"))
            max_steps[order] = np.diff(days).max(initial=0)
        self._orders = [order for order in valid if max_steps[order] == min(max_steps.values())]
        first, *others = self._orders
        others = [x for x in others if not np.array_equal(dates[x], dates[first], equal_nan=True)]
        reading = f"dates such as {self._example!r} are read {_ORDER_NAMES[first]}"
        self.origin.warning = ""
        if others and not re.match(r"\d+\.\d+\.\d{4}", self._example):
            self.origin.warning = (
                f"{reading}, but may be {_ORDER_NAMES[others[0]]}; specify --date-order "
                f"{first} or --date-order {others[0]}"
            )
        elif len(self._orders) < len(valid):
            log.info("%s: %s, since that leaves the shortest gaps", self._source, reading)


def _infer_format(cell: str, order: str) -> str | None:
    """Return the strptime format of `cell`, if its date can be in `order`."""
    cell, clock_format, zone_format = cell.replace("%", "%%"), "", ""
    if clock := _CLOCK.search(cell):
        clock_format = "%I:%M" if clock["meridiem"] else "%H:%M"
        clock_format += ":%S" * bool(clock["seconds"])
        clock_format += clock["fraction"][0] + "%f" if clock["fraction"] else ""
        clock_format += clock["meridiem"][:-2] + "%p" if clock["meridiem"] else ""
        if zone := _ZONE.search(cell, clock.end()):
            cell, zone_format = cell[: zone.start()], "%z"
        cell = f"{cell[: clock.start()]}\0{cell[clock.end() :]}"
    cell = re.sub(r"[A-Za-z]{3,}", lambda word: _WORD_CODES.get(word[0].casefold(), word[0]), cell)
    numbers = re.findall(r"\d+", cell)
    if "%b" in cell.lower():
        if order == "mdy":
            return None
        order = order.replace("m", "")
    elif not re.search(r"\d([-/.]) ?\d\d?\1 ?\d", cell):
        return None
    if len(numbers) != len(order):
        return None
    codes = []
    for field, number in zip(order, numbers, strict=True):
        if len(number) not in ((2, 4) if field == "y" else (1, 2)):
            return None
        codes.append("%Y" if len(number) == 4 else f"%{field}")
    return re.sub(r"\d+", lambda _: codes.pop(0), cell).replace("\0", clock_format) + zone_format


def _parse_formats(cells: list[str], order: str) -> Any:
    """Parse as datetime64 in UTC, inferring a further format from each cell that fits none."""
    dates, texts = np.full(len(cells), np.datetime64("NaT", "s")), np.array(cells, object)
    tried: set[str | None] = {None}
    while (is_pending := np.isnat(dates)).any() and len(tried) <= _MAX_FORMATS:
        formats = (_infer_format(cell, order) for cell in texts[is_pending][:50])
        if (format := next((x for x in formats if x not in tried), None)) is None:
            break
        tried.add(format)
        with suppress(re.error):  # A field occurs twice.
            options: Any = {"errors": "coerce", "utc": True, "cache": False}
            parsed = pd.to_datetime(texts[is_pending], format=format, **options)
            dates[is_pending] = parsed.tz_localize(None).to_numpy()
    # Nanoseconds span 292 years on each side of 1970.
    return np.where(np.abs(dates.view("i8")) < 9e9, dates, np.datetime64("NaT", "s")).astype(
        "M8[ns]"
    )


def _parse_iso(column: Cells) -> Any:
    """Parse ISO 8601 dates as datetime64 in UTC."""
    if isinstance(column, SplitHours):
        hours = _parse_iso(pd.Series(column.texts, dtype=str))
        return hours[column.codes] + column.nanoseconds.view("m8[ns]")
    # Arrow is much faster, but rejects malformed cells and a time zone on only some cells.
    for zone in "UTC", None:
        with suppress(pa.ArrowException):
            cells, timestamp_type = pa.array(column, pa.large_string()), pa.timestamp("ns", zone)
            cells[:1].cast(timestamp_type)  # Fail early: a failing cast still visits every cell.
            return cells.cast(timestamp_type).to_numpy(zero_copy_only=False)
    cells = column.astype(str).str.strip().str.replace(",", ".")
    dates = pd.to_datetime(cells, format="ISO8601", errors="coerce", utc=True, cache=False)
    return dates.dt.tz_localize(None).to_numpy()


def _find_stated_zone(cell: str) -> tzinfo | None:
    clock = _CLOCK.search(cell) or re.search(r"T\d+", cell)
    suffix = cell[clock.end() :] if clock else ""
    if offset := re.search(_OFFSET, suffix):
        return _convert_offset(offset)
    return UTC if re.search(r"Z$|UTC|GMT", suffix) else None


def _convert_offset(match: re.Match[str]) -> tzinfo:
    offset = timedelta(hours=int(match[2]) % 24, minutes=int(match[3] or 0))
    return timezone(offset if match[1] == "+" else -offset)


def _get_zone(column_name: str, zone_name: str | None) -> tzinfo | None:
    """Return the zone of dates that state none: from the column's name, else from the option."""
    if match := re.search(f"(?:GMT|UTC) ?{_OFFSET}", column_name):
        return _convert_offset(match)
    if re.search(r"(?i)utc|gmt", column_name):
        return UTC
    if zone_name is None:
        return None
    try:
        return ZoneInfo(zone_name)
    except KeyError, ValueError, OSError:
        message = f"--time-zone takes a name such as Europe/Paris; got {zone_name!r}"
        raise StreamdetError(message) from None


def _localize_dates(dates: Any, zone: tzinfo | None, infer_fold: bool = True) -> Any:
    """Convert local times to UTC. A repeated hour is NaT unless the order resolves it."""
    if zone in (None, UTC):
        return dates
    index = pd.DatetimeIndex(dates)
    try:
        fold: Any = "infer" if infer_fold else np.ones(len(index), bool)
        local = index.tz_localize(zone, ambiguous=fold, nonexistent="shift_forward")
    except ValueError:
        local = index.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward")
    return local.tz_convert(None).to_numpy()


def _create_clock_parser(column: pd.Series[Any], has_dates: bool) -> TimeParser | None:
    head = get_text_head(column)
    clocks = [match for cell in head if (match := _CLOCK.search(cell))]
    if 2 * len(clocks) <= len(head):
        return None
    # Without a date, 12:30 may be hours and minutes, or minutes and seconds.
    has_own_date = any(re.search(r"\d[-/.]\d+[-/.]\d", cell) for cell in head)
    is_clear = has_dates or has_own_date or any(x["seconds"] or x["meridiem"] for x in clocks)
    return TimeParser(_parse_clocks, None) if is_clear else None


def _parse_clocks(column: pd.Series[Any]) -> Floats:
    """Parse times of day, or durations such as "1 days 02:00:00", as seconds."""
    hours, codes, nanoseconds = split_hours(column)
    seconds = np.full(len(hours), np.nan)
    for k, text in enumerate(hours):
        if clock := _CLOCK.search(text):
            hour, minute, second, *_ = (
                *map(float, re.findall(r"[\d.]+", clock[0].replace(",", "."))),
                0,
            )
            if clock["meridiem"]:
                hour = hour % 12 + 12 * ("p" in clock["meridiem"].lower())
            days = re.match(r"(\d+) days?", text)
            seconds[k] = ((int(days[1]) if days else 0) * 24 + hour) * 3600 + minute * 60 + second
    return np.asarray(seconds[codes] + nanoseconds / NANOSECONDS_PER_SECOND)
