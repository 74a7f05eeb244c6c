"""The forward filter against independent implementations."""

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import norm
from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression
from statsmodels.tsa.statespace.sarimax import SARIMAX
from statsmodels.tsa.tsatools import lagmat

from streamdet import AR, HFHMM, StreamdetError
from streamdet_tools import fit
from streamdet_tools.simulation.simulators import simulate
from support import reference
from support.examples import TARGET_HMM, assert_within_tolerance, make_random_ar, make_random_hfhmm


@given(
    states=st.sampled_from([1, 2, 8, 16, 17, 30, 33, 64]),
    order=st.integers(0, 20),
    channels=st.integers(1, 3),
    successors=st.sampled_from([None, 1, 3]),
    leak=st.sampled_from([1e-15, 1e-12, 0.1]),
    seed=st.integers(0, 1000),
)
def test_scores_match_reference(states, order, channels, successors, leak, seed):
    model = make_random_hfhmm(states, order, channels, successors, seed, leak=leak)
    generator = np.random.default_rng(seed)
    x = model.sample(60, seed=seed)
    if seed % 2:
        x.flat[generator.integers(channels, x.size, 4)] = np.nan
    else:
        x.flat[generator.integers(x.size)] = 10 ** generator.uniform(0, 6)
    assert_within_tolerance(model.score(x), reference.score_hfhmm(model, x))


def test_noise_free_double_scroll_is_within_tolerance():
    model = fit(simulate("double-scroll", 10_000), "hfhmm", states=20, order=5)
    x = simulate("double-scroll", 600, seed=1)
    assert_within_tolerance(model.score(x), reference.score_hfhmm(model, x))


def test_likelihood_matches_path_enumeration():
    x = np.array([0.3, -1.0, 4.0, 0.2, 2.5, -3.0])
    lags = lagmat(np.concatenate([x[[0, 0]], x]), 2)[2:]
    means = TARGET_HMM.intercepts + lags @ TARGET_HMM.coefficients.T
    logs = norm.logpdf(x[:, None], means, np.sqrt(TARGET_HMM.variances))
    total = sum(
        reference.enumerate_paths(TARGET_HMM.initial, TARGET_HMM.transitions, logs).values()
    )
    assert TARGET_HMM.score(x).sum() == pytest.approx(np.log(total), abs=1e-4)


def test_scores_match_statsmodels():
    model = make_random_hfhmm(3, 2)
    x = model.sample(400, seed=0)
    lags = lagmat(np.concatenate([x[[0, 0]], x]), 2)[2:]
    peer = MarkovRegression(x, 3, exog=lags, switching_variance=True)
    parts = model.transitions.T[:-1], model.intercepts, model.coefficients.T, model.variances
    expected = peer.loglikeobs(np.concatenate([part.ravel() for part in parts]))
    # The initial distributions differ, and their effect decays.
    assert_within_tolerance(model.score(x)[30:], expected[30:])


@pytest.mark.parametrize("x", [[0, 0, 1000, 0, 0], [1000, 0, 0], [0, 1000, 1000, 1000]])
def test_sample_that_fits_only_an_unreachable_state(x):
    model = HFHMM(
        initial=[1, 0],
        transitions=np.eye(2),
        intercepts=[0, 1000],
        coefficients=np.empty((2, 0)),
        variances=[1, 1],
    )
    assert_within_tolerance(model.score(x), reference.score_hfhmm(model, x))


def test_unstable_model_stays_finite_through_gap():
    model = make_random_hfhmm(2, 1, coefficients=[[[9.0]], [[-3.0]]])
    assert np.isfinite(model.score([1.0] * 5 + [np.nan] * 1000 + [1.0] * 5)).all()
    assert np.isfinite(model.sample(2000, seed=0)).all()


