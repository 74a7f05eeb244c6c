"""What an MQTT source delivers through crashes, redeliveries and changes of its settings.

rabbitmq_suite.py runs some of these on RabbitMQ as well.
"""

import asyncio
import random
import shutil
import struct
import uuid
from contextlib import asynccontextmanager
from zlib import crc32

import pytest

from streamdet.errors import StreamdetError
from streamdet.transports.mqtt.window import WindowEstimator
from support.tcp_proxy import run_proxy
from support.transports import (
    TroubleRecorder,
    make_payloads,
    make_source,
    receive_payloads,
    run_async,
    wait_until_async,
)

PAYLOADS = pytest.mark.parametrize(
    "payloads", [make_payloads(300), [b"same"] * 300], ids=["distinct", "equal"]
)


class Sources:
    """Opens sources as successive runs of one engine would."""

    def __init__(self, broker, directory):
        self.broker, self.directory, self.troubles = broker, directory, TroubleRecorder()
        self.identity, self.opened = uuid.uuid4().hex, []
        self.root = self.identity[:8]
        directory.mkdir()

    def start(self, receipt=None, topic="#", **keys):
        keys = {"url": self.broker.url, "session_expiry": 600} | keys
        source = make_source("mqtt", topic=f"{self.root}/{topic}", **keys)
        state_path = self.directory / "state"
        host = self.troubles.host(identity=self.identity, receipt=receipt, state_path=state_path)
        source.open(host)
        self.opened.append(source)
        return source

    async def open(self, *arguments, **keys):
        source = self.start(*arguments, **keys)
        await source.listening()
        return source

    def crash(self, source, proxy):
        """Simulate a crash: snapshot the files, and cut the connection before closing."""
        crashed = shutil.copytree(self.directory, self.directory.with_name(uuid.uuid4().hex))
        proxy.disconnect()
        source.close()
        self.directory = crashed

    def publish(self, payloads, topic="a"):
        self.broker.publish(f"{self.root}/{topic}", payloads, bytes)

    async def receive_remaining(self, source):
        self.publish([b"last"])
        payloads = []
        while b"last" not in payloads:
            payloads += await receive_payloads(source, 1)
        return payloads[:-1]

    def close(self):
        for source in self.opened:
            source.close()


@pytest.fixture
def sources(broker, tmp_path):
    return Sources(broker, tmp_path / "engine")


@pytest.mark.parametrize("is_acknowledged", [False, True])
@PAYLOADS
@run_async
async def test_a_restart_repeats_and_drops_nothing(sources, payloads, is_acknowledged):
    source = await sources.open()
    sources.publish(payloads[:5])
    await receive_payloads(source, 5)
    receipt = source.receipt()
    sources.publish(payloads[5:9])
    await receive_payloads(source, 4)
    if is_acknowledged:
        source.acknowledge(receipt)
    source.close()
    source = await sources.open(receipt)
    assert await sources.receive_remaining(source) == payloads[5:9] and not sources.troubles
    source.close()


@PAYLOADS
@run_async
async def test_lost_acknowledgements_repeat_nothing(broker, sources, payloads):
    with run_proxy(broker.port) as proxy:
        source = await sources.open(url=proxy.url)
        sources.publish(payloads[:7])
        await receive_payloads(source, 7)
        proxy.drops_client_data = True
        source.acknowledge(source.receipt())
        sources.publish(payloads[7:9])
        await receive_payloads(source, 2)
        proxy.disconnect()
        sources.publish(payloads[9:30])
        assert await sources.receive_remaining(source) == payloads[9:30]
        source.close()


@PAYLOADS
@run_async
async def test_a_small_window_needs_no_checkpoints_and_survives_a_crash(broker, sources, payloads):
    """Under MQTT 3.1.1 Mosquitto allows 20 unacknowledged messages, and RabbitMQ 10."""
    with run_proxy(broker.port) as proxy:
        keys = {"url": proxy.url, "version": "3.1.1"}
        source = await sources.open(**keys)
        sources.publish(payloads[:95])
        await receive_payloads(source, 95)
        source.acknowledge(receipt := source.receipt())
        sources.publish(payloads[95:])
        assert await receive_payloads(source, 205) == payloads[95:] and not source.pressed()
        await asyncio.sleep(0)  # The spool is written by a task.
        sources.crash(source, proxy)
        for _ in range(2):  # The second run also ends without a checkpoint.
            source = await sources.open(receipt, **keys)
            assert await receive_payloads(source, 205) == payloads[95:]
            source.close()
        source = await sources.open(receipt, **keys)
        assert await sources.receive_remaining(source) == payloads[95:]
        source.acknowledge(receipt := source.receipt())
        source.close()
        source = await sources.open(receipt, **keys)
        assert await sources.receive_remaining(source) == [] and not sources.troubles
        source.close()


