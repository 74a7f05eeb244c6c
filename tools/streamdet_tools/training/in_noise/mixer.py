"""A clean signal after the noise's whitening filter, and its mixtures with white noise."""

from typing import NamedTuple

import numpy as np

from streamdet.arrays import Floats, Ints
from streamdet.errors import StreamdetError
from streamdet.io.samples import SINGLE_ROW, find_complete, make_single_offsets
from streamdet.models import AR, HFHMM, Model
from streamdet.models.regressions import MAX_ORDER
from streamdet_tools.training import levinson
from streamdet_tools.training.composition import compose
from streamdet_tools.training.corpus import HOLD_OUT_PERIOD, Corpus, Recordings, find_runs
from streamdet_tools.training.mixing import compute_gains

_MIN_GAIN = 1e-4  # Nats per sample; a weak signal gains only about 100 times as much.
_MIN_SAMPLES = 100
_DITHER = 1e-3  # Relative noise that keeps the regressions nonsingular, even on a pure tone.
_MAX_HELD_OUT, _MAX_BLOCK_LENGTH = 50_000, 4096
_BURN_IN = 128  # Unscored samples before a held-out block, in which the forward filter converges.
_VALIDATION_SAMPLES = 50_000


def fit_noise(recordings: Recordings) -> AR:
    """Fit the noise model that `fit_in_noise` assumes, which is the background to test against.

    Parameters
    ----------
    recordings : (T,) or (T, channels) array, or a list of them

    Returns
    -------
    AR
        Of order up to 200.
    """
    return fit_high_order_ar(Corpus(recordings))


def fit_high_order_ar(corpus: Corpus) -> AR:
    return levinson.fit_ar(corpus, levinson.select_order(corpus, MAX_ORDER, _MIN_GAIN))


class ValidationSet(NamedTuple):
    """Held-out signal in independent noise."""

    samples: Floats
    weights: Floats
    noise_score: float

    def measure_gain(self, model: Model) -> float:
        """Return the mean log-likelihood ratio of `model` against the noise model."""
        return float(model.score(self.samples) @ self.weights - self.noise_score)


class WhitenedMixer:
    def __init__(self, clean: list[Floats], noise: AR, equal_power: bool, seed: int) -> None:
        self._equal_power, self._seed = equal_power, seed
        corpus = Corpus(clean)
        if (count := corpus.count) < _MIN_SAMPLES:
            raise StreamdetError(f"the recording is too short: {count} of {_MIN_SAMPLES} samples")
        _, (noise_mean,), (noise_covariance,) = noise.compute_moments(0)
        variances = corpus.samples[corpus.complete].var(0) * corpus.scale**2
        gain, _ = compute_gains(0, False, variances, np.diagonal(noise_covariance))
        at_0_db = noise_mean + gain * corpus.scale * corpus.samples
        signal = _whiten_runs(noise, at_0_db, find_runs(corpus.complete))
        dither = _DITHER * np.sqrt(np.nanmean(signal**2))
        self.signal = signal + np.random.default_rng(seed).normal(0, dither, signal.shape)
        """NaN separates contiguous runs."""
        covariance = np.atleast_2d(noise.variance)
        deviations = np.sqrt(np.diagonal(covariance))
        correlation = covariance / np.outer(deviations, deviations)
        self._noise = AR(intercept=np.zeros(noise.channels), coefficients=[], variance=correlation)
        period = max(HOLD_OUT_PERIOD, count // _MAX_HELD_OUT)
        blocks = np.cumsum(corpus.complete) // min(count // (3 * period), _MAX_BLOCK_LENGTH)
        self._held_out = corpus.complete & (blocks % period == period - 2)
        self.training_signal = np.where(self._held_out[:, None], np.nan, self.signal)
        self.held_out_fraction = self._held_out.sum() / count

    def mix_model(self, clean: AR | HFHMM, snr_db: float, order: int) -> AR | HFHMM:
        """Convert a model of the whitened signal to one of the whitened mixture."""
        gains = compute_gains(snr_db, self._equal_power)
        return compose(clean, self._noise, weights=gains, order=order)

    def add_noise(self, signal: Floats, snr_db: float, min_count: int, noise_seed: int) -> Floats:
        """Tile `signal` to at least `min_count` complete samples, and mix it into white noise."""
        signal = np.tile(signal, (-(-min_count // int(find_complete(signal).sum())), 1))
        signal_gain, noise_gain = compute_gains(snr_db, self._equal_power)
        noise = self._noise.sample(len(signal), np.random.default_rng([self._seed, noise_seed]))
        return np.asarray(signal_gain * signal + noise_gain * noise.reshape(signal.shape))

    def make_validation_set(self, snr_db: float) -> ValidationSet:
        included = np.zeros_like(self._held_out)
        for start, end in find_runs(self._held_out):
            included[max(start - _BURN_IN, 0) : end] = True
        min_count = _VALIDATION_SAMPLES * included.sum() // self._held_out.sum()
        samples = self.add_noise(self.signal[included], snr_db, min_count, noise_seed=0)
        weights = np.resize(self._held_out[included], len(samples)).astype(float)
        weights /= weights.sum()
        return ValidationSet(samples, weights, float(self._noise.score(samples) @ weights))


def _whiten_runs(noise: AR, samples: Floats, runs: Ints) -> Floats:
    """Whiten each run as a new stream, so that no imputed lag affects it."""
    whitener, whitened = noise.drop_correlations(), np.full(samples.shape, np.nan)
    for start, end in runs:
        run, table = samples[start:end], np.zeros((1, noise.state_size))
        offsets = make_single_offsets(run)
        whitened[start:end], _ = whitener.whiten(table, 0, SINGLE_ROW, offsets, run)
    return whitened
