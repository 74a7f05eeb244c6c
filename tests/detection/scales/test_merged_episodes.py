"""The episodes of detectors that `learn` makes from a recording."""

import numpy as np
import pandas as pd
import pytest

import streamdet
from streamdet.io import container
from streamdet_tools import learn
from support.signals import detect_episodes, draw_noise, join_segments, list_alarms, list_kinds


@pytest.fixture(scope="module")
def detector():
    return learn(draw_noise(8000), rate=1000, kind="ar")


@pytest.fixture(scope="module")
def target_detector():
    return learn(draw_noise(8000), {"hiss": draw_noise(3000, 5, -0.5)}, rate=1000, kind="ar")


@pytest.mark.parametrize(("gain", "direction"), [(4, "up"), (0.2, "down")])
def test_louder_and_quieter_are_told_apart(detector, gain, direction):
    start, end = detect_episodes(detector, join_segments((2000, 1), (6000, gain), (3000, 1)))
    assert [(e.feature, e.direction) for e in (start, end)] == [("variance", direction)] * 2
    assert (start.event, end.event, end.reason) == ("start", "end", "recovered")
    assert 2000 <= start.index < 2150 and start.time_scale <= 100
    assert 0.7 < end.severity / max(gain, 1 / gain) < 1.5
    assert f"variance {direction}" in start.summary


def test_an_episode_that_gets_worse_gives_an_update(detector):
    events = detect_episodes(detector, join_segments((2000, 1), (4000, 3), (4000, 15), (2000, 1)))
    assert list_kinds(events) == ["start", "update", "end"]
    assert 6000 < events[1].index < 6400 and events[1].severity > 2 * events[0].severity
    assert events[2].index < 10_600


def test_a_quiet_machine_that_then_fails_is_not_mute(detector):
    start, update = list_alarms(detector, join_segments((2000, 1), (4000, 0.3), (1000, 6)))
    assert [(e.event, e.direction) for e in (start, update)] == [
        ("start", "down"),
        ("update", "up"),
    ]


def test_a_change_in_another_channel_joins_the_episode():
    detector = learn(
        np.column_stack([draw_noise(3000, seed) for seed in (0, 1)]), rate=1, kind="ar"
    )
    x = np.column_stack([join_segments((500, 1), (2500, 5)), draw_noise(3000, 7)])
    x[2000:, 1] += 20
    start, update = list_alarms(detector, x)
    assert (start.channel, update.event, update.channel, update.feature) == (
        0,
        "update",
        1,
        "level",
    )


def test_an_intermittent_fault_is_at_most_two_episodes(detector):
    x = join_segments((2000, 1), *[(100, 3), (1500, 1)] * 20, (8000, 1))
    assert list_kinds(detect_episodes(detector, x)) == ["start", "end"] * 2
    assert len(list_alarms(detector.replace(scales=None), x)) >= 15


def test_min_duration_keeps_an_episode_open(detector):
    x = join_segments((2000, 1), (300, 5), (3000, 1), (300, 5), (4000, 1))
    start, end = detect_episodes(detector.replace(min_duration=5000), x)
    assert end.index - start.index == pytest.approx(5000, abs=100)
    with pytest.raises(streamdet.StreamdetError, match="min_duration needs"):
        detector.replace(min_duration=5000, scales=None)


def test_the_trace_passes_the_threshold_only_in_episodes(detector, target_detector):
    x = join_segments((2000, 1), (500, 4), (9000, 1), (900, 0.1), (5000, 1))
    for each in detector, target_detector, learn(rate=1000):
        is_open, is_above = np.zeros(len(x), bool), each.trace(x) > each.threshold
        for event in detect_episodes(each, x):
            if event.event == "start":
                is_open[event.index :] = True
                assert each.trace(x)[event.index] == event.score > each.threshold
            is_open[event.index + 1 :] &= event.event != "end"
        assert is_open.any() and not (is_above & ~is_open).any()


