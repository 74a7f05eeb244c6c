"""Fit each test's signature, by which an episode keeps its name when its gain or load changes."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from streamdet.arrays import Floats
from streamdet.detection.classifier import MAX_SIGNATURE_CHANNELS, build_classifier
from streamdet.detection.rules.contract import DRAW_COUNT
from streamdet.detection.rules.likelihood_ratio import get_rungs
from streamdet.detection.settings import Signature
from streamdet.errors import StreamdetError
from streamdet.kernels.episodes.open_set import ClassifierParameters, measure_losses
from streamdet.kernels.linear import online_regression
from streamdet.models import Model
from streamdet.models.regressions import reverse_lags
from streamdet_tools.learning.snr_bank import NEUTRAL_GAIN
from streamdet_tools.training import levinson
from streamdet_tools.training.corpus import Corpus

_MAX_GAIN = 1e3
_LEVEL_SLACK = 0.25  # of a target's deviation; a sensor's offset differs between recordings
# Nats per sample and channel, for a spectrum that changes with the operating conditions.
_MIN_MARGIN, _EXTRA_MARGIN = 0.15, 0.05
_MIN_TOLERANCE = 0.02  # nats per sample; between closer spectra, the full models decide
_QUANTILE = 0.9  # of a target's own intervals that its tolerance and margin must cover
_MAX_SAMPLES = 10**6  # of each target, on which those are measured


def fit_signatures(
    background: Model,
    normal: list[Floats],
    targets: Mapping[str, Model],
    examples: Mapping[str, list[Floats]],
) -> list[Signature] | None:
    """One for each test. None if there is nothing to choose, or the recordings are too short."""
    if len(targets) < 2 or background.given or background.channels > MAX_SIGNATURE_CHANNELS:
        return None
    tests = [
        (name, *rung) for name, target in targets.items() for rung in get_rungs(target).items()
    ]
    models = [background, *(model for *_, model in tests)]
    classifier, mean = build_classifier(models), Corpus(normal, quiet=True).mean
    corpora = [
        Corpus(examples[name] if snr_db is None else model.sample(DRAW_COUNT, seed=0), quiet=True)
        for name, snr_db, model in tests
    ]
    if min(x.find_usable(classifier.order).sum() for x in corpora) < 2 * classifier.length:
        return None
    try:
        signatures = [
            # At any gain, a faint rung would explain normal data that have only become louder.
            _fit_signature(x, classifier.order, mean, _MAX_GAIN if snr_db is None else NEUTRAL_GAIN)
            for x, (_, snr_db, _) in zip(corpora, tests, strict=True)
        ]
    except StreamdetError, np.linalg.LinAlgError:
        return None
    classifier = build_classifier(models, signatures)
    return [
        _fit_limits(classifier, signatures, k, corpus.get_samples()[:_MAX_SAMPLES])
        for k, corpus in enumerate(corpora)
    ]


def _fit_signature(corpus: Corpus, order: int, normal_mean: Floats, max_gain: float) -> Signature:
    regression = corpus.unstandardise(levinson.solve_ar(corpus, order))
    (intercept,), (coefficients,), (covariance,) = regression
    whitener = np.linalg.inv(np.linalg.cholesky(covariance))
    weights = whitener @ np.hstack(
        [-reverse_lags(coefficients, len(intercept)), np.eye(len(intercept))]
    )
    constants = -weights @ np.tile(normal_mean, order + 1)
    offsets = whitener @ intercept + constants
    level_gains = weights.reshape(corpus.channels, -1, corpus.channels).sum(1)
    slacks = _LEVEL_SLACK * np.abs(level_gains) @ corpus.scale
    filters = np.column_stack([constants, weights])
    return Signature(filters.tolist(), offsets.tolist(), slacks.tolist(), max_gain)


def _fit_limits(
    classifier: ClassifierParameters, signatures: Sequence[Signature], k: int, samples: Floats
) -> Signature:
    """Widen the limits of signature `k` as far as its own spectrum varies along `samples`."""
    channels = samples.shape[1]
    sums = np.zeros(online_regression.get_state_size(classifier.order, channels))
    losses = np.empty((len(samples) // classifier.length, len(signatures)))
    losses = losses[: measure_losses(classifier, sums, samples, losses)]
    own = (
        np.array([losses[:, k] - losses.min(1), losses[:, k]]) if len(losses) else np.zeros((2, 1))
    )
    tolerance, margin = np.fmax(np.quantile(own, _QUANTILE, axis=1), [_MIN_TOLERANCE, 0]).tolist()
    margin = max(margin + _EXTRA_MARGIN * channels, _MIN_MARGIN * channels)
    return replace(signatures[k], tolerance=tolerance, margin=margin)
