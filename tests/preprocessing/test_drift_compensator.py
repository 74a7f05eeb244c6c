"""Drift compensation against the slow implementation of the manual."""

import numpy as np
import pytest

from streamdet.preprocessing.drift import DriftCompensator, measure_references
from streamdet.preprocessing.pipeline import Pipeline
from support import reference_episodes as reference

LENGTH = 6000


def compensate_both_ways(seed, gain, level):
    """The product's output and the reference's. The noise is bounded, so nothing is clipped."""
    generator = np.random.default_rng(seed)
    normal, noise = generator.uniform(-(3**0.5), 3**0.5, (2, LENGTH))
    x, time_constant = gain * noise + level, generator.choice([256, 512])
    x[generator.integers(LENGTH, size=20)] = np.nan
    compensator = DriftCompensator(measure_references(normal[:, None]), [[1 / time_constant] * 2])
    output = Pipeline([compensator], 1).apply(x[:, None])[:, 0]
    return output, reference.compensate_drift(x, normal, time_constant)


@pytest.mark.parametrize("seed", range(6))
def test_slow_drift_is_removed_as_in_the_reference(seed):
    gain, level = np.random.default_rng(seed).uniform([0.8, -0.6], [1.3, 0.6])
    drift = np.linspace(1, gain, LENGTH), np.linspace(0, level, LENGTH)
    np.testing.assert_allclose(*compensate_both_ways(seed, *drift), atol=1e-9)


@pytest.mark.parametrize(("gain", "level"), [(1.8, 0), (0.5, 0), (1, 2), (1, -3)])
@pytest.mark.parametrize("seed", range(2))
def test_a_step_remains_as_in_the_reference(seed, gain, level):
    is_after = np.arange(LENGTH) >= 1000
    output, expected = compensate_both_ways(seed, np.where(is_after, gain, 1), level * is_after)
    np.testing.assert_allclose(output, expected, atol=0.05)
    assert np.nanstd(output[-2000:]) == pytest.approx(gain, rel=0.1)
    assert np.nanmean(output[-2000:]) == pytest.approx(level, abs=0.2)
