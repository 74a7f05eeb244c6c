"""A small detector for every kind of model under every rule."""

from functools import cache

import numpy as np

from streamdet import AdaptiveAR, Detector, Ladder, Whitened
from streamdet.detection.features import ShapeDistance
from streamdet.preprocessing import DriftCompensator
from support.brief_events import make_random_brief_target
from support.examples import (
    NORMAL_AR,
    TARGET_HMM,
    make_random_ar,
    make_random_hfhmm,
    make_random_kde,
)

MODELS = {
    "ar": make_random_ar(2, 2),
    "hfhmm": make_random_hfhmm(70, 1, successors=2),
    "kde": make_random_kde(3, 2, 20, 2, hidden=[3], given=[1], appended=[1], duration=500.0),
    "whitened": Whitened(make_random_ar(3, 2), make_random_hfhmm(2, 1, 2), scale_memory=40),
    "ladder": Ladder(
        {0: NORMAL_AR, 3: make_random_kde(2, 1, 9), None: Whitened(NORMAL_AR, TARGET_HMM)}
    ),
    "adaptive-ar": AdaptiveAR(order=1, samples=100),
}
DETECTORS = [(kind, rule) for kind in MODELS for rule in ("cusum", "window", "typicality")]


@cache
def build_detector(kind, rule):
    model = MODELS[kind]
    channels, generator = model.channels, np.random.default_rng(0)
    options = {"rule": rule, "threshold": 3, "rate": 100}
    if rule == "typicality":
        shapes = generator.normal(size=(3, 5, 16)), np.ones(3)
        if kind == "ladder":
            options |= {"whitener": NORMAL_AR, "features": [ShapeDistance(model, *shapes)]}
    else:
        other = make_random_ar(1, channels, seed=1)
        if model.given:
            other = make_random_kde(2, 1, 9, channels, seed=1, given=model.given)
        options["targets"] = {"same": model, "other": other}
    if rule == "brief":
        lasting = {} if kind == "ar" else options["targets"]
        options["targets"] = lasting | {"brief": make_random_brief_target(channels, False)}
        return Detector(background=model, hold_off=10, **options)
    if rule == "window":
        return Detector(background=model, window=20, **options)
    drift = DriftCompensator([(0, 1, 1)] * channels, [(0.01, 0.01)] * channels, 64)
    warm_up = None if kind == "whitened" else 128
    return Detector(background=model, warm_up=warm_up, transforms=[drift], **options)


def find_starts(detector, x):
    return [event.index for event in detector.detect(x) if event.event == "start"]


def draw_eventful_samples(channels, seed=0):
    """Noise, a change, outliers, and samples that lack one channel or all."""
    x = np.random.default_rng(seed).normal(size=(900, channels))
    x[500:700] = 3 * np.cumsum(x[500:700], 0)
    x[400], x[420:423], x[440, -1], x[800] = 1e300, np.nan, np.inf, -1e9
    return x
