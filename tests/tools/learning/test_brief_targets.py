"""`learn` on brief events, judged by the events in other recordings."""

import functools

import numpy as np
import pytest

import streamdet
from streamdet import AR, StreamdetError
from streamdet.plugin import Message, Watcher
from streamdet_tools import calibrate, describe, learn, report
from support.brief_events import (
    LENGTH,
    draw_burst,
    draw_click,
    draw_knock,
    draw_low_knock,
    draw_noise,
    draw_pulse,
    draw_recording,
    match_starts,
)

pytestmark = pytest.mark.slow

SOURCES = {"pulse": draw_pulse, "knock": draw_knock, "burst": draw_burst, "click": draw_click}
HUM = AR(intercept=0, coefficients=[0.5, -0.81], variance=2)
for_each_source = pytest.mark.parametrize("name", SOURCES)


@functools.cache
def learn_source(name, count=10, **options):
    samples, labels = draw_recording({name: SOURCES[name]}, count, 0, spacing=10_000 // count)
    return learn(samples, labels=labels, **options)


def draw_test(name):
    return draw_recording({name: SOURCES[name]}, 40, seed=1)


def assert_found(detector, samples, labels, recall=1.0, false_count=0):
    match_count, other_count = match_starts(detector.detect(samples), labels)
    assert match_count >= recall * len(labels)
    assert other_count <= false_count


@for_each_source
def test_each_occurrence_has_one_start_and_one_end(name):
    detector, (samples, labels) = learn_source(name), draw_test(name)
    events = detector.detect(samples)
    assert [event.event for event in events] == ["start", "end"] * len(labels)
    for event, (start, end, _) in zip(events[::2], labels, strict=True):
        assert event.label == name
        assert abs(event.onset - start) <= (end - start) // 8
        assert event.index <= end + (end - start) // 4
    assert detector.record["expected"][name]["recall"] == 1
    assert detector.record["expected"][name]["false_alarms"] == 0


@pytest.mark.parametrize("name", ["pulse", "knock"])
@pytest.mark.parametrize(("count", "hold_off", "recall"), [(3, None, 0.8), (1, LENGTH, 0.5)])
def test_few_examples_give_a_warning_and_a_usable_detector(name, count, hold_off, recall, caplog):
    assert_found(learn_source(name, count, hold_off=hold_off), *draw_test(name), recall)
    assert f"has {count} example(s)" in caplog.text


@for_each_source
def test_lost_samples_cost_few_events(name):
    samples, labels = draw_test(name)
    samples[np.random.default_rng(0).random(len(samples)) < 0.15] = np.nan
    assert_found(learn_source(name), samples, labels, recall=0.9)


@pytest.mark.parametrize("name", ["pulse", "knock"])
def test_units_and_offset_change_nothing(name):
    (samples, labels), (later, _) = draw_recording({name: SOURCES[name]}, 10, 0), draw_test(name)
    detector = learn(1e-6 * samples + 3e-3, labels=labels)
    traces = detector.trace(1e-6 * later + 3e-3), learn_source(name).trace(later)
    np.testing.assert_allclose(*traces, atol=1e-2)


@pytest.mark.parametrize("gain", [1e-2, 1e3])
def test_a_burst_is_found_by_a_sensor_of_another_gain(gain):
    samples, labels = draw_test("burst")
    assert_found(learn_source("burst", multiscale=False), gain * samples + 500, labels, recall=0.95)


def test_wander_glitches_and_noise_bursts_start_nothing():
    (samples, labels), generator = draw_test("pulse"), np.random.default_rng(0)
    samples[:, 0] += 10 * np.sin(np.arange(len(samples)) / 300)
    samples[1300::2000] = 1e9
    for first in range(2250, len(samples) - 100, 2000):
        samples[first : first + 100] += generator.normal(0, 6, (100, 1))
    assert_found(learn_source("pulse", multiscale=False), samples, labels, recall=0.9)


def test_targets_of_different_pitch_get_their_own_names():
    sources = {"high": draw_knock, "low": draw_low_knock}
    samples, labels = draw_recording(sources, 10, seed=0)
    assert_found(learn(samples, labels=labels), *draw_recording(sources, 20, seed=1))


def test_an_unlabelled_event_is_normal():
    sources = {"high": draw_knock, "low": draw_low_knock}
    (samples, labels), (later, expected) = (draw_recording(sources, 15, seed) for seed in (0, 1))
    labels, expected = ([x for x in each if x[2] == "high"] for each in (labels, expected))
    assert_found(learn(samples, labels=labels), later, expected)


def test_a_target_in_one_channel_survives_the_loss_of_another():
    samples, labels = draw_recording({"knock": draw_knock}, 10, seed=0, channels=3)
    later, expected = draw_recording({"knock": draw_knock}, 20, seed=1, channels=3)
    later[10_000:, 0] = np.nan
    assert_found(learn(samples, labels=labels), later, expected)


@for_each_source
@pytest.mark.parametrize("padding", [0, 1500])
def test_examples_may_be_short_recordings(name, padding):
    generator, recordings = np.random.default_rng(0), []
    for _ in range(10):
        event = SOURCES[name](generator)
        before = int(generator.uniform(0.2, 0.8) * padding)
        event = np.pad(event, (before, padding - before))
        recordings.append(event + draw_noise(generator, len(event)))
    detector = learn(draw_noise(generator, 15_000), {name: recordings})
    assert_found(detector, *draw_test(name), recall=0.9, false_count=2)


def test_events_in_digital_silence_are_found():
    def draw_silent(seed):
        generator, samples = np.random.default_rng(seed), np.zeros(11_000)
        labels = [(start, start + LENGTH, "knock") for start in range(503, 10_000, 997)]
        for start, end, _ in labels:
            samples[start:end] = draw_knock(generator)
        return samples, labels

    samples, labels = draw_silent(0)
    assert_found(learn(samples, labels=labels), *draw_silent(1))


def test_a_long_recording_keeps_every_example():
    samples, labels = draw_recording({"click": draw_click}, 10, seed=0, spacing=40_000)
    detector = learn(samples, labels=labels)
    assert detector.record["expected"]["click"]["examples"] == 10
    assert detector.record["expected"]["click"]["samples"] < 0.6 * len(samples)
    assert_found(detector, *draw_test("click"), recall=0.9)


def test_a_front_end_keeps_onsets_in_input_samples():
    assert_found(learn_source("pulse", decimate=3), *draw_test("pulse"))


def test_a_target_like_normal_is_reported_and_raises_few_alarms(caplog):
    samples, labels = draw_recording({"nothing": lambda _: np.zeros(100)}, 20, seed=0)
    detector = learn(samples, labels=labels)
    assert "nothing cannot be told from normal" in caplog.text
    assert len(detector.detect(draw_noise(np.random.default_rng(1), 20_000))) <= 2 * 10


def test_a_false_alarm_interval_is_kept():
    sources = {"faint": lambda generator: 0.25 * draw_knock(generator)}
    samples, labels = draw_recording(sources, 20, seed=0)
    noise = draw_noise(np.random.default_rng(1), 600_000)
    counts = [
        len(learn(samples, labels=labels, false_alarm_every=interval).detect(noise)) // 2
        for interval in (10_000, 200_000)
    ]
    assert 10 < counts[0] <= 1.5 * 60
    assert counts[1] <= 6


def test_close_events_shorten_the_default_hold_off(caplog):
    samples, labels = draw_recording({"pulse": draw_pulse}, 10, seed=0)
    for start, end, name in labels[:5]:
        samples[end : end + LENGTH, 0] += draw_pulse(np.random.default_rng(start))
        labels.append((end, end + LENGTH, name))
    assert_found(learn(samples, labels=labels), samples, labels)
    assert "follow another" not in caplog.text
    learn(samples, labels=labels, hold_off=200)
    assert "5 labelled event(s) follow another within hold_off" in caplog.text


def test_a_checkpoint_between_messages_changes_no_event():
    detector, samples = learn_source("knock"), draw_test("knock")[0][:3000]
    state, events = None, []
    for first in range(0, len(samples), 97):
        watcher = Watcher(detector, "a", state)
        events += watcher.take([Message.of("a", samples[first : first + 97], index=first)])
        state = watcher.save()
    expected = [(event.event, event.index, event.onset) for event in detector.detect(samples)]
    assert [(event.event, event.index, event.onset) for event in events] == expected != []


def test_explicit_options_keep_their_meaning():
    assert learn_source("knock", threshold=7).threshold == 7
    start, end, *_ = learn_source("knock", hold_off=300).detect(draw_test("knock")[0])
    assert end.index - start.index == 300
    assert learn_source("knock", kind="ar", faint=False).rule == "cusum"
    with pytest.raises(StreamdetError, match="chooses its own models"):
        learn_source("knock", rule="brief", kind="ar")


@pytest.mark.parametrize("is_labelled", [False, True])
def test_many_examples_of_a_lasting_condition_are_not_brief(is_labelled):
    normal = draw_noise(np.random.default_rng(0), 12_000)
    parts = [HUM.sample(600, seed=seed) for seed in range(6)]
    labels = [(start, start + 600, "hum") for start in range(500, 9000, 1500)]
    for part, (start, end, _) in zip(parts, labels, strict=True) if is_labelled else ():
        normal[start:end] = part
    arguments = {"labels": labels} if is_labelled else {"targets": {"hum": parts}}
    assert learn(normal, faint=False, **arguments).rule == "cusum"


def test_brief_and_lasting_targets_share_a_detector(tmp_path):
    samples, labels = draw_recording({"knock": draw_knock}, 10, seed=0, spacing=2000)
    learned = learn(samples, {"hum": HUM.sample(5000, seed=0)}, labels=labels)
    learned.save(tmp_path / "mixed.detector")
    later, expected = draw_recording({"knock": draw_knock}, 12, seed=1)
    later[4200:8200, 0] += HUM.sample(4000, seed=1)
    expected = [label for label in expected if not 4000 < label[0] < 9500]
    recalibrated = calibrate(learned, draw_noise(np.random.default_rng(2), 10_000))
    for detector in streamdet.load(tmp_path / "mixed.detector"), recalibrated:
        events = detector.detect(later)
        assert match_starts(events, expected) == (len(expected), 1)
        start, end = (event for event in events if event.label == "hum")
        assert 4200 < start.index < 4500
        assert abs(end.onset - 8200) < 50
    assert "a brief one ends after" in " ".join(describe(learned).split())


def test_calibrate_raises_the_threshold_above_a_new_disturbance():
    detector = learn_source("knock")
    sources = {
        "other": lambda generator: 0.5 * draw_low_knock(generator) + 0.1 * draw_knock(generator)
    }
    (site, _), (later, _) = (draw_recording(sources, 40, seed) for seed in (2, 3))
    calibrated = calibrate(detector, site)
    assert len(calibrated.detect(later)) < len(detector.detect(later)) / 4
    assert_found(calibrated, *draw_test("knock"), recall=0.9)
    assert calibrate(calibrated, site, threshold=9).threshold == 9


def test_the_description_gives_the_results_to_expect():
    text = " ".join(describe(learn_source("knock")).split())
    assert "knock: a recall of 100% on 10 examples, and 0 false alarm(s)" in text


def test_the_report_counts_the_labelled_events():
    samples, labels = draw_recording({"knock": draw_knock}, 10, seed=0)
    assert (
        "where the labels mark 10" in report(learn_source("knock"), samples, labels=labels).html()
    )


CHANGES = {"level": lambda x: x + 10, "louder": lambda x: 8 * x, "quieter": lambda x: x / 20}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_lasting_gross_change_is_unknown(change):
    samples = draw_noise(np.random.default_rng(2), 30_000)
    samples[10_000:20_000] = change(samples[10_000:20_000])
    detector = learn_source("pulse")
    events = detector.detect(samples)
    start, end = (event for event in events if event.label == "unknown")
    assert 10_000 < start.index < 15_000
    assert abs(start.onset - 10_000) <= 1024
    assert (end.event, start.score > start.threshold) == ("end", True)
    stream = detector.stream()
    assert [x for chunk in np.split(samples, 3000) for x in stream.update(chunk)] == events


def test_an_unknown_change_hides_no_target():
    detector, (samples, labels) = learn_source("knock"), draw_test("knock")
    samples[10_000:] += 10
    events = detector.detect(samples)
    assert match_starts(events, labels) == (len(labels), 1)
    assert [event.event for event in events] == ["start", "end"] * (len(labels) + 1)
    assert [x.reason for x in events if x.label == "unknown"] == [None, "superseded"]


def test_a_transient_is_no_lasting_change():
    samples = draw_noise(np.random.default_rng(3), 40_000)
    for start in range(2000, 38_000, 3000):
        samples[start : start + 200] += 100
    samples[500::700], samples[2200:6000] = 1e9, np.nan
    assert "unknown" not in [event.label for event in learn_source("knock").detect(samples)]


def test_calibration_moves_the_normal_range_of_the_unknown_watch():
    samples = draw_noise(np.random.default_rng(4), 30_000) + 50
    detector = learn_source("knock")
    assert [event.label for event in detector.detect(samples)] == ["unknown"]
    calibrated = calibrate(detector, samples[:15_000])
    assert "gross change of level, variance" in str(describe(calibrated))
    assert not calibrated.detect(samples)
    assert learn_source("knock", multiscale=False).scales is None


@pytest.mark.parametrize(
    "sources",
    [
        {"click": draw_click, "burst": draw_burst},
        {"tick": lambda generator: draw_knock(generator)[:12], "knock": draw_knock},
    ],
    ids=["inside", "beginning"],
)
def test_a_short_target_leaves_a_longer_one_its_events(sources):
    samples, labels = draw_recording(sources, 10, seed=0)
    detector = learn(samples, labels=labels)
    assert_found(detector, *draw_recording(sources, 40, seed=1), recall=0.95, false_count=2)


def test_a_quiet_recording_with_labelled_events_is_no_stop():
    recordings = [draw_recording({"burst": draw_burst}, 6, seed, spacing=3000) for seed in (0, 2)]
    (loud, quiet), labels = zip(*recordings, strict=True)
    detector, (samples, expected) = learn([100 * loud, quiet], labels=labels), draw_test("burst")
    assert not detector.modes
    assert_found(detector, samples, expected, recall=0.9, false_count=1)


def test_min_duration_is_refused_with_brief_targets():
    with pytest.raises(StreamdetError, match="min_duration does not apply"):
        learn_source("click", min_duration=100)
