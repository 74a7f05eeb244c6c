"""MQTT sources and sinks against brokers that limit, refuse or ignore requests."""

import asyncio
import signal
import subprocess
from pathlib import Path

import pytest

from streamdet import Publisher
from streamdet.errors import StreamdetError
from support.homeassistant import make_event, open_homeassistant_sink, wait_for_sensors
from support.mqtt import publish, subscribe
from support.processes import make_messages, wait_until
from support.tcp_proxy import run_proxy
from support.transports import (
    TroubleRecorder,
    make_payloads,
    make_sink,
    make_source,
    receive_payloads,
    reconfigure_broker,
    run_async,
    wait_until_async,
)


def open_sink(url, **keys):
    sink, troubles, refused = make_sink("mqtt", url=url, topic="s/a", **keys), TroubleRecorder(), []
    sink.open(troubles.host(report_refusal=lambda payload, _: refused.append(payload)))
    return sink, troubles, refused


@pytest.fixture
def size_limit(broker):
    reconfigure_broker(broker, "allow_anonymous true\nmax_packet_size 1000\n")
    return 1000


@pytest.mark.parametrize("version", [5, "3.1.1"])
@run_async
async def test_an_oversized_event_is_refused_and_the_rest_follow(broker, size_limit, version):
    source, (sink, _, refused) = await subscribe(broker.url), open_sink(broker.url, version=version)
    oversized = [b"x" * (size_limit + extra) for extra in (5, 9, 0)]
    accepted = [b"y" * (size_limit - 15), b"last"]
    await sink.send(oversized[0])
    await wait_until_async(lambda: refused)
    for payload in oversized[1], accepted[0], oversized[2], accepted[1]:
        await sink.send(payload)
    await wait_until_async(lambda: sink.connected and not sink.unconfirmed())
    assert await sink.close(20) and refused == oversized
    payloads = []
    while accepted[-1] not in payloads:
        payloads += await receive_payloads(source, 1)
    assert list(dict.fromkeys(payloads)) == accepted  # An unanswered one is sent again.
    source.close()


@run_async
async def test_a_size_limit_that_the_broker_does_not_announce(broker):
    reconfigure_broker(broker, "allow_anonymous true\nmessage_size_limit 100\n")
    source, (sink, troubles, refused) = await subscribe(broker.url), open_sink(broker.url)
    for payload in b"first", bytes(101), b"last":
        await sink.send(payload)
    assert await sink.close(5) and refused == [bytes(101)] and not troubles
    assert await receive_payloads(source, 2) == [b"first", b"last"]
    source.close()


def test_a_publisher_raises_for_a_refused_message(broker, size_limit):
    publisher = Publisher(f"{broker.url}/s", "pump")
    publisher.send(range(size_limit))
    publisher.send(1)
    with pytest.raises(StreamdetError, match="did not take 1 message"):
        publisher.close()


def test_unauthorised_events_are_held_and_fail_health(broker, engines, episode, tmp_path):
    (acl_file := tmp_path / "acl").write_text("topic readwrite in\ntopic read out\n")
    reconfigure_broker(broker, f"allow_anonymous true\nacl_file {acl_file}\n")
    engine = engines.start(
        f'[[source]]\ntype = "mqtt"\nurl = "{broker.url}"\ntopic = "in"\n'
        f'[[sink]]\ntype = "mqtt"\nurl = "{broker.url}"\ntopic = "out"\n[http]\nport = 0\n'
    )
    with broker.client("out") as (_, received):
        broker.publish("in", make_messages("a", episode))
        engine.wait_for_log("not authorized")
        assert engine.get("/health")[0] == 503
        acl_file.write_text("topic readwrite #\n")
        broker.process.send_signal(signal.SIGHUP)
        assert [received.get(timeout=20)["event"] for _ in range(2)] == ["start", "end"]
    wait_until(lambda: engine.get("/health")[0] == 200)
    engine.stop()
    assert "events lost (" not in engine.log


@run_async
async def test_a_disconnect_on_every_publish_loses_nothing(broker):
    """Under MQTT 3.1.1, this is how some brokers say that the client is not authorised."""
    source = await subscribe(broker.url)
    with run_proxy(broker.port) as proxy:
        proxy.disconnect_trigger = b"payload"
        sink, troubles, refused = open_sink(proxy.url, version="3.1.1")
        await sink.send(b"payload")
        await wait_until_async(lambda: proxy.connection_count >= 4)
        assert not sink.connected and sink.unconfirmed() == 1
        proxy.disconnect_trigger = None
        assert await receive_payloads(source, 1) == [b"payload"]
        assert await sink.close(20) and not refused and set(troubles) == {"connection faults"}
    source.close()


