"""`evaluate_events`: score a detector's events against labelled intervals.

An alarm is a `start` or an `update`. A sample is in alarm from a `start` up to the next `end`.
"""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from streamdet.arrays import Bools
from streamdet.errors import StreamdetError
from streamdet.timeseries.conversion import as_recording
from streamdet.timeseries.recording import Recording
from streamdet.timeseries.sampling.rates import Rate
from streamdet_tools.durations import Duration, parse_duration
from streamdet_tools.evaluation.episodes import convert_events
from streamdet_tools.recordings import intervals as labels

ALARM_KINDS = "start", "update"
_DAY = 86_400

type Span = tuple[float, float]


class IntervalResult(msgspec.Struct, frozen=True):
    """One labelled interval. Its bounds and `delay` are in `EventScores.unit`."""

    name: str
    start: float
    end: float
    delay: float | None
    """From `start` to its first alarm, or None if it was missed."""
    label: str | None
    """The last label of the episode that found it."""


class EventScores(msgspec.Struct, frozen=True, kw_only=True):
    """A figure is None where it is undefined, or needs a length or a rate that is not known."""

    precision: float | None
    """The fraction of the alarms that fall in an interval."""
    recall: float | None
    """The fraction of the intervals that have an alarm."""
    f1: float | None
    interval_count: int
    found_count: int
    alarm_count: int
    false_alarm_count: int
    false_alarms_per_day: float | None
    """Per day outside the intervals."""
    median_delay: float | None
    """In `unit`."""
    median_delay_seconds: float | None
    time_in_alarm: float | None
    """The fraction of all samples that are in alarm."""
    normal_time_in_alarm: float | None
    labelled_time_in_alarm: float | None
    unit: str
    """"samples", or "seconds" of Unix time if the intervals are timestamps and `data` is absent."""
    intervals: list[IntervalResult]
    true_alarms: list[float]
    false_alarms: list[float]

    @property
    def delays(self) -> list[float]:
        """The delay of each interval that was found, in `unit`."""
        return [each.delay for each in self.intervals if each.delay is not None]

    def to_dict(self) -> dict[str, Any]:
        """Return the figures without the lists, as for one row of a DataFrame."""
        return {k: v for k, v in msgspec.structs.asdict(self).items() if not isinstance(v, list)}


