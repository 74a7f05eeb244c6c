"""Detectors with no recording and no warm-up."""

import copy

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import streamdet
from streamdet.plugin import Message, Watcher
from streamdet.testing import check_rule
from streamdet_tools import calibrate, learn
from support.signals import detect_episodes, draw_noise, join_segments, list_alarms, list_kinds

MINUTE, DAY = 1 / 60, 1440


def simulate_fridge(day_count, seed=0):
    generator, parts = np.random.default_rng(seed), []
    while sum(map(len, parts)) < day_count * DAY:
        parts += [
            np.zeros(generator.integers(25, 45)),
            generator.normal(90, 2, generator.integers(12, 20)),
        ]
    return np.concatenate(parts)[: day_count * DAY]


def simulate_office(week_count):
    """Every five minutes from a Monday: high from 9 to 17 on working days."""
    times = pd.date_range("2026-01-05", periods=week_count * 7 * 288, freq="5min")
    is_open = (times.hour >= 9) & (times.hour < 17) & (times.day_of_week < 5)
    return pd.Series(20 + 60 * is_open + np.random.default_rng(0).normal(size=len(times)), times)


@pytest.mark.parametrize("rate", [None, 1 / 86_400, MINUTE, 1, 12_000, 1e7])
@pytest.mark.parametrize("channels", [1, 3])
def test_state_fits_in_64_kb(rate, channels):
    assert 8 * sum(learn(rate=rate, channels=channels).state_sizes) <= 64_000


def test_a_small_state_still_finds_a_change():
    detector = learn(rate=MINUTE, state_bytes=6000)
    assert 8 * sum(detector.state_sizes) <= 6000
    start, *_ = list_alarms(detector, join_segments((6000, 1), (500, 5)), 6000)
    assert start.index < 6020
    for state_bytes in (0, 1000):
        with pytest.raises(streamdet.StreamdetError, match="state_bytes of at least"):
            learn(rate=MINUTE, state_bytes=state_bytes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": 3}, "order needs a normal recording"),
        ({"hold_off": 9}, "hold-off"),
        ({"multiscale": False}, "multiscale=False needs a normal recording"),
    ],
)
def test_options_that_need_models_are_refused(options, message):
    with pytest.raises(streamdet.StreamdetError, match=message):
        learn(rate=1, **options)


def test_it_cannot_be_calibrated():
    with pytest.raises(streamdet.StreamdetError, match="sets its own thresholds"):
        calibrate(learn(rate=1), draw_noise(1000))


@pytest.mark.parametrize(("rate", "interval"), [(MINUTE, None), (1000, 50_000)])
@pytest.mark.parametrize("degrees_of_freedom", [3, 1e9])
def test_noise_keeps_the_false_alarm_interval(rate, interval, degrees_of_freedom):
    detector = learn(rate=rate, false_alarm_every=interval)
    interval = int(detector.record["false_alarm_every"])
    x = np.random.default_rng(0).standard_t(degrees_of_freedom, 11 * interval)
    assert len(list_alarms(detector, x, interval)) <= 10


def test_a_lasting_level_is_reported_and_then_becomes_normal():
    x = draw_noise(20_000) + 15 * (np.arange(20_000) >= 9000)
    start, end = [e for e in detect_episodes(learn(rate=MINUTE), x) if 9000 <= e.index < 14_000]
    assert (start.event, start.index, start.feature, start.direction) == (
        "start",
        9000,
        "level",
        "up",
    )
    assert (end.event, end.reason) == ("end", "adapted")


def test_a_change_that_passes_ends_as_recovered_and_is_reported_again():
    x = draw_noise(12_000)
    x[6000:6040] += 30
    x[9000:9040] += 30
    events = [e for e in detect_episodes(learn(rate=MINUTE), x) if e.index >= 6000]
    assert [(e.index, e.reason) for e in events if e.event == "start"] == [
        (6000, None),
        (9000, None),
    ]
    assert [e.reason for e in events if e.event == "end"] == ["recovered"] * 2


@pytest.mark.parametrize("fault_level", [0, 90])
def test_a_duty_cycle_is_normal_and_its_stop_is_not(fault_level):
    x = np.append(
        simulate_fridge(10), np.random.default_rng(1).normal(fault_level, fault_level / 45, 240)
    )
    alarms = list_alarms(learn(rate=MINUTE), x, 3 * DAY)
    assert sum(e.index < 10 * DAY for e in alarms) <= 1
    assert alarms[-1].index >= 10 * DAY


def test_a_constant_opening_is_followed_by_one_or_two_episodes():
    x = np.append(np.full(600, 7.0), simulate_fridge(8))
    alarms = list_alarms(learn(rate=MINUTE), x)
    assert alarms[0].index == 600
    assert len([e for e in alarms if e.index > 2 * DAY]) <= 1
    assert detect_episodes(learn(rate=MINUTE), np.full(5000, 7.0)) == []
    assert learn(rate=MINUTE).detect([1.0, 2.0]) == []


