import io
import json
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats

import streamdet_tools as tools
from streamdet import AR, Detector, StreamdetError
from streamdet.preprocessing.decimation import Decimator
from streamdet_tools.cli import main
from streamdet_tools.evaluation import delays, plots, roc, trials
from support.examples import NORMAL_AR, TARGET_HMM, make_random_ar, make_random_hfhmm

pytestmark = pytest.mark.slow

WHITE, SHIFTED, LOUD = (
    AR(intercept=mean, coefficients=[], variance=variance)
    for mean, variance in ((0, 1), (0.5, 1), (0, 2))
)


def test_trials_do_not_span_recordings():
    blocks = trials.cut([np.arange(7), np.arange(2), 10 + np.arange(4)], 3)
    assert blocks[..., 0].tolist() == [[0, 1, 2], [3, 4, 5], [10, 11, 12]]


@pytest.mark.parametrize("channels", [1, 2])
def test_each_trial_is_a_new_stream_in_any_batch(channels, monkeypatch):
    background = make_random_ar(2, channels)
    targets = [make_random_hfhmm(3, 4, channels, seed=seed) for seed in (1, 2)]
    blocks = trials.cut(targets[0].sample(700, seed=0), 20)
    monkeypatch.setattr(trials, "_MAX_BATCH_STATE", 3 * targets[0].state_size)
    expected = [
        max((target.score(block) - background.score(block))[4:].sum() for target in targets)
        for block in blocks
    ]
    np.testing.assert_allclose(trials.ratio_statistics(background, targets, blocks), expected)


def test_gaps_give_no_evidence_and_mostly_empty_trials_are_dropped():
    blocks = trials.cut(TARGET_HMM.sample(60, seed=0), 20)
    blocks[0, 10] = blocks[1, 5:15] = np.nan
    ratios = TARGET_HMM.score(blocks[0]) - NORMAL_AR.score(blocks[0])
    statistics = trials.ratio_statistics(NORMAL_AR, TARGET_HMM, blocks)
    assert statistics[0] == pytest.approx(ratios[2:].sum())
    assert np.isnan(statistics).tolist() == [False, True, False]


def test_label_selects_one_target():
    detector = Detector(background=WHITE, targets={"up": SHIFTED, "loud": LOUD}, threshold=5)
    blocks = trials.cut(WHITE.sample(500, seed=0), 10)
    up, loud, best = (
        trials.compute_detector_statistics(detector, blocks, n) for n in ("up", "loud", None)
    )
    np.testing.assert_allclose(up, (0.5 * blocks - 0.125).sum((1, 2)), atol=1e-3)
    assert best.tolist() == np.maximum(up, loud).tolist()


@pytest.mark.parametrize("warm_up", [None, 500])
def test_without_targets_the_statistic_is_the_peak_of_the_trace(warm_up):
    plain = Detector(background=NORMAL_AR, threshold=30)
    normal, target = NORMAL_AR.sample(20_000, seed=0), TARGET_HMM.sample(2000, seed=1)
    (result,) = tools.evaluate(plain.replace(warm_up=warm_up), normal, target, length=100).results
    peaks = [plain.trace(trial).max() for trial in target.reshape(-1, 100)]
    assert result.target.mean == pytest.approx(np.mean(peaks))
    assert (result.point.detection, result.delays[-1].missed) == (1, 0)
    assert result.delays[0].interval is not None


def test_the_interval_allows_for_an_estimated_threshold():
    generator, expected = np.random.default_rng(0), stats.norm.sf(stats.norm.isf(0.02) - 2)
    points = [
        roc.detection(generator.normal(size=400), generator.normal(2, size=1000), 0.02)
        for _ in range(400)
    ]
    assert 0.94 <= np.mean([point.low <= expected <= point.high for point in points]) < 1
    # An interval that took the threshold as exact would miss about half of the time.
    assert np.mean([abs(point.detection - expected) < 0.031 for point in points]) < 0.6
    assert stats.norm.sf([point.threshold for point in points]).mean() == pytest.approx(0.02, 0.06)


