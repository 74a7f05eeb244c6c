"""Trainers that a package registers in the entry point group `streamdet.trainers`."""

import numpy as np
import pytest
from click.testing import CliRunner

import streamdet
from streamdet import StreamdetError
from streamdet.models import KINDS
from streamdet.models.trainer import TRAINERS, Trainer
from streamdet_tools import fit, learn
from streamdet_tools.cli import main

NORMAL, LOUD = np.random.default_rng(0).normal(size=(2, 4000)) * [[1], [4]]


class WhiteNoise(streamdet.AR):
    kind = "white"


class WhiteNoiseTrainer(Trainer):
    def __init__(self, inflation=1.0, order=0):
        self.inflation, self.order = inflation, order

    def fit(self, recordings, seed):
        variance = self.inflation * np.nanvar(np.concatenate(recordings))
        model = WhiteNoise(intercept=0, coefficients=np.zeros(self.order), variance=variance)
        model.record = {"seed": seed, "shapes": [list(x.shape) for x in recordings]}
        return model


class NoModelTrainer(Trainer):
    def fit(self, recordings, seed):
        return "text"


@pytest.fixture(autouse=True)
def install_plugin(tmp_path, monkeypatch):
    (metadata_directory := tmp_path / "extra-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: extra\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(f"""
[streamdet.models]
white = {__name__}:WhiteNoise
[streamdet.trainers]
white = {__name__}:WhiteNoiseTrainer
no-model = {__name__}:NoModelTrainer
no-trainer = {__name__}:WhiteNoise
ar = absent:Trainer
""")
    monkeypatch.syspath_prepend(tmp_path)
    for registry in KINDS, TRAINERS:
        monkeypatch.setattr(registry, "_loaded", {})


def test_fit_passes_recordings_seed_and_options_to_trainer():
    model = fit([NORMAL[:100], NORMAL[100:]], "white", seed=3, inflation=2, order=4, history=None)
    assert type(model) is WhiteNoise and model.order == 4
    assert model.variance == pytest.approx(2 * NORMAL.var())
    assert model.record == {"seed": 3, "shapes": [[100, 1], [3900, 1]]}


def test_learn_builds_working_detector_from_plugin_models(tmp_path):
    learn(NORMAL, {"loud": LOUD}, kind="white", inflation=1.1, faint=False).save(tmp_path / "d")
    detector = streamdet.load(tmp_path / "d")
    assert type(detector.background) is type(detector.targets["loud"]) is WhiteNoise
    assert detector.targets["loud"].variance == pytest.approx(1.1 * LOUD.var(), rel=0.01)
    start = detector.detect(np.concatenate([NORMAL[:1000], LOUD[:500]]))[0]
    assert start.event == "start" and 1000 <= start.index < 1100


@pytest.mark.parametrize("command", ["train x.npy", "learn --normal x.npy --target loud=y.npy"])
def test_commands_accept_plugin_kind(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", NORMAL)
    np.save("y.npy", LOUD)
    result = CliRunner().invoke(main, f"{command} --kind white --order 2 -o out".split())
    assert result.exit_code == 0, result.output
    loaded = streamdet.load("out")
    model = getattr(loaded, "background", loaded)
    assert type(model) is WhiteNoise and model.order == 2


def test_plugin_cannot_replace_built_in_kind():
    assert type(fit(NORMAL, "ar")) is streamdet.AR


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"kind": "whit"}, "the kinds are ar, hfhmm, kde, .*white"),
        ({"states": 2}, "invalid options for the trainer 'white'.*'states'"),
        ({"kind": "no-model", "order": 2}, "invalid options for the trainer 'no-model'.*'order'"),
        ({"kind": "no-model"}, "must return a Model of 1 channel.*not 'text'"),
        ({"recordings": NORMAL.reshape(-1, 2)}, "must return a Model of 2 channel"),
        ({"kind": "no-trainer"}, "must be a subclass of Trainer"),
        ({"recordings": []}, "no recordings"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_invalid_plugin_or_arguments_raise_descriptive_error(overrides, message):
    with pytest.raises(StreamdetError, match=message):
        fit(**{"recordings": NORMAL, "kind": "white"} | overrides)
