"""Sort rows by time, and drop the rows that are not samples of the time grid."""

import logging
from collections.abc import Iterator
from itertools import chain, pairwise

import numpy as np

from streamdet.arrays import Bools, Floats
from streamdet.errors import StreamdetError
from streamdet.timeseries.sampling.rates import MAX_DECREASING_FRACTION, REGULAR_STEP_TOLERANCE
from streamdet.timeseries.tables import TimedRows, concatenate_rows

log = logging.getLogger(__name__)

_MIN_STEP = 0.75  # In periods. A shorter step has a row that is off the grid.
_GRID_TOLERANCE = 0.02  # In periods.
_MIN_JUMP = 16  # In periods: the error of a timestamp from an unset clock exceeds it.
_MAX_COLLISION_FRACTION = 0.3  # Of the moved rows. With more, the clock was restarted.


class UnsortedRowsError(StreamdetError):
    """Rows are out of order after the earlier ones have been passed on."""


def sort_rows(block: TimedRows, has_dates: bool, source: str | None = None) -> TimedRows:
    """Sort by time, unless the times repeat because the clock was restarted or set back.

    Rows that repeat both time and values, as overlapping exports have, are dropped.
    """
    if not (np.diff(block.times) < 0).any():
        return block
    original, steps = block, np.diff(block.times)
    if (steps > 0).sum() < MAX_DECREASING_FRACTION * (steps < 0).sum():
        block = block.take(slice(None, None, -1))
    times = fill_unknown_times(block.times, 0.0)
    steps = np.diff(times)
    if np.mean(steps < 0) > MAX_DECREASING_FRACTION and (steps < 0).sum() > 2:
        # Without dates, a column in no order may be a signal with a name such as `t`.
        if not has_dates and not _is_regular(np.diff(np.sort(times)), REGULAR_STEP_TOLERANCE):
            return original
        block = block.take(np.argsort(times, kind="stable"))
    elif (steps > 0).any() and steps.min() < -_find_backward_tolerance(times):
        block = _sort_runs(block, times, float(np.median(steps[steps > 0])))
    if source and not np.array_equal(block.rows, original.rows):
        dropped_count = len(original.rows) - len(block.rows)
        detail = f", and {dropped_count} repeated row(s) dropped" if dropped_count else ""
        log.info("%s: the rows are sorted by time%s", source, detail)
    return block