def test_a_detector_with_targets_still_sees_other_faults(target_detector):
    x = join_segments((2000, 1), (2000, 0.2), (9000, 1))
    x[10_000:11_000] = draw_noise(1000, 9, -0.5)
    assert [e.label for e in list_alarms(target_detector, x)] == ["unknown", "hiss"]
    assert [e.label for e in list_alarms(target_detector.replace(scales=None), x)] == ["hiss"]


def test_an_unusual_waveform_is_found():
    phases = np.arange(12_000) % 50
    x = np.exp(-((phases - 25) ** 2) / 18) + np.random.default_rng(0).normal(0, 0.01, 12_000)
    x[9000:9050] = np.exp(-((phases[:50] - 25) ** 2) / 50)
    (start,) = list_alarms(learn(x[:6000], false_alarm_every=1e5, kind="ar"), x[6000:])
    assert 3000 < start.index < 3060


def test_short_bursts_accumulate_across_long_gaps(detector):
    def space_bursts(x):
        return np.pad(x.reshape(-1, 12), ((0, 0), (0, 1100)), constant_values=np.nan).ravel()

    assert list_alarms(detector, space_bursts(draw_noise(3000, 3))) == []
    (start,) = list_alarms(detector, space_bursts(join_segments((1200, 1), (1800, 0.35))))
    assert (start.feature, start.direction) == ("variance", "down")


def test_lost_samples_in_a_periodic_signal_raise_no_alarm():
    generator = np.random.default_rng(0)
    x = np.sin(np.arange(40_000) * 2 * np.pi / 16) + generator.normal(0, 0.05, 40_000)
    detector = learn(x[:10_000], rate=1000, kind="ar")
    assert list_alarms(detector, np.where(generator.random(len(x)) < 0.1, np.nan, x)) == []


def test_dated_recordings_give_a_time_of_day():
    times = pd.date_range("2026-01-05", periods=12 * 288, freq="5min")
    noise = np.random.default_rng(0).normal(size=len(times))
    series = pd.Series(8 * np.sin(2 * np.pi * np.arange(len(times)) / 288) + noise, times)
    detector, later = learn(series[: 8 * 288], kind="ar"), series[8 * 288 + 70 :]
    assert list_alarms(detector, later) == list_alarms(detector, later.to_numpy()) == []
    assert list_alarms(detector, later.shift(freq="1h")) == []  # daylight saving time
    assert list_alarms(detector, later.shift(freq="12h"))[0].feature == "time_of_day"


@pytest.mark.parametrize(
    ("fields", "arrays"),
    [
        ({"level_count": 2}, {}),
        ({"group_count": 10**9}, {}),
        ({}, {"channels": np.array([3])}),
        ({}, {"references": np.zeros(5)}),
    ],
)
def test_a_damaged_monitor_is_refused(detector, tmp_path, fields, arrays):
    parts = [
        x._replace(fields=x.fields | fields, arrays=x.arrays | arrays) if x.kind == "scales" else x
        for x in detector.to_parts()
    ]
    container.write_parts(tmp_path / "x.detector", parts)
    with pytest.raises(streamdet.StreamdetError, match="does not hold a usable"):
        streamdet.load(tmp_path / "x.detector")


@pytest.mark.parametrize("rate", [None, 1, 1000])
@pytest.mark.parametrize("step", [8, 30])
def test_the_end_of_a_level_step_is_no_new_change(rate, step):
    detector = learn(draw_noise(6000, pole=0), rate=rate, kind="ar")
    for length in 100, 300, 401, 1000:
        x = draw_noise(22_000, length, pole=0)
        x[1000 : 1000 + length] += step
        x[20_000 : 20_000 + length] += step
        events = detect_episodes(detector, x)
        assert list_kinds(events) == ["start", "end"] * 2, length
        assert events[-1].index < 20_600 + length
