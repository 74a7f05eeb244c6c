"""Turns a stretch of history into a recording for `learn`."""

import csv
import io
from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats
from streamdet.engine.history.records import Series
from streamdet.engine.history.stretches import Stretch
from streamdet.kernels.history import INDEX_BITS

_MAX_GAP_ROWS = 1000  # of missing values that stand for one gap
_BLOCK_ROWS = 1024  # converted at a time, so that scoring does not wait long for the GIL
_FORMULA_PREFIXES = "=", "+", "-", "@", "\t", "\r"


class Export(NamedTuple):
    content: bytes
    sample_count: int
    coarse_count: int
    """How many samples of the stretch remain only as coarse values."""


def fill_gaps(stretch: Stretch) -> Floats:
    """The exact samples with NaN rows where some are missing."""
    exact = stretch.select(stretch.is_exact)
    steps = np.diff(exact.positions, prepend=exact.positions[:1] - 1)
    is_new_run = np.diff(exact.positions // 2**INDEX_BITS, prepend=np.nan) != 0
    steps[1:][is_new_run[1:]] = _MAX_GAP_ROWS + 1
    rows = np.cumsum(np.minimum(steps, _MAX_GAP_ROWS + 1)).astype(int) - 1
    samples = np.full((rows.max(initial=-1) + 1, exact.values.shape[1]), np.nan)
    samples[rows] = exact.values[..., 1]
    return samples


def export_samples(series: Series, stretch: Stretch) -> Export:
    """CSV of the exact samples. It has times if they are the sender's, or follow from the rate."""
    exact = stretch.select(stretch.is_exact)
    names, times, values = get_channel_names(series), exact.times, exact.values[..., 1]
    if not series.has_timestamps:  # the jitter of arrival times would be read as gaps
        values = fill_gaps(exact)
        times = times[:1].sum() + np.arange(len(values)) / (series.rate or 1)
    content = _write_csv(names, times if series.has_timestamps or series.rate else None, values)
    return Export(content, len(exact.times), int(stretch.sample_counts.sum()) - len(exact.times))


def export_summaries(series: Series, stretch: Stretch) -> Export:
    """CSV of every point, exact or coarse: its sample count, and each channel's range and mean."""
    parts = "min", "mean", "max"
    names = ["samples", *(f"{x} {part}" for x in get_channel_names(series) for part in parts)]
    values = np.column_stack([stretch.sample_counts, stretch.values.reshape(-1, len(names) - 1)])
    exact_count = int(stretch.is_exact.sum())
    coarse_count = int(stretch.sample_counts.sum()) - exact_count
    return Export(_write_csv(names, stretch.times, values), exact_count, coarse_count)


def get_channel_names(series: Series) -> list[str]:
    numbered = [f"channel {k}" for k in range(series.channels)]
    return list(series.channel_names) or (["value"] if series.channels == 1 else numbered)


def _write_csv(names: list[str], times: Floats | None, values: Floats) -> bytes:
    writer = csv.writer(file := io.StringIO(), lineterminator="\n")
    # A leading space keeps a spreadsheet from running a name, and `learn` ignores it.
    names = [f" {name}" if name.startswith(_FORMULA_PREFIXES) else name for name in names]
    writer.writerow(names if times is None else ["time", *names])
    for first in range(0, len(values), _BLOCK_ROWS):
        columns = values[first : first + _BLOCK_ROWS].T.tolist()
        if times is not None:
            dates = np.rint(times[first : first + _BLOCK_ROWS] * 1e6).astype("M8[us]")
            columns.insert(0, np.datetime_as_string(dates, timezone="UTC").tolist())
        writer.writerows(zip(*columns, strict=True))
    return file.getvalue().encode()
