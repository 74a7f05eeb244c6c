"""Convert labels, in any of the forms that users have them, to intervals of sample indices."""

import re
from collections.abc import Sequence
from datetime import UTC, date, timedelta, tzinfo
from itertools import chain
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from streamdet.arrays import Ints
from streamdet.errors import StreamdetError
from streamdet.timeseries.recording import Recording

type Interval = tuple[Any, Any, str]
"""A start, an exclusive end and a name. The bounds are sample indices, timestamps or durations."""

DEFAULT_NAME = "anomaly"
_NORMAL_VALUES = "", "0", "false", "normal", "none", "ok"
TIME_TOLERANCE = 1e-6  # Seconds: the rounding error of a Unix time.
_HEADER_PATTERNS = (
    r"start|begin|from|onset",
    r"\bend|stop|\bto\b|offset",
    r"name|label|class|type|target|fault",
)


def resolve_labels(labels: Any, recordings: Sequence[Recording]) -> list[list[Interval]]:
    """Return each recording's intervals, in sample indices.

    `labels` has an entry for each recording, or is the only one's. Timestamps may instead be
    given once for all recordings. An entry is a list of intervals, a DataFrame of them, or a mask.
    """
    is_nested = isinstance(labels, list | tuple) and all(map(_is_label_set, labels)) and labels
    entries = list(labels) if is_nested else [labels]
    is_shared = len(entries) == 1 and not is_mask(entries[0])
    if is_shared and all(is_timestamp(each[0]) for each in list_intervals(entries[0])):
        entries *= len(recordings)
    if len(entries) != len(recordings):
        raise StreamdetError(
            f"there are {len(entries)} list(s) of labels for {len(recordings)} recording(s)"
        )
    resolved = list(map(_resolve_entry, entries, recordings, strict=True))
    groups = (
        [(entries[0], [*chain(*resolved)])] if is_shared else zip(entries, resolved, strict=True)
    )
    for entry, intervals in groups:
        if not intervals and not is_mask(entry) and (given := list_intervals(entry)):
            raise StreamdetError(
                f"no label lies within the recording's times; the first starts at {given[0][0]}"
            )
    return resolved


def _is_label_set(item: object) -> bool:
    if isinstance(item, list | tuple):
        return all(isinstance(each, list | tuple) for each in item)
    return isinstance(item, pd.DataFrame | pd.Series | np.ndarray | pd.IntervalIndex)


def is_mask(labels: object) -> bool:
    """Whether `labels` has a value for each row, rather than intervals."""
    if isinstance(labels, list):
        return bool(labels) and all(isinstance(each, Integral | np.bool_) for each in labels)
    return isinstance(labels, pd.Series | np.ndarray) and labels.ndim == 1


def is_timestamp(bound: object) -> bool:
    return isinstance(bound, date | np.datetime64 | str)


def list_intervals(labels: Any) -> list[Interval]:
    """Accept (start, end) pairs, (start, end, name) triples, or a DataFrame of either."""
    if isinstance(labels, pd.DataFrame):
        headers = [str(label).casefold().replace("_", " ") for label in labels.columns]
        indices = find_interval_columns(headers, len(headers))
        labels = labels.iloc[:, [k for k in indices if k is not None]].itertuples(index=False)
    intervals = []
    for label in labels:
        match (label.left, label.right) if isinstance(label, pd.Interval) else label:
            case np.ndarray() | [_, _] | [_, _, _] as fields if len(fields) in (2, 3):
                start, end, name = [*fields, DEFAULT_NAME][:3]
                intervals.append((start, end, name if isinstance(name, str) else str(name)))
            case _:
                raise StreamdetError(f"a label is (start, end, name), not {label!r}")
    return intervals


def _resolve_entry(labels: Any, recording: Recording) -> list[Interval]:
    if is_mask(labels):
        return find_mask_intervals(labels, recording)
    intervals = []
    for start, end, name in list_intervals(labels):
        first, stop = find_index(start, recording), find_index(end, recording)
        if is_timestamp(start) and is_timestamp(end):
            if convert_timestamp(end, recording.time_zone) < convert_timestamp(
                start, recording.time_zone
            ):
                raise StreamdetError(f"the label {name!r} ends at {end}, before its start {start}")
            if first == len(recording) or not stop:
                continue
            stop = max(stop, first + 1)
        intervals.append((first, stop, name))
    return intervals


