"""The recorder: what it saves, under which label, and within which limits."""

import asyncio
import itertools
import json
import shutil
import threading
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pytest

import streamdet
from streamdet import AR, Engine, Event
from streamdet.engine.config.schema import DetectorBinding, RecorderSettings
from streamdet.engine.counters import EngineCounters
from streamdet.engine.monitoring import episode_files
from streamdet.engine.monitoring.episode_files import Episode, EpisodeFiles
from streamdet.engine.monitoring.recorder import Recorder
from streamdet.engine.processing.stream_table import StreamTable
from streamdet.transports.payloads import Message
from support.examples import NORMAL_AR, make_random_ar, make_random_hfhmm
from support.processes import wait_until

HUM = AR(intercept=0.0, coefficients=[-0.6, -0.3], variance=3.0)
KNOCK = AR(intercept=0.0, coefficients=[0.1, 0.6], variance=6.0)
CUT_INDEX = 1100  # After the `start`, and before the first `label`.


class SavedRecording(NamedTuple):
    label: str
    metadata: dict
    samples: np.ndarray
    context: np.ndarray


@pytest.fixture(scope="module")
def two_targets():
    return streamdet.Detector(
        background=NORMAL_AR, targets={"hum": HUM, "knock": KNOCK}, threshold=20
    )


@pytest.fixture(scope="module")
def knock(two_targets):
    """Samples with one episode, which starts as "hum" and ends as "knock"; and its slice."""
    parts = (NORMAL_AR, 1000), (HUM, 40), (KNOCK, 1500), (NORMAL_AR, 1500)
    samples = np.concatenate([model.sample(n, seed) for seed, (model, n) in enumerate(parts)])
    start, label, end = two_targets.detect(samples)
    assert (start.label, label.label, end.label) == ("hum", "knock", "knock")
    assert start.index < CUT_INDEX < label.index
    return samples, slice(start.onset, end.onset)


def split_messages(samples, first=0, size=100, stream="a"):
    return [
        (stream, first + offset, samples[offset : offset + size])
        for offset in range(0, len(samples), size)
    ]


def run_engine(detector, messages, directory, state=None, **settings):
    async def run():
        config = {"recorder": {"path": directory, **settings}}
        config |= {"state": {"path": state}} if state else {}
        async with Engine(config, detectors={"pump": detector}) as engine:
            for stream, index, samples in messages:
                await engine.send(stream, samples, index=index)
                await asyncio.sleep(0)
        return [event async for event in engine.events()], Counter(engine.counts)

    return asyncio.run(run())


@pytest.fixture
def record_run(tmp_path, two_targets):
    """Runs an engine that keeps its state, and returns all the recordings so far."""

    def record(messages, detector=two_targets, **settings):
        run_engine(detector, messages, tmp_path / "r", tmp_path / "state", **settings)
        return read_recordings(tmp_path / "r")

    return record


def read_recordings(directory):
    recordings = []
    for path in directory.glob("*/*/*.npy"):
        context = path.parent / "around" / path.name
        metadata = json.loads(context.with_suffix(".json").read_text())
        recordings.append(
            SavedRecording(path.parent.name, metadata, np.load(path), np.load(context))
        )
    assert len(list(directory.glob("*/*/around/*"))) == 2 * len(recordings)
    return sorted(recordings, key=lambda saved: saved.metadata["onset"])


def assert_recording(saved, label, samples, *, complete):
    assert (saved.label, saved.metadata["complete"]) == (label, complete)
    np.testing.assert_array_equal(saved.samples, samples)


@pytest.mark.parametrize("size", [7, 10_000])
def test_each_episode_is_saved_exactly(tmp_path, detector, episode, size):
    live = np.concatenate([NORMAL_AR.sample(9000, seed=5), episode[:2300], episode, episode[:1500]])
    messages = split_messages(live, 0, size, "../../a") + split_messages(episode, stream="b")
    events, _ = run_engine(detector, messages, tmp_path / "r", before=300, streams="../*")
    edges = [event.onset for event in events if event.stream != "b" and event.score] + [len(live)]
    recordings = read_recordings(tmp_path / "r")
    assert len(recordings) == 3 and [path.name for path in tmp_path.iterdir()] == ["r"]
    for saved, onset, stop in zip(recordings, edges[::2], edges[1::2], strict=True):
        # With one target the label is certain, even for the episode that the stop cuts.
        assert_recording(saved, "rough", live[onset:stop], complete=stop < len(live))
        np.testing.assert_array_equal(saved.context, live[onset - 300 : stop + 1000])
        assert saved.metadata["first"] == onset - 300
        assert saved.metadata["events"][0]["event"] == "start"


