from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

import streamdet
import streamdet_tools as tools
from streamdet.detection.transfer import transfer_tables
from streamdet.io.batch import Batch
from tests.support.commands import run_command
from tests.support.operating_modes import draw_signal, list_starts

KINDS = "typicality", "cusum", "typicality alone", "warm-up", "self-starting", "decimated"
# The accepted state, and a fault between it and the normal one.
CHANGES = {
    "level": ({"level": 8}, {"level": 4}),
    "gain": ({"gain": 5}, {"gain": 2.5}),
}


@pytest.fixture
def draw():
    return partial(draw_signal, np.random.default_rng(1))


@cache
def learn_detector(kind):
    draw = partial(draw_signal, np.random.default_rng(0))
    match kind:
        case "typicality":
            return tools.learn(draw(10_000), kind="ar")
        case "typicality alone":
            return learn_detector("typicality").replace(scales=None)
        case "cusum":
            return tools.learn(draw(10_000), {"fault": draw(4000, -0.5, 2)}, kind="ar", faint=False)
        case "warm-up":
            return tools.learn(warm_up=2000)
        case "decimated":
            return tools.learn(draw(20_000), kind="ar", decimate=2)
    return tools.learn(rate=1.0)


def record_episode(draw, length=2000, **change):
    return np.concatenate([draw(500), draw(length, **change), draw(500)])


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_an_accepted_change_is_silent_and_faults_still_alarm(draw, kind, change):
    accepted, between = CHANGES[change]
    original = learn_detector(kind)
    detector = tools.update_detector(original, normal=record_episode(draw, **accepted))
    lead_in = draw(6000)
    recurrences = np.concatenate([lead_in, *(draw(5000, **x) for x in [accepted, {}] * 2)])
    assert list_starts(original, recurrences)
    assert detector.detect(recurrences) == []

    first, *_ = list_starts(detector, np.concatenate([lead_in, draw(3000, **between)]))
    assert first.index > len(lead_in)
    during = draw(6000, **accepted)
    during[2000:4000] += draw(2000, -0.5, 12)
    events = detector.detect(np.concatenate([lead_in, during]))
    assert [x.event for x in events if x.event in ("start", "end")][:1] == ["start"]
    assert 8000 <= events[0].index < 9500


@pytest.mark.parametrize(("length", "context"), [(40, 100), (300, 0)])
def test_a_short_recording_is_enough(draw, length, context):
    recording = np.concatenate([draw(context), draw(length, level=10), draw(context)])
    detector = tools.update_detector(learn_detector("typicality"), normal=recording)
    assert detector.detect(record_episode(draw, 5000, level=10)) == []
    assert list_starts(detector, record_episode(draw, level=4))


def test_spikes_in_an_accepted_state_raise_no_alarm(draw):
    detector = tools.update_detector(learn_detector("typicality"), record_episode(draw, level=8))
    samples = draw(20_000, level=8)
    samples[2000::2000] += 30
    assert detector.detect(samples) == []


def test_an_accepted_transient_alarms_if_it_lasts(draw):
    def draw_pulse():
        return np.concatenate([draw(1000), draw(200) + 10 * np.hanning(200), draw(1000)])

    detector = tools.update_detector(learn_detector("typicality"), normal=draw_pulse())
    assert detector.detect(np.concatenate([draw_pulse() for _ in range(4)])) == []
    assert len(list_starts(detector, record_episode(draw, level=8))) == 1


def test_an_episode_in_an_accepted_state_ends_when_that_state_returns(draw):
    detector = tools.update_detector(learn_detector("typicality"), record_episode(draw, level=8))
    samples = np.concatenate([draw(2000, level=level) for level in (8, 20, 8, 8)])
    start, *_, end = detector.detect(samples)
    assert (start.event, end.event, end.reason) == ("start", "end", "accepted")
    assert abs(end.onset - 4000) < 300


@pytest.mark.parametrize("kind", ["typicality", "cusum", "self-starting"])
def test_a_new_target_gets_its_name_and_other_faults_stay_visible(draw, kind):
    targets = {"jam": record_episode(draw, level=8)}
    detector = tools.update_detector(learn_detector(kind), targets=targets)
    lead_in = draw(6000)
    events = detector.detect(np.concatenate([lead_in, record_episode(draw, level=8), draw(4000)]))
    assert [(x.event, x.label) for x in events if x.event in ("start", "end")] == [
        ("start", "jam"),
        ("end", "jam"),
    ]
    events = detector.detect(np.concatenate([lead_in, draw(2000, level=-5)]))
    assert events
    assert "jam" not in {event.label for event in events}


