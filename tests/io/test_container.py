"""Model and detector files."""

import json
import os
import struct
import tracemalloc
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamdet
from streamdet.detection.settings import Calibration
from streamdet.models.hfhmm import Edges
from support.examples import (
    NORMAL_AR,
    TARGET_HMM,
    make_random_ar,
    make_random_hfhmm,
    make_random_kde,
    summarise_events,
)
from support.factories import DETECTORS, MODELS, build_detector, draw_eventful_samples
from support.tampering import HEADER, encode_npy, mutate_members, read_members, write_members


def rewrite_member(path, name, change):
    members = read_members(path)
    return write_members(path, members | {name: change(members[name])})


@contextmanager
def expect_error(cause):
    """The error must have a short message, and take little memory."""
    tracemalloc.start()
    try:
        with pytest.raises(streamdet.StreamdetError, match=cause) as caught:
            yield
        assert tracemalloc.get_traced_memory()[1] < 20e6
        assert len(str(caught.value)) < 1000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rule", [{}, {"rule": "window", "window": np.int64(40)}])
def test_a_detector_round_trips(tmp_path, episode, rule):
    targets = {"z/../é": TARGET_HMM, "a": TARGET_HMM}
    saved = streamdet.Detector(
        background=NORMAL_AR,
        targets=targets,
        threshold=21.5,
        rate=50,
        record={"n": np.int64(3)},
        **rule,
    )
    saved.save(tmp_path / "pump.detector")
    loaded = streamdet.load(tmp_path / "pump.detector")
    assert summarise_events(loaded.detect(episode)) == summarise_events(saved.detect(episode))
    assert (loaded.name, loaded.rate, loaded.record) == ("pump", 50, {"n": 3})
    assert loaded.fingerprint == saved.fingerprint
    assert [path.name for path in tmp_path.iterdir()] == ["pump.detector"]


