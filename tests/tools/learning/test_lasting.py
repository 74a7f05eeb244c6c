"""Lasting targets: transients in normal data, labels under a change of gain, and scarce data."""

import logging

import numpy as np
import pytest
from msgspec.structs import replace

import streamdet
from streamdet import AR, HFHMM, StreamdetError
from streamdet_tools import learn
from streamdet_tools.learning.lasting.joint import fit_joint_models
from streamdet_tools.learning.lasting.recall import split_examples
from streamdet_tools.learning.lasting.separation import find_separated_classes
from support.examples import NORMAL_AR, summarise_events

NORMAL = NORMAL_AR.sample(12_000, seed=0)


def build_resonator(angle, variance=9):
    return AR(intercept=0, coefficients=[1.8 * np.cos(angle), -0.81], variance=variance)


TONES = {"low": build_resonator(0.3), "middle": build_resonator(1.5), "high": build_resonator(2.6)}
TONES["loud high"] = build_resonator(2.6, variance=900)


def embed_fault(fault):
    return np.concatenate([NORMAL_AR.sample(500, seed=1), fault, NORMAL_AR.sample(1500, seed=2)])


def list_labels(detector, fault):
    """The labels after the start's, which is provisional."""
    return [x.label for x in detector.detect(embed_fault(fault)) if x.event in ("label", "end")]


@pytest.fixture(scope="module")
def detector():
    targets = {name: model.sample(6000, seed=3) for name, model in TONES.items()}
    return learn(NORMAL, targets, kind="ar", false_alarm_every=1e6)


@pytest.mark.parametrize("gain", [0.5, 1, 3, 30])
@pytest.mark.parametrize("name", ["low", "middle"])
def test_a_known_fault_keeps_its_name_at_another_gain_and_offset(detector, name, gain):
    fault = gain * TONES[name].sample(3000, seed=4)
    assert list_labels(detector, fault + 0.2 * fault.std()) == [name, name]


@pytest.mark.parametrize("name", ["high", "loud high"])
def test_targets_that_differ_only_in_level_are_told_apart(detector, name):
    assert list_labels(detector, TONES[name].sample(3000, seed=4)) == [name, name]


@pytest.mark.parametrize("model", [build_resonator(2.05), NORMAL_AR])
def test_another_fault_or_louder_normal_data_is_unknown(detector, model):
    assert list_labels(detector, 4 * model.sample(3000, seed=4)) == ["unknown", "unknown"]


def test_an_unknown_beginning_does_not_hide_a_known_fault(detector):
    parts = build_resonator(2.05).sample(600, seed=4), TONES["middle"].sample(12_000, seed=4)
    assert list_labels(detector, np.concatenate(parts)) == ["unknown", "middle", "middle"]


def test_a_level_shift_keeps_its_name_at_another_size():
    normal = NORMAL_AR.sample(6000, seed=3)
    detector = learn(NORMAL, {"up": normal + 6, "down": normal - 6}, kind="ar", follow_drift=False)
    assert list_labels(detector, NORMAL_AR.sample(2000, seed=4) + 18) == ["up", "up"]


def test_chunks_and_files_change_no_event(detector, tmp_path):
    parts = 3 * TONES["low"].sample(1500, seed=4), TONES["middle"].sample(4000, seed=4)
    x = embed_fault(np.concatenate(parts))
    x[[900, 2500]] = np.nan
    detector.save(tmp_path / "x.detector")
    stream = streamdet.load(tmp_path / "x.detector").stream()
    chunks = np.split(x, np.sort(np.random.default_rng(0).integers(len(x), size=100)))
    events = [event for chunk in chunks for event in stream.update(chunk)]
    assert summarise_events(events) == summarise_events(detector.detect(x))
    assert [event.label for event in events if event.event == "label"] == ["low", "middle"]


def test_signatures_that_do_not_fit_the_tests_are_refused(detector):
    first, *others = detector.calibration.signatures
    for signatures in others, [replace(first, filters=[[1.0]]), *others]:
        with pytest.raises(StreamdetError, match="signatures need an entry for each of"):
            detector.replace(calibration=replace(detector.calibration, signatures=signatures))


def test_a_knock_neither_starts_a_faint_episode_nor_delays_an_end(detector):
    detector = detector.replace(threshold=17)  # about the default's
    unlimited = detector.replace(calibration=replace(detector.calibration, burst_limit=None))
    knock = 2 * np.sin(1.5 * np.arange(40))
    start_counts = np.zeros(2)
    for seed in range(10):
        x = NORMAL_AR.sample(3000, seed=seed)
        x[50:90] += knock
        start_counts += [len(each.detect(x)) > 0 for each in (detector, unlimited)]
        events = detector.detect(np.append(TONES["middle"].sample(1000, seed=seed), x))
        assert events[-1].event == "end" and events[-1].index < 2000
    assert start_counts[0] == 0 and start_counts[1] >= 8