def test_channels_a_long_gap_and_the_limits(tmp_path):
    target = make_random_hfhmm(3, 1, 2, seed=1)
    detector = streamdet.Detector(
        background=make_random_ar(1, 2), targets={"..": target}, threshold=9
    )
    x = target.sample(900, seed=0)
    messages = split_messages(x) + split_messages(x, 10**9) + split_messages(x[:300], stream="b")
    (start, *_), _ = run_engine(detector, messages, tmp_path / "short", longest=500)
    shapes = {saved.samples.shape for saved in read_recordings(tmp_path / "short")}
    assert shapes == {(500, 2), (300 - start.onset, 2)}
    _, counts = run_engine(detector, messages, tmp_path / "full", folder_bytes=99)
    assert counts["episodes not recorded"] == 2
    _, counts = run_engine(detector, messages, tmp_path / "small", memory_bytes=2000)
    assert counts["recordings cut short"]
    assert len(read_recordings(tmp_path / "small")) + counts["episodes not recorded"] == 2


@pytest.mark.parametrize(("stop", "label"), [(CUT_INDEX, "@unlabelled"), (2000, "knock")])
def test_a_stop_never_uses_the_provisional_label(tmp_path, two_targets, knock, stop, label):
    samples, span = knock
    run_engine(two_targets, split_messages(samples[:stop]), tmp_path)
    (saved,) = read_recordings(tmp_path)
    assert_recording(saved, label, samples[span.start : stop], complete=False)


def test_a_sender_restart_never_uses_the_provisional_label(tmp_path, two_targets, knock):
    samples, span = knock
    messages = split_messages(samples[:CUT_INDEX]) + split_messages(samples[500:])
    run_engine(two_targets, messages, tmp_path)
    second, first = read_recordings(tmp_path)
    assert_recording(first, "@unlabelled", samples[span.start : CUT_INDEX], complete=False)
    assert_recording(second, "knock", samples[span], complete=True)


def test_expiry_never_uses_the_provisional_label(tmp_path, two_targets, knock):
    samples, span = knock
    table = StreamTable(DetectorBinding(two_targets), EngineCounters())
    table.scorer.observers = [recorder := Recorder(RecorderSettings(tmp_path), EngineCounters())]
    table.process([Message.of("a", samples[:CUT_INDEX])])
    assert table.sweep(1e9)[-1].event == "end"
    recorder.close()
    (saved,) = read_recordings(tmp_path)
    assert_recording(saved, "@unlabelled", samples[span.start : CUT_INDEX], complete=False)
    assert not (tmp_path / episode_files.MANIFEST_NAME).exists()


def test_a_changed_detector_does_not_label_the_old_recording(record_run, two_targets, knock):
    samples, span = knock
    record_run(split_messages(samples[:CUT_INDEX]))
    changed = two_targets.replace(threshold=21)
    old, new = record_run(split_messages(samples[CUT_INDEX:], CUT_INDEX), changed)
    assert_recording(old, "@unlabelled", samples[span.start : CUT_INDEX], complete=False)
    assert new.label == "knock" and new.metadata["onset"] >= CUT_INDEX


@pytest.mark.parametrize(
    ("stops", "size"),
    [([CUT_INDEX], 100), ([CUT_INDEX, CUT_INDEX, 2000], 10_000), ([2545], 10_000)],
)
def test_an_episode_is_saved_completely_across_engine_restarts(record_run, knock, stops, size):
    samples, span = knock
    for first, stop in itertools.pairwise([0, *stops, len(samples)]):
        (saved,) = record_run(split_messages(samples[first:stop], first, size), before=300)
    assert_recording(saved, "knock", samples[span], complete=True)
    np.testing.assert_array_equal(saved.context, samples[span.start - 300 : span.stop + 1000])
    assert [event["event"] for event in saved.metadata["events"]] == ["start", "label", "end"]


