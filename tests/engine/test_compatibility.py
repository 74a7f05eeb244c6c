"""A source's channel names, width and rate are matched to those that the detector stores."""

import numpy as np
import pytest

from streamdet import Detector, StreamdetError
from streamdet.engine.compatibility import check_compatibility
from streamdet.engine.config.schema import Config, DetectorBinding
from streamdet.engine.monitoring import metrics
from streamdet.plugin import Message, Watcher
from support.examples import (
    NORMAL_AR,
    TARGET_HMM,
    make_random_ar,
    make_random_hfhmm,
    summarise_events,
)
from support.in_process import ListSink, ReplayingSource, run_engine
from support.ingestion import Pipeline, build_source
from support.transports import run_async, wait_until_async

BACKGROUND, TARGET = make_random_ar(1, 2), make_random_hfhmm(3, 1, 2, seed=1)
SAMPLES = np.concatenate([BACKGROUND.sample(100, seed=0), TARGET.sample(100, seed=0)])
JOINED, PATHS = {"topic": "{stream}/{channel}"}, {"format": "json-paths"}


@pytest.fixture(scope="module")
def named_detector():
    record = {"columns": ["x", "y"]}
    return Detector(
        background=BACKGROUND, targets={"t": TARGET}, threshold=9, rate=1, record=record
    )


@pytest.mark.parametrize(
    "keys",
    [
        {"channels": ["y", "x"]},
        {"channels": ["y", "z", "x"]},
        {"channels": ["a", "b"], "columns": ["y", "x"]},
    ],
)
def test_joined_channels_are_matched_by_name(named_detector, keys):
    pipeline = Pipeline(named_detector, **JOINED | keys)
    for channel, column in zip(
        keys["channels"], keys.get("columns", keys["channels"]), strict=True
    ):
        pipeline.send(
            {"index": 0, "samples": SAMPLES[:, int(column == "y")].tolist()}, 0, f"a/{channel}"
        )
    assert (
        summarise_events(pipeline.flush()) == summarise_events(named_detector.detect(SAMPLES)) != []
    )


@pytest.mark.parametrize("interval", [None, 1])
@pytest.mark.parametrize("paths", [["y", "x"], ["S.Y", ["S", "X"]], ["row.0", "row.1"]])
def test_paths_are_matched_by_name_or_else_in_order(named_detector, paths, interval):
    pipeline = Pipeline(named_detector, paths=paths, time_path="t", interval=interval, **PATHS)
    for time, (x, y) in enumerate(SAMPLES):
        pipeline.send({"t": time, "x": x, "y": y, "S": {"X": x, "Y": y}, "row": [x, y]})
    assert summarise_events(pipeline.flush()) == summarise_events(named_detector.detect(SAMPLES))


def test_each_detector_gets_its_own_channels(named_detector, detector):
    read = Watcher.reader("json", columns=["y", "x"])
    messages = [m for x, y in SAMPLES for m in read("a", f'{{"samples":[{y},{x}]}}'.encode())[0]]
    single = detector.replace(record={"columns": ["y"]})
    for each, samples in (named_detector, SAMPLES), (single, SAMPLES[:, 1]):
        assert (
            summarise_events(Watcher(each, "a").take(messages))
            == summarise_events(each.detect(samples))
            != []
        )


def test_contradicting_names_are_bad_messages(named_detector):
    pipeline = Pipeline(named_detector, paths=["y", "z"], **PATHS)
    pipeline.send({"y": 1, "z": 2})
    assert pipeline.get_troubles() == {"bad messages": 1}


def check_sources(detector, *tables, streams="*"):
    sources = {f"s{number}": build_source(**keys) for number, keys in enumerate(tables)}
    check_compatibility(Config(sources, [DetectorBinding(detector, streams)], {}))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({}, None),
        ({"channels": ["y", "x"], "interval": 1.02}, None),
        ({"channels": ["a", "b"], "columns": ["y", "x"]}, None),
        (PATHS | {"paths": ["ENERGY.Power", "ENERGY.Current"]}, None),
        ({"format": "raw", "dtype": "complex64"}, None),
        ({"channels": ["x", "z"]}, r"columns \['x', 'y'\], and the source gives \['x', 'z'\]"),
        ({"channels": ["a", "b"]}, "set the source's `columns`"),
        ({"channels": ["x"]}, "gives 1"),
        (PATHS | {"paths": ["y", "z"]}, "takes the columns"),
        (PATHS | {"paths": ["a", "b", "c"]}, "gives 3"),
        (PATHS | {"paths": ["a", "b", "c"], "columns": ["x", "y"]}, "2 names for 3"),
        ({"format": "number"}, "takes 2 channel.*gives 1"),
        ({"format": "influx"}, "gives 1"),
        ({"format": "raw", "dtype": "f4", "vector": 4}, "gives 4"),
        ({"interval": 0.25}, "trained at 1 Hz.*`interval` is 0.25"),
    ],
)
def test_check_refuses_exactly_the_mismatches(named_detector, keys, cause):
    if cause is None:
        return check_sources(named_detector, keys)
    with pytest.raises(StreamdetError, match=f"source s0: .*{cause}"):
        check_sources(named_detector, keys)


