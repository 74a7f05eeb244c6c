"""The Home Assistant sink, checked through a real broker's retained messages."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from streamdet.transports.homeassistant.sink import HomeAssistantSink
from support.homeassistant import (
    make_event,
    open_homeassistant_sink,
    read_retained,
    read_sensors,
    wait_for_sensors,
)
from support.processes import find_free_port, make_messages, wait_until
from support.transports import TroubleRecorder, run_async

pytestmark = pytest.mark.slow


def test_the_example_config_through_a_crash_of_the_engine(broker, engines, episode):
    def wait_for_state(state):
        expected = {("pump", None): state, ("pump", "sensors/1"): state}
        wait_until(lambda: read_sensors(broker) == expected, 20)

    text = (Path(__file__).parents[3] / "configs/homeassistant.toml").read_text()
    text = text.replace("1883", str(broker.port)) + f"[http]\nport = {find_free_port()}\n"
    engine = engines.start(text)
    wait_until(lambda: read_sensors(broker) == {("pump", None): "OFF"}, 20)
    sent = make_messages("sensors/1", episode)
    checkpoint_count = engine.get_metric("streamdet_checkpoints_total")
    broker.publish("sensors/1", sent[:6])
    wait_for_state("ON")
    wait_until(lambda: engine.get_metric("streamdet_checkpoints_total") > checkpoint_count)
    engines.kill()
    wait_for_state("unavailable")
    engine = engines.start(text)
    wait_for_state("ON")
    broker.publish("sensors/1", sent[6:])
    wait_for_state("OFF")
    engine.stop()
    wait_for_state("unavailable")


@pytest.mark.parametrize("version", [5, "3.1.1"])
@run_async
async def test_sensors_are_republished_after_the_broker_loses_them(broker, version):
    sink = open_homeassistant_sink(
        broker, TroubleRecorder().host(detectors=lambda: ["pump"]), version=version
    )
    for kind, stream in ("start", "a"), ("start", "b"), ("end", "b"), ("gap", "c"):
        await sink.deliver(make_event(kind, stream))
    sensors = {("pump", None): "ON", ("pump", "a"): "ON", ("pump", "b"): "OFF"}
    await wait_for_sensors(broker, sensors)
    assert sink.unconfirmed() == 0
    broker.stop()
    await sink.deliver(make_event("end", "a"))
    assert sink.unconfirmed() == 1
    broker.start()
    await wait_for_sensors(broker, dict.fromkeys(sensors, "OFF"))
    assert await sink.close(5)


@run_async
async def test_open_episodes_override_retained_states(broker):
    def restart_sink(*streams, max_sensors=1):
        episodes = [make_event("start", stream) for stream in streams]
        host = troubles.host(detectors=lambda: ["pump"], episodes=lambda: episodes)
        return open_homeassistant_sink(broker, host, stream_sensors=max_sensors)

    troubles = TroubleRecorder()
    sink = restart_sink("b")  # The broker has no state for b.
    await sink.deliver(make_event("start", "a"))
    await wait_for_sensors(broker, {("pump", None): "ON", ("pump", "b"): "ON"})
    assert await sink.close(5) and troubles == {"episodes without a sensor": 1}
    sink = restart_sink("a")  # from a checkpoint that lacks b's start
    await wait_for_sensors(broker, {("pump", None): "ON", ("pump", "b"): "OFF"})
    await sink.close(5)
    sink = restart_sink(max_sensors=0)
    await wait_for_sensors(broker, {("pump", None): "OFF"})
    assert await sink.close(5) and len(read_retained(broker)) == 4


@run_async
async def test_a_degraded_stream_is_unavailable(broker):
    degraded = [replace(make_event("degraded", stream), reason="missing") for stream in "ab"]
    host = TroubleRecorder().host(detectors=lambda: ["pump"], degradations=lambda: degraded)
    sink = open_homeassistant_sink(broker, host)
    await sink.deliver(make_event("update", "b"))
    await wait_for_sensors(
        broker, {("pump", None): "ON", ("pump", "a"): "unavailable", ("pump", "b"): "unavailable"}
    )
    for kind, stream in ("restored", "a"), ("end", "b"):
        await sink.deliver(make_event(kind, stream))
    await wait_for_sensors(
        broker, {("pump", None): "OFF", ("pump", "a"): "OFF", ("pump", "b"): "unavailable"}
    )
    assert await sink.close(5)


@run_async
async def test_names_are_escaped_and_sensors_are_removed_with_their_detector(broker):
    names, detectors = ["a/b", "a_b", "a+b", "#", "{{ 1 }}", "\0", "é" * 1024, "~"], ["pump"]
    sink = open_homeassistant_sink(broker, TroubleRecorder().host(detectors=lambda: detectors))
    for name in names:
        await sink.deliver(make_event("start", name))
    await wait_for_sensors(broker, {("pump", name): "ON" for name in [None, *names]})
    detectors[:] = ["fan"]
    await wait_for_sensors(broker, {("fan", None): "OFF"})
    await sink.close(5)
    sink = open_homeassistant_sink(broker, TroubleRecorder().host(detectors=lambda: ["mill"]))
    await wait_for_sensors(broker, {("mill", None): "OFF"})
    assert await sink.close(5) and len(read_retained(broker)) == 4


@run_async
async def test_sensors_are_found_without_wildcards(broker, monkeypatch):
    """The wildcard is made to match nothing, as on RabbitMQ, where rabbitmq_suite.py tests it."""
    fetch = HomeAssistantSink._fetch_retained
    monkeypatch.setattr(
        HomeAssistantSink,
        "_fetch_retained",
        lambda sink, filters, count: fetch(sink, [x.replace("#", "~/#") for x in filters], count),
    )
    names = [None, *map(str, range(15))]  # The index ends with a page.
    sink = open_homeassistant_sink(
        broker, TroubleRecorder().host(detectors=lambda: ["fan", "pump"])
    )
    for name in names[1:]:
        await sink.deliver(make_event("start", name))
    assert await sink.close(20)
    for _ in range(2):
        sink = open_homeassistant_sink(broker, TroubleRecorder().host(detectors=lambda: ["pump"]))
        await wait_for_sensors(broker, {("pump", name): "OFF" for name in names})
        assert await sink.close(20) and len(read_retained(broker)) == 1 + 3 * len(names)
    sink = open_homeassistant_sink(
        broker, TroubleRecorder().host(detectors=lambda: ["pump"]), stream_sensors=0
    )
    await wait_for_sensors(broker, {("pump", None): "OFF"})
    assert await sink.close(20) and len(read_retained(broker)) == 4
