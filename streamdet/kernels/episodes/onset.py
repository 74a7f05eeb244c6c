"""Before an episode: each test's CUSUM, and the statistic that decides a start."""

import numpy as np

from streamdet.arrays import Floats
from streamdet.kernels.episodes.evidence import update_digest
from streamdet.kernels.episodes.labels import FIT_DECAY
from streamdet.kernels.episodes.state import EpisodeParameters, Signals, StreamState, clip_fit
from streamdet.kernels.jit.decorators import inline
from streamdet.kernels.jit.records import Record
from streamdet.kernels.preprocessing.validity import is_incomplete
from streamdet.kernels.sequential.cusum import update_cusum
from streamdet.kernels.sequential.outliers import close_windows, update_robust_cusum

IDLE_BLOCK_SIZE = 128  # samples
_QUIET_FRACTION = 1 / 4  # of the threshold: with less evidence after it, an outlier was no change


@inline
def update_onset_tests(
    parameters: EpisodeParameters, state: StreamState, signals: Signals, t: np.uint64, index: int
) -> float:
    """Add a sample's evidence to each test. Returns the highest weighted statistic."""
    threshold, weights, evidence = parameters.threshold, parameters.test_weights, signals.evidence
    highest, has_outliers = -np.inf, state.outliers.age > 0
    for k in range(len(evidence)):
        test, increment = state.tests[k], evidence[k, t]
        previous = test.onset_cusum
        cusum = plain = update_cusum(previous if parameters.is_cumulative[k] else 0.0, increment)
        if has_outliers:
            cusum = update_robust_cusum(state.outlier_sums[k], increment)
            plain = state.outlier_sums[k].plain
            if cusum > 0 or previous + increment > 0:
                evidence[k, t] = cusum - previous
        test.onset_cusum = cusum
        test.onset_index = index + 1.0 if plain == 0 else test.onset_index
        if len(signals.statistics):
            statistic = signals.statistics[k, t] * weights[k]
        else:
            statistic = cusum * weights[k]
            # A burst too small to be an outlier can raise the sum, but not for a whole window.
            if statistic > threshold and index - test.onset_index < parameters.outlier_window:
                statistic = statistic if state.episode.active_test_number else threshold
        highest = max(highest, statistic)
    if has_outliers:
        window, limit = parameters.outlier_window, threshold * _QUIET_FRACTION
        close_windows(state.outliers, state.outlier_sums, weights, window, limit)
    return highest


@inline
def advance_single_cusum(
    parameters: EpisodeParameters,
    state: StreamState,
    signals: Signals,
    position: int,
    end: int,
    index_offset: int,
) -> int:
    """The fast path for one test, in registers. Returns the first position that needs more."""
    test, digest, first = state.tests[0], state.input.digest, position
    cusum, onset_index = test.onset_cusum, test.onset_index
    weight, outlier_threshold = parameters.test_weights[0], parameters.outlier_thresholds[0]
    while position < end:
        t = np.uint64(position)
        increment = signals.increments[0, t]
        updated = update_cusum(cusum, increment)
        is_usual = signals.background_scores[t] >= outlier_threshold
        is_usual &= updated * weight <= parameters.threshold
        if not is_usual or is_incomplete(signals.samples, position):
            break
        cusum, onset_index = updated, position + index_offset + 1.0 if updated == 0 else onset_index
        signals.evidence[0, t], signals.trace[t] = increment, cusum * weight
        digest, position = update_digest(digest, signals, t), position + 1
    test.onset_cusum, test.onset_index, state.input.digest = cusum, onset_index, digest
    state.input.sample_count += position - first
    return position


@inline
def advance_idle_tests(
    parameters: EpisodeParameters,
    state: StreamState,
    signals: Signals,
    position: int,
    end: int,
    index_offset: int,
    best_fits: Floats,
) -> int:
    """The fast path for several tests: each takes a block of samples in turn, in registers.

    Returns the first position that needs more. `best_fits` is scratch for IDLE_BLOCK_SIZE samples.
    """
    while position < end:
        block_end = min(position + IDLE_BLOCK_SIZE, end)
        idle_end = _find_idle_end(parameters, state, signals, position, block_end)
        if idle_end == position:
            break
        first, best = np.uint64(position), best_fits[: idle_end - position]
        for j in range(len(best)):
            t = first + np.uint64(j)
            state.input.digest = update_digest(state.input.digest, signals, t)
            best[j], signals.trace[t] = signals.fits[0, t], -np.inf
        for k in range(1, len(state.tests)):
            for j in range(len(best)):
                best[j] = max(best[j], signals.fits[k, first + np.uint64(j)])
        for k, test in enumerate(state.tests):
            _advance_idle_test(parameters, test, signals, k, position, index_offset, best)
        state.input.sample_count += len(best)
        state.input.is_partial, position = False, idle_end
        if idle_end < block_end:
            break
    return position


@inline
def _find_idle_end(
    parameters: EpisodeParameters, state: StreamState, signals: Signals, first: int, end: int
) -> int:
    """The first position with a missing value, an outlier, or a test above the threshold."""
    for position in range(first, end):
        is_usual = signals.background_scores[position] >= parameters.outlier_thresholds[0]
        if not is_usual or is_incomplete(signals.samples, position):
            end = position
            break
    for k in range(len(state.tests) if end > first else 0):
        cusum, is_cumulative = state.tests[k].onset_cusum, parameters.is_cumulative[k]
        for t in range(np.uint64(first), np.uint64(end)):
            cusum = update_cusum(cusum if is_cumulative else 0.0, signals.increments[k, t])
            if not cusum * parameters.test_weights[k] <= parameters.threshold:
                end = int(np.int64(t))
                break
    return end


@inline
def _advance_idle_test(
    parameters: EpisodeParameters,
    test: Record,
    signals: Signals,
    k: int,
    first: int,
    index_offset: int,
    best_fits: Floats,
) -> None:
    cusum, fit, weight = test.onset_cusum, test.relative_fit, parameters.test_weights[k]
    is_cumulative, onset = parameters.is_cumulative[k], 0  # in the block: after the sum's last zero
    for j in range(len(best_fits)):
        t = np.uint64(first + j)
        fit = FIT_DECAY * fit + clip_fit(parameters, signals.fits[k, t] - best_fits[j])
        increment = signals.evidence[k, t] = signals.increments[k, t]
        cusum = update_cusum(cusum if is_cumulative else 0.0, increment)
        signals.trace[t] = max(signals.trace[t], cusum * weight)
        onset = max(onset, (j + 1) * (cusum == 0))
    test.onset_cusum, test.relative_fit = cusum, fit
    test.onset_index = first + index_offset + onset if onset else test.onset_index


@inline
def select_starting_test(
    parameters: EpisodeParameters, state: StreamState, signals: Signals, t: int, needs_group: bool
) -> int:
    """The test with most evidence. Where clipping ties tests, the recent fit decides."""
    selected, highest = 0, -np.inf
    for k, weight in enumerate(parameters.test_weights):
        merit = state.tests[k].onset_cusum * weight + state.tests[k].relative_fit
        merit = signals.statistics[k, t] * weight if len(signals.statistics) else merit
        if weight > 0 and merit > highest and (parameters.test_groups[k] >= 0 or not needs_group):
            selected, highest = k, merit
    return selected