@pytest.mark.parametrize(
    ("member", "change", "cause"),
    [
        ("streamdet.json", lambda text: json.dumps(json.loads(text) | {"version": 9}), "upgrade"),
        ("streamdet.json", lambda text: text.replace(b'"hfhmm"', b'"new"'), "kind 'new'"),
        ("0/initial.npy", lambda _: encode_npy(np.array([print], object)), "damaged"),
        (
            "0/initial.npy",
            lambda old: old.replace(b"(2,), }" + b" " * 12, b"(2000000000000,), }"),
            "damaged",
        ),
        ("0/sources.npy", lambda _: encode_npy(np.array([0, 0, 1, 99])), "usable"),
        ("0/covariances.npy", lambda _: encode_npy(np.zeros((2, 1, 1))), "positive"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, member, change, cause):
    TARGET_HMM.save(tmp_path / "m")
    with pytest.raises(streamdet.StreamdetError, match=cause):
        streamdet.load(rewrite_member(tmp_path / "m", member, change))


def test_a_corrupted_file_is_refused_or_loads_unchanged(tmp_path, detector):
    detector.save(path := tmp_path / "detector")
    original, generator, error_count = path.read_bytes(), np.random.default_rng(0), 0
    for index in generator.integers(len(original), size=60):
        content = bytearray(original)
        content[index] ^= int(generator.integers(1, 256))
        path.write_bytes(content)
        try:
            assert streamdet.load(path).fingerprint == detector.fingerprint
        except streamdet.StreamdetError:
            error_count += 1
    assert error_count > 30


@pytest.mark.parametrize(("kind", "rule"), DETECTORS)
def test_every_detector_loads_without_sampling(tmp_path, monkeypatch, kind, rule):
    saved = build_detector(kind, rule)
    saved.save(tmp_path / "detector")
    monkeypatch.delattr(streamdet.Model, "sample")
    loaded, x = streamdet.load(tmp_path / "detector"), draw_eventful_samples(saved.channels)
    assert loaded.detect(x) == saved.detect(x)
    assert loaded.fingerprint == saved.fingerprint


def check_usable(loaded):
    x = draw_eventful_samples(loaded.channels)
    if isinstance(loaded, streamdet.Model):
        assert np.isfinite(loaded.score(x)).all()
    else:
        loaded.detect(x)
        assert not np.isnan(loaded.trace(x)).any()


@pytest.mark.parametrize("specimen_key", [*MODELS, *DETECTORS], ids=str)
def test_a_tampered_file_is_refused_or_usable(tmp_path, specimen_key):
    path = tmp_path / "file"
    (MODELS[specimen_key] if specimen_key in MODELS else build_detector(*specimen_key)).save(path)
    members = read_members(path)

    @settings(max_examples=20)
    @given(st.data())
    def check(data):
        try:
            loaded = streamdet.load(write_members(path, mutate_members(data.draw, members)))
        except streamdet.StreamdetError:
            return
        check_usable(loaded)

    check()


@pytest.mark.parametrize(
    ("kind", "arrays", "cause"),
    [
        (
            "hfhmm",
            {"sources": np.zeros((9000, 1), int), "destinations": np.zeros((1, 9000), int)},
            "equally long",
        ),
        (
            "hfhmm",
            {
                "intercepts": np.zeros((4000, 64)),
                "covariances": np.ones((4000, 64)),
                "coefficients": [],
            },
            "channel axes",
        ),
        ("hfhmm", {"initial": np.zeros((10**15, 0))}, "unpacks to more"),
        ("hfhmm", {"initial": np.ones(70, complex)}, "plain numbers"),
        ("ar", {"coefficients": np.zeros((3, 2, 4), order="F")}, "C order"),
        ("kde", {"centres": np.full((20, 4), 1e8), "widths": np.full((20, 4), 2e-8)}, "centres"),
        ("kde", {"layer1": np.zeros((2000, 4))}, "units"),
        ("kde", {"given": [1, 1]}, "only once"),
        ("kde", {"background": np.inf}, "infinity"),
        ("ladder", {"kinds": ["ladder"] * 3}, "no other ladder"),
        ("ladder", {"snr_db": [1.0, 1.0, 2.0]}, "SNR of its own"),
        ("adaptive-ar", {"samples": np.uint64(2**63)}, "at most"),
    ],
)
def test_invalid_arrays_are_refused(tmp_path, kind, arrays, cause):
    MODELS[kind].save(path := tmp_path / "m")
    write_members(
        path,
        read_members(path) | {f"0/{name}.npy": encode_npy(array) for name, array in arrays.items()},
    )
    with expect_error(cause):
        streamdet.load(path)


@pytest.mark.parametrize(
    ("rule", "fields", "cause"),
    [
        ("cusum", {"outlier_thresholds": None, "baselines": None}, "baselines and outlier_thr"),
        ("cusum", {"targets": ["a", "a"]}, "its own name"),
        ("cusum", {"rule": "x" * 10**5}, "unknown rule"),
        ("cusum", {"record": {"a": json.loads("[" * 40 + "]" * 40)}}, "nests deeper"),
        ("typicality", {"charts": None}, "lacks its charts"),
        ("typicality", {"charts": [["residual-mean", 2, 0, 1, 1, 0]]}, "do not fit"),
        ("typicality", {"charts": [["absent", 0, 0, 1, 1, 0]]}, "do not fit"),
        ("typicality", {"charts": [["residual-mean", 0, 1, 1, 1, 0]]}, "below its ceiling"),
        ("typicality", {"charts": [["residual-mean", 0, 0, 1, 1, 0]] * 4097}, "at most 4096"),
    ],
)
def test_invalid_settings_are_refused(tmp_path, rule, fields, cause):
    build_detector("ar", rule).save(path := tmp_path / "d")
    header = json.loads(read_members(path)[HEADER])
    stored = header["parts"][0]["fields"]
    for name, value in fields.items():
        (stored if name in stored else stored["calibration"])[name] = value
    rewrite_member(path, HEADER, lambda _: json.dumps(header))
    with expect_error(cause):
        streamdet.load(path)


def build_members(fields="{}", arrays=()):
    part = f'{{"kind": "ar", "fields": {fields}, "arrays": {json.dumps(arrays)}}}'
    return {HEADER: f'{{"version": 1, "parts": [{part}]}}'}


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        (lambda: {HEADER: bytes(2**26)}, "unpacks to more"),
        (lambda: {HEADER: bytes(2**23 + 1)}, "over the limit"),
        (lambda: build_members('{"a":' * 10**5 + "1" + "}" * 10**5), "nests deeper"),
        (lambda: build_members(arrays=["a"] * 10**5), "parts and arrays"),
        (
            lambda: build_members(arrays=["a"] * 99) | {"0/a.npy": encode_npy(np.zeros(10**5))},
            "more than once",
        ),
        (
            lambda: (
                build_members(arrays=["a"]) | {"0/a.npy": encode_npy(np.zeros(5 * 10**6, bool))}
            ),
            "unpacks",
        ),
        (lambda: {f"{number:60000}": b"" for number in range(150)}, "directory"),
    ],
)
def test_oversized_archives_are_refused(tmp_path, members, cause):
    path = write_members(tmp_path / "m", members(), zipfile.ZIP_DEFLATED)
    with expect_error(cause):
        streamdet.load(path)


