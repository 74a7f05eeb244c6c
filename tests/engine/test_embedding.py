"""The engine and the publisher inside other programs."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
import zmq

from streamdet import Engine, Publisher, StreamdetError
from streamdet.publisher import build_message
from support.examples import summarise_events
from support.guides import Guide
from support.processes import find_free_address, find_free_port, open_zmq_socket, wait_until


def test_events_are_readable_while_the_engine_runs(detector, episode):
    async def run():
        async with Engine(detectors={"pump": detector}) as engine:
            await engine.send("a", episode[:1500])
            start = await anext(engine.events())
            await engine.send("a", episode[1500:])
        with pytest.raises(StreamdetError, match="stopped"):
            await engine.send("a", 1)
        return [start, *[event async for event in engine.events()]], len(asyncio.all_tasks())

    events, task_count = asyncio.run(run())
    assert (
        summarise_events(events) == summarise_events(detector.detect(episode)) and task_count == 1
    )
    assert (events[0].detector, detector.name) == ("pump", "detector")


def test_all_events_are_readable_after_shutdown(detector, episode, monkeypatch):
    monkeypatch.setattr("streamdet.engine.embedding._MAX_UNREAD_EVENTS", 1)

    async def run():
        async with Engine(detectors={"pump": detector}) as engine:
            for chunk in np.array_split(episode, 30):
                await engine.send("a", chunk)
                await asyncio.sleep(0)
        return [event async for event in engine.events()]

    events = asyncio.run(run())
    assert summarise_events(events) == summarise_events(detector.detect(episode))


def test_exceptions_propagate_unchanged(detector):
    async def run(config):
        async with Engine(config, detectors={"pump": detector}):
            raise KeyError

    source = {"type": "zmq", "bind": find_free_address()}
    for _ in range(2):  # the port is released
        with pytest.raises(KeyError):
            asyncio.run(run({"source": [source]}))
    with (
        open_zmq_socket(zmq.PULL, bind=source["bind"]),
        pytest.raises(StreamdetError, match="in use"),
    ):
        asyncio.run(run({"source": [source]}))
    with pytest.raises(StreamdetError, match="`detector`"):
        Engine()
    for arguments in (
        {"config": detector},
        {"detectors": [detector]},
        {"detectors": {"a": "a.file"}},
    ):
        with pytest.raises(StreamdetError, match="`detectors`"):
            Engine(**arguments)


def test_a_publisher_counts_rows_and_waits_for_the_engine():
    address = find_free_address()
    with Publisher(address, "a", channels=2, rate=10) as publisher:
        for samples in [1, 2], [[3, None], [5, 6]], np.array([7 + 8j]):
            publisher.send(samples)
        with open_zmq_socket(zmq.PULL, bind=address) as engine:
            sent = [msgpack.unpackb(engine.recv()) for _ in range(3)]
    assert [(m["stream"], m["index"]) for m in sent] == [("a", 0), ("a", 1), ("a", 3)]
    assert sent[2]["samples"] == [[7, 8]] and sent[1]["time"] < sent[0]["time"] < sent[2]["time"]


def test_a_publisher_reports_unsent_messages():
    publisher = Publisher(find_free_address(), "a", block=False)
    accepted_count = sum(publisher.send([1, 2]) for _ in range(1200))
    assert 1000 <= accepted_count <= 1001
    assert publisher.dropped == 2400 - 2 * accepted_count == publisher.index - 2 * accepted_count
    with pytest.raises(StreamdetError, match=f"did not take {accepted_count} "):
        publisher.close(0.1)


def test_a_publisher_rejects_invalid_messages(monkeypatch):
    monkeypatch.setattr("streamdet.publisher.MAX_PAYLOAD", 500)
    with Publisher(find_free_address(), "a") as publisher:
        for samples, time in (1, 1.8e18), (1, np.nan), (1, "noon"), (np.ones(99), None):
            with pytest.raises(StreamdetError, match=r"in seconds|in parts"):
                publisher.send(samples, time)
    with pytest.raises(StreamdetError, match="`index`"):
        build_message("a", 1, -1, None)


def test_close_unblocks_a_sending_thread(monkeypatch):
    monkeypatch.setattr("streamdet.publisher._MAX_QUEUED_MESSAGES", 1)
    publisher = Publisher(find_free_address(), "a")
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(lambda: [publisher.send(1) for _ in range(9)])
        wait_until(lambda: publisher.index == 2, 9)
        with pytest.raises(StreamdetError, match="did not take"):
            publisher.close(0)
        assert "closed" in str(future.exception(9))


def test_a_publisher_flushes_at_interpreter_exit(broker):
    address = find_free_address()
    script = f"""
import streamdet
for url in "{address}", "{broker.url}/in":
    publisher = streamdet.Publisher(url, "a")
    for number in range(50):
        publisher.send(number)
print(flush=True)
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with broker.client("in") as (_, arrivals):
        process = subprocess.Popen([sys.executable, "-c", script], **pipes)
        process.stdout.readline()
        with open_zmq_socket(zmq.PULL, bind=address) as receiver:
            assert [msgpack.unpackb(receiver.recv())["index"] for _ in range(50)] == list(range(50))
            assert process.communicate(timeout=20)[1] == b""
        assert [arrivals.get(timeout=20)["index"] for _ in range(50)] == list(range(50))


def test_a_publisher_over_mqtt(broker):
    with broker.client("in") as (_, arrivals):
        with Publisher(f"{broker.url}/in", "a") as publisher:
            for number in range(300):
                publisher.send(number)
        assert [arrivals.get(timeout=9)["index"] for _ in range(300)] == list(range(300))


@pytest.mark.slow
def test_the_guides_run(tmp_path):
    assert Guide("use-from-python", tmp_path, {"5555": find_free_port()}).run().count("start") == 2
    changes = {"5555": find_free_port(), "8642": 0, "--kind ar": "--kind ar --order 8"}
    output = Guide("learn-from-episodes", tmp_path, changes).run()
    assert '"label":"hum"' in output and '"label":"atypical"' in output
