import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamdet import AR, Detector, StreamdetError
from streamdet.detection.settings import Calibration
from streamdet.testing.scenarios import split_chunks
from support import reference
from support.examples import NORMAL_AR, TARGET_HMM, summarise_events

LOUD = AR(intercept=0, coefficients=[], variance=400)
RULES = {"cusum": {}, "window": {"rule": "window", "window": 50}}
for_each_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)


def build_detector(rule=None, **targets):
    return Detector(
        background=NORMAL_AR, targets=targets or {"rough": TARGET_HMM}, threshold=20, **rule or {}
    )


@for_each_rule
def test_an_episode_has_one_start_and_one_end(rule, episode):
    detector = build_detector(rule)
    start, end = detector.detect(episode)
    assert (start.event, start.label, end.event, end.label) == ("start", "rough", "end", "rough")
    assert 1000 <= start.index < 1050 and abs(start.onset - 1000) < 10
    assert 2000 <= end.index < 2500 and abs(end.onset - 2000) < 15
    assert start.score > start.threshold == 20 and end.score > end.threshold > 20
    assert start.id != end.id
    assert np.argmax(detector.trace(episode) > 20) == start.index


@for_each_rule
@pytest.mark.parametrize("size", [1, 7, 1000])
def test_chunks_give_the_same_events(rule, size, episode):
    x = np.concatenate([episode, np.full(1500, np.nan), episode[500:]])
    x[[300, 1500]], x[[600, 1700]] = 1e5, np.nan
    detector = build_detector(rule, rough=TARGET_HMM, loud=LOUD)
    stream = detector.stream()
    events = [event for chunk in split_chunks(x, size) for event in stream.update(chunk)]
    assert events == detector.detect(x) and len(events) >= 4


def test_the_cusum_trace_is_pages_test_on_clipped_ratios():
    near = AR(intercept=0, coefficients=[0.8, -0.4], variance=1.2)
    x = np.concatenate([NORMAL_AR.sample(500, seed=0), near.sample(500, seed=1)])
    calibration = Calibration(outlier_thresholds=[-99, -99])
    detector = Detector(
        background=NORMAL_AR, targets={"n": near}, threshold=1e6, calibration=calibration
    )
    increments = np.clip(near.score(x) - NORMAL_AR.score(x), -3, 3)
    increments[:2] = 0  # these depend on lags from before the stream
    np.testing.assert_allclose(detector.trace(x), reference.compute_cusum(increments), atol=1e-9)


@given(st.integers(1, 400))
def test_the_window_trace_is_the_moving_sum_even_after_a_huge_outlier(window):
    x = NORMAL_AR.sample(1000, seed=0)
    x[200] = 1e12
    trace = build_detector({"rule": "window", "window": window}).trace(x)
    np.testing.assert_allclose(
        trace,
        reference.compute_window_sums(TARGET_HMM.score(x) - NORMAL_AR.score(x), window),
        atol=1e-9,
    )


