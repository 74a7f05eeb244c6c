"""The engine in operation: signals, crashes, full disks and overload."""

import asyncio
import json
import resource
import signal
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import msgpack
import numpy as np
import pytest
import zmq
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import streamdet
from streamdet.engine.checkpoint import snapshots
from streamdet.engine.checkpoint.store import VERSION
from streamdet.engine.config_loader import parse_config
from streamdet.engine.loop import Engine
from streamdet_tools.cli import main
from support.examples import NORMAL_AR, TARGET_HMM, make_random_hfhmm, summarise_events
from support.in_process import ListSink, ReplayingSource, run_engine
from support.processes import (
    find_free_address,
    find_free_port,
    make_messages,
    open_zmq_socket,
    push_payloads,
    wait_until,
)
from support.transports import run_async, wait_until_async

STATE = '[state]\npath = "state"\nevery = 0.05\n'
HTTP = "[http]\nport = 0\n"
SOURCE = '[[source]]\ntype = "zmq"\nbind = "tcp://127.0.0.1:*"\n'
DETECTOR = '[[detector]]\nfile = "pump.detector"\n'


def wait_for_checkpoint(engine, samples, address, last_message):
    """Resend `last_message` until a checkpoint that began after all scoring is complete."""
    wait_until(lambda: engine.get_metric("streamdet_samples_total") == samples)
    name = "streamdet_checkpoints_total"
    expected_count = engine.get_metric(name) + 2
    wait_until(
        lambda: push_payloads(address, [last_message]) or engine.get_metric(name) >= expected_count
    )


def test_a_crash_inside_an_episode_and_a_change_of_workers(engines, detector, episode):
    sent = [message for name in "abc" for message in make_messages(name, episode, 500)]
    engine, address = engines.start_with_zmq_source(STATE + HTTP, options=["--workers", "2"])
    push_payloads(address, [message for message in sent if message["index"] < 1500])
    wait_for_checkpoint(engine, 4500, address, sent[2])
    engine.process.kill()
    restarted, address = engines.start_with_zmq_source(STATE)
    push_payloads(address, [message for message in sent if message["index"] >= 1000])
    events = engine.read_events() + restarted.stop()
    for name in "abc":
        expected = detector.stream(name).update(episode)
        assert summarise_events(e for e in events if e["stream"] == name) == summarise_events(
            expected
        )


def test_events_wait_on_disk_through_a_crash(engines, detector, episode):
    sink_address = find_free_address()
    config_text = f'{STATE}{HTTP}[[sink]]\ntype = "zmq"\nbind = "{sink_address}"\n'
    engine, address = engines.start_with_zmq_source(config_text)
    push_payloads(address, make_messages("a", episode))
    wait_for_checkpoint(engine, len(episode), address, make_messages("a", episode)[-1])
    assert engine.get_metric("streamdet_waiting_events") == 2
    engine.process.kill()
    engine.process.wait()
    engines.start_with_zmq_source(config_text)
    with open_zmq_socket(zmq.PULL, connect=sink_address) as receiver:
        assert summarise_events(msgpack.unpackb(receiver.recv()) for _ in "12") == summarise_events(
            detector.detect(episode)
        )


