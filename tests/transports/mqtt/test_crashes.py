"""Random kills of the engine, and malformed input. KILLS=200 selects the long run."""

import itertools
import json
import os
import threading
import time

import msgpack
import numpy as np
import paho.mqtt.client as mqtt
import pytest

from support.examples import NORMAL_AR, TARGET_HMM
from support.processes import make_messages, push_payloads, wait_until

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("KILLS", 4))
STREAM_COUNT, CHUNK_SIZE = 10, 50


def connect_persistent_client(name, port):
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, name, clean_session=False)
    client.reconnect_delay_set(0.1, 0.2)
    client.connect("127.0.0.1", port)
    client.loop_start()
    return client


def index_detections(lines):
    """Return the detections by id, and check that duplicates differ only in arrival time."""
    found = {}
    for event in map(json.loads, lines):
        if event["event"] not in ("silent", "resumed"):
            del event["time"]
            assert found.setdefault(event["id"], event) == event
    return found


@pytest.mark.timeout(100 + 10 * KILLS)
def test_kills_and_broker_restarts_change_no_detection(engines, broker, tmp_path, detector):
    broker.enable_persistence()
    config = (
        f'[[source]]\ntype = "mqtt"\nurl = "{broker.url}"\ntopic = "in/#"\n'
        f'[[sink]]\ntype = "mqtt"\nurl = "{broker.url}"\ntopic = "out"\n'
        '[[sink]]\ntype = "file"\npath = "events"\n[state]\npath = "state"\n'
    )
    engine, received, done = engines.start(config), [], threading.Event()
    sender, reader = (connect_persistent_client(name, broker.port) for name in ("sender", "reader"))
    reader.on_message = lambda _, __, message: received.append(message.payload)
    reader.subscribe("out", qos=1)
    cycle = np.concatenate([(NORMAL_AR, TARGET_HMM)[n % 2].sample(700, seed=n) for n in range(40)])
    expected = []

    def send():
        references = [detector.stream(f"in/{number}") for number in range(STREAM_COUNT)]
        indices = itertools.count(0, CHUNK_SIZE)
        for index in itertools.takewhile(lambda _: not done.wait(0.02), indices):
            for number, reference in enumerate(references):
                chunk = cycle.take(np.arange(CHUNK_SIZE) + index + 1777 * number, mode="wrap")
                payload = json.dumps({"index": index, "samples": chunk.tolist()})
                sender.publish(f"in/{number}", payload, qos=1)
                expected.extend(reference.update(chunk))

    detector = detector.replace()
    detector.name = "pump"
    generator, sending = np.random.default_rng(0), threading.Thread(target=send)
    sending.start()
    try:
        for kill in range(KILLS):
            if kill % 4 != 3:  # Every fourth kill happens during startup.
                engine.wait_for_log("streamdet ready")
            if kill % 8 == 1:
                broker.stop()
                broker.start()
            time.sleep(generator.uniform(0, 1.5))  # The time of the kill is the random input.
            engine.process.kill()
            engine.process.wait()
            assert "Traceback" not in engine.log
            engine = engines.start(config, ready=False)
        engine.wait_for_log("streamdet ready")
        done.set()
        sending.join()
        wait_until(lambda: len(index_detections(received[:])) >= len(expected))
        engine.stop()
    finally:
        done.set()
        for client in sender, reader:
            client.disconnect()
            client.loop_stop()
    written = (tmp_path / "events").read_text().splitlines()
    print(f"{len(expected)} detections; {len(written)} lines, {len(received)} by MQTT")
    fields = "id", "stream", "event", "index", "onset", "score"
    for lines in written, received:
        found = {
            tuple(event[name] for name in fields) for event in index_detections(lines).values()
        }
        assert found == {tuple(getattr(event, name) for name in fields) for event in expected}


def test_100_000_bad_messages_under_a_memory_cap(engines, detector, episode):
    generator = np.random.default_rng(0)
    valid = msgpack.packb({"stream": "x", "index": 3, "samples": [[1.5, 2.5], None]})
    oversized = msgpack.packb({"stream": "x", "samples": bytes(2**21), "dtype": "u1"})

    def make_bad_payload(number):
        kind, offset = number % 5, int(generator.integers(1, len(valid)))
        if number % 500 == 0:
            return oversized
        return [
            generator.bytes(offset),
            valid[:offset],
            b"\x81\xa7samples\xdd\xff\xff\xff\xff",  # a list that claims 4 billion items
            b"\x81\xa1x" + b"\x91" * 3000,
            msgpack.packb({"stream": "x" * 2000, "samples": 1}),
        ][kind]

    memory_limit = ["--data=1000000000"]
    engine, address = engines.start_with_zmq_source(
        f"[limits]\nmessage_bytes = {2**20}\n", limits=memory_limit
    )
    good, numbers = make_messages("a", episode, 7), itertools.count()
    mixed = ([*map(make_bad_payload, itertools.islice(numbers, 200)), message] for message in good)
    push_payloads(address, itertools.chain.from_iterable(mixed))
    events = engine.stop()
    assert [e["index"] for e in events] == [e.index for e in detector.detect(episode)]
    assert "100000 bad messages" in engine.log and len(engine.log.splitlines()) < 30


@pytest.mark.timeout(100 + 10 * KILLS)
def test_kills_during_a_backlog_change_no_detection_without_indexes(
    engines, broker, tmp_path, detector
):
    """A repeated or lost message would shift the index of each later event.

    Under MQTT 3.1.1 Mosquitto has a small window too, so this uses the spool on either broker.
    """
    broker.enable_persistence()
    config = (
        f'[[source]]\ntype = "mqtt"\nurl = "{broker.url}"\ntopic = "backlog"\nversion = "3.1.1"\n'
        '[[sink]]\ntype = "file"\npath = "events"\n[state]\npath = "state"\nevery = 0.1\n'
    )
    engine, kill_count = engines.start(config), KILLS // 2
    samples = np.concatenate(
        [(NORMAL_AR, TARGET_HMM)[n % 2].sample(1000, seed=n) for n in range(9)]
    )
    samples = np.tile(samples, (kill_count,) + (1,) * (samples.ndim - 1))
    payloads = [{"samples": message["samples"]} for message in make_messages("", samples, 10)]
    sending = threading.Thread(target=broker.publish, args=("backlog", payloads))
    expected, output = {(e.event, e.index) for e in detector.detect(samples)}, tmp_path / "events"

    def read_events():
        events = map(json.loads, output.read_text().split("\n")[:-1])
        return {(e["event"], e["index"]) for e in events if e["event"] in ("start", "end")}

    sending.start()
    for kill in range(kill_count):
        wait_until(lambda kill=kill: len(read_events()) > 8 * kill + 2)
        engine.process.kill()
        engine.process.wait()
        engine = engines.start(config)
    sending.join()
    wait_until(lambda: len(read_events()) >= len(expected))
    engine.stop()
    assert read_events() == expected
