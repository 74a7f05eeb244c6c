"""Drift, dead channels, and what `fit` and `learn` choose for themselves."""

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import norm, t

import streamdet
from streamdet import AR, KDE, Whitened
from streamdet.testing.scenarios import split_chunks
from streamdet_tools import calibrate, fit, learn
from streamdet_tools.simulation.simulators import simulate
from support.examples import NORMAL_AR
from support.factories import find_starts

pytestmark = pytest.mark.slow

NORMAL = NORMAL_AR.sample(8000, seed=0)
TONE = AR(intercept=0, coefficients=[-1.5, -0.81], variance=9)
COUPLED = AR(
    intercept=[0, 0, 0], coefficients=[[0.5, 0, 0], [2, 0.3, 0], [0, 0, -0.5]], variance=[1, 1, 1]
)


@pytest.fixture(scope="module", params=["typicality", "cusum", "warm-up", "no recording"])
def compensated_detector(request):
    targets = {"loud": 3 * NORMAL_AR.sample(4000, seed=1)} if request.param == "cusum" else None
    warm_up = {"warm-up": 2000, "no recording": 4000}.get(request.param)
    return learn(
        None if request.param == "no recording" else NORMAL, targets, warm_up=warm_up, kind="ar"
    )


def test_slow_drift_that_the_recording_did_not_show_starts_nothing(compensated_detector):
    time = np.arange(300_000)
    x = NORMAL_AR.sample(len(time), seed=2) * (1 + 0.4 * np.sin(time / 1e5) ** 2) + 1e-5 * time
    assert find_starts(compensated_detector, x) == []
    assert find_starts(compensated_detector.replace(transforms=()), x)


def test_a_step_in_gain_is_one_episode_for_as_long_as_it_lasts(compensated_detector):
    x = NORMAL_AR.sample(120_000, seed=3)
    x[10_000:110_000] *= 2.5
    start, end = compensated_detector.detect(x)
    assert 10_000 < start.index < 10_100 and 110_000 < end.index < 112_500


def test_a_step_in_level_is_not_hidden(compensated_detector):
    x = NORMAL_AR.sample(60_000, seed=3)
    x[10_000:] += 5 * NORMAL.std()
    (start,) = compensated_detector.detect(x)
    assert 10_000 <= start.index < 10_100


def test_drift_compensation_is_invariant_to_chunking_and_saving(compensated_detector, tmp_path):
    x = NORMAL_AR.sample(9000, seed=4) * np.linspace(1, 1.3, 9000)
    x[7000:8000] *= 3
    x[[5, 5000]], x[6000] = np.nan, 1e9
    compensated_detector.save(tmp_path / "detector")
    stream = streamdet.load(tmp_path / "detector").stream()
    events = [event for chunk in split_chunks(x, 7) for event in stream.update(chunk)]
    assert events == compensated_detector.detect(x) != []


def test_drift_compensation_does_not_absorb_a_target():
    detector = learn(
        NORMAL_AR.sample(20_000, seed=0), {"up": 1.2 * NORMAL_AR.sample(20_000, seed=1)}, kind="ar"
    )
    (start,) = detector.detect(np.append(NORMAL, 1.2 * NORMAL_AR.sample(50_000, seed=2)))
    assert 8000 < start.index < 10_000


def test_drift_compensation_does_not_degrade_the_backgrounds_fit():
    clean = simulate("double-scroll", 20_000)
    detector = learn(clean, states=16, order=5)
    compensated = detector.pipeline.apply(clean[:, None])
    assert (
        detector.background.score(compensated).mean()
        > detector.background.score(clean).mean() - 0.05
    )


@pytest.mark.parametrize("rule", ["typicality", "cusum"])
@pytest.mark.parametrize("dead", [0, 1])
def test_a_missing_channel_neither_starts_nor_hides_an_episode(rule, dead):
    def draw_faulty(count, seed):
        return COUPLED.sample(count, seed=seed) + np.outer(TONE.sample(count, seed=seed), [0, 0, 1])

    targets = {"tone": draw_faulty(4000, 1)} if rule == "cusum" else None
    detector = learn(COUPLED.sample(8000, seed=0), targets, kind="ar")
    x = np.concatenate([COUPLED.sample(20_000, seed=2), draw_faulty(1000, 3)])
    x[1000:, dead] = np.nan
    (start,) = find_starts(detector, x)
    assert 20_000 <= start < 20_300


