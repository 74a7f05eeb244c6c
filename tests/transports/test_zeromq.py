"""ZeroMQ sources and sinks, on real sockets."""

import asyncio
import socket
import stat
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
import zmq
from click.testing import CliRunner

from streamdet.errors import StreamdetError
from streamdet.transports.contract import BATCH_MESSAGES
from streamdet.transports.zeromq.source import MIN_FRAME_LIMIT
from streamdet_tools.cli import main
from support.processes import find_free_port
from support.transports import (
    TroubleRecorder,
    make_payloads,
    make_sink,
    make_source,
    receive_payloads,
    run_async,
    wait_until_async,
)

ANY_PORT = "tcp://127.0.0.1:*"
SOCKET_PAIRS = pytest.mark.parametrize(
    ("sink_type", "source_type"), [("push", "pull"), ("pub", "sub")]
)


def open_zmq(build, host=None, **table):
    transport = build("zmq", **table)
    transport.open(host or TroubleRecorder().host())
    return transport


async def send_all(sink, payloads):
    for payload in payloads:
        await sink.send(payload)


@pytest.fixture
def keys(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "engine", "sensor", "console":
        assert CliRunner().invoke(main, ["keygen", name]).exit_code == 0


@SOCKET_PAIRS
@run_async
async def test_a_sink_waits_for_its_reader_and_a_bare_port_is_loopback(sink_type, source_type):
    port = find_free_port()
    sink = open_zmq(make_sink, socket=sink_type, connect=port, topic="t")
    sending = asyncio.create_task(send_all(sink, make_payloads(3000)))
    await asyncio.sleep(0)  # The task runs until it blocks.
    assert not (sending.done() or sink.connected or sink.unconfirmed())
    source = open_zmq(make_source, socket=source_type, bind=str(port))
    assert source.address == f"tcp://127.0.0.1:{port}" and source.pushes_back == (
        source_type == "pull"
    )
    await source.wait()
    first = source.drain()
    assert first[0] == ("t", b"0") and len(first) <= BATCH_MESSAGES
    assert await receive_payloads(source, 3000 - len(first)) == make_payloads(len(first), 3000)
    assert await sink.close(20) and sink.unconfirmed() == 0
    source.close()


@run_async
async def test_waiting_misses_no_message_and_does_not_spin():
    source = open_zmq(make_source, bind=ANY_PORT)
    sink = open_zmq(make_sink, connect=source.address)
    for payload in make_payloads(300):
        receiving = asyncio.create_task(receive_payloads(source, 1))
        await asyncio.sleep(0)
        await sink.send(payload)
        assert await receiving == [payload]
    start_time = time.thread_time()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(source.wait(), 0.2)  # the interval over which CPU time is measured
    assert time.thread_time() - start_time < 0.02
    await sink.close(0)
    source.close()


@run_async
async def test_bad_messages_are_counted_and_their_neighbours_kept():
    troubles = TroubleRecorder()
    source = open_zmq(make_source, troubles.host(max_bytes=100), bind=ANY_PORT)
    bad = [[bytes(101)], [bytes(2**20)], [b"t", bytes(101)], [bytes(5000), b"x"], [b"a"] * 9]
    with zmq.Context() as context, context.socket(zmq.PUSH) as sender:
        sender.connect(source.address)
        for frames in bad:
            sender.send_multipart(frames)
            sender.send(bytes(100))
        assert await receive_payloads(source, 5) == [bytes(100)] * 5 and troubles == {
            "bad messages": 5
        }
    source.close()


@SOCKET_PAIRS
@run_async
async def test_a_source_reconnects_after_an_oversized_frame(sink_type, source_type):
    troubles = TroubleRecorder()
    sink = open_zmq(make_sink, socket=sink_type, bind=ANY_PORT)
    source = open_zmq(
        make_source, troubles.host(max_bytes=100), socket=source_type, connect=sink.address
    )
    await wait_until_async(lambda: source.connected)
    await send_all(sink, [b"before", bytes(MIN_FRAME_LIMIT + 1)])
    await wait_until_async(lambda: not source.connected)
    first_timer = source._retry_timer
    await wait_until_async(
        lambda: source._retry_timer is not first_timer
    )  # A reconnection has been considered.
    assert await receive_payloads(source, 1) == [b"before"]
    await wait_until_async(lambda: source.connected)
    await sink.send(b"after")
    assert await receive_payloads(source, 1) == [b"after"] and "too large" in troubles.causes
    await sink.close(0)
    source.close()


@run_async
async def test_a_bound_source_disconnects_only_the_sender_of_an_oversized_frame():
    source, troubles = (
        open_zmq(make_source, TroubleRecorder().host(max_bytes=100), bind=ANY_PORT),
        TroubleRecorder(),
    )
    good, bad = (open_zmq(make_sink, troubles.host(), connect=source.address) for _ in range(2))
    await bad.send(bytes(MIN_FRAME_LIMIT + 1))
    await wait_until_async(troubles.total)
    await good.send(b"good")
    await bad.send(b"better")
    assert set(await receive_payloads(source, 2)) == {b"good", b"better"} and troubles.total() == 1
    assert await good.close(20) and await bad.close(20)
    source.close()


@SOCKET_PAIRS
@run_async
async def test_a_sink_reconnects_after_its_reader_restarts(sink_type, source_type):
    source, troubles = open_zmq(make_source, socket=source_type, bind=ANY_PORT), TroubleRecorder()
    sink = open_zmq(make_sink, troubles.host(), socket=sink_type, connect=source.address)
    await sink.send(b"first")
    await receive_payloads(source, 1)
    source.close()
    await wait_until_async(lambda: not sink.connected)
    sending = asyncio.create_task(sink.send(b"second"))
    source.open()
    assert await receive_payloads(source, 1) == [b"second"] and troubles == {"connection faults": 1}
    await sending
    await sink.close(0)
    source.close()


@run_async
async def test_payloads_queued_for_a_full_reader_stay_unconfirmed():
    source = open_zmq(make_source, bind=ANY_PORT, queue=1)
    sink = open_zmq(make_sink, connect=source.address)
    await send_all(sink, [bytes(2**20)] * 60)
    await wait_until_async(lambda: sink.unconfirmed() < 60)
    assert not await sink.close(0.05) and sink.unconfirmed()
    await receive_payloads(source, 60 - sink.unconfirmed())
    source.close()


@run_async
async def test_a_stalled_subscriber_is_reported_and_skipped(monkeypatch):
    monkeypatch.setattr("streamdet.transports.zeromq.sink.STALL_TIMEOUT", 0.3)
    troubles = TroubleRecorder()
    sink = open_zmq(make_sink, troubles.host(), socket="pub", bind=ANY_PORT, queue=4)
    stalled, reading = (
        open_zmq(make_source, socket="sub", connect=sink.address, queue=1, topic=topic)
        for topic in ("x", "xx")
    )
    await wait_until_async(lambda: sink._poll_subscribers(b"x") and len(sink._prefixes) == 2)
    await asyncio.gather(send_all(sink, [b"x" * 2**20] * 60), receive_payloads(reading, 60))
    assert troubles == {"subscribers stalled": 1} and not await sink.close(0)
    stalled.close()
    reading.close()


@run_async
async def test_binding_a_port_in_use_raises():
    with socket.create_server(("127.0.0.1", 0)) as server:
        source = make_source("zmq", bind=server.getsockname()[1])
        with pytest.raises(StreamdetError, match=r"cannot open .* in use"):
            source.open()
    source.open()
    source.close()


@run_async
async def test_the_secure_example_accepts_only_the_listed_keys(keys, monkeypatch):
    config = tomllib.loads((Path(__file__).parents[2] / "configs/secure.toml").read_text())
    troubles = TroubleRecorder()
    source = make_source(**config["source"][0] | {"bind": find_free_port()})
    sink = make_sink(**config["sink"][0] | {"bind": find_free_port()})
    source.open(troubles.host())
    sink.open(troubles.host())

    def get_client_keys(name, server="engine"):
        return {"secret_key_file": f"{name}.key", "server_key_file": f"{server}.pub"}

    for table, cause in (
        (get_client_keys("console"), Path("console.pub").read_text()[:40]),
        (get_client_keys("sensor", server="console"), "handshake failed"),
        ({}, "handshake failed"),
    ):
        troubles.causes, client_troubles = "", TroubleRecorder()
        unauthorised = open_zmq(make_sink, client_troubles.host(), connect=source.address, **table)
        sending = asyncio.create_task(unauthorised.send(b"unauthorised"))
        await wait_until_async(client_troubles.total)
        await wait_until_async(
            lambda cause=cause, table=table: cause in troubles.causes or not table
        )
        assert not sending.done()
        sending.cancel()
        await unauthorised.close(0)
        assert not source.drain()

    monkeypatch.setenv("KEY", secret := Path("sensor.key").read_text())
    table = {"secret_key_env": "KEY", "server_key_file": "engine.pub"}
    sensor = open_zmq(make_sink, connect=source.address, **table)
    client_troubles = TroubleRecorder()
    console, unlisted = (
        open_zmq(make_source, host, socket="sub", connect=sink.address, **get_client_keys(name))
        for name, host in (("console", None), ("sensor", client_troubles.host()))
    )
    await wait_until_async(lambda: "refuses this key" in client_troubles.causes)
    await sensor.send(b"sample")
    await sink.send(b"event")
    assert await receive_payloads(source, 1) == [b"sample"] and await receive_payloads(
        console, 1
    ) == [b"event"]
    assert not (unlisted.connected or unlisted.drain()) and set(troubles) == {"connections refused"}
    assert secret.strip() not in f"{vars(sensor)}{troubles.causes}"
    assert await sensor.close(20) and await sink.close(20)
    for transport in source, console, unlisted:
        transport.close()


@run_async
async def test_a_refused_client_connects_once_it_is_listed(keys):
    Path("clients").write_text("# nobody yet\n\n")
    table = {
        "bind": find_free_port(),
        "secret_key_file": "engine.key",
        "client_keys_file": "clients",
    }
    source, troubles = open_zmq(make_source, **table), TroubleRecorder()
    client_keys = {"secret_key_file": "sensor.key", "server_key_file": "engine.pub"}
    sink = open_zmq(make_sink, troubles.host(), connect=source.address, **client_keys)
    sending = asyncio.create_task(sink.send(b"kept"))
    await wait_until_async(lambda: "refuses this key" in troubles.causes)
    assert source.same_as(make_source("zmq", **table))
    Path("clients").write_text(Path("console.pub").read_text() + Path("sensor.pub").read_text())
    assert not source.same_as(make_source("zmq", **table))
    source.close()
    source = open_zmq(make_source, **table)
    assert await receive_payloads(source, 1) == [b"kept"]
    await sending
    await sink.close(0)
    source.close()


@pytest.mark.parametrize(
    ("table", "key_name"),
    [
        ({}, "`bind` or `connect`"),
        ({"bind": 65536}, "`bind`"),
        ({"connect": "127.0.0.1:5555"}, "`connect`"),
        ({"bind": 1, "secret_key_file": "engine.key"}, "`client_keys_file`"),
        ({"bind": 1, "client_keys_file": "sensor.pub"}, "`secret_key_file`"),
        ({"connect": 1, "client_keys_file": "sensor.pub"}, "`server_key_file`"),
        ({"bind": 1, "secret_key_file": "engine.pub", "client_keys_file": "bad"}, "`secret_key_f"),
        ({"bind": 1, "secret_key_file": "engine.key", "client_keys_file": "bad"}, "line 2 of"),
        ({"connect": 1, "secret_key_env": "hunter2", "server_key_file": "bad"}, "`secret_key_env`"),
    ],
)
def test_bad_settings_name_the_key_and_no_secret(keys, table, key_name):
    Path("bad").write_text("# a comment\n" + "hunter2".ljust(40, "#"))
    with pytest.raises(ValueError, match=key_name) as caught:
        make_source("zmq", **table)
    assert "hunter2" not in str(caught.value)


def test_keygen_keeps_secrets_and_overwrites_nothing(keys):
    secret = Path("engine.key").read_bytes()
    assert stat.S_IMODE(Path("engine.key").stat().st_mode) == 0o600
    assert Path("engine.pub").read_bytes() == zmq.curve_public(secret.strip()) + b" engine\n"
    assert CliRunner().invoke(main, ["keygen", "engine"]).exit_code == 2
    assert Path("engine.key").read_bytes() == secret


def test_importing_transports_loads_nothing_heavy():
    code = "import sys, streamdet.transports; sys.exit(bool({'paho', 'zmq.auth'} & {*sys.modules}))"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("sink_side", ["bind", "connect"])
@pytest.mark.parametrize("is_read", [True, False])
@run_async
async def test_closing_over_ipc_loses_nothing_silently_to_a_full_reader(
    sink_side, is_read, tmp_path
):
    address, source_side = f"ipc://{tmp_path}/s", {"bind": "connect", "connect": "bind"}[sink_side]
    sink = open_zmq(make_sink, **{sink_side: address})
    source = open_zmq(make_source, queue=2, **{source_side: address})
    # More than libzmq's read of 8 kB, and too few writes to make the socket unwritable.
    payloads = [b"%400d" % number for number in range(38)]
    await send_all(sink, payloads)
    await wait_until_async(lambda: not sink.unconfirmed())  # All have left libzmq.
    closing = asyncio.create_task(sink.close(20 if is_read else 0))
    await asyncio.sleep(0)  # The task runs until it blocks.
    if is_read:
        assert await receive_payloads(source, len(payloads)) == payloads and await closing
    else:
        assert not await closing and sink.unconfirmed() >= 10
    source.close()