@run_async
async def test_a_full_spool_requests_a_checkpoint(broker, sources, monkeypatch):
    monkeypatch.setattr("streamdet.transports.mqtt.session._MAX_SPOOLED_BYTES", 1000)
    source = await sources.open(version="3.1.1")
    sources.publish(make_payloads(5))
    await receive_payloads(source, 5)
    await wait_until_async(source.pressed)  # The five have been spooled, and fill it.
    source.acknowledge(source.receipt())
    assert not source.pressed() and await sources.receive_remaining(source) == []
    source.close()


@run_async
async def test_the_spool_of_another_state_is_not_replayed_and_a_damaged_one_is_named(sources):
    keys = {"version": "3.1.1", "client_id": "fixed"}
    source = await sources.open(**keys)
    sources.publish(make_payloads(21))
    await receive_payloads(
        source, 21
    )  # The last comes once the others are spooled and acknowledged.
    source.close()
    sources.identity = "another"
    source = await sources.open(**keys)
    assert await sources.receive_remaining(source) in ([], make_payloads(20, 21))
    source.close()
    (path,) = sources.directory.iterdir()
    path.write_bytes(b"damaged" * 1000)
    with pytest.raises(StreamdetError, match=path.name):
        sources.start(**keys)
    assert path.read_bytes() == b"damaged" * 1000


@pytest.mark.parametrize("is_reload", [False, True])
@run_async
async def test_a_changed_topic_is_unsubscribed(sources, is_reload):
    old = await sources.open(topic="+", client_id=sources.root)
    sources.publish([b"scored"])
    assert await receive_payloads(old, 1) == [b"scored"]
    if is_reload:  # The engine opens the new source first.
        new = sources.start(topic="a/#", client_id=sources.root)
    old.acknowledge(old.receipt())
    old.close()
    sources.publish([b"in both filters"])
    sources.publish([b"queued for the old filter"], "b")
    if not is_reload:
        new = sources.start(topic="a/#", client_id=sources.root)
    await new.listening()
    assert await sources.receive_remaining(new) == [b"in both filters"]
    sources.publish([b"not subscribed"], "b")
    assert await sources.receive_remaining(new) == []
    assert sources.troubles == {"ignored messages": 1}
    new.close()


@asynccontextmanager
async def open_scripted_source(packets, **host):
    """A source whose broker resumes its session and sends (DUP flag, packet id, payload) tuples."""
    received = bytearray()

    async def serve(reader, writer):
        await reader.read(999)
        writer.write(b"\x20\3\1\0\0")
        await reader.read(999)
        for has_dup_flag, packet_id, payload in packets:
            body = b"\0\1s" + packet_id.to_bytes(2) + b"\0" + payload
            writer.write(bytes([0x32 | 8 * has_dup_flag, len(body)]) + body)
        while data := await reader.read(999):
            received.extend(data)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        source = make_source("mqtt", url=url, topic="s", client_id="engine")
        source.open(TroubleRecorder().host(identity="e", **host))
        try:
            yield source, received
        finally:
            source.close()


def make_version_1_receipt(messages):
    fingerprints = [packet_id << 32 | crc32(b"s" + payload) for packet_id, payload in messages]
    return struct.pack(
        f"<I8sQ{len(fingerprints)}Q", crc32(b"engine"), b"12345678", 1000, *fingerprints
    )


@pytest.fixture
def fast_close(monkeypatch):
    """A scripted broker shares the event loop, so it cannot disconnect while `close` blocks."""
    monkeypatch.setattr("streamdet.transports.mqtt.buffered_socket._CLOSE_TIMEOUT", 0.001)


