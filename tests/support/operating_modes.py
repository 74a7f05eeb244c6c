"""Signals for the tests of operating modes."""

import numpy as np
from scipy.signal import lfilter


def draw_signal(generator, length, correlation=0.7, gain=1.0, level=0.0):
    """AR(1) noise whose standard deviation is `gain`."""
    noise = lfilter([1], [1, -correlation], generator.standard_normal(length + 50))[50:]
    return level + gain * np.sqrt(1 - correlation**2) * noise


def insert_stop(generator, samples, ramp_length, floor=0.02, stop_length=12_000):
    """A run-down, a stop and a run-up in the middle. `floor` is relative to the deviation."""
    middle, mean = len(samples) // 2, samples.mean()
    distances = np.abs(np.arange(len(samples)) - middle + 0.5)
    running = (samples - mean) * np.minimum(distances / max(ramp_length, 0.5), 1)
    joined = np.concatenate([running[:middle], np.zeros(stop_length), running[middle:]])
    return mean + joined + floor * samples.std() * generator.standard_normal(len(joined))


def list_starts(detector, samples):
    return [event for event in detector.detect(samples) if event.event == "start"]
