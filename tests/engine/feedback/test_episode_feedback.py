"""Accepting an episode as normal, and naming it."""

import asyncio
import shutil

import msgpack
import numpy as np
import pytest
from scipy.signal import lfilter

from streamdet.engine.config.schema import DetectorBinding
from streamdet.engine.history import samples as history_samples
from streamdet.engine.history.rings import MIN_LENGTH
from streamdet_tools import learn
from support.commands import run_command
from support.console import run_console
from support.transports import run_async


def simulate_noise(count, seed):
    return lfilter([1], [1, -0.6], np.random.default_rng(seed).normal(size=count))


def simulate_change(kind, seed):
    """1,000 normal samples, 100 changed ones, and 1,500 normal ones."""
    samples = simulate_noise(2600, seed)
    if kind == "load":
        samples[1000:1100] += 25
    elif kind == "fault":
        samples[1000:1100] *= 12
    return samples


async def find_starts(console, stream, kind, seed):
    events = await console.send(stream, simulate_change(kind, seed))
    return [event for event in events if event.event == "start"]


@pytest.fixture(scope="module")
def learned():
    return learn(simulate_noise(10_000, 0), kind="ar")


@pytest.mark.parametrize("is_self_starting", [False, True])
@run_async
async def test_an_accepted_change_raises_no_alarm_even_after_a_restart_but_a_fault_does(
    learned, is_self_starting, tmp_path
):
    learned.save(path := tmp_path / "pump.detector")
    table = {"name": "pump", "rate": 100} if is_self_starting else {"file": str(path)}
    content = path.read_bytes()
    async with run_console(table, tmp_path) as console:
        for stream in "ab":
            await console.send(stream, simulate_noise(4000, 1))
        start, *_ = await find_starts(console, "a", "load", 2)
        decision = await console.decide("accept", episode=start.id)
        assert not await find_starts(console, "a", "load", 3)
        assert await find_starts(console, "b", "load", 3)
    (tmp_path / "state.history.sqlite").unlink()
    async with run_console(table, tmp_path, update_detector=None) as console:
        status = await console.get("status")
        assert (status["sizes"]["streams"], status["sizes"]["warming_up"]) == (2, 0)
        assert not await find_starts(console, "a", "load", 4)
        assert await find_starts(console, "a", "fault", 5)
        await console.send("a", simulate_noise(30_000, 7))
        assert not (await console.get("status"))["sizes"]["alarmed"]
        await console.undo(decision)
        assert len(console.engine.tables) == 1 + is_self_starting
        assert await find_starts(console, "a", "load", 6)
        assert len(await console.export(stream="a")) == 3 * 2600 + 30_000
    assert path.read_bytes() == content


SELF_STARTING = {"name": "pump", "rate": 0.1}


def simulate_readings(seed, *changes, count=3000):
    """White noise. Each change is its first index, its level and its gain, for 100 samples."""
    samples = np.random.default_rng(seed).normal(size=count)
    for first, level, gain in changes:
        samples[first : first + 100] = level + gain * samples[first : first + 100]
    return samples


