"""`streamdet run`, over real sockets and a real broker."""

import json
import re
import subprocess
import time
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zmq
from click.testing import CliRunner

import streamdet
from streamdet_tools.cli import main
from streamdet_tools.simulation.simulators import simulate
from support.examples import NORMAL_AR, TARGET_HMM, summarise_events
from support.processes import (
    COMMAND,
    Engine,
    find_free_address,
    find_free_port,
    make_messages,
    open_zmq_socket,
    push_payloads,
    wait_until,
)

CONFIGS = Path(__file__).parents[2] / "configs"
STATE = '[state]\npath = "state"\n'


def format_mqtt_table(kind, broker, topic):
    return f'[[{kind}]]\ntype = "mqtt"\nurl = "{broker.url}"\ntopic = "{topic}"\n'


def test_a_bearing_fault_is_found_over_both_transports(
    data, tmp_path, engines, broker, monkeypatch
):
    normal, later = np.array_split(np.load(data / "bearings/Normal_0.npy"), 2)
    fault, unseen = np.array_split(np.load(data / "bearings/IR007_0.npy"), 2)
    before, after = np.array_split(later, 2)
    live = np.concatenate([before, unseen, after])
    for name, samples in {"normal": normal, "fault": fault, "live": live}.items():
        np.save(tmp_path / name, samples)
    monkeypatch.chdir(tmp_path)
    for line in (
        "learn --normal normal.npy --target inner=fault.npy --kind ar --order 8 --rate 12000 "
        "-o pump.detector",
        "detect pump.detector live.npy",
    ):
        result = CliRunner().invoke(main, line.split())
        assert result.exit_code == 0, result.output
    start, end = expected = [json.loads(line) for line in result.stdout.splitlines()]
    assert start["event"] == "start" and 0 <= start["index"] - len(before) <= 100
    assert end["event"] == "end" and end["index"] >= len(before) + len(unseen)

    assert start["row"] == start["index"]
    # An engine's stream has no rows, and a message without a time gets its time of arrival.
    expected = [x | {"row": None, "time": pytest.approx(time.time(), abs=200)} for x in expected]

    engine, address = engines.start_with_zmq_source()
    push_payloads(address, make_messages("live", live))
    assert engine.stop() == expected

    engine = engines.start(format_mqtt_table("source", broker, "sensors/#") + 'format = "msgpack"')
    broker.publish("sensors/1", make_messages("live", live), msgpack.packb)
    engine.read_events(2)
    assert engine.stop() == expected


@pytest.mark.parametrize("name", ["file", "mqtt", "zmq-pull", "zmq-sub"])
def test_each_example_config(name, request, engines, tmp_path, detector, episode):
    source_address, sink_address = find_free_address(), find_free_address()
    port = request.getfixturevalue("broker").port if name == "mqtt" else 0
    broker = f"mqtt://127.0.0.1:{port}"
    feed_arguments, watch_url = {
        "zmq-pull": ([source_address], None),
        "zmq-sub": ([source_address, "--socket", "pub", "--bind"], sink_address),
        "mqtt": ([f"{broker}/sensors/1"], f"{broker}/streamdet/events"),
        "file": ([source_address, "--format", "json", "--rate", "20000"], None),
    }[name]
    text = (CONFIGS / f"{name}.toml").read_text().replace("scroll.detector", "pump.detector")
    for old, new in {"5555": source_address, "5556": sink_address}.items():
        text = text.replace(f"tcp://127.0.0.1:{old}", new)
    engine = engines.start(text.replace("mqtt://127.0.0.1:1883", broker))
    if watch_url:
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        watcher = subprocess.Popen([*COMMAND, "watch", watch_url, "-n", "2"], **pipes)
        request.addfinalizer(watcher.kill)
        assert b"listening" in watcher.stderr.readline()
    np.save(tmp_path / "live.npy", episode)
    subprocess.run(
        [*COMMAND, "feed", tmp_path / "live.npy", *feed_arguments], check=True, timeout=60
    )
    lines = watcher.communicate(timeout=60)[0].splitlines() if watch_url else []
    events = engine.stop()
    if name == "file":
        lines = (tmp_path / "events.jsonl").read_text().splitlines()
    assert summarise_events(events or map(json.loads, lines)) == summarise_events(
        detector.detect(episode)
    )


