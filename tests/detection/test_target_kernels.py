"""The burst limit and the signatures' scores, against their definitions."""

import numpy as np
import pytest
from scipy import optimize, stats

from streamdet.kernels.episodes.open_set import ClassifierParameters, measure_losses
from streamdet.kernels.episodes.signatures import Signatures
from streamdet.kernels.linear.online_regression import get_state_size
from streamdet.kernels.sequential.bursts import limit_bursts


@pytest.mark.parametrize("seed", range(4))
def test_each_increment_is_the_largest_that_keeps_every_sum_within_the_limit(seed):
    increments = np.random.default_rng(seed).standard_t(3, (2, 300))
    expected = increments.copy()
    for t in range(300):
        allowed = (4 + 0.1 * (t + 1 - first) - expected[1, first:t].sum() for first in range(t + 1))
        expected[1, t] = min(expected[1, t], *allowed)
    assert (expected != increments).any()
    segments = np.array([0, 0]), np.array([0, 123, 300])
    limit_bursts(4.0, 0.1, np.array([1]), np.zeros((1, 1)), *segments, increments)
    np.testing.assert_allclose(increments, expected, atol=1e-12)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_signature_is_scored_at_the_most_likely_gain(channels):
    generator, order, length = np.random.default_rng(channels), 2, 200
    samples = 50 + 7 * generator.normal(size=(length + order, channels))
    filters = generator.normal(size=(2, channels, 1 + (order + 1) * channels))
    filters[..., -channels:] = np.tril(filters[..., -channels:])
    windows = np.array([samples[t : t + order + 1].ravel() for t in range(length)])
    filters[..., 0] = -filters[..., 1:] @ windows.mean(0)

    def maximise_score(weights):
        innovations = weights[:, 0] + windows @ weights[:, 1:].T
        jacobians = np.abs(np.diagonal(weights[:, -channels:]))

        def compute_cost(log_gain):
            scores = stats.norm.logpdf(innovations, scale=np.exp(log_gain)) + np.log(jacobians)
            return -scores.sum(1).mean()

        return -optimize.minimize_scalar(compute_cost, bounds=(-7, 7)).fun

    signatures = Signatures(filters, *np.zeros((2, 2, channels)), *np.full((3, 2), 1e3))
    parameters = ClassifierParameters(length, order, np.arange(channels), 0, signatures)
    losses, sums = np.empty((1, 2)), np.zeros(get_state_size(order, channels))
    assert measure_losses(parameters, sums, samples, losses) == 1
    first, second = map(maximise_score, filters)
    assert losses[0, 1] - losses[0, 0] == pytest.approx(first - second, abs=1e-6)
