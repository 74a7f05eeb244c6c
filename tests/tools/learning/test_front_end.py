"""`learn(decimate=)` and `learn(envelope=)`. Every length and index is in input samples."""

import json
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import butter, sosfilt

import streamdet
from streamdet import StreamdetError
from streamdet.io.batch import Batch
from streamdet.preprocessing import Decimator, EnvelopeDemodulator
from streamdet.preprocessing.pipeline import Pipeline
from streamdet.testing import check_rule
from streamdet_tools import calibrate, learn
from streamdet_tools.calibration.delays import double_gain
from support.factories import find_starts
from support.tampering import HEADER, encode_npy, mutate_members, read_members, write_members

pytestmark = pytest.mark.slow

FACTOR, RATE = 8, 1000
FRONT_ENDS = {"decimate": {"decimate": FACTOR}, "envelope": {"envelope": (200, 325)}}
FAULT_BANDS = {"decimate": (10, 40), "envelope": (240, 290)}
ONSET, END = 8000, 12_000
for_each_front_end = pytest.mark.parametrize("front_end", FRONT_ENDS)


def draw_noise(length, seed):
    return np.random.default_rng(seed).standard_normal(length)


def draw_fault(front_end, length, seed):
    sections = butter(2, FAULT_BANDS[front_end], "bandpass", fs=RATE, output="sos")
    return draw_noise(length, seed) + 8 * sosfilt(sections, draw_noise(length, seed + 1000))


def draw_episode(front_end):
    parts = draw_noise(ONSET, 2), draw_fault(front_end, END - ONSET, 3), draw_noise(10_000, 4)
    return np.concatenate(parts)


@cache
def learn_detector(front_end, kind="cusum", scale=1.0, offset=0.0, **options):
    options |= FRONT_ENDS[front_end] | {"rate": RATE, "kind": "ar"}
    if kind == "self-starting":
        return learn(warm_up="6s", **options)
    normal, fault = (
        scale * x + offset for x in (draw_noise(40_000, 0), draw_fault(front_end, 16_000, 1))
    )
    if kind == "typicality":
        return learn(normal, **options)
    return learn(normal, {"fault": fault}, rule=kind, faint=False, **options)


@for_each_front_end
@pytest.mark.parametrize("kind", ["cusum", "typicality", "self-starting"])
def test_indices_and_onsets_are_in_input_samples(front_end, kind):
    detector, x = learn_detector(front_end, kind), draw_episode(front_end)
    start, end = detector.detect(x)
    assert ONSET < start.index < ONSET + 600 and END < end.index < END + 6000
    assert abs(start.onset - ONSET) < 120 and abs(end.onset - END) < 160
    assert detector.detect(x[: start.index]) == [] and detector.detect(x[: start.index + 1])


@pytest.mark.parametrize(("front_end", "kind"), [("decimate", "cusum"), ("envelope", "typicality")])
def test_the_rule_contract_holds(front_end, kind):
    check_rule(learn_detector(front_end, kind), draw_episode(front_end)[ONSET - 300 : ONSET + 601])


def test_the_rule_contract_holds_for_a_self_starting_detector():
    x = np.append(draw_noise(1400, 0), 10 * draw_noise(201, 1))
    check_rule(learn(warm_up=600, decimate=2), x)


def test_the_trace_starts_below_a_negative_threshold():
    detector = learn_detector("decimate", "window", window=400, threshold=-5)
    check_rule(detector, draw_episode("decimate")[ONSET - 500 : ONSET + 400])


@for_each_front_end
@pytest.mark.parametrize("start_index", [3, 2**40 + 5])
def test_a_stream_may_begin_at_any_index(front_end, start_index):
    detector, x = learn_detector(front_end), draw_episode(front_end)
    batch = Batch.from_samples(x[:, None], np.array([start_index]))
    result = detector.step(detector.create_tables(1), batch)
    events = [detector.create_event(crossing, "") for crossing in result.crossings]
    padding = np.full(start_index % FACTOR, np.nan)
    shift, expected = start_index - len(padding), detector.detect(np.append(padding, x))
    assert [(e.index - shift, e.onset - shift) for e in events] == [
        (e.index, e.onset) for e in expected
    ]
    assert len(events) == 2