def test_events_depend_on_neither_chunks_nor_saving(draw, tmp_path):
    detector = tools.update_detector(
        learn_detector("typicality"),
        normal=record_episode(draw, level=8),
        targets={"loud": record_episode(draw, gain=5)},
    )
    changes = {}, {"level": 8}, {"level": 4}, {"level": 8}, {}, {"gain": 5}, {}
    samples = np.concatenate([draw(2000, **change) for change in changes])
    samples[::97] = np.nan
    expected = detector.detect(samples)
    starts = [event for event in expected if event.event == "start"]
    assert [event.label for event in starts] == ["atypical", "loud"]
    assert np.argmax(detector.trace(samples) > detector.threshold) == starts[0].index
    detector.save(tmp_path / "detector.detector")
    stream = streamdet.load(tmp_path / "detector.detector").stream()
    cuts = np.sort(np.random.default_rng(0).integers(len(samples), size=200))
    assert [x for chunk in np.split(samples, cuts) for x in stream.update(chunk)] == expected


def test_streams_keep_their_state_across_an_update_and_its_undoing(draw):
    original = learn_detector("warm-up")
    updated = tools.update_detector(original, normal=record_episode(draw, level=8))
    index = np.zeros(1, np.int64)

    def advance(detector, tables, samples):
        crossings = detector.step(tables, Batch.from_samples(samples[:, None], index)).crossings
        index[0] += len(samples)
        events = (detector.create_event(crossing, "") for crossing in crossings)
        return [(x.event, x.reason) for x in events if x.event != "update"]

    tables = original.create_tables(1)
    assert advance(original, tables, np.append(draw(4000), draw(500, level=8))) == [("start", None)]
    tables = transfer_tables(original, updated, tables)
    assert advance(updated, tables, draw(3000, level=8)) == [("end", "accepted")]
    tables = transfer_tables(updated, original, tables)
    assert advance(original, tables, draw(500, level=8)) == [("start", None)]
    with pytest.raises(streamdet.StreamdetError, match="differ in more than their modes"):
        transfer_tables(original, learn_detector("typicality"), tables)


def test_calibration_keeps_the_modes(draw):
    detector = tools.update_detector(learn_detector("typicality"), record_episode(draw, level=8))
    site = np.concatenate([draw(6000), record_episode(draw, level=8)])
    calibrated = tools.calibrate(detector, site)
    assert calibrated.detect(record_episode(draw, level=8)) == []
    assert list_starts(calibrated, record_episode(draw, level=4))


def test_a_recording_that_is_already_normal_adds_no_mode(draw):
    assert not tools.update_detector(learn_detector("typicality"), normal=draw(3000)).modes


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "needs normal recordings, or targets"),
        ({"normal": np.zeros((100, 2))}, "2 channel"),
        ({"normal": np.full(100, np.nan)}, "no valid sample"),
        ({"targets": {"unknown": np.zeros(100)}}, "a target needs a name"),
        ({"targets": {"x": np.zeros(3)}}, "target 'x', recording 1: .* too few"),
        ({"targets": {"x": draw_signal(np.random.default_rng(5), 3000)}}, "too like"),
    ],
)
def test_a_refusal_names_its_cause(arguments, message):
    with pytest.raises(streamdet.StreamdetError, match=message):
        tools.update_detector(learn_detector("typicality"), **arguments)


@pytest.mark.slow
def test_every_released_detector_accepts_a_new_level():
    generator = np.random.default_rng(0)
    for path in sorted(Path(__file__).parents[2].glob("fixtures/release_1/detectors/*")):
        original = streamdet.load(path)
        states = 1000 + generator.standard_normal((2, 3000, original.channels))
        assert tools.update_detector(original, normal=states[0]).detect(states[1]) == [], path.name


def test_the_command_updates_a_file_in_place(draw, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    learn_detector("typicality").save("a.detector")
    np.save("high.npy", record_episode(draw, level=8))
    np.save("loud.npy", record_episode(draw, gain=5))
    command = "update a.detector --normal high.npy --target loud=loud.npy -o a.detector"
    assert run_command(command).exit_code == 0
    assert run_command("detect a.detector high.npy").stdout == ""
    assert '"label":"loud"' in run_command("detect a.detector loud.npy").stdout.replace(" ", "")
    description = run_command("inspect a.detector").stdout
    assert "accepted: level" in description
    assert "named 'loud'" in description
