"""Files, checkpoints and Watcher states that the first release wrote still open, and continue.

Only public names appear here, so that a change of layout needs a migration and no change of test.
"""

import asyncio
import contextlib
import json
import math
import subprocess
import time
from pathlib import Path
from unittest.mock import ANY

import msgpack
import numpy as np
import pytest

import streamdet
import streamdet_tools
from streamdet.plugin import Watcher
from support import release_replay as replay
from support.examples import assert_within_tolerance
from support.processes import COMMAND
from support.release_replay import FIXTURE_DIRECTORY, SCORED_RANGE, convert_events, load_detector

MODELS = replay.read_json("models.json")
DETECTORS = replay.read_json("detectors.json")
CHECKPOINT = replay.read_json("checkpoint.json.gz")
STREAMS = CHECKPOINT["streams"]
INPUTS = replay.read_arrays("inputs.npz")
SCORES = replay.read_arrays("scores.npz")
WATCHER_STATES = msgpack.unpackb(replay.read_fixture("watchers.msgpack.gz"))
FIRST_MISSING_INDEX = 960
MQTT_STREAM = "cusum/mqtt"
# docs/models.md allows 1e-4 nats in the mean score, and an event sums about 200 scores.
EVENT_TOLERANCES = {"score": {"abs": 0.02, "rel": 1e-4}, "time": {"abs": 1e-4}}

with_and_without_missing_samples = pytest.mark.parametrize(
    "suffix", ["", "-missing"], ids=["complete", "missing"]
)


def load_model(name):
    return streamdet.load(FIXTURE_DIRECTORY / f"models/{name}.model")


def undo_trace_scaling(event):
    """The release compressed a typicality statistic above its threshold, and with it a start's
    score, except in a detector with no recording. With shapes, the score cannot be recovered."""
    if event["event"] != "start" or (detector := load_detector(event["detector"])).targets:
        return event
    if detector.rule != "typicality" or detector.background.kind == "adaptive-ar":
        return event
    if detector.features:
        return event | {"score": ANY}
    return event | {
        "score": event["threshold"] * math.exp(10 * (event["score"] / event["threshold"] - 1))
    }


def assert_same_events(events, expected_events):
    """The ids of new events depend on the format version."""
    expected = [undo_trace_scaling(event) | {"id": None} for event in expected_events]
    for event in expected:
        event["time"] = ANY if event["time"] is None else event["time"]  # The time of arrival.
        for key, tolerance in EVENT_TOLERANCES.items():
            if isinstance(event[key], float):
                event[key] = pytest.approx(event[key], **tolerance)
    assert [event | {"id": None} for event in convert_events(events)] == expected


def assert_same_episodes(events, expected_events):
    """Where the release ignored the samples around missing ones, starts are now no later."""
    actual, expected = (
        [event for event in each if event["event"] in ("start", "end")]
        for each in (convert_events(events), expected_events)
    )
    assert [event["event"] for event in actual] == [event["event"] for event in expected]
    for event, old in zip(actual, expected, strict=True):
        assert -250 <= event["index"] - old["index"] <= 10


def get_comparison(name):
    """`name` is that of an input or a stream."""
    return assert_same_episodes if "missing" in name else assert_same_events


def assert_record_is_kept(record, expected):
    """The commands use `columns` and `rate`, wherever those are kept; other tests cover them."""
    expected = {key: value for key, value in expected.items() if key not in ("columns", "rate")}
    assert {key: record.get(key) for key in expected} == expected


def select_events(events, stream):
    return [event for event in events if event["stream"] == stream]


def select_streams(detector_name):
    return [name for name in STREAMS if name.startswith(f"{detector_name}/")]


def find_last_stored_event(stream, *event_types):
    stored = select_events(CHECKPOINT["delivered"] + CHECKPOINT["undelivered"], stream)
    return [event for event in stored if event["event"] in event_types][-1]


