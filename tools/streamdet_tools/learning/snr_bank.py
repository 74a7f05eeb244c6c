"""Fainter versions of a target, so that a fault recorded loud is found before it is.

Each is the background with the target added (Fraser, appendix B).
"""

import numpy as np
from scipy.linalg import eigh

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.models import AR, HFHMM, Model
from streamdet.models.regressions import get_max_order
from streamdet_tools.training import levinson
from streamdet_tools.training.composition import compose
from streamdet_tools.training.corpus import Corpus
from streamdet_tools.training.fitting import fit

_DIVERGENCES = (0.01, 0.04, 0.16, 0.64)  # nats per sample from the background, for each rung
_SNRS = np.arange(-100, 61)
NEUTRAL_GAIN = 1.4  # a gain on normal data, under which no rung may gather evidence
_MAX_DIVERGENCE = 4 * _DIVERGENCES[-1]  # the next step; the target as recorded covers the rest
_MIN_ORDER = 16  # of an HFHMM background, whose rungs must hold a target's spectrum
_EXTRA_LAGS = 4  # a sum of AR processes is ARMA, which needs more lags than both together
BURST_STATES = 2  # catch a fault's bursts; more add little, if it is either faint or obvious
_FEW_STATES = 8  # in a background that can afford to have them doubled


def raise_background_order(background: Model, normal: list[Floats], seed: int) -> Model:
    """An HFHMM's rungs have its order, which must be long enough to hold a target's spectrum."""
    if not isinstance(background, HFHMM) or background.states > _FEW_STATES:
        return background
    corpus = Corpus(normal)
    affordable = corpus.count // (100 * background.states * corpus.channels)
    order = levinson.find_max_order(corpus, min(_MIN_ORDER, affordable))
    if order <= background.order:
        return background
    return fit(normal, states=background.states, order=order, seed=seed, progress=False)


def build_snr_bank(
    background: Model, recorded: Model, recordings: list[Floats], seed: int
) -> dict[float | None, Model]:
    """Rungs by SNR. There are none unless the target adds power to the background somewhere."""
    if not isinstance(background, AR | HFHMM):
        return {}
    corpus = Corpus(recordings)
    target: Model = levinson.fit_ar(corpus, own_order := levinson.select_order(corpus))
    assert isinstance(target, AR)
    # A longer past would make an HFHMM's rungs fit normal data better than it does itself.
    order = background.order
    if isinstance(background, AR):  # a sum has a longer memory than its parts
        longest = min(levinson.MAX_AUTO_ORDER, get_max_order(background.channels))
        order = max(order, min(order + own_order + _EXTRA_LAGS, longest))
    try:
        chosen = _choose_snrs(target, background, order)
    except StreamdetError, np.linalg.LinAlgError:  # not stationary, or noiseless
        return {}
    if chosen and isinstance(recorded, HFHMM) and getattr(background, "states", 1) <= _FEW_STATES:
        bursts = (
            recorded
            if recorded.states == BURST_STATES
            else fit(
                recordings, states=BURST_STATES, order=recorded.order, seed=seed, progress=False
            )
        )
        assert isinstance(bursts, HFHMM) and bursts.moments
        target = bursts if bursts.moments.means.shape[1] > order * bursts.channels else target
    return {
        snr_db: _scale_variance(compose(target, background, snr_db=snr_db, order=order), factor)
        for snr_db, factor in chosen.items()
    }


def _choose_snrs(target: AR, background: AR | HFHMM, order: int) -> dict[float, float]:
    """Each rung's SNR, and the factor on its variance that keeps it from responding to gain."""
    target_covariance, normal = (
        model.compute_moments(order).pool_sets().covariances[0] for model in (target, background)
    )
    units = np.outer(*[np.diagonal(normal) ** -0.5] * 2)
    # These stand for the ratio of the two spectra, frequency by frequency.
    ratios = np.maximum(eigh(target_covariance * units, normal * units, eigvals_only=True), 0)
    power, channels = np.mean(np.diagonal(target_covariance * units)), target.channels
    max_divergence, remaining, chosen = (
        _compute_divergence(np.maximum(ratios, 1), channels) / 2,
        list(_DIVERGENCES),
        {},
    )
    for snr_db in _SNRS:
        mixed_ratios = 1 + 10 ** (snr_db / 10) / power * ratios
        divergence = _compute_divergence(mixed_ratios, channels)
        if not remaining or divergence > min(max_divergence, _MAX_DIVERGENCE):
            break
        factor = _choose_variance_factor(mixed_ratios)
        # What is left of a rung that differs only in level would be no use.
        if (
            divergence >= remaining[0]
            and _compute_divergence(factor * mixed_ratios, channels) > divergence / 2
        ):
            chosen[float(snr_db)] = factor
            remaining = [level for level in remaining if level > 2 * divergence]
    return chosen


def _choose_variance_factor(mixed_ratios: Floats) -> float:
    """The largest factor on a rung's variance at which NEUTRAL_GAIN is no evidence."""
    neutral = float(
        np.mean(1 / mixed_ratios)
    )  # with this factor, the ratio does not depend on the gain
    factors = np.linspace(1, neutral, 200)
    mean_ratios = (
        NEUTRAL_GAIN**2 * (1 - neutral / factors) - np.log(factors) - np.log(mixed_ratios).mean()
    )
    return float(factors[np.argmax(mean_ratios <= 1e-12)])


def _compute_divergence(ratios: Floats, channels: int) -> float:
    """Relative entropy per sample between spectra with these ratios (Fraser, appendix A)."""
    return float(channels * (ratios - 1 - np.log(ratios)).mean() / 2)


def _scale_variance(model: AR | HFHMM, factor: float) -> Model:
    arrays = model.without_moments().arrays()
    return model.from_arrays(arrays | {"covariances": factor * arrays["covariances"]})
