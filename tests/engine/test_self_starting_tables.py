"""Self-starting [[detector]] tables: each stream's rate, its first samples, and restarts."""

import asyncio

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import streamdet_tools
from streamdet.engine.alignment.sampling import choose_variant
from streamdet.engine.config_loader import parse_config
from streamdet.engine.loop import Engine
from streamdet.engine.processing.conditions import find_conditions
from streamdet.engine.self_starting import probe_table
from streamdet.errors import StreamdetError
from streamdet.transports.payloads import Message
from support.in_process import ListSink, run_until_exit
from support.monitoring import (
    TopicSource,
    build_self_starting_config,
    get_rates,
    run_self_starting,
)

START_TIME = 1_800_000_000


def make_series(interval, count=700, seed=0):
    """Noise with a step in its last seventh, indexed by Unix time."""
    values = np.random.default_rng(seed).normal(size=count) + 20 * (np.arange(count) >= 600)
    return pd.Series(values, START_TIME + interval * np.arange(count))


def encode_series(topic, series, field="x"):
    return [(topic, {"time": time, field: value}) for time, value in series.items()]


def summarise_events(events, stream):
    kinds = "start", "update", "end"
    own = [x for x in events if x.stream == stream and x.event in kinds and x.reason != "dropped"]
    return [(x.event, x.index, x.onset, x.time, x.severity) for x in own]


def detect_series(series, interval):
    dated = series.set_axis(pd.to_datetime(series.index, unit="s"))
    expected = summarise_events(streamdet_tools.learn(rate=1 / interval).detect(dated), "")
    assert expected
    return expected


def choose_incrementally(messages):
    """The choice, and the number of messages that it took."""
    choices = (choose_variant(messages[:n], None, True) for n in range(1, len(messages) + 1))
    return next((choice, count) for count, choice in enumerate(choices, 1) if choice)


@pytest.mark.parametrize("cut", [3, 400])
def test_each_stream_has_the_offline_events_for_its_own_rate_across_a_restart(tmp_path, cut):
    all_series = {60: make_series(60).drop(START_TIME + 60 * np.arange(200, 230))}
    all_series[3600] = make_series(3600, seed=1)
    first, second = [], []
    for interval, series in all_series.items():
        payloads = encode_series(f"s{interval}", series)
        first, second = first + payloads[:cut], second + payloads[cut:]
    _, events = run_self_starting(first, tmp_path / "state")
    engine, later_events = run_self_starting(first + second, tmp_path / "state")
    events += later_events
    assert get_rates(engine) == {"s60/x": 1 / 60, "s3600/x": 1 / 3600}
    assert {event.detector for event in events} == {"auto"}
    assert [(x.onset, x.index) for x in events if x.event == "gap"] == [(200, 230)]
    for interval, series in all_series.items():
        assert summarise_events(events, f"s{interval}/x") == detect_series(series, interval)


def test_a_reload_keeps_the_streams_and_a_new_threshold_resets_them():
    async def run():
        payloads, sink = encode_series("a", make_series(60)), ListSink()
        source = TopicSource(payloads[:300])
        async with run_until_exit(Engine(build_self_starting_config(source, sink))) as engine:
            await engine.reload(build_self_starting_config(source, sink, streams="a*"))
            source.payloads += payloads[300:650]
            while not sink.events:
                await asyncio.sleep(0.01)
            await engine.reload(build_self_starting_config(source, sink, threshold=2))
            source.payloads += payloads[650:]
        return engine, sink.events

    engine, events = asyncio.run(run())
    assert summarise_events(events, "a/x")[0] == detect_series(make_series(60), 60)[0]
    (table,) = [table for table in engine.tables if table.states.streams]
    assert (table.detector.threshold, table.states.streams["a/x"].next_index) == (2, 50)


@given(
    st.sampled_from([0.1, 1, 5, 15, 30, 60, 300, 900, 3600, 86_400]),
    st.sampled_from([0, 0.01]),
    st.booleans(),
    st.integers(0, 100),
)
def test_the_interval_is_found_despite_jitter_and_loss(interval, jitter, is_stamped, seed):
    generator = np.random.default_rng(seed)
    indexes = np.flatnonzero(generator.random(200) > 0.05)
    times = START_TIME + interval * (indexes + generator.uniform(-jitter, jitter, len(indexes)))
    messages = [Message.of("a", [generator.normal()]) for _ in times]
    for message, time in zip(messages, times.tolist(), strict=True):
        setattr(message, "time" if is_stamped else "arrival_time", time)
    choice, _ = choose_incrementally(messages)
    assert choice.variant.rate == pytest.approx(1 / interval, rel=1e-9)


def test_the_interval_is_found_when_half_of_the_messages_are_lost():
    indexes = np.cumsum(np.resize([1, 2, 1, 3, 2, 1, 4], 40)).tolist()
    choice, _ = choose_incrementally([Message.of("a", [-n], time=300.0 * n) for n in indexes])
    assert choice.variant.rate == 1 / 300


