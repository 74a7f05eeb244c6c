"""Messages whose scoring raises, or kills the process."""

import asyncio
import base64
import json
import multiprocessing
import os
import signal
import threading

import numpy as np
import pytest

from streamdet import Detector
from streamdet.engine import isolation
from streamdet.engine.ingest.decoder import Decoder
from streamdet.engine.monitoring import metrics
from streamdet.engine.processing.workers import WorkerPool
from streamdet.io.batch import Batch
from support.examples import summarise_events
from support.in_process import ListSink, ReplayingSource, build_engine, run_engine
from support.processes import make_messages
from support.transports import run_async, wait_until_async

POISON = 666.0

# A forked engine starts in milliseconds, and uses none of this process's threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def kill_process():
    os.kill(os.getpid(), signal.SIGKILL)


def raise_memory_error():
    raise MemoryError


@pytest.fixture
def inject_failure(monkeypatch, detector, episode):
    """Makes a step call `fail` on POISON, after it has changed the streams' state."""
    detector.detect(episode)  # so that forked processes have the kernels
    step = Detector.step

    def inject(fail):
        def failing_step(self, tables, batch):
            result = step(self, tables, batch)
            if (batch.samples == POISON).any():
                fail()
            return result

        monkeypatch.setattr(Detector, "step", failing_step)

    return inject


@pytest.fixture
def tables(tmp_path):
    return {
        "state": {"path": tmp_path / "state"},
        "sink": [{"type": "file", "path": tmp_path / "events"}],
    }


@pytest.fixture
def traffic(episode):
    """Streams a and b carry `episode`. A poison message is among b's, inside its episode."""
    unindexed = [{"stream": "b", "samples": m["samples"]} for m in make_messages("b", episode)]
    sent = [m for pair in zip(make_messages("a", episode), unindexed, strict=True) for m in pair]
    return [*sent[:11], {"stream": "b", "samples": [1.0, POISON]}, *sent[11:]]


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_dead_samples(directory):
    records = read_lines(directory / "state.dead-letters.jsonl")
    return [np.frombuffer(base64.b64decode(r["message"]["samples"])).tolist() for r in records]


def assert_other_messages_are_scored(directory, detector, episode):
    for name in "ab":
        events = [event for event in read_lines(directory / "events") if event["stream"] == name]
        assert summarise_events(events) == summarise_events(detector.detect(episode))


async def score_all(detector, tables, sent, **options):
    source = ReplayingSource(sent)
    async with run_engine(detector, tables, source, **options) as engine:
        await wait_until_async(lambda: source.position == len(sent))
    return engine


def run_until_success(detector, tables, sent):
    """Restart an engine process as a supervisor does. Returns the exit codes."""
    exit_codes = []
    while 0 not in exit_codes and len(exit_codes) < 8:
        process = multiprocessing.get_context("fork").Process(
            target=lambda: asyncio.run(score_all(detector, tables, sent)), daemon=True
        )
        process.start()
        process.join(60)
        exit_codes.append(process.exitcode)
    return exit_codes


@pytest.mark.parametrize("first_batch_size", [0, 10])
@run_async
async def test_a_message_that_raises_is_set_aside(
    detector, episode, tables, traffic, tmp_path, inject_failure, first_batch_size
):
    inject_failure(raise_memory_error)
    await score_all(detector, tables, traffic[:first_batch_size])
    engine = await score_all(detector, tables, traffic)
    assert_other_messages_are_scored(tmp_path, detector, episode)
    assert read_dead_samples(tmp_path) == [[1.0, POISON]]
    assert engine.counters.counts["messages set aside"] == 1
    assert engine.counters.counts["samples"] == 2 * len(episode) - 256 * first_batch_size
    assert "dead letters wait in" in metrics.find_faults(engine)[-1]


@run_async
async def test_a_transient_failure_loses_nothing(detector, episode, inject_failure):
    samples, failures = np.where(np.arange(len(episode)) == 1500, POISON, episode), [1, 2]
    expected = detector.detect(samples)
    inject_failure(lambda: failures and failures.pop() and raise_memory_error())
    engine = await score_all(detector, {}, make_messages("a", samples), sink=(sink := ListSink()))
    assert summarise_events(sink.events) == summarise_events(expected) and not failures
    assert engine.counters.counts["messages set aside"] == 0


def test_a_failed_step_returns_only_after_every_worker(monkeypatch, detector):
    has_failed, has_returned, finished_parts = threading.Event(), threading.Event(), []

    def step(self, tables, batch):
        if batch.rows[0] == 0:
            has_failed.set()
            raise MemoryError
        assert has_failed.wait(9)
        finished_parts.append(has_returned.wait(0.1))  # It times out unless the caller races it.

    monkeypatch.setattr(Detector, "step", step)
    batch = Batch(np.arange(2), np.arange(3), np.zeros(2, int), np.zeros(2), np.zeros((2, 1)))
    with pytest.raises(MemoryError):
        (workers := WorkerPool(2)).step(detector, [], batch)
    has_returned.set()
    workers.close()
    assert finished_parts == [False]


