"""Convert the output of streamdet's detectors, and of the baselines, to events for scoring."""

import numpy as np
from numpy.typing import NDArray

import streamdet

from .scoring import Events


def detect_events(detector: streamdet.Detector, samples: NDArray[np.floating]) -> Events:
    return [(event.event, int(event.index)) for event in detector.detect(samples)]


def convert_to_events(exceeds_limit: NDArray[np.bool_], hold_count: int = 1) -> Events:
    """Start an episode at an exceedance, and end it `hold_count` samples after its last one."""
    indices = np.flatnonzero(exceeds_limit)
    events = []
    for episode in np.split(indices, np.flatnonzero(np.diff(indices) > hold_count) + 1):
        if len(episode):
            events += [("start", int(episode[0])), ("end", int(episode[-1]) + hold_count)]
    return [(kind, index) for kind, index in events if index < len(exceeds_limit)]
