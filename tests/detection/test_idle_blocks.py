"""Between episodes the tracker takes long chunks in blocks, and single samples one at a time."""

import numpy as np
import pytest

from streamdet import AR, Detector
from streamdet.io.batch import Batch


def make_ar(coefficient, variance):
    return AR(intercept=0, coefficients=[coefficient], variance=variance)


@pytest.mark.parametrize("targets", [{}, {"a": make_ar(0.8, 1), "b": make_ar(0, 9)}])
def test_blocks_and_single_samples_give_identical_state(targets):
    detector = Detector(background=make_ar(0, 1), targets=targets, threshold=15)
    samples = np.random.default_rng(0).normal(size=(1500, 1))
    samples[700:800] *= 3
    samples[[127, 128, 400]], samples[300] = np.nan, 50
    whole, single = detector.create_tables(1), detector.create_tables(1)
    result = detector.step(whole, Batch.from_samples(samples))
    steps = [
        detector.step(single, Batch.from_samples(x[None])._replace(start_indices=np.array([t])))
        for t, x in enumerate(samples)
    ]
    assert len(detector.decision_rule.tests) > 1 and len(result.crossings) >= 2
    np.testing.assert_array_equal(result.trace, np.concatenate([x.trace for x in steps]))
    np.testing.assert_array_equal(result.evidence, np.hstack([x.evidence for x in steps]))
    np.testing.assert_array_equal(np.hstack(whole), np.hstack(single))