def check_order(
    blocks: Iterator[TimedRows], head: TimedRows, earlier: TimedRows, has_dates: bool
) -> Iterator[TimedRows]:
    """Yield the `blocks` that follow `earlier`, or raise if `sort_rows` would move their rows.

    A step back is judged from the rows around it and from `head`, which a restarted clock repeats.
    """
    tolerance, length = _find_backward_tolerance(head.times), len(head.times)
    empty, earlier = head.take(slice(0)), earlier.take(slice(length, None))
    for block, following in pairwise(chain(blocks, [empty])):
        earlier = earlier.take(slice(-length, None))
        steps = np.diff(block.times, prepend=(earlier if len(earlier.times) else head).times[-1])
        if len(jumps := np.flatnonzero(steps < -tolerance)):
            nearby = concatenate_rows([earlier, block, following])
            for jump in jumps[np.unique(jumps // length, return_index=True)[1]]:
                middle = len(earlier.times) + jump
                around = nearby.take(slice(max(middle - length, 0), middle + length))
                probe = concatenate_rows([head, around])
                if not np.array_equal(sort_rows(probe, has_dates).rows, probe.rows):
                    raise UnsortedRowsError(
                        f"the time goes back at row {block.rows[jump]}, after the rows that "
                        "decided the order; specify --in-memory to sort them all"
                    )
        yield block
        earlier = block if len(block.times) >= length else concatenate_rows([earlier, block])


def _find_backward_tolerance(times: Floats) -> float:
    """Return the largest backward step that the jitter of `times` explains."""
    steps = np.diff(times)
    if not len(positive := steps[steps > 0]):
        return np.inf
    period = float(np.median(positive))
    return max(_MIN_STEP * period, 12 * float(np.median(np.abs(positive - period))) - period)


def _sort_runs(block: TimedRows, times: Floats, period: float) -> TimedRows:
    """Sort rows that are mostly in order."""
    if (is_wrong := _find_wrong_times(times, period)).any():
        block = block._replace(times=np.where(is_wrong, np.nan, block.times))
        times = fill_unknown_times(block.times, period)
    steps, order = np.diff(times, prepend=-np.inf), np.argsort(times, kind="stable")
    sorted_steps, samples = np.diff(times[order]), block.samples[order]
    is_repeat = (sorted_steps == 0) & (np.diff(np.cumsum(steps < 0)[order]) != 0)
    is_repeat &= _compare_neighbors(samples)
    is_close = (sorted_steps < _MIN_STEP * period) & ~is_repeat
    collision_count = is_close.sum() - (np.abs(steps) < _MIN_STEP * period).sum()
    moved_count = ((times < np.maximum.accumulate(times)) & (steps != 0)).sum()
    if collision_count > _MAX_COLLISION_FRACTION * moved_count:
        return block
    return block.take(order[np.append(True, ~is_repeat)])


def _find_wrong_times(times: Floats, period: float) -> Bools:
    """Mark runs that lie outside the other rows' range, and exactly fill a gap between them."""
    steps = np.diff(times)
    jumps = np.flatnonzero(np.abs(steps) > _MIN_JUMP * period)
    before, last = jumps[:-1], jumps[1:]
    length = last + 1 - before
    fills_gap = np.abs((times[last + 1] - times[before]) / period - length) < 0.5 + length / 50
    runs = list(zip(before[fills_gap] + 1, last[fills_gap] + 1, strict=True))
    is_wrong = np.zeros(len(times), bool)
    for start, stop in runs:
        is_wrong[start:stop] = not is_wrong[start - 1]
    if not len(others := times[1:-1][~is_wrong[1:-1]]):
        return np.zeros(len(times), bool)
    low, high = others.min(), others.max()
    for start, stop in runs:  # A block that is merely misplaced is near the others.
        distance = max(low - times[start:stop].max(), times[start:stop].min() - high)
        is_wrong[start:stop] &= distance > (_MIN_JUMP * period if stop - start == 1 else high - low)
    return is_wrong


def fill_unknown_times(times: Floats, period: float) -> Floats:
    """Replace NaN by counting periods from the previous valid time, or back from the first."""
    if (is_valid := np.isfinite(times)).all() or not is_valid.any():
        return times
    positions = np.arange(len(times))
    sources = np.maximum.accumulate(np.where(is_valid, positions, is_valid.argmax()))
    return np.asarray(times[sources] + (positions - sources) * period)


def _is_regular(steps: Floats, tolerance: float) -> bool:
    if not len(steps) or (median := np.median(steps)) <= 0:
        return False
    return bool(np.mean(np.abs(steps / median - 1) < tolerance) > 0.8)


def _compare_neighbors(samples: Floats) -> Bools:
    """(T - 1,): whether each row equals the next, with NaN equal to NaN."""
    first, second = samples[:-1], samples[1:]
    return np.asarray(((first == second) | (np.isnan(first) & np.isnan(second))).all(1))


def find_grid_period(head: TimedRows) -> float | None:
    """Return the period if the rows with values lie on a grid, apart from gaps and exceptions."""
    is_tied = np.diff(head.times) == 0
    if is_tied.any() and _compare_neighbors(head.samples)[is_tied].all():
        head = head.take(np.append(True, ~is_tied))
    steps = np.diff(head.times[np.isfinite(head.times) & ~np.isnan(head.samples).all(1)])
    if len(steps) < 3 or not (period := float(np.median(steps))) > 0:
        return None
    all_steps = np.diff(head.times)
    if 0 < (shortest := np.nanmedian(all_steps)) < _MIN_STEP * period and _is_regular(
        all_steps, 0.1
    ):
        return float(shortest)  # Most rows are empty, and they are on the grid too.
    return period if _is_regular(steps[steps < 1.5 * period], _GRID_TOLERANCE) else None


def mark_extra_rows(block: TimedRows, period: float) -> Bools:
    """Mark a logger's event rows between two samples, and rows that are written twice."""
    is_extra = np.zeros(len(block.times), bool)
    steps = np.diff(block.times)
    if not (steps < _MIN_STEP * period).any():
        return is_extra
    padded = np.concatenate([[np.nan], steps / period, [np.nan]])
    before, after = padded[:-1], padded[1:]
    is_empty = np.isnan(block.samples).all(1)
    # If this drops an empty row of the grid, the gap that it leaves restores the sample.
    is_extra |= is_empty & ((np.abs(before) < _MIN_STEP) | (np.abs(after) < _MIN_STEP))
    is_between = (np.abs(before + after - 1) < _GRID_TOLERANCE) & (np.fmin(before, after) > 0)
    is_between[1:-1] &= ~is_empty[:-2] & ~is_empty[2:]
    # A sample between two event rows looks the same, but is whole periods after an ordinary row.
    anchors = np.maximum.accumulate(np.where(is_between, 0, np.arange(len(is_between))))
    phases = (block.times - block.times[anchors]) / period
    is_between &= np.abs(phases - np.rint(phases)) > _GRID_TOLERANCE / 2
    is_extra[1:] |= (steps == 0) & _compare_neighbors(block.samples)
    return np.asarray(is_extra | is_between)


def drop_extra_rows(blocks: Iterator[TimedRows], period: float, source: str) -> Iterator[TimedRows]:
    """Apply `mark_extra_rows` across blocks. Each block waits for the first row of the next."""
    dropped_count, current = 0, next(blocks)
    context = current.take(slice(0))
    while True:
        following = next(blocks, None)
        after = following.take(slice(1)) if following else current.take(slice(0))
        edges = np.concatenate([context.times, current.times[:1], current.times[-1:], after.times])
        kept, limit = current, _MIN_STEP * period
        if (np.diff(current.times) < limit).any() or (np.diff(edges) < limit).any():
            is_extra = mark_extra_rows(concatenate_rows([context, current, after]), period)
            is_extra = is_extra[len(context.times) :][: len(current.times)]
            dropped_count, kept = dropped_count + int(is_extra.sum()), current.take(~is_extra)
        yield kept
        if following is None:
            break
        context = concatenate_rows([context, current.take(slice(-2, None))]).take(slice(-2, None))
        current = following
    if dropped_count:
        log.info("%s: skipped %d row(s) that repeat or lie between samples", source, dropped_count)
