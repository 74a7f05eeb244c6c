"""The episode tracker's loop. docs/detectors.md gives the reasons for its rules.

The stages run sample by sample in one loop, because an episode's start and end reset the tests.
"""

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.episodes import labels, onset, recovery
from streamdet.kernels.episodes.crossings import (
    END,
    HOLD_OFF,
    LABEL,
    NO_CROSSING,
    NO_TEST,
    RECOVERED,
    START,
    append_crossing,
    clear_crossings,
)
from streamdet.kernels.episodes.evidence import compute_evidence, track_gaps, track_outliers
from streamdet.kernels.episodes.open_set import UNDECIDED, UNKNOWN, reset_open_set_test
from streamdet.kernels.episodes.state import (
    HEADER,
    TEST_STATE,
    EpisodeParameters,
    Signals,
    StreamState,
)
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import view_records
from streamdet.kernels.preprocessing.suspension import is_suspended
from streamdet.kernels.sequential.outliers import OUTLIER_SUMS, clear_windows

_MIN_BLOCK = 4  # samples; fewer are quicker one at a time


@kernel
def track_episodes(
    parameters: EpisodeParameters,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    start_indices: Ints,
    signal_arrays: tuple[Floats, ...],
    crossings: Floats,
) -> None:
    """Advance each stream, and fill signals.evidence, signals.trace and `crossings`.

    `signal_arrays` has the fields of Signals: numba finds the type of a plain tuple faster.
    """
    signals = Signals(*signal_arrays)
    columns, scratch = parameters.columns, np.empty(onset.IDLE_BLOCK_SIZE)
    clear_crossings(crossings)
    for segment in range(len(rows)):
        row, t, end = table[rows[segment]], offsets[segment], offsets[segment + 1]
        header, index_offset = view_records(row, HEADER)[0], start_indices[segment] - t
        state = StreamState(
            header.input,
            header.episode,
            header.outliers,
            header.warm_up,
            view_records(row[columns.tests : columns.outlier_sums], TEST_STATE),
            view_records(row[columns.outlier_sums : columns.outlier_ring], OUTLIER_SUMS),
            row[columns.outlier_ring : columns.warm_up_sums],
            row[columns.warm_up_sums : columns.classifier],
            row[columns.classifier :],
        )
        episode = state.episode
        if state.input.sample_count == 0 and episode.active_test_number == 0:
            _reset_tests(state, start_indices[segment])
        while t < end:
            t, kind = _advance_to_crossing(
                parameters, state, signals, t, end, index_offset, scratch
            )
            index, digest, t = t + index_offset, state.input.digest, t + 1
            if kind == NO_CROSSING:
                continue
            if kind == START:
                _open_episode(parameters, state, signals, t - 1, index)
            test = NO_TEST if episode.label_status == UNKNOWN else int(episode.best_test)
            if (
                kind == END
                and labels.needs_label(parameters, state)
                and labels.has_clear_best_test(state)
            ):
                label = append_crossing(crossings, segment, LABEL, index)
                label.test, label.onset, label.digest = test, episode.onset_index, digest
            crossing = append_crossing(crossings, segment, kind, index)
            crossing.test, crossing.onset, crossing.digest = test, episode.onset_index, digest
            if kind == START:
                crossing.score = signals.trace[t - 1]
                crossing.time_scale = index - episode.onset_index + 1
            elif kind == END:
                crossing.onset, crossing.reason = index, HOLD_OFF
                if not parameters.hold_off:
                    crossing.onset, crossing.reason = episode.recovery_onset_index, RECOVERED
                    crossing.score = recovery.get_recovery_statistic(parameters, state, index)
                episode.active_test_number, episode.label_status = 0, UNDECIDED
                _reset_tests(state, index + 1)
                reset_open_set_test(state.classifier)


@inline
def _advance_to_crossing(
    parameters: EpisodeParameters,
    state: StreamState,
    signals: Signals,
    position: int,
    end: int,
    index_offset: int,
    scratch: Floats,
) -> tuple[int, int]:
    """Take samples up to and including the next crossing. Returns its position and kind."""
    runs, episode, is_single = state.input, state.episode, len(state.tests) == 1
    has_fast_path = parameters.warm_up.length == 0 and not len(signals.statistics)
    has_fast_path &= parameters.is_cumulative[0] if is_single else end - position >= _MIN_BLOCK
    while position < end:
        if has_fast_path and runs.valid_run > parameters.memory and _is_idle(state):
            arguments = parameters, state, signals, position, end, index_offset
            if is_single:
                position = onset.advance_single_cusum(*arguments)
            else:
                position = onset.advance_idle_tests(*arguments, scratch)
            if position == end:
                break
        t, index = np.uint64(position), position + index_offset
        if track_gaps(parameters, state, signals, position):
            _reset_tests(state, index + 1)  # an episode stays open
        is_counted = runs.valid_run > parameters.memory
        if is_counted and not is_single:
            labels.update_relative_fits(parameters, state, signals, t)
        is_counted &= not track_outliers(parameters, state, signals, t)
        compute_evidence(parameters, state, signals, position, is_counted)
        signals.trace[t] = onset.update_onset_tests(parameters, state, signals, t, index)
        if runs.gap_length and is_suspended(signals.samples, position):
            if episode.active_test_number:
                return position, END
            _reset_tests(state, index + 1)
        elif episode.active_test_number:
            is_over = recovery.update_recovery(
                parameters, state, signals, position, index, is_counted
            )
            if episode.recovery_cusum == 0 and is_counted:
                labels.update_best_test(parameters, state)
            if is_over:
                return position, END
            if labels.update_label(parameters, state, signals, position, is_counted):
                return position, LABEL
        elif signals.trace[t] > parameters.threshold:
            if runs.valid_run > 0 and runs.sample_count >= parameters.min_samples:
                return position, START
            signals.trace[t] = parameters.threshold  # the trace passes it only with a start
        position += 1
    return end, NO_CROSSING


@inline
def _is_idle(state: StreamState) -> bool:
    is_disturbed = state.outliers.age
    return not (state.episode.active_test_number or is_disturbed)


@inline
def _open_episode(
    parameters: EpisodeParameters, state: StreamState, signals: Signals, t: int, index: int
) -> None:
    episode, test = state.episode, onset.select_starting_test(parameters, state, signals, t, False)
    episode.best_test = onset.select_starting_test(parameters, state, signals, t, True)
    episode.start_index, episode.onset_index = index, min(state.tests[test].onset_index, index)
    episode.onset_index = max(episode.onset_index - parameters.onset_lags[test], 0.0)
    episode.recovery_onset_index, episode.best_margin = index + 1.0, 0.0
    recovery.set_active_test(state, test)
    clear_windows(state.outliers, state.outlier_ring, len(state.tests))


@inline
def _reset_tests(state: StreamState, index: int) -> None:
    """Begin every sum again at sample `index`."""
    recovery.set_active_test(state, int(state.episode.active_test_number) - 1)
    clear_windows(state.outliers, state.outlier_ring, len(state.tests))
    state.episode.recovery_onset_index = index
    for test in state.tests:
        test.onset_cusum, test.onset_index = 0.0, index
        test.relative_fit *= state.episode.active_test_number > 0
