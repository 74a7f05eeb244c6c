"""Synthetic recordings with brief events, and the scoring of their detection."""

import numpy as np
from scipy.signal import lfilter

from streamdet.models.brief import BriefTarget, EventDensity
from support.examples import make_random_ar

LENGTH = 120
_TIMES = np.arange(LENGTH)


def draw_pulse(generator):
    """Phase-locked."""
    return 7 * generator.uniform(0.8, 1.25) * np.sin(_TIMES / LENGTH * 2 * np.pi) ** 3


def draw_knock(generator, frequency=0.2):
    """A decaying tone of random phase and amplitude."""
    phases = 2 * np.pi * (frequency * generator.uniform(0.97, 1.03) * _TIMES + generator.random())
    return generator.uniform(6, 15) * np.exp(-_TIMES / 35) * np.sin(phases)


def draw_low_knock(generator):
    return draw_knock(generator, 0.13)


def draw_burst(generator):
    return generator.uniform(4, 12) * np.exp(-_TIMES / 50) * generator.standard_normal(LENGTH)


def draw_click(generator):
    return generator.choice([-1, 1]) * generator.uniform(7, 12) * np.array([1, -1, 0.5, -0.2])


def draw_noise(generator, shape):
    return lfilter([0.87], [1, -0.5], generator.standard_normal(shape), axis=0)


def draw_recording(sources, count, seed, spacing=1000, channels=1):
    """`count` events of each source, in the last channel. Returns the samples and the labels."""
    generator = np.random.default_rng(seed)
    names = generator.permutation(list(sources) * count).tolist()
    samples, labels = draw_noise(generator, ((len(names) + 1) * spacing, channels)), []
    for number, name in enumerate(names):
        start = int((number + generator.uniform(0.5, 1)) * spacing)
        event = sources[name](generator)
        samples[start : start + len(event), -1] += event
        labels.append((start, start + len(event), name))
    return samples, labels


def match_starts(events, labels, tolerance=LENGTH // 4):
    """The labels that have a start with their name and onset, and the number of other starts."""
    starts = [event for event in events if event.event == "start"]
    match_count = sum(
        any(event.label == name and abs(event.onset - start) <= tolerance for event in starts)
        for start, _, name in labels
    )
    return match_count, len(starts) - match_count


def make_random_brief_target(channels, uses_power):
    generator, filter_count = np.random.default_rng(channels), 3 * uses_power
    dimension = 5 * channels * max(filter_count, 1)
    filters = generator.normal(0, 0.2, (channels, filter_count, 17))
    filters[..., 0] = 1
    density = EventDensity(
        block_size=3,
        centres=generator.normal(size=channels),
        gains=generator.uniform(0.5, 2, channels),
        filters=filters,
        power_floors=np.full((channels, filter_count), 0.01),
        whitening=0.5 * np.eye(5) + generator.normal(0, 0.1, (5, 5)),
        bandwidth=0.2,
        examples=generator.normal(0, 0.5, (11, dimension)),
        counterexamples=generator.normal(0, 0.8, (40, dimension)),
        counterexample_weights=generator.uniform(1, 5, 40),
        lookahead=2,
        onset_lag=17,
    )
    return BriefTarget(make_random_ar(1, channels), density)