@pytest.mark.parametrize(
    ("stored", "first_id", "resent", "expected"),
    [
        ("abac", 7, "abacx", "x"),
        ("abac", 9, "acx", "x"),
        ("abac", 1, "abacx", "x"),  # renumbered
        ("abac", 1, "acab", "ab"),
        ("abac", 1, "abx", "abx"),  # All were acknowledged, and these are new.
        ("aaaa", 9, "aaaaa", "aaa"),
        ("aaaa", 11, "aaaa", "aaaa"),
        ("aaaa", 1, "aaaaaa", "aa"),
    ],
)
@run_async
async def test_redeliveries_after_a_version_1_receipt(
    fast_close, stored, first_id, resent, expected
):
    receipt = make_version_1_receipt(enumerate(map(str.encode, stored), 7))
    packets = [(True, *pair) for pair in enumerate(map(str.encode, resent), first_id)]
    async with open_scripted_source([*packets, (False, 99, b"!")], receipt=receipt) as (source, _):
        assert (
            b"".join(await receive_payloads(source, len(expected) + 1)).decode() == f"{expected}!"
        )


@run_async
async def test_redeliveries_in_any_order_under_their_packet_ids(fast_close):
    generator = random.Random(0)
    for _ in range(10):
        stored = [(packet_id, generator.choice([b"a", b"b"])) for packet_id in range(2, 10)]
        resent = generator.sample(stored, generator.randint(1, len(stored)))
        packets = [*((True, *message) for message in resent), (True, 10, b"a"), (False, 11, b"b")]
        receipt = make_version_1_receipt(stored)
        async with open_scripted_source(packets, receipt=receipt) as (source, _):
            assert await receive_payloads(source, 2) == [b"a", b"b"]


@run_async
async def test_a_resend_on_the_same_connection_is_dropped_and_acknowledged_once(fast_close):
    packets = [(False, 1, b"a"), (False, 2, b"a"), (True, 1, b"a"), (True, 2, b"a")]
    async with open_scripted_source([*packets, (True, 3, b"a"), (False, 4, b"b")]) as opened:
        source, received = opened
        assert await receive_payloads(source, 4) == [b"a", b"a", b"a", b"b"]
        source.acknowledge(source.receipt())
        await wait_until_async(lambda: received.endswith(b"\xc0\0"))
        assert received[:-2] == b"".join(b"\x40\2\0%c" % number for number in (1, 2, 3, 4))


@pytest.mark.parametrize("rate", [0.5, 3, 30, 300])
def test_steady_senders_are_not_mistaken_for_a_small_window(rate):
    """Each stall costs an fsync. The engine's own checkpoints come each second."""
    estimator, pending_count, stall_count = WindowEstimator(), 0, 0
    for number in range(int(300 * rate)):
        now, pending_count = number / rate, pending_count + 1
        estimator.record_arrival(pending_count, now)
        stall_time, checkpoint_time = estimator.get_stall_time(pending_count, now), now // 1 + 0.999
        is_stalled = stall_time is not None and stall_time < checkpoint_time
        if (time := stall_time if is_stalled else checkpoint_time) < now + 1 / rate:
            estimator.record_acknowledgement(pending_count, 0, time)
            pending_count, stall_count = 0, stall_count + is_stalled
    assert stall_count < 20 + min(rate, 50)


@pytest.mark.parametrize("window", [1, 10, 20])
@pytest.mark.parametrize("round_trip", [0.001, 0.05])
def test_a_small_window_adds_little_delay_to_a_backlog(window, round_trip):
    estimator, now, round_trip_count = WindowEstimator(), 0.0, int(60 / round_trip)
    for _ in range(round_trip_count):
        estimator.record_arrival(window, now)
        now = estimator.get_stall_time(window, now)
        estimator.record_acknowledgement(window, 0, now)
        now += round_trip
    assert now < 1.1 * round_trip_count * round_trip


@run_async
async def test_the_example_config_keeps_qos_0_readings_through_an_outage(broker, sources):
    broker.enable_persistence()
    (await sources.open()).close()
    broker.publish(f"{sources.root}/a", make_payloads(20), bytes, qos=0)
    source = await sources.open()
    assert await receive_payloads(source, 20) == make_payloads(20)
    source.close()  # with no checkpoint
    source = await sources.open()
    assert await sources.receive_remaining(source) == make_payloads(20)
    source.close()
