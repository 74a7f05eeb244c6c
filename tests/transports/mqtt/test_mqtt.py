"""MQTT sources and sinks against Mosquitto."""

import asyncio
import subprocess
import tracemalloc
from itertools import pairwise
from pathlib import Path
from urllib.parse import unquote

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamdet.errors import StreamdetError
from streamdet.transports.mqtt.acknowledgements import WINDOW, AckTracker
from streamdet.transports.mqtt.packets import PacketParser
from support.mqtt import publish, subscribe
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
    write_certificate,
)


@pytest.fixture
def durable_broker(broker):
    broker.enable_persistence()
    return broker


@pytest.mark.parametrize("acknowledged", [False, True])
@pytest.mark.parametrize(
    "payloads", [make_payloads(300), [b"same"] * 300], ids=["distinct", "equal"]
)
@run_async
async def test_a_restart_delivers_exactly_the_messages_after_the_receipt(
    durable_broker, acknowledged, payloads
):
    troubles = TroubleRecorder()
    source = await subscribe(durable_broker.url, identity="e")
    await publish(durable_broker.url, payloads[:100])
    await receive_payloads(source, 100)
    receipt = source.receipt()
    await publish(durable_broker.url, payloads[100:200])
    assert source.receipt() == receipt
    await receive_payloads(source, 100)
    source.stop()
    if acknowledged:
        source.acknowledge(receipt)
    source.close()
    await publish(durable_broker.url, [*payloads[200:], b"last"])
    # Once acknowledged they are gone from the broker, so no receipt is needed to skip them.
    restored = None if acknowledged else receipt
    source = await subscribe(durable_broker.url, troubles, identity="e", receipt=restored)
    assert await receive_payloads(source, 201) == [*payloads[100:], b"last"] and not troubles
    source.close()


@pytest.mark.parametrize("fault", ["restart", "lost acknowledgements"])
@run_async
async def test_nothing_is_drained_twice_after_a_reconnection(durable_broker, fault):
    troubles = TroubleRecorder()
    with run_proxy(durable_broker.port) as proxy:
        source = await subscribe(proxy.url, troubles, identity="e")
        await publish(durable_broker.url, make_payloads(50))
        await receive_payloads(source, 50)
        proxy.drops_client_data = fault != "restart"
        source.acknowledge(source.receipt())
        await publish(durable_broker.url, make_payloads(50, 100))
        await receive_payloads(source, 50)
        earlier = source.receipt()
        await publish(durable_broker.url, make_payloads(100, 150))
        durable_broker.stop() if fault == "restart" else proxy.disconnect()
        await wait_until_async(lambda: not source.connected)
        if fault == "restart":
            durable_broker.start()
        await wait_until_async(lambda: source.connected)
        await publish(durable_broker.url, make_payloads(150, 200))
        assert await receive_payloads(source, 100) == make_payloads(100, 200)
        source.acknowledge(earlier)
        source.close()
        source.open(troubles.host(identity="e"))
        assert await receive_payloads(source, 100) == make_payloads(100, 200)
        source.close()
    assert set(troubles) == {"connection faults"}


@run_async
async def test_a_lost_session_is_reported_and_old_receipts_acknowledge_nothing(broker):
    troubles = TroubleRecorder()
    source = await subscribe(broker.url, troubles, identity="e")
    await publish(broker.url, make_payloads(9))
    await receive_payloads(source, 9)
    old = source.receipt()
    broker.stop()
    broker.start()
    await wait_until_async(lambda: troubles["sessions lost"] == 1)
    await publish(broker.url, make_payloads(9))
    assert await receive_payloads(source, 9) == make_payloads(9)
    source.acknowledge(old)
    source.close()
    source.open(troubles.host(identity="e"))
    assert await receive_payloads(source, 9) == make_payloads(9)
    source.close()