@pytest.mark.parametrize("has_dates", [False, True])
def test_a_rise_that_fails_on_a_working_day_is_a_change(has_dates):
    series = simulate_office(6)
    series["2026-02-11"] = 20 + np.random.default_rng(1).normal(size=288)
    series["2026-01-27 03:00":"2026-01-28 11:10"] = np.nan
    rise = series.index.get_loc("2026-02-11 09:00")
    samples = series.dropna() if has_dates else series.to_numpy()
    (start,) = list_alarms(learn(rate=1 / 300), samples, 14 * 288)
    assert (start.feature, start.direction) == ("time_of_week", "down")
    assert rise <= start.index < rise + 30


@pytest.mark.parametrize(
    ("rate", "length"), [(12_000, 24_000), (12_000, 720_000), (MINUTE, 30 * DAY)]
)
@pytest.mark.parametrize("final_gain", [0.5, 2])
def test_a_slow_ramp_alarms_before_the_gain_doubles_or_halves(rate, length, final_gain):
    gains = np.append(np.ones(30_000), np.geomspace(1, final_gain, length))
    alarms = list_alarms(learn(rate=rate), gains * draw_noise(len(gains)), 30_000 + length // 4)
    assert any(e.direction == ("up" if final_gain > 1 else "down") for e in alarms)


@pytest.mark.parametrize("rate", [MINUTE, 12_000])
def test_no_burst_hides_a_later_tenfold_rise(rate):
    detector = learn(rate=rate)
    for seed in range(100):
        generator = np.random.default_rng(seed)
        x, length = join_segments((6000, 1), (300, 10), seed=seed), generator.integers(1, 101)
        first = int(np.expm1(generator.uniform(0, np.log(4500))))
        size = generator.choice([1, length])
        x[first : first + length] = generator.choice([-1, 1], size) * 10 ** generator.uniform(
            -1, 38, size
        )
        assert list_alarms(detector, x, 6000), seed


def test_each_channel_is_watched_beside_a_dead_one():
    x = np.column_stack(
        [draw_noise(7000), np.full(7000, np.nan), join_segments((6500, 1), (500, 6))]
    )
    (start,) = list_alarms(learn(rate=100, channels=3), x)
    assert (start.channel, start.feature, start.direction) == (2, "variance", "up")


@pytest.mark.parametrize("rate", [MINUTE, 1000])
def test_chunks_copies_files_and_units_change_no_event(rate, tmp_path):
    x = join_segments((5000, 1), (900, 4), (3000, 1), (2000, 0.1), (1000, 1))
    x[7000:7100:7], x[8000:9500] = np.nan, np.nan
    learn(rate=rate).save(tmp_path / "detector.detector")
    expected = learn(rate=rate).detect(x)
    assert {"start", "end"} <= set(list_kinds(expected))
    stream, events = streamdet.load(tmp_path / "detector.detector").stream(), []
    cuts = np.sort(np.append(np.random.default_rng(0).integers(len(x), size=30), range(4990, 5100)))
    for number, chunk in enumerate(np.split(x, cuts)):
        events += (stream := copy.deepcopy(stream) if number % 50 == 0 else stream).update(chunk)
    assert events == expected
    rescaled = learn(rate=rate).detect(1e-12 * (x + 1e4))
    assert [(e.event, e.index) for e in rescaled] == [(e.event, e.index) for e in expected]


@pytest.mark.parametrize("has_dates", [False, True])
@pytest.mark.parametrize("rate", [1 / 300, 1000])
def test_a_watcher_restored_for_each_message_gives_the_events_of_detect(rate, has_dates):
    x = simulate_office(2).to_numpy(copy=True)
    x[2700:2800] = 20 + draw_noise(100)  # on a working day
    x[3000:3300], x[3600:3700] = np.nan, 1000 * draw_noise(100)
    detector, times = learn(rate=rate), 1_800_000_000 + np.arange(len(x)) / rate
    series = pd.Series(x, pd.to_datetime(np.rint(1000 * times), unit="ms"))
    cuts = np.unique([*np.random.default_rng(0).integers(1, len(x), 30), *range(3595, 3610)])
    messages = [
        Message.of("a", chunk, index=first, time=float(times[first]) if has_dates else None)
        for first, chunk in zip([0, *cuts.tolist()], np.split(x, cuts), strict=True)
    ]
    state, events = None, []
    for message in messages:
        events += (watcher := Watcher(detector, "a", state)).take([message])
        state = watcher.save()
        assert len(state) <= 64_000
    assert {"start", "end", "degraded", "restored"} <= set(list_kinds(events))
    assert events == Watcher(detector, "a").take(messages)
    # The engine's ids also depend on the time of the first message.
    expected, ignored = detector.detect(series if has_dates else x, "a"), ("id", "time", "row")
    for event, offline_event in zip(events, expected, strict=True):
        assert event == replace(offline_event, **{key: getattr(event, key) for key in ignored})


@pytest.mark.parametrize("rate", [MINUTE, 1000])
def test_the_rule_contract_holds(rate):
    check_rule(learn(rate=rate), join_segments((700, 1), (150, 20), (300, 1)))


@pytest.mark.parametrize("gain", [3, 10, 1000])
def test_a_transient_does_not_blunt_a_waveforms_thresholds(gain):
    x = join_segments((20_000, 1), (60, gain), (10_000, 1), (2000, 2.5))
    x[25_000] += 200
    assert list_alarms(learn(rate=12_000), x, 30_060)
