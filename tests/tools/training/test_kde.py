import numpy as np
import pytest
from scipy.stats import norm

import streamdet
from streamdet import StreamdetError
from streamdet_tools import fit
from streamdet_tools.simulation.simulators import simulate
from streamdet_tools.training.kde.statistics import NetworkTrainer
from support import reference
from support.examples import NORMAL_AR, assert_within_tolerance

pytestmark = pytest.mark.slow

SMALL_KDE = {"kind": "kde", "history": 2, "statistics": 1}


@pytest.fixture
def reuse_statistics(monkeypatch):
    """Train the networks once, for fits that differ only in `bandwidth`, which they do not use."""
    learn_statistics, results = NetworkTrainer.learn_statistics, {}

    def learn_once(trainer, *arguments):
        if trainer._jitter not in results:
            results[trainer._jitter] = learn_statistics(trainer, *arguments)
        return results[trainer._jitter]

    monkeypatch.setattr(NetworkTrainer, "learn_statistics", learn_once)


def test_telegraph_model_approaches_true_entropy_rate():
    test = simulate("telegraph", 30_000, seed=1)
    switch = 0.75 * np.abs(np.convolve(test, np.ones(4) / 4)[: len(test) - 1])
    stay, flip = (norm.pdf(test[1:], sign * np.sign(test[:-1]), 0.1) for sign in (0.8, -0.8))
    true_bits = -np.log2((1 - switch) * stay + switch * flip)[49:].mean()
    assert true_bits == pytest.approx(-0.523, abs=0.015)
    model = fit(simulate("telegraph", 10_000), "kde", history=25, examples=200)
    assert 0 < -model.score(test)[50:].mean() / np.log(2) - true_bits < 0.04
    assert model.entropy_rate(20_000) / np.log(2) == pytest.approx(true_bits, abs=0.06)
    weights = np.abs(model.layers[0][:, :25]).max(0)
    assert weights[:-5].max() < 0.15 * weights.max()  # The L1 penalty zeroes unused lags.


def test_thesis_settings_classify_two_telegraph_waves():
    options = {"kind": "kde", "history": 25, "statistics": 1, "examples": 200}
    short, long = (fit(simulate("telegraph", 1000, memory=m, seed=m), **options) for m in (4, 20))
    waves = (simulate("telegraph", 30_000, memory=m, seed=1) for m in (4, 20))
    sums = [(short.score(wave) - long.score(wave)).reshape(-1, 100).sum(1) for wave in waves]
    assert np.mean([sums[0] > 0, sums[1] < 0]) >= 0.95
    assert len(short.examples.centres) - short.background <= 200


def test_laser_model_is_accurate_normalised_and_samples_collapses(data, reuse_statistics):
    x = np.loadtxt(data / "laser/laser.txt")
    model, baseline = (fit(x[:1000], "kde", bandwidth=kind) for kind in ("variable", "global"))
    nats = -model.score(x)[1000:].mean()
    assert nats < 2.5 and nats < -baseline.score(x)[1000:].mean()
    assert_within_tolerance(model.score(x[950:1100]), reference.score_kde(model, x[950:1100]))
    grid = np.arange(-3000, 3000, 0.2)
    for end in 1050, 1062, 1070:  # Before, during and after an intensity collapse.
        assert model.predict(x[:end]).density(grid).sum() * 0.2 == pytest.approx(1, abs=1e-3)
    spike = x[1000:1200].copy()
    spike[100] = 20_000
    assert model.score(spike)[100] > -60
    # The amplitude grows slowly and collapses abruptly.
    growth = np.diff(np.ptp(model.sample(10_000, seed=0).reshape(-1, 25), axis=1))
    assert np.median(growth) > 0 and (growth < -50).sum() >= 5 and growth.min() < -growth.max()


def test_selection_finds_two_statistics_when_two_are_needed():
    generator = np.random.default_rng(0)
    x = np.zeros(3000)
    for t in range(3, len(x)):  # One lag sets the mean, and another the variance.
        x[t] = 0.8 * x[t - 1] + generator.normal() * (0.1 + 0.9 * (x[t - 3] > 0))
    model = fit(x, "kde", history=4, examples=100)
    entropies = model.record["entropy_by_statistics"]
    assert 2 <= model.statistics <= 4 and entropies[1] < entropies[0] - 0.05
    assert -model.score(x).mean() < 0.32  # True value: 0.27


def test_fixed_bandwidths_learn_linear_process(reuse_statistics):
    for bandwidth in "per-dimension", "global":
        model = fit(NORMAL_AR.sample(300, seed=0), **SMALL_KDE, bandwidth=bandwidth)
        assert model.score(NORMAL_AR.sample(3000, seed=1)).mean() > -1.53 and len(model.layers) == 1


