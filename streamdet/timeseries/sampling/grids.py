"""Align series that have their own timestamps, or that report only changes, to one grid."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Bools, Floats, Ints
from streamdet.timeseries.sampling.rates import round_rate
from streamdet.timeseries.tables import TimedRows

_MIN_EXPECTED_REPEATS = 8  # The chance that a sampled signal then has none is exp(-8).
_MIN_IDLE_LENGTH = 10  # In usual steps.
_MAX_HELD_LENGTH = 2**21  # Samples. A switch that bounces would otherwise set a tiny period.
_SLOWER_RATIO = 1.5  # A series with a longer period than this, in grid periods, is held.
_MAX_JOIN_RATIO = 1.25  # Of distinct timestamps to the longest series, if timestamps are shared.


class Grid(NamedTuple):
    block: TimedRows
    """The grid points at which some series has a row."""
    period: float | None
    """None if the series share their timestamps, which `block` then keeps."""
    is_held: Bools
    """For each channel, whether it keeps its value in the gaps of `block`."""


def reports_on_change(series: TimedRows) -> bool:
    """Whether the rows of one channel show that unchanged values were left out."""
    values, steps = series.samples[:, 0], np.diff(series.times)
    changes = np.abs(np.diff(values))
    if series.samples.shape[1] > 1 or len(steps) < 3 or (changes == 0).any():
        return False
    if not (steps > 0).any() or not np.isfinite(changes).any():
        return False
    usual_step = np.quantile(steps[steps > 0], 0.25)
    # In a sampled signal, no change is about as frequent as one step up, or one step down.
    is_smallest = changes < 1.5 * np.nanmin(changes)
    reverses = np.diff(np.sign(np.diff(values))).any()  # A counter never repeats either.
    if reverses and is_smallest.sum() >= 2 * _MIN_EXPECTED_REPEATS:
        return bool(np.mean(steps > 1.75 * usual_step) > is_smallest.mean() / 10)
    # A machine that is off reports one value, such as 0, and then nothing.
    is_idle = steps > _MIN_IDLE_LENGTH * usual_step
    return bool(
        is_idle.sum() >= 2 and np.array_equal(values[:-1] == values[is_idle.argmax()], is_idle)
    )


def align_series(
    all_series: Sequence[TimedRows], is_on_change: Sequence[bool], period: float | None = None
) -> Grid:
    """Join sorted series as channels. `period` overrides the estimate if any reports on change."""
    is_held = np.repeat(is_on_change, [series.samples.shape[1] for series in all_series])
    periods = list(map(_estimate_period, all_series, is_on_change, strict=True))
    fastest = min(filter(None, periods), default=None)
    if fastest is None or not (any(is_on_change) or _differ_in_times(all_series, periods, fastest)):
        return Grid(_join_on_times(all_series), None, is_held)
    row_count = sum(len(series.times) for series in all_series)
    span = max(series.times[-1] for series in all_series) - min(x.times[0] for x in all_series)
    min_period = round_rate(span / max(_MAX_HELD_LENGTH, 100 * row_count), 0.2) if span else 0
    period = (period or max(fastest, min_period)) if any(is_on_change) else fastest
    origin = all_series[periods.index(fastest)].times[0]
    all_slots = [_assign_slots(series.times - origin, period) for series in all_series]
    slots = np.unique(np.concatenate(all_slots))
    columns, rows = [], np.zeros(len(slots), np.int64)
    for series, own_slots, own_period, holds in zip(
        all_series, all_slots, periods, is_on_change, strict=True
    ):
        sources = np.searchsorted(own_slots, slots, "right") - 1
        ages, ratio = slots - own_slots[sources], (own_period or period) / period
        max_age = np.inf if holds else _SLOWER_RATIO * ratio if ratio > _SLOWER_RATIO else 0
        is_valid = (sources >= 0) & (ages <= max_age)
        if not max_age:  # Jitter or a slower clock can skip a slot although no row was lost.
            steps = np.diff(series.times, append=np.inf)[sources]
            is_valid |= (sources >= 0) & (steps < _SLOWER_RATIO * ratio * period)
        columns.append(np.where(is_valid[:, None], series.samples[sources], np.nan))
        is_new = (sources >= 0) & (ages == 0)
        rows[is_new] = np.maximum(rows[is_new], series.rows[sources[is_new]])
    return Grid(TimedRows(np.hstack(columns), origin + slots * period, rows), period, is_held)


def _estimate_period(series: TimedRows, is_on_change: bool) -> float | None:
    """The usual step. With unchanged values left out, that is the shortest common step."""
    steps = np.diff(series.times)
    if not len(steps := steps[steps > 0]):
        return None
    typical = np.quantile(steps, 0.1 if is_on_change else 0.5, method="lower")
    near = steps[np.abs(steps / typical - 1) < 0.5]
    error = 3 * float(near.std() / near.mean() / np.sqrt(len(near)))
    return round_rate(float(near.mean()), error)


def _differ_in_times(
    all_series: Sequence[TimedRows], periods: Sequence[float | None], fastest: float
) -> bool:
    distinct_count = len(np.unique(np.concatenate([series.times for series in all_series])))
    if distinct_count > _MAX_JOIN_RATIO * max(len(series.times) for series in all_series):
        return True
    return any(period and period > _SLOWER_RATIO * fastest for period in periods)


def _assign_slots(times: Floats, period: float) -> Ints:
    """Round to the grid, after removing a constant phase that would put rows on a boundary."""
    positions = times / period
    mean = np.exp(2j * np.pi * positions).mean()
    phase = np.angle(mean) / (2 * np.pi) if abs(mean) > 0.5 else 0.0
    return np.asarray(np.rint(positions - phase).clip(-(2**53), 2**53), np.int64)


def _join_on_times(all_series: Sequence[TimedRows]) -> TimedRows:
    """An outer join. Rows of one series with equal times are matched in their order."""
    all_times = (series.times for series in all_series)
    keys = [times + 1j * (np.arange(len(times)) - times.searchsorted(times)) for times in all_times]
    distinct = np.unique(np.concatenate(keys))  # Complex numbers sort by their real part first.
    columns, rows = [], np.zeros(len(distinct), np.int64)
    for series, own_keys in zip(all_series, keys, strict=True):
        positions = np.searchsorted(distinct, own_keys)
        columns.append(np.full((len(distinct), series.samples.shape[1]), np.nan))
        columns[-1][positions] = series.samples
        rows[positions] = np.maximum(rows[positions], series.rows)
    return TimedRows(np.hstack(columns), distinct.real.copy(), rows)


def is_outer_join(samples: Floats) -> bool:
    """Whether the columns take turns, as when a dashboard joins series with different times."""
    is_present = ~np.isnan(samples)
    if samples.shape[1] < 2 or len(samples) < 20 or is_present.any(1).mean() < 0.9:
        return False
    alternation = np.diff(is_present, axis=0).any(1).mean()
    return bool(
        is_present.all(1).mean() < 0.1 and is_present.mean(0).max() < 0.9 and alternation > 0.2
    )