@with_and_without_missing_samples
@pytest.mark.parametrize("name", MODELS)
def test_a_model_file_gives_the_same_scores(name, suffix, tmp_path):
    model, samples = load_model(name), INPUTS[MODELS[name]["input"] + suffix][SCORED_RANGE]
    assert model.kind == MODELS[name]["kind"]
    # The release imputed missing values, which are now marginalised.
    count = FIRST_MISSING_INDEX - SCORED_RANGE.start if suffix else None
    expected = SCORES[name + suffix].astype(float)
    assert_within_tolerance(model.score(samples)[:count], expected[:count])

    model.save(tmp_path / "saved.model")
    saved = streamdet.load(tmp_path / "saved.model")
    np.testing.assert_array_equal(saved.score(samples), model.score(samples))
    assert_record_is_kept(saved.record, MODELS[name]["record"])


def test_an_hfhmm_file_keeps_its_ranges_and_moments(tmp_path):
    load_model("hfhmm").save(tmp_path / "saved.model")
    hfhmm = streamdet.load(tmp_path / "saved.model")
    np.testing.assert_allclose(hfhmm.ranges, SCORES["ranges"], rtol=1e-6)
    composed = streamdet_tools.compose(hfhmm, load_model("ar"), snr_db=0)
    scores = composed.score(INPUTS["scalar"][SCORED_RANGE])
    assert_within_tolerance(scores, SCORES["composed"].astype(float))


@with_and_without_missing_samples
@pytest.mark.parametrize("name", DETECTORS)
def test_a_detector_file_gives_the_same_events(name, suffix, tmp_path):
    detector, samples = load_detector(name), INPUTS[DETECTORS[name]["input"] + suffix]
    events = detector.detect(samples)
    get_comparison(suffix)(events, DETECTORS[name][f"events{suffix}"])

    detector.save(path := tmp_path / f"{name}.detector")
    saved = streamdet.load(path)
    assert saved.detect(samples) == events
    assert_record_is_kept(saved.record, DETECTORS[name]["record"])


def test_a_detector_file_keeps_its_column_names_and_rate(tmp_path):
    load_detector("cusum-channels").save(path := tmp_path / "cusum-channels.detector")
    assert streamdet.load(path).rate == 100
    reversed_columns = INPUTS["axes"][:, ::-1]
    np.savetxt(
        tmp_path / "a.csv", reversed_columns, delimiter=",", header="unused,z,y,x", comments=""
    )
    output = subprocess.check_output([*COMMAND, "detect", path, tmp_path / "a.csv"])
    expected = [event | {"stream": "a"} for event in DETECTORS["cusum-channels"]["events"]]
    assert_same_events(map(json.loads, output.splitlines()), expected)


@pytest.mark.parametrize("saved_again", [False, True], ids=["original", "saved-again"])
@pytest.mark.parametrize("detector_name", DETECTORS)
def test_a_watcher_state_continues(detector_name, saved_again, subtests):
    for name in filter(WATCHER_STATES.__contains__, select_streams(detector_name)):
        with subtests.test(name):
            watcher = Watcher(load_detector(detector_name), name, WATCHER_STATES[name])
            if saved_again:
                watcher = Watcher(load_detector(detector_name), name, watcher.save())
            assert watcher.troubles() == []
            assert watcher.deadline == (105 if "/held" in name else math.inf)
            events = replay.feed_watcher(watcher, STREAMS[name]["after"], now=101)
            get_comparison(name)(events + watcher.stop_waiting(), STREAMS[name]["events"])


def test_a_gap_after_a_watcher_state_has_the_id_that_a_replay_gives():
    """That id depends on the time of the stream's first message, and on no score."""
    name, detector = "cusum/held-gap", load_detector("cusum")
    restored, replayed = (
        Watcher(detector, name, WATCHER_STATES[name]),
        Watcher(detector, name),
    )
    replay.feed_watcher(replayed, STREAMS[name]["before"], now=100)
    gap = restored.stop_waiting()[0]
    assert (gap.event, gap.id) == ("gap", replayed.stop_waiting()[0].id)


