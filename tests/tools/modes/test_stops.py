from functools import partial

import numpy as np
import pandas as pd
import pytest

import streamdet
import streamdet_tools as tools
from streamdet.io.batch import Batch
from tests.support.commands import run_command
from tests.support.operating_modes import draw_signal, insert_stop, list_starts

pytestmark = pytest.mark.slow

RATE = 12_000


@pytest.fixture
def generator():
    return np.random.default_rng(0)


@pytest.fixture
def draw(generator):
    return partial(draw_signal, generator)


@pytest.fixture
def bearings(data):
    """Normal training and test samples, and each fault's."""
    names = "Normal", "IR007", "B014", "OR021"
    normal, *faults = (np.load(data / f"bearings/{x}_0.npy").astype(float).ravel() for x in names)
    return normal[:40_000], normal[40_000:], dict(zip(names[1:], faults, strict=True))


@pytest.mark.parametrize("has_targets", [False, True])
def test_an_unseen_stop_is_one_unnamed_episode(bearings, generator, has_targets):
    training, test, faults = bearings
    targets = {name: x[:30_000] for name, x in faults.items() if has_targets}
    detector = tools.learn(training, targets, rate=RATE)
    for ramp_length in 0, 1200, 6000:
        for floor in 0.02, 0.1, 0.2:
            events = detector.detect(insert_stop(generator, test, ramp_length, floor, 24_000))
            (start,) = (event for event in events if event.event == "start")
            assert start.direction == "down"
            assert not {event.label for event in events} & set(faults)


@pytest.mark.parametrize("has_targets", [False, True])
def test_a_stop_in_training_is_normal_and_hides_no_fault(bearings, generator, has_targets):
    training, test, faults = bearings
    targets = {name: x[:30_000] for name, x in faults.items() if has_targets}
    detector = tools.learn(insert_stop(generator, training, 3000), targets, rate=RATE)
    for ramp_length in 0, 1200, 4000:
        assert detector.detect(insert_stop(generator, test, ramp_length)) == []
    for name, fault in faults.items():
        lead_in = insert_stop(generator, test, 3000)
        events = detector.detect(np.concatenate([lead_in, fault[-12_000:]]))
        assert 0 <= events[0].index - len(lead_in) < 0.1 * RATE
        assert events[-1].label == (name if has_targets else "atypical")
    assert list_starts(detector, np.concatenate([test[:8000], test[8000:] / 2]))


@pytest.mark.parametrize("number", [2, 3, 4])
def test_a_refrigerators_duty_cycle_is_normal_but_its_failure_is_not(data, number):
    watts = pd.read_csv(data / f"fridges/fridge{number}.csv")["watts"].to_numpy(float)
    week, rest = np.split(watts, [7 * 1440])
    detector = tools.learn(week, rate=1 / 60)
    assert not detector.modes
    assert list_starts(detector, rest) == []
    for fault in np.zeros(480), np.resize(watts[watts > 20], 480):
        assert list_starts(detector, np.concatenate([rest[:1500], fault]))


@pytest.mark.parametrize(
    ("state", "between"), [({"level": 10}, {"level": 4}), ({"gain": 3}, {"gain": 1.7})]
)
def test_operating_states_are_normal_but_what_lies_between_is_not(draw, state, between):
    def draw_cycles():
        return np.concatenate([draw(3000, **each) for each in [{}, state] * 3])

    detector = tools.learn(draw_cycles(), kind="ar")
    assert detector.detect(draw_cycles()) == []
    assert len(list_starts(detector, np.append(draw(3000), draw(4000, **between)))) == 1


def draw_gated(draw, running, gain=1.0):
    """A run signal, and a waveform that is an error code while that is off."""
    return pd.DataFrame(
        {"run": 1.0 * running, "x": np.where(running, draw(len(running)) * gain, 99)}
    )


def test_a_run_signal_gates_a_detector(draw):
    running = np.arange(16_000) % 4000 < 2500
    detector = tools.learn(draw_gated(draw, running), run_signal="run", rate=1, kind="ar")
    assert detector.detect(draw_gated(draw, np.arange(9000) % 3000 >= 2000)) == []
    events = detector.detect(draw_gated(draw, running[:4000], gain=4))
    assert (events[0].event, events[-1].event, events[-1].reason) == ("start", "end", "stopped")

    tables = detector.create_tables(1)
    detector.step(tables, Batch.from_samples(draw_gated(draw, running[:3000]).to_numpy().copy()))
    assert detector.find_stopped(tables).tolist() == [True]


@pytest.mark.parametrize("options", [{}, {"warm_up": 2000}])
def test_a_minimum_level_gates_a_detector_with_no_recording(draw, generator, options):
    detector = tools.learn(rate=1000, min_level=0.2, **options)
    samples = insert_stop(generator, draw(20_000, level=5), 500)
    assert list_starts(tools.learn(rate=1000, **options), samples)
    assert detector.detect(samples) == []
    assert list_starts(detector, np.append(samples, draw(3000, gain=4, level=5)))


def test_the_command_stores_a_gate(draw, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("watts.npy", np.where(np.arange(6000) % 1000 < 700, draw(6000, level=100), 0))
    np.save("off.npy", np.append(draw(500, level=100), np.zeros(5000)))
    run_command("learn --normal watts.npy --rate 1 --min-level 20 --kind ar -o a.detector")
    assert "minimum level: level up to 20" in run_command("inspect a.detector").stdout
    assert run_command("detect a.detector off.npy").stdout == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"run_signal": "speed"}, "no column 'speed'"),
        ({"run_signal": 0}, "one channel beside those to watch"),
        ({"min_level": 1}, "needs the sample rate"),
        ({"min_level": np.nan, "rate": 1}, "finite number"),
        ({"min_level": 0, "rate": 100}, "must be positive"),
        ({"min_level": 50, "rate": 1}, "leaves no sample of running"),
        ({"transition_time": 10}, "needs a run_signal"),
    ],
)
def test_a_bad_gate_is_refused(draw, options, message):
    with pytest.raises(streamdet.StreamdetError, match=message):
        tools.learn(draw(2000), **options)
