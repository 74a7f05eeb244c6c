"""The stages that may precede a model: differencing, a shared filter and a running scale."""

from typing import Any

import numpy as np
from tqdm import tqdm

from streamdet.arrays import Bools, Floats
from streamdet.errors import StreamdetError
from streamdet.models import AR, HFHMM, Model, Whitened
from streamdet.models.regressions import get_max_order
from streamdet_tools.parallel import map_parallel
from streamdet_tools.training import levinson
from streamdet_tools.training.corpus import Corpus
from streamdet_tools.training.hfhmm import HFHMMTrainer

_MIN_REVERSIONS = 30  # Mean reversions per recording that show a channel to be stationary.
_MIN_TEST_SAMPLES, _MAX_TEST_SAMPLES = 50, 200_000
_MAX_DIFFERENCING_LOSS = 0.05  # Nats per sample.
_SCALE_MEMORIES = (0, 16, 64, 256, 1024)
_MAX_SCALED_FLOOR = 0.1  # Quantisation noise, relative to the residual variance.
_TAIL_STATE_COUNTS = (2, 4)


def find_drifting_channels(
    recordings: list[Floats], min_reversions: float = _MIN_REVERSIONS
) -> Bools:
    """Mark the channels that appear to have a unit root and lose little if differenced."""
    corpus = Corpus(recordings, quiet=True)
    mask, cleaned = np.zeros(corpus.channels, bool), corpus.get_recordings()
    for channel in np.flatnonzero(~corpus.is_constant):
        series = [recording[:_MAX_TEST_SAMPLES, [channel]] for recording in cleaned]
        try:
            levels = Corpus(series, quiet=True)
            steps = Corpus(difference_channels(series, np.ones(1, bool)), quiet=True)
            steps.check_sample_count(0, _MIN_TEST_SAMPLES)
            weights = levinson.solve_ar(levels, levinson.select_order(levels)).coefficients.ravel()
        except StreamdetError:  # Too short, or its differences are constant.
            continue
        mean_lag = max(abs(float(weights @ np.arange(1, len(weights) + 1))), 1e-9)
        dickey_fuller = levels.count * (1 - weights.sum()) / mean_lag  # The normalised bias test.
        is_ramp = steps.scale[0] < 1e-7 * levels.scale[0]  # Its differences vary only by rounding.
        if dickey_fuller < min_reversions * len(recordings) and not is_ramp:
            entropies = [x.to_entropy(levinson.score_orders(x).max()) for x in (levels, steps)]
            mask[channel] = entropies[1] < entropies[0] + _MAX_DIFFERENCING_LOSS
    return mask


def difference_channels(recordings: list[Floats], mask: Bools) -> list[Floats]:
    if not mask.any():
        return recordings
    with np.errstate(invalid="ignore"):
        return [np.where(mask, np.diff(x, axis=0), x[1:]) for x in recordings]


def integrate_model(model: Model, mask: Bools) -> Model:
    """Convert a model of the differences of the channels in `mask` to one of their levels."""
    if not mask.any():
        return model
    channels, unit_root = len(mask), np.diag(mask.astype(float))
    if isinstance(model, Whitened):
        whitener = integrate_model(model.whitener, mask)
        assert isinstance(whitener, AR)
        return Whitened(whitener, model.inner, model.scale_memory)
    if isinstance(model, AR) and model.order < get_max_order(channels):
        weights = np.reshape(model.coefficients, (channels, -1))
        coefficients = np.hstack([weights, np.zeros((channels, channels))])
        coefficients += np.hstack([unit_root, -weights * np.tile(mask, model.order)])
        intercept = np.reshape(model.intercept, channels)
        variance = np.reshape(model.variance, (channels, channels))
        return AR(intercept=intercept, coefficients=coefficients, variance=variance)
    assert isinstance(model, AR | HFHMM)
    whitener = AR(intercept=np.zeros(channels), coefficients=unit_root, variance=np.ones(channels))
    return Whitened(whitener, model)


def whiten_corpus(
    source: Corpus, linear: AR, memory: int, recordings: list[Floats]
) -> tuple[Corpus, list[Floats]]:
    """Return the residuals under a running scale of this `memory`, and their log Jacobians.

    `source` is the corpus of `recordings`. Residuals are too varied to show its quantisation.
    """
    transform = Whitened(linear, linear, memory).transform
    residuals, log_jacobians = zip(*map(transform, recordings), strict=True)
    corpus = Corpus(list(residuals), keep_outliers=True)
    floors = _compute_floors(source, linear) / corpus.scale**2
    corpus.variance_floors = np.maximum(corpus.variance_floors, floors)
    return corpus, list(log_jacobians)


def _compute_floors(source: Corpus, linear: AR) -> Floats:
    """Return each channel's quantisation noise, relative to its residual variance."""
    variances = np.reshape(linear.variance, (linear.channels, -1)).diagonal()
    return np.asarray(source.variance_floors * source.scale**2 / variances)


def select_residual_model(
    linear: AR, recordings: list[Floats], margin: float, seed: int, bar: tqdm[Any]
) -> tuple[float, Model]:
    """Add a running scale, heavy tails, both or neither to `linear`; return (held-out gain, model).

    Heavy tails are an HFHMM of order 0 on the residuals, which also models volatility clustering.
    """
    source = Corpus(recordings, quiet=True)
    # A running scale has no floor, and on a coarse channel it would shrink below that noise.
    is_coarse = (_compute_floors(source, linear)[~source.is_constant] > _MAX_SCALED_FLOOR).any()
    memories = _SCALE_MEMORIES[:1] if is_coarse else _SCALE_MEMORIES

    def whiten_recordings(memory: int) -> tuple[Corpus, float]:
        """Return the residuals, and the held-out entropy if they are white and Gaussian."""
        corpus, log_jacobians = whiten_corpus(source, linear, memory, recordings)
        test = corpus.complete & corpus.held_out
        aligned = np.concatenate([np.append(0, values) for values in log_jacobians])
        (score,) = levinson.compute_held_out_scores(corpus, 0, corpus.complete & ~test, test)
        return corpus, corpus.to_entropy(score) - float(aligned[test[: len(aligned)]].mean())

    corpora, entropies = zip(*map_parallel(whiten_recordings, memories), strict=True)
    best_model: Model = linear
    best_gain = 0.0
    for index in sorted({0, entropies.index(min(entropies))}):
        corpus, memory = corpora[index], memories[index]
        if (scale_gain := entropies[0] - entropies[index]) > best_gain + margin:
            best_gain, best_model = scale_gain, Whitened(linear, levinson.fit_ar(corpus, 0), memory)
        trainer = HFHMMTrainer(corpus, corpus.complete, seed, bar)
        for states in _TAIL_STATE_COUNTS:
            if corpus.get_min_samples(states, 0) < corpus.count:
                candidate = trainer.search(states, 0)
                gain = scale_gain + candidate.score - trainer.score_best_ar(0)
                if gain > best_gain + margin:
                    inner = trainer.build_model(candidate).without_moments()
                    best_gain, best_model = gain, Whitened(linear, inner, memory)
    return best_gain, best_model
