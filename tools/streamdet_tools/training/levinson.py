"""AR models by the Levinson-Durbin recursion, in Whittle's form for several channels.

Each reflection coefficient is the correlation of the forward and backward errors over complete
windows, as in Burg's method. Padding recordings with zeros, as Yule-Walker does, would fill the
troughs of a peaked spectrum at every edge and gap. The result is still stable, unless the
channels are noiseless and linearly dependent.
"""

from collections.abc import Iterator

import numpy as np

from streamdet.arrays import Bools, Floats
from streamdet.models import AR
from streamdet.models.regressions import MAX_ORDER, Regressions, get_max_order
from streamdet_tools.training.corpus import Corpus, Recordings
from streamdet_tools.training.window_moments import compute_moments

MAX_AUTO_ORDER = 32  # An outlier invalidates about this many of a detector's scores.
_MIN_GAIN = 0.002  # Nats per sample that a higher order must gain.
_MAX_CONDITION = 1e3  # Of the error covariances, which are the identity in exact arithmetic.
_RIDGE = 1e-12  # Keeps the recursion nonsingular on noiseless data.


def fit_ar(corpus: Corpus, order: int) -> AR:
    corpus.check_model_size(1, order)
    (intercept,), (coefficients,), (variance,) = corpus.unstandardise(solve_ar(corpus, order))
    model = AR(intercept=intercept, coefficients=coefficients, variance=variance)
    model.record = {"samples": corpus.count}
    return model


def fit_spectrum_model(recordings: Recordings) -> AR:
    """Fit the AR model that matches the spectrum best: of order 200, given enough samples."""
    corpus = Corpus(recordings)
    return fit_ar(corpus, find_max_order(corpus, MAX_ORDER))


def find_max_order(corpus: Corpus, limit: int) -> int:
    """Return the highest order, up to `limit`, that the samples can support."""
    corpus.check_model_size(1, 0)
    order, half = min(limit, get_max_order(corpus.channels)), corpus.count / 2
    while order and corpus.find_usable(order).sum() < max(
        5 * corpus.get_min_samples(1, order), half
    ):
        order = order * 3 // 4
    return order


def solve_ar(corpus: Corpus, order: int) -> Regressions:
    """Return the AR regression of the standardised samples."""
    moments = compute_moments(corpus.samples, order, [np.flatnonzero(corpus.find_usable(order))])
    *_, coefficients = _iterate_orders(moments.covariances[0], corpus.channels)
    intercepts, covariances = moments.compute_residuals(coefficients)
    return Regressions(intercepts, coefficients, corpus.apply_variance_floors(covariances))


def select_order(corpus: Corpus, limit: int = MAX_AUTO_ORDER, min_gain: float = _MIN_GAIN) -> int:
    """Return the lowest order whose held-out score is within `min_gain` of the best."""
    scores = score_orders(corpus, limit)
    sampling_error = 4 / max((corpus.find_usable(len(scores) - 1) & corpus.held_out).sum(), 1)
    return int(np.argmax(scores >= scores.max() - min_gain - sampling_error))


def score_orders(corpus: Corpus, limit: int = MAX_AUTO_ORDER) -> Floats:
    """Return the held-out score of each order that the samples can support."""
    usable, held_out = (
        corpus.find_usable(max_order := find_max_order(corpus, limit)),
        corpus.held_out,
    )
    return compute_held_out_scores(corpus, max_order, usable & ~held_out, usable & held_out)


def compute_held_out_scores(corpus: Corpus, max_order: int, train: Bools, test: Bools) -> Floats:
    """Return the mean score of the standardised `test` samples at each order to `max_order`."""
    groups, scores = [np.flatnonzero(train), np.flatnonzero(test)], []
    moments = compute_moments(corpus.samples, max_order, groups)
    for coefficients in _iterate_orders(moments.covariances[0], corpus.channels):
        means, (train_covariance, test_covariance) = moments.compute_residuals(coefficients)
        covariance, bias = corpus.apply_variance_floors(train_covariance), means[1] - means[0]
        mahalanobis = np.trace(np.linalg.solve(covariance, test_covariance + np.outer(bias, bias)))
        scores.append(-0.5 * (mahalanobis + np.linalg.slogdet(2 * np.pi * covariance)[1]))
    return np.array(scores)


def _iterate_orders(covariance: Floats, channels: int) -> Iterator[Floats]:
    """Yield (1, channels, lags) coefficients for order 0, 1, ..., padded with zeros."""
    size, identity = len(covariance), np.eye(channels)
    covariance, orders = covariance + _RIDGE * np.eye(size), range(size // channels)
    head, tail = slice(channels), slice(channels, None)
    # Prediction error filters over the window, normalised so that their error variances are 1.
    forward = backward = _invert_sqrt(covariance[head, head]) @ np.eye(channels, size)
    for order in orders:
        if order:
            backward = np.roll(backward, channels, axis=1)
            filters = np.vstack([forward, backward])
            errors = filters @ covariance @ filters.T
            if channels > 1 and np.linalg.cond(errors[head, head]) > _MAX_CONDITION:
                yield from (_solve_least_squares(covariance, channels, n) for n in orders[order:])
                return
            cross = _invert_sqrt(errors[head, head]) @ errors[head, tail]
            k = cross @ _invert_sqrt(errors[tail, tail]) * (1 - _RIDGE)  # Reflection coefficient.
            forward, backward = (
                _invert_sqrt(identity - k @ k.T) @ (forward - k @ backward),
                _invert_sqrt(identity - k.T @ k) @ (backward - k.T @ forward),
            )
        yield np.asarray(-np.linalg.solve(forward[:, head], forward[:, tail])[None])


def _solve_least_squares(covariance: Floats, channels: int, order: int) -> Floats:
    """The fallback for noiseless, linearly dependent channels, where the recursion is unstable."""
    lags = slice(channels, (order + 1) * channels)
    coefficients = np.linalg.solve(covariance[lags, lags], covariance[lags, :channels]).T
    return np.pad(coefficients, [(0, 0), (0, len(covariance) - lags.stop)])[None]


def _invert_sqrt(matrix: Floats) -> Floats:
    values, vectors = np.linalg.eigh(matrix)
    return np.asarray(vectors / np.sqrt(np.maximum(values, 1e-15 * values.max())) @ vectors.T)
