import numpy as np
import pytest

import streamdet
from streamdet.testing import check_rule
from streamdet_tools import learn

FEATURES = ["residual-correlation"]


def draw_noise(length, seed, correlation=0.0):
    """Unit variance, whatever the correlation."""
    model = streamdet.AR(intercept=0, coefficients=[correlation], variance=1 - correlation**2)
    return model.sample(length, seed=seed)


@pytest.fixture(scope="module")
def detectors():
    """With the feature, and without."""
    return [learn(draw_noise(20_000, 0), features=names, kind="ar") for names in (FEATURES, [])]


@pytest.mark.parametrize("correlation", [0.4, -0.4])
def test_a_change_of_correlation_is_found_sooner_than_by_default(detectors, correlation):
    x = np.append(draw_noise(50_000, 1), draw_noise(1000, 2, correlation))
    (start,), default_events = (detector.detect(x) for detector in detectors)
    assert 49_900 < start.onset < start.index and 50_000 < start.index < 51_000
    assert default_events == []


def test_a_self_starting_detector_names_the_channel():
    x = draw_noise(16_000, 3).reshape(-1, 2)
    x[6000:, 1] = draw_noise(2000, 4, -0.5)
    (start,) = learn(warm_up=4000, channels=2, features=FEATURES).detect(x)
    assert 6000 < start.index < 7000 and start.channel == 1


def test_the_feature_meets_the_contract(detectors):
    check_rule(detectors[0], np.append(draw_noise(300, 1), draw_noise(600, 2, -0.6)))