def test_a_damaged_state_file_is_reported_and_not_modified(engines, tmp_path, episode):
    engine, address = engines.start_with_zmq_source(STATE)
    push_payloads(address, make_messages("a", episode[:1500]))
    second = CliRunner().invoke(main, ["run", str(engine.config)])
    assert second.exit_code == 2 and "another engine is using it" in second.stderr
    engine.stop()
    path = tmp_path / "state"
    original = path.read_bytes()

    def apply_statement(statement):
        path.write_bytes(original)
        with closing(sqlite3.connect(path)) as database, database:
            database.execute(statement)
        return path.read_bytes()

    for content, cause in [
        (b"not a database" * 99, "damaged"),
        (original[: len(original) // 2], "damaged"),
        (apply_statement("UPDATE pages SET body = zeroblob(length(body))"), "checksum"),
        (apply_statement("DELETE FROM pages WHERE number > 0"), "missing"),
        (apply_statement(f"PRAGMA user_version = {VERSION + 1}"), "upgrade streamdet"),
    ]:
        path.write_bytes(content)
        result = CliRunner().invoke(main, ["run", str(engine.config)])
        assert result.exit_code == 2 and cause in result.stderr and str(path) in result.stderr
        assert path.read_bytes() == content


def test_scoring_and_the_last_checkpoint_survive_a_full_disk(engines, detector, episode):
    engine, address = engines.start_with_zmq_source(STATE + HTTP)
    pid, unlimited = engine.process.pid, resource.RLIM_INFINITY
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (100_000, unlimited))
    push_payloads(address, [{"stream": f"s{n}", "samples": 0.0} for n in range(2000)])
    engine.wait_for_log("the disk is full")
    push_payloads(address, make_messages("a", episode[:1500], 500))
    assert engine.read_events(1)[0]["event"] == "start" and engine.get("/health")[0] == 503
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    engine.wait_for_log("checkpoints are being written again")
    wait_for_checkpoint(engine, 3500, address, make_messages("a", episode[:1500], 500)[-1])
    engine.process.kill()
    restarted, address = engines.start_with_zmq_source(STATE + HTTP)
    assert restarted.get_metric("streamdet_streams") == 2001
    push_payloads(address, make_messages("a", episode[1500:], first=1500))
    assert summarise_events(engine.read_events() + restarted.stop()) == summarise_events(
        detector.detect(episode)
    )


def test_a_reload_keeps_unchanged_detectors_and_rejects_invalid_configs(
    engines, tmp_path, detector, episode
):
    detector.save(tmp_path / "other.detector")
    engine, address = engines.start_with_zmq_source(
        f'{STATE}{DETECTOR}[[detector]]\nfile = "other.detector"\n'
    )
    push_payloads(address, make_messages("a", episode[:1500], 500))
    engine.read_events(2)
    original = engine.config.read_text()
    for invalid, cause in [
        (original + "colour = 1", "`colour`"),
        (original + '[[sink]]\ntype = "file"\npath = "no/such/directory"', "no/such/directory"),
    ]:
        engine.config.write_text(invalid)
        engine.process.send_signal(signal.SIGHUP)
        engine.wait_for_log(cause)
    assert engine.log.count("the old setup is kept") == 2

    new = streamdet.Detector(background=NORMAL_AR, targets={"rough": TARGET_HMM}, threshold=30)
    new.save(tmp_path / "other.detector")
    new_address = find_free_address()
    sinks = '[[sink]]\ntype = "stdout"\n[[sink]]\ntype = "file"\npath = "events"\n'
    engine.config.write_text(original.replace(address, new_address) + sinks)
    engine.process.send_signal(signal.SIGHUP)
    engine.wait_for_log("streamdet reloaded")
    push_payloads(new_address, [{"stream": "a", "samples": episode[1500:].tolist()}])
    events = engine.stop()
    assert summarise_events(e for e in events if e["detector"] == "pump") == summarise_events(
        detector.detect(episode)
    )
    _, end, *new_events = (event for event in events if event["detector"] == "other")
    assert end["event"] == "end" and summarise_events(new_events) == summarise_events(
        new.detect(episode[1500:])
    )
    assert list(map(json.loads, (tmp_path / "events").read_text().splitlines())) == events[2:]


def test_metrics_health_and_silence(engines, episode):
    engine, address = engines.start_with_zmq_source(HTTP + "[limits]\nsilent_seconds = 0.3\n")
    assert engine.url.startswith("http://127.0.0.1:")
    push_payloads(address, [b"?", *make_messages("a", episode[:500])])
    assert engine.read_events(1)[0]["event"] == "silent"
    families = text_string_to_metric_families(engine.get("/metrics")[1])
    values = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
    assert values["streamdet_samples_total",] == 500
    assert values["streamdet_troubles_total", "bad messages"] == 1
    assert values["streamdet_silent_streams", "pump"] == 1
    assert engine.get("/health") == (200, '{"ok": true, "faults": []}')
    assert engine.get("/metrics", Host="rebound.example")[0] == 403
    push_payloads(address, make_messages("a", episode[500:600], first=500))
    assert engine.read_events(2)[1]["event"] == "resumed"


@pytest.mark.slow
def test_a_flood_starves_no_other_stream_and_each_loss_is_counted(engines, tmp_path, episode):
    slow = make_random_hfhmm(300, 30, seed=0)
    streamdet.Detector(background=slow, targets={"t": slow}, threshold=9).save(tmp_path / "s.d")
    address = find_free_address()
    engine = engines.start(
        f'[[source]]\ntype = "zmq"\nsocket = "sub"\nbind = "{address}"\n{HTTP}'
        f'{DETECTOR}streams = "a"\n'
        '[[detector]]\nfile = "s.d"\nstreams = "flood"\n[limits]\nshed_seconds = 0.002\n'
    )
    noise = {"stream": "flood", "samples": np.zeros(2000).tobytes(), "dtype": "<f8"}
    quiet = make_messages("a", episode, 10)
    with open_zmq_socket(zmq.XPUB, connect=address) as publisher:
        publisher.recv()
        for index, message in enumerate(quiet):
            for item in [noise] * 10 + [message]:
                publisher.send(msgpack.packb(item))
            if index % 20 == 0:  # keep at most 60 groups of 11 in flight, below the high-water mark
                count = 11 * (index - 40)
                wait_until(
                    lambda count=count: engine.get_metric("streamdet_messages_total") >= count
                )
        assert [event["event"] for event in engine.read_events(2)] == ["start", "end"]
    assert engine.get_metric("streamdet_backlog_bytes") > 0 and "messages shed" in engine.log
    wait_until(lambda: engine.get_metric("streamdet_messages_total") == 11 * len(quiet))
    wait_until(lambda: engine.get_metric("streamdet_backlog_bytes") == 0)
    scored = (engine.get_metric("streamdet_samples_total") - len(episode)) / 2000
    assert scored + engine.get_metric("streamdet_troubles_total") == 10 * len(quiet)


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        (SOURCE + DETECTOR + "[limits]\nstreams = 0", "limits.streams"),
        (SOURCE + DETECTOR + '[state]\npath = "no/such/state"', "`path`"),
        (SOURCE + DETECTOR + "[http]\nprot = 1", "`prot`"),
        (SOURCE + '[[detector]]\nfile = "gone.detector"', "detector 1: `file`"),
        (SOURCE + DETECTOR + DETECTOR, "detector 2: `file`"),
        (SOURCE + SOURCE + DETECTOR, "source 2"),
        (SOURCE + 'format = "xml"\n' + DETECTOR, "format"),
        (DETECTOR, "`source`"),
    ],
)
def test_check_names_the_key(engines, tmp_path, text, expected_text):
    (config := tmp_path / "engine.toml").write_text(SOURCE + DETECTOR + STATE)
    result = CliRunner().invoke(main, ["check", str(config)])
    assert result.exit_code == 0 and "pump" in result.stdout and not (tmp_path / "state").exists()
    config.write_text(text)
    result = CliRunner().invoke(main, ["check", str(config)])
    assert result.exit_code == 2 and expected_text in result.stderr