@for_each_front_end
@pytest.mark.parametrize("length", [1, 3 * FACTOR + 1, 20_001])
def test_a_gap_neither_starts_nor_ends_an_episode(front_end, length):
    x = np.insert(draw_episode(front_end), [4000] * length + [10_000] * length, np.nan)
    start, end = (event for event in learn_detector(front_end).detect(x) if event.label)
    assert 0 < start.index - ONSET - length < 600 and abs(end.onset - END - 2 * length) < 120


@for_each_front_end
def test_a_target_is_found_through_the_filter_under_loss(front_end):
    x = draw_episode(front_end).copy()
    x[::90] = np.nan
    start = next(event for event in learn_detector(front_end).detect(x) if event.event == "start")
    assert ONSET <= start.index < ONSET + 600


@for_each_front_end
def test_an_outlier_of_any_size_starts_no_target(front_end):
    x, generator = draw_noise(200_000, 5), np.random.default_rng(0)
    for index in range(1000, len(x), 1001):
        x[index : index + generator.integers(1, 4)] += 10 ** generator.uniform(0, 9)
    assert learn_detector(front_end).detect(x) == []


@for_each_front_end
@pytest.mark.parametrize(("scale", "offset"), [(1e-9, 0), (1e3, 8e9)])
def test_units_and_offset_change_no_detection(front_end, scale, offset):
    x = draw_episode(front_end)
    events = learn_detector(front_end, "cusum", scale, offset).detect(scale * x + offset)
    expected = learn_detector(front_end).detect(x)
    assert [(e.index, e.onset) for e in events] == [(e.index, e.onset) for e in expected] != []


