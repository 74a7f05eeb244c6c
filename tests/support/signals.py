"""Seeded signals, and short forms of their events."""

import numpy as np
from scipy.signal import lfilter


def draw_noise(count, seed=0, pole=0.7):
    return lfilter([1], [1, -pole], np.random.default_rng(seed).normal(size=count))


def join_segments(*segments, seed=1):
    """Noise in segments of (length, gain)."""
    lengths, gains = zip(*segments, strict=True)
    return draw_noise(sum(lengths), seed) * np.repeat(gains, lengths)


def detect_episodes(detector, samples):
    """The events without those of stream health."""
    return [e for e in detector.detect(samples) if e.event not in ("degraded", "restored")]


def list_alarms(detector, samples, first=0):
    events = detector.detect(samples)
    return [e for e in events if e.event in ("start", "update") and e.index >= first]


def list_kinds(events):
    return [event.event for event in events]