@run_async
async def test_two_workers_roll_back_a_failed_batch(
    detector, episode, tables, traffic, tmp_path, inject_failure
):
    inject_failure(raise_memory_error)
    await score_all(detector, tables, traffic, workers=2)
    assert_other_messages_are_scored(tmp_path, detector, episode)
    assert read_dead_samples(tmp_path) == [[1.0, POISON]]


@pytest.mark.parametrize("release", ["message", "timeout", "stop"])
@run_async
async def test_a_failure_is_attributed_to_the_buffered_message(
    detector, tables, tmp_path, inject_failure, release
):
    inject_failure(raise_memory_error)
    values = {0: 0.0, 2: POISON, 3: 3.0} | ({1: 1.0} if release == "message" else {})
    sent = [{"stream": "a", "index": index, "samples": x} for index, x in values.items()]
    tables["limits"] = {"reorder_seconds": 0.01 if release == "timeout" else 99}
    async with run_engine(detector, tables, ReplayingSource(sent)) as engine:
        await wait_until_async(
            lambda: release == "stop" or engine.counters.counts["messages set aside"]
        )
    assert read_dead_samples(tmp_path) == [[POISON]]
    assert engine.counters.counts["samples"] == len(sent) - 1


@run_async
async def test_no_checkpoint_covers_a_batch_that_had_no_savepoint(
    detector, episode, tables, traffic, tmp_path, inject_failure, monkeypatch
):
    inject_failure(raise_memory_error)
    monkeypatch.setattr(isolation, "_MAX_SAVEPOINT_BYTES", 0)
    engine = build_engine(detector, tables, source := ReplayingSource())
    run_task = asyncio.create_task(engine.run())
    await engine.ready.wait()
    async with engine.checkpointer.lock:  # so that a checkpoint is pending at the failure
        checkpoint = asyncio.create_task(engine.checkpointer.checkpoint())
        source.payloads = ReplayingSource(traffic).payloads
        await wait_until_async(lambda: source.position)
    await checkpoint
    with pytest.RaisesGroup(MemoryError):
        await run_task
    assert engine.checkpointer.store.manifest.receipts.get("replay", b"0") == b"0"
    await score_all(detector, tables, traffic)
    assert_other_messages_are_scored(tmp_path, detector, episode)
    assert read_dead_samples(tmp_path) == [[1.0, POISON]]


def test_a_message_that_kills_the_process_is_set_aside(
    detector, episode, tables, traffic, tmp_path, inject_failure
):
    inject_failure(kill_process)
    assert run_until_success(detector, tables, traffic) == [-9, -9, -9, 0]
    assert_other_messages_are_scored(tmp_path, detector, episode)
    assert read_dead_samples(tmp_path) == [[1.0, POISON]]


def test_a_payload_that_kills_the_decoder_is_set_aside(
    detector, episode, tables, traffic, tmp_path, monkeypatch
):
    detector.detect(episode)
    decode, poison = Decoder.decode, ReplayingSource(traffic).payloads[11]

    def failing_decode(self, deliveries, now):
        if (None, poison) in deliveries:
            kill_process()
        return decode(self, deliveries, now)

    monkeypatch.setattr(Decoder, "decode", failing_decode)
    assert run_until_success(detector, tables, traffic) == [-9, -9, -9, 0]
    assert_other_messages_are_scored(tmp_path, detector, episode)
    (record,) = read_lines(tmp_path / "state.dead-letters.jsonl")
    assert base64.b64decode(record["message"]["payload"]) == poison


def test_a_message_that_survives_its_third_attempt_is_scored(
    detector, tables, tmp_path, inject_failure
):
    def kill_twice():
        with (tmp_path / "attempts").open("ab", buffering=0) as file:
            if file.write(b".") and file.tell() <= 2:
                kill_process()

    inject_failure(kill_twice)
    assert run_until_success(detector, tables, [{"stream": "a", "samples": POISON}]) == [-9, -9, 0]
    assert not (tmp_path / "state.dead-letters.jsonl").exists()
    assert not any((tmp_path / "state.crash-marker").read_bytes())


@run_async
async def test_isolation_ends_after_enough_messages(detector, tables, tmp_path, monkeypatch):
    monkeypatch.setattr(isolation, "_ISOLATED_MESSAGES", 5)
    (marker := tmp_path / "state.crash-marker").write_bytes(b"\1")
    tables["state"]["every"] = 0.01
    async with run_engine(detector, tables, source := ReplayingSource()) as engine:
        while marker.read_bytes()[0]:
            source.payloads += ReplayingSource([{"stream": "a", "samples": 0.0}]).payloads
            await wait_until_async(lambda: source.position == len(source.payloads))
    assert engine.counters.counts["samples"] == len(source.payloads) > 5
