"""Fit what the typicality rule needs beside the background: a whitener, and features."""

from collections.abc import Sequence

import numpy as np

from streamdet.arrays import Floats
from streamdet.detection.features import FEATURES, Feature
from streamdet.errors import StreamdetError
from streamdet.models import AR, Model
from streamdet.models.regressions import get_max_order
from streamdet_tools.training import levinson, stages
from streamdet_tools.training.corpus import Corpus

# Mean reversions that show a channel to be stationary. A background asks for more, but here
# differencing would hide a shift in level.
_MIN_REVERSIONS = 10


def fit_named_features(
    names: Sequence[str], background: Model, recordings: list[Floats]
) -> list[Feature]:
    return [FEATURES[name].fit(background, recordings) for name in names]


def check_feature_names(names: Sequence[str]) -> None:
    is_list = isinstance(names, Sequence) and not isinstance(names, str)
    if not (is_list and all(isinstance(name, str) and name in FEATURES for name in names)):
        known = ", ".join(FEATURES.list_names())
        raise StreamdetError(f"features must be a list of names from {known}; got {names!r}")


def fit_channel_whitener(recordings: list[Floats]) -> AR:
    """One AR model, in which each channel depends on its own past alone.

    A fault in one channel, or a dead sensor, then spoils no other channel's residuals.
    """
    channels, models = recordings[0].shape[1], []
    max_order = min(levinson.MAX_AUTO_ORDER, get_max_order(channels) - 1)
    whole = Corpus(recordings, quiet=True)
    for channel, drifts in enumerate(
        stages.find_drifting_channels(recordings, _MIN_REVERSIONS)[:, None]
    ):
        if whole.is_constant[channel]:
            variance = whole.variance_floors[channel] * whole.scale[channel] ** 2
            models.append(AR(intercept=whole.mean[channel], coefficients=[], variance=variance))
            continue
        differenced = stages.difference_channels([x[:, [channel]] for x in recordings], drifts)
        corpus = Corpus(differenced, quiet=True)
        order = levinson.select_order(corpus, max_order)
        model = stages.integrate_model(levinson.fit_ar(corpus, order), drifts)
        assert isinstance(model, AR)
        models.append(model)
    coefficients = np.zeros((channels, max(model.order for model in models), channels))
    for channel, model in enumerate(models):
        coefficients[channel, : model.order, channel] = model.coefficients
    return AR(
        intercept=[model.intercept for model in models],
        coefficients=coefficients.reshape(channels, -1),
        variance=[model.variance for model in models],
    )
