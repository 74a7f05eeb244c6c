"""Cross-validated thresholds, and the control charts that they are for."""

import numpy as np
import pytest
from scipy.signal import lfilter

from streamdet import AR
from streamdet_tools import fit, learn
from streamdet_tools.learning.cross_validation import FOLD_COUNT, split_fold
from streamdet_tools.training.refitting import refit_model
from support.examples import NORMAL_AR, TARGET_HMM
from support.factories import find_starts

WHITE_PAIR = AR(intercept=[0, 0], coefficients=[], variance=[1, 1])


def learn_rule(normal):
    return learn(normal, kind="ar", multiscale=False)


@pytest.mark.parametrize("recording_count", [1, 3, 9])
def test_each_sample_is_held_out_once_and_trains_the_other_folds(recording_count):
    values = np.arange(1003.0)
    recordings = np.array_split(values[:, None], recording_count)
    folds = [split_fold(recordings, index) for index in range(FOLD_COUNT)]
    assert sorted(np.concatenate([x for _, held_out in folds for x in held_out])) == list(values)
    for training, held_out in folds:
        assert sorted(np.concatenate(training + held_out)) == list(values)
        assert all((np.diff(x, axis=0) == 1).all() for x in training)


def test_the_background_is_fitted_to_all_of_the_normal_data():
    x = np.random.default_rng(0).standard_normal(4000) * np.repeat([1, 1, 1, 2], 1000)
    detector = learn_rule(x)
    assert detector.background.variance == pytest.approx(x.var(), rel=0.01)
    assert detector.record["held_out_samples"] > 3900 and find_starts(detector, x) == []


def test_a_refitted_model_still_differences_its_drifting_channel():
    x = WHITE_PAIR.sample(4000, seed=0)
    x[:, 1] = np.cumsum(x[:, 1])
    model = fit(x[:2000])
    refitted = refit_model(model, [3 * x[2000:]])
    assert refitted.order == model.order == 1 and refitted.coefficients[1, 1] == 1
    np.testing.assert_allclose(np.diagonal(refitted.variance), 9, rtol=0.1)


def test_a_refitted_hfhmm_follows_the_new_recording():
    x = 1.5 * TARGET_HMM.sample(4000, seed=0)
    refitted = refit_model(TARGET_HMM, [x[:2000, None]])
    assert (refitted.score(x) - TARGET_HMM.score(x))[2000:].mean() > 0.05


def test_a_recording_that_wanders_widens_the_normal_range():
    def draw_wandering(count, seed):
        innovations = np.random.default_rng(seed).standard_normal(count)
        log_gain = 0.2 * lfilter([(1 - 0.99**2) ** 0.5], [1, -0.99], innovations)
        return NORMAL_AR.sample(count, seed=seed + 1) * np.exp(log_gain)

    detector, x = learn_rule(draw_wandering(8000, 0)), draw_wandering(301_000, 2)
    x[300_000:] *= 4
    assert 300_000 <= find_starts(detector, x)[0] < 300_200


@pytest.fixture(scope="module")
def pair_detector():
    return learn_rule(WHITE_PAIR.sample(1500, seed=0))


@pytest.mark.parametrize(("gain", "length", "max_delay"), [(10, 50, 8), (2, 500, 250)])
def test_a_larger_change_starts_sooner(pair_detector, gain, length, max_delay):
    x = WHITE_PAIR.sample(1000, seed=1)
    x[500 : 500 + length, 0] *= gain
    assert 500 <= find_starts(pair_detector, x)[0] <= 500 + max_delay


def test_a_short_burst_at_twice_the_gain_starts_nothing(pair_detector):
    x = WHITE_PAIR.sample(1000, seed=1)
    x[500:520, 0] *= 2
    assert find_starts(pair_detector, x) == []


@pytest.mark.parametrize("step", [8, 100, 1e4])
def test_the_delay_of_an_end_does_not_grow_with_a_level_step(pair_detector, step):
    x = WHITE_PAIR.sample(1500, seed=1)
    x[500:900, 1] += step
    start, end = pair_detector.detect(x)
    assert 500 <= start.index < 510 and 900 < end.index < 950
