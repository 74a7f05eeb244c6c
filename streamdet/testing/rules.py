"""The contract of a rule. Each check takes a detector, and a recording with an episode."""

import re
from collections.abc import Callable

import numpy as np
from numpy.testing import assert_array_equal

from streamdet.arrays import Floats
from streamdet.detection.detector import Detector
from streamdet.detection.events import Event
from streamdet.testing.scenarios import (
    draw_extremes,
    interleave_recordings,
    save_and_load,
    split_chunks,
)


def _append_damaged_copy(recording: Floats) -> Floats:
    """The recording, and then a copy with missing values and an outlier."""
    damaged = recording.copy()
    damaged[:: len(damaged) // 7 + 1], damaged[len(damaged) // 3, -1] = np.nan, np.inf
    damaged[len(damaged) // 2] = 1e12
    return np.concatenate([recording, damaged])


def _select_episodes(events: list[Event]) -> list[Event]:
    return [event for event in events if event.event not in ("degraded", "restored")]


def check_event_order(detector: Detector, recording: Floats) -> None:
    assert detector.detect(recording), "the recording must hold an episode"
    events = detector.stream().update(_append_damaged_copy(recording))
    initials = "".join(event.event[0] for event in _select_episodes(events))
    assert re.fullmatch("(s[lu]*e)*(s[lu]*)?", initials), initials
    assert len({event.id for event in events}) == len(events)
    assert all(0 <= event.onset <= event.index + 1 for event in events)
    assert [event.index for event in events] == sorted(event.index for event in events)


def check_trace_matches_episodes(detector: Detector, recording: Floats) -> None:
    """The trace passes the threshold at each start, and elsewhere only inside an episode."""
    x = _append_damaged_copy(recording)
    trace, is_inside = detector.trace(x), np.zeros(len(x), bool)
    assert trace.shape == (len(x),)
    for event in detector.stream().update(x):
        if event.event == "start":
            assert event.score == trace[event.index] > detector.threshold, event
            is_inside[event.index :] = True
        elif event.event == "end":
            is_inside[event.index + 1 :] = False
    indices = np.flatnonzero((trace > detector.threshold) & ~is_inside)
    assert len(indices) == 0, f"the trace passes the threshold outside an episode, at {indices}"


def check_chunking_invariance(detector: Detector, recording: Floats) -> None:
    x = _append_damaged_copy(recording)
    for size in 1, 7, 300:
        stream, traced_stream, parts = detector.stream(), detector.stream(), split_chunks(x, size)
        events = [event for part in parts for event in stream.update(part)]
        assert events == detector.stream().update(x), f"chunks of {size} give other events"
        trace = [result.trace for part in parts for result in traced_stream.iterate_steps(part)]
        assert_array_equal(np.concatenate(trace), detector.trace(x))


def check_stream_independence(detector: Detector, recording: Floats) -> None:
    recordings = [
        _append_damaged_copy(recording),
        draw_extremes(300, detector.channels, 0),
        recording,
    ]
    batch = interleave_recordings(recordings)
    trace = detector.step(detector.create_tables(3), batch).trace
    assert_array_equal(
        batch.samples, interleave_recordings(recordings).samples, "step changes its input"
    )
    for row, x in enumerate(recordings):
        is_in_row = np.repeat(batch.rows, np.diff(batch.offsets)) == row
        assert_array_equal(trace[is_in_row], detector.trace(x))


def check_gap_gives_no_event(detector: Detector, recording: Floats) -> None:
    start = detector.detect(recording)[0].index
    for length in 0, start // 2, start + 1:
        stream = detector.stream()
        stream.update(recording[:length])
        events = stream.update(np.full((2 * detector.long_gap, detector.channels), np.nan))
        assert all(
            detector.hold_off and event.event == "end" for event in _select_episodes(events)
        ), events


def check_long_gap_invariance(detector: Detector, recording: Floats) -> None:
    """The engine scores no more than `long_gap` samples of a gap."""
    before, after = np.array_split(recording, 2)
    gap = np.full((detector.long_gap, detector.channels), np.nan)
    assert_array_equal(
        detector.trace(np.concatenate([before, gap, after]))[-len(after) :],
        detector.trace(np.concatenate([before, gap, gap, after]))[-len(after) :],
    )


def check_trace_is_finite(detector: Detector, recording: Floats) -> None:
    for seed in range(16):
        x = np.concatenate([recording, draw_extremes(60, detector.channels, seed), recording[:100]])
        assert np.isfinite(detector.trace(x)).all()


def check_file_round_trip(detector: Detector, recording: Floats) -> None:
    assert save_and_load(detector).detect(recording) == detector.detect(recording)


CHECKS: list[Callable[[Detector, Floats], None]] = [
    check_event_order,
    check_trace_matches_episodes,
    check_chunking_invariance,
    check_stream_independence,
    check_gap_gives_no_event,
    check_long_gap_invariance,
    check_trace_is_finite,
    check_file_round_trip,
]
