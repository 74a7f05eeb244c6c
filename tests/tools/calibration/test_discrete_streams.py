"""0/1 data, counts and coarsely quantised sensors keep their false-alarm rate."""

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import poisson

from streamdet_tools import learn
from support.factories import find_starts


def draw_binary(generator, probability, count):
    return 1.0 * (generator.random(count) < probability)


def draw_counts(generator, mean, count):
    return 1.0 * generator.poisson(mean, count)


def draw_quantised(generator, deviation, count):
    noise = generator.normal(0, deviation * 0.19**0.5, count)
    return np.round(0.2 + lfilter([1], [1, -0.9], noise))


CASES = [
    (draw_binary, 0.2, 0.6),
    (draw_binary, 0.5, 0.9),
    (draw_binary, 0.01, 0.15),
    (draw_counts, 0.1, 0.6),
    (draw_counts, 1, 0),
    (draw_counts, 5, 10),
    (draw_counts, 100, 130),
    (draw_quantised, 0.4, 2),
    (draw_quantised, 3, 9),
]


@pytest.mark.parametrize(("draw", "normal", "changed"), CASES)
def test_only_the_change_starts_an_episode(draw, normal, changed):
    generator = np.random.default_rng(0)
    detector = learn(draw(generator, normal, 4000), multiscale=False)
    x = np.append(draw(generator, normal, 100_000), draw(generator, changed, 1000))
    assert 100_000 <= find_starts(detector, x)[0] < 100_400


@pytest.mark.slow
@pytest.mark.parametrize("has_target", [False, True])
@pytest.mark.parametrize(("draw", "normal", "changed"), CASES[:4] + CASES[5:])
def test_false_alarms_are_no_more_frequent_than_requested(draw, normal, changed, has_target):
    start_count = 0
    for seed in range(2):
        generator = np.random.default_rng(seed)
        targets = {"changed": draw(generator, changed, 2000)} if has_target else None
        recording = draw(generator, normal, 4000)
        detector = learn(recording, targets, false_alarm_every=50_000, multiscale=False)
        start_count += len(find_starts(detector, draw(generator, normal, 250_000)))
    assert start_count <= poisson.ppf(0.95, 10)
