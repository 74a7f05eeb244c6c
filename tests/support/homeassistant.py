"""Reads sensor states from a broker's retained messages, as Home Assistant does."""

import asyncio
import json
import re
import time

import paho.mqtt.client as mqtt

from streamdet import Event
from support.processes import wait_until
from support.transports import make_sink

DISCOVERY = re.compile(r"homeassistant/binary_sensor/[a-zA-Z0-9_-]+/config")


def read_retained(broker):
    payloads, unsubacks = {}, []
    client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
    client.on_message = lambda _, __, m: m.retain and payloads.update({m.topic: m.payload.decode()})
    client.on_unsubscribe = lambda *_: unsubacks.append(None)
    client.connect("127.0.0.1", broker.port)
    client.subscribe("#")
    client.unsubscribe("#")
    wait_until(lambda: client.loop(0.1) or client.loop(0) or unsubacks, 20)
    client.disconnect()
    return payloads


def render_value(entry, payloads):
    payload = payloads.get(entry["topic"])
    if payload is None or "value_template" not in entry:
        return payload
    return json.loads(payload)[re.fullmatch(r"{{ value_json\.(\w+) }}", entry["value_template"])[1]]


def read_sensors(broker):
    """The state of each sensor, as Home Assistant would read it at startup."""
    payloads, sensors = read_retained(broker), {}
    for topic in filter(DISCOVERY.fullmatch, payloads):
        config = json.loads(payloads[topic])
        assert config["value_template"] == "{{ value_json.state }}"
        state = json.loads(payloads.get(config["state_topic"], "{}")).get("state")
        assert config["availability_mode"] == "all"
        is_online = all(render_value(x, payloads) == "online" for x in config["availability"])
        sensors[config["device"]["name"], config["name"]] = state if is_online else "unavailable"
    return sensors


async def wait_for_sensors(broker, expected):
    deadline = time.monotonic() + 20
    while (actual := await asyncio.to_thread(read_sensors, broker)) != expected:
        assert time.monotonic() < deadline, actual


def open_homeassistant_sink(broker, host, **keys):
    sink = make_sink("homeassistant", url=broker.url, **keys)
    sink.open(host)
    return sink


def make_event(kind, stream):
    return Event(id="", detector="pump", stream=stream, event=kind, index=0, onset=0)
