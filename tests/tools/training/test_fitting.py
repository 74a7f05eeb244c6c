from functools import cache

import numpy as np
import pytest
from scipy.stats import norm
from statsmodels.regression.linear_model import yule_walker
from statsmodels.tsa.api import VAR

from streamdet import AR, HFHMM, StreamdetError, load
from streamdet.models import Whitened
from streamdet.models.regressions import Regressions
from streamdet_tools import fit
from streamdet_tools.simulation.simulators import simulate
from streamdet_tools.training import baum_welch, initialisation
from streamdet_tools.training.composition import compose, solve_regressions
from streamdet_tools.training.corpus import Corpus
from support import reference
from support.examples import NORMAL_AR, TARGET_HMM, make_random_ar, make_random_hfhmm

pytestmark = pytest.mark.slow

OPTIONS = {
    "ar": {"kind": "ar", "order": 4},
    "hfhmm": {"kind": "hfhmm", "states": 6, "order": 2},
    "kde": {"kind": "kde", "history": 2, "statistics": 1, "examples": 80},
    "selected": {},
}
for_each_kind = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def get_length(options):
    """A KDE's training time grows with the square of its minibatch, of up to 400 samples."""
    return 300 if options.get("kind") == "kde" else 2000


def get_recording(kind):
    return TARGET_HMM.sample(get_length(OPTIONS[kind]), seed=0)


@cache
def fit_shared_recording(kind):
    return fit(get_recording(kind), **OPTIONS[kind], seed=7)


def remove_sampling_bounds(model):
    arrays = model.without_moments().arrays()
    del arrays["ranges"]
    return HFHMM.from_arrays(arrays)


def test_double_scroll_entropies_match_published_values():
    train, test = simulate("double-scroll", 25_000), simulate("double-scroll", 50_000, seed=1)
    assert -fit(train, "hfhmm", states=30, order=5).score(test).mean() <= 3.2
    assert -fit(train, "ar", order=200).score(test).mean() == pytest.approx(7.74, abs=0.02)


def test_ar_matches_statsmodels():
    x = NORMAL_AR.sample(20_000, seed=0) + 5
    peer, model = yule_walker(x, 6, method="mle", result_object=True), fit(x, "ar", order=6)
    np.testing.assert_allclose(model.coefficients, peer.rho, atol=2e-3)
    assert model.variance == pytest.approx(peer.sigma**2, rel=2e-3)

    x = make_random_ar(3, 2).sample(20_000, seed=0) * [1, 1000]
    peer, model = VAR(x).fit(3), fit(x, "ar", order=3)
    units = np.outer([1, 1000], [1, 1e-3] * 3)
    np.testing.assert_allclose(model.coefficients / units, np.hstack(peer.coefs) / units, atol=2e-3)
    np.testing.assert_allclose(model.variance, peer.sigma_u_mle, rtol=2e-3)


def test_ar_recovers_variance_of_peaked_spectrum_with_gaps():
    true_model = AR(intercept=0, coefficients=np.poly([0.97, 0.95, 0.9])[1:] * -1, variance=1)
    x = true_model.sample(5000, seed=0)
    x[::200] = np.nan
    assert fit(x, "ar", order=3).variance == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize(("states", "length"), [(3, 6), (7, 4), (18, 3), (30, 3), (40, 2)])
def test_e_step_matches_path_enumeration(states, length):
    model = make_random_hfhmm(states, 1)
    corpus = Corpus(model.sample(length + 1, seed=0))
    x = corpus.samples[1 : length + 2, 0]
    means = model.intercepts + x[:-1, None] * model.coefficients.T
    log_densities = norm.logpdf(x[1:, None], means, np.sqrt(model.variances))
    weights = reference.enumerate_paths(
        np.full(states, 1 / states), model.transitions, log_densities
    )
    paths, total = np.array(list(weights)), sum(weights.values())
    posteriors = np.array(list(weights.values()))[:, None] / total
    transition_counts, marginals = np.zeros((states, states)), np.zeros((length, states))
    np.add.at(transition_counts, (paths[:, :-1], paths[:, 1:]), posteriors)
    np.add.at(marginals, (np.arange(length), paths), posteriors)

    regressions = Regressions(*reference.get_regression_arrays(model))
    parameters = baum_welch.Parameters(regressions, model.transitions, 1e-12, np.ones(states))
    result = baum_welch.run_e_step(
        corpus, baum_welch.split_runs(corpus.find_usable(1), 1), parameters
    )
    assert result.score * length == pytest.approx(np.log(total), abs=1e-4)
    np.testing.assert_allclose(result.transition_counts, transition_counts, atol=1e-5)
    counts, means, covariances = result.moments
    windows = np.column_stack([x[1:], x[:-1]])
    np.testing.assert_allclose(counts[:, None] * means, marginals.T @ windows, atol=1e-4)
    products = counts[:, None, None] * (covariances + means[:, None] * means[..., None])
    np.testing.assert_allclose(
        products, np.einsum("ts,ti,tj->sij", marginals, windows, windows), atol=2e-4
    )