@contextlib.contextmanager
def enter_checkpoint_directory(directory):
    with contextlib.chdir(directory):
        Path("state").write_bytes(replay.read_fixture("checkpoint.sqlite.gz"))
        yield


async def run_engine(config, streams, required_count=None):
    """Continue `streams`, and stop once the engine's count `required_count` is not zero.

    Returns the engine's new events, and all that its ZeroMQ sink delivered.
    """
    async with replay.receive_sink_events() as sink_events:
        async with streamdet.Engine(config, events=True) as engine:
            await replay.send_messages(engine, streams, "after")
            if required_count:
                await replay.wait_until(lambda: engine.counts.get(required_count))
        events = convert_events([event async for event in engine.events()])
        await replay.wait_until(lambda: sink_events[-1:] == events[-1:])
    return events, sink_events


@pytest.fixture(scope="module")
def continuation(tmp_path_factory):
    """The new events and the sink's events, with every source but the MQTT one."""
    with enter_checkpoint_directory(tmp_path_factory.mktemp("checkpoint")):
        return asyncio.run(run_engine(replay.build_config(), STREAMS))


@pytest.mark.parametrize("detector_name", DETECTORS)
def test_the_checkpoint_continues_each_stream(detector_name, continuation, subtests):
    events, _ = continuation
    for name in filter(MQTT_STREAM.__ne__, select_streams(detector_name)):
        with subtests.test(name):
            get_comparison(name)(select_events(events, name), STREAMS[name]["events"])


def test_the_checkpoint_delivers_each_stored_event_once_and_unchanged(continuation):
    events, sink_events = continuation
    assert sink_events == CHECKPOINT["undelivered"] + events
    assert {event["stream"] for event in events} <= set(STREAMS)
    ids = [event["id"] for event in CHECKPOINT["delivered"] + sink_events]
    assert len(set(ids)) == len(ids)


def test_the_state_that_is_written_after_the_checkpoint_continues(tmp_path):
    """A migration must also hold for the streams that got no message before the next restart."""
    idle_streams = {
        name: stream
        for name, stream in STREAMS.items()
        if name.endswith(("/before-start", "/before-end", "/silent"))
    }
    active_streams = {"cusum/unindexed": STREAMS["cusum/unindexed"]}
    with enter_checkpoint_directory(tmp_path):
        for streams in active_streams, idle_streams:
            events, sink_events = asyncio.run(run_engine(replay.build_config(), streams))
    assert sink_events == events
    for name, stream in idle_streams.items():
        assert_same_events(select_events(events, name), stream["events"])


def test_a_silent_stream_expires_by_the_date_in_the_checkpoint(tmp_path):
    # The two silent streams sent their last messages at Unix times 1.5e9 and 1.7e9.
    config = replay.build_config(expire_seconds=time.time() - 1.6e9)
    with enter_checkpoint_directory(tmp_path):
        events, _ = asyncio.run(run_engine(config, {}, "streams expired"))
    episode = find_last_stored_event("cusum/expired", "start", "label")
    end = {
        "event": "end",
        "index": 1399,
        "onset": 1399,
        "time": None,
        "score": None,
        "threshold": None,
    }
    assert_same_events(select_events(events, "cusum/expired"), [episode | end])
    assert select_events(events, "cusum/silent") == []


def test_the_checkpoint_resumes_its_mqtt_session(tmp_path):
    """The messages have no index, so only the receipt shows which ones are redeliveries."""
    stream = STREAMS[MQTT_STREAM]
    messages = stream["before"] + stream["after"]
    payloads = [replay.encode_message(MQTT_STREAM, message)[1] for message in messages]

    async def resume_session():
        async with replay.serve_mqtt(payloads, len(stream["before"])) as client_ids:
            events, _ = await run_engine(replay.build_config(replay.MQTT_SOURCE), {}, "messages")
        return events, client_ids

    with enter_checkpoint_directory(tmp_path):
        events, client_ids = asyncio.run(resume_session())
    assert client_ids == [CHECKPOINT["client_id"]]
    assert_same_events(select_events(events, MQTT_STREAM), stream["events"])