def test_a_backlog_after_a_restart_does_not_hide_the_interval_of_bare_numbers():
    messages = [Message.of("a", [-n]) for n in range(600)]
    for number, message in enumerate(messages):
        message.arrival_time = START_TIME + (number if number < 5 else 600)
    assert choose_incrementally(messages)[0].variant.rate == 1


def test_a_stream_is_listed_as_warming_up_from_its_first_message(caplog):
    engine, events = run_self_starting([("a", "1.5")])
    assert find_conditions(engine.tables, "auto", [], 10) == {"a": "warming_up"}
    assert not events and "WARNING" not in caplog.text


def test_a_slow_regular_stream_needs_five_messages_and_duplicates_do_not_count():
    messages = [Message.of("a", [-n], time=300.0 * n) for n in range(9) for _ in range(3)]
    choice, count = choose_incrementally(messages)
    assert (choice.variant.rate, count) == (1 / 300, 13)


def test_timestamps_in_whole_seconds_give_the_mean_rate_of_a_faster_stream():
    messages = [Message.of("a", [-n], time=float(n // 4)) for n in range(200)]
    assert choose_incrementally(messages)[0].variant.rate == pytest.approx(4, rel=0.05)


def test_a_burst_of_bare_numbers_is_scored_whole_with_no_rate():
    values = make_series(1).to_numpy()
    engine, events = run_self_starting([("a", repr(value)) for value in values.tolist()])
    starts = [event.index for event in events if event.event == "start"]
    offline = streamdet_tools.learn().detect(values)
    assert starts == [event.index for event in offline if event.event == "start"] != []
    assert engine.counters.counts["samples"] == len(values)


def test_native_chunks_get_a_detector_for_their_rate_and_width():
    samples = np.random.default_rng(0).normal(size=(40, 50, 2))
    samples[30:, :, 1] += 20
    payloads = [
        ("a", {"samples": chunk.tolist(), "index": 50 * n, "time": START_TIME + n / 2})
        for n, chunk in enumerate(samples)
    ]
    _, events = run_self_starting(payloads)
    expected = streamdet_tools.learn(rate=100, channels=2).detect(samples.reshape(-1, 2))[0]
    assert (events[0].index, events[0].channel) == (expected.index, 1)


@pytest.mark.parametrize("field, idle_count", [("rx", 0), ("ENERGY.Total", 70)])
def test_a_counter_alarms_when_its_increase_changes_and_not_at_a_reset(field, idle_count):
    increases = (make_series(60) + 10).round()
    increases.iloc[:idle_count] = 0
    totals = increases.cumsum()
    totals.iloc[400:] -= totals.iloc[399]
    _, events = run_self_starting(encode_series("a", totals, field))
    starts = [event.index for event in events if event.event == "start"]
    assert len(starts) == 1 and 600 <= starts[0] < 610


def test_a_stream_whose_interval_changes_starts_again_at_the_new_rate():
    async def run():
        fast, slow = make_series(10, 200), make_series(300, 300)
        source = TopicSource(encode_series("a", fast) + encode_series("a", slow[10:100]))
        async with run_until_exit(Engine(build_self_starting_config(source, ListSink()))) as engine:
            while not engine.counters.counts["restarts"]:
                await asyncio.sleep(0.01)
            source.payloads += encode_series("a", slow[100:])
        return engine

    assert get_rates(asyncio.run(run())) == {"a/x": 1 / 300}


def test_streams_beyond_the_limit_of_rates_are_still_scored(monkeypatch):
    monkeypatch.setattr(probe_table, "MAX_VARIANTS", 1)
    payloads = encode_series("a", make_series(60, 20)) + encode_series("b", make_series(30, 20))
    engine, _ = run_self_starting(payloads)
    assert get_rates(engine) == {"a/x": 1 / 60, "b/x": None}
    assert engine.counters.counts["samples"] == 40


def test_a_given_rate_is_used_from_the_first_message():
    engine, _ = run_self_starting([("a", "1.5")], rate=0.5, counters=False)
    assert get_rates(engine) == {"a": 0.5}


@pytest.mark.parametrize(
    "tables, message",
    [
        ([{}], "give a `file`, or a `name`"),
        ([{"name": "a"}, {"name": "a"}], "two detectors are named 'a'"),
        ([{"name": "a", "rate": 0}], "rate"),
        ([{"file": "a.detector", "rate": 1}], "apply only without a file"),
    ],
)
def test_a_bad_detector_table_is_rejected(tables, message):
    source = {"type": "mqtt", "url": "mqtt://127.0.0.1", "topic": "#"}
    with pytest.raises(StreamdetError, match=message):
        parse_config({"source": [source], "detector": tables})
