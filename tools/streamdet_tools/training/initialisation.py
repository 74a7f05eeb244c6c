"""Initial models for Baum-Welch, by vector quantisation. EM finds only a nearby local optimum."""

from collections.abc import Iterator

import numpy as np
from scipy.ndimage import uniform_filter1d

from streamdet.arrays import Floats, Ints
from streamdet.kernels.hmm import kmeans
from streamdet.models.regressions import Regressions
from streamdet_tools.training import baum_welch
from streamdet_tools.training.baum_welch import Expectations, Parameters
from streamdet_tools.training.corpus import Corpus
from streamdet_tools.training.levinson import solve_ar
from streamdet_tools.training.window_moments import compute_moments

_POINTS_PER_STATE = 200
_EMBEDDINGS = [(1, 0), (3, 0), (7, 0), (4, 4), (15, 0)]  # (past samples, future samples)
_REGIME_LENGTH, _REGIME_LAGS = 32, 3  # The window and lags of the residuals' autocorrelation.


def generate_models(
    corpus: Corpus, ends: Ints, states: int, order: int, generator: np.random.Generator
) -> Iterator[Parameters]:
    """Yield one model per feature set, whose states are clusters of the samples at `ends`."""
    linear = solve_ar(corpus, order)
    regressions = linear._replace(coefficients=np.repeat(linear.coefficients, states, axis=0))
    leak = min(states / len(ends), 0.01)  # About the probability of an unobserved transition.
    uniform = Parameters(regressions, np.full((states, states), 1 / states), leak, np.zeros(states))
    consecutive = np.diff(ends) == 1
    for features in _generate_feature_sets(corpus, ends, linear):
        labels = _run_kmeans(features, states, generator)
        pairs = (labels[:-1] * states + labels[1:])[consecutive]
        counts = np.full((states, states), 0.1 / states)  # EM cannot raise a probability of zero.
        counts += np.bincount(pairs, minlength=states**2).reshape(states, states)
        moments = compute_moments(corpus.samples, order, [ends[labels == k] for k in range(states)])
        model = baum_welch.run_m_step(corpus, Expectations(np.nan, moments, counts), uniform)
        yield baum_welch.replace_rare_states(corpus, model)


def _generate_feature_sets(corpus: Corpus, ends: Ints, linear: Regressions) -> Iterator[Floats]:
    def embed_delays(past: int, future: int) -> Floats:
        indices = ends[:, None] + np.arange(future, -past - 1, -1)  # Newest first.
        return corpus.samples.take(indices, axis=0, mode="clip").reshape(len(ends), -1)

    for past, future in _EMBEDDINGS:
        yield embed_delays(past, future)

    # Noise regimes overlap in any delay embedding, but differ in the residuals of one AR model.
    present, lags = np.hsplit(embed_delays(linear.order, 0), [corpus.channels])
    residuals = present - lags @ linear.coefficients[0].T - linear.intercepts[0]
    residuals /= np.sqrt(np.mean(residuals**2, axis=0) + corpus.variance_floors)
    products = [residuals * np.roll(residuals, lag, axis=0) for lag in range(_REGIME_LAGS + 1)]
    smoothed = uniform_filter1d(np.hstack(products), _REGIME_LENGTH, axis=0)
    powers = np.abs(smoothed[:, : corpus.channels]) + 1e-6
    autocorrelations = smoothed[:, corpus.channels :] / np.tile(powers, _REGIME_LAGS)
    yield np.hstack([np.log(powers) / 2, autocorrelations])
    yield residuals


def _run_kmeans(features: Floats, states: int, generator: np.random.Generator) -> Ints:
    points = features[generator.integers(len(features), size=_POINTS_PER_STATE * states)]
    # Jitter allows more clusters than distinct points.
    points += 1e-6 * generator.standard_normal(points.shape)
    labels = np.empty(len(features), np.int64)
    kmeans.cluster_points(
        points, generator.random(states - 1), np.ascontiguousarray(features), labels
    )
    return labels
