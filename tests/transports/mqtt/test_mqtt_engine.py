"""An engine with a config file's default state, between MQTT sources and sinks."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager
from unittest.mock import patch

import pytest

from streamdet.engine.checkpoint.orphaned_spools import OrphanedSpools
from streamdet.engine.config_loader import read_config
from streamdet.engine.loop import Engine
from support.examples import NORMAL_AR
from support.in_process import build_event
from support.mqtt import subscribe
from support.processes import make_messages
from support.transports import receive_payloads, reconfigure_broker, run_async, wait_until_async

VERSIONS = pytest.mark.parametrize("version", ["5", "3.1.1"])


@pytest.fixture
def write_config(broker, detector, tmp_path):
    detector.save(tmp_path / "pump.detector")

    def write(version, source_keys="", topic="in/#"):
        keys = f'type = "mqtt"\nurl = "{broker.url}"\nversion = "{version}"\n'
        (path := tmp_path / "engine.toml").write_text(
            f'[[detector]]\nfile = "pump.detector"\n[[sink]]\n{keys}topic = "s/a"\n'
            f'[[source]]\n{keys}topic = "{topic}"\n{source_keys}'
        )
        return read_config(path)

    return write


@asynccontextmanager
async def run_config(config):
    engine = Engine(config, 1)
    running = asyncio.create_task(engine.run())
    try:
        await wait_until_async(lambda: engine.ready.is_set() or running.done())
        yield engine
    finally:
        engine.stop()
        await running


async def receive_events(subscriber, count):
    return [json.loads(payload) for payload in await receive_payloads(subscriber, count)]


@VERSIONS
@run_async
async def test_an_oversized_event_becomes_a_dead_letter(broker, write_config, version):
    reconfigure_broker(broker, "allow_anonymous true\nmax_packet_size 1000\n")
    subscriber, config = await subscribe(broker.url), write_config(version)
    async with run_config(config) as engine:
        engine.dispatcher.publish([build_event("start", stream="x" * 1000), build_event("start")])
        assert (await receive_events(subscriber, 1))[0]["stream"] == "a"
        await wait_until_async(engine.dead_letters.find_faults)
    (path,) = config.state.path.parent.glob("*.dead-letters.jsonl")
    assert json.loads(path.read_text())["event"]["stream"] == "x" * 1000
    subscriber.close()


@run_async
async def test_detections_precede_a_health_event_that_waits_for_the_broker(broker, write_config):
    broker.enable_persistence()
    subscriber = await subscribe(broker.url, identity="subscriber")
    async with run_config(write_config("5")) as engine:
        (outbox,) = engine.dispatcher.outboxes.values()
        broker.stop()
        await wait_until_async(lambda: not outbox.sink.connected)
        engine.dispatcher.publish([build_event("silent")])
        await wait_until_async(lambda: outbox._health_timeout)
        engine.dispatcher.publish([build_event("start"), build_event("end")])
        await wait_until_async(lambda: not outbox._health_timeout)
        broker.start()
        events = await receive_events(subscriber, 3)
    assert [event["event"] for event in events] == ["start", "end", "silent"]
    subscriber.close()


@VERSIONS
@run_async
async def test_a_reload_and_a_restart_score_each_message_once(broker, write_config, version):
    broker.enable_persistence()
    payloads = [
        {"samples": message["samples"]} for message in make_messages("", NORMAL_AR.sample(900), 1)
    ]
    async with run_config(write_config(version)) as first:
        sending = asyncio.create_task(asyncio.to_thread(broker.publish, "in/a", payloads))
        await wait_until_async(lambda: first.counters.counts["samples"])
        await first.reload(write_config(version, "keepalive = 30"))
        await sending
    broker.publish("in/a", payloads)
    async with run_config(write_config(version)) as second:
        await wait_until_async(
            lambda: first.counters.counts["samples"] + second.counters.counts["samples"] >= 1800
        )
    assert first.counters.counts["samples"] + second.counters.counts["samples"] == 1800


@pytest.mark.parametrize("change", [{"topic": "other/#"}, {"source_keys": 'client_id = "new"'}])
@run_async
async def test_an_orphaned_spool_is_scored_once_and_deleted(broker, write_config, tmp_path, change):
    state_keys = '\n[state]\npath = "state/s"\nevery = 1000\n'
    directory, snapshot = tmp_path / "state", tmp_path / "snapshot"
    directory.mkdir()
    old_config = write_config("3.1.1", 'format = "number"' + state_keys)
    async with run_config(old_config) as engine:
        broker.publish("in/a", [0.5] * 40)
        await wait_until_async(lambda: engine.counters.counts["samples"] == 40)
        await engine.checkpointer.checkpoint()
        async with engine.checkpointer.lock:
            await asyncio.to_thread(broker.publish, "in/a", [0.25] * 100)
            (consumer,) = engine.consumers.values()
            session = consumer.source._session
            await wait_until_async(lambda: session.tracker.arrived == 140)
            session.request_spooling()
            await wait_until_async(lambda: session.tracker.covered == 140)
            shutil.copytree(directory, snapshot)  # the files as a kill would leave them
    shutil.copytree(snapshot, directory, dirs_exist_ok=True)
    (spool_path,) = directory.glob("*.spool")
    keys = change | {"source_keys": change.get("source_keys", "") + state_keys}

    async def count_scored_samples():
        async with run_config(write_config("3.1.1", **keys)) as engine:
            assert engine.tables[0].states.streams["in/a"].next_index == 140
        assert engine.counters.counts["sessions lost"] == 1
        return engine.counters.counts["samples"]

    with patch.object(OrphanedSpools, "delete_covered"):  # as if killed before the deletion
        assert await count_scored_samples() == 100
    assert await count_scored_samples() == 0
    assert not list(directory.glob(f"{spool_path.name}*"))


@run_async
async def test_a_reload_deletes_the_spool_of_a_removed_source(write_config):
    async with run_config(config := write_config("5")) as engine:
        (old_path,) = config.state.path.parent.glob(f"{config.state.path.name}.*.spool")
        await engine.reload(write_config("5", topic="other/#"))
    (new_path,) = config.state.path.parent.glob(f"{config.state.path.name}.*.spool")
    assert new_path != old_path and engine.counters.counts["sessions lost"] == 1
