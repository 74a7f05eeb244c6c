"""Insert missing samples where a recording's timestamps show that rows were dropped."""

import logging
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Bools, Floats, Ints
from streamdet.timeseries.sampling.rates import MAX_DECREASING_FRACTION
from streamdet.timeseries.tables import TimedRows, concatenate_rows, iter_block_ranges

log = logging.getLogger(__name__)

_CONTEXT = 16  # Rows on each side of a gap that must confirm it.
_FILL_BUDGET = 100_000  # Missing samples that may be inserted, plus one per row read.
_EXACT_FILL_BUDGET = 10_000_000  # The same, where the sample period is known.
_TRUNCATED_LENGTH = 1000  # Samples inserted for a gap that exceeds the budget.
_MAD_TO_STD = 1.48  # For a normal distribution.


class StepStatistics(NamedTuple):
    """Statistics of the steps between the first timestamps."""

    period: float
    median_step: float
    """The median positive step, in periods. It exceeds 1 if timestamps are coarser than samples."""
    max_step: float
    """The longest step that jitter or rounding explains, in periods."""
    unambiguous: bool
    """Whether longer steps can only be gaps."""
    is_exact: bool = False
    """Whether the timestamps lie on a known grid, so that a gap needs no confirmation."""

    @classmethod
    def from_period(cls, period: float) -> StepStatistics:
        return cls(period, 1.0, 1.5, unambiguous=True, is_exact=True)


def estimate_step_statistics(times: Floats) -> StepStatistics | None:
    """Return None if `times` do not increase."""
    steps = np.diff(times)
    steps = steps[np.isfinite(steps)]
    if len(steps) < 3 or not (steps > 0).any() or np.mean(steps < 0) > MAX_DECREASING_FRACTION:
        return None
    steps = steps[steps >= 0]
    median = float(np.median(steps[steps > 0]))
    jitter = _MAD_TO_STD * float(np.median(np.abs(steps[steps > 0] - median)))
    is_long = steps > (max_step := max(1.75 * median, median + 8 * jitter))
    period, unambiguous = float(steps[~is_long].mean()), True
    if jitter > 0.6 * median:  # Arrival times are random.
        unambiguous = False
    elif is_long.sum() >= 3:
        if np.ptp(np.cumsum(steps - steps.mean())) <= 1.05 * median:  # Uniform times, rounded.
            period, max_step = float(steps.mean()), 1.25 * float(steps.max())
        elif jitter > 0.02 * median:  # Rows that are timestamped on arrival may come in bursts.
            unambiguous = bool(np.median(steps[is_long]) * is_long.sum() < steps[~is_long].sum())
        elif abs(np.log10(median) - np.rint(np.log10(median))) < 1e-3:
            # If the step equals the timestamp resolution, a slightly slow clock often steps by two.
            unambiguous = bool(is_long.mean() < 0.02)
    return StepStatistics(period, median / period, max_step / period, unambiguous)


def fill_gaps(
    blocks: Iterator[TimedRows], steps: StepStatistics, source: str, is_held: Bools | None = None
) -> Iterator[TimedRows]:
    """Insert the samples lost in gaps: NaN, or the last value in the channels that are held."""
    budget = _EXACT_FILL_BUDGET if steps.is_exact else _FILL_BUDGET
    gap_count, missing_count, truncated_count = 0, 0, 0
    previous: TimedRows | None = None
    for block, rows, lengths in _find_gaps(blocks, steps):
        if not len(block.times):
            continue
        budget += len(block.times)
        last, previous = previous, block.take(slice(-1, None))
        if not steps.unambiguous or not len(rows):
            gap_count += int((lengths > 2).sum())
            yield block
            continue
        gap_count, missing_count = gap_count + len(rows), missing_count + int(lengths.sum())
        for k, length in enumerate(lengths.tolist()):
            if length > max(budget, _TRUNCATED_LENGTH):
                lengths[k], truncated_count = _TRUNCATED_LENGTH, truncated_count + 1
            else:
                budget -= length
        block = concatenate_rows([last or block.take(slice(1)), block])
        yield from _insert_samples(block, rows + 1, lengths, steps.period, is_held)
    if gap_count and not steps.unambiguous:
        log.warning(
            "%s: the timestamps jump %d time(s) but are too irregular to count missing samples, so "
            "rows are treated as consecutive; specify --gaps missing or --gaps skip",
            *(source, gap_count),
        )
    elif gap_count and (is_held is None or not is_held.all()):
        log.warning(
            "%s: %d timestamp gap(s), %d missing sample(s)", source, gap_count, missing_count
        )
    if truncated_count:
        log.warning(
            "%s: %d long gap(s) truncated to %d samples, so later indices lag the timestamps",
            *(source, truncated_count, _TRUNCATED_LENGTH),
        )


