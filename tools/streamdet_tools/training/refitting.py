"""Fit a model's parameters to other recordings, and keep its kind and size.

This skips the search over sizes and initialisations, which is most of the cost of `fit`.
"""

import numpy as np

from streamdet.arrays import Floats
from streamdet.models import AR, HFHMM, Model, Whitened
from streamdet_tools.training import levinson, stages
from streamdet_tools.training.corpus import Corpus
from streamdet_tools.training.fitting import create_progress_bar
from streamdet_tools.training.hfhmm import HFHMMTrainer

_UNIT_ROOT_TOLERANCE = 1e-10  # A differenced channel's own coefficients sum to 1, within rounding.


def can_refit(model: Model) -> bool:
    return type(model) in (AR, HFHMM, Whitened)


def refit_model(model: Model, recordings: list[Floats]) -> Model:
    """An AR model is fitted exactly. An HFHMM gets a few EM steps from its present parameters."""
    if isinstance(model, Whitened):
        whitener, memory, source = (
            model.whitener,
            model.scale_memory,
            Corpus(recordings, quiet=True),
        )
        is_difference = not np.any(whitener.intercept) and np.isin(whitener.variance, (0, 1)).all()
        whitener = whitener if is_difference else refit_ar(whitener, recordings)
        residuals, _ = stages.whiten_corpus(source, whitener, memory, source.get_recordings())
        refitted: Model = Whitened(whitener, _refit_to_corpus(model.inner, residuals), memory)
    elif isinstance(model, AR):
        refitted = refit_ar(model, recordings)
    else:
        refitted = _refit_to_corpus(model, Corpus(recordings, quiet=True))
    sample_count = sum(int(np.isfinite(x).all(1).sum()) for x in recordings)
    refitted.record = model.record | {"samples": sample_count}
    return refitted


def refit_ar(model: AR, recordings: list[Floats]) -> AR:
    """Channels that `model` differences are differenced again."""
    shape = model.channels, model.order, model.channels
    own_sums = np.reshape(model.coefficients, shape).sum(1).diagonal()
    is_differenced = np.abs(own_sums - 1) < _UNIT_ROOT_TOLERANCE
    corpus = Corpus(stages.difference_channels(recordings, is_differenced), quiet=True)
    refitted = levinson.fit_ar(corpus, model.order - int(is_differenced.any()))
    integrated = stages.integrate_model(refitted, is_differenced)
    assert isinstance(integrated, AR)
    return integrated


def _refit_to_corpus(model: Model, corpus: Corpus) -> Model:
    if isinstance(model, AR):
        return levinson.fit_ar(corpus, model.order)
    assert isinstance(model, HFHMM)
    corpus.check_model_size(1, model.order)
    with create_progress_bar(False) as bar:
        return HFHMMTrainer(corpus, corpus.find_usable(model.order), 0, bar).refit(model)
