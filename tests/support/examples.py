"""Hand-built models, and comparisons that several test files make."""

import itertools

import numpy as np

from streamdet import AR, HFHMM, KDE
from streamdet.models.kde import Examples

NORMAL_AR = AR(intercept=0.0, coefficients=[0.9, -0.4], variance=1.0)
TARGET_HMM = HFHMM(
    initial=[0.5, 0.5],
    transitions=[[0.95, 0.05], [0.1, 0.9]],
    intercepts=[0.0, 0.5],
    coefficients=[[-0.5, 0.1], [0.6, 0.0]],
    variances=[2.0, 9.0],
)


def make_random_hfhmm(states, order, channels=1, successors=None, seed=0, **overrides):
    generator = np.random.default_rng(seed)
    transitions = generator.dirichlet(np.ones(states), states)
    transitions *= generator.random((states, states)).argsort(1) < (successors or states)
    factors = generator.normal(size=(states, channels, channels))
    lags = order * channels
    parameters = {
        "initial": generator.dirichlet(np.ones(states)),
        "transitions": transitions / transitions.sum(1, keepdims=True),
        "intercepts": generator.normal(size=(states, channels)),
        "coefficients": generator.normal(size=(states, channels, lags)) * 0.5 / max(lags, 1),
        "variances": factors @ factors.mT + 0.3 * np.eye(channels),
    }
    return HFHMM(**parameters | overrides)


def make_random_ar(order, channels=1, seed=0):
    model = make_random_hfhmm(1, order, channels, seed=seed)
    return AR(
        intercept=model.intercepts[0],
        coefficients=model.coefficients[0],
        variance=model.variances[0],
    )


def drop_values(samples, probability, seed=0):
    """A copy in which each value is missing with that probability."""
    is_lost = np.random.default_rng([seed, 1]).random(np.shape(samples)) < probability
    return np.where(is_lost, np.nan, samples)


def assert_within_tolerance(scores, reference):
    """The tolerance that docs/models.md states for reduced precision."""
    np.testing.assert_allclose(scores, reference, atol=1e-3, rtol=1e-4)
    np.testing.assert_allclose(scores.mean(), reference.mean(), atol=1e-4, rtol=1e-4)


def summarise_events(events):
    """The main fields of each event, whether it is an object or parsed JSON."""
    keys = "event", "label", "index", "onset", "score", "threshold"
    return [
        tuple(event[key] if isinstance(event, dict) else getattr(event, key) for key in keys)
        for event in events
    ]


def make_random_kde(history, statistics, count, channels=1, hidden=(), seed=0, **options):
    generator = np.random.default_rng(seed)
    scored = [channel for channel in range(channels) if channel not in options.get("given", ())]
    sizes = [(history + 1) * channels, *hidden, statistics]
    layers = [
        generator.normal(size=(b, a + 1)) * 0.3 / a**0.5 for a, b in itertools.pairwise(sizes)
    ]
    layers[0][:, history * channels + np.array(scored)] = 0
    size = statistics + len(options.get("appended", ())) + ("duration" in options)
    examples = Examples(
        generator.normal(size=count),
        generator.uniform(-1, 1, (count, size)),
        generator.uniform(0.2, 0.9, (count, size)),
        generator.normal(size=(count, len(scored))),
        generator.normal(size=(count, len(scored), size)) * 0.3,
        generator.uniform(0.1, 0.5, (count, len(scored))),
    )
    return KDE(
        mean=generator.normal(size=channels),
        scale=generator.uniform(1, 2, channels),
        opening=generator.normal(size=(history, channels)),
        layers=layers,
        examples=examples,
        limits=np.outer([-99, 99], np.ones(len(scored))),
        background=0,
        rounding=np.zeros(len(scored)),
        **options,
    )
