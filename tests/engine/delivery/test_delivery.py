"""The order, filtering and loss of events on their way to sinks."""

import ast
import asyncio
import json
import random
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import msgpack
import msgspec
import pytest
import zmq
import zmq.asyncio
from prometheus_client import generate_latest

import streamdet
from streamdet.engine.counters import TROUBLE_KINDS
from streamdet.engine.delivery import dead_letters
from streamdet.engine.monitoring import metrics
from streamdet.registry import Registry
from streamdet.transports import SINKS
from streamdet.transports.building import build_transport
from streamdet.transports.contract import Sink
from support.in_process import ListSink, build_engine, build_event, run_engine
from support.processes import find_free_address
from support.transports import run_async, wait_until_async

ALARMS = [build_event("start", index) for index in range(6)]
MIXED_EVENTS = [
    build_event(kind, n) for n, kind in enumerate(["gap", "start", "silent", "resumed", "end"])
]


@pytest.fixture(autouse=True)
def short_close_timeout(monkeypatch):
    monkeypatch.setattr("streamdet.engine.delivery.dispatcher._CLOSE_TIMEOUT", 0.05)


@pytest.fixture
def state_tables(tmp_path):
    return {"state": {"path": tmp_path / "state"}}


async def publish_outage(engine, silent_count):
    """Raise `silent` for many streams, with ALARMS among the events."""
    silent_events = [build_event("silent")] * (silent_count // len(ALARMS))
    for alarm in ALARMS:
        engine.dispatcher.publish(silent_events)
        await asyncio.sleep(0)
        engine.dispatcher.publish([alarm])


def build_list_sink(**keys):
    return build_transport(Registry("", Sink, {"list": ListSink}), {"type": "list", **keys}, "sink")


@run_async
async def test_alarms_reach_an_absent_sink_first_despite_120_000_silent_events(detector):
    address = find_free_address()
    async with run_engine(detector, {"sink": [{"type": "zmq", "bind": address}]}) as engine:
        await publish_outage(engine, 120_000)
        await wait_until_async(lambda: engine.counters.counts["events lost"] == 20_000)
        (outbox,) = engine.dispatcher.outboxes.values()
        await wait_until_async(
            lambda: outbox._health_timeout is None
        )  # the health event has been preempted
        with zmq.asyncio.Context() as context, context.socket(zmq.PULL) as reader:
            reader.connect(address)
            received = [msgpack.unpackb(await reader.recv())["id"] for _ in range(7)]
    assert received == [alarm.id for alarm in ALARMS] + ["silent0"]


@pytest.mark.parametrize("is_cancellable", [True, False])
@run_async
async def test_alarms_overtake_health_events_at_a_slow_sink(detector, is_cancellable):
    sink = ListSink(latency=0.01)
    sink.is_cancellable = is_cancellable
    async with run_engine(detector, {"limits": {"waiting_events": 5000}}, sink=sink) as engine:
        await publish_outage(engine, 120_000)
        await wait_until_async(lambda: len(sink.events) > len(ALARMS))
    assert [event for event in sink.events[:7] if event.event == "start"] == ALARMS


@run_async
async def test_a_short_health_backlog_delays_an_alarm_only_briefly(detector):
    async with run_engine(detector, sink=(sink := ListSink(latency=0.03))) as engine:
        engine.dispatcher.publish([build_event("silent")] * 500 + ALARMS)
        await wait_until_async(lambda: ALARMS[-1] in sink.events)
    assert sink.events.index(ALARMS[-1]) < 4 + len(ALARMS)


@run_async
async def test_an_embedding_program_reads_alarms_first(detector):
    async with streamdet.Engine(detectors={"d": detector}) as engine:
        await publish_outage(engine._engine, 12_000)
        await wait_until_async(lambda: len(engine._sink._detections) == len(ALARMS))
        assert [await anext(engine.events()) for _ in ALARMS] == ALARMS
    assert len([event async for event in engine.events()]) == 12_000


@run_async
async def test_both_queues_survive_a_restart_and_alarms_go_first(detector, state_tables):
    async with run_engine(detector, state_tables, sink=ListSink(is_up=False)) as engine:
        await publish_outage(engine, 3000)
    async with run_engine(detector, state_tables, sink=(sink := ListSink())) as engine:
        await wait_until_async(lambda: len(sink.events) == 3006)
    assert sink.events[:6] == ALARMS and engine.counters.counts["events lost"] == 0


@pytest.mark.parametrize("seed", range(3))
@run_async
async def test_a_sink_that_keeps_up_gets_its_kinds_in_order(detector, seed, monkeypatch):
    # A long delay keeps the order independent of the machine's load.
    monkeypatch.setattr("streamdet.engine.delivery.outbox._MAX_DETECTION_DELAY", 30)
    generator, all_kinds = random.Random(seed), [event.event for event in MIXED_EVENTS]
    kinds = generator.sample(all_kinds, 5 - seed)
    events = [build_event(generator.choice(all_kinds), index) for index in range(3000)]
    async with run_engine(detector, sink=(sink := build_list_sink(event_kinds=kinds))) as engine:
        for start in range(0, len(events), 500):
            engine.dispatcher.publish(events[start : start + 500])
            await wait_until_async(lambda: engine.dispatcher.count_waiting() == {"list": 0})
    assert sink.events == [event for event in events if event.event in kinds]


@run_async
async def test_only_unconfirmed_events_are_sent_again(detector, state_tables):
    async with run_engine(detector, state_tables, sink=(sink := ListSink())) as engine:
        sink.unconfirmed_count = 2
        engine.dispatcher.publish(MIXED_EVENTS)
        await wait_until_async(lambda: len(sink.events) == len(MIXED_EVENTS))
    async with run_engine(detector, state_tables, sink=(second_sink := ListSink())):
        await wait_until_async(lambda: len(second_sink.events) >= 2)
    assert set(second_sink.events) == set(sink.events[-2:])


@run_async
async def test_events_that_a_filter_excludes_are_never_lost(detector):
    (sink := build_list_sink(event_kinds=["start"])).is_up.clear()
    async with run_engine(detector, {"limits": {"waiting_events": 10}}, sink=sink) as engine:
        engine.dispatcher.publish(MIXED_EVENTS + [build_event("silent")] * 99)
        engine.dispatcher.trim(10)
    assert engine.counters.counts["events lost"] == engine.lost_at_stop_count == 1


def test_the_filter_is_checked_and_a_reload_sees_a_change():
    for kinds in [], ["strat"], "start":
        with pytest.raises(streamdet.StreamdetError, match="event_kinds"):
            build_transport(SINKS, {"type": "stdout", "event_kinds": kinds}, "sink")
    table = {"type": "zmq", "bind": "tcp://127.0.0.1:*"}
    filtered = build_transport(SINKS, table | {"event_kinds": ["end"]}, "sink")
    assert filtered.same_as(filtered) and not filtered.same_as(
        build_transport(SINKS, table, "sink")
    )


@run_async
async def test_a_state_file_with_one_queue_of_all_kinds_opens_whole(
    detector, tmp_path, state_tables
):
    manifest = msgpack.packb({"identity": "x", "events": 5, "cursors": {"list": 1}})
    page = msgspec.msgpack.encode(MIXED_EVENTS)
    with closing(sqlite3.connect(tmp_path / "state")) as database, database:
        database.executescript(
            "CREATE TABLE pages (number INTEGER PRIMARY KEY, checksum, head, body);"
            "CREATE TABLE events (until INTEGER PRIMARY KEY, checksum, head);"
            "PRAGMA application_id = 0x53444554; PRAGMA user_version = 1"
        )
        database.execute(
            "INSERT INTO pages VALUES (0, ?, ?, x'')", (zlib.crc32(manifest), manifest)
        )
        database.execute("INSERT INTO events VALUES (5, ?, ?)", (zlib.crc32(page), page))
    async with run_engine(detector, state_tables, sink=ListSink(is_up=False)) as engine:
        engine.dispatcher.publish(MIXED_EVENTS[:1])
    async with run_engine(detector, state_tables, sink=(sink := ListSink())):
        await wait_until_async(lambda: len(sink.events) == 5)
    assert sink.events == MIXED_EVENTS[1:] + MIXED_EVENTS[:1]


@run_async
async def test_dead_letters_are_bounded_and_keep_room_for_detections(
    detector, tmp_path, state_tables, monkeypatch
):
    monkeypatch.setattr(dead_letters, "MAX_BYTES", 6000)
    (path := tmp_path / "state.dead-letters.jsonl").write_bytes(b'{"half a li')
    async with run_engine(detector, state_tables, sink=(sink := ListSink())) as engine:
        sink.host.report_refusal(b"\xff not an event", "too odd")
        for event in [build_event("silent")] * 20 + ALARMS * 3:
            await asyncio.to_thread(sink.host.report_refusal, msgspec.json.encode(event), "no")
    first, *records = map(json.loads, path.read_bytes().splitlines()[1:])
    assert (first["sink"], first["cause"]) == ("list", "too odd")
    assert first["payload"] == "/yBub3QgYW4gZXZlbnQ="
    assert {record["event"]["id"] for record in records} > {alarm.id for alarm in ALARMS}
    assert path.stat().st_size <= 6000 and engine.counters.counts["events refused"] == 39
    assert engine.counters.counts["events lost"] == 38 - len(records)


@run_async
async def test_no_checkpoint_passes_a_dead_letter_that_is_not_on_disk(
    detector, tmp_path, state_tables
):
    (path := tmp_path / "state.dead-letters.jsonl").mkdir()
    async with run_engine(detector, state_tables, sink=(sink := ListSink())) as engine:
        sink.host.report_refusal(msgspec.json.encode(ALARMS[0]), "no")
        engine.dispatcher.publish(ALARMS)
        await wait_until_async(lambda: "checkpoints are failing" in metrics.find_faults(engine))
        path.rmdir()
    assert json.loads(path.read_text())["event"]["id"] == ALARMS[0].id


@run_async
async def test_without_state_a_refused_event_is_logged_and_fails_health(
    detector, caplog, monkeypatch, state_home
):
    async with run_engine(detector, sink=(sink := ListSink())) as engine:
        sink.host.report_refusal(msgspec.json.encode(ALARMS[0]), "no")
        assert metrics.find_faults(engine) == ["a refused event or a failed message was not stored"]
        monkeypatch.setattr(dead_letters, "_FAULT_SECONDS", 0)
        assert metrics.find_faults(engine) == []
    assert engine.counters.counts["events lost"] == 1 and ALARMS[0].id in caplog.text
    assert not state_home.exists()


def find_reported_kinds():
    """The string literals that the runtime passes as a kind of trouble."""
    functions, kinds = {"trouble", "report_trouble", "Loss", "_count_ignored"}, set()
    for path in Path(streamdet.__file__).parent.rglob("*.py"):
        if path.name == "watcher.py":  # it returns its troubles, and has no counters
            continue
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(ast.Attribute(attr=name) | ast.Name(name), [kind, *_]) if (
                    name in functions
                ):
                    pass
                case ast.Subscript(ast.Attribute(attr="counts"), kind):
                    pass
                case _:
                    continue
            literals = [kind.body, kind.orelse] if isinstance(kind, ast.IfExp) else [kind]
            kinds |= {literal.value for literal in literals if isinstance(literal, ast.Constant)}
    return kinds - set(metrics.WORK_COUNTERS)


def test_every_kind_of_trouble_is_exported_as_0_before_its_first_occurrence(detector):
    assert find_reported_kinds() == set(TROUBLE_KINDS)
    exported = generate_latest(metrics.build_registry(build_engine(detector))).decode()
    for kind in TROUBLE_KINDS:
        assert f'streamdet_troubles_total{{kind="{kind}"}} 0.0\n' in exported
