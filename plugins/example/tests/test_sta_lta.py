import numpy as np
import pytest
from obspy.signal.trigger import recursive_sta_lta

import streamdet
from streamdet.testing import check_rule

NOISE = streamdet.AR(intercept=0, coefficients=[], variance=1)


def build_detector(threshold=4, background=NOISE, **options):
    return streamdet.Detector(
        background=background, rule="sta-lta", threshold=threshold, options=options
    )


def draw_burst(length, onset):
    x = NOISE.sample(length, seed=0)
    x[onset : onset + 200] *= 6
    return x


def test_the_rule_meets_the_contract():
    check_rule(build_detector(short=20, long=400), draw_burst(1500, 800))
    two_channels = streamdet.AR(intercept=[0, 0], coefficients=[], variance=[1, 1])
    check_rule(
        build_detector(background=two_channels, long=400), np.stack([draw_burst(1000, 700)] * 2, 1)
    )


def test_the_ratio_matches_obspy_after_the_initial_transient():
    x = draw_burst(20_000, 15_000)
    trace = build_detector(short=20, long=400, centre=False).trace(x)
    np.testing.assert_allclose(trace[10_000:], recursive_sta_lta(x, 20, 400)[10_000:], rtol=1e-9)


@pytest.mark.parametrize(("gain", "offset"), [(1, 0), (1e-9, 0), (1e3, 8e6)])
def test_a_burst_is_one_episode_in_any_units(gain, offset):
    start, end = build_detector().detect(gain * draw_burst(5000, 3000) + offset)
    assert 3000 <= start.index < 3020 and abs(start.onset - 3000) < 10
    assert end.event == "end" and 3200 < end.index < 3400


def test_options_are_saved_in_full_and_may_follow_the_name(tmp_path):
    written = streamdet.Detector(background=NOISE, rule="sta-lta:short=9,centre=false", threshold=4)
    written.save(tmp_path / "d")
    options = streamdet.load(tmp_path / "d").settings.options
    assert options == {"short": 9, "long": 1000, "off": 1.5, "centre": False}
    assert (
        written.fingerprint == build_detector(**options).fingerprint != build_detector().fingerprint
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"short": 5000}, "less than long"), ({"sta": 5}, "takes short, long"), ({"off": 0}, "off")],
)
def test_invalid_options_raise_an_error_that_names_the_cause(options, cause):
    with pytest.raises(streamdet.StreamdetError, match=cause):
        build_detector(**options)
