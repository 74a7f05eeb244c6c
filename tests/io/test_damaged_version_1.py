"""Damaged detector files of format version 1 are refused with the cause, or load and work."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import streamdet
from support.factories import draw_eventful_samples
from support.tampering import HEADER, encode_npy, mutate_members, read_members, write_members

DIRECTORY = Path(__file__).parents[1] / "fixtures/release_1/detectors"
DRIFT_ROW = [0, 1, 1, 0.01, 0.01]


def read_release_file(name):
    members = read_members(DIRECTORY / f"{name}.detector")
    header = json.loads(members[HEADER])
    assert header["version"] == 1
    return members, header


def check_refused(path, members, header, cause):
    write_members(path, members | {HEADER: json.dumps(header)})
    with pytest.raises(streamdet.StreamdetError, match=cause) as caught:
        streamdet.load(path)
    assert str(path) in str(caught.value)


@pytest.mark.parametrize(
    ("name", "fields", "cause"),
    [
        ("cusum", {"intake": "text"}, "damaged.*Expected `array"),
        ("cusum", {"intake": [[[0, 1]], 0]}, "damaged.*length 5"),
        ("cusum", {"intake": [[], 0]}, "gives 0 channel"),
        ("cusum", {"intake": [[DRIFT_ROW] * 2, 0]}, "gives 2 channel"),
        ("cusum", {"intake": [[[0, 1, 1, 7, 0]], 0]}, "out of range"),
        ("cusum", {"intake": [[DRIFT_ROW], -1]}, "out of range"),
        ("cusum", {"intake": [[DRIFT_ROW], 2**63]}, "damaged"),
        ("cusum", {"surprises": None}, "lacks its outlier_thresholds"),
        ("cusum", {"weights": [2]}, "test_weights"),
        ("cusum-warm-up", {"baselines": None}, "lacks its baselines"),
        ("typicality", {"gauges": None}, "lacks its charts"),
        ("typicality", {"gauges": []}, "do not fit"),
        ("typicality", {"gauges": 0}, "damaged.*Expected `array"),
        ("typicality", {"gauges": [[5, 0, 0, 1, 1, 0]]}, "damaged.*<= 4"),
        ("typicality", {"gauges": [[-1, 0, 0, 1, 1, 0]]}, "damaged.*>= 0"),
        ("typicality", {"gauges": [[4, 0, 0, 1, 1, 0]]}, "do not fit"),
        ("typicality", {"gauges": [[0, 0, 1, 1, 1, 0]]}, "below its ceiling"),
    ],
)
def test_invalid_fields_are_refused(tmp_path, name, fields, cause):
    members, header = read_release_file(name)
    header["parts"][0]["fields"] |= fields
    check_refused(tmp_path / "detector", members, header, cause)


@pytest.mark.parametrize(
    ("name", "array", "cause"),
    [
        ("softness", None, "damaged.*softness"),
        ("examples", None, "damaged.*examples"),
        ("softness", np.zeros(0), "do not fit"),
        ("softness", np.zeros(3), "do not fit"),
        ("examples", np.zeros((3, 2, 15), np.float32), "do not fit"),
    ],
)
def test_invalid_shape_arrays_are_refused(tmp_path, name, array, cause):
    members, header = read_release_file("typicality-shapes")
    if array is None:
        header["parts"][-1]["arrays"].remove(name)
    else:
        members[f"{len(header['parts']) - 1}/{name}.npy"] = encode_npy(array)
    check_refused(tmp_path / "detector", members, header, cause)


@pytest.mark.parametrize(("part_count", "cause"), [(1, "background"), (2, "lacks its whitener")])
def test_missing_parts_are_refused(tmp_path, part_count, cause):
    members, header = read_release_file("typicality-channels")
    del header["parts"][part_count:]
    check_refused(tmp_path / "detector", members, header, cause)


@pytest.mark.parametrize(
    "name", ["cusum-channels", "typicality-channels", "typicality-shapes", "self-starting"]
)
def test_a_tampered_file_is_refused_or_usable(tmp_path, name):
    members, _ = read_release_file(name)

    @settings(max_examples=30)
    @given(st.data())
    def check(data):
        path = write_members(tmp_path / "detector", mutate_members(data.draw, members))
        try:
            detector = streamdet.load(path)
        except streamdet.StreamdetError:
            return
        assert not np.isnan(detector.trace(draw_eventful_samples(detector.channels))).any()

    check()
