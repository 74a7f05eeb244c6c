"""GNU Radio and mosquitto_pub produce detections when the guides are followed."""

import json
import shutil
import subprocess

import msgpack
import numpy as np
import pytest
import zmq

import streamdet
from streamdet.transports.payloads.raw import Raw
from support.examples import make_random_ar, summarise_events
from support.guides import Guide
from support.prerequisites import skip_or_fail
from support.processes import find_free_address, open_zmq_socket, wait_until

pytestmark = pytest.mark.slow

SYSTEM_PYTHON = "/usr/bin/python3"
TAGGED_FLOWGRAPH = """
import sys, pmt
from gnuradio import blocks, gr, zeromq
values = [None, True, "text", 5, -2**40, 0.5, 1j, (1, (2.0,)), [1, "a"], {"a": {"b": 1}, "c": 2}]
values = [*map(pmt.to_pmt, values), pmt.from_uint64(3), pmt.cons(pmt.PMT_T, pmt.PMT_F)]
for kind in "u8 s8 u16 s16 u32 s32 u64 s64 f32 f64 c32 c64".split():
    values.append(getattr(pmt, f"init_{kind}vector")(3, [1, 2, 3]))
tags = [gr.python_to_tag([n, pmt.intern("key"), v, pmt.PMT_F]) for n, v in enumerate(values)]
source = blocks.vector_source_c([n - 1j * n for n in range(200)], True, 2, tags)
size = gr.sizeof_gr_complex
graph = gr.top_block()
sink = zeromq.pub_sink(size, 2, sys.argv[1], 100, True, -1, "antenna")
graph.connect(source, blocks.throttle(2 * size, 100_000), sink)
graph.start(500)
sys.stdin.read()
graph.stop()
graph.wait()
"""


@pytest.fixture(scope="module")
def gnuradio():
    probe = "import importlib.util as u; exit(not u.find_spec('gnuradio'))"
    if not shutil.which(SYSTEM_PYTHON) or subprocess.call([SYSTEM_PYTHON, "-c", probe]):
        skip_or_fail("gnuradio is not installed")


@pytest.fixture
def port(broker):
    if not shutil.which("mosquitto_pub"):
        skip_or_fail("mosquitto_pub is not installed")
    broker.enable_persistence()
    return broker.port


def parse_events(output, kind):
    events = [json.loads(line) for line in output.splitlines() if line.startswith('{"id"')]
    return [(event["stream"], event["index"]) for event in events if event["event"] == kind]


def test_a_flowgraph_drives_a_detection(gnuradio, tmp_path):
    guide = Guide("watch-gnu-radio", tmp_path, {"tcp://127.0.0.1:5555": find_free_address()})
    ((stream, index),) = parse_events(guide.run(), "start")
    assert stream == "radio" and 20_000 <= index < 20_100 and "30000 samples" in guide.log


def test_a_real_pub_sink_with_a_key_vectors_and_tags_of_every_type(gnuradio):
    address, raw = find_free_address(), Raw(dtype="complex64", vector=2, tags=True)
    command = [SYSTEM_PYTHON, "-c", TAGGED_FLOWGRAPH, address]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE),
        open_zmq_socket(zmq.SUB, connect=address) as socket,
    ):
        received = [socket.recv_multipart() for _ in range(10)]
    assert any(b"text" in payload for _, payload in received)
    for key, payload in received:
        (message,) = raw.read(key.decode(), payload)
        samples = np.frombuffer(message.values, complex)
        expected = (2 * message.index + np.arange(len(samples))) % 200 * (1 - 1j)
        assert (message.stream, message.width) == ("antenna", 4) and (samples == expected).all()


@pytest.mark.parametrize(
    ("name", "streams", "onset", "expected_log"),
    [
        ("watch-esphome-sensors", ["boiler"], 700, "1 missing samples"),
        ("watch-tasmota-and-zigbee2mqtt", ["dryer", "washer"], 700, "1800 samples"),
        ("watch-telegraf-metrics", ["cpu/cpu-total/web1"], 700, "1 samples lost in gaps"),
        ("join-channels", ["north"], 1500, "10 missing readings"),
    ],
)
def test_mosquitto_pub_drives_a_detection(name, streams, onset, expected_log, port, tmp_path):
    guide = Guide(name, tmp_path, {"1883": port})
    starts = sorted(parse_events(guide.run(), "start"))
    assert [stream for stream, _ in starts] == streams, guide.log
    assert all(onset <= index < onset + 100 for _, index in starts)
    assert expected_log in guide.log and " 0 bad messages" in guide.log


def test_channels_are_joined_from_zeromq_topic_frames(engines):
    engine, address = engines.start_with_zmq_source(
        'topic = "{stream}/{channel}"\nchannels = ["x"]'
    )
    with open_zmq_socket(zmq.PUSH, connect=address) as socket:
        for topic in b"a/x", b"a/other":
            socket.send_multipart([topic, msgpack.packb({"index": 0, "samples": [1, 2, 3]})])
    engine.stop()
    assert "3 samples" in engine.log and "1 ignored readings" in engine.log


def test_a_buffered_channel_survives_a_crash_and_a_silent_one_times_out(broker, engines, tmp_path):
    background, target = make_random_ar(2, 2, seed=1), make_random_ar(2, 2, seed=2)
    detector = streamdet.Detector(background=background, targets={"rough": target}, threshold=20)
    detector.save(tmp_path / "pump.detector")
    samples = np.concatenate([background.sample(100, seed=1), target.sample(100, seed=2)])
    config = f"""
        state = {{path = "state", every = 0.01}}
        http = {{port = 0}}
        [[source]]
        type = "mqtt"
        url = "{broker.url}"
        topic = "pumps/{{stream}}/{{channel}}"
        channels = ["x", "y"]
    """
    x, y = ([{"index": n, "samples": v} for n, v in enumerate(c)] for c in samples.T.tolist())
    first = engines.start(config + "wait = 600")
    broker.publish("pumps/1/x", [{"index": 0, "samples": samples[:, 0].tolist()}])
    wait_until(lambda: first.get_metric("streamdet_messages_total") == 1)
    first.wait_for_checkpoint(lambda: broker.publish("pumps/1/other", [0]))
    first.process.kill()
    first.process.wait()
    broker.publish("pumps/1/y", y)
    second = engines.start(config + "wait = 0.5")
    broker.publish("pumps/2/x", x[:5])
    wait_until(lambda: second.get_metric("streamdet_samples_total") == 205)
    assert summarise_events(second.stop()) == summarise_events(detector.detect(samples)) != []
    assert "5 missing readings" in second.log