@for_each_front_end
def test_labels_are_in_input_samples(front_end):
    x = draw_noise(50_000, 0)
    x[10_000:20_000] = draw_fault(front_end, 10_000, 1)
    options = FRONT_ENDS[front_end] | {"rate": RATE, "kind": "ar", "faint": False}
    detector = learn(x, labels=[(10_000, 20_000, "fault")], **options)
    expected = learn_detector(front_end)
    assert detector.background.variance == pytest.approx(expected.background.variance, rel=0.1)
    assert detector.record["targets"]["fault"] == [pytest.approx(10_000, abs=33 * FACTOR)]
    assert detector.record["normal"][0]["held_out_from"] == pytest.approx(40_500, abs=200)
    assert [index // 1000 for index in find_starts(detector, draw_episode(front_end))] == [8]
    recalibrated = calibrate(detector, x, labels=[(10_000, 20_000, "fault")])
    assert recalibrated.threshold < 1.5 * detector.threshold


@pytest.mark.parametrize(("hold_off", "expected"), [(800, 800), (801, 808)])
def test_hold_off_is_rounded_up_to_whole_output_samples(hold_off, expected):
    events = learn_detector("decimate").replace(hold_off=hold_off).detect(draw_episode("decimate"))
    assert {b.index - a.index for a, b in zip(events[::2], events[1::2], strict=True)} == {expected}


def test_the_window_is_in_input_samples():
    detector, x = learn_detector("decimate", "window", window="400ms"), draw_noise(4000, 6)
    decimated = detector.pipeline.apply(x[:, None])
    ratios = detector.targets["fault"].score(decimated) - detector.background.score(decimated)
    weight = detector.calibration.test_weights[0]
    assert detector.window == 400
    assert detector.trace(x)[-1] == pytest.approx(weight * ratios[-400 // FACTOR :].sum())


@pytest.mark.parametrize("kind", ["typicality", "self-starting"])
def test_the_warm_up_is_in_input_samples(kind):
    options = {"warm_up": "6s"} if kind == "typicality" else {}
    trace = learn_detector("decimate", kind, **options).trace(draw_episode("decimate"))
    assert 5500 < np.argmax(trace > 0) < 7000


@for_each_front_end
def test_the_false_alarm_interval_is_in_input_samples(front_end):
    detector = learn_detector(front_end, "typicality", false_alarm_every="80s")
    decimated = detector.pipeline.get_front_end().apply(draw_noise(40_000, 0)[:, None])
    expected = learn(decimated, false_alarm_every=80_000 / FACTOR, kind="ar")
    assert detector.threshold == expected.threshold
    assert detector.record["false_alarm_every"] == 80_000
    assert detector.record["held_out_samples"] == pytest.approx(40_000, abs=400)
    assert len(find_starts(detector, draw_noise(800_000, 7))) <= 10


@for_each_front_end
def test_the_recorded_delay_matches_the_measured_one(front_end):
    detector = learn_detector(front_end)
    trials = (np.append(draw_noise(2000, k), draw_fault(front_end, 2000, 50 + k)) for k in range(9))
    delay = np.median([find_starts(detector, x)[0] - 2000 for x in trials])
    assert 0.6 < delay / detector.record["delays"][0]["delay"] < 1.6


@for_each_front_end
def test_calibrate_keeps_the_front_end_and_the_models(front_end):
    detector, unseen = learn_detector(front_end, "typicality"), 1.5 * draw_noise(100_000, 8)
    recalibrated = calibrate(detector, 1.5 * draw_noise(40_000, 9))
    assert find_starts(detector, unseen) and not find_starts(recalibrated, unseen)
    assert recalibrated.background is detector.background and recalibrated.decimation == FACTOR
    assert find_starts(recalibrated, 1.5 * draw_episode(front_end))[0] // 1000 == 8


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"decimate": value}, "integer from 2 to 1024") for value in (0, -2, 2.5, "4", 5000)),
        *(({"envelope": value}, r"\(low, high\)") for value in (100, "ab", (1, 2, 3), {})),
        *(({"envelope": band}, "half the") for band in ((0, 9), (90, 9), (9, 600), (np.nan, 9))),
        ({"envelope": (100, 200), "rate": None}, "needs the sample rate"),
        ({"envelope": (100, 110), "decimate": 20}, "total decimation"),
        ({"decimate": 8, "warm_up": 500}, "at least 1024"),
        ({"decimate": 8, "normal": None, "warm_up": 500}, "2048 samples"),
        ({"decimate": 8, "false_alarm_every": 10}, "16 samples or more"),
        ({"decimate": 1000}, "decimation by 1000.*12,000"),
        ({"decimate": 8, "targets": {"a": draw_noise(50, 0)}}, "decimation by 8"),
        ({"decimate": 8, "targets": {"a": draw_noise(900, 0)}, "snr_db": 0}, "SNR"),
        ({"transforms": "decimation"}, "list of at most"),
        ({"transforms": None}, "list of at most"),
        ({"features": "residual-mean"}, "list of names"),
        ({"features": ["absent"]}, "list of names"),
        ({"features": ["shape-distance"]}, "cannot be learned"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_options_raise_an_error_that_names_the_cause(options, cause):
    with pytest.raises(StreamdetError, match=cause):
        learn(**{"normal": draw_noise(8000, 0), "rate": RATE, "kind": "ar"} | options)


@pytest.mark.parametrize(
    ("front_end", "name", "value", "cause"),
    [
        ("decimate", "factor", 2**40, "from 2 to 1024"),
        ("decimate", "factor", 4, "taps"),
        ("decimate", "channels", 10**9, "channels"),
        ("decimate", "taps", np.full((1, 96), np.nan), "taps"),
        ("envelope", "taps", np.zeros((1, 96)), "taps"),
        ("envelope", "high", 0.2 + 1e-12, "wide"),
    ],
)
def test_invalid_transform_arrays_are_refused(tmp_path, front_end, name, value, cause):
    learn_detector(front_end).save(path := tmp_path / "detector")
    write_members(path, read_members(path) | {f"4/{name}.npy": encode_npy(value)})
    with pytest.raises(StreamdetError, match=cause):
        streamdet.load(path)


@for_each_front_end
def test_a_tampered_transform_is_refused_or_usable(tmp_path, front_end):
    learn_detector(front_end).save(path := tmp_path / "detector")
    members, x = read_members(path), draw_episode(front_end)[7000:9000]
    assert json.loads(members[HEADER])["parts"][3]["kind"] == "transform"
    stage_members = {k: v for k, v in members.items() if k[0] not in "012"}

    @given(st.data())
    def check(data):
        write_members(path, members | mutate_members(data.draw, stage_members))
        try:
            detector = streamdet.load(path)
        except StreamdetError:
            return
        assert np.isfinite(detector.trace(np.tile(x[:, None], detector.channels))).all()

    check()


@pytest.mark.parametrize("transform", [Decimator(4), EnvelopeDemodulator(0.2, 0.3)])
def test_the_simulated_doubling_is_that_of_the_input(transform):
    front_end, x = Pipeline([transform], 1), np.random.default_rng(0).normal(size=(200_000, 1))
    normal, expected = (front_end.apply(50 + gain * x)[20:] for gain in (1, 2))
    doubled = double_gain(front_end, normal)
    np.testing.assert_allclose(doubled, expected[: len(doubled)], atol=0.01)
