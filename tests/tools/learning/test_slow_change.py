"""Drift compensation hides no large change, however slow, and no stuck sensor."""

from functools import cache

import numpy as np
import pytest
from scipy.signal import lfilter

from streamdet import AR
from streamdet.preprocessing.wander import measure_wander
from streamdet_tools import learn
from support.examples import NORMAL_AR
from support.factories import find_starts
from support.release_replay import load_detector, read_arrays, read_json

LEAD_IN = 4000
KINDS = "recording", "fleet", "no recording"
RAMPS = {"2 s": (12_000, 24_000), "60 s": (12_000, 720_000), "month": (1 / 60, 43_200)}
with_each_ramp = pytest.mark.parametrize(
    "ramp", ["2 s", pytest.param("60 s", marks=pytest.mark.slow), "month"]
)


@cache
def draw_noise(count, seed, dof):
    innovations = np.random.default_rng(seed).standard_t(dof, count)
    return lfilter([1], [1, -0.9, 0.4], innovations)


@cache
def learn_detector(kind, rate, dof):
    """Without the scale monitor, which would find most of these changes too."""
    if kind == "no recording" and dof != 1e9:
        return learn_detector(kind, rate, 1e9)
    normal = None if kind == "no recording" else draw_noise(8000, 0, dof)
    return learn(normal, warm_up=None if kind == "recording" else 2000, rate=rate, multiscale=False)


@pytest.mark.parametrize("factor", [2, 1 / 2, 10, 1 / 10, 1000])
@with_each_ramp
@pytest.mark.parametrize("dof", [1e9, 3], ids=["Gaussian", "t3"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_ramp_alarms_before_the_gain_has_doubled_or_halved(kind, dof, ramp, factor):
    rate, length = RAMPS[ramp]
    count = LEAD_IN + int(length / abs(np.log2(factor)))
    gain = factor ** (np.maximum(np.arange(count) - LEAD_IN, 0) / length)
    x = gain * draw_noise(LEAD_IN + length, 1, dof)[:count]
    starts = find_starts(learn_detector(kind, rate, dof), x)
    assert starts and starts[0] > LEAD_IN


@pytest.mark.parametrize("sign", [1, -1])
@with_each_ramp
@pytest.mark.parametrize("kind", KINDS)
def test_a_level_that_climbs_5_deviations_is_one_episode(kind, ramp, sign):
    rate, length = RAMPS[ramp]
    noise = draw_noise(LEAD_IN + length, 1, 1e9)
    level = sign * 5 * noise.std() * np.maximum(np.arange(len(noise)) - LEAD_IN, 0) / length
    (start,) = find_starts(learn_detector(kind, rate, 1e9), noise + level)
    assert start > LEAD_IN


@pytest.mark.parametrize(
    ("coefficient", "kind"), [(0.9, KINDS[0]), (0.99, KINDS[0]), (0.9, KINDS[2])]
)
def test_a_climbing_level_is_found_although_the_model_predicts_it(coefficient, kind):
    model = AR(intercept=0, coefficients=[coefficient], variance=1)
    noise = model.sample(LEAD_IN + 40_000, seed=1)
    level = 5 * noise.std() * np.maximum(np.arange(len(noise)) - LEAD_IN, 0) / 40_000
    detector = (
        learn(model.sample(8000, seed=0), multiscale=False)
        if kind == KINDS[0]
        else learn_detector(kind, 12_000, 1e9)
    )
    start, *_ = detector.detect(noise + level)
    assert start.index > LEAD_IN and (start.feature, start.direction) == ("level", "up")


def test_the_episode_of_a_ramp_ends_when_the_gain_returns():
    time = np.arange(200_000)
    x = draw_noise(len(time), 1, 1e9) * np.interp(time, [0, 80_000, 160_000], [1, 2, 1])
    events = [e for e in learn_detector("recording", 12_000, 1e9).detect(x) if e.event != "update"]
    assert [event.event for event in events] == ["start", "end"]
    assert events[0].direction == "up" and 120_000 < events[1].index < 165_000


@pytest.mark.parametrize("factor", [2, 1 / 2])
def test_a_released_detector_has_the_bound(factor):
    normal = read_arrays("inputs.npz")[read_json("detectors.json")["typicality"]["input"]][:1000]
    x = np.resize(normal - normal.mean(), 100_000) * np.geomspace(1, factor, 100_000)
    assert find_starts(load_detector("typicality"), x + normal.mean())


def test_a_target_that_grows_slowly_is_found():
    detector = learn(
        draw_noise(8000, 0, 1e9),
        {"loud": 3 * draw_noise(4000, 2, 1e9)},
        kind="ar",
        multiscale=False,
    )
    assert find_starts(detector, draw_noise(200_000, 1, 1e9) * np.geomspace(1, 2, 200_000))


@pytest.mark.parametrize(("rate", "expected"), [(1 / 60, 64), (12_000, 128), (10**5, 1000)])
def test_the_time_constant_follows_the_sample_rate(rate, expected):
    for detector in (
        learn(NORMAL_AR.sample(4000, seed=0), rate=rate, kind="ar", multiscale=False),
        learn_detector(KINDS[2], rate, 1e9),
    ):
        assert 1 / detector.transforms[-1].rates[0, 0] == pytest.approx(expected)


def test_wander_is_measured_and_steady_noise_has_none():
    noise, time = draw_noise(200_000, 1, 1e9), np.arange(200_000)
    gains = [np.ones(len(time)), 1 + 0.14 * np.sin(time / 800), np.geomspace(1, 1.5, len(time))]
    wander = measure_wander(noise[:, None] * np.transpose(gains))
    np.testing.assert_allclose(wander, [0, 0.1, 0], atol=0.015)


@pytest.mark.parametrize("resolution", [1e-9, 0.05])
def test_a_detector_with_no_recording_finds_a_stuck_sensor_at_once(resolution):
    x = np.round(NORMAL_AR.sample(6000, seed=3) / resolution) * resolution
    x[5000:] = x[4999]
    assert 5000 <= find_starts(learn_detector("no recording", 12_000, 1e9), x)[0] < 5040


@pytest.mark.parametrize("resolution", [0.1, 0.3, 1, 2])
@pytest.mark.parametrize("coefficient", [0, 0.9, 0.99])
def test_it_does_not_take_a_quantised_channel_for_stuck(coefficient, resolution):
    noise = AR(intercept=0, coefficients=[coefficient], variance=1).sample(100_000, seed=4)
    x = np.round(noise / resolution) * resolution
    assert find_starts(learn_detector("no recording", 12_000, 1e9), x) == []