@pytest.mark.parametrize(("states", "order", "channels"), [(2, 0, 1), (9, 12, 1), (5, 3, 3)])
def test_m_step_is_weighted_least_squares(states, order, channels):
    corpus = Corpus(make_random_hfhmm(3, 2, channels).sample(3000, seed=0))
    ends = np.flatnonzero(usable := corpus.find_usable(order))
    model = next(
        initialisation.generate_models(corpus, ends, states, order, np.random.default_rng(0))
    )
    result = baum_welch.run_e_step(corpus, baum_welch.split_runs(usable, order), model)
    windows = np.hstack([corpus.samples[ends - lag] for lag in range(order + 1)])
    pooled = np.atleast_2d(np.cov(windows.T, bias=True))
    np.testing.assert_allclose(result.moments.pool_sets().covariances[0], pooled, atol=1e-4)
    fitted = baum_welch.run_m_step(corpus, result, model).regressions
    for actual, expected in zip(fitted, solve_regressions(result.moments, channels), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("channels", [1, 2])
def test_em_is_monotonic_on_recordings_of_unequal_length(channels):
    true_model = make_random_hfhmm(4, 2, channels)
    corpus = Corpus([true_model.sample(length, seed=length) for length in (2500, 90, 700)])
    usable = corpus.find_usable(2)
    assert usable.sum() == 2500 + 90 + 700 - 3 * 2
    model = next(
        initialisation.generate_models(
            corpus, np.flatnonzero(usable), 5, 2, np.random.default_rng(0)
        )
    )
    scores = []
    for _ in range(60):
        result = baum_welch.run_e_step(corpus, baum_welch.split_runs(usable, 2), model)
        model = baum_welch.run_m_step(corpus, result, model)
        scores.append(result.score)
    assert np.diff(scores).min() > -1e-6 and scores[-1] > scores[0] + 0.02


@pytest.mark.parametrize("options", [{"kind": "ar"}, {"kind": "hfhmm", "states": 2}])
def test_no_window_spans_two_recordings(options):
    generator = np.random.default_rng(0)
    walks = [1000 * level + generator.normal(size=300).cumsum() for level in (1, -1, 1, -1)]
    model = fit(walks, order=1, **options)
    assert np.max(model.variance if isinstance(model, AR) else model.variances) < 2


@pytest.mark.parametrize("channels", [1, 2])
def test_training_recovers_known_hfhmm(channels):
    true_model = TARGET_HMM if channels == 1 else make_random_hfhmm(3, 2, 2)
    model = fit(true_model.sample(20_000, seed=0), "hfhmm", states=true_model.states, order=2)
    test = true_model.sample(20_000, seed=1)
    assert model.score(test).mean() > true_model.score(test).mean() - 0.01
    assert model.record["converged"]


def test_selected_kind_matches_generating_model():
    linear = fit(NORMAL_AR.sample(8000, seed=0))
    assert isinstance(linear, AR) and linear.order == 2
    assert isinstance(fit(TARGET_HMM.sample(8000, seed=0)), HFHMM)


def test_single_state_and_order_selection_on_white_noise():
    assert fit(NORMAL_AR.sample(500, seed=0), states=1, order=2).states == 1
    noises = np.random.default_rng(0).normal(size=(20, 500))
    assert sum(fit(noise, "ar").order > 0 for noise in noises) <= 2


@pytest.mark.parametrize("kind", OPTIONS)
def test_same_seed_gives_identical_file(kind, tmp_path):
    fit_shared_recording(kind).save(tmp_path / "a")
    fit(get_recording(kind), **OPTIONS[kind], seed=7).save(tmp_path / "b")
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@pytest.mark.parametrize("kind", OPTIONS)
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, -3e10), (1, 1e7)])
def test_units_and_offset_change_only_the_jacobian(kind, scale, offset):
    model = fit(get_recording(kind) * scale + offset, **OPTIONS[kind], seed=7)
    test = TARGET_HMM.sample(300, seed=1)
    expected = fit_shared_recording(kind).score(test) - np.log(scale)
    np.testing.assert_allclose(model.score(test * scale + offset), expected, atol=0.02)


@for_each_kind
def test_binary_samples_give_bounded_scores(options):
    x = np.random.default_rng(0).integers(2, size=get_length(options))
    model = fit(x, **options)
    assert np.isfinite(model.score(x)).all() and model.score(x)[5:].max() < 1
    if isinstance(model, HFHMM):
        assert model.initial.min() > 1e-3 and model.transitions.sum(0).min() > 0


