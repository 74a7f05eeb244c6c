"""Starts, ends and labels against the slow implementations of the manual."""

from collections import Counter

import numpy as np
import pytest

from streamdet import AR, Detector
from streamdet.detection.settings import Calibration
from support import reference_episodes as reference
from support.examples import NORMAL_AR

ORDER = 2


def build_resonator(angle, variance=9):
    return AR(intercept=0, coefficients=[1.8 * np.cos(angle), -0.81], variance=variance)


def build_detector(targets, **settings):
    """With no outlier rejection, which the reference does not model."""
    calibration = Calibration(outlier_thresholds=[-1e40] * (len(targets) + 1))
    return Detector(background=NORMAL_AR, targets=targets, calibration=calibration, **settings)


def compute_ratios(target, x):
    return reference.mask_missing(target.score(x) - NORMAL_AR.score(x), x, ORDER)


@pytest.mark.parametrize("option", ["threshold", "window", "hold_off"])
@pytest.mark.parametrize("seed", range(8))
def test_starts_and_ends_match_the_reference(option, seed):
    generator = np.random.default_rng(seed)
    target = build_resonator(generator.uniform(1.8, 2.9))
    lengths = [*generator.integers(30, 300, 7), 200, 400]
    x = np.concatenate(
        [(NORMAL_AR, target)[k % 2].sample(n, seed=[seed, k]) for k, n in enumerate(lengths)]
    )
    settings = {option: int(generator.integers(20, 90)), "threshold": generator.uniform(2, 40)}
    ratios = compute_ratios(target, x)
    detector = build_detector(
        {"a": target}, rule="window" if option == "window" else None, **settings
    )
    expected = reference.find_episodes(ratios, ORDER, **settings)
    assert [(e.event, e.index, e.onset) for e in detector.detect(x)] == expected
    assert len(expected) >= 2
    assert detector.end_threshold == reference.get_end_threshold(detector.threshold)


@pytest.mark.parametrize("seed", range(8))
def test_only_the_missing_samples_give_no_evidence(seed):
    generator, target = np.random.default_rng(seed), build_resonator(2.6)
    parts = [(NORMAL_AR, target)[k % 2].sample(400, seed=[seed, k]) for k in range(5)]
    x = np.concatenate(parts)
    x[generator.integers(len(x), size=60)] = np.nan
    expected = reference.find_episodes(compute_ratios(target, x), ORDER, 20)
    events = build_detector({"a": target}, threshold=20).detect(x)
    assert [(e.event, e.index) for e in events] == [event[:2] for event in expected]
    assert len(events) == 4


@pytest.mark.parametrize("seed", range(6))
def test_the_evidence_for_an_end_falls_to_twice_the_threshold_over_2000_samples(seed):
    target = AR(intercept=0, coefficients=[0.9, -0.4], variance=1.25 + 0.1 * seed)
    x = np.append(target.sample(4000, seed=seed), NORMAL_AR.sample(7000, seed=100 + seed))
    start, end = build_detector({"a": target}, threshold=20).detect(x)
    ratios = compute_ratios(target, x)
    earliest, _ = reference.find_end(ratios, start.index, lambda _: 40)
    latest, onset = reference.find_end(ratios, start.index, lambda n: 200 if n < 2000 else 40)
    assert earliest <= end.index <= latest and end.onset == onset


def test_labels_match_the_reference():
    targets = {"low": build_resonator(0.3), "middle": build_resonator(1.5)}
    targets["high"] = build_resonator(2.6)
    detector, labels = build_detector(targets, threshold=20), Counter()
    for seed in range(40):
        generator = np.random.default_rng(seed)
        angle = generator.choice([0.3, 1.5, 2.6]) + generator.uniform(-0.3, 0.3) * (seed % 2)
        fault = build_resonator(angle).sample(1200, seed=seed)
        x = np.concatenate([NORMAL_AR.sample(300, seed=1), fault, NORMAL_AR.sample(600, seed=2)])
        start, label, *_, end = detector.detect(x)
        scores = {name: model.score(x) for name, model in targets.items()}
        assert label.event == "label" and 256 <= label.index - start.index <= 512
        interval = label.index - 255, label.index + 1
        best, lead, advantage = reference.classify_interval(x, scores, *interval, ORDER)
        if abs(advantage - 0.1) < 0.02:  # the manual leaves the small-sample correction open
            continue
        assert label.label == ("unknown" if advantage > 0.1 else best) and lead > 20
        overall, *_ = reference.classify_interval(x, scores, start.index, end.onset, ORDER)
        assert end.label == ("unknown" if advantage > 0.1 else overall)
        labels[label.label] += 1
    assert len(labels) == 4 and min(labels.values()) >= 3
