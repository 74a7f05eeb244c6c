"""`streamdet.plugin.Watcher`, which the plugin uses. These tests need no cluster."""

import math

import msgspec
import pytest

import fleet
from fleet import DETECTOR
from streamdet.plugin import StreamdetError, Watcher

read = Watcher.reader("json")


def decode_messages(messages):
    return [read(None, msgspec.json.encode(message))[0][0] for message in messages]


def save_state_in_episode():
    watcher = Watcher(DETECTOR, "a")
    assert [
        event.event for event in watcher.take(decode_messages(fleet.simulate_stream("a", 0)[:50]))
    ] == ["start"]
    return watcher.save()


def test_saving_after_every_message_changes_no_event(messages, expected):
    states, events = {}, []
    for message in decode_messages(messages):
        watcher = Watcher(DETECTOR, message.stream, states.get(message.stream))
        events += watcher.take([message])
        states[message.stream] = watcher.save()
    for stream, state in states.items():
        events += Watcher(DETECTOR, stream, state).stop_waiting()
    assert fleet.sort_by_id(map(msgspec.structs.asdict, events)) == expected


def test_the_reorder_deadline_survives_saving():
    first, _, third = decode_messages(fleet.simulate_stream("a", 0)[:3])
    watcher = Watcher(DETECTOR, "a", wait=5)
    watcher.take([first, third], now=100)
    watcher = Watcher(DETECTOR, "a", watcher.save(), wait=5)
    assert watcher.deadline == 105 and watcher.stop_waiting(104) == []
    assert [event.event for event in watcher.stop_waiting(105)] == ["gap"]
    assert watcher.deadline == math.inf
    assert [(kind, amount) for kind, _, amount in watcher.troubles()] == [
        ("samples lost in gaps", 25)
    ]


def test_another_detectors_state_is_reset_and_its_episode_ends():
    watcher = Watcher(DETECTOR.replace(threshold=30), "a", save_state_in_episode())
    assert [(event.event, event.score) for event in watcher.take([])] == [("end", None)]
    assert [trouble.kind for trouble in watcher.troubles()] == ["states reset"]
    assert watcher.save() is None


def test_invalid_states_and_foreign_messages_are_refused():
    state = save_state_in_episode()
    cases = (
        ("a", b"\x09" + state[1:], "version 9"),
        ("a", state[:-9], "damaged"),
        ("b", state, "'a'"),
    )
    for stream, bad_state, cause in cases:
        with pytest.raises(StreamdetError, match=cause):
            Watcher(DETECTOR, stream, bad_state)
    with pytest.raises(StreamdetError, match="was given 'b'"):
        Watcher(DETECTOR, "a").take(decode_messages(fleet.simulate_stream("b", 0)))


def test_a_reader_takes_a_sources_keys_and_reports_every_empty_payload():
    (message,), troubles = Watcher.reader("raw", dtype="<i2", stream="radio")(None, bytes(6))
    assert (message.stream, len(message.values), troubles) == ("radio", 24, [])
    influx = Watcher.reader("influx")
    assert [influx("t", b"# nothing")[1][0].kind for _ in "ab"] == ["ignored messages"] * 2
