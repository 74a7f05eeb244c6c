"""A stretch of one series, put together from the finest points that remain of each part."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from streamdet.arrays import Bools, Floats
from streamdet.kernels import history as columns
from streamdet.kernels.history import INDEX_BITS, POSITION, STATISTIC, TIME

_GAP_RATIO = 5  # of the usual time between samples: a longer pause breaks a chart's line


class Stretch(NamedTuple):
    """Points in the order of their samples. `values` is (points, channels, 3): min, mean, max."""

    positions: Floats
    times: Floats
    sample_counts: Floats
    statistics: Floats
    values: Floats

    @classmethod
    def from_levels(cls, levels: Mapping[int, Floats], start: float, end: float) -> Stretch:
        """`levels` has level 0, and points in any order. Of duplicates, the last is used."""
        raw = _select_points(levels[0], TIME, start, end)
        values = np.repeat(raw[:, columns.VALUES :, None], 3, 2)
        parts = [(raw[:, POSITION], raw[:, TIME], np.ones(len(raw)), raw[:, STATISTIC], values)]
        firsts = lasts = raw[:, POSITION]  # the disjoint ranges that finer points cover
        for level in sorted(levels.keys() - {0}):
            points = _select_points(levels[level], columns.LAST_TIME, start, end)
            if not len(points):
                continue
            first, last = points[:, POSITION], points[:, columns.LAST_POSITION]
            counts, bounds = points[:, columns.SAMPLE_COUNT], np.concatenate([[-1], lasts])
            covered = np.concatenate([[0], np.cumsum(lasts - firsts + 1)])
            covered_counts = (
                covered[np.searchsorted(lasts, last, "right")]
                - covered[np.searchsorted(lasts, first)]
            )
            # A point whose first samples are there in detail stands for its last ones.
            is_late = bounds[np.searchsorted(firsts, first, "right")] >= first
            times = np.where(is_late, points[:, columns.LAST_TIME], points[:, TIME])
            is_cut = (points[:, TIME] < start) | (points[:, columns.LAST_TIME] > end)
            is_used = (covered_counts < counts) & ~(is_cut & (covered_counts > 0))
            values = points[:, columns.SUMMARY :].reshape(len(points), raw.shape[1] - 3, 3)
            part = np.where(is_late, last, first), times.clip(start, end), counts - covered_counts
            parts.append(tuple(x[is_used] for x in (*part, points[:, STATISTIC], values)))
            firsts, lasts = _unite_ranges(np.append(firsts, first), np.append(lasts, last))
        stretch = cls(*map(np.concatenate, zip(*parts, strict=True)))
        runs = np.unique(stretch.positions // 2**INDEX_BITS, return_index=True, return_inverse=True)
        return stretch.select(np.lexsort((stretch.positions, stretch.times[runs[1]][runs[2]])))

    def select(self, selection: Any) -> Stretch:
        return Stretch(*(column[selection] for column in self))

    @property
    def is_exact(self) -> Bools:
        """Which points are single samples."""
        return np.equal(self.sample_counts, 1)

    def reduce(self, start: float, end: float, column_count: int) -> dict[str, Any]:
        """For a chart: the extremes in each of `column_count` equal times that has a point."""
        _, times, counts, statistics, values = self.select(np.argsort(self.times, kind="stable"))
        if not len(times):
            channels = np.zeros((values.shape[1], 2, 0)).tolist()
            return {"times": [], "breaks": [], "statistic": [], "channels": channels}
        width = (end - start) / column_count
        # Columns begin at multiples of their width, so that a chart does not flicker as it scrolls.
        firsts = np.flatnonzero(np.diff(times // width, prepend=-np.inf))
        steps, spans = np.diff(times), np.maximum(counts[:-1], counts[1:])
        usual_step = np.quantile(steps / spans, 0.75) if len(steps) else 0.0
        follows_gap = np.append(False, steps > _GAP_RATIO * np.maximum(usual_step * spans, width))
        values = np.where(np.isfinite(values), values, np.nan)
        lows = np.fmin.reduceat(values[..., 0], firsts)
        highs = np.fmax.reduceat(values[..., 2], firsts)
        return {
            "times": times[firsts].tolist(),
            "breaks": np.flatnonzero(follows_gap[firsts]).tolist(),
            "statistic": np.fmax.reduceat(statistics, firsts).tolist(),
            "channels": np.stack([lows.T, highs.T], 1).tolist(),
        }


def _select_points(points: Floats, last_time_column: int, start: float, end: float) -> Floats:
    points = points[(points[:, last_time_column] >= start) & (points[:, TIME] <= end)][::-1]
    return points[np.unique(points[:, POSITION], return_index=True)[1]]


def _unite_ranges(firsts: Floats, lasts: Floats) -> tuple[Floats, Floats]:
    """Sorted and disjoint. Adjacent ranges stay apart, so none crosses a coarser point's bounds."""
    if not len(firsts):
        return firsts, lasts
    order = np.argsort(firsts, kind="stable")
    firsts, lasts = firsts[order], np.maximum.accumulate(lasts[order])
    is_first = np.append(True, firsts[1:] > lasts[:-1])
    return firsts[is_first], lasts[np.append(is_first[1:], True)]