def test_a_negative_window_threshold_waits_for_a_full_window(episode):
    detector = Detector(
        background=NORMAL_AR, targets={"r": TARGET_HMM}, rule="window", window=99, threshold=-5
    )
    assert [event.index // 1000 for event in detector.detect(episode)] == [1, 2]


@for_each_rule
def test_a_recording_that_ends_inside_an_episode_reports_its_start(rule, episode):
    assert [event.event for event in build_detector(rule).detect(episode[:1100])] == ["start"]


@for_each_rule
def test_the_delay_of_the_end_does_not_grow_with_the_episode(rule):
    delays = []
    for length in 500, 20_000:
        x = np.concatenate([TARGET_HMM.sample(length, seed=0), NORMAL_AR.sample(2000, seed=1)])
        _, end = build_detector(rule).detect(x)
        delays.append(end.index - length)
    assert abs(delays[0] - delays[1]) < 20


@pytest.mark.parametrize("order", [2, 30])
def test_outliers_start_no_episode(order):
    generator = np.random.default_rng(0)
    background = AR(intercept=0, coefficients=np.full(order, -0.9), variance=1)
    x = background.sample(100_000, seed=0)
    for index in range(200, len(x), 200):
        width = generator.integers(1, 4)
        x[index : index + width] += 10 ** generator.uniform(0, 9) * generator.choice([-1, 1], width)
    assert Detector(background=background, targets={"l": LOUD}, threshold=20).detect(x) == []


@for_each_rule
@pytest.mark.parametrize("length", [1, 5, 500, 5000])
def test_a_gap_neither_starts_nor_ends_an_episode(rule, length):
    slow = AR(intercept=0, coefficients=[1.9, -0.91], variance=1e-2)
    x = np.concatenate([slow.sample(7000, seed=0), LOUD.sample(7000, seed=1)])
    x[1000 : 1000 + length] = x[8000 : 8000 + length] = np.nan
    events = Detector(background=slow, targets={"l": LOUD}, threshold=20, **rule).detect(x)
    events = [event for event in events if event.event not in ("degraded", "restored")]
    assert [(event.event, event.index // 100) for event in events] == [("start", 70)]


@pytest.mark.parametrize("gap_length", [None, 1, 40])
def test_an_outlier_after_a_gap_or_the_first_sample_starts_no_episode(gap_length):
    background = AR(intercept=0, coefficients=np.full(30, -0.9), variance=1)
    detector = Detector(background=background, targets={"l": LOUD}, threshold=20)
    for distance, x in enumerate(background.sample(70 * 400, seed=0).reshape(70, 400)):
        x[200 - (gap_length or 0) : 200] = np.nan
        x[200 + distance] += 300
        assert detector.detect(x if gap_length else x[200:]) == []


@for_each_rule
def test_a_gap_in_one_channel_starts_no_target(rule):
    coupled = {"intercept": [0, 0], "coefficients": [[0, 0], [5, 0]]}
    tight, loose = AR(**coupled, variance=[1, 1]), AR(**coupled, variance=[9, 9])
    x = tight.sample(2000, seed=0)
    x[500:1500, 0] = np.nan
    events = Detector(background=tight, targets={"l": loose}, threshold=20, **rule).detect(x)
    assert [event.event for event in events] == ["degraded", "restored"]


def test_several_targets_give_one_episode_with_the_correct_label(episode):
    detector = build_detector(
        loud=LOUD, wide=AR(intercept=0, coefficients=[], variance=9), rough=TARGET_HMM
    )
    events = detector.detect(episode)
    assert [event.event for event in events] == ["start", "label", "end"]
    assert events[1].label == events[2].label == "rough"
    events = detector.detect(
        np.concatenate([episode[:1500], LOUD.sample(900, seed=0), episode[2000:]])
    )
    assert [event.event for event in events] == ["start", "label", "label", "end"]


def test_ids_repeat_for_a_replay_and_for_nothing_else(detector, episode):
    first, again = detector.detect(episode), detector.detect(episode)
    other = episode.copy()
    other[900] += 0.5
    changed = detector.detect(other)
    assert first == again and summarise_events(changed)[0][2] == first[0].index
    assert len({event.id for event in first + changed + detector.stream("b").update(episode)}) == 6


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"targets": {}, "rule": "cusum"}, "target"),
        ({"targets": {"a": "model"}}, "models"),
        ({"targets": {"a": AR(intercept=[0, 0], coefficients=[], variance=[1, 1])}}, "channels"),
        ({"rule": "other"}, "unknown rule"),
        ({"rule": "window"}, "window"),
        ({"features": ["residual-mean"]}, "instances of Feature"),
        ({"window": 5}, "window"),
        ({"threshold": 0}, "positive"),
        ({"threshold": np.nan}, "finite"),
        ({"end_threshold": 1}, "end_threshold"),
    ],
)
def test_invalid_settings_raise_an_error_that_names_the_cause(change, cause):
    with pytest.raises(StreamdetError, match=cause):
        Detector(**{"background": NORMAL_AR, "targets": {"r": TARGET_HMM}, "threshold": 9} | change)