def test_interval_is_clopper_pearson_for_an_exact_threshold():
    point = roc.detection(np.zeros(2000), [1] * 30 + [0] * 20)
    exact = stats.binomtest(30, 50).proportion_ci()
    assert (point.detection, point.low, point.high) == pytest.approx((0.6, *exact), abs=1e-6)


def test_area_equals_the_mann_whitney_statistic():
    normal, target = np.random.default_rng(0).poisson([[3], [4]], (2, 100))
    assert roc.compute_area(normal, target) == pytest.approx(
        stats.mannwhitneyu(target, normal).statistic / 1e4
    )


@pytest.mark.parametrize(
    ("detections", "expected"),
    [([1, 0.8, 0], 2.5), ([1, 0.8, 0.95], 2.5), ([1, 1, 0.9], None), ([0.8, 0.95, 0], None)],
)
def test_the_90_percent_point_is_never_extrapolated(detections, expected):
    assert roc.snr_reaching([5, 0, -5], detections) == pytest.approx(expected)


def test_a_shift_in_the_mean_has_the_textbook_roc_and_run_lengths():
    detector = Detector(background=WHITE, targets={"up": SHIFTED}, threshold=30)
    normal, target = WHITE.sample(200_000, seed=1), SHIFTED.sample(50_000, seed=2)
    (short,) = tools.evaluate(detector, normal, target, length=25, delay=False).results
    for point in short.roc:
        expected = stats.norm.sf(stats.norm.isf(point.false_alarms) - 2.5)
        assert point.low - 0.005 <= expected <= point.high + 0.005
        assert point.gaussian == pytest.approx(expected, abs=0.02)

    *sweep, configured = tools.evaluate(detector, normal, target, length=500).results[0].delays
    for row in sweep:
        # Siegmund's approximations, for steps of mean ∓1/8 and deviation 1/2.
        height = row.threshold + 1.166 * 0.5
        assert 0.5 < row.interval / (8 * (np.exp(height) - height - 1)) < 2
        assert 0.6 < row.median / (8 * (height - 1)) < 1.1
        assert row.interval_low < row.interval < row.interval_high
    assert len(sweep) == 5
    assert (configured.threshold, configured.false_starts, configured.interval) == (30, 0, None)
    assert configured.interval_low == pytest.approx(200_000 / np.log(40))


def test_misses_and_open_episodes_are_not_counted_as_detections(detector):
    normal = [NORMAL_AR.sample(2000, seed=0)[:, None]]
    sweep = delays.sweep_thresholds(detector, normal, 100)[-1:]
    blocks = trials.cut([TARGET_HMM.sample(400, seed=1), NORMAL_AR.sample(600, seed=2)], 100)
    (row,) = delays.measure_delays(detector, sweep, normal, blocks)
    assert (row.onsets, row.missed, row.median) == (10, 6, None)
    (row,) = delays.measure_delays(
        detector, sweep, [TARGET_HMM.sample(100, seed=3)[:, None]], blocks
    )
    assert (row.onsets, row.already_alarmed, row.median) == (0, 10, None)


def test_the_discontinuity_between_recordings_is_not_detected():
    walk, noisy_walk = (AR(intercept=0, coefficients=[0.9999], variance=v) for v in (1, 9))
    detector = Detector(
        background=walk, targets={"t": noisy_walk}, rule="window", window=20, threshold=30
    )
    result = tools.evaluate(detector, walk.sample(5000, 0), walk.sample(5000, 1) + 50, length=50)
    assert result.results[0].delays[-1].missed == 100