@for_each_kind
def test_constant_segment_does_not_degrade_model(options):
    x = NORMAL_AR.sample(2 * get_length(options), seed=0)
    x[100 : 100 + len(x) // 10] = 0.5
    model = fit(x, **options)
    assert np.isfinite(model.score(x)).all()
    assert model.score(NORMAL_AR.sample(3000, seed=1)).mean() > -1.55


@pytest.mark.parametrize(
    "options", [{"kind": "ar", "order": 30}, {"states": 40, "order": 3}, OPTIONS["kde"]]
)
@pytest.mark.parametrize("step", [0.1, np.pi / 10])
def test_noiseless_sine_has_bounded_likelihood(options, step):
    x = np.sin(step * np.arange(2 * get_length(options)))
    scores = fit(x, **options).score(x)
    assert np.isfinite(scores).all() and scores.max() < 12 and np.median(scores) > 1


@for_each_kind
def test_identical_channels_and_large_float32_offset_give_finite_scores(options):
    x = NORMAL_AR.sample(get_length(options), seed=0)
    for recording in np.column_stack([x, x]), (x + 1e6).astype(np.float32):
        scores = fit(recording, **options).score(recording)
        assert np.isfinite(scores).all() and np.median(scores) > -2


@for_each_kind
def test_missing_samples_and_outliers_do_not_degrade_model(options):
    x = NORMAL_AR.sample(2 * get_length(options), seed=0)
    x[[10, 100, 101, 300]] = np.inf, -9999, np.nan, 1e300
    x[400:450] = np.nan
    assert fit(x, **options).score(NORMAL_AR.sample(3000, seed=1)).mean() > -1.5


@for_each_kind
@pytest.mark.parametrize(
    ("recording", "message"),
    [
        (np.full(500, 0.1), "constant"),
        ([1.0, 2.0, 4.0], "too short"),
        (np.full(500, np.nan), "too short"),
        ([], "no recordings"),
        ([np.ones((90, 2)), np.ones(90)], "channels"),
        (np.ones((2, 900)), "samples go in rows"),
    ],
)
def test_invalid_recordings_raise_descriptive_error(options, recording, message):
    with pytest.raises(StreamdetError, match=message):
        fit(recording, **options)


@pytest.mark.parametrize("length", [8, 9, 13, 17, 30, 80])
def test_very_short_recordings_give_finite_scores(length):
    assert np.isfinite(fit(NORMAL_AR.sample(length, seed=0)).score([0.0, 1.0])).all()


def test_empty_state_is_replaced_by_splitting_most_occupied():
    model = make_random_hfhmm(3, 1)
    regressions = Regressions(*reference.get_regression_arrays(model))
    before = baum_welch.Parameters(regressions, model.transitions, 1e-12, np.array([10.0, 0, 90]))
    after = baum_welch.replace_rare_states(Corpus(model.sample(100, seed=0)), before)
    assert after.occupancy.tolist() == [10, 45, 45]
    np.testing.assert_allclose(after.transitions.sum(1), 1)
    assert after.regressions.intercepts[1:].mean() == pytest.approx(model.intercepts[2])


def test_progress_bar_writes_to_standard_error(capsys):
    fit(TARGET_HMM.sample(1000, seed=0), states=2, order=1, progress=True)
    captured = capsys.readouterr()
    assert "steps" in captured.err and not captured.out


@pytest.mark.parametrize("seed", range(8))
def test_ar_fits_noiseless_linearly_dependent_channels(seed):
    generator = np.random.default_rng(seed)
    tone = np.exp(1j * generator.uniform(0.05, 3) * np.arange(2000))
    x = np.column_stack([tone.real, tone.imag]) @ generator.normal(size=(2, 2 + seed % 4))
    assert fit(x, "ar", order=16).score(x)[100:].mean() > 5 * x.shape[1]


def test_samples_of_unstable_fit_stay_in_training_range(tmp_path):
    x = simulate("double-scroll", 10_000, snr_db=20, seed=2)
    fitted = fit(x, states=8, order=21)
    fitted.without_moments().save(tmp_path / "model")
    model, unbounded = load(tmp_path / "model"), remove_sampling_bounds(fitted)
    assert unbounded.sample(1000, seed=0).std() > 1000 * x.std()
    np.testing.assert_array_equal(model.score(x), unbounded.score(x))
    for seed, past in enumerate([(), x[:500], x[::-7]]):
        samples = model.sample(5000, seed, past=past)
        np.testing.assert_array_equal(samples, fitted.sample(5000, seed, past=past))
        assert samples[100:].std() == pytest.approx(x.std(), rel=0.25)
        assert model.score(samples)[100:].mean() == pytest.approx(model.score(x).mean(), abs=0.4)
    composed = compose(fitted, fit(x, "ar", order=4), snr_db=40, order=21)
    assert composed.sample(5000, seed=0).std() < 2 * 100 * x.std()


def test_sampling_bounds_do_not_affect_stable_fit():
    model = fit(TARGET_HMM.sample(3000, seed=0), states=2, order=2)
    expected = remove_sampling_bounds(model).sample(20_000, seed=0)
    np.testing.assert_array_equal(model.sample(20_000, seed=0), expected)


@pytest.mark.parametrize("variance", [0.8, 1.2])
def test_running_scale_stays_bounded_in_sampling(variance):
    white, inner = (AR(intercept=0, coefficients=[], variance=v) for v in (1, variance))
    assert 0.25 < Whitened(white, inner, 16).sample(20_000, seed=0)[-2000:].std() < 4