def test_a_failed_reload_closes_no_transport(engines, tmp_path, episode):
    (tmp_path / "out").mkdir()
    engine, address = engines.start_with_zmq_source(
        HTTP + '[[sink]]\ntype = "file"\npath = "out/events"\n'
    )
    (tmp_path / "out").rename(tmp_path / "moved")
    engine.config.write_text(engine.config.read_text().replace("out/", "typo/"))
    engine.process.send_signal(signal.SIGHUP)
    engine.wait_for_log("typo/events")
    (tmp_path / "moved").rename(tmp_path / "out")
    push_payloads(address, make_messages("a", episode))
    engine.stop()
    assert len((tmp_path / "out/events").read_text().splitlines()) == 2


def test_a_reload_replaces_a_source_that_never_connected(engines):
    source = (
        f'[[source]]\ntype = "mqtt"\nurl = "mqtt://127.0.0.1:{find_free_port()}"\ntopic = "#"\n'
    )
    engine = engines.start(source, ready=False)
    engine.wait_for_log("cannot reach the broker")
    engine.config.write_text(SOURCE + DETECTOR)
    engine.process.send_signal(signal.SIGHUP)
    engine.wait_for_log("streamdet ready")


def test_shutdown_saves_acknowledged_but_unscored_messages(broker, tmp_path, monkeypatch):
    monkeypatch.setattr("streamdet.engine.ingest.consumer._DRAIN_SECONDS", 0)
    streamdet.Detector(background=NORMAL_AR, targets={"t": TARGET_HMM}, threshold=9).save(
        tmp_path / "d"
    )
    source = {"type": "mqtt", "url": broker.url, "topic": "#", "version": "3.1.1"}
    tables = {"source": [source], "detector": [{"file": "d"}], "state": {"path": "state"}}

    async def run(is_stalled):
        engine = Engine(parse_config(tables, directory=tmp_path))
        run_task = asyncio.create_task(engine.run())
        await engine.ready.wait()
        (consumer,) = engine.consumers.values()
        if is_stalled:
            consumer.task.cancel()  # as if scoring had fallen far behind
            await asyncio.to_thread(broker.publish, "a", [{"samples": 0.0}] * 300)
            await asyncio.wait_for(consumer.source.wait(), 20)
        else:
            await wait_until_async(lambda: engine.counters.counts["samples"] >= 300)
        engine.stop()
        await run_task
        has_saved_backlog = bool(engine.checkpointer.store.manifest.backlog_pages)
        return engine.counters.counts["samples"], has_saved_backlog

    assert asyncio.run(run(is_stalled=True)) == (0, True)
    assert asyncio.run(run(is_stalled=False)) == (300, False)


@run_async
async def test_a_restart_does_not_postpone_expiry(detector, episode, tmp_path, monkeypatch):
    limits = {"silent_seconds": 0.1, "expire_seconds": 500}
    tables = {"state": {"path": tmp_path / "state"}, "limits": limits}
    source = ReplayingSource(make_messages("a", episode[:1500]))
    async with run_engine(detector, tables, source, sink := ListSink()):
        await wait_until_async(lambda: len(sink.events) == 2)
    later_clock = SimpleNamespace(time=lambda: time.time() + 1000, monotonic=time.monotonic)
    monkeypatch.setattr(snapshots, "time", later_clock)
    async with run_engine(detector, tables, source, sink):
        await wait_until_async(lambda: len(sink.events) == 3)
    assert [event.event for event in sink.events] == ["start", "silent", "end"]
