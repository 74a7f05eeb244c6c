"""Scoring of events against labels, through `evaluate_events`. Indices count samples from 0.

An alarm is a `start` or an `update`. A sample is in alarm from a `start` up to, and excluding, the
next `end`.
"""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from streamdet_tools import evaluate_events
from streamdet_tools.evaluation.events import compute_alarm_mask as compute_alarm_mask

type Events = Sequence[tuple[str, int]]  # (event, index), in order of index
type Window = tuple[int, int]  # the first and the last index, both included

NAB_FALSE_ALARM_WEIGHT = 0.11


def get_alarm_indices(events: Events, first: float = 0, last: float = math.inf) -> list[int]:
    """Return the indices of the alarms from `first` to `last`, both included."""
    window = math.ceil(first), math.floor(last) + 1 if last < math.inf else last
    if window[0] >= window[1]:
        return []
    return evaluate_events(_convert_events(events), [window]).true_alarms


def _convert_events(events: Iterable[tuple[str, int]]) -> list[dict[str, str | int]]:
    return [{"event": kind, "index": index} for kind, index in events]


def count_rows(in_alarm: NDArray[np.bool_], is_faulty: NDArray[np.bool_]) -> dict[str, int]:
    """Count the normal and the faulty rows, and those of each that are in alarm."""
    scores = evaluate_events(in_alarm, is_faulty)
    normal_count, faulty_count = int((~is_faulty).sum()), int(is_faulty.sum())
    return {
        "normal_rows": normal_count,
        "normal_rows_in_alarm": round((scores.normal_time_in_alarm or 0) * normal_count),
        "faulty_rows": faulty_count,
        "faulty_rows_in_alarm": round((scores.labelled_time_in_alarm or 0) * faulty_count),
    }


def compute_f1(true_positive_count: int, predicted_count: int, actual_count: int) -> float:
    """Return F1, or NaN if there are neither predicted nor actual positives."""
    total = predicted_count + actual_count
    return 2 * true_positive_count / total if total else math.nan


def count_matches(
    alarms: Iterable[int], targets: Iterable[int], min_delay: float, max_delay: float
) -> int:
    """Return the size of the largest one-to-one matching of `alarms` to `targets`.

    A pair needs min_delay <= alarm - target <= max_delay.
    """
    windows = [(x + math.ceil(min_delay), x + math.floor(max_delay) + 1) for x in targets]
    events = _convert_events(("start", index) for index in alarms)
    return evaluate_events(events, windows, one_to_one=True).found_count


def compute_nab_sum(alarms: Sequence[int], windows: Sequence[Window]) -> float:
    """Return one series' raw score under the Numenta Anomaly Benchmark's standard profile.

    A window scores up to 1 for its first alarm, and -1 if it has none. An alarm outside all windows
    costs up to 0.11, and less soon after a window.
    """
    total = 0.0
    for first, last in windows:
        if hits := [index for index in alarms if first <= index <= last]:
            position = -(last - min(hits) + 1) / (last - first + 1)
            total += _compute_nab_sigmoid(position) / _compute_nab_sigmoid(-1)
        else:
            total -= 1
    for index in alarms:
        position = math.inf
        if started := [window for window in windows if window[0] <= index]:
            first, last = max(started)
            if index <= last:
                continue
            position = (index - last) / max(last - first, 1)
        total += NAB_FALSE_ALARM_WEIGHT * _compute_nab_sigmoid(position)
    return total


def normalize_nab_score(nab_sum: float, window_count: int) -> float:
    """Scale a raw score so that no alarm scores 0, and a perfect detector 100."""
    return 50 * (nab_sum + window_count) / window_count if window_count else math.nan


def _compute_nab_sigmoid(position: float) -> float:
    return -1.0 if position > 3 else 2 / (1 + math.exp(5 * position)) - 1