@pytest.mark.parametrize(
    ("method", "cause"), [(zipfile.ZIP_DEFLATED, "CRC"), (zipfile.ZIP_BZIP2, "other than deflate")]
)
def test_a_member_with_a_false_size_is_refused(tmp_path, method, cause):
    path = write_members(tmp_path / "m", {HEADER: bytes(2**25)}, method)
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", 2**25), struct.pack("<I", 100)))
    with expect_error(cause):
        streamdet.load(path)


def test_a_fifo_is_refused_without_blocking(tmp_path):
    os.mkfifo(tmp_path / "m")
    with expect_error("regular file"):
        streamdet.load(tmp_path / "m")


def test_a_detector_over_the_state_limit_is_refused():
    targets = dict.fromkeys(map(str, range(40)), NORMAL_AR)
    options = {"rule": "window", "window": 10**6, "threshold": 1}
    options["calibration"] = Calibration(outlier_thresholds=[0] * 41)
    with expect_error("shorter window"):
        streamdet.Detector(background=NORMAL_AR, targets=targets, **options)


def test_save_writes_only_files_that_load(tmp_path, monkeypatch):
    monkeypatch.setattr("streamdet.io.zip_reader._BASE_BUDGET", 0)
    sparse = streamdet.AR(intercept=0, coefficients=np.zeros(200), variance=1)
    sparse.save(tmp_path / "m")
    sparse.record = {"a": json.loads("[" * 40 + "]" * 40)}
    with pytest.raises(streamdet.StreamdetError, match=r"cannot write.*nests deeper"):
        sparse.save(tmp_path / "m")
    assert streamdet.load(tmp_path / "m").order == 200
    assert [path.name for path in tmp_path.iterdir()] == ["m"]


def build_ring_model(states, order):
    indices = np.arange(states)
    return streamdet.HFHMM(
        initial=np.full(states, 1 / states),
        transitions=Edges(indices, np.roll(indices, 1), np.ones(states)),
        intercepts=indices,
        coefficients=np.full((states, order), 0.5 / order),
        variances=np.ones(states),
    )


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda: build_ring_model(4096, 200), id="4,096 states of order 200"),
        pytest.param(lambda: make_random_ar(200), id="order 200"),
        pytest.param(lambda: make_random_hfhmm(30, 64, 16), id="16 channels"),
        pytest.param(lambda: make_random_kde(8, 2, 100_000), id="100,000 examples"),
    ],
)
def test_large_real_models_are_within_the_limits(tmp_path, build):
    (model := build()).save(tmp_path / "m")
    x = np.random.default_rng(0).normal(size=(20, model.channels))
    np.testing.assert_array_equal(streamdet.load(tmp_path / "m").score(x), model.score(x))
