"""Decide which of a detector's episodes to report, once their modes are known.

A mode is recognised a window after it begins, which is later than the detector's alarm. So a start
is deferred, and dropped if an accepted mode follows. Time counts the samples that arrive.
"""

from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.kernels.episodes.crossings import (
    ACCEPTED,
    CROSSING,
    END,
    LABEL,
    NO_CHANNEL,
    NO_FEATURE,
    NO_REASON,
    NO_SCORE,
    NO_TEST,
    RECOVERED,
    START,
    STOPPED,
    UPDATE,
    append_crossing,
    clear_crossings,
    count_crossings,
    get_crossing,
)
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import Record, define_record, get_width, view_records
from streamdet.kernels.modes.matching import MODE, STOPPED_MODE, get_verdict, is_suspending

CLOSED, PENDING, OPEN = range(3)
REPORT_STATE = define_record(
    ("crossing", CROSSING),  # the detector's latest, or its start while that is deferred
    *("status", "is_detector_open"),
    "age",  # of a deferred start
    "countdown",  # to the end, while the detector has no episode
    "name_number",  # the number of the mode that names the episode, or zero
    "mode_number",  # of the latest sample
    *("end_reason", "end_onset"),
)
_CROSSING_WIDTH = get_width(CROSSING)
_NAMED_SCORE_RATIO = 1.001  # of the threshold: the score of a start that a named mode gives


class DeferralParameters(NamedTuple):
    modes: Floats
    threshold: float
    decimation: int


@kernel
def report_episodes(
    parameters: DeferralParameters,
    table: Floats,
    verdicts: Floats,
    inputs: tuple[Ints, Ints, int],
    rows: Ints,
    offsets: Ints,
    start_indices: Ints,
    crossings: Floats,
    trace: Floats,
    output: Floats,
) -> None:
    """Fill the buffer `output` from the sorted `crossings`, and make `trace` agree with it."""
    clear_crossings(output)
    cursor = 0
    for segment in range(len(rows)):
        row = table[rows[segment]]
        state = view_records(row, REPORT_STATE)[0]
        for t in range(offsets[segment], offsets[segment + 1]):
            index = start_indices[segment] + t - offsets[segment]
            verdict = get_verdict(verdicts, inputs, segment, index)
            while cursor < count_crossings(crossings):
                crossing = get_crossing(crossings, cursor)
                if crossing.segment != segment or crossing.sample_index != index:
                    break
                cursor += 1
                _take_crossing(row, crossings[cursor], verdict, output)
            if not np.isnan(verdict.deferral):
                _take_verdict(parameters, state, verdict, index)
                if _report_change(parameters, row, verdict, segment, index, output):
                    trace[t] = state.crossing.score
            if state.status != OPEN:
                trace[t] = min(trace[t], parameters.threshold)


@inline
def _take_crossing(row: Floats, fields: Floats, verdict: Record, output: Floats) -> None:
    state, crossing = view_records(row, REPORT_STATE)[0], view_records(fields, CROSSING)[0]
    kind, onset, previous_test = int(crossing.kind), state.crossing.onset, state.crossing.test
    state.is_detector_open = kind != END
    if kind == END:
        state.end_reason, state.end_onset = crossing.reason, crossing.onset
    if state.status == PENDING:
        state.crossing.test = crossing.test
        return
    if state.status == CLOSED and kind != START:
        state.status = OPEN  # it began before the detector had modes
    for k in range(_CROSSING_WIDTH):
        row[k] = fields[k]
    if state.status == CLOSED:
        state.status, state.age, state.name_number, state.countdown = PENDING, 0, 0, 0
        return
    if kind == START:  # it continues the open episode
        state.crossing.onset = onset
    is_new_label = kind == LABEL or (kind == START and crossing.test != previous_test)
    if kind == UPDATE or (is_new_label and not state.name_number):
        # A different change that joins a named one does not get its name.
        state.name_number *= kind != UPDATE or verdict.mode_number > 0
        kind = UPDATE if kind == UPDATE else LABEL
        _append_event(row, kind, int(crossing.segment), int(crossing.sample_index), output)


@inline
def _take_verdict(
    parameters: DeferralParameters, state: Record, verdict: Record, index: int
) -> None:
    is_entering, state.mode_number = state.mode_number != verdict.mode_number, verdict.mode_number
    if not verdict.mode_number:
        return
    mode = view_records(parameters.modes, MODE)[int(verdict.mode_number) - 1]
    window = mode.hop * mode.block_count // parameters.decimation
    if is_suspending(parameters.modes, verdict):
        if state.status == PENDING:
            state.status = CLOSED
        elif state.status == OPEN and (is_entering or state.is_detector_open):
            # A change at the edge of a mode leaves it again, and must stay one episode.
            state.countdown = 2 * (mode.lead_time + mode.settling_time)
            state.end_reason = STOPPED if mode.role == STOPPED_MODE else ACCEPTED
            state.end_onset, state.crossing.score = max(index - window + 1, 0), NO_SCORE
        state.is_detector_open = False
    elif mode.starts_episodes:
        if state.status == CLOSED:
            state.status, state.name_number, crossing = PENDING, 0, state.crossing
            crossing.test, crossing.feature, crossing.channel = NO_TEST, NO_FEATURE, NO_CHANNEL
            crossing.onset, crossing.time_scale = max(index - window + 1, 0), window
            crossing.score = max(parameters.threshold * _NAMED_SCORE_RATIO, 0)
            crossing.severity = crossing.direction = crossing.digest = 0.0
        state.countdown = 2 * parameters.decimation
        if not state.is_detector_open:
            state.end_reason = RECOVERED
            state.end_onset = max(index - (window + mode.settling_time // parameters.decimation), 0)


@inline
def _report_change(
    parameters: DeferralParameters,
    row: Floats,
    verdict: Record,
    segment: int,
    index: int,
    output: Floats,
) -> bool:
    """True for a start."""
    state = view_records(row, REPORT_STATE)[0]
    name_number = verdict.mode_number * (not is_suspending(parameters.modes, verdict))
    if state.status == PENDING:
        state.age += parameters.decimation
        if name_number or state.age > verdict.deferral:
            state.status, state.name_number = OPEN, name_number
            _append_event(row, START, segment, index, output).score = state.crossing.score
            return True
    elif state.status == OPEN:
        if name_number and not state.name_number:
            state.name_number = name_number
            _append_event(row, LABEL, segment, index, output)
        state.countdown = max(state.countdown - parameters.decimation, 0)
        if not (state.is_detector_open or state.countdown):
            end = _append_event(row, END, segment, index, output)
            end.reason, end.onset, state.status = state.end_reason, state.end_onset, CLOSED
            end.score = state.crossing.score if state.crossing.kind == END else NO_SCORE
    return False


@inline
def _append_event(row: Floats, kind: int, segment: int, index: int, output: Floats) -> Record:
    """A named mode's event has a `test` below NO_TEST, by that mode's number."""
    event = append_crossing(output, segment, kind, index)
    for k in range(_CROSSING_WIDTH):
        output[count_crossings(output), k] = row[k]
    event.segment, event.kind, event.sample_index = segment, kind, index
    event.score, event.reason = NO_SCORE, NO_REASON
    name_number = view_records(row, REPORT_STATE)[0].name_number
    if name_number:
        event.test = NO_TEST - name_number
    return event
