"""From payloads to events, without sockets."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamdet import Detector
from streamdet.engine.config.schema import DetectorBinding
from streamdet.engine.counters import EngineCounters
from streamdet.engine.processing.stream_table import StreamTable
from streamdet.errors import BadMessage
from streamdet.transports.payloads import ENCODINGS
from support.examples import (
    NORMAL_AR,
    TARGET_HMM,
    make_random_ar,
    make_random_hfhmm,
    summarise_events,
)
from support.ingestion import ENCODERS, decode_messages, score_messages
from support.processes import make_messages


@pytest.mark.parametrize("format", ENCODINGS)
def test_every_shape_of_scalar_samples(detector, episode, format):
    x = np.round(episode)
    x[[5, 1200]] = np.nan
    values = [None if np.isnan(value) else int(value) for value in x]
    shapes = [values, [x.tolist()], [values], [[[value] for value in values]]]
    if format == "msgpack":
        shapes += [[x.astype(">f4").tobytes()]]
    for shape in shapes:
        sent = [{"stream": "a", "samples": samples, "dtype": ">f4"} for samples in shape]
        assert summarise_events(score_messages(detector, sent, format)[0]) == summarise_events(
            detector.detect(x)
        )


def test_every_shape_of_multichannel_samples():
    target = make_random_hfhmm(3, 1, 2, seed=1)
    detector = Detector(background=make_random_ar(1, 2), targets={"t": target}, threshold=9)
    x = target.sample(200, seed=0)
    x[3] = np.nan
    rows = [None if np.isnan(row[0]) else row for row in x.tolist()]
    for shape, dtype in (
        (rows, None),
        ([rows], None),
        ([x.tobytes()], "<f8"),
        ([x.tobytes()], "c16"),
    ):
        events, _ = score_messages(
            detector, [{"stream": "a", "samples": s, "dtype": dtype} for s in shape]
        )
        assert events and summarise_events(events) == summarise_events(detector.detect(x))
    invalid = [{"stream": "a", "samples": samples} for samples in (1, [1, 2, 3, 4], [[1], [2]])]
    assert score_messages(detector, invalid)[1]["bad messages"] == 3


@given(st.sampled_from(list(ENCODINGS)), st.data())
def test_corrupt_payload_raises_only_bad_message(format, data):
    payload = bytearray(
        ENCODERS[format]({"stream": "a", "index": 3, "samples": [[1.5, np.nan], None]})
    )
    offset = data.draw(st.integers(0, len(payload)))
    payload[offset : offset + data.draw(st.integers(0, 3))] = data.draw(st.binary(max_size=3))
    with suppress(BadMessage):
        assert len(ENCODINGS[format].decode_message(None, bytes(payload)).values) % 8 == 0


def test_many_interleaved_streams_each_get_their_own_events(detector, episode):
    recordings = {f"s{n}": episode[n * 7 :] for n in range(100)}
    queues = [make_messages(name, x, 50 + len(x) % 90) for name, x in recordings.items()]
    order = np.random.default_rng(0).permutation(np.repeat(range(100), [len(q) for q in queues]))
    events, _ = score_messages(detector, [queues[number].pop(0) for number in order])
    for name, x in recordings.items():
        assert [e for e in events if e.stream == name] == detector.stream(name).update(x)


@pytest.mark.parametrize("rule", [{}, {"rule": "window", "window": 1500}])
@pytest.mark.parametrize("length", [3, 1024, 1500, 4000])
def test_a_jump_in_the_index_is_missing_samples_and_an_event(episode, length, rule):
    detector = Detector(background=NORMAL_AR, targets={"r": TARGET_HMM}, threshold=20, **rule)
    sent = make_messages("a", episode[:900]) + make_messages("a", episode[900:], first=900 + length)
    (gap, *events), counts = score_messages(detector, sent)
    assert (gap.event, gap.onset, gap.index) == ("gap", 900, 900 + length)
    assert counts["samples lost in gaps"] == length
    assert events == detector.stream("a").update(np.insert(episode, 900, np.full(length, np.nan)))


def test_huge_index_jump_is_not_padded_in_full(detector, episode):
    events, _ = score_messages(
        detector, make_messages("a", episode[:9]) + make_messages("a", episode, first=2**50)
    )
    assert [e.event for e in events[:3]] == ["gap", "degraded", "restored"]
    assert [e.index - 2**50 for e in events[3:]] == [e.index for e in detector.detect(episode)]


def test_repeats_are_dropped(detector, episode):
    sent = make_messages("a", episode, 100)
    overlap = make_messages("a", episode[1150:1300], first=1150)
    events, counts = score_messages(
        detector, [*sent[:2], sent[0], *sent[2:12], sent[9], *overlap, *sent[13:]]
    )
    assert events == detector.stream("a").update(episode)
    assert counts["repeated or late samples"] == 250


def test_a_restart_ends_the_open_episode_and_gives_new_ids(detector, episode):
    first, second = make_messages("a", episode[:1500]), make_messages("a", episode)
    first[0]["time"], second[0]["time"] = 100, 200
    events, counts = score_messages(detector, first + second)
    assert [e.event for e in events] == ["start", "end"] * 2 and events[1].index == 1499
    assert len({e.id for e in events}) == 4 and counts["restarts"] == 1


@pytest.mark.parametrize("first", [1, 256])
def test_restart_at_a_nonzero_index_is_detected(detector, episode, first):
    before = make_messages("a", NORMAL_AR.sample(25_600, seed=9))
    events, counts = score_messages(detector, before + make_messages("a", episode, first=first))
    assert [e.index - first for e in events] == [e.index for e in detector.detect(episode)]
    assert counts["restarts"] == 1 and not counts["repeated or late samples"]


@pytest.mark.parametrize("stale", [[0], [7], [100, 300], range(150, 400), [0, 399]])
def test_redelivered_messages_are_not_a_restart(detector, episode, stale):
    sent = make_messages("a", episode, 3)
    events, _ = score_messages(detector, [*sent[:400], *(sent[n] for n in stale), *sent[400:]])
    assert events == detector.stream("a").update(episode)


def test_late_first_message_is_not_a_restart(detector, episode):
    first, *rest = make_messages("a", episode)
    events, _ = score_messages(detector, [*rest[:4], first, *rest[4:]])
    assert events == detector.stream("a").update(episode)


def test_restart_inside_a_huge_gap_is_detected(detector, episode):
    sent = [{"stream": "a", "index": index, "samples": 0.0} for index in (0, 10**9)]
    table = StreamTable(DetectorBinding(detector), EngineCounters())
    events = table.process(decode_messages(sent)) + table.flush()
    assert [e.event for e in events] == ["gap", "degraded"]
    messages = decode_messages(make_messages("a", episode, first=5))
    restored, *events = table.process(messages) + table.flush()
    assert restored.event == "restored"
    assert [e.index - 5 for e in events] == [e.index for e in detector.detect(episode)]


def test_event_ids_are_unique_without_indexes(detector, episode):
    sent = [{"stream": "a", "samples": episode.tolist()}]
    assert len({e.id for _ in range(2) for e in score_messages(detector, sent)[0]}) == 4


def test_an_event_has_the_time_of_its_sample(episode):
    detector = Detector(background=NORMAL_AR, targets={"r": TARGET_HMM}, threshold=20, rate=100)
    sent = [
        message | {"time": 50 + message["index"] / 100} for message in make_messages("a", episode)
    ]
    start, _ = score_messages(detector, sent)[0]
    assert start.time == pytest.approx(50 + start.index / 100)


def test_detector_scores_only_matching_streams(detector, episode):
    events, _ = score_messages(
        detector, make_messages("fan", episode) + make_messages("pump/1", episode), streams="pump*"
    )
    assert {event.stream for event in events} == {"pump/1"}