async def send_readings(console, stream, samples):
    """Return the `start` events. Messages are short, so memory limits the samples before each."""
    chunks = np.split(samples, len(samples) // 50)
    console.source.payloads += [
        msgpack.packb({"stream": stream, "samples": chunk.tolist()}) for chunk in chunks[:-1]
    ]
    count = len(console.sink.events)
    await console.send(stream, chunks[-1])
    return [event for event in console.sink.events[count:] if event.event == "start"]


@pytest.mark.parametrize("level, gain", [(10, 1), (0, 6)])
@pytest.mark.parametrize("seed", range(3))
@run_async
async def test_a_short_accepted_change_raises_no_alarm_on_another_stream(seed, level, gain):
    async with run_console(SELF_STARTING) as console:
        start, *_ = await send_readings(console, "a", simulate_readings(seed, (2000, level, gain)))
        await console.decide("accept", episode=start.id, scope="detector")
        recurrence = simulate_readings(seed + 10, (2000, level, gain))
        assert not await send_readings(console, "b", recurrence)
        assert await send_readings(console, "c", simulate_readings(seed + 10, (2000, -20, 1)))


@pytest.mark.parametrize("is_earlier_accepted", [False, True])
@run_async
async def test_accepting_takes_the_episode_and_not_a_larger_change_before_it(is_earlier_accepted):
    async with run_console(SELF_STARTING) as console:
        if is_earlier_accepted:
            [start] = await send_readings(console, "x", simulate_readings(0, (2000, -40, 1)))
            await console.decide("accept", episode=start.id, scope="detector")
        samples = simulate_readings(1, (1500, -40, 1), (2300, 20, 1))
        *earlier, start = await send_readings(console, "a", samples)
        assert (len(earlier), start.onset) == (not is_earlier_accepted, 2300)
        await console.decide("accept", episode=start.id, scope="detector")
        assert not await send_readings(console, "b", simulate_readings(2, (2000, 20, 1)))
        starts = await send_readings(console, "c", simulate_readings(3, (2000, -40, 1)))
        assert len(starts) == (not is_earlier_accepted)


@pytest.mark.parametrize("level, gain", [(10, 1), (0, 6)])
@run_async
async def test_accepting_works_with_the_shortest_rings(level, gain, monkeypatch):
    monkeypatch.setattr(history_samples, "MAX_LENGTH", MIN_LENGTH)
    async with run_console(SELF_STARTING) as console:
        await send_readings(console, "a", simulate_readings(0, count=2000))
        change = simulate_readings(1, (0, level, gain), count=1000)
        start, *_ = await send_readings(console, "a", change)
        await console.decide("accept", episode=start.id, scope="detector")
        assert not await send_readings(console, "b", simulate_readings(2, (2000, level, gain)))
        assert await send_readings(console, "c", simulate_readings(3, (2000, -20, 1)))


@run_async
async def test_accepting_ends_an_open_episode_and_can_apply_to_every_stream(learned, tmp_path):
    async with run_console(learned, tmp_path) as console:
        await console.send("b", simulate_noise(500, 1))
        await console.send("a", np.append(simulate_noise(1000, 2), simulate_noise(500, 3) + 25))
        [episode] = await console.get("episodes")
        await console.decide("accept", episode=episode["id"], scope="detector")
        events = await console.send("a", simulate_noise(500, 4) + 25)
        assert [(event.event, event.reason) for event in events] == [("end", "accepted")]
        assert not await find_starts(console, "b", "load", 5)
        again = {"action": "accept", "episode": episode["id"]}
        assert "undo it first" in (await console.request("POST", "feedback", json=again)).body
    async with run_console(learned, tmp_path) as console:
        assert not await find_starts(console, "new", "load", 6)
        assert await find_starts(console, "new", "fault", 7)


@run_async
async def test_a_crash_between_a_decision_and_a_checkpoint_loses_neither(learned, tmp_path):
    async with run_console(learned, tmp_path) as console:
        [start] = await find_starts(console, "a", "load", 2)
    shutil.copy(tmp_path / "state", tmp_path / "earlier")
    async with run_console(learned, tmp_path) as console:
        await console.decide("accept", episode=start.id)
    shutil.copy(tmp_path / "earlier", tmp_path / "state")
    async with run_console(learned, tmp_path) as console:
        assert (await console.get("status"))["streams"][0]["index"] == 2600
        assert not await find_starts(console, "a", "load", 3)


@run_async
async def test_a_decision_outlasts_a_reload_and_applies_to_a_retrained_detector(learned):
    async with run_console(learned) as console:
        [start] = await find_starts(console, "a", "load", 2)
        await console.decide("accept", episode=start.id)
        engine = console.engine
        await engine.reload(engine.config)
        assert [x["index"] for x in (await console.get("status"))["streams"]] == [2600]
        assert not await find_starts(console, "a", "load", 3)
        retrained = learned.replace(threshold=1.1 * learned.threshold)
        await engine.reload(engine.config._replace(bindings=[DetectorBinding(retrained)]))
        assert not await find_starts(console, "a", "load", 4)
        assert await find_starts(console, "a", "fault", 5)


@run_async
async def test_an_engine_without_the_tools_says_what_it_needs(learned):
    async with run_console(learned, update_detector=None) as console:
        [start] = await find_starts(console, "a", "load", 2)
        body = {"action": "accept", "episode": start.id}
        response = await console.request("POST", "feedback", json=body)
        assert response.status == 400 and "update_detector=" in response.body
        assert not await console.get("feedback")


@run_async
async def test_the_commands_list_name_export_and_undo(learned, tmp_path):
    async with run_console(learned) as console:

        async def run(line, exit_code=0):
            result = await asyncio.to_thread(run_command, f"{line} --url {console.engine.url}")
            assert result.exit_code == exit_code, result.output
            return result.output

        await find_starts(console, "a\x1b[2J", "fault", 2)
        listing = await run("episodes")
        assert "a\\x1b[2J" in listing and len(listing.splitlines()) == 1
        episode_id = listing.split()[0]
        await run(f"feedback acknowledge {episode_id}")
        assert "[acknowledged]" in await run("episodes")
        decision_id = (await run(f"feedback name {episode_id} rattle")).split()[0]
        events = await console.send("a\x1b[2J", simulate_change("fault", 3))
        assert (events[0].event, events[0].label) == ("start", "rattle")
        assert "as rattle" in await run("feedback list")
        await run(f"feedback undo {decision_id}")
        assert not await run("feedback list")

        await console.send("b", samples := simulate_noise(3000, 4))
        assert "wrote 3,000 samples" in await run(f"export b --last 1h -o {tmp_path}/b.csv")
        assert np.loadtxt(tmp_path / "b.csv", skiprows=1).tolist() == samples.tolist()
        assert "until" in await run("feedback mute b 2h")
        assert "such as 90s" in await run("feedback mute b soon", 2)
        await run("feedback retire b")
        assert "no stream named 'b'" in await run("feedback retire b", 2)
    assert "cannot reach an engine" in await run("episodes", 2)