@run_async
async def test_a_backlog_larger_than_the_window_requests_checkpoints(durable_broker):
    (await subscribe(durable_broker.url, identity="e")).close()
    lines = b"\n".join(make_payloads(WINDOW + 500))
    command = f"mosquitto_pub -h 127.0.0.1 -p {durable_broker.port} -t s/a -q 1 -l"
    subprocess.run(command.split(), input=lines, check=True, timeout=30)
    source = await subscribe(durable_broker.url, identity="e")
    payloads = await receive_payloads(source, WINDOW)
    assert source.pressed()
    source.acknowledge(source.receipt())
    assert not source.pressed()
    assert payloads + await receive_payloads(source, WINDOW + 500 - len(payloads)) == lines.split()
    source.close()


@run_async
async def test_a_small_broker_window_requests_checkpoints(broker):
    reconfigure_broker(broker, "allow_anonymous true\nmax_inflight_bytes 100\n")
    source, payloads = await subscribe(broker.url, identity="e"), []
    await publish(broker.url, make_payloads(1000, 1200))

    def is_complete_or_blocked():
        payloads.extend(payload for _, payload in source.drain())
        return len(payloads) >= 200 or source.pressed()

    while len(payloads) < 200:
        payloads.extend(await receive_payloads(source, 1))
        await wait_until_async(is_complete_or_blocked)
        source.acknowledge(source.receipt())
    assert payloads == make_payloads(1000, 1200)
    source.close()


@run_async
async def test_a_source_without_an_identity_has_no_receipt_or_session(broker):
    keys = {"client_id": "mine"}
    source = await subscribe(broker.url, keys=keys)
    await publish(broker.url, make_payloads(50))
    assert await receive_payloads(source, 50) == make_payloads(50)
    assert source.receipt() is None and not source.pressed()
    source.close()
    await publish(broker.url, [b"unsubscribed"])
    source = await subscribe(broker.url, keys=keys, identity="e")
    await publish(broker.url, [b"subscribed"])
    assert await receive_payloads(source, 1) == [b"subscribed"]
    source.close()


@run_async
async def test_a_broker_that_refuses_mqtt_5(broker, tmp_path):
    with broker.client() as (client, _):
        client.publish("s/old", b"retained", qos=1, retain=True).wait_for_publish(20)
    troubles = TroubleRecorder()
    with (
        run_proxy(broker.port, v5_policy="refuse") as proxy,
        run_proxy(broker.port, v5_policy="refuse") as other,
    ):
        host = {"identity": "e", "state_path": tmp_path / "state"}
        source = await subscribe(proxy.url, troubles, **host)
        await publish(other.url, make_payloads(100))
        assert await receive_payloads(source, 100) == make_payloads(100) and not troubles
        source.acknowledge(source.receipt())
        source.close()
        await publish(other.url, [b"kept"], version="3.1.1")
        source.open(troubles.host(**host))
        assert await receive_payloads(source, 1) == [b"kept"]
        source.close()
        pinned = make_source("mqtt", url=proxy.url, topic="s", version=5)
        pinned.open(troubles.host())
        await wait_until_async(lambda: "refuses MQTT 5" in troubles.causes)
        assert not pinned.connected
        pinned.close()


