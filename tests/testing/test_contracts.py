"""Every built-in model, rule and format passes `streamdet.testing`, and faulty ones do not."""

import subprocess
import sys

import msgpack
import numpy as np
import pytest
from scipy.stats import norm

import streamdet
from streamdet import plugin, testing
from streamdet.detection.rules import RULES
from streamdet.models import KINDS
from streamdet.testing.models import draw_with_gaps
from streamdet.transports.payloads import FORMATS
from support import factories
from support.brief_events import make_random_brief_target
from support.examples import (
    NORMAL_AR,
    TARGET_HMM,
    make_random_ar,
    make_random_hfhmm,
    make_random_kde,
)

MODELS = {
    "ar": NORMAL_AR,
    "ar, order 0": make_random_ar(0),
    "ar, order 40": make_random_ar(40),
    "ar, 3 channels": make_random_ar(2, 3),
    "hfhmm": TARGET_HMM,
    "hfhmm, 1 state": make_random_hfhmm(1, 2),
    "hfhmm, sparse": make_random_hfhmm(70, 3, successors=3),
    "hfhmm, 2 channels": make_random_hfhmm(18, 2, 2),
    "kde": make_random_kde(5, 2, 40),
    "kde, deep, 2 channels": make_random_kde(3, 3, 70, 2, hidden=[4]),
    "hfhmm, scattered": make_random_hfhmm(300, 1, successors=2, leak=1e-2),
    "whitened": streamdet.Whitened(make_random_ar(40), TARGET_HMM),
    "whitened, 2 channels": streamdet.Whitened(make_random_ar(3, 2), make_random_hfhmm(5, 1, 2)),
    "running scale": streamdet.Whitened(
        make_random_ar(3, 2), make_random_hfhmm(2, 0, 2), scale_memory=40
    ),
    "adaptive": streamdet.AdaptiveAR(order=2, samples=40),
    "brief": make_random_brief_target(1, False),
    "kde, given": factories.MODELS["kde"],
    "ladder": streamdet.Ladder(
        {0: NORMAL_AR, 3: make_random_hfhmm(3, 1), None: streamdet.Whitened(NORMAL_AR, TARGET_HMM)}
    ),
}
PAYLOADS = {
    "auto": ({}, b"1.5", b'{"ts": 1800000000, "a": {"b": [1, 2]}}', b"m,t=a x=1i 1800000000"),
    "json-paths": ({"paths": ("ENERGY.Power",)}, b'{"ENERGY": {"Power": 3.5}}'),
    "number": ({}, b"21.5"),
    "influx": ({}, b"pump,site=a amps=1.5,volts=2i 1700000000000000000"),
    "raw": ({"dtype": "complex64"}, bytes(16)),
    "json": ({}, b'{"stream": "a", "index": 3, "time": 1.5, "samples": [[1, null], [2, 3]]}'),
    "msgpack": (
        {},
        msgpack.packb({"samples": bytes(8), "dtype": "<f4"}),
        msgpack.packb({"samples": [1.5, 2.5]}),
    ),
}


@pytest.mark.parametrize("check", testing.MODEL_CHECKS)
@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_built_in_models_pass(model, check):
    check(model)


@pytest.mark.parametrize("check", testing.RULE_CHECKS)
@pytest.mark.parametrize("kind", ["ar", "ladder"])
@pytest.mark.parametrize("rule", sorted(set(RULES) - {"multiscale"}))
def test_built_in_rules_pass(rule, kind, check):
    detector = factories.build_detector(kind, rule)
    normal, changed = (
        detector.background.sample(500, seed=0),
        detector.models[-1].sample(200, seed=0),
    )
    recording = np.concatenate([normal, changed * (1 if detector.targets else 5)])
    check(detector, recording.reshape(700, -1))


@pytest.mark.parametrize("name", FORMATS)
def test_built_in_formats_pass(name):
    keys, *payloads = PAYLOADS[name]
    testing.check_format(FORMATS[name](**keys), payloads)


def test_every_kind_is_checked():
    assert {model.kind for model in MODELS.values()} == set(KINDS)


def test_a_model_that_is_not_normalised_fails():
    class Unnormalised(streamdet.AR):
        def advance(self, table, rows, offsets, samples, scores):
            super().advance(table, rows, offsets, samples, scores)
            scores *= 0.99

    with pytest.raises(AssertionError):
        testing.check_model(Unnormalised(intercept=0, coefficients=[0.5], variance=1))


def test_a_rule_that_keeps_no_state_fails(monkeypatch):
    class Stateless(plugin.StatisticRule):
        name = "stateless"

        def prepare(self):
            self.state_size, self.quiet_level = 0, 1

        def measure(self, state, samples, scores):
            return np.abs(np.diff(samples[:, 0], prepend=0))

    monkeypatch.setitem(RULES, "stateless", Stateless)
    detector = streamdet.Detector(background=NORMAL_AR, rule="stateless", threshold=3)
    with pytest.raises(AssertionError, match="chunks of 1"):
        testing.check_rule(detector, NORMAL_AR.sample(500, seed=0))


def test_a_trace_that_passes_the_threshold_outside_an_episode_fails(detector, episode):
    class FalsePeak(streamdet.Detector):
        def trace(self, samples):
            trace = super().trace(samples)
            trace[100] = self.threshold + 1
            return trace

    faulty = FalsePeak(background=NORMAL_AR, targets=detector.targets, threshold=20)
    with pytest.raises(AssertionError, match=r"outside an episode, at \[100\]"):
        testing.check_rule(faulty, episode)


def test_a_format_that_raises_its_own_errors_fails():
    class Unvalidated(plugin.Format, frozen=True):
        def read(self, topic, payload):
            return [plugin.Reading(topic, float(payload))]

    with pytest.raises(AssertionError, match="not BadMessage"):
        testing.check_format(Unvalidated(), [b"1.5"])


def test_the_entropy_rate_of_ar_is_that_of_its_noise():
    assert NORMAL_AR.entropy_rate() == pytest.approx(norm.entropy(), abs=0.01)


def test_complex_samples_are_two_channels():
    model = MODELS["hfhmm, 2 channels"]
    x = model.sample(30, seed=0)
    np.testing.assert_array_equal(model.score(x[:, 0] + 1j * x[:, 1]), model.score(x))
    assert model.stream().update(complex(*x[0])) == model.score(x)[0]


def test_a_new_process_gives_identical_scores(tmp_path):
    for number, model in enumerate(MODELS.values()):
        model.save(tmp_path / f"{number}.model")
        np.save(tmp_path / f"{number}.npy", draw_with_gaps(model))
    script = (
        f"import numpy as np, streamdet\nfor n in range({len(MODELS)}):\n"
        "    np.save(f'{n}.npy', streamdet.load(f'{n}.model').score(np.load(f'{n}.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    for number, model in enumerate(MODELS.values()):
        np.testing.assert_array_equal(
            np.load(tmp_path / f"{number}.npy"), model.score(draw_with_gaps(model))
        )