def evaluate_events(
    events: Any,
    intervals: Any,
    data: Any = None,
    *,
    rate: float | None = None,
    early: Duration = 0,
    late: Duration = 0,
    one_to_one: bool = False,
) -> EventScores:
    """Score the events of one stream against the intervals in which something happened.

    Parameters
    ----------
    events : from `Detector.detect`, or decoded from JSON. For another library's detector, a
        Boolean Series or array with a value for each row, in which each run of True is an episode.
    intervals : (start, end) or (start, end, name), or a DataFrame of them, in sample indices or
        timestamps, with the end excluded. Or a 0/1 Series or array with a value for each row, or
        the name of such a column of `data`.
    data : the DataFrame, Recording or array that the events came from, or its number of samples.
        Time in alarm and false alarms per day need it, unless another argument is a Series.
    rate : samples per second; by default, that of `data`.
    early, late : an alarm this long before or after an interval still counts for it.
    one_to_one : whether each interval accounts for only one alarm, as for brief, repeated events.
    """
    if isinstance(intervals, str):
        if intervals not in getattr(data, "columns", ()):
            raise StreamdetError(f"{intervals=} must name a column of the DataFrame `data`")
        intervals = data[intervals]
    recording = _get_recording(data, [intervals, events], rate)
    rate = rate or (recording.rate if recording else None)
    if labels.is_mask(events):
        assert recording is not None
        records = _convert_mask(events, recording)
    else:
        records = _locate_events(convert_events(events), recording, data is not None)
    spans, names, is_timed = _resolve_intervals(intervals, recording)
    if is_timed:
        if any(record.get("time") is None for record in records):
            raise StreamdetError("the intervals are timestamps, but the events have no `time`")
        records = [{**record, "index": record["time"]} for record in records]
    units_per_second = 1.0 if is_timed else rate
    before, after = (
        _parse_margin(margin, name, rate, is_timed)
        for name, margin in {"early": early, "late": late}.items()
    )
    alarms = sorted(_list_alarms(records), key=lambda alarm: alarm[0])
    positions = [position for position, _ in alarms]
    windows = [(start - before, end + after) for start, end in spans]
    first_alarms, is_true = (_match_one_to_one if one_to_one else _match_all)(positions, windows)
    results = [
        IntervalResult(name, start, end, None, None)
        if k is None
        else IntervalResult(name, start, end, positions[k] - start, alarms[k][1])
        for name, (start, end), k in zip(names, spans, first_alarms, strict=True)
    ]
    delays = [result.delay for result in results if result.delay is not None]
    precision, recall = (
        _compute_ratio(sum(is_true), len(alarms)),
        _compute_ratio(len(delays), len(spans)),
    )
    f1 = _compute_ratio(2 * (precision or 0) * (recall or 0), (precision or 0) + (recall or 0))
    median_delay = float(np.median(delays)) if delays else None
    false_alarms = [x for x, is_hit in zip(positions, is_true, strict=True) if not is_hit]
    length = len(recording) if recording else 0
    in_alarm = compute_alarm_mask(((x["event"], x["index"]) for x in records), length)
    is_labelled = np.zeros(length, bool)
    for start, end in spans if length else ():
        is_labelled[max(int(start), 0) : int(min(max(end, 0), length))] = True
    normal_days = (~is_labelled).sum() / rate / _DAY if rate else 0
    return EventScores(
        precision=precision,
        recall=recall,
        f1=f1 or (0.0 if alarms or spans else None),
        interval_count=len(spans),
        found_count=len(delays),
        alarm_count=len(alarms),
        false_alarm_count=len(false_alarms),
        false_alarms_per_day=_compute_ratio(len(false_alarms), normal_days),
        median_delay=median_delay,
        median_delay_seconds=_compute_ratio(median_delay, units_per_second),
        time_in_alarm=_compute_ratio(in_alarm.sum(), length),
        normal_time_in_alarm=_compute_ratio(in_alarm[~is_labelled].sum(), (~is_labelled).sum()),
        labelled_time_in_alarm=_compute_ratio(in_alarm[is_labelled].sum(), is_labelled.sum()),
        unit="seconds" if is_timed else "samples",
        intervals=results,
        true_alarms=[x for x, is_hit in zip(positions, is_true, strict=True) if is_hit],
        false_alarms=false_alarms,
    )


def compute_alarm_mask(events: Iterable[tuple[str, int]], sample_count: int) -> Bools:
    """Return whether each sample is in alarm. An episode with no `end` lasts to the last sample."""
    changes = {index: kind == "start" for kind, index in events if kind in ("start", "end")}
    indices = sorted(index for index in changes if index < sample_count)
    lengths = np.diff([0, *indices, sample_count]).clip(0).astype(np.int64)
    return np.repeat([False, *(changes[index] for index in indices)], lengths)


def _compute_ratio(numerator: Any, denominator: Any) -> float | None:
    return float(numerator / denominator) if numerator is not None and denominator else None


def _get_recording(data: Any, others: Sequence[Any], rate: float | None) -> Recording | None:
    """Return the time axis of `data`, or else that of a mask among `others`."""
    if isinstance(data, Integral):
        recording = Recording(np.zeros((int(data), 0)))
    elif data is not None:
        recording = as_recording(data, rate=rate, checks_rate=False)
    elif masks := [pd.Series(each) for each in others if labels.is_mask(each)]:
        index = next((x.index for x in masks if x.index.dtype.kind in "Mm"), range(len(masks[0])))
        recording = as_recording(pd.Series(np.arange(len(index), dtype=float), index))
    else:
        return None
    return replace(recording, rate_estimate=Rate(rate)) if rate else recording


def _convert_mask(mask: Any, recording: Recording) -> list[Mapping[str, Any]]:
    return [
        {"event": kind, "index": index}
        for start, end, _ in labels.find_mask_intervals(mask, recording)
        for kind, index in (("start", start), ("end", end))
    ]