@run_async
async def test_a_maximum_qos_of_0_is_obeyed_and_reported(broker):
    reconfigure_broker(broker, "allow_anonymous true\nmax_qos 0\n")
    source_troubles = TroubleRecorder()
    source = await subscribe(broker.url, source_troubles, identity="e")
    sink, troubles, _ = open_sink(broker.url)
    for payload in make_payloads(50):
        await sink.send(payload)
    assert await sink.close(20) and await receive_payloads(source, 50) == make_payloads(50)
    assert troubles == source_troubles == {"broker limits": 1}
    source.close()
    sink = open_homeassistant_sink(broker, TroubleRecorder().host(detectors=lambda: ["pump"]))
    await sink.deliver(make_event("start", "a"))
    await wait_for_sensors(broker, {("pump", None): "ON", ("pump", "a"): "ON"})
    assert await sink.close(20)


@run_async
async def test_home_assistant_on_a_broker_without_retained_messages(broker):
    reconfigure_broker(broker, "allow_anonymous true\nretain_available false\n")
    troubles = TroubleRecorder()
    with broker.client("streamdet/sensors/pump/a") as (_, received):
        sink = open_homeassistant_sink(broker, troubles.host(detectors=lambda: ["pump"]))
        await sink.deliver(make_event("start", "a"))
        assert await sink.close(20) and received.get(timeout=20)["state"] == "ON"
    assert troubles["broker limits"] == 1 and "no retained" in troubles.causes


@run_async
async def test_a_short_session_and_a_ban_on_wildcards_are_reported():
    async def serve(reader, writer):
        await reader.read(999)
        writer.write(b"\x20\x0a\0\0\7" + b"\x11\0\0\0\x3c" + b"\x28\0")
        assert await reader.read(999) == b""
        writer.close()

    troubles = TroubleRecorder()
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        source = make_source("mqtt", url=url, topic="s/#")
        source.open(troubles.host(identity="e"))
        await wait_until_async(lambda: "no wildcard" in troubles.causes)
        source.close()
    assert "for 60 s, not the 604800 s" in troubles.causes and troubles["broker limits"] == 1


@pytest.mark.parametrize("behaviour", ["disconnect", "ignore"])
@run_async
async def test_fallback_when_mqtt_5_gets_no_response(broker, behaviour, monkeypatch):
    monkeypatch.setattr("streamdet.transports.mqtt.connection._FIRST_CONNACK_TIMEOUT", 0.2)
    with run_proxy(broker.port, v5_policy=behaviour) as proxy:
        source = await subscribe(proxy.url)
        await publish(broker.url, make_payloads(5))
        assert await receive_payloads(source, 5) == make_payloads(5) and proxy.versions[-1] == 4
        source.close()


@pytest.mark.parametrize("failure_count", [1, 2, 3])
@run_async
async def test_an_outage_does_not_cause_a_fallback(broker, failure_count):
    with run_proxy(broker.port) as proxy:
        proxy.failure_count = failure_count
        source = await subscribe(proxy.url)
        assert proxy.versions[-1] == 5
        source.close()


@run_async
async def test_certificates_made_as_in_the_mosquitto_manual(broker, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KEY_PASSWORD", "secret")
    passwords = "-passin env:KEY_PASSWORD"
    commands = [
        f"req -new -x509 -days 1 -extensions v3_ca -keyout {name}.key -out {name}.crt "
        f"-subj /CN=authority -passout env:KEY_PASSWORD"
        for name in ("ca", "untrusted")
    ]
    commands += ["genrsa -out server.key 2048"]
    commands += ["genrsa -des3 -passout env:KEY_PASSWORD -out client.key 2048"]
    for name, subject in ("server", "localhost"), ("client", "engine"):
        commands += [
            f"req -out {name}.csr -key {name}.key -new -subj /CN={subject} {passwords}",
            f"x509 -req -in {name}.csr -CA ca.crt -CAkey ca.key -CAcreateserial -out {name}.crt "
            f"-days 1 {passwords}",
        ]
    for command in commands:
        subprocess.run(["openssl", *command.split()], check=True, capture_output=True)
    files = "cafile ca.crt\ncertfile server.crt\nkeyfile server.key\n"
    reconfigure_broker(broker, f"allow_anonymous true\nrequire_certificate true\n{files}")
    keys = {"url": f"mqtts://localhost:{broker.port}", "ca_file": "ca.crt"}
    keys |= {"cert_file": "client.crt", "key_file": "client.key"}
    with pytest.raises(StreamdetError, match="key_password_file"):
        open_sink(**keys)
    Path("wrong").write_text("wrong")
    with pytest.raises(StreamdetError, match="right password"):
        open_sink(**keys, key_password_file="wrong")
    keys["key_password_env"] = "KEY_PASSWORD"
    await publish(payloads=[b"accepted"], **keys)
    for change, cause in (
        ({"ca_file": "untrusted.crt"}, "certificate verify failed"),
        ({"url": f"mqtts://127.0.0.1:{broker.port}"}, "mismatch"),
    ):
        sink, troubles, _ = open_sink(**keys | change)
        await wait_until_async(troubles.total)
        assert cause in troubles.causes and not sink.connected
        await sink.close(0)
