"""Find the targets that linear models already tell apart, and that so need few hidden states."""

from collections.abc import Sequence

import numpy as np

from streamdet.arrays import Bools, Floats
from streamdet.detection.rules.likelihood_ratio import CLIP
from streamdet.errors import StreamdetError
from streamdet_tools.training import levinson
from streamdet_tools.training.corpus import Corpus

# Nats per sample, in both directions. A start then takes tens of samples, and a label one interval.
_MIN_FROM_NORMAL, _MIN_FROM_TARGETS = 0.5, 0.05
_MAX_SAMPLES = 50_000  # of each class, on which the ratios are measured


def find_separated_classes(classes: Sequence[list[Floats]]) -> Bools:
    """For each class, normal first, whether its AR model is far from that of every other."""
    try:
        corpora = [Corpus(recordings, quiet=True) for recordings in classes]
        models = [levinson.fit_ar(corpus, levinson.select_order(corpus)) for corpus in corpora]
    except StreamdetError:  # fitting that class will say what is wrong
        return np.zeros(len(classes), bool)
    divergences = np.empty((len(classes), len(classes)))
    for k, corpus in enumerate(corpora):
        samples, is_complete = corpus.get_samples()[:_MAX_SAMPLES], corpus.complete[:_MAX_SAMPLES]
        scores = np.array([model.score(samples)[is_complete] for model in models])
        divergences[k] = np.clip(scores[k] - scores, -CLIP, CLIP).sum(1) / max(is_complete.sum(), 1)
    divergences = np.minimum(divergences, divergences.T)
    is_distinct = (divergences >= _MIN_FROM_TARGETS) | np.eye(len(classes), dtype=bool)
    return np.asarray((divergences[0] >= _MIN_FROM_NORMAL) & is_distinct.all(1))