def convert_timestamp(bound: Any, zone: tzinfo | None) -> float:
    """Return the Unix time. A timestamp that states no zone is in `zone`, or else in UTC."""
    try:
        timestamp = pd.Timestamp(bound)
        if timestamp.tz is None:
            timestamp = timestamp.tz_localize(zone or UTC, True, "shift_forward")
        return float(timestamp.timestamp())
    except ValueError as error:
        raise StreamdetError(f"the label bound {bound!r} is not a timestamp: {error}") from None


def find_index(bound: Any, recording: Recording) -> Any:
    """Return the first sample at or after a timestamp, or a duration from the first sample."""
    times = recording.times
    if isinstance(bound, timedelta | np.timedelta64):
        seconds = pd.Timedelta(bound) / pd.Timedelta(1, "s")
        if recording.rate is None:
            raise StreamdetError(f"the label bound {bound} needs the sample rate")
        if times is None or recording.has_dates:
            return round(seconds * recording.rate)
    elif not is_timestamp(bound):
        return bound
    elif times is None or not recording.has_dates:
        raise StreamdetError(f"the label bound {bound} needs a recording that has dates")
    else:
        seconds = convert_timestamp(bound, recording.time_zone)
    return int(np.searchsorted(np.fmax.accumulate(times), seconds - TIME_TOLERANCE))


def find_mask_intervals(mask: Any, recording: Recording) -> list[Interval]:
    """Return the runs of equal labels. `mask` has a value for each row, or has a time index.

    The value 1 takes the name of the Series, and text is its own name.
    """
    series = pd.Series(mask)
    rows = _find_mask_rows(series, recording)
    codes, values = series.factorize()
    title = series.name if isinstance(series.name, str) else DEFAULT_NAME
    names = [*(_name_value(value, title) for value in values), None]
    codes = np.append(codes, -1)[rows]
    starts = np.flatnonzero(np.diff(codes, prepend=-2)).tolist()
    runs = zip(starts, [*starts[1:], len(codes)], strict=True)
    return [(start, end, name) for start, end in runs if (name := names[codes[start]])]


def _find_mask_rows(mask: pd.Series[Any], recording: Recording) -> Ints:
    """Return each sample's position in `mask`, or -1 if it precedes the mask's times."""
    rows = np.arange(len(recording)) if recording.rows is None else recording.rows
    row_count = len(rows) if recording.rows is None else recording.row_count
    has_all_rows = len(mask) == row_count if row_count else len(mask) > rows.max(initial=-1)
    index, times = mask.index, recording.times
    if isinstance(index, pd.DatetimeIndex) and recording.has_dates and times is not None:
        if index.tz is None:
            index = index.tz_localize(recording.time_zone or UTC, "NaT", "shift_forward")
        mask_times = np.asarray((index - pd.Timestamp(0, tz=UTC)) / pd.Timedelta(1, "s"))
        if has_all_rows and abs(mask_times[rows[0]] - times[0]) < TIME_TOLERANCE:
            return rows
        order = np.argsort(mask_times, kind="stable")
        positions = np.searchsorted(mask_times[order], times + TIME_TOLERANCE) - 1
        return np.where(positions < 0, -1, order[positions])
    if not has_all_rows:
        raise StreamdetError(f"there are {len(mask)} labels for {row_count or rows.max() + 1} rows")
    return rows


def _name_value(value: object, title: str) -> str | None:
    text = f"{value:g}" if isinstance(value, float) else str(value).strip()
    if text.casefold() in _NORMAL_VALUES:
        return None
    if text.casefold() in ("1", "true"):
        return title
    return text if isinstance(value, str) else f"{title} {text}"


def find_interval_columns(headers: list[str], column_count: int) -> tuple[int, int, int | None]:
    """Return the indices of the start, end and name columns."""
    starts, ends, names = (
        [k for k, header in enumerate(headers) if re.search(pattern, header)]
        for pattern in _HEADER_PATTERNS
    )
    names = [k for k in names if k not in starts + ends]
    if starts and ends and (names or column_count != 3):
        return starts[0], ends[0], names[0] if names else None
    if column_count not in (2, 3) or any(re.search(r"\bdur|\blen", header) for header in headers):
        raise StreamdetError("labels need three columns, or columns named start, end and name")
    if starts and ends and starts[0] != ends[0]:
        return starts[0], ends[0], 3 - starts[0] - ends[0]
    return 0, 1, 2 if column_count == 3 else None