def test_the_telegraph_example(engines, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, address = (CONFIGS / "telegraph.toml").read_text(), find_free_address()
    for line in re.findall(r"^#   streamdet (.*)", text, re.MULTILINE):
        line = line.replace("--kind kde", "--kind ar --order 8")  # A KDE is slow to train.
        assert CliRunner().invoke(main, line.split()).exit_code == 0
    normal = simulate("telegraph", 6000, memory=20, seed=3)
    live = np.concatenate([normal[:3000], np.load("live.npy"), normal[3000:]])
    engine = engines.start(text.replace("tcp://127.0.0.1:5555", address))
    push_payloads(address, make_messages("wave", live))
    start, end = events = engine.stop()
    assert 3000 <= start["index"] < 3400 and end["index"] >= 5000 and start["label"] == "short"
    detector = streamdet.load("telegraph.detector")
    assert [model.kind for model in detector.models] == ["ar", "ar"]
    assert summarise_events(events) == summarise_events(detector.detect(live))


def test_invalid_messages_are_counted_and_affect_no_stream(engines, detector, episode):
    invalid_messages = [
        b"\xc1",
        b"\x91" * 100_000,
        {"samples": [1]},
        {"stream": "a"},
        {"stream": "a", "samples": ["x"]},
        {"stream": "a", "samples": [True]},
        {"stream": "a", "samples": [[1], [1, 2]]},
        {"stream": "a\nstreamdet ready", "samples": [[1, 2]]},
        {"stream": "a", "samples": b"123", "dtype": "<f4"},
        {"stream": "a", "samples": b"12345678", "dtype": "O"},
        {"stream": "a", "samples": [1], "index": -1},
        {"stream": "a", "samples": [1], "time": float("nan")},
    ]
    engine, address = engines.start_with_zmq_source()
    valid_messages = make_messages("a", episode, 100)
    push_payloads(
        address, [item for message in valid_messages for item in (*invalid_messages, message)]
    )
    assert summarise_events(engine.stop()) == summarise_events(detector.detect(episode))
    assert f"{len(invalid_messages) * len(valid_messages)} bad messages" in engine.log
    assert "`$.samples[0]`" in engine.log and len(engine.log.splitlines()) < 12


@pytest.mark.slow
def test_nothing_is_lost_while_kernels_compile(engines, tmp_path, detector, episode):
    address = find_free_address()
    config = f'[[source]]\ntype = "zmq"\nsocket = "sub"\nbind = "{address}"\n[http]\nport = 0\n'
    engine = engines.start(
        config, ready=False, NUMBA_CACHE_DIR=str(tmp_path / "cold"), NUMBA_OPT="0"
    )
    with open_zmq_socket(zmq.XPUB, connect=address) as publisher:
        publisher.recv()  # the subscription; like PUB, this socket drops messages when full
        for number, sample in enumerate(episode):
            publisher.send_multipart([b"pump-1", msgpack.packb({"samples": sample})])
            if number % 500 == 0:  # stay below the socket's high-water mark
                wait_until(
                    lambda count=number: engine.get_metric("streamdet_messages_total") > count
                )
    assert "streamdet ready" not in engine.log
    engine.wait_for_log("streamdet ready")
    events = engine.stop()
    assert (
        summarise_events(events) == summarise_events(detector.detect(episode))
        and events[0]["stream"] == "pump-1"
    )


def test_a_burst_of_small_mqtt_messages_all_arrive(engines, broker, detector, episode):
    engine = engines.start(format_mqtt_table("source", broker, "#"))
    broker.publish("pump/7", [{"samples": sample} for sample in episode])
    events = engine.read_events(2)
    assert (
        summarise_events(events) == summarise_events(detector.detect(episode))
        and events[0]["stream"] == "pump/7"
    )


def test_the_broker_is_down_at_first_and_restarts_later(engines, broker, episode):
    broker.stop()
    engine = engines.start(format_mqtt_table("source", broker, "#"), ready=False)
    engine.wait_for_log("cannot reach the broker")
    assert "streamdet ready" not in engine.log
    broker.start()
    engine.wait_for_log("streamdet ready")
    broker.stop()
    engine.wait_for_log("the connection broke")
    broker.start()
    wait_until(lambda: broker.publish("a", make_messages("a", episode)) or engine.read_events())
    assert engine.read_events(2)[0]["event"] == "start"


@pytest.mark.parametrize(("socket", "kind"), [("push", zmq.PULL), ("pub", zmq.SUB)])
def test_events_wait_for_a_sink_that_is_down(engines, detector, episode, socket, kind):
    sink_address = find_free_address()
    sinks = '[[sink]]\ntype = "stdout"\n'
    sinks += f'[[sink]]\ntype = "zmq"\nsocket = "{socket}"\nbind = "{sink_address}"'
    engine, address = engines.start_with_zmq_source(sinks)
    push_payloads(address, make_messages("a", episode))
    printed = engine.read_events(2)
    with open_zmq_socket(kind, connect=sink_address) as receiver:
        assert [msgpack.unpackb(receiver.recv()) for _ in printed] == printed


def test_undelivered_events_are_reported_at_shutdown(engines, episode):
    sinks = f'[state]\nenabled = false\n[[sink]]\ntype = "zmq"\nbind = "{find_free_address()}"\n'
    sinks += f'[[sink]]\ntype = "mqtt"\nurl = "mqtt://127.0.0.1:{find_free_port()}"\ntopic = "e"\n'
    engine, address = engines.start_with_zmq_source(sinks)
    push_payloads(address, make_messages("a", episode))
    engine.process.terminate()
    assert engine.process.wait(30) == 2 and "4 events lost" in engine.log
    assert "4 event(s) were lost at the stop" in engine.log


def test_by_default_a_restart_inside_an_episode_loses_nothing(engines, broker, detector, episode):
    engine, sent = (
        engines.start(format_mqtt_table("source", broker, "#")),
        make_messages("a", episode),
    )
    broker.publish("a", sent[:6])
    engine.read_events(1)
    events = engine.stop()
    broker.publish("a", sent[6:])
    engines.started.append(restarted := Engine(engine.config, {}))
    restarted.read_events(1)
    assert summarise_events(events + restarted.stop()) == summarise_events(detector.detect(episode))


def test_a_new_detector_file_does_not_get_the_old_state(engines, tmp_path, episode):
    engine, address = engines.start_with_zmq_source(STATE)
    push_payloads(address, make_messages("a", episode[:1500]))
    engine.stop()
    new = streamdet.Detector(background=NORMAL_AR, targets={"rough": TARGET_HMM}, threshold=30)
    new.save(tmp_path / "pump.detector")
    engine, address = engines.start_with_zmq_source(STATE)
    push_payloads(address, [{"stream": "a", "samples": episode[1500:].tolist()}])
    end, *events = engine.stop()
    assert end["event"] == "end" and summarise_events(events) == summarise_events(
        new.detect(episode[1500:])
    )
