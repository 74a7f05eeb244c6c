"""The built-in features and their control charts."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from streamdet import AR, Detector
from support.factories import build_detector

WHITE_PAIR = AR(intercept=[0, 0], coefficients=[], variance=[1, 1])


@pytest.mark.parametrize(
    ("gain", "offset", "expected"),
    [
        (1, 3, ("level", "up")),
        (1, -3, ("level", "down")),
        (3, 0, ("variance", "up")),
        (0.2, 0, ("variance", "down")),
        (0, 1, ("stuck", None)),
    ],
)
def test_the_chart_with_most_evidence_describes_the_change(gain, offset, expected):
    detector, x = Detector(background=WHITE_PAIR, threshold=20), WHITE_PAIR.sample(500, seed=1)
    x[:, 1] = gain * x[:, 1] + offset
    totals = sum(step.evidence.sum(1) for step in detector.stream().iterate_steps(x))
    pairs = zip(totals, detector.decision_rule.tests, strict=True)
    _, test = max((pair for pair in pairs if pair[1].channel == 1), key=lambda pair: pair[0])
    assert (test.feature, test.direction) == expected


def test_shape_distances_match_a_brute_force_search():
    detector = build_detector("ladder", "typicality")
    (feature,), x = detector.features, np.random.default_rng(1).normal(size=(128, 1))
    distances = detector.decision_rule.extractor.extract_values([x])[-3:]
    for length, block_size in enumerate((1, 2, 4)):
        points = x[: -16 * block_size - 1 : -1].reshape(16, block_size).mean(1)
        shape = (points - points.mean()) / np.hypot(points.std(), feature.floors[length])
        expected = cdist([shape], feature.references[length], "sqeuclidean").min()
        assert distances[length, -1] == pytest.approx(expected, abs=1e-4)
    assert np.isnan(distances[:, :63]).all()