def test_detection_against_snr_follows_the_chi_squared_law():
    detector = Detector(background=WHITE, targets={"loud": LOUD}, threshold=20)
    normal, clean = WHITE.sample(300_000, seed=1), 7 + 100 * WHITE.sample(200_000, seed=2)
    options = {"length": 100, "delay": False}
    result = tools.evaluate(detector, normal, clean, snr_db=[0, -1, -2, -3, -4], **options)
    expected = 10 * np.log10(stats.chi2.isf(0.01, 100) / stats.chi2.isf(0.9, 100) - 1)
    assert result.snr_90_low < expected < result.snr_90_high < result.snr_90_low + 1
    assert result.snr_90 == pytest.approx(expected, abs=0.3)
    assert result.results[2].energy.detection == pytest.approx(
        result.results[2].point.detection, 0.01
    )
    (equal,) = tools.evaluate(
        detector, normal, clean, snr_db=0, equal_power=True, **options
    ).results
    assert equal.point.low < 0.01 < equal.point.high


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"length": 0}, "positive integer"),
        ({"length": 2}, "settle in 2"),
        ({"length": 100}, "needs 99 normal trials, and there are 20"),
        ({"target": np.ones(5)}, "target recordings: a trial takes 10"),
        ({"target": np.ones((50, 2))}, "2 channel"),
        ({"target": np.full(50, np.nan)}, "no target trial"),
        ({"false_alarms": np.nan}, "between 0 and 1"),
        ({"snr_db": [0, "loud"]}, "SNR must be a number"),
        ({"equal_power": True}, "only where an SNR"),
        ({"label": "smooth"}, "no target 'smooth'; it has rough"),
        ({"detector": NORMAL_AR}, "takes a detector"),
    ],
)
def test_invalid_input_raises_a_specific_error(detector, changes, message):
    valid = {"normal": NORMAL_AR.sample(2000, 0), "target": TARGET_HMM.sample(200, 1), "length": 10}
    with pytest.raises(StreamdetError, match=message):
        tools.evaluate(**{"detector": detector} | valid | changes)


def test_an_evaluation_without_detections_can_be_plotted(detector):
    result = tools.evaluate(detector, NORMAL_AR.sample(2000, 0), NORMAL_AR.sample(200, 1), length=5)
    figure, image = plots.plot(result), io.BytesIO()
    figure.savefig(image, format="png")
    assert image.getvalue().startswith(b"\x89PNG")
    assert {row.median for row in result.results[0].delays} == {None}
    assert figure.axes[-1].get_title() == "Most onsets were missed"


@pytest.mark.parametrize("has_target", [True, False])
def test_a_decimating_detector_is_evaluated_in_input_samples(has_target):
    background, loud = (AR(intercept=0, coefficients=[], variance=v) for v in (1 / 8, 1e4))
    targets = {"loud": loud} if has_target else {}
    detector = Detector(
        background=background, targets=targets, transforms=[Decimator(8)], threshold=30
    )
    normal, target = WHITE.sample(12_000, seed=0), 300 * WHITE.sample(4000, seed=1)
    evaluate = partial(tools.evaluate, detector, normal, target, false_alarms=0.1)
    with pytest.raises(StreamdetError, match="95 samples is too short") as error:
        evaluate(length=95)  # the filter has 96 taps
    min_length = int(str(error.value).split()[-1])
    with pytest.raises(StreamdetError, match=f"at least {min_length}"):
        evaluate(length=min_length - 1)
    (shortest,) = evaluate(length=min_length, delay=False).results
    assert shortest.target.dropped == 0 and shortest.point.detection > 0.9

    row = evaluate(length=400).results[0].delays[-1]
    assert (row.threshold, row.false_starts, row.missed) == (30, 0, 0)
    start = detector.detect(np.concatenate([normal, target]))[0]
    assert row.median == pytest.approx(start.index - len(normal), abs=48)  # the group delay
    assert row.interval_low == pytest.approx((12_000 - 95) / np.log(40))


def test_the_command_prints_json_and_keeps_names_as_text(detector, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    detector.save(r"$\oops$")
    normal = NORMAL_AR.sample(6000, seed=0)
    normal[:40] = np.nan
    np.save("n.npy", normal)
    np.save("t.npy", TARGET_HMM.sample(1000, seed=1))
    line = r"evaluate $\oops$ --normal n.npy n.npy --target t.npy --length 50 --snr -20 --snr 10"
    result = CliRunner().invoke(main, f"{line} --plot p.png".split(), catch_exceptions=False)
    result = json.loads(result.stdout)
    assert (result["normal"]["trials"], result["normal"]["dropped"]) == (238, 2)
    assert -20 < result["snr_90"] < 10
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")
    assert CliRunner().invoke(main, f"{line} --plot p.doc".split()).exit_code == 2


def test_the_commands_load_without_numpy():
    check = "import sys, streamdet_tools.cli; assert not {'numpy', 'numba'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
