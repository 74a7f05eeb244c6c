"""Scoring takes bounded memory, and new streams are refused before memory runs out."""

import resource
import sys
import tracemalloc
from weakref import WeakSet

import numpy as np
import psutil
import pytest

from streamdet import Detector
from streamdet.engine import memory
from streamdet.engine.config.schema import DetectorBinding
from streamdet.engine.counters import EngineCounters
from streamdet.engine.processing import scorer
from streamdet.engine.processing.stream_table import StreamTable
from streamdet.engine.processing.workers import WorkerPool
from streamdet.plugin import Message, Watcher
from support.examples import NORMAL_AR, TARGET_HMM, make_random_ar, summarise_events
from support.ingestion import Pipeline, score_messages
from support.processes import make_messages


def measure_peak_bytes(function):
    """The result of `function`, and the peak of what it allocated."""
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("host", ["table", "held", "256 workers", "watcher"])
def test_large_message_is_scored_in_bounded_memory(host, monkeypatch):
    monkeypatch.setattr(scorer, "_BATCH_NUMBERS", 2**17)
    monkeypatch.setattr(scorer, "_MAX_BATCH_NUMBERS", 2**18)
    targets = {f"t{number}": make_random_ar(2, seed=number) for number in range(44)}
    detector = Detector(background=NORMAL_AR, targets=targets, threshold=30)
    samples = np.tile(
        np.append(NORMAL_AR.sample(9000, seed=0), targets["t3"].sample(999, seed=0)), 5
    )
    expected = detector.stream("a").update(samples)
    sent = [Message.of("a", samples[:1], index=0), Message.of("a", samples[1:], index=1)]
    workers = WorkerPool(256 if host == "256 workers" else 1)
    table = StreamTable(DetectorBinding(detector), EngineCounters(), None, workers)
    take = Watcher(detector, "a").take if host == "watcher" else table.process
    events, peak_bytes = measure_peak_bytes(lambda: take(sent[::-1] if host == "held" else sent))
    assert events == expected and len(events) >= 9
    assert peak_bytes < 2**22  # In one step, the scores alone would take 18 MB.


def test_long_gap_of_many_channels_is_scored_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(scorer, "_BATCH_NUMBERS", 2**17)
    models = {"background": make_random_ar(1, 16), "targets": {"t": make_random_ar(1, 16, seed=1)}}
    detector = Detector(**models, rule="window", window=50_000, threshold=20)
    table = StreamTable(DetectorBinding(detector), counters := EngineCounters())
    table.process([Message.of("a", np.zeros((1, 16)), index=0)])
    table.process([Message.of("a", np.zeros((1, 16)), index=10**6)])
    (gap, _), peak_bytes = measure_peak_bytes(table.flush)
    assert peak_bytes < 2**21  # The gap's NaNs alone take 6.4 MB.
    assert (gap.event, counters.counts["samples"], counters.counts["missing samples"]) == (
        "gap",
        2,
        0,
    )


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("batch_samples", [1, 97, 1000])
def test_batch_size_changes_no_event_or_count(episode, has_index, batch_samples, monkeypatch):
    detector = Detector(background=NORMAL_AR, targets={"r": TARGET_HMM}, threshold=20, rate=100)
    sent = make_messages("a", episode[:700], 700) + make_messages(
        "a", episode[700:], 2000, first=900
    )
    for message in sent:
        message["time"] = 50 + (message["index"] if has_index else message.pop("index")) / 100
    expected, expected_counts = score_messages(detector, sent)
    monkeypatch.setattr(scorer, "_BATCH_SAMPLES", batch_samples)
    events, counts = score_messages(detector, sent)
    assert summarise_events(events) == summarise_events(expected) and counts == expected_counts
    assert [event.time for event in events] == [event.time for event in expected]


@pytest.mark.parametrize("source_keys", [{}, {"interval": 1}], ids=["tables", "joiner"])
@pytest.mark.parametrize("window", [10, 2000])
def test_new_streams_are_refused_before_memory_runs_out(source_keys, window, monkeypatch, caplog):
    limit_bytes = 12 * 2**20
    detector = Detector(
        background=NORMAL_AR, targets={"r": TARGET_HMM}, threshold=20, rule="window", window=window
    )
    detector.detect(np.zeros(9))
    monkeypatch.setattr(memory, "_accounts", WeakSet())
    monkeypatch.setattr(
        memory, "measure_free_bytes", lambda: limit_bytes - tracemalloc.get_traced_memory()[0]
    )
    pipeline = Pipeline(detector, format="influx", precision="s", **source_keys)
    tables = [pipeline.table, StreamTable(DetectorBinding(detector), EngineCounters())]
    payload = b"m " + b",".join(b"f%d=1" % number for number in range(6000)) + b" 1"

    def score_payload():
        decoded = pipeline.decoder.decode([("t", payload)], 1)
        return [table.process(decoded, 1) for table in tables]

    _, peak_bytes = measure_peak_bytes(score_payload)
    checkpoint_bytes = sum(8 * table.states.width * len(table.states.streams) for table in tables)
    assert peak_bytes + checkpoint_bytes < limit_bytes and "free memory allows" in caplog.text
    stream_count = len(pipeline.table.states.streams)
    assert stream_count + pipeline.counts["refused messages"] == 6000 and stream_count > 10
    pipeline.table.process([Message.of("m/f0", [1.0], index=1)], 2)
    assert pipeline.counts["samples"] == stream_count + 1


def test_silent_streams_are_evicted_when_memory_is_full(detector, monkeypatch):
    monkeypatch.setattr(memory, "measure_free_bytes", lambda: 0)
    table = StreamTable(DetectorBinding(detector), counters := EngineCounters())
    table.process([Message.of(f"s{number}", [0.0]) for number in range(500)], 1)
    table.sweep(100)
    table.process([Message.of("new", [0.0])], 101)
    assert counters.counts["refused messages"] and "new" in table.states.streams


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_free_memory_follows_the_address_space_limit():
    original = resource.getrlimit(resource.RLIMIT_AS)
    limit_bytes = psutil.Process().memory_info().vms + 2**28
    resource.setrlimit(resource.RLIMIT_AS, (limit_bytes, original[1]))
    try:
        assert 2**27 < memory.measure_free_bytes() < 2**28 + 2**24
    finally:
        resource.setrlimit(resource.RLIMIT_AS, original)


CGROUP_FILES = {
    "version 2": {
        "proc/self/cgroup": "0::/parent/child\n",
        "sys/fs/cgroup/parent/child/memory.max": "max\n",
        "sys/fs/cgroup/parent/memory.max": "1000\n",
        "sys/fs/cgroup/parent/memory.current": "900\n",
        "sys/fs/cgroup/parent/memory.stat": "anon 600\ninactive_file 200\nactive_file 100\n",
    },
    "version 1 in a container": {
        "proc/self/cgroup": "5:cpu,cpuacct:/docker/a\n4:memory:/docker/a\n",
        "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
        "sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n",
        "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 300\n",
    },
}


@pytest.mark.parametrize("version", CGROUP_FILES)
def test_cgroup_limit_is_read(tmp_path, version):
    for name, text in CGROUP_FILES[version].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(memory.read_cgroup_free_bytes(tmp_path)) == [400]