def _find_gaps(
    blocks: Iterator[TimedRows], steps: StepStatistics
) -> Iterator[tuple[TimedRows, Ints, Ints]]:
    """Yield blocks, the indices of their rows that follow a gap, and the gap lengths."""
    pending: TimedRows | None = None  # Rows after a gap that later rows have yet to confirm.
    times = np.zeros(0)
    for block in chain(blocks, [None]):
        if block is not None:
            current = block if pending is None else concatenate_rows([pending, block])
            times = np.concatenate([times, block.times])
        elif pending is not None:
            current = pending
        else:
            return
        start, stop = len(times) - len(current.times), len(times)
        rows = np.flatnonzero(np.diff(times) > steps.max_step * steps.period) + 1
        rows = rows[rows >= start]
        if block is not None and (rows > stop - _CONTEXT).any():
            stop = int(rows[rows > stop - _CONTEXT][0])
        rows, lengths = _confirm_gaps(times, rows[rows < stop], steps)
        yield current.take(slice(stop - start)), rows - start, lengths
        pending = current.take(slice(stop - start, None)) if stop < len(times) else None
        times = times[max(stop - _CONTEXT, 0) :]


@np.errstate(over="ignore", invalid="ignore")
def _confirm_gaps(times: Floats, rows: Ints, steps: StepStatistics) -> tuple[Ints, Ints]:
    """Keep the jumps whose offset persists; after a late or wrong timestamp it does not."""
    neighbors = (rows[:, None] + np.arange(-_CONTEXT, _CONTEXT)).clip(0, len(times) - 1)
    offsets = (times[neighbors] - times[rows - 1, None]) / steps.period - neighbors
    shift = np.fmin.reduce(offsets[:, _CONTEXT:], 1) - np.fmax.reduce(offsets[:, :_CONTEXT], 1)
    lengths = ((times[rows] - times[rows - 1]) / steps.period - steps.median_step).clip(1, 1e13)
    is_gap = shift > lengths - np.minimum(lengths / 2, _CONTEXT / 2 + 2 * steps.median_step)
    # The first or last timestamp alone cannot confirm a long gap.
    is_gap &= (lengths <= _CONTEXT) | ((rows > 1) & (rows < len(times) - 1))
    is_gap |= steps.is_exact
    return rows[is_gap], np.rint(lengths[is_gap]).astype(np.int64)


def _insert_samples(
    block: TimedRows, rows: Ints, lengths: Ints, period: float, is_held: Bools | None
) -> Iterator[TimedRows]:
    """Insert `lengths[k]` samples before row `rows[k]`, and yield blocks of bounded size.

    Row 0 is the previous block's last, and is not yielded.
    """
    strides = np.ones(len(block.times), np.int64)
    strides[rows] += lengths
    indices = np.cumsum(strides) - 2
    for start, stop in iter_block_ranges(int(indices[-1]) + 1, block.samples.shape[1]):
        first, end = np.searchsorted(indices, [start, stop - 1], "right")
        counts = np.diff(indices[first:end], prepend=start, append=stop)
        filled = block.take(sources := np.repeat(np.arange(first - 1, end), counts))
        ages = np.arange(start, stop) - indices[sources]
        filled.times[:] += ages * period
        if is_held is None:
            filled.samples[ages > 0] = np.nan
        else:
            filled.samples[np.ix_(ages > 0, ~is_held)] = np.nan
        yield filled
