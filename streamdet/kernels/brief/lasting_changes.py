"""Add the scale monitor's lasting episodes to those of the brief rule, which take precedence."""

import math

from streamdet.arrays import Floats, Ints
from streamdet.kernels.brief.precedence import copy_crossing, is_crossing_due
from streamdet.kernels.episodes.crossings import (
    CROSSING,
    END,
    NO_SCORE,
    START,
    clear_crossings,
    get_crossing,
)
from streamdet.kernels.jit.decorators import inline, kernel
from streamdet.kernels.jit.records import define_record, get_width, view_records

SUPERSEDED = 12  # the reason of an end that makes way for a named episode
NO_CHANGE, PENDING, REPORTED = range(3)
CHANGE_STATE = define_record(
    ("start", CROSSING),  # the monitor's
    "status",
    "length",  # the samples for which the change has been pending
    "test_number",  # from 1: the test of the rule's open episode, or 0
)
CHANGE_WIDTH = get_width(CHANGE_STATE)
"""The state is the last columns of a row."""


@kernel
def add_lasting_changes(
    min_length: int,
    first_brief_test: int,
    table: Floats,
    rows: Ints,
    offsets: Ints,
    start_indices: Ints,
    samples: Floats,
    changes: Floats,
    named: Floats,
    trace: Floats,
    output: Floats,
) -> None:
    """Fill the buffer `output` from the rule's crossings, `named`, and the monitor's, `changes`.

    A change starts an episode after `min_length` samples outside any lasting target's episode.
    The next named start ends it, so it hides no target.
    """
    clear_crossings(output)
    change_position = named_position = 0
    for segment in range(len(rows)):
        columns = table[rows[segment]][table.shape[1] - CHANGE_WIDTH :]
        state = view_records(columns, CHANGE_STATE)[0]
        for t in range(offsets[segment], offsets[segment + 1]):
            index = start_indices[segment] + t - offsets[segment]
            while is_crossing_due(changes, change_position, segment, index):
                kind = get_crossing(changes, change_position).kind
                change_position += 1
                if kind == START:
                    for k in range(changes.shape[1]):
                        columns[k] = changes[change_position, k]
                    state.status, state.length, state.start.segment = PENDING, 0.0, 0.0
                elif kind == END:
                    if state.status == REPORTED:
                        copy_crossing(changes[change_position], output)
                    state.status = NO_CHANGE
            while is_crossing_due(named, named_position, segment, index):
                crossing, named_position = get_crossing(named, named_position), named_position + 1
                if state.status == REPORTED:
                    end = copy_crossing(columns, output)
                    end.segment, end.kind, end.sample_index = segment, END, index
                    end.onset, end.score, end.reason = index, NO_SCORE, SUPERSEDED
                    state.status = NO_CHANGE
                copy_crossing(named[named_position], output)
                if crossing.kind == START or crossing.kind == END:
                    state.test_number = (crossing.test + 1) * (crossing.kind == START)
            if state.status == PENDING and _has_value(samples[t]):
                state.length = (state.length + 1) * (not 0 < state.test_number <= first_brief_test)
                if state.length >= min_length and not state.test_number:
                    start = copy_crossing(columns, output)
                    start.segment, start.sample_index = segment, index
                    state.status, trace[t] = REPORTED, start.score


@inline
def _has_value(sample: Floats) -> bool:
    has_value = False
    for value in sample:
        has_value |= math.isfinite(value)
    return has_value
