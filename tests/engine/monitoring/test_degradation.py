"""Degraded and warming-up streams, in the engine's events, state, health, metrics and status."""

import numpy as np
import pytest
from msgspec.structs import replace
from prometheus_client import generate_latest

from streamdet import Detector
from streamdet.engine.monitoring import metrics, status
from streamdet.engine.processing.state_table import StreamState
from streamdet.plugin import Message, Watcher
from support.examples import NORMAL_AR, TARGET_HMM, summarise_events
from support.in_process import ListSink, ReplayingSource, build_event, run_engine
from support.release_replay import wait_until
from support.transports import run_async

DETECTOR = Detector(background=NORMAL_AR, targets={"a": TARGET_HMM}, threshold=20)
NOISE, FAULT, GAP = NORMAL_AR.sample(600, seed=0), TARGET_HMM.sample(200, seed=0), [np.nan] * 300


def list_kinds(events):
    return [event.event for event in events]


@run_async
async def test_health_metrics_and_status_never_show_such_a_stream_as_normal(tmp_path):
    recordings = {"dead": [*NOISE, *GAP], "new": NOISE[:100].tolist(), "normal": NOISE.tolist()}
    messages = [{"stream": name, "samples": x} for name, x in recordings.items()]
    detector, tables = DETECTOR.replace(warm_up=256), {"state": {"path": str(tmp_path / "state")}}
    tables["history"] = {}
    async with run_engine(detector, tables, ReplayingSource(messages), sink := ListSink()):
        await wait_until(lambda: sink.events)
    assert [(e.stream, e.event, e.reason) for e in sink.events] == [("dead", "degraded", "missing")]

    source = ReplayingSource(messages)
    async with run_engine(detector, tables, source, sink := ListSink()) as engine:
        assert metrics.find_faults(engine) == [
            "detector has 1 degraded stream(s), such as 'dead' (missing)"
        ]
        text = generate_latest(metrics.build_registry(engine)).decode()
        for name in "degraded", "warming_up":
            assert f'streamdet_{name}_streams{{detector="detector"}} 1.0' in text
        response = status.build_status(engine, engine.history, engine.feedback, "", 10)
        assert [(x["stream"], x["reason"], x["warming_up"]) for x in response["streams"]] == [
            ("dead", "missing", False),
            ("new", None, True),
            ("normal", None, False),
        ]
        assert list_kinds(sink.host.degradations()) == ["degraded"] and not sink.host.episodes()
        source.payloads += ReplayingSource([{"stream": "dead", "samples": NOISE.tolist()}]).payloads
        await wait_until(lambda: sink.events)
        assert list_kinds(sink.events) == ["restored"] and not metrics.find_faults(engine)


def test_an_episode_stays_open_while_degraded_and_both_close_when_the_state_is_dropped():
    watcher = Watcher(DETECTOR, "a")
    events = watcher.take([Message.of("a", np.concatenate([NOISE, FAULT, GAP]))])
    assert list_kinds(events) == ["start", "degraded"]
    end, restored = Watcher(DETECTOR, "a", watcher.save()).expire()
    assert (end.event, end.label, end.reason) == ("end", "a", "dropped")
    assert (restored.event, restored.reason) == ("restored", "dropped")


@pytest.mark.parametrize("gap_length", [300, 50_000])
def test_gaps_in_the_indices_give_the_events_of_detect(gap_length):
    period, watcher = len(NOISE) + gap_length, Watcher(DETECTOR, "a")
    events = watcher.take([Message.of("a", NOISE, index=k * period) for k in range(5)])
    events = [event for event in events + watcher.stop_waiting() if event.event != "gap"]
    x = np.tile(np.append(NOISE, np.full(gap_length, np.nan)), 5)[:-gap_length]
    assert summarise_events(events) == summarise_events(DETECTOR.detect(x))
    assert list_kinds(events) == ["degraded", "restored"] * 2


def test_an_update_keeps_the_episode_open_with_its_first_onset():
    stream = StreamState(name="a")
    stream.record_event(replace(build_event("start", 20), onset=10))
    stream.record_event(replace(build_event("update", 90), onset=80, severity=3))
    assert (stream.episode.onset, stream.episode.severity) == (10, 3)
