"""Acknowledging, muting and retiring."""

import pytest

from streamdet.engine.feedback.muting import Muter
from support.console import run_console
from support.in_process import build_event
from support.release_replay import wait_until
from support.transports import run_async


def list_kinds(events):
    return [event.event for event in events]


@run_async
async def test_an_acknowledgement_outlasts_later_events_and_a_restart(detector, episode, tmp_path):
    async with run_console(detector, tmp_path) as console:
        [start] = await console.send("a", episode[:1500])
        assert (await console.get("status"))["sizes"]["unacknowledged"] == 1
        decision = await console.decide("acknowledge", episode=start.id)
    async with run_console(detector, tmp_path) as console:
        sizes = (await console.get("status"))["sizes"]
        assert (sizes["alarmed"], sizes["unacknowledged"]) == (1, 0)
        await console.send("a", episode[1500:])
        assert (await console.get(f"episodes/{start.id}"))["acknowledged"]
        await console.undo(decision)
        assert not (await console.get(f"episodes/{start.id}"))["acknowledged"]


@run_async
async def test_a_mute_leaves_no_sink_with_half_of_an_episode(detector, episode, tmp_path):
    async with run_console(detector, tmp_path) as console:
        assert list_kinds(await console.send("a", episode[:1500])) == ["start"]
        mute = await console.decide("mute", stream="a", seconds=3600)
        assert list_kinds(await console.send("a", episode[1500:])) == ["end"]
        assert not await console.send("a", episode)
        assert not await console.send("a", episode[:1500]) and not console.sink.host.episodes()
        assert list_kinds(await console.send("b", episode)) == ["start", "end"]
        assert len(await console.get("episodes", stream="a")) == 3
    async with run_console(detector, tmp_path) as console:
        assert (await console.get("status"))["streams"][0]["muted"] and not console.sink.events
        await console.undo(mute)
        await console.send("a", episode[1500:])
        assert list_kinds(console.sink.events) == ["start", "end"]


@run_async
async def test_a_mute_ends_by_itself(detector, episode):
    async with run_console(detector) as console:
        await console.send("a", episode[:10])
        await console.decide("mute", stream="a", seconds=3600)
        assert not await console.send("a", episode[10:1500])
        await console.decide("mute", stream="a", seconds=0.01)
        await wait_until(lambda: console.sink.events)
        assert list_kinds(console.sink.events) == ["start"] and not await console.get("feedback")


@run_async
async def test_a_retired_stream_is_ignored_until_that_is_undone(detector, episode, tmp_path):
    async with run_console(detector, tmp_path) as console:
        await console.send("a", episode[:1500])
        decision = await console.decide("retire", stream="a")
        assert not (await console.get("status"))["streams"]
    assert list_kinds(console.sink.events) == ["start", "end"]
    async with run_console(detector, tmp_path) as console:
        assert not await console.send("a", episode)
        assert len(await console.export(stream="a")) == 1500
        await console.undo(decision)
        assert list_kinds(await console.send("a", episode)) == ["start", "end"]


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({"action": "mute", "stream": "b", "seconds": 1}, 404, "no stream named 'b'"),
        ({"action": "mute", "stream": "a", "seconds": -1}, 400, "seconds"),
        ({"action": "accept", "episode": "abc"}, 404, "no episode"),
        ({"action": "name", "episode": "abc"}, 400, "label"),
        ({"action": "forget"}, 400, "action"),
    ],
)
@run_async
async def test_a_bad_request_gets_its_cause(detector, body, status, cause):
    async with run_console(detector) as console:
        await console.send("a", [0.0])
        response = await console.request("POST", "feedback", json=body)
    assert response.status == status and cause in response.body


def test_a_sink_that_knows_of_a_degradation_learns_of_its_end():
    muter, (first, second) = Muter([]), (build_event("degraded", k) for k in (1, 2))
    restored = build_event("restored", 3)
    assert muter.select_events([first]) == [first]
    muter.muted_streams = {"a"}
    assert muter.select_events([second, restored]) == [restored]
    assert not muter.select_events([first, second, restored])
