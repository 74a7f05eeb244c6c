"""Find the operating states of normal recordings, such as a machine's speeds.

One model of them all would take everything between them for normal. So the models describe the
commonest state, and each other one becomes an accepted mode.
"""

import numpy as np
from scipy.ndimage import binary_closing

from streamdet.arrays import Bools, Floats
from streamdet.detection.modes import Mode
from streamdet.kernels.modes.windows import BLOCK_COUNT
from streamdet_tools.modes.features import compute_quantile, extract_features, measure_spread
from streamdet_tools.modes.fitting import (
    CLEAR_SEPARATION,
    Change,
    fit_mode,
    get_min_margins,
    get_preferred_window,
    measure_distances,
)
from streamdet_tools.training.corpus import find_runs

_MAX_STATES, _MAX_SEEDS, _MAX_VALUES = 4, 32, 2**21
_MIN_VISIT_WINDOWS, _MIN_VISIT = 8, 512  # the second in samples: less is a rhythm or a duty cycle
_MIN_VISIT_COUNT = 2  # one visit may be a fault
_MIN_COVERAGE = 0.7  # of the recordings; the rest are transitions
_STATE_DEVIATIONS = 6.0


def fit_states(recordings: list[Floats], is_waveform: bool) -> list[Mode]:
    """A mode for each state but the commonest. Empty unless all are steady and clearly apart."""
    window, separator = get_preferred_window(is_waveform), np.full_like(recordings[0][:1], np.nan)
    gap = np.repeat(separator, window, 0)
    samples = np.concatenate([x for recording in recordings for x in (recording, gap)])
    samples = samples[: _MAX_VALUES // samples.shape[1]]
    features = extract_features(samples, window)[::BLOCK_COUNT]
    is_valid = np.isfinite(features).any((1, 2))
    states = _find_states(features, is_valid, max(_MIN_VISIT_WINDOWS, _MIN_VISIT // window))
    if len(states) < 2 or sum(x.sum() for x in states) < _MIN_COVERAGE * is_valid.sum():
        return []
    states.sort(key=lambda state: -state.sum())
    usual, modes = [samples[slice(*run)] for run in find_runs(states[0]) * window], []
    for number, state in enumerate(states[1:], 1):
        if len(find_runs(state)) < _MIN_VISIT_COUNT:
            return []
        is_elsewhere = np.any([x for k, x in enumerate(states) if k != number], 0) | ~is_valid
        visits = [run * window for run in find_runs(~is_elsewhere) if state[slice(*run)].any()]
        joined = np.concatenate([x for run in visits for x in (samples[slice(*run)], separator)])
        fit = fit_mode(Change(joined, usual, is_waveform), "accepted", "")
        if not fit or fit.separation < CLEAR_SEPARATION:
            return []
        modes.append(fit.mode)
    return modes


def _find_states(features: Floats, is_valid: Bools, min_length: int) -> list[Bools]:
    """Which windows belong to each state: long runs of those that are near a seed window."""
    if is_valid.sum() < 2 * min_length:
        return []
    noise = compute_quantile(np.abs(np.diff(features, axis=0)), 0.68) / np.sqrt(2)
    radius = _STATE_DEVIATIONS * noise + get_min_margins(measure_spread(features))
    states: list[Bools] = []
    is_free = is_valid.copy()
    while len(states) < _MAX_STATES and len(free := np.flatnonzero(is_free)) >= min_length:
        seeds = free[:: -(-len(free) // _MAX_SEEDS)]
        candidates = (
            is_free & (measure_distances(features, features[k], radius) <= 1) for k in seeds
        )
        state = max(candidates, key=np.sum)
        state = keep_long_runs((state | binary_closing(state)) & is_free, min_length)
        if not state.any():
            break
        states.append(state)
        is_free &= ~state
    return states


def keep_long_runs(mask: Bools, min_length: int) -> Bools:
    kept = np.zeros_like(mask)
    for first, end in find_runs(mask):
        kept[first:end] = end - first >= min_length
    return kept
