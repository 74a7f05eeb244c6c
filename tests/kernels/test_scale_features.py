"""The scale monitor's features and searches, against NumPy and SciPy."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial.distance import cdist

from streamdet.detection.scales import ScaleDesign
from streamdet.kernels.scales import fitting, limits
from streamdet.kernels.scales.references import ACTIVE

TESTS = ScaleDesign(level_count=4, shape_level_count=3, spectrum_count=2, interval=1e6).list_tests()
SAMPLES = 100 + np.cumsum(np.random.default_rng(0).standard_t(3, 5000))


def average_blocks(values, size):
    return values[: len(values) // size * size].reshape(-1, size, *values.shape[1:]).mean(1)


def compute_reference(test):
    """A test's values, and its shapes if it has any."""
    feature, size = test["feature"], 4 ** int(test["level"])
    if feature == limits.SAMPLE:
        return SAMPLES, None
    if feature == limits.BAND:
        steps = np.diff(SAMPLES)
        frames = steps[: len(steps) // 16 * 16].reshape(-1, 16) * np.hanning(33)[1::2]
        roots = np.sqrt(np.abs(np.fft.rfft(frames, 32)[:, 1::2]))
        bands = average_blocks(roots, 16 * size)
        return bands[:, int(test["output"])] / bands.mean(1), None
    if feature in (limits.LEVEL, limits.VARIANCE):
        roughness = np.sqrt(np.abs(np.diff(SAMPLES, prepend=SAMPLES[0])))
        means = average_blocks(SAMPLES if feature == limits.LEVEL else roughness, size)
        return sliding_window_view(means, 4).mean(1), None
    windows = sliding_window_view(average_blocks(SAMPLES, size), 9)
    points = np.diff(windows)
    if feature == limits.SHAPE:
        points = windows[:, 1:] - windows[:, 1:].mean(1, keepdims=True)
        points /= np.sqrt(points.std(1, keepdims=True))
    return np.sqrt(np.mean(points**2, 1)), points


def test_features_equal_their_definitions():
    for test in TESTS:
        expected, expected_points = compute_reference(test)
        values, points = np.empty(len(SAMPLES)), np.empty((len(SAMPLES), 8))
        memory = np.zeros(fitting.get_memory_size(int(test["level"])))
        count = fitting.extract_values(SAMPLES, np.array(test.item()), memory, values, points)
        np.testing.assert_allclose(values[:count], expected, rtol=1e-9, err_msg=str(test))
        if expected_points is not None:
            np.testing.assert_allclose(points[:count], expected_points, atol=1e-9)


@pytest.mark.parametrize("unit", [1e-20, 1, 1e20])
def test_the_largest_nearest_distance_equals_brute_force(unit):
    references, points = unit * np.random.default_rng(1).normal(size=(2, 48, 8))
    packed = np.full((3, 9, 16), ACTIVE, np.float32)
    packed[:, :8] = references.reshape(3, 16, 8).mT
    packed[2, 8, 5:] = 0  # empty slots
    expected = cdist(points, references[:37]).min(1).max() / 8**0.5
    found = fitting.find_largest_distance(packed.ravel(), points, 1e-3 * unit)
    assert found == pytest.approx(expected, rel=1e-5)