@run_async
async def test_oversized_payloads_are_counted_and_never_buffered(broker):
    troubles = TroubleRecorder()
    source = await subscribe(broker.url, troubles, identity="e", max_bytes=1000)
    await publish(broker.url, [b"a" * 1000, b"b" * 1001])
    command = f"mosquitto_pub -h 127.0.0.1 -p {broker.port} -t s/a -q 1 -s"
    subprocess.run(command.split(), input=bytes(30_000_000), check=True, timeout=30)
    tracemalloc.start()
    await publish(broker.url, [b"after"])
    assert await receive_payloads(source, 2) == [b"a" * 1000, b"after"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3_000_000 and troubles == {"bad messages": 2}
    source.close()


@run_async
async def test_a_full_queue_stops_reading_and_keeps_the_connection(broker, monkeypatch):
    monkeypatch.setattr("streamdet.transports.mqtt.source.QUEUE_BYTES", 1000)
    troubles = TroubleRecorder()
    source = await subscribe(broker.url, troubles, {"keepalive": 1})
    await publish(broker.url, make_payloads(500))
    ping_count = len(source._ping_callbacks)  # Responses are not read while the queue is full.
    await wait_until_async(
        lambda: len(source._ping_callbacks) >= ping_count + 4
    )  # over 1.5 times `keepalive`
    first = source.drain()
    assert len(first) < 500 and not troubles
    assert await receive_payloads(source, 500 - len(first)) == make_payloads(len(first), 500)
    source.close()


@run_async
async def test_a_source_survives_a_malformed_topic_or_packet():
    replies = [b"\x30\2\0\x09", b"\x30\5\0\1\xff\0x" + b"\x30\5\0\1s\0y"]

    async def serve(reader, writer):
        await reader.read(999)
        writer.write(b"\x20\3\1\0\0" + replies.pop(0))
        await reader.read(999)
        writer.close()

    troubles = TroubleRecorder()
    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        port = server.sockets[0].getsockname()[1]
        source = make_source("mqtt", url=f"mqtt://127.0.0.1:{port}", topic="s", version=5)
        source.open(troubles.host())
        assert await receive_payloads(source, 1) == [b"y"]
        source.close()
    assert troubles["bad messages"] == 1 and "cannot process" in troubles.causes


@run_async
async def test_a_sink_detects_a_dead_connection_and_retransmits_in_order(broker):
    source, troubles = await subscribe(broker.url), TroubleRecorder()
    with run_proxy(broker.port) as proxy:
        sink = make_sink("mqtt", url=proxy.url, topic="s/a", keepalive=1)
        sink.open(troubles.host())
        await sink.send(b"0")
        await wait_until_async(lambda: sink.unconfirmed() == 0)
        proxy.drops_client_data = True
        for payload in make_payloads(1, 6):
            await sink.send(payload)
        assert sink.unconfirmed() == 5
        assert await receive_payloads(source, 6) == make_payloads(6) and await sink.close(20)
    assert troubles == {"connection faults": 1}
    source.close()


@run_async
async def test_a_stream_name_is_one_level_of_a_topic(broker):
    event_type = msgspec.defstruct("Named", ["stream"])
    names = ["pump-1", "a/b", "#", "+", "$SYS", "\0\n", "{stream}", "%23", "\uffff" * 1024]
    source, arrived = await subscribe(broker.url), []
    sink = make_sink("mqtt", url=broker.url, topic="s/{stream}")
    sink.open()
    for name in names:
        await sink.deliver(event_type(name))
    await wait_until_async(lambda: arrived.extend(source.drain()) or len(arrived) == len(names))
    assert [unquote(topic.split("/")[1]) for topic, _ in arrived] == names
    assert await sink.close(20)
    source.close()


@run_async
async def test_tls_with_a_client_certificate_and_a_password(broker, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    for name, signer in ("ca", None), ("untrusted", None), ("broker", "ca"), ("engine", "ca"):
        write_certificate(tmp_path, name, signer)
    subprocess.run(["mosquitto_passwd", "-c", "-b", "passwords", "me", "hunter2"], check=True)
    Path("password").write_text("hunter2\n")
    files = "cafile ca.crt\ncertfile broker.crt\nkeyfile broker.key\npassword_file passwords\n"
    reconfigure_broker(broker, files + "require_certificate true\n")
    url = f"mqtts://127.0.0.1:{broker.port}"
    keys = {"ca_file": "ca.crt", "cert_file": "engine.crt", "key_file": "engine.key"}
    keys |= {"username": "me", "password_file": "password"}
    source = await subscribe(url, keys=keys, identity="e")
    payloads = [*make_payloads(100), bytes(9_000_000)]
    await publish(url, payloads, **keys)
    assert await receive_payloads(source, 101) == payloads
    source.close()

    monkeypatch.setenv("WRONG", "hunter3")
    for change, cause in (
        ({"ca_file": "untrusted.crt"}, "certificate verify failed"),
        ({"ca_file": None}, "certificate verify failed"),
        ({"url": url.replace("127.0.0.1", "localhost")}, "mismatch"),
        ({"cert_file": None, "key_file": None}, "the connection broke"),
        ({"password_file": None, "password_env": "WRONG"}, "refuses the connection"),
    ):
        sink = make_sink("mqtt", **{"url": url, "topic": "s"} | keys | change)
        troubles = TroubleRecorder()
        sink.open(troubles.host())
        await wait_until_async(troubles.total)
        assert cause in troubles.causes and not sink.connected
        await sink.close(0)
        assert "hunter" not in f"{troubles.causes}{caplog.text}{vars(sink)}"

    def rebuild_source():
        return make_source("mqtt", url=url, topic="s/#", **keys)

    assert source.same_as(rebuild_source())
    Path("password").write_text("another")
    assert not source.same_as(before := rebuild_source())
    write_certificate(tmp_path, "engine", "ca")
    assert not before.same_as(rebuild_source())


@pytest.mark.parametrize(
    ("keys", "key_name"),
    [
        ({"url": "mqtt://me:hunter2@127.0.0.1"}, "`url`"),
        ({"url": "mqtt://me:hunter2"}, "`url`"),
        ({"password": "hunter2"}, "`password`"),
        ({"username": "me", "password_env": "hunter2"}, "`password_env`"),
        ({"username": "me", "password_file": "hunter2"}, "`password_file`"),
        ({"password_env": "PATH"}, "`username`"),
        ({"ca_file": "absent"}, "`ca_file`"),
        ({"ca_file": __file__}, "`ca_file`"),
        ({"cert_file": __file__}, "`cert_file`"),
        ({"url": "mqtt://127.0.0.1", "ca_file": __file__}, "mqtts://"),
    ],
)
def test_bad_settings_name_the_key_and_no_secret(keys, key_name):
    with pytest.raises((StreamdetError, ValueError), match=key_name) as caught:
        make_source("mqtt", **{"url": "mqtts://127.0.0.1", "topic": "s"} | keys)
    assert "hunter2" not in str(caught.value)


@given(st.lists(st.sampled_from([0, 1, 120, 200, 201, 140_000]), max_size=6), st.data())
def test_parsing_is_independent_of_chunk_boundaries(sizes, data):
    wire = b""
    for size in sizes:
        body, length = b"\0\1t\0\7\2\1\1" + b"x" * size, size + 8
        digits = [length >> shift & 127 for shift in (0, 7, 14) if length >> shift]
        wire += bytes([0x32, *(d | 128 for d in digits[:-1]), digits[-1]]) + body + b"\xd0\0"
    offsets = st.integers(0, len(wire)) | st.integers(0, min(len(wire), 20))
    boundaries = [0, *sorted(data.draw(st.lists(offsets))), len(wire)]
    parser = PacketParser(200, True)
    parsed = [parser.parse(wire[a:b]) for a, b in pairwise(boundaries)]
    expected = [(0x32, 7, b"t", b"x" * size if size <= 200 else None) for size in sizes]
    assert [message for messages, _ in parsed for message in messages] == expected
    assert [packet for _, control_packets in parsed for packet in control_packets] == [
        b"\xd0\0"
    ] * len(sizes)


def test_a_broker_that_reuses_packet_ids_loses_no_equal_message():
    tracker = AckTracker()
    for _ in range(2):
        assert tracker.register(1, 77, has_dup_flag=False)
        tracker.covered = tracker.arrived
        assert tracker.pop_pubacks() == b"\x40\2\0\1"
    tracker.confirm(tracker.acknowledged)
    tracker.begin_connection()
    assert tracker.register(1, 77, has_dup_flag=True)
