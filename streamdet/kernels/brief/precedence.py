"""Join the episodes of lasting and of brief targets, so that a stream has one open at a time."""

from streamdet.arrays import Floats, Ints
from streamdet.kernels.episodes.crossings import (
    END,
    HOLD_OFF,
    START,
    append_crossing,
    clear_crossings,
    count_crossings,
    get_crossing,
)
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import Record, define_record, view_records

OPEN_EPISODES = define_record(
    "is_lasting",
    "brief_test_number",  # from 1: the test of the brief episode that was announced, or 0
)

type _Result = tuple[Floats, Floats, Floats]
"""A tracker's crossings, trace and evidence."""


@kernel
def join_episodes(
    threshold: float,
    lasting_weight: float,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    start_indices: Ints,
    lasting: _Result,
    brief: _Result,
    joined: _Result,
) -> None:
    """A lasting episode ends a brief one at once, and suppresses those that start within it."""
    crossings, trace, evidence = joined
    first_brief_test, lasting_position, brief_position = len(lasting[2]), 0, 0
    for k in range(len(evidence)):
        source = lasting[2][k] if k < first_brief_test else brief[2][k - first_brief_test]
        for t in range(len(trace)):
            evidence[k, t] = source[t]
    clear_crossings(crossings)
    for segment in range(len(rows)):
        state = view_records(table[rows[segment]], OPEN_EPISODES)[0]
        for t in range(offsets[segment], offsets[segment + 1]):
            index = start_indices[segment] + t - offsets[segment]
            trace[t] = max(lasting_weight * lasting[1][t], brief[1][t])
            is_inside = state.is_lasting + state.brief_test_number > 0
            while is_crossing_due(lasting[0], lasting_position, segment, index):
                if state.brief_test_number:
                    end = append_crossing(crossings, segment, END, index)
                    end.test, end.reason = state.brief_test_number - 1, HOLD_OFF
                crossing = copy_crossing(lasting[0][lasting_position + 1], crossings)
                crossing.score = trace[t] if crossing.kind == START else crossing.score
                state.is_lasting, state.brief_test_number = crossing.kind != END, 0.0
                lasting_position, is_inside = lasting_position + 1, True
            while is_crossing_due(brief[0], brief_position, segment, index):
                is_start = get_crossing(brief[0], brief_position).kind == START
                if state.brief_test_number or (is_start and not state.is_lasting):
                    crossing = copy_crossing(brief[0][brief_position + 1], crossings)
                    crossing.test += first_brief_test
                    crossing.score = trace[t] if is_start else crossing.score
                    state.brief_test_number = crossing.test + 1 if is_start else 0.0
                    is_inside = True
                brief_position += 1
            if not is_inside:  # a peak within the hold-off of a suppressed episode
                trace[t] = min(trace[t], threshold)


@inline
def is_crossing_due(buffer: Floats, position: int, segment: int, index: int) -> bool:
    if position >= count_crossings(buffer):
        return False
    crossing = get_crossing(buffer, position)
    return bool(crossing.segment == segment and crossing.sample_index <= index)


@inline
def copy_crossing(row: Floats, buffer: Floats) -> Record:
    """Append the crossing that `row` begins with."""
    crossing = append_crossing(buffer, 0, 0, 0)
    for k in range(buffer.shape[1]):
        buffer[count_crossings(buffer), k] = row[k]
    return crossing
