"""`degraded` and `restored`: a stream that cannot be judged says so, and does not flap."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamdet import AR, AdaptiveAR, Detector, Ladder
from streamdet.preprocessing import Decimator
from streamdet.preprocessing.invalid_values import StuckValueMask, ValidRange
from support.examples import NORMAL_AR, TARGET_HMM, drop_values

WHITE = AR(intercept=np.zeros(3), coefficients=[], variance=np.ones(3))
LOUD = AR(intercept=np.zeros(3), coefficients=[], variance=np.full(3, 25))
DETECTOR = Detector(background=NORMAL_AR, targets={"a": TARGET_HMM}, threshold=30)
CHANNELS = Detector(
    background=WHITE,
    targets={"a": LOUD},
    threshold=30,
    transforms=[ValidRange([[-50, 50]] * 3), StuckValueMask([[-9, 9, 8]] * 3)],
)
NOISE = NORMAL_AR.sample(40_000, seed=0)


def list_changes(detector, x):
    return [(e.event, e.reason, e.channel) for e in detector.detect(x)]


def insert_gap(x, start, end, channels=..., value=np.nan):
    changed = x.copy()
    changed[start:end, channels] = value
    return changed


@pytest.mark.parametrize(("rate", "limit"), [(None, 256), (12_000, 256), (0.1, 60), (1 / 3600, 16)])
def test_a_gap_degrades_a_stream_after_a_limit_that_follows_the_rate(rate, limit):
    detector = DETECTOR.replace(rate=rate)
    assert detector.detect(insert_gap(NOISE[:2000], 500, 499 + limit)) == []
    degraded, restored = detector.detect(insert_gap(NOISE[:2000], 500, 1000), "pump")
    assert (degraded.event, degraded.onset, degraded.index) == ("degraded", 500, 499 + limit)
    assert (degraded.reason, degraded.label, degraded.score) == ("missing", None, None)
    assert degraded.summary == "pump: not monitored, since its samples are missing."
    assert (restored.event, restored.index) == ("restored", 999 + limit // 4)


def test_a_stream_with_no_value_at_all_is_degraded():
    assert list_changes(DETECTOR, np.full(300, np.nan)) == [("degraded", "missing", None)]


@pytest.mark.parametrize(
    ("value", "reasons"),
    [(np.nan, ("missing", "dead_channel")), (85, ("out_of_range",) * 2), (0, ("stuck",) * 2)],
)
def test_the_reason_names_the_cause_and_the_channel(value, reasons):
    x, restored = WHITE.sample(3000, seed=0), ("restored", None, None)
    whole, partial = (insert_gap(x, 500, 1500, channels, value) for channels in (..., 1))
    assert list_changes(CHANNELS, whole) == [("degraded", reasons[0], None), restored]
    assert list_changes(CHANNELS, partial) == [("degraded", reasons[1], 1), restored]


def test_each_further_dead_channel_is_reported_and_an_episode_still_starts():
    x = np.vstack([WHITE.sample(2000, seed=0), LOUD.sample(100, seed=0)])
    x[100:, 2] = x[1000:, 0] = np.nan
    assert list_changes(CHANNELS, x) == [
        ("degraded", "dead_channel", 2),
        ("degraded", "dead_channel", 0),
        ("start", None, None),
    ]


@pytest.mark.parametrize("rate", [None, 1 / 3600])
def test_only_heavy_loss_degrades_a_stream_and_it_does_not_flap(rate):
    detector = DETECTOR.replace(rate=rate)
    assert detector.detect(drop_values(NOISE, 0.3)) == []
    for loss in 0.5, 0.7, 0.75, 0.8:
        assert len(detector.detect(drop_values(NOISE[:9000], loss))) <= 2
    x = np.append(drop_values(NOISE[:2000], 0.85), drop_values(NOISE[:2000], 0.3))
    changes = list_changes(detector, x)
    assert ("degraded", "loss", None) in changes and changes[-1] == ("restored", None, None)


def test_light_loss_degrades_a_stream_whose_model_cannot_marginalise():
    slow = AR(intercept=0, coefficients=[0] * 20, variance=1)
    detector = Detector(background=Ladder({0: slow}), targets={"a": TARGET_HMM}, threshold=30)
    x = drop_values(slow.sample(3000, seed=0), 0.2)
    assert list_changes(detector, x) == [("degraded", "loss", None)]


@pytest.mark.parametrize(("length", "period"), [(20, 1000), (500, 1000), (2000, 2500)])
def test_a_sensor_that_sends_snapshots_is_degraded_only_by_an_unusual_gap(length, period):
    x = np.where(np.arange(len(NOISE)) % period < length, NOISE, np.nan)
    events = DETECTOR.detect(insert_gap(x, 30_000, None))
    assert [event.event for event in events[-2:]] == ["restored", "degraded"]
    assert len(events) <= 5 and events[-2].index < 6000 and events[-1].index > 30_000


def test_outages_that_are_far_apart_are_each_reported():
    x = NOISE.copy()
    for start in 1000, 13_000, 25_000, 37_000:
        x[start : start + 300] = np.nan
    assert [event.event for event in DETECTOR.detect(x)] == ["degraded", "restored"] * 4


def test_indices_count_input_samples_under_decimation():
    detector = Detector(background=NORMAL_AR, transforms=[Decimator(4)], threshold=1e6)
    degraded, restored = detector.detect(insert_gap(NOISE[:6000], 2000, 4000))
    assert degraded.onset == pytest.approx(2000, abs=8)
    assert restored.index == pytest.approx(4000 + 4 * 64, abs=48)


@given(st.integers(0, 2**32))
def test_chunks_change_nothing_and_restored_follows_degraded(seed):
    generator, x = np.random.default_rng(seed), WHITE.sample(4000, seed=0)
    for start in generator.integers(4000, size=5):
        part = x[start : start + generator.integers(900)]
        is_lost = generator.random((len(part), 1)) < generator.choice([0.5, 0.9, 1])
        part[is_lost & (generator.random(3) < 0.7)] = generator.choice([np.nan, 85, 0])
    stream, expected = CHANNELS.stream(), CHANNELS.detect(x)
    chunks = np.split(x, np.sort(generator.integers(4000, size=60)))
    assert [event for chunk in chunks for event in stream.update(chunk)] == expected
    kinds = "".join(e.event[0] for e in expected if e.event in ("degraded", "restored"))
    assert "rr" not in kinds and not kinds.startswith("r")


@pytest.mark.parametrize(
    "options",
    [{"background": NORMAL_AR, "warm_up": 512}, {"background": AdaptiveAR(order=1, samples=512)}],
)
def test_detect_says_when_a_recording_ends_in_the_warm_up(options, caplog):
    detector = Detector(threshold=30, **options)
    detector.detect(NOISE[:700])
    assert "warm-up" not in caplog.text
    detector.detect(NOISE[:500])
    assert "ends inside the warm-up" in caplog.text
