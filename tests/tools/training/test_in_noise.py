import numpy as np
import pytest
from scipy.signal import welch
from scipy.sparse import csr_array
from statsmodels.tsa.arima_process import arma_acovf

import streamdet
from streamdet import AR, Ladder, StreamdetError, Whitened
from streamdet.kernels.hmm.viterbi import find_best_path
from streamdet_tools import compose, fit, fit_in_noise, fit_noise, learn, mix
from streamdet_tools.simulation.simulators import simulate, simulate_matched_noise
from support import reference
from support.examples import (
    NORMAL_AR,
    TARGET_HMM,
    assert_within_tolerance,
    make_random_ar,
    make_random_hfhmm,
)

pytestmark = pytest.mark.slow

OFFSET_AR = AR(intercept=3.0, coefficients=[-0.5], variance=4.0)


@pytest.fixture(scope="module")
def scroll_and_noise():
    clean = simulate("double-scroll", 40_000, seed=1)
    return clean, simulate_matched_noise(clean, 80_000, seed=2)


@pytest.fixture(scope="module")
def fitted_hfhmm():
    return fit(TARGET_HMM.sample(30_000, seed=0), states=2, order=2)


def measure_detection_rate(model, background, snr_db):
    """At a 5% false alarm rate, from 200 trials per hypothesis."""
    sums = [
        [(model.score(trial) - background.score(trial))[10:].sum() for trial in x.reshape(-1, 500)]
        for x in (
            simulate("noise", 100_000, seed=3),
            simulate("double-scroll", 100_000, snr_db=snr_db, seed=4),
        )
    ]
    return np.mean(sums[1] > np.quantile(sums[0], 0.95))


@pytest.mark.parametrize(("states", "successors"), [(200, 2), (1024, 6), (333, 1)])
def test_sparse_transitions_match_reference(states, successors):
    model = make_random_hfhmm(states, 1, successors=successors)
    x = model.sample(12, seed=0)
    x[6] = np.nan
    assert_within_tolerance(model.score(x), reference.score_hfhmm(model, x))


def test_whitened_model_matches_reference():
    model = Whitened(make_random_ar(30), make_random_hfhmm(5, 2))
    x = model.sample(80, seed=0)
    assert_within_tolerance(model.score(x), reference.score_whitened(model, x))


def test_ladder_is_switching_mixture_and_identifies_snr():
    ladder = Ladder({-3: NORMAL_AR, 6: OFFSET_AR})
    x = np.concatenate([NORMAL_AR.sample(100, seed=0), OFFSET_AR.sample(300, seed=1)])
    expected = reference.score_switching(np.array([NORMAL_AR.score(x), OFFSET_AR.score(x)]), 1e-4)
    np.testing.assert_allclose(ladder.score(x), expected, atol=1e-9)
    assert (ladder.likeliest(x[:100]), ladder.likeliest(x[100:])) == (-3, 6)


@pytest.mark.parametrize("seed", range(5))
def test_beam_search_finds_minimum_cost_path(seed):
    generator = np.random.default_rng(seed)
    means, costs = generator.normal(size=12), generator.uniform(0.1, 1, (12, 12))
    samples, sparse = 0.5 * generator.normal(size=200), csr_array(costs)
    edges = sparse.indptr.astype(int), sparse.indices.astype(int), sparse.data
    path = find_best_path(samples[:, None], means[:, None], *edges, np.zeros(200, int))
    cost = costs[np.append(0, path[:-1]), path].sum() + np.square(samples - means[path]).sum()
    assert cost == pytest.approx(reference.compute_min_path_cost(samples, means, costs, 0))


def test_composed_ar_has_summed_autocovariances():
    summed = compose(NORMAL_AR, OFFSET_AR, weights=(2, -0.5), order=12)

    def compute_autocovariances(model):
        return arma_acovf(np.append(1, -model.coefficients), [1], 13, model.variance)

    expected = 4 * compute_autocovariances(NORMAL_AR) + compute_autocovariances(OFFSET_AR) / 4
    np.testing.assert_allclose(compute_autocovariances(summed), expected, atol=1e-8)
    assert summed.intercept / (1 - summed.coefficients.sum()) == pytest.approx(-1)


def test_product_state_matches_least_squares_on_its_samples():
    generator = np.random.default_rng(0)
    paths = [np.cumsum(generator.random(60_000) < probability) % 2 for probability in (0.05, 0.02)]
    sources = [40 * path + generator.normal(size=60_000) * (1 + path) for path in paths]
    first, second = (fit(source, states=2, order=0) for source in sources)
    summed = compose(first, second, weights=(1, 0.5), order=2)
    np.testing.assert_allclose(summed.transitions, np.kron(first.transitions, second.transitions))
    x, high = sources[0] + 0.5 * sources[1], [np.argmax(m.intercepts) for m in (first, second)]
    ends = 2 + np.flatnonzero(paths[0][2:] > paths[1][2:])
    design = np.column_stack([np.ones(len(ends)), x[ends - 1], x[ends - 2]])
    solution, (residual_sum,), *_ = np.linalg.lstsq(design, x[ends])
    state = 2 * high[0] + 1 - high[1]
    np.testing.assert_allclose(summed.coefficients[state], solution[1:], atol=0.01)
    assert summed.variances[state] == pytest.approx(residual_sum / len(ends), rel=0.03)