def test_check_ignores_sources_that_may_feed_other_detectors(named_detector):
    narrow, wide = {"format": "number"}, {"channels": ["x", "y"]}
    check_sources(named_detector, narrow, wide, streams="pump*")
    check_sources(named_detector, narrow | {"stream": "fan"}, streams="pump*")
    for tables in [narrow], [narrow | {"stream": "pump-1"}, wide]:
        with pytest.raises(StreamdetError, match="gives 1"):
            check_sources(named_detector, *tables, streams="pump*")


def test_single_channel_matches_any_name(detector):
    named = detector.replace(record={"columns": ["value"]})
    check_sources(named, PATHS | {"paths": ["P"]}, {"channels": ["P"]})


def send_blocks(pipeline, times, first_number=0):
    values = np.zeros(100).tobytes()
    numbered = enumerate(times.tolist(), first_number)
    pipeline.table.process([Message("a", values, 0, 100 * n, time) for n, time in numbered])


@pytest.fixture(scope="module")
def rated_detector():
    return Detector(background=NORMAL_AR, targets={"r": TARGET_HMM}, threshold=20, rate=1200)


@pytest.mark.parametrize("rate", [4800, 300, 1102.5])
def test_rate_mismatch_is_reported_until_it_ends(rated_detector, rate):
    pipeline, times = Pipeline(rated_detector), 1e9 + np.arange(500) * 100 / rate
    send_blocks(pipeline, times)
    assert f"show {rate} Hz" in pipeline.table.rates.describe_mismatch()
    send_blocks(pipeline, times[-1] + np.arange(1, 50) / 12, 500)
    assert pipeline.table.rates.describe_mismatch() is None
    assert pipeline.get_troubles() == {"rate mismatches": 1}


@run_async
async def test_rate_mismatch_is_a_health_fault(rated_detector):
    count = int(rated_detector.rate)
    block = {"stream": "a", "samples": bytes(8 * count), "dtype": "<f8"}
    sent = [block | {"index": number * count, "time": 4.0 * number} for number in range(40)]
    async with run_engine(rated_detector, {}, ReplayingSource(sent), ListSink()) as engine:
        await wait_until_async(lambda: engine.counters.counts["messages"] == len(sent))
        await wait_until_async(lambda: "wrong sample rate" in "".join(metrics.find_faults(engine)))


def test_rate_mismatch_ends_when_the_stream_is_silent(rated_detector):
    pipeline = Pipeline(rated_detector)
    send_blocks(pipeline, 1e9 + np.arange(100.0))
    assert pipeline.table.rates.describe_mismatch()
    pipeline.table.sweep(100)
    assert pipeline.table.rates.describe_mismatch() is None


TIMES = 1e9 + np.arange(2000) / 12
IMPERFECT_TIMES = {
    "drift": 1e9 + (TIMES - 1e9) * 1.02,
    "jitter": TIMES + np.random.default_rng(0).uniform(0, 0.8, len(TIMES)),
    "whole seconds": (TIMES * 1.01) // 1,
    "pauses": TIMES + 600 * (np.arange(2000) // 300),
    "set back": TIMES - 3600 * (np.arange(2000) > 900),
    "stall": np.maximum(
        TIMES, (np.arange(2000) > 900) * (TIMES[1200] + (TIMES - TIMES[1200]) / 20)
    ),
    "constant": np.full(2000, 1e9),
}


@pytest.mark.parametrize("name", IMPERFECT_TIMES)
def test_imperfect_times_are_no_rate_mismatch(rated_detector, name):
    pipeline = Pipeline(rated_detector)
    send_blocks(pipeline, IMPERFECT_TIMES[name])
    assert not pipeline.get_troubles()