def _locate_events(
    records: list[Mapping[str, Any]], recording: Recording | None, has_data: bool
) -> list[Mapping[str, Any]]:
    """Set each `index` to a sample of `recording`, which may lack the detector's gaps or origin."""
    if len(streams := {(x.get("detector"), x.get("stream")) for x in records}) > 1:
        raise StreamdetError(f"the events come from {len(streams)} streams; score one at a time")
    if recording is None:
        return records
    times = recording.times if recording.has_dates else None
    sorted_times = None if times is None else np.fmax.accumulate(times)

    def locate_event(record: Mapping[str, Any]) -> Any:
        index, time, row = record["index"], record.get("time"), record.get("row")
        if times is None or sorted_times is None or time is None:
            return index if has_data or row is None or recording.times is not None else row
        if index < len(times) and times[index] == time:
            return index
        return int(np.searchsorted(sorted_times, time - labels.TIME_TOLERANCE))

    return [{**record, "index": locate_event(record)} for record in records]


def _resolve_intervals(
    intervals: Any, recording: Recording | None
) -> tuple[list[Span], list[str], bool]:
    """Return the spans, their names, and whether they are in Unix time rather than in samples."""
    if recording is not None and labels.is_mask(intervals):
        resolved = labels.find_mask_intervals(intervals, recording)
    else:
        resolved = labels.list_intervals(intervals)
    is_timed = any(labels.is_timestamp(start) for start, _, _ in resolved)
    if is_timed and not (recording and recording.has_dates):
        if recording:
            raise StreamdetError("the intervals are timestamps, but `data` has no dates")
        convert = labels.convert_timestamp
        resolved = [(convert(a, None), convert(b, None), name) for a, b, name in resolved]
    elif recording is not None and resolved:
        resolved, is_timed = labels.resolve_labels(resolved, [recording])[0], False
    for start, end, name in resolved:
        if not (isinstance(start, Real) and isinstance(end, Real) and start <= end):
            raise StreamdetError(
                f"the interval {name!r} needs start <= end, as sample indices or timestamps, or as "
                f"durations with `data`; got {start=}, {end=}"
            )
    spans = [(np.array(start).item(), np.array(end).item()) for start, end, _ in resolved]
    return spans, [name for _, _, name in resolved], is_timed


def _parse_margin(margin: Duration, name: str, rate: float | None, is_timed: bool) -> float:
    """Return the margin in samples, or in seconds if `is_timed`."""
    if not is_timed:
        return parse_duration(margin, rate, f"{name} margin")
    if rate is None and margin and isinstance(margin, Real):
        raise StreamdetError(f"{name}={margin} is in samples, and so needs `rate`")
    return parse_duration(margin, rate or 1, f"{name} margin") / (rate or 1)


def _list_alarms(records: Sequence[Mapping[str, Any]]) -> Iterable[tuple[float, str | None]]:
    """Yield each alarm's position with its episode's last label, latest first."""
    label = None
    for record in reversed(records):
        if record["event"] in (*ALARM_KINDS, "label", "end"):
            label = (None if record["event"] == "end" else label) or record.get("label")
        if record["event"] in ALARM_KINDS:
            yield record["index"], label
        if record["event"] == "start":
            label = None


def _match_all(alarms: list[float], windows: list[Span]) -> tuple[list[int | None], list[bool]]:
    """Return the first alarm of each window, and whether each alarm is in some window."""
    first_alarms, is_true = list[int | None](), np.zeros(len(alarms), bool)
    for first, end in np.searchsorted(alarms, np.reshape(windows, (-1, 2))).tolist():
        first_alarms.append(first if first < end else None)
        is_true[first:end] = True
    return first_alarms, is_true.tolist()


def _match_one_to_one(
    alarms: list[float], windows: list[Span]
) -> tuple[list[int | None], list[bool]]:
    """As `_match_all`. Giving each alarm the open window that ends first maximises the matches."""
    matches: list[int | None] = [None] * len(windows)
    pending = sorted(range(len(windows)), key=windows.__getitem__, reverse=True)
    open_windows: list[tuple[float, int]] = []
    is_true = []
    for k, alarm in enumerate(alarms):
        while pending and windows[pending[-1]][0] <= alarm:
            heapq.heappush(open_windows, (windows[pending[-1]][1], pending.pop()))
        while open_windows and open_windows[0][0] <= alarm:
            heapq.heappop(open_windows)
        is_true.append(bool(open_windows))
        if open_windows:
            matches[heapq.heappop(open_windows)[1]] = k
    return matches, is_true
