"""Outliers, rungs, labels, hold-off, typicality and warm-up."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from statsmodels.tsa.api import VAR

import streamdet
from streamdet import AR, AdaptiveAR, Detector, Ladder
from streamdet.detection.settings import Calibration
from streamdet.testing.scenarios import split_chunks
from streamdet_tools import compose
from support import reference
from support.examples import NORMAL_AR, TARGET_HMM, make_random_ar, make_random_hfhmm

TONES = {
    name: AR(intercept=0, coefficients=[1.8 * np.cos(angle), -0.81], variance=9)
    for name, angle in {"low": 0.3, "middle": 1.5, "high": 2.6}.items()
}
LADDER = Ladder({snr: compose(TONES["high"], NORMAL_AR, snr_db=snr) for snr in (-20, -10, 0, 10)})
COUPLED = make_random_ar(2, 3)
KINDS = {
    "ladders": {"targets": {"high": LADDER, "low": TONES["low"]}},
    "hold-off": {"targets": {"high": LADDER}, "hold_off": 90},
    "warm-up": {"targets": {"high": LADDER}, "warm_up": 200},
    "typicality": {},
    "adaptive": {"background": AdaptiveAR(order=3, samples=200), "warm_up": 200},
}


def embed_fault(fault, tail_length=4000):
    """The fault begins at sample 1,000."""
    return np.concatenate(
        [NORMAL_AR.sample(1000, seed=1), fault, NORMAL_AR.sample(tail_length, seed=2)]
    )


def list_labels(events):
    return [(event.event, event.label) for event in events]


@pytest.fixture(scope="module")
def tone_detector():
    return Detector(background=NORMAL_AR, targets=TONES, threshold=20)


@pytest.fixture(scope="module")
def ladder_detector():
    return Detector(background=NORMAL_AR, targets={"high": LADDER}, threshold=20)


@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_chunks_and_files_change_no_event(options, tmp_path):
    detector = Detector(**{"background": NORMAL_AR, "threshold": 20} | options)
    x = embed_fault(LADDER.rungs[10].sample(900, seed=0), 2000)
    x = np.concatenate([x, np.full(1500, np.nan), x[500:]])
    x[[100, 700, 720, 1500]], x[[50, 600, 1100]] = 1e5, np.nan
    events = detector.detect(x)
    detector.save(tmp_path / "detector")
    for size in 1, 37:
        stream = streamdet.load(tmp_path / "detector").stream()
        assert [
            event for chunk in split_chunks(x, size) for event in stream.update(chunk)
        ] == events
    assert len(events) >= 4 and np.isfinite(detector.trace(x)).all()


@pytest.mark.parametrize("seed", range(30))
def test_the_cusum_excludes_the_best_outlier_window(seed):
    target, outlier_threshold = AR(intercept=0, coefficients=[0.9, -0.4], variance=3), -2.0
    x = np.append(np.zeros(20), target.sample(40, seed=seed))
    calibration = Calibration(outlier_thresholds=[outlier_threshold, -1e9])
    detector = Detector(
        background=NORMAL_AR, targets={"n": target}, threshold=1e6, calibration=calibration
    )
    outliers = np.flatnonzero(NORMAL_AR.score(x) < outlier_threshold)
    # After 8 samples with no outlier a window is dropped, which the reference does not model.
    end = outliers[np.argmax(np.diff(outliers, append=10**6) > 8)] + 8
    increments = np.clip(target.score(x) - NORMAL_AR.score(x), -3, 3) * (np.arange(60) >= 2)
    expected = reference.compute_robust_cusum(increments, outliers, 5)[:end]
    np.testing.assert_allclose(detector.trace(x)[:end], expected, atol=1e-9)
    assert np.max(reference.compute_cusum(increments)[:end] - expected) > 0.1


@pytest.mark.parametrize("distance", [5, 20, 50, 70])
def test_an_outlier_after_an_earlier_one_starts_no_episode(distance):
    background = AR(intercept=0, coefficients=np.full(30, -0.9), variance=1)
    loud = AR(intercept=0, coefficients=[], variance=400)
    detector = Detector(background=background, targets={"l": loud}, threshold=20)
    for seed in range(20):
        x = background.sample(600, seed=seed)
        x[300 - distance] += 1e4 if distance > 40 else 6
        x[300] += 1e4
        assert detector.detect(x) == []


@pytest.mark.parametrize("snr_db", [-10, 0, 10])
def test_a_ladder_gives_one_episode_with_the_correct_snr(ladder_detector, snr_db):
    start, end = ladder_detector.detect(embed_fault(LADDER.rungs[snr_db].sample(3000, seed=0)))
    assert 1000 < start.index < 1200 and end.snr_db == snr_db
    assert 4000 < end.index < (4400 if snr_db > 0 else 6500)  # no faint rung holds it open


def test_a_varying_snr_gives_one_episode(ladder_detector):
    parts = [LADDER.rungs[snr].sample(1500, seed=k) for k, snr in enumerate((-10, 10, -10, 10))]
    start, end = ladder_detector.detect(embed_fault(np.concatenate(parts)))
    assert start.index < 1200 and 7000 < end.index < 7400


@pytest.mark.parametrize("length", [150, 2000])
@pytest.mark.parametrize("name", TONES)
def test_the_label_comes_between_start_and_end(tone_detector, name, length):
    events = tone_detector.detect(embed_fault(TONES[name].sample(length, seed=0)))
    assert list_labels(events)[1:] == [("label", name), ("end", name)]
    assert events[1].onset == events[0].onset and len({event.id for event in events}) == 3


def test_an_unmodelled_fault_is_unknown_but_a_known_one_with_an_outlier_is_not():
    known = {name: TONES[name] for name in ("low", "high")}
    detector = Detector(background=NORMAL_AR, targets=known, threshold=20)
    unknown_model = AR(intercept=0, coefficients=[1.8 * np.cos(2.1), -0.81], variance=9)
    events = detector.detect(embed_fault(unknown_model.sample(2000, seed=0)))
    assert list_labels(events)[1:] == [("label", "unknown"), ("end", "unknown")]
    x = embed_fault(TONES["high"].sample(2000, seed=0))
    x[1100] = 1e6
    assert list_labels(detector.detect(x))[1:] == [("label", "high"), ("end", "high")]


def test_identical_targets_get_no_label():
    detector = Detector(
        background=NORMAL_AR, targets={"a": TARGET_HMM, "b": TARGET_HMM}, threshold=20
    )
    assert [
        event.event for event in detector.detect(embed_fault(TARGET_HMM.sample(2000, seed=0)))
    ] == [
        "start",
        "end",
    ]


def test_a_hold_off_counts_each_beat():
    x = NORMAL_AR.sample(3000, seed=0)
    for first in range(200, 3000, 100):
        x[first : first + 40] = TONES["high"].sample(40, seed=first)
    detector = Detector(background=NORMAL_AR, targets={"beat": TONES["high"]}, threshold=20)
    assert len(detector.detect(x)) == 1
    events = detector.replace(hold_off=60).detect(x)
    assert [event.index // 100 for event in events[::2]] == list(range(2, 30))
    assert {b.index - a.index for a, b in zip(events[::2], events[1::2], strict=True)} == {60}


@pytest.mark.parametrize(
    ("gain", "max_delay"), [(4, 30), (1.3, 700), (1.1, 5000), (0.8, 1500), (0.1, 150)]
)
def test_typicality_is_two_sided_at_several_scales(gain, max_delay):
    detector = Detector(background=NORMAL_AR, threshold=20)
    events = detector.detect(embed_fault(gain * NORMAL_AR.sample(6000, seed=0), 30_000))
    assert list_labels(events) == [("start", "atypical"), ("end", "atypical")]
    assert 1000 < events[0].index < 1000 + max_delay and abs(events[1].onset - 7000) < max_delay


@pytest.mark.parametrize("value", [0.0, 2.0, -50.0])
def test_a_sensor_stuck_at_any_value_is_detected(value):
    # At 2, each residual is one standard deviation, so the mean score is just as usual.
    start, _ = Detector(background=NORMAL_AR, threshold=20).detect(embed_fault(np.full(500, value)))
    assert 1000 <= start.index < 1015


@pytest.mark.parametrize("background", [COUPLED, make_random_hfhmm(2, 1, 3)], ids=["ar", "hfhmm"])
@pytest.mark.parametrize("channel", range(3))
@pytest.mark.parametrize("fault", ["noisy", "stuck"])
def test_typicality_names_the_channel(background, channel, fault):
    x = background.sample(2000, seed=0)
    noise = np.random.default_rng(1).normal(0, 2 * x[:, channel].std(), 1000)
    x[1000:, channel] = x[1000:, channel] + noise if fault == "noisy" else x[999, channel]
    start = Detector(background=background, threshold=20).detect(x)[0]
    assert 1000 <= start.index < 1100 and start.channel == channel


def test_a_gap_is_not_atypical():
    x = COUPLED.sample(9000, seed=0)
    x[1000:1005] = x[2000:4000] = x[5000:6000, 1] = np.nan
    events = Detector(background=COUPLED, threshold=20).detect(x)
    assert [event.event for event in events] == ["degraded", "restored"] * 2


@pytest.mark.parametrize(
    "targets", [{}, {"louder": AR(intercept=0, coefficients=[0.9, -0.4], variance=2.2)}]
)
def test_a_warm_up_measures_each_streams_baseline(targets):
    x = 1.3 * NORMAL_AR.sample(22_000, seed=0)
    x[500] = 1e6
    x[20_000:] *= 1.6
    plain = Detector(background=NORMAL_AR, targets=targets, threshold=20)
    assert plain.detect(x)[0].index < 5000
    (start,) = plain.replace(warm_up=2000).detect(x)
    assert 20_000 < start.index < 20_300


def test_the_adaptive_model_solves_least_squares_at_its_count():
    x = 1e6 + COUPLED.sample(1000, seed=0)
    model = AdaptiveAR(order=2, samples=500, channels=3)
    reference_fit = VAR(x[64:566] - 1e6).fit(2)  # it settles for 64 samples first
    for count in 566, 1000:
        _, (mean,), (covariance,) = model.predict(x[:count])
        np.testing.assert_allclose(
            mean - 1e6, reference_fit.forecast(x[count - 2 : count] - 1e6, 1)[0], atol=1e-6
        )
        np.testing.assert_allclose(covariance, reference_fit.sigma_u * (1 + 7 / 500), rtol=1e-6)
    for count in 1, 100, 900:
        density = model.predict(x[:count]).density(x[count : count + 1])
        np.testing.assert_allclose(np.log(density), model.score(x)[count], atol=1e-6)


@given(st.floats(), st.integers(0, 300))
def test_the_adaptive_models_scores_are_finite_for_any_value(value, index):
    x = NORMAL_AR.sample(400, seed=0)
    x[index] = value
    assert np.isfinite(AdaptiveAR(order=2, samples=200).score(x)).all()


@pytest.mark.parametrize("index", [0, 10, 100, 900])
def test_an_outlier_in_the_warm_up_does_not_bias_the_adaptive_model(index):
    x = NORMAL_AR.sample(3000, seed=0)
    x[index], x[index + 70] = 1e6, 1e4
    scores = AdaptiveAR(order=2, samples=1000).score(x)
    assert scores[2000:].mean() == pytest.approx(NORMAL_AR.score(x)[2000:].mean(), abs=0.01)


def test_a_faint_episode_ends_about_as_slowly_as_it_starts(ladder_detector):
    start, end = ladder_detector.detect(
        embed_fault(LADDER.rungs[-20].sample(20_000, seed=0), 30_000)
    )
    assert end.snr_db == -20 and 0 < end.index - 21_000 < 2000 + 4 * (start.index - 1000)


def test_a_second_fault_in_an_episode_gets_its_own_label(tone_detector):
    faults = TONES["low"].sample(1000, seed=0), TONES["high"].sample(3000, seed=0)
    events = tone_detector.detect(embed_fault(np.concatenate(faults)))
    assert list_labels(events)[1:] == [("label", "low"), ("label", "high"), ("end", "high")]


def test_a_fault_that_is_an_outlier_to_every_model_is_unknown(tone_detector):
    x = embed_fault(30 * TONES["middle"].sample(3000, seed=0))
    _, label, end = tone_detector.detect(x)
    assert label.label == end.label == "unknown" and label.index < 1400 and end.onset > 3990