def test_sparse_and_dense_transitions_give_equal_scores():
    dense = make_random_hfhmm(40, 1, successors=2)
    sparse = make_random_hfhmm(40, 1, transitions=scipy.sparse.coo_array(dense.transitions))
    x = dense.sample(100, seed=0)
    np.testing.assert_array_equal(sparse.score(x), dense.score(x))


def test_drawn_transition_frequencies_match_matrix():
    model = make_random_hfhmm(3, 0, intercepts=[[0], [100], [200]], leak=0.1)
    path = np.round(model.sample(60_000, seed=0) / 100).astype(int)
    counts = np.zeros((3, 3))
    np.add.at(counts, (path[:-1], path[1:]), 1)
    expected = 0.9 * model.transitions + 0.1 / 3
    np.testing.assert_allclose(counts / counts.sum(1, keepdims=True), expected, atol=0.02)


@given(st.integers(1, 6), st.integers(1, 3), st.integers(1, 9))
def test_first_ar_samples_are_scored_exactly(order, channels, length):
    model = make_random_ar(order, channels)
    x = model.sample(length, seed=0)
    assert model.score(x).sum() == pytest.approx(reference.score_ar_jointly(model, x), abs=1e-8)


def test_ar_matches_statsmodels_kalman_filter():
    model = AR(intercept=2.0, coefficients=[1.2, -0.7, 0.2], variance=3.0)
    x = model.sample(50, seed=0)
    expected = SARIMAX(x, order=(3, 0, 0), trend="c").loglikeobs(np.array([2, 1.2, -0.7, 0.2, 3]))
    np.testing.assert_allclose(model.score(x), expected, atol=1e-7)


def test_ar_draws_are_stationary_from_the_first_sample():
    model = AR(intercept=1.0, coefficients=[0.9], variance=0.19)
    draws = np.array([model.sample(2, seed=seed) for seed in range(2000)])
    np.testing.assert_allclose(draws.mean(0), 10, atol=0.1)
    np.testing.assert_allclose(np.cov(draws.T), [[1, 0.9], [0.9, 1]], atol=0.1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"initial": [0.5, 0.6]}, "initial"),
        ({"initial": [1.0]}, "initial"),
        ({"transitions": [[1, 1], [0, 1]]}, "transitions"),
        ({"transitions": [[2, -1], [0, 1]]}, "transitions"),
        ({"transitions": np.eye(3)}, "transitions"),
        ({"intercepts": [[np.nan], [0]]}, "intercepts"),
        ({"coefficients": np.zeros((3, 1, 1))}, "coefficients"),
        ({"coefficients": np.zeros((2, 1, 201))}, "order"),
        ({"variances": [[1], [0]]}, "positive"),
        ({"leak": 0}, "leak"),
    ],
)
def test_invalid_parameter_is_named_in_error(override, message):
    with pytest.raises(StreamdetError, match=message):
        make_random_hfhmm(2, 1, **override)


def test_independent_channels_are_whitened_by_their_own_lags():
    generator, order, channels = np.random.default_rng(0), 5, 3
    own = generator.normal(size=(channels, order)) / 10
    intercept, variance = generator.normal(size=channels), generator.uniform(0.5, 2, channels)
    coefficients = np.hstack([np.diag(lag) for lag in own.T])
    model = AR(intercept=intercept, coefficients=coefficients, variance=variance)
    samples, table = generator.normal(size=(300, channels)), np.zeros((1, model.state_size))
    residuals, _ = model.whiten(table, 0, np.array([0]), np.array([0, len(samples)]), samples)
    means = np.column_stack([lagmat(x, order) @ row for x, row in zip(samples.T, own, strict=True)])
    expected = (samples - intercept - means) / np.sqrt(variance)
    np.testing.assert_allclose(residuals[order:], expected[order:], atol=1e-12)


def test_random_walk_starts_from_first_sample():
    walk = AR(intercept=0, coefficients=[1.0], variance=1)
    np.testing.assert_allclose(walk.score([50.0, 51.0]), norm.logpdf([0, 1]))