@pytest.mark.parametrize("options", [{"objective": "ise"}, {"layers": 2}], ids=str)
def test_each_training_option_learns_linear_process(options):
    model = fit(NORMAL_AR.sample(300, seed=0), **SMALL_KDE | options)
    assert model.score(NORMAL_AR.sample(3000, seed=1)).mean() > -1.53  # True: -1.42; white: -1.77.
    assert len(model.layers) == options.get("layers", 1)


@pytest.mark.parametrize("given_as", ["appended", "input"])
def test_side_information_is_used_and_can_be_missing(given_as, tmp_path):
    def make_recording(seed):
        side, noise = np.random.default_rng(seed).normal(size=(2, 900))
        return np.column_stack([side, 2 * side + 0.1 * noise])

    fit(make_recording(0), **SMALL_KDE, given=[0], given_as=given_as).save(tmp_path / "m")
    model, test = streamdet.load(tmp_path / "m"), make_recording(1)
    assert model.score(test).mean() > 0.7  # True value: 0.88
    samples = model.sample(900, seed=0, given=test[:, 0])
    np.testing.assert_array_equal(samples[:, 0], test[:, 0])
    assert np.median(np.abs(samples[:, 1] - 2 * test[:, 0])) < 0.15
    test[:, 0] = np.nan
    min_score = -2.25 if given_as == "appended" else -2.8  # True value: -2.11
    assert model.score(test).mean() > min_score


def test_given_channel_may_be_constant():
    x = np.column_stack([NORMAL_AR.sample(200, seed=0), np.ones(200)])
    assert fit(x, **SMALL_KDE, given=[1]).score(x).mean() > -1.55


def test_drifting_data_are_differenced_by_default():
    walk = np.random.default_rng(0).normal(size=6000).cumsum()
    assert fit(walk[:400], **SMALL_KDE).score(walk)[1000:].mean() > -1.5  # True value: -1.42


def test_sampling_preserves_mean_of_binary_data():
    x = np.random.default_rng(0).random(300) < 0.05
    assert fit(x, **SMALL_KDE).sample(5000, seed=0).mean() == pytest.approx(x.mean(), abs=0.03)


@pytest.mark.parametrize("coordinates", ["level,time", "difference,time"])
def test_time_coordinate_learns_first_samples(coordinates):
    waveform = 3 * np.sin(np.linspace(0, 6, 60))
    *train, test = waveform + 0.1 * np.random.default_rng(0).normal(size=(7, 60))
    model = fit(train, "kde", statistics=1, coordinates=coordinates)
    assert model.score(test)[1:25].mean() > 0  # True value: 0.88
    assert np.abs(model.sample(20, seed=0) - waveform[1:21]).max() < 1


def test_difference_coordinates_are_offset_invariant():
    model = fit(NORMAL_AR.sample(300, seed=0).cumsum(), **SMALL_KDE, coordinates=["difference"])
    test = NORMAL_AR.sample(2000, seed=1).cumsum()
    np.testing.assert_allclose(model.score(test + 1e5), model.score(test), atol=1e-3)
    assert model.score(test).mean() > -1.53


def test_time_coordinate_predicts_steps_that_lags_cannot():
    generator = np.random.default_rng(0)
    waveform = np.repeat([0.0, 3.0, 0.0, -3.0], 10)
    *train, test = waveform + 0.2 * generator.normal(size=(21, 40))
    timed, baseline = (
        fit(train, **SMALL_KDE, coordinates=c).score(test)[5:].sum()
        for c in ("level,time", "level")
    )
    assert timed > baseline + 3


def test_multichannel_process_is_learned():
    def make_recording(seed):
        x = NORMAL_AR.sample(801, seed=seed)
        noise = np.random.default_rng(seed + 9).normal(size=800)
        return np.column_stack([x[1:], 5 * x[:-1] + noise])

    model = fit(make_recording(0)[:400], "kde", history=2, statistics=2)
    assert model.score(make_recording(1))[2:].mean() > -3.15  # True value: -2.84


def test_tied_values_keep_positive_bandwidth():
    x = np.where(np.random.default_rng(0).random(200) < 0.9, 1, 2)
    model = fit(x, **SMALL_KDE)
    assert (model.examples.deviations * model.scale).min() > 0.49
    assert model.examples.widths.min() > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"history": 0}, "history"),
        ({"history": 150}, "too short"),
        ({"bandwidth": "wide"}, "bandwidth"),
        ({"coordinates": ["space"]}, "coordinates"),
        ({"given": [0]}, "leave one"),
        ({"states": 3}, "states"),
        ({"histroy": 3}, "histroy"),
        ({"kind": "ar"}, "only to a KDE"),
    ],
)
def test_invalid_options_raise_descriptive_error(options, message):
    with pytest.raises(StreamdetError, match=message):
        fit(NORMAL_AR.sample(160, seed=0), **SMALL_KDE | options)