@pytest.mark.parametrize("damage", ["removed", "manifest"])
def test_the_rest_is_saved_if_the_first_part_is_lost(tmp_path, record_run, knock, damage):
    samples, span = knock
    record_run(split_messages(samples[:CUT_INDEX]))
    if damage == "removed":
        shutil.rmtree(tmp_path / "r")
    else:
        (tmp_path / "r" / episode_files.MANIFEST_NAME).write_text("[{")
    *earlier, saved = record_run(split_messages(samples[CUT_INDEX:], CUT_INDEX))
    assert_recording(saved, "knock", samples[CUT_INDEX : span.stop], complete=False)
    assert [part.label for part in earlier] == ["@unlabelled"] * (damage == "manifest")


@pytest.mark.parametrize("has_restart", [False, True])
def test_a_recording_cut_by_a_gap_gets_the_final_label(record_run, knock, has_restart):
    samples, span = knock
    before, after = split_messages(samples[:CUT_INDEX]), split_messages(samples[CUT_INDEX:], 10**9)
    for messages in [before, after] if has_restart else [before + after]:
        (saved,) = record_run(messages)
    assert_recording(saved, "knock", samples[span.start : CUT_INDEX], complete=False)
    assert saved.metadata["events"][-1]["event"] == "end"


def test_a_recording_cut_by_longest_gets_the_final_label(record_run, knock):
    samples, span = knock
    record_run(split_messages(samples[:CUT_INDEX]), longest=50)
    # The directory is full by now, which must not keep the recording unlabelled.
    (saved,) = record_run(
        split_messages(samples[CUT_INDEX:], CUT_INDEX), longest=50, folder_bytes=0
    )
    assert_recording(saved, "knock", samples[span][:50], complete=False)


def save_episode(files, number):
    start = Event(id=str(number), detector="d", stream="s", event="start", index=0, onset=0)
    events = (msgspec.structs.replace(start, label="x"),)
    episode = Episode(events=events, first=0, onset=0, rate=None, has_provisional_start=False)
    files.save(episode, np.zeros((10, 1)), None)


def test_a_full_directory_is_scanned_once_for_many_episodes(tmp_path, monkeypatch):
    scanned, rglob = [], Path.rglob
    monkeypatch.setattr(Path, "rglob", lambda *args: scanned.append(args) or rglob(*args))
    (tmp_path / "old.npy").write_bytes(bytes(5000))
    files = EpisodeFiles(
        RecorderSettings(tmp_path, folder_bytes=5000), counters := EngineCounters()
    )
    for number in range(200):
        save_episode(files, number)
    files.close([])
    assert (len(scanned), counters.counts["episodes not recorded"]) == (1, 200)


def test_freed_space_is_used_after_the_scan_interval(tmp_path, monkeypatch):
    monkeypatch.setattr(episode_files, "_MIN_SCAN_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(episode_files, "_SCAN_INTERVAL_RATIO", 0)
    (tmp_path / "old.npy").write_bytes(bytes(5000))
    files = EpisodeFiles(
        RecorderSettings(tmp_path, folder_bytes=5000), counters := EngineCounters()
    )
    save_episode(files, 0)
    wait_until(lambda: counters.counts["episodes not recorded"])
    (tmp_path / "old.npy").unlink()
    save_episode(files, 1)
    files.close([])
    assert [path.name for path in tmp_path.glob("d/x/*.npy")] == ["s-0-1.npy"]


@pytest.mark.parametrize(("write_timeout", "saved_count"), [(60, 1), (0, 0)])
def test_a_stop_interrupts_a_long_scan(tmp_path, monkeypatch, write_timeout, saved_count):
    is_scanning, deadline = threading.Event(), time.monotonic() + 30

    def list_files_slowly(*_):
        is_scanning.set()
        while time.monotonic() < deadline:
            yield tmp_path / "absent.npy"

    monkeypatch.setattr(Path, "rglob", list_files_slowly)
    monkeypatch.setattr(episode_files, "_SCAN_CLOSE_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(episode_files, "_WRITE_CLOSE_TIMEOUT_SECONDS", write_timeout)
    files = EpisodeFiles(RecorderSettings(tmp_path), counters := EngineCounters())
    assert is_scanning.wait(30)
    save_episode(files, 0)
    files.close([])
    assert time.monotonic() < deadline
    assert len(read_recordings(tmp_path)) == saved_count
    assert counters.counts["episodes not recorded"] == 1 - saved_count
