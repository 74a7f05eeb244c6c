"""AR models of all classes at once, for many channels and few samples.

Separate models would differ in thousands of coefficients by estimation error alone, which would
swamp a fault's evidence. Here each channel is a sparse regression on the lags and on the earlier
channels. All classes share it, and a class departs from it only where its samples prove a change.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.models import AR
from streamdet.models.regressions import Regressions
from streamdet_tools.parallel import raise_if_cancelled
from streamdet_tools.training import levinson
from streamdet_tools.training.corpus import HOLD_OUT_PERIOD, Corpus

_ORDERS, _MAX_LAGS = (0, 1, 2, 4, 8, 16, 32), 256  # lags are counted over all channels
_MIN_GAIN = 0.25  # nats per sample over separate AR models; with less, hidden states may gain more
_MIN_ORDER_GAIN = 0.01  # nats per sample and channel
_MIN_WINDOWS, _MAX_WINDOWS = 24, 10_000  # of each class
_HELD_OUT_BLOCKS = 4  # in each class
_PASSES = 3  # between the shared regression and the departures from it
_MIN_PIVOT = 1e-11  # relative; a regressor with less left is a combination of the selected ones


def fit_joint_models(classes: Sequence[list[Floats]]) -> list[AR] | None:
    """A model of each class, normal first. None unless they clearly beat separate AR models."""
    channels = classes[0][0].shape[1]
    orders = [order for order in _ORDERS if order * channels <= _MAX_LAGS]
    # Estimation error costs half a nat for each coefficient, which bounds the gain.
    max_gain = channels**2 * (orders[-1] + 1) / 2 / max(min(sum(map(len, x)) for x in classes), 1)
    if channels == 1 or max_gain < _MIN_GAIN:
        return None
    try:
        corpus = Corpus([x for recordings in classes for x in recordings], quiet=True)
    except StreamdetError:  # fitting each class will say what is wrong, and with which
        return None
    bounds = corpus.offsets[np.cumsum([0, *map(len, classes)])]
    while orders and min(map(len, _list_ends(corpus, bounds, orders[-1]))) < _MIN_WINDOWS:
        orders.pop()
    if not orders:
        return None
    train, test = zip(*map(_split_ends, _list_ends(corpus, bounds, orders[-1])), strict=True)
    best_order, best_scores = 0, np.full(len(classes), -np.inf)
    for order in orders:
        scores = _score_regressions(corpus, _fit_regressions(corpus, train, order), test)
        # The median is not swayed by one fault whose held-out blocks are unlike the rest of it.
        if np.median(scores - best_scores) < _MIN_ORDER_GAIN * channels:
            break
        best_order, best_scores = order, scores
    separate = [_score_separately(corpus, orders[-1], *x) for x in zip(train, test, strict=True)]
    if not (gain := float(np.median(best_scores - separate))) >= _MIN_GAIN:
        return None
    ends = _list_ends(corpus, bounds, best_order)
    fitted, models = corpus.unstandardise(_fit_regressions(corpus, ends, best_order)), []
    for class_ends, intercept, coefficients, variance in zip(ends, *fitted, strict=True):
        models.append(AR(intercept=intercept, coefficients=coefficients, variance=variance))
        choice = f"fitted jointly, which gains {gain:.1f} nats per sample on separate AR models"
        models[-1].record = {"samples": len(class_ends), "choice": choice}
    return models


def _list_ends(corpus: Corpus, bounds: Ints, order: int) -> list[Ints]:
    """For each class, the indices at which its complete windows end."""
    usable = corpus.find_usable(order)
    ends = [first + np.flatnonzero(usable[first:end]) for first, end in itertools.pairwise(bounds)]
    return [x[:: len(x) // _MAX_WINDOWS + 1] for x in ends]


def _split_ends(ends: Ints) -> tuple[Ints, Ints]:
    blocks = np.arange(len(ends)) * _HELD_OUT_BLOCKS * HOLD_OUT_PERIOD // len(ends)
    is_held_out = blocks % HOLD_OUT_PERIOD == HOLD_OUT_PERIOD // 2
    return ends[~is_held_out], ends[is_held_out]


def _stack_lags(samples: Floats, ends: Ints, order: int) -> Floats:
    return np.asarray(samples[ends[:, None] - np.arange(1, order + 1)]).reshape(len(ends), -1)


def _score_regressions(corpus: Corpus, regressions: Regressions, ends: Sequence[Ints]) -> Floats:
    scores = []
    for class_ends, intercept, coefficients, covariance in zip(ends, *regressions, strict=True):
        lags = _stack_lags(corpus.samples, class_ends, regressions.order)
        errors = corpus.samples[class_ends] - intercept - lags @ coefficients.T
        distance = np.trace(np.linalg.solve(covariance, errors.T @ errors)) / len(errors)
        scores.append(-(distance + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2)
    return np.array(scores)


def _score_separately(corpus: Corpus, max_order: int, train: Ints, test: Ints) -> float:
    """The held-out score of the best AR model of one class alone."""
    if (max_order := min(max_order, len(train) // (2 * corpus.channels) - 1)) < 0:
        return -math.inf
    masks = (np.isin(np.arange(len(corpus.samples)), ends) for ends in (train, test))
    return float(levinson.compute_held_out_scores(corpus, max_order, *masks).max())


def _fit_regressions(corpus: Corpus, ends: Sequence[Ints], order: int) -> Regressions:
    """One regression for each class, in the corpus's standard units."""
    channels, centre = corpus.channels, corpus.samples[ends[0]].mean(0)
    samples, lag_end = corpus.samples - centre, 1 + order * channels
    windows = [
        np.column_stack([np.ones(len(x)), _stack_lags(samples, x, order), samples[x]]) for x in ends
    ]
    grams, size = np.array([x.T @ x for x in windows]), lag_end + channels
    weights, variances = np.zeros((len(ends), channels, size)), np.empty((len(ends), channels))
    # The risk inflation criterion: noise is unlikely to gain 2 log(candidates) anywhere.
    penalties = 2 * math.log(size), 2 * math.log(size * channels)
    for channel, floor in enumerate(corpus.variance_floors):
        raise_if_cancelled()
        column = lag_end + channel
        own_grams = grams[:, : column + 1, : column + 1]
        fitted, own_variances = _fit_channel(own_grams, floor, *penalties)
        weights[:, channel, :column] = fitted
        errors = windows[0][:, column] - windows[0][:, :column] @ fitted[0]
        variances[:, channel] = _pool_variances(own_variances, grams[:, 0, 0], errors, penalties[1])
    mixing = np.linalg.inv(np.eye(channels) - weights[..., lag_end:])
    intercepts, coefficients = (mixing @ weights[..., :1])[..., 0], mixing @ weights[..., 1:lag_end]
    covariances = mixing * variances[:, None] @ mixing.mT
    intercepts += centre - coefficients @ np.tile(centre, order)
    return Regressions(intercepts, coefficients, (covariances + covariances.mT) / 2)