@pytest.mark.parametrize("value", [0.0, 1e6, np.nan])
@pytest.mark.parametrize("rule", ["typicality", "cusum"])
def test_a_channel_that_is_constant_or_dead_in_training(rule, value):
    def add_channel(x):
        return np.column_stack([np.full(len(x), value), x])

    targets = {"tone": add_channel(TONE.sample(3000, seed=1))} if rule == "cusum" else None
    detector = learn(add_channel(NORMAL), targets, kind="ar")
    x = add_channel(np.append(NORMAL_AR.sample(5000, seed=2), TONE.sample(500, seed=3)))
    assert [index // 100 for index in find_starts(calibrate(detector, add_channel(NORMAL)), x)] == [
        50
    ]
    x[2000:, 0] = 7
    is_atypical = rule == "typicality" and not np.isnan(value)
    assert find_starts(detector, x)[0] // 100 == (20 if is_atypical else 50)


def test_a_running_scale_matches_its_definition():
    x, variance, expected = NORMAL_AR.sample(300, seed=0) * np.linspace(1, 9, 300), 1.0, []
    white = AR(intercept=0, coefficients=[], variance=1)
    for value in x:
        expected.append(norm.logpdf(value, scale=variance**0.5))
        variance += (min(value**2, 25 * variance) + 1e-6 - variance) / 16
    np.testing.assert_allclose(Whitened(white, white, 16).score(x), expected)


def test_linear_noise_gets_an_ar_model_and_a_reason():
    model = fit(NORMAL)
    assert repr(model) == "AR(order=2, channels=1)" and "HFHMM 0.00" in model.record["choice"]


def test_heavy_tails_are_learned():
    innovations = np.random.default_rng(0).standard_t(3, 60_000)
    x = lfilter([1], [1, -0.9, 0.4], innovations)
    scores = fit(x[:20_000]).score(x)[20_000:]
    assert scores.mean() > t.logpdf(innovations[20_000:], 3).mean() - 0.03


def test_a_changing_gain_gets_a_running_scale():
    gain = np.exp(np.sin(np.arange(40_000) / 700) * np.linspace(1, 4, 40_000))
    x = NORMAL_AR.sample(len(gain), seed=0) * gain
    model = fit(x[:20_000])
    assert model.scale_memory > 0
    assert (model.score(x) + np.log(gain))[20_000:].mean() > -norm.entropy() - 0.1


def test_a_drifting_channel_is_differenced():
    generator = np.random.default_rng(0)
    x = np.column_stack([NORMAL, np.cumsum(generator.standard_normal(8000))])
    model = fit(x[:2000])
    assert "channel(s) 1 drift" in model.record["choice"]
    x[:, 1] += 1e4
    assert model.score(x)[2000:].mean() > -2 * norm.entropy() - 0.03


def test_a_short_nonlinear_recording_gets_a_kde(data):
    laser = np.loadtxt(data / "laser/laser.txt")
    model = fit(laser[:1000])
    assert isinstance(model, KDE) and model.score(laser)[1000:].mean() > -2.3


def test_padding_at_the_start_is_not_normal_running():
    detector = learn(np.append(np.zeros(3000), NORMAL))
    assert detector.background.variance == pytest.approx(1, abs=0.05)


def test_a_perfect_ramp_is_not_taken_for_a_constant():
    ramp = np.arange(len(NORMAL), dtype=float)
    assert np.isfinite(fit(ramp).score(ramp)).all()
    assert learn(np.column_stack([ramp, NORMAL])).channels == 2


@pytest.mark.parametrize("channels", [1, 2])
def test_calibrate_refuses_another_number_of_channels(channels):
    x = COUPLED.sample(3000, seed=0)
    detector = learn(x, kind="ar")
    assert detector.transforms
    with pytest.raises(streamdet.StreamdetError, match=f"has {channels} channel"):
        calibrate(detector, x[:, :channels])


@pytest.mark.parametrize("value", [0.0, 0.5, 2.0])
def test_drift_compensation_does_not_hide_a_stuck_sensor(value):
    detector = learn(NORMAL_AR.sample(8000, seed=0), kind="ar")
    x = np.append(NORMAL_AR.sample(2000, seed=3), np.full(500, value))
    assert detector.transforms and 2000 <= detector.detect(x)[0].index < 2015


def test_drift_compensation_does_not_make_a_quantised_channel_alarm():
    def simulate(count, seed):
        slow = AR(intercept=0, coefficients=[0.99], variance=0.01).sample(count, seed=seed + 100)
        return np.column_stack([NORMAL_AR.sample(count, seed=seed), np.round(slow)])

    detector = learn(simulate(8000, 0), kind="ar")
    assert detector.transforms and detector.detect(simulate(40_000, 1)) == []