@pytest.mark.parametrize("equal_power", [False, True])
def test_compose_and_mix_define_snr_identically(equal_power):
    noise = OFFSET_AR.sample(200_000, seed=1)
    x = mix(50 + 7 * NORMAL_AR.sample(200_000, seed=0), noise, 3, equal_power=equal_power)
    assert x.var() / noise.var() == pytest.approx(1 if equal_power else 1 + 10**0.3, rel=0.01)
    model = compose(NORMAL_AR, OFFSET_AR, snr_db=3, equal_power=equal_power)
    assert model.score(x).mean() == pytest.approx(fit(x, "ar", order=10).score(x).mean(), abs=1e-3)


def test_moments_of_32_lags_are_saved(fitted_hfhmm, tmp_path):
    fitted_hfhmm.save(tmp_path / "m")
    loaded = streamdet.load(tmp_path / "m")
    original, reloaded = (
        compose(model, NORMAL_AR, snr_db=0, order=32) for model in (fitted_hfhmm, loaded)
    )
    np.testing.assert_array_equal(original.coefficients, reloaded.coefficients)
    assert original.order == 32 and compose(original, NORMAL_AR, snr_db=0).order == 32


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"order": 33}, "0 to 32"),
        ({"signal": TARGET_HMM}, "no saved moments"),
        ({"noise": make_random_ar(1, 2)}, "channel"),
        ({"noise": AR(intercept=0, coefficients=[1], variance=1)}, "not stationary"),
        ({"weights": (1, 1)}, "either"),
        ({"snr_db": np.nan}, "SNR"),
        ({"snr_db": None, "weights": (0, 0)}, "weights"),
    ],
)
def test_invalid_compose_arguments_raise_descriptive_error(fitted_hfhmm, overrides, message):
    with pytest.raises(StreamdetError, match=message):
        compose(**{"signal": fitted_hfhmm, "noise": NORMAL_AR, "snr_db": 0} | overrides)


def test_trellis_detects_signal_that_composition_misses(scroll_and_noise):
    clean, noise = scroll_and_noise
    background, small = fit_noise(noise), fit(clean[:10_000], states=12, order=5)
    composed = compose(small, background, snr_db=-4, equal_power=True)
    assert measure_detection_rate(composed, fit(noise, "ar", order=10), -4) < 0.4
    model = fit_in_noise(clean, noise, -4, equal_power=True, states=1024)
    assert measure_detection_rate(model, background, -4) > 0.95


def test_learn_detects_signal_in_noise_and_reports_snr(scroll_and_noise):
    clean, noise = scroll_and_noise
    options = {"snr_db": (-3, 6), "equal_power": True, "states": 256}
    detector = learn(noise[:40_000], {"chaos": 1e-6 * clean[:15_000] + 5}, **options)
    for snr_db in -3, 3:
        noise_only = simulate("noise", 12_000, seed=5)
        mixture = simulate("double-scroll", 4000, snr_db=snr_db, seed=6)
        start, end = detector.detect(
            np.concatenate([noise_only[:3000], mixture, noise_only[3000:]])
        )
        assert 3000 < start.index < 4500 and end.snr_db == snr_db


def test_linear_signal_selects_linear_model():
    model = fit_in_noise(OFFSET_AR.sample(20_000, seed=0), NORMAL_AR, -6, states=64)
    x = mix(OFFSET_AR.sample(50_000, seed=1), NORMAL_AR.sample(50_000, seed=2), -6)
    ideal = compose(OFFSET_AR, NORMAL_AR, snr_db=-6, order=32)
    assert model.states == 1
    assert model.score(x).mean() == pytest.approx(ideal.score(x).mean(), abs=2e-3)


def test_fit_in_noise_handles_multichannel_short_recordings_with_gaps():
    def make_tone(count, phase):
        phasor = np.exp(0.3j * np.arange(count) + 1j * phase)
        return np.column_stack([phasor.real, phasor.imag, np.zeros(count)])

    noise, clean = make_random_ar(2, 3), [make_tone(300, phase) for phase in range(8)]
    clean[0][50] = np.nan
    model = fit_in_noise(clean, noise.sample(20_000, seed=0), -12, states=64)
    noise_only = noise.sample(20_000, seed=1)
    mixture = mix(make_tone(20_000, 0.5), noise_only, -12)
    gains = [(model.score(x) - noise.score(x)).mean() for x in (noise_only, mixture)]
    assert gains[0] < -0.02 and gains[1] > 0.02


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"snr_db": (5, -5)}, "lowest, highest"),
        ({"snr_db": "mixture"}, "SNR"),
        ({"states": 10**6}, "states"),
        ({"clean": np.arange(20.0)}, "too short"),
        ({"clean": np.ones(500)}, "constant"),
        ({"noise": np.ones(500)}, "noise: .*constant"),
        ({"noise": make_random_ar(1, 2)}, "channel"),
    ],
)
def test_invalid_fit_in_noise_arguments_raise_descriptive_error(overrides, message):
    with pytest.raises(StreamdetError, match=message):
        fit_in_noise(
            **{"clean": OFFSET_AR.sample(500, seed=0), "noise": NORMAL_AR, "snr_db": 0} | overrides
        )


def test_generated_noise_matches_recording_spectrum():
    recording = simulate("lorenz", 100_000)
    noise = simulate_matched_noise(recording, 100_000)
    expected, actual = (welch(x, window="blackmanharris")[1] for x in (recording, noise))
    assert np.abs(np.log(expected / actual)[1:-1]).mean() < 0.1
