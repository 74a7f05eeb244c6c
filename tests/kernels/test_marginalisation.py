"""Scores with missing values, against dense Gaussian conditionals and statsmodels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from statsmodels.tsa.statespace.sarimax import SARIMAX

from streamdet import AR, Whitened
from support import reference
from support.examples import (
    NORMAL_AR,
    TARGET_HMM,
    drop_values,
    make_random_ar,
    make_random_hfhmm,
    make_random_kde,
)

RESONANCE = AR(intercept=0.3, coefficients=[1.9, -0.99] + [0.0] * 29 + [1e-4], variance=0.01)
WHITE = AR(intercept=0, coefficients=[], variance=1)


@given(
    order=st.integers(0, 10),
    channels=st.integers(1, 3),
    loss=st.sampled_from([0.05, 0.3, 0.8]),
    seed=st.integers(0, 1000),
)
def test_ar_likelihood_is_the_joint_gaussian_of_what_arrived(order, channels, loss, seed):
    model = make_random_ar(order, channels, seed)
    x = drop_values(model.sample(40, seed), loss, seed)
    x[-1] = 0
    assert model.score(x).sum() == pytest.approx(reference.score_ar_jointly(model, x), abs=1e-6)


@pytest.mark.parametrize("coefficients", [RESONANCE.coefficients, [1.5, -0.5], [2.0, -1.0]])
def test_scores_match_the_kalman_filter_of_statsmodels(coefficients):
    model = AR(intercept=0, coefficients=coefficients, variance=0.01)
    x = model.sample(300, seed=0)
    x[100:] = drop_values(x[100:], 0.25)
    peer = SARIMAX(x, order=(len(coefficients), 0, 0), enforce_stationarity=False)
    expected = peer.loglikeobs([*coefficients, 0.01])
    np.testing.assert_allclose(model.score(x)[50:], expected[50:], atol=1e-5)


def test_independent_channels_are_scored_as_if_apart():
    models = [make_random_ar(12, seed=seed) for seed in range(5)]
    coefficients = np.einsum("cl,cd->cld", [x.coefficients for x in models], np.eye(5))
    joint = AR(
        intercept=[x.intercept for x in models],
        coefficients=coefficients.reshape(5, -1),
        variance=[x.variance for x in models],
    )
    x = drop_values(joint.sample(200, seed=0), 0.4)
    x[50:150, :3] = np.nan
    expected = sum(model.score(x[:, channel]) for channel, model in enumerate(models))
    np.testing.assert_allclose(joint.score(x), expected, atol=1e-8)


def test_after_a_gap_beyond_the_capacity_the_samples_are_scored_as_a_new_stream():
    x = RESONANCE.sample(200, seed=0)
    x[100:120] = np.nan
    assert RESONANCE.score(x)[120:].sum() == pytest.approx(
        reference.score_ar_jointly(RESONANCE, x[120:])
    )


def test_dead_channels_beyond_the_capacity_cost_little_accuracy():
    model = make_random_ar(10, 8)
    x = model.sample(100, seed=0)
    x[:, 2:] = np.nan
    assert model.score(x).sum() == pytest.approx(reference.score_ar_jointly(model, x), abs=1)


@pytest.mark.parametrize("seed", range(3))
def test_many_dead_channels_of_a_strongly_coupled_model_leave_the_scores_calibrated(seed):
    rotation = np.linalg.qr(np.random.default_rng(seed).normal(size=(30, 30)))[0]
    coefficients = np.hstack([0.1 * rotation, np.zeros((30, 60)), 0.85 * rotation.T])
    model = AR(intercept=np.zeros(30), coefficients=coefficients, variance=np.ones(30))
    x = model.sample(400, seed)
    expected = model.score(x).mean()
    x[:, 5:] = np.nan
    assert model.compute_standardised_scores(x).mean() == pytest.approx(expected, abs=0.6)


def test_a_whitener_marginalises_as_its_ar_model_does():
    x = drop_values(RESONANCE.sample(500, seed=0), 0.3)
    np.testing.assert_allclose(Whitened(RESONANCE, WHITE).score(x), RESONANCE.score(x), atol=1e-8)


@pytest.mark.parametrize("model", [RESONANCE, TARGET_HMM, make_random_ar(3, 2)], ids=repr)
def test_prediction_allows_for_missing_lags(model):
    x = model.sample(50, seed=0).reshape(50, -1)
    x[[45, 48]] = np.nan
    density = model.predict(x[:-1]).density(x[-1:])
    assert np.log(density) == pytest.approx(model.score(x)[-1], abs=1e-4)


def test_draws_allow_for_missing_lags():
    stream, generator = NORMAL_AR.stream(), np.random.default_rng(0)
    stream.update([1.0, 2.0, np.nan])
    draws = [stream.sample(1, generator)[0] for _ in range(1000)]
    assert np.var(draws) == pytest.approx(1 + 0.9**2, rel=0.15)


@pytest.mark.parametrize(
    "model",
    [
        RESONANCE,
        make_random_ar(4, 3),
        make_random_hfhmm(3, 4, 2),
        Whitened(RESONANCE, make_random_hfhmm(2, 0)),
        make_random_kde(3, 2, 20),
    ],
    ids=repr,
)
def test_standardised_scores_keep_their_mean_under_loss(model):
    x = model.sample(10_000, seed=0).reshape(10_000, -1)
    lossy = drop_values(x, 0.3)
    scores = model.compute_standardised_scores(lossy)[np.isfinite(lossy).any(1)]
    assert np.nanmean(scores) == pytest.approx(model.score(x).mean(), abs=0.1)


@pytest.mark.parametrize("size", [1e3, 1e9, 1e300])
def test_an_outlier_does_not_persist_in_the_missing_lags(size):
    x = drop_values(RESONANCE.sample(400, seed=0), 0.3)
    x[99:102] = size, np.nan, 0
    assert RESONANCE.score(x)[140:].min() > -10


def test_kde_particles_approach_the_integral_over_a_missing_sample():
    model, errors = make_random_kde(2, 2, 20, difference=True), []
    for seed in range(10):
        x = model.sample(12, seed)
        low, high = model.predict(x[:10]).extent()[:, 0]
        grid = np.linspace(low, high, 200)
        joint = [np.exp(model.score([*x[:10], value, x[11]])[10:].sum()) for value in grid]
        x[10] = np.nan
        errors.append(model.score(x)[11] - np.log(np.trapezoid(joint, grid)))
    assert np.abs(errors).mean() < 0.2


def test_missing_lag_widens_the_prediction():
    model = AR(intercept=1.0, coefficients=[0.5], variance=1.0)
    expected = norm.logpdf(0, 1 + 0.5 * 3, np.sqrt(1 + 0.5**2))
    assert model.score([4.0, np.nan, 0.0])[2] == pytest.approx(expected)