def _fit_channel(
    grams: Floats, floor: float, shared_penalty: float, departure_penalty: float
) -> tuple[Floats, Floats]:
    """Each class's weights and residual variance. A Gram matrix's last column is the response."""
    counts = grams[:, 0, 0]
    shared, _ = _select_regressors(grams[0], shared_penalty, counts[0], floor)
    departures, error_filter = np.zeros((len(grams), len(shared))), np.append(-shared, 1)
    variances = np.maximum(grams @ error_filter @ error_filter / counts, floor)
    for _ in range(_PASSES):
        pooled = np.zeros(grams.shape[1:])
        # A class in which the channel is stuck must not outweigh the others.
        for gram, departure, variance in zip(grams, departures, variances, strict=True):
            own = np.flatnonzero(departure)  # a class says nothing about these shared weights
            explained = gram[:, own] @ np.linalg.solve(gram[np.ix_(own, own)], gram[own])
            pooled += (gram - explained) / max(variance, variances[0])
        shared, _ = _select_regressors(pooled, shared_penalty)
        error_filter = np.append(-shared, 1)
        for k, gram in enumerate(grams.copy()):
            products = gram @ error_filter
            gram[-1] = gram[:, -1] = np.append(products[:-1], products @ error_filter)
            departures[k], squares = _select_regressors(gram, departure_penalty, counts[k], floor)
            degrees_of_freedom = max(counts[k] - 2 * np.count_nonzero(departures[k]), 1)
            variances[k] = max(squares / degrees_of_freedom, floor)
    return shared + departures, variances


def _select_regressors(
    gram: Floats, penalty: float, count: float | None = None, floor: float = 0.0
) -> tuple[Floats, float]:
    """Forward selection, while twice the log-likelihood rises by `penalty`.

    The variance is estimated from `count` samples, or is 1 if that is None. Returns the weights
    and the sum of squared errors.
    """
    diagonal, response, selected = np.diagonal(gram).copy(), gram[-1].copy(), list[int]()
    factor, min_pivots = np.zeros((0, len(gram))), _MIN_PIVOT * np.maximum(diagonal[:-1], 1)
    while count is None or len(selected) < count / 4:
        is_free = diagonal[:-1] > min_pivots
        reductions = np.where(
            is_free, response[:-1] ** 2 / np.maximum(diagonal[:-1], min_pivots), 0
        )
        gain = reductions[best := int(reductions.argmax())]
        if count is not None:
            before, after = np.maximum([response[-1], response[-1] - gain], count * floor)
            gain = count * math.log(before / after)
        if gain <= penalty:
            break
        row = (gram[best] - factor[:, best] @ factor) / math.sqrt(diagonal[best])
        factor, diagonal, response = (
            np.vstack([factor, row]),
            diagonal - row**2,
            response - row[-1] * row,
        )
        selected.append(best)
        diagonal[best] = 0
    weights = np.zeros(len(gram) - 1)
    weights[selected] = np.linalg.solve(gram[np.ix_(selected, selected)], gram[selected, -1])
    return weights, float(response[-1])


def _pool_variances(
    variances: Floats, counts: Floats, normal_errors: Floats, penalty: float
) -> Floats:
    """Give one variance to the normal class and to all that do not clearly differ from it."""
    pairs = (counts * variances + counts[0] * variances[0]) / (counts + counts[0])
    gains = counts * np.log(pairs / variances) + counts[0] * np.log(pairs / variances[0])
    # Heavy tails, as of a channel that is updated only now and then, make variances less certain.
    kurtosis = max(np.mean(normal_errors**4) / variances[0] ** 2, 3)
    is_pooled = gains <= penalty * (kurtosis - 1) / 2
    pooled = np.average(variances[is_pooled], weights=counts[is_pooled])
    return np.where(is_pooled, pooled, variances)
