import numpy as np
import pytest
from scipy.signal import lfilter

from streamdet import StreamdetError
from streamdet_tools import learn
from streamdet_tools.calibration.goals import ThresholdGoal
from support.examples import NORMAL_AR, TARGET_HMM, summarise_events
from support.factories import find_starts

NORMAL, FAULT = NORMAL_AR.sample(8000, seed=10), TARGET_HMM.sample(4000, seed=11)
SMALL_MODEL = {"states": 2, "order": 2}


@pytest.mark.parametrize("rule", [{}, {"rule": "window", "window": 100}])
def test_a_learned_detector_finds_its_target(rule, episode):
    start, end = learn(NORMAL, {"rough": FAULT}, **rule, **SMALL_MODEL).detect(episode)
    assert 1000 <= start.index < 1100 and 2000 <= end.index < 2600


def test_the_threshold_comes_from_data_that_training_did_not_see():
    noisier = NORMAL.copy()
    noisier[6000:] *= 1.35
    plain, cautious = (
        learn(x, {"rough": FAULT}, follow_drift=False, **SMALL_MODEL) for x in (NORMAL, noisier)
    )
    np.testing.assert_array_equal(plain.background.coefficients, cautious.background.coefficients)
    assert cautious.threshold > plain.threshold + 5


@pytest.mark.parametrize("freedom", [3, 1000])
@pytest.mark.parametrize("rule", [{}, {"rule": "window", "window": 50}])
def test_false_alarms_stay_below_the_requested_rate(freedom, rule):
    def draw_noise(count, seed, gain=1.0):
        return lfilter([gain], [1, -0.7], np.random.default_rng(seed).standard_t(freedom, count))

    start_counts = []
    for seed in range(5):
        target = {"louder": draw_noise(4000, 100 + seed, 2.0)}
        detector = learn(
            draw_noise(8000, seed), target, false_alarm_every=20_000, kind="ar", **rule
        )
        start_counts.append(len(find_starts(detector, draw_noise(200_000, 200 + seed))))
    assert np.median(start_counts) <= 10 and max(start_counts) <= 50


@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e9, 8e9)])
def test_units_change_no_detection(scale, offset, episode):
    plain = learn(NORMAL, {"r": FAULT}, **SMALL_MODEL).detect(episode)
    detector = learn(NORMAL * scale + offset, {"r": FAULT * scale + offset}, **SMALL_MODEL)
    assert [e[:4] for e in summarise_events(detector.detect(episode * scale + offset))] == [
        e[:4] for e in summarise_events(plain)
    ]


@pytest.mark.parametrize(
    ("interval", "rate", "samples"),
    [
        (None, None, 1e9),
        (None, 2, 60 * 86_400),
        ("8h", 10, 288_000),
        ("1_000", None, 1000),
        (1e6, 5, 1e6),
    ],
)
def test_false_alarm_intervals_are_parsed(interval, rate, samples):
    assert ThresholdGoal.from_options(interval, None, None, None, rate).interval == samples


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"false_alarm_every": "8h"}, "sample rate"),
        ({"false_alarm_every": "1M", "rate": 1}, "neither"),
        ({"false_alarm_every": -1}, "neither"),
        ({"targets": {}, "rule": "cusum"}, "target"),
        ({"targets": {"flat": np.ones(900)}}, "flat: .*constant"),
        ({"targets": {"wide": np.ones((900, 2))}}, "wide.* channel"),
        ({"normal": NORMAL[:100]}, "too short"),
        ({"normal": np.concatenate([NORMAL, FAULT[:2600]])}, "unlike its start"),
    ],
)
def test_unusable_input_raises_an_error_that_names_the_cause(change, cause):
    with pytest.raises(StreamdetError, match=cause):
        learn(**{"normal": NORMAL, "targets": {"rough": FAULT}} | SMALL_MODEL | change)
