"""Identify axis columns (timestamps or row numbers), and choose the time axis among them."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from streamdet.arrays import Floats
from streamdet.timeseries.sampling import rates
from streamdet.timeseries.tables import Column, TimeOrigin

_TIME = re.compile(
    r"([a-z][\w ]*[./])*((relative|rel|elapsed|unix|epoch|system|sample|utc) ?)?"
    r"(t|ts|time|time ?stamps?|date|date ?time|epoch|elapsed|zeit|seconds?|millis|micros"
    r"|datum|created at|last (changed|updated))"
    r"( (in )?(s|secs?|seconds|ms|us|ns|min|utc|unix))?( ?[(\[/].*)?"
)
_INDEX = re.compile(r"(index|idx|row|sample ?(no\.?|number|index|#)|index level \d)( ?[(\[].*)?")
_DAY = 86_400.0
SPREADSHEET_EPOCH = -25_569 * _DAY  # 1899-12-30, the day number 0.
_RANKING_LENGTH = 2**12  # Rows by which time columns are compared.
_MIN_STEP_COUNT = 20  # With fewer steps, a signal can look monotonic by chance.


def normalize_name(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).replace("_", " ").casefold().split())


@dataclass
class TimeAxis:
    """The column that times the rows, or a column of times of day followed by one of dates."""

    indices: list[int]
    unit: float | None
    """In seconds. It is None for integers with no unit, which give neither times nor a rate."""
    origin: TimeOrigin | None = None
    unit_assumed: bool = False
    wrap_direction: int = 0
    """For times of day alone: 1 if they increase, and -1 if they decrease."""
    _previous_time: float = np.nan
    _day_count: int = 0

    def combine(self, columns: Sequence[Floats]) -> Floats:
        """Return the times of the next block from its `columns`."""
        if len(columns) == 2:
            return columns[0] + columns[1]
        times = columns[0]
        if self.wrap_direction and len(valid := np.flatnonzero(np.isfinite(times))):
            steps = np.diff(times[valid], prepend=self._previous_time) * self.wrap_direction
            days = self._day_count + self.wrap_direction * np.cumsum(steps < -_DAY / 2)
            self._previous_time, self._day_count = times[valid[-1]], days[-1]
            times = times.copy()
            times[valid] += _DAY * days
        return times

    def to_seconds(self, times: Floats) -> Floats | None:
        """Convert to Unix times if there is an origin, and otherwise to seconds."""
        if self.unit is None:
            return None
        if self.unit != 1:  # Dividing by 1000 is exact where multiplying by 0.001 is not.
            times = times * self.unit if self.unit > 1 else times / round(1 / self.unit)
        if self.origin is None:
            return times
        times = times + self.origin.unix_time
        return np.round(times, 3) if self.unit == _DAY else times  # A spreadsheet's resolution.

    def estimate_rate(self, times: Floats) -> rates.Rate | None:
        return rates.estimate_rate(times, self.unit, self.unit_assumed) if self.unit else None


def find_time_axis(columns: list[Column], selected: list[int]) -> TimeAxis | None:
    """Return the most precise time axis, with the origin of another column if it has none."""
    heads = {
        k: column.head
        for k, column in enumerate(columns)
        if column.head is not None and column.length == columns[selected[0]].length
        if _is_time_column(column) and (k not in selected or is_axis_name(column.name))
        if np.isfinite(column.head).any()
    }
    axes = {k: _create_axis(k, columns[k], head) for k, head in heads.items()}
    dated = [k for k, axis in axes.items() if axis.origin]
    whole_days = [k for k in dated if _has_whole_days(axes[k], heads[k])]
    clocks = [k for k, axis in axes.items() if axis.wrap_direction]
    if clocks and (dates := [k for k in whole_days if not columns[k].is_numeric]):
        return TimeAxis([clocks[0], dates[0]], 1.0, axes[dates[0]].origin)

    def rank_axis(k: int) -> tuple[int, float, bool]:
        rate = axes[k].estimate_rate(np.sort(heads[k][:_RANKING_LENGTH]))
        is_constant = np.nanmin(heads[k]) == np.nanmax(heads[k])
        if not rate:
            return 2 + is_constant, 0, k not in dated
        return rate.unit_assumed, round(rate.uncertainty, 6), k not in dated

    if not axes:
        return None
    axis = axes[best := min(axes, key=rank_axis) if len(axes) > 1 else next(iter(axes))]
    for k in (k for k in dated if k not in whole_days):
        own, other = axis.to_seconds(heads[best][:1]), axes[k].to_seconds(heads[k][:1])
        if not axis.origin and own is not None and other is not None and np.isfinite(own + other):
            axis.origin = TimeOrigin(float(other[0] - own[0]))
    return axis


def _create_axis(index: int, column: Column, head: Floats) -> TimeAxis:
    values = head[np.isfinite(head)]
    if not column.is_numeric:
        is_time_of_day = not column.origin and 0 <= values.min() <= values.max() < _DAY
        direction = -1 if is_monotonic(values, np.less) else 1
        return TimeAxis(
            [index], 1.0, column.origin, wrap_direction=direction * bool(is_time_of_day)
        )
    unit = _get_stated_unit(column)
    if unit in (None, _DAY) and is_serial_date(column.name, values):
        return TimeAxis([index], _DAY, TimeOrigin(SPREADSHEET_EPOCH))
    if (unix_unit := find_unix_unit(values[0])) and unit in (None, unix_unit):
        return TimeAxis([index], unix_unit, TimeOrigin(0.0))
    if unit is None and (values % 1).any():
        return TimeAxis([index], 1.0, unit_assumed=True)
    return TimeAxis([index], unit)


def _has_whole_days(axis: TimeAxis, head: Floats) -> bool:
    times = axis.to_seconds(head[np.isfinite(head)][:_RANKING_LENGTH])
    # A time zone moves midnight by quarters of an hour, and summer time by an hour.
    if times is None or times[0] % 900:
        return False
    return bool(np.isin((times - times[0]) % _DAY, (0, 3600, _DAY - 3600)).all())


def find_unix_unit(value: float) -> float | None:
    """Return the unit in seconds in which `value` is a Unix time from 1998 to 2096, if any."""
    return next((unit for unit in (1.0, 1e-3, 1e-6, 1e-9) if 9e8 < value * unit < 4e9), None)


def is_serial_date(name: str, values: Floats) -> bool:
    """Whether `values` are a spreadsheet's day numbers, between about 2000 and 2050.

    Seconds since midnight have the same range. Their step is a short decimal, whereas that of day
    numbers is a recurring one, such as 0.000694 for a minute.
    """
    if not 36_500 < values[0] < 55_000:
        return False
    if re.search(r"date|datum|\bday", normalize_name(name)):
        return True
    if not len(steps := np.diff(np.unique(values))):
        return False
    median = np.quantile(steps, 0.5, method="lower")
    step = float(steps[np.abs(steps / median - 1) < rates.REGULAR_STEP_TOLERANCE].mean())
    if abs(float(f"{step:.2g}") / step - 1) < 1e-5:
        return False
    seconds = step * _DAY
    rounded = round(seconds) if seconds > 0.9 else 1 / round(1 / seconds)
    is_usual_interval = rounded <= 60 or not 3600 % rounded or not rounded % 3600
    return is_usual_interval and abs(seconds / rounded - 1) < 2e-3


def is_axis_name(name: str) -> bool:
    match = _TIME.fullmatch(normalize_name(name)) or _INDEX.fullmatch(normalize_name(name))
    return not re.match(r"T\b", name) and match is not None  # A capital T is a temperature.


def _increases_uniformly(values: Floats) -> bool:
    steps = np.diff(values[np.isfinite(values)])
    if len(steps) < 3 or steps.min() < 0 or not steps.any():
        return False
    positive = steps[steps > 0]
    if np.mean(np.abs(steps / np.median(positive) - 1) < rates.REGULAR_STEP_TOLERANCE) > 0.8:
        return True
    # Timestamps rounded to a sample period or more have uneven steps, but stay near a line.
    residuals = np.cumsum(steps - steps.mean())
    return bool(len(positive) >= _MIN_STEP_COUNT and np.ptp(residuals) <= 1.5 * positive.min())


def is_axis(column: Column) -> bool:
    """Whether `column` contains timestamps or row numbers."""
    if column.head is None:
        return False
    if not column.is_numeric or is_axis_name(column.name) or _increases_uniformly(column.head):
        return True
    # Irregular timestamps under an unusual name almost always increase, whereas durations do not.
    hint = re.search(r"time|elapsed", normalize_name(column.name)) or _get_stated_unit(column)
    is_ordered = any(is_monotonic(column.head, compare) for compare in (np.greater, np.less))
    return bool(hint) and "/" not in column.name and is_ordered


def is_monotonic(values: Floats, compare: np.ufunc) -> bool:
    """Whether `compare(step, 0)` holds for over 90% of the steps between finite `values`."""
    steps = np.diff(values[np.isfinite(values)])
    return len(steps) >= _MIN_STEP_COUNT and bool(compare(steps, 0).mean() > 0.9)


def _is_time_column(column: Column) -> bool:
    name = normalize_name(column.name)
    has_time_name = not name or name.isdecimal() or _TIME.fullmatch(name) or "time" in name
    has_time_name = has_time_name or "date" in name.split()
    return bool(has_time_name or _get_stated_unit(column)) and is_axis(column)


def _get_stated_unit(column: Column) -> float | None:
    """Return the unit of time in the column's name or metadata, in seconds."""
    if not column.is_numeric:
        return 1.0
    # A single letter such as h or s is a column name, not a unit.
    last_word = re.findall(r"[^\W_]+", column.name)[-1:] if len(column.name) > 1 else []
    return next(filter(None, map(rates.parse_time_unit, [column.unit, *last_word])), None)
