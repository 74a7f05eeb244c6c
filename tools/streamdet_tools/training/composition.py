"""The model of a weighted sum of two independent sources (Fraser, appendix B).

Each state of the sum is a pair of states, and its regression comes from their summed moments.
"""

import numpy as np

from streamdet.arrays import Floats
from streamdet.errors import StreamdetError
from streamdet.models import AR, HFHMM, Model
from streamdet.models.hfhmm import MAX_STATES, Edges
from streamdet.models.moments import Moments
from streamdet.models.regressions import Regressions, get_max_order
from streamdet_tools.training.corpus import check_integer
from streamdet_tools.training.mixing import compute_gains

_RIDGE = 1e-12  # Relative variance that keeps the regressions nonsingular on noiseless sources.
_MAX_ARRAY_SIZE = 2**26  # Elements in the sum's moments, and in its transitions.
_MIN_DEFAULT_ORDER = 10  # A prediction in noise needs more lags than a clean one.
_RATE_TOLERANCE = 1e-3  # Relative; rates that were estimated from timestamps differ slightly.
_SELF_LOOP = Edges(np.zeros(1, int), np.zeros(1, int), np.ones(1))


def compose(
    signal: Model,
    noise: Model,
    *,
    snr_db: float | None = None,
    equal_power: bool = False,
    weights: tuple[float, float] | None = None,
    order: int | None = None,
) -> AR | HFHMM:
    """Build the model of the sum of two independent sources.

    Parameters
    ----------
    signal, noise : AR, or HFHMM from `fit`
    snr_db, equal_power
        Model the mixture that `mix` makes with these arguments.
    weights : (float, float)
        Instead of `snr_db`: model the plain weighted sum, means included.
    order : int
        At most the number of lags saved with an HFHMM, usually 32. The default is the larger of
        the two models' orders, and at least 10.

    Returns
    -------
    AR or HFHMM
        AR if both sources are AR.
    """
    if (snr_db is None) == (weights is None) or (equal_power and snr_db is None):
        raise StreamdetError("give either snr_db, optionally with equal_power, or weights")
    signal, noise = _check_composable(signal, "signal"), _check_composable(noise, "noise")
    if (channels := signal.channels) != noise.channels:
        raise StreamdetError(f"the signal has {channels} channel(s), the noise {noise.channels}")
    max_order = min(_get_max_order(signal), _get_max_order(noise))
    if order is None:
        order = min(max(signal.order, noise.order, _MIN_DEFAULT_ORDER), max_order)
    check_integer("order", order, 0, max_order)
    first, second = (model.compute_moments(order) for model in (signal, noise))
    states = len(first.counts) * len(second.counts)
    if states > MAX_STATES or first.covariances.size * len(second.counts) > _MAX_ARRAY_SIZE:
        raise StreamdetError(f"a sum of {states} states and order {order} is too large")

    shift: Floats = np.zeros(channels)
    if snr_db is not None:
        marginals = [model.compute_moments(0).pool_sets() for model in (signal, noise)]
        variances = (np.diagonal(marginal.covariances[0]) for marginal in marginals)
        weights = compute_gains(snr_db, equal_power, *variances)
        shift = (1 - weights[1]) * marginals[1].means[0] - weights[0] * marginals[0].means[0]
    scales = np.asarray(weights, float)
    if scales.shape != (2,) or not np.isfinite(scales).all() or not scales.any():
        raise StreamdetError(f"weights must be two finite numbers, not both zero; got {weights}")
    a, b = scales
    means = a * first.means[:, None] + b * second.means + np.tile(shift, order + 1)
    covariances = a * a * first.covariances[:, None] + b * b * second.covariances
    summed = Moments(
        np.outer(first.counts / first.counts.sum(), second.counts).ravel(),
        means.reshape(states, -1),
        covariances.reshape(states, *covariances.shape[2:]),
    )
    model = _build_product_model(summed, signal, noise)
    model.record = {"weights": [a, b], "snr_db": snr_db}
    for key in "columns", "rate":
        values = [source.record[key] for source in (noise, signal) if source.record.get(key)]
        if key == "rate" and values and abs(values[0] / values[-1] - 1) > _RATE_TOLERANCE:
            raise StreamdetError(f"the models were trained at different rates: {values} Hz")
        model.record |= {key: values[0]} if values else {}
    return model


def _check_composable(model: Model, role: str) -> AR | HFHMM:
    if not isinstance(model, AR | HFHMM):
        raise StreamdetError(f"the {role} must be an AR model or an HFHMM, not {model!r}")
    if isinstance(model, HFHMM) and model.moments is None:
        raise StreamdetError(f"the {role} model has no saved moments; fit an HFHMM to its samples")
    return model


def _get_max_order(model: AR | HFHMM) -> int:
    if isinstance(model, HFHMM) and model.moments:
        return int(model.moments.means.shape[1]) // model.channels - 1
    return get_max_order(model.channels)


def solve_regressions(moments: Moments, channels: int) -> Regressions:
    """Solve the least-squares regression of each state's moments."""
    scales = np.sqrt(np.diagonal(moments.pool_sets().covariances[0]))
    regularised = moments._replace(covariances=moments.covariances + _RIDGE * np.diag(scales**2))
    scaled = regularised.covariances / np.outer(scales, scales)
    slopes = np.linalg.solve(scaled[:, channels:, channels:], scaled[:, channels:, :channels]).mT
    coefficients = slopes * scales[:channels, None] / scales[channels:]
    intercepts, covariances = regularised.compute_residuals(coefficients)
    return Regressions(intercepts, coefficients, (covariances + covariances.mT) / 2)


def _build_product_model(summed: Moments, first: AR | HFHMM, second: AR | HFHMM) -> AR | HFHMM:
    intercepts, coefficients, variances = solve_regressions(summed, first.channels)
    if isinstance(first, AR) and isinstance(second, AR):
        return AR(intercept=intercepts[0], coefficients=coefficients[0], variance=variances[0])
    (initial, edges, leak), (initial2, edges2, leak2) = map(_get_markov_chain, (first, second))
    if (edge_count := len(edges.sources) * len(edges2.sources)) > _MAX_ARRAY_SIZE:
        raise StreamdetError(f"the sum would have too many transitions: {edge_count}")
    return HFHMM(
        initial=np.outer(initial, initial2).ravel(),
        transitions=Edges(
            np.add.outer(edges.sources * len(initial2), edges2.sources).ravel(),
            np.add.outer(edges.destinations * len(initial2), edges2.destinations).ravel(),
            np.outer(edges.probabilities, edges2.probabilities).ravel(),
        ),
        intercepts=intercepts,
        coefficients=coefficients,
        variances=variances,
        leak=leak + leak2 - leak * leak2,
        moments=summed,
    )


def _get_markov_chain(model: AR | HFHMM) -> tuple[Floats, Edges, float]:
    if isinstance(model, AR):
        return np.ones(1), _SELF_LOOP, 0.0
    return model.initial, model.edges, model.leak
