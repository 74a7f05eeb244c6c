"""What arrives keeps its evidence, under every rule."""

from functools import cache

import numpy as np
import pytest

from streamdet import AR, AdaptiveAR, Detector, Whitened
from streamdet_tools import learn
from support.examples import drop_values, make_random_hfhmm, make_random_kde
from support.factories import find_starts

ORDER, ONSET = 32, 3000
NORMAL = AR(intercept=0, coefficients=[1.3, -0.6] + [0] * (ORDER - 3) + [0.05], variance=1)
FAULT = AR(intercept=0, coefficients=[-0.5], variance=100)
RULES = {
    "cusum": {"targets": {"fault": FAULT}},
    "window": {"targets": {"fault": FAULT}, "rule": "window", "window": 50},
    "typicality": {},
}
BACKGROUNDS = {
    "ar": NORMAL,
    "hfhmm": make_random_hfhmm(3, 16),
    "whitened": Whitened(NORMAL, make_random_hfhmm(2, 0)),
    "kde": make_random_kde(12, 2, 20),
}


def build_channel_model(variances):
    """Channel c + 1 follows channel c."""
    count = len(variances)
    coefficients = 0.4 * (np.eye(count) + np.eye(count, k=-1))
    return AR(intercept=np.zeros(count), coefficients=coefficients, variance=variances)


@cache
def build_self_starting(channels):
    background = AdaptiveAR(order=ORDER // channels, samples=600, channels=channels)
    return Detector(background=background, warm_up=256, threshold=60)


def assert_only_onset_found(detector, x, max_delay=150):
    starts = find_starts(detector, x)
    assert starts and ONSET <= starts[0] <= ONSET + max_delay


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kind", BACKGROUNDS)
def test_a_fault_is_found_under_loss(kind, rule):
    background = BACKGROUNDS[kind]
    detector = Detector(background=background, threshold=30, **RULES[rule])
    x = np.append(background.sample(ONSET, seed=1), FAULT.sample(300, seed=2))
    assert_only_onset_found(detector, drop_values(x, 0.3))
    x[::10] = np.nan
    assert_only_onset_found(detector, x)


@pytest.mark.parametrize("rule", RULES)
def test_evidence_resumes_with_the_first_sample_after_a_long_gap(rule):
    detector = Detector(background=NORMAL, threshold=1e6, **RULES[rule])
    x = np.concatenate([NORMAL.sample(100, seed=0), np.full(2000, np.nan), [7.5]])
    assert detector.trace(x)[-1] > 2


@pytest.mark.parametrize("loss", [0.03, 0.3])
def test_a_stream_fits_itself_under_loss(loss):
    x = np.append(NORMAL.sample(3 * ONSET, seed=1), FAULT.sample(300, seed=2))
    starts = find_starts(build_self_starting(1), drop_values(x, loss))
    assert starts and 0 <= starts[0] - 3 * ONSET <= 100


@pytest.mark.parametrize("first_dead", [0, 2000])
@pytest.mark.parametrize("rule", ["cusum", "cusum with a warm-up", "typicality", "self-starting"])
def test_one_live_channel_of_four_is_watched(rule, first_dead):
    normal, fault = build_channel_model([1, 1, 1, 1]), build_channel_model([25, 25, 25, 25])
    options = {"targets": {"fault": fault}} if "cusum" in rule else {"whitener": normal}
    detector = Detector(
        background=normal, threshold=30, warm_up=256 if "warm-up" in rule else None, **options
    )
    x = np.vstack([normal.sample(ONSET, seed=1), fault.sample(300, seed=2)])
    x[first_dead:, :3] = np.nan
    assert_only_onset_found(build_self_starting(4) if rule == "self-starting" else detector, x)


def test_a_channel_that_was_dead_in_the_warm_up_is_fitted_when_it_returns():
    x = build_channel_model([1, 1, 1, 1]).sample(ONSET + 300, seed=1)
    x[:1500, 0] = np.nan
    x[ONSET:, 0] *= 10
    assert_only_onset_found(build_self_starting(4), x)


def test_a_target_that_differs_only_in_a_dead_channel_starts_nothing():
    """In the live channel the target happens to fit a little better than the background."""
    background, target = (
        AR(intercept=[0, 0], coefficients=[], variance=x) for x in ([1.2, 1], [1, 9])
    )
    x = np.random.default_rng(0).standard_normal((50_000, 2))
    x[:, 1] = np.nan
    assert not find_starts(Detector(background=background, targets={"a": target}, threshold=20), x)


@pytest.mark.parametrize("rule", RULES)
def test_units_change_nothing_while_a_channel_is_dead(rule):
    def compute_trace(scale):
        normal, fault = (build_channel_model([x * scale**2] * 2) for x in (1, 9))
        options = RULES[rule] | ({"targets": {"a": fault}} if RULES[rule] else {"whitener": normal})
        x = np.vstack([normal.sample(300, seed=1), fault.sample(100, seed=2)])
        x[200:, 0] = np.nan
        return Detector(background=normal, threshold=20, **options).trace(x)

    np.testing.assert_allclose(compute_trace(1e-6), compute_trace(1e6), atol=1e-6)


@pytest.mark.slow
def test_learning_from_lossy_recordings_finds_the_dynamics():
    complete = NORMAL.sample(12_000, seed=0)
    detector = learn(
        drop_values(complete, 0.3), {"a": drop_values(FAULT.sample(3000, seed=1), 0.3)}
    )
    assert detector.background.score(complete).mean() > NORMAL.score(complete).mean() - 0.02
    x = np.append(NORMAL.sample(ONSET, seed=1), FAULT.sample(300, seed=2))
    assert_only_onset_found(detector, x)