def test_learn_reports_the_held_out_recall_and_the_targets_that_it_cannot_tell_apart(caplog):
    models = {"low": TONES["low"], "a": TONES["high"], "b": TONES["high"], "idle": NORMAL_AR}
    targets = {name: x.sample(16_000, seed=10 + k) for k, (name, x) in enumerate(models.items())}
    with caplog.at_level(logging.INFO):
        detector = learn(NORMAL, targets, kind="ar", faint=False)
    expected = {"label": "low", "trials": 1, "length": 2000, "found": 1, "named": 1}
    assert detector.record["recall"][0] == expected
    assert "low: found in 1 and named in 1 of 1 held-out part(s) of 2,000 samples" in caplog.text
    assert "'a' cannot be told from 'b'" in caplog.text and "'low' cannot" not in caplog.text
    assert "'idle' cannot be told from normal" in caplog.text


@pytest.mark.parametrize("lengths", [[1000], [100, 801], [300] * 9])
def test_every_sample_is_either_trained_on_or_held_out(lengths):
    recordings = np.split(np.arange(float(sum(lengths)))[:, None], np.cumsum(lengths)[:-1])
    training, held_out = (np.vstack(x["a"]).ravel() for x in split_examples({"a": recordings}))
    assert sorted([*training[np.isfinite(training)], *held_out]) == list(range(sum(lengths)))
    assert 0.1 < len(held_out) / sum(lengths) < 0.13


def test_only_targets_with_a_spectrum_of_their_own_are_separated():
    bursty = HFHMM(
        initial=[0.5, 0.5],
        transitions=[[0.9, 0.1], [0.1, 0.9]],
        intercepts=[0, 0],
        coefficients=[[0.9, -0.4]] * 2,
        variances=[0.1, 1.9],
    )
    models = NORMAL_AR, TONES["low"], bursty, TONES["high"], TONES["high"]
    classes = [[x.sample(4000, seed=k).reshape(-1, 1)] for k, x in enumerate(models)]
    assert find_separated_classes(classes).tolist() == [False, True, False, False, False]


def build_plant(shift=0.0, variance=1.0):
    """16 channels in a chain. The faults change channel 5's input and channel 9's noise."""
    intercept, variances = np.zeros(16), np.ones(16)
    intercept[5], variances[9] = shift, variance
    coefficients = 0.5 * np.eye(16) + 0.4 * np.eye(16, k=-1)
    return AR(intercept=intercept, coefficients=coefficients, variance=variances)


PLANTS = {"normal": build_plant(), "shift": build_plant(shift=1.2), "noise": build_plant(0, 6)}


def test_joint_models_are_near_the_true_ones_in_any_units():
    classes = [[model.sample(300, seed=k)] for k, model in enumerate(PLANTS.values())]
    units = np.geomspace(1e-3, 1e3, 16)
    rescaled = fit_joint_models([[units * (x + 100)] for (x,) in classes])
    for true, fitted, other in zip(
        PLANTS.values(), fit_joint_models(classes), rescaled, strict=True
    ):
        x = true.sample(3000, seed=9)
        assert (true.score(x) - fitted.score(x)).mean() < 0.15  # separate models lose 0.8 nats
        np.testing.assert_allclose(other.score(units * (x + 100)), fitted.score(x), atol=1e-2)
    assert fit_joint_models([[model.sample(4000, seed=0)] for model in PLANTS.values()]) is None


def test_faults_of_many_channels_are_named_early_from_few_samples():
    normal, *targets = (model.sample(320, seed=k) for k, model in enumerate(PLANTS.values()))
    detector = learn(normal, dict(zip(["shift", "noise"], targets, strict=True)), rate=1 / 180)
    assert detector.detect(PLANTS["normal"].sample(2000, seed=9)) == []
    for name in "shift", "noise":
        _, label = detector.detect(PLANTS[name].sample(1000, seed=9))
        assert label.label == name and label.index < 128


@pytest.mark.slow
def test_a_healthy_bearings_knocks_start_nothing_and_delay_no_end(data):
    normal, fault = (np.load(data / "bearings" / f"{x}_0.npy") for x in ("Normal", "OR021"))
    detector = learn(normal[:30_000], {"fault": fault[:60_000]}, false_alarm_every=1_000_000)
    assert detector.detect(normal[30_000:]) == []
    for split in range(30_500, 58_000, 1250):
        x = np.concatenate([normal[30_000:split], fault[60_000:65_000], normal[split:]])
        start, end = (event.index - split + 30_000 for event in detector.detect(x))
        assert 0 < start < 200 and 5000 < end < 6000


@pytest.mark.slow
def test_tennessee_eastman_faults_are_named_and_an_invisible_one_is_reported(data, caplog):
    runs = np.load(data / "process" / "tennessee-eastman.npz")
    names = [f"fault{number}" for number in range(1, 22, 2)]
    detector = learn(runs["normal_train"], {x: runs[f"{x}_train"] for x in names}, rate=1 / 180)
    assert "'fault9' cannot be told from normal" in caplog.text
    assert detector.detect(runs["normal_test"]) == []
    for name in set(names) - {"fault9"}:
        events = detector.detect(runs[f"{name}_test"])
        assert events[0].index >= 160 and events[-1].label == name
