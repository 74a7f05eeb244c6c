"""Find error codes and isolated bursts in recordings, so that training can leave them out.

A signal's own spikes, bursts and duty cycles recur and vary, so neither test matches them.
"""

import logging
from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from streamdet.arrays import Bools, Floats
from streamdet.kernels.preprocessing.validity import (
    MAX_BURST_LENGTH,
    MAX_OUTLIER_LENGTH,
    MAX_SAMPLE,
)

log = logging.getLogger(__name__)

_MIN_CODE_COUNT, _MAX_CODES = 3, 16
_MIN_GAP_STEPS = 20  # quantisation steps between a code and any other value
_RANGE_QUANTILES = 0.05, 0.95
# In that range of the other values, a code's least distance from all of them. A common value may be
# a machine's idle state, so it must be much further away.
_RARE_GAP, _COMMON_GAP, _MAX_RARE_FRACTION = 2, 1000, 0.05
# A burst's peak over that of the whole rest of the recordings, in the values and in their first and
# second differences. A trend moves the values far, but not the differences.
_BURST_RATIOS = 10, 3, 3
_TARGET_RATIO = 1000  # a target may well be one burst
_MIN_REST_LENGTH, _MAX_BURSTS = 128, 3


class Exclusion(msgspec.Struct, frozen=True, omit_defaults=True):
    """Samples of one channel that were left out. `recording` and `index` locate the first."""

    source: str
    channel: int
    recording: int
    index: int
    count: int
    code: float | None = None
    """The error code, or None for a burst."""

    def describe(self) -> str:
        cause = "an isolated burst" if self.code is None else f"the error code {self.code:g}"
        return (
            f"{self.source}: leaving out {self.count:,} sample(s) of {cause}, from index "
            f"{self.index} of recording {self.recording}, channel {self.channel}"
        )


def clean_recordings(
    recordings: list[Floats],
    target: str | None = None,
    labels: Sequence[Sequence[tuple[int, int, str]]] | None = None,
) -> tuple[list[Floats], list[dict[str, Any]]]:
    """The recordings with NaN for error codes and isolated bursts, and each `Exclusion` as a dict.

    Parameters
    ----------
    target : the name of the target that they show, or None for normal running.
    labels : for each recording, (start, end, name) intervals of targets, which are not examined.
    """
    offsets = np.cumsum([0, *(len(x) + 1 for x in recordings)])  # a missing sample follows each
    is_examined = np.ones(offsets[-1], bool)
    for offset, intervals in zip(offsets, labels or (), strict=False):
        for start, end, _ in intervals:
            is_examined[offset + start : offset + end] = False
    cleaned, exclusions = list(recordings), []
    for channel in range(recordings[0].shape[1]):
        column = np.concatenate([part for x in recordings for part in (x[:, channel], [np.nan])])
        column[~(is_examined & np.isfinite(column))] = np.nan
        for code, indices in _find_invalid_samples(column, target is not None):
            numbers = np.searchsorted(offsets, indices, "right") - 1
            for number in np.unique(numbers):
                if cleaned[number] is recordings[number]:
                    cleaned[number] = recordings[number].copy()
                cleaned[number][indices[numbers == number] - offsets[number], channel] = np.nan
            first = int(numbers[0]), int(indices[0] - offsets[numbers[0]])
            exclusions.append(Exclusion(target or "normal", channel, *first, len(indices), code))
            log.warning("%s", exclusions[-1].describe())
    return cleaned, msgspec.to_builtins(exclusions)


def _find_invalid_samples(column: Floats, is_target: bool) -> list[tuple[float | None, Any]]:
    """(code, indices) for each code and (None, indices) for each burst. Overwrites `column`."""
    found: list[tuple[float | None, Any]] = []
    with np.errstate(over="ignore"):
        codes = _find_error_codes(column[~np.isnan(column)])
    for code in codes:
        found.append((code, np.flatnonzero(column == code)))
        column[found[-1][1]] = np.nan
    np.clip(column, -MAX_SAMPLE, MAX_SAMPLE, out=column)
    for _ in range(_MAX_BURSTS):
        if not (is_burst := _find_isolated_burst(column, is_target)).any():
            break
        found.append((None, np.flatnonzero(is_burst)))
        column[is_burst] = np.nan
    return found


def _find_error_codes(values: Floats) -> list[float]:
    """Values that recur exactly, are a minority, and are far from every other value."""
    levels, counts = np.unique(values, return_counts=True)
    if len(levels) < 3:
        return []
    steps = np.diff(levels)
    gaps = np.minimum(np.append(np.inf, steps), np.append(steps, np.inf))
    is_candidate = (counts >= _MIN_CODE_COUNT) & (counts < len(values) / 2)
    candidates = np.flatnonzero(is_candidate & (gaps > _MIN_GAP_STEPS * steps.min()))
    codes = []
    for k in candidates[np.argsort(-gaps[candidates])][:_MAX_CODES]:
        others = values[values != levels[k]]
        low, high = np.quantile(others, _RANGE_QUANTILES, method="nearest")
        is_rare = counts[k] <= max(_MAX_RARE_FRACTION * len(values), MAX_BURST_LENGTH)
        # A channel that mostly rests has no such range, and its other values give the scale.
        spread = high - low or np.ptp(others)
        if gaps[k] > (_RARE_GAP if is_rare else _COMMON_GAP) * spread:
            codes.append(float(levels[k]))
            values = others
    return codes


def _find_isolated_burst(column: Floats, is_target: bool) -> Bools:
    """Mark the samples around the largest peak, if nothing else comes near it in size."""
    is_burst, is_valid = np.zeros(len(column), bool), ~np.isnan(column)
    if is_valid.sum() <= _MIN_REST_LENGTH:
        return is_burst
    for order, min_ratio in enumerate(_BURST_RATIOS):
        deviations = np.diff(column, order) if order else column - np.median(column[is_valid])
        sizes = np.nan_to_num(np.abs(deviations))
        peak, radius = int(sizes.argmax()), MAX_BURST_LENGTH + order
        start, end = max(peak - radius, 0), peak + radius + 1
        rest = max(sizes[:start].max(initial=0), sizes[end:].max(initial=0))
        if rest == 0 or is_valid.sum() - is_valid[start:end].sum() < _MIN_REST_LENGTH:
            continue
        ratios = sizes[start:end] / rest
        large = np.flatnonzero(ratios > (_TARGET_RATIO if is_target else min_ratio))
        # A few large differences are the signal's own heavy tail, or a step in level.
        if len(large) and (order == 0 or np.ptp(large) >= MAX_OUTLIER_LENGTH + order):
            first, last = start + np.flatnonzero(ratios > 1)[[0, -1]]
            is_burst[first : last + order + 1] = True
            break
    return np.asarray(is_burst & is_valid)
