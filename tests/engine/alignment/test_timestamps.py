"""Old and repeated timestamps are not scored as live, and scoring recovers from clock errors."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamdet.detection.migration import get_state_layout
from streamdet.engine.alignment import timestamps
from streamdet.engine.alignment.joiner import Joiner, JoinerState
from streamdet.engine.config.limits import Limits
from streamdet.engine.counters import EngineCounters
from streamdet.plugin import Message, Watcher
from support.examples import NORMAL_AR, TARGET_HMM, summarise_events
from support.ingestion import Pipeline

START, DAY, STEP = 1_777_881_600, 86_400, 10
DROPPED = "repeated or late samples"
NORMAL = NORMAL_AR.sample(200, seed=1)
FAULT = np.concatenate([NORMAL[:110], TARGET_HMM.sample(90, seed=2)])
each_interval = pytest.mark.parametrize("interval", [None, STEP])


def create_pipeline(detector, interval, limits=None, **keys):
    keys |= {"format": "json-paths", "paths": ["P"], "time_path": "Time", "interval": interval}
    return Pipeline(detector, limits, **keys)


def send_readings(pipeline, values, first_time, delay=0.001, step=STEP, zone=UTC):
    for number, value in enumerate(values):
        local_time = datetime.fromtimestamp(first_time + step * number, zone).replace(tzinfo=None)
        pipeline.send({"Time": local_time.isoformat(), "P": value}, delay)


@each_interval
@pytest.mark.parametrize(
    ("first_time", "count", "delay", "step"),
    [
        pytest.param(START - 14 * DAY, 200, 0.001, STEP, id="backfill"),
        pytest.param(START - 14 * DAY, 30, 0.001, STEP, id="short backfill"),
        pytest.param(START - 14 * DAY, 200, 0.5, STEP, id="throttled backfill"),
        pytest.param(START - DAY, 100, 0.001, -STEP, id="newest first"),
        pytest.param(START + 500, 30, 0.001, STEP, id="recent"),
        pytest.param(5, 40, STEP, STEP, id="1970 in real time"),
        pytest.param(946_684_800, 40, STEP, STEP, id="2000 in real time"),
    ],
)
def test_old_readings_are_dropped_and_counted(detector, interval, first_time, count, delay, step):
    pipeline = create_pipeline(detector, interval)
    send_readings(pipeline, FAULT[:100], START)
    send_readings(pipeline, 30 + NORMAL[:count], first_time, delay, step)
    send_readings(pipeline, FAULT[100:], START + 100 * STEP)
    assert summarise_events(pipeline.flush()) == summarise_events(detector.detect(FAULT)) != []
    assert pipeline.get_troubles() == {DROPPED: count}


@each_interval
def test_backfill_interleaved_with_live_readings_is_dropped(detector, interval):
    pipeline = create_pipeline(detector, interval)
    for number, value in enumerate(FAULT):
        send_readings(pipeline, [value], START + STEP * number, STEP)
        if number >= 10:
            send_readings(pipeline, [30], START - DAY + STEP * number)
    assert summarise_events(pipeline.flush()) == summarise_events(detector.detect(FAULT))
    assert pipeline.get_troubles() == {DROPPED: 190}


@each_interval
def test_backfill_does_not_resume_a_silent_stream(detector, interval):
    pipeline = create_pipeline(detector, interval, Limits(silent_seconds=2))
    send_readings(pipeline, NORMAL, START)
    pipeline.advance_clock(4)
    assert [event.event for event in pipeline.table.sweep(pipeline.now)] == ["silent"]
    send_readings(pipeline, 30 + NORMAL[:30], START - 14 * DAY)
    assert pipeline.get_troubles() == {DROPPED: 30}
    assert pipeline.flush() == [] and pipeline.table.states.is_silent.all()


@each_interval
def test_repeats_with_the_same_timestamp_are_dropped(detector, interval):
    pipeline = create_pipeline(detector, interval)
    for number, value in enumerate(FAULT):
        send_readings(pipeline, [value] * (1 if number < 50 else 3), START + STEP * number, step=0)
    assert summarise_events(pipeline.flush()) == summarise_events(detector.detect(FAULT))
    assert pipeline.get_troubles() == {DROPPED: 300}


@pytest.mark.parametrize("kind", ["whole seconds", "jitter"])
def test_imprecise_timestamps_lose_no_sample(detector, kind):
    pipeline, values, times = Pipeline(detector), np.round(FAULT), START + np.arange(200) / 5
    values[1] = values[0] + 1
    jitter = np.random.default_rng(0).uniform(0, 0.9, 200)
    for value, time in zip(values, times // 1 if kind != "jitter" else times + jitter, strict=True):
        pipeline.send({"samples": value, "time": time}, 0.2)
    assert (
        summarise_events(pipeline.flush()) == summarise_events(detector.detect(values))
        and not pipeline.get_troubles()
    )


@each_interval
@pytest.mark.parametrize("set_back", [200, 3600, 400 * DAY, START + 990])
def test_clock_that_is_set_back_loses_no_sample(detector, interval, set_back):
    pipeline = create_pipeline(detector, interval)
    send_readings(pipeline, FAULT[:100], START, STEP)
    send_readings(pipeline, FAULT[100:180], START + 100 * STEP - set_back, STEP)
    send_readings(pipeline, FAULT[180:], START + 180 * STEP, STEP)
    start, *_ = events = pipeline.flush()
    assert summarise_events(events) == summarise_events(detector.detect(FAULT))
    assert start.time == START + STEP * start.index - set_back
    assert pipeline.get_troubles() == {"feed jumps": 1}


@pytest.mark.parametrize("has_interval", [True, False])
@pytest.mark.parametrize(("step", "set_back"), [(0.1, 2), (0.1, 5), (1, 4), (10, 25), (10, 70)])
def test_small_clock_correction_loses_no_sample(detector, has_interval, step, set_back):
    pipeline = Pipeline(detector, interval=step if has_interval else None)
    for number, value in enumerate(FAULT):
        time = START + step * number - set_back * (number >= 105)
        pipeline.send({"samples": value, "time": time}, step)
    assert summarise_events(pipeline.flush()) == summarise_events(detector.detect(FAULT))
    assert pipeline.get_troubles() == {"feed jumps": 1}


@pytest.mark.parametrize(("step", "lateness"), [(0.1, 3), (10, 5), (10, 30)])
@pytest.mark.parametrize("stall", [0, 3, 30])
def test_late_message_is_no_clock_correction(detector, step, lateness, stall):
    pipeline = Pipeline(detector)
    for number, value in enumerate(FAULT):
        time = START + step * number
        pipeline.send({"samples": value, "time": time}, step + stall * (number == 51))
        if number == 50:
            pipeline.send({"samples": 30, "time": time - lateness})
    assert summarise_events(pipeline.flush()) == summarise_events(detector.detect(FAULT))
    assert pipeline.get_troubles() == {DROPPED: 1}


def test_constant_values_and_pauses_keep_timestamps_coarse(detector):
    pipeline, values = Pipeline(detector), [*NORMAL[:10], *[0.0] * 500, *[1.0] * 10]
    for number, value in enumerate(values):
        pipeline.send({"samples": value, "time": START + number // 5 + DAY * (number >= 510)}, 0.2)
    assert pipeline.counts["samples"] == len(values) and not pipeline.get_troubles()


def test_repeats_are_dropped_again_after_one_shared_timestamp(detector):
    pipeline = Pipeline(detector)
    pipeline.send({"samples": 0.5, "time": START})
    for number, value in enumerate(NORMAL):
        for _ in range(1 if number < 100 else 2):
            pipeline.send({"samples": value, "time": START + number}, 0.5)
    assert pipeline.get_troubles() == {DROPPED: 100}


@each_interval
def test_first_clock_synchronisation_is_no_gap(detector, interval):
    pipeline = create_pipeline(detector, interval)
    send_readings(pipeline, FAULT[:20], 5, STEP)
    send_readings(pipeline, FAULT[20:], START, STEP)
    assert (
        summarise_events(pipeline.flush()) == summarise_events(detector.detect(FAULT))
        and not pipeline.get_troubles()
    )


@each_interval
@pytest.mark.parametrize(("count", "delay"), [(1, 0.001), (1, STEP), (5, STEP)])
@pytest.mark.parametrize("first", [0, 1, 50])
def test_scoring_continues_after_future_timestamps(detector, interval, count, delay, first):
    pipeline, end = create_pipeline(detector, interval), first + count
    send_readings(pipeline, FAULT[:first], START, delay)
    send_readings(pipeline, FAULT[first:end], START + 3000 * DAY, delay)
    send_readings(pipeline, FAULT[end:], START + STEP * end, delay)
    assert [event.event for event in pipeline.flush() if event.label] == ["start"]
    assert pipeline.counts["samples"] >= len(FAULT) - 1


@each_interval
def test_old_timestamps_at_any_rate_are_accepted_after_max_failed_windows(
    detector, interval, monkeypatch
):
    monkeypatch.setattr(timestamps, "MAX_FAILED_WINDOWS", 3)
    pipeline = create_pipeline(detector, interval)
    send_readings(pipeline, NORMAL[:50], START)
    send_readings(pipeline, FAULT, START - DAY, 1)
    assert [event.event for event in pipeline.flush() if event.event != "gap"] == ["start"]
    assert pipeline.counts["samples"] == 250 - pipeline.counts[DROPPED] > 200


@pytest.mark.parametrize("has_clock", [True, False])
def test_watcher_keeps_held_messages_in_its_state(detector, episode, has_clock):
    times = START + np.arange(len(episode)) - DAY * (np.arange(len(episode)) >= 995)
    state, events = None, []
    for first in range(0, len(episode), 7):
        watcher = Watcher(detector, "a", state)
        batch = zip(episode[first : first + 7], times[first:].tolist(), strict=False)
        messages = [Message.of("a", [value], time=time) for value, time in batch]
        events += watcher.take(messages, 1000.0 + first if has_clock else 0.0)
        state = watcher.save()
    assert summarise_events(events) == summarise_events(detector.detect(episode))


@pytest.mark.parametrize("has_zone", [True, False])
@pytest.mark.parametrize("has_interval", [True, False])
@pytest.mark.parametrize(
    ("zone", "transition", "step", "delay"),
    [
        ("Europe/Berlin", "2026-10-25T01:00Z", 300, 0.001),
        ("Europe/Berlin", "2026-10-25T01:00Z", 10, 10),
        ("America/New_York", "2026-11-01T06:00Z", 1800, 0.001),
        ("Europe/London", "2026-10-25T01:00Z", 3600, 3600),
        ("Australia/Lord_Howe", "2026-04-04T15:00Z", 60, 0.001),
    ],
)
def test_repeated_hour_is_kept(detector, has_zone, has_interval, zone, transition, step, delay):
    keys = {"time_zone": zone} if has_zone else {}
    pipeline = create_pipeline(detector, step if has_interval else None, **keys)
    first_time = datetime.fromisoformat(transition).timestamp() - 110 * step
    for number, value in enumerate(FAULT):
        for each in delay, 0.001:  # Each reading is delivered twice.
            send_readings(pipeline, [value], first_time + step * number, each, zone=ZoneInfo(zone))
    start, *_ = events = pipeline.flush()
    assert summarise_events(events) == summarise_events(detector.detect(FAULT))
    assert pipeline.get_troubles() == {DROPPED: len(FAULT)}
    expected = datetime.fromtimestamp(first_time + step * start.index, ZoneInfo(zone))
    assert start.time == (expected if has_zone else expected.replace(tzinfo=UTC)).timestamp()


def test_start_of_summer_time_is_no_gap_with_a_time_zone(detector):
    pipeline = create_pipeline(detector, 300, time_zone="Europe/Berlin")
    first_time = datetime.fromisoformat("2026-03-29T00:00Z").timestamp()
    send_readings(pipeline, NORMAL, first_time, step=300, zone=ZoneInfo("Europe/Berlin"))
    assert pipeline.flush() == [] and not pipeline.get_troubles()


time_steps = st.sampled_from([10, 10, 10, 0, 1e-300, -0.5, -30, -1e5, 1e5, -START, 1e17, -1e17])


@each_interval
@given(st.lists(st.tuples(time_steps, st.sampled_from([0, 10, 700, -50]), st.integers(1, 12))))
def test_any_timestamps_are_scored_or_counted_and_then_recover(detector, interval, runs):
    pipeline, time, sent_count = Pipeline(detector, interval=interval), START, 0
    for step, delay, count in [*runs[:20], (None, STEP, 150)]:
        time, scored_count = time if step is not None else START, pipeline.counts["samples"]
        for _ in range(count):
            time = min(max(time + (STEP if step is None else step), -1e18), 1e18)
            pipeline.send({"samples": sent_count % 7, "time": time}, delay)
            sent_count += 1
    assert pipeline.counts["samples"] - scored_count >= 64
    pipeline.flush()
    kinds = "samples", DROPPED, "stray samples"
    assert sum(pipeline.counts[kind] for kind in kinds) == sent_count


def test_version_1_states_open(detector):
    """The arrays are laid out as version 1 wrote them, without the fields added since."""
    stream = [5, 0, None, None, b"", 0, None, 0, -1, -1, [0, 0], "a", 0, "nonce", None]
    layout = get_state_layout(detector, 1)
    fields = [f"{layout.fingerprint} {detector.name}", stream, np.inf, bytes(8 * layout.width)]
    watcher = Watcher(detector, "a", b"\1" + msgspec.msgpack.encode(fields))
    (start,) = watcher.take([Message.of("a", FAULT, time=START)])
    assert start.index == 5 + detector.detect(FAULT)[0].index

    block = [0, 1, np.float64(7).tobytes(), 3, float(START)]
    assigner = ["time", 1, 10.0, [[[block], []], 3, 316], [4, 3], [None, None], {}, {}, 0]
    layout = {"stream": None, "channels": ["x", "y"], "interval": 10.0, "wait": None}
    saved = msgspec.convert(
        {"layout": layout, "streams": [["a", assigner, 0.0, [], {}, 0]]}, JoinerState
    )
    joiner = Joiner(saved.layout, EngineCounters(), Limits())
    joiner.restore(saved, START)
    joiner.flush(START)
    (message,) = joiner.collect()
    assert (message.index, message.time, np.frombuffer(message.values)[0]) == (3, START, 7)
