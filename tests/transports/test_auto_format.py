"""The `auto` payload format."""

import json
import math
from contextlib import suppress

import msgpack
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamdet.errors import BadMessage
from streamdet.transports.homeassistant.discovery import SensorRegistry
from streamdet.transports.payloads import Message
from streamdet.transports.payloads.auto import Auto
from support.in_process import build_event

TIME = 1_767_225_600.0  # 2026-01-01T00:00:00Z


def read_payload(payload, topic="t", **keys):
    payload = json.dumps(payload) if isinstance(payload, dict) else payload
    items = Auto(**keys).read(topic, payload.encode() if isinstance(payload, str) else payload)
    return {"/".join(filter(None, [x.stream, x.channel])): (x.value, x.time) for x in items}


def test_a_bare_number_is_a_reading_and_other_text_is_not():
    assert read_payload(" -2.5e1\n") == {"t": (-25, None)}
    assert math.isnan(read_payload("nan")["t"][0])
    for text in "", "ON", "Online", "1.2.3", "inf", "1_0", "door is open", b"\xff\xd8\xff":
        assert read_payload(text) == {}


def test_json_gives_its_measurements_and_no_metadata():
    payload = {
        "Time": "2026-01-01T00:00:00",
        "ENERGY": {"TotalStartTime": "2025-01-01T00:00:00", "Power": [3, 4], "Yesterday": 1},
        "UptimeSec": 7,
        "device_id": 3,
        "updated_at": TIME,
        "response_time": "0.25",
        "contact": True,
        "action": None,
        "spectrum": [0] * 64,
    }
    expected = {"t/ENERGY.Power.0": 3, "t/ENERGY.Power.1": 4, "t/response_time": 0.25}
    assert read_payload(payload) == {name: (value, TIME) for name, value in expected.items()}


@pytest.mark.parametrize("scale", [1, 10**3, 10**6, 10**9])
def test_the_unit_of_a_unix_time_is_recognised(scale):
    stamp = int(TIME) * scale
    assert read_payload({"ts": stamp, "x": 1}) == {"t/x": (1, TIME)}
    line = f'cpu,host=a idle=9.5,uptime=4i,note="b" {stamp}'
    assert read_payload(line) == {"cpu/a/idle": (9.5, TIME)}


@pytest.mark.parametrize("stamp", [12_345, "12:00:00", "2026-01-01", None])
def test_a_field_that_is_no_full_timestamp_gives_no_time(stamp):
    assert read_payload({"time": stamp, "x": 1}) == {"t/x": (1, None)}


def test_time_zone_and_ignore_apply():
    payload = {"time": "2026-01-01T01:00:00", "x": 1, "rssi": -60}
    keys = {"time_zone": "Europe/Berlin", "ignore": ("*/rssi",)}
    assert read_payload(payload, **keys) == {"t/x": (1, TIME)}


@pytest.mark.parametrize(
    "topic", ["cmnd/a/Dimmer", "z/lamp/set", "zigbee2mqtt/bridge/x", "n/uptime/state"]
)
def test_commands_and_metadata_topics_are_ignored(topic):
    assert read_payload("5", topic) == {}


@pytest.mark.parametrize(
    "topic", ["adc/channel1", "adc/channel/1", "city/bridge/strain", "id/温度"]
)
def test_similar_topics_of_measurements_are_read(topic):
    assert read_payload("5", topic) == {topic: (5, None)}


def test_our_own_events_and_sensors_are_ignored_on_any_topic():
    event, sensors = build_event("start"), SensorRegistry("root", "prefix", 10)
    messages = sensors.sync_detectors(["d"]) | sensors.apply_event(event)
    messages |= {"a": msgspec.json.encode(event), "b": msgspec.msgpack.encode(event)}
    assert len(messages) > 6
    assert not any(read_payload(payload, topic) for topic, payload in messages.items())


@pytest.mark.parametrize("encode", [msgpack.packb, lambda x: json.dumps(x).encode()])
def test_a_native_message_keeps_its_meaning(encode):
    payload = encode({"stream": "s", "index": 4, "samples": [1.0, 2.0]})
    assert list(Auto().read("t", payload)) == [Message.of("s", [1, 2], index=4)]


@given(st.text('{}[]":, =\n\\aei019.-', max_size=40).map(str.encode) | st.binary(max_size=40))
def test_any_payload_is_read_or_rejected_as_a_bad_message(payload):
    with suppress(BadMessage):
        assert all(isinstance(x, BadMessage) or x.stream for x in Auto().read("t", payload))
